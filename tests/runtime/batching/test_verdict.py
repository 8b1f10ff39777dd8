"""Which graphs the server batches. Several of the refused ones would fool a probe alone."""

import numpy as np
import pytest

from tests.support import scikit
from tests.support.graphs import LOOKUP, SLOW, floats, graph
from tests.support.server import Server, folder_of


def rows(body, opset=21, **weights):
    return graph(f"(float[N, 4] x) => (float[] y) {{ {body} }}", opset, **weights)


SIZE = "shape = Shape(x) n = Gather(shape, first)"
FIRST = {"first": [0]}
EYE = np.eye(4, dtype=np.float32)

SAFE = {
    "dense": rows("h = Gemm(x, w) y = Softmax(h)", w=floats(4, 5)),
    "lookup": LOOKUP,
    "forest": scikit.forest(),
    "scaled_network": scikit.scaled_network(),
    "through_a_transpose": rows("t = Transpose(x) s = Softmax <axis = 0> (t) y = Transpose(s)"),
    "merged_and_split_again": rows(
        f"{SIZE} flat = Reshape(x, pairs) h = MatMul(flat, w) "
        "target = Concat <axis = 0> (n, rest) y = Reshape(h, target)",
        pairs=[-1, 2], w=floats(2, 3), rest=[-1], **FIRST,
    ),
    "class_token": rows(
        f"{SIZE} target = Concat <axis = 0> (n, rest) free = Equal(target, rest) "
        "sizes = Where(free, one, target) tokens = Expand(token, sizes) "
        "y = Concat <axis = 1> (tokens, x)",
        rest=[-1], one=[1], token=floats(1, 2), **FIRST,
    ),
    "width_as_data": rows(
        "shape = Shape(x) w = Gather(shape, second) f = Cast <to = 1> (w) y = Div(x, f)", second=[1]
    ),
    "convolution": graph(
        """(float[N, 2, H, W] x) => (float[N, 3] y) {
            c = Conv(x, w)  p = GlobalAveragePool(c)  y = Flatten(p)
        }""",
        w=floats(3, 2, 9, 9),
    ),
    "recurrent": graph(
        """(float[N, T, 2] x) => (float[N, 3] y) {
            t = Transpose <perm = [1, 0, 2]> (x)
            all, last = RNN <hidden_size = 3> (t, w, r)  y = Squeeze(last, first)
        }""",
        w=floats(1, 3, 2), r=floats(1, 3, 3), **FIRST,
    ),
}  # fmt: skip

UNSAFE = {
    "resized_across": (
        graph("""(float[N, 1] x) => (float[N, 1] y) {
            n = Shape <end = 1> (x)  s = Concat <axis = 0> (one, n)  r = Resize(x, , , s)
            t = Transpose(r)  u = Sub(t, two)  y = Relu(u)
        }""", one=[1], two=np.float32(2)), "Resize node 'r' works along the batch axis",
    ),
    "softmax": (rows("y = Softmax <axis = 0> (x)"), "Softmax node 'y' works along the batch axis"),
    "old_softmax": (
        rows("t = Transpose(x) s = Softmax <axis = 0> (t) y = Transpose(s)", 11), "Softmax"
    ),
    "mean": (rows("m = ReduceMean(x, first) y = Sub(x, m)", **FIRST), "ReduceMean"),
    "rare_maximum": (
        rows("m = ReduceMax(x) big = Greater(m, k) n = Neg(x) y = Where(big, n, x)",
             k=np.float32(99)),
        "ReduceMax",
    ),
    "hidden_by_argmax": (
        rows("c = CumSum(x, zero) d = Mul(c, k) e = Add(x, d) a = ArgMax <axis = 1> (e) "
             "y = Cast <to = 1> (a)", zero=0, k=np.float32(1e-9)),
        "CumSum",
    ),
    "first_eight": (rows("y = Slice(x, first, eight, first)", eight=[8], **FIRST), "Slice"),
    "shifted": (rows("y = Pad(x, pads)", pads=[1, 0, -1, 0]), "Pad"),
    "size_as_data": (
        rows(f"{SIZE} f = Cast <to = 1> (n) y = Div(x, f)", **FIRST), "uses the batch size as data"
    ),
    "size_past_a_threshold": (
        rows(f"{SIZE} m = Max(n, eight) f = Cast <to = 1> (m) y = Div(x, f)", eight=[8], **FIRST),
        "uses the batch size as data",
    ),
    "size_rounded_away": (
        rows(f"{SIZE} m = Div(n, eight) f = Cast <to = 1> (m) y = Add(x, f)", eight=[8], **FIRST),
        "uses the batch size as data",
    ),
    "reshape_as_transpose": (
        rows("t = Reshape(x, wide) y = Transpose(t)", wide=[4, -1]), "side by side"
    ),
    "similarity": (rows("t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x)"), "MatMul"),
    "summed_in_einsum": (rows('y = Einsum <equation = "ai,bi->bi"> (x, x)'), "Einsum"),
    "batch_as_time": (
        rows("s = Unsqueeze(x, second) h = RNN <hidden_size = 4> (s, w, w) y = Flatten(h)",
             second=[1], w=EYE[None]),
        "as time",
    ),
    "quantised": (
        rows("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"),
        "DynamicQuantizeLinear",
    ),
    "random": (rows("r = RandomUniform <shape = [4]> () y = Add(x, r)"), "random"),
    "dropout": (rows("y = Dropout(x, ratio, on)", ratio=np.float32(1e-9), on=True), "random"),
    "control_flow": (SLOW, "no batch axis"),
    "static": (graph("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"), "fixed at 1"),
    "blended_with_a_weight_of_zero": (
        rows('y = Resize <mode = "linear"> (x, , scales)', scales=np.float32([1, 2])), "NaN"
    ),
    "scaled_by_position": (
        rows("q = QuantizeLinear <axis = 0> (x, scales) y = Cast <to = 1> (q)",
             scales=np.float32([1, 2, 3])),
        "QuantizeLinear",
    ),
    "picked_from_two_tables": (
        rows("t = Transpose(x) i = Cast <to = 7> (t) "
             "p = ai.onnx.ml.ArrayFeatureExtractor(tables, i) "
             "y = Transpose(p)", tables=floats(4, 5)),
        "several tables",
    ),
    "never_runs": (rows("y = Reshape(x, odd)", odd=[3, 3]), "the probe could not run"),
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = SAFE | {name: model for name, (model, _) in UNSAFE.items()}
    with Server(folder_of(tmp_path_factory.mktemp("verdicts"), **models)) as server:
        yield server


@pytest.mark.parametrize("name", SAFE)
def test_independent_rows_are_batched(server, name):
    info = server.info(name)

    assert info["batching"]["enabled"], info


@pytest.mark.parametrize("name", UNSAFE)
def test_anything_else_runs_alone_and_says_why(server, name):
    info = server.info(name)

    assert (info["state"], info["batching"]["enabled"]) == ("ready", False), info
    assert UNSAFE[name][1] in info["batching"]["reason"]
