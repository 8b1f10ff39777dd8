"""The worker processes of one server, and the memory in which they track each other."""

import asyncio
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_STARTING, _SETTLED, _REPLACED = range(3)


class Wakeups:
    """A pipe for each slot, through which the other workers wake its own. Make it before forking.

    A lone worker has none. While it drains, it and its replacement follow each other by polling.
    """

    def __init__(self, workers: int) -> None:
        self._pipes = [os.pipe() for _ in range(workers + 1)] if workers > 1 else []
        for end in (end for pipe in self._pipes for end in pipe):
            os.set_blocking(end, False)

    @contextmanager
    def listening(self, slot: int, on_wake: Callable[[], object]) -> Iterator[None]:
        def on_byte(end: int) -> None:
            os.read(end, 1 << 16)
            on_wake()

        loop, pipe = asyncio.get_running_loop(), self._pipes[slot] if self._pipes else None
        if pipe:
            loop.add_reader(pipe[0], on_byte, pipe[0])
        try:
            yield
        finally:
            if pipe:
                loop.remove_reader(pipe[0])

    def wake(self, *, but: int) -> None:
        for slot, (_, end) in enumerate(self._pipes):
            if slot != but:
                with suppress(BlockingIOError):  # a full pipe will wake its worker anyway
                    os.write(end, b"!")


class WorkerGroup:
    """Make it before forking; each worker then joins with its slot. By default, one process.

    The last slot starts as a spare, so that a replacement can run beside a worker that drains.
    """

    def __init__(self, size: int = 1) -> None:
        self.size, self.slots, self.slot = size, size + 1, 0
        self.leader = 0  # a slot
        self._token = secrets.token_hex(8)
        self._stages, self._is_following = mmap.mmap(-1, self.slots), mmap.mmap(-1, self.slots)
        self.make_spare(size)
        self._accepts_until = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._wakeups = Wakeups(size)  # to look for a change now, and not at the next poll

    @property
    def name(self) -> str:
        """Unique among all workers of all servers."""
        return f"{self._token}-{self.slot}"

    @property
    def is_leader(self) -> bool:
        """Whether this worker logs the events that every worker sees."""
        return self.slot == self.leader

    @property
    def is_replacement(self) -> bool:
        return self._stages[self.slot] == _REPLACED

    @property
    def has_settled(self) -> bool:
        return _STARTING not in self._stages[:]

    @property
    def is_serving(self) -> bool:
        return _SETTLED in self._stages[:]

    @property
    def accepts_until(self) -> float | None:
        """Once the server is stopping: until when it takes new connections."""
        return self._accepts_until[0] or None

    def begin_stopping(self, accepts_until: float) -> None:
        self._accepts_until[0] = accepts_until

    def report_settled(self) -> None:
        """Record that this worker's first loads have ended."""
        self._stages[self.slot] = _SETTLED

    def make_spare(self, slot: int) -> None:
        """Called by the supervisor. Nobody waits for that slot's worker to load, or to serve."""
        self._stages[slot] = _REPLACED

    def worker_died(self, slot: int) -> bool:
        """Called by the supervisor. Says whether the worker had got as far as serving."""
        self._is_following[slot] = False
        if had_settled := self._stages[slot] == _SETTLED:
            self._stages[slot] = _REPLACED
        return had_settled

    @contextmanager
    def following(self, woken: asyncio.Event) -> Iterator[None]:
        """Count this worker among those that a change waits for."""
        self._is_following[self.slot] = True
        try:
            with self._wakeups.listening(self.slot, woken.set):
                yield
        finally:
            self._is_following[self.slot] = False

    def has_member(self, name: str) -> bool:
        """Whether the name starts with that of one of its workers."""
        return name.startswith(f"{self._token}-")

    def other_names(self) -> set[str]:
        others = (slot for slot in range(self.slots) if slot != self.slot)
        return {f"{self._token}-{slot}" for slot in others if self._is_following[slot]}

    def wake_others(self) -> None:
        self._wakeups.wake(but=self.slot)
