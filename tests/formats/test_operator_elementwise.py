"""Arithmetic, activations, comparisons and casts, against numpy."""

import math

import ml_dtypes
import numpy as np
import pytest

from shapeserve.errors import InferenceFailed
from tests.support.operators import build, check, const, entry, sample, tensor, text

FREE = ["free"]
erf = np.vectorize(math.erf, otypes=[float])


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


UNARY = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Square": np.square,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
}
REAL = {
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Cos": np.cos,
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "LeakyRelu": lambda x: np.maximum(x, 0),
}
SINGLE_PRECISION = {
    "Erf": erf,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Gelu": tanh_gelu,
    "GeluV2": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
}
BINARY = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "RealDiv": lambda a, b: (a / b).astype(a.dtype),
    "FloorDiv": np.floor_divide,
    "Mod": np.fmod,
    "FloorMod": np.mod,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}


@pytest.mark.parametrize("op", UNARY | REAL | SINGLE_PRECISION)
def test_functions_of_one_float(op):
    function = (UNARY | REAL | SINGLE_PRECISION)[op]
    widest = "float32" if op in SINGLE_PRECISION else "float64"
    for style, shape, dtype in [
        ("fixed", (), "float32"),
        ("rankless", (3, 5), "float32"),
        ("fixed", (7,), widest),
        ("rankless", (2, 3, 4), "float16"),
    ]:
        x = sample(*shape, dtype=dtype)
        x = np.abs(x) if op in ("Sqrt", "Rsqrt", "Log") else x
        check(op, [x], function(x.astype(float)).astype(dtype), [style])


@pytest.mark.parametrize("op", UNARY)
def test_functions_of_one_integer(op):
    for dtype in "int16", "int64", "uint8":
        x = sample(9, dtype=dtype)
        check(op, [x], UNARY[op](x).astype(dtype), ["fixed"])


@pytest.mark.parametrize("op", BINARY)
def test_functions_of_two_broadcast(op):
    for shapes, dtype, style in [
        (((3, 4), (3, 4)), "float32", "fixed"),
        (((2, 1, 4), (3, 1)), "int32", "rankless"),
        (((), (5,)), "float16", "rankless"),
        (((0, 2), (2,)), "float64", "fixed"),
        *((((4, 6), (6,)), dtype, "fixed") for dtype in ("int16", "uint8")),
    ]:
        a, b = (sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
        check(op, [a, b], BINARY[op](a, b), [style])


@pytest.mark.parametrize("op", ["FloorDiv", "Mod", "FloorMod", "Maximum", "Minimum", "Less"])
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_stay_exact(op, dtype):
    a = np.array([2**62 + 1, -(2**62) - 3, 2**53 + 1, 2**31, 2**32 - 1, 5] * 3).astype(dtype)
    b = np.array([10, 7, -(2**53), 1, 2, 2**31 + 9] * 3).astype(dtype)
    check(op, [a, b], BINARY[op](a, b), ["fixed"])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_least_integer_divided_by_minus_one_wraps(dtype):
    least = np.iinfo(dtype).min
    a, b = np.array([least, 7], dtype), np.array([-1, -1], dtype)
    for op in "Div", "FloorDiv":
        check(op, [a, b], np.array([least, -7], dtype), FREE)
    for op in "Mod", "FloorMod":
        check(op, [a, b], np.zeros(2, dtype), FREE)


@pytest.mark.parametrize("op", ["Div", "FloorDiv", "Mod", "FloorMod"])
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integer_division_by_zero_fails_under_the_operators_name(op, dtype):
    ints = tensor([-2], dtype)
    model = build(text(entry(op, [ints, ints], [ints])))
    for a, b in ([1, 2], [1, 0]), ([1, 2], 0), (1, [1, 0]):
        with pytest.raises(InferenceFailed, match=f"node '{op}"):
            model.run({"input_0": a, "input_1": b})


def test_mixed_types_meet_in_the_wider():
    ints, halves = sample(4, dtype="int32"), sample(4, dtype="float16")
    check("Mul", [ints, halves], (ints * halves).astype("float32"))
    check("RealDiv", [ints, ints[::-1]], (ints / ints[::-1]).astype("float32"))


def test_pow():
    base = np.abs(sample(3, 4))
    check("Pow", [base, sample(4)], base ** sample(4))
    for dtype in "int8", "int32", "float16":
        x = sample(5, dtype=dtype)
        check("Pow", [x, np.array(2, dtype)], x**2, FREE)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integer_powers_are_exact_and_wrap(dtype):
    top = np.iinfo(dtype).max
    base, exponent = np.array([[3], [-7], [2], [0], [top]]).astype(dtype), [0, 1, 19, 39, 64, top]
    check("Pow", [base, np.array(exponent, dtype)], base ** np.array(exponent, dtype), FREE)
    check("Pow", [base, const(39, dtype)], base ** np.array(39, dtype), FREE)


def test_a_negative_integer_power_is_truncated():
    base, exponent = np.array([[1], [-1], [2], [-3]]), np.array([-1, -2, -(2**63)])
    check("Pow", [base, exponent], np.array([[1, 1, 1], [-1, 1, 1], [0] * 3, [0] * 3]), FREE)
    with pytest.raises(InferenceFailed, match="division by zero"):
        check("Pow", [np.array([0]), np.array([-1])], np.array([0]), FREE)


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (3, "int32"), (4, "float64")])
def test_add_n(count, dtype):
    parts = [sample(count, 3, dtype=dtype, seed=seed) for seed in range(count)]
    check("AddN", parts, sum(parts), N=count)


def test_attributes_of_functions():
    x = np.abs(sample(3, 4))
    check("Exp", [x], 2 ** (0.5 * x + 1), FREE, base=2.0, scale=0.5, shift=1.0)
    check("Log", [x], np.log10(3 * x + 1), FREE, base=10.0, scale=3.0, shift=1.0)
    check("Round", [x], x.round(2), FREE, decimals=2)
    check("Round", [x * 100], (x * 100).round(-1), FREE, decimals=-1)
    check("Round", [np.float32([0.5, 1.5, 2.5, -0.5])], np.float32([0, 2, 2, 0]), FREE)
    check("GeluV2", [x], tanh_gelu(x), FREE, approximate="tanh")
    for x in sample(6), sample(6, dtype="float64"):
        check("LeakyRelu", [x], np.where(x < 0, x / 4, x), FREE, negative_slope=0.25)


@pytest.mark.parametrize("bounds", [(), (4,), (3, 4)])
def test_clip_takes_tensor_bounds(bounds):
    x, high = sample(3, 4), np.abs(sample(*bounds, seed=1))
    check("ClipByValue", [x, -high, high], np.clip(x, -high, high))


@pytest.mark.parametrize("shape", [(5,), (2, 3)])
def test_logic(shape):
    a, b = (sample(*shape, dtype="bool", seed=seed) for seed in (0, 1))
    check("LogicalAnd", [a, b], a & b)
    check("LogicalOr", [a, b], a | b)
    check("LogicalNot", [a], ~a)


@pytest.mark.parametrize("dtype", ["float16", "bool", "int16", "uint64"])
def test_select_picks_rows_and_select_v2_columns(dtype):
    a, b = (sample(3, 3, dtype=dtype, seed=seed) for seed in (0, 1))
    picks = np.array([True, False, True])
    check("Select", [picks, a, b], np.where(picks[:, None], a, b))
    check("Select", [a > b, a, b], np.maximum(a, b), FREE)
    check("Select", [np.array(False), a, b], b, FREE)
    check("SelectV2", [picks, a, b], np.where(picks, a, b), FREE)
    check("SelectV2", [picks, a[0, 0], b[0]], np.where(picks, a[0, 0], b[0]), FREE)


@pytest.mark.parametrize(
    ("dst_type", "dtype"),
    [(1, "float16"), (0, "float32"), (3, "int32"), (12, "bool"), ("DT_INT64", "int64")],
)
def test_cast_takes_ascends_type_numbers(dst_type, dtype):
    for x in sample(2, 3), sample(4, dtype="int8"):
        check("Cast", [x], x.astype(dtype), FREE, dst_type=dst_type)


def test_bfloat16_is_computed_in_float32():
    a, b = (sample(2, 3, seed=seed).astype(ml_dtypes.bfloat16) for seed in (0, 1))
    check("Add", [a, b], a + b)
    check("Cast", [a], a.astype("float32"), dst_type=0)
