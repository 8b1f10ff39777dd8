"""One model's queue. Each run takes the requests that arrived during the last; there is no timer.

Measured costs decide how large a batch is, whether it leaves the event loop, and on how many
threads it runs.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from shapeserve.engine import RunControl
from shapeserve.errors import DeviceLost, OutOfMemory
from shapeserve.host import thread_clock
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.scheduling.backlog import Backlog
from shapeserve.serving.scheduling.batching import HOP_SECONDS, Batching, QueuedRequest
from shapeserve.serving.scheduling.contention import Contention
from shapeserve.serving.scheduling.cost_model import CostModel
from shapeserve.serving.servable import Cancel, Deliver, Outcome, RequestInfo
from shapeserve.serving.supervision.watchdog import Watchdog, WatchedRun
from shapeserve.tensors.signature import Tensors

log = logging.getLogger(__name__)

# A model that has the worker to itself may hold the loop this long: only probes wait for it.
_UNSHARED_LOOP_SECONDS = 0.02
_GATHER_SECONDS = 0.01  # large bodies make the loop's turns long
_MAX_KINDS = 1024
_MAX_MODELS_RUNNING = 64

_threads = ThreadPoolExecutor(_MAX_MODELS_RUNNING, thread_name_prefix="run")


class QueueLimits(NamedTuple):
    max_batch_size: int  # in rows
    max_queue: int  # in requests
    instances: int = 1  # runs at once
    priority_levels: float = math.inf
    default_priority: float = math.inf


class Supervision(NamedTuple):
    watchdog: Watchdog
    model: str
    label: bytes  # by which a crash is laid to this model


class _Run(NamedTuple):
    requests: list[QueuedRequest]
    size: int  # in rows, or in tokens
    costs: CostModel
    wide: bool  # on the session with more threads
    inline: bool  # on the event loop
    brief: bool  # so short that it skips the thread clock and `Contention`
    is_measured: bool = True  # whether its cost follows its shapes, which have run before


class Scheduler:
    def __init__(
        self,
        batcher: Batching,
        limits: QueueLimits,
        meter: Meter,
        contention: Contention | None,
        supervision: Supervision,
    ) -> None:
        """With no `contention` it runs in the background, and has no part in others' choices."""
        self._watchdog, self._model, self._label = supervision
        self._status = self._watchdog.status
        self._batcher, self._limits = batcher, limits
        self._meter, self._contention = meter, contention or Contention()
        self._on_cpu = on_cpu = batcher.on_cpu
        # A thread's own time leaves out waits for the GIL and for a core, but also for a GPU.
        self._clock = thread_clock() if on_cpu else time.perf_counter
        # A run on the loop cannot be stopped, and while a GPU works the loop should decode.
        self._may_inline = on_cpu and batcher.cost_follows_shape and contention is not None
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # run threads take their next batch themselves
        self._backlog = Backlog[QueuedRequest](limits.max_queue, partial(_refuse, self._loop))
        self._waiting = self._backlog.waiting
        self._running: dict[RunControl, list[QueuedRequest]] = {}
        self._idle_instances = limits.instances
        self._last_was_merged = False
        self._costs: dict[Hashable, CostModel] = {}

    def check_room(self, priority: int, stated_deadline: float | None) -> None:
        backlog = self._backlog
        if len(self._waiting) >= backlog.most or backlog.max_delay or stated_deadline:
            with self._lock:
                try:
                    backlog.check_room(time.perf_counter(), self._level(priority), stated_deadline)
                finally:
                    self._meter.set_depth(len(self._waiting))

    def _level(self, priority: int) -> float:
        limits = self._limits
        return priority if 0 < priority <= limits.priority_levels else limits.default_priority

    def submit(
        self,
        info: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        *,
        alone: bool = False,
    ) -> Cancel:
        """A request that is `alone` skips an empty queue if its shape last ran in under 0.3 ms."""
        level = self._level(info.priority) if info.priority else self._limits.default_priority
        request = QueuedRequest(info.id, level, feeds, outputs, deliver)
        self._batcher.classify(request)
        if alone and self._idle_instances and not self._waiting and (run := self._brief(request)):
            self._run_inline(run)
            self._contention.has_loop_to_itself(self, request.queued_at)
            self._meter.started(request.rows, [0.0])
        else:
            self.check_room(info.priority, info.stated_deadline)
            self._enqueue(request)
        return partial(self._cancel, request)

    def _enqueue(self, request: QueuedRequest) -> None:
        with self._lock:
            self._backlog.add(request)
            self._meter.set_depth(len(self._waiting))
            if self._idle_instances:
                self._idle_instances -= 1
                self._loop.call_soon(self._gather)

    def _cancel(self, request: QueuedRequest) -> None:
        """Also stops a run that no other request needs."""
        was_awaited, request.deliver = request.deliver is not None, None
        with self._lock:
            if was_awaited:
                self._backlog.leave(request, time.perf_counter())
                self._meter.set_depth(len(self._waiting))
            for control, requests in self._running.items():
                if not any(other.is_awaited for other in requests):
                    control.stop()

    # Choosing a run

    def _brief(self, request: QueuedRequest) -> _Run | None:
        costs = self._costs.get(request.kind) if self._may_inline else None
        if costs and (costs.seconds(request.rows, False) or HOP_SECONDS) < HOP_SECONDS:
            return _Run([request], request.rows, costs, False, True, True)
        return None

    def _gather(self, seen: int = 0, since: float = 0.0) -> None:
        """Callers that were answered together come back together, so let the loop read them all."""
        waiting = len(self._waiting)
        if self._last_was_merged and seen < waiting < self._limits.max_batch_size:
            now = time.perf_counter()
            if not since or now - since < _GATHER_SECONDS:
                self._loop.call_soon(self._gather, waiting, since or now)
                return
        self._dispatch(self._next_run())

    def _next_run(self) -> _Run | None:
        with self._lock:
            now, batcher, batch = time.perf_counter(), self._batcher, None
            if self._waiting or batcher.has_started:
                order = self._backlog.in_order(now) if self._waiting else ()
                wide = batcher.has_latency_session and self._contention.cores_are_free()
                batch = batcher.next_batch(order, self._limits.max_batch_size, self._costs_of, wide)
            if batch is None:
                self._idle_instances += 1
                return None
            requests, taken, rows, size = batch
            costs, self._last_was_merged = self._costs_of(requests[0].kind), len(requests) > 1
            self._backlog.take(taken, now)
            self._meter.set_depth(len(self._waiting))
        self._meter.started(rows, [now - request.queued_at for request in taken])
        wide = wide and costs.wide_pays(size)
        unshared = self._contention.has_loop_to_itself(self, now) and self._limits.instances == 1
        seconds = costs.seconds(size, wide) if self._may_inline else None
        brief = seconds is not None and seconds < HOP_SECONDS
        inline = unshared and seconds is not None and seconds < _UNSHARED_LOOP_SECONDS
        return _Run(requests, size, costs, wide, inline or brief, brief, seconds is not None)

    def _costs_of(self, kind: Hashable) -> CostModel:
        if (costs := self._costs.get(kind)) is None:
            if len(self._costs) >= _MAX_KINDS:
                self._costs.clear()
            costs = self._costs[kind] = CostModel()
        return costs

    # Running it

    def _dispatch(self, run: _Run | None) -> None:
        if run is None:
            return
        if not run.inline:
            _threads.submit(self._run_on_thread, run).add_done_callback(_log_failure)
            return
        self._run_inline(run)
        self._free_instance()

    def _free_instance(self) -> None:
        with self._lock:
            if self._waiting or self._batcher.has_started:
                self._loop.call_soon(self._gather)
            else:
                self._idle_instances += 1

    def _run_inline(self, run: _Run) -> None:
        outcomes, seconds = self._execute(run, None)
        self._deliver(run, outcomes, seconds)  # first, so that no reply waits for bookkeeping
        self._record_cost(run, outcomes, seconds)

    def _run_on_thread(self, run: _Run | None) -> None:
        """Takes its next batch itself: under a flood, one turn of the loop outlasts many runs."""
        while run is not None and not run.inline:
            outcomes, seconds, was_stuck = self._execute_watched(run)
            self._record_cost(run, outcomes, seconds)
            self._loop.call_soon_threadsafe(self._deliver, run, outcomes, seconds)
            run = None if was_stuck else self._next_run()  # if so, another has taken its place
        if run is not None:
            self._loop.call_soon_threadsafe(self._dispatch, run)

    def _execute_watched(
        self, run: _Run, attempt: int = 1, was_stuck: bool = False
    ) -> tuple[list[Outcome], float, bool]:
        """Also says whether it got stuck, and so gave up its instance."""
        on_stuck, watchdog = None if was_stuck else self._free_instance, self._watchdog
        watched = WatchedRun(self._model, on_stuck, RunControl(), attempt)
        with self._lock:
            self._running[watched.control] = run.requests
        if not any(request.is_awaited for request in run.requests):  # all left meanwhile
            watched.control.stop()
        with watchdog.watching(watched, limits_memory=self._on_cpu and not run.is_measured):
            outcomes, seconds = self._execute(run, watched.control)
        with self._lock:
            del self._running[watched.control]
        was_stuck, is_merged = was_stuck or watched.is_stuck, len(run.requests) > 1
        for at, outcome in enumerate(outcomes):
            if isinstance(outcome, DeviceLost):
                watchdog.report_fault(f"the device of model {self._model!r} has stopped working")
            elif isinstance(outcome, Exception) and watched.lacked_memory(outcome):
                if run.requests[at].is_awaited and (is_merged or watched.deserves_repeat):
                    apart = run._replace(requests=[run.requests[at]], is_measured=False)
                    again = attempt if is_merged else attempt + 1
                    [outcomes[at]], more, was_stuck = self._execute_watched(apart, again, was_stuck)
                    seconds += more
                elif watched.memory_before:
                    outcomes[at] = watchdog.explain(outcome)
        return outcomes, seconds, was_stuck

    def _execute(self, run: _Run, control: RunControl | None) -> tuple[list[Outcome], float]:
        if not run.brief:
            self._contention.run_starts()
        clock = time.perf_counter if run.brief else self._clock
        noted = self._status.begin(self._label, b" ".join([each.id for each in run.requests]))
        started = clock()
        outcomes = self._batcher.execute(run.requests, control, run.wide)
        seconds = clock() - started
        self._status.end(noted)
        if not run.brief:
            self._contention.run_ends()
        return outcomes, seconds

    def _record_cost(self, run: _Run, outcomes: list[Outcome], seconds: float) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                return
        with self._lock:
            run.costs.record(run.size, run.wide, seconds)

    def _deliver(self, run: _Run, outcomes: list[Outcome], seconds: float) -> None:
        answered = rows = 0
        for request, outcome in zip(run.requests, outcomes, strict=True):
            if (deliver := request.deliver) is None:
                continue
            if not isinstance(outcome, Exception):
                answered, rows = answered + 1, rows + request.rows
            elif run.inline and isinstance(outcome, OutOfMemory):
                # It has fitted before, so another run took the memory. Repeat it under watch.
                with self._lock:
                    self._costs.pop(request.kind, None)
                self._enqueue(request)
                continue
            request.deliver = None
            deliver(outcome)
        if answered:
            self._meter.ran(answered, rows, seconds)


def _refuse(loop: asyncio.AbstractEventLoop, request: QueuedRequest, error: Exception) -> None:
    def deliver_error() -> None:
        deliver, request.deliver = request.deliver, None
        if deliver is not None:
            deliver(error)

    loop.call_soon_threadsafe(deliver_error)


def _log_failure(thread: Future[None]) -> None:
    if error := thread.exception():
        log.error("a model's queue hit a bug", exc_info=error)
