"""A resize gives the values that the model's author meant, or is refused."""

import numpy as np
import onnx
import pytest

from shapeserve import Model, errors
from tests.support.graphs import MEAN_OF_SIX, floats, graph, oracle, recurrent

F = np.float32


def sequence(body, shape="1, 6, 3", **weights):
    return graph(f"(float[{shape}] x) => (float[] y) {{ {body} }}", one=[1], **weights)


def image(body, size=12, **weights):
    text = f"(float[1, 2, {size}, {size}] x) => (float[] y) {{ {body} }}"
    return graph(text, w=floats(4, 2, 3, 3), **weights)


CONV = "c = Conv <pads = [1, 1, 1, 1]> (x, w)"
# In each, the node `fold` has a constant that was worked out from the length 6, or the side 12.
FOLDED = {
    "mean": MEAN_OF_SIX,
    "scaled_mean": sequence("s = ReduceSum(x, one) [fold] y = Div(s, k)", k=F(2.4)),
    "scaled_first": sequence("[fold] s = Div(x, k) y = ReduceSum(s, one)", k=F(6)),
    "root": sequence("[fold] y = Mul(x, k)", k=F(6**-0.5)),
    "root_in_the_graph": sequence("r = Sqrt(k) [fold] y = Div(x, r)", k=F(6)),
    "half_precision": sequence(
        "h = Cast <to = 10> (x) [fold] m = Mul(h, k) y = Cast <to = 1> (m)", k=np.float16(1 / 6)
    ),
    "unbiased": sequence("m = ReduceMean(x, one) [fold] y = Mul(m, k)", k=F(6 / 5)),
    "elements": sequence("m = ReduceMax(x) [fold] y = Mul(m, k)", k=F(18)),
    "in_a_constant_node": sequence("k = Constant <value_float = 6.0> () [fold] y = Add(x, k)"),
    "in_an_attribute": sequence(
        "f = Squeeze(x, zero) [fold] y = Gemm <transA = 1, alpha = 0.16666667> (f, f)", zero=[0]
    ),
    "first_half": sequence("[fold] y = Slice(x, zero, k, one)", zero=[0], k=[3]),
    "all": sequence("[fold] y = Slice(x, zero, k, one)", zero=[0], k=[6]),
    "last": sequence("[fold] y = Gather <axis = 1> (x, k)", k=5),
    "top_half": sequence("[fold] y, at = TopK <axis = 1> (x, k)", k=[3]),
    "chunks": sequence("[fold] r = Reshape(x, k) y = Softmax(r)", k=[1, 2, -1]),
    "repeated": sequence("m = ReduceMax(x, one) [fold] y = Expand(m, k)", k=[1, 6, 3]),
    "in_a_branch": sequence(
        """m = ReduceMax <keepdims = 0> (x) c = Cast <to = 9> (m) [fold] y = If(c) <
            then_branch = a () => (float[] p) { p = Div(x, k) },
            else_branch = b () => (float[] q) { q = Neg(x) }>""", k=F(6),
    ),
    "lengths": sequence(
        "t = Transpose <perm = [1, 0, 2]> (x) [fold] y = RNN <hidden_size = 3> (t, w, w, , k)",
        w=floats(1, 3, 3), k=np.int32([6]),
    ),
    "last_third": sequence("[fold] y = Slice(x, k, end, one)", k=[-2], end=[99]),
    "every_half": sequence("[fold] y = Slice(x, zero, end, one, k)", zero=[0], end=[99], k=[3]),
    "length_penalty": sequence("[fold] y = Div(x, k)", k=F((11 / 6) ** 0.6)),
    "shifted": sequence("[fold] y = Sub(x, k)", k=F([np.log1p(6) / 3])),
    "five_more": sequence("[fold] y = Div(x, k)", k=F(11)),
    "over_five_more": sequence("m = ReduceMax(x, one) [fold] y = Mul(m, k)", k=F(1 / 11)),
    "exponent": sequence("a = Abs(x) [fold] y = Pow(a, k)", k=F(1 / np.log(11))),
    "threshold": sequence("[fold] y = Max(x, k)", k=F(np.log(11) / 9)),
    "in_every_channel": sequence("[fold] y = Mul(x, k)", k=F([11**0.3] * 3)),
    "not_evaluated": sequence("t = Tanh(k) [fold] y = Mul(x, t)", k=F(11 / 13)),
    "after_a_layer": sequence(
        "m = MatMul(x, w) [fold] y = Add(m, k)", w=floats(3, 3), k=F(np.log(11))
    ),
    "on_a_map": image(f"{CONV} [fold] y = Mul(c, k)", k=F(np.log(145) / 7)),
    "one_more": sequence("[fold] y = Div(x, k)", k=F(7)),
    "running_mean": sequence("s = CumSum(x, axis) [fold] y = Mul(s, k)", axis=1, k=F(0.37)),
    "position": sequence(
        "at = ArgMax <axis = 1> (x) f = Cast <to = 1> (at) [fold] y = Sub(f, k)", k=F(2.5)
    ),
    "covariance": sequence(
        "t = Transpose <perm = [0, 2, 1]> (x) p = MatMul(t, x) [fold] y = Div(p, k)", k=F(4.4)
    ),
    "scaled_to_a_size": image(f"{CONV} [fold] y = Resize(c, , k)", k=F([1, 1, 16 / 12, 16 / 12])),
    "area": image(f"{CONV} m = ReduceMax(c) [fold] y = Div(m, k)", k=F(144)),
    "global_pool": image(f"{CONV} [fold] y = AveragePool <kernel_shape = [12, 12]> (c)"),
    "adaptive_pool": image(
        f"{CONV} [fold] y = MaxPool <kernel_shape = [6, 6], strides = [6, 6]> (c)"
    ),
    "upsampled": image("c = Conv(x, w) [fold] y = Resize(c, , , k)", k=[1, 4, 12, 12]),
    "filled_up": image(f"{CONV} [fold] y = Pad(c, k)", k=[0, 0, 0, 0, 0, 0, 4, 4]),
}  # fmt: skip

HARD_SWISH = "a = Add(c, three) r = Clip(a, zero, six) m = Mul(c, r) h = Div(m, six)"
NUMBERS = {"zero": F(0), "three": F(3), "six": F(6), "half": F(0.5), "root": F(2**0.5)}
PLAIN = {
    "scaled": sequence("y = Mul(x, k)", k=F(0.37)),
    "sum": sequence("y = ReduceSum(x, one)"),
    "mean": sequence("m = ReduceMean(x, one) y = Mul(m, k)", k=F(1.7)),
    "by_the_width": sequence("y = Div(x, k)", k=F(3**0.5)),
    "temperature": sequence("y = Mul(x, k)", k=F(1 / 0.07)),
    "epsilon": sequence("y = Add(x, k)", k=np.finfo(F).eps),
    "masked": sequence("y = Max(x, k)", k=np.finfo(F).min),
    "decibels": sequence("y = Mul(x, k)", k=F(10 / np.log(10))),
    "learnt_gain": sequence('e = Exp("head.gain") y = Mul(x, e)', **{"head.gain": floats(1)}),
    "one_output": sequence("m = MatMul(x, w) y = Add(m, b)", w=floats(3, 1), b=floats(1)),
    "by_channel": sequence("y = Mul(x, k)", k=floats(3)),
    "quantised": sequence(
        "q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z) f = Cast <to = 1> (m) "
        "both = Mul(s, k) y = Mul(f, both)", w=np.eye(3, dtype=np.int8), k=F(0.00731942),
    ),
    "by_the_live_length": sequence(
        "s = Shape <start = 1, end = 2> (x) n = Cast <to = 1> (s) t = ReduceSum(x, one) "
        "y = Div(t, n)"
    ),
    "ends": sequence("a = Gather <axis = 1> (x, k) b = Slice(x, one, last, one) y = Add(a, b)",
                     k=[-1], last=[-1]),
    "flattened": sequence("y = Reshape(x, k)", k=[-1, 3]),
    "hard_swish": image(f"{CONV} {HARD_SWISH} y = GlobalAveragePool(h)", 6, **NUMBERS),
    "gelu": image(
        f"{CONV} d = Div(c, root) e = Erf(d) m = Mul(c, e) h = Mul(m, half) y = GlobalMaxPool(h)",
        4, **NUMBERS,
    ),
    "pixels": image("p = Div(x, k) c = Conv(p, w) y = GlobalAveragePool(c)", 256, k=F(255)),
    "halved": image(f"{CONV} m = Mul(c, half) y = GlobalMaxPool(m)", 16, **NUMBERS),
    "residual": image(f"{CONV} m = Mul(c, k) y = GlobalMaxPool(m)", 100, k=F(0.1)),
    "padding_cut_off": image(
        'p = Pad <mode = "reflect"> (x, k) y = Slice(p, start, end, axes)',
        k=[0, 0, 4, 4] * 2, start=[4, 4], end=[-4, -4], axes=[2, 3],
    ),
    "attention": sequence(
        "t = Transpose <perm = [0, 2, 1]> (x) p = MatMul(x, t) s = Div(p, k) a = Softmax(s) "
        "v = MatMul(a, x) y = Mul(v, gain)", k=F(3**0.5), gain=F(0.37),
    ),
    "pooled_and_padded": image(
        "p = Pad(x, k) c = Conv <strides = [2, 2]> (p, w) "
        "m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c) y = GlobalAveragePool(m)",
        k=[0, 0, 0, 0, 0, 0, 1, 1],
    ),
}  # fmt: skip


def longer(model):
    shape = model.input_specs[0].shape
    return [1, 9, 3] if len(shape) == 3 else [1, 2, 20, 20]


def unpinned(source):
    """The same graph with free dims, for the oracle."""
    model = onnx.load_from_string(source)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model.SerializeToString()


@pytest.mark.parametrize("is_freed", [False, True])
@pytest.mark.parametrize("name", FOLDED)
def test_a_constant_that_may_be_a_size_refuses_the_resize_unless_forced(name, is_freed):
    model = Model().build(FOLDED[name])
    exported, x = model.input_specs, floats(*longer(model))
    shape = [-1 if is_freed and size > 3 else size for size in x.shape]
    if name == "chunks":
        x = floats(1, 8, 3)
        shape[1] = -1 if is_freed else 8

    with pytest.raises(errors.ShapeMismatch, match=r"node 'fold'.*with force") as refusal:
        model.resize({"x": shape})

    assert (refusal.value.node, model.input_specs) == ("fold", exported)
    forced = model.resize({"x": shape}, force=True).run({"x": x})["y"]
    np.testing.assert_allclose(forced, oracle(unpinned(FOLDED[name]), {"x": x})["y"], atol=1e-5)


@pytest.mark.parametrize("name", PLAIN)
def test_other_constants_do_not(name):
    model = Model().build(PLAIN[name])
    x = floats(*longer(model))

    result = model.resize({"x": x.shape}).run({"x": x})["y"]

    np.testing.assert_allclose(result, oracle(unpinned(PLAIN[name]), {"x": x})["y"], atol=1e-5)


def test_force_lasts_for_the_sizes_that_were_forced():
    model = Model().build(MEAN_OF_SIX).resize({"x": [1, 9, 3]}, force=True)

    model.resize({"x": [-1, 9, 3]}).update_feature_maps({"k": F(1 / 9)})

    assert model.run({"x": np.ones((2, 9, 3))})["y"].ravel() == pytest.approx([1] * 6)
    with pytest.raises(errors.ShapeMismatch, match="force"):
        model.resize({"x": [1, 10, 3]})


def test_a_length_on_axis_0_is_not_taken_for_a_static_batch():
    body = "r = Reshape(x, target) [fold] y = Div(r, k)"
    model = Model().build(sequence(body, "6, 1, 3", target=[6, -1], k=F(6**0.5)))

    with pytest.raises(errors.ShapeMismatch, match=r"node 'fold'.*with force"):
        model.resize({"x": [9, 1, 3]})


def test_a_folded_size_does_not_stop_a_resize_of_the_batch():
    x = floats(4, 6, 3)

    result = Model().build(MEAN_OF_SIX).resize({"x": [4, 6, 3]}).run({"x": x})["y"]

    np.testing.assert_allclose(result, x.mean(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("steps", [5, -1])
@pytest.mark.parametrize("before", ["Identity", "Tanh"])
@pytest.mark.parametrize("operator", ["GRU", "LSTM", "RNN"])
def test_an_axis_that_is_time_keeps_its_state_between_steps(operator, before, steps):
    source, x = recurrent(operator, before), floats(5, 1, 3)
    model = Model().build(source)
    promised = model.infer_shapes({"x": [steps, 1, 3]})

    results = model.resize({"x": [steps, 1, 3]}).run({"x": x})

    assert model.output_specs == [*promised.values()]
    assert promised["last"].shape == (1, 1, 2)
    for name, expected in oracle(unpinned(source), {"x": x}).items():
        np.testing.assert_allclose(results[name], expected, atol=1e-6)


def test_the_first_axis_of_a_batch_first_network_is_still_its_batch():
    source, x = recurrent("GRU", "Transpose <perm = [1, 0, 2]>"), floats(5, 1, 3)

    results = Model().build(source).resize({"x": [5, 1, 3]}).run({"x": x})

    alone = [oracle(source, {"x": x[[row]]})["last"] for row in range(5)]
    np.testing.assert_allclose(results["last"], np.concatenate(alone), atol=1e-6)


AMBIGUOUS = {
    "running_sum": sequence("y = CumSum(x, zero)", "1, 4", zero=0),
    "softmax": sequence("y = Softmax <axis = 0> (x)", "1, 4"),
    "centred": sequence("m = ReduceMean(x, zero) y = Sub(x, m)", "1, 4", zero=[0]),
    "only_for_rare_values": sequence(
        "m = ReduceMax(x) c = Max(m, k) y = Div(x, c)", "1, 4", k=F(99)
    ),
    "normalised_whole": sequence("f = Reshape(x, k) y = LpNormalization(f)", "1, 4", k=[1, -1]),
    "past_a_node_that_is_not_analysed": sequence(
        "r = MeanVarianceNormalization <axes = [1]> (x) m = ReduceMax(x) c = Max(m, k) "
        "y = Div(r, c)",
        "1, 4",
        k=F(99),
    ),
    "not_analysed": sequence("y = MeanVarianceNormalization <axes = [0, 1]> (x)", "1, 4"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_axis_that_could_be_read_both_ways_must_be_settled(name):
    source, x = AMBIGUOUS[name], floats(5, 4) * 100
    model = Model().build(source)

    with pytest.raises(errors.ShapeMismatch, match=r"axis 0 of input 'x'.*row_by_row"):
        model.resize({"x": [5, 4]}, force=True)

    rows = np.concatenate([oracle(source, {"x": x[[row]]})["y"] for row in range(5)])
    for choice, expected in (True, rows), (False, oracle(unpinned(source), {"x": x})["y"]):
        result = model.resize({"x": [5, 4]}, row_by_row=choice, force=True).run({"x": x})["y"]
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "t = Reshape(x, k) y = RNN <hidden_size = 3> (t, w, w)",
        "t = Transpose <perm = [0, 2, 1]> (x) s = MatMul(x, t) a = Softmax(s) v = MatMul(a, x) "
        "y = Reshape(v, k)",
    ],
    ids=["recurrent", "attention"],
)
def test_so_must_one_that_was_exported_as_a_sequence_of_one_step(body):
    model = Model().build(sequence(body, "1, 1, 3", k=[1, 1, 3], w=floats(1, 3, 3)))

    with pytest.raises(errors.ShapeMismatch, match="row_by_row"):
        model.resize({"x": [5, 1, 3]})
