"""The request and reply bodies of the native API. Tensor data passes through them untouched."""

from dataclasses import asdict, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from shapeserve.graph.int8 import Measured
from shapeserve.runtime.resize.variants import Method
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.text.description import Description
from shapeserve.tasks.text.options import Task
from shapeserve.tensors.signature import TensorSpec
from shapeserve.tensors.spec import spec_of


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class PredictRequest(Schema):
    inputs: Any
    """Tensors by name; a list of tensors that each have a `name`; or the only input's tensor."""
    model: str | None = None
    version: str | StrictInt | None = None
    outputs: Annotated[list[str], Field(fail_fast=True)] | None = None


class ResizeRequest(Schema):
    inputs: dict[str, Any] | list[Any]
    """Shapes by input name, or a list of specs with `name`, `shape` and `shape_range`."""
    force: bool = False
    """Accept a constant that may be a size which the exporter folded."""
    row_by_row: bool | None = None
    """Whether an axis 0 that the file fixes at one is a batch of separate rows."""


class ShapesRequest(Schema):
    inputs: dict[str, Any] | list[Any] = {}
    """As for a resize."""
    values: dict[str, Any] = {}
    """Tensors for the inputs whose values decide a shape, such as TopK's `k`."""
    force: bool = False
    """Taken so that a resize's body can be sent here. It changes no shape."""
    row_by_row: bool | None = None


class ExportRequest(Schema):
    version: str | StrictInt | None = None
    quantization_type: Literal[0, 1, 2] = 0
    """1 stores the weights as int8."""
    output_tensor_names: list[str] | None = None
    """Cut the graph at these tensors."""
    encrypt: bool = False
    """Encrypt with the server's first key. An encrypted model always is, with its own."""
    enc_key: Annotated[str, Field(pattern="^([0-9a-fA-F]{16}){2,4}$")] | None = None
    """Encrypt with this key, in hex."""
    enc_mode: Literal["AES-GCM", "AES-CBC"] | None = None


class TensorInfo(Schema):
    name: str
    dtype: str
    shape: list[int] | None
    """-1 is a free dim, and null is an unknown rank."""
    dim_names: list[str | None] | None = None
    shape_range: list[list[int]] | None = None
    kind: Literal["sequence", "map"] | None = None
    optional: bool | None = None
    labels: list[str] | list[int] | None = None
    columns: list[str] | None = None
    """The columns of a table that make this input, if they are not named as it is."""

    @classmethod
    def of(cls, tensor: TensorSpec, columns: tuple[str, ...] | None = None) -> Self:
        fields = spec_of(tensor).model_dump(exclude={"stop_gradient"}) | {
            "kind": None if tensor.kind == "tensor" else tensor.kind,
            "optional": tensor.optional or None,
            "labels": tensor.labels,
            "columns": columns,
        }
        return cls(**{key: v for key, v in fields.items() if v is not None or key == "shape"})


class BatchingInfo(Schema):
    enabled: bool
    reason: str


class Shapes(Schema):
    outputs: list[TensorInfo]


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
    def of(cls, entry: ModelEntry, named: ServedModel | None = None) -> Self:
        info: dict[str, Any] = {
            "id": entry.plan.id,
            "version": str(entry.plan.default),
            "versions": [str(number) for number in entry.plan.versions],
            "state": entry.state,
            "inputs": [],
            "outputs": [],
            "batching": BatchingInfo(enabled=False, reason="the model is not loaded"),
        }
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
        if summary := named.loaded.summary if named else entry.summary:
            signature, verdict = summary.signature, summary.batching
            info["inputs"] = [
                TensorInfo.of(p, summary.columns.get(p.name)) for p in signature.main_inputs
            ]
            info["outputs"] = [
                TensorInfo.of(replace(tensor, labels=summary.labels.get(name, tensor.labels)))
                for name, tensor in signature.outputs.items()
            ]
            info["batching"] = BatchingInfo(enabled=verdict.enabled, reason=verdict.reason)
            if padding := summary.padding:
                info["padding"] = BatchingInfo(enabled=padding.enabled, reason=padding.reason)
            info["device"], info["provider"] = summary.device, summary.provider
            if summary.cpu_operators:
                info["cpu_operators"] = summary.cpu_operators
            if (variant := summary.variant).method != "dynamic":
                info["resize"] = ResizeInfo(method=variant.method, reason=variant.reason)
            if summary.int8:
                info["precision"] = PrecisionInfo.of(summary.int8)
            if summary.is_encrypted:
                info["encrypted"] = True
            if summary.has_hooks:
                info["hooks"] = True
            if summary.text:
                info["task"], info["text"] = summary.text.task, TextInfo.of(summary.text)
            if summary.image:
                info["image"] = ImageInfo.of(summary.image)
                if summary.image.classifier:
                    info["task"] = "classify"
            if defaults := [TensorInfo.of(p) for p in signature.inputs.values() if p.has_default]:
                info["optional_inputs"] = defaults
        if entry.failure is not None:
            info["reason"] = str(entry.failure.error)
        if notices := entry.notices:
            info["notices"] = notices
        return cls(**info)


class ModelList(Schema):
    models: list[ModelInfo]
    notices: list[str] | None = None


class Deleted(Schema):
    id: str
    state: Literal["deleted"]
    persistent: bool


class ErrorReply(Schema):
    """Further fields, such as `tensor`, `axis`, `expected` and `got`, depend on the `code`."""

    model_config = ConfigDict(extra="allow")

    error: str
    code: str
