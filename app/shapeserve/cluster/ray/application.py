"""Describe the server to Ray Serve: the replicas, and the aggregator of their metrics."""

import logging
from pathlib import Path
from typing import Any

from ray import serve

from shapeserve.cluster.ray.metrics_aggregator import MetricsAggregator
from shapeserve.cluster.ray.replica import Replica, StartLogging
from shapeserve.cluster.ray.router import SequenceRouter
from shapeserve.cluster.ray.settings import RaySettings
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.state.store import Store

log = logging.getLogger(__name__)

# The app has its own log, and Ray's would cost every request.
QUIET = {"enable_access_log": False, "log_level": "WARNING"}
_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # so that the counts last as long as the cluster
_LOOK_BACK_SECONDS = 15  # Ray samples the load every 10
_SURGE_PERCENT = 20  # as many as Ray replaces at a time, and at least one


def application(
    settings: Settings,
    layout: RaySettings,
    start_logging: StartLogging,
    *,
    replaces: bool = False,
    overlaps: bool = False,
) -> serve.Application:
    """If it `replaces` a running one and `overlaps`, an old replica stops only for a new one."""
    # With the cache in the shared state folder, every replica then starts from this download.
    open_source(settings, wait=True)
    resources = {"num_cpus": layout.cpus(settings), "num_gpus": layout.gpus(settings)}
    store = Store(settings.state_folder, stand_in=False)
    store.read()
    if not store.persistent:
        log.warning("%s is read-only, so changes will be refused (--state-dir)", store.folder)
    aggregator = serve.deployment(
        MetricsAggregator,
        name="metrics",
        ray_actor_options={"num_cpus": 0, "resources": _ON_THE_HEAD},
        max_ongoing_requests=settings.max_queue,
        graceful_shutdown_wait_loop_s=0.1,
        max_surge_percent=100,
        logging_config=QUIET,
    )
    replicas = serve.deployment(
        serve.ingress()(Replica),
        name="replicas",
        ray_actor_options=resources,
        # Ray's default of 5 would starve the batcher. With room beyond a model's queue, the
        # app itself refuses an overload, and other models and probes are still answered.
        # Ray counts an open WebSocket as a request.
        max_ongoing_requests=(
            2 * settings.max_queue + settings.max_batch_size + settings.max_sequences
        ),
        max_queued_requests=settings.max_queue,
        request_router_config={"request_router_class": SequenceRouter},
        graceful_shutdown_timeout_s=settings.drain_seconds,
        max_surge_percent=_SURGE_PERCENT if overlaps else 0,
        logging_config=QUIET,
        **_scaling(layout),
    )
    identity = store.identity() if store.persistent else None
    values = _for_replicas(settings, layout)
    # Replicas learn of each other's ids through the state folder.
    are_known = store.persistent or (layout.max_replicas or layout.replicas) == 1
    values["sequence_ids"] = are_known and settings.sequence_ids is not False
    bound: serve.Application = replicas.bind(
        values, identity, aggregator.bind(), start_logging, replaces
    )
    return bound


def _scaling(layout: RaySettings) -> dict[str, Any]:
    if layout.max_replicas is None:
        return {"num_replicas": layout.replicas}
    config = {
        "min_replicas": layout.replicas,
        "max_replicas": layout.max_replicas,
        "target_ongoing_requests": layout.target_requests,
        "upscale_delay_s": layout.upscale_seconds,
        "downscale_delay_s": layout.downscale_seconds,
        "look_back_period_s": _LOOK_BACK_SECONDS,
    }
    return {"autoscaling_config": config}


def _for_replicas(settings: Settings, layout: RaySettings) -> dict[str, Any]:
    """A constructor's arguments, which Ray shows nowhere. A node's variables fill in the rest."""
    values = settings.model_dump(exclude_unset=True, exclude={"host", "path"})
    if settings.cache_dir is not None:
        values["cache_dir"] = settings.cache_dir.absolute()
    return values | {
        "path": settings.path.absolute() if isinstance(settings.path, Path) else settings.path,
        "state_dir": settings.state_folder.absolute(),
        "key_file": tuple(path.absolute() for path in settings.key_file),
        "threads": settings.threads or max(1, int(layout.cpus(settings))),
    }
