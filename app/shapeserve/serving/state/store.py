"""The state folder: atomic, durable writes under a lock that any number of processes share."""

import asyncio
import errno
import fcntl
import json
import logging
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from shapeserve.errors import Overloaded, StorageFailed, explain
from shapeserve.files import cannot_read, list_folder, replace_file, status, sync_folder, try_lock
from shapeserve.serving.state.schema import FORMAT, State
from shapeserve.text import decode

log = logging.getLogger(__name__)

STATE_FILE = "state.json"
KEY_FILE = "admin.key"
_IDENTITY_FILE = "identity"
_PENDING = ".pending"
_LOCK_POLL_SECONDS = 0.01
_WRITE_BYTES = 1 << 20
_RESERVE_FILE, _RESERVE_BYTES = "reserve", 256 << 10
_FULL = (errno.ENOSPC, errno.EDQUOT)
# These may pass, so they are no reason to give up on the folder.
_PASSING = (*_FULL, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)


class Store:
    """Makes nothing on disk until something is stored."""

    def __init__(self, folder: Path, *, stand_in: bool = True) -> None:
        """If `folder` is read-only, changes go to a temporary `stand_in`, or else are refused."""
        self.persistent = _is_writable(folder)
        self.folder = folder.absolute()
        if stand_in and not self.persistent:
            self.folder = self._stand_in(self.folder)
        self._last_read: tuple[bytes, State] | None = None
        self._above = _nearest(self.folder.parent)

    def file(self, name: str) -> Path:
        return self.folder / "files" / name

    def report_folder(self, name: str) -> Path:
        return self.folder / "shadows" / name

    def read(self) -> State:
        with read_errors():
            # The folder first, which raises if it is a link to nothing.
            if not (status(self.folder) and status(self.folder / STATE_FILE)):
                self._above.stat()
                if self._last_read is None:
                    return State()
                raise StorageFailed(
                    f"{STATE_FILE} is gone from the state folder",
                    hint="put it back, or restart to serve without the stored changes",
                )
            text = (self.folder / STATE_FILE).read_bytes()
        if (last := self._last_read) is None or last[0] != text:
            last = self._last_read = text, _parse(text)
        return last[1]

    @asynccontextmanager
    async def locked(self, wait_seconds: float) -> AsyncIterator[None]:
        with self._open_lock() as lock:
            try:
                async with asyncio.timeout(wait_seconds):
                    while not try_lock(lock):
                        await asyncio.sleep(_LOCK_POLL_SECONDS)
            except TimeoutError:
                raise Overloaded("other changes are still being made; try again") from None
            yield

    def write(self, state: State) -> None:
        """Call with the lock held. Deletes the files that only the previous state needed."""
        dropped = self.read().files() - state.files()
        text = state.model_dump_json(indent=1).encode()
        self.reserve_space()
        with storage_errors():
            try:
                replace_file(self.folder / STATE_FILE, text)
            except OSError as error:
                if error.errno not in _FULL:
                    raise
                (self.folder / _RESERVE_FILE).unlink(missing_ok=True)
                replace_file(self.folder / STATE_FILE, text)
        with suppress(OSError):
            for name in dropped:
                _delete(self.file(name))
            self._sweep(state)

    def reserve_space(self) -> None:
        """Keep room to write the state, or a full disk would refuse the deletes that free it."""
        with suppress(OSError), (self.folder / _RESERVE_FILE).open("ab", buffering=0) as file:
            state = status(self.folder / STATE_FILE)
            wanted = _RESERVE_BYTES + (2 * state.st_size if state else 0)
            file.write(os.urandom(max(wanted - file.tell(), 0)))  # which no file system compresses

    @contextmanager
    def new_file(self) -> Iterator[BinaryIO]:
        with self._new_path() as path:
            with storage_errors():
                file = path.open("xb", buffering=0)
            with file:
                yield file

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        with self._new_path() as path:
            with storage_errors():
                path.mkdir()
            yield path

    @contextmanager
    def _new_path(self) -> Iterator[Path]:
        """For a model. What is made there is deleted again unless the state names it by the end."""
        path = self.file(f"{secrets.token_hex(16)}.model")
        marker = path.with_suffix(_PENDING)
        with storage_errors():
            self.make_folder()
            self.reserve_space()
            path.parent.mkdir(exist_ok=True)
            claim = marker.open("xb")
        with claim:
            fcntl.flock(claim, fcntl.LOCK_EX)
            try:
                yield path
            finally:
                with suppress(OSError, StorageFailed):
                    self._settle(marker, self.read())  # or else the next write sweeps it

    def make_folder(self) -> None:
        if not self.folder.is_dir():
            self.read()  # raises if it is only away, and a new one would be in its way
            self.folder.mkdir(parents=True, exist_ok=True)
            sync_folder(self.folder.parent)

    def admin_key(self) -> tuple[str, Path]:
        """The generated admin key, which is made once and shared by every server on this folder."""
        return self._made_once(KEY_FILE, mode=0o600), self.folder / KEY_FILE

    def identity(self) -> str:
        """Servers that get the same answer really share the folder, whatever its path."""
        return self._made_once(_IDENTITY_FILE, mode=0o666)

    def _made_once(self, name: str, mode: int) -> str:
        path = self.folder / name
        with storage_errors():
            if status(path) is None:
                with self._open_lock() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    if status(path) is None:
                        replace_file(path, secrets.token_urlsafe(32).encode() + b"\n", mode=mode)
            token = decode(path.read_bytes(), name, StorageFailed).strip()
        if not token:
            raise StorageFailed(f"{name} in the state folder is empty; delete it")
        return token

    def _settle(self, marker: Path, state: State) -> None:
        path = marker.with_suffix(".model")
        if path.name not in state.files():
            _delete(path)
        marker.unlink(missing_ok=True)

    def _sweep(self, state: State) -> None:
        """Clear away what dead processes left; nobody holds the lock on such an upload's marker."""
        for draft in self.folder.glob(".*.draft"):
            draft.unlink()
        for marker in self.file("").glob(f"*{_PENDING}"):
            with marker.open("ab") as claim:
                if marker.with_suffix(".model").exists() and try_lock(claim):
                    self._settle(marker, state)
        for folder in list_folder(self.report_folder("")):
            if folder.name not in state.reports():
                _delete(folder)

    def _open_lock(self) -> BinaryIO:
        with storage_errors():
            self.make_folder()
            return (self.folder / "lock").open("ab")

    def _stand_in(self, folder: Path) -> Path:
        """A temporary folder that starts from whatever the read-only one holds."""
        with read_errors():
            names = [name for name in (STATE_FILE, KEY_FILE) if status(folder / name)]
            files = list_folder(folder / "files")
        with storage_errors():
            stand_in = Path(tempfile.mkdtemp(prefix="shapeserve-"))
            weakref.finalize(self, _remove_if_owner, stand_in, os.getpid())
            for name in names:
                shutil.copy(folder / name, stand_in)
            (stand_in / "files").mkdir()
            for file in files:
                if file.suffix == ".model":
                    (stand_in / "files" / file.name).symlink_to(file)
        log.warning("%s is read-only: changes last until this server stops (--state-dir)", folder)
        return stand_in


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(
            f"cannot write to the state folder: {error.strerror}", hint="nothing was changed"
        ) from error


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(cannot_read(error)) from error


def _parse(text: bytes) -> State:
    damaged = f"{STATE_FILE} in the state folder is corrupt"
    remedy = "restore it, or move it away to start without the stored changes"
    try:
        document = json.loads(text)
        written = document["format"]
        if written > FORMAT:
            raise StorageFailed(
                f"{STATE_FILE} has format {written}, from a newer Shapeserve; this one reads "
                f"up to format {FORMAT}",
                hint="upgrade, or use another --state-dir",
            )
        return State.model_validate(document)
    except ValidationError as error:
        raise StorageFailed(f"{damaged}: {explain(error)}", hint=remedy) from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise StorageFailed(damaged, hint=remedy) from error


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _nearest(path: Path) -> Path:
    return next(p for p in (path, *path.parents) if os.path.exists(p))


def _is_writable(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=_nearest(folder.absolute())):
            return True
    except OSError as error:
        return error.errno in _PASSING


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


async def write_whole(content: bytes, file: BinaryIO) -> None:
    await asyncio.to_thread(lambda: _write(file, bytearray(content), last=True))


async def write_chunks(chunks: AsyncIterator[bytes], file: BinaryIO) -> None:
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(_write, file, pending)
    await asyncio.to_thread(_write, file, pending, last=True)


def _write(file: BinaryIO, pending: bytearray, *, last: bool = False) -> None:
    with storage_errors():
        while pending:
            del pending[: file.write(pending)]
        if last:
            os.fsync(file.fileno())
            sync_folder(Path(file.name).parent)
