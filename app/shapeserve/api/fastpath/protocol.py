"""Answer plain inference requests straight from the connection's callbacks.

A task and an ASGI cycle cost more than a small model does, so this drives the handler's coroutines
by itself. Chunked, compressed, huge, slow and pipelined requests go to uvicorn, byte for byte.
"""

import asyncio
import math
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from shapeserve.api.auth import Peer
from shapeserve.api.core.alarm import Alarm
from shapeserve.api.core.long_replies import write_pieces
from shapeserve.api.core.replies import (
    JSON_HEADERS,
    Events,
    Headers,
    LongBody,
    Reply,
    ReplyBody,
    error_reply,
)
from shapeserve.api.core.request_context import Admission, ClientGone, RequestContext
from shapeserve.api.core.task_request import deadline_exceeded
from shapeserve.api.fastpath.body_buffer import BodyBuffer
from shapeserve.api.fastpath.header_cache import END_OF_HEAD, MAX_HEAD_BYTES, Head, parse_head
from shapeserve.api.fastpath.step_templates import StepTemplates
from shapeserve.api.fastpath.template_cache import Template, TemplateCache, Timing
from shapeserve.api.http.connection import UNCOUNTED_BYTES, Connection, header_lines
from shapeserve.api.services import Services
from shapeserve.errors import ShapeserveError
from shapeserve.serving.servable import SMALL_BYTES, Deliver, Outcome, Servable
from shapeserve.tensors.signature import Tensors
from shapeserve.wire import Body

_JSON_OK = STATUS_LINE[200] + header_lines(JSON_HEADERS)
_HEAD = b"%b%b%b%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n%b"
_CHUNKED = b"transfer-encoding", b"chunked"
_WORTH_NOT_COPYING_BYTES = 32 << 10
_LULL_SECONDS = 0.005


@lru_cache(maxsize=1024)
def _version_line(version: str) -> bytes:
    return b"x-model-version: %b\r\n" % version.encode()


class _Request(RequestContext):
    """Also stands in for uvicorn's cycle, so that pipelining and draining wait for it."""

    is_inference = True
    body: Body = b""
    seconds = due = 0.0  # of the deadline
    response_started = response_complete = disconnected = False
    is_whole = False  # whether the end of a long reply was written
    message_event = asyncio.Event()  # uvicorn sets it, and nobody waits for it

    def __init__(self, admission: Admission, head: Head, peer: Peer) -> None:
        # As the base class does, but with what the cached head has already worked out.
        self.started, self.id = perf_counter(), head.request_id or admission.new_request_id()
        self.admission, self.target, self.headers = admission, head.target, head.headers
        self.peer, self.route = peer, head.route.template
        self.head, self.keep_alive = head, head.keep_alive

    async def read_body(self) -> Body:
        body, self.body = self.body, b""
        return body

    def set_deadline(self, seconds: float) -> None:
        self.seconds, self.due = seconds, perf_counter() + seconds

    @types.coroutine
    def run(
        self, servable: Servable, feeds: Tensors, outputs: tuple[str, ...]
    ) -> Generator[object, Tensors, Tensors]:
        """The connection submits it, so that its outcome resumes the handler with no future."""
        return (yield servable, feeds, outputs)


class _Traffic:
    """The last request on any of the worker's connections."""

    def __init__(self) -> None:
        self._connection, self._at = 0, 0.0

    def is_alone(self, connection: object, now: float) -> bool:
        """Notes a request, and says whether no other connection has lately sent one."""
        alone = id(connection) == self._connection or now - self._at > _LULL_SECONDS
        self._connection, self._at = id(connection), now
        return alone


class FastPath(Connection):
    _templates: ClassVar[TemplateCache]
    _step_templates: ClassVar[StepTemplates]
    _traffic: ClassVar[_Traffic] = _Traffic()

    @classmethod
    def serving(cls, services: Services) -> type[Connection]:
        shared = {
            "services": services,
            "_templates": TemplateCache(services.manager),
            "_step_templates": StepTemplates(services.manager, services.sequences),
        }
        return type(cls.__name__, (cls,), shared)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._request: _Request | None = None  # from its head until its reply
        self._buffer: BodyBuffer | None = None  # its body, until that is whole
        self._steps: Coroutine[Any, Any, Reply] | None = None
        self._cancel: Callable[[], object] | None = None  # ends what the request waits for
        # While its run is awaited. It has the feeds if a shadow needs them.
        self._shortcut: tuple[Template, Servable, Tensors | None] | None = None
        self._is_alone = False
        self._alarm = Alarm()
        self._default_headers: object = None  # uvicorn replaces them each second
        self._default_lines = b""
        self._admission, self._handler = self.services.admission, self.services.handler
        self._record = self.services.access_log.record
        self._always_fits = min(SMALL_BYTES, self._admission.limits.max_body_bytes)
        super().connection_made(transport)
        (address, _), (server, _) = self.client or ("", 0), self.server or ("", 0)
        self._peer = Peer(address, server, self.scheme or "http")
        is_encrypted = transport.get_extra_info("sslcontext") is not None
        self._descriptor = None if is_encrypted else transport.get_extra_info("socket").fileno()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._request is not None:
            self._abort(self._request, ClientGone())

    def _stop_timers(self) -> None:
        super()._stop_timers()
        self._alarm.cancel()

    # Reading a request

    def data_received(self, data: bytes) -> None:
        if self._buffer is not None and self._request is not None:
            self._gather(self._request, self._buffer, data)
            return
        is_idle = not self.in_message and (self.cycle is None or self.cycle.response_complete)
        end = data.find(END_OF_HEAD, 0, MAX_HEAD_BYTES) if data[:5] == b"POST " else -1
        if end < 0 or not is_idle or self.flow.write_paused or not (head := parse_head(data[:end])):
            super().data_received(data)
            return
        if self.is_draining or self._admission.held_bytes > self._admission.most_bytes:
            super().data_received(data)
            return
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        self._framing = None
        request = _Request(self._admission, head, self._peer)
        self._request = self.cycle = request  # type: ignore[assignment]
        if len(data) - end - 4 == head.size <= self._always_fits and not head.padding:
            self._start(request, data[end + 4 :])
        elif self._may_await_body(request):
            self._buffer = BodyBuffer(head.size, head.padding, self._descriptor)
            self._gather(request, self._buffer, memoryview(data)[end + 4 :])
        else:
            self._hand_over(request, data[end + 4 :])

    def _may_await_body(self, request: _Request) -> bool:
        """Holds its bytes before they come, while that leaves most of the budget to others."""
        admission, size = self._admission, request.head.size
        try:
            self._handler.admit(request, request.head.route)
            if size > self._always_fits:
                admission.limits.check_body(size)
                if admission.held_bytes + size > admission.settings.max_queue_bytes // 4:
                    return False
            if size > UNCOUNTED_BYTES:
                request.hold(size)
        except ShapeserveError:
            return False  # through uvicorn it is refused too, and the rest of it is read past
        return True

    def _gather(self, request: _Request, buffer: BodyBuffer, piece: bytes | memoryview) -> None:
        if len(piece) > buffer.missing:
            self._hand_over(request, buffer.received() + piece)
            return
        buffer.add(piece)
        if not buffer.missing:
            self._buffer = None
            self._start(request, buffer.body)

    def _hand_over(self, request: _Request, body: Body) -> None:
        request.release()
        self._request = self._buffer = self.cycle = None  # type: ignore[assignment]
        super().data_received(b"".join([request.head.text, END_OF_HEAD, body]))

    def _is_body_arriving(self) -> bool:
        return self._buffer is not None or super()._is_body_arriving()

    # Handling it

    def _start(self, request: _Request, body: Body) -> None:
        self._is_alone = self._traffic.is_alone(self, request.started)
        if step := self._step_templates.begin(request.head, body, request):
            (template, servable, feeds), has_shadow = step, False
        elif matched := self._templates.match(request.head, body, request):
            template, served, feeds, has_shadow = matched
            request.lease, servable = served.acquire(), served
            request.model, request.version = servable.id, servable.version
        else:
            self._steps = self._take_every_step(request, body)
            self._resume(None)
            return
        self._shortcut = template, servable, feeds if has_shadow else None
        request.seconds, request.due = template.seconds, perf_counter() + template.seconds
        if template.has_terms:
            request.priority = template.call.priority
            request.stated_deadline = request.due if template.is_deadline_stated else None
        self._submit(request, servable, feeds, template.outputs, self._end_shortcut)

    async def _take_every_step(self, request: _Request, body: Body) -> Reply:
        request.body = body
        prepared = await self._handler.prepare(request, request.head.route)
        if isinstance(prepared, Reply):
            return prepared
        timing = Timing(request.seconds, request.stated_deadline is not None)
        templates = self._step_templates if prepared.servable.is_stateful else self._templates
        templates.learn(request.head, body, prepared, timing)
        return await self._handler.run(request, prepared)

    def _end_shortcut(self, outcome: Outcome) -> None:
        if (request := self._request) is None or self._shortcut is None:
            return
        template, servable, feeds = self._shortcut
        if isinstance(outcome, Exception):
            self._reply(request, *error_reply(request.fail(outcome)))
            return
        if feeds is not None:
            self._handler.offer_to_shadow(template.call, servable, feeds, outcome, request.started)
        try:
            body = template.quick_reply(request, outcome)
        except ShapeserveError as error:
            self._reply(request, *error_reply(request.fail(error)))
            return
        if body:
            self._reply(request, body, JSON_HEADERS, 200)
        else:
            self._steps = self._respond(request, template, servable, outcome)
            self._resume(None)

    async def _respond(
        self, request: _Request, template: Template, servable: Servable, results: Tensors
    ) -> Reply:
        reply = await self._handler.respond(request, template.call, servable, results)
        template.learn_reply(reply, results)
        return reply

    def _resume(self, outcome: Outcome | None) -> None:
        """Do what a task would: run the steps until they wait, and arrange to be called again."""
        if (request := self._request) is None or (steps := self._steps) is None:
            return
        try:
            if isinstance(outcome, Exception):
                awaited = steps.throw(outcome)
            else:
                awaited = steps.send(outcome)
        except StopIteration as stop:
            self._reply(request, *stop.value)
        except Exception as error:
            self._reply(
                request, *error_reply(request.fail(error), request.head.route.call.error_document)
            )
        else:
            if type(awaited) is tuple:
                servable, feeds, outputs = awaited
                self._submit(request, servable, feeds, outputs, self._resume)
            else:
                awaited.add_done_callback(partial(self._wake, steps))
                self._cancel = awaited.cancel
                self._alarm.set(request.due, self._ring)

    def _wake(self, steps: object, future: object) -> None:
        if steps is self._steps:  # or that request was given up
            self._resume(None)

    def _submit(
        self,
        request: _Request,
        servable: Servable,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
    ) -> None:
        self._cancel = None
        try:
            cancel = servable.submit(request, feeds, outputs, deliver, alone=self._is_alone)
        except Exception as error:
            deliver(error)
            return
        if request is self._request and self._cancel is None:  # unless it ran at once
            self._cancel = cancel
            if request.due < self._alarm.at:
                self._alarm.set(request.due, self._ring)

    def _abort(self, request: _Request, error: Exception) -> None:
        if self._cancel is not None:
            self._cancel()
        if self._steps is not None:
            with suppress(asyncio.CancelledError):
                self._steps.throw(asyncio.CancelledError())
        self._reply(
            request, *error_reply(request.fail(error), request.head.route.call.error_document)
        )

    def _reply(self, request: _Request, body: ReplyBody, headers: Headers, status: int) -> None:
        if not isinstance(body, bytes):
            self._steps, self._shortcut = self._write_long(request, body, headers), None
            self._resume(None)
            return
        self._request = self._buffer = self._steps = self._shortcut = self._cancel = None
        request.status, request.response_complete = status, True
        if request.response_started:
            self._end_long(request)
        elif not (transport := self.transport).is_closing():
            if self._default_headers is not (default := self.server_state.default_headers):
                self._default_headers, self._default_lines = default, header_lines(default)
            is_usual = headers is JSON_HEADERS and status == 200
            lines = _JSON_OK if is_usual else STATUS_LINE[status] + header_lines(headers)
            closing = b"" if request.keep_alive else b"connection: close\r\n"
            version = b"" if request.lease is None else _version_line(request.version)
            if (size := len(body)) < _WORTH_NOT_COPYING_BYTES:
                transport.write(
                    _HEAD % (lines, self._default_lines, version, closing, size, request.id, body)
                )
            else:
                head = _HEAD % (lines, self._default_lines, version, closing, size, request.id, b"")
                transport.writelines((head, body))
            if closing:
                transport.close()
            elif self.pipeline:
                self.on_response_complete()
        request.release()
        self._record(request)

    async def _write_long(
        self, request: _Request, body: LongBody | Events, headers: Headers
    ) -> Reply:
        async def write(piece: bytes) -> None:
            if self.transport.is_closing():
                raise ClientGone
            chunk = (b"%x\r\n" % len(piece), piece, b"\r\n") if body.size is None else (piece,)
            self.transport.writelines(chunk)
            await self.flow.drain()

        request.response_started, request.due = True, math.inf
        headers += (
            *self.server_state.default_headers,
            _CHUNKED if body.size is None else (b"content-length", b"%d" % body.size),
            (b"x-request-id", request.id),
            *request.version_header,
            *(() if request.keep_alive else ((b"connection", b"close"),)),
        )
        if not self.transport.is_closing():
            self.transport.write(STATUS_LINE[200] + header_lines(headers) + b"\r\n")
        await write_pieces(body, self._handler.budget, write)
        if body.size is None:
            await write(b"")
        request.is_whole = True
        return Reply(b"")

    def _end_long(self, request: _Request) -> None:
        if not request.is_whole:
            self.transport.abort()
        elif request.keep_alive:
            self.on_response_complete()
        else:
            self.transport.close()

    # Timers

    def _ring(self) -> None:
        if (request := self._request) is not None and self._cancel is not None:
            if request.due > perf_counter():
                self._alarm.set(request.due, self._ring)
            else:
                self._abort(request, deadline_exceeded(request.seconds))

    def _last_used(self) -> float | None:
        cycle: object = self.cycle
        return cycle.started if type(cycle) is _Request else super()._last_used()

    def _inspect(self) -> None:
        cycle: object = self.cycle
        if self._buffer is not None and self._request is not None:
            self._hand_over(self._request, self._buffer.received())
        elif type(cycle) is _Request and cycle.response_complete and not self.in_message:
            self.on_response_complete()  # starts the idle timer, so that each reply need not
            self.cycle = None  # type: ignore[assignment]
        super()._inspect()
