"""What Shapeserve takes from a Triton configuration: plain values, which can be pickled."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from shapeserve.errors import InvalidSettings, ShapeMismatch, listing
from shapeserve.graph.interface import Reshape, Sizes
from shapeserve.serving.config.model_settings import DeclaredTensors
from shapeserve.serving.config.state_settings import Control, DeclaredState
from shapeserve.serving.config.step_settings import StepSettings
from shapeserve.serving.sources.triton.interface import TritonInterface
from shapeserve.tensors.dtypes import STRING, DType
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.tensors.spec import InputSpec

MODEL_FILE = "model.onnx"
CONFIG_FILE = "config.pbtxt"


@dataclass(frozen=True)
class Tensor:
    """Its shapes include the batch axis."""

    name: str
    data_type: str | None  # Triton's name for it
    dims: Sizes | None
    reshape: Sizes | None


@dataclass(frozen=True)
class Sequences:
    state: dict[str, DeclaredState]  # a file's path is within the model's folder
    controls: tuple[Control, ...]
    idle_seconds: float | None


@dataclass(frozen=True)
class TritonConfig(DeclaredTensors):
    origin: str  # how messages refer to it
    message: bytes  # the whole ModelConfig, serialised
    name: str
    max_batch_size: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    label_files: dict[str, str]  # by output
    model_file: str | None  # if it is not the usual one
    versions: int | tuple[int, ...] | None  # so many of the newest, or these, or all
    threads: int | None
    instances: int
    kinds: frozenset[str]  # of the instance groups
    max_queue: int | None
    priority_levels: int
    default_priority: int
    ignored: tuple[str, ...]
    steps: tuple[StepSettings, ...]  # of an ensemble
    sequences: Sequences | None

    @property
    def is_complete(self) -> bool:
        """Otherwise Triton fills in the rest from the graph, and may decide to batch."""
        return bool(self.inputs and self.outputs)

    @property
    def interface(self) -> TritonInterface:
        outputs = [tensor.name for tensor in self.outputs]
        if outputs and self.sequences:
            outputs += [state.output for state in self.sequences.state.values()]
        return TritonInterface(
            self.origin,
            tuple(tensor.name for tensor in self.inputs),
            tuple(dict.fromkeys(outputs)),
            tuple(
                Reshape(tensor.name, tensor.dims, tensor.reshape)
                for tensor in (*self.inputs, *self.outputs)
                if tensor.dims and tensor.reshape is not None
            ),
            tuple(
                (tensor.name, tensor.dims)
                for tensor in (*self.inputs, *self.outputs)
                if tensor.dims and set(tensor.dims) == {1}
            ),
        )

    def inputs_text(self) -> str:
        shapes = sorted((tensor.name, tensor.dims, tensor.reshape) for tensor in self.inputs)
        return f"{self.max_batch_size} {shapes}" if self.max_batch_size or shapes else ""

    def narrow_inputs(self, exported: Signature) -> Signature:
        listed = {tensor.name: tensor for tensor in self.inputs}
        try:
            for tensor in self.outputs:
                _intersect(self, "output", tensor, exported.output(tensor.name))
            specs = []
            for own in exported.inputs.values():
                shape = own.shape
                if own.name in listed:
                    shape = _intersect(self, "input", listed[own.name], own)
                is_given = not (own.has_default or self._is_hidden(own.name))
                if self.max_batch_size and (own.name in listed or is_given):
                    shape = _limit_batch(own.name, shape, self.max_batch_size)
                if own.kind == "tensor" and shape != own.shape:
                    specs.append(InputSpec(shape, name=own.name))
            return (
                exported.with_shapes(resize_inputs(exported, exported, specs))
                if specs
                else exported
            )
        except ShapeMismatch as error:
            raise InvalidSettings(f"{self.origin}: {error}") from error

    def _is_hidden(self, input: str) -> bool:
        if self.sequences is None:
            return False
        return input in self.sequences.state or any(
            c.input == input for c in self.sequences.controls
        )

    def narrow_pipeline(self, derived: Signature) -> Signature:
        listed = [tensor.name for tensor in self.inputs]
        if unknown := [name for name in listed if name not in derived.inputs]:
            raise InvalidSettings(f"{self.origin}: no step takes the input {listing(unknown)}")
        if unlisted := [name for name in derived.inputs if name not in listed]:
            raise InvalidSettings(
                f"{self.origin}: no step makes {listing(unlisted)}, and it is not an input"
            )
        ordered = Signature([derived.inputs[name] for name in listed], derived.outputs.values())
        return self.narrow_outputs(self.narrow_inputs(ordered))

    def narrow_outputs(self, signature: Signature) -> Signature:
        outputs = dict(signature.outputs)
        for tensor in self.outputs:
            own = outputs[tensor.name]
            if own.kind == "tensor" and own.shape.is_compatible_with(tensor.dims):
                outputs[own.name] = replace(own, shape=own.shape.merge_with(tensor.dims))
        return Signature(signature.inputs.values(), outputs.values(), signature.static_batch)

    def choose_versions(self, present: Collection[int]) -> list[int]:
        if isinstance(self.versions, tuple):
            return sorted(set(present).intersection(self.versions))
        return sorted(present)[-(self.versions or len(present)) :]


def data_type_of(dtype: DType) -> str:
    return "TYPE_STRING" if dtype is STRING else f"TYPE_{dtype.protocol_name}"


def _intersect(config: TritonConfig, side: str, tensor: Tensor, own: TensorSpec) -> Shape:
    what = f"{config.origin}: {side} {own.name!r}"
    if tensor.data_type not in (None, own_type := data_type_of(own.dtype)):
        raise InvalidSettings(
            f"{what} has data_type {tensor.data_type}, but the model has {own_type}"
        )
    if tensor.dims is None or own.kind != "tensor":
        return own.shape
    dims = tensor.dims
    omits_batch = own.shape.rank == len(dims) + 1 and not config.max_batch_size
    if omits_batch and not config.is_complete and own.shape[0] < 0:
        dims = (-1, *dims)  # as Triton completes such a configuration
    if not own.shape.is_compatible_with(dims):
        hint = None
        if own.shape.rank != len(dims):
            hint = "dims leave out the batch axis if, and only if, max_batch_size is above 0"
        batched = " with the batch axis" if config.max_batch_size else ""
        raise InvalidSettings(
            f"{what} is {Shape(dims)}{batched}, but the model has {own.shape}", hint=hint
        )
    return own.shape.merge_with(dims)


def _limit_batch(name: str, shape: Shape, most: int) -> Shape:
    if shape.dims is None:
        return shape
    if not shape.dims or (batch := shape.dims[0].intersect(Dim(0, most))) is None:
        raise ShapeMismatch(f"max_batch_size is {most}, but input {name!r} has the shape {shape}")
    return Shape([batch, *shape.dims[1:]])
