"""uvicorn's WebSocket connection, with its bytes in the worker's budget."""

import asyncio
from typing import Any, ClassVar

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State

from shapeserve.api.http.connection import UNCOUNTED_BYTES
from shapeserve.api.services import Services
from shapeserve.api.websocket.shortcut import EXTENSION, Shortcut

MAX_MESSAGE_BYTES = 16 << 20

_MAX_FRAGMENTS = 1 << 14


class WebSocketConnection(WebSocketsSansIOProtocol):
    services: ClassVar[Services]
    shortcut: Shortcut | None = None

    @classmethod
    def serving(cls, services: Services) -> type["WebSocketConnection"]:
        return type(cls.__name__, (cls,), {"services": services})

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._unread = self._held_bytes = 0
        self._is_awaited = False  # whether the app has dealt with all that it was given
        self._stalled: asyncio.TimerHandle | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.shortcut is not None:
            self.shortcut.close()
        self._count_bytes()
        if self._stalled is not None:
            self._stalled.cancel()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        admission, before = self.services.admission, self._held_bytes
        self._count_bytes()
        if self._held_bytes > before and admission.held_bytes > admission.most_bytes:
            self._fail(CloseCode.TRY_AGAIN_LATER, "the server has no room (--max-queue-bytes)")
        elif len(self.frames) > _MAX_FRAGMENTS:
            self._fail(CloseCode.MESSAGE_TOO_BIG, f"a message has at most {_MAX_FRAGMENTS} frames")

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if self.services.settings.fast_lane and not self.close_sent:
            self.scope["extensions"][EXTENSION] = self  # type: ignore[assignment]

    def send_text(self, text: bytes) -> None:
        if not self.transport.is_closing() and self.conn.state is State.OPEN:
            self.transport.write(Frame(Opcode.TEXT, text).serialize(mask=False))

    def send_receive_event_to_app(self) -> None:
        is_next = self._is_awaited and self.queue.empty() and self.writable.is_set()
        shortcut = (
            self.shortcut if is_next and len(self.frames) == 1 and not self.close_sent else None
        )
        if shortcut and shortcut.take(bytes(self.frames[0]), self.curr_msg_data_type == "text"):
            self.frames = []
            return
        self._unread += sum(map(len, self.frames))
        super().send_receive_event_to_app()

    async def receive(self) -> Any:
        self._is_awaited = True
        try:
            message = await super().receive()
        finally:
            self._is_awaited = False
        if self.queue.empty():
            self._unread = 0
            if self._held_bytes:
                self._count_bytes()
        return message

    def pause_writing(self) -> None:
        super().pause_writing()
        self._count_bytes()
        self._watch_reader(self.transport.get_write_buffer_size() + 1)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._count_bytes()
        if self._stalled is not None:
            self._stalled.cancel()

    def _watch_reader(self, before: int) -> None:
        """Drop a client that has stopped reading its replies."""
        if (unsent := self.transport.get_write_buffer_size()) >= before:
            self.transport.abort()
            return
        seconds = self.services.settings.sequence_idle_seconds
        self._stalled = self.loop.call_later(seconds, self._watch_reader, unsent)

    def _count_bytes(self) -> None:
        size = 0
        if not self.disconnected:
            size = (
                self._unread + len(self.conn.reader.buffer) + self.transport.get_write_buffer_size()
            )
            size += self.conn.current_size or 0
            size = size if size > UNCOUNTED_BYTES else 0
        self.services.admission.held_bytes += size - self._held_bytes
        self._held_bytes = size

    def _fail(self, code: CloseCode, reason: str) -> None:
        self.conn.fail(code, reason)
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_sent = True
        self.transport.close()

    def idle_since(self) -> None:
        """It is never closed to make room, since that would end its sequence."""
