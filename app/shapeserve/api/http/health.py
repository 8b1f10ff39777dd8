"""Probes, which need no key, and metrics."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from shapeserve import __version__
from shapeserve.api.core.replies import error_reply, json_reply
from shapeserve.api.http.dependencies import USER, Current, Server, respond
from shapeserve.api.v2.metadata import is_server_ready
from shapeserve.api.v2.triton_metrics import triton_metrics
from shapeserve.errors import NotReady, Unauthorized
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.metrics.counts import Counts

router = APIRouter(tags=["Health"])

_LOADING = "models are still loading"


@router.get("/health/live")
@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    """The process answers."""
    return {"live": True}


@router.get("/health/ready")
async def ready(server: Server) -> Response:
    """Every initial load has ended, and a model serves or none failed."""
    return _readiness(server.manager, {})


@router.get("/v2/health/ready")
async def all_ready(server: Server) -> Response:
    """Every model serves, other than those that were unloaded."""
    if is_server_ready(server.manager):
        return respond(json_reply({"live": True, "ready": True}))
    has_failed = any(entry.state == "failed" for entry in server.manager.entries.values())
    why = "a model failed to load; /health says which" if has_failed else _LOADING
    return _not_ready(server.manager, why, {})


@router.get("/health")
async def health(server: Server, request: Current) -> Response:
    """Readiness, and each model's state for callers who may see metadata."""
    manager = server.manager
    try:
        request.require_user()
    except Unauthorized:
        return _readiness(manager, {})
    models = {
        id: {"state": entry.state} | ({"reason": str(entry.failure.error)} if entry.failure else {})
        for id, entry in manager.entries.items()
    }
    problem = {"state_problem": manager.state_problem} if manager.state_problem else {}
    return _readiness(manager, {"version": __version__, "models": models, **problem})


@router.get("/metrics", dependencies=USER, response_class=Response)
async def metrics(server: Server) -> Response:
    """Prometheus metrics, summed over all workers."""
    manager, counts = server.manager, await server.counts()
    text = generate_latest(_Collector(manager, counts)) + triton_metrics(manager, counts)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


class _Collector:
    def __init__(self, manager: ModelManager, counts: Counts) -> None:
        self._manager, self._counts = manager, counts

    def collect(self) -> list[Metric]:
        states = {id: entry.state for id, entry in self._manager.entries.items()}
        kept = {(id, str(n)) for id, e in self._manager.entries.items() for n in e.plan.versions}
        resident = self._manager.loader.residency.resident_bytes()
        return [
            *self._counts.families(states),
            *self._counts.version_families(kept),
            GaugeMetricFamily("shapeserve_resident_bytes", "Bytes of models in memory.", resident),
        ]


def _readiness(manager: ModelManager, detail: dict[str, Any]) -> Response:
    if manager.is_ready:
        return respond(json_reply({"live": True, "ready": True, **detail}))
    why = "every model failed to load" if manager.has_settled else _LOADING
    return _not_ready(manager, why, detail)


def _not_ready(manager: ModelManager, why: str, detail: dict[str, Any]) -> Response:
    why = "the server is stopping" if manager.is_stopping else why
    return respond(error_reply(NotReady(why, live=True, ready=False, **detail)))
