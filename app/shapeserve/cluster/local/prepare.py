"""Run the trial loads that a server would, with no server."""

import logging
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import wait

from shapeserve.cluster.local.trial_load import TrialLoader
from shapeserve.errors import InvalidSettings, StorageFailed
from shapeserve.serving.cache.draft import CannotStore
from shapeserve.serving.cache.model_cache import ModelCache
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.desired_state import Plan, make_plans
from shapeserve.serving.lifecycle.served_model import LoadFailure, Trial
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.state.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


def prepare_all(settings: Settings) -> Iterator[tuple[str, str | None]]:
    """Each model's id as its newest version is done, with what went wrong if anything did."""
    _ = settings.model_keys  # before forking, since a key file may be a pipe
    source, store = open_source(settings, wait=True), Store(settings.state_folder, stand_in=False)
    cache = ModelCache(settings, source.owner, stand_in=False)
    found = source.scan(patient=False)
    plans = make_plans(found, store.read(), store, source.owner, settings.device)
    for notice in source.notices(plans):  # such as an outage, which leaves an earlier download
        log.warning("%s", notice)
    if not plans:
        raise InvalidSettings("there are no models to prepare")
    try:
        cache.require_writable()
    except CannotStore as error:
        raise StorageFailed(f"cannot write to the cache: {error} (--cache-dir)") from error

    done: list[tuple[str, str | None]] = []

    def finish(plan: Plan, result: Trial | LoadFailure) -> None:
        if isinstance(result, LoadFailure):
            done.append((plan.id, str(result.error)))
        elif result.copy_folder and (copy := cache.open(result.copy_folder)):
            cache.accept(plan.id, plan.default, copy, is_default=True)
            done.append((plan.id, None))
        else:
            done.append((plan.id, "the cache has no room for it (--cache-dir)"))

    loader = TrialLoader(settings, cache)
    wanted = [plan for plan in plans.values() if not plan.unloaded]
    problems = {plan.id: plan.error or _missing_step(plan, plans) for plan in wanted}
    wanted = [
        plan for plan in wanted if problems[plan.id] or not plan.is_pipeline
    ]  # it has no graph
    for plan in wanted:
        if problems[plan.id] is not None:
            done.append((plan.id, problems[plan.id]))
        elif plan.is_downloading:
            done.append((plan.id, "its download did not finish"))
        else:
            loader.submit(plan.id, plan.versions[plan.default], False, partial(finish, plan))
    try:
        loader.step([])
        for _ in wanted:
            while not done:
                loader.step(wait(loader.waitables(), _TICK_SECONDS))
            yield done.pop(0)
    finally:
        loader.stop()
    cache.sweep({id: plan.kept_versions for id, plan in plans.items()})


def _missing_step(plan: Plan, plans: dict[str, Plan]) -> str | None:
    steps = plan.versions[plan.default].settings.steps
    return next(
        (f"unknown model {step.model!r}" for step in steps if step.model not in plans), None
    )
