"""Parse an ONNX file, and confine its external data to its own folder."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from shapeserve.errors import InvalidModel, quote
from shapeserve.files import cannot_read
from shapeserve.formats.encrypted import cipher_of, decrypt
from shapeserve.formats.readers import Reader
from shapeserve.graph.int8 import Int8
from shapeserve.graph.traverse import all_tensors
from shapeserve.graph.weights import byte_size, embed_external_data, embed_tensors

_MAX_EMBEDDED_BYTES = 1 << 30  # with the rest of the graph, it must stay below 2 GiB


@dataclass(frozen=True)
class Cipher:
    key: bytes = field(repr=False)
    mode: str


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    data_dir: Path | None = None  # external data locations are relative to this
    cipher: Cipher | None = None  # the key and mode that decrypted it
    int8: Int8 | None = None  # applied as an engine starts, so that other edits see plain products


def parse_onnx(data: bytes) -> onnx.ModelProto | None:
    try:
        model = onnx.load_from_string(data)
    except DecodeError:
        return None
    return model if model.ir_version and model.graph.output else None


def read_companion(reader: Reader, location: str, cipher: Cipher | None) -> bytes:
    """Read a file that the model refers to, decrypting it if necessary."""
    try:
        data = reader.companion(location).read_bytes()
    except OSError as error:
        raise InvalidModel(f"cannot read {quote(location)}: {error.strerror}") from error
    return decrypt(data, cipher.key) if cipher and cipher_of(data) else data


def place_external_data(
    model: onnx.ModelProto, reader: Reader, cipher: Cipher | None
) -> Path | None:
    """Check each external data location, and rewrite it with its symlinks resolved.

    The engine refuses links that leave the folder, and Hugging Face's cache consists of such links.
    """
    entries = []
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.external_data:
            locations = [entry for entry in tensor.external_data if entry.key == "location"]
            if not locations:
                raise InvalidModel("a tensor is marked as external data, but names no file")
            entries += locations
    if not entries:
        return None
    files = {name: reader.companion(name).resolve() for name in {e.value for e in entries}}
    if cipher is not None:  # the engine cannot read encrypted files
        plain = cache(lambda location: read_companion(reader, location, cipher))
        _require_whole(model, lambda location: len(plain(location)))
        embed_tensors(model, lambda location: BytesIO(plain(location)))
        return None
    _require_whole(model, cache(lambda location: files[location].stat().st_size))
    data_dir = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(data_dir).as_posix()
    _embed_what_would_be_mapped(model, data_dir)
    return data_dir


def mapped_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """The engine copies the main graph's initializers, and maps any other tensor from its file."""
    graph = model.graph
    empty = [tensor for tensor in graph.initializer if 0 in tensor.dims]
    parts = (*graph.node, *graph.sparse_initializer, *model.functions, *empty)
    return [t for part in parts for t in all_tensors(part) if t.data_location == t.EXTERNAL]


def _embed_what_would_be_mapped(model: onnx.ModelProto, data_dir: Path) -> None:
    tensors = mapped_tensors(model)
    if sum(map(byte_size, tensors)) <= _MAX_EMBEDDED_BYTES:
        for tensor in tensors:
            embed_external_data(tensor, data_dir)


def _require_whole(model: onnx.ModelProto, size_of: Callable[[str], int]) -> None:
    for tensor in all_tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        where = {entry.key: entry.value for entry in tensor.external_data}
        try:
            size, end = size_of(where["location"]), int(where.get("offset", 0)) + byte_size(tensor)
        except OSError as error:
            raise InvalidModel(cannot_read(error)) from error
        except (ValueError, KeyError) as error:
            raise InvalidModel(f"tensor {quote(tensor.name)} has a bad offset or type") from error
        if size < end:
            raise InvalidModel(
                f"external data {quote(where['location'])} is cut short or belongs to another "
                f"model: it has {size:,} bytes, and tensor {quote(tensor.name)} ends at {end:,}",
                hint="copy or download it again",
            )
