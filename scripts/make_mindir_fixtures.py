"""Export the networks in tests/fixtures/mindir/operators, with MindSpore's own results.

Run it in an environment of its own, after `pip install mindspore==2.10.0 'numpy<2'`.
Name networks on the command line to export only those.
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

FOLDER = Path(__file__).resolve().parents[1] / "tests/fixtures/mindir/operators"


class Each(nn.Cell):
    """Several layers side by side on one input."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x):
        results = ()
        for layer in self.layers:
            results += (layer(x),)
        return results


def convolutions():
    return Each(
        nn.Conv2d(2, 2, (3, 2), (1, 2), "pad", (1, 2, 0, 3), group=2, has_bias=True),
        nn.Conv2d(2, 2, 3, dilation=2),
        nn.Conv2d(2, 2, (2, 3), (2, 3), dilation=(3, 2)),
        nn.Conv2d(2, 2, (1, 2), 4),
        nn.Conv2d(2, 2, 3, pad_mode="valid", dilation=(1, 2)),
        nn.Conv2dTranspose(2, 1, 3, 2, has_bias=True),
        nn.Conv2dTranspose(2, 1, (4, 3), (2, 1), "pad", (1, 2, 0, 1)),
        nn.Conv2dTranspose(2, 2, 2, (3, 1), "valid", group=2),
        nn.Conv2dTranspose(2, 1, (1, 3), 2, dilation=(1, 2)),
    )


def pools():
    return Each(
        nn.MaxPool2d(3, 2, "same"),
        nn.MaxPool2d(2, 4, "same"),
        nn.MaxPool2d(2, 2, "pad", padding=1, ceil_mode=True),
        nn.MaxPool2d(3, (2, 1), "pad", padding=(1, 0), dilation=2),
        nn.AvgPool2d(3, 2, "same"),
        nn.AvgPool2d(2, 4, "same"),
        nn.AvgPool2d(3, 2, "pad", padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, "pad", padding=1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.AdaptiveAvgPool2d((2, None)),
        nn.AdaptiveMaxPool2d((3, 2)),
    )


def image_layers():
    pads = ((0, 0), (0, 0), (1, 2), (3, 0))
    return Each(
        *(nn.Pad(pads, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        nn.SequentialCell(nn.Pad(pads), nn.MaxPool2d(2, 2)),
        nn.ZeroPad2d((1, 2, 0, 1)),
        nn.PReLU(2),
        nn.GroupNorm(1, 2),
        nn.Upsample((9, 4), mode="nearest"),
        nn.Upsample((9, 4), mode="bilinear"),
        nn.Upsample((9, 4), mode="bilinear", align_corners=True),
    )


def padded_stem():
    """With a dynamic dim, MindSpore knows no rank after the pool."""
    return nn.SequentialCell(
        nn.MaxPool2d(3, 2, "pad", padding=1),
        nn.Conv2d(2, 4, 3, has_bias=True),
        nn.BatchNorm2d(4),
        nn.PReLU(4),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Dense(16, 2),
    )


def encoder():
    return nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True)


class StackedLstm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)

    def construct(self, x):
        y, (h, c) = self.lstm(x)
        return y, h[-1], c[0]


class FlatLstm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.deep, self.wide = (
            ops.LSTM(2, 2, 2, True, False, 0.0),
            ops.LSTM(2, 2, 1, False, True, 0.0),
        )
        self.deep_weights = ms.Parameter(np.zeros((80, 1, 1), np.float32))
        self.wide_weights = ms.Parameter(np.zeros((64, 1, 1), np.float32))

    def construct(self, x):
        h, c = x[:2], x[1:3]
        return self.deep(x, h, c, self.deep_weights)[:3] + self.wide(x, h, c, self.wide_weights)[:3]


class Slices(nn.Cell):
    def construct(self, x):
        return (
            (x[:, ::-2, 4:0:-1], x[..., 0], x[:, None, -1], x[1], x[:, -3:], x[:, 1:4:2]),
            (x[:, : x.shape[1] - 1], x[:, x.shape[1] // 2], ops.flip(x, (1, 2))),
            ops.strided_slice(x, (0, 1, 5), (2, 4, 0), (1, 2, -2), 1, 2),
            ops.strided_slice(x, (0, 0, 2), (0, 0, 3), (1, 1, 1), 0, 0, 1, 2, 4),
            ops.slice(x, (0, 1, 2), (-1, 2, 3)),
            (ops.Split(-1, 3)(x), ops.unstack(x, 2)[1]),
        )


class Layouts(nn.Cell):
    def construct(self, x):
        batch, steps = x.shape[0], x.shape[1]
        return (
            (x.reshape(batch * steps, 2, 3), x.transpose(2, 0, 1), x.unsqueeze(1).squeeze(1)),
            (ops.stack([x, x * 2], 1), ops.tile(x, (1, 1, 1, 2)), ops.triu(x, 1)),
            (ops.broadcast_to(x[:, :1], (-1, 2, 6)), ops.ones((batch, 2)), ops.arange(steps)),
            (ops.zeros_like(x), x / steps, x, x, mint.flatten(x, 0, 1), mint.transpose(x, 1, 2)),
            (ops.BatchMatMul(True, False)(x, x), ops.matmul(x, x[0, 0])),
        )


class Reductions(nn.Cell):
    def construct(self, x):
        return (
            (x.sum(), x.mean((0, 2), True), x.prod(2), (x > 0).any(1), (x > -2).all(2)),
            (ops.ReduceSum(skip_mode=True)(x, ()), ops.ReduceMax(True)(x), mint.sum(x > 0)),
            (ops.max(x, 1), ops.min(x, -1, True), ops.Argmax(0)(x), x.argmax(), ops.topk(x, 2)),
            (ops.softmax(x, 1), ops.log_softmax(x, 0), ops.cumsum(x, 1), ops.L2Normalize(-1)(x)),
        )


class Elementwise(nn.Cell):
    def construct(self, x):
        x = x[0] * 2
        return (
            (ops.silu(x), ops.hardsigmoid(x), ops.elu(x), ops.leaky_relu(x, 0.1), ops.mish(x)),
            (ops.selu(x), ops.celu(x, 2.0), ops.fast_gelu(x), ops.softplus(x), ops.erf(x)),
            (x // 0.3, x % 0.7, x**2, ops.rsqrt(x.abs()), ops.RealDiv()(x, x + 9), ops.round(x)),
            (ops.clamp(x, -0.5, 0.5), x.masked_fill(x <= 0.2, -1e9), ops.logical_or(x > 1, x < 0)),
            (mint.sub(x, x * x, alpha=3), x != 0, ops.gelu(x.astype(ms.float64), "tanh")),
        )


class Integers(nn.Cell):
    def construct(self, x):
        ids = (x[:, :, 0].abs() * 9).astype(ms.int32) % 5
        return (
            (ids / 2, (ids - 2) // 3, (ids - 2) % 3, ids * 0.5, ops.relu(ids - 2), ids > 2.5),
            (
                ids.astype(ms.uint8) * 2,
                ids.astype(ms.int16).max(),
                ops.one_hot(ids, 5, 2.0, -1.0, 1),
            ),
            (ops.gather(x, ids, 1, 1), ops.gather(x, ids, -1, 1), ops.gather(x, ids[0], 2)),
            (ops.gather_elements(x[:, :, 1], 1, ids), x[:, [0, 2]]),
        )


class Mint(nn.Cell):
    """MindSpore exports these but has no CPU kernel for most, so `reference` gives the results."""

    def __init__(self):
        super().__init__()
        self.conv = mint.nn.Conv2d(2, 4, 3, 2, padding=(1, 2), dilation=(1, 2), groups=2)
        self.norm, self.linear = mint.nn.LayerNorm(6), mint.nn.Linear(6, 3)

    def construct(self, x):
        gelu = mint.nn.functional.gelu
        return self.conv(x), self.norm(x), self.linear(x), gelu(x), gelu(x, approximate="tanh")

    def reference(self, x):
        return (
            ops.conv2d(x, self.conv.weight, self.conv.bias, 2, "pad", (1, 2), (1, 2), 2),
            ops.LayerNorm(-1, -1, 1e-5)(x, self.norm.weight, self.norm.bias)[0],
            self.linear(x),
            ops.gelu(x),
            ops.gelu(x, "tanh"),
        )


class Unsupported(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(2, use_batch_statistics=True)

    def construct(self, x):
        return ops.bessel_i0(ops.relu(x)), ops.digamma(x), self.norm(x)


class Training(nn.TrainOneStepCell):
    def __init__(self):
        net = nn.Dense(6, 6)
        super().__init__(
            nn.WithLossCell(net, nn.MSELoss()), nn.Momentum(net.trainable_params(), 0.1, 0.9)
        )


class Checked(nn.Cell):
    """Takes at least 2 steps, and not 4 or 9. Its two inputs must have one shape."""

    def construct(self, a, b):
        if a.shape != b.shape:
            raise ValueError("they differ")
        if a.shape[1] < 2:
            raise ValueError("too short")
        if a.shape[1] in (4, 9):
            raise ValueError("unlucky")
        return a + b


class Wide(nn.Cell):
    """What the engine has no float64 kernel for, or computes in doubles for an int64."""

    def construct(self, x, n):
        return (
            (ops.erf(x), ops.gelu(x), ops.gelu(x, "tanh"), ops.hardsigmoid(x), ops.hardswish(x)),
            (ops.mish(x), ops.selu(x), ops.Softplus()(x), ops.softsign(x), ops.elu(x)),
            (ops.celu(x, 2.0), mint.nn.functional.leaky_relu(x, 0.25)),
            (ops.pow(n, 39), ops.ReduceSum()(n), ops.ReduceMean()(n), ops.prod(n[:2])),
        )


IMAGES, SEQUENCES = [(2, 2, 7, 6), (3, 2, 8, 9)], [(2, 5, 6), (3, 7, 6)]
# The network, the input shape of each case, and the axes that are exported as dynamic.
NETWORKS = {
    "convolutions": (convolutions, IMAGES, ()),
    "convolutions_dynamic": (convolutions, IMAGES, (0, 2, 3)),
    "pools": (pools, IMAGES, ()),
    "image_layers": (image_layers, IMAGES[:1], (0,)),
    "padded_stem": (padded_stem, IMAGES, (0, 2, 3)),
    "mint": (Mint, IMAGES[:1], ()),
    "encoder": (encoder, SEQUENCES, (0, 1)),
    "stacked_lstm": (StackedLstm, SEQUENCES, (0, 1)),
    "flat_lstm": (FlatLstm, [(4, 3, 2)], ()),
    "slices": (Slices, SEQUENCES, (0, 1)),
    "layouts": (Layouts, SEQUENCES, (0, 1)),
    "reductions": (Reductions, SEQUENCES[:1], ()),
    "elementwise": (Elementwise, SEQUENCES[:1], ()),
    "integers": (Integers, SEQUENCES[:1], ()),
}


def flatten(results):
    if isinstance(results, tuple):
        return [array for item in results for array in flatten(item)]
    return [results.asnumpy()]


def export(name, net, *inputs):
    ms.export(net, *inputs, file_name=str(FOLDER / name), file_format="MINDIR")


def make(name, build, shapes, dynamic_axes):
    random = np.random.default_rng(0)
    net = build().set_train(False)
    for parameter in net.get_parameters():
        values = random.standard_normal(parameter.shape) * 0.4
        values = np.abs(values) + 0.5 if "variance" in parameter.name else values
        parameter.set_data(ms.Tensor(values, parameter.dtype))
    cases = [random.standard_normal(shape).astype(np.float32) for shape in shapes]
    dims = [None if axis in dynamic_axes else dim for axis, dim in enumerate(shapes[0])]
    export(
        name, net, ms.Tensor(shape=dims, dtype=ms.float32) if dynamic_axes else ms.Tensor(cases[0])
    )
    for suffix, x in zip((".npz", ".case2.npz"), cases, strict=False):
        results = flatten(getattr(net, "reference", net)(ms.Tensor(x)))
        arrays = {f"out:{index}": array for index, array in enumerate(results)}
        input_name = "input_data" if build in (padded_stem, encoder) else "x"
        np.savez_compressed(FOLDER / f"{name}{suffix}", **{f"in:{input_name}": x}, **arrays)


def main(names):
    ms.set_context(mode=ms.GRAPH_MODE)
    FOLDER.mkdir(exist_ok=True)
    for name in names or NETWORKS:
        make(name, *NETWORKS[name])
    free = [ms.Tensor(shape=[None, None], dtype=ms.float32) for _ in "ab"]
    export("checked", Checked(), *free)
    export("wide", Wide(), *(ms.Tensor(shape=[None], dtype=t) for t in (ms.float64, ms.int64)))
    export("unsupported", Unsupported(), ops.ones(IMAGES[0]))
    export("training", Training(), ops.ones((2, 6)), ops.ones((2, 6)))


if __name__ == "__main__":
    main(sys.argv[1:])
