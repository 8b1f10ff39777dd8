"""Validate a request's envelope: all of its body but the tensors' data."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, TypeVar
from urllib.parse import parse_qs

from pydantic import BaseModel, ValidationError

from shapeserve.errors import InvalidRequest, explain, listing, quote
from shapeserve.wire.json_blocks import plain

Envelope = TypeVar("Envelope", bound=BaseModel)


def read_query(query: bytes, keys: Sequence[str]) -> dict[str, list[str]]:
    given = parse_qs(query.decode("latin-1")) if query else {}
    for key in given.keys() - set(keys):
        # Others may be meant for a proxy, but a misspelt version must not be ignored.
        close = get_close_matches(key[:20], keys, 1, cutoff=0.8)
        if close := close or [known for known in keys if key in (f"{known}_k", f"{known}_n")]:
            hint = f"did you mean {close[0]!r}?"
            raise InvalidRequest(f"unknown query parameter {quote(key)}", hint=hint)
    return given


def read_envelope(kind: type[Envelope], document: Any) -> Envelope:
    if type(document) is not dict:
        raise InvalidRequest(
            f"the body must be a JSON object, got {quote(document)}",
            hint=f"its keys are {listing(kind.model_fields)}",
        )
    if "outputs" in document:
        document["outputs"] = plain(document["outputs"])
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise InvalidRequest(explain(error, list(kind.model_fields))) from None
