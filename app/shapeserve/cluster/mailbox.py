"""Questions between processes of one family, with no port and no file."""

import asyncio
import socket
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any


class Mailbox:
    """Made before forking, so it outlives whoever reads it: a replacement gets the waiting mail.

    Each letter is one end of a new pipe, which carries the question and then the answer.
    """

    def __init__(self) -> None:
        self._slot, self.inbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._slot.setblocking(False)

    async def ask(self, question: object) -> Any:
        """The answer, or None if the reader died first."""
        mine, theirs = Pipe()
        with mine:
            with theirs:
                while not self._post(theirs):
                    await asyncio.sleep(0.05)
            try:
                mine.send(question)
                await _readable(mine)
                return mine.recv()
            except (EOFError, OSError):
                return None

    def take(self) -> tuple[Any, Connection] | None:
        """Call when `inbox` is readable. None if the asker has died."""
        _, descriptors, _, _ = socket.recv_fds(self.inbox, 1, 1)
        if not descriptors:
            return None
        asker = Connection(descriptors[0])
        try:
            return asker.recv(), asker
        except (EOFError, OSError):
            asker.close()
            return None

    def _post(self, pipe: Connection) -> bool:
        try:
            socket.send_fds(self._slot, [b"?"], [pipe.fileno()])
        except BlockingIOError:
            return False
        return True


def answer(asker: Connection, reply: object) -> None:
    with asker:
        try:
            asker.send(reply)
        except OSError:
            return  # it gave up or died, and needs no answer


async def _readable(pipe: Connection) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(pipe.fileno())
