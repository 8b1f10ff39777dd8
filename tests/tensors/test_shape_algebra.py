"""`Shape`'s operations, against the sets of tensors that shapes stand for."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapeserve
from shapeserve import Dim, InputSpec, Model, SelectedRows, Shape, Tensor, errors
from tests.support.graphs import ADD, floats, graph, identity

ENDS = st.lists(st.integers(0, 3), min_size=2, max_size=2).map(sorted)
DIMS = st.none() | st.integers(0, 3) | st.sampled_from("ab") | ENDS.map(lambda ends: Dim(*ends))
SHAPES = (st.none() | st.lists(DIMS, min_size=1, max_size=3) | st.just([])).map(Shape)
UNIVERSE = [s for rank in range(4) for s in itertools.product(range(6), repeat=rank)]


def tensors(shape):
    def fits(sizes):
        if len(sizes) != shape.rank or not all(map(Dim.admits, shape.dims, sizes)):
            return False
        named = {(dim.name, size) for dim, size in zip(shape.dims, sizes, strict=True) if dim.name}
        return len(named) == len(dict(named))

    return {sizes for sizes in UNIVERSE if shape.rank is None or fits(sizes)}


@given(SHAPES, SHAPES)
def test_merging_is_intersection(a, b):
    both = tensors(a) & tensors(b)

    assert a.is_compatible_with(b) == b.is_compatible_with(a) == bool(both)
    if both:
        assert tensors(a.merge_with(b)) == both
    else:
        with pytest.raises(errors.ShapeMismatch):
            a.merge_with(b)


@given(SHAPES, SHAPES)
def test_subtypes_are_subsets_and_widening_holds_both(a, b):
    assert a.is_subtype_of(b) == (tensors(a) <= tensors(b))
    assert tensors(a.most_specific_compatible_shape(b)) >= tensors(a) | tensors(b)


@given(SHAPES)
def test_a_spec_keeps_the_whole_shape(shape):
    assert tensors(InputSpec(shape).get_shape()) == tensors(shape)


@given(
    st.lists(st.integers(1, 4), max_size=3), st.lists(st.sampled_from([-1, 1, 2, 3, 4]), max_size=3)
)
def test_reshape_agrees_with_numpy(sizes, target):
    array = np.arange(math.prod(sizes)).reshape(sizes)
    try:
        expected = array.reshape(target)
    except ValueError:
        with pytest.raises(errors.ShapeserveError):
            shapeserve.reshape(array, target)
    else:
        np.testing.assert_array_equal(
            shapeserve.reshape(array, target).numpy(), expected, strict=True
        )


def test_tensorflows_cases():
    assert Shape([2, None]).merge_with([None, 3]).as_list() == [2, 3]
    assert not Shape([1]).is_compatible_with([3])
    assert Shape([2, 1]).most_specific_compatible_shape([5, 1]) == [None, 1]
    assert Shape([0, 3]).reshape([-1, 5]) == [0, 5]
    assert Shape([0, 6]).reshape([0, 2, -1]) == [0, 2, 3]
    assert Shape([None, 4]).reshape([-1, 2]) == [None, 2]
    with pytest.raises(errors.ShapeMismatch):
        Shape([None, 4]).reshape([3, 3])
    with pytest.raises(errors.InvalidSpec, match="rank is unknown"):
        Shape(None).as_list()


def test_set_shape_refines_an_input_and_is_enforced():
    model = Model().build(ADD)
    a, b = model.get_inputs()
    a.set_data(floats(2, 3))

    a.set_shape([None, 3])

    assert (a.get_shape(), a.shape, b.get_shape()) == ([None, 3], (2, 3), [None, 3])
    for contradiction in ([None, 4], [5, 3], [3]):
        with pytest.raises(errors.ShapeMismatch):
            a.set_shape(contradiction)
    with pytest.raises(errors.ShapeMismatch, match="expected 3, got 4"):
        model.run({"a": floats(1, 4), "b": floats(1, 4)})


def test_set_shape_on_an_output_is_checked_at_run_time():
    model = Model().build(graph("(float[N] x) => (int64[1, ?] y) { y = NonZero(x) }"))

    model.get_outputs()[0].set_shape([1, 2])

    assert model.predict([1, 0, 1])[0].shape == (1, 2)
    with pytest.raises(errors.ShapeMismatch, match=r"promised \[1, 2\], got \[1, 1\]"):
        model.predict([1, 0, 0])


@pytest.mark.parametrize(
    ("x", "sizes"),
    [
        (floats(2, 0, 3), [2, 0, 3]),
        (1.5, []),
        (Tensor([[1, 2]]), [1, 2]),
        (SelectedRows([0, 4, 19], 20, floats(3, 2)), [3, 2]),
    ],
)
def test_shape_gives_the_run_time_shape_as_a_tensor(x, sizes):
    np.testing.assert_array_equal(shapeserve.shape(x).numpy(), np.int32(sizes), strict=True)
    assert shapeserve.shape(x, dtype="int64").dtype == np.int64


def test_selected_rows_sum_duplicates_and_are_an_input():
    rows = SelectedRows([2, 0, 2], 4, [[1, 2], [3, 4], [10, 20]])
    dense = [[3, 4], [0, 0], [11, 22], [0, 0]]

    assert rows.to_dense().tolist() == dense
    assert Model().build(identity(shape="[N, 2]")).predict(rows)[0].numpy().tolist() == dense


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (([4], 4, [[1]]), errors.InvalidValue),
        (([-1], 4, [[1]]), errors.InvalidValue),
        (([0.5], 4, [[1]]), errors.InvalidValue),
        (([0, 1], 4, [[1]]), errors.ShapeMismatch),
        (([0], 10**15, [[1]]), errors.TooLarge),
        (([0, 0], 1, np.uint8([200, 200])), errors.InvalidValue),
    ],
)
def test_bad_selected_rows_are_refused(arguments, error):
    with pytest.raises(error):
        SelectedRows(*arguments).to_dense()
