"""How many workers, with how many engine threads each."""

import glob
from collections.abc import Sequence
from pathlib import Path

from shapeserve.formats.source import stamp
from shapeserve.host import usable_cores, usable_memory
from shapeserve.serving.folder import Folder
from shapeserve.serving.plans import make_plans
from shapeserve.serving.settings import Settings
from shapeserve.serving.store import Store

_MIB = 1 << 20
# Below this, a request's time goes to HTTP and JSON, which only more processes can share out.
_SMALL_MODEL_BYTES = 8 * _MIB
_THREADS_FOR_LARGE_MODELS = 4
_MAX_WORKERS = 16
_WORKER_BYTES = 120 * _MIB
_BYTES_PER_MODEL_BYTE = 3  # while loading: the file, the parsed graph and the engine's copy
_MEMORY_SHARE = 0.6  # the rest is for requests and for swapping a model


def choose_workers(cores: int, memory: int, model_sizes: Sequence[int], threads: int | None) -> int:
    small = max(model_sizes, default=0) < _SMALL_MODEL_BYTES
    by_cores = cores // (threads or (1 if small else _THREADS_FOR_LARGE_MODELS))
    each = _WORKER_BYTES + _BYTES_PER_MODEL_BYTE * sum(model_sizes)
    return max(1, min(by_cores, int(memory * _MEMORY_SHARE // each), _MAX_WORKERS))


def sized(settings: Settings, store: Store) -> Settings:
    cores = usable_cores()
    workers = settings.workers or choose_workers(
        cores, usable_memory(), _model_sizes(settings, store), settings.threads
    )
    threads = settings.threads or max(1, cores // workers)
    return settings.model_copy(update={"workers": workers, "threads": threads})


def _model_sizes(settings: Settings, store: Store) -> list[int]:
    found = Folder(settings.path, settings.name).scan(patient=False)
    plans = make_plans(found, store.read(), store).values()
    return [_size(plan.versions[plan.newest].file.path) for plan in plans if not plan.unloaded]


def _size(path: Path) -> int:
    """With its external data, which exporters name after the model."""
    stem = glob.escape(path.stem)
    files = {path, *path.parent.glob(f"{stem}.*data*"), *path.parent.glob(f"{stem}.bin")}
    return sum(found[1] for file in files if (found := stamp(file)))
