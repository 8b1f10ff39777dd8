"""Regions of system shared memory that clients register, known to every worker.

A region is read and written as a file and never mapped: its owner can shrink it at any moment,
and touching a mapping past its end kills the process.
"""

import fcntl
import mmap
import os
import stat
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shapeserve.errors import InvalidRequest, InvalidState, NotFound, TooLarge, quote
from shapeserve.tensors.dtypes import Array

_FOLDER = b"/dev/shm/"  # where Linux keeps what `shm_open` makes
_MAX_REGIONS = 4096
_NAME_BYTES = 255
_ROW = np.dtype(
    [
        ("name", f"S{_NAME_BYTES}"),
        ("key", f"S{_NAME_BYTES}"),
        ("offset", "u8"),
        ("byte_size", "u8"),
        ("inode", "u8"),
    ]
)


class Region(NamedTuple):
    name: str
    key: str
    offset: int
    byte_size: int
    inode: int  # tells the registered object from a later one with the same key

    def part(self, offset: int, byte_size: int) -> "Region":
        if not 0 <= offset <= offset + byte_size <= self.byte_size:
            raise InvalidRequest(
                f"{byte_size} bytes at offset {offset} do not fit in the shared memory region "
                f"{quote(self.name)}, which has {self.byte_size}"
            )
        return self._replace(offset=self.offset + offset, byte_size=byte_size)

    def read(self) -> memoryview:
        data = rest = np.empty(self.byte_size, np.uint8).data
        with self._opened() as descriptor:
            while rest:
                position = self.offset + len(data) - len(rest)
                if not (count := os.preadv(descriptor, [rest], position)):
                    raise self._changed()
                rest = rest[count:]
        return data

    def write(self, data: bytes | memoryview) -> None:
        position, rest = self.part(0, len(data)).offset, memoryview(data)
        with self._opened() as descriptor:
            while rest:
                count = os.pwrite(descriptor, rest, position)
                position, rest = position + count, rest[count:]

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with _open(self.key) as (descriptor, status):
            if status.st_ino != self.inode or status.st_size < self.offset + self.byte_size:
                raise self._changed()
            yield descriptor

    def _changed(self) -> InvalidRequest:
        return InvalidRequest(
            f"the shared memory region {quote(self.name)} has shrunk or been replaced",
            hint="unregister it, and register it again",
        )


class Regions:
    """Make it before forking. A row's id is written last, so a dying writer leaves no half row."""

    def __init__(self) -> None:
        self._rows = np.frombuffer(mmap.mmap(-1, _MAX_REGIONS * _ROW.itemsize), _ROW)
        # From each row's name, and 0 for a free row. Apart from the rows, they are quick to search.
        self._ids = np.frombuffer(mmap.mmap(-1, _MAX_REGIONS * 8), np.int64)
        self._threads = threading.Lock()
        # A lock on a file ends with its process, where a semaphore would stay taken.
        self._lock_file, path = tempfile.mkstemp()
        os.unlink(path)
        weakref.finalize(self, os.close, self._lock_file)

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        encoded = _checked(name, "name")
        with _open(key) as (_, status):
            whole = Region(name, key, 0, status.st_size, status.st_ino)
        whole.part(offset, byte_size)
        with self._locked():
            if self._find(name) is not None:
                raise InvalidState(f"the shared memory region {quote(name)} is already registered")
            if self._ids[free := self._ids.argmin()]:
                raise TooLarge(f"{_MAX_REGIONS} regions are registered", limit=_MAX_REGIONS)
            self._rows[free] = (encoded, key.encode(), offset, byte_size, whole.inode)
            self._ids[free] = _id(name)

    def unregister(self, name: str | None) -> None:
        """With no name, all of them."""
        with self._locked():
            if name is None:
                self._ids[:] = 0
            elif (at := self._find(name)) is not None:
                self._ids[at] = 0

    def all(self) -> list[Region]:
        with self._locked():
            return sorted(map(_region, self._rows[self._ids != 0]))

    def get(self, name: str) -> Region:
        with self._locked():
            if (at := self._find(name)) is None:
                raise NotFound(f"no shared memory region {quote(name)} is registered")
            return _region(self._rows[at])

    def _find(self, name: str) -> int | None:
        alike: list[int] = np.flatnonzero(self._ids == _id(name)).tolist()
        return next((at for at in alike if _region(self._rows[at]).name == name), None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._lock_file, fcntl.LOCK_UN)


def _id(name: str) -> int:
    return abs(hash(name)) | 1  # forked processes hash alike


def _region(row: Array) -> Region:
    name, key, offset, byte_size, inode = row.item()
    return Region(name.decode(), key.decode(), offset, byte_size, inode)


def _checked(text: str, what: str) -> bytes:
    if not (text.isprintable() and 0 < len(text.encode()) <= _NAME_BYTES):
        raise InvalidRequest(
            f"a shared memory {what} is 1 to {_NAME_BYTES} bytes of plain text, got {quote(text)}"
        )
    return text.encode()


@contextmanager
def _open(key: str) -> Iterator[tuple[int, os.stat_result]]:
    name = _checked(key, "key").lstrip(b"/")
    if b"/" in name:
        raise InvalidRequest(f"a shared memory key is a name such as '/input', got {quote(key)}")
    try:
        descriptor = os.open(_FOLDER + name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise InvalidRequest(f"{quote(key)} is not shared memory")
            yield descriptor, status
        finally:
            os.close(descriptor)
    except OSError as error:
        message = f"cannot use the shared memory {quote(key)}: {error.strerror}"
        raise InvalidRequest(message) from error
