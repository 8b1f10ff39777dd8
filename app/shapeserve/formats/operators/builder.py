"""Build ONNX nodes as expressions, with casts where the CPU engine has no kernel for a dtype."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shapeserve.engine.messages import check_name
from shapeserve.errors import InvalidModel
from shapeserve.formats.integers import Integers
from shapeserve.tensors.dtypes import BOOL, Array, DType, parse_dtype
from shapeserve.tensors.shapes import Shape

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_COUNTS = {"Shape", "Size", "NonZero", "ArgMax", "ArgMin"}
# Index arithmetic on constants is folded here, so that shape inference sees its result.
_MAX_FOLDED = 64
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Less": np.less,
    "Equal": np.equal,
    "Where": np.where,
    "Gather": np.take,
}
INT64 = parse_dtype("int64")

_FLOATS = "float32 float64"
_WIDE = f"int32 int64 {_FLOATS}"
_NUMBERS = f"int8 uint8 int16 uint16 uint32 uint64 {_WIDE}"
# The dtypes that the CPU engine has kernels for. float16 is always left out, so that a result is
# rounded only once. An operator that is not listed only moves elements, of any dtype.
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
# These give the same bits for uint64 and int64.
_SIGN_AGNOSTIC = {"Where", "Unique", "Einsum", "Neg", "CumSum"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Its shape is known only for inputs and constants."""

    name: str
    dtype: DType
    shape: Shape = field(default=Shape(None))
    constant: Array | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape.dims is None else len(self.shape.dims)


# A plain number takes the dtype of the operands beside it.
Term: TypeAlias = Value | float
Indices: TypeAlias = Value | Sequence[int] | int


def onnx_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


class Builder:
    def __init__(self, label: str, taken: Collection[str]) -> None:
        """Nodes are named after `label`; `taken` are the names of the user's tensors."""
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self._label = label
        self._names = (name for n in count() if (name := f"{label}:{n}") not in taken)

    def constant(self, values: object, dtype: DType = INT64) -> Value:
        with np.errstate(all="ignore"):
            array = np.asarray(values).astype(dtype.numpy)
        return Value(next(self._names), dtype, Shape(array.shape), array)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if value.constant is not None and dtype is INT64 and value.dtype.kind == "int":
            return self.constant(value.constant)
        [made] = self.node("Cast", [value], [dtype], to=onnx_type(dtype))
        return Value(made.name, dtype, value.shape)

    def op(self, kind: str, *terms: Term, args: Sequence[Indices] = (), **attributes: Any) -> Value:
        """One node over `terms`, which share a dtype, followed by the int64 inputs `args`.

        The result may be wider than the terms: it is narrowed when it becomes an output.
        """
        values, dtype = self._unify(kind, terms)
        result = BOOL if kind in _COMPARISONS else INT64 if kind in _COUNTS else values[0].dtype
        inputs = [*values, *(a if isinstance(a, Value) else self.constant(a) for a in args)]
        [made] = self.node(kind, inputs, [result], **attributes)
        return made if kind in _COUNTS else self._restore_unsigned(made, dtype)

    def where(self, condition: Value, then: Term, otherwise: Term) -> Value:
        values, dtype = self._unify("Where", (then, otherwise))
        [made] = self.node("Where", [condition, *values], [values[0].dtype])
        return self._restore_unsigned(made, dtype)

    @property
    def integers(self) -> Integers[Value]:
        return Integers(self.op, self._require_zero)

    def _require_zero(self, value: Value, message: str) -> Value:
        [zeros] = self.node("Gather", [self.constant([0]), value], [INT64], axis=0)
        self.nodes[-1].name = check_name(message)
        return zeros

    def reshape(self, value: Value, shape: Indices) -> Value:
        return self.op("Reshape", value, args=[shape], allowzero=1)

    def shape_of(self, value: Value, **span: Any) -> Value:
        return self.op("Shape", value, **span)

    def rank_of(self, value: Value) -> Value:
        """The rank, as a vector of one element."""
        if value.rank is not None:
            return self.constant([value.rank])
        return self.shape_of(self.shape_of(value))

    def append_axes(self, value: Value, number: Value) -> Value:
        """Append `number` axes of size 1, so that `value` broadcasts from the left."""
        if number.constant is not None:
            axes = range(-number.constant.item(), 0)
            return self.op("Unsqueeze", value, args=[axes]) if axes else value
        ones = self.op("Expand", self.constant(1), args=[self.op("Max", number, 0)])
        return self.reshape(value, self.op("Concat", self.shape_of(value), ones, axis=0))

    def node(
        self, kind: str, inputs: Sequence[Value], results: Sequence[DType], **attributes: Any
    ) -> list[Value]:
        """Add one node, with no casts."""
        if not attributes and (folded := self._fold(kind, inputs)):
            return [folded]
        for value in inputs:
            if value.constant is not None and value.name not in self.initializers:
                self.initializers[value.name] = numpy_helper.from_array(value.constant, value.name)
        outputs = [Value(next(self._names), dtype) for dtype in results]
        reads, writes = ([value.name for value in values] for values in (inputs, outputs))
        label = f"{self._label}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, reads, writes, name=label, **attributes))
        return outputs

    def _unify(self, kind: str, terms: Sequence[Term]) -> tuple[list[Value], DType]:
        dtype = common_dtype([term.dtype for term in terms if isinstance(term, Value)] or [INT64])
        kernel = kernel_dtype(kind, dtype)
        return [
            self.cast(term, kernel) if isinstance(term, Value) else self.constant(term, kernel)
            for term in terms
        ], dtype

    def _restore_unsigned(self, value: Value, operands: DType) -> Value:
        """Cast back a uint64 value that went through a node as int64."""
        is_borrowed = operands.name == "uint64" and value.dtype is INT64
        return self.cast(value, operands) if is_borrowed else value

    def _fold(self, kind: str, inputs: Sequence[Value]) -> Value | None:
        arrays = [
            value.constant
            for value in inputs
            if value.constant is not None and value.dtype in (INT64, BOOL)
        ]
        if kind not in _FOLDS or len(arrays) < len(inputs):
            return None
        if any(array.ndim > 1 or array.size > _MAX_FOLDED for array in arrays):
            return None
        try:
            result = np.asarray(_FOLDS[kind](*arrays))
        except (ValueError, IndexError):
            return None  # emit the node instead, so that the error names it
        return self.constant(result, parse_dtype(result.dtype))


def common_dtype(dtypes: Sequence[DType]) -> DType:
    """The dtype that mixed operands are promoted to. As on Ascend, any float beats any integer."""
    floats = [dtype for dtype in dtypes if dtype.kind == "float"]
    common = parse_dtype(reduce(np.promote_types, (dtype.numpy for dtype in floats or dtypes)))
    if common.kind == "float" and not floats:
        raise InvalidModel("no type holds both uint64 and a signed integer")
    return common


def kernel_dtype(operator: str, dtype: DType) -> DType:
    """`dtype` if the operator has a kernel for it, or else a wider one that holds it exactly."""
    kernels = _KERNELS.get(operator)
    if kernels is None or dtype.name in kernels:
        return dtype
    if dtype.name == "uint64" and operator in _SIGN_AGNOSTIC:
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
