"""Decide which requests may share a run, merge their inputs, and split the outputs."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np

from shapeserve.engine import RunControl
from shapeserve.errors import InferenceFailed
from shapeserve.runtime.batching.padding import PaddingProbe
from shapeserve.runtime.batching.safety import Verdict, holds_at
from shapeserve.runtime.footprint import Footprint
from shapeserve.runtime.program import Program
from shapeserve.serving.scheduling.batching import (
    HOP_SECONDS,
    Batch,
    CostsOf,
    QueuedRequest,
    RowShapes,
    execute_halving,
)
from shapeserve.serving.scheduling.shape_checks import ShapeChecks
from shapeserve.serving.servable import Outcome
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors

# Past these, a batch keeps its first request waiting for its last, and takes much memory.
_BATCH_SECONDS = 0.1
_BATCH_BYTES = 64 << 20


class Batcher:
    has_started = False

    def __init__(
        self,
        program: Program,
        latency_program: Program | None,
        verdict: Verdict,
        probe: PaddingProbe | None,
        footprint: Footprint,
    ) -> None:
        self._program, self._latency_program, self._footprint = program, latency_program, footprint
        self.on_cpu = program.engine.device.is_cpu
        self.cost_follows_shape = program.origin.cost_follows_shape
        self.has_latency_session = latency_program is not None
        inputs = program.signature.main_inputs
        self._axes = axes = verdict.axes
        self._inputs = [(p.name, axes.get(p.name, 0)) for p in inputs] if verdict.enabled else []
        probe = None if axes else probe  # it has tried rows on axis 0 only
        self._padding = probe.padding if probe else None
        self._every_shape = verdict.every_shape
        self._merges_any_shape = verdict.every_shape and probe is None
        self._checks = ShapeChecks(partial(_may_merge, program, verdict, probe))

    def next_batch(
        self, waiting: Iterable[QueuedRequest], max_rows: int, costs_of: CostsOf, wide: bool
    ) -> Batch:
        first = next(rest := iter(waiting))
        requests, rows = [first], first.rows
        if not first.shapes or (second := next(rest, None)) is None:
            return requests, requests, rows, rows
        costs = costs_of(first.kind)
        row_bytes = sum([array.nbytes for array in first.feeds.values()]) / first.rows
        limit = min(
            max_rows,
            max(costs.batch_rows(wide), costs.rows_within(HOP_SECONDS)),
            _BATCH_BYTES / row_bytes,
            costs.rows_within(_BATCH_SECONDS),
        )
        for request in chain([second], rest):
            if rows + 1 > limit:
                break
            if request.kind != first.kind or rows + request.rows > limit:
                continue
            # `&` and not `and`, so that the checks of both shapes start.
            if self._merges_any_shape or self.may_merge(first) & self.may_merge(request):
                requests.append(request)
                rows += request.rows
        return requests, requests, rows, rows

    def may_merge(self, request: QueuedRequest) -> bool:
        """Call when another of its kind waits. The first call for a shape starts its check."""
        if self._every_shape and request.length is None:
            return True
        return self._checks.has_passed((request.shapes, request.length))

    def classify(self, request: QueuedRequest) -> None:
        feeds = request.feeds
        # A request that overrides an initializer has an input too many, and runs alone.
        if self._inputs and len(feeds) == len(self._inputs):
            name, axis = self._inputs[0]
            rows = feeds[name].shape[axis]
            row_shapes: RowShapes = ()
            for name, axis in self._inputs:
                shape = (array := feeds[name]).shape
                if shape[axis] != rows or not array.size:
                    break
                row_shapes += (shape[:axis] + shape[axis + 1 :] if axis else shape[1:],)
            else:
                request.rows, request.shapes, request.kind = (
                    rows,
                    row_shapes,
                    (request.outputs, row_shapes),
                )
                length = self._padding.length(feeds) if self._padding else None
                if self._padding and length and not self._checks.has_failed((row_shapes, length)):
                    groups = [self._padding.group(n, feeds[n].shape)[1:] for n, _ in self._inputs]
                    request.length, request.kind = length, (request.outputs, "padded", *groups)
                return
        shapes = [(name, getattr(value, "shape", None)) for name, value in feeds.items()]
        request.kind = ("alone", request.outputs, *shapes)

    def execute(
        self, batch: list[QueuedRequest], control: RunControl | None, wide: bool
    ) -> list[Outcome]:
        program = (wide and self._latency_program) or self._program
        return execute_halving(batch, control, partial(self._execute, program, control))

    def _execute(
        self, program: Program, control: RunControl | None, batch: list[QueuedRequest]
    ) -> list[Outcome]:
        if len(batch) > 1:
            return self._execute_joined(program, batch, control)
        feeds, outputs = batch[0].feeds, batch[0].outputs
        if control is not None:  # a run on the event loop is of a size that has run before
            self._footprint.check(feeds, outputs)
        try:
            return [program.execute(feeds, outputs, control)]
        except InferenceFailed as error:
            raise error if control and control.stopped else program.explain(error, feeds) from None

    def _execute_joined(
        self, program: Program, batch: list[QueuedRequest], control: RunControl | None
    ) -> list[Outcome]:
        padding = self._padding if batch[0].length else None
        length = max([request.length or 0 for request in batch]) if padding else 0
        feeds = {}
        for name, axis in self._inputs:
            arrays = [request.feeds[name] for request in batch]
            feeds[name] = (
                padding.join(name, arrays, length) if padding else np.concatenate(arrays, axis)
            )
        if control is not None:
            self._footprint.check(feeds, batch[0].outputs)
        results = program.execute_merged(feeds, batch[0].outputs, control)
        rows = feeds[name].shape[axis]
        parts: list[Tensors] = [{} for _ in batch]
        for name, result in results.items():
            axis = self._axes.get(name, 0)
            if result.shape[axis : axis + 1] != (rows,):
                raise InferenceFailed("at this shape, an output has not one row for each input")
            if axis:
                for part, own in zip(parts, _split(result, axis, batch), strict=True):
                    part[name] = own
                continue
            if padding and any(result.shape[at] != length for at in padding.trimmed[name]):
                raise InferenceFailed("at this length, an output is not as long as the input")
            start = 0
            for request, part in zip(batch, parts, strict=True):
                own = result[start : (start := start + request.rows)]
                part[name] = padding.trim(name, own, request.length or 0) if padding else own
        return [*parts]


def _split(result: Array, axis: int, batch: list[QueuedRequest]) -> Iterable[Array]:
    """Each request's rows along a later axis, contiguous as the encoders need them."""
    before, (rows, *after) = result.shape[:axis], result.shape[axis:]
    if rows == len(batch):  # one row each, so one copy serves them all
        by_row = result.reshape(math.prod(before), rows, math.prod(after)).swapaxes(0, 1)
        return list(np.ascontiguousarray(by_row).reshape(rows, *before, 1, *after))
    whole, ends = (slice(None),) * axis, accumulate([request.rows for request in batch], initial=0)
    return [np.ascontiguousarray(result[(*whole, slice(*own))]) for own in pairwise(ends)]


def _may_merge(
    program: Program,
    verdict: Verdict,
    probe: PaddingProbe | None,
    key: tuple[RowShapes, int | None],
) -> bool:
    """Whether requests of these shapes get their own answers in a batch; padded, if of a length."""
    (row_shapes, length), specs = key, program.signature.main_inputs
    shapes = {}
    for spec, shape in zip(specs, row_shapes, strict=True):
        axis = verdict.axes.get(spec.name, 0)
        shapes[spec.name] = (*shape[:axis], 1, *shape[axis:])
    if not (verdict.every_shape or holds_at(program.origin.tracer, shapes, verdict.axes)):
        return False
    return length is None or (probe is not None and probe.holds_at(shapes, length))
