"""Choose the number of workers, and of engine threads in each."""

from collections.abc import Sequence

from shapeserve.host import usable_cores, usable_memory
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.residency import model_budget
from shapeserve.serving.scheduling.latency_session import MAX_TWICE_LOADED_BYTES
from shapeserve.serving.sources.external_data import model_bytes

_MIB = 1 << 20
# Below this, a request's time goes to HTTP and JSON, which only more processes can share out.
_SMALL_MODEL_BYTES = 8 * _MIB
_THREADS_FOR_LARGE_MODELS = 4
_MAX_LONE_THREADS = 8  # more rarely shorten a run
# Each worker has a context of its own on the card, and they take turns.
_MAX_GPU_WORKERS = 4
_MAX_WORKERS = 16
_WORKER_BYTES = 120 * _MIB
_BYTES_PER_PRIVATE_BYTE = 4  # while loading: the file, the parsed graph and two engines' copies
_MAX_INSPECTED = 32  # models whose files are read to find their external data
_MEMORY_SHARE = 0.6  # the rest is for requests and for swapping a model


def choose_workers(
    cores: int, memory: int, model_sizes: Sequence[int], threads: int | None, *, shared: bool = True
) -> int:
    """`shared` says whether the workers map the weights. Even then a part may be private."""
    small = max(model_sizes, default=0) < _SMALL_MODEL_BYTES
    by_cores = cores // (threads or (1 if small else _THREADS_FOR_LARGE_MODELS))
    if threads is None and max(model_sizes, default=0) <= MAX_TWICE_LOADED_BYTES:
        by_cores = max(by_cores, min(cores, 2))  # or cores would idle while one decodes
    each = _WORKER_BYTES + (1 if shared else _BYTES_PER_PRIVATE_BYTE) * sum(model_sizes)
    return max(1, min(by_cores, int(memory * _MEMORY_SHARE // each), _MAX_WORKERS))


def sized(settings: Settings, load_specs: Sequence[LoadSpec]) -> Settings:
    cores = usable_cores()
    workers = settings.workers
    if workers is None:
        sizes = [model_bytes(spec.file) for spec in load_specs[:_MAX_INSPECTED]]
        sizes += [(spec.file.stamp or (0, 0))[1] for spec in load_specs[_MAX_INSPECTED:]]
        if sum(sizes) > model_budget(settings):
            sizes = [max(sizes)]  # eviction keeps the memory in bounds, with any number of workers
        own = [spec.settings.device for spec in load_specs]
        on_gpu = any(device and device.lower() != "cpu" for device in (settings.device, *own))
        shared = not (on_gpu or settings.key_file)
        workers = choose_workers(cores, usable_memory(), sizes, settings.threads, shared=shared)
        if on_gpu:
            workers = min(workers, _MAX_GPU_WORKERS if sum(sizes) <= MAX_TWICE_LOADED_BYTES else 1)
    chosen = {
        "workers": workers,
        "threads": settings.threads or max(1, cores // workers),
        "lone_threads": settings.lone_threads or settings.threads or min(cores, _MAX_LONE_THREADS),
    }
    if "max_queue_bytes" not in settings.model_fields_set:
        chosen["max_queue_bytes"] = min(settings.max_queue_bytes, usable_memory() // 2 // workers)
    if "max_state_bytes" not in settings.model_fields_set:
        chosen["max_state_bytes"] = min(settings.max_state_bytes, usable_memory() // 4 // workers)
    return settings.model_copy(update=chosen)
