"""Recognise files that are not loadable models, to say what they are and what to do."""

from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

_EXPORT_AGAIN = "export the network again with mindspore.export(..., file_format='MINDIR')"
_USE_ORIGINAL = "load the MindIR or ONNX file that it was converted from"

ADVICE = {
    ".air": f"this is an AIR file, a graph that only Ascend chips run; {_EXPORT_AGAIN}",
    ".om": f"this is an OM file, a model compiled for one Ascend chip; {_USE_ORIGINAL}",
    ".ms": f"this is a .ms file, which only MindSpore Lite runs; {_USE_ORIGINAL}",
}

_BY_START = {
    (b"IMOD",): ADVICE[".om"],
    (b"version https://git-lfs",): "this is a Git LFS pointer; run `git lfs pull` to get the model",
    (b"PK\x03\x04",): (
        "this is a zip archive, such as a PyTorch or Keras checkpoint; export the model to ONNX"
    ),
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "this is a pickle; export the model to ONNX"
    ),
    (b"\x89HDF",): "this is an HDF5 file, such as a Keras checkpoint; export the model to ONNX",
    (b"\x1f\x8b",): "this is gzip data; unpack it first",
    (b"<",): "this is a web page, as a failed download leaves behind; download the model again",
}

_VARINT, _SIZED = 0, 2  # protobuf's wire types
# AIR has no magic. It is a protobuf with a name, two versions, graphs and attributes.
_AIR_GRAPH = (7, _SIZED)
_AIR_FIELDS = {(1, _SIZED), (2, _VARINT), (3, _SIZED), _AIR_GRAPH, (11, _SIZED)}
_AIR_OPERATOR = (6, _SIZED)


def describe_foreign(data: bytes) -> str | None:
    """What a file that did not parse as a model is, and how to get a loadable one, if known."""
    # First, because a FlatBuffer starts with an offset, which can look like any other magic.
    if data[4:8] in (b"MSL1", b"MSL2"):
        return ADVICE[".ms"]
    for starts, sentence in _BY_START.items():
        if data.startswith(starts):
            return sentence
    return ADVICE[".air"] if _is_air(data) else None


def _is_air(data: bytes) -> bool:
    try:
        fields = _fields(data)
        kinds = [(field.field_number, field.wire_type) for field in fields]
        if _AIR_GRAPH not in kinds or not _AIR_FIELDS.issuperset(kinds):
            return False
        graph = _fields(fields[kinds.index(_AIR_GRAPH)].data)
    except DecodeError:
        return False
    return any((field.field_number, field.wire_type) == _AIR_OPERATOR for field in graph)


def _fields(data: bytes) -> unknown_fields.UnknownFieldSet:
    return unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
