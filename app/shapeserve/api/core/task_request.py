"""A request that is handled in an asyncio task: its body, its deadlines and its wait for a run."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from shapeserve.api.core.cpu_budget import LARGE_BYTES
from shapeserve.api.core.request_context import ClientGone, RequestContext
from shapeserve.errors import DeadlineExceeded, RequestTimeout, TooLarge
from shapeserve.serving.servable import SMALL_BYTES, Servable, run
from shapeserve.tensors.signature import Tensors

T = TypeVar("T")
Explain = Callable[[float | None], Exception]

# Most requests end sooner than this, and then never pay for a second timer or a task.
_PATIENCE_SECONDS = 0.02


def deadline_exceeded(seconds: float | None) -> Exception:
    return DeadlineExceeded(f"the request was not answered within {seconds:g} s")


def _stalled(seconds: float | None) -> Exception:
    return RequestTimeout(f"the body stalled for {seconds:g} s (--read-timeout-seconds)")


class TaskRequest(RequestContext):
    """Read the body and set deadlines only inside `bounded`."""

    _watcher: "DeadlineWatcher"

    @abstractmethod
    async def _next_chunk(self) -> tuple[bytes, bool]:
        """A piece of the body, and whether more follows."""

    async def _client_left(self) -> bool:
        """Called once the body is read. False if the transport cancels the task instead."""
        return False

    async def bounded(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` until it ends, its time is up, or its client leaves."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._watcher = watcher = DeadlineWatcher(timeout)
                try:
                    return await work
                finally:
                    watcher.end()
        except TimeoutError:
            if not timeout.expired():
                raise
            raise watcher.error() from None

    def set_deadline(self, seconds: float) -> None:
        self._watcher.expect(seconds, deadline_exceeded, self._client_left)

    async def read_body(self) -> bytes:
        limits = self.admission.limits
        limits.check_body(declared := int(self.headers.get(b"content-length", 0)))
        self._check_room(declared)
        chunks, size = [], 0
        async for chunk in self._chunks():
            chunks.append(chunk)
            size += len(chunk)
            limits.check_body(size)
            if size > SMALL_BYTES:
                self.hold(size - self._held_bytes)
        return await asyncio.to_thread(b"".join, chunks) if size > LARGE_BYTES else b"".join(chunks)

    async def stream_upload(self) -> AsyncIterator[bytes]:
        limit = self.admission.settings.max_upload_bytes
        too_large = TooLarge(
            f"the model is over the limit of {limit} bytes (--max-upload-bytes)", limit=limit
        )
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise too_large
        size = 0
        async for chunk in self._chunks():
            size += len(chunk)
            if size > limit:
                raise too_large
            yield chunk

    def run(
        self, servable: Servable, feeds: Tensors, outputs: tuple[str, ...]
    ) -> Awaitable[Tensors]:
        return run(servable, self, feeds, outputs)

    async def _chunks(self) -> AsyncIterator[bytes]:
        seconds, progress, has_more = (
            self.admission.settings.read_timeout_seconds,
            SMALL_BYTES,
            True,
        )
        while has_more:
            if progress >= SMALL_BYTES:
                self._watcher.expect(seconds, _stalled)
                progress = 0
            chunk, has_more = await self._next_chunk()
            progress += len(chunk)
            yield chunk
        self._watcher.expect(None, _stalled)


class DeadlineWatcher:
    """Drives one `asyncio.timeout`, and does no work until the request turns out to be slow."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout, self._loop = timeout, asyncio.get_running_loop()
        self._alarm = self._loop.call_later(_PATIENCE_SECONDS, self._wake)
        self._awake = False
        self._seconds: float | None = None
        self._since = 0.0
        self._explain: Explain = _stalled
        self._client_left: Callable[[], Coroutine[Any, Any, bool]] | None = None
        self._listening: asyncio.Task[None] | None = None

    def expect(
        self,
        seconds: float | None,
        explain: Explain,
        client_left: Callable[[], Coroutine[Any, Any, bool]] | None = None,
    ) -> None:
        if self._timeout.expired():
            return
        self._seconds, self._since, self._explain = seconds, self._loop.time(), explain
        self._client_left = client_left
        if self._awake or (seconds is not None and seconds < _PATIENCE_SECONDS):
            self._wake()

    def error(self) -> Exception:
        return self._explain(self._seconds)

    def end(self) -> None:
        self._alarm.cancel()
        self._client_left = None  # it is a method of the request, which holds this
        if self._listening is not None:
            self._listening.cancel()

    def _wake(self) -> None:
        self._awake = True
        if self._timeout.expired():
            return
        self._timeout.reschedule(None if self._seconds is None else self._since + self._seconds)
        if self._client_left and self._listening is None:
            self._listening = self._loop.create_task(self._listen())

    async def _listen(self) -> None:
        if self._client_left and await self._client_left():
            self.expect(0, lambda seconds: ClientGone())
