import json
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

from shapeserve import InputSpec, Tensor, errors
from tests.support.graphs import FIXTURES

RECORDED = json.loads((FIXTURES / "inputspec/paddle.json").read_text())["cases"]
# Unknown rank is ours alone, and our tensors have no stop_gradient to drop.
DIFFERENT = {"shape_none", "from_tensor_drops_stop_gradient"}
CASES = [case for case in RECORDED if "quirk" not in case and case["id"] not in DIFFERENT]
PADDLE = SimpleNamespace(ones=lambda shape, dtype="float32": Tensor(np.ones(shape, dtype), "ones"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_behaves_as_paddle_was_recorded_to(case):
    def call():
        return eval(case["call"], {"InputSpec": InputSpec, "np": np, "paddle": PADDLE})

    if "error" in case:
        with pytest.raises(errors.InvalidSpec):
            call()
    elif "value" in case:
        assert call() == case["value"]
    else:
        assert call().model_dump(mode="json", include=set(case["spec"])) == case["spec"]
        assert repr(call()) == case["repr"].replace("paddle.", "")


def test_paddles_accidents_are_not_copied():
    dims = [None, np.int64(3)]

    assert InputSpec(dims, np.float32) == InputSpec((None, 3))
    assert dims[0] is None
    assert InputSpec([2], "uint16").dtype == "uint16"


def test_no_shape_means_unknown_rank():
    spec = InputSpec(None)

    assert spec.check([[[1.0]]]).shape == (1, 1, 1)
    with pytest.raises(errors.InvalidSpec, match="unknown rank"):
        spec.batch(2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [-1, -1], "shape_range": [[1, 2]]}, "for each free dim"),
        ({"shape": [-1], "shape_range": [[5, 2]]}, "min <= max"),
        ({"shape": [-1], "shape_range": [[1]]}, r"\[min, max\]"),
        ({"shape": [-1, 2], "dim_names": ["a", "b", "c"]}, "for each axis"),
        ({"shape": [-2]}, "write -1"),
        ({"shape": [True]}, "a dim is an integer"),
        ({"shape": [1], "shape_rang": []}, "did you mean 'shape_range'"),
    ],
)
def test_nonsense_is_explained(fields, message):
    with pytest.raises(errors.InvalidSpec, match=message):
        InputSpec(**fields)


def test_batching_keeps_ranges_and_names_on_their_axes():
    spec = InputSpec([-1, 4], shape_range=[[1, 9]], dim_names=["tokens"])

    assert spec.batch(-1).shape_range == ((0, -1), (1, 9))
    assert spec.dim_names == (None, "tokens", None)
    assert spec.unbatch().unbatch() == InputSpec([4])


def test_check_converts_and_validates():
    spec = InputSpec([-1, 2], "int32", "x", shape_range=[[1, 2]])

    assert spec.check([[1, 2.0]]).dtype == np.int32
    with pytest.raises(errors.ShapeMismatch, match=r"input 'x', axis 0: expected 1\.\.2, got 3"):
        spec.check(np.zeros((3, 2)))


def test_it_nests_in_other_pydantic_models():
    specs = pydantic.TypeAdapter(list[InputSpec])
    spec = InputSpec([-1, 3], "int64", "ids", shape_range=[[1, -1]])

    assert specs.validate_json(specs.dump_json([spec])) == [spec]
    with pytest.raises(pydantic.ValidationError, match="a dim is an integer"):
        specs.validate_python([{"shape": ["a"]}])
