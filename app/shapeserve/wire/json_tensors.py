"""From parsed JSON to the arrays that a signature takes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shapeserve.errors import (
    DtypeMismatch,
    InvalidRequest,
    ShapeMismatch,
    ShapeserveError,
    quote,
    suggest,
    wrong_shape,
)
from shapeserve.tensors.convert import MAX_RANK, cast, from_lists
from shapeserve.tensors.dtypes import INT64, Array, DType, parse_dtype
from shapeserve.tensors.selected_rows import SelectedRows
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec, Value, check_shape
from shapeserve.wire.json_blocks import Block, plain, without_blocks
from shapeserve.wire.limits import Limits

# `labels` is here so that an output can be sent on as an input.
_TENSOR_KEYS = {"name", "shape", "dtype", "datatype", "data", "fill", "labels", "parameters"}
_SELECTED_ROWS_KEYS = {"rows", "height", "value"}


def decode_inputs(inputs: Any, signature: Signature, limits: Limits) -> Tensors:
    """Read any form of the native API's `inputs`."""
    feeds = {}
    for name, value in by_name(inputs, signature).items():
        spec = signature.input(name)
        if value is not None or not spec.optional:
            feeds[name] = decode_value(value, spec, limits)
    return feeds


def by_name(inputs: Any, signature: Signature) -> Mapping[str, Any]:
    if type(inputs) is dict:
        if not signature.inputs.keys().isdisjoint(inputs) or not _is_bare(inputs, signature):
            return inputs
        if "name" in inputs:
            return named_tensors([inputs])
    elif type(inputs) is list and inputs and type(inputs[0]) is dict:
        if "name" in inputs[0] or [p.kind for p in signature.main_inputs] != ["sequence"]:
            return named_tensors(inputs)
    elif not signature.main_inputs and not plain(inputs):
        return {}
    return {signature.only_input().name: inputs}


def _is_bare(inputs: dict[str, Any], signature: Signature) -> bool:
    takes_map = [spec.kind for spec in signature.main_inputs] == ["map"]
    return not inputs.keys().isdisjoint(("data", "fill", "rows")) or (takes_map and bool(inputs))


def named_tensors(tensors: Iterable[Any]) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {}
    for position, tensor in enumerate(tensors):
        if type(tensor) is not dict or type(name := tensor.get("name")) is not str:
            raise InvalidRequest(f"inputs[{position}] must be an object with a 'name'")
        if name in named:
            raise InvalidRequest(f"input {quote(name)} is given twice", tensor=name[:200])
        named[name] = tensor
    return named


def decode_value(value: Any, spec: TensorSpec, limits: Limits) -> Value:
    if spec.kind == "tensor":
        return decode_tensor(value, spec, limits)
    if type(value) is dict and value.get("name") == spec.name and "data" in value:
        value = value["data"]
    value = plain(value)
    if spec.kind == "sequence" and type(value) is list:
        items = [TensorSpec(f"{spec.name}[{i}]", spec.dtype, spec.shape) for i in range(len(value))]
        arrays, elements = [], 0
        for item, data in zip(items, value, strict=True):
            arrays.append(decode_tensor(data, item, limits))
            elements += arrays[-1].size
            limits.check_tensor(spec.name, [elements], spec.dtype)
        return arrays
    if type(value) is dict and spec.key_dtype and spec.key_dtype.kind == "int":
        value = {_integer_key(key): item for key, item in value.items()}
    return spec.convert(value)


def _integer_key(key: str) -> int | str:
    try:
        return int(key)
    except ValueError:
        return key


def decode_tensor(value: Any, spec: TensorSpec, limits: Limits) -> Array:
    if type(value) is not dict:
        return _restore_empty_axes(_read_data(value, spec.dtype, spec.name, limits), spec)
    _check_keys(value, spec.name)
    if "rows" in value:
        return _decode_selected_rows(value, spec, limits)
    dtype, shape = reading_dtype(value, spec), declared_shape(value, spec, limits)
    if "fill" in value:
        filler = _read_data(value["fill"], dtype, spec.name, limits)
        if shape is None or filler.ndim:
            raise InvalidRequest(f"input {spec.name!r}: 'fill' is one value, and needs a 'shape'")
        if spec.dtype.kind == "string":
            copies = len(filler.item()) // spec.dtype.element_bytes + 1
            limits.check_tensor(spec.name, [*shape, copies], spec.dtype)
        # A broadcast view takes no memory until the request has been validated and scheduled.
        return np.broadcast_to(cast(filler, spec.dtype, spec.name), shape)
    array = _read_data(value["data"], dtype, spec.name, limits)
    array = _restore_empty_axes(array, spec) if shape is None else _reshape(array, shape, spec.name)
    return array if dtype is spec.dtype else cast(array, spec.dtype, spec.name)


def _decode_selected_rows(given: dict[str, Any], spec: TensorSpec, limits: Limits) -> Array:
    rows = _read_data(given["rows"], INT64, f"{spec.name}.rows", limits)
    value = _restore_empty_axes(_read_data(given["value"], spec.dtype, spec.name, limits), spec)
    try:
        selected = SelectedRows(rows, given["height"], value)
    except ShapeserveError as error:
        raise type(error)(f"input {spec.name!r}: {error}", tensor=spec.name) from error
    check_shape(spec.name, spec.shape, selected.dense_shape)
    limits.check_tensor(spec.name, selected.dense_shape, spec.dtype)
    return selected.to_dense(limits.max_tensor_bytes)


def _check_keys(tensor: dict[str, Any], name: str) -> None:
    if not _SELECTED_ROWS_KEYS.isdisjoint(tensor):
        if tensor.keys() - {"name", "dtype"} != _SELECTED_ROWS_KEYS:
            message = f"input {name!r}: selected rows have the keys 'rows', 'height' and 'value'"
            raise InvalidRequest(message, tensor=name)
        return
    if not _TENSOR_KEYS.issuperset(tensor):
        key = next(key for key in tensor if key not in _TENSOR_KEYS)
        hint = suggest(key, ("shape", "data", "dtype", "fill"), "keys")
        raise InvalidRequest(f"input {name!r}: unknown key {quote(key)}", hint=hint, tensor=name)
    if ("data" in tensor) == ("fill" in tensor):
        raise InvalidRequest(f"input {name!r} needs 'data' or else 'fill'", tensor=name)


def declared_dtype(tensor: Mapping[str, Any], spec: TensorSpec) -> DType:
    spelling = tensor.get("dtype", tensor.get("datatype"))
    if spelling is None:
        return spec.dtype
    try:
        declared = parse_dtype(spelling)
    except DtypeMismatch as error:
        raise DtypeMismatch(f"input {spec.name!r}: {error}", tensor=spec.name) from error
    if (declared.kind == "string") != (spec.dtype.kind == "string"):
        raise DtypeMismatch(
            f"input {spec.name!r}: expected {spec.dtype}, got {declared}",
            tensor=spec.name,
            expected=spec.dtype.name,
            got=declared.name,
        )
    return declared


def reading_dtype(tensor: Mapping[str, Any], spec: TensorSpec) -> DType:
    """The dtype to parse as. A declared float type is skipped, so that values are rounded once."""
    declared = declared_dtype(tensor, spec)
    return spec.dtype if declared.kind == "float" else declared


def declared_shape(
    tensor: Mapping[str, Any], spec: TensorSpec, limits: Limits
) -> tuple[int, ...] | None:
    sizes = plain(tensor.get("shape"))
    if sizes is None:
        return None
    if type(sizes) is not list or len(sizes) > MAX_RANK or not all(map(_is_size, sizes)):
        raise ShapeMismatch(
            f"input {spec.name!r}: 'shape' lists the data's sizes as whole numbers from 0, "
            f"got {quote(sizes)}",
            tensor=spec.name,
        )
    shape = tuple(map(int, sizes))
    limits.check_tensor(spec.name, shape, spec.dtype)
    return shape


def _is_size(size: Any) -> bool:
    return (type(size) is int or (type(size) is float and size.is_integer())) and 0 <= size < 2**63


def _read_data(data: Any, dtype: DType, name: str, limits: Limits) -> Array:
    if isinstance(data, Block):
        limits.check_tensor(name, data.shape, dtype)
        return data.to_array(dtype, name)
    if type(data) is list:
        data = without_blocks(data)
    array = from_lists(data, dtype, name)
    limits.check_tensor(name, array.shape, dtype)
    return array


def _reshape(array: Array, shape: tuple[int, ...], name: str) -> Array:
    if array.size != (count := math.prod(shape)):
        problem = f"shape {list(shape)} holds {count} elements, but the data has {array.size}"
        raise wrong_shape(name, problem, count, array.size)
    # Nested lists cannot express the axes after an empty one.
    if array.ndim > 1 and array.shape != (shape if array.size else shape[: array.ndim]):
        problem = f"'shape' says {list(shape)}, but the data is nested as {list(array.shape)}"
        raise wrong_shape(name, problem, list(shape), list(array.shape))
    return array.reshape(shape)


def _restore_empty_axes(array: Array, spec: TensorSpec) -> Array:
    """Take an empty array's missing axes from the signature: `[]` for [-1, 64] becomes [0, 64]."""
    if array.size or spec.shape.dims is None:
        return array
    hidden = spec.shape.dims[array.ndim :]
    if not all(dim.is_fixed for dim in hidden):
        return array
    return array.reshape(*array.shape, *(dim.size for dim in hidden))
