"""Connections between the workers of one server, with no port and no file."""

import asyncio
import pickle
import socket
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shapeserve.serving.peers.worker_group import WorkerGroup

_LENGTH_BYTES = 8
_MAX_IDLE = 64  # to each worker
_RETRY_SECONDS = 0.005


class Link:
    """Only the server's own processes can hold an end, so its messages may be pickles."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def on(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def is_closed(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: object) -> None:
        if self._writer.is_closing():
            raise ConnectionError
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.writelines((len(data).to_bytes(_LENGTH_BYTES), data))

    async def receive(self) -> Any:
        """Raises `ConnectionError` if the other end has closed."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionError from None

    def close(self) -> None:
        self._writer.close()


class Links:
    """Make it before forking. A worker connects by sending the other one end of a socket pair."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._pairs: list[tuple[socket.socket, socket.socket]] = []
        self._idle: defaultdict[int, list[Link]] = defaultdict(list)

    def open(self) -> None:
        """Only a supervisor needs to, since a process that never forks has no one to reach."""
        self._pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(self._group.slots)]
        for end in (end for pair in self._pairs for end in pair):
            end.setblocking(False)

    @contextmanager
    def listening(self, serve: Callable[[Link], Coroutine[Any, Any, None]]) -> Iterator[None]:
        loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()

        async def serve_one(end: socket.socket) -> None:
            link = await Link.on(end)
            try:
                with suppress(ConnectionError):
                    await serve(link)
            finally:
                link.close()

        def accept() -> None:
            for end in self._arrived(self._group.slot):
                tasks.add(task := loop.create_task(serve_one(end)))
                task.add_done_callback(tasks.discard)

        inbox = self._pairs[self._group.slot][1] if self._pairs else None
        if inbox:
            loop.add_reader(inbox, accept)
        try:
            yield
        finally:
            if inbox:
                loop.remove_reader(inbox)
            for task in tasks:
                task.cancel()

    async def take(self, slot: int) -> Link:
        """For one exchange. Then close it, or `put_back` one that ended in order."""
        while self._idle[slot]:
            if not (link := self._idle[slot].pop()).is_closed:
                return link
            link.close()
        while True:
            mine, theirs = socket.socketpair()
            with theirs, suppress(BlockingIOError):
                socket.send_fds(self._pairs[slot][0], [b"?"], [theirs.fileno()])
                break
            mine.close()
            await asyncio.sleep(_RETRY_SECONDS)
        return await Link.on(mine)

    def put_back(self, slot: int, link: Link) -> None:
        if len(self._idle[slot]) < _MAX_IDLE:
            self._idle[slot].append(link)
        else:
            link.close()

    def worker_died(self, slot: int) -> None:
        """Called by the supervisor, so that nobody waits for a connection that was never taken."""
        for end in self._arrived(slot):
            end.close()

    def _arrived(self, slot: int) -> Iterator[socket.socket]:
        with suppress(BlockingIOError):
            while True:
                for descriptor in socket.recv_fds(self._pairs[slot][1], 1, 1)[1]:
                    yield socket.socket(fileno=descriptor)
