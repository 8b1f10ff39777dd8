"""One model's queue. Each run takes whatever arrived during the last; there is no timer."""

import asyncio
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shapeserve.engine import RunControl
from shapeserve.errors import InferenceFailed, Overloaded
from shapeserve.serving.loading import Loaded
from shapeserve.serving.metrics import Meter
from shapeserve.tensors.signature import Feeds

# A hop to a thread costs about this much, so cheaper runs stay on the event loop.
_INLINE_SECONDS = 0.0003
# Past these, a batch gains nothing and keeps its first request waiting for its last.
_BATCH_SECONDS = 0.1
_BATCH_BYTES = 4 << 20
_MAX_COSTS = 1024
_MAX_MODELS_RUNNING = 64

_threads = ThreadPoolExecutor(_MAX_MODELS_RUNNING, thread_name_prefix="run")

Outcome = Feeds | Exception


class _Job:
    __slots__ = ("feeds", "future", "key", "outputs", "queued_at", "rows", "size")

    def __init__(self, feeds: Feeds, outputs: tuple[str, ...]) -> None:
        self.feeds, self.outputs = feeds, outputs
        self.future: asyncio.Future[Feeds] = asyncio.get_running_loop().create_future()
        self.queued_at = time.perf_counter()
        self.key: Hashable = None  # jobs of one key may share a run; None runs alone
        self.rows = 1
        self.size = 0


class Scheduler:
    """Runs one batch at a time: on the event loop if that is cheap, or else on a thread."""

    def __init__(self, loaded: Loaded, max_queue: int, meter: Meter) -> None:
        self._program = loaded.program
        self._max_rows = loaded.max_batch_size
        self._max_queue = max_queue
        self._meter = meter
        inputs = loaded.program.signature.main_inputs
        self._batched_inputs = [port.name for port in inputs] if loaded.batching.enabled else []
        # A batchable graph has no loops, so its cost follows from the shapes; but not for text.
        self._cost_follows_shape = all(port.dtype.kind != "string" for port in inputs)
        self._lock = meter.lock  # for the queue too; a version keeps its meter through a resize
        self._waiting: dict[_Job, None] = {}
        self._running: tuple[list[_Job], RunControl] | None = None
        self._busy = False
        self._run_seconds: dict[tuple[Hashable, int], float] = {}
        self._row_seconds: dict[Hashable, float] = {}

    def check_room(self) -> None:
        if len(self._waiting) >= self._max_queue:
            raise Overloaded(f"the model's queue is full at {self._max_queue} (--max-queue)")

    async def run(self, feeds: Feeds, outputs: tuple[str, ...]) -> Feeds:
        """Queue checked feeds. Cancelling drops them, and stops a run that nobody else needs."""
        self.check_room()
        job = _Job(feeds, outputs)
        self._classify(job)
        with self._lock:
            self._waiting[job] = None
            self._meter.queued(1)
            if not self._busy:
                self._busy = True
                job.future.get_loop().call_soon(self._dispatch)
        try:
            return await job.future
        except asyncio.CancelledError:
            self._drop(job)
            raise
        finally:
            # An error's traceback holds this frame, and the job would hold the error in turn.
            del job

    def _classify(self, job: _Job) -> None:
        # A request that overrides an initializer has an input too many, and runs alone.
        if not self._batched_inputs or len(job.feeds) != len(self._batched_inputs):
            return
        arrays = [job.feeds[name] for name in self._batched_inputs]
        rows = len(arrays[0])
        if all(len(array) == rows and array.size for array in arrays):
            job.key = (job.outputs, *[array.shape[1:] for array in arrays])
            job.rows = rows
            job.size = sum([array.nbytes for array in arrays])

    def _drop(self, job: _Job) -> None:
        with self._lock:
            if job in self._waiting:
                del self._waiting[job]
                self._meter.queued(-1)
            elif self._running and all(other.future.done() for other in self._running[0]):
                self._running[1].stop()

    def _dispatch(self) -> None:
        if (batch := self._take_batch()) is None:
            return
        loop, rows = batch[0].future.get_loop(), sum([job.rows for job in batch])
        if self._run_seconds.get((batch[0].key, rows.bit_length()), 1) < _INLINE_SECONDS:
            self._deliver(batch, *self._execute(batch, None))
            if self._waiting:
                loop.call_soon(self._dispatch)
            else:
                self._busy = False
        else:
            _threads.submit(self._work, loop, batch)

    def _work(self, loop: asyncio.AbstractEventLoop, batch: list[_Job] | None) -> None:
        """Takes its next batch itself: under a flood, one turn of the loop outlasts many runs."""
        while batch is not None:
            control = RunControl()
            with self._lock:
                self._running = batch, control
            if all(job.future.done() for job in batch):  # they left while it was handed over
                control.stop()
            outcomes, seconds = self._execute(batch, control)
            self._running = None
            loop.call_soon_threadsafe(self._deliver, batch, outcomes, seconds)
            if seconds < _INLINE_SECONDS and batch[0].key is not None:
                loop.call_soon_threadsafe(self._dispatch)
                return
            batch = self._take_batch()

    def _take_batch(self) -> list[_Job] | None:
        with self._lock:
            if not self._waiting:
                self._busy = False
                return None
            batch = self._oldest_that_fit()
            for job in batch:
                del self._waiting[job]
            now = time.perf_counter()
            self._meter.started(
                sum([job.rows for job in batch]), [now - job.queued_at for job in batch]
            )
        return batch

    def _oldest_that_fit(self) -> list[_Job]:
        waiting = iter(self._waiting)
        first = next(waiting)
        batch = [first]
        if first.key is not None and len(self._waiting) > 1:
            affordable = _BATCH_SECONDS / self._row_seconds.get(first.key, 1e-9)
            room = min(self._max_rows, affordable, _BATCH_BYTES * first.rows / first.size)
            room -= first.rows
            for job in waiting:
                if room < 1:
                    break
                if job.key == first.key and job.rows <= room:
                    batch.append(job)
                    room -= job.rows
        return batch

    def _deliver(self, batch: list[_Job], outcomes: list[Outcome], seconds: float) -> None:
        failed = False
        for job, outcome in zip(batch, outcomes, strict=True):
            failed |= isinstance(outcome, Exception)
            if job.future.done():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
        key, rows = batch[0].key, sum([job.rows for job in batch])
        if not failed:
            self._meter.ran(len(batch), rows, seconds)
        if key is not None and not failed:
            if len(self._run_seconds) > _MAX_COSTS or len(self._row_seconds) > _MAX_COSTS:
                self._run_seconds.clear()
                self._row_seconds.clear()
            self._row_seconds[key] = max(seconds / rows, 1e-9)
            if self._cost_follows_shape:
                self._run_seconds[key, rows.bit_length()] = seconds

    def _execute(
        self, batch: list[_Job], control: RunControl | None
    ) -> tuple[list[Outcome], float]:
        # This thread's CPU time leaves out waits for the GIL and for a core.
        started = time.thread_time()
        outcomes = self._execute_isolated(batch, control)
        return outcomes, time.thread_time() - started

    def _execute_isolated(self, batch: list[_Job], control: RunControl | None) -> list[Outcome]:
        """Halve a failing batch until the requests at fault have failed alone."""
        try:
            if len(batch) == 1:
                return [self._program.execute(batch[0].feeds, batch[0].outputs, control)]
            return self._execute_merged(batch, control)
        except Exception as error:
            if len(batch) == 1 or (control and control.stopped):
                error.__cause__ = error.__context__ = None
                return [error.with_traceback(None)] * len(batch)
        half = len(batch) // 2
        return [
            *self._execute_isolated(batch[:half], control),
            *self._execute_isolated(batch[half:], control),
        ]

    def _execute_merged(self, batch: list[_Job], control: RunControl | None) -> list[Outcome]:
        feeds = {
            name: np.concatenate([job.feeds[name] for job in batch])
            for name in self._batched_inputs
        }
        results = self._program.execute(feeds, batch[0].outputs, control)
        rows = len(feeds[self._batched_inputs[0]])
        if any(result.shape[:1] != (rows,) for result in results.values()):
            raise InferenceFailed("at this shape, the outputs do not have one row for each input")
        outcomes: list[Outcome] = []
        start = 0
        for job in batch:
            end = start + job.rows
            outcomes.append({name: result[start:end] for name, result in results.items()})
            start = end
        return outcomes
