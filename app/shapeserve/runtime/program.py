"""A loaded graph under one signature. Immutable, so threads share it and a resize swaps it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shapeserve.engine import Engine, RunControl
from shapeserve.errors import ShapeMismatch
from shapeserve.formats.onnx_file import OnnxFile, read_onnx
from shapeserve.formats.source import Source
from shapeserve.graph.edits import Labels, set_input_shapes, supply_locale, unzip_maps
from shapeserve.graph.signature import read_signature
from shapeserve.graph.skeleton import Skeleton
from shapeserve.host import usable_cores
from shapeserve.runtime.batching import Verdict, judge_batching
from shapeserve.runtime.context import Context
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Feeds, Port, Signature
from shapeserve.tensors.spec import InputSpec


@dataclass(frozen=True)
class _Origin:
    """What stays the same through every resize."""

    source: Source
    context: Context
    exported: Signature
    skeleton: Skeleton
    node_outputs: dict[str, list[str]]


@dataclass(frozen=True)
class Program:
    origin: _Origin
    signature: Signature
    engine: Engine
    # The input shapes written into the engine's graph, where they are not the file's.
    rewritten: dict[str, Shape] | None = None

    @classmethod
    def load(cls, source: Source, context: Context) -> "Program":
        file, labels = _read(source)
        engine = _start_engine(file, context)
        exported = read_signature(file.model, engine, labels)
        skeleton = Skeleton(file.model, file.data_dir, exported)
        node_outputs: dict[str, list[str]] = {}
        for node in file.model.graph.node:
            if node.name:
                made = node_outputs.setdefault(node.name, [])
                made += [name for name in node.output if name in exported.outputs]
        origin = _Origin(source, context, exported, skeleton, node_outputs)
        return cls(origin, _complete(origin, list(exported.inputs.values())), engine)

    def execute(
        self, feeds: Feeds, outputs: Sequence[str], control: RunControl | None = None
    ) -> Feeds:
        """Run feeds that the signature has already converted and checked."""
        return dict(zip(outputs, self.engine.run(feeds, outputs, control), strict=True))

    def resized(self, specs: Sequence[InputSpec]) -> "Program":
        ports = resize_inputs(self.signature, self.origin.exported, specs)
        return self.with_shapes({port.name: port.shape for port in ports})

    def with_shapes(self, shapes: Mapping[str, Shape]) -> "Program":
        """This program with exactly these input shapes, and the file's for the other inputs."""
        exported = self.origin.exported
        inputs = _reshaped(exported, shapes)
        if inputs == list(self.signature.inputs.values()):
            return self
        for port in inputs:
            _check_dynamic(port, exported.inputs[port.name])
        signature = _complete(self.origin, inputs)
        rewritten = _untied_shapes(signature, exported)
        program = replace(self, signature=signature, rewritten=rewritten)
        if rewritten == self.rewritten:
            return program
        return replace(program, engine=_start_engine(program._file(), self.origin.context))

    def judge_batching(self) -> Verdict:
        """Costs several runs, and a second engine for a moment."""
        exported = self.origin.exported
        taken = Signature(_reshaped(exported, self.rewritten or {}), exported.outputs.values())
        return judge_batching(self.engine, taken, self.signature.main_inputs, self._file)

    def _file(self) -> OnnxFile:
        file, _ = _read(self.origin.source)
        if self.rewritten is not None:
            set_input_shapes(file.model, self.rewritten)
        return file


def _read(source: Source) -> tuple[OnnxFile, dict[str, Labels]]:
    file = read_onnx(source)
    supply_locale(file.model)
    return file, unzip_maps(file.model)


def _start_engine(file: OnnxFile, context: Context) -> Engine:
    return Engine(file.model, data_dir=file.data_dir, threads=context.threads or usable_cores())


def _reshaped(signature: Signature, shapes: Mapping[str, Shape]) -> list[Port]:
    return [replace(p, shape=shapes.get(p.name, p.shape)) for p in signature.inputs.values()]


def _complete(origin: _Origin, inputs: list[Port]) -> Signature:
    return Signature(inputs, origin.skeleton.output_ports(inputs))


def _check_dynamic(port: Port, exported: Port) -> None:
    for axis, (dim, original) in enumerate(
        zip(port.shape.dims or (), exported.shape.dims or (), strict=False)
    ):
        if original.is_fixed and dim.size != original.size:
            raise ShapeMismatch(
                f"input {port.name!r}, axis {axis}: the file fixes it at {original}, "
                f"so it cannot become {dim}",
                hint="export the model with that axis dynamic",
                tensor=port.name,
                axis=axis,
                expected=str(original),
                got=dim.size,
            )


def _untied_shapes(signature: Signature, exported: Signature) -> dict[str, Shape] | None:
    """The file's shapes under the new dim names, if those part dims that the file ties.

    The engine reuses buffers between dims of one name, so it has to learn that they differ.
    """
    new_names = (
        [signature.dim(*place).name for place in places]
        for places in exported.named_dims().values()
    )
    if all(len(names) == 1 or (len(set(names)) == 1 and names[0]) for names in new_names):
        return None
    return {
        port.name: Shape(
            tuple(
                replace(dim, name=signature.dim(port.name, axis).name)
                for axis, dim in enumerate(port.shape.dims)
            )
        )
        for port in exported.main_inputs
        if port.kind == "tensor" and port.shape.dims is not None
    }
