"""Find the models in the user's folder, and notice when they change.

Each scan lists the whole folder; `events.py` decides when. What cannot be read is marked so, and
never left out.
"""

import errno
import os
import stat
import time
from collections.abc import Container
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePath
from typing import TypeVar

from shapeserve.errors import InvalidModel, InvalidSettings, listing, quote
from shapeserve.files import cannot_read, list_folder, stamp, status
from shapeserve.formats.operators import entry_names, is_description
from shapeserve.serving.sources.source import ModelFiles, UserFile
from shapeserve.serving.sources.triton.config import CONFIG_FILE, MODEL_FILE
from shapeserve.serving.sources.triton.reading import read_file
from shapeserve.serving.state.schema import FOLDER, owner_of

# In order of preference. The last three cannot load, and are listed so that they can say why.
MODEL_SUFFIXES = (".onnx", ".ort", ".mindir", ".json", ".ms", ".om", ".air")
_SNIFFED_BYTES = 1 << 16
_INNER_SECONDS = 5.0  # looking for unused settings in every model's folder doubles a scan's cost

_Folder = TypeVar("_Folder", bound=PurePath)


class Folder:
    """The `Source` for a folder of models, or for one model's file."""

    def __init__(self, path: Path, name: str | None) -> None:
        self.problem: str | None = None  # why the last scan could not list it at all
        self.is_changing = False
        self._path = path.absolute()
        self._renamed: dict[str, str] = {}
        self._ids: dict[Path, list[str]] = {}  # that each entry gave when it was last read
        self._unused: list[Path] = []
        self._inner: list[Path] = []
        self._inner_at = -_INNER_SECONDS
        try:
            if status(path) is None:
                is_like_hub = len(path.parts) == 2 and not path.parent.exists()
                hint = f"for a model on the Hugging Face Hub, give hf://{path}" * is_like_hub
                raise InvalidSettings(f"there is no file or folder {str(path)!r}", hint=hint)
            if path.suffix == ".toml" and path.is_file():
                raise InvalidSettings(f"{str(path)!r} is a settings file", hint="serve its folder")
            self.owner = owner_of(path)
            self._root = self._path if self.owner == FOLDER else self._path.parent
            if name is not None:
                ids = [found.alias or id for id, found in self._list().items() if found.is_model]
                if len(ids) != 1:
                    raise InvalidSettings(f"--name is for a lone model, but found {listing(ids)}")
                self._renamed = {ids[0]: name}
            self._settled = self._latest = self._list()
        except OSError as error:
            raise InvalidSettings(cannot_read(error)) from error

    def running(self, *, is_leader: bool) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def folders(self) -> set[Path]:
        """Also those that hold no model yet, since a copy makes a folder before its files."""
        folders, level = {self._root}, [self._root] if self.owner == FOLDER else []
        for is_model_folder in (True, False, False):  # ID, its version, and Triton's model.onnx
            inner = (entry for folder in level for entry in _subfolders(folder))
            level = [e for e in inner if is_model_folder or _may_hold_a_model(e.name)]
            folders.update(level)
        return folders

    def scan(self, *, patient: bool) -> dict[str, ModelFiles]:
        """If `patient`, a change counts once two scans agree: it may still be being written."""
        try:
            previous, self._latest, self.problem = self._latest, self._list(), None
        except OSError as error:
            self.problem = cannot_read(error)
            return {id: replace(f, unreadable=self.problem) for id, f in self._settled.items()}
        steady = {}
        for id in sorted({*self._settled, *self._latest}):
            latest = self._latest.get(id)
            counts = not patient or latest == previous.get(id) or (latest and latest.unreadable)
            steady[id] = latest if counts else self._settled.get(id)
        self._settled = {id: found for id, found in steady.items() if found is not None}
        self.is_changing = self._settled != self._latest
        return self._settled

    def notices(self, served: Container[str]) -> list[str]:
        """About files that look meant for us, and that none of the `served` ids uses."""
        models = [
            found
            for id, found in self._latest.items()
            if found.is_model
            or id in served
            or id not in self._settled  # the last may be a pipeline
        ]
        if self.problem or any(found.unreadable for found in models):
            return []  # nobody can tell
        used = {file.path for found in models for file in (found.config, found.triton) if file}
        return [
            f"{quote(str(path.relative_to(self._root)))} is ignored: {_why_unused(path)}"
            for path in self._unused
            if path not in used
        ]

    def _list(self) -> dict[str, ModelFiles]:
        entries = self._entries()
        visible = [entry for entry in entries if entry.name.isprintable()]
        claims: dict[str, list[tuple[str, str, ModelFiles]]] = {}
        for own_id, model in self._with_own_settings(self._models(visible)):
            if (id := self._renamed.get(model.alias or own_id)) is not None:
                model = replace(model, alias=None)
            claims.setdefault((id or own_id).casefold(), []).append((id or own_id, own_id, model))
        found = self._settings_alone([e for e in visible if e.name.casefold() not in claims])
        for (id, own_id, model), *others in claims.values():
            places = [self._root / f"{name}.toml" for name in dict.fromkeys((id, own_id))]
            places.append(self._root / own_id / f"{own_id}.toml")
            if model.config:
                places.append(model.config.path)
            shadowed = tuple(self._name_of(o) for *_, o in others if not o.unreadable)
            found[id] = _with_config(replace(model, shadowed=shadowed), *places)
        self._unused = self._meant_for_us(entries, found)
        self._root.stat()  # or it went away meanwhile, and everything looked absent
        return found

    def _settings_alone(self, entries: list[Path]) -> dict[str, ModelFiles]:
        """Each is a pipeline's, or is for a model that is yet to come."""
        found, is_folder = {}, self.owner == FOLDER
        for entry in entries:
            if entry.suffix == ".toml":
                alone = ModelFiles(is_bystander=not (is_folder and _is_settings(entry)))
                found[entry.stem] = _with_config(alone, entry)
            elif is_folder and os.path.isfile(inner := entry / f"{entry.name}.toml"):
                found[entry.name] = _with_config(ModelFiles(), inner)
        return found

    def _entries(self) -> list[Path]:
        try:
            entries = sorted(self._root.iterdir())
        except PermissionError:
            if self.owner == FOLDER:
                raise
            entries = []  # a lone file and its settings are found by their names
        return [e for e in entries if e.name[0] != "." and e.name != "lost+found"]

    def _models(self, entries: list[Path]) -> list[tuple[str, ModelFiles]]:
        if self.owner != FOLDER:
            entries = [self._path]
        else:
            own = [self._root] if any(is_version(entry.name) for entry in entries) else []
            entries = own + [e for e in sorted(entries, key=_preference) if not is_version(e.name)]
        by_entry = {entry: self._models_or_why_not(entry) for entry in entries}
        self._ids = {e: [id for id, found in by_entry[e] if found.is_model] for e in entries}
        models = [model for models in by_entry.values() for model in models]
        # One that has only a config.pbtxt yields its id to one that has a file.
        return sorted(
            models, key=lambda model: not (model[1].versions or model[1].looks_like_model)
        )

    def _models_or_why_not(self, entry: Path) -> list[tuple[str, ModelFiles]]:
        is_file = self.owner != FOLDER or (
            entry != self._root and entry.suffix.lower() in MODEL_SUFFIXES
        )
        name = entry.resolve().name if entry == self._root else entry.name
        try:
            if is_file and (file := _user_file(entry)):
                lone = [] if self.owner == FOLDER else [(entry.stem, ModelFiles(((1, file),)))]
                return _models_of(file) or lone
            if self.owner != FOLDER:
                return []
            if not ((it := status(entry)) and stat.S_ISDIR(it.st_mode)):
                return []
            os.scandir(entry).close()  # so that an error of the entry itself names it
            model = _model_folder(entry, lone=entry != self._root)
            return [(name, model)] if model.is_model else []
        except OSError as error:
            # A stray link, or a folder or JSON file that is closed to us, may be anything.
            is_named = is_file and entry.suffix.lower() != ".json" and error.errno != errno.ENOENT
            is_inside = error.filename != str(entry)
            known = self._ids.get(entry)
            is_model = bool(known) or is_named or is_inside
            found = ModelFiles(unreadable=cannot_read(error), looks_like_model=is_model)
            return [(id, found) for id in known or [entry.stem if is_file else name]]

    def _with_own_settings(
        self, models: list[tuple[str, ModelFiles]]
    ) -> list[tuple[str, ModelFiles]]:
        """A served folder that is one model's own has the settings that its parent would see."""
        names = (Path(os.path.abspath(self._root)).name, self._root.resolve().name)
        tomls = (_user_file(self._root / f"{name}.toml") for name in names if name)
        toml = next(filter(None, tomls), None)
        is_folder = self.owner == FOLDER
        if not (toml or (is_folder and _user_file(self._root / CONFIG_FILE))):
            return models
        own = _model_folder(self._root, lone=True)
        name = toml.path.stem if toml and all(id != toml.path.stem for id, _ in models) else None
        for at, (id, model) in enumerate(models):
            if model.versions and model.versions == own.versions:
                model = replace(model, folder=self._root, triton=own.triton) if is_folder else model
                if name and not _user_file(self._root / f"{id}.toml"):
                    model = replace(model, config=toml, alias=id if is_folder else None)
                    id = name if is_folder else id
                return [*models[:at], (id, model), *models[at + 1 :]]
        return models

    def _meant_for_us(self, entries: list[Path], found: dict[str, ModelFiles]) -> list[Path]:
        if self.owner != FOLDER:
            # The settings of its neighbours are not a lone file's business.
            names = {entry.stem for entry in entries if not _is_settings(entry)} - {self._path.stem}
            return [e for e in entries if _is_settings(e) and e.stem not in names]
        if time.monotonic() - self._inner_at >= _INNER_SECONDS:
            folders = {file.path.parent for model in found.values() for _, file in model.versions}
            folders.update(model.folder for model in found.values() if model.folder)
            inner = (entry for folder in folders - {self._root} for entry in _visible(folder))
            self._inner, self._inner_at = list(filter(_is_settings, inner)), time.monotonic()
        odd = [e for e in entries if not e.name.isprintable() and e.suffix in MODEL_SUFFIXES]
        return sorted([*filter(_is_settings, entries), *filter(os.path.lexists, self._inner), *odd])

    def _name_of(self, found: ModelFiles) -> str:
        file = found.versions[-1][1] if found.versions else found.triton
        return str(file.path.relative_to(self._root)) if file else ""


def _with_config(found: ModelFiles, *places: Path) -> ModelFiles:
    try:
        return replace(found, config=next(filter(None, map(_user_file, places)), None))
    except OSError as error:
        return replace(found, unreadable=found.unreadable or cannot_read(error))


def _is_settings(path: Path) -> bool:
    """Notepad adds a .txt, which Windows then hides."""
    name = path.name.lower().removesuffix(".txt")
    return (name.endswith(".toml") or name == CONFIG_FILE) and name != "pyproject.toml"


def _why_unused(path: Path) -> str:
    if not path.name.isprintable():
        return "its name holds a character that cannot be printed"
    if path.name == CONFIG_FILE:
        return "it applies only to the model whose folder it is in, when a folder is served"
    return (
        "a model takes one settings file, named ID.toml after its id; a pipeline's needs "
        "[[steps]], or `hooks` that names a file with `handle`"
    )


def _model_folder(folder: Path, *, lone: bool) -> ModelFiles:
    """If `lone`, the model may also lie right in the folder, without a number."""
    triton, name = _user_file(folder / CONFIG_FILE), None
    with suppress(InvalidSettings):  # the model's plan reports it
        name = read_file(triton).model_file if triton else None
    versions = versions_in(folder, name, lone=lone)
    return ModelFiles(tuple(sorted(versions.items())), folder=folder, triton=triton)


def versions_in(folder: Path, name: str | None, *, lone: bool = True) -> dict[int, UserFile]:
    """`name` is the model's file, if a configuration says."""
    files = {int(e.name): _model_in(e, name) for e in _visible(folder) if is_version(e.name)}
    if lone and not any(files.values()):
        # A Hugging Face repository keeps it in onnx/, beside variants that are left alone.
        files = {1: _model_in(folder, name) or _model_in(folder / "onnx", name)}
    return {version: file for version, file in files.items() if file}


def _visible(folder: Path) -> list[Path]:
    return [p for p in list_folder(folder) if p.name[0] != "." and p.name.isprintable()]


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [Path(entry.path) for entry in entries if entry.name[0] != "." and entry.is_dir()]
    return []  # the scan reports it


def own_folders(folder: _Folder) -> list[_Folder]:
    """The folder of a model's file, and those above it that are still the model's."""
    is_inner = folder.name in ("onnx", MODEL_FILE) or is_version(folder.name or "0")
    return [folder, *(own_folders(folder.parent) if is_inner else ())]


def _may_hold_a_model(name: str) -> bool:
    return is_version(name) or name.endswith("onnx")


def is_version(name: str) -> bool:
    return name.isascii() and name.isdigit() and name[0] != "0" and len(name) < 19


def _preference(path: Path) -> int:
    suffix = path.suffix.lower()
    return MODEL_SUFFIXES.index(suffix) if suffix in MODEL_SUFFIXES else len(MODEL_SUFFIXES)


def _model_in(folder: Path, name: str | None) -> UserFile | None:
    if name is not None:
        return _model_at(folder / name)
    named = [
        e for e in _visible(folder) if e.stem == "model" and e.suffix.lower() in MODEL_SUFFIXES
    ]
    files = filter(None, map(_model_at, sorted(named, key=_preference)))
    return next((file for file in files if _models_of(file)), None)


def _model_at(path: Path) -> UserFile | None:
    """In Triton's layout, a model with external data is a folder under the file's name."""
    return _user_file(path) or _user_file(path / MODEL_FILE)


def _models_of(file: UserFile) -> list[tuple[str, ModelFiles]]:
    """One for a model file, one for each operator of a description, and none for other JSON."""
    stem = file.path.stem
    names = _operators(file) if file.path.suffix.lower() == ".json" else ("",)
    if len(names) == 1:
        return [(stem, ModelFiles(((1, file),)))]
    return [(f"{stem}.{name}", ModelFiles(((1, replace(file, entry=name)),))) for name in names]


@lru_cache(maxsize=4096)
def _operators(file: UserFile) -> tuple[str, ...]:
    try:
        with file.path.open("rb") as stream:
            start = stream.read(_SNIFFED_BYTES)
            return tuple(entry_names(start + stream.read())) if is_description(start) else ()
    except InvalidModel:
        return ("",)  # loading it will report what is wrong


def _user_file(path: Path) -> UserFile | None:
    return UserFile(path, found) if (found := stamp(path)) else None
