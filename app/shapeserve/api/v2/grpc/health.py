"""gRPC's standard health service. A service's name is empty, ours, or a model's."""

import asyncio

from grpc import StatusCode

from shapeserve.api.v2.grpc.arrivals import Arrivals, Context
from shapeserve.api.v2.grpc.messages import parse
from shapeserve.api.v2.grpc.rpc import status_code
from shapeserve.api.v2.grpc.schema import HEALTH, SERVICE
from shapeserve.errors import ShapeserveError
from shapeserve.serving.lifecycle.manager import ModelManager

_Request, _Response = HEALTH["HealthCheckRequest"], HEALTH["HealthCheckResponse"]

_WATCH_SECONDS = 0.25


class Health:
    def __init__(
        self, manager: ModelManager, arrivals: Arrivals, draining: asyncio.Future[None]
    ) -> None:
        self._manager, self._arrivals, self._draining = manager, arrivals, draining

    async def check(self, messages: object, context: Context) -> bytes:
        if (status := self._status(await self._read_service(context))) == "SERVICE_UNKNOWN":
            await context.abort(StatusCode.NOT_FOUND, "there is no such service or model")
        return _response(status)

    async def watch(self, messages: object, context: Context) -> None:
        service, said = await self._read_service(context), None
        while not self._draining.done():
            if (status := self._status(service)) != said:
                await context.write(_response(said := status))
            await asyncio.wait([self._draining], timeout=_WATCH_SECONDS)
        await context.write(_response("NOT_SERVING"))

    async def _read_service(self, context: Context) -> str:
        """These calls need no key, so their messages must count like any other."""
        try:
            return str(parse(_Request, await self._arrivals.read(context) or b"").service)
        except ShapeserveError as error:
            await context.abort(status_code(error), str(error))

    def _status(self, service: str) -> str:
        if service in ("", SERVICE):
            serves = self._manager.is_ready
        elif entry := self._manager.entries.get(service):
            serves = entry.is_serving
        else:
            return "SERVICE_UNKNOWN"
        return "SERVING" if serves else "NOT_SERVING"


def _response(status: str) -> bytes:
    return bytes(_Response(status=status).SerializeToString())
