"""Watch this worker's runs on threads: limit their memory, and notice those that do not stop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from shapeserve.engine import RunControl
from shapeserve.errors import OutOfMemory
from shapeserve.host import AllocationLimit, allocated_memory
from shapeserve.serving.supervision.worker_status import WorkerStatus

log = logging.getLogger(__name__)

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.25, 1.0
# After a run was told to stop: until its model goes on without it, and until the worker goes.
_STUCK_SECONDS, _GIVE_UP_SECONDS = 1.0, 5.0
_LONGEST_WAIT_SECONDS = 60.0
_MAX_STUCK = 4  # each keeps a core busy
_ATTEMPTS = 3  # for a run that lacks memory beside others
_COPIES = 3  # of a request's bytes, while it is read and decoded
# Past a run's limit, where it is stopped, and before every allocation in the process fails.
_MAX_HEADROOM_BYTES = 2 << 30


@dataclass(eq=False)
class WatchedRun:
    model: str
    on_stuck: Callable[[], None] | None  # called on the event loop
    control: RunControl
    attempt: int = 1
    memory_before: int | None = None  # if its memory is limited
    started_at: float = field(default_factory=time.monotonic)
    stopped_at: float | None = None
    is_stuck: bool = False
    is_out_of_memory: bool = False
    has_overlapped: bool = False
    was_spared: bool = False

    @property
    def is_repeat(self) -> bool:
        return self.attempt > 1

    @property
    def deserves_repeat(self) -> bool:
        """Only the whole process's memory can be measured, so another run may have taken it."""
        return self.has_overlapped and self.attempt < _ATTEMPTS

    def lacked_memory(self, error: Exception) -> bool:
        return self.is_out_of_memory or isinstance(error, OutOfMemory | MemoryError)


class Watchdog:
    """Make it before forking."""

    def __init__(self, status: WorkerStatus, max_run_bytes: int) -> None:
        self.status, self.max_run_bytes = status, max_run_bytes
        self.fault: str | None = None  # why this process must be replaced
        self.on_fault: Callable[[], object] = lambda: None  # called on any thread
        self.allocation_limit: AllocationLimit | None = None  # only in a process of our own
        self.request_bytes: Callable[[], int] = lambda: 0  # what requests hold outside runs
        self._runs: list[WatchedRun] = []
        self._lock = threading.Lock()
        self._run_ended = threading.Condition(self._lock)
        self._wake: Callable[[], object] | None = None  # while it ticks slowly

    @contextmanager
    def watching(self, run: WatchedRun, *, limits_memory: bool) -> Iterator[None]:
        """`on_stuck` is not called after this has ended."""
        run.memory_before = allocated_memory() if limits_memory else None
        with self._lock:
            while run.is_repeat and self._must_repeats_wait() and not run.control.stopped:
                self._run_ended.wait(_TICK_SECONDS)
                run.memory_before = allocated_memory() if limits_memory else None
            for other in self._runs:
                other.has_overlapped = run.has_overlapped = True
            self._runs.append(run)
            if self._wake is not None:
                self._wake()
                self._wake = None
            if limits_memory:
                self._limit_allocations()
        try:
            yield
        finally:
            with self._lock:
                self._runs.remove(run)
                self._run_ended.notify_all()
                if limits_memory:
                    self._limit_allocations()

    def _must_repeats_wait(self) -> bool:
        """They run one at a time, and not until those that were stopped have freed their memory."""
        return any(run.is_repeat or run.is_out_of_memory for run in self._runs if not run.is_stuck)

    def explain(self, error: Exception) -> Exception:
        """The error of a run that lacked memory, with its limit."""
        limit = self.max_run_bytes
        return OutOfMemory(
            str(error) if isinstance(error, OutOfMemory) else "the run ran out of memory",
            hint=f"a run may take {limit} bytes (--max-run-bytes)",
            limit=limit,
        )

    def report_fault(self, fault: str) -> None:
        if self.fault is None:
            self.fault = fault
            self.status.ask_to_be_replaced()
            self.on_fault()
            log.error("%s, so this process must be replaced", fault)

    async def keep_watching(self, on_tick: Callable[[], None]) -> None:
        woken = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        while True:
            self.status.beat()
            try:
                with self._lock:
                    self._find_stuck(time.monotonic())
                    self._stop_for_memory()
                on_tick()
            except Exception:  # such as a MemoryError; the heartbeat must go on
                log.exception("could not check the runs")
            woken.clear()
            with self._lock:
                self._wake = None if self._runs else wake
            try:
                with suppress(TimeoutError):
                    seconds = _IDLE_TICK_SECONDS if self._wake else _TICK_SECONDS
                    await asyncio.wait_for(woken.wait(), seconds)
            finally:
                self._wake = None
            if woken.is_set():
                await asyncio.sleep(_TICK_SECONDS)

    def _find_stuck(self, now: float) -> None:
        for run in self._runs:
            if not run.control.stopped:
                continue
            run.stopped_at = run.stopped_at or now
            may_go_on = sum(other.is_stuck for other in self._runs) < _MAX_STUCK
            if now - run.stopped_at > _STUCK_SECONDS and may_go_on and not run.is_stuck:
                run.is_stuck = True
                if run.on_stuck is not None:
                    run.on_stuck()
            # A worker that leaves takes no connections, so it first lets other long runs end.
            others = (other for other in self._runs if not other.control.stopped)
            must_wait = any(now - other.started_at > _STUCK_SECONDS for other in others)
            if now - run.stopped_at > (_LONGEST_WAIT_SECONDS if must_wait else _GIVE_UP_SECONDS):
                self.report_fault(f"a run of model {run.model!r} is stuck in an operator")

    def _stop_for_memory(self) -> None:
        if limited := [run for run in self._runs if run.memory_before]:
            allocated = allocated_memory()
            if self.status.is_loading(self.status.slot):  # its memory is no run's
                for run in limited:
                    run.memory_before = allocated
                self._limit_allocations()
            before = allocated - _COPIES * self.request_bytes() - self.max_run_bytes
            if over := [run for run in limited if (run.memory_before or 0) < before]:
                for run in _to_stop(over[-1], limited):
                    run.is_out_of_memory = True
                    run.control.stop()

    def _limit_allocations(self) -> None:
        if self.allocation_limit is not None:
            before = max((run.memory_before or 0 for run in self._runs), default=0)
            room = self.max_run_bytes + min(self.max_run_bytes, _MAX_HEADROOM_BYTES)
            self.allocation_limit.set(before + room if before else None)


def _to_stop(newest_over: WatchedRun, runs: list[WatchedRun]) -> list[WatchedRun]:
    """The newest run that has seen such growth most likely caused it.

    If that one is a repeat, the others give way once, since they still have their own repeats.
    """
    others = [run for run in runs if not (run.is_repeat or run.control.stopped)]
    if newest_over.is_repeat and others and not newest_over.was_spared:
        newest_over.was_spared = True
        return others
    return [newest_over]
