from dataclasses import astuple

import ml_dtypes
import numpy as np
import pytest

from shapeserve.tensors.difference import Difference, compare_outputs, compare_values

NAN, INF = float("nan"), float("inf")


def floats(*rows):
    return np.array(rows, np.float32)


def test_vectors_get_a_difference_a_cosine_and_a_top_1_agreement():
    found = compare_values(floats([1, 0], [3, 4]), floats([1, 0], [4, 3]))

    assert (found.largest, found.top1_agreement) == (1, 0.5)
    assert found.least_cosine == pytest.approx(24 / 25)
    assert found.is_within(1)
    assert not found.is_within(0.99)


def test_differences_add_up_to_that_of_all_the_rows():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 4))

    parts = [compare_values(a[at : at + 3], b[at : at + 3]) for at in (0, 3, 6)]

    assert astuple(sum(parts, Difference())) == pytest.approx(astuple(compare_values(a, b)))
    assert compare_values(a, b).relative_error == pytest.approx(
        np.linalg.norm(a - b) / np.linalg.norm(a)
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (floats([1, NAN]), floats([1, 2])),
        (floats([1, 2]), floats([1, NAN])),
        (floats([1, NAN]), floats([1, NAN])),
        (floats([1, INF]), floats([1, -INF])),
        (floats([1, INF]), floats([1, 2])),
        (floats([1, 1]), floats([1])),
        (floats([1, 1]), floats(1, 1)),
        (floats(1), np.array([1])),
        (np.array([2**60]), np.array([2**60 + 1])),
        (np.array([True]), np.array([False])),
        (np.array(["cat"], object), np.array(["dog"], object)),
        ([{"cat": 1.0}], [{"dog": 1.0}]),
        ([{"cat": NAN}], [{"cat": 1.0}]),
        ({1: "cat"}, {1: "dog"}),
        ([floats(1)], [floats(1), floats(1)]),
        ([floats(1)], floats([1])),
        (None, floats(1)),
    ],
)
def test_no_tolerance_covers_what_is_not_a_small_step_between_numbers(a, b):
    assert not compare_values(a, b).is_within(INF)


@pytest.mark.parametrize(
    "value",
    [
        floats([0, 0], [1, -INF]),
        np.array([[1e300, -1e300], [1e-300, 0]]),
        np.array([[1, 2]], ml_dtypes.bfloat16),
        np.float32(3),
        np.zeros((0, 3), np.float32),
        np.zeros((3, 0), np.float32),
        np.array(["cat"], object),
        [{"cat": 0.5, "dog": 0.5}],
        None,
    ],
)
def test_an_answer_agrees_with_itself(value):
    found = compare_values(value, value)

    assert found.is_within(0)
    assert {found.least_cosine, found.top1_agreement} <= {None, 1}


def test_maps_are_matched_by_key():
    assert compare_values({"a": 0.2, "b": 0.8}, {"b": 0.8, "a": 0.2}).is_within(0)


def test_an_output_that_only_one_has_is_a_mismatch():
    found = compare_outputs({"y": floats(1)}, {"y": floats(1), "z": floats(1)})

    assert [each.mismatch for each in found.values()] == [None, "only the second has it"]
