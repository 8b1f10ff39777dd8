"""The model routes of KServe v1 and TensorFlow Serving."""

from collections.abc import Iterable

from fastapi import APIRouter

from shapeserve.api.http.dependencies import USER, Server
from shapeserve.api.v2.metadata import Document, require_ready, version_state
from shapeserve.api.v2.routes import model_names
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.tensors.signature import TensorSpec

router = APIRouter(prefix="/v1/models", tags=["KServe v1 and TensorFlow Serving"])


@router.get("", dependencies=USER)
async def list_models(server: Server) -> Document:
    """`models` is for KServe's clients, and `data` for OpenAI's."""
    ids = (await model_names(server))["models"]
    return {"models": ids, "object": "list", "data": [*map(_for_openai, ids)]}


@router.get("/{id}")
async def model_status(id: str, server: Server) -> Document:
    """A probe, so it needs no key. 503 if the model does not serve."""
    entry = require_ready(server.manager, id, None)
    return _status(entry, [str(number) for number in reversed(entry.plan.versions)])


@router.get("/{id}/versions/{version}")
async def version_status(id: str, version: str, server: Server) -> Document:
    return _status(require_ready(server.manager, id, version), [version])


@router.get("/{id}/metadata", dependencies=USER)
async def model_signature(id: str, server: Server) -> Document:
    return _signature(await server.manager.get(id, None))


@router.get("/{id}/versions/{version}/metadata", dependencies=USER)
async def version_signature(id: str, version: str, server: Server) -> Document:
    return _signature(await server.manager.get(id, version))


def _status(entry: Entry, versions: list[str]) -> Document:
    fine = {"error_code": "OK", "error_message": ""}
    available = [
        {"version": version, "state": "AVAILABLE", "status": fine}
        for version in versions
        if version_state(entry, version) == "ready"
    ]
    status = {"name": entry.plan.id, "ready": True, "model_version_status": available}
    return status | _for_openai(entry.plan.id)


def _for_openai(id: str) -> Document:
    return {"id": id, "object": "model", "created": 0, "owned_by": "shapeserve"}


def _signature(served: Served) -> Document:
    signature = {
        "inputs": _tensors(served.signature.main_inputs),
        "outputs": _tensors(served.signature.outputs.values()),
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": served.id, "signature_name": "", "version": served.version},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


def _tensors(specs: Iterable[TensorSpec]) -> Document:
    return {
        spec.name: {
            "name": spec.name,
            "dtype": f"DT_{spec.dtype.onnx_name.upper()}".replace("DT_FLOAT16", "DT_HALF"),
            "tensor_shape": {
                "dim": [{"size": str(size), "name": ""} for size in spec.shape.sizes or ()],
                "unknown_rank": spec.shape.sizes is None,
            },
        }
        for spec in specs
    }
