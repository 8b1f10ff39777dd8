"""Which worker has which sequence. Each worker writes its own list, in shared memory."""

import hashlib
import mmap

import numpy as np

from shapeserve.serving.peers.worker_group import WorkerGroup

Key = tuple[str, str]  # the ids of a model and of a sequence


class Directory:
    """Make it before forking."""

    def __init__(self, group: WorkerGroup, most: int) -> None:
        self._group = group
        self._lengths = np.frombuffer(mmap.mmap(-1, 8 * group.slots), np.int64)
        cells = np.frombuffer(mmap.mmap(-1, 8 * group.slots * most), np.int64)
        self._lists = cells.reshape(group.slots, most)
        self._places: dict[Key, int] = {}
        self._free: list[int] = []

    def other_owner(self, key: Key) -> int | None:
        """The slot of another worker that has it."""
        cell = _cell(key)
        for slot, length in enumerate(self._lengths.tolist()):
            if length and slot != self._group.slot and cell in self._lists[slot, :length]:
                return slot
        return None

    def claim(self, key: Key) -> bool:
        """It looks after it writes, so two workers that claim at once cannot both succeed."""
        slot = self._group.slot
        at = self._places[key] = self._free.pop() if self._free else int(self._lengths[slot])
        self._lists[slot, at] = _cell(key)
        self._lengths[slot] = max(self._lengths[slot], at + 1)
        if is_taken := self.other_owner(key) is not None:
            self.release(key)
        return not is_taken

    def release(self, key: Key) -> None:
        self._free.append(at := self._places.pop(key))
        self._lists[self._group.slot, at] = 0

    def worker_died(self, slot: int) -> None:
        self._lengths[slot] = 0


def digest(names: tuple[str, ...], size: int) -> bytes:
    named = "/".join(names).encode(errors="surrogatepass")
    return hashlib.blake2b(named, digest_size=size).digest()


def _cell(key: Key) -> int:
    return int.from_bytes(digest(key, 8), signed=True) | 1
