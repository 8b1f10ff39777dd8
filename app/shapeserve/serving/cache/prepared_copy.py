"""One prepared copy: a folder that never changes, named after the hash of its manifest.

It holds the user's files as they were read, the optimised graph with its packed weights, and the
results of the analysis and the probes. Whoever uses it holds a shared lock on the manifest.
"""

import fcntl
import hashlib
import os
import shutil
import weakref
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from shapeserve.engine.saved import WEIGHTS_FILE, SavedGraph
from shapeserve.errors import InvalidModel, quote
from shapeserve.files import Stamp, cannot_read, digest, inner_path, stamp, try_lock
from shapeserve.host import boot_id
from shapeserve.serving.cache.keys import fingerprint, short_hash

MANIFEST_FILE, ANALYSIS_FILE, ORIGINALS = "manifest.json", "analysis.pickle", "originals"
TEXT_GRAPH = "text"  # a folder, for the graph that answers texts
CHUNK_BYTES = 1 << 20


class Damaged(Exception):
    """The folder is not a whole copy that this software made on this kind of CPU."""


class Manifest(BaseModel):
    fingerprint: str
    nonce: str  # so that a new copy never takes the name of a damaged one
    inputs: dict[str, tuple[int, str]]  # sizes and digests, by path from the served folder
    checksums: dict[str, int]  # of its own files
    model_file: str  # among the originals
    model_bytes: int  # with external data
    domains: tuple[str, ...] | None  # of the optimised graph, if there is one
    cipher_mode: str | None


class PreparedCopy:
    def __init__(self, folder: Path) -> None:
        """Raises `Damaged`, or OSError if it cannot be read just now."""
        self.folder = folder
        self.input_stamps: dict[Path, Stamp] = {}  # once `is_made_from` has matched them
        try:
            lock = (folder / MANIFEST_FILE).open("rb", buffering=0)
        except FileNotFoundError:
            raise Damaged from None
        weakref.finalize(self, lock.close)
        fcntl.flock(lock, fcntl.LOCK_SH)
        text = lock.read()
        try:
            self.manifest = Manifest.model_validate_json(text)
        except ValidationError:
            raise Damaged from None
        if not folder.name.endswith(name_for(text)) or self.manifest.fingerprint != fingerprint():
            raise Damaged
        self._as_opened = self._live_stamps()

    def has_changed(self) -> bool:
        """Whether it has been deleted since it was opened, or its mapped weights written to."""
        with suppress(OSError):
            return self._live_stamps() != self._as_opened or self._as_opened[0] is None
        return False

    def _live_stamps(self) -> list[tuple[int, ...] | None]:
        # Without the ctime, which changes when another copy links to the file.
        names = MANIFEST_FILE, WEIGHTS_FILE, f"{TEXT_GRAPH}/{WEIGHTS_FILE}"
        stamps = (stamp(self.folder / name) for name in names)
        return [found and found[:3] for found in stamps]

    @property
    def saved_graph(self) -> SavedGraph | None:
        domains = self.manifest.domains
        return None if domains is None else SavedGraph(self.folder, domains)

    def is_made_from(self, served_folder: Path) -> bool:
        """Whether the user's files still have the content that went in."""
        inputs = {served_folder / name: was for name, was in self.manifest.inputs.items()}
        stamps = {path: stamp(path) for path in inputs}
        if any(now is None or now[1] != inputs[path][0] for path, now in stamps.items()):
            return False
        if not self._is_checked(stamps):
            if any(digest(path, now) != inputs[path][1] for path, now in stamps.items()):
                return False
            self.mark_checked(stamps)
        self.input_stamps = stamps
        return True

    def require_whole(self) -> None:
        stamps = self.own_stamps()
        if not self._is_checked(stamps):
            for name, expected in self.manifest.checksums.items():
                if stamps[self.folder / name] is None or checksum(self.folder / name) != expected:
                    raise Damaged
            self.mark_checked(stamps)

    def own_stamps(self) -> dict[Path, Stamp]:
        return {self.folder / name: stamp(self.folder / name) for name in self.manifest.checksums}

    def mark_checked(self, stamps: Mapping[Path, Stamp]) -> None:
        """Files with these stamps need not be read again."""
        with suppress(OSError):
            self._marker(stamps).touch()

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def _is_checked(self, stamps: Mapping[Path, Stamp]) -> bool:
        return self._marker(stamps).exists()

    def _marker(self, stamps: Mapping[Path, Stamp]) -> Path:
        # Copies are not synced to disk, so a power cut may damage a file and keep its stamp.
        checked = sorted((str(path), found) for path, found in stamps.items())
        return self.folder / f"checked-{short_hash(boot_id(), checked)}"


class CopyReader:
    """The `Reader` of a model's files as they were when it was accepted."""

    def __init__(self, copy: PreparedCopy, *, is_named: bool) -> None:
        self._copy, self._path = copy, copy.folder / ORIGINALS / copy.manifest.model_file
        self.name = quote(self._path.name) if is_named else None
        self.suffix = self._path.suffix.lower()
        self.companions: dict[Path, Stamp] = {}

    def read(self) -> bytes:
        try:
            self._copy.require_whole()
            return self._path.read_bytes()
        except Damaged:
            raise InvalidModel(
                "the model's copy in the cache is damaged", hint="restart the server to rebuild it"
            ) from None
        except OSError as error:
            raise InvalidModel(cannot_read(error)) from error

    def companion(self, location: str) -> Path:
        return self._path.parent / str(inner_path(location))


def name_for(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:16]


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value


def is_in_use(folder: Path) -> bool:
    with suppress(OSError), (folder / MANIFEST_FILE).open("r+b") as lock:
        return not try_lock(lock)
    return False


def remove(folder: Path) -> None:
    """Those who have its weights mapped keep them."""
    with suppress(OSError):
        (folder / MANIFEST_FILE).unlink()  # first, so that nobody opens what is left
    shutil.rmtree(folder, ignore_errors=True)
