"""Rules for arithmetic, activations, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from shapeserve.errors import InvalidModel, quote
from shapeserve.formats.integers import exponent_bits
from shapeserve.formats.operators.builder import INT64, Builder, Value, common_dtype, kernel_dtype
from shapeserve.formats.operators.call import Call, Rule, as_float
from shapeserve.formats.operators.description import element_type
from shapeserve.tensors.dtypes import BOOL, FLOAT64

_MAX_DECIMALS = 38  # float32 holds no higher power of ten


def direct(kind: str, *names: str, **attributes: Any) -> Rule:
    """The ONNX operator `kind`, applied to these inputs as they are."""
    return lambda g, call: g.op(kind, *(call[name] for name in names), **attributes)


def binary(kind: str) -> Rule:
    return partial(arithmetic, lambda g, a, b: g.op(kind, a, b))


def arithmetic(formula: Callable[[Builder, Value, Value], Value], g: Builder, call: Call) -> Value:
    """Promote with the output's type too, so integers divided into a float keep the fraction."""
    a, b = call["x1"], call["x2"]
    dtype = common_dtype([a.dtype, b.dtype, call.result_dtype])
    return formula(g, g.cast(a, dtype), g.cast(b, dtype))


def logical(kind: str, *names: str) -> Rule:
    return lambda g, call: g.op(kind, *(g.cast(call[name], BOOL) for name in names))


def whole(kind: str, g: Builder, call: Call) -> Value:
    x = call["x"]
    return g.op(kind, x) if x.dtype.kind == "float" else x


def add_n(g: Builder, call: Call) -> Value:
    return reduce(partial(g.op, "Add"), call.group("x"))


def divide(g: Builder, a: Value, b: Value) -> Value:
    if not a.dtype.name.startswith("int"):
        return g.op("Div", a, b)
    # Dividing the smallest integer by -1 traps in the CPU. Multiplying by -1 only wraps.
    flips = g.op("Equal", b, -1)
    sign = g.where(flips, b, 1)
    return g.op("Mul", g.op("Div", a, g.where(flips, 1, b)), sign)


def power(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype.kind != "int":
        return g.op("Pow", a, b)
    kernel_dtype("Pow", a.dtype)  # refuses uint64
    bits = exponent_bits(b.constant, b.dtype.numpy.itemsize)
    return g.integers.power(g.cast(a, INT64), g.cast(b, INT64), bits)


def remainder(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype.kind == "float":
        return g.op("Mod", a, b, fmod=1)
    # The engine's fmod rounds integers to doubles.
    return g.op("Sub", a, g.op("Mul", divide(g, a, b), b))


def floor_divide(g: Builder, a: Value, b: Value) -> Value:
    quotient = divide(g, a, b)
    if a.dtype.kind == "float":
        return g.op("Floor", quotient)
    rest = g.op("Sub", a, g.op("Mul", quotient, b))
    return g.op("Sub", quotient, g.cast(_rounded_up(g, rest, b), quotient.dtype))


def floor_remainder(g: Builder, a: Value, b: Value) -> Value:
    rest = remainder(g, a, b)
    return g.where(_rounded_up(g, rest, b), g.op("Add", rest, b), rest)


def _rounded_up(g: Builder, rest: Value, divisor: Value) -> Value:
    """True where truncating toward zero gave a quotient above the floor."""
    signs_differ = g.op("Xor", g.op("Less", rest, 0), g.op("Less", divisor, 0))
    return g.op("And", signs_differ, g.op("Not", g.op("Equal", rest, 0)))


def square(g: Builder, call: Call) -> Value:
    x = call["x"]
    return g.op("Mul", x, x)


def rsqrt(g: Builder, call: Call) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", call["x"]))


def exp(g: Builder, call: Call) -> Value:
    return g.op("Exp", _times(g, _scaled_and_shifted(g, call), _log_of_base(call)))


def log(g: Builder, call: Call) -> Value:
    if (divisor := _log_of_base(call)) == 0:
        raise InvalidModel("attribute 'base' cannot be 1")
    return _times(g, g.op("Log", _scaled_and_shifted(g, call)), 1 / divisor)


def _scaled_and_shifted(g: Builder, call: Call) -> Value:
    scaled = _times(g, as_float(g, call["x"]), call.number("scale", 1.0))
    shift = call.number("shift", 0.0)
    return g.op("Add", scaled, shift) if shift else scaled


def _log_of_base(call: Call) -> float:
    base = call.number("base", -1.0)
    if base <= 0 and base != -1:
        raise InvalidModel(f"attribute 'base' must be positive, or -1 for e; got {base}")
    return 1.0 if base == -1 else math.log(base)


def _times(g: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.op("Mul", x, factor)


def round_(g: Builder, call: Call) -> Value:
    x, decimals = call["x"], call.integer("decimals", 0)
    if abs(decimals) > _MAX_DECIMALS:
        raise InvalidModel(f"attribute 'decimals' must be within ±{_MAX_DECIMALS}, got {decimals}")
    if x.dtype.kind != "float" and decimals >= 0:
        return x
    if decimals == 0:
        return g.op("Round", x)
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    power = 10.0 ** abs(decimals)
    return g.op(back, g.op("Round", g.op(there, as_float(g, x), power)), power)


def relu(g: Builder, call: Call) -> Value:
    x = call["x"]
    return g.op("Relu", x) if x.dtype.kind == "float" else g.op("Max", x, 0)


def relu6(g: Builder, call: Call) -> Value:
    return g.op("Min", g.op("Max", call["x"], 0), 6)


def leaky_relu(g: Builder, call: Call) -> Value:
    x, slope = as_float(g, call["x"]), call.number("negative_slope", 0.0)
    if x.dtype is FLOAT64:
        return g.where(g.op("Less", x, 0), g.op("Mul", x, slope), x)
    return g.op("LeakyRelu", x, alpha=slope)


def gelu_v2(g: Builder, call: Call) -> Value:
    return g.op("Gelu", call["x"], approximate=call.choice("approximate", ("none", "tanh"), "none"))


def clip(g: Builder, call: Call) -> Value:
    return g.op("Max", g.op("Min", call["x"], call["clip_value_max"]), call["clip_value_min"])


def not_equal(g: Builder, call: Call) -> Value:
    return g.op("Not", g.op("Equal", call["x1"], call["x2"]))


def select(g: Builder, call: Call) -> Value:
    """A condition of lower rank picks along the first axes, not the last."""
    condition, x1 = g.cast(call["condition"], BOOL), call["x1"]
    missing = g.op("Sub", g.rank_of(x1), g.rank_of(condition))
    return g.where(g.append_axes(condition, missing), x1, call["x2"])


def select_v2(g: Builder, call: Call) -> Value:
    return g.where(g.cast(call["condition"], BOOL), call["then"], call["else"])


def cast(g: Builder, call: Call) -> Value:
    """Every output is cast to its declared type, so only the attribute needs a check."""
    declared = call.outputs[0].dtype
    wanted = call.attributes.get("dst_type", declared.name)
    dtype = element_type(wanted if isinstance(wanted, str) else call.integer("dst_type"))
    if dtype is not declared:
        raise InvalidModel(
            f"attribute 'dst_type' is {quote(wanted)}, which means {dtype} on Ascend, "
            f"but the output is declared as {declared}"
        )
    return call["x"]
