"""The ASGI app: FastAPI, with the inference routes answered ahead of its router."""

from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match, WebSocketRoute
from starlette.types import Receive, Scope, Send

from shapeserve import __version__
from shapeserve.api.core.replies import Reply, error_reply
from shapeserve.api.http import console, cors, docs, health, routes
from shapeserve.api.http.asgi_request import AsgiRequest
from shapeserve.api.http.dependencies import REQUEST_KEY, respond
from shapeserve.api.native import models, rollouts, shapes, training, weights
from shapeserve.api.native.schemas import ErrorReply
from shapeserve.api.services import Services
from shapeserve.api.v1 import models as v1
from shapeserve.api.v2 import routes as v2
from shapeserve.api.websocket import stream
from shapeserve.errors import InvalidRequest, MethodNotAllowed, NotFound, ShapeserveError, quote
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.state.store import Store

_ROUTED = (routes, models, rollouts, shapes, weights, training, health, v2, v1, docs, console)
_LIKELY_ROUTES = {
    "embeddings": "it is /v1/embeddings; an OpenAI client's base_url ends in /v1",
    "promote": "POST /models/ID/versions/N/promote",
    "rollback": "promote an earlier version, with POST /models/ID/versions/N/promote",
}
_HANDLED = (ShapeserveError, HTTPException, RequestValidationError, MemoryError, Exception)


def create_app(settings: Settings | None = None) -> FastAPI:
    """The server as an ASGI app, in one process. Without `settings`, it reads the environment."""
    settings = settings or Settings()
    return App(Services(settings, Store(settings.state_folder), open_source(settings)))


class App(FastAPI):
    def __init__(self, services: Services) -> None:
        super().__init__(
            title="Shapeserve",
            version=__version__,
            lifespan=lambda app: services.running(),
            openapi_url=None,
            redirect_slashes=False,
            responses={"default": {"model": ErrorReply, "description": "What went wrong."}},
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.services = services
        for module in _ROUTED:
            self.include_router(module.router)
        # As an ASGI app, so that the router adds nothing to each message.
        self.router.routes.append(WebSocketRoute(stream.PATH, stream.Endpoint(services)))
        for kind in _HANDLED:
            self.add_exception_handler(kind, _handle_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        request = AsgiRequest(self.services.admission, scope, receive)
        if scope["method"] == "HEAD":  # the HTTP server leaves the body out
            scope = {**scope, "method": "GET"}
        path = scope["path"].removeprefix(request.root_path)
        may_skip_router = scope["method"] == "POST" and not self.user_middleware
        if origins := self.services.settings.cors_origin:
            request.cors = cors.cors_headers(origins, scope["method"], path, request.headers)
        try:
            if origins and cors.is_preflight(scope["method"], request.headers):
                await request.send(send, Reply(b""), self.services.handler.budget)
            elif may_skip_router and (route := routes.match(path)):
                reply = await routes.answer(self.services, request, route)
                await request.send(send, reply, self.services.handler.budget)
            else:
                scope[REQUEST_KEY] = request
                await super().__call__(scope, receive, partial(request.send_tagged, send))
        finally:
            scope.pop(REQUEST_KEY, None)
            template = request.route or getattr(scope.get("route"), "path", "")
            request.route = template and request.root_path + template
            request.release()
            self.services.access_log.record(request)


def _route_hint(path: str) -> str:
    return _LIKELY_ROUTES.get(path.rpartition("/")[2], "the routes are listed at /docs")


async def _handle_error(routed: Request, error: Exception) -> Response:
    """Gives FastAPI's own refusals our shape too."""
    path, allowed = quote(routed.scope["path"]), ""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = InvalidRequest(f"the parameter {quote(problem['loc'][-1])}: {problem['msg']}")
    elif isinstance(error, HTTPException) and error.status_code == MethodNotAllowed.status:
        allowed = ", ".join(  # the router reports only the first route of that path
            method
            for method in ("GET", "POST", "PUT", "DELETE")
            for route in routed.app.routes
            if route.matches({**routed.scope, "method": method})[0] is Match.FULL
        )
        error = MethodNotAllowed(f"{path} does not take {routed.method}", hint=f"use {allowed}")
    elif isinstance(error, HTTPException) and stream.is_path(routed.scope["path"]):
        error = InvalidRequest(
            f"{path} is a WebSocket", hint="open it with a ws:// URL, or use /predict"
        )
    elif isinstance(error, HTTPException):
        error = NotFound(f"there is no route {path}", hint=_route_hint(routed.scope["path"]))
    response = respond(error_reply(routed.scope[REQUEST_KEY].fail(error)))
    if allowed:
        response.headers["allow"] = allowed
    return response
