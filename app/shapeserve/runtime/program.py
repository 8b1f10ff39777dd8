"""A loaded graph under one signature. Immutable, so threads share it and a resize swaps it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from shapeserve.engine import Engine, RunControl
from shapeserve.engine.devices import Device
from shapeserve.errors import ShapeMismatch
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.onnx_file import Cipher, OnnxFile
from shapeserve.graph.edits import unzip_maps
from shapeserve.graph.effort import cost_follows_shape
from shapeserve.graph.shapes import ShapePredictor
from shapeserve.graph.signature import read_signature
from shapeserve.host import usable_cores
from shapeserve.runtime.batching import Verdict, judge_batching, prove_rows_independent
from shapeserve.runtime.context import Context
from shapeserve.runtime.outputs import Outputs, one_output_row_each
from shapeserve.runtime.variants import Edit, Variant, Workshop
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Feeds, Port, Signature
from shapeserve.tensors.spec import InputSpec


@dataclass(frozen=True)
class Origin:
    """What stays the same through every resize."""

    file: ModelFile
    context: Context
    cipher: Cipher | None
    exported: Signature
    outputs: Outputs
    node_outputs: dict[str, list[str]]
    cost_follows_shape: bool

    def read(self) -> OnnxFile:
        file = self.file.read()
        unzip_maps(file.model)
        return file


@dataclass(frozen=True)
class Program:
    origin: Origin
    signature: Signature
    variant: Variant
    engine: Engine

    @classmethod
    def load(cls, model_file: ModelFile, context: Context) -> "Program":
        file = model_file.read()
        labels = unzip_maps(file.model)
        engine = start_engine(file, context)
        exported = read_signature(file.model, engine, labels)
        outputs = Outputs(ShapePredictor(file.model, file.data_dir, exported), exported)
        node_outputs: dict[str, list[str]] = {}
        for node in file.model.graph.node:
            if node.name:
                made = node_outputs.setdefault(node.name, [])
                made += [name for name in node.output if name in exported.outputs]
        steady = cost_follows_shape(file.model, exported)
        origin = Origin(model_file, context, file.cipher, exported, outputs, node_outputs, steady)
        return cls(origin, outputs.as_exported, Variant(), engine)

    def execute(
        self, feeds: Feeds, outputs: Sequence[str], control: RunControl | None = None
    ) -> Feeds:
        """Run feeds that the signature has already converted and checked."""
        return dict(zip(outputs, self.engine.run(feeds, outputs, control), strict=True))

    def infer_shapes(self, specs: Sequence[InputSpec], values: Mapping[str, object]) -> list[Port]:
        """The outputs that a resize would give, and that these inputs' values would."""
        arrays = self.signature.convert(values)
        for name in arrays:
            if self.signature.inputs[name].kind != "tensor":
                raise ShapeMismatch(f"input {name!r} is not a tensor, so its value says no shape")
        named = {spec.name for spec in specs}
        sized = [InputSpec(array.shape, name=n) for n, array in arrays.items() if n not in named]
        wanted = self.signature
        for given in filter(None, (specs, sized)):
            wanted = wanted.with_shapes(resize_inputs(wanted, self.origin.exported, given))
        for name, array in arrays.items():
            wanted.inputs[name].check(array)
        return list(self.origin.outputs.complete(wanted, arrays).outputs.values())

    def resized(self, specs: Sequence[InputSpec]) -> "Program":
        return self.with_shapes(resize_inputs(self.signature, self.origin.exported, specs))

    def with_shapes(self, shapes: Mapping[str, Shape]) -> "Program":
        """This program with exactly these input shapes, and the file's for the other inputs."""
        origin = self.origin
        wanted = origin.exported.with_shapes(shapes)
        if wanted.inputs == self.signature.inputs:
            return self
        unchanged = wanted.inputs == origin.exported.inputs
        signature = origin.outputs.as_exported if unchanged else origin.outputs.complete(wanted)
        edit = Edit.between(origin.exported, wanted)
        variant, engine = self.variant, self.engine
        # A loop is built again, because its graph states the shapes of one row's outputs.
        if edit != variant.edit or variant.method == "row_by_row":
            start = partial(start_engine, context=origin.context)
            one_row = origin.outputs.for_one_row(wanted, edit)
            workshop = Workshop(origin.exported, origin.read, start)
            variant, engine = workshop.build(edit, one_row, (variant, engine))
        if edit.batched and variant.method == "repaired":
            signature = one_output_row_each(signature, wanted.dim(edit.batched[0], 0))
        return Program(origin, signature, variant, engine)

    def with_weights(self, weights: Mapping[str, Array]) -> "Program":
        """A new engine, since swapping weights inside one would slow every run."""
        fresh = Program.load(self.origin.file.with_weights(weights), self.origin.context)
        return fresh.with_shapes(self.signature.shapes())

    def graph(self) -> OnnxFile:
        """A fresh copy of the graph that the engine runs."""
        return self.variant.apply(self.origin.read(), self.origin.exported)

    def judge_batching(self) -> Verdict:
        """Costs several runs, and a second engine for a moment."""
        if self.variant.method == "row_by_row":
            return Verdict(False, "the model runs row by row, so merging would gain nothing")
        exported, edit = self.origin.exported, self.variant.edit
        inputs = self.signature.main_inputs
        names = tuple(port.name for port in inputs)
        return judge_batching(
            exported.with_shapes(edit.engine_shapes(exported)),
            # The repair of a static export was this very proof.
            lambda: (
                edit.batched == names
                or prove_rows_independent(self.engine, self.graph(), inputs, names)
            ),
        )


def start_engine(file: OnnxFile, context: Context) -> Engine:
    threads, device = context.threads or usable_cores(), Device.named(context.device)
    return Engine(file.model, data_dir=file.data_dir, threads=threads, device=device)
