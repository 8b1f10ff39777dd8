"""Run a `handle` hook for one request. If it yields, it replies with server-sent events."""

import asyncio
import threading
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any

from shapeserve.api.core.replies import Events, Reply
from shapeserve.api.core.request_context import ClientGone, RequestContext
from shapeserve.api.core.task_request import deadline_exceeded
from shapeserve.api.native.hook_messages import HookRequest
from shapeserve.api.native.hook_replies import NO_SNIFFING, as_event, as_reply
from shapeserve.errors import TooLarge
from shapeserve.serving.hooks import Hook, Hooks
from shapeserve.serving.pipelines.hook_models import Models
from shapeserve.wire.json_reply import dumps

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
    NO_SNIFFING,
)
# Only a write shows that a client has left, so a stream that waits sends comments.
_COMMENT_SECONDS = 1.0
_NO_MORE = object()


class Handling(Events):
    """The generator is advanced only when the last event has been written, and holds no thread."""

    def __init__(self, request: RequestContext, hooks: Hooks, models: Models, due: float) -> None:
        """`due` is the request's deadline, by `perf_counter`."""
        self._request, self._hooks, self._models, self._due = request, hooks, models, due
        self._id = request.id.decode()
        self._generator: Iterator[Any] | None = None
        self._first: bytes | None = None
        self._size = 0
        self._lock = threading.Lock()
        self._is_running = self._is_stopped = self._has_ended = False
        self._next: asyncio.Task[bytes | None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._why_stopped: Exception = ClientGone()

    async def reply(self, handle: Hook, given: HookRequest) -> Reply:
        """It waits for the first event, so that an early error still has its status."""

        def begin() -> Reply | bytes | None:
            if not isinstance(returned := handle(given), Iterator):
                return as_reply(returned, "handle")
            self._generator = returned
            return self._advance()

        first = await self._hooks.run("handle", self._id, begin, is_first=True)
        if isinstance(first, Reply):
            return first.in_pieces_if_long()
        self._count(first)
        self._first, self._has_ended = first, first is None
        seconds = self._due - perf_counter()
        self._alarm = asyncio.get_running_loop().call_later(seconds, self._expire)
        return Reply(self, _EVENT_HEADERS)

    async def __anext__(self) -> bytes:
        event, self._first = self._first, None
        if event is None and not self._has_ended:
            try:
                event = await self._next_event()
                self._count(event)
            except ClientGone:
                raise
            except Exception as error:
                self._has_ended = True
                return b"event: error\ndata: %b\n\n" % dumps(self._request.fail(error).to_json())
        if event is None:
            raise StopAsyncIteration
        return event

    async def _next_event(self) -> bytes | None:
        if not self._is_stopped:
            if (task := self._next) is None:
                work = self._hooks.run("handle", self._id, self._advance, is_first=False)
                self._next = task = asyncio.create_task(work)
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([task], timeout=_COMMENT_SECONDS)
            if not task.done():
                return b":\n"
            self._next = None
            if not (task.cancelled() or self._is_stopped):
                return task.result()
        raise self._why_stopped

    def _count(self, event: bytes | None) -> None:
        self._size += len(event or b"")
        if (most := self._request.admission.max_stream_bytes) and self._size > most:
            raise TooLarge(
                f"the stream has passed {most} bytes (--max-body-bytes), its limit behind a proxy "
                "that keeps all that is unread",
                limit=most,
            )

    def _advance(self) -> bytes | None:
        """On a hook's thread."""
        with self._lock:
            self._is_running = is_wanted = not self._is_stopped
        try:
            value = next(self._generator or iter(()), _NO_MORE) if is_wanted else _NO_MORE
            return None if value is _NO_MORE else as_event(value)
        finally:
            with self._lock:
                self._is_running, must_close = False, self._is_stopped
            if must_close:
                self._close_generator()

    def _close_generator(self) -> None:
        with self._lock:
            generator, self._generator = self._generator, None
        if isinstance(generator, Generator):
            generator.close()

    def _expire(self) -> None:
        self._why_stopped = deadline_exceeded(round(self._due - self._request.started, 1))
        self.stop()

    def stop(self) -> None:
        self._models.close()
        for waiting in self._next, self._alarm:
            if waiting is not None:
                waiting.cancel()
        with self._lock:
            was_stopped, self._is_stopped = self._is_stopped, True
            is_paused = self._generator is not None and not self._is_running
        if is_paused and not was_stopped:  # its `finally` blocks must not run on the event loop
            self._hooks.start("handle", self._id, self._close_generator)

    def release(self) -> None:
        self.stop()
        self._hooks.release()
