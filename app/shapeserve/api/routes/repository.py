"""Triton's model repository routes."""

from fastapi import APIRouter

from shapeserve.api.open_inference import repository
from shapeserve.api.open_inference.envelopes import IndexRequest, LoadRequest
from shapeserve.api.open_inference.metadata import Document
from shapeserve.api.routes.context import ADMIN, USER, Current, Server, json_body, read_json

router = APIRouter(prefix="/v2/repository", tags=["Open Inference"])


@router.post("/index", dependencies=USER, openapi_extra=json_body(IndexRequest))
async def repository_index(server: Server, exchange: Current) -> list[Document]:
    request = await read_json(server, exchange, IndexRequest)
    return repository.index(server.registry, only_ready=request.ready)


@router.post("/models/{id}/load", dependencies=ADMIN, openapi_extra=json_body(LoadRequest, {}))
async def repository_load(id: str, server: Server, exchange: Current) -> Document:
    """Serve a model of the folder, or the config and files that the body brings."""
    request = await read_json(server, exchange, LoadRequest)
    await repository.load(server.changes, id, request.parameters or {})
    return {"name": id, "load": True}


@router.post("/models/{id}/unload", dependencies=ADMIN)
async def repository_unload(id: str, server: Server) -> Document:
    await server.changes.unload(id)
    return {"name": id, "unload": True}
