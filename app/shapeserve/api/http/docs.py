"""`/docs` and the OpenAPI document, which gains a path for each loaded model."""

import copy
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse

from shapeserve import __version__
from shapeserve.api.core.replies import json_reply
from shapeserve.api.http.dependencies import USER, Server, respond
from shapeserve.api.native.examples import example_body, request_schema
from shapeserve.errors import NotFound, Overloaded
from shapeserve.serving.pipelines.served_pipeline import Served

router = APIRouter(include_in_schema=False)

_ASSETS = ("swagger-ui.css", "swagger-ui-bundle.js")


@router.get("/")
async def index(request: Request) -> Response:
    """A browser is sent to the console. KServe's clients read `status` as a liveness probe."""
    if "text/html" in request.headers.get("accept", "").lower():
        response: Response = RedirectResponse("ui")  # relative, for the sake of a path prefix
    else:
        about = {"name": "shapeserve", "version": __version__, "status": "alive"}
        response = respond(json_reply(about | {"docs": "/docs", "models": "/models"}))
    response.headers["vary"] = "accept"
    return response


@router.get("/docs")
async def docs_page() -> HTMLResponse:
    return HTMLResponse(files("shapeserve.api.http").joinpath("static/docs.html").read_text())


@router.get("/docs/assets/{name}")
async def docs_asset(name: str) -> FileResponse:
    if name not in _ASSETS:
        raise NotFound("there is no such asset")
    return FileResponse(str(files("fastapi_offline").joinpath("static", name)))


@router.get("/openapi.json", dependencies=USER)
async def openapi(request: Request, server: Server) -> Response:
    document = copy.deepcopy(request.app.openapi())
    serving = filter(None, (entry.served for entry in server.manager.entries.values()))
    models = {served: await _example(served) for served in [*serving] if served.signature.outputs}
    paths = document["paths"]
    _media(paths["/predict"]["post"])["examples"] = {
        served.id: {"value": {"model": served.id, **example}}
        for served, example in models.items()
        if example
    }
    if examples := _media(paths["/predict"]["post"])["examples"]:
        by_id = paths["/models/{id}/predict"]["post"]
        _media(by_id)["examples"] = examples
        by_id["parameters"][0]["example"] = next(iter(examples))
    own_paths = {
        f"/models/{quote(served.id, safe='')}/predict": _model_path(
            served, example, paths["/predict"]
        )
        for served, example in models.items()
    }
    document["paths"] = own_paths | paths
    if root := request.scope.get("root_path"):
        document["servers"] = [{"url": root}]
    return respond(json_reply(document))


async def _example(served: Served) -> dict[str, Any] | None:
    with suppress(NotFound, Overloaded):
        return example_body(served, await served.example())
    return None


def _model_path(
    served: Served, example: dict[str, Any] | None, general: dict[str, Any]
) -> dict[str, Any]:
    signature = served.signature
    inputs, outputs = (
        ", ".join(map(str, specs)) for specs in (signature.main_inputs, signature.outputs.values())
    )
    media = {"schema": request_schema(served)}
    if example:
        media["example"] = example
    operation = {
        **general["post"],
        "tags": ["Your models"],
        "summary": f"{inputs} → {outputs}",  # shown as text, where a description is Markdown
        "description": f"Version {served.version}.",
        "operationId": f"predict_{quote(served.id, safe='')}",
        "requestBody": {"required": True, "content": {"application/json": media}},
    }
    return {"post": operation}


def _media(operation: dict[str, Any]) -> dict[str, Any]:
    media: dict[str, Any] = operation["requestBody"]["content"]["application/json"]
    return media
