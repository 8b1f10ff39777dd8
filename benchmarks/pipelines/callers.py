"""Callers that each keep to one connection, which wrk's cannot. They parse no JSON."""

import asyncio
import time
from collections.abc import Callable, Generator

import uvloop

from benchmarks.routes import Disqualified

_HANDSHAKE = (
    "GET {} HTTP/1.1\r\nhost: x\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
    "sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)

Script = Generator[bytes, bytes, None]  # yields each message, and is sent the reply to it


def handshake(path: str) -> bytes:
    return _HANDSHAKE.format(path).encode()


def frame(payload: bytes, *, is_text: bool) -> bytes:
    """Of 126 to 65,535 bytes. Its mask is zeros, which the server applies as it would any."""
    return bytes([0x81 if is_text else 0x82, 0xFE]) + len(payload).to_bytes(2) + bytes(4) + payload


def post(path: bytes, body: bytes) -> bytes:
    return b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (path, len(body), body)


class _Caller(asyncio.Protocol):
    """Sends its next message when a reply has ended, which a JSON reply shows by its braces."""

    def __init__(self, script: Script, until: float) -> None:
        self._script, self._until = script, until
        self._pending = b""
        self.replies: list[bytes] = []
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.write(next(self._script))

    def data_received(self, data: bytes) -> None:
        reply, self._pending = self._pending + data, b""
        if reply.endswith(b"]}}}"):
            self.replies.append(reply)
        elif b'"error"' in reply:
            self.done.set_exception(Disqualified(reply.decode(errors="replace")))
        elif not reply.startswith(b"HTTP/1.1 101"):
            self._pending = reply
            return
        if time.perf_counter() < self._until and not self.done.done():
            self._transport.write(self._script.send(reply))
        else:
            self._transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_result(None)


def call(
    port: int, count: int, seconds: float, script: Callable[[int], Script]
) -> tuple[float, list[list[bytes]]]:
    """The replies a second, and each caller's replies."""

    async def run() -> tuple[float, list[list[bytes]]]:
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        callers = [_Caller(script(number), started + seconds) for number in range(count)]
        for caller in callers:
            await loop.create_connection(lambda caller=caller: caller, "127.0.0.1", port)
        async with asyncio.timeout(seconds + 30):
            await asyncio.gather(*(caller.done for caller in callers))
        replies = [caller.replies for caller in callers]
        return sum(map(len, replies)) / (time.perf_counter() - started), replies

    return uvloop.run(run())
