"""Split a model's traffic, give it a shadow, and promote a version."""

import asyncio
import math
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import Field, StrictInt

from shapeserve.api.http.dependencies import (
    AS_ADMIN,
    Changer,
    Current,
    Server,
    json_body,
    read_json,
)
from shapeserve.api.native.model_info import ModelInfo
from shapeserve.api.native.schemas import Schema
from shapeserve.api.services import Services
from shapeserve.errors import InvalidRequest
from shapeserve.serving.rollouts.changes import end_traffic, promote, set_traffic
from shapeserve.serving.rollouts.reports import Report, read_report

router = APIRouter(prefix="/models", tags=["Rollouts"])

_MAX_SPLIT = 16
_EXAMPLE = {"split": {"1": 90, "2": 10}, "shadow": "3"}

Percent = Annotated[float, Field(ge=0, le=100, strict=True)]


class TrafficRequest(Schema):
    split: Annotated[dict[str, Percent], Field(max_length=_MAX_SPLIT)] | None = None
    """The percentage of requests for each version."""
    shadow: str | StrictInt | None = None
    """The version that gets copies of the requests."""


class OutputReport(Schema):
    largest_difference: float
    least_cosine: float | None
    agreement: float | None
    """The share of labels that are equal, or of vectors with the same largest element."""
    unequal: int
    """Values that no difference measures: integers, strings, infinities and NaN."""
    mismatch: str | None
    """Why some answers could not be compared."""


class ShadowReport(Schema):
    compared: int
    skipped: int
    """Copies that gave way to real requests, or were too large."""
    errors: dict[str, int]
    """Copies that only the shadow failed, by error code."""
    serving_ms: float | None
    """The mean time of the runs that were compared, with their wait."""
    shadow_ms: float | None
    outputs: dict[str, OutputReport]

    @classmethod
    def of(cls, report: Report) -> Self:
        def mean_ms(seconds: float) -> float | None:
            return round(1000 * seconds / report.compared, 3) if report.compared else None

        return cls(
            compared=report.compared,
            skipped=report.skipped,
            errors=report.errors,
            serving_ms=mean_ms(report.serving_seconds),
            shadow_ms=mean_ms(report.shadow_seconds),
            outputs={name: OutputReport(**each.as_json()) for name, each in report.outputs.items()},
        )


class TrafficInfo(Schema):
    id: str
    version: str
    """The default."""
    split: dict[str, float]
    shadow: str | None
    report: ShadowReport | None
    persistent: bool | None = None


@router.get("/{id}/traffic", **AS_ADMIN)
async def describe_traffic(id: str, server: Server) -> TrafficInfo:
    """The split and the shadow, and how the shadow's answers and times have differed."""
    return await _traffic(server, id)


@router.put("/{id}/traffic", openapi_extra=json_body(TrafficRequest, _EXAMPLE), **AS_ADMIN)
async def change_traffic(
    id: str, server: Server, admin: Changer, request: Current, force: bool = False
) -> TrafficInfo:
    """Replace the split and the shadow. They apply to the requests that name no version."""
    asked = await read_json(request, TrafficRequest)
    if not asked.split and asked.shadow is None:
        raise InvalidRequest("give a split, a shadow or both", hint="DELETE this route to end them")
    if asked.split and not math.isclose(total := sum(asked.split.values()), 100):
        raise InvalidRequest(f"the split's percentages add up to {total:g}, and not to 100")
    shadow = None if asked.shadow is None else str(asked.shadow)
    await set_traffic(admin, id, asked.split or {}, shadow, force=force)
    return await _traffic(server, id, persistent=server.manager.store.persistent)


@router.delete("/{id}/traffic", **AS_ADMIN)
async def delete_traffic(id: str, server: Server, admin: Changer) -> TrafficInfo:
    """End the split and the shadow, so that the default version gets every request."""
    await end_traffic(admin, id)
    return await _traffic(server, id, persistent=server.manager.store.persistent)


@router.post("/{id}/versions/{version}/promote", **AS_ADMIN)
async def promote_version(id: str, version: str, admin: Changer, force: bool = False) -> ModelInfo:
    """Make it the default, and end the split."""
    await promote(admin, id, version, force=force)
    return ModelInfo.after_change(admin.manager, id)


async def _traffic(server: Services, id: str, **fields: bool) -> TrafficInfo:
    plan, report = server.manager.entry(id).plan, None
    if name := plan.traffic.report:
        await server.shadows.write()
        folder = server.manager.store.report_folder(name)
        report = ShadowReport.of(await asyncio.to_thread(read_report, folder))
    return TrafficInfo(
        id=id,
        version=str(plan.default),
        split={str(number): share for number, share in plan.traffic.split.items()},
        shadow=str(plan.traffic.shadow) if plan.traffic.shadow else None,
        report=report,
        **fields,
    )
