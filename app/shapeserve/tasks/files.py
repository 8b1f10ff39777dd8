"""Find and read the files that a model's library saves beside it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from shapeserve.errors import InvalidSettings, explain, quote
from shapeserve.files import Stamp, stamp
from shapeserve.text import decode

CONFIG_FILE = "config.json"
MAX_FILE_BYTES = 64 << 20

T = TypeVar("T")


def folder_with(folders: Sequence[Path], *names: str) -> Path | None:
    """The first that has one of these files."""
    return next((folder for folder in folders for name in names if stamp(folder / name)), None)


def not_implemented(what: str) -> InvalidSettings:
    return InvalidSettings(f"{what} is not implemented", hint="write hooks for it, or send tensors")


class TaskFiles:
    """What is wrong with a file raises `InvalidSettings`, and a failed read `OSError`."""

    def __init__(self, paths: Sequence[Path], watched: dict[Path, Stamp]) -> None:
        """Each is named by its path from the folder of the first."""
        self._paths = {path.relative_to(paths[0].parent).as_posix(): path for path in paths}
        self.names = self._paths.keys()
        watched.update({path: stamp(path) for path in paths})

    def read(self, name: str) -> bytes:
        if name not in self._paths:
            raise InvalidSettings(f"there is no {quote(name)} beside the model")
        if self._paths[name].stat().st_size > MAX_FILE_BYTES:
            raise InvalidSettings(f"{quote(name)} is larger than {MAX_FILE_BYTES} bytes")
        return self._paths[name].read_bytes()

    def text(self, name: str) -> str:
        return decode(self.read(name), quote(name), InvalidSettings)

    def parse(self, name: str, kind: type[T]) -> T:
        try:
            return TypeAdapter(kind).validate_python(json.loads(self.text(name)))
        except ValidationError as error:
            raise InvalidSettings(f"{quote(name)}: {explain(error)}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidSettings(f"{quote(name)} is not valid JSON: {error}") from None

    def parse_optional(self, name: str, kind: type[T]) -> T:
        return self.parse(name, kind) if name in self.names else kind()
