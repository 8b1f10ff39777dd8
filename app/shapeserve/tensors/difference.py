"""How two answers to the same request differ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapeserve.errors import quote
from shapeserve.tensors.dtypes import Array, widen
from shapeserve.tensors.signature import Value


@dataclass(frozen=True)
class Difference:
    """Of one output. Add them up over many answers; the default is that of none."""

    values: int = 0  # that were compared
    largest: float = 0.0  # between two finite numbers
    squares: float = 0.0  # the sum of the differences' squares
    scale: float = 0.0  # and that of the first answer's own
    least_cosine: float | None = None  # None unless the output has vectors of floats
    choices: int = 0  # vectors, whose choice is their largest element; or labels
    same_choices: int = 0
    unequal: int = 0  # integers, bools, strings and infinities, which no tolerance covers
    nans: int = 0  # places where either has NaN, about which nothing can be said
    mismatch: str | None = None  # why some answer could not be compared at all

    def __add__(self, other: "Difference") -> "Difference":
        cosines = [c for c in (self.least_cosine, other.least_cosine) if c is not None]
        return Difference(
            self.values + other.values,
            max(self.largest, other.largest),
            self.squares + other.squares,
            self.scale + other.scale,
            min(cosines, default=None),
            self.choices + other.choices,
            self.same_choices + other.same_choices,
            self.unequal + other.unequal,
            self.nans + other.nans,
            self.mismatch or other.mismatch,
        )

    @property
    def top1_agreement(self) -> float | None:
        return self.same_choices / self.choices if self.choices else None

    @property
    def relative_error(self) -> float:
        """The differences' root mean square over the first's, or the share of unequal values."""
        if self.mismatch or (self.squares and not self.scale):
            return math.inf
        unequal = (self.unequal + self.nans) / (self.values or 1)
        return max(unequal, math.sqrt(self.squares / self.scale) if self.squares else 0.0)

    def as_json(self) -> dict[str, Any]:
        return {
            "largest_difference": self.largest,
            "least_cosine": self.least_cosine,
            "agreement": self.top1_agreement,
            "unequal": self.unequal + self.nans,
            "mismatch": self.mismatch,
        }

    def is_within(self, tolerance: float) -> bool:
        return not (self.mismatch or self.unequal or self.nans) and self.largest <= tolerance


def compare_outputs(a: Mapping[str, Value], b: Mapping[str, Value]) -> dict[str, Difference]:
    """For each output that either has."""
    return {
        name: compare_values(a[name], b[name])
        if name in a and name in b
        else Difference(mismatch=f"only the {'first' if name in a else 'second'} has it")
        for name in {**a, **b}
    }


def compare_labels(
    a: Mapping[str, Sequence[object]], b: Mapping[str, Sequence[object]]
) -> dict[str, Difference]:
    """By output. Equal scores are no equal answers if they are for other classes."""
    return {
        name: Difference(mismatch=f"labels {quote(a[name])} against {quote(b[name])}")
        for name in a.keys() & b.keys()
        if [*map(str, a[name])] != [*map(str, b[name])]
    }


def add_up(*parts: Mapping[str, Difference]) -> dict[str, Difference]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum((p[name] for p in parts if name in p), Difference()) for name in names}


def compare_values(a: Value, b: Value) -> Difference:
    """Tensors, sequences of values, maps, or None for an optional output that was left out."""
    if (kind := _kind(a)) != _kind(b):
        return Difference(mismatch=f"{kind} against {_kind(b)}")
    if a is None:
        return Difference()
    if isinstance(a, Mapping):
        if a.keys() != b.keys():
            return Difference(mismatch="maps with different keys")
        return compare_values(np.array([[*a.values()]]), np.array([[b[key] for key in a]]))
    if isinstance(a, list):
        if len(a) != len(b):
            return Difference(mismatch=f"a sequence of {len(a)} against one of {len(b)}")
        return sum(map(compare_values, a, b), Difference())
    a, b = widen(np.asarray(a)), widen(np.asarray(b))
    if a.shape != b.shape:
        return Difference(mismatch=f"shape {list(a.shape)} against {list(b.shape)}")
    return _of_floats(a, b) if a.dtype.kind == "f" else _of_labels(a, b)


def _kind(value: Value) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, Mapping | list):
        return "a sequence" if isinstance(value, list) else "a map"
    kinds = {"f": "floats", "i": "integers", "u": "integers", "b": "bools"}
    return kinds.get(widen(np.asarray(value)).dtype.kind, "strings")


def _of_labels(a: Array, b: Array) -> Difference:
    same = int(np.count_nonzero(a == b))
    return Difference(a.size, choices=a.size, same_choices=same, unequal=a.size - same)


def _of_floats(a: Array, b: Array) -> Difference:
    a, b = _as_vectors(a.astype(np.float64)), _as_vectors(b.astype(np.float64))
    is_nan, is_finite = np.isnan(a) | np.isnan(b), np.isfinite(a) & np.isfinite(b)
    has_vectors = a.shape[1] > 1 and len(a) > 0
    is_same = (a.argmax(1) == b.argmax(1)) & ~is_nan.any(1) if has_vectors else np.zeros(0, bool)
    unequal = np.count_nonzero((a != b) & ~is_finite & ~is_nan)
    a, b = np.where(is_finite, a, 0), np.where(is_finite, b, 0)
    has_cosine = has_vectors and not (is_nan.any() or unequal)
    with np.errstate(over="ignore"):
        largest, squares, scale = np.abs(a - b).max(initial=0), ((a - b) ** 2).sum(), (a**2).sum()
    return Difference(
        a.size,
        float(min(largest, np.finfo(float).max)),  # JSON has no infinity
        float(squares),
        float(scale),
        _least_cosine(a, b) if has_cosine else None,
        len(is_same),
        int(is_same.sum()),
        int(unequal),
        int(is_nan.sum()),
    )


def _as_vectors(array: Array) -> Array:
    """One for each row; or for each step, in a tensor of shape [rows, steps, width]."""
    if array.ndim < 2 or not array.size:
        return array.reshape(-1, 1)
    has_steps = array.ndim == 3 and array.shape[2] > 1
    return array.reshape(-1, array.shape[2]) if has_steps else array.reshape(len(array), -1)


def _least_cosine(a: Array, b: Array) -> float:
    """Two zero vectors have a cosine of 1, and a zero vector and another one of 0."""
    a, b = _unit(a), _unit(b)
    return float(np.where((a == b).all(1), 1, np.vecdot(a, b)).clip(-1, 1).min())


def _unit(vectors: Array) -> Array:
    peaks = np.abs(vectors).max(1, keepdims=True)
    vectors = vectors / np.where(peaks > 0, peaks, 1)  # so that no square overflows or vanishes
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1))
