"""A gRPC call as a `RequestContext`, so that it has HTTP's keys, limits, metrics and logs."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, cast

from grpc import StatusCode

from shapeserve.api.auth import Peer
from shapeserve.api.core.replies import LongBody, Reply
from shapeserve.api.core.request_context import ClientGone, Target
from shapeserve.api.core.task_request import TaskRequest
from shapeserve.api.services import Services
from shapeserve.api.v2.grpc.arrivals import Arrivals, Context, peer_address
from shapeserve.api.v2.grpc.schema import SERVICE
from shapeserve.errors import DeadlineExceeded, InvalidRequest, ShapeserveError

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# These would describe an HTTP body, and gRPC has done its own framing.
_FRAMING = ("content-length", "content-encoding")
_MAX_DETAIL_BYTES = 2000  # escaped, that stays under the 8 KiB of trailers that clients accept
_NEARLY_DUE_SECONDS = 0.05  # a client gives up by its own clock, a little ahead of ours


def status_code(error: ShapeserveError) -> StatusCode:
    return _CODES.get(error.status, StatusCode.INTERNAL)


class RpcRequest(TaskRequest):
    """One `message` of a stream, or a unary call, which is read only once its key has passed."""

    def __init__(
        self,
        services: Services,
        arrivals: Arrivals,
        context: Context,
        method: str,
        message: bytes | None = None,
        *,
        is_read_only: bool = False,
    ) -> None:
        headers = {
            key.encode(): value.encode()
            for key, value in context.invocation_metadata() or ()
            if isinstance(value, str) and key not in _FRAMING
        }
        target = Target("GET" if is_read_only else "POST", f"/{SERVICE}/{method}")
        peer = Peer(peer_address(context.peer())[0], scheme="grpc")
        super().__init__(services.admission, target, headers, peer)
        self._services, self._context, self._message = services, context, message
        self._arrivals = arrivals
        if not is_read_only:
            # gRPC hands over one call for each turn of the loop. With a run in each turn, the rest
            # would wait inside gRPC, where none can be refused.
            services.contention.share_loop(self.started)

    async def answer(self, work: Coroutine[Any, Any, Reply]) -> bytes:
        """Do the work and record how it went. Raises `ShapeserveError`."""
        try:
            body, _, self.status = await self.bounded(work)
            if isinstance(body, LongBody):
                return await asyncio.to_thread(_joined, body)
            return cast(bytes, body)  # only a hook gives events
        except Exception as error:
            raise self.fail(error) from None
        except asyncio.CancelledError:  # which is how gRPC says that the client has left
            left = self._context.time_remaining()
            is_late = left is not None and left < _NEARLY_DUE_SECONDS
            self.fail(DeadlineExceeded("") if is_late else ClientGone())
            raise
        finally:
            self._services.access_log.record(self)

    async def respond(self, work: Coroutine[Any, Any, Reply]) -> bytes:
        """The whole of a unary call."""
        # Only once the reply has been sent.
        self._context.add_done_callback(lambda _: self.release())  # type: ignore[arg-type]
        try:
            return await self.answer(work)
        except ShapeserveError as error:
            await self.abort(error)

    def stated_timeout(self) -> float | None:
        return self._context.time_remaining()

    async def abort(self, error: ShapeserveError) -> NoReturn:
        text = str(error).encode(errors="backslashreplace")
        trailers: tuple[tuple[str, str], ...] = (
            ("shapeserve-code", error.code),
            ("x-request-id", self.id.decode()),
        )
        trailers += tuple((key.decode(), value.decode()) for key, value in self.version_header)
        code = status_code(error)
        await self._context.abort(code, text[:_MAX_DETAIL_BYTES].decode(errors="ignore"), trailers)

    async def _next_chunk(self) -> tuple[bytes, bool]:
        message, self._message = self._message, None
        if message is None and (message := await self._arrivals.read(self._context)) is None:
            raise InvalidRequest("the call has no message")
        return message, False


def _joined(body: LongBody) -> bytes:
    """A loop in Python lets go of the GIL between the pieces, and `join` while it copies them."""
    return b"".join([piece for piece in body.pieces])  # noqa: C416
