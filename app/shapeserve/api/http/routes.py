"""The table of inference routes. It gives both the dispatch and the OpenAPI document."""

from functools import lru_cache
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from shapeserve.api.core.handler import Call, Route
from shapeserve.api.core.replies import JSON, Reply, error_reply
from shapeserve.api.http.asgi_request import AsgiRequest
from shapeserve.api.http.by_body import AnyClassifyCall, AnyPredictCall
from shapeserve.api.http.dependencies import DOCUMENTED_KEY, Current, Server, json_body, respond
from shapeserve.api.images.bodies import PHOTO_CONTENT
from shapeserve.api.images.classify import PHOTO_PARAMETERS
from shapeserve.api.native.invoke import INVOKE_OPERATION, InvokeCall
from shapeserve.api.native.schemas import ErrorReply, PredictRequest
from shapeserve.api.services import Services
from shapeserve.api.tables.bodies import TABLE_CONTENT, TableRequest
from shapeserve.api.text.classify import ClassifyRequest
from shapeserve.api.text.embed import (
    EmbedCall,
    EmbedRequest,
    OpenAICall,
    OpenAIErrorReply,
    OpenAIRequest,
)
from shapeserve.api.text.rerank import CohereCall, CohereRequest, RerankCall, RerankRequest
from shapeserve.api.text.root import RootCall, RootRequest
from shapeserve.api.v1.predict import PredictV1Call, PredictV1Request
from shapeserve.api.v2.envelopes import InferRequest
from shapeserve.api.v2.rest import RestCall


class RouteSpec(NamedTuple):
    call: type[Call]  # its docstring describes its routes
    tag: str
    operation: dict[str, Any]  # the rest of what OpenAPI says of them
    error: type[BaseModel] = ErrorReply


def _or_photos(operation: dict[str, Any]) -> dict[str, Any]:
    operation["requestBody"]["content"] |= PHOTO_CONTENT
    return operation


def _or_tables(operation: dict[str, Any]) -> dict[str, Any]:
    content = operation["requestBody"]["content"]
    forms = content[JSON], json_body(TableRequest)["requestBody"]["content"][JSON]
    content |= {JSON: {"schema": {"anyOf": [form["schema"] for form in forms]}}} | TABLE_CONTENT
    return operation


_NATIVE = RouteSpec(AnyPredictCall, "Inference", _or_photos(_or_tables(json_body(PredictRequest))))
_CLASSIFY = RouteSpec(
    AnyClassifyCall,
    "Inference",
    _or_photos(json_body(ClassifyRequest)) | {"parameters": PHOTO_PARAMETERS},
)
_INVOKE = RouteSpec(InvokeCall, "Inference", INVOKE_OPERATION)
_V2 = RouteSpec(RestCall, "Open Inference", json_body(InferRequest))
_V1 = RouteSpec(PredictV1Call, "KServe v1 and TensorFlow Serving", json_body(PredictV1Request))
_OPENAI = RouteSpec(OpenAICall, "Text", json_body(OpenAIRequest), OpenAIErrorReply)
_COHERE = RouteSpec(CohereCall, "Text", json_body(CohereRequest))
_EMBED = RouteSpec(EmbedCall, "Text", json_body(EmbedRequest))
_RERANK = RouteSpec(RerankCall, "Text", json_body(RerankRequest))

# Each is a POST. The name makes the operation's id and summary.
TABLE = {
    "/predict": ("predict", _NATIVE),
    "/models/{id}/predict": ("predict_with_model", _NATIVE),
    "/v2/models/{id}/infer": ("infer", _V2),
    "/v2/models/{id}/versions/{version}/infer": ("infer_with_version", _V2),
    "/v1/models/{id}:predict": ("predict_v1", _V1),
    "/v1/models/{id}/versions/{version}:predict": ("predict_v1_with_version", _V1),
    "/models/{id}/invoke": ("invoke", _INVOKE),
    "/v1/embeddings": ("create_embeddings", _OPENAI),
    "/v1/rerank": ("rerank_v1", _COHERE),
    "/v2/rerank": ("rerank_v2", _COHERE),
    "/embed": ("embed", _EMBED),
    "/models/{id}/embed": ("embed_with_model", _EMBED),
    "/rerank": ("rerank", _RERANK),
    "/models/{id}/rerank": ("rerank_with_model", _RERANK),
    "/models/{id}/classify": ("classify", _CLASSIFY),
    "/": ("run_task", RouteSpec(RootCall, "Text", json_body(RootRequest))),
}


@lru_cache(maxsize=1024)
def match(path: str) -> Route | None:
    """Used ahead of FastAPI, whose routing costs more than a small model does."""
    for route in router.routes:
        if isinstance(route, APIRoute) and (found := route.path_regex.fullmatch(path)):
            return _route(route.path, found.groupdict())
    return None


async def answer(server: Services, request: AsgiRequest, route: Route) -> Reply:
    try:
        server.handler.admit(request, route)  # here too, so that a refusal sets no timer
        return await request.bounded(server.handler.handle(request, route))
    except Exception as error:
        return error_reply(request.fail(error), route.call.error_document)


async def _through_fastapi(server: Server, request: Current, routed: Request) -> Response:
    """Requests come this way in an app that has middleware, which must see them."""
    route = _route(routed.scope["route"].path, routed.path_params)
    return respond(await answer(server, request, route))


def _route(template: str, named: dict[str, str]) -> Route:
    return Route(TABLE[template][1].call, template, named.get("id"), named.get("version"))


def _make_router() -> APIRouter:
    router = APIRouter(dependencies=[DOCUMENTED_KEY])
    for template, (name, (call, tag, operation, error)) in TABLE.items():
        in_path = [
            {"name": key, "in": "path", "required": True, "schema": {"type": "string"}}
            for key in ("id", "version")
            if f"{{{key}}}" in template
        ]
        parameters = [*in_path, *operation.get("parameters", ())]
        router.post(
            template,
            name=name,
            description=call.__doc__,
            tags=[tag],
            responses={"default": {"model": error, "description": "What went wrong."}},
            openapi_extra=operation | ({"parameters": parameters} if parameters else {}),
        )(_through_fastapi)
    return router


router = _make_router()
