"""Start, watch and cancel training jobs."""

import asyncio
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Response
from pydantic import Field

from shapeserve.api.core.envelopes import read_envelope
from shapeserve.api.http.dependencies import (
    ADMIN,
    ADMIN_ANY_QUERY,
    Changer,
    Current,
    Server,
    json_body,
    read_body,
)
from shapeserve.api.native.schemas import Schema
from shapeserve.runtime.training.config import split_settings
from shapeserve.serving.rollouts.new_versions import Terms
from shapeserve.serving.training.job_records import JobStatus
from shapeserve.tensors.dtypes import FLOAT64, Array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.wire.json_blocks import plain
from shapeserve.wire.json_tensors import decode_tensor
from shapeserve.wire.json_text import parse_json
from shapeserve.wire.limits import Limits
from shapeserve.wire.numpy_files import read_npz

router = APIRouter(prefix="/models", tags=["Training"])

_LIST_SETTINGS = ("trainable", "betas")


class TrainRequest(Schema):
    data: dict[str, Any]
    """A tensor for each input, and `label`, with one row for each example."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Any field of TrainCfg, and `epochs`, `batch_size`, `seed` and `validation_split`."""


@router.post(
    "/{id}/train",
    status_code=202,
    dependencies=ADMIN_ANY_QUERY,
    openapi_extra=json_body(TrainRequest),
)
async def start_job(
    id: str,
    server: Server,
    admin: Changer,
    request: Current,
    response: Response,
    stage: bool = False,
    force: bool = False,
) -> JobStatus:
    """Fine-tune the default version. The body may also be an `.npz`, with settings in the query."""
    await admin.default(id)
    await admin.require_expected(id)
    body, limits = await read_body(request), server.settings.limits
    served = await admin.default(id)
    data, settings = await asyncio.to_thread(_decode, body, served.signature, limits)
    query = parse_qs(request.target.query.decode("latin-1"))
    given = {
        key: values if key in _LIST_SETTINGS else values[-1]
        for key, values in query.items()
        if key not in Terms._fields
    }
    status = await server.jobs.start(
        served, *split_settings(given | settings), data, Terms(stage, force)
    )
    path = f"/models/{quote(id, safe='')}/train/{status.job}"
    response.headers["location"] = request.root_path + path
    return status


@router.get("/{id}/train", dependencies=ADMIN)
async def list_jobs(id: str, server: Server) -> dict[str, list[JobStatus]]:
    return {"jobs": await server.jobs.history(id)}


@router.get("/{id}/train/{job}", dependencies=ADMIN)
async def job_status(id: str, job: str, server: Server) -> JobStatus:
    return server.jobs.status(id, job)


@router.delete("/{id}/train/{job}", dependencies=ADMIN)
async def cancel_job(id: str, job: str, server: Server) -> JobStatus:
    """Stop a job; the model stays as it was."""
    return await server.jobs.cancel(id, job)


def _decode(
    body: bytes, signature: Signature, limits: Limits
) -> tuple[dict[str, Array], dict[str, Any]]:
    if body.startswith(b"PK"):
        return read_npz(body, limits), {}
    envelope = read_envelope(TrainRequest, parse_json(body, limits))
    data = {}
    for name, tensor in envelope.data.items():
        # The job knows the label's dtype, and converts it.
        spec = signature.inputs.get(name) or TensorSpec(name[:200], FLOAT64, Shape(None))
        data[name] = decode_tensor(tensor, replace(spec, shape=Shape(None)), limits)
    return data, {key: plain(value) for key, value in envelope.settings.items()}
