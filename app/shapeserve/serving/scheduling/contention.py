"""Track CPU and event-loop contention between models and workers."""

import mmap
import os
import time
from collections.abc import Callable

# How long the cores, or the loop, count as shared after two models last competed for them.
_CORES_SHARED_SECONDS = 0.25
_LOOP_SHARED_SECONDS = 5.0
_PLACES = 256  # for workers, by process id


class Contention:
    """Make it before forking. The workers race on its cells, at the cost of one poor choice."""

    def __init__(self) -> None:
        self._running = mmap.mmap(-1, _PLACES)
        self._last_overlap = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._own_runs: list[int] = []
        self._last_model = 0
        self._loop_shared_until = self._ended_at = 0.0
        self.on_run: Callable[[], None] | None = None  # called as each starts, on any thread

    def idle_seconds(self) -> float:
        """Since this worker's last run that was not brief."""
        return 0.0 if self._own_runs else time.monotonic() - self._ended_at

    def has_loop_to_itself(self, model: object, now: float) -> bool:
        """Notes that `model` is about to run, and says whether no other has in this worker."""
        if id(model) != self._last_model:
            if self._last_model:
                self.share_loop(now)
            self._last_model = id(model)
        return now >= self._loop_shared_until

    def share_loop(self, now: float) -> None:
        """Keeps all but the briefest runs off the loop for a while."""
        self._loop_shared_until = now + _LOOP_SHARED_SECONDS

    def cores_are_free(self) -> bool:
        """Whether no two runs have lately overlapped, in any workers."""
        self._note_overlap()
        return time.monotonic() - self._last_overlap[0] > _CORES_SHARED_SECONDS

    def run_starts(self) -> None:
        self._note_overlap()
        self._own_runs.append(place := os.getpid() % _PLACES)
        self._running[place] = 1
        if (on_run := self.on_run) is not None:
            on_run()

    def run_ends(self) -> None:
        self._ended_at = time.monotonic()
        place = self._own_runs.pop()
        self._running[place] = bool(self._own_runs)
        self._note_overlap()

    def worker_died(self, pid: int) -> None:
        self._running[pid % _PLACES] = 0

    def _note_overlap(self) -> None:
        if self._running.find(b"\1", 0) >= 0:
            self._last_overlap[0] = time.monotonic()
