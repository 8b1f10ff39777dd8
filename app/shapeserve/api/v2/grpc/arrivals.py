"""Count gRPC's messages in the byte budget while they arrive, and refuse those that pass it.

gRPC for Python has no memory quota, and shows a message only when it is whole. But Linux says how
much each connection has received, and what has not come out as messages is still inside gRPC.
"""

import asyncio
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias
from urllib.parse import unquote

import grpc

from shapeserve.api.core.request_context import Admission
from shapeserve.serving.servable import SMALL_BYTES

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_TICK_SECONDS = 0.05
_RECEIVED = struct.Struct("128xQ")  # of Linux's tcp_info
# More than a call's headers, and than the share that frames and TLS take.
_CALL_BYTES, _FRAMING_SHARE = 1024, 1 / 256
_UNSWEPT_CONNECTIONS = 1024
_NOT_FOUND = -1


def peer_address(peer: str) -> tuple[str, str]:
    """The host and the port in gRPC's name for a client."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), port


class _Connection:
    def __init__(self) -> None:
        self.reads: dict[asyncio.Timeout, None] = {}  # oldest first
        self.descriptor: int | None = None  # looked for only once a read has been slow
        self.peer: object = None  # as its socket says
        self.explained = 0  # of the bytes received, by messages that have left gRPC
        self.held = 0
        self.was_reading = False

    def received(self) -> int | None:
        if self.descriptor is None or self.descriptor == _NOT_FOUND:
            return None
        with suppress(OSError, struct.error), _borrowed(self.descriptor) as own:
            if own.getpeername() == self.peer:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
                return int(_RECEIVED.unpack(info)[0])
        self.descriptor = None  # it has closed, and another connection may have its address
        return None


class Arrivals:
    port = 0  # gRPC's, once it is known

    def __init__(self, admission: Admission, max_message_bytes: int) -> None:
        self._admission, self._max_message_bytes = admission, max_message_bytes
        self._connections: defaultdict[str, _Connection] = defaultdict(_Connection)
        self._reading: dict[str, _Connection] = {}
        self._sweep_at = _UNSWEPT_CONNECTIONS
        self._is_ticking = False

    async def read(self, context: Context) -> bytes | None:
        """The next message, if there is one. After `Overloaded`, end the call at once."""
        peer = context.peer()
        connection = self._reading[peer] = self._connections[peer]
        if connection.descriptor == _NOT_FOUND and not connection.reads:
            connection.descriptor = None  # the address may be a new connection's
        self._tick_soon()
        try:
            async with asyncio.timeout(None) as read:
                connection.reads[read] = None
                message: object = await context.read()
        except TimeoutError:
            raise self._admission.no_room() from None
        finally:
            connection.reads.pop(read, None)
        size = len(message) if isinstance(message, bytes) else 0
        size += _CALL_BYTES + int(size * _FRAMING_SHARE)
        connection.explained += size
        self._hold(connection, connection.held - size)
        return message if isinstance(message, bytes) else None

    def _hold(self, connection: _Connection, size: int) -> None:
        size = max(min(size, len(connection.reads) * self._max_message_bytes), 0)
        self._admission.held_bytes += size - connection.held
        connection.held = size

    def _tick_soon(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking, reading = False, self._reading.values()
        is_lost = any(c.was_reading and c.reads and c.descriptor is None for c in reading)
        if is_lost or len(self._connections) > self._sweep_at:
            self._find_descriptors()
        for connection in reading:
            self._measure(connection)
        self._refuse_excess()
        self._reading = {peer: each for peer, each in self._reading.items() if each.reads}
        if self._reading:
            self._tick_soon()

    def _measure(self, connection: _Connection) -> None:
        connection.was_reading, received = bool(connection.reads), connection.received()
        self._hold(connection, 0 if received is None else received - connection.explained)
        if received is not None:  # the rest was thrown away, or is an error of the estimate
            connection.explained = received - connection.held

    def _refuse_excess(self) -> None:
        """Those with most still to come go first, so that some get through."""
        admission = self._admission
        large = [each for each in self._reading.values() if each.held > SMALL_BYTES]
        for connection in sorted(large, key=lambda each: each.held / len(each.reads)):
            while connection.reads and admission.held_bytes > admission.settings.max_queue_bytes:
                connection.reads.popitem()[0].reschedule(0)
                self._hold(connection, connection.held)

    def _find_descriptors(self) -> None:
        """Also forgets the connections that have closed."""
        found = {}
        with suppress(OSError):
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError, IndexError), _borrowed(descriptor) as own:
                    if own.getsockname()[1] == self.port:
                        host, port, *_ = name = own.getpeername()
                        found[host.removeprefix("::ffff:"), str(port)] = descriptor, name
        for peer, connection in list(self._connections.items()):
            host, port = peer_address(peer)
            place = found.get((host.partition("%")[0], port), (_NOT_FOUND, None))
            connection.descriptor, connection.peer = place
            if connection.descriptor == _NOT_FOUND and peer not in self._reading:
                del self._connections[peer]
        self._sweep_at = 2 * len(self._connections) + _UNSWEPT_CONNECTIONS


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    own = socket.socket(fileno=descriptor)
    try:
        yield own
    finally:
        own.detach()
