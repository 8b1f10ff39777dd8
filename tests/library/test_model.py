import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapeserve import Context, InputSpec, Model, ModelType, Tensor, errors
from tests.support.graphs import ADD, DIGITS, LOOKUP, floats, graph, oracle

PIXELS = np.abs(floats(8, 64)) * 8
SCORES = oracle(DIGITS, {"x": PIXELS})["scores"]
MIX = graph(
    """(float[N] a, float[N] b) => (float[N] difference, float[N] total) {
        [inner] c = Neg(b)  [last] difference = Add(a, c)  total = Add(a, b)
    }"""
)


@pytest.fixture
def digits():
    with Model().build(DIGITS) as model:
        yield model


def test_fill_predict_and_read(digits):
    [x] = digits.getInputs()
    scores = digits.getOutputByTensorName("scores")
    assert (x.name, x.shape, x.dtype, x.element_num, x.size) == ("x", (-1, 64), "float32", -1, -1)

    digits.resize([x], [[8, 64]])
    assert (x.shape, x.element_num, x.size, scores.shape) == ((8, 64), 512, 2048, (8, 10))
    x.set_data(PIXELS)
    digits.predict()

    np.testing.assert_array_equal(scores.numpy(), SCORES)
    np.testing.assert_array_equal(np.asarray(scores), SCORES)


@pytest.mark.parametrize("kind", [str, bytes, bytearray, memoryview, mmap.mmap])
def test_every_kind_of_source_gives_the_same_model(kind):
    with DIGITS.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        source = {str: str(DIGITS), mmap.mmap: mapped}.get(kind) or kind(DIGITS.read_bytes())
        model = Model().build(source, ModelType.MT_ONNX, Context(threads=1))

    np.testing.assert_array_equal(model.run({"x": PIXELS})["scores"], SCORES)


@pytest.mark.parametrize(
    "inputs",
    [PIXELS, [PIXELS], {"x": PIXELS}, PIXELS.tolist(), [Tensor(PIXELS)], Tensor(PIXELS, "x")],
)
def test_predict_takes_every_form(digits, inputs):
    [scores] = digits.predict(inputs)

    np.testing.assert_array_equal(scores, SCORES)


@pytest.mark.parametrize(
    "pixels", [PIXELS.astype("f8"), PIXELS.astype(">f4"), np.asfortranarray(PIXELS)]
)
def test_layout_and_byte_order_do_not_change_the_answer(digits, pixels):
    np.testing.assert_array_equal(digits.run({"x": pixels})["scores"], SCORES)


def test_lists_go_by_position_and_named_tensors_by_name():
    model = Model().build(MIX)

    assert model.predict([[5], [2]])[0].numpy() == 3
    assert model.predict([Tensor([5], "b"), Tensor([2], "a")])[0].numpy() == -3
    with pytest.raises(errors.InvalidRequest, match="has 2 inputs, got 1"):
        model.predict([np.ones(1)])


def test_results_and_filled_inputs_are_not_aliased(digits):
    pixels = PIXELS.copy()
    digits.get_inputs()[0].set_data(pixels)
    pixels[:] = 0

    [first] = digits.predict()
    digits.predict(pixels)

    np.testing.assert_array_equal(first, SCORES)


def test_outputs_by_name_and_by_node():
    model = Model().build(MIX)

    assert model.get_output_tensor_names() == ["difference", "total"]
    assert model.getOutputsByNodeName("last") == [model.get_outputs()[0]]
    assert model.get_outputs_by_node_name("inner") == []
    assert list(model.run({"a": [1], "b": [2]}, ["total"])) == ["total"]


@pytest.mark.parametrize(
    ("getter", "name", "meant"),
    [
        ("get_input_by_tensor_name", "A", "a"),
        ("get_output_by_tensor_name", "totl", "total"),
        ("get_outputs_by_node_name", "lasts", "last"),
    ],
)
def test_unknown_names_raise_with_a_suggestion(getter, name, meant):
    with pytest.raises(errors.UnknownTensor, match=f"did you mean '{meant}'"):
        getattr(Model().build(MIX), getter)(name)


def test_unfilled_tensors_are_named(digits):
    with pytest.raises(errors.MissingInput, match="'x'"):
        digits.predict()
    with pytest.raises(errors.InvalidState, match="'scores' has no data"):
        digits.get_outputs()[0].numpy()


def test_errors_keep_their_facts_through_pickling(digits):
    with pytest.raises(errors.ShapeMismatch) as caught:
        digits.run({"x": floats(1, 63)})
    error = pickle.loads(pickle.dumps(caught.value))

    assert str(error) == "input 'x', axis 1: expected 64, got 63"
    assert (error.tensor, error.axis, error.expected, error.got) == ("x", 1, "64", 63)


def test_a_failure_inside_the_graph_names_the_node_and_no_source_file():
    with pytest.raises(
        errors.InferenceFailed, match=r"input 'ids' has the index.*Gather node 'lookup'"
    ) as caught:
        Model().build(LOOKUP).run({"ids": [10]})

    assert caught.value.node == "lookup"


def test_shared_dim_names_are_enforced_where_the_engine_would_broadcast():
    with pytest.raises(errors.ShapeMismatch, match=r"'b', axis 1: expected 4, got 1.*dim_names"):
        Model().build(ADD).run({"a": floats(2, 4), "b": floats(2, 1)})


def test_run_is_thread_safe(digits):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: digits.run({"x": PIXELS[[i % 8]]}), range(400)))

    rows = np.concatenate([result["scores"] for result in results])
    np.testing.assert_allclose(rows, np.tile(SCORES, (50, 1)), atol=1e-6)


def test_free_is_idempotent_and_later_use_raises(digits):
    [x], [kept] = digits.get_inputs(), digits.predict(PIXELS)

    digits.free()
    digits.free()

    for use in (digits.get_inputs, digits.predict, x.numpy, lambda: x.set_data(PIXELS)):
        with pytest.raises(errors.InvalidState, match="freed"):
            use()
    np.testing.assert_array_equal(kept, SCORES)


def test_a_model_is_built_once_and_a_failed_build_does_not_count():
    model = Model()
    with pytest.raises(errors.InvalidState, match="not built"):
        model.predict()
    with pytest.raises(errors.InvalidModel):
        model.build(b"nonsense")

    assert model.build(DIGITS).input_specs == [InputSpec([-1, 64], name="x", dim_names=["batch"])]
    with pytest.raises(errors.InvalidState, match="already built"):
        model.build(DIGITS)


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": "2"}, {"device": "tpu"}])
def test_a_bad_context_is_refused(options):
    with pytest.raises(errors.InvalidSettings):
        Context(**options)
