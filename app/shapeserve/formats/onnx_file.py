"""Parse an ONNX file, and confine its external data to its own folder."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from shapeserve.errors import InvalidModel
from shapeserve.formats.source import Source
from shapeserve.graph.traverse import all_tensors

_LOOK_ALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX",
    b"\x80\x02": "a pickle; export the model to ONNX",
    b"\x80\x04": "a pickle; export the model to ONNX",
    b"\x80\x05": "a pickle; export the model to ONNX",
    b"\x89HDF": "an HDF5 file, such as a Keras checkpoint; export it to ONNX",
    b"\x1f\x8b": "gzip data; unpack it first",
    b"<": "a web page, as a failed download leaves behind",
}


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    data_dir: Path | None = None  # what the locations of external data are relative to


def read_onnx(source: Source) -> OnnxFile:
    data = source.read()
    try:
        model = onnx.load_from_string(data)
    except DecodeError as error:
        raise _not_onnx(data) from error
    if not model.graph.output:
        raise _not_onnx(data)
    return OnnxFile(model, _locate_external_data(model, source))


def _not_onnx(data: bytes) -> InvalidModel:
    if not data:
        return InvalidModel("the model file is empty")
    for start, what in _LOOK_ALIKES.items():
        if data.startswith(start):
            return InvalidModel(f"not an ONNX model: it looks like {what}")
    return InvalidModel("not an ONNX model: it is damaged, cut short or in another format")


def _locate_external_data(model: onnx.ModelProto, source: Source) -> Path | None:
    """Check each location, then rewrite it past the operator's symlinks.

    The engine refuses links that leave the folder, and Hugging Face's cache is made of them.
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
    files = {location: source.companion(location) for location in {e.value for e in entries}}
    data_dir = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(data_dir).as_posix()
    return data_dir
