"""The part of a server's start that needs no HTTP: size it, and begin to prepare its models."""

from typing import NamedTuple

from shapeserve.cluster.local.devices import check_device_apart
from shapeserve.cluster.local.sizing import sized
from shapeserve.cluster.local.trial_load import TrialLoader
from shapeserve.host import tune_allocator
from shapeserve.serving.cache.model_cache import ModelCache
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.desired_state import make_plans
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.sources.source import Source
from shapeserve.serving.state.store import Store


class Started(NamedTuple):
    settings: Settings  # with its workers and threads chosen
    source: Source
    store: Store
    trial_loader: TrialLoader


def start_up(settings: Settings) -> Started:
    source, store = open_source(settings), Store(settings.state_folder)
    found = source.scan(patient=False)
    plans = make_plans(found, store.read(), store, source.owner, settings.device).values()
    wanted = [plan for plan in plans if not (plan.unloaded or plan.is_pipeline)]
    settings = sized(settings, [plan.versions[plan.default] for plan in wanted])
    _ = settings.model_keys  # before forking, since a key file may be a pipe
    check_device_apart(settings.device, settings.load_timeout_seconds)
    tune_allocator()
    trial_loader = TrialLoader(settings, ModelCache(settings, source.owner))
    first = next((plan for plan in wanted if not (plan.error or plan.is_downloading)), None)
    if first and settings.load == "auto":
        trial_loader.start_ahead(first.id, first.versions[first.default])
    return Started(settings, source, store, trial_loader)
