"""Which dtype to compute in, given the kernels that the CPU engine has."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from shapeserve.errors import InvalidModel
from shapeserve.tensors.dtypes import DType, parse_dtype

INT64 = parse_dtype("int64")

_FLOATS = "float32 float64"
_WIDE = f"int32 int64 {_FLOATS}"
_NUMBERS = f"int8 uint8 int16 uint16 uint32 uint64 {_WIDE}"
# float16 is left out even where it has a kernel, so that a result is rounded only once.
# An operator that is not here moves elements of any dtype.
_KERNELS = {
    operator: dtypes.split()
    for operators, dtypes in {
        "Add Sub Mul Div Abs Sign Less LessOrEqual Greater GreaterOrEqual": _NUMBERS,
        "Equal Tile Expand Size": f"bool {_NUMBERS}",
        "Max Min": f"int8 uint8 uint32 uint64 {_WIDE}",
        "Pad": f"bool int8 uint8 uint32 uint64 {_WIDE}",
        "Where TopK ArgMax ArgMin ReduceMax ReduceMin": f"uint8 {_WIDE}",
        "Neg Pow Range Einsum ReduceSum ReduceMean ReduceProd CumSum": _WIDE,
        "MatMul": f"uint32 uint64 {_WIDE}",
        "Unique": f"int64 {_FLOATS}",
        "Sqrt Reciprocal Floor Ceil Round Sin Cos Exp Log Sigmoid Tanh Mod Relu": _FLOATS,
        "Softmax LogSoftmax MaxPool": _FLOATS,
        "Erf Softplus Gelu LeakyRelu Conv AveragePool": "float32",
        "And Or Xor Not NonZero": "bool",
    }.items()
    for operator in operators.split()
}
_WIDER = [parse_dtype(name) for name in _WIDE.split()]
# These give the same bits whether or not the top one is read as a sign.
_SIGN_BLIND = {"Where", "Unique", "Einsum", "Neg", "CumSum"}


def common_dtype(dtypes: Sequence[DType]) -> DType:
    """The dtype that mixed operands are brought to. As on Ascend, a float outranks any integer."""
    floats = [dtype for dtype in dtypes if dtype.kind == "float"]
    common = parse_dtype(reduce(np.promote_types, (dtype.numpy for dtype in floats or dtypes)))
    if common.kind == "float" and not floats:
        raise InvalidModel("no type holds both uint64 and a signed integer")
    return common


def kernel_dtype(operator: str, dtype: DType) -> DType:
    """`dtype` if the operator has a kernel for it, else one that it has and that loses nothing."""
    kernels = _KERNELS.get(operator)
    if kernels is None or dtype.name in kernels:
        return dtype
    if dtype.name == "uint64" and operator in _SIGN_BLIND:
        return INT64
    for wider in _WIDER:
        if wider.name in kernels and _holds(wider, dtype):
            return wider
    raise InvalidModel(
        f"the type {dtype} is not supported: the CPU engine's {operator} takes {', '.join(kernels)}"
    )


def _holds(wide: DType, dtype: DType) -> bool:
    # numpy calls int64 to float64 safe, though it rounds.
    is_larger = wide.numpy.itemsize > dtype.numpy.itemsize
    return is_larger and bool(np.can_cast(dtype.numpy, wide.numpy))
