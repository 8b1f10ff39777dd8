"""One worker process: uvicorn on the supervisor's socket, and gRPC beside it."""

import asyncio
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import uvicorn
import uvloop

from shapeserve.api.app import App
from shapeserve.api.connection import Connection
from shapeserve.api.lane import Lane
from shapeserve.cluster.children import STOP_SIGNALS
from shapeserve.cluster.ports import BACKLOG, GrpcPort
from shapeserve.errors import InvalidSettings
from shapeserve.serving.registry import Registry
from shapeserve.serving.settings import Settings

_ACCEPT_CHECK_SECONDS = 0.05
_LATE_SECONDS = 0.01
_ACCEPTS_AT_ONCE = 128
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


def configure(app: App, settings: Settings) -> uvicorn.Config:
    if settings.tls_key and not settings.tls_cert:
        raise InvalidSettings("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        app,
        http=(Lane if settings.fast_lane else Connection).serving(app),
        ws="none",
        lifespan="on",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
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
    listener: socket.socket,
    grpc_port: GrpcPort | None,
    app: App,
    on_settled: Callable[[Registry], None] | None,
) -> None:
    server = uvicorn.Server(config) if grpc_port is None else _WithGrpc(config, grpc_port, app)
    for number in STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, server.handle_exit)
    loop = uvloop.new_event_loop()
    chores = [
        loop.create_task(_when_settled(app.registry, on_settled)),
        loop.create_task(_accept_when_busy(server, listener)),
    ]
    loop.run_until_complete(server.serve([listener]))
    for chore in chores:
        chore.cancel()


class _WithGrpc(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, port: GrpcPort, app: App) -> None:
        super().__init__(config)
        self._port, self._app = port, app

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        from shapeserve.api.grpc.server import GrpcServer

        self._grpc = GrpcServer(self._app)
        await super().startup(sockets)  # a replacement waits here for its models
        if self.started:
            await self._grpc.start(self._port.address, self._port.key_and_chain)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for these tasks before it lets the models go.
        self.server_state.tasks.add(draining := asyncio.create_task(self._grpc.drain()))
        draining.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)


async def _accept_when_busy(server: uvicorn.Server, listener: socket.socket) -> None:
    """The loop accepts one connection a turn, which spreads them evenly over the workers.

    Under a flood its turns are long, and new connections, probes too, would wait for seconds.
    """
    loop = asyncio.get_running_loop()

    def connection() -> Connection:
        kind: Any = server.config.http_protocol_class
        made: Connection = kind(server.config, server.server_state, server.lifespan.state)
        return made

    while True:
        due = loop.time() + _ACCEPT_CHECK_SECONDS
        await asyncio.sleep(_ACCEPT_CHECK_SECONDS)
        if server.started and not server.should_exit and loop.time() - due > _LATE_SECONDS:
            accepted: list[socket.socket] = []
            with suppress(OSError):  # there are no more
                while len(accepted) < _ACCEPTS_AT_ONCE:
                    accepted.append(listener.accept()[0])
            for client in accepted:
                opening = loop.connect_accepted_socket(connection, client, ssl=server.config.ssl)
                task = loop.create_task(_unless_it_leaves(opening))
                server.server_state.tasks.add(task)
                task.add_done_callback(server.server_state.tasks.discard)


async def _unless_it_leaves(opening: Awaitable[object]) -> None:
    with suppress(OSError):
        await opening


async def _when_settled(registry: Registry, report: Callable[[Registry], None] | None) -> None:
    if report is not None:
        while not registry.has_settled:
            await asyncio.sleep(0.01)
        report(registry)
