"""Read and write a graph's weights: the float tensors in initializers and Constant nodes."""

import copy
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import Message
from onnx import TensorProto, numpy_helper

from shapeserve.errors import (
    DtypeMismatch,
    InvalidModel,
    ShapeMismatch,
    UnknownTensor,
    quote,
    suggest,
)
from shapeserve.graph.traverse import FLOATS, all_graphs, all_tensors, constants
from shapeserve.tensors.dtypes import Array, parse_dtype

_PACKED_BITS = {"INT4": 4, "4E2M1": 4, "INT2": 2}  # by the end of the type's name
_PARTED = "shapeserve.parted:"  # in the metadata, before a copy's name; the value is its source


def weight_tensors(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """The weights' TensorProtos, not copied, by the name that nodes use for them."""
    found: dict[str, TensorProto] = {}
    for graph in all_graphs(model.graph):
        for name, tensor in constants(graph):
            if tensor.data_type in FLOATS:
                found.setdefault(name, tensor)
    return found


def embed_external_data(model: Message, data_dir: Path | None) -> None:
    """Read external weights into the graph. Their locations were checked when it was parsed."""
    if data_dir is not None:
        embed_tensors(model, lambda location: (data_dir / location).open("rb"))


def embed_tensors(model: Message, open_file: Callable[[str], BinaryIO]) -> None:
    for tensor in all_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            where = {entry.key: entry.value for entry in tensor.external_data}
            # onnx's own loader refuses hard links, which caches and backups often use.
            try:
                with open_file(where["location"]) as file:
                    file.seek(int(where.get("offset", 0)))
                    tensor.raw_data = file.read(byte_size(tensor))
            except (OSError, ValueError, OverflowError, MemoryError) as error:
                raise InvalidModel(f"cannot read the data of {quote(tensor.name)}") from error
            del tensor.external_data[:]
            tensor.ClearField("data_location")


def byte_size(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = (bits for suffix, bits in _PACKED_BITS.items() if name.endswith(suffix))
    bits = next(packed, 8 * dtype.itemsize)
    return (math.prod(tensor.dims) * bits + 7) // 8


def read_tensor(tensor: TensorProto, data_dir: Path | None) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        embed_external_data(tensor := copy.deepcopy(tensor), data_dir)
    return numpy_helper.to_array(tensor)


def read_weights(model: onnx.ModelProto) -> dict[str, Array]:
    """Call `embed_external_data` first."""
    return {name: numpy_helper.to_array(tensor) for name, tensor in weight_tensors(model).items()}


def note_parted(model: onnx.ModelProto, name: str, source: str) -> None:
    """Record that training gave a use of the weight `source` a copy of its own."""
    model.metadata_props.add(key=_PARTED + name, value=source)


def with_parted_copies(model: onnx.ModelProto, weights: Mapping[str, Array]) -> Mapping[str, Array]:
    """A whole set of weights from before they were parted also stands for their copies."""
    tensors = weight_tensors(model)
    sources = {
        name: entry.value
        for entry in model.metadata_props
        if entry.key.startswith(_PARTED) and (name := entry.key.removeprefix(_PARTED)) in tensors
    }
    if not sources or weights.keys() != tensors.keys() - sources.keys():
        return weights
    whole = dict(weights)
    for name, source in sources.items():  # in order, as a copy may have been parted again
        if source in whole:
            whole[name] = whole[source]
    return whole


def write_weights(model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    """Replace some weights in place; if any is unknown or does not fit, replace none."""
    tensors = weight_tensors(model) if weights else {}
    fitted = {}
    for name, array in weights.items():
        if name not in tensors:
            hint = suggest(name, tensors, "weights")
            raise UnknownTensor(f"unknown weight {quote(name)}", hint=hint, tensor=name[:200])
        fitted[name] = _fit(name, array, tensors[name])
    for name, array in fitted.items():
        tensors[name].CopyFrom(numpy_helper.from_array(array, tensors[name].name))


def _fit(name: str, array: Array, tensor: TensorProto) -> Array:
    dtype = parse_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if dtype.narrow and array.dtype == "float32":  # an `.npz` file stores narrow types as float32
        array = array.astype(dtype.numpy)
    if array.dtype != dtype.numpy:
        raise DtypeMismatch(
            f"weight {name!r}: expected {dtype}, got {array.dtype}",
            tensor=name,
            expected=dtype.name,
            got=str(array.dtype),
        )
    if array.size == 1 and not tensor.dims:  # a Triton config shows a scalar with dims of ones
        array = array.reshape(())
    if list(array.shape) != list(tensor.dims):
        raise ShapeMismatch(
            f"weight {name!r}: expected shape {list(tensor.dims)}, got {list(array.shape)}",
            tensor=name,
            expected=str(list(tensor.dims)),
            got=list(array.shape),
        )
    return array
