"""What each worker is doing, in memory that the supervisor can read after the worker has died."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import NamedTuple

_CELLS, _CELL_BYTES = 256, 1024  # for each worker's runs and hook calls under way
_BEATS, _LOADS, _WANTS_REPLACING, _COUNTERS = range(4)


class Activity(NamedTuple):
    thread: int
    crash_key: int
    model: str
    requests: str

    def __str__(self) -> str:
        return f"{self.model}, request {self.requests}"


def model_label(crash_key: int, id: str, version: int) -> bytes:
    return f"{crash_key:x}\nmodel {id[:200]!a} version {version}".encode()[: _CELL_BYTES // 2]


class WorkerStatus:
    """Make it before forking. A worker joins with its slot, and the supervisor names one."""

    def __init__(self, slots: int = 1) -> None:
        self._cells = mmap.mmap(-1, slots * _CELLS * _CELL_BYTES)
        self._counters = memoryview(mmap.mmap(-1, 8 * _COUNTERS * slots)).cast("q")
        self.join(0)

    def join(self, slot: int) -> None:
        self.slot, self._own = slot, self._counters_of(slot)
        self._spare, *self._free = _offsets(slot)

    def begin(self, label: bytes, requests: bytes) -> int:
        """Note that this thread works for a model. Pass the result to `end`."""
        try:
            at = self._free.pop()
        except IndexError:
            at = self._spare
        text = b"%x\n%b\n%.400b\0" % (get_ident(), label, requests)
        self._cells[at : at + len(text)] = text
        return at

    def end(self, at: int) -> None:
        self._cells[at] = 0
        if at != self._spare:
            self._free.append(at)

    def beat(self) -> None:
        self._own[_BEATS] += 1

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A large load may hold the GIL, and so stop the heartbeat, for a long time."""
        self._own[_LOADS] += 1
        try:
            yield
        finally:
            self._own[_LOADS] -= 1

    def ask_to_be_replaced(self) -> None:
        self._own[_WANTS_REPLACING] = True

    # For the supervisor

    def beats(self, slot: int) -> int:
        return self._counters_of(slot)[_BEATS]

    def is_loading(self, slot: int) -> bool:
        return bool(self._counters_of(slot)[_LOADS])

    def wants_replacing(self, slot: int) -> bool:
        return bool(self._counters_of(slot)[_WANTS_REPLACING])

    def clear(self, slot: int) -> list[Activity]:
        """Forget a worker that has ended, and say what it was doing."""
        found, counters = [], self._counters_of(slot)
        counters[_LOADS] = counters[_WANTS_REPLACING] = 0
        for at in _offsets(slot):
            lines = self._cells[at : at + _CELL_BYTES].partition(b"\0")[0].decode().split("\n")
            if len(lines) == len(Activity._fields):
                found.append(Activity(int(lines[0], 16), int(lines[1], 16), *lines[2:]))
                self._cells[at] = 0
        return found

    def _counters_of(self, slot: int) -> memoryview:
        return self._counters[slot * _COUNTERS : (slot + 1) * _COUNTERS]


def _offsets(slot: int) -> range:
    size = _CELLS * _CELL_BYTES
    return range(slot * size, (slot + 1) * size, _CELL_BYTES)
