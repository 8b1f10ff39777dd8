"""uvicorn's HTTP connection, with the limits that only the connection can keep."""

import asyncio
import time
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from shapeserve.api.app import App
from shapeserve.api.exchange import error_reply
from shapeserve.errors import InvalidRequest, ShapeserveError, TooLarge

MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    app_served: ClassVar[App]
    read_timeout_seconds: ClassVar[float]

    @classmethod
    def serving(cls, app: App) -> type["Connection"]:
        seconds = app.registry.settings.read_timeout_seconds
        return type(cls.__name__, (cls,), {"app_served": app, "read_timeout_seconds": seconds})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.in_message = False
        self._header_bytes = -1
        self._progress: object = None
        self._progress_at = 0.0
        self._inspect()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inspector.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(InvalidRequest("the request is not valid HTTP/1.1"))
        else:
            if self.cycle is not None and self.cycle.scope is self.scope:
                self._header_bytes = -1
            else:
                # The first piece is not counted: it may be mostly the previous request's body.
                self._header_bytes += 1 if self._header_bytes < 0 else len(data)
                if self._header_bytes > MAX_HEADER_BYTES:
                    self._refuse(TooLarge(f"the headers are over {MAX_HEADER_BYTES} bytes"))

    def on_message_begin(self) -> None:
        self.in_message = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self.in_message = False
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's HttpClient offers HTTP/2 on every request, and the parser then drops the body."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(InvalidRequest("this server is not a proxy"))
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ShapeserveError) -> None:
        body = error_reply(error).body
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[error.status] + head % len(body) + body)
        self.transport.close()

    def _inspect(self) -> None:
        """Drop a client that has stopped sending its headers, or stopped reading its reply."""
        unsent = self.transport.get_write_buffer_size()
        answered = self.cycle is None or self.cycle.response_complete
        waiting_on_client = unsent or (answered and self.timeout_keep_alive_task is None)
        progress, now = (self.cycle, unsent), time.monotonic()
        if progress != self._progress or not waiting_on_client:
            self._progress, self._progress_at = progress, now
        self._inspector = self.loop.call_later(self.read_timeout_seconds / 4, self._inspect)
        if now - self._progress_at >= self.read_timeout_seconds:
            self.transport.abort()
