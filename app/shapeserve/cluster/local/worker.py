"""One worker process: uvicorn on the supervisor's socket, and gRPC beside it."""

import asyncio
import gc
import math
import signal
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn
import uvloop

from shapeserve.api.app import App
from shapeserve.api.fastpath.protocol import FastPath
from shapeserve.api.http.connection import Connection
from shapeserve.api.services import Services
from shapeserve.api.websocket.protocol import MAX_MESSAGE_BYTES, WebSocketConnection
from shapeserve.cluster.local.acceptor import Acceptor
from shapeserve.cluster.local.ports import GrpcPort
from shapeserve.cluster.local.processes import STOP_SIGNALS
from shapeserve.errors import InvalidSettings
from shapeserve.host import AllocationLimit
from shapeserve.serving.lifecycle.manager import ModelManager

if TYPE_CHECKING:
    from shapeserve.api.v2.grpc.server import GrpcServer


# With no other worker up, connections wait this long for a replacement's loads before any 503.
_LONE_PATIENCE_SECONDS = 4.0
# At the default of 700, the objects of the requests in flight start a collection for each batch.
_YOUNG_OBJECTS = 10_000
_SUPERVISOR_SECONDS = 0.05
_DATE_SECONDS = 1  # each tick renews the Date header


def configure(services: Services) -> uvicorn.Config:
    settings = services.settings
    if settings.tls_key and not settings.tls_cert:
        raise InvalidSettings("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        App(services),
        http=(FastPath if settings.fast_lane else Connection).serving(services),
        ws=WebSocketConnection.serving(services),
        ws_max_size=min(MAX_MESSAGE_BYTES, settings.max_body_bytes),
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a pong may wait behind a client's messages
        lifespan="on",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=math.ceil(settings.keep_alive_seconds),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InvalidSettings(f"cannot use --tls-cert and --tls-key: {error}") from error
    return config


def run_worker(
    config: uvicorn.Config,
    acceptor: Acceptor,
    grpc_port: GrpcPort | None,
    services: Services,
    on_settled: Callable[[ModelManager], None] | None,
) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    services.watchdog.allocation_limit = AllocationLimit()
    server = _Server(config, acceptor, grpc_port, services)
    for number in STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, server.handle_exit)
    loop = uvloop.new_event_loop()
    reporting = loop.create_task(_when_settled(services.manager, on_settled))
    loop.run_until_complete(server.serve(sockets=[]))
    reporting.cancel()


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        acceptor: Acceptor,
        grpc_port: GrpcPort | None,
        services: Services,
    ) -> None:
        super().__init__(config)
        self._acceptor, self._grpc_port, self._services = acceptor, grpc_port, services
        self._grpc: GrpcServer | None = None
        self.server_state.connections = acceptor.connections
        self._wake: Callable[[], object] | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self._wake is not None:
            self._wake()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which is most of an idle worker's CPU time."""
        woken = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        while not (await self.on_tick(0) or self._services.watchdog.fault):
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), _DATE_SECONDS)
        # A signal to the whole process group reaches us before the supervisor has acted on it.
        await asyncio.sleep(_SUPERVISOR_SECONDS)
        # Readiness is off by now, and a load balancer needs a moment to see that.
        while (left := (self._services.group.accepts_until or 0) - time.monotonic()) > 0:
            await asyncio.sleep(min(left, _DATE_SECONDS))
            await self.on_tick(0)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._grpc_port is not None:
            from shapeserve.api.v2.grpc.server import GrpcServer

            self._grpc = GrpcServer(self._services)
        await super().startup(sockets)
        if not self.started:
            return
        if self._services.group.is_replacement:
            await self._wait_for_models()
        if self._grpc and self._grpc_port:
            await self._grpc.start(self._grpc_port.address, self._grpc_port.key_and_chain)
        kind: Any = self.config.http_protocol_class
        protocol = partial(kind, self.config, self.server_state, self.lifespan.state)
        self._acceptor.start(protocol, self.config.ssl)

    async def _wait_for_models(self) -> None:
        """Until then the other workers take the connections, and this one would refuse them."""
        services = self._services
        patience = services.settings.load_timeout_seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(
                patience if services.group.is_serving else _LONE_PATIENCE_SECONDS
            ):
                await services.manager.first_loads_ended.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.server_state.lame_duck = True  # for connections that are still being opened
        await self._acceptor.stop(takes_rest=self._services.manager.is_stopping)
        if self._grpc is not None:
            # uvicorn waits for these tasks before it lets the models go.
            self.server_state.tasks.add(draining := asyncio.create_task(self._grpc.drain()))
            draining.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)


async def _when_settled(
    manager: ModelManager, report: Callable[[ModelManager], None] | None
) -> None:
    if report is not None:
        while not manager.has_settled:
            await asyncio.sleep(0.01)
        report(manager)
