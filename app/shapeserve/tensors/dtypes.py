"""The element types that ONNX Runtime runs, and their spellings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shapeserve.errors import DtypeMismatch, quote, suggest

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["bool", "int", "float", "string"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    numpy: np.dtype[Any]
    kind: Kind
    onnx_name: str
    protocol_name: str  # in the Open Inference Protocol
    narrow: bool = False  # numpy knows it only through ml_dtypes

    def __str__(self) -> str:
        return self.name

    @cached_property
    def element_bytes(self) -> int:
        """What one counts for in a limit. Even an empty string is an object of its own."""
        return 64 if self.kind == "string" else self.numpy.itemsize

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self.kind == "bool":
            return 0, 1
        info = ml_dtypes.iinfo(self.numpy)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)


def _narrow(name: str, kind: Kind, protocol_name: str | None = None) -> DType:
    numpy = np.dtype(getattr(ml_dtypes, name))
    return DType(name, numpy, kind, name.replace("_", ""), protocol_name or name.upper(), True)


BOOL = DType("bool", np.dtype("bool"), "bool", "bool", "BOOL")
FLOAT32 = DType("float32", np.dtype("float32"), "float", "float", "FP32")
FLOAT64 = DType("float64", np.dtype("float64"), "float", "double", "FP64")
STRING = DType("string", np.dtype(object), "string", "string", "BYTES")
DTYPES = (
    BOOL,
    FLOAT32,
    FLOAT64,
    STRING,
    DType("float16", np.dtype("float16"), "float", "float16", "FP16"),
    *(
        DType(name, np.dtype(name), "int", name, name.upper())
        for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    ),
    _narrow("bfloat16", "float", "BF16"),
    *(
        _narrow(f"float8_{layout}", "float")
        for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    ),
    *(_narrow(name, "int") for name in ("int4", "uint4", "int2", "uint2")),
)

_USER_DEFINED = 2
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}
_BY_NAME = {
    spelling.lower(): dtype
    for dtype in DTYPES
    for spelling in (dtype.name, dtype.onnx_name, dtype.protocol_name)
}
_BY_NAME |= {"half": _BY_NAME["float16"], "str": STRING, "object": STRING}
INT64 = _BY_NAME["int64"]


def widen(array: Array) -> Array:
    """Convert an ml_dtypes array to a standard dtype, losslessly. Others are returned as is."""
    if array.dtype.isbuiltin != _USER_DEFINED:
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def parse_dtype(spelling: object) -> DType:
    """A dtype from any of its names in any case, or from a numpy dtype or scalar type."""
    if isinstance(spelling, DType):
        return spelling
    found = None
    if isinstance(spelling, str):
        found = _BY_NAME.get(spelling.lower())
    elif isinstance(spelling, np.dtype | type):
        numpy = np.dtype(spelling)
        if numpy.kind in "SUT":
            return STRING
        found = _BY_NUMPY.get(numpy if numpy.isnative else numpy.newbyteorder())
    if found is None:
        hint = suggest(spelling, [dtype.name for dtype in DTYPES], "dtypes")
        raise DtypeMismatch(f"unknown dtype {quote(spelling)}", hint=hint)
    return found
