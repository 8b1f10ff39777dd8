"""Who else needs the cores and the event loop just now."""

import mmap
import time

# How long after the last sign of company a model still behaves as if it had some.
_CORES_SHARED_SECONDS = 0.25
_LOOP_SHARED_SECONDS = 5.0
_RUNNING, _LAST_OVERLAP = range(2)


class Activity:
    """Make it before forking. The workers race on its cells, at the cost of one poor choice."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 16)).cast("d")
        self._last_model = 0
        self._loop_shared_until = 0.0

    def has_loop_to_itself(self, model: object, now: float) -> bool:
        """Notes that `model` is about to run, and says whether no other has in this worker."""
        if id(model) != self._last_model:
            if self._last_model:
                self._loop_shared_until = now + _LOOP_SHARED_SECONDS
            self._last_model = id(model)
        return now >= self._loop_shared_until

    def cores_are_free(self) -> bool:
        """Whether no two runs have lately overlapped, in any workers."""
        quiet = time.monotonic() - self._cells[_LAST_OVERLAP]
        return quiet > _CORES_SHARED_SECONDS and not self._cells[_RUNNING]

    def run_starts(self) -> None:
        if self._cells[_RUNNING]:
            self._cells[_LAST_OVERLAP] = time.monotonic()
        self._cells[_RUNNING] = 1.0

    def run_ends(self) -> None:
        self._cells[_RUNNING] = 0.0
