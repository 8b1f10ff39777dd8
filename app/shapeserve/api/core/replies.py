"""A reply as a protocol encodes it, ready for a transport to send."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from shapeserve.errors import ShapeserveError
from shapeserve.wire.json_reply import dump_lazily, dumps

Headers = tuple[tuple[bytes, bytes], ...]
DescribeError = Callable[[ShapeserveError], dict[str, Any]]

PIECE_BYTES = 1 << 20
MAX_WHOLE_BYTES = 8 << 20  # a longer body is written in pieces

JSON = "application/json"
JSON_HEADERS: Headers = ((b"content-type", JSON.encode()),)

_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 503: ((b"retry-after", b"1"),)}


class LongBody(NamedTuple):
    """A body that is made as it is sent."""

    pieces: Iterator[bytes]
    size: int | None = None

    @classmethod
    def of(cls, *blocks: bytes | memoryview) -> "LongBody":
        views = [memoryview(block) for block in blocks]
        starts = ((view, at) for view in views for at in range(0, len(view), PIECE_BYTES))
        return cls((bytes(v[at : at + PIECE_BYTES]) for v, at in starts), sum(map(len, views)))


class Events(ABC):
    """A body whose pieces are sent as they come."""

    size = None

    def __aiter__(self) -> "Events":
        return self

    @abstractmethod
    async def __anext__(self) -> bytes:
        """It needs no task."""

    @abstractmethod
    def stop(self) -> None:
        """The client has left."""


ReplyBody: TypeAlias = bytes | LongBody | Events


class Reply(NamedTuple):
    body: ReplyBody
    headers: Headers = ()
    status: int = 200

    def in_pieces_if_long(self) -> "Reply":
        if isinstance(self.body, bytes) and len(self.body) > MAX_WHOLE_BYTES:
            return self._replace(body=LongBody.of(self.body))
        return self


def json_reply(document: Any) -> Reply:
    text = dump_lazily(document)
    return Reply(text if isinstance(text, bytes) else LongBody(text), JSON_HEADERS)


def error_reply(error: ShapeserveError, describe: DescribeError = ShapeserveError.to_json) -> Reply:
    headers = JSON_HEADERS + _ERROR_HEADERS.get(error.status, ())
    return Reply(dumps(describe(error)), headers, error.status)
