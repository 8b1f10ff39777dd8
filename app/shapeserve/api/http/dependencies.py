"""FastAPI dependencies and helpers that the routes share."""

import asyncio
from typing import Annotated, Any

from fastapi import Depends, Request, Response, Security
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from shapeserve.api.core.envelopes import Envelope, read_envelope
from shapeserve.api.core.handler import decompressed
from shapeserve.api.core.replies import Events, LongBody, Reply
from shapeserve.api.http.asgi_request import AsgiRequest
from shapeserve.api.services import Services
from shapeserve.errors import InvalidRequest, quote, suggest
from shapeserve.serving.lifecycle.admin import ABSENT, Admin
from shapeserve.wire.json_text import parse_generally

REQUEST_KEY = "shapeserve.request"


async def _services(routed: Request) -> Services:
    services: Services = routed.app.services
    return services


async def _request(routed: Request) -> AsgiRequest:
    request: AsgiRequest = routed.scope[REQUEST_KEY]
    request.receive = routed.receive  # middleware may have replaced it
    return request


Server = Annotated[Services, Depends(_services)]
Current = Annotated[AsgiRequest, Depends(_request)]

# Only puts the Authorize button on /docs; `Auth` reads the header itself.
DOCUMENTED_KEY = Security(HTTPBearer(auto_error=False, description="The API key or the admin key."))


async def _require_user(request: Current) -> None:
    request.require_user()


async def _require_admin(request: Current) -> None:
    request.require_admin()


async def _refuse_unknown_parameters(routed: Request) -> None:
    """A misspelt `stage` must not put a version before every caller."""
    known = [field.alias for field in routed.scope["route"].dependant.query_params]
    for key in routed.query_params:
        if key not in known:
            hint = suggest(key, known, "parameters") if known else "this route takes none"
            raise InvalidRequest(f"unknown query parameter {quote(key)}", hint=hint)
        if len(routed.query_params.getlist(key)) > 1:
            raise InvalidRequest(f"the query parameter {key!r} is given twice")


async def _changer(server: Server, routed: Request) -> Admin:
    if routed.headers.get("if-none-match") == "*":
        return server.admin.expecting([ABSENT])
    etags = ",".join(given := routed.headers.getlist("if-match")).split(",")
    # A proxy that compresses replies marks their ETags as weak.
    return server.admin.expecting(
        [etag.strip().removeprefix("W/") for etag in etags] if given else None
    )


Changer = Annotated[Admin, Depends(_changer)]

USER = [DOCUMENTED_KEY, Depends(_require_user)]
ADMIN_ANY_QUERY = [DOCUMENTED_KEY, Depends(_require_admin)]
ADMIN = [*ADMIN_ANY_QUERY, Depends(_refuse_unknown_parameters)]


AS_USER: dict[str, Any] = {"dependencies": USER, "response_model_exclude_unset": True}
AS_ADMIN: dict[str, Any] = {"dependencies": ADMIN, "response_model_exclude_unset": True}
FILE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


async def read_body(request: AsgiRequest) -> bytes:
    return bytes(await decompressed(request, await request.bounded(request.read_body())))


async def read_json(request: AsgiRequest, kind: type[Envelope]) -> Envelope:
    """No body at all is an empty object."""
    body, limits = await read_body(request), request.admission.limits
    return read_envelope(kind, await asyncio.to_thread(parse_generally, body or b"{}", limits))


def respond(reply: Reply) -> Response:
    if isinstance(body := reply.body, LongBody):
        length = {} if body.size is None else {"content-length": str(body.size)}
        response: Response = StreamingResponse(body.pieces, reply.status, length)
    elif isinstance(body, Events):
        response = StreamingResponse(body, reply.status)
    else:
        response = Response(body, reply.status)
    response.raw_headers.extend(reply.headers)
    return response


def json_body(schema: type[BaseModel], example: object = None) -> dict[str, Any]:
    """Documents a body that the route reads itself, whatever its Content-Type says."""
    described = schema.model_json_schema()
    media = {"schema": _inline(described, described.pop("$defs", {}))}
    if example is not None:
        media["example"] = example
    return {"requestBody": {"required": True, "content": {"application/json": media}}}


def _inline(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}
