"""Convert arithmetic, comparisons and activations."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from onnx import TensorProto, helper

from shapeserve.formats.integers import exponent_bits
from shapeserve.formats.mindir.call import Call, Operator, each
from shapeserve.formats.mindir.operators import doubles
from shapeserve.formats.mindir.values import INTEGERS, WIDER, Tensor, Unsupported
from shapeserve.graph.traverse import FLOATS

_Formula: TypeAlias = Callable[..., Tensor]  # takes the call, then its operands

_BOOL = TensorProto.BOOL
_FLOOR = 2  # as a rounding mode


def _operands(call: Call, names: str, dtype: int) -> list[Tensor]:
    """Cast the operands. A uniform one becomes a scalar if another has the result's shape.

    MindSpore folds `zeros_like(x)` and similar calls at the exported size, which would fix it.
    """
    tensors = [
        call.to_tensor(value, None if isinstance(value, Tensor) else dtype)
        for value in map(call.get, names.split())
    ]
    is_sized = any(t.fill is None and t.shape == call.result.shape for t in tensors)
    return [
        call.scalar(t.fill, dtype) if is_sized and t.fill is not None else call.to_tensor(t, dtype)
        for t in tensors
    ]


def _formula(formula: _Formula, operands: str = "x", arguments: str = "") -> Operator:
    """Cast the operands to the result's type, as MindSpore does and ONNX does not."""

    def convert(call: Call) -> Tensor:
        dtype = call.result.dtype
        result = formula(call, *_operands(call, operands, WIDER.get(dtype, dtype)))
        return call.emit("Cast", result, to=dtype) if dtype in WIDER else result

    return Operator(convert, f"{operands} {arguments}")


def _same(operator: str, operands: str = "x", **attributes: float | str) -> Operator:
    return _formula(lambda call, *tensors: _emit(call, operator, *tensors, **attributes), operands)


def _emit(call: Call, operator: str, *tensors: Tensor, **attributes: float | str) -> Tensor:
    if call.result.dtype == TensorProto.DOUBLE and operator in doubles.FORMULAS:
        return doubles.FORMULAS[operator](doubles.Doubles(call), *tensors, **attributes)
    return call.emit(operator, *tensors, **attributes)


def _scaled(operator: str) -> Operator:
    return _formula(
        lambda call, a, b, alpha: call.emit(operator, a, call.emit("Mul", b, alpha)), "a b alpha"
    )


def _with_alpha(operator: str) -> Operator:
    return _formula(
        lambda call, x: _emit(call, operator, x, alpha=call.number("alpha", 1)), "x", "alpha"
    )


def _common_type(call: Call) -> int:
    a, b = call.tensor("a").dtype, call.tensor("b").dtype
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if not isinstance(call.get("b"), Tensor) and a in FLOATS:
        return a
    promoted = np.promote_types(*map(helper.tensor_dtype_to_np_dtype, (a, b)))
    return helper.np_dtype_to_tensor_dtype(promoted)


def _comparison(operator: str, *, negated: bool = False) -> Operator:
    def convert(call: Call) -> Tensor:
        dtype = _common_type(call)
        result = call.emit(operator, *_operands(call, "a b", WIDER.get(dtype, dtype)))
        return call.emit("Not", result) if negated else result

    return Operator(convert, "a b")


def _logical(operator: str, operands: str = "a b") -> Operator:
    return Operator(lambda call: call.emit(operator, *_operands(call, operands, _BOOL)), operands)


def _where(call: Call, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return call.emit("Where", call.tensor("condition", _BOOL), chosen, otherwise)


def _power(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in INTEGERS:
        return call.emit("Pow", a, b)
    bits = exponent_bits(b.array, helper.tensor_dtype_to_np_dtype(b.dtype).itemsize)
    base, exponent = (call.to_tensor(tensor, TensorProto.INT64) for tensor in (a, b))
    return call.emit("Cast", call.exact.power(base, exponent, bits), to=a.dtype)


def _floor_divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return call.emit("Floor", call.emit("Div", a, b))
    return call.emit("Div", call.emit("Sub", a, call.emit("Mod", a, b)), b)


def _rounded_divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if call.get("rounding_mode") is None:
        return call.emit("Div", a, b)
    if call.integer("rounding_mode") != _FLOOR:
        raise Unsupported("with a rounding mode other than floor")
    return _floor_divide(call, a, b)


def _floor_remainder(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return call.emit("Sub", a, call.emit("Mul", _floor_divide(call, a, b), b))
    return call.emit("Mod", a, b)


def _relu(call: Call, x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return call.emit("Relu", x)
    return call.emit("Max", x, call.scalar(0, x.dtype))


def _relu6(call: Call, x: Tensor) -> Tensor:
    return call.emit("Clip", x, call.scalar(0, x.dtype), call.scalar(6, x.dtype))


def _clamp(call: Call, x: Tensor) -> Tensor:
    for operator, bound in (("Max", "min"), ("Min", "max")):
        if call.get(bound) is not None:
            x = call.emit(operator, x, call.tensor(bound, call.result.dtype))
    return x


def _gelu(call: Call, x: Tensor) -> Tensor:
    approximate = call.choice("approximate", ("none", "tanh"), "none")
    return _emit(call, "Gelu", x, approximate=approximate)


def _fast_gelu(call: Call, x: Tensor) -> Tensor:
    scaled = call.emit("Mul", x, call.scalar(1.702, x.dtype))
    return call.emit("Mul", x, call.emit("Sigmoid", scaled))


def _round(call: Call, x: Tensor) -> Tensor:
    if call.integer("decimals", 0):
        raise Unsupported("with decimals")
    return call.emit("Round", x) if x.dtype in FLOATS else x


def _cast(call: Call) -> Tensor:
    # Use the result's type, since each release writes the argument differently.
    return call.emit("Cast", call.x, to=call.result.dtype)


_SAME_NAME = """Abs Ceil Cos Erf Exp Floor Log Mish Neg Reciprocal Sigmoid Sign Sin Softplus
    Softsign Sqrt Tanh"""

OPERATORS = {
    **{name: _same(name) for name in _SAME_NAME.split()},
    "Add": _same("Add", "a b"),
    "Sub": _same("Sub", "a b"),
    **each("Mul Muls", _same("Mul", "x value")),
    **each("Div Divs RealDiv", _same("Div", "a b")),
    **each("AddExt AddScalar", _scaled("Add")),
    **each("SubExt SubScalar", _scaled("Sub")),
    **each("Pow PowTensorScalar PowScalarTensor ScalarPow", _formula(_power, "a b")),
    "FloorDiv": _formula(_floor_divide, "a b"),
    **each(
        "FloorMod RemainderTensorScalar RemainderTensorTensor",
        _formula(_floor_remainder, "a b"),
    ),
    "Maximum": _same("Max", "a b"),
    "Minimum": _same("Min", "a b"),
    "DivMod": _formula(_rounded_divide, "a b", "rounding_mode"),
    "AddN": Operator(lambda call: call.emit("Sum", *call.tensors("x", call.result.dtype))),
    "Square": _formula(lambda call, x: call.emit("Mul", x, x)),
    "Rsqrt": _formula(lambda call, x: call.emit("Reciprocal", call.emit("Sqrt", x))),
    "Round": _formula(_round, "x", "decimals"),
    **each("ClampScalar ClampTensor", _formula(_clamp, "x", "min max")),
    **each("Cast ScalarCast ScalarToTensor", Operator(_cast)),
    "Equal": _comparison("Equal"),
    "NotEqual": _comparison("Equal", negated=True),
    "Greater": _comparison("Greater"),
    **each("GreaterEqual GreaterEqualScalar", _comparison("GreaterOrEqual")),
    **each("Less LessScalar", _comparison("Less")),
    "LessEqual": _comparison("LessOrEqual"),
    "LogicalAnd": _logical("And"),
    "LogicalOr": _logical("Or"),
    "LogicalNot": _logical("Not", "x"),
    "Select": _formula(_where, "a b")._replace(parameters="condition a b"),
    **each(
        "MaskedFill MaskedFillScalar",
        _formula(_where, "value x")._replace(parameters="x condition value"),
    ),
    "ReLU": _formula(_relu),
    "ReLU6": _formula(_relu6),
    "HSwish": _same("HardSwish"),
    "HSigmoid": _same("HardSigmoid", alpha=1 / 6, beta=0.5),
    "SiLU": _formula(lambda call, x: call.emit("Mul", x, call.emit("Sigmoid", x))),
    "SeLU": _same("Selu"),
    "GeLU": _same("Gelu", approximate="tanh"),
    "FastGeLU": _formula(_fast_gelu),
    "GeluExt": _formula(_gelu, "x", "approximate"),
    **each("Elu EluExt", _with_alpha("Elu")),
    "CeLU": _with_alpha("Celu"),
    "LeakyReLUExt": _with_alpha("LeakyRelu"),
}
