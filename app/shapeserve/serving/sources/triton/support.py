"""The settings of a ModelConfig that Shapeserve refuses, and those that it ignores."""

from collections.abc import Iterator

from shapeserve.errors import quote
from shapeserve.protos import Message

THREADS_PARAMETER = "intra_op_thread_count"

_ONNX_RUNTIME = {
    "backend": ("onnxruntime",),
    "platform": ("onnxruntime_onnx", "onnx_onnxv1", "ensemble"),
    "runtime": ("libtriton_onnxruntime.so",),
}
_RAGGED = "ragged batches are not supported"
_TENSORRT = "only TensorRT has such tensors"
_REFUSED = {
    "ensemble_scheduling.step.model_namespace": "there are no namespaces",
    "sequence_batching.iterative_sequence": "each request runs once",
    "batch_input": _RAGGED,
    "batch_output": _RAGGED,
    "input.allow_ragged_batch": _RAGGED,
    "input.is_shape_tensor": _TENSORRT,
    "output.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _TENSORRT,
    "output.is_non_linear_format_io": _TENSORRT,
    "model_operations.op_library_filename": "libraries of custom operators are not loaded",
    "model_transaction_policy.decoupled": "each request gets exactly one reply",
    "model_repository_agents.agents": "repository agents are not run",
}
_NOT_IN_ENSEMBLES = ("input.reshape", "output.reshape")
_IGNORED = """optimization model_warmup response_cache.enable cc_model_filenames metric_tags
    model_metrics dynamic_batching.preferred_batch_size
    dynamic_batching.max_queue_delay_microseconds dynamic_batching.preserve_ordering
    dynamic_batching.priority_queue_policy dynamic_batching.default_queue_policy.timeout_action
    dynamic_batching.default_queue_policy.default_timeout_microseconds
    dynamic_batching.default_queue_policy.allow_timeout_override input.optional
    instance_group.gpus instance_group.rate_limiter instance_group.secondary_devices
    instance_group.profile instance_group.passive instance_group.host_policy
    ensemble_scheduling.max_inflight_requests sequence_batching.direct sequence_batching.oldest"""


def refusals(config: Message) -> list[str]:
    """The settings without which the answers would not be Triton's."""
    paths = set(_paths_in(config))
    foreign = [
        f"{field} {quote(value)} (only ONNX Runtime is supported)"
        for field, known in _ONNX_RUNTIME.items()
        if (value := getattr(config, field)) and value not in known
    ]
    if "ensemble_scheduling" in paths:
        foreign += [f"{path} in an ensemble" for path in _NOT_IN_ENSEMBLES if path in paths]
    return [*(f"{path} ({why})" for path, why in _REFUSED.items() if path in paths), *foreign]


def ignored(config: Message) -> list[str]:
    paths = set(_paths_in(config))
    parameters = sorted(set(config.parameters) - {THREADS_PARAMETER})
    return [
        *(path for path in _IGNORED.split() if path in paths),
        *(f"parameter {quote(key)}" for key in parameters),
    ]


def _paths_in(message: Message) -> Iterator[str]:
    """The dotted name of every field that is set, at any depth short of a map's entries."""
    for field, value in message.ListFields():
        yield field.name
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from (f"{field.name}.{path}" for path in _paths_in(item))
