"""Which process has which sequence, among all the servers that share a state folder.

Each keeps a locked file in `holders/`. Its claim to a sequence is a symbolic link to that file,
since a link is made whole or not at all, on NFS too, and needs no space. An empty file in
`wanted/` asks a claim's holder to give it up.
"""

import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shapeserve.files import list_folder, status, try_lock
from shapeserve.serving.state.store import Store


class ClaimFiles:
    """Call its methods on one thread. It writes nothing until the first `take`."""

    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.folder / "sequences"
        self._claims, self._holders, self._wanted = (
            self._folder / name for name in ("claims", "holders", "wanted")
        )
        self._own: tuple[Path, BinaryIO] | None = None
        self._held: set[str] = set()
        self._lost: set[str] = set()
        self._asked: set[str] = set()

    @property
    def has_joined(self) -> bool:
        return self._own is not None

    @property
    def has_any(self) -> bool:
        return bool(self._held or self._lost)

    def take(self, name: str) -> bool:
        """If another process has it, this asks for it, and must be called again."""
        holder = self._own_file() or self._join()
        if name not in self._held and not self._link(name, holder):
            if not _is_locked(claim := self._claims / name) and os.path.lexists(claim):
                with self._locked():
                    self._clear()
            if not self._link(name, holder):
                self._asked.add(name)
                (self._wanted / name).touch()
                return False
        self._held.add(name)
        self._stop_asking(name)
        return True

    def release(self, name: str) -> None:
        self._stop_asking(name)
        if self._own_file() and name in self._held:
            (self._claims / name).unlink(missing_ok=True)
            self._held.remove(name)

    def to_give_up(self) -> set[str]:
        self._own_file()
        wanted = self._held & {path.name for path in list_folder(self._wanted)}
        for name in wanted:  # in case whoever asked has died
            (self._wanted / name).unlink(missing_ok=True)
        return self._lost | wanted

    def close(self) -> None:
        for name in [*self._held]:
            self.release(name)
        if self._own is not None:
            (path, file), self._own = self._own, None
            with file:
                path.unlink(missing_ok=True)

    def _stop_asking(self, name: str) -> None:
        self._lost.discard(name)
        if name in self._asked:
            self._asked.remove(name)
            (self._wanted / name).unlink(missing_ok=True)

    def _own_file(self) -> Path | None:
        """It is gone if the folder was replaced, or if another server took this one for dead."""
        if self._own is not None and status(self._own[0]) is None:
            self._own[1].close()
            self._own, self._lost, self._held = None, self._lost | self._held, set()
        return self._own[0] if self._own else None

    def _link(self, name: str, holder: Path) -> bool:
        try:
            os.symlink(f"../{self._holders.name}/{holder.name}", self._claims / name)
        except FileExistsError:
            return False
        return True

    def _join(self) -> Path:
        self._store.make_folder()
        for folder in self._claims, self._holders, self._wanted:
            folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not all(map(_is_locked, list_folder(self._holders))):
                self._clear()
            for request in list_folder(self._wanted):  # whoever still waits asks again
                request.unlink(missing_ok=True)
            path = self._holders / secrets.token_hex(8)
            self._own = path, path.open("xb")
            fcntl.flock(self._own[1], fcntl.LOCK_EX)
        return path

    def _clear(self) -> None:
        """Delete what dead processes left."""
        for holder in list_folder(self._holders):
            if not _is_locked(holder):
                holder.unlink(missing_ok=True)
        living = {holder.name for holder in list_folder(self._holders)}
        for claim in list_folder(self._claims):
            with suppress(FileNotFoundError):
                # A copy of the folder may have files in place of the links.
                if not stat.S_ISLNK(claim.lstat().st_mode) or claim.readlink().name not in living:
                    claim.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """To join or to clear, or one process might delete what another has just made."""
        with (self._folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not try_lock(file, shared=True)
    return False
