"""Decide whether requests can be batched. The signature, a graph proof and a probe must pass."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed
from shapeserve.graph.rows import RowsMayMix, find_row_axes
from shapeserve.graph.symbolic import BATCH, Size, Sizes, Tracer, symbol
from shapeserve.graph.symbolic.layout import with_size
from shapeserve.runtime.batching.axes import (
    FIRST_AXES,
    Axes,
    describe_axes,
    is_named_batch,
    other_axes,
)
from shapeserve.runtime.samples import Sample, run_all
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.samples import TRIAL_SIZES
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec

PROBE_ROWS = 3
INDEPENDENT = "no operator mixes rows, and a probe gave the same rows batched as alone"
# Each choice of axes costs a trace, so a large graph gets fewer.
_LEAST_TRIED, _MOST_TRIED, _SEARCH_STEPS = 2, 32, 20_000


@dataclass(frozen=True)
class Verdict:
    enabled: bool
    reason: str
    final: bool = True  # False if the probe could not run; it may with other shapes
    every_shape: bool = False  # if not, each shape needs `holds_at` before it is merged
    axes: Axes = field(default_factory=dict)  # the inputs and outputs not batched on axis 0

    @property
    def on_axis_0(self) -> bool:
        """Whether the model is batched, with every tensor's rows on axis 0."""
        return self.enabled and not self.axes


def judge_batching(engine: Engine, tracer: Tracer, taken: Signature, sample: Sample) -> Verdict:
    """`taken` covers every shape the engine accepts, so the verdict survives a narrowing resize."""
    names = [spec.name for spec in taken.main_inputs]
    try:
        _check_tensors(taken)
        sample, axes = _find_axes(engine, tracer, taken, sample)
        probe_rows(engine, sample, names, axes)
    except RowsMayMix as reason:
        return Verdict(False, str(reason))
    except InferenceFailed as error:
        return Verdict(False, f"the probe could not run: {error}", final=False)
    every_shape = holds_at(tracer, any_shapes(taken.main_inputs, ()), axes)
    where = f"; the batch is on {describe_axes(axes)}" if axes else ""
    return Verdict(True, INDEPENDENT + where, every_shape=every_shape, axes=axes)


def holds_at(tracer: Tracer, shapes: Mapping[str, Sizes], axes: Axes = FIRST_AXES) -> bool:
    """Whether rows are independent in any batch of requests that otherwise have these shapes."""
    try:
        # An output's rank, and so its batch axis, may depend on the shapes.
        return _prove(tracer, shapes, axes) == axes
    except RowsMayMix:
        return False


def any_shapes(specs: Iterable[TensorSpec], batched: Collection[str]) -> dict[str, Sizes]:
    """Shapes with a symbol for each free dim, and `BATCH` in front of those that have rows."""
    symbols: defaultdict[object, Size] = defaultdict(symbol)
    shapes = {
        spec.name: tuple(
            dim.size if dim.is_fixed else symbols[dim.name or (spec.name, axis)]
            for axis, dim in enumerate(spec.shape.dims or ())
        )
        for spec in specs
        if spec.shape
    }
    return shapes | _with_batch({name: shapes[name] for name in batched}, FIRST_AXES)


def _with_batch(shapes: Mapping[str, Sizes], axes: Axes) -> dict[str, Sizes]:
    return {name: with_size(shape, axes.get(name, 0), BATCH) for name, shape in shapes.items()}


def _prove(tracer: Tracer, shapes: Mapping[str, Sizes], axes: Axes) -> Axes:
    """The inputs' axes as given, and the outputs' as the proof finds them."""
    found = find_row_axes(tracer, _with_batch(shapes, axes))
    found = {name: axes.get(name, 0) for name in shapes} | found
    return {name: axis for name, axis in found.items() if axis}


def _find_axes(
    engine: Engine, tracer: Tracer, taken: Signature, sample: Sample
) -> tuple[Sample, Axes]:
    """The first axes that pass the proof, and the sample at whose shapes they do."""
    if (why := _why_not_axis_0(taken)) is None:
        try:
            return sample, _prove(tracer, sample.require().shapes, FIRST_AXES)
        except RowsMayMix as reason:
            why = str(reason)
    nodes = sum(1 for _ in tracer.body.all_nodes())
    most = min(max(_SEARCH_STEPS // (nodes or 1), _LEAST_TRIED), _MOST_TRIED)
    for at, axes in enumerate(islice(other_axes(taken), most)):
        try:
            proved = _prove(tracer, sample.require().shapes, axes)
        except RowsMayMix as reason:
            if not at and is_named_batch(taken, axes):  # then axis 0 is not what stands in the way
                why = f"with the batch on {describe_axes(axes)}, {reason}"
        else:
            longer = _with_steps(sample, taken, proved)
            if longer is not sample and holds_at(tracer, longer.shapes, proved):
                with suppress(InferenceFailed):
                    run_all(engine, longer.small_feeds())
                    return longer, proved
            return sample, proved
    raise RowsMayMix(why)


def _with_steps(sample: Sample, taken: Signature, axes: Axes) -> Sample:
    """A sample's axis 0 has one row. If that is time instead, one step would be a weak probe."""
    short = [(name, 0) for name, shape in sample.shapes.items() if name in axes and shape[0] == 1]
    places = {place for place in short if not taken.dim(*place).is_fixed}
    places.update(*[tied for tied in taken.named_dims().values() if not places.isdisjoint(tied)])
    longer = {
        name: tuple(TRIAL_SIZES[0] if (name, at) in places else n for at, n in enumerate(shape))
        for name, shape in sample.shapes.items()
    }
    return sample.with_shapes(longer).with_rows([*longer], 1, axes) if places else sample


def _check_tensors(signature: Signature) -> None:
    if not signature.main_inputs:
        raise RowsMayMix("the model has no inputs")
    for spec in (*signature.main_inputs, *signature.outputs.values()):
        if spec.kind != "tensor" or spec.optional:
            raise RowsMayMix(f"{spec.name!r} is not a plain tensor")


def _why_not_axis_0(signature: Signature) -> str | None:
    for spec in signature.main_inputs:
        if not spec.shape.dims:
            return f"input {spec.name!r} has no batch axis"
    for spec in signature.main_inputs:
        if (size := spec.shape[0]) >= 0:
            hint = "; a resize to -1 can open it" if size == 1 else ""
            return f"input {spec.name!r} has axis 0 fixed at {size}{hint}"
    for places in signature.named_dims().values():
        if len({axis == 0 for _, axis in places}) > 1:
            return f"input {places[0][0]!r} shares a batch dim with another axis"
    return None


def probe_rows(
    engine: Engine, sample: Sample, batched: Sequence[str], axes: Axes = FIRST_AXES
) -> None:
    """Test row independence by running. The proof cannot see the engine's kernels or fusions."""
    rng, sample = np.random.default_rng(0), sample.with_rows(batched, PROBE_ROWS, axes)
    feeds, together = sample.vary(engine, batched, rng)
    check_against_parts(engine, feeds, together, batched, axes=axes)
    neighbours, _ = sample.vary(engine, batched, rng)
    for name in batched:
        middle = _rows(name, axes, 1, 2)
        neighbours[name] = neighbours[name].copy()
        neighbours[name][middle] = feeds[name][middle]
    # On the CPU the same kernels give the same bits; a GPU may add in another order each time.
    tolerance = 0 if engine.device.is_cpu else engine.tolerance
    for name, changed in run_all(engine, neighbours).items():
        middle = _rows(name, axes, 1, 2)
        if not agree(changed[middle], together[name][middle], tolerance):
            raise RowsMayMix(f"in a probe, a row of output {name!r} changed with its neighbours")


def check_against_parts(
    engine: Engine,
    feeds: Tensors,
    together: Tensors,
    batched: Sequence[str],
    rows: int = 1,
    axes: Axes = FIRST_AXES,
) -> None:
    """Raise unless the engine gives `together` when it runs the feeds `rows` at a time."""
    for start in range(0, feeds[batched[0]].shape[axes.get(batched[0], 0)], rows):
        part = partial(_rows, axes=axes, start=start, end=start + rows)
        alone = run_all(engine, feeds | {name: feeds[name][part(name)] for name in batched})
        for name, result in together.items():
            has_axis = result.ndim > axes.get(name, 0)
            if not has_axis or not agree(result[part(name)], alone[name], engine.tolerance):
                raise RowsMayMix(f"in a probe, output {name!r} differed between batched and alone")


def _rows(name: str, axes: Axes, start: int, end: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axes.get(name, 0), slice(start, end))


def agree(got: Array, expected: Array, tolerance: float) -> bool:
    if got.shape != expected.shape:
        return False
    if expected.dtype.kind in "biuO":
        return bool(np.array_equal(got, expected))
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
