"""Look at models, and change them."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response

from shapeserve.api.http.dependencies import (
    AS_ADMIN,
    AS_USER,
    FILE_BODY,
    Changer,
    Current,
    Server,
)
from shapeserve.api.native.examples import example_body
from shapeserve.api.native.model_info import ModelInfo, ModelList
from shapeserve.api.native.schemas import Deleted
from shapeserve.errors import InvalidRequest
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.rollouts import new_versions
from shapeserve.serving.rollouts.new_versions import Terms

router = APIRouter(prefix="/models", tags=["Models"])


@router.get("", **AS_USER)
async def list_models(server: Server) -> ModelList:
    for entry in list(server.manager.entries.values()):
        if entry.state == "ready":  # perhaps only in another worker
            await entry.read_summary()
    listed = ModelList(models=[ModelInfo.of(entry) for entry in server.manager.entries.values()])
    if notices := server.manager.notices:
        listed.notices = notices
    return listed


@router.get("/{id}", **AS_USER)
async def describe_model(
    id: str, server: Server, response: Response, version: str | None = None
) -> ModelInfo:
    """Its `ETag` is for the `If-Match` of a change."""
    await (entry := server.manager.entry(id)).read_summary()
    named = None if version is None else await entry.version(version)
    info, etag = ModelInfo.of(entry, named), entry.plan.etag
    with suppress(OSError):
        response.headers["etag"] = await asyncio.to_thread(etag)
    return info


@router.get("/{id}/example", **AS_USER)
async def example_request(id: str, server: Server, version: str | None = None) -> dict[str, Any]:
    """A body for `predict` that fits the signature, with made-up values."""
    served = await server.manager.get(id, version)
    return example_body(served, await served.example())


@router.put("/{id}", openapi_extra=FILE_BODY, **AS_ADMIN)
async def upload(
    id: str, admin: Changer, request: Current, stage: bool = False, force: bool = False
) -> ModelInfo:
    """Store a model file, or an archive of its folder, as the next version."""
    if request.header(b"content-encoding").lower() not in ("", "identity"):
        raise InvalidRequest("send the model file as it is, with no Content-Encoding")
    chunks = request.stream_upload()
    number = await request.bounded(new_versions.upload(admin, id, chunks, Terms(stage, force)))
    return ModelInfo.after_change(admin.manager, id, staged=number if stage else None)


@router.delete("/{id}", **AS_ADMIN)
async def delete_model(id: str, admin: Changer) -> ModelInfo | Deleted:
    """Delete an uploaded model. One that came from the served folder is only unloaded."""
    await admin.delete(id, None)
    return _changed_or_deleted(admin, id)


@router.delete("/{id}/versions/{version}", **AS_ADMIN)
async def delete_version(
    id: str, version: str, admin: Changer, force: bool = False
) -> ModelInfo | Deleted:
    """Deleting the default version rolls back to the one before."""
    await admin.delete(id, version, force=force)
    return _changed_or_deleted(admin, id)


@router.delete("/{id}/set-aside", **AS_ADMIN)
async def discard_set_aside(id: str, admin: Changer) -> ModelInfo | Deleted:
    """Delete the changes that were stored for the model's earlier files."""
    await admin.discard_set_aside(id)
    return _changed_or_deleted(admin, id)


@router.post("/{id}/load", **AS_ADMIN)
async def load(id: str, admin: Changer) -> ModelInfo:
    """Serve an unloaded model again, or retry a failed one."""
    await admin.load(id)
    return ModelInfo.after_change(admin.manager, id)


@router.post("/{id}/unload", **AS_ADMIN)
async def unload(id: str, admin: Changer) -> ModelInfo:
    """Stop serving a model, and keep it."""
    await admin.unload(id)
    return ModelInfo.after_change(admin.manager, id)


def _changed_or_deleted(admin: Admin, id: str) -> ModelInfo | Deleted:
    if id in admin.manager.entries:
        return ModelInfo.after_change(admin.manager, id)
    return Deleted(id=id, state="deleted", persistent=admin.manager.store.persistent)
