"""Server and model metadata in the Open Inference Protocol."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter

from shapeserve import __version__
from shapeserve.api.routes.context import USER, Server
from shapeserve.errors import NotFound, NotReady
from shapeserve.tensors.signature import Port

router = APIRouter(prefix="/v2", tags=["Open Inference"])


@router.get("", dependencies=USER)
async def server_metadata() -> dict[str, Any]:
    return {"name": "shapeserve", "version": __version__, "extensions": ["binary_tensor_data"]}


@router.get("/models", dependencies=USER)
async def model_names(server: Server) -> dict[str, list[str]]:
    return {"models": [id for id, entry in server.registry.entries.items() if entry.served]}


@router.get("/models/{id}", dependencies=USER)
async def model_metadata(id: str, server: Server) -> dict[str, Any]:
    return await _metadata(id, None, server)


@router.get("/models/{id}/versions/{version}", dependencies=USER)
async def version_metadata(id: str, version: str, server: Server) -> dict[str, Any]:
    return await _metadata(id, version, server)


@router.get("/models/{id}/ready")
async def model_ready(id: str, server: Server) -> dict[str, Any]:
    return _readiness(id, None, server)


@router.get("/models/{id}/versions/{version}/ready")
async def version_ready(id: str, version: str, server: Server) -> dict[str, Any]:
    return _readiness(id, version, server)


async def _metadata(id: str, version: str | None, server: Server) -> dict[str, Any]:
    signature = (await server.registry.serving(id, version)).signature
    return {
        "name": id,
        "versions": [str(number) for number in server.registry.entry(id).plan.versions],
        "platform": "onnxruntime_onnx",
        "inputs": _tensors(signature.main_inputs),
        "outputs": _tensors(signature.outputs.values()),
    }


def _tensors(ports: Iterable[Port]) -> list[dict[str, Any]]:
    # The protocol has no way to say "unknown rank".
    return [
        {
            "name": port.name,
            "datatype": port.dtype.protocol_name,
            "shape": [-1] if port.shape.sizes is None else port.shape.sizes,
        }
        for port in ports
    ]


def _readiness(id: str, version: str | None, server: Server) -> dict[str, Any]:
    """A probe needs no key, so it names no other model and gives no reason."""
    entry = server.registry.entries.get(id)
    if entry is None or (version is not None and version not in map(str, entry.plan.versions)):
        raise NotFound("there is no such model or version", ready=False)
    newest_failed = entry.failure is not None and version == str(entry.plan.newest)
    if entry.served is None or (newest_failed and version != entry.served.version):
        raise NotReady(f"the model is {entry.state}", name=id, ready=False)
    return {"name": id, "ready": True}
