"""A predicted shape must hold for the real run, and a shape that runs must not be refused."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from shapeserve import Context, Model, errors
from tests.support.graphs import floats
from tests.support.node_cases import runnable_node_cases

pytestmark = pytest.mark.real
LIGHT = sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))


def wrong_predictions(model, feeds, results, values=None):
    specs = model.infer_shapes({name: array.shape for name, array in feeds.items()}, values)
    return [
        (specs[name], result.shape)
        for name, result in results.items()
        if isinstance(result, np.ndarray)
        and not specs[name].get_shape().is_compatible_with(result.shape)
    ]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("det", [(1, 3, 32, 32), (2, 3, 64, 96), (1, 3, 50, 70)]),
        ("rec", [(1, 3, 48, 320), (3, 3, 48, 57), (1, 3, 32, 100), (1, 3, 200, 100)]),
        ("cls", [(1, 3, 48, 192), (5, 3, 31, 77)]),
    ],
)
def test_ocr(ocr, name, shapes):
    model = Model().build(ocr[name])

    for shape in shapes:
        try:
            [result] = model.predict(floats(*shape))
        except errors.InferenceFailed:
            with pytest.raises(errors.ShapeMismatch, match="node"):
                model.infer_shapes({"x": shape})
        else:
            assert model.infer_shapes({"x": shape})[result.name].shape == result.shape


def test_pipers_length_depends_on_the_data(piper):
    model = Model().build(piper)
    feeds = {"input": np.ones((1, 9), int), "input_lengths": np.array([9]), "scales": floats(3) * 0}
    feeds["scales"][1] = 1

    assert model.infer_shapes({"input": [1, 9]})["output"].shape[-1] == -1
    assert wrong_predictions(model, feeds, model.run(feeds)) == []


def test_onnxs_own_operator_cases():
    faults, count = {}, 0
    for case in runnable_node_cases():
        if not (case.feeds and case.takes_tensors):
            continue
        count += 1
        try:
            model = Model().build(case.model, context=Context(threads=1))
            for values in (None, case.feeds):
                if wrong := wrong_predictions(model, case.feeds, case.results, values):
                    faults[case.name] = wrong
        except errors.ShapeserveError as error:
            faults[case.name] = str(error)

    print(f"{count} cases")
    assert count > 1300
    assert faults == {}


def with_random_weights(path):
    """These files make uniform weights with ConstantOfShape, which would hide mixed-up rows."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    offsets = {
        name
        for node in graph.node
        for at in {"Add": [1], "BatchNormalization": [2, 3], "Conv": [2], "Gemm": [2]}.get(
            node.op_type, []
        )
        for name in node.input[at : at + 1]
    }
    offsets |= {node.input[0] for node in graph.node if node.output[0] in offsets}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weight = rng.random(shape, np.float32)
        is_layer = (shape > 1).sum() > 1
        is_offset = not is_layer and node.output[0] in offsets
        scale = np.sqrt(12 * shape[0] / weight.size) if is_layer else 0.1
        weight = (weight - 0.5) * scale + (0 if is_layer or is_offset else 1)
        graph.initializer.append(numpy_helper.from_array(np.float32(weight), node.output[0]))
        graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], 1, shape.tolist()))
        graph.node.remove(node)
    if (last := graph.node[-1]).op_type == "Softmax":  # it may saturate, so give its input too
        graph.output.insert(0, onnx.helper.make_tensor_value_info(last.input[0], 1, None))
    return model.SerializeToString()


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_the_light_models_resize_to_three_rows(path):
    data = with_random_weights(path)
    session = ort.InferenceSession(data)
    [spec] = session.get_inputs()
    x = floats(3, *spec.shape[1:]) * np.float32([1, 4, 16]).reshape(3, 1, 1, 1)
    expected = np.concatenate([session.run(None, {spec.name: x[[row]]})[0] for row in range(3)])
    del session

    with Model().build(data) as model:
        result, *_ = model.resize({spec.name: x.shape}).predict(x)
        assert (len(LIGHT), model.resize_method) == (9, "repaired")
        assert model.output_specs[0].shape == expected.shape

    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[2]).max() > 2 * tolerance
    np.testing.assert_allclose(result, expected, atol=tolerance)
