"""Which requests may share a run, and how they are joined and parted again."""

import time
from collections.abc import Callable, Hashable

import numpy as np

from shapeserve.engine import RunControl
from shapeserve.errors import InferenceFailed
from shapeserve.runtime.program import Program
from shapeserve.serving.loading import Loaded
from shapeserve.tensors.signature import Feeds

Outcome = Feeds | Exception


class Job:
    """One request's checked feeds. `deliver` is None once nobody waits for the outcome."""

    __slots__ = ("deliver", "feeds", "kind", "length", "outputs", "queued_at", "rows", "shares")

    def __init__(
        self, feeds: Feeds, outputs: tuple[str, ...], deliver: Callable[[Outcome], None]
    ) -> None:
        self.feeds, self.outputs = feeds, outputs
        self.deliver: Callable[[Outcome], None] | None = deliver
        self.queued_at = time.perf_counter()
        self.kind: Hashable = None  # jobs of one kind cost the same for each row
        self.shares = False  # whether it may be run with others of its kind
        self.rows = 1
        self.length: int | None = None  # if it may be padded


class Batcher:
    def __init__(self, loaded: Loaded) -> None:
        inputs = loaded.program.signature.main_inputs
        self._inputs = [port.name for port in inputs] if loaded.batching.enabled else []
        self._padding = loaded.padding

    def classify(self, job: Job) -> None:
        feeds = job.feeds
        # A request that overrides an initializer has an input too many, and runs alone.
        if self._inputs and len(feeds) == len(self._inputs):
            rows = len(feeds[self._inputs[0]])
            kind: list[Hashable] = [job.outputs]
            for name in self._inputs:
                array = feeds[name]
                if len(array) != rows or not array.size:
                    break
                kind.append(array.shape[1:])
            else:
                job.rows, job.shares = rows, True
                if self._padding and (length := self._padding.length(feeds)):
                    job.length = length
                    group = self._padding.group
                    kind[1:] = ["padded", *[group(n, feeds[n].shape)[1:] for n in self._inputs]]
                job.kind = tuple(kind)
                return
        shapes = [(name, getattr(value, "shape", None)) for name, value in feeds.items()]
        job.kind = ("alone", job.outputs, *shapes)

    def execute(
        self, program: Program, batch: list[Job], control: RunControl | None
    ) -> list[Outcome]:
        """Halves a failing batch until the requests at fault have failed alone."""
        try:
            if len(batch) == 1:
                return [program.execute(batch[0].feeds, batch[0].outputs, control)]
            return self._execute_joined(program, batch, control)
        except Exception as error:
            if len(batch) == 1 or (control and control.stopped):
                error.__cause__ = error.__context__ = None
                return [error.with_traceback(None)] * len(batch)
        half = len(batch) // 2
        return [
            *self.execute(program, batch[:half], control),
            *self.execute(program, batch[half:], control),
        ]

    def _execute_joined(
        self, program: Program, batch: list[Job], control: RunControl | None
    ) -> list[Outcome]:
        padding = self._padding if batch[0].length else None
        length = max([job.length or 0 for job in batch]) if padding else 0
        feeds = {}
        for name in self._inputs:
            arrays = [job.feeds[name] for job in batch]
            feeds[name] = padding.join(name, arrays, length) if padding else np.concatenate(arrays)
        results = program.execute(feeds, batch[0].outputs, control)
        rows = len(feeds[name])
        parts: list[Feeds] = [{} for _ in batch]
        for name, result in results.items():
            if result.shape[:1] != (rows,):
                raise InferenceFailed("at this shape, an output has not one row for each input")
            if padding and any(result.shape[axis] != length for axis in padding.trimmed[name]):
                raise InferenceFailed("at this length, an output is not as long as the input")
            start = 0
            for job, part in zip(batch, parts, strict=True):
                own = result[start : (start := start + job.rows)]
                part[name] = padding.trim(name, own, job.length or 0) if padding else own
        return [*parts]
