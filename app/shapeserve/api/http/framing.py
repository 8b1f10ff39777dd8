"""HTTP checks that the parser leaves out: the Host header, and the size of all but the body."""

import re

from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.serving.servable import SMALL_BYTES

MAX_HEADER_BYTES = 64 << 10

_PIECE_BYTES = 4 << 10
_CHUNK_BYTES = 20  # the longest size, and two line ends
_FIELD_OVERHEAD_BYTES = 150  # a tuple and two objects
_HOST = re.compile(rb"(\[[\w.:%~-]+\]|[\w.%~!$&'()*+,;=-]*)(:\d*)?")


def check_host(values: list[bytes], http_version: str) -> None:
    if not values and http_version == "1.1":
        raise InvalidRequest("an HTTP/1.1 request needs a Host header")
    if len(values) > 1:
        raise InvalidRequest("the request has more than one Host header")
    if values and not _HOST.fullmatch(values[0]):
        raise InvalidRequest("the Host header is not a host and a port")


class Framing:
    """Counts a request's headers, trailers and chunk extensions against the header limit.

    The parser reports only whole fields, and never padding or chunk extensions. Those are found
    by feeding it short pieces, and seeing how much of each came out as body.
    """

    def __init__(self) -> None:
        self.body_left = 0  # if its length is declared
        self._field_bytes = self._other_bytes = self._excused = self._body_bytes = self._fields = 0

    @property
    def held_bytes(self) -> int:
        """About what the request takes in memory, without a large body, which counts by itself."""
        is_small = self._body_bytes + max(self.body_left, 0) <= SMALL_BYTES
        head = max(self._field_bytes, self._other_bytes) + self._fields * _FIELD_OVERHEAD_BYTES
        return head + self._body_bytes * is_small

    @property
    def piece_bytes(self) -> int:
        """The most that the parser may be fed next."""
        return max(self.body_left, _PIECE_BYTES)

    def add_field(self, size: int) -> None:
        self._field_bytes += size
        self._fields += 1
        _check(self._field_bytes)

    def add_chunk(self) -> None:
        self._excused += _CHUNK_BYTES

    def add_body(self, size: int) -> None:
        self._excused += size
        self.body_left -= size
        self._body_bytes += size

    def add_piece(self, size: int) -> None:
        """Call once the parser has had it."""
        self._other_bytes += max(size - self._excused, 0)
        self._excused = 0
        _check(self._other_bytes)


def _check(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise TooLarge(
            f"the headers, trailers and chunk extensions are over {MAX_HEADER_BYTES} bytes",
            limit=MAX_HEADER_BYTES,
        )
