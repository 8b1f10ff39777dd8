"""Keys for encrypted models, from files."""

from collections.abc import Iterable
from pathlib import Path

from shapeserve.errors import InvalidSettings
from shapeserve.formats.encrypted import key_candidates

_MAX_BYTES = 4096


def read_keys(paths: Iterable[Path]) -> tuple[bytes, ...]:
    """Every key that the files can mean, the likeliest of the first file first."""
    keys: list[bytes] = []
    for path in paths:
        try:
            with path.open("rb") as file:
                keys += key_candidates(file.read(_MAX_BYTES))
        except (OSError, InvalidSettings) as error:
            reason = getattr(error, "strerror", error)
            # Somebody may have given the key itself, so a name that is no file is not repeated.
            name = f"the key file {str(path)!r}" if path.exists() else "a key file"
            raise InvalidSettings(f"cannot use {name}: {reason}") from None
    return tuple(keys)
