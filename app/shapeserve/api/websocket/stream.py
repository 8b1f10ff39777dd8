"""One WebSocket, from its handshake to its close. Its messages are answered in order."""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any

from starlette.types import Message as Event
from starlette.types import Receive, Scope, Send

from shapeserve.api.auth import Peer
from shapeserve.api.core.alarm import Alarm
from shapeserve.api.core.handler import Route
from shapeserve.api.core.replies import JSON_HEADERS, LongBody, Reply, error_reply
from shapeserve.api.core.request_context import ClientGone, RequestContext, Target
from shapeserve.api.core.sequence_options import sequence_options
from shapeserve.api.core.task_request import TaskRequest
from shapeserve.api.fastpath.template_cache import Timing
from shapeserve.api.services import Services
from shapeserve.api.websocket.handshake import (
    SUBPROTOCOL,
    read_options,
    require_origin,
    with_offered_key,
)
from shapeserve.api.websocket.messages import BodyCall, Message, StreamOptions
from shapeserve.api.websocket.shortcut import EXTENSION, Shortcut
from shapeserve.errors import RequestTimeout
from shapeserve.serving.pipelines.served_pipeline import takes_no_tensors
from shapeserve.serving.sequences.sequences import Sequence, was_unloaded

PATH = "/models/{id}/stream"

_DENIAL = "websocket.http.response"
_NORMAL, _POLICY = 1000, 1008
_DESCRIBE_BODIES = (b"accept", b"content-type", b"content-encoding", b"content-length")


class _Request(TaskRequest, Message):
    def __init__(self, stream: "Stream", body: bytes = b"", *, is_text: bool = True) -> None:
        super().__init__(stream.services.admission, stream.target, stream.headers, stream.peer)
        self._stream, self._body, self.is_text, self.route = stream, body, is_text, PATH

    async def read_body(self) -> bytes:
        body, self._body = self._body, b""
        self.admission.limits.check_body(len(body))
        self.hold(len(body))
        return body

    async def _next_chunk(self) -> tuple[bytes, bool]:
        return await self.read_body(), False

    async def _client_left(self) -> bool:
        return await self._stream.has_closed()


def is_path(path: str) -> bool:
    return re.search(r"/models/[^/]+/stream$", path) is not None


class Endpoint:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Stream(self._services, scope, receive, send).serve(scope["path_params"]["id"])


class Stream:
    def __init__(self, services: Services, scope: Scope, receive: Receive, send: Send) -> None:
        self.services, self._scope, self._receive, self._send = services, scope, receive, send
        headers = {
            name.lower(): v for name, v in scope["headers"] if name.lower() not in _DESCRIBE_BODIES
        }
        self.headers = with_offered_key(headers, scope.get("subprotocols", ()))
        (address, _), (server, _) = scope.get("client") or ("", 0), scope.get("server") or ("", 0)
        self.peer = Peer(address, server, scope.get("scheme", "ws"))
        self.target = Target("GET", scope["path"])
        self._ahead: asyncio.Future[Event] | None = None  # read during a slow step
        self._shortcut: Shortcut | None = None
        self._is_answering, self._answered_at, self._alarm = False, 0.0, Alarm()

    async def serve(self, model: str) -> None:
        await self._receive()
        request = _Request(self)
        try:
            sequence, options = await self._open(request, model)
        except Exception as error:
            with suppress(OSError):
                await self._refuse(error_reply(request.fail(error)))
            self.services.access_log.record(request)
            return
        try:
            with suppress(OSError):  # which is how a send says that the client has left
                await self._accept([(b"x-model-version", sequence.lease.servable.version.encode())])
                await self._answer_all(sequence, options)
        finally:
            self._alarm.cancel()
            if self._shortcut is not None:
                self._shortcut.close()
            self.services.sequences.close(sequence)
            if self._ahead is not None:
                self._ahead.cancel()

    async def _open(self, request: _Request, model: str) -> tuple[Sequence, StreamOptions]:
        services, settings = self.services, self.services.settings
        require_origin(self.headers, settings.cors_origin)
        request.require_user()
        services.admission.require_room()
        query = read_options(self._scope["query_string"])
        named = sequence_options(query.get("sequence_id", [None])[0], True, False).id
        lease = await services.manager.acquire(model, query.get("version", [None])[0], request)
        sequence = services.sequences.open(lease, None)
        try:
            if not lease.servable.signature.outputs:
                raise takes_no_tensors(model)
            sequence.id = named or sequence.id
            return sequence, StreamOptions(query, lease.servable.signature, settings.limits)
        except Exception:
            services.sequences.close(sequence)
            raise

    async def _accept(self, headers: list[tuple[bytes, bytes]]) -> None:
        chosen = SUBPROTOCOL if SUBPROTOCOL in self._scope.get("subprotocols", ()) else None
        await self._send({"type": "websocket.accept", "subprotocol": chosen, "headers": headers})

    async def _refuse(self, reply: Reply) -> None:
        if _DENIAL in (self._scope.get("extensions") or ()):
            await self._send(
                {"type": f"{_DENIAL}.start", "status": reply.status, "headers": reply.headers}
            )
            await self._send({"type": f"{_DENIAL}.body", "body": reply.body})
        else:  # this HTTP server could not say why it refuses a handshake
            await self._accept([])
            await self._end(reply)

    async def _answer_all(self, sequence: Sequence, options: StreamOptions) -> None:
        servable = sequence.lease.servable
        route = Route(BodyCall, PATH, servable.id, servable.version)
        if socket := (self._scope.get("extensions") or {}).get(EXTENSION):
            new_request = partial(_Request, self)
            self._shortcut = Shortcut(self.services, socket, sequence, new_request, self._answer)
        try:
            async with asyncio.timeout(None) as timeout:
                self._answered_at = perf_counter()
                self._end_if_idle(timeout, sequence.idle_seconds)
                while sequence.is_open:
                    if (event := await self._next_event())["type"] != "websocket.receive":
                        return
                    self._is_answering = True
                    async with self._shortcut.paused() if self._shortcut else nullcontext():
                        if not sequence.is_served:
                            await self._end(error_reply(was_unloaded(servable.id)))
                            return
                        await self._answer_event(event, route, sequence, options)
                    self._is_answering, self._answered_at = False, perf_counter()
        except TimeoutError:
            seconds = sequence.idle_seconds
            error = RequestTimeout(
                f"the stream was idle for {seconds:g} s (--sequence-idle-seconds)"
            )
            await self._end(error_reply(error))
        else:
            self._alarm.cancel()
            await self._send({"type": "websocket.close", "code": _NORMAL})

    def _end_if_idle(self, timeout: asyncio.Timeout, seconds: float) -> None:
        now, shortcut = perf_counter(), self._shortcut
        is_busy = self._is_answering or (shortcut and shortcut.is_busy)
        used_at = now if is_busy else max(self._answered_at, shortcut.used_at if shortcut else 0)
        if now < used_at + seconds:
            self._alarm.set(used_at + seconds, partial(self._end_if_idle, timeout, seconds))
        else:
            timeout.reschedule(0)

    async def _answer_event(
        self, event: Event, route: Route, sequence: Sequence, options: StreamOptions
    ) -> None:
        text = event.get("text")
        body = bytes(event["bytes"]) if text is None else text.encode()
        request = _Request(self, body, is_text=text is not None)
        request.connection, request.options = sequence, options
        await self._answer(request, request.bounded(self._handle(request, route, body)))

    async def _handle(self, request: _Request, route: Route, body: bytes) -> Reply:
        handler, seconds = self.services.handler, self.services.settings.timeout_seconds
        if isinstance(prepared := await handler.prepare(request, route), Reply):
            return prepared
        if self._shortcut is not None:
            stated = request.stated_timeout()
            timing = Timing(min(stated or seconds, seconds), stated is not None)
            self._shortcut.learn(body, request.is_text, prepared, timing)
        return await handler.run(request, prepared)

    async def _answer(self, request: RequestContext, work: Coroutine[Any, Any, Reply]) -> None:
        try:
            try:
                reply = await work
                request.status = reply.status
            except ClientGone as error:
                request.fail(error)
                raise ConnectionError from None
            except Exception as error:
                reply = error_reply(request.fail(error))
            await self._write(reply)
        finally:
            request.release()
            self.services.access_log.record(request)

    async def _write(self, reply: Reply) -> None:
        if isinstance(body := reply.body, LongBody):
            body = await asyncio.to_thread(b"".join, body.pieces)
        assert isinstance(body, bytes)
        if JSON_HEADERS[0] in reply.headers:
            await self._send({"type": "websocket.send", "text": body.decode()})
        else:
            await self._send({"type": "websocket.send", "bytes": body})

    async def _end(self, error: Reply) -> None:
        await self._write(error)
        await self._send({"type": "websocket.close", "code": _POLICY})

    async def _next_event(self) -> Event:
        ahead, self._ahead = self._ahead, None
        return await (ahead or self._receive())

    async def has_closed(self) -> bool:
        self._ahead = self._ahead or asyncio.ensure_future(self._receive())
        return bool((await asyncio.shield(self._ahead))["type"] != "websocket.receive")
