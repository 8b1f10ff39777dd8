"""Normalise the argument forms that `Model`'s methods accept."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shapeserve.errors import InvalidRequest, InvalidSettings, InvalidSpec, quote
from shapeserve.runtime.context import Context
from shapeserve.runtime.training.config import TrainCfg
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature
from shapeserve.tensors.spec import InputSpec
from shapeserve.tensors.tensor import Tensor

Dims: TypeAlias = Sequence[int | None] | Shape | None
Resizable: TypeAlias = Mapping[str, Dims | InputSpec] | Sequence[InputSpec | Tensor | str]
Weights: TypeAlias = Mapping[str, Array | Tensor] | Sequence[Tensor]


def in_python_order(
    model_type: Any, context: Any, key: Any, mode: Any, train_cfg: Any
) -> tuple[Any, Context, Any, Any, TrainCfg | None]:
    """Reorder `build`'s arguments if they came in a Java form, which has no model type."""
    if isinstance(context, TrainCfg):  # (graph, context, cfg)
        model_type, context, train_cfg = None, model_type, context
    elif isinstance(model_type, Context) and context is None:  # the key, if any, came by keyword
        model_type, context = None, model_type
    elif isinstance(model_type, Context | None) and not isinstance(context, Context | None):
        model_type, context, key, mode = None, model_type, context, key or mode
    if not isinstance(context, Context | None):
        raise InvalidSettings(f"context must be a Context, got {type(context).__name__}")
    if not isinstance(train_cfg, TrainCfg | None):
        raise InvalidSettings(f"train_cfg must be a TrainCfg, got {type(train_cfg).__name__}")
    return model_type, context or Context(), key, mode, train_cfg


def as_feeds(inputs: object, signature: Signature) -> dict[str, Any]:
    """From a dict, a list with one item for each input, or the only input's data."""
    if isinstance(inputs, Mapping):
        named = dict(inputs)
    elif isinstance(inputs, list | tuple) and _is_one_item_per_input(inputs, signature):
        names = [item.name for item in inputs if isinstance(item, Tensor)]
        if len(set(names)) != len(inputs) or not signature.inputs.keys() >= set(names):
            names = [spec.name for spec in signature.main_inputs]
            least = sum(not spec.optional for spec in signature.main_inputs)
            if not least <= len(inputs) <= len(names):
                raise InvalidRequest(f"the model has {len(names)} inputs, got {len(inputs)}")
        named = dict(zip(names, inputs, strict=False))
    else:
        named = {signature.only_input().name: inputs}
    return {
        name: data.numpy() if isinstance(data, Tensor) else data for name, data in named.items()
    }


def _is_one_item_per_input(items: Sequence[object], signature: Signature) -> bool:
    """Plain nested lists for a model of one input are that input's data."""
    required = [spec for spec in signature.main_inputs if not spec.optional]
    return len(required or signature.main_inputs) != 1 or all(
        hasattr(item, "__array__") for item in items
    )


def as_names(names: Any, argument: str) -> list[str] | None:
    """From one name, or any collection of them."""
    if names is None:
        return None
    listed = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidRequest(f"{argument} takes a list of names, got {quote(names)}")
    return listed


def as_flag(flag: object, argument: str) -> bool:
    if not isinstance(flag, int | np.bool_ | np.integer):
        raise InvalidRequest(f"{argument} is True or False, got {quote(flag)}")
    return bool(flag)


def as_choice(flag: object, argument: str) -> bool | None:
    return None if flag is None else as_flag(flag, argument)


def as_output_path(file_name: object) -> Path:
    text = os.fspath(file_name) if isinstance(file_name, os.PathLike) else file_name
    if not isinstance(text, str) or "\0" in text:
        raise InvalidRequest(f"export takes the path of a file, got {quote(file_name)}")
    return Path(text)


def as_specs(inputs: Resizable, dims: Sequence[Dims] | None = None) -> list[InputSpec]:
    if isinstance(inputs, Mapping) and dims is None:
        return [
            shape.model_copy(update={"name": name})
            if isinstance(shape, InputSpec)
            else InputSpec(shape, name=name)
            for name, shape in inputs.items()
        ]
    if isinstance(inputs, list | tuple):
        if dims is None and all(isinstance(item, InputSpec) for item in inputs):
            return list(inputs)
        if isinstance(dims, list | tuple) and len(dims) == len(inputs):
            names = [getattr(item, "name", item) for item in inputs]
            return [InputSpec(shape, name=name) for name, shape in zip(names, dims, strict=True)]
    raise InvalidSpec(
        "resize takes a list of tensors with a list of as many shapes, "
        "a dict of shapes by name, or a list of InputSpec"
    )


def as_weights(weights: Weights) -> dict[str, Array]:
    """Returns copies, so that the caller can keep modifying its arrays."""
    if isinstance(weights, list | tuple) and all(isinstance(item, Tensor) for item in weights):
        named: Mapping[str, Any] = {tensor.name: tensor for tensor in weights}
        if len(named) < len(weights):
            raise InvalidRequest("a weight is given twice")
    elif isinstance(weights, Mapping):
        named = weights
    else:
        raise InvalidRequest(f"weights are a list of tensors or a dict, got {quote(weights)}")
    if not named:
        raise InvalidRequest("no weights were given")
    return {str(name): np.array(Tensor(data, str(name))) for name, data in named.items()}
