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

# In order of preference. The last three cannot load, and are listed so that they can say why.
MODEL_SUFFIXES = (".onnx", ".mindir", ".json", ".ms", ".om", ".air")
_SNIFFED_BYTES = 1 << 16


@dataclass(frozen=True)
class UserFile:
    path: Path
    stamp: Stamp
    entry: str | None = None  # which operator of a description file


@dataclass(frozen=True)
class Found:
    """What the folder holds for one id. A settings file alone is for a model yet to be uploaded."""

    versions: tuple[tuple[int, UserFile], ...] = ()
    config: UserFile | None = None
    shadowed: tuple[str, ...] = ()  # files that would have had the same id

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
            ids = [id for id, found in self._list().items() if found.versions]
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
        claims: dict[str, list[tuple[str, dict[int, UserFile]]]] = {}
        for id, versions in self._models(entries):
            claims.setdefault(self._renamed.get(id, id).casefold(), []).append((id, versions))
        found = {id: Found(config=_user_file(path)) for id, path in configs.items()}
        for (own_id, versions), *others in claims.values():
            id = self._renamed.get(own_id, own_id)
            places = (configs.get(id), configs.get(own_id), self._root / own_id / f"{own_id}.toml")
            found[id] = Found(
                tuple(sorted(versions.items())),
                next(filter(None, map(_user_file, places)), None),
                tuple(str(files[max(files)].path.relative_to(self._root)) for _, files in others),
            )
        return found

    def _models(self, entries: list[Path]) -> list[tuple[str, dict[int, UserFile]]]:
        if not self._is_folder:
            file = _user_file(self._path)
            return (_models_of(file) or [(self._path.stem, {1: file})]) if file else []
        models = [(self._root.resolve().name, _numbered(entries))]
        for entry in sorted(entries, key=_preference):
            if entry.suffix.lower() in MODEL_SUFFIXES and (file := _user_file(entry)):
                models += _models_of(file)
            elif not _is_version(entry.name):
                inner = _visible(entry)
                lone = _model_in(inner)
                models.append((entry.name, _numbered(inner) or ({1: lone} if lone else {})))
        return [(id, versions) for id, versions in models if versions]


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name.isprintable())
    except OSError:
        return []


def _is_version(name: str) -> bool:
    return name.isascii() and name.isdigit() and name[0] != "0" and len(name) < 19


def _numbered(entries: list[Path]) -> dict[int, UserFile]:
    files = {int(e.name): _model_in(_visible(e)) for e in entries if _is_version(e.name)}
    return {version: file for version, file in files.items() if file}


def _preference(path: Path) -> int:
    suffix = path.suffix.lower()
    return MODEL_SUFFIXES.index(suffix) if suffix in MODEL_SUFFIXES else len(MODEL_SUFFIXES)


def _model_in(entries: list[Path]) -> UserFile | None:
    named = [e for e in entries if e.stem == "model" and e.suffix.lower() in MODEL_SUFFIXES]
    files = filter(None, map(_user_file, sorted(named, key=_preference)))
    return next((file for file in files if _models_of(file)), None)


def _models_of(file: UserFile) -> list[tuple[str, dict[int, UserFile]]]:
    """One for a model file, one for each operator of a description, and none for other JSON."""
    stem = file.path.stem
    names = _operators(file) if file.path.suffix.lower() == ".json" else ("",)
    if len(names) == 1:
        return [(stem, {1: file})]
    return [(f"{stem}.{name}", {1: replace(file, entry=name)}) for name in names]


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
