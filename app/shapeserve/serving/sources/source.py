"""What the manager needs from a place that holds models, and the files that it gets."""

from collections.abc import Container
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from shapeserve.files import Stamp, digest


@dataclass(frozen=True)
class UserFile:
    path: Path
    stamp: Stamp
    entry: str | None = None  # which operator of a description file
    beside: tuple[tuple[str, Path], ...] = ()  # the files that were imported with it, by name

    def digest(self) -> str:
        return digest(self.path, self.stamp)


@dataclass(frozen=True)
class ModelFiles:
    """A source's files for one id. A settings file alone is for a model yet to be uploaded."""

    versions: tuple[tuple[int, UserFile], ...] = ()
    config: UserFile | None = None  # its ID.toml
    shadowed: tuple[str, ...] = ()  # files that would have had the same id
    folder: Path | None = None  # if the model has one of its own
    triton: UserFile | None = None  # its config.pbtxt
    alias: str | None = None  # the id that it would have without its settings file
    unreadable: str | None = None  # why the other fields are not known just now
    looks_like_model: bool = False  # though unreadable
    has_remote_config: bool = False  # then `config` may name no code and no other source
    is_linked: bool = False  # whether it comes from the `source` in its `config`
    is_downloading: bool = False  # then it has no versions yet
    error: str | None = None  # why its download failed, or cannot start
    is_bystander: bool = False  # its settings file only happens to lie there, so it is no pipeline
    hub_names: tuple[str, ...] = ()  # as ORG/NAME, if it is from the Hub

    @property
    def is_model(self) -> bool:
        """A config.pbtxt alone counts, so that the model can report why it does not load."""
        is_expected = self.looks_like_model or self.is_downloading or self.error
        return bool(self.versions or self.triton or is_expected)

    def ids(self, id: str) -> list[str]:
        return [id, self.alias] if self.alias else [id]

    def triton_digest(self) -> str | None:
        return self.triton.digest() if self.triton else None

    def digest(self) -> str | None:
        """A hash of the content, which unlike a stamp survives a copy to another machine."""
        return ",".join(self._digests().values()) or None

    def unchanged_since(self, digest: str | None) -> set[int]:
        """The versions whose content is as it was in an earlier digest."""
        earlier = set((digest or "").split(","))
        return {version for version, own in self._digests().items() if own in earlier}

    def _digests(self) -> dict[int, str]:
        return {version: f"{version}:{file.digest()}" for version, file in self.versions}


class Source(Protocol):
    """Lists model files. What cannot be read is marked unreadable, and never left out."""

    owner: str  # the key of its stored changes, such as a lone file's name
    problem: str | None  # why the last scan could not list it at all
    is_changing: bool  # whether the last scan left out a change, which the next may confirm

    def running(self, *, is_leader: bool) -> AbstractAsyncContextManager[object]:
        """Entered in each worker before its first scan, for any work in the background."""

    def folders(self) -> set[Path]:
        """The local folders in which a file event calls for a new scan."""

    def scan(self, *, patient: bool) -> dict[str, ModelFiles]:
        """By id. Blocks. If `patient`, leave out changes that may still be being written."""

    def notices(self, served: Container[str]) -> list[str]:
        """Warnings about files that look meant for us, and that no `served` id uses."""
