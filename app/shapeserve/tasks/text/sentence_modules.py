"""Read what sentence-transformers adds to a transformer: prompts, pooling and later layers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict

from shapeserve.errors import InvalidSettings, quote
from shapeserve.tasks.files import TaskFiles, not_implemented
from shapeserve.tasks.text.files import MODULE_WEIGHTS, MODULES_FILE
from shapeserve.tasks.text.options import Pooling
from shapeserve.tensors.dtypes import Array

# In the order in which their vectors are joined.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_OPERATORS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class Dense:
    weight: Array  # [inputs, outputs]
    bias: Array | None
    activation: str  # an ONNX operator


Layer = Dense | Literal["Normalize"]


@dataclass(frozen=True)
class Modules:
    pooling: tuple[Pooling, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()


class _Entry(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """Its class, or its whole name if that is the repository's own code."""
        is_known = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_known else self.type


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True


class _LayerConfig(BaseModel):
    module_input_name: str = _POOLED
    module_output_name: str | None = None
    use_residual: bool = False
    activation_function: str = "torch.nn.modules.activation.Tanh"


class TransformerConfig(BaseModel):
    """sentence_bert_config.json"""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None
    query_expansion: Any = None


class SentenceConfig(BaseModel):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


def module_kinds(files: TaskFiles) -> list[str]:
    return [entry.kind for entry in _entries(files)]


def read_configs(files: TaskFiles) -> tuple[TransformerConfig, SentenceConfig]:
    name = next((name for name in files.names if name.startswith("sentence_")), "")
    first = files.parse_optional(name, TransformerConfig)
    whole = files.parse_optional("config_sentence_transformers.json", SentenceConfig)
    if whole.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise not_implemented(f"the model type {quote(whole.model_type)}")
    if "message" in first.modality_config:
        raise not_implemented(f"the chat template that {quote(name)} asks for")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if getattr(first, key):
            raise not_implemented(f"{key!r} in {quote(name)}")
    return first, whole


def read_modules(files: TaskFiles, *, with_layers: bool) -> Modules:
    """Without layers, for a graph that has run them, only pooling and a last Normalize count."""
    entries = _entries(files)
    kinds = [entry.kind for entry in entries]
    for at, kind in enumerate(kinds if with_layers else ()):
        allowed = ("Dense", "Normalize", "Dropout") if at > 1 else (("Transformer", "Pooling")[at],)
        if kind not in allowed:
            raise not_implemented(f"the module {quote(kind)}, as number {at} of {MODULES_FILE},")
    folder = next((entry.path for entry in entries if entry.kind == "Pooling"), "1_Pooling")
    later = entries[2:] if with_layers else [e for e in entries[-1:] if e.kind == "Normalize"]
    layers = tuple(_read_layer(files, entry) for entry in later if entry.kind != "Dropout")
    if (name := f"{folder}/config.json") not in files.names:
        return Modules(layers=layers)
    if not entries and any("_Dense/" in name for name in files.names):
        raise InvalidSettings(f"there is a Dense module, but no {MODULES_FILE} to place it")
    config = files.parse(name, _PoolingConfig)
    return Modules(_pooling_modes(config, name), config.include_prompt, layers)


def _entries(files: TaskFiles) -> list[_Entry]:
    return files.parse_optional(MODULES_FILE, list[_Entry])


def _pooling_modes(config: _PoolingConfig, name: str) -> tuple[Pooling, ...]:
    if modes := config.pooling_mode:
        return (modes,) if isinstance(modes, str) else tuple(modes)
    extra, prefix = config.model_extra or {}, "pooling_mode_"
    flags = {key.removeprefix(prefix) for key in extra if key.startswith(prefix) and extra[key]}
    if unknown := flags - _POOLING_FLAGS.keys():
        raise not_implemented(f"the pooling {quote(min(unknown))} in {quote(name)}")
    return tuple(mode for flag, mode in _POOLING_FLAGS.items() if flag in flags)


def _read_layer(files: TaskFiles, entry: _Entry) -> Layer:
    name = f"{entry.path}/config.json"
    read = files.parse_optional if entry.kind == "Normalize" else files.parse
    config = read(name, _LayerConfig)
    if {config.module_input_name, config.module_output_name or _POOLED} != {_POOLED}:
        raise not_implemented(f"a {entry.kind} module on {quote(config.module_input_name)}")
    if entry.kind == "Normalize":
        return "Normalize"
    if config.use_residual:
        raise not_implemented(f"'use_residual' in {quote(name)}")
    package, _, activation = config.activation_function.rpartition(".")
    if not package.startswith("torch.") or activation not in _OPERATORS:
        raise not_implemented(f"the activation {quote(config.activation_function)}")
    if (name := f"{entry.path}/{MODULE_WEIGHTS}") not in files.names:
        raise InvalidSettings(
            f"the Dense module has no {quote(name)}",
            hint="pickled weights are not read; save the model again with sentence-transformers",
        )
    try:
        weights = safetensors.numpy.load(files.read(name))
        weight, bias = weights["linear.weight"].T, weights.get("linear.bias")
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InvalidSettings(f"{quote(name)} has no weights that can be read: {error}") from None
    bias = None if bias is None else bias.astype(np.float32)
    return Dense(np.ascontiguousarray(weight, np.float32), bias, _OPERATORS[activation])
