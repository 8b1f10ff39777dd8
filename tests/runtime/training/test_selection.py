"""Which weights train, and how those that cannot are named."""

import sys

import numpy as np
import pytest

from shapeserve.errors import InvalidModel, InvalidSettings
from shapeserve.runtime.training.config import FitCfg, TrainCfg
from tests.support.graphs import dense, floats, graph, identity, oracle
from tests.support.training import assert_same_weights, trainer_for, untied, with_weights

FEEDS = {"x": floats(6, 4), "label": np.arange(6) % 4}
MIXED = graph(
    """(float[N, 4] x) => (float[N, 4] y) {
        centred = Sub(x, pixel_mean)  scaled = Mul(centred, pixel_scale)
        product = MatMul(scaled, body_weight)  sums = Add(product, body_bias)
        normal = BatchNormalization(sums, body_scale, body_shift, body_mean, body_var)
        kept = Mul(normal, keep)  masked = Add(kept, hide)
        head_weight = Constant<value = float[4, 4] {1,2,0,1, 0,1,3,0, 1,0,1,2, 2,1,0,1}>()
        logits = MatMul(masked, head_weight)  y = Mul(logits, temperature)
    }""",
    **dict.fromkeys(["pixel_mean", "pixel_scale", "body_bias", "body_scale"], floats(4)),
    body_weight=floats(4, 4),
    body_shift=floats(4),
    body_mean=floats(4),
    body_var=np.ones(4, np.float32),
    keep=np.float32([1, 1, 0, 1]),
    hide=np.float32([0, 0, 0, -1e4]),
    temperature=np.float32(1e-4),
)
BODY = {"body_weight", "body_bias", "body_scale", "body_shift"}


def between_layers(nodes, **weights):
    text = (
        f"(float[N, 4] x) => (float[N, 4] y) {{ a = MatMul(x, early) {nodes} y = MatMul(b, late) }}"
    )
    return graph(text, early=floats(4, 4), late=floats(4, 4), **weights)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (None, {*BODY, "head_weight"}),
        ("*", {*BODY, "head_weight"}),
        ("body_*", BODY),
        (["head*", "temperature"], {"head_weight", "temperature"}),
    ],
)
def test_patterns_choose_among_parameters_and_other_constants_go_by_name(patterns, expected):
    assert set(trainer_for(MIXED, trainable=patterns).trainable) == expected


def test_the_trained_weights_are_all_that_the_file_needs():
    trainer = trainer_for(MIXED, trainable="*_weight", learning_rate=100.0)
    before = trainer.step(FEEDS)["y"]

    trained = oracle(with_weights(MIXED, trainer.weights()), {"x": FEEDS["x"]})["y"]

    assert np.abs(trained - before).max() > 0.1
    np.testing.assert_allclose(trainer.evaluate(FEEDS)["y"], trained, rtol=1e-5)


def test_any_weight_can_be_replaced_between_steps():
    trainer = trainer_for(MIXED, trainable="head_weight")
    trainer.step(FEEDS)
    new = {"head_weight": floats(4, 4), "body_bias": floats(4), "temperature": np.array(2e-4, "f4")}

    trainer.set_weights(new)

    assert trainer.changes == 2
    expected = oracle(with_weights(MIXED, new), {"x": FEEDS["x"]})["y"]
    np.testing.assert_allclose(trainer.step(FEEDS)["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("haed_weight", "'haed_weight' matches no weight; did you mean 'head_weight'"),
        ("body_var", "cannot train 'body_var' .it is a running statistic"),
    ],
)
def test_a_pattern_that_trains_nothing_is_refused(pattern, message):
    with pytest.raises(InvalidSettings, match=message):
        trainer_for(MIXED, trainable=["body_bias", pattern])


def test_a_weight_that_no_gradient_reaches_is_reported(caplog):
    model = between_layers("b = Round(a)")

    trainer = trainer_for(model)

    assert (trainer.trainable, list(trainer.skipped)) == (["late"], ["early"])
    assert "not training 'early' (no gradient of the loss reaches it)" in caplog.text
    with pytest.raises(InvalidSettings, match="cannot train 'early'"):
        trainer_for(model, trainable="early")


def test_a_weight_that_only_seems_to_be_a_constant_is_reported():
    assert list(trainer_for(MIXED).skipped) == ["pixel_mean", "pixel_scale"]


def test_a_quantised_weight_is_reported():
    nodes = "w = DequantizeLinear(packed, step)  b = MatMul(a, w)"
    model = between_layers(nodes, packed=np.eye(4, dtype=np.int8), step=np.float32(0.5))

    assert trainer_for(model).skipped == {"packed": "it is quantised"}


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        ('[odd] b = ai.onnx.ml.Normalizer<norm="L2">(a)', "Normalizer node 'odd' has no gradient"),
        (
            "t = Transpose(a)  s = MatMul(t, a)  d = Det(s)  b = Mul(x, d)",
            "no gradient of the loss arrives",
        ),
        ("q, s, z = DynamicQuantizeLinear(a)  b = DequantizeLinear(q, s, z)", "quantisation"),
    ],
)
def test_weights_before_a_node_without_a_gradient_are_named_up_front(nodes, culprit):
    model = between_layers(nodes)

    with pytest.raises(InvalidModel, match=f"cannot train 'early': .*{culprit}"):
        trainer_for(model)
    trainer = trainer_for(model, trainable="late")
    assert trainer.step(FEEDS)["loss"] > trainer.step(FEEDS)["loss"]


def test_weights_inside_a_branch_train():
    model = graph(
        """(float[N, 4] x, bool wide) => (float[N, 4] y) { y = If(wide) <
            then_branch = yes () => (float[N, 4] a) <float[4] gain = {1, 2, 3, 4}> {
                t = Tanh(x)  a = Mul(t, gain) },
            else_branch = no () => (float[N, 4] b) { b = Identity(x) }> }"""
    )
    trainer, feeds = trainer_for(model), FEEDS | {"wide": np.array(True)}

    assert trainer.trainable == ["gain"]
    assert trainer.step(feeds)["loss"] > trainer.step(feeds)["loss"]


@pytest.mark.parametrize(
    "nodes",
    [
        "b = BatchNormalization(a, ones, zeros, zeros, ones)",
        "m = Identity(zeros)  v = Identity(ones)  b = BatchNormalization(a, ones, zeros, m, v)",
    ],
)
def test_weights_that_an_exporter_merged_train_once_untied(nodes):
    model = between_layers(nodes, ones=np.ones(4, "f4"), zeros=np.zeros(4, "f4"))
    with pytest.raises(InvalidModel, match="cannot train 'ones', 'zeros': the exporter merged"):
        trainer_for(model)

    trainer = trainer_for(untied(model), update_batch_norm=True)

    assert trainer.trainable == ["early", "late", "ones", "zeros"]
    assert len(trainer.weights()) == 6
    assert_same_weights(oracle(untied(model), {"x": FEEDS["x"]}), oracle(model, {"x": FEEDS["x"]}))


def test_a_model_without_weights_is_refused():
    with pytest.raises(InvalidModel, match="no weight to train"):
        trainer_for(identity(), loss="mse")


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ad", None)

    with pytest.raises(InvalidSettings, match=r"pip install 'shapeserve\[train\]'"):
        trainer_for(dense())


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (TrainCfg, {"learning_rat": 1}, "did you mean 'learning_rate'"),
        (TrainCfg, {"learning_rate": float("nan")}, "learning_rate: .*finite"),
        (TrainCfg, {"optimizer": "lion"}, "'sgd' or 'adam'"),
        (TrainCfg, {"optimizer": "adam", "momentum": 0.9}, "momentum is for sgd"),
        (TrainCfg, {"trainable": []}, "trainable: expected a pattern"),
        (FitCfg, {"validation_split": 1}, "validation_split: .*less than 1"),
    ],
)
def test_bad_settings_are_explained(kind, values, message):
    with pytest.raises(InvalidSettings, match=message):
        kind(**values)
