"""Work out what a text model does, from its files, its graph's signature and `ID.toml`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from shapeserve.errors import InvalidSettings, listing, quote
from shapeserve.tasks.classes import Activation, ClassifierConfig, one_label_each, usual_activation
from shapeserve.tasks.files import CONFIG_FILE, TaskFiles, not_implemented
from shapeserve.tasks.text.files import TOKENIZER_CONFIG_FILE
from shapeserve.tasks.text.options import Pooling, Task, TextOptions
from shapeserve.tasks.text.sentence_modules import (
    Layer,
    SentenceConfig,
    TransformerConfig,
    module_kinds,
    read_configs,
    read_modules,
)
from shapeserve.tensors.signature import Signature, TensorSpec

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_POOLED_OUTPUTS = ("sentence_embedding", "text_embeds")
# These number their tokens from one past the padding token's id.
_POSITIONS_AFTER_PAD = (
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer"),
    *("data2vec-text", "roberta-prelayernorm", "xmod", "ibert", "luke", "esm"),
)
_POSITIONS_FROM_ZERO = (
    *("bert", "distilbert", "albert", "electra", "deberta", "deberta-v2", "ernie", "mobilebert"),
    *("megatron-bert", "convbert", "squeezebert", "gpt2", "gpt_neo", "clip_text_model"),
)
_NO_LIMIT = 1e9  # transformers writes a huge number for a tokenizer with none


class ModelConfig(ClassifierConfig):
    """config.json"""

    model_config = ConfigDict(extra="allow")

    vocab_size: int | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None


class TokenizerConfig(BaseModel):
    """tokenizer_config.json. transformers lets it override tokenizer.json."""

    model_max_length: float | None = None
    model_input_names: list[str] | None = None
    padding_side: Literal["left", "right"] = "right"
    truncation_side: Literal["left", "right"] = "right"
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: bool = False
    tokenizer_class: str | None = None

    @property
    def gives_types(self) -> bool:
        if self.model_input_names:
            return TYPES in self.model_input_names
        return self.tokenizer_class != "TokenizersBackend"  # transformers 5's generic one


@dataclass(frozen=True)
class Description:
    task: Task
    output: str
    max_tokens: int
    tokenizer: TokenizerConfig
    lowercases: bool
    pad_id: int
    counts_from_pad: bool  # whether positions start at `pad_id + 1`, and not at 0
    fixed_length: int | None  # if the graph takes only one
    truncate: bool | None
    prompts: Mapping[str, str]
    default_prompt: str | None
    width: int = 0  # of a result; known once the model has run
    # For embeddings:
    pooling: tuple[Pooling, ...] = ()  # none if the output is pooled already
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    normalizes: bool = False  # after the layers
    dimensions: int | None = None  # that are kept, unless a request says
    # For scores:
    labels: tuple[str, ...] = ()
    problem_type: str | None = None

    @property
    def activation(self) -> Activation:
        return usual_activation(self.problem_type, self.width)

    def serves(self, task: Task) -> bool:
        """A model with one score does for both reranking and classifying."""
        if "embed" in (task, self.task):
            return task == self.task
        return task == "classify" or self.width == 1


def describe(
    files: TaskFiles, options: TextOptions, signature: Signature, rows: Mapping[str, int]
) -> Description:
    """`rows` is the size of each table that an input looks up. Raises `InvalidSettings`."""
    config = files.parse(CONFIG_FILE, ModelConfig)
    tokenizer = files.parse_optional(TOKENIZER_CONFIG_FILE, TokenizerConfig)
    architecture = quote((config.architectures or [config.model_type])[0])
    fixed_length = _check_inputs(signature, architecture)
    if IDS in rows and config.vocab_size not in (None, rows[IDS]):
        raise InvalidSettings(
            f"the graph knows {rows[IDS]} tokens and {CONFIG_FILE} says {config.vocab_size}, so "
            "they are of different models"
        )
    if fixed_length and tokenizer.padding_side == "left":
        raise not_implemented("padding on the left to a fixed length")
    if rows.get(TYPES) == 1:
        tokenizer = tokenizer.model_copy(update={"model_input_names": [IDS, MASK]})
    output = _choose_output(files, options, signature, architecture)
    is_scores = output.name == "logits" or options.task in ("rerank", "classify")
    # A classifier may have been trained from an embedder, and have been given its files.
    is_described = not (is_scores and "Pooling" in module_kinds(files))
    first, whole = read_configs(files) if is_described else (TransformerConfig(), SentenceConfig())
    counts_from_pad = _counts_from_pad(config, is_needed=POSITIONS in signature.inputs)
    pad_id = int(counts_from_pad) if config.pad_token_id is None else max(config.pad_token_id, 0)
    positions = max(config.max_position_embeddings or config.n_positions or 0, 0)
    positions -= pad_id + 1 if positions and counts_from_pad else 0
    prompts = {name: text or "" for name, text in whole.prompts.items()} | (options.prompts or {})
    default_prompt = options.default_prompt or whole.default_prompt_name
    if default_prompt is not None and default_prompt not in prompts:
        raise InvalidSettings(
            f"the default prompt {quote(default_prompt)} is not one of {listing(prompts)}"
        )
    description = Description(
        task=options.task or "embed",
        output=output.name,
        max_tokens=_max_tokens(options, first, tokenizer, positions, fixed_length),
        tokenizer=tokenizer,
        lowercases=first.do_lower_case,
        pad_id=pad_id,
        counts_from_pad=counts_from_pad,
        fixed_length=fixed_length,
        truncate=options.truncate,
        prompts=prompts,
        default_prompt=default_prompt,
        dimensions=whole.truncate_dim,
    )
    if is_scores:
        return _for_scores(description, files, config, options)
    return _for_embeddings(description, files, options, is_pooled=_is_pooled(output))


def with_width(description: Description, width: int, options: TextOptions) -> Description:
    """Settle what depends on the number of scores."""
    if description.task == "embed":
        return replace(description, width=width)
    labels = one_label_each(description.labels, width)
    if options.task == "rerank" and width != 1:
        raise InvalidSettings(f"a reranker gives one score, and this model gives {width}")
    reranks = width == 1 and description.problem_type != "regression"
    task: Task = options.task or ("rerank" if reranks else "classify")
    return replace(description, task=task, width=width, labels=labels)


def _check_inputs(signature: Signature, architecture: str) -> int | None:
    """Gives the length, if the graph takes only one."""
    for spec in signature.main_inputs:
        if spec.name not in (IDS, MASK, TYPES, POSITIONS):
            raise not_implemented(f"the input {quote(spec.name)} of {architecture}")
        if spec.kind != "tensor" or len(spec.shape.sizes or (-1, -1)) != 2:
            raise InvalidSettings(f"input {spec.name!r} is not a batch of sequences")
    rows, length = signature.inputs[IDS].shape.sizes or (-1, -1)
    if rows > 1:
        raise InvalidSettings(
            f"the graph takes exactly {rows} texts", hint="resize its inputs' axis 0 to -1"
        )
    if length > 0 and MASK not in signature.inputs:
        raise InvalidSettings(f"the graph takes exactly {length} tokens, and no {MASK}")
    return length if length > 0 else None


def _choose_output(
    files: TaskFiles,
    options: TextOptions,
    signature: Signature,
    architecture: str,
) -> TensorSpec:
    outputs, only = signature.outputs, [*signature.outputs] * (len(signature.outputs) == 1)
    is_classifier = architecture.endswith("ForSequenceClassification'")
    if options.task in ("rerank", "classify") or (is_classifier and options.task is None):
        names = ["logits", *only] if options.task else ["logits"]
    else:
        # Pooling vouches for hidden states under another name. It cannot for one vector, which may
        # be something else, such as BERT's pooler_output.
        is_pooled_here = options.pooling or "Pooling" in module_kinds(files)
        unnamed = [
            name
            for name in only
            if name != "logits"
            and (options.task or (is_pooled_here and not _is_pooled(outputs[name])))
        ]
        needs_tokens = options.pooling or not read_modules(files, with_layers=False).pools_prompt
        names = [*(() if needs_tokens else _POOLED_OUTPUTS), *_TOKEN_OUTPUTS, *unnamed]
    if (name := next((name for name in names if name in outputs), None)) is None:
        raise InvalidSettings(
            f"the architecture {architecture}, with outputs {listing(outputs)}, is not implemented",
            hint=f"this needs an output named one of {listing(dict.fromkeys(names))}; "
            "set `task` in the model's settings file if its only output will do",
        )
    if outputs[name].kind != "tensor" or outputs[name].dtype.kind != "float":
        raise InvalidSettings(f"output {name!r} is not a tensor of floats")
    return outputs[name]


def _is_pooled(output: TensorSpec) -> bool:
    return output.name in _POOLED_OUTPUTS or len(output.shape.sizes or ()) == 2


def _counts_from_pad(config: ModelConfig, *, is_needed: bool) -> bool:
    extra: dict[str, Any] = config.model_extra or {}
    is_rotary = any(key.startswith(("rope_", "rotary_")) or "_rope_" in key for key in extra)
    if config.model_type in _POSITIONS_AFTER_PAD and not is_rotary:
        return True
    if is_needed and not (is_rotary or config.model_type in _POSITIONS_FROM_ZERO):
        raise not_implemented(f"{POSITIONS} for the model type {quote(config.model_type)}")
    return False


def _max_tokens(
    options: TextOptions,
    first: TransformerConfig,
    tokenizer: TokenizerConfig,
    positions: int,
    fixed_length: int | None,
) -> int:
    most = min(filter(None, (positions, fixed_length)), default=_NO_LIMIT)
    if (options.max_tokens or 0) > most:
        raise InvalidSettings(f"max_tokens is {options.max_tokens}, but the model takes {most}")
    stated = options.max_tokens or first.max_seq_length or tokenizer.model_max_length or most
    if not 0 < min(stated, most) < _NO_LIMIT:
        raise InvalidSettings(
            "nothing says how many tokens the model takes",
            hint="set `max_tokens` in the model's settings file",
        )
    return int(min(stated, most))


def _for_scores(
    description: Description, files: TaskFiles, config: ModelConfig, options: TextOptions
) -> Description:
    kinds = module_kinds(files)
    if "Pooling" not in kinds and (others := [kind for kind in kinds if kind != "Transformer"]):
        raise not_implemented(f"the module {quote(others[0])} of a cross-encoder")
    return replace(
        description,
        task=options.task or "classify",
        labels=config.labels(),
        problem_type=config.problem_type,
    )


def _for_embeddings(
    description: Description, files: TaskFiles, options: TextOptions, *, is_pooled: bool
) -> Description:
    modules = read_modules(files, with_layers=not is_pooled)
    if is_pooled and (options.pooling or not modules.pools_prompt):
        raise InvalidSettings(f"output {description.output!r} is pooled already, over every token")
    pooling = () if is_pooled else (options.pooling,) if options.pooling else modules.pooling
    if not (pooling or is_pooled):
        raise InvalidSettings(
            "nothing says how to pool its tokens into one vector",
            hint='set `pooling` in the model\'s settings file to "mean", "cls", "max" or '
            '"lasttoken", as its card says, or put its sentence-transformers files beside it',
        )
    ends_normalized = modules.layers[-1:] == ("Normalize",)
    return replace(
        description,
        pooling=pooling,
        pools_prompt=modules.pools_prompt,
        layers=modules.layers[:-1] if ends_normalized else modules.layers,
        normalizes=ends_normalized if options.normalize is None else options.normalize,
    )
