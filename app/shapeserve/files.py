"""File reads that tell an I/O error from a missing file, and atomic writes."""

import errno
import fcntl
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias

from shapeserve.errors import InvalidRequest, quote


def status(path: Path) -> os.stat_result | None:
    """None if the path is missing. A dangling link raises, since its volume may be unmounted."""
    try:
        return path.stat()
    except ValueError:  # a name that no file can have
        return None
    except OSError as error:
        if _is_absent(path, error):
            return None
        raise


def list_folder(path: Path) -> list[Path]:
    """Empty for a missing or empty folder. Other errors raise, where `glob` would hide them."""
    try:
        return [path / name for name in sorted(os.listdir(path))]
    except OSError as error:
        if _is_absent(path, error):
            return []
        raise


def _is_absent(path: Path, error: OSError) -> bool:
    if error.errno == errno.ENOENT:
        return not os.path.islink(path)
    return error.errno in (errno.ENOTDIR, errno.ENAMETOOLONG)


def cannot_read(error: OSError) -> str:
    """An error message that is safe for clients: it has the file's name but not its path."""
    name = quote(Path(error.filename).name) if isinstance(error.filename, str) else "a file"
    return f"cannot read {name}: {error.strerror}"


def replace_file(path: Path, data: bytes, mode: int = 0o666, *, durable: bool = True) -> None:
    with _replacing(path, mode, durable=durable) as file:
        file.write(data)


@contextmanager
def _replacing(path: Path, mode: int = 0o666, *, durable: bool = True) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def write_output(path: Path, data: bytes) -> None:
    with open_output(path) as file:
        file.write(data)


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Write a user's output file. An existing file keeps its mode; links and pipes are followed."""
    opened: AbstractContextManager[IO[bytes]]
    try:
        if not os.path.exists(path):
            opened = _replacing(path)
        elif path.is_file():
            opened = _replacing(path.resolve(), stat.S_IMODE(path.stat().st_mode))
        else:
            opened = path.open("wb")
        with opened as file:
            yield file
    except OSError as error:
        raise InvalidRequest(f"cannot write {str(path)!r}: {error.strerror}") from error


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(file: IO[bytes], *, shared: bool = False) -> bool:
    """Lock without blocking. The lock dies with its process, so it is also a liveness check."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


# Changes whenever a file does: inode, size, mtime and ctime. None for no file.
Stamp: TypeAlias = tuple[int, int, int, int] | None


def stamp(path: Path) -> Stamp:
    """Raises OSError if an I/O error hides whether the file exists."""
    if (found := status(path)) is None or not stat.S_ISREG(found.st_mode):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def require_unchanged(path: Path, before: Stamp) -> None:
    """Call after reading a file, with its stamp from before."""
    if stamp(path) != before:
        raise OSError(errno.EAGAIN, "it is being changed", str(path))


@lru_cache(maxsize=4096)
def digest(path: Path, found: Stamp) -> str:
    """The SHA-256 of the file that has this stamp."""
    with path.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    require_unchanged(path, found)
    return sha256


def inner_path(name: object) -> str | None:
    """An untrusted name as a relative path, or None if it could escape its folder or is hidden."""
    path = PurePosixPath(name if isinstance(name, str) else "/")
    # This refuses "..", and also protects the state folder, which has a hidden name.
    if path.is_absolute() or not path.parts or any(part.startswith(".") for part in path.parts):
        return None
    return str(path)
