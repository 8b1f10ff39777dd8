"""Share new connections evenly among the workers.

Left to race, the first worker to wake takes most of a client's pool, and keeps it: its requests
then queue while the others idle.
"""

import asyncio
import math
import mmap
import resource
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_ABSENT = 1 << 30
_QUEUED = struct.Struct("24xI")  # of Linux's tcp_info, for a listener
_LOOK_AGAIN_SECONDS = 0.001
# To wake for each connection costs more than to refuse it, so in an overload they may collect.
_OVERLOADED_LOOK_SECONDS, _OVERLOAD_LASTS_SECONDS = 0.01, 0.05
_PATIENCE_SECONDS = 0.06  # for a worker that has fewer connections, but is busy or hung
_MAX_AT_ONCE = 128
_SHARE_OF_DESCRIPTORS = 0.75  # the rest are for models, stored state and gRPC


class ConnectionCounts:
    """Each worker's open connections. Make it before forking."""

    def __init__(self, slots: int) -> None:
        self.counts = memoryview(mmap.mmap(-1, 4 * slots)).cast("i")
        for slot in range(slots):
            self.leave(slot)

    def leave(self, slot: int) -> None:
        self.counts[slot] = _ABSENT


class Connections(set[Any]):
    """For uvicorn to keep its connections in, so that we hear of each one's end."""

    on_discard: Callable[[], None] | None = None

    def discard(self, connection: Any) -> None:
        super().discard(connection)
        if self.on_discard is not None:
            self.on_discard()

    def close_idle(self, most: int) -> None:
        """Close those that have been idle longest."""
        idle = {each: since for each in self if (since := each.idle_since()) is not None}
        for connection in sorted(idle, key=idle.__getitem__)[:most]:
            connection.transport.abort()  # a TLS close would wait for the client


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        loads: ConnectionCounts,
        slot: int,
        refused_at: Callable[[], float],
    ) -> None:
        """`refused_at` says when this worker last refused a request for overload."""
        self.connections, self._refused_at = Connections(), refused_at
        self._listener, self._loads, self._slot = listener, loads, slot
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._has_stopped = False

    def start(self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None) -> None:
        self._protocol, self._tls, self._loop = protocol, tls, asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self.connections.on_discard = self._publish
        self._publish()
        self._listen()

    async def stop(self, *, takes_rest: bool) -> None:
        """Returns when uvicorn knows of every plain connection that was accepted.

        If the port is closing, take the rest of its queue, which would be reset.
        """
        self._loop.remove_reader(self._listener.fileno())
        if self._timer is not None:
            self._timer.cancel()
        while takes_rest and self._accept():
            pass
        self._listener.close()
        self._has_stopped = True
        self._loads.leave(self._slot)  # so that the others take its share
        if self._opening:
            await asyncio.wait(self._opening, timeout=_PATIENCE_SECONDS)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._on_knock)

    def _on_knock(self) -> None:
        if not self._take_share() or self._is_overloaded():
            self._loop.remove_reader(self._listener.fileno())
            self._wait()

    def _is_overloaded(self) -> bool:
        return time.monotonic() - self._refused_at() < _OVERLOAD_LASTS_SECONDS

    def _wait(self, until: float | None = None, quota: int = 2) -> None:
        seconds = _OVERLOADED_LOOK_SECONDS if self._is_overloaded() else _LOOK_AGAIN_SECONDS
        until = until or self._loop.time() + _PATIENCE_SECONDS
        self._timer = self._loop.call_later(seconds, self._look_again, until, quota)

    def _look_again(self, until: float, quota: int) -> None:
        if self._loop.time() > until:  # more each turn, since a flood makes the turns long
            self._take(quota)
            quota = min(2 * quota, _MAX_AT_ONCE)
        if not self._take_share():
            self._wait(until, quota)
        elif self._is_overloaded():
            self._wait()
        else:
            self._listen()

    def _take_share(self) -> bool:
        """Accept this worker's share. False if connections are left waiting."""
        if not (waiting := self._waiting()):
            return True
        counts = [count for count in self._loads.counts if count != _ABSENT]
        share = math.ceil((sum(counts) + waiting) / len(counts)) - self._loads.counts[self._slot]
        return self._take(min(share, waiting, _MAX_AT_ONCE)) == waiting

    def _take(self, most: int) -> int:
        self._make_room(most)
        taken = 0
        while taken < most and self._accept():
            taken += 1
        return taken

    def _make_room(self, wanted: int) -> None:
        """Idle connections last for minutes, and must not use up the descriptors meanwhile."""
        allowed = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS)
        excess = self._loads.counts[self._slot] + wanted - allowed
        if wanted > 0 and excess > 0:
            self.connections.close_idle(excess + allowed // 16)  # more, since finding them is slow

    def _waiting(self) -> int:
        """The length of the listener's queue where the system tells it, or else 0 or 1."""
        with suppress(AttributeError, OSError, struct.error):
            info = self._listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUED.size)
            if queued := _QUEUED.unpack(info)[0]:
                return int(queued)
        return len(self._poll.poll(0))

    def _accept(self) -> bool:
        try:
            client, _ = self._listener.accept()
        except OSError:  # another worker took it, or there are no descriptors left
            return False
        self._opening.add(task := self._loop.create_task(self._open(client)))
        task.add_done_callback(self._opened)
        self._publish()
        return True

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or its handshake failed
            await self._loop.connect_accepted_socket(self._protocol, client, ssl=self._tls)

    def _opened(self, task: asyncio.Task[None]) -> None:
        self._opening.discard(task)
        self._publish()

    def _publish(self) -> None:
        if not self._has_stopped:
            self._loads.counts[self._slot] = len(self.connections) + len(self._opening)
