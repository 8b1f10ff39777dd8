"""The ModelConfig that says how a model is served now, whether or not it came with one."""

from collections.abc import Iterable

from shapeserve.protos import Message
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.sources.triton.config import MODEL_FILE, TritonConfig, data_type_of
from shapeserve.serving.sources.triton.schema import TritonConfigMessage
from shapeserve.tensors.signature import TensorSpec

# Clients read these from the model's own configuration. The rest of it is ignored or restated.
_ECHOED = ("version_policy", "parameters")
_ECHOED_OF_TENSORS = ("format", "label_filename")
_MAX_INT32 = 2**31 - 1


def model_config(served: Served, settings: Settings) -> Message:
    declared = served.settings.declared
    triton = declared if isinstance(declared, TritonConfig) else None
    given = TritonConfigMessage.FromString(triton.message if triton else b"")
    config = TritonConfigMessage(
        name=served.id, max_batch_size=_max_batch_size(served, settings), **_fields(given, _ECHOED)
    )
    if triton is None:
        config.version_policy.all.SetInParent()
    elif isinstance(triton.versions, int):
        config.version_policy.latest.num_versions = triton.versions
    _describe(config, given, "input", served.signature.main_inputs)
    _describe(config, given, "output", served.signature.outputs.values())
    for tensor, spec in zip(config.input, served.signature.main_inputs, strict=True):
        tensor.optional = spec.optional
    if isinstance(served, ServedModel):
        _describe_model(config, given, served, settings)
    else:
        config.platform = "ensemble"
        for step in served.summary.wiring.steps:
            config.ensemble_scheduling.step.add(
                model_name=step.model,
                model_version=int(step.version or -1),
                input_map=step.inputs,
                output_map=step.outputs,
            )
    return config


def _describe_model(
    config: Message, given: Message, served: ServedModel, settings: Settings
) -> None:
    config.platform, config.backend = "onnxruntime_onnx", "onnxruntime"
    config.default_model_filename = given.default_model_filename or MODEL_FILE
    if served.is_stateful:
        config.sequence_batching.CopyFrom(given.sequence_batching)
        seconds = served.settings.sequence_idle_seconds or settings.sequence_idle_seconds
        config.sequence_batching.max_sequence_idle_microseconds = round(seconds * 1e6)
    elif config.max_batch_size and served.loaded.batching.on_axis_0:
        config.dynamic_batching.SetInParent()
    config.instance_group.add(
        name=served.id,
        kind="KIND_CPU" if served.loaded.program.origin.context.device == "cpu" else "KIND_GPU",
        count=min(served.settings.instances, _MAX_INT32),
    )


def _max_batch_size(served: Served, settings: Settings) -> int:
    """Above 0, it tells clients that axis 0 of every tensor is a batch of any size up to it."""
    signature, has_batch_axis = served.signature, served.settings.has_batch_axis
    inputs = signature.main_inputs
    if not inputs or any(p.shape.rank == 0 for p in (*inputs, *signature.outputs.values())):
        return 0
    if not has_batch_axis:
        # Without its batch axis a vector has no dims left, which Triton does not allow.
        has_rows = all((spec.shape.rank or 0) > 1 and spec.shape[0] < 0 for spec in inputs)
        is_batched = isinstance(served, ServedModel) and served.loaded.batching.on_axis_0
        if not (has_rows and is_batched) or has_batch_axis is False:
            return 0
    batches = [spec.shape.dims[0] for spec in inputs if spec.shape.dims]
    if not all(batch.admits(1) for batch in batches):
        return 0
    limits = [batch.high for batch in batches if batch.high is not None]
    return min(*limits or [served.settings.max_batch_size or settings.max_batch_size], _MAX_INT32)


def _describe(config: Message, given: Message, side: str, specs: Iterable[TensorSpec]) -> None:
    listed = {tensor.name: tensor for tensor in getattr(given, side)}
    for spec in specs:
        # The protocol has no way to say "unknown rank".
        sizes = (-1,) if spec.shape.sizes is None else spec.shape.sizes
        own = listed.get(spec.name)
        tensor = getattr(config, side).add(
            name=spec.name,
            dims=sizes[1:] if config.max_batch_size else sizes,
            **_fields(own, _ECHOED_OF_TENSORS) if own else {},
        )
        types = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_name
        if (data_type := data_type_of(spec.dtype)) in types:
            tensor.data_type = data_type
        if own and own.HasField("reshape") and own.dims == tensor.dims:
            tensor.reshape.CopyFrom(own.reshape)


def _fields(message: Message, names: tuple[str, ...]) -> dict[str, object]:
    return {field.name: value for field, value in message.ListFields() if field.name in names}
