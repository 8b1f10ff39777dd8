"""Generate sample inputs that a graph runs on, for the example request, warm-up and probes."""

import copy
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from shapeserve.engine import Engine, RunControl
from shapeserve.engine.messages import FeatureMissing
from shapeserve.errors import InferenceFailed, InvalidModel, ShapeMismatch
from shapeserve.graph.columns import ColumnFacts
from shapeserve.graph.inputs.sizes import Budget, Shapes, SizeSearch
from shapeserve.graph.inputs.values import Categories, find_categories
from shapeserve.graph.symbolic import Tracer
from shapeserve.tensors.dtypes import Array, parse_dtype, widen
from shapeserve.tensors.samples import TRIAL_SIZES, random_array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec, Value

_SECONDS = 20.0
_MAX_ELEMENTS = 1 << 26
_ROWS, _MAX_ROW_ELEMENTS = 8, 1 << 14
_MAX_STEPS = 200_000  # a few seconds of tracing
_RANKS = (1, 2, 4, 3, 5)  # tried for an input whose rank is unknown
_FILLERS: tuple[dict[str, Any], ...] = (
    {"float": 0.5, "int": 1, "bool": True, "string": "example"},
    {"float": 1.0, "int": 0, "bool": False, "string": "1"},
)


@dataclass(frozen=True)
class Sample:
    """Sample inputs, stored as shapes and fill values so that it stays small."""

    shapes: Shapes
    fillers: dict[str, Value]  # for a tensor, its one element
    categories: dict[str, dict[int, Categories]] = field(default_factory=dict)
    failure: InferenceFailed | None = None  # set if it fits the signature but did not run

    def feeds(self) -> Tensors:
        feeds = dict(self.fillers)
        for name, shape in self.shapes.items():
            array = np.broadcast_to(self.fillers[name], shape)
            if name in self.categories:
                array = array.copy()
                for column, known in _columns(array, self.categories[name]):
                    column[...] = known[0]
            feeds[name] = array
        return feeds

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def small_feeds(self) -> Tensors:
        """The feeds. Raises if they are too large for a test run."""
        if self.elements > _MAX_ELEMENTS:
            raise InferenceFailed("the inputs are too large to try")
        return self.feeds()

    def with_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> "Sample":
        return replace(self, shapes=self.shapes | dict(shapes))

    def with_rows(
        self, names: Sequence[str], rows: int, axes: Mapping[str, int] | None = None
    ) -> "Sample":
        """The rows are on axis 0, unless `axes` has another for that input."""
        shapes = {name: [*self.shapes[name]] for name in names}
        for name, shape in shapes.items():
            shape[axes.get(name, 0) if axes else 0] = rows
        return self.with_shapes({name: tuple(shape) for name, shape in shapes.items()})

    def random_feeds(self, names: Sequence[str], rng: np.random.Generator) -> Tensors:
        """The feeds, with random values in the named inputs."""
        feeds = self.feeds()
        for name in names:
            array = random_array(parse_dtype(feeds[name].dtype), self.shapes[name], rng)
            for column, known in _columns(array, self.categories.get(name, {})):
                column[...] = rng.choice(np.array(known, array.dtype), column.shape)
            feeds[name] = array
        return feeds

    def vary(
        self, engine: Engine, names: Sequence[str], rng: np.random.Generator
    ) -> tuple[Tensors, Tensors]:
        """Random feeds that run, and the engine's outputs for them."""
        feeds = self.random_feeds(names, rng)
        try:
            return feeds, run_all(engine, feeds)
        except InferenceFailed:  # an integer may be a length or a count, which cannot be 0
            steady = {n: v for n, v in self.feeds().items() if n in names and v.dtype.kind in "biu"}
            return feeds | steady, run_all(engine, feeds | steady)

    def require(self) -> "Sample":
        if self.failure is not None:
            raise copy.copy(self.failure)
        return self


def _columns(array: Array, known: Mapping[int, Categories]) -> Iterator[tuple[Array, Any]]:
    rows = array.reshape(-1, math.prod(array.shape[1:])) if known else array
    for at, (values, _) in known.items():
        if at < rows.shape[1] and isinstance(values[0], str) == (array.dtype == object):
            yield rows[:, at], values


def made_up_feeds(
    engine: Engine, signature: Signature, sample: Sample, rng: np.random.Generator
) -> Tensors:
    """Random feeds that run, with a few rows if they are small and the model takes that many."""
    names, has_rows = [*sample.shapes], all(sample.shapes.values())
    if has_rows and sample.elements <= _MAX_ROW_ELEMENTS:
        with suppress(InferenceFailed, ShapeMismatch):
            signature.check((more := sample.with_rows(names, _ROWS)).feeds())
            return more.vary(engine, names, rng)[0]
    return sample.vary(engine, names, rng)[0]


def spread_out(
    engine: Engine, feeds: Tensors, id_counts: Mapping[str, int], rng: np.random.Generator
) -> Tensors:
    """With floats of both signs and ids from a whole table, if the model has an answer for them."""
    wider = dict(feeds)
    for name, array in feeds.items():
        if rows := id_counts.get(name):
            wider[name] = np.asarray(rng.integers(0, rows, array.shape), array.dtype)
        elif isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size > 1:
            wider[name] = np.asarray(rng.normal(size=array.shape), array.dtype)
    with suppress(InferenceFailed):
        arrays = (widen(v) for v in run_all(engine, wider).values() if isinstance(v, np.ndarray))
        if all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
            return wider
    return feeds


def run_all(engine: Engine, feeds: Tensors, control: RunControl | None = None) -> Tensors:
    names = [output.name for output in engine.outputs]
    return dict(zip(names, engine.run(feeds, names, control), strict=True))


@contextmanager
def time_limit(seconds: float) -> Iterator[RunControl]:
    control = RunControl()
    timer = threading.Timer(seconds, control.stop)
    timer.start()
    try:
        yield control
    finally:
        timer.cancel()


def find_sample(
    engine: Engine, tracer: Tracer, specs: Sequence[TensorSpec], columns: ColumnFacts | None = None
) -> Sample:
    """The first candidate that runs. If none does, the first one, with its `failure` set."""
    failed: list[Sample] = []
    with time_limit(_SECONDS) as control:
        for candidate in candidates(tracer, specs):
            sample = _with_categories(candidate, columns) if columns else candidate
            try:
                run_all(engine, sample.small_feeds(), control)
            except FeatureMissing as error:  # other inputs would not help
                hint = 'use a float32 export, or set device = "cpu" for this model'
                raise InvalidModel(str(error), hint=hint, **error.details) from error
            except InferenceFailed as error:
                if control.stopped:
                    timeout = InferenceFailed(f"no run ended in {_SECONDS:g} s")
                    return replace(sample, failure=timeout)
                failed.append(replace(sample, failure=copy.copy(error)))  # without its traceback
            else:
                return sample
    return failed[0]


def _with_categories(sample: Sample, columns: ColumnFacts) -> Sample:
    """A trace cannot tell the columns apart once they have passed a text imputer."""
    categories = {name: dict(known) for name, known in sample.categories.items()}
    for (name, at), use in columns.uses.items():
        traced = categories.get(name, {}).get(at)
        if use.refuses_unknown and not (traced and traced.is_strict):
            categories.setdefault(name, {})[at] = Categories(tuple(sorted(use.categories)), False)
    return replace(sample, categories=categories)


def candidates(
    tracer: Tracer,
    specs: Sequence[TensorSpec],
    rows: int = 1,
    sizes: Sequence[int] = TRIAL_SIZES,
    *,
    uneven: bool = False,
) -> Iterator[Sample]:
    """Yield samples that satisfy the traceable shape constraints, from each starting size."""
    has_rank = all(spec.shape.dims is not None for spec in specs if spec.kind != "map")
    budget, tried = Budget(_MAX_STEPS), []
    for rank, size, by_kind in product(_RANKS[:1] if has_rank else _RANKS, sizes, _FILLERS):
        ranked = [replace(p, shape=p.shape or Shape([None] * rank)) for p in specs]
        fillers = {spec.name: _filler(spec, by_kind, rows, size) for spec in ranked}
        search = SizeSearch(tracer, ranked, budget)
        start = search.start(rows, size, uneven=uneven)
        shapes = search.shapes(start)
        # A scalar input, such as a sampling rate, may select a branch with its own constraints.
        first = Sample(shapes, fillers, find_categories(tracer, shapes)).feeds()
        search.values = {
            n: first[n] for n in shapes if first[n].size == 1 and first[n].dtype.kind in "biu"
        }
        shapes = search.shapes(search.fit(start))
        if (shapes, by_kind) not in tried:
            tried.append((shapes, by_kind))
            yield Sample(shapes, fillers, find_categories(tracer, shapes))


def _filler(spec: TensorSpec, by_kind: Mapping[str, Any], rows: int, size: int) -> Value:
    filler = by_kind[spec.dtype.kind]
    if spec.key_dtype is not None:
        return {by_kind[spec.key_dtype.kind]: filler}
    if spec.kind == "tensor":
        return np.array(filler, spec.dtype.numpy)
    shape = [dim.nearest(size if axis else rows) for axis, dim in enumerate(spec.shape.dims or ())]
    return [np.full(shape, filler, spec.dtype.numpy)]
