"""Triton's shared memory routes."""

from fastapi import APIRouter

from shapeserve.api.open_inference import shared_memory
from shapeserve.api.open_inference.envelopes import RegisterRequest
from shapeserve.api.open_inference.metadata import Document
from shapeserve.api.routes.context import ADMIN, Current, Server, json_body, read_json

router = APIRouter(prefix="/v2", tags=["Open Inference"], dependencies=ADMIN)


@router.get("/systemsharedmemory/status")
async def regions(server: Server) -> list[Document]:
    return shared_memory.status(server.registry, None)


@router.get("/systemsharedmemory/region/{name}/status")
async def region(name: str, server: Server) -> list[Document]:
    return shared_memory.status(server.registry, name)


@router.post("/systemsharedmemory/region/{name}/register", openapi_extra=json_body(RegisterRequest))
async def register_region(name: str, server: Server, exchange: Current) -> Document:
    """Needs `--shared-memory`."""
    request = await read_json(server, exchange, RegisterRequest)
    shared_memory.register(server.registry, name, request.key, request.offset, request.byte_size)
    return {}


@router.post("/systemsharedmemory/unregister")
async def unregister_regions(server: Server) -> Document:
    shared_memory.unregister(server.registry, None)
    return {}


@router.post("/systemsharedmemory/region/{name}/unregister")
async def unregister_region(name: str, server: Server) -> Document:
    shared_memory.unregister(server.registry, name)
    return {}


@router.api_route(
    "/cudasharedmemory/{action:path}", methods=["GET", "POST"], include_in_schema=False
)
async def cuda_regions(action: str) -> list[Document]:
    """There are none, but clients clear them before they register system regions."""
    if action not in ("status", "unregister"):
        raise shared_memory.refuse_cuda()
    return []
