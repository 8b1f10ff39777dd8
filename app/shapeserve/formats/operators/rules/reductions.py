"""Rules for the operators that sum, rank or search along axes."""

from shapeserve.errors import InvalidModel
from shapeserve.formats.operators.builder import INT64, Builder, Value, kernel_dtype
from shapeserve.formats.operators.call import Call, checked_axis
from shapeserve.tensors.dtypes import BOOL


def reduction(kind: str, g: Builder, call: Call, *, noop: bool = True) -> Value:
    """`noop` is the default of `noop_with_empty_axes`: whether no axes means no reduction."""
    x, axes = call["x"], call.vector("axes")
    keeps_all = call.flag("noop_with_empty_axes", noop)
    if axes.constant is not None:
        listed = [checked_axis("axes", axis, x.rank) for axis in call.known("axes")]
        if not listed and keeps_all:
            return x
        # The engine leaves a negative axis of an empty tensor unreduced.
        axes = g.constant(sorted({_positive(axis, x) for axis in listed}))
    if axes.constant is None or x.rank is None:
        axes = g.where(g.op("Less", axes, 0), g.op("Add", axes, g.rank_of(x)), axes)
    options = {"keepdims": call.flag("keep_dims"), "noop_with_empty_axes": keeps_all}

    def apply(operator: str, operand: Value) -> Value:
        return g.op(operator, operand, args=[axes], **options)

    if x.dtype.kind != "int" or kind in ("ReduceMax", "ReduceMin"):
        return apply(kind, x)
    if x.dtype.name == "uint64" and kind == "ReduceSum":  # whose bits are those of an int64's
        return g.cast(g.integers.reduce(kind, g.cast(x, INT64), apply), x.dtype)
    return g.integers.reduce(kind, g.cast(g.cast(x, kernel_dtype(kind, x.dtype)), INT64), apply)


def cumsum(g: Builder, call: Call) -> Value:
    x = call["x"]
    axis = call.single("axis", index=True) if call.has("axis") else g.constant(0)
    if axis.constant is not None:
        checked_axis("axis", axis.constant.item(), x.rank)
    exclusive, reverse = call.flag("exclusive"), call.flag("reverse")
    return g.op("CumSum", x, args=[axis], exclusive=exclusive, reverse=reverse)


def arg_extreme(kind: str, g: Builder, call: Call) -> Value:
    x = call["x"]
    return g.op(f"Arg{kind}", x, axis=_positive(call.known_axis("dimension", x), x), keepdims=0)


def arg_extreme_with_value(kind: str, g: Builder, call: Call) -> list[Value]:
    x, keep = call["x"], call.flag("keep_dims")
    axis = _positive(call.axis("dimension", None, x.rank), x)
    return [
        g.op(f"Arg{kind}", x, axis=axis, keepdims=keep),
        g.op(f"Reduce{kind}", x, args=[[axis]], keepdims=keep),
    ]


def _positive(axis: int, x: Value) -> int:
    return axis % x.rank if x.rank else axis


def top_k(g: Builder, call: Call) -> list[Value]:
    """Always sorted, which is one of the orders that `sorted: false` allows."""
    x, k = call["x"], call.single("k", index=True, shape=[1])
    if k.constant is not None and k.constant.item() < 0:
        raise InvalidModel(f"'k' cannot be negative, got {k.constant.item()}")
    axis, largest = call.axis("dim", -1, x.rank), call.flag("largest", True)
    if k.constant is not None and k.constant.item() == 0:
        # ONNX takes a k of 0 only at run time.
        nothing = g.op("Slice", x, args=[[0], [0], [axis]])
        return [nothing, g.cast(nothing, INT64)]
    x = g.cast(x, kernel_dtype("TopK", x.dtype))
    return g.node("TopK", [x, k], [x.dtype, INT64], axis=axis, largest=largest)


def unique(g: Builder, call: Call) -> list[Value]:
    x = call["x"]
    x = g.cast(x, kernel_dtype("Unique", x.dtype))
    values, _, places = g.node("Unique", [x], [x.dtype, INT64, INT64], sorted=0)
    return [values, places]


def where(g: Builder, call: Call) -> Value:
    return g.op("Transpose", _coordinates(g, call["x"]), perm=[1, 0])


def non_zero(g: Builder, call: Call) -> Value:
    return _coordinates(g, call["x"]) if call.flag("transpose") else where(g, call)


def _coordinates(g: Builder, x: Value) -> Value:
    """The indices of the non-zero elements, with one row for each axis."""
    found = g.op("NonZero", g.cast(x, BOOL))
    # The engine gives a scalar one row, though it has no axis.
    return found if x.rank else g.op("Slice", found, args=[[0], g.rank_of(x), [0]])
