"""Who may open a stream, and what its query asks for."""

import binascii
from base64 import urlsafe_b64decode
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import parse_qsl

from shapeserve.errors import Forbidden, InvalidRequest, quote, suggest

SUBPROTOCOL = "shapeserve"
INPUT_PREFIX = "input."

_KEY_PREFIX = "bearer."
_KEYS = ("version", "outputs", "raw", "encoding", "sequence_id")


def with_offered_key(
    headers: dict[bytes, bytes], subprotocols: Sequence[str]
) -> dict[bytes, bytes]:
    """A browser can set no header, and a key in the URL would reach logs."""
    for offered in subprotocols:
        if offered.startswith(_KEY_PREFIX):
            with suppress(binascii.Error, ValueError):
                key = urlsafe_b64decode(offered.removeprefix(_KEY_PREFIX) + "==")
                return {b"authorization": b"Bearer " + key} | headers
    return headers


def require_origin(headers: dict[bytes, bytes], allowed: Sequence[str]) -> None:
    """Browsers apply no same-origin rule to a WebSocket, so any page could use this one."""
    origin, host = (
        headers.get(name, b"").decode("latin-1").lower() for name in (b"origin", b"host")
    )
    if (
        origin
        and origin not in (f"http://{host}", f"https://{host}", *allowed)
        and "*" not in allowed
    ):
        raise Forbidden(
            f"pages of {quote(origin)} may not open a stream", hint="allow them with --cors-origin"
        )


def read_options(query: bytes) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    for key, value in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if key not in _KEYS and not key.startswith(INPUT_PREFIX):
            hint = suggest(key, (*_KEYS, f"{INPUT_PREFIX}NAME"), "parameters")
            raise InvalidRequest(f"unknown query parameter {quote(key)}", hint=hint)
        if key in options and key != "outputs":
            raise InvalidRequest(f"the query parameter {quote(key)} is given twice")
        options.setdefault(key, []).append(value)
    return options
