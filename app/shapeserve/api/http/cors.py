"""Let pages of the origins in `--cors-origin` run models and read about them, and nothing more."""

import re

from shapeserve.api.core.replies import Headers
from shapeserve.api.http import routes

# An allow-list, so that no admin route is opened by being added.
_READABLE = re.compile(r"/health(/live|/ready)?|(/v1)?/models(/[^/]+)?|/models/[^/]+/example")
_EXPOSED = (b"access-control-expose-headers", b"x-request-id, x-model-version, retry-after")
_VARIES = (b"vary", b"origin")


def is_preflight(method: str, headers: dict[bytes, bytes]) -> bool:
    return method == "OPTIONS" and b"access-control-request-method" in headers


def cors_headers(
    origins: tuple[str, ...], method: str, path: str, headers: dict[bytes, bytes]
) -> Headers:
    """For the reply to this request. A browser refuses one that does not name its origin."""
    asked = headers[b"access-control-request-method"] if is_preflight(method, headers) else None
    method = method if asked is None else asked.decode("latin-1")
    origin = headers.get(b"origin", b"")
    is_open = (
        routes.match(path) if method == "POST" else method == "GET" and _READABLE.fullmatch(path)
    )
    if not (is_open and origin and ("*" in origins or origin.decode("latin-1") in origins)):
        return (_VARIES,)
    allowed = (_VARIES, (b"access-control-allow-origin", origin))
    if asked is None:
        return (*allowed, _EXPOSED)
    return (
        *allowed,
        (b"access-control-allow-methods", asked),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    )
