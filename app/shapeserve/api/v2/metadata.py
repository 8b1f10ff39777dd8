"""Server metadata, model metadata and statistics, as dicts that REST and gRPC can both send."""

from collections.abc import Iterable
from typing import Any

from shapeserve import __version__
from shapeserve.api.services import Services
from shapeserve.errors import NotFound, NotReady
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.metrics.counts import Counts, Label
from shapeserve.serving.metrics.meter import Spent, Statistics
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.serving.pipelines.served_pipeline import ServedPipeline
from shapeserve.tensors.signature import TensorSpec

Document = dict[str, Any]

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "sequence",
    "sequence(string_id)",
    "statistics",
)


def server_metadata(manager: ModelManager) -> Document:
    optional = ["system_shared_memory"] if manager.settings.shared_memory else []
    return {"name": "shapeserve", "version": __version__, "extensions": [*_EXTENSIONS, *optional]}


def is_server_ready(manager: ModelManager) -> bool:
    """In the protocol's sense: every model serves. As in Triton, unloaded ones do not count."""
    states = {entry.state for entry in manager.entries.values()}
    is_up = manager.has_settled and not manager.is_stopping
    return is_up and states.isdisjoint(("loading", "failed"))


async def model_metadata(manager: ModelManager, id: str, version: str | None) -> Document:
    signature = (served := await manager.get(id, version)).signature
    return {
        "name": id,
        "versions": [str(number) for number in manager.entry(id).plan.versions],
        "platform": "ensemble" if isinstance(served, ServedPipeline) else "onnxruntime_onnx",
        "inputs": _tensors(signature.main_inputs),
        "outputs": _tensors(signature.outputs.values()),
    }


def _tensors(specs: Iterable[TensorSpec]) -> list[Document]:
    # The protocol has no way to say "unknown rank".
    return [
        {
            "name": spec.name,
            "datatype": spec.dtype.protocol_name,
            "shape": [-1] if spec.shape.sizes is None else spec.shape.sizes,
        }
        for spec in specs
    ]


def version_state(entry: Entry, version: str | None) -> str:
    """An older or available version counts as ready, since it loads when a request names it."""
    if (
        entry.served is None
        or version != str(entry.plan.default)
        or version == entry.served.version
    ):
        return "ready" if entry.is_serving else entry.state
    return "loading" if entry.failure is None else "failed"


def require_ready(manager: ModelManager, id: str, version: str | None) -> Entry:
    """A probe needs no key, so it names no other model and gives no reason."""
    entry = manager.entries.get(id)
    if entry is None or (version is not None and version not in map(str, entry.plan.versions)):
        raise NotFound("there is no such model or version", ready=False)
    if (state := version_state(entry, version)) != "ready":
        raise NotReady(f"the model is {state}", name=id, ready=False)
    return entry


async def model_statistics(server: Services, id: str | None, version: str | None) -> Document:
    """Of one version, or of those that have been loaded; with no id, for every model served."""
    manager = server.manager
    if id is not None:
        await manager.get(id, version)
    kept = kept_statistics(manager, await server.counts(), id)
    return {
        "model_stats": [
            _statistics(model, number, counts)
            for (model, number), counts in kept.items()
            if number and version in (None, number) and manager.entries[model].is_serving
        ]
    }


def kept_statistics(
    manager: ModelManager, counts: Counts, id: str | None
) -> dict[Label, Statistics]:
    """For the versions that still exist. Version "" has the refusals that never got to one."""
    counted = counts.statistics(id)
    labels = (
        (model, str(number))
        for model, entry in manager.entries.items()
        for number in ("", *entry.plan.versions)
    )
    return {label: counted[label] for label in labels if label in counted}


def _statistics(id: str, version: str, counts: Statistics) -> Document:
    return {
        "name": id,
        "version": version,
        "last_inference": int(counts.last_run * 1000),
        "inference_count": counts.rows,
        "execution_count": counts.runs,
        "inference_stats": {
            "success": _duration(counts.succeeded),
            "fail": _duration(counts.failed),
            "queue": _duration(counts.queued),
            **_compute(counts.computed),
            "cache_hit": _duration(Spent(0, 0)),
            "cache_miss": _duration(Spent(0, 0)),
        },
        "batch_stats": [
            {"batch_size": size, **_compute(spent)} for size, spent in counts.runs_by_size.items()
        ],
    }


def _compute(spent: Spent) -> Document:
    """A run is timed whole: nothing is copied to or from a device around it."""
    around = _duration(Spent(spent.times, 0))
    return {"compute_input": around, "compute_infer": _duration(spent), "compute_output": around}


def _duration(spent: Spent) -> Document:
    return {"count": spent.times, "ns": round(spent.seconds * 1e9)}
