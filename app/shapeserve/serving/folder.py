"""Find the models in the user's folder, and notice when they change.

The folder is listed again at each poll. Change events would miss Kubernetes' symlink swaps and
everything on a network file system.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from shapeserve.errors import InvalidSettings, listing
from shapeserve.formats.source import Stamp, stamp

MODEL_SUFFIXES = (".onnx",)


@dataclass(frozen=True)
class UserFile:
    path: Path
    stamp: Stamp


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
        claims: dict[str, list[tuple[str, dict[int, Path]]]] = {}
        for id, versions in self._models(entries):
            claims.setdefault(self._renamed.get(id, id).casefold(), []).append((id, versions))
        found = {id: Found(config=_user_file(path)) for id, path in configs.items()}
        for (own_id, versions), *others in claims.values():
            id = self._renamed.get(own_id, own_id)
            places = (configs.get(id), configs.get(own_id), self._root / own_id / f"{own_id}.toml")
            found[id] = Found(
                tuple((n, UserFile(path, stamp(path))) for n, path in sorted(versions.items())),
                next(filter(None, map(_user_file, places)), None),
                tuple(str(max(files.values()).relative_to(self._root)) for _, files in others),
            )
        return found

    def _models(self, entries: list[Path]) -> list[tuple[str, dict[int, Path]]]:
        if not self._is_folder:
            return [(self._path.stem, {1: self._path})] if stamp(self._path) else []
        models = [(self._root.resolve().name, _numbered(entries))]
        for entry in entries:
            if entry.suffix.lower() in MODEL_SUFFIXES and stamp(entry):
                models.append((entry.stem, {1: entry}))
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


def _numbered(entries: list[Path]) -> dict[int, Path]:
    files = {int(e.name): _model_in(_visible(e)) for e in entries if _is_version(e.name)}
    return {version: path for version, path in files.items() if path}


def _model_in(entries: list[Path]) -> Path | None:
    names = [f"model{suffix}" for suffix in MODEL_SUFFIXES]
    return next((entry for entry in entries if entry.name in names and stamp(entry)), None)


def _user_file(path: Path | None) -> UserFile | None:
    return UserFile(path, found) if path and (found := stamp(path)) else None


@lru_cache(maxsize=4096)
def _digest(file: UserFile) -> str:
    with suppress(OSError), file.path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return "unreadable"
