"""Download what one model needs, and check that it is whole. Its files name each other."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from shapeserve.errors import InvalidModel, InvalidSettings, ShapeserveError, quote
from shapeserve.files import inner_path, stamp
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import FileReader
from shapeserve.serving.config.model_settings import read_settings
from shapeserve.serving.sources.remote.address import safe_name
from shapeserve.serving.sources.remote.blobs import MAX_MODEL_BYTES, MAX_SMALL_BYTES, Blobs
from shapeserve.serving.sources.remote.mirror import Blob, Copy, Layout, SourceError
from shapeserve.serving.sources.remote.services.base import RemoteFile
from shapeserve.serving.sources.source import UserFile
from shapeserve.serving.sources.triton.reading import read_file
from shapeserve.text import read_text

_MAX_FILES = 10_000
_LARGE_BYTES = 32 << 20
_parsing_large = threading.Lock()  # a parsed graph takes twice its size in memory

Find = Callable[[str], RemoteFile | None]


def make_copy(layout: Layout, find: Find, blobs: Blobs, keys: tuple[bytes, ...]) -> Copy:
    """Raises if a download fails. What is wrong with a file's content is among the `faults`."""
    files, faults = _Files(find, blobs), {}
    checks: dict[str, Callable[[str], None]] = {
        name: lambda name: _fetch_model(files, name, layout.entry, keys)
        for name in layout.versions.values()
    }
    if layout.config:
        checks[layout.config] = lambda name: _fetch_settings(files, name)
    if layout.triton:
        checks[layout.triton] = lambda name: _fetch_triton_config(files, name)
    for name, check in checks.items():
        try:
            check(name)
        except SourceError:
            raise
        except ShapeserveError as error:
            faults[name] = files.with_own_names(str(error))
    for name in layout.described_by:
        files.fetch(name, MAX_SMALL_BYTES)
    data = {graph: sorted(names) for graph, names in files.data.items()}
    return Copy(layout=layout, files=files.blobs, data=data, faults=faults, made_at=time.time())


class _Files:
    def __init__(self, find: Find, store: Blobs) -> None:
        self._find, self._store = find, store
        self.blobs: dict[str, Blob | None] = {}
        self.data: dict[str, set[str]] = {}

    def fetch(self, name: str, max_bytes: int) -> Path | None:
        if name not in self.blobs:
            if len(self.blobs) == _MAX_FILES:
                raise SourceError(f"the model has more than {_MAX_FILES:,} files")
            file = self._find(name)
            self.blobs[name] = self._store.fetch(file, max_bytes) if file else None
        return self._store.folder / blob.name if (blob := self.blobs[name]) else None

    def require(self, name: str, max_bytes: int) -> Path:
        if (path := self.fetch(name, max_bytes)) is None:
            raise InvalidModel(f"{quote(name)} is missing")
        return path

    def with_own_names(self, message: str) -> str:
        for name, blob in self.blobs.items():
            message = message.replace(blob.name, name) if blob else message
        return message


class _FetchingReader(FileReader):
    """Downloads external data as the parser asks for it, whatever the model's format."""

    def __init__(self, files: _Files, name: str) -> None:
        self.path = files.require(name, MAX_MODEL_BYTES)
        super().__init__(self.path, alone=True)
        self._files, self._own_name = files, name
        self.suffix = PurePosixPath(name).suffix.lower()

    def companion(self, location: str) -> Path:
        name = _beside(self._own_name, location)
        self._files.data.setdefault(self._own_name, set()).add(name)
        return self._files.require(name, MAX_MODEL_BYTES)


def _fetch_model(files: _Files, name: str, entry: str | None, keys: tuple[bytes, ...]) -> None:
    reader = _FetchingReader(files, name)
    with _parsing_large if reader.path.stat().st_size > _LARGE_BYTES else nullcontext():
        # This field comes last, and a file that ends just before it still parses.
        if not ModelFile(reader, keys, entry=entry).read().model.opset_import:
            raise InvalidModel("it names no opset, so it is cut short")


def _fetch_settings(files: _Files, name: str) -> None:
    path = files.require(name, MAX_SMALL_BYTES)
    labels = read_settings(path).labels
    for given in labels.values() if isinstance(labels, dict) else [labels]:
        if isinstance(given, str):
            _fetch_labels(files, _beside(name, Path(given).relative_to(path.parent).as_posix()))


def _fetch_triton_config(files: _Files, name: str) -> None:
    path = files.require(name, MAX_SMALL_BYTES)
    config = read_file(UserFile(path, stamp(path)))
    for given in config.label_files.values():
        _fetch_labels(files, _beside(name, given))
    for state in config.sequences.state.values() if config.sequences else ():
        if state.file:
            files.require(_beside(name, state.file.as_posix()), MAX_MODEL_BYTES)


def _fetch_labels(files: _Files, name: str) -> None:
    if not read_text(files.require(name, MAX_SMALL_BYTES), MAX_SMALL_BYTES).strip():
        raise InvalidSettings(f"{quote(name)} is empty")


def _beside(name: str, location: str) -> str:
    relative = inner_path(location)
    if found := relative and safe_name(str(PurePosixPath(name).parent / relative)):
        return found
    raise InvalidModel(f"{quote(location)} is hidden or lies outside the model's folder")
