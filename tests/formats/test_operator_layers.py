"""Matrix products, normalisations, convolution and pooling, against numpy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.operators import Given, check, sample

FREE = ["free"]


def swapped(x, swap):
    return x.swapaxes(-1, -2) if swap else x


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [(False, False, "float32"), (True, False, "int32"), (False, True, "float64")],
)
def test_products(left, right, dtype):
    a, b, bias = sample(5, 2, 3, dtype=dtype), sample(3, 4, dtype=dtype), sample(4, dtype=dtype)
    x1, x2 = swapped(a, left), swapped(b, right)
    flags = {"transpose_x1": left, "transpose_x2": right}
    check("MatMul", [x1[0], x2], a[0] @ b, **flags)
    check("MatMul", [x1[0], x2, bias], a[0] @ b + bias, FREE, **flags)
    check("MatMulV2", [x1[0], x2, None, None], a[0] @ b, FREE, **flags)
    check("BatchMatMul", [x1, x2[None]], a @ b, adj_x1=left, adj_x2=right)
    check("BatchMatMulV2", [x1, x2, bias, None], a @ b + bias, FREE, adj_x1=left, adj_x2=right)
    c, alpha, beta = sample(2, 4, dtype=dtype), np.array(2, dtype), np.array([-3], dtype)
    expected = alpha * (a[0] @ b) + beta * c
    check("GEMM", [x1[0], x2, c, alpha, beta], expected, transpose_a=left, transpose_b=right)


def test_narrow_products_add_up_in_a_wider_type():
    a = np.full((2, 300), 100, "int8")
    check("MatMul", [a, a.T], np.full((2, 2), 3_000_000, "int32"))
    a = np.full((1, 4096), 1, "float16")
    check("MatMul", [a, a.T], np.float16([[4096]]))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3, 3)])
def test_bias_add(shape):
    x, bias = sample(*shape), sample(3, seed=1)
    by_channel = (x.swapaxes(1, -1) + bias).swapaxes(1, -1)
    check("BiasAdd", [x, bias], x + bias)
    check("BiasAdd", [x, bias], by_channel, data_format="NCHW")
    check("BiasAdd", [Given(x, "NCHW"), bias], by_channel, FREE)


@pytest.mark.parametrize(("shape", "axes"), [((5,), None), ((3, 4), [0]), ((2, 3, 4), [0, -1])])
def test_softmax(shape, axes):
    x = sample(*shape)
    expected = np.exp(x) / np.exp(x).sum(tuple(axes or [-1]), keepdims=True)
    attributes = {"axes": axes} if axes else {}
    check("SoftmaxV2", [x], expected, **attributes)
    check("LogSoftmaxV2", [x], np.log(expected), **attributes)


@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((2, 3, 4), 1), ((3, 5), -1)])
def test_layer_norm_gives_the_variance(shape, axis):
    x, gamma, beta = sample(*shape), sample(shape[-1], seed=1), sample(shape[-1], seed=2)
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    y = (x - mean) / np.sqrt(variance + 0.01) * gamma + beta
    attributes = {"begin_norm_axis": axis, "begin_params_axis": -1, "epsilon": 0.01}
    check("LayerNorm", [x, gamma, beta], [y, mean, variance], **attributes)


def laid_out(array, layout):
    return Given(array.transpose(["NCHW".index(axis) for axis in layout]), layout)


def per_axis(pair, layout):
    return [dict(zip("HW", pair, strict=True)).get(axis, 1) for axis in layout]


def windows(x, size, strides, pads, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    return sliding_window_view(padded, size, (2, 3))[:, :, :: strides[0], :: strides[1]]


def same_pads(x, size, strides):
    axes = zip(x.shape[2:], size, strides, strict=True)
    totals = [max((-(-length // step) - 1) * step + k - length, 0) for length, k, step in axes]
    return [(total // 2, total - total // 2) for total in totals]


@pytest.mark.parametrize(("layout", "stored"), [("NCHW", "NCHW"), ("NHWC", "HWCN"), ("NHWC",) * 2])
def test_conv2d(layout, stored):
    x, weights, bias = sample(2, 4, 7, 8), sample(6, 2, 3, 2), sample(6)
    patches = windows(x, (3, 3), (2, 1), [(1, 0), (2, 3)])[..., ::2]
    halves = zip(np.split(patches, 2, 1), np.split(weights, 2), strict=True)
    y = np.concatenate([np.einsum("nchwij,ocij->nohw", *half) for half in halves], 1)
    check(
        "Conv2D",
        [laid_out(x, layout), laid_out(weights, stored), bias, None],
        laid_out(y + bias[:, None, None], layout),
        strides=per_axis((2, 1), layout),
        dilations=per_axis((1, 2), layout),
        pads=[1, 0, 2, 3],
        groups=2,
    )


def test_conv2d_pads_the_same_in_half_precision():
    x, weights = sample(1, 3, 6, 5, dtype="float16"), sample(2, 3, 3, 3, dtype="float16")
    patches = windows(x.astype(float), (3, 3), (2, 2), same_pads(x, (3, 3), (2, 2)))
    y = np.einsum("nchwij,ocij->nohw", patches, weights).astype("float16")
    inputs = [Given(x, "NCHW"), Given(weights, "NCHW")]
    check("Conv2D", inputs, y, strides=[1, 1, 2, 2], padding="SAME")


@pytest.mark.parametrize(("op", "pool"), [("MaxPool", np.nanmax), ("AvgPool", np.nanmean)])
@pytest.mark.parametrize(
    ("layout", "size", "strides", "padding"),
    [
        ("NHWC", (2, 3), (2, 1), "VALID"),
        ("NCHW", (3, 2), (2, 2), "SAME"),
        ("NHWC", (1, 4), (4, 2), "SAME"),
        ("NCHW", (3, 3), (7, 5), "SAME"),
    ],
)
def test_pooling(op, pool, layout, size, strides, padding):
    x = sample(2, 3, 8, 7)
    pads = same_pads(x, size, strides) if padding == "SAME" else [(0, 0)] * 2
    y = pool(windows(x, size, strides, pads, np.nan), (4, 5))
    attributes = {"ksize": per_axis(size, layout), "strides": per_axis(strides, layout)}
    attributes |= {"data_format": layout} if layout == "NCHW" else {}
    check(op, [laid_out(x, layout).array], laid_out(y, layout).array, padding=padding, **attributes)
