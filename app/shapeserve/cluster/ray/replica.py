"""One replica on Ray Serve: the usual app, behind Ray's proxy."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shapeserve.api.app import App
from shapeserve.cluster.ray.metrics_aggregator import ReplicaServices
from shapeserve.engine import check_device
from shapeserve.engine.devices import Device
from shapeserve.errors import EngineFailed, InvalidSettings
from shapeserve.host import tune_allocator
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.state.store import KEY_FILE, Store
from shapeserve.tensors.dtypes import Array

log = logging.getLogger(__name__)

StartLogging = Callable[[str, str], None]


class Replica:
    def __init__(
        self,
        values: dict[str, Any],
        identity: str | None,
        aggregator: DeploymentHandle[Any],
        start_logging: StartLogging,
        replaces: bool,
    ) -> None:
        """`identity` is that of the state folder as the deployer saw it; None if read-only."""
        # Whoever owns the proxy decides who reaches it, so admin routes always need a key.
        settings = Settings(**values, host="0.0.0.0")
        start_logging(settings.log_level, settings.log_format)
        if not (device := Device.named(settings.device)).is_cpu:
            check_device(device)
        tune_allocator()
        store = Store(settings.state_folder, stand_in=False)
        if identity != (store.identity() if store.persistent else None):
            raise InvalidSettings(
                f"the state folder {str(store.folder)!r} is not the same on every node",
                hint="put --state-dir on a file system that all nodes mount alike, the head too",
            )
        if not (store.persistent or settings.admin_key or (store.folder / KEY_FILE).exists()):
            log.warning("admin routes are closed: there is no admin key, and nowhere to put one")
            settings = Settings(**values, host=settings.host, admin_key=secrets.token_urlsafe())
        self._id, self._aggregator = serve.get_replica_context().replica_id.unique_id, aggregator
        self._app = App(ReplicaServices(settings, store, self._call_aggregator))
        self._is_on_trial = replaces

    async def check_health(self) -> None:
        """Ray first calls it before the first request, and replaces a replica that fails it."""
        manager = self._app.services.manager
        if fault := self._app.services.watchdog.fault:
            raise EngineFailed(fault)
        if self._is_on_trial and not manager.is_ready:
            id, failure = next((id, e.failure) for id, e in manager.entries.items() if e.failure)
            raise InvalidSettings(f"every model failed to load; {id!r}: {failure.error}")
        self._is_on_trial = False

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _NamingTheReplica(self._app, self._id)

    async def _call_aggregator(self, method: str, counts: Array) -> Any:
        with suppress(RayError, RayServeException):
            return await getattr(self._aggregator, method).remote(self._id, counts)
        return None


class _NamingTheReplica:
    def __init__(self, app: ASGIApp, replica: str) -> None:
        self._app, self._header = app, (b"x-replica", replica.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def named(message: Message) -> None:
            if message["type"] in ("http.response.start", "websocket.accept"):
                # Ray's proxy adds the request's id itself.
                headers = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                message["headers"] = [*headers, self._header]
            await send(message)

        await self._app(scope, receive, named)
