"""Read a model's bytes from a file or a buffer, repeatably, so no parsed copy need be kept."""

import mmap
import os
import stat
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, TypeAlias

from shapeserve.errors import InvalidModel, InvalidState, quote
from shapeserve.files import Stamp, cannot_read, inner_path, stamp
from shapeserve.formats.foreign import LFS_POINTER

PathOrBytes: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | mmap.mmap

_READ_BYTES = 1 << 30


class Reader(Protocol):
    name: str | None  # for messages; None if the user did not name the file
    suffix: str
    companions: dict[Path, Stamp]  # external files, each as it was when first requested

    def read(self) -> bytes: ...

    def companion(self, location: str) -> Path:
        """The path of a file that the model refers to. Raises if it is not allowed."""


def _no_companions(location: str) -> InvalidModel:
    return InvalidModel(
        f"the model keeps weights in external data ({quote(location)})",
        hint="upload its folder as a zip or tar archive, or load it by its path; or merge the "
        "two: `shapeserve export model.onnx -o merged.onnx`",
    )


def _overwritten(name: str) -> InvalidState:
    return InvalidState(f"{name} was overwritten after it was opened; load it again")


def require_not_overwritten(reader: Reader) -> None:
    """Of its external files. One that was deleted or replaced lives on for those who map it."""
    for path, before in reader.companions.items():
        if before and (now := stamp(path)) and now[0] == before[0] and now != before:
            raise _overwritten(quote(path.name))


def open_reader(source: PathOrBytes) -> Reader:
    if isinstance(source, str | os.PathLike):
        return FileReader(Path(source))
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        return BufferReader(source)
    raise InvalidModel(f"a model is a path, bytes or an mmap, got {type(source).__name__}")


class BufferReader:
    name: str | None = None
    suffix = ""

    def __init__(self, buffer: bytes | bytearray | memoryview | mmap.mmap) -> None:
        self.companions: dict[Path, Stamp] = {}
        try:
            self._data = bytes(buffer)
        except ValueError as error:
            raise InvalidModel(f"cannot read the buffer: {error}") from error

    def read(self) -> bytes:
        return self._data

    def companion(self, location: str) -> Path:
        raise _no_companions(location)


class FileReader:
    """Holds the file open, so that it can be replaced or deleted while the model is loaded."""

    def __init__(
        self, path: Path, *, alone: bool = False, beside: Mapping[str, Path] | None = None
    ) -> None:
        """An `alone` file, such as an upload, may refer only to the files listed in `beside`."""
        self._beside = beside or {}
        self._folder = None if alone else path.absolute().parent
        self.suffix = path.suffix.lower()
        self.companions: dict[Path, Stamp] = {}
        self._name = quote(path.name)  # messages may reach clients, so they name no folder
        self.name = None if alone else self._name
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise InvalidModel(f"cannot open {self._name}: {reason}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)
        self._checksum: int | None = None
        if not stat.S_ISREG(self._opened.st_mode):
            raise InvalidModel(f"{self._name} is not a file")

    def read(self) -> bytes:
        size = self._opened.st_size
        try:
            data = b"".join(
                os.pread(self._descriptor, min(_READ_BYTES, size - start), start)
                for start in range(0, size, _READ_BYTES)
            )
            now = os.fstat(self._descriptor)
        except OSError as error:
            raise InvalidModel(f"cannot read {self._name}: {error.strerror}") from error
        # A copy may keep the size and the time, and a rename changes the ctime.
        if self._checksum is None or now.st_ctime_ns != self._opened.st_ctime_ns:
            checksum = zlib.crc32(data)
            if self._checksum not in (None, checksum):
                raise _overwritten(self._name)
            self._checksum = checksum
        if (now.st_size, now.st_mtime_ns) != (size, self._opened.st_mtime_ns):
            raise _overwritten(self._name)
        return data

    def companion(self, location: str) -> Path:
        if self._folder is None and not self._beside:
            raise _no_companions(location)
        if (relative := inner_path(location)) is None:
            raise InvalidModel(
                f"external data {quote(location)} is hidden or lies outside the model's folder"
            )
        path = self._folder / relative if self._folder else self._beside.get(relative)
        try:
            now = stamp(path) if path else None
            if path and self.companions.setdefault(path, now) != now:
                raise _overwritten(quote(location))
            if path is None or now is None:
                raise InvalidModel(f"external data {quote(location)} is not in the model's folder")
            with path.open("rb") as file:
                start = file.read(len(LFS_POINTER))
        except OSError as error:
            raise InvalidModel(cannot_read(error)) from error
        if start == LFS_POINTER:
            raise InvalidModel(
                f"external data {quote(location)} is a Git LFS pointer",
                hint="run `git lfs pull` to get the weights",
            )
        return path.absolute()
