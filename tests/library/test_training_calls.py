"""The training half of `Model`. The arithmetic is tested in tests/runtime/training."""

import numpy as np
import onnx
import pytest

from shapeserve import Context, Graph, Model, TrainCfg, errors
from tests.support.graphs import MERGED_BIASES, STATIC_CNN, dense, floats, oracle

X, LABELS = floats(8, 4), np.arange(8) % 3


@pytest.fixture
def model():
    with Model().build(
        Graph.load(dense()), Context(threads=1), TrainCfg(learning_rate=0.5)
    ) as model:
        yield model


def weight(model):
    return model.get_feature_maps()[0].numpy()


def test_steps_in_train_mode_learn_and_eval_mode_uses_the_result(model, tmp_path):
    x, label = model.getInputs()
    assert (label.name, model.getTrainMode()) == ("label", False)
    x.set_data(X)
    label.set_data(LABELS)
    [before] = model.runStep()
    np.testing.assert_array_equal(before, oracle(dense(), {"x": X})["y"])

    model.setTrainMode(True)
    losses = [float(model.runStep()[0].numpy()) for _ in range(20)]
    assert model.get_output_tensor_names() == ["loss", "y"]
    assert losses[-1] < 0.7 * losses[0]

    [after] = model.set_train_mode(False).predict(X.tolist())
    np.testing.assert_allclose(after, X @ weight(model), atol=1e-5)
    assert not np.allclose(after, before)
    model.export(tmp_path / "out.onnx")
    np.testing.assert_array_equal(oracle(tmp_path / "out.onnx", {"x": X})["y"], after)


def test_an_export_with_the_loss_computes_it(model, tmp_path):
    model.set_train_mode(True).run_step([X, LABELS])

    model.export(path := tmp_path / "out.onnx", is_only_export_infer=False)

    onnx.checker.check_model(path, full_check=True)
    loss, _ = model.run_step({"x": X, "label": LABELS})
    assert oracle(path, {"x": X, "label": LABELS})["loss"] == pytest.approx(loss.numpy())


def test_two_half_batches_equal_one_whole(model):
    whole = Model().build(dense(), train_cfg=TrainCfg(learning_rate=0.5))
    whole.set_train_mode(True).run_step([X, LABELS])

    model.set_train_mode(True).setupVirtualBatch(2, -1, -1)
    for half in (slice(4), slice(4, 8)):
        model.run_step([X[half], LABELS[half]])

    np.testing.assert_allclose(weight(model), weight(whole), atol=1e-6)


def test_training_goes_on_from_updated_weights(model):
    model.update_feature_maps({"w": np.zeros((4, 3), np.float32)})

    loss, _ = model.setLearningRate(0).set_train_mode(True).run_step([X, LABELS])

    assert loss.numpy() == pytest.approx(np.log(3))
    assert not weight(model).any()


def test_a_static_export_trains_on_any_batch_and_resizes_with_its_label():
    model = Model().build(STATIC_CNN, train_cfg=TrainCfg()).set_train_mode(True)

    assert model.run_step([floats(5, 2, 8, 8), LABELS[:5]])[1].shape == (5, 3)
    model.resize(model.get_inputs(), [[4, 2, 8, 8], [4]])
    assert [tensor.shape for tensor in model.get_inputs()] == [(4, 2, 8, 8), (4,)]


def test_mistakes_are_explained_and_harm_nothing(model):
    before = weight(model)
    model.set_train_mode(True)

    with pytest.raises(errors.MissingInput, match="label"):
        model.run_step({"x": X})
    with pytest.raises(errors.InvalidValue, match="loss"):
        model.run_step([X * np.inf, LABELS])
    with pytest.raises(errors.InvalidState, match="TrainCfg"):
        Model().build(dense()).set_train_mode(False).set_train_mode(True)

    np.testing.assert_array_equal(weight(model), before)


def test_the_earlier_weights_undo_training_that_parted_some(tmp_path):
    earlier = {t.name: t.numpy() for t in Model().build(MERGED_BIASES).get_feature_maps()}
    model = Model().build(MERGED_BIASES, train_cfg=TrainCfg()).set_train_mode(True)
    model.run_step({"x": X, "label": LABELS})
    model.set_train_mode(False).export(tmp_path / "trained.onnx")
    trained = Model().build(tmp_path / "trained.onnx")

    trained.update_feature_maps({"bias": earlier["bias"]}).update_feature_maps({"w": earlier["w"]})
    assert sum(not t.numpy().any() for t in trained.get_feature_maps()) == 1

    for each in model, trained:
        result = each.update_feature_maps(earlier).run({"x": X})["y"]
        np.testing.assert_allclose(result, oracle(MERGED_BIASES, {"x": X})["y"], atol=1e-6)
