"""Read the server-sent events of a `handle` hook that yields."""

from collections.abc import Iterable, Iterator
from typing import Any

import httpx
import orjson

from shapeserve.client.failures import from_message


def is_event_stream(reply: httpx.Response) -> bool:
    return bool(reply.headers.get("content-type", "").startswith("text/event-stream"))


def read_events(pieces: Iterable[bytes]) -> Iterator[Any]:
    """What the hook yielded. An error event raises."""
    buffer = bytearray()
    for piece in pieces:
        start = max(len(buffer) - 1, 0)
        buffer += piece
        while (end := buffer.find(b"\n\n", start)) >= 0:
            lines, start = bytes(buffer[:end]).split(b"\n"), 0
            del buffer[: end + 2]
            data = b"\n".join(line[6:] for line in lines if line.startswith(b"data: "))
            if b"event: error" in lines:
                raise from_message(data.decode())
            try:
                value = orjson.loads(data)
            except orjson.JSONDecodeError:  # the hook yielded bytes
                value = data
            yield value
