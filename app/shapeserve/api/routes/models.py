"""Look at models, and change them."""

import asyncio
from typing import Any

from fastapi import APIRouter

from shapeserve.api.exchange import Exchange
from shapeserve.api.inference import read_expanded
from shapeserve.api.routes.context import ADMIN, USER, Current, Server, Services, json_body
from shapeserve.api.schemas import Deleted, ModelInfo, ModelList, ResizeRequest, read_envelope
from shapeserve.errors import InvalidRequest, InvalidSpec, quote
from shapeserve.tensors.spec import InputSpec
from shapeserve.wire.json_text import parse_generally

router = APIRouter(prefix="/models", tags=["Models"])

_USER: dict[str, Any] = {"dependencies": USER, "response_model_exclude_unset": True}
_ADMIN: dict[str, Any] = {"dependencies": ADMIN, "response_model_exclude_unset": True}
_RESIZE_BODY = json_body(ResizeRequest, {"inputs": {"x": [8, 64]}})
_FILE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
# What GET shows beside a spec, so that its `inputs` can be edited and sent back.
_READ_ONLY_KEYS = ("kind", "optional", "labels")


@router.get("", **_USER)
async def list_models(server: Server) -> ModelList:
    return ModelList(models=[ModelInfo.of(entry) for entry in server.registry.entries.values()])


@router.get("/{id}", **_USER)
async def describe_model(id: str, server: Server) -> ModelInfo:
    return ModelInfo.of(server.registry.entry(id))


@router.post("/{id}/resize", openapi_extra=_RESIZE_BODY, **_ADMIN)
async def resize(id: str, server: Server, exchange: Current) -> ModelInfo:
    """Pin a dim, give it a range, or reopen it with -1. A failure changes nothing."""
    request = await _read_shapes(server, exchange)
    await server.changes.resize(id, _specs(request))
    return _changed(server, id)


@router.delete("/{id}/resize", **_ADMIN)
async def undo_resize(id: str, server: Server) -> ModelInfo:
    """Go back to the file's own signature."""
    await server.changes.reset_shapes(id)
    return _changed(server, id)


@router.put("/{id}", openapi_extra=_FILE_BODY, **_ADMIN)
async def upload(id: str, server: Server, exchange: Current) -> ModelInfo:
    """Store the body as the model's next version, and serve it."""
    if exchange.header(b"content-encoding").lower() not in ("", "identity"):
        raise InvalidRequest("send the model file as it is, with no Content-Encoding")
    await exchange.bounded(server.changes.upload(id, exchange.stream_upload()))
    return _changed(server, id)


@router.delete("/{id}", **_ADMIN)
async def delete_model(id: str, server: Server) -> ModelInfo | Deleted:
    """Delete an uploaded model. One that came from the served folder is only unloaded."""
    await server.changes.delete(id, None)
    return _changed_or_deleted(server, id)


@router.delete("/{id}/versions/{version}", **_ADMIN)
async def delete_version(id: str, version: str, server: Server) -> ModelInfo | Deleted:
    """Deleting the newest version rolls back to the one before."""
    await server.changes.delete(id, version)
    return _changed_or_deleted(server, id)


@router.post("/{id}/load", **_ADMIN)
async def load(id: str, server: Server) -> ModelInfo:
    """Serve an unloaded model again, or retry a failed one."""
    await server.changes.load(id)
    return _changed(server, id)


@router.post("/{id}/unload", **_ADMIN)
async def unload(id: str, server: Server) -> ModelInfo:
    """Stop serving a model, and keep it."""
    await server.changes.unload(id)
    return _changed(server, id)


def _changed(server: Services, id: str) -> ModelInfo:
    info = ModelInfo.of(server.registry.entry(id))
    info.persistent = server.registry.store.persistent
    return info


def _changed_or_deleted(server: Services, id: str) -> ModelInfo | Deleted:
    if id in server.registry.entries:
        return _changed(server, id)
    return Deleted(id=id, state="deleted", persistent=server.registry.store.persistent)


async def _read_shapes(server: Services, exchange: Exchange) -> ResizeRequest:
    limits = server.registry.settings.limits
    body = await exchange.bounded(read_expanded(exchange, limits))
    return read_envelope(ResizeRequest, await asyncio.to_thread(parse_generally, body, limits))


def _specs(request: ResizeRequest) -> list[InputSpec]:
    if isinstance(request.inputs, list):
        return [_spec(fields) for fields in request.inputs]
    return [
        _spec({**(shape if isinstance(shape, dict) else {"shape": shape}), "name": name})
        for name, shape in request.inputs.items()
    ]


def _spec(fields: object) -> InputSpec:
    if not isinstance(fields, dict):
        raise InvalidSpec(f"a spec is an object with a 'name' and a 'shape', got {quote(fields)}")
    try:
        return InputSpec(**{k: v for k, v in fields.items() if k not in _READ_ONLY_KEYS})
    except InvalidSpec as error:
        raise InvalidSpec(f"input {quote(fields.get('name'))}: {error}") from error
