"""Write a prepared copy under a hidden name, and publish it with one rename."""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from shapeserve.engine.saved import GRAPH_FILE, WEIGHTS_FILE, SavedGraph
from shapeserve.errors import InvalidModel
from shapeserve.files import (
    Stamp,
    cannot_read,
    digest,
    inner_path,
    list_folder,
    require_unchanged,
    stamp,
)
from shapeserve.formats.readers import Reader
from shapeserve.serving.cache.keys import fingerprint
from shapeserve.serving.cache.prepared_copy import (
    ANALYSIS_FILE,
    CHUNK_BYTES,
    MANIFEST_FILE,
    ORIGINALS,
    TEXT_GRAPH,
    Manifest,
    PreparedCopy,
    checksum,
    name_for,
    remove,
)

_BYTES_PER_MODEL_BYTE = 3  # the original, the optimised weights, and their packed form
_SPARE_BYTES = 8 << 20  # for the stored state, which may share the disk


class CannotStore(Exception):
    """The cache cannot be written, which says nothing about the model."""


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotStore(error.strerror) from error


class Draft:
    def __init__(self, parent: Path, served_folder: Path) -> None:
        self.folder, self._served_folder = parent / f".{secrets.token_hex(8)}", served_folder
        self._inputs: dict[str, tuple[int, str]] = {}
        self._stamps: dict[Path, Stamp] = {}
        self._checksums: dict[str, int] = {}
        self._graph_files: list[str] = []
        self._mode = 0o755
        self.model_file = ""

    def __enter__(self) -> Self:
        with cache_errors():
            self.folder.mkdir(0o700, parents=True)
            self._lock = (self.folder / MANIFEST_FILE).open("x+b", buffering=0)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="copy")
        self._copying: Future[None] | None = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown()
        self._lock.close()
        is_whole = all(os.path.exists(self.folder / n) for n in (MANIFEST_FILE, *self._checksums))
        remove(self.folder)
        if isinstance(error, InvalidModel | OSError) and not is_whole:
            raise CannotStore("it was deleted meanwhile") from error

    def add_model(self, path: Path, reader: Reader) -> Reader:
        """A reader that copies each file as it is first read, and from then on reads the copy."""
        before, data = stamp(path), reader.read()
        require_unchanged(path, before)
        self.model_file = path.name
        # Hashing and writing take as long as parsing, and need no interpreter.
        self._copying = self._thread.submit(self._add_original, path.name, path, before, [data])
        return _CopyingReader(self, reader, data)

    def add_companion(self, location: str, path: Path) -> Path:
        self.wait_for_model()
        name = str(inner_path(location))
        if f"{ORIGINALS}/{name}" not in self._checksums:
            before = stamp(path)
            with path.open("rb", buffering=0) as file:
                self._add_original(name, path, before, iter(partial(file.read, CHUNK_BYTES), b""))
            require_unchanged(path, before)
        return self.folder / ORIGINALS / name

    def wait_for_model(self) -> None:
        if self._copying is not None:
            self._copying.result()

    def add_inputs(self, stamps: Mapping[Path, Stamp]) -> None:
        """Other files that the copy depends on, as they were when they were read."""
        self.wait_for_model()
        for path, before in stamps.items():
            if path not in self._stamps or self._stamps[path] != before:
                self._add_input(path, before, digest(path, before))

    def start_from(self, copy: PreparedCopy) -> None:
        """Share the originals of a copy that differs only in its resize."""
        self._inputs, self._stamps = dict(copy.manifest.inputs), dict(copy.input_stamps)
        self.model_file = copy.manifest.model_file
        with cache_errors():
            self._mode = stat.S_IMODE(copy.folder.stat().st_mode)
        self._link(copy, [name for name in copy.manifest.checksums if name.startswith(ORIGINALS)])

    def share_graph(self, copy: PreparedCopy) -> None:
        self._link(copy, copy.manifest.checksums.keys() & {GRAPH_FILE, WEIGHTS_FILE})

    def share_text_graph(self, copy: PreparedCopy) -> None:
        self._link(copy, [name for name in copy.manifest.checksums if name.startswith(TEXT_GRAPH)])

    def keep_graph(self) -> None:
        """Call before the saved graph is tried, so that a file which goes after that is missed."""
        names = GRAPH_FILE, WEIGHTS_FILE
        self._graph_files = [name for name in names if os.path.exists(self.folder / name)]

    def drop_graph(self) -> None:
        self._graph_files = []
        with cache_errors():
            for name in (GRAPH_FILE, WEIGHTS_FILE):
                (self.folder / name).unlink(missing_ok=True)

    def publish(
        self, key: str, analysis: bytes, graph: SavedGraph | None, cipher_mode: str | None
    ) -> PreparedCopy:
        with cache_errors():
            (self.folder / ANALYSIS_FILE).write_bytes(analysis)
            text_files = (
                f"{TEXT_GRAPH}/{path.name}" for path in list_folder(self.folder / TEXT_GRAPH)
            )
            for name in {ANALYSIS_FILE, *self._graph_files, *text_files} - self._checksums.keys():
                self._checksums[name] = checksum(self.folder / name)
            originals = (
                self.folder / name for name in self._checksums if name.startswith(ORIGINALS)
            )
            manifest = Manifest(
                fingerprint=fingerprint(),
                nonce=self.folder.name,
                inputs=self._inputs,
                checksums=self._checksums,
                model_file=self.model_file,
                model_bytes=sum(path.stat().st_size for path in originals),
                domains=graph.domains if graph else None,
                cipher_mode=cipher_mode,
            )
            self._lock.write(text := manifest.model_dump_json().encode())
            self.folder.chmod(self._mode)
            os.rename(self.folder, folder := self.folder.with_name(f"{key}-{name_for(text)}"))
            copy = PreparedCopy(folder)
            copy.mark_checked(copy.own_stamps())
        copy.mark_checked(self._stamps)
        copy.input_stamps = self._stamps
        return copy

    def _add_original(self, name: str, path: Path, before: Stamp, chunks: Iterable[bytes]) -> None:
        target, sha, crc = self.folder / ORIGINALS / name, hashlib.sha256(), 0
        with cache_errors():
            needed = _BYTES_PER_MODEL_BYTE * (before[1] if before else 0) + _SPARE_BYTES
            if shutil.disk_usage(self.folder).free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        for chunk in chunks:
            sha.update(chunk)
            crc = zlib.crc32(chunk, crc)
            with cache_errors(), target.open("ab") as file:
                file.write(chunk)
        self._checksums[f"{ORIGINALS}/{name}"] = crc
        self._add_input(path, before, sha.hexdigest())

    def _add_input(self, path: Path, before: Stamp, sha256: str) -> None:
        is_inside = path.is_relative_to(self._served_folder)
        name = path.relative_to(self._served_folder) if is_inside else path
        self._inputs[str(name)], self._stamps[path] = (before[1] if before else 0, sha256), before
        # Nobody may read the copy who cannot read every file that went in.
        if not _is_public(path):
            self._mode = 0o700

    def _link(self, copy: PreparedCopy, names: Iterable[str]) -> None:
        with cache_errors():
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(copy.folder / name, self.folder / name)
                except OSError:  # another file system, or one without links
                    shutil.copyfile(copy.folder / name, self.folder / name)
                self._checksums[name] = copy.manifest.checksums[name]


def _is_public(path: Path) -> bool:
    """By its group's bits too, which shut out that group, or stand for an access list."""
    folders = {*path.absolute().parents, *path.resolve().parents}
    is_reached = all(folder.stat().st_mode & 0o011 == 0o011 for folder in folders)
    return is_reached and path.stat().st_mode & 0o044 == 0o044


class _CopyingReader:
    def __init__(self, draft: Draft, original: Reader, data: bytes) -> None:
        self.name, self.suffix = original.name, original.suffix
        self.companions = original.companions
        self._draft, self._original, self._unread = draft, original, [data]

    def read(self) -> bytes:
        if self._unread:
            return self._unread.pop()
        self._draft.wait_for_model()
        with cache_errors():
            return (self._draft.folder / ORIGINALS / self._draft.model_file).read_bytes()

    def companion(self, location: str) -> Path:
        try:
            return self._draft.add_companion(location, self._original.companion(location))
        except OSError as error:
            raise InvalidModel(cannot_read(error)) from error
