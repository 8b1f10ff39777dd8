"""One worker's gRPC server, on the event loop that also serves HTTP."""

import asyncio
from functools import partial
from typing import Any

import grpc

from shapeserve.api.core.handler import Route
from shapeserve.api.core.replies import Reply
from shapeserve.api.services import Services
from shapeserve.api.v2.grpc import health
from shapeserve.api.v2.grpc.arrivals import Arrivals, Context
from shapeserve.api.v2.grpc.infer import GrpcCall
from shapeserve.api.v2.grpc.messages import parse
from shapeserve.api.v2.grpc.methods import METHODS
from shapeserve.api.v2.grpc.rpc import RpcRequest
from shapeserve.api.v2.grpc.schema import INFERENCE, SERVICE
from shapeserve.api.v2.grpc.streams import Stream

_ROUTE = Route(GrpcCall)
_LARGEST_OPTION = 2**31 - 1
_CALLS_A_CONNECTION = 1024
_UNASKED_BYTES = 1 << 20  # of a call that is not being read


class GrpcServer:
    """Make it on the running loop."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        settings = services.settings
        largest = min(settings.max_body_bytes, settings.max_queue_bytes, _LARGEST_OPTION)
        self._arrivals = Arrivals(services.admission, largest)
        self._new_request = partial(RpcRequest, services, self._arrivals)
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": largest,
            # Or the window grows with the bandwidth, and any call may send that much unasked.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": _UNASKED_BYTES,
            "grpc.max_concurrent_streams": _CALLS_A_CONNECTION,
            "grpc.server_handshake_timeout_ms": int(settings.read_timeout_seconds * 1000),
            # By default, a client with keep-alive pings is disconnected for sending too many.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.max_ping_strikes": 0,
        }
        handlers = [self._inference_service(), self._health_service()]
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))

    async def start(self, address: str, key_and_chain: tuple[bytes, bytes] | None) -> None:
        if key_and_chain is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(
                address, grpc.ssl_server_credentials([key_and_chain])
            )
        self._arrivals.port = port
        await self._server.start()

    async def drain(self) -> None:
        self._draining.set_result(None)
        await self._server.stop(self._services.settings.drain_seconds)

    def _inference_service(self) -> grpc.GenericRpcHandler:
        # One message looks the same as a stream of one, and this way we choose when to read it.
        unary = {"ModelInfer": self._infer} | {name: partial(self._call, name) for name in METHODS}
        handlers: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(handle) for name, handle in unary.items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _health_service(self) -> grpc.GenericRpcHandler:
        service = health.Health(self._services.manager, self._arrivals, self._draining)
        handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(service.check),
            "Watch": grpc.stream_stream_rpc_method_handler(service.watch),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)

    async def _infer(self, messages: object, context: Context) -> bytes:
        request = self._new_request(context, "ModelInfer")
        return await request.respond(self._services.handler.handle(request, _ROUTE))

    async def _stream(self, messages: object, context: Context) -> None:
        await Stream(self._services, self._arrivals, context).run(self._draining)

    async def _call(self, name: str, messages: object, context: Context) -> bytes:
        is_read_only = not METHODS[name].is_change
        request = self._new_request(context, name, is_read_only=is_read_only)
        return await request.respond(self._handle(name, request))

    async def _handle(self, name: str, request: RpcRequest) -> Reply:
        method = METHODS[name]
        if method.key == "admin":
            request.require_admin()
        elif method.key == "user":
            request.require_user()
        body = await request.read_body()
        message = parse(INFERENCE[f"{name}Request"], body, may_hold_files=method.key == "admin")
        # As over HTTP, a change that has begun goes on if its client leaves.
        fields = await asyncio.shield(method.handle(self._services, message))
        return Reply(INFERENCE[f"{name}Response"](**fields).SerializeToString())
