"""Decide which request heads the fast path takes. Clients repeat them, so each is parsed once."""

from functools import lru_cache

import httptools

from shapeserve.api.core.cpu_budget import LARGE_BYTES
from shapeserve.api.core.handler import Route
from shapeserve.api.core.request_context import TIMEOUT_HEADERS, Target, given_request_id
from shapeserve.api.http import routes
from shapeserve.api.http.framing import check_host
from shapeserve.errors import InvalidRequest
from shapeserve.serving.servable import SMALL_BYTES
from shapeserve.wire.binary import HEADER_LENGTH

END_OF_HEAD = b"\r\n\r\n"
MAX_HEAD_BYTES = 8 << 10

_UNUSUAL = frozenset((b"transfer-encoding", b"content-encoding", b"expect", b"upgrade", b"origin"))
# How the names start of the headers that a template depends on.
_MEANINGFUL = (b"accept", b"authorization", b"content-type", HEADER_LENGTH, *TIMEOUT_HEADERS)
_ALIGNMENT = 16
_LEFT_TO_UVICORN = (
    httptools.HttpParserError,
    httptools.HttpParserUpgrade,
    InvalidRequest,
    KeyError,
    ValueError,
)


class Head:
    """Filled in by the parser's callbacks."""

    route: Route
    target: Target
    request_id: bytes | None
    template_key: bytes  # the URL, the headers that matter, and whether the body is large
    size = 0
    padding = 0  # before the body, so that the raw tensors after its JSON are aligned
    keep_alive = is_plain = is_framed = False

    def __init__(self, text: bytes) -> None:
        self.text, self.url = text, b""
        self.headers: dict[bytes, bytes] = {}
        self.hosts: list[bytes] = []
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(text + END_OF_HEAD)
        finally:
            del self._parser

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value = value.rstrip(b" \t")
        if name.lower() == b"host":
            self.hosts.append(value)

    def on_headers_complete(self) -> None:
        self.keep_alive = self._parser.should_keep_alive()
        self.is_plain = self._parser.get_http_version() == "1.1"


@lru_cache(maxsize=1024)
def parse_head(text: bytes) -> Head | None:
    """None leaves the request to uvicorn."""
    try:
        head = Head(text)
        check_host(head.hosts, "1.1")
        head.size = int(head.headers[b"content-length"])
        head.is_framed = HEADER_LENGTH in head.headers
        head.padding = -int(head.headers.get(HEADER_LENGTH, 0)) % _ALIGNMENT
    except _LEFT_TO_UVICORN:
        return None
    if not (head.is_plain and 0 < head.size <= LARGE_BYTES and _UNUSUAL.isdisjoint(head.headers)):
        return None
    path, _, query = head.url.partition(b"?")
    if b"#" in head.url or b"%" in path or not head.url.isascii():
        return None
    if (route := routes.match(path.decode())) is None:
        return None
    head.route, head.target = route, Target("POST", path.decode(), query)
    head.request_id = given_request_id(head.headers)
    lines = [b"%b:%b" % line for line in head.headers.items() if line[0].startswith(_MEANINGFUL)]
    head.template_key = b"\n".join([head.url, b"%d" % (head.size > SMALL_BYTES), *lines])
    return head
