"""`ModelStreamInfer`: a stream's requests run side by side, and are answered in order."""

import asyncio
from functools import partial
from typing import NoReturn

from grpc import StatusCode

from shapeserve.api.core.handler import Route
from shapeserve.api.services import Services
from shapeserve.api.v2.grpc.arrivals import Arrivals, Context
from shapeserve.api.v2.grpc.infer import StreamedCall, streamed_failure
from shapeserve.api.v2.grpc.rpc import RpcRequest
from shapeserve.errors import Overloaded, ShapeserveError, Unauthorized

_ROUTE = Route(StreamedCall)
_MAX_UNANSWERED = 64  # past this the stream is not read, which holds the client back


class Stream:
    def __init__(self, services: Services, arrivals: Arrivals, context: Context) -> None:
        self._services, self._arrivals, self._context = services, arrivals, context
        self._new_request = partial(RpcRequest, services, arrivals, context, "ModelStreamInfer")
        self._room = asyncio.Semaphore(min(_MAX_UNANSWERED, services.settings.max_queue))
        self._answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        self._requests: dict[asyncio.Task[bytes], RpcRequest] = {}

    async def run(self, draining: asyncio.Future[None]) -> None:
        await self._check_key()
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._answers.put_nowait(None))

        def stop_reading(_: object) -> None:
            reader.cancel()

        draining.add_done_callback(stop_reading)
        try:
            await self._write()
        except TimeoutError:
            detail = "the stream's replies are not being read (--read-timeout-seconds)"
            await self._context.abort(StatusCode.DEADLINE_EXCEEDED, detail)
        finally:
            draining.remove_done_callback(stop_reading)
            reader.cancel()
            for task, request in self._requests.items():
                task.cancel()
                request.release()
        if reader.cancelled():
            await self._context.abort(StatusCode.UNAVAILABLE, "the server is stopping")
        reader.result()

    async def _check_key(self) -> None:
        request = self._new_request()
        try:
            request.require_user()
        except Unauthorized as error:
            await self._refuse(request, error)

    async def _refuse(self, request: RpcRequest, error: ShapeserveError) -> NoReturn:
        request.is_inference = True
        request.fail(error)
        self._services.access_log.record(request)
        await request.abort(error)

    async def _read(self) -> None:
        while await self._room.acquire():
            try:
                if (body := await self._arrivals.read(self._context)) is None:
                    return
            except Overloaded as error:  # only the end of the call stops the rest of the message
                await self._refuse(self._new_request(), error)
            request = self._new_request(body)
            request.on_envelope = (is_placed := asyncio.Event()).set
            task = asyncio.create_task(self._answer(request, body))
            self._requests[task] = request
            self._answers.put_nowait(task)
            await is_placed.wait()  # or a short step might overtake a long one of its sequence

    async def _answer(self, request: RpcRequest, body: bytes) -> bytes:
        try:
            return await request.answer(self._services.handler.handle(request, _ROUTE))
        except ShapeserveError as error:
            return streamed_failure(body, str(error))
        finally:
            if request.on_envelope is not None:
                request.on_envelope()

    async def _write(self) -> None:
        while task := await self._answers.get():
            answer = await task
            async with asyncio.timeout(self._services.settings.read_timeout_seconds):
                await self._context.write(answer)
            self._requests.pop(task).release()
            self._room.release()
