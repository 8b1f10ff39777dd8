"""Reductions, searches, rearrangements and indexing, against numpy."""

from fractions import Fraction

import numpy as np
import pytest

from shapeserve.errors import InferenceFailed
from tests.support.operators import check, const, fed, sample

FIXED, FREE = ["fixed"], ["free"]
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
}


def check_forms(op, x, expected, arguments, d_op=None, runtime=True, **attributes):
    """`arguments` follow `x` as constants, as run-time inputs, and as a D variant's attributes."""
    styles = ["rankless"] if d_op else ["fixed", "rankless"]
    check(op, [x, *map(const, arguments.values())], expected, styles, **attributes)
    if runtime:
        check(op, [x, *map(fed, arguments.values())], expected, FREE, **attributes)
    if d_op:
        check(d_op, [x], expected, FIXED, **arguments, **attributes)


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "axes", "keep", "dtype"),
    [
        ((5,), [0], False, "float16"),
        ((2, 3, 4), [-1, 0], True, "float32"),
        ((3, 4), [1], False, "int16"),
    ],
)
def test_reductions(op, shape, axes, keep, dtype):
    x = sample(*shape, dtype=dtype)
    expected = REDUCTIONS[op](x.astype(float), tuple(axes), keepdims=keep).astype(dtype)
    check_forms(op, x, expected, {"axes": axes}, f"{op}D", keep_dims=keep)


def test_an_empty_list_of_axes_reduces_nothing_unless_told():
    x = sample(2, 3)
    check_forms("ReduceSum", x, x, {"axes": []}, "ReduceSumD")
    check_forms("ReduceMax", x, x.max(), {"axes": []}, noop_with_empty_axes=False)
    check("ReduceMeanD", [x], x.mean(), axes=[])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_an_integer_mean_is_exact_even_if_the_sum_does_not_fit(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (200, 3), dtype)
    x[:4] = [[limits.max] * 3, [limits.min] * 3, [limits.max, 1 - limits.max, -3], [-4, 1, 1]]
    means = [int(Fraction(sum(row), 3)) for row in x.tolist()]
    check("ReduceMean", [x, const([1])], np.array(means, dtype), FREE)


def test_an_integer_product_is_exact_or_fails():
    x = np.array([[2**26 + 1, 2**26 - 1, -1], [2**62, 2**62, 0], [70_000, 70_001, 3]])
    check("ReduceProd", [x, const([1])], x.prod(1), FREE)
    check("ReduceProd", [np.int32(x[2]), const([0])], x[2].prod(dtype=np.int32), FREE)
    check("ReduceProd", [np.array([2**62] * 20 + [0]), const([0])], np.int64(0), FREE)
    for factors in [3] * 34, [-3] * 35, [2**32] * 2, [-(2**62)] * 21:
        with pytest.raises(InferenceFailed, match=r"product reaches 2\^53"):
            check("ReduceProd", [np.array(factors), const([0])], np.int64(0), FREE)


def test_sum_of_an_empty_tensor():
    check_forms("ReduceSum", sample(0, 3), sample(0), {"axes": [-1]})
    check_forms("ReduceSum", sample(0, 3), np.zeros(3, "float32"), {"axes": [0]})


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMin"])
def test_reductions_of_large_integers_stay_exact(op):
    x = np.array([[2**60 + 1, 2, 3, 4] * 2, [2**31, 5, 2**32 - 1, -7] * 2])
    for axis in 0, 1:
        check(op, [x, const([axis])], REDUCTIONS[op](x, axis), FREE)


def test_integer_sums_wrap():
    check("ReduceSumD", [np.int32([2**31 - 1, 2])], np.int32(1 - 2**31), FREE, axes=[0])


def test_cumsum():
    x = sample(3, 4, dtype="int8")
    check_forms("Cumsum", x, x.cumsum(1, "int8"), {"axis": -1}, "CumsumD")
    x = sample(5)
    check("CumsumD", [x], x[::-1].cumsum()[::-1] - x, exclusive=True, reverse=True)


@pytest.mark.parametrize(("shape", "axis"), [((7,), 0), ((3, 4, 5), -2)])
@pytest.mark.parametrize(("op", "kind"), [("ArgMaxV2", "Max"), ("ArgMin", "Min")])
def test_positions_of_extremes(op, kind, shape, axis):
    x = sample(*shape, dtype="float16")
    places = (x.argmax(axis) if kind == "Max" else x.argmin(axis)).astype("int32")
    values = x.max(axis) if kind == "Max" else x.min(axis)
    check_forms(op, x, places, {"dimension": axis}, f"Arg{kind}D", runtime=False)
    check(f"Arg{kind}WithValue", [x], [places, values], dimension=axis)
    kept = [np.expand_dims(result, axis) for result in (places, values)]
    check(f"Arg{kind}WithValue", [x], kept, FREE, dimension=axis, keep_dims=True)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"), [((9,), 4, "uint16"), ((2, 5), 5, "float16"), ((3,), 0, "int32")]
)
def test_top_k(shape, k, dtype):
    x = sample(*shape, dtype=dtype)
    order = np.argsort(-x.astype(float), kind="stable")[..., :k].astype("int32")
    check_forms("TopK", x, [np.take_along_axis(x, order, -1), order], {"k": k}, "TopKD")
    order = np.argsort(x, 0, kind="stable")[:2]
    smallest = [np.take_along_axis(x, order, 0), order]
    check("TopKV2", [x, fed([2])], smallest, FREE, dim=0, largest=False)


@pytest.mark.parametrize("dtype", ["int32", "float16", "uint64"])
def test_unique_keeps_the_order_of_first_appearance(dtype):
    x = np.array([4, 1, 4, 9, 1], dtype)
    check("Unique", [x], [x[[0, 1, 3]], np.int32([0, 1, 0, 2, 1])])
    check("Unique", [x[:1]], [x[:1], np.int32([0])], FREE)


@pytest.mark.parametrize(
    "x", [np.maximum(sample(3, 4, dtype="float64"), 0), np.zeros(4, "int16"), np.array(True)]
)
def test_where_and_non_zero(x):
    check("Where", [x], np.argwhere(x))
    check("NonZero", [x], np.argwhere(x), FIXED)
    check("NonZero", [x], np.argwhere(x).T, FREE, transpose=True)


@pytest.mark.parametrize(("shape", "target"), [((2, 6), [3, -1]), ((0, 4), [2, 0]), ((1,), [])])
def test_reshape_shape_and_size(shape, target):
    x = sample(*shape, dtype="float16")
    check_forms("Reshape", x, x.reshape(target), {"shape": target})
    check("Shape", [x], np.int32(shape))
    check("Size", [x], np.int32(x.size))


@pytest.mark.parametrize(("shape", "perm"), [((2, 3), [1, 0]), ((2, 3, 4), [-1, 0, 1])])
def test_transpose(shape, perm):
    x = sample(*shape)
    check_forms("Transpose", x, x.transpose(perm), {"perm": perm}, "TransposeD", runtime=False)


@pytest.mark.parametrize("shape", [(3, 1), (2, 1, 4, 1)])
def test_axes_come_and_go(shape):
    x = sample(*shape)
    check_forms("ExpandDims", x, x[..., None], {"axis": -1})
    check("Unsqueeze", [x], x[None, :, None], axes=[0, 2])
    check("Squeeze", [x], x.squeeze(1), axis=[1])
    check("Squeeze", [x], x.squeeze())
    check("Flatten", [x], x.reshape(len(x), -1))
    check("Flatten", [x], x.reshape(-1, 1), FREE, axis=-1)


@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((2, 3), -1)])
def test_joining_and_splitting(shape, axis):
    parts = [sample(*shape, seed=seed) for seed in range(3)]
    joined = np.concatenate(parts, axis)
    check("Concat", [const(axis), *parts], joined, N=3)
    check("ConcatV2", [*parts, const([axis])], joined, N=3)
    for op in "ConcatD", "ConcatV2D":
        check(op, parts, joined, FREE, concat_dim=axis)
    check("Pack", parts, np.stack(parts, axis), axis=axis, N=3)
    check("Split", [const(axis), joined], parts, num_split=3)
    check("SplitD", [joined], parts, FREE, split_dim=axis, num_split=3)


def test_what_onnx_would_allow_and_ascend_does_not_fails():
    with pytest.raises(InferenceFailed, match="Split"):
        check("SplitD", [sample(5)], [sample(3), sample(2)], FREE, split_dim=0, num_split=2)
    with pytest.raises(InferenceFailed, match="BroadcastTo"):
        check("BroadcastTo", [sample(2, 3), fed([2, 1])], sample(2, 3), FREE)


@pytest.mark.parametrize(("shape", "dtype"), [((3,), "int16"), ((2, 1), "float16")])
def test_growing(shape, dtype):
    x = sample(*shape, dtype=dtype)
    repeats, pairs = [2, 3][: x.ndim], [[1, 2], [0, 3]][: x.ndim]
    check_forms("Tile", x, np.tile(x, repeats), {"multiples": repeats}, "TileD")
    stretched = np.broadcast_to(x, (4, 2, 3))
    check_forms("BroadcastTo", x, stretched, {"shape": [4, 2, 3]}, "BroadcastToD")
    check_forms("Pad", x, np.pad(x, pairs), {"paddings": pairs}, "PadD")
    value = np.array([7], dtype)
    check("Fill", [fed(shape), value], np.full(shape, 7, dtype))
    check("FillD", [value], np.full(shape, 7, dtype), dims=list(shape))


@pytest.mark.parametrize(
    ("bounds", "dtype"), [((2, 11, 3), "int32"), ((1, -1, -0.25), "float32"), ((3, 3, 1), "int64")]
)
def test_range(bounds, dtype):
    expected = np.arange(*bounds, dtype=dtype)
    check("Range", [fed(bound, dtype) for bound in bounds], expected)
    check("Range", [const([bound], dtype) for bound in bounds], expected, FIXED)
    attributes = dict(zip(("start", "limit", "delta"), map(float, bounds), strict=True))
    check("RangeD", [np.arange(len(expected), dtype=dtype)], expected, FIXED, **attributes)


def test_slice_takes_sizes():
    x = sample(4, 5)
    check_forms("Slice", x, x[1:3, 2:], {"offsets": [1, 2], "size": [2, -1]}, "SliceD")
    check_forms("Slice", x[0], x[0, :0], {"offsets": [3], "size": [0]}, "SliceD")


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1:3, 0:5:2, 1:-1],
        np.s_[::-1, 3::-2, :1:-1],
        np.s_[1, :, -1],
        np.s_[..., 2],
        np.s_[None, 1, ..., None, ::2],
        np.s_[-2, None, 1:99, ..., None],
        np.s_[None, ...],
        np.s_[0, 1, 2],
        np.s_[-2::-1, -9::-1],
    ],
    ids=str,
)
def test_strided_slice_is_numpy_indexing(index):
    tests = {
        "begin_mask": lambda item: isinstance(item, slice) and item.start is None,
        "end_mask": lambda item: isinstance(item, slice) and item.stop is None,
        "ellipsis_mask": lambda item: item is ...,
        "new_axis_mask": lambda item: item is None,
        "shrink_axis_mask": lambda item: isinstance(item, int),
    }
    masks = {n: sum(test(item) << i for i, item in enumerate(index)) for n, test in tests.items()}
    spans = [i if isinstance(i, slice) else slice(i if isinstance(i, int) else 0, 0) for i in index]
    arguments = {
        "begin": [span.start or 0 for span in spans],
        "end": [span.stop or 0 for span in spans],
        "strides": [span.step or 1 for span in spans],
    }
    x = sample(4, 5, 6)
    check_forms("StridedSlice", x, x[index], arguments, "StridedSliceD", **masks)


@pytest.mark.parametrize("picks", [np.int32([2, 0, 2]), np.int64([[1], [0]])])
def test_gather(picks):
    x = sample(3, 4, 2)
    check("Gather", [x, picks], x[picks])
    check("GatherV2", [x, picks, const([1])], x[:, picks])
    check("GatherV2D", [x, picks], x[:, picks], FREE, axis=-2)


@pytest.mark.parametrize("shape", [(2, 3), (2, 4, 5)])
def test_gather_by_coordinates(shape):
    x, pairs = sample(*shape), np.int32([[1, 2], [0, 1]])
    check("GatherNd", [x, pairs], x[[1, 0], [2, 1]])
    check("GatherV2", [x, pairs, const(1)], x[[[0], [1]], pairs], batch_dims=1)
    order = x.argsort(1).astype("int32")
    check("GatherElements", [x, order], np.sort(x, 1), dim=1)


@pytest.mark.parametrize(("x", "axis"), [([0, 2, -1, 7], -1), ([[1, 0]], 0), ([[1], [2]], -2)])
def test_one_hot_leaves_indices_out_of_range_off(x, axis):
    x, on, off = np.int32(x), np.float16(5), np.float16(-1)
    expected = np.moveaxis(np.where(x[..., None] == np.arange(3), on, off), -1, axis)
    check("OneHot", [x, fed(3), on, off], expected, axis=axis)
    check("OneHotD", [x, on, off], expected, FIXED, depth=3, axis=axis)
