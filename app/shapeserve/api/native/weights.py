"""Read and replace a model's weights, and download it."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Response

from shapeserve.api.http.asgi_request import AsgiRequest
from shapeserve.api.http.dependencies import (
    ADMIN,
    AS_ADMIN,
    FILE_BODY,
    Changer,
    Current,
    Server,
    json_body,
    read_json,
)
from shapeserve.api.native.model_info import ModelInfo
from shapeserve.api.native.predict import NPZ
from shapeserve.api.native.schemas import ExportRequest
from shapeserve.errors import Forbidden, InvalidRequest, quote
from shapeserve.formats.onnx_file import Cipher
from shapeserve.formats.writing import to_bytes
from shapeserve.graph.export import count_quantised
from shapeserve.runtime.export import export_program, weights_of
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.rollouts import new_versions
from shapeserve.serving.rollouts.new_versions import Terms
from shapeserve.wire.numpy_files import write_npz
from shapeserve.wire.weight_files import read_weights_file, write_safetensors

router = APIRouter(prefix="/models", tags=["Weights"])

_BYTES = "application/octet-stream"
_WRITERS = {"npz": (write_npz, NPZ), "safetensors": (write_safetensors, _BYTES)}


@router.get("/{id}/weights", dependencies=ADMIN, response_class=Response)
async def read_weights(
    id: str, server: Server, request: Current, format: str = "", version: str = ""
) -> Response:
    """Every floating-point constant, as `npz` (the default) or `safetensors`."""
    format = format or ("safetensors" if "safetensors" in request.header(b"accept") else "npz")
    if format not in _WRITERS:
        raise InvalidRequest(f"format is 'npz' or 'safetensors', got {quote(format)}")
    served = await server.manager.get_model(id, version or None)
    program = served.loaded.program
    if program.origin.cipher is not None:
        raise Forbidden(f"model {id!r} is encrypted, so its weights cannot be read")
    write, media_type = _WRITERS[format]
    content = await asyncio.to_thread(lambda: write(weights_of(program)))
    return _download(served, content, media_type)


@router.put("/{id}/weights", openapi_extra=FILE_BODY, **AS_ADMIN)
async def update_weights(
    id: str, admin: Changer, request: Current, stage: bool = False, force: bool = False
) -> ModelInfo:
    """Replace the weights named in an `.npz` or safetensors body. Makes the next version."""
    admin.manager.model_entry(id)
    settings = admin.manager.settings
    limits = replace(settings.limits, max_body_bytes=settings.max_upload_bytes)
    body = await request.bounded(_gather(request))
    weights = await asyncio.to_thread(read_weights_file, body, limits)
    number = await new_versions.update_weights(admin, id, weights, Terms(stage, force))
    return ModelInfo.after_change(admin.manager, id, staged=number if stage else None)


@router.post(
    "/{id}/export",
    dependencies=ADMIN,
    response_class=Response,
    openapi_extra=json_body(ExportRequest, {}),
)
async def export(id: str, server: Server, request: Current) -> Response:
    """Standard ONNX with the current weights and shapes."""
    envelope = await read_json(request, ExportRequest)
    version = None if envelope.version is None else str(envelope.version)
    served = await server.manager.get_model(id, version)
    program = served.loaded.program
    cipher = _cipher(envelope, program.origin.cipher, server.model_keys)

    def write() -> tuple[bytes, int]:
        model = export_program(program, envelope.quantization_type, envelope.output_tensor_names)
        return to_bytes(model, cipher), count_quantised(model)

    content, quantised = await asyncio.to_thread(write)
    response = _download(served, content, _BYTES)
    response.headers["x-quantized-weights"] = str(quantised)
    return response


def _cipher(envelope: ExportRequest, own: Cipher | None, keys: tuple[bytes, ...]) -> Cipher | None:
    if own is not None:
        if envelope.enc_key is not None:
            raise Forbidden("an encrypted model is exported only under its own key")
        return Cipher(own.key, envelope.enc_mode or own.mode)
    if envelope.enc_key is None and not (envelope.encrypt or envelope.enc_mode):
        return None
    if envelope.enc_key is None and not keys:
        raise InvalidRequest("the server has no --key-file to encrypt with; send an enc_key")
    key = keys[0] if envelope.enc_key is None else bytes.fromhex(envelope.enc_key)
    return Cipher(key, envelope.enc_mode or "AES-GCM")


async def _gather(request: AsgiRequest) -> bytes:
    """In memory and never on disk, since they may be an encrypted model's."""
    return b"".join([chunk async for chunk in request.stream_upload()])


def _download(served: ServedModel, content: bytes, media_type: str) -> Response:
    return Response(content, media_type=media_type, headers={"x-model-version": served.version})
