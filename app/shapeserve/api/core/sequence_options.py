"""What a request says of its sequence, in any protocol."""

from collections.abc import Mapping
from typing import NamedTuple

from shapeserve.errors import InvalidRequest, quote

SEQUENCE_KEYS = ("sequence_id", "sequence_start", "sequence_end")
MAX_ID_LENGTH = 256

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class SequenceOptions(NamedTuple):
    id: str | None
    start: bool
    end: bool


def sequence_options(id: str | int | None, start: bool, end: bool) -> SequenceOptions:
    text = None if id is None else str(id)
    if text is not None and not 0 < len(text) <= MAX_ID_LENGTH:
        raise InvalidRequest(f"a sequence's id has from 1 to {MAX_ID_LENGTH} characters")
    return SequenceOptions(text, start, end)


def sequence_in_query(query: Mapping[str, list[str]]) -> SequenceOptions | None:
    """For a body that has no place for it."""
    if query.keys().isdisjoint(SEQUENCE_KEYS):
        return None
    for key in SEQUENCE_KEYS:
        if len(query.get(key, ())) > 1:
            raise InvalidRequest(f"the query parameter {key!r} is given twice")
    start, end = (_flag(key, query.get(key, ["false"])[0]) for key in SEQUENCE_KEYS[1:])
    return sequence_options(next(iter(query.get("sequence_id", ())), None), start, end)


def _flag(key: str, given: str) -> bool:
    if (flag := _FLAGS.get(given.lower())) is None:
        raise InvalidRequest(f"{key} is true or false, got {quote(given)}")
    return flag
