"""The `tables` extra. Call `require_arrow` before importing a module that imports pyarrow."""

from functools import cache
from importlib.util import find_spec

from shapeserve.errors import InvalidSettings, install_hint


def require_arrow(what: str) -> None:
    if not _is_installed():
        raise InvalidSettings(f"{what} needs the tables extra", hint=install_hint("tables"))


@cache
def _is_installed() -> bool:
    return find_spec("pyarrow") is not None
