"""The fast lane: plain inference requests, answered from the HTTP parser's callbacks.

A task and an ASGI cycle cost more than a small model does. The lane takes the same steps of
`Inference` as the ASGI route, and hands to uvicorn whatever would wait for more than its turn
to run: chunked, compressed, huge, slow and pipelined bodies, and models that are yet to load.
"""

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from shapeserve.api.app import failure_reply
from shapeserve.api.connection import Connection
from shapeserve.api.exchange import SMALL_BYTES, ClientGone, Exchange, Reply, deadline_exceeded
from shapeserve.api.heads import Head, Unusual, usual_head
from shapeserve.api.inference import LARGE_BYTES, Call, is_compressed
from shapeserve.api.precedents import Precedent
from shapeserve.errors import ShapeserveError
from shapeserve.serving.batches import Job, Outcome
from shapeserve.serving.served import Served
from shapeserve.tensors.signature import Feeds

_HEADER_LINE = b"%b: %b\r\n".__mod__


class _Request(Exchange):
    """Also stands in for uvicorn's cycle, so that pipelining and draining wait for it."""

    is_inference = keep_alive = True
    response_started = response_complete = disconnected = False
    message_event = asyncio.Event()  # uvicorn sets it, and nobody waits for it
    head: Head
    refusal: ShapeserveError | None = None  # sent once the short body has arrived
    job: Job | None = None
    served: Served
    call: Call | Precedent
    seconds: float


class Lane(Connection):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._arriving: _Request | None = None
        self._waiting: _Request | None = None
        self._lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0
        self._inference, self._precedents = (
            self.app_served.services.inference,
            self.app_served.precedents,
        )
        self._intake, self._report = self.app_served.intake, self.app_served.reporter.report
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._alarm is not None:
            self._alarm.cancel()
        if request := self._arriving or self._waiting:
            self._fail(request, ClientGone())

    def on_message_begin(self) -> None:
        self.url, self._lines, self.in_head = b"", [], True

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_head:  # and not a trailer
            self._lines += name, value

    def on_headers_complete(self) -> None:
        parser, self.in_head = self.parser, False
        try:
            if self.flow.write_paused or not (self.cycle is None or self.cycle.response_complete):
                raise Unusual
            if parser.get_method() != b"POST" or parser.get_http_version() != "1.1":
                raise Unusual
            head = usual_head(self.url, *self._lines)
        except Unusual:
            self._to_uvicorn()
            return
        scope = {
            "client": self.client,
            "server": self.server,
            **head.scope,
        }
        request = _Request(self._intake, scope, None, head.headers)
        request.head, request.keep_alive = head, parser.should_keep_alive()
        try:
            self._inference.admit(request, head.route)
            request.expect_body(head.size)
        except ShapeserveError as error:
            request.refusal = error
            if head.size > self._intake.always_fits:
                self._to_uvicorn()  # which refuses it before it is sent
                return
        self._arriving = self.cycle = request  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        if (request := self._arriving) is None:
            super().on_body(body)
            return
        self._chunks.append(body)
        if request.head.size > SMALL_BYTES:
            try:
                request.hold(len(body))
            except ShapeserveError:
                self._hand_over(request)

    def on_message_complete(self) -> None:
        if (request := self._arriving) is None:
            super().on_message_complete()
            return
        body, context = b"".join(self._chunks), request.head.context
        try:
            if request.refusal is not None:
                raise request.refusal
            if context and (known := self._precedents.recall(context, body)):
                precedent, request.served, feeds = known
                request.call, request.seconds, outputs = (
                    precedent,
                    precedent.seconds,
                    precedent.outputs,
                )
                request.model, request.version = request.served.id, request.served.version
            elif decoded := self._decode(request, body):
                feeds, outputs = decoded
            else:
                self._hand_over(request)
                super().on_message_complete()
                return
            request.job = request.served.scheduler.submit(feeds, outputs, self._finish)
        except Exception as error:
            self._fail(request, error)
            return
        self._arriving, self._waiting, self._chunks = None, request, []
        deadline = request.job.queued_at + request.seconds
        if self._alarm is None or deadline < self._alarm_at:
            self._set_alarm(deadline)

    def _decode(self, request: _Request, body: bytes) -> tuple[Feeds, tuple[str, ...]] | None:
        inference, head = self._inference, request.head
        if is_compressed(request, body):
            return None
        call = inference.open(request, head.route, body)
        if (served := inference.loaded_for(call)) is None:
            return None
        request.served, request.call, request.seconds = served, call, inference.seconds_for(call)
        feeds, outputs = inference.decode(request, call, served)
        inference.check(request, served, feeds)
        if head.context:
            self._precedents.learn(head.context, body, call, served, feeds)
        return feeds, outputs

    def _to_uvicorn(self) -> None:
        url = self.url
        super().on_message_begin()
        self.url = url
        for name, value in zip(self._lines[::2], self._lines[1::2], strict=True):
            super().on_header(name, value)
        super().on_headers_complete()

    def _hand_over(self, request: _Request) -> None:
        request.release()
        self._arriving = self.cycle = None  # type: ignore[assignment]
        self._to_uvicorn()
        super().on_body(b"".join(self._chunks))
        self._chunks = []

    def _finish(self, outcome: Outcome) -> None:
        if (request := self._waiting) is None:
            return
        try:
            if isinstance(outcome, Exception):
                self._fail(request, outcome)
            elif self._inference.check_results(request.served, outcome) <= LARGE_BYTES:
                self._reply(request, request.call.encode(request.served, outcome))
            else:
                work = self.loop.run_in_executor(None, request.call.encode, request.served, outcome)
                work.add_done_callback(lambda done: self._encoded(request, done))
        except Exception as error:
            self._fail(request, error)

    def _encoded(self, request: _Request, work: asyncio.Future[Reply]) -> None:
        error = work.exception()
        if request is self._waiting and isinstance(error, Exception):
            self._fail(request, error)
        elif request is self._waiting:
            self._reply(request, work.result())

    def _fail(self, request: _Request, error: Exception) -> None:
        if request.job is not None:
            request.served.scheduler.drop(request.job)
        self._chunks, request.refusal = [], None
        self._reply(request, failure_reply(request, error))

    def _reply(self, request: _Request, reply: Reply) -> None:
        body, headers, request.status = reply
        self._arriving = self._waiting = None
        request.response_complete = True
        # The connection keeps its last cycle, which must not keep a model or tensors alive.
        request.served = request.call = request.job = None  # type: ignore[assignment]
        if not self.transport.is_closing():
            head = b"%b%b%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n" % (
                STATUS_LINE[request.status],
                b"".join(map(_HEADER_LINE, self.server_state.default_headers + headers)),
                b"" if request.keep_alive else b"connection: close\r\n",
                len(body),
                request.id,
            )
            self.transport.writelines((head, body))
            if not request.keep_alive:
                self.transport.close()
            elif self.pipeline:
                self.on_response_complete()
        request.release()
        self._report(request)

    def _set_alarm(self, when: float) -> None:
        """One timer outlives many requests, and is moved on only when it rings."""
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(when - time.perf_counter(), self._ring)
        self._alarm_at = when

    def _ring(self) -> None:
        self._alarm = None
        if (request := self._waiting) is None or request.job is None:
            return
        if (deadline := request.job.queued_at + request.seconds) > self._alarm_at:
            self._set_alarm(deadline)
        else:
            self._fail(request, deadline_exceeded(request.seconds))

    def _inspect(self) -> None:
        cycle: object = self.cycle
        if self._arriving is not None:
            self._hand_over(self._arriving)
        elif type(cycle) is _Request and cycle.response_complete and not self.in_head:
            self.on_response_complete()  # starts the idle timer, which each reply is spared
            self.cycle = None  # type: ignore[assignment]
        super()._inspect()
