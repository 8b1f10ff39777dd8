"""Ascend's names for element types and memory formats."""

from shapeserve.errors import InvalidModel, quote, suggest
from shapeserve.tensors.dtypes import DType, parse_dtype

# Not ONNX's numbers: there, 1 is float32.
_NUMBERS = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    16: "complex64",
    17: "complex128",
    27: "bfloat16",
    29: "int4",
    30: "uint1",
    33: "complex32",
}
_UNSERVED = {"complex32", "complex64", "complex128", "uint1", "string", "hifloat8"}
_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "double": "float64",
    "bf16": "bfloat16",
}
_SERVED = [name for name in _NUMBERS.values() if name not in _UNSERVED]
_SERVED += ["float8_e4m3fn", "float8_e5m2"]

_PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC")
_TILED_MARKS = ("FRACTAL", "C0", "C1", "NZ")


def element_type(spelling: str | int) -> DType:
    """A dtype from its name, its `DT_` name or its number."""
    if isinstance(spelling, int):
        name = _NUMBERS.get(spelling, "")
    else:
        name = spelling.strip().lower().removeprefix("dt_")
    name = _ALIASES.get(name, name)
    if name in _UNSERVED:
        raise InvalidModel(f"the type {name} is not supported")
    if name not in _SERVED:
        hint = suggest(spelling, _SERVED, "types")
        raise InvalidModel(f"unknown type {quote(spelling)}", hint=hint)
    return parse_dtype(name)


def plain_format(spelling: str) -> str:
    name = spelling.strip().upper().removeprefix("FORMAT_")
    if name in _PLAIN_FORMATS:
        return name
    if any(mark in name for mark in _TILED_MARKS):
        raise InvalidModel(
            f"the format {quote(spelling)} is tiled for Ascend hardware, and is not supported",
            hint="describe the logical tensor: use its origin_format and origin_shape",
        )
    hint = suggest(spelling, _PLAIN_FORMATS, "formats")
    raise InvalidModel(f"unknown format {quote(spelling)}", hint=hint)
