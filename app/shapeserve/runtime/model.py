"""`Model`: MindSpore Lite's class, over ONNX Runtime."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeAlias

from shapeserve.errors import (
    InvalidModel,
    InvalidRequest,
    InvalidSettings,
    InvalidSpec,
    InvalidState,
    UnknownTensor,
    quote,
    suggest,
)
from shapeserve.formats.source import SourceLike, open_source
from shapeserve.host import release_free_memory
from shapeserve.runtime.context import Context, ModelType
from shapeserve.runtime.program import Program
from shapeserve.tensors.signature import Feeds, Signature
from shapeserve.tensors.spec import InputSpec, spec_of
from shapeserve.tensors.tensor import Tensor, bind, held_value, retire

Dims: TypeAlias = Sequence[int | None]
Resizable: TypeAlias = Mapping[str, Dims | InputSpec] | Sequence[InputSpec | Tensor | str]


class Model:
    """A model that is built, filled, run and freed.

    `run` may be called from any number of threads. The other calls share the model's tensors, and
    are for one thread at a time.
    """

    def __init__(self) -> None:
        self._program: Program | None = None
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._freed = False

    def build(
        self,
        source: SourceLike,
        model_type: ModelType | int | None = None,
        context: Context | None = None,
    ) -> Self:
        """Load a model from a path, bytes or an mmap."""
        if self._program is not None or self._freed:
            raise InvalidState("this model was already built", hint="make a new Model")
        if model_type not in (None, ModelType.MT_ONNX):
            raise InvalidModel(f"model type {quote(model_type)} is not supported; use MT_ONNX")
        if not isinstance(context, Context | None):
            raise InvalidSettings(f"context must be a Context, got {quote(context)}")
        self._adopt(Program.load(open_source(source), context or Context()))
        release_free_memory()
        return self

    @property
    def input_specs(self) -> list[InputSpec]:
        return [spec_of(port) for port in self._signature.main_inputs]

    @property
    def output_specs(self) -> list[InputSpec]:
        return [spec_of(port) for port in self._signature.outputs.values()]

    def get_inputs(self) -> list[Tensor]:
        """The model's own input tensors. Those that an initializer backs are found by name only."""
        return [self._inputs[port.name] for port in self._signature.main_inputs]

    def get_outputs(self) -> list[Tensor]:
        """The model's own output tensors, which each `predict` fills anew."""
        return [self._outputs[name] for name in self._signature.outputs]

    def get_input_by_tensor_name(self, tensor_name: str) -> Tensor:
        return self._inputs[self._signature.input(tensor_name).name]

    def get_output_by_tensor_name(self, tensor_name: str) -> Tensor:
        return self._outputs[self._signature.output(tensor_name).name]

    def get_outputs_by_node_name(self, node_name: str) -> list[Tensor]:
        """The model outputs that this node makes; none for an inner node."""
        nodes = self._built.origin.node_outputs
        if node_name not in nodes:
            last = [name for name, outputs in nodes.items() if outputs]
            hint = suggest(node_name, last, "named nodes that make outputs")
            raise UnknownTensor(f"unknown node {quote(node_name)}", hint=hint, node=node_name)
        return [self._outputs[name] for name in nodes[node_name]]

    def get_output_tensor_names(self) -> list[str]:
        return list(self._signature.outputs)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Feeds:
        """Arrays in and arrays out, by name. Touches none of the model's tensors."""
        program = self._built
        if not isinstance(feeds, Mapping):
            raise InvalidRequest(f"run takes a dict of arrays by name, got {type(feeds).__name__}")
        names = program.signature.select_outputs([outputs] if isinstance(outputs, str) else outputs)
        converted = program.signature.convert(
            {name: v.numpy() if isinstance(v, Tensor) else v for name, v in feeds.items()}
        )
        program.signature.check(converted)
        return program.execute(converted, names)

    def predict(self, inputs: object = None) -> list[Tensor]:
        """Run on the filled input tensors, or on a dict, a list in input order, or one array.

        The tensors returned keep this call's results.
        """
        results = self.run(self._feeds(inputs))
        ports = self._signature.outputs
        for name, value in results.items():
            bind(ports[name], value, self._outputs[name])
        return [bind(ports[name], value) for name, value in results.items()]

    def resize(self, inputs: Resizable, dims: Sequence[Dims] | None = None) -> Self:
        """Change the signature, and discard the tensors' data. A failure changes nothing.

        Takes `(tensors, dims)`, `{name: dims}` or a list of `InputSpec`.
        """
        self._adopt(self._built.resized(as_specs(inputs, dims)))
        return self

    def free(self) -> None:
        """Give the memory back. Any later call but this one raises."""
        for tensor in (*self._inputs.values(), *self._outputs.values()):
            retire(tensor)
        self._program, self._freed = None, True
        release_free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.free()

    getInputs = get_inputs
    getOutputs = get_outputs
    getInputByTensorName = get_input_by_tensor_name
    getOutputByTensorName = get_output_by_tensor_name
    getOutputsByNodeName = get_outputs_by_node_name
    getOutputTensorNames = get_output_tensor_names

    @property
    def _built(self) -> Program:
        if (program := self._program) is None:
            raise InvalidState(
                "this model was freed" if self._freed else "this model is not built; call build"
            )
        return program

    @property
    def _signature(self) -> Signature:
        return self._built.signature

    def _adopt(self, program: Program) -> None:
        """Serve a new program through the tensors that callers already hold."""
        signature = program.signature
        for ports, tensors in (signature.inputs, self._inputs), (signature.outputs, self._outputs):
            for name, port in ports.items():
                tensors[name] = bind(port, None, tensors.get(name))
        self._program = program

    def _feeds(self, inputs: object) -> Mapping[str, Any]:
        ports = self._signature.main_inputs
        if inputs is None:
            return {name: t for name, t in self._inputs.items() if held_value(t) is not None}
        if isinstance(inputs, Mapping):
            return inputs
        if isinstance(inputs, list | tuple) and _is_one_item_per_input(inputs, len(ports)):
            names = [item.name for item in inputs if isinstance(item, Tensor)]
            if len(set(names)) != len(inputs) or not all(name in self._inputs for name in names):
                if len(inputs) != len(ports):
                    raise InvalidRequest(f"the model has {len(ports)} inputs, got {len(inputs)}")
                names = [port.name for port in ports]
            return dict(zip(names, inputs, strict=True))
        return {self._signature.only_input().name: inputs}


def _is_one_item_per_input(items: Sequence[object], inputs: int) -> bool:
    """Plain nested lists for a model of one input are that input's data."""
    return inputs != 1 or all(hasattr(item, "__array__") for item in items)


def as_specs(inputs: Resizable, dims: Sequence[Dims] | None = None) -> list[InputSpec]:
    """Any of `resize`'s argument forms as a list of specs."""
    if isinstance(inputs, Mapping) and dims is None:
        return [
            shape.model_copy(update={"name": name})
            if isinstance(shape, InputSpec)
            else InputSpec(shape, name=name)
            for name, shape in inputs.items()
        ]
    if isinstance(inputs, list | tuple):
        if dims is None and all(isinstance(item, InputSpec) for item in inputs):
            return list(inputs)
        if isinstance(dims, list | tuple) and len(dims) == len(inputs):
            names = [getattr(item, "name", item) for item in inputs]
            return [InputSpec(shape, name=name) for name, shape in zip(names, dims, strict=True)]
    raise InvalidSpec(
        "resize takes a list of tensors with a list of as many shapes, "
        "a dict of shapes by name, or a list of InputSpec"
    )
