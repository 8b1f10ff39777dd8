"""One worker process: uvicorn on the supervisor's socket."""

import asyncio
import signal
import socket
import ssl
from collections.abc import Callable

import uvicorn
import uvloop

from shapeserve.api.app import App
from shapeserve.api.connection import Connection
from shapeserve.cluster.children import STOP_SIGNALS
from shapeserve.errors import InvalidSettings
from shapeserve.serving.registry import Registry
from shapeserve.serving.settings import Settings

BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection


def configure(app: App, settings: Settings) -> uvicorn.Config:
    if settings.tls_key and not settings.tls_cert:
        raise InvalidSettings("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        app,
        http=Connection.with_timeout(settings.read_timeout_seconds),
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
    registry: Registry,
    on_settled: Callable[[Registry], None] | None,
) -> None:
    server = uvicorn.Server(config)
    for number in STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, server.handle_exit)
    loop = uvloop.new_event_loop()
    reporting = loop.create_task(_when_settled(registry, on_settled))
    loop.run_until_complete(server.serve([listener]))
    reporting.cancel()


async def _when_settled(registry: Registry, report: Callable[[Registry], None] | None) -> None:
    if report is not None:
        while not registry.has_settled:
            await asyncio.sleep(0.01)
        report(registry)
