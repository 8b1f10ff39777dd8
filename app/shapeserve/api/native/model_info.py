"""What `GET /models` says of a model or a pipeline."""

from dataclasses import asdict, replace
from typing import Any, Literal, Self

from shapeserve.api.native.schemas import Schema, TensorInfo
from shapeserve.graph.int8 import Measured
from shapeserve.runtime.resize.variants import Method
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import Summary
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.pipelines.summary import PipelineSummary
from shapeserve.serving.sequences.state import StateTensor
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.text.description import Description
from shapeserve.tasks.text.options import Task


class BatchingInfo(Schema):
    enabled: bool
    reason: str


class ResizeInfo(Schema):
    method: Method
    reason: str


class TextInfo(Schema):
    max_tokens: int
    truncate: bool | None = None
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None
    pooling: list[str] | None = None
    """Empty if the graph pools by itself."""
    normalize: bool | None = None
    dimensions: int | None = None
    labels: list[str] | None = None

    @classmethod
    def of(cls, text: Description) -> Self:
        fields: dict[str, Any] = {
            "truncate": text.truncate,
            "prompts": dict(text.prompts) if any(text.prompts.values()) else None,
            "default_prompt": text.default_prompt,
        }
        if text.task == "embed":
            width = min(text.width, text.dimensions or text.width)
            fields |= {"pooling": text.pooling, "normalize": text.normalizes, "dimensions": width}
        else:
            fields["labels"] = text.labels
        return cls(max_tokens=text.max_tokens, **{k: v for k, v in fields.items() if v is not None})


class ImageInfo(Schema):
    """How a photo becomes the input, under the keys of `[inputs.NAME.image]`."""

    input: str
    layout: str
    channels: str
    resize: str
    size: list[int] | None = None
    """The height, then the width."""
    resample: str | None = None
    crop: list[int] | None = None
    fill: list[int] | None = None
    scale: float
    mean: list[float]
    std: list[float]
    activation: str | None = None
    labels: list[str] | None = None

    @classmethod
    def of(cls, image: ImageDescription) -> Self:
        steps = image.preprocessing
        fields = asdict(steps) | {
            "resample": steps.resample if steps.size else None,
            "fill": steps.fill if any(steps.fill) else None,
        }
        if image.classifier:
            fields |= {"activation": image.classifier.activation, "labels": image.classifier.labels}
        known = {k: v for k, v in fields.items() if k in cls.model_fields and v is not None}
        return cls(input=image.input.name, layout=image.layout, **known)


class PrecisionInfo(Schema):
    """How int8 compared with float32 when the model was prepared."""

    mode: Literal["int8"]
    measured_on: str
    error: float
    """The root mean square of the differences, as a share of that of the values."""
    least_cosine: float | None
    agreement: float | None
    speedup: float

    @classmethod
    def of(cls, measured: Measured) -> Self:
        numbers = measured._asdict()
        return cls(mode="int8", measured_on=numbers.pop("samples"), **numbers)


class StepInfo(Schema):
    name: str
    model: str
    version: str | None = None
    """If the step names one."""
    inputs: dict[str, str]
    """From the model's names to the pipeline's."""
    outputs: dict[str, str]


class StateInfo(Schema):
    input: str
    output: str
    dtype: str
    shape: list[int]
    """At the start of a sequence. -1 follows the request."""

    @classmethod
    def of(cls, tensor: StateTensor) -> Self:
        shape = [size if isinstance(size, int) else -1 for size in tensor.sizes]
        return cls(input=tensor.name, output=tensor.output, dtype=tensor.dtype.name, shape=shape)


class ModelInfo(Schema):
    id: str
    version: str
    versions: list[str]
    previous_version: str | None = None
    """What deleting the default version rolls back to. A version policy may hide it until then."""
    staged: list[str] | None = None
    """Versions that are kept warm, and answer only the requests that name them or are split."""
    staged_version: str | None = None
    """In the reply to the change that made it."""
    split: dict[str, float] | None = None
    """Percentages by version."""
    shadow: str | None = None
    state: Literal["loading", "ready", "available", "failed", "unloaded"]
    """An available model is not in memory, and loads at its next request."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    batching: BatchingInfo
    padding: BatchingInfo | None = None
    """If the model's settings ask for it."""
    device: str | None = None
    provider: str | None = None
    """The ONNX Runtime provider that runs the model."""
    cpu_operators: list[str] | None = None
    """Operators that the device left to the CPU."""
    resize: ResizeInfo | None = None
    """How the model takes shapes that its file does not."""
    precision: PrecisionInfo | None = None
    encrypted: bool | None = None
    hooks: bool | None = None
    """True if the model answers at `/invoke`."""
    pipeline: bool | None = None
    """True if it has no model file, and runs other models."""
    steps: list[StepInfo] | None = None
    """Of a pipeline, each after those that it needs. Empty if it is only a `handle` hook."""
    stateful: bool | None = None
    """True if each request belongs to a sequence."""
    state_tensors: list[StateInfo] | None = None
    task: Task | None = None
    """If the model takes text, or classifies photos."""
    text: TextInfo | None = None
    image: ImageInfo | None = None
    """If the model takes photos."""
    optional_inputs: list[TensorInfo] | None = None
    """Inputs that the model has its own value for."""
    reason: str | None = None
    """Why the default version failed to load. Another may still be serving."""
    notices: list[str] | None = None
    persistent: bool | None = None
    """In replies to changes: false if the change will not survive a restart."""

    @classmethod
    def after_change(cls, manager: ModelManager, id: str, staged: int | None = None) -> Self:
        info = cls.of(manager.entry(id))
        info.persistent = manager.store.persistent
        if staged is not None:
            info.staged_version = str(staged)
        return info

    @classmethod
    def of(cls, entry: Entry, named: Served | None = None) -> Self:
        info: dict[str, Any] = {
            "id": entry.plan.id,
            "version": str(entry.plan.default),
            "versions": [str(number) for number in entry.plan.versions],
            "state": entry.state,
            "inputs": [],
            "outputs": [],
            "batching": BatchingInfo(enabled=False, reason="the model is not loaded"),
        }
        if entry.plan.is_pipeline:
            info["pipeline"] = True
        if previous := entry.plan.default_without(entry.plan.default):
            info["previous_version"] = str(previous)
        if staged := entry.plan.staged:
            info["staged"] = [str(number) for number in staged]
        if split := entry.plan.traffic.split:
            info["split"] = {str(number): share for number, share in split.items()}
        if shadow := entry.plan.traffic.shadow:
            info["shadow"] = str(shadow)
        if served := named or entry.served:
            info["version"] = served.version
        if summary := named.summary if named else entry.summary:
            info |= _of_either(summary)
            info |= _of_model(summary) if isinstance(summary, Summary) else _of_pipeline(summary)
        if entry.failure is not None:
            info["reason"] = str(entry.failure.error)
        if notices := entry.notices:
            info["notices"] = notices
        return cls(**info)


class ModelList(Schema):
    models: list[ModelInfo]
    notices: list[str] | None = None


def _of_either(summary: Summary | PipelineSummary) -> dict[str, Any]:
    signature, image = summary.signature, summary.image
    optional = {
        "hooks": summary.has_hooks,
        "stateful": summary.is_stateful,
        "image": image and ImageInfo.of(image),
        "task": image and image.classifier and "classify",
        "optional_inputs": [TensorInfo.of(p) for p in signature.inputs.values() if p.has_default],
    }
    return {
        "inputs": [TensorInfo.of(p, summary.columns.get(p.name)) for p in signature.main_inputs],
        "outputs": [
            TensorInfo.of(replace(tensor, labels=summary.labels.get(name, tensor.labels)))
            for name, tensor in signature.outputs.items()
        ],
        **{key: value for key, value in optional.items() if value},
    }


def _of_model(summary: Summary) -> dict[str, Any]:
    verdict, padding, variant = summary.batching, summary.padding, summary.variant
    is_edited = variant.method != "dynamic"
    optional = {
        "padding": padding and BatchingInfo(enabled=padding.enabled, reason=padding.reason),
        "cpu_operators": summary.cpu_operators,
        "resize": is_edited and ResizeInfo(method=variant.method, reason=variant.reason),
        "precision": summary.int8 and PrecisionInfo.of(summary.int8),
        "encrypted": summary.is_encrypted,
        "task": summary.text and summary.text.task,
        "text": summary.text and TextInfo.of(summary.text),
        "state_tensors": summary.state and [*map(StateInfo.of, summary.state.tensors)],
    }
    return {
        "batching": BatchingInfo(enabled=verdict.enabled, reason=verdict.reason),
        "device": summary.device,
        "provider": summary.provider,
        **{key: value for key, value in optional.items() if value},
    }


def _of_pipeline(summary: PipelineSummary) -> dict[str, Any]:
    steps = [
        StepInfo(
            name=step.name,
            model=step.model,
            inputs={**step.inputs},
            outputs={**step.outputs},
            **{"version": step.version} if step.version else {},
        )
        for step in summary.wiring.steps
    ]
    reason = "each model that it runs batches that with its other callers"
    return {"steps": steps, "batching": BatchingInfo(enabled=False, reason=reason)}
