"""The local copy of one source, which any number of workers and servers may share.

    manifest.json  which snapshot each model has; replacing it switches the models
    problem.json   why the last check failed, if it did
    blobs/         one file for each version of an object
    snapshots/     one folder of links to blobs for each version of a model, never changed

A load reads only one snapshot, so it cannot mix one graph with another's external data.
"""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from shapeserve.errors import InvalidSettings
from shapeserve.files import list_folder, replace_file, stamp
from shapeserve.serving.sources.remote.address import MIRROR_NAME, MIRRORS, Address
from shapeserve.serving.sources.source import ModelFiles, UserFile

_UNUSED_SECONDS = 7 * 86_400


class SourceError(InvalidSettings):
    """A source cannot be fetched. The message names no secret and no local path."""


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Layout(_Stored):
    """One id's `ModelFiles`, as names inside the source."""

    versions: dict[int, str] = {}
    entry: str | None = None
    config: str | None = None
    triton: str | None = None
    folder: str | None = None
    alias: str | None = None
    shadowed: tuple[str, ...] = ()
    described_by: tuple[str, ...] = ()  # config.json, tokenizer.json and the like
    hub_names: tuple[str, ...] = ()


class Blob(_Stored):
    name: str
    size: int


class Copy(_Stored):
    """One id's files, as they were at one time."""

    layout: Layout
    files: dict[str, Blob | None]  # None for one that is needed, and was not there
    data: dict[str, list[str]]  # the external data of each graph
    faults: dict[str, str]  # why a file is of no use, by its name
    made_at: float

    @property
    def blobs(self) -> dict[str, Blob]:
        return {name: blob for name, blob in self.files.items() if blob}

    @property
    def snapshot(self) -> str:
        names = sorted((name, blob.name) for name, blob in self.blobs.items())
        return hashlib.sha256(repr(names).encode()).hexdigest()[:32]


class Manifest(_Stored):
    lone: str | None = None  # the model's file, unless the source is a folder
    copies: dict[str, Copy] = {}  # by id
    held: dict[str, Copy] = {}  # newer ones, which are not fit to replace those
    failures: dict[str, str] = {}  # by id, why it has no copy
    notices: tuple[str, ...] = ()


class _Problem(_Stored):
    message: str
    time: float


class Mirror:
    def __init__(self, address: Address, cache: Path) -> None:
        self.address, self.cache = address, cache.absolute()
        self.folder = address.mirror_in(self.cache)
        self.blobs, self.snapshots = self.folder / "blobs", self.folder / "snapshots"
        self.manifest_file = self.folder / "manifest.json"
        # Servers watch `folder` for file events, and opening the lock is one.
        self.lock_file = self.folder / "locks/download"
        self._problem_file = self.folder / "problem.json"

    def make(self) -> None:
        """Raises unless a download can be written here."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the source may be private
            for folder in (self.blobs, self.snapshots, self.lock_file.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.blobs, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            raise cannot_store(error.strerror) from error

    def read(self) -> Manifest | None:
        """None if there is no copy, or only one that is damaged or of another release."""
        try:
            return Manifest.model_validate_json(self.manifest_file.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, manifest: Manifest) -> None:
        replace_file(self.manifest_file, manifest.model_dump_json().encode())

    def is_intact(self, copy: Copy) -> bool:
        root = self.snapshots / copy.snapshot
        try:
            return all((root / n).stat().st_size == blob.size for n, blob in copy.blobs.items())
        except OSError:
            return False

    def model_files(self, copy: Copy) -> ModelFiles:
        root, layout = self.snapshots / copy.snapshot, copy.layout

        def file(name: str, entry: str | None = None) -> UserFile:
            return UserFile(root / name, stamp(root / name), entry)

        return ModelFiles(
            versions=tuple((n, file(name, layout.entry)) for n, name in layout.versions.items()),
            config=file(layout.config) if layout.config else None,
            shadowed=layout.shadowed,
            folder=root / layout.folder if layout.folder else None,
            triton=file(layout.triton) if layout.triton else None,
            alias=layout.alias,
            has_remote_config=True,
            hub_names=layout.hub_names,
        )

    def problem(self, since: float) -> str | None:
        """Why the last check failed. One from before `since` may have been mended."""
        with suppress(OSError, ValidationError):
            problem = _Problem.model_validate_json(self._problem_file.read_bytes())
            return problem.message if problem.time >= since else None
        return None

    def report(self, message: str | None, since: float) -> None:
        """Writes only a change, since each write makes the servers scan."""
        with suppress(OSError):
            if message is None:
                self._problem_file.unlink(missing_ok=True)
            elif message != self.problem(since):
                problem = _Problem(message=message, time=time.time())
                replace_file(self._problem_file, problem.model_dump_json().encode(), durable=False)

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)


def delete_unused(cache: Path) -> None:
    """Delete the mirrors that no server has marked for a week. Others may share the cache."""
    with suppress(OSError):
        for folder in list_folder(cache / MIRRORS):
            is_ours = MIRROR_NAME.fullmatch(folder.name) and (folder / "blobs").is_dir()
            if is_ours and time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def cannot_store(reason: str | None) -> SourceError:
    return SourceError(
        f"cannot write to the cache folder: {reason}",
        hint="give --cache-dir (SHAPESERVE_CACHE_DIR) a writable folder with enough room",
    )
