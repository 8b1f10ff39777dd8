"""Match a table's column names to those that a model has for them."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from shapeserve.errors import InvalidRequest, listing, quote

_NOT_OF_A_NAME = re.compile(r"[^\w+]")
# What pandas calls an index when it saves or reads one, and a column with no heading.
_UNNAMED = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def exported(name: str) -> str:
    """The input's name that skl2onnx and onnxmltools make of a column's."""
    name = _NOT_OF_A_NAME.sub("_", name)
    return f"_{name}" if "0" <= name[:1] <= "9" else name


def is_unnamed(name: str) -> bool:
    return _UNNAMED.fullmatch(name) is not None


# How to spell the table's name and the wanted one, from the closest match to the loosest.
_SPELLINGS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (exported, str),
    (folded, folded),
    (lambda name: exported(folded(name)), folded),
)


def _naming_hint(name: str, wanted: Sequence[str]) -> str:
    """An exporter numbers the names that it made alike, by an order that the table may not have."""
    alike = [other for other in wanted if re.fullmatch(rf"{re.escape(name)}\d*", other)]
    if len(alike) > 1:
        return f"give them the model's names, in the order of its training data: {listing(alike)}"
    return "rename or remove all but one"


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The index of each wanted name that is there. Raises if two columns fit one equally well."""
    found: dict[str, int] = {}
    for spell, spell_wanted in _SPELLINGS:
        if not (left := [name for name in wanted if name not in found]):
            break
        taken, places = set(found.values()), dict[str, list[int]]()
        for at, name in enumerate(names):
            if at not in taken:
                places.setdefault(spell(name), []).append(at)
        for name in dict.fromkeys(left):
            if len(fitting := places.pop(spell_wanted(name), ())) > 1:
                raise InvalidRequest(
                    f"the columns {listing([names[at] for at in fitting])} could each be "
                    f"{quote(name)}",
                    hint=_naming_hint(name, wanted),
                    column=name,
                )
            if fitting:
                found[name] = fitting[0]
    return found
