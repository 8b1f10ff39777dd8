"""Convert the operators that work along axes: reductions, TopK, softmax and CumSum."""

from functools import partial

from onnx import TensorProto

from shapeserve.formats.mindir.call import Call, Operator, each
from shapeserve.formats.mindir.values import INTEGERS, WIDER, Tensor, Unsupported


def _reduce(operator: str, call: Call) -> Tensor:
    """No axes means all of them."""
    axes, dtype = call.integers("axis", ()), call.result.dtype
    if not axes and call.flag("skip_mode"):
        return call.x

    def apply(kind: str, operand: Tensor) -> Tensor:
        return call.emit(kind, operand, axes or None, keepdims=call.flag("keep_dims"))

    x = call.tensor("x", dtype)
    if dtype in INTEGERS and operator not in ("ReduceMax", "ReduceMin"):
        exact = call.exact.reduce(operator, call.to_tensor(x, TensorProto.INT64), apply)
        return call.emit("Cast", exact, to=dtype)
    reduced = apply(operator, call.to_tensor(x, WIDER.get(dtype)))
    return call.emit("Cast", reduced, to=dtype) if dtype in WIDER else reduced


def _position(operator: str, call: Call) -> Tensor:
    x = call.tensor("x", WIDER.get(call.x.dtype))
    if call.get("axis") is None:  # a scalar, whatever `keep_dims` says
        found = call.emit(operator, call.emit("Reshape", x, [-1]), keepdims=0)
    else:
        found = call.emit(operator, x, axis=call.integer("axis"), keepdims=call.flag("keep_dims"))
    return call.to_tensor(
        Tensor(found.name, TensorProto.INT64, call.result.shape), call.result.dtype
    )


def _position_and_value(extreme: str, call: Call) -> tuple[Tensor, Tensor]:
    axis, keep = call.integer("axis"), call.flag("keep_dims")
    value = call.emit(f"Reduce{extreme}", call.x, [axis], keepdims=keep)
    return _position(f"Arg{extreme}", call), value


def _top(call: Call) -> tuple[Tensor, Tensor]:
    values, positions = call.emit_several("TopK", 2, call.x, call.vector(call.get("k")))
    return values, call.emit("Cast", positions, to=TensorProto.INT32)


def _softmax(operator: str, call: Call) -> Tensor:
    axes = call.integers("axis", -1)
    if len(axes) != 1:
        raise Unsupported("over several axes")
    return call.emit(operator, call.x, axis=axes[0])


def _running_sum(call: Call) -> Tensor:
    return call.emit(
        "CumSum",
        call.tensor("x", call.result.dtype),
        call.scalar(call.integer("axis"), TensorProto.INT64),
        exclusive=call.flag("exclusive"),
        reverse=call.flag("reverse"),
    )


def _reducing(operator: str, last: str = "skip_mode") -> Operator:
    return Operator(partial(_reduce, operator), f"x axis keep_dims {last}")


OPERATORS = {
    **{name: _reducing(name) for name in ("ReduceSum", "ReduceMean", "ReduceProd")},
    **each("ReduceMax ReduceAny Max", _reducing("ReduceMax")),
    **each("ReduceMin ReduceAll Min", _reducing("ReduceMin")),
    **{f"{name}Ext": _reducing(f"Reduce{name}", "dtype") for name in ("Sum", "Mean", "Prod")},
    "Argmax": Operator(partial(_position, "ArgMax"), "x axis"),
    "Argmin": Operator(partial(_position, "ArgMin"), "x axis"),
    "ArgMaxExt": Operator(partial(_position, "ArgMax"), "x axis keep_dims"),
    "ArgMinExt": Operator(partial(_position, "ArgMin"), "x axis keep_dims"),
    "ArgMaxWithValue": Operator(partial(_position_and_value, "Max"), "x axis keep_dims"),
    "ArgMinWithValue": Operator(partial(_position_and_value, "Min"), "x axis keep_dims"),
    "TopK": Operator(_top, "x k"),
    "Softmax": Operator(partial(_softmax, "Softmax"), "x axis"),
    "LogSoftmax": Operator(partial(_softmax, "LogSoftmax"), "x axis"),
    "CumSum": Operator(_running_sum, "x axis exclusive reverse"),
}
