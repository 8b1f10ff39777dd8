"""Resize a model, or ask what a resize would give."""

import asyncio

from fastapi import APIRouter

from shapeserve.api.http.dependencies import (
    AS_ADMIN,
    AS_USER,
    Changer,
    Current,
    Server,
    json_body,
    read_json,
)
from shapeserve.api.native.model_info import ModelInfo
from shapeserve.api.native.schemas import ResizeRequest, Shapes, ShapesRequest, TensorInfo
from shapeserve.errors import InvalidSpec, quote
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.tensors.signature import TensorSpec
from shapeserve.tensors.spec import InputSpec
from shapeserve.wire.json_tensors import decode_value

router = APIRouter(prefix="/models", tags=["Shapes"])

_EXAMPLE = {"inputs": {"x": [8, 64]}}
# What GET shows beside a spec, so that its `inputs` can be edited and sent back.
_READ_ONLY_KEYS = ("kind", "optional", "labels")


@router.post("/{id}/resize", openapi_extra=json_body(ResizeRequest, _EXAMPLE), **AS_ADMIN)
async def resize(id: str, admin: Changer, request: Current, force: bool = False) -> ModelInfo:
    """Pin a dim, give it a range, or reopen it with -1. A failure changes nothing."""
    envelope = await read_json(request, ResizeRequest)
    options = ResizeOptions(force or envelope.force, envelope.row_by_row)
    await admin.resize(id, _specs(envelope), options)
    return ModelInfo.after_change(admin.manager, id)


@router.delete("/{id}/resize", **AS_ADMIN)
async def undo_resize(id: str, admin: Changer, force: bool = False) -> ModelInfo:
    """Go back to the file's own signature."""
    await admin.reset_shapes(id, force=force)
    return ModelInfo.after_change(admin.manager, id)


@router.post("/{id}/shapes", openapi_extra=json_body(ShapesRequest, _EXAMPLE), **AS_USER)
async def shapes(id: str, server: Server, request: Current) -> Shapes:
    """The outputs that these input shapes would give. Runs nothing, and changes nothing."""
    envelope = await read_json(request, ShapesRequest)
    served = await server.manager.get(id, None)
    limits = server.settings.limits

    def infer() -> list[TensorSpec]:
        values = {
            name: decode_value(value, served.signature.input(name), limits)
            for name, value in envelope.values.items()
        }
        return served.infer_shapes(_specs(envelope), values, envelope.row_by_row)

    return Shapes(outputs=[TensorInfo.of(tensor) for tensor in await asyncio.to_thread(infer)])


def _specs(envelope: ResizeRequest | ShapesRequest) -> list[InputSpec]:
    if isinstance(envelope.inputs, list):
        return [_spec(fields) for fields in envelope.inputs]
    return [
        _spec({**(shape if isinstance(shape, dict) else {"shape": shape}), "name": name})
        for name, shape in envelope.inputs.items()
    ]


def _spec(fields: object) -> InputSpec:
    if not isinstance(fields, dict):
        raise InvalidSpec(f"a spec is an object with a 'name' and a 'shape', got {quote(fields)}")
    try:
        return InputSpec(**{k: v for k, v in fields.items() if k not in _READ_ONLY_KEYS})
    except InvalidSpec as error:
        raise InvalidSpec(f"input {quote(fields.get('name'))}: {error}") from error
