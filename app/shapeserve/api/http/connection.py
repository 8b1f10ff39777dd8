"""uvicorn's HTTP connection, with the limits that only the connection can keep."""

import asyncio
import fcntl
import sys
import termios
import time
from collections import deque
from collections.abc import Iterable, Sized
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from shapeserve.api.core.replies import error_reply
from shapeserve.api.http.framing import Framing, check_host
from shapeserve.api.http.half_close import HalfClosedTransport
from shapeserve.api.services import Services
from shapeserve.errors import InvalidRequest, ShapeserveError

UNCOUNTED_BYTES = 8 << 10  # about what a connection takes anyway

_LINGER_BYTES = 1 << 20
_LAST_REQUEST_SECONDS = 1  # in a shutdown, for a client that is between two requests
_NOTHING = memoryview(b"")
_REFUSAL: Any = object()  # in place of a cycle, among the pipelined requests


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


class Connection(HttpToolsProtocol):
    services: ClassVar[Services]

    @classmethod
    def serving(cls, services: Services) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"services": services})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self.in_message = self._in_body = False
        self._framing: Framing | None = None
        self._refusal: ShapeserveError | None = None
        self._discarded_bytes = 0
        self._progress: object = None
        self._progress_at = 0.0
        self._answered_at: float | None = None
        self._unparsed = _NOTHING  # behind a pipelined request
        self._unanswered: deque[int] = deque()  # the bytes of each request that has arrived whole
        self._running: RequestResponseCycle | None = None
        self._held_bytes = 0
        self.is_draining = False
        self._inspect()
        if self.server_state.lame_duck:
            self.shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timers()
        if self._running is not None:  # uvicorn tells only the last of the pipelined requests
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)
        self._hold(0)

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open, for a client that may still want its reply."""
        cycle, transport = self.cycle, self.transport
        if cycle is None or cycle.response_complete or self._is_body_arriving():
            return False
        if self.scheme == "https":  # asyncio's TLS closes it whatever we say
            return False
        cycle.keep_alive = False
        if not (cycle.response_started or isinstance(transport, HalfClosedTransport)):
            cycle.transport = self.transport = HalfClosedTransport(transport)  # type: ignore[assignment]
        return True

    def _is_body_arriving(self) -> bool:
        return self._in_body

    def shutdown(self) -> None:
        """To close an idle connection at once would lose a request that is on its way."""
        self.retire(within=0)  # every reply from now on says that it is the last
        self.is_draining, self.timeout_keep_alive = True, _LAST_REQUEST_SECONDS
        if self.cycle is None or self.cycle.response_complete:
            self._unset_keepalive_if_required()
            close = self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(_LAST_REQUEST_SECONDS, close)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._count_bytes()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._count_bytes()

    def _count_bytes(self) -> None:
        """Count what no request does: heads, small bodies, pipelined bytes and unsent replies."""
        size = sum(self._unanswered) + len(self._unparsed)
        size += sum(len(cycle.body) for cycle, _ in self.pipeline if cycle is not _REFUSAL)
        size += self._framing.held_bytes if self._framing else 0
        size += self.transport.get_write_buffer_size() if self.flow.write_paused else 0
        self._hold(size if size > UNCOUNTED_BYTES and self in self.connections else 0)

    def _hold(self, size: int) -> None:
        self.services.admission.held_bytes += size - self._held_bytes
        self._held_bytes = size

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            self._discarded_bytes += len(data)
            if self._discarded_bytes > _LINGER_BYTES:
                self.transport.close()
            return
        self._take(memoryview(bytes(self._unparsed) + data if self._unparsed else data))

    def _take(self, data: memoryview) -> None:
        try:
            self._unparsed, before = _NOTHING, self._held_bytes
            self._parse(data)
            self._count_bytes()
            if self._held_bytes > before and self.in_message:
                self.services.admission.require_room()
        except ShapeserveError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            ours = error.__context__  # the parser wraps what its callbacks raise
            invalid = InvalidRequest("the request is not valid HTTP/1.1")
            self._refuse(ours if isinstance(ours, ShapeserveError) else invalid)

    def _parse(self, rest: memoryview) -> None:
        while rest:
            if self.pipeline:  # a parsed request takes many times its size
                self._unparsed = rest
                return
            framing = self.framing
            piece = rest[: framing.piece_bytes]
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                rest = rest[upgrade.args[0] :]
                if self._opens_websocket() and not rest:
                    self._become_websocket()
                    return
                self._decline_upgrade()
                continue
            rest = rest[len(piece) :]
            if framing is self._framing:  # or some of the piece may be the next request's
                framing.add_piece(len(piece))

    @property
    def framing(self) -> Framing:
        """The count for the request that is arriving."""
        if self._framing is None:
            self._framing = Framing()
        return self._framing

    def on_message_begin(self) -> None:
        self.in_message = True
        self._unset_keepalive_if_required()
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self.framing.add_field(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.framing.add_field(len(name) + len(value) + len(b": \r\n"))
        if not self._in_body:  # a trailer has passed no proxy's checks, so it is dropped
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        version = self.parser.get_http_version()
        check_host([value for name, value in self.headers if name == b"host"], version)
        self.framing.body_left = int(dict(self.headers).get(b"content-length", 0))
        self.expect_100_continue &= version == "1.1"
        self._unset_keepalive_if_required()
        super().on_headers_complete()
        self._in_body = True

    def on_chunk_header(self) -> None:
        self.framing.add_chunk()

    def on_body(self, body: bytes) -> None:
        self.framing.add_body(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_message = self._in_body = False
        if self._framing and self.cycle and not self.cycle.response_complete:
            self._unanswered.append(self._framing.held_bytes)
        self._framing = None
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answered_at = time.perf_counter()
        self._running = None
        while len(self._unanswered) > len(self.pipeline):
            self._unanswered.popleft()
        super().on_response_complete()
        if self._unparsed and not (self.pipeline or self.transport.is_closing()):
            self._take(self._unparsed)
        elif self._held_bytes:
            self._count_bytes()

    def idle_since(self) -> float | None:
        """When it was last used, or None unless it is between two requests and so safe to close."""
        is_answered = self.cycle is None or self.cycle.response_complete
        is_busy = self.in_message or not is_answered or self.transport.get_write_buffer_size()
        return None if is_busy or self.transport.is_closing() else self._last_used()

    def _last_used(self) -> float | None:
        return self._answered_at

    def _opens_websocket(self) -> bool:
        is_idle = (self.cycle is None or self.cycle.response_complete) and not self.is_draining
        is_stream = self.url.partition(b"?")[0].endswith(b"/stream") and self.url.isascii()
        return (
            is_idle and is_stream and self.parser.get_method() == b"GET" and self._should_upgrade()
        )

    def _become_websocket(self) -> None:
        """From here on, the transport tells this object nothing."""
        self._stop_timers()
        self.scope["method"] = "GET"
        self.handle_websocket_upgrade()

    def _stop_timers(self) -> None:
        self._inspector.cancel()
        self._unset_keepalive_if_required()  # after a reset, uvicorn leaves it holding all this

    def _decline_upgrade(self) -> None:
        """Java's HttpClient offers HTTP/2 on every request, and the parser then drops the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            raise InvalidRequest("this server is not a proxy")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._parse(memoryview(b"\r\n".join([*lines, b"", b""])))

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = None if cycle is _REFUSAL else cycle
        if cycle is _REFUSAL:
            self._send_refusal()
            return
        if cycle.scope["method"] == "POST":
            cycle.transport = _HeadWithBody(cycle.transport)  # type: ignore[assignment]
        if cycle.waiting_for_100_continue:
            app = partial(_closing_if_unasked, cycle, app)
        super()._start_asgi_task(cycle, app)

    def _refuse(self, error: ShapeserveError) -> None:
        """End the connection, once the requests before this one are answered."""
        if self.in_message and not self._in_body:  # the connection lingers, but not its head
            self.headers.clear()
            self.url, self.parser = b"", httptools.HttpRequestParser(self)
        self._framing, self._unparsed = None, _NOTHING
        self._count_bytes()
        self._refusal, self.in_message, cycle = error.with_traceback(None), True, self.cycle
        if not self._in_body:
            must_wait = cycle is not None and not cycle.response_complete
        elif must_wait := bool(self.pipeline):
            self.pipeline.popleft()
        elif cycle.response_started:
            self.transport.close()
            return
        else:
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
        if must_wait:
            self.flow.pause_reading()
            self.pipeline.appendleft((_REFUSAL, self.app))
        else:
            self._send_refusal()

    def _send_refusal(self) -> None:
        if self._refusal is None or self.transport.is_closing():
            return
        text, headers, status = error_reply(self._refusal)
        body = cast(bytes, text)  # an error is never long
        headers += (
            *self.server_state.default_headers,
            (b"content-length", b"%d" % len(body)),
            (b"x-request-id", self.services.admission.new_request_id()),
            (b"connection", b"close"),
        )
        self.transport.write(b"".join([STATUS_LINE[status], header_lines(headers), b"\r\n", body]))
        self.cycle = None  # type: ignore[assignment]
        # Closing over unread bytes sends a reset, which can destroy replies that are on their way.
        if self.transport.can_write_eof():
            self.transport.write_eof()
            self.flow.resume_reading()
        else:
            self.transport.close()

    def _inspect(self) -> None:
        """Drop a client that has stopped sending its headers, or stopped reading its reply."""
        unsent = self.transport.get_write_buffer_size()
        answered = self.cycle is None or self.cycle.response_complete
        may_idle = self.timeout_keep_alive_task is not None and not self.in_message
        waiting_on_client = unsent or (answered and not may_idle)
        progress, now = (self.cycle, unsent, unsent and self._unacknowledged()), time.monotonic()
        if progress != self._progress or not waiting_on_client:
            self._progress, self._progress_at = progress, now
        seconds = self.services.settings.read_timeout_seconds
        period = min(seconds, self.timeout_keep_alive) / 4
        self._inspector = self.loop.call_later(period, self._inspect)
        if now - self._progress_at >= seconds:
            self.transport.abort()

    def _unacknowledged(self) -> int:
        """The kernel takes no more from us until a slow reader has got through megabytes."""
        with suppress(OSError, ValueError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            count = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(count, sys.byteorder)
        return 0


class _Flow(FlowControl):
    """Reads no more while requests wait their turn, where uvicorn would queue any number."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _HeadWithBody:
    """Writes a reply's head with its body, since a write costs more than a whole refusal.

    The head of a reply of unknown length goes at once, for its body may be slow to come.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self._has_begun = transport, b"", False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif self._has_begun or b"\r\ncontent-length: " not in data:
            self._transport.write(data)
        else:
            self._head = data
        self._has_begun = True


async def _closing_if_unasked(
    cycle: RequestResponseCycle, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """A client that was not told to continue may send its body, or its next request."""

    async def send_or_close(message: Any) -> None:
        if cycle.waiting_for_100_continue and cycle.more_body and not cycle.body:
            cycle.keep_alive = False
        await send(message)

    await app(scope, receive, send_or_close)
