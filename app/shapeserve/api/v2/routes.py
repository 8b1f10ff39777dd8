"""Server and model metadata in the Open Inference Protocol, and Triton's additions to it."""

from typing import Any

from fastapi import APIRouter
from google.protobuf.json_format import MessageToDict

from shapeserve.api.http.dependencies import (
    ADMIN_ANY_QUERY,
    USER,
    Current,
    Server,
    json_body,
    read_json,
)
from shapeserve.api.v2 import metadata, repository, shared_memory
from shapeserve.api.v2.envelopes import IndexRequest, LoadRequest, RegisterRequest
from shapeserve.api.v2.metadata import Document
from shapeserve.api.v2.model_config import model_config
from shapeserve.protos import Message

router = APIRouter(prefix="/v2", tags=["Open Inference"])


@router.get("", dependencies=USER)
@router.get("/", dependencies=USER, include_in_schema=False)  # as the protocol's OpenAPI has it
async def server_metadata(server: Server) -> Document:
    return metadata.server_metadata(server.manager)


@router.get("/models", dependencies=USER)
async def model_names(server: Server) -> dict[str, list[str]]:
    return {"models": [id for id, entry in server.manager.entries.items() if entry.is_serving]}


@router.get("/models/stats", dependencies=USER)
async def all_statistics(server: Server) -> Document:
    """Also the metadata of a model named `stats`, which has the same path."""
    statistics = await metadata.model_statistics(server, None, None)
    if (entry := server.manager.entries.get("stats")) and entry.is_serving:
        return statistics | await metadata.model_metadata(server.manager, "stats", None)
    return statistics


@router.get("/models/{id}", dependencies=USER)
async def model_metadata(id: str, server: Server) -> Document:
    return await metadata.model_metadata(server.manager, id, None)


@router.get("/models/{id}/versions/{version}", dependencies=USER)
async def version_metadata(id: str, version: str, server: Server) -> Document:
    return await metadata.model_metadata(server.manager, id, version)


@router.get("/models/{id}/ready")
async def model_ready(id: str, server: Server) -> Document:
    metadata.require_ready(server.manager, id, None)
    return {"name": id, "ready": True}


@router.get("/models/{id}/versions/{version}/ready")
async def version_ready(id: str, version: str, server: Server) -> Document:
    metadata.require_ready(server.manager, id, version)
    return {"name": id, "ready": True}


@router.get("/models/{id}/config", dependencies=USER)
async def model_configuration(id: str, server: Server) -> Document:
    return _as_json(model_config(await server.manager.get(id, None), server.settings))


@router.get("/models/{id}/versions/{version}/config", dependencies=USER)
async def version_configuration(id: str, version: str, server: Server) -> Document:
    return _as_json(model_config(await server.manager.get(id, version), server.settings))


@router.get("/models/{id}/stats", dependencies=USER)
async def model_statistics(id: str, server: Server) -> Document:
    return await metadata.model_statistics(server, id, None)


@router.get("/models/{id}/versions/{version}/stats", dependencies=USER)
async def version_statistics(id: str, version: str, server: Server) -> Document:
    return await metadata.model_statistics(server, id, version)


@router.post("/repository/index", dependencies=USER, openapi_extra=json_body(IndexRequest))
async def repository_index(server: Server, request: Current) -> list[Document]:
    envelope = await read_json(request, IndexRequest)
    return repository.index(server.manager, only_ready=envelope.ready)


@router.post(
    "/repository/models/{id}/load",
    dependencies=ADMIN_ANY_QUERY,
    openapi_extra=json_body(LoadRequest, {}),
)
async def repository_load(id: str, server: Server, request: Current) -> Document:
    """Serve a model of the folder, or the config and files that the body brings."""
    envelope = await read_json(request, LoadRequest)
    await repository.load(server.admin, id, envelope.parameters or {})
    return {"name": id, "load": True}


@router.post("/repository/models/{id}/unload", dependencies=ADMIN_ANY_QUERY)
async def repository_unload(id: str, server: Server) -> Document:
    await server.admin.unload(id)
    return {"name": id, "unload": True}


@router.get("/systemsharedmemory/status", dependencies=ADMIN_ANY_QUERY)
async def regions(server: Server) -> list[Document]:
    return shared_memory.status(server, None)


@router.get("/systemsharedmemory/region/{name}/status", dependencies=ADMIN_ANY_QUERY)
async def region(name: str, server: Server) -> list[Document]:
    return shared_memory.status(server, name)


@router.post(
    "/systemsharedmemory/region/{name}/register",
    dependencies=ADMIN_ANY_QUERY,
    openapi_extra=json_body(RegisterRequest),
)
async def register_region(name: str, server: Server, request: Current) -> Document:
    """Needs `--shared-memory`."""
    envelope = await read_json(request, RegisterRequest)
    shared_memory.register(server, name, envelope.key, envelope.offset, envelope.byte_size)
    return {}


@router.post("/systemsharedmemory/unregister", dependencies=ADMIN_ANY_QUERY)
async def unregister_regions(server: Server) -> Document:
    shared_memory.unregister(server, None)
    return {}


@router.post("/systemsharedmemory/region/{name}/unregister", dependencies=ADMIN_ANY_QUERY)
async def unregister_region(name: str, server: Server) -> Document:
    shared_memory.unregister(server, name)
    return {}


@router.api_route(
    "/cudasharedmemory/{action:path}",
    methods=["GET", "POST"],
    dependencies=ADMIN_ANY_QUERY,
    include_in_schema=False,
)
async def cuda_regions(action: str) -> list[Document]:
    """There are none, but clients clear them before they register system regions."""
    if action not in ("status", "unregister"):
        raise shared_memory.refuse_cuda()
    return []


def _as_json(config: Message) -> Document:
    document = MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    _unquote_integers(document, config.DESCRIPTOR)
    return document


def _unquote_integers(document: Document, descriptor: Any) -> None:
    """Protobuf quotes 64-bit integers, and Triton's clients expect them bare."""
    for name, value in document.items():
        field = descriptor.fields_by_name[name]
        items = value if type(value) is list else [value]
        if field.message_type and field.message_type.GetOptions().map_entry:
            field, items = field.message_type.fields_by_name["value"], list(value.values())
        if field.message_type:
            for item in items:
                _unquote_integers(item, field.message_type)
        elif field.type in (field.TYPE_INT64, field.TYPE_UINT64):
            document[name] = list(map(int, value)) if type(value) is list else int(value)
