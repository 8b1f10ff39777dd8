"""Find the models in a listing, before any of them is downloaded.

The listing is laid out as empty files, and `Folder` scans those. So a bucket has the layouts of a
local folder, and they are defined in one place.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from shapeserve.errors import InvalidModel, InvalidSettings, quote
from shapeserve.formats.operators import entry_names, is_description
from shapeserve.serving.sources.filesystem import MODEL_SUFFIXES, Folder, is_version, own_folders
from shapeserve.serving.sources.remote.address import safe_name
from shapeserve.serving.sources.remote.blobs import MAX_SMALL_BYTES, Blobs, blob_name
from shapeserve.serving.sources.remote.mirror import Layout, SourceError
from shapeserve.serving.sources.remote.services.base import Listing, RemoteFile, Service
from shapeserve.serving.sources.remote.services.bucket import Denied
from shapeserve.serving.sources.source import ModelFiles, UserFile
from shapeserve.serving.sources.triton.config import CONFIG_FILE
from shapeserve.serving.sources.triton.reading import read_file
from shapeserve.tasks.text.files import MODULE_WEIGHTS

_MAX_MODELS = 10_000
_MAX_DEPTH = 6
_MAX_SNIFFED_FILES = 256
_SNIFFED_BYTES = 1 << 16
_DESCRIBING = re.compile(
    r"(config|tokenizer|tokenizer_config|special_tokens_map|(pre)?processor_config|modules"
    r"|config_sentence_transformers|sentence_[\w-]+_config)\.json"
)
_MODULE = re.compile(r"\d+_\w+")  # a folder of sentence-transformers, such as 1_Pooling


class Layouts:
    """Remembers its last answer, since most polls find the same files."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._last: tuple[Listing, dict[str, Layout], list[str]] | None = None
        self._sniffed: dict[str, bool] = {}  # by blob name

    def find(
        self, listing: Listing, blobs: Blobs, known: Collection[str]
    ) -> tuple[dict[str, Layout], list[str]]:
        """By id, and any notices. `known` are the names of the models that have a copy."""
        if self._last is None or self._last[0] != listing:
            self._last = listing, *self._scan(listing, blobs, known)
        return self._last[1:]

    def _scan(
        self, listing: Listing, blobs: Blobs, known: Collection[str]
    ) -> tuple[dict[str, Layout], list[str]]:
        files = {name: file for name, file in listing.files.items() if safe_name(name)}
        wanted = [files[listing.lone]] if listing.lone else _candidates(files)
        describing = _describing_by_folder(files)
        with tempfile.TemporaryDirectory(dir=blobs.folder) as scratch:
            root = Path(scratch, self._service.address.name)
            root.mkdir()
            notices = self._lay_out(root, wanted, blobs, known)
            folder = Folder(root / (listing.lone or ""), None)
            found = folder.scan(patient=False)
            if len(found) > _MAX_MODELS:
                raise SourceError(f"it has more than {_MAX_MODELS:,} models")
            layouts = {
                id: _layout(model, root, describing, listing.hub_names)
                for id, model in found.items()
            }
            # An ID.toml with no model may be for an upload, so that notice is left to the server.
            return layouts, [*notices, *folder.notices(found)]

    def _lay_out(
        self, root: Path, files: list[RemoteFile], blobs: Blobs, known: Collection[str]
    ) -> list[str]:
        """Only a config.pbtxt and an operator description need their content."""
        unknown = [f for f in files if _is_json(f.name) and f.name not in known]
        self._sniffed = {
            name: self._sniffed[name] if name in self._sniffed else self._is_description(file)
            for file in unknown[:_MAX_SNIFFED_FILES]
            for name in [blob_name(file)]
        }
        for file in files:
            path, blob = root / file.name, None
            is_model = _is_json(file.name) and (
                file.name in known or self._sniffed.get(blob_name(file))
            )
            if is_model or path.name == CONFIG_FILE:
                blob = blobs.folder / blobs.fetch(file, MAX_SMALL_BYTES).name
            if blob and is_model and file.name in known:
                _require_description(file.name, blob)
            # A bucket may have both `a` and `a/b`, and a folder cannot.
            with suppress(FileExistsError, NotADirectoryError):
                path.parent.mkdir(parents=True, exist_ok=True)
                if blob:
                    path.symlink_to(blob)
                else:
                    path.touch()
        if len(unknown) > _MAX_SNIFFED_FILES:
            return [f"only the first {_MAX_SNIFFED_FILES} JSON files are examined for operators"]
        return []

    def _is_description(self, file: RemoteFile) -> bool:
        if file.size == 0 or (file.size or 0) > MAX_SMALL_BYTES:
            return False
        start = b""
        # A JSON file that is closed to us may be anything.
        with suppress(Denied), closing(self._service.read(file, 0)) as chunks:
            while len(start) < _SNIFFED_BYTES and (chunk := next(chunks, None)) is not None:
                start += chunk
        return is_description(start)


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _require_description(name: str, blob: Path) -> None:
    """Its ids come from its content, so a damaged one would look like their removal."""
    try:
        entry_names(blob.read_bytes(), quote(name))
    except InvalidModel as error:
        raise SourceError(str(error)) from error


def _candidates(files: dict[str, RemoteFile]) -> list[RemoteFile]:
    """Those whose names `Folder` might take. A training set has many others."""
    wanted = []
    for name, file in files.items():
        path = PurePosixPath(name)
        parts, suffix = path.parts, path.suffix.lower()
        if len(parts) > _MAX_DEPTH or _DESCRIBING.fullmatch(path.name):
            continue
        is_settings = len(parts) <= 2 and (suffix == ".toml" or path.name == CONFIG_FILE)
        is_model = suffix in MODEL_SUFFIXES and (len(parts) == 1 or path.stem == "model")
        # A config.pbtxt may give the model's file any name.
        may_be_named = suffix != ".json" and (
            f"{parts[0]}/{CONFIG_FILE}" in files
            or (CONFIG_FILE in files and (len(parts) == 1 or is_version(parts[0])))
        )
        if is_settings or is_model or may_be_named:
            wanted.append(file)
    return wanted


def _describing_by_folder(names: Collection[str]) -> dict[PurePosixPath, list[str]]:
    found = defaultdict(list)
    for name in names:
        parent, _, own = name.rpartition("/")
        if _DESCRIBING.fullmatch(own) or (own == MODULE_WEIGHTS and parent.endswith("_Dense")):
            folder = PurePosixPath(name).parent
            found[folder].append(name)
            if _MODULE.fullmatch(folder.name):
                found[folder.parent].append(name)
    return dict(found)


def _layout(
    model: ModelFiles,
    root: Path,
    describing: dict[PurePosixPath, list[str]],
    hub_names: tuple[str, ...],
) -> Layout:
    if model.unreadable:
        raise SourceError(model.unreadable)

    def name(file: UserFile) -> str:
        return file.path.relative_to(root).as_posix()

    versions = _on_offer(model)
    beside = {
        described
        for file in versions.values()
        for folder in own_folders(PurePosixPath(name(file)).parent)
        for described in describing.get(folder, ())
    }
    return Layout(
        versions={number: name(file) for number, file in versions.items()},
        entry=next((file.entry for file in versions.values()), None),
        config=name(model.config) if model.config else None,
        triton=name(model.triton) if model.triton else None,
        folder=model.folder.relative_to(root).as_posix() if model.folder else None,
        alias=model.alias,
        shadowed=model.shadowed,
        described_by=tuple(sorted(beside)),
        hub_names=hub_names,
    )


def _on_offer(model: ModelFiles) -> dict[int, UserFile]:
    """Those that a version policy shows, and those that it shows once the newest is deleted."""
    versions = dict(model.versions)
    if model.triton is None:
        return versions
    try:
        choose = read_file(model.triton).choose_versions
    except InvalidSettings:  # the model's plan reports it
        return {}
    shown = choose(versions)
    reserve = choose(versions.keys() - {max(shown, default=0)})
    return {number: versions[number] for number in sorted({*shown, *reserve})} or versions
