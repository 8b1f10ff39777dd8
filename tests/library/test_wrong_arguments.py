"""Whatever a caller passes to the public calls, a failure is a ShapeserveError."""

import inspect
from contextlib import suppress

import numpy as np
import pytest

import shapeserve
from shapeserve import Context, Dim, InputSpec, Model, SelectedRows, Shape, Tensor, errors
from tests.support.graphs import dense, floats

ODD_VALUES = [
    *(None, 3, -1, 1.5, True, 10**30, float("nan"), "", "odd", "a\0b", b"odd", object(), int),
    *([], [3], [None], [[3]], [["x"]], [{}], {}, {3: 4}, {"x": object()}, {"x": "a"}, {1, 2}),
    *(np.zeros(3), np.array(3)),
]
X = floats(1, 4)


def built():
    return Model().build(dense(), context=Context(threads=1))


def spec():
    return InputSpec([-1, 4], name="x")


# A way to get each call afresh, and arguments that it needs.
CALLS = {
    "build": (lambda: Model().build, {"source": dense()}),
    "Dim": (lambda: Dim, {}),
    "InputSpec": (lambda: InputSpec, {"shape": [1]}),
    "SelectedRows": (lambda: SelectedRows, {"rows": [0], "height": 2, "value": X}),
    "Shape": (lambda: Shape, {}),
    "Tensor": (lambda: Tensor, {"data": X}),
    "from_tensor": (lambda: InputSpec.from_tensor, {"tensor": Tensor(X)}),
    "reshape": (lambda: shapeserve.reshape, {"x": X, "shape": [-1]}),
    "shape": (lambda: shapeserve.shape, {"x": X}),
    "to_dense": (lambda: SelectedRows([0], 2, X).to_dense, {}),
    "batch": (lambda: spec().batch, {}),
    "check": (lambda: spec().check, {}),
    "set_data": (lambda: Tensor(X).set_data, {}),
    "set_shape": (lambda: Tensor(X).set_shape, {}),
}
METHODS = {
    "export": {"file_name": "out.onnx"},
    "get_input_by_tensor_name": {},
    "get_output_by_tensor_name": {},
    "get_outputs_by_node_name": {},
    "infer_shapes": {},
    "predict": {},
    "resize": {"inputs": ["x"], "dims": [[1, 4]]},
    "run": {"feeds": {"x": X}},
    "set_train_mode": {},
    "update_feature_maps": {},
}


def try_odd_values(get_call, needed):
    """Lets any other exception through. Returns the parameters that refused some value."""
    refusing = set()
    for name, parameter in inspect.signature(get_call()).parameters.items():
        for value in ODD_VALUES if parameter.kind != parameter.VAR_KEYWORD else ():
            try:
                get_call()(**needed | {name: value})
            except errors.ShapeserveError:
                refusing.add(name)
    return refusing


@pytest.mark.parametrize("name", CALLS)
def test_functions_and_values(name):
    assert try_odd_values(*CALLS[name])


@pytest.mark.parametrize("name", METHODS)
def test_a_models_methods_and_it_still_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = built()

    assert try_odd_values(lambda: getattr(model, name), METHODS[name])

    assert model.resize({"x": [-1, 4]}).run({"x": X})["y"].shape == (1, 3)


@pytest.mark.parametrize("field", InputSpec.model_fields)
def test_assignments_to_a_spec(field):
    for value in ODD_VALUES:
        changed = spec()
        with suppress(errors.InvalidSpec):
            setattr(changed, field, value)
        assert InputSpec(**changed.model_dump()) == changed


def test_a_refused_assignment_changes_nothing():
    ranged = InputSpec([-1, 4], shape_range=[[1, 8]])

    with pytest.raises(errors.InvalidSpec, match="one \\[min, max\\] for each free dim"):
        ranged.shape = (2, 4)

    assert ranged == InputSpec([-1, 4], shape_range=[[1, 8]])


def test_text_is_not_taken_for_true():
    with pytest.raises(errors.InvalidRequest, match="train is True or False, got 'false'"):
        built().set_train_mode("false")
