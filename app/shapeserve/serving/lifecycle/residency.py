"""Keep the models that all workers hold within one budget, by evicting the least recently used.

Each worker lists its models in shared memory, and each works out from the whole list which must go.
"""

import asyncio
import hashlib
import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shapeserve.host import usable_memory
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.peers.worker_group import Wakeups, WorkerGroup
from shapeserve.tensors.dtypes import Array

MAX_RESIDENT = 4096  # models; each takes descriptors, mappings and threads, however small it is
_SLOTS = 2 * MAX_RESIDENT  # in each worker, with room for those that are in use or loading
_RETRY_SECONDS = 0.1
_ROW = np.dtype(
    [("key", "i8"), ("shared", "i8"), ("private", "i8"), ("is_loaded", "i8"), ("used", "f8")]
)
_REGION = np.dtype([("length", "i8"), ("changes", "i8"), ("rows", _ROW, _SLOTS)])


def model_budget(settings: Settings) -> int:
    return settings.max_model_bytes or usable_memory() // 2


class Size(NamedTuple):
    """The bytes of a model's files, by whether the workers share them in memory."""

    shared: int = 0
    private: int = 0


class Slot:
    """One worker's hold on one model. `evict` drops the model, or says that it is in use."""

    def __init__(self, row: Array, evict: Callable[[], bool]) -> None:
        self.row, self.evict = row, evict
        self.last_used: Any = row.view("f8")[-1:].data  # one cell, written whenever it falls idle


class Residency:
    """Make it before forking."""

    def __init__(self, max_bytes: int, group: WorkerGroup) -> None:
        self.max_bytes, self._group, self._wakeups = max_bytes, group, Wakeups(group.size)
        self._regions = np.frombuffer(mmap.mmap(-1, group.slots * _REGION.itemsize), _REGION)
        self._slots: dict[Slot, int] = {}
        self._free: list[int] = []
        self._loaded: tuple[int, set[int]] = (0, set())
        self._retry: asyncio.TimerHandle | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._wakeups.listening(self._group.slot, self._trim):
            try:
                yield
            finally:
                if self._retry is not None:
                    self._retry.cancel()

    def worker_died(self, worker: int) -> None:
        self._regions["length"][worker] = 0
        self._regions["changes"][worker] += 1

    def claim(self, name: str, size: Size, evict: Callable[[], bool]) -> Slot:
        """Make room for a model that is about to load."""
        worker = self._group.slot
        at = self._free.pop() if self._free else int(self._regions["length"][worker])
        # Past the table's end a model goes uncounted, which takes thousands of loads at once.
        row = self._regions["rows"][worker][at : at + 1] if at < _SLOTS else np.zeros(1, _ROW)
        row[0] = _key(name), *size, False, time.monotonic()
        self._regions["length"][worker] = max(self._regions["length"][worker], min(at + 1, _SLOTS))
        self._slots[slot := Slot(row, evict)] = at
        self._trim(wakes_others=True)
        return slot

    def confirm(self, slot: Slot, size: Size) -> None:
        """The model has loaded, and its size is known."""
        slot.row["shared"], slot.row["private"], slot.row["is_loaded"] = *size, True
        self._regions["changes"][self._group.slot] += 1
        self._trim(wakes_others=True)

    def release(self, slot: Slot) -> None:
        slot.row["key"] = 0
        self._regions["changes"][self._group.slot] += 1
        if (at := self._slots.pop(slot)) < _SLOTS:
            self._free.append(at)

    def is_loaded(self, name: str) -> bool:
        """In any worker."""
        if (changes := int(self._regions["changes"].sum())) != self._loaded[0]:
            rows = self._rows()
            self._loaded = changes, set(rows["key"][rows["is_loaded"] != 0].tolist())
        return _key(name) in self._loaded[1]

    def resident_bytes(self) -> int:
        return int(self._models()[1].sum())

    def that_fit(self, names: list[str], size_of: Callable[[str], int]) -> set[str]:
        """Those that can be loaded, in this order, with no eviction. May be called on a thread."""
        keys, sizes, _ = self._models()
        held, room, fitting = set(keys.tolist()), self.max_bytes - int(sizes.sum()), set()
        for name in names:
            if _key(name) not in held:
                if len(held) >= MAX_RESIDENT or ((size := size_of(name)) > room and held):
                    continue
                held.add(_key(name))
                room -= size
            fitting.add(name)
        return fitting

    def _rows(self) -> Array:
        regions = zip(self._regions["rows"], self._regions["length"], strict=True)
        rows = np.concatenate([rows[:length].view("i8") for rows, length in regions]).view(_ROW)
        in_use: Array = rows[rows["key"] != 0]
        return in_use

    def _models(self) -> tuple[Array, Array, Array]:
        """Each model's key, bytes and last use, over all workers."""
        rows = self._rows()
        keys, at = np.unique(rows["key"], return_inverse=True)
        shared, used = np.zeros(len(keys), np.int64), np.zeros(len(keys))
        np.maximum.at(shared, at, rows["shared"])
        np.maximum.at(used, at, rows["used"])
        return keys, shared + np.bincount(at, rows["private"], len(keys)).astype(np.int64), used

    def _victims(self) -> set[int]:
        """Never the last one used, so a model that is over the budget alone still serves."""
        keys, sizes, used = self._models()
        order = np.argsort(-used, kind="stable")
        is_over = np.cumsum(sizes[order]) > self.max_bytes
        is_over[MAX_RESIDENT:] = True
        return set(keys[order][1:][is_over[1:]].tolist())

    def _trim(self, *, wakes_others: bool = False) -> None:
        tried: set[Slot] = set()
        while victims := self._victims():
            own = [s for s in self._slots if s not in tried and int(s.row["key"][0]) in victims]
            tried.update(own)
            in_use = [slot for slot in own if not slot.evict()]
            for slot in in_use:  # so that an idle model goes in its place
                slot.last_used[0], wakes_others = time.monotonic(), True
            if not own:
                break
        if victims and wakes_others:
            self._wakeups.wake(but=self._group.slot)
        if victims and self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)

    def _try_again(self) -> None:
        self._retry = None
        self._trim(wakes_others=True)


def _key(name: str) -> int:
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) | 1
