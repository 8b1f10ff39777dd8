"""Find the models in the user's folder, and notice when they change.

The folder is listed again at each poll. Change events would miss Kubernetes' symlink swaps and
everything on a network file system.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from shapeserve.errors import InvalidModel, InvalidSettings, listing
from shapeserve.formats.operators import entry_names, is_description
from shapeserve.formats.source import Stamp, stamp
from shapeserve.serving.triton.config import CONFIG_FILE, MODEL_FILE, TritonConfig

# In order of preference. The last three cannot load, and are listed so that they can say why.
MODEL_SUFFIXES = (".onnx", ".mindir", ".json", ".ms", ".om", ".air")
_SNIFFED_BYTES = 1 << 16


@dataclass(frozen=True)
class UserFile:
    path: Path
    stamp: Stamp
    entry: str | None = None  # which operator of a description file
    beside: tuple[tuple[str, Path], ...] = ()  # the files that were imported with it, by name


@dataclass(frozen=True)
class Found:
    """What the folder holds for one id. A settings file alone is for a model yet to be uploaded."""

    versions: tuple[tuple[int, UserFile], ...] = ()
    config: UserFile | None = None
    shadowed: tuple[str, ...] = ()  # files that would have had the same id
    folder: Path | None = None  # if the model has one of its own
    triton: UserFile | None = None  # its config.pbtxt

    @property
    def is_model(self) -> bool:
        """A config.pbtxt alone is one too, which can say why it does not load."""
        return bool(self.versions or self.triton)

    def triton_digest(self) -> str | None:
        return _digest(self.triton) if self.triton else None

    def digest(self) -> str | None:
        """Names the content, which unlike a stamp survives a copy to another machine."""
        digests = [f"{version}:{_digest(file)}" for version, file in self.versions]
        return ",".join(digests) or None


class Folder:
    def __init__(self, path: Path, name: str | None) -> None:
        if not path.exists():
            raise InvalidSettings(f"there is no file or folder {str(path)!r}")
        self._path = path.absolute()
        self._is_folder = path.is_dir()
        self._root = self._path if self._is_folder else self._path.parent
        self._renamed: dict[str, str] = {}
        if name is not None:
            ids = [id for id, found in self._list().items() if found.is_model]
            if len(ids) != 1:
                raise InvalidSettings(f"--name is for a lone model, but found {listing(ids)}")
            self._renamed = {ids[0]: name}
        self._settled = self._latest = self._list()

    def scan(self, *, patient: bool) -> dict[str, Found]:
        """If `patient`, a change counts once two scans agree: it may still be being written."""
        previous, self._latest = self._latest, self._list()
        steady = {
            id: self._latest.get(id)
            if not patient or self._latest.get(id) == previous.get(id)
            else self._settled.get(id)
            for id in sorted({*self._settled, *self._latest})
        }
        self._settled = {id: found for id, found in steady.items() if found is not None}
        return self._settled

    def _list(self) -> dict[str, Found]:
        entries = _visible(self._root)
        configs = {entry.stem: entry for entry in entries if entry.suffix == ".toml"}
        claims: dict[str, list[tuple[str, Found]]] = {}
        for id, model in self._models(entries):
            claims.setdefault(self._renamed.get(id, id).casefold(), []).append((id, model))
        found = {id: Found(config=_user_file(path)) for id, path in configs.items()}
        for (own_id, model), *others in claims.values():
            id = self._renamed.get(own_id, own_id)
            places = (configs.get(id), configs.get(own_id), self._root / own_id / f"{own_id}.toml")
            found[id] = replace(
                model,
                config=next(filter(None, map(_user_file, places)), None),
                shadowed=tuple(self._name_of(other) for _, other in others),
            )
        return found

    def _models(self, entries: list[Path]) -> list[tuple[str, Found]]:
        if not self._is_folder:
            file = _user_file(self._path)
            return (_models_of(file) or [(self._path.stem, Found(((1, file),)))]) if file else []
        models = []
        if any(is_version(entry.name) for entry in entries):
            models.append((self._root.resolve().name, _model_folder(self._root, lone=False)))
        for entry in sorted(entries, key=_preference):
            if entry.suffix.lower() in MODEL_SUFFIXES and (file := _user_file(entry)):
                models += _models_of(file)
            elif not is_version(entry.name):
                models.append((entry.name, _model_folder(entry, lone=True)))
        # One that has only a config.pbtxt yields its id to one that has a file.
        models.sort(key=lambda model: not model[1].versions)
        return [(id, found) for id, found in models if found.is_model]

    def _name_of(self, found: Found) -> str:
        file = found.versions[-1][1] if found.versions else found.triton
        return str(file.path.relative_to(self._root)) if file else ""


@lru_cache(maxsize=4096)
def triton_config(file: UserFile) -> TritonConfig | str:
    """Or what is wrong with it."""
    from shapeserve.serving.triton.reading import read_file  # most servers never need it

    try:
        return read_file(file.path)
    except InvalidSettings as error:
        return str(error)


def _model_folder(folder: Path, *, lone: bool) -> Found:
    """If `lone`, the model may also lie right in the folder, without a number."""
    triton = _user_file(folder / CONFIG_FILE)
    config = triton_config(triton) if triton else None
    name = config.model_file if isinstance(config, TritonConfig) else None
    versions = versions_in(folder, name, lone=lone)
    return Found(tuple(sorted(versions.items())), folder=folder, triton=triton)


def versions_in(folder: Path, name: str | None, *, lone: bool = True) -> dict[int, UserFile]:
    """`name` is the model's file, if a configuration says."""
    files = {int(e.name): _model_in(e, name) for e in _visible(folder) if is_version(e.name)}
    if lone and not any(files.values()):
        # A Hugging Face repository keeps it in onnx/, beside variants that are left alone.
        files = {1: _model_in(folder, name) or _model_in(folder / "onnx", name)}
    return {version: file for version, file in files.items() if file}


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name.isprintable())
    except OSError:
        return []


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


def _models_of(file: UserFile) -> list[tuple[str, Found]]:
    """One for a model file, one for each operator of a description, and none for other JSON."""
    stem = file.path.stem
    names = _operators(file) if file.path.suffix.lower() == ".json" else ("",)
    if len(names) == 1:
        return [(stem, Found(((1, file),)))]
    return [(f"{stem}.{name}", Found(((1, replace(file, entry=name)),))) for name in names]


@lru_cache(maxsize=4096)
def _operators(file: UserFile) -> tuple[str, ...]:
    try:
        with file.path.open("rb") as stream:
            start = stream.read(_SNIFFED_BYTES)
            return tuple(entry_names(start + stream.read())) if is_description(start) else ()
    except OSError:
        return ()
    except InvalidModel:
        return ("",)  # loading it will report what is wrong


def _user_file(path: Path | None) -> UserFile | None:
    return UserFile(path, found) if path and (found := stamp(path)) else None


@lru_cache(maxsize=4096)
def _digest(file: UserFile) -> str:
    with suppress(OSError), file.path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return "unreadable"
