"""Answer a message that is like an earlier one straight from the connection's callbacks.

As on the HTTP fast path, a task and an ASGI cycle would cost more than a small model's step does.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from shapeserve.api.core.alarm import Alarm
from shapeserve.api.core.handler import Prepared
from shapeserve.api.core.replies import Reply, error_reply
from shapeserve.api.core.request_context import ClientGone, RequestContext
from shapeserve.api.core.sequence_steps import PendingStep
from shapeserve.api.core.task_request import deadline_exceeded
from shapeserve.api.fastpath.template_cache import Template, Timing
from shapeserve.api.services import Services
from shapeserve.api.websocket.messages import BodyCall, RawCall
from shapeserve.errors import ShapeserveError
from shapeserve.serving.sequences.sequences import Sequence
from shapeserve.serving.servable import SMALL_BYTES, Cancel, Outcome
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of

EXTENSION = "shapeserve.socket"

_MAX_LEARNT = 4  # for each connection


class Socket(Protocol):
    """Our own server's connection, as an extension of the ASGI scope."""

    shortcut: "Shortcut | None"

    def send_text(self, text: bytes) -> None: ...


class Shortcut:
    def __init__(
        self,
        services: Services,
        socket: Socket,
        sequence: Sequence,
        new_request: Callable[[], RequestContext],
        answer: Callable[[RequestContext, Coroutine[Any, Any, Reply]], Coroutine[Any, Any, None]],
    ) -> None:
        """`answer` sends a reply in the usual way, and ends its request."""
        self._services, self._socket, self._sequence = services, socket, sequence
        self._new_request, self._answer = new_request, answer
        self._loop = asyncio.get_running_loop()
        self._templates: list[tuple[bool, Template]] = []
        self._tries, self._is_paused = 0, False
        self._request: RequestContext | None = None  # whose run is awaited
        self._cancel: Cancel | None = None
        self._ended: asyncio.Future[None] | None = None
        self._alarm, self._seconds = Alarm(), 0.0
        self.is_busy, self.used_at = False, 0.0
        socket.shortcut = self

    def learn(self, body: bytes, is_text: bool, prepared: Prepared, timing: Timing) -> None:
        call = prepared.call
        is_small = max(len(body), size_of(prepared.feeds)) <= SMALL_BYTES
        if not (self._tries < _MAX_LEARNT and is_small and isinstance(call, BodyCall | RawCall)):
            return
        if not any(kind == is_text and known.read(body) for kind, known in self._templates):
            self._tries += 1
            if read := call.reader(body, prepared.feeds):
                self._templates.append((is_text, Template(read, prepared, timing)))

    def take(self, body: bytes, is_text: bool) -> bool:
        """Call only when no earlier message waits. False if this one must go the usual way."""
        sequence = self._sequence
        if self.is_busy or self._is_paused or not (sequence.is_open and sequence.has_started):
            return False
        if not sequence.is_served:
            return False
        for kind, template in self._templates:
            if kind is is_text and (feeds := template.read(body)) is not None:
                self._start(template, feeds)
                return True
        return False

    def _start(self, template: Template, feeds: Tensors) -> None:
        services, sequence = self._services, self._sequence
        self._request = request = self._new_request()
        self.is_busy, request.is_inference, request.connection = True, True, sequence
        PendingStep(services.manager, services.sequences, request, None, None).begin_at_once(
            sequence
        )
        self._seconds, due = template.seconds, request.started + template.seconds
        if template.is_deadline_stated:
            request.stated_deadline = due
        if due < self._alarm.at:
            self._alarm.set(due, self._ring)
        deliver = partial(self._deliver, request, template)
        try:
            self._cancel = sequence.lease.servable.submit(request, feeds, template.outputs, deliver)
        except Exception as error:
            deliver(error)

    def _deliver(self, request: RequestContext, template: Template, outcome: Outcome) -> None:
        self._request = self._cancel = None
        if isinstance(outcome, Exception):
            self._fail(request, outcome)
            return
        try:
            text = template.quick_reply(request, outcome)
        except ShapeserveError as error:
            self._fail(request, error)
            return
        if text:
            request.status = 200
            self._send(request, text)
        else:
            answer = self._answer(request, self._respond(request, template, outcome))
            self._loop.create_task(answer).add_done_callback(self._end)

    async def _respond(
        self, request: RequestContext, template: Template, results: Tensors
    ) -> Reply:
        servable = self._sequence.lease.servable
        reply = await self._services.handler.respond(request, template.call, servable, results)
        template.learn_reply(reply, results)
        return reply

    def _fail(self, request: RequestContext, error: Exception) -> None:
        body = error_reply(request.fail(error)).body
        assert isinstance(body, bytes)
        self._send(request, body)

    def _send(self, request: RequestContext, text: bytes) -> None:
        self._socket.send_text(text)
        request.release()
        self._services.access_log.record(request)
        self._end()

    def _end(self, task: asyncio.Task[None] | None = None) -> None:
        if task is not None and not task.cancelled():
            task.exception()  # the client has left, which the stream learns by itself
        self.is_busy, self.used_at = False, perf_counter()
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(None)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """For a message that goes the usual way, once the one before is answered."""
        self._is_paused = True
        try:
            if self.is_busy:
                self._ended = self._loop.create_future()
                await self._ended
            yield
        finally:
            self._is_paused = False

    def _ring(self) -> None:
        if (request := self._request) is None:
            return
        if (due := request.started + self._seconds) > perf_counter():
            self._alarm.set(due, self._ring)
        else:
            self._abort(deadline_exceeded(self._seconds))

    def _abort(self, error: Exception) -> None:
        request, cancel, self._request, self._cancel = self._request, self._cancel, None, None
        if cancel is not None:
            cancel()
        if request is not None:
            self._fail(request, error)

    def close(self) -> None:
        self._socket.shortcut = None
        self._alarm.cancel()
        self._abort(ClientGone())
