"""What the mirror needs from a service: a listing, and the bytes of one version of a file."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from shapeserve.errors import quote
from shapeserve.serving.sources.remote.address import Address
from shapeserve.serving.sources.remote.mirror import SourceError

MAX_OBJECTS = 100_000
CONNECT_SECONDS = 10
READ_SECONDS = 30
CHUNK_BYTES = 1 << 20

_T = TypeVar("_T")


class Outage(SourceError):
    """The service did not answer, or failed. Trying again may help."""

    def __init__(self, reason: object) -> None:
        super().__init__(
            f"the service is not available ({without_secrets(reason)})",
            hint="check the URL, the network and any proxy",
        )


class Changed(SourceError):
    """A file is no longer the version that was listed."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{quote(name)} changed while it was being downloaded")


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int | None
    version: str  # differs whenever the content does
    is_resumable: bool = True  # whether `version` is exact enough to join two parts by


@dataclass(frozen=True)
class Listing:
    files: dict[str, RemoteFile]
    lone: str | None = None  # the model's file, unless the source is a folder
    is_complete: bool = True  # or else `Service.find` may know more files
    hub_names: tuple[str, ...] = ()


class Service(ABC):
    # An ETag that looks like an MD5 need not be one.
    has_certain_checksums = False

    def __init__(self, address: Address) -> None:
        self.address = address

    @abstractmethod
    def list(self) -> Listing:
        """Raises rather than leave anything out."""

    @abstractmethod
    def read(self, file: RemoteFile, start: int) -> Generator[bytes]:
        """The bytes from `start` on. Raises `Changed` rather than give another version's."""

    def find(self, name: str) -> RemoteFile | None:
        """A file beside a lone model, which an incomplete listing lacks."""
        return None

    def matches_checksum(self, file: RemoteFile, path: Path) -> bool:
        """True also if the service has no checksum for it."""
        etag = file.version.strip('"')
        return not re.fullmatch(r"[0-9a-f]{32}", etag) or etag == file_hash(path, "md5")


def file_hash(path: Path, algorithm: str, prefix: bytes = b"") -> str:
    with path.open("rb") as stream:
        start = hashlib.new(algorithm, prefix, usedforsecurity=False)
        return hashlib.file_digest(stream, lambda: start).hexdigest()


def within_limit(entries: Iterable[_T]) -> list[_T]:
    listed = list(islice(entries, MAX_OBJECTS + 1))
    if len(listed) > MAX_OBJECTS:
        raise SourceError(
            f"it has more than {MAX_OBJECTS:,} files",
            hint="keep the models under a prefix of their own, or name one model's file",
        )
    return listed


def without_secrets(reason: object) -> str:
    """The start of a library's message, without the password and the query of any URL in it."""
    line = str(reason).strip().partition("\n")[0] or type(reason).__name__
    return re.sub(r"\?\S*|(?<=//)\S*@", "", line)[:300]
