"""Send photos as the files of a form."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shapeserve.errors import InvalidRequest

Photo: TypeAlias = os.PathLike[str] | bytes | bytearray | memoryview | io.BufferedIOBase


def is_photo(item: object) -> bool:
    """A `str` is a text, and is never opened."""
    return isinstance(item, os.PathLike | bytes | bytearray | memoryview | io.BufferedIOBase)


def request(photos: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if not all(map(is_photo, photos)):
        raise InvalidRequest("send only texts or only photos; a photo is a Path or bytes")
    fields = {key: value for key, value in options.items() if value is not None}
    if options.get("top", 1) is None:
        fields["top"] = "all"
    return {"files": [("file", _part(photo)) for photo in photos], "data": fields}


def _part(photo: Photo) -> tuple[str, bytes]:
    if isinstance(photo, os.PathLike):  # read now, so that a retry sends it again
        return os.fsencode(Path(photo).name).decode(errors="replace"), Path(photo).read_bytes()
    return "photo", photo.read() if isinstance(photo, io.BufferedIOBase) else bytes(photo)
