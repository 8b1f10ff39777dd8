"""Turn a request's texts into tokens, within the model's limit. Needs the text extra."""

import json
import re
import zlib
from array import array
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shapeserve.errors import InvalidRequest, InvalidSettings, install_hint, quote, suggest
from shapeserve.tasks.files import TaskFiles
from shapeserve.tasks.text.description import Description, TokenizerConfig
from shapeserve.tasks.text.files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from shapeserve.tasks.text.program import Tokens

if TYPE_CHECKING:
    from tokenizers import Encoding, Truncation

Text: TypeAlias = str | tuple[str, str]
Side: TypeAlias = Literal["left", "right"]

_SURROGATE = re.compile("[\ud800-\udfff]")
_SAMPLE = "The quick brown fox, 1 of 20, jumps over a lazy dog. Why not? "


@cache
def library_version() -> str | None:
    try:
        return metadata.version("tokenizers")
    except metadata.PackageNotFoundError:
        return None


class Encoded(NamedTuple):
    tokens: Tokens
    is_truncated: bool


class Limit(NamedTuple):
    """What a request says about texts that are too long."""

    truncate: bool
    cuts_second: bool = False  # of a pair, even without `truncate`
    side: Side | None = None  # that is cut
    second: int | None = None  # the most tokens for the second text of a pair


class Tokenizer:
    """Threads may share one."""

    def __init__(self, source: bytes, description: Description) -> None:
        """`source` is from `read_tokenizer`. Raises `InvalidSettings`."""
        import tokenizers

        self._described, self._truncation = description, tokenizers.Truncation
        config, normalizers = description.tokenizer, tokenizers.normalizers
        try:
            editable = tokenizers.Tokenizer.from_str(zlib.decompress(source).decode())
            editable.padding = editable.truncation = None
            if isinstance(normalizer := editable.normalizer, normalizers.BertNormalizer):
                if config.do_lower_case is not None:
                    normalizer.lowercase = config.do_lower_case
                if config.tokenize_chinese_chars is not None:
                    normalizer.handle_chinese_chars = config.tokenize_chinese_chars
                if "strip_accents" in config.model_fields_set:
                    normalizer.strip_accents = config.strip_accents
            if description.lowercases:
                steps = [normalizers.Lowercase(), *filter(None, [normalizer])]
                editable.normalizer = normalizers.Sequence(steps)
            self._compiled = editable.compile()
        except ValueError as error:
            raise InvalidSettings(f"{TOKENIZER_FILE} cannot be used: {error}") from None
        self._has_types = config.gives_types
        self._splits_special = config.split_special_tokens
        if description.max_tokens <= len(
            self._encode("" if description.task == "embed" else ("", ""))
        ):
            raise InvalidSettings(f"{description.max_tokens} tokens leave no room for a text")

    @property
    def vocabulary_size(self) -> int:
        return self._compiled.get_vocab_size(with_added_tokens=False)

    def prompt(self, name: str | None) -> str:
        prompts, name = self._described.prompts, name or self._described.default_prompt
        if name is not None and name not in prompts:
            hint = suggest(name, prompts, "prompts")
            raise InvalidRequest(f"the model has no prompt {quote(name)}", hint=hint)
        return "" if name is None else prompts[name]

    def encode(
        self, texts: Sequence[Text], prompt: str, limit: Limit, field: str, start: int
    ) -> list[Encoded]:
        """Errors call the first text number `start` of the request's `field`."""
        skipped = 0 if self._described.pools_prompt or not prompt else self._prompt_length(prompt)
        encoded = []
        for at, text in enumerate(texts, start):
            try:
                encoded.append(self._encode_within(_prompted(text, prompt), limit, skipped))
            except InvalidRequest as error:
                raise InvalidRequest(f"{field}[{at}] {error}", item=at, **error.details) from None
        return encoded

    def sample(self, length: int) -> Tokens:
        """Made-up text. It ends as a real one does, which last-token pooling may rely on."""
        ids = self._encode(_SAMPLE[length % 20 :] * (length // 8 + 1)).ids
        ids = ids[: length - 1] + ids[-1:]
        return np.array([ids, [0] * len(ids), [1] * len(ids)], np.int32)

    def _encode_within(self, text: Text, limit: Limit, skipped: int) -> Encoded:
        most, side = (
            self._described.max_tokens,
            limit.side or self._described.tokenizer.truncation_side,
        )
        count = len(encoding := self._encode(text))
        room = len(self._encode((text[0], ""))) + limit.second if limit.second else count
        if room < count and room <= most:
            encoding = self._encode(text, self._truncation(room, "only_second", side))
        elif count > most and (limit.truncate or (limit.cuts_second and self._keeps_first(text))):
            encoding = self._encode(text, self._truncation(most, "longest_first", side))
        elif count > most:
            whose = " with the query, which would be cut too" * limit.cuts_second
            raise InvalidRequest(
                f"has {count} tokens{whose}, and the model takes {most}; shorten it, or set "
                "`truncate` to true in the request or in the model's settings file",
                tokens=count,
                limit=most,
            )
        if len(encoding) <= skipped:
            raise InvalidRequest("has no tokens that the model knows")
        length = len(encoding)
        types = encoding.type_ids if self._has_types else [0] * length
        rows = encoding.ids + types + [0] * skipped + [1] * (length - skipped)
        return Encoded(np.ndarray((3, length), np.int32, array("i", rows)), length < count)

    def _keeps_first(self, text: Text) -> bool:
        """The longer of a pair is cut, so the first is safe only within half of the room."""
        first, special = len(self._encode((text[0], ""))), len(self._encode(("", "")))
        return 2 * (first - special) <= self._described.max_tokens - special

    def _encode(self, text: Text, truncation: "Truncation | None" = None) -> "Encoding":
        try:
            return self._compiled.encode(
                text, truncation=truncation, encode_special_tokens=self._splits_special
            )
        except (TypeError, ValueError) as error:
            if found := _SURROGATE.search("".join(text)):
                raise InvalidRequest(
                    f"has half of a surrogate pair, {found[0]!a}, which is not a character"
                ) from None
            raise InvalidRequest(f"cannot be tokenised: {str(error)[:200]}") from None

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, and without one that ends it."""
        ids, special = self._encode(prompt).ids, self._compiled.added_tokens
        return len(ids) - bool(ids and ids[-1] in special and special[ids[-1]].special)


def read_tokenizer(files: TaskFiles) -> bytes:
    """Compressed, since each worker keeps it."""
    if (version := library_version()) is None or version.startswith("0."):
        raise InvalidSettings(
            "text needs the tokenizers package, 1.0 or later",
            hint=install_hint("text"),
        )
    source = files.text(TOKENIZER_FILE)
    spaced = files.parse_optional(TOKENIZER_CONFIG_FILE, TokenizerConfig).add_prefix_space
    if spaced is not None:  # the library has no way to change this once it has loaded
        match document := files.parse(TOKENIZER_FILE, dict[str, Any]):
            case {"pre_tokenizer": {"type": "ByteLevel"} as step}:
                step["add_prefix_space"] = spaced
                source = json.dumps(document)
    return zlib.compress(source.encode(), 1)


def _prompted(text: Text, prompt: str) -> Text:
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
