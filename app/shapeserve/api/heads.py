"""Which request heads the fast lane takes. A client repeats its heads, so each is read once."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from shapeserve.api.exchange import SMALL_BYTES
from shapeserve.api.inference import LARGE_BYTES, Route
from shapeserve.api.routes import predict

_MAX_BYTES = 8 << 10
_UNUSUAL = frozenset((b"transfer-encoding", b"content-encoding", b"expect", b"upgrade"))
_MEANINGFUL = (b"accept", b"content-type")  # the headers that protocols read start so


class Head(NamedTuple):
    route: Route
    scope: dict[str, Any]  # the part of an ASGI scope that the head decides
    headers: dict[bytes, bytes]
    size: int
    context: Hashable  # what the body's meaning depends on; None if it cannot have a precedent


class Unusual(Exception):
    """The request is for uvicorn. Raised and not returned, so that it is not remembered."""


@lru_cache(maxsize=512)
def usual_head(url: bytes, *lines: bytes) -> Head:
    """`lines` are a POST's header names and values in turn."""
    raw_path, _, query = url.partition(b"?")
    if b"#" in url or b"%" in raw_path or not url.isascii():
        raise Unusual
    if sum(map(len, lines), len(url)) > _MAX_BYTES:
        raise Unusual
    if (route := predict.match(path := raw_path.decode())) is None:
        raise Unusual
    pairs = zip(lines[::2], lines[1::2], strict=True)
    headers = {name.lower(): value.rstrip(b" \t") for name, value in pairs}
    size = headers.get(b"content-length", b"0")
    if len(size) > 20 or int(size) > LARGE_BYTES or not _UNUSUAL.isdisjoint(headers):
        raise Unusual
    context = None
    if int(size) <= SMALL_BYTES and b"inference-header-content-length" not in headers:
        meaningful = [
            b"%s:%s" % line for line in headers.items() if line[0].startswith(_MEANINGFUL)
        ]
        context = b"\n".join([url, *meaningful])
    scope = {"method": "POST", "path": path, "query_string": query}
    return Head(route, scope, headers, int(size), context)
