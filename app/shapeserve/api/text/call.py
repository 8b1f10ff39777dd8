"""What every text route does: choose the model, and tokenise its texts before the run."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from shapeserve.api.core.envelopes import read_envelope, read_query
from shapeserve.api.core.handler import Call, Processor
from shapeserve.api.core.replies import Reply, json_reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.errors import EngineFailed, InvalidRequest, quote
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.lifecycle.served_text import ServedText
from shapeserve.serving.lifecycle.text_models import choose_text_model
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.rollouts.shadows import Answered
from shapeserve.serving.scheduling.text_batcher import RESULTS, TEXTS
from shapeserve.serving.scheduling.turns import Turns
from shapeserve.serving.servable import Servable
from shapeserve.tasks.text.options import Task
from shapeserve.tasks.text.tokenizer import Encoded, Limit, Text
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors
from shapeserve.wire import Body
from shapeserve.wire.json_blocks import Block
from shapeserve.wire.json_text import parse_json

MAX_TEXTS = 8192
MAX_TEXT_CHARACTERS, MAX_CHARACTERS = 4 << 20, 64 << 20

_INLINE_CHARACTERS = 1024  # tokenised sooner than a thread would start on them
_CHARACTERS_A_TURN = 32 << 10
_CHARACTERS_A_TEXT = 64  # what a text costs apart from its length
_SHADOWED_TEXTS = 4  # of a request, so that its copy fits a pause
_SEND_TEXT = "send text; in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"

Count = Annotated[StrictInt, Field(ge=1)]


class TextRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    model: str | None = None
    """Its id, or its name on the Hub. Optional if only one model does this task."""
    version: str | StrictInt | None = None
    truncate: bool | None = None
    """Whether to cut a text that has more tokens than the model takes."""


Schema = TypeVar("Schema", bound=TextRequest)


class TextCall(Call, Generic[Schema]):
    """It is its own processor. A subclass reads its texts, and writes its reply."""

    schema: type[Schema]
    task: Task
    field: str  # that holds the texts
    prompt_name: str | None = None
    served: ServedText
    encoded: list[Encoded]
    _turns: ClassVar[Turns] = Turns(2)

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        query = read_query(request.target.query, ("model", "version"))
        self.body = read_envelope(self.schema, parse_json(body, self._limits))
        self.choose(
            [*query.get("model", ()), self.body.model],
            [*query.get("version", ()), self.body.version],
        )
        self.texts = self.read_texts()
        _check_sizes(self.texts, self.field)

    @abstractmethod
    def read_texts(self) -> Sequence[Text]: ...

    @abstractmethod
    def document(self, rows: Array) -> Any:
        """The reply, from the model's row for each text."""

    def limit(self) -> Limit:
        return Limit(self.truncates(by_default=False))

    def truncates(self, *, by_default: bool) -> bool:
        said = self.body.truncate, self.served.description.truncate, by_default
        return next(choice for choice in said if choice is not None)

    def check(self) -> None:
        """Refuse what this model cannot do, before any work."""

    async def choose_model(self, manager: ModelManager) -> str | None:
        return await choose_text_model(manager, self.model, self.task)

    def target(self, servable: Servable) -> Servable:
        self.served = cast(Served, servable).text(self.task)
        return self.served

    def processor(self, servable: Servable) -> Processor:
        return self

    def decode(self, servable: Servable) -> Sequence[Text]:
        self.check()
        return self.texts

    async def preprocess(self, texts: Sequence[Text]) -> Tensors:
        tokenizer, self.encoded = self.served.tokenizer, []
        encode = partial(
            tokenizer.encode,
            prompt=tokenizer.prompt(self.prompt_name),
            limit=self.limit(),
            field=self.field,
        )
        if sum(map(_cost, texts)) <= _INLINE_CHARACTERS:
            self.encoded = encode(texts, start=0)
        else:
            for start, end in _turns_of(texts):
                async with self._turns.taken(may_shed=not start):
                    self.encoded += await asyncio.to_thread(encode, texts[start:end], start=start)
        return {TEXTS: [each.tokens for each in self.encoded]}

    def for_shadow(self, feeds: Tensors, results: Tensors) -> Answered:
        """The shadow reads the texts with its own tokenizer."""
        texts = self.texts[:_SHADOWED_TEXTS]
        task, name, limit = self.task, self.prompt_name, self.limit()

        def retarget(shadow: ServedModel, feeds: Tensors) -> tuple[Servable, Tensors]:
            tokenizer = (served := shadow.text(task)).tokenizer
            encoded = tokenizer.encode(feeds[TEXTS], tokenizer.prompt(name), limit, "", 0)
            return served, {TEXTS: [each.tokens for each in encoded]}

        rows = results[RESULTS][: len(texts)]
        return Answered({TEXTS: texts}, {RESULTS: rows}, retarget, len(texts) / len(self.texts))

    async def postprocess(self, results: Tensors) -> Array:
        rows: Array = results[RESULTS]
        if not math.isfinite(rows.sum(dtype=np.float64)):
            at = int(np.isfinite(rows).all(1).argmin())
            raise EngineFailed(f"the model gave NaN or infinity for {self.field}[{at}]", item=at)
        self.tokens = sum([each.tokens.shape[1] for each in self.encoded])
        self.served.count_tokens(self.tokens)
        return rows

    def encode(self, servable: Servable, results: Array) -> Reply:
        return json_reply(self.document(results))


def as_texts(given: object, field: str, *, pairs: bool = False) -> list[Text]:
    """One text, or a list of them."""
    texts = [given] if isinstance(given, str) else given
    if isinstance(given, Block):  # numbers, pairs or nothing
        if math.prod(given.shape) > 2 * MAX_TEXTS:
            hint = None if pairs else _SEND_TEXT
            raise InvalidRequest(f"{field} must be at most {MAX_TEXTS} texts", hint=hint)
        texts = given.tolist()
    if not isinstance(texts, list):
        raise InvalidRequest(f"{field} must be a text or a list of texts, got {quote(given)}")
    match texts:
        case [int(), *_] | [[int(), *_], *_] if not pairs:
            raise InvalidRequest(
                f"{field} holds token ids, which may be another model's", hint=_SEND_TEXT
            )
    if not 0 < len(texts) <= MAX_TEXTS:
        raise InvalidRequest(
            f"{field} has {len(texts)} texts; send 1 to {MAX_TEXTS}", limit=MAX_TEXTS
        )
    read: list[Text] = []
    for at, text in enumerate(texts):
        match text:
            case str():
                read.append(text)
            case [str(first), str(second)] if pairs:
                read.append((first, second))
            case _:
                wanted = "a text or a pair of texts" if pairs else "a text"
                raise InvalidRequest(f"{field}[{at}] must be {wanted}, got {quote(text)}", item=at)
    return read


def _check_sizes(texts: Sequence[Text], field: str) -> None:
    total = 0
    for at, text in enumerate(texts):
        total += (size := _cost(text) - _CHARACTERS_A_TEXT)
        if not size:
            raise InvalidRequest(f"{field}[{at}] is empty", item=at)
        if size > MAX_TEXT_CHARACTERS:
            limit = MAX_TEXT_CHARACTERS
            raise InvalidRequest(f"{field}[{at}] has over {limit} characters", item=at, limit=limit)
    if total > MAX_CHARACTERS:
        message = f"the texts have over {MAX_CHARACTERS} characters in all"
        raise InvalidRequest(message, hint="send fewer at once", limit=MAX_CHARACTERS)


def _cost(text: Text) -> int:
    return _CHARACTERS_A_TEXT + (len(text) if isinstance(text, str) else sum(map(len, text)))


def _turns_of(texts: Sequence[Text]) -> Iterator[tuple[int, int]]:
    start = cost = 0
    for end, text in enumerate(texts, 1):
        if (cost := cost + _cost(text)) >= _CHARACTERS_A_TURN or end == len(texts):
            yield start, end
            start, cost = end, 0
