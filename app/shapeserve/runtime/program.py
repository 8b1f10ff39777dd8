"""A loaded graph and its signature. Immutable: threads share it, and a resize makes a new one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from shapeserve.engine import WATCH_OUTPUT, Engine, RunControl
from shapeserve.engine.devices import Device
from shapeserve.engine.saved import SavedGraph
from shapeserve.errors import EngineFailed, InferenceFailed, ShapeMismatch
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.onnx_file import Cipher, OnnxFile, mapped_tensors
from shapeserve.graph.columns import ColumnFacts, read_columns
from shapeserve.graph.edits import set_input_shapes, unzip_maps
from shapeserve.graph.inputs.division import guard_divisions
from shapeserve.graph.inputs.indices import guard_indices
from shapeserve.graph.inputs.refusals import Explainer
from shapeserve.graph.inputs.values import Lookup, bad_index, find_lookups
from shapeserve.graph.int8 import Int8, multiply_in_int8
from shapeserve.graph.rows.nan_watch import watch_for_nan
from shapeserve.graph.shapes import ShapePredictor
from shapeserve.graph.shapes.data_dependence import cost_follows_shape
from shapeserve.graph.signature import read_signature
from shapeserve.graph.symbolic import Tracer
from shapeserve.host import usable_cores
from shapeserve.runtime.batching.safety import INDEPENDENT, Verdict, judge_batching
from shapeserve.runtime.context import Context
from shapeserve.runtime.declared_shapes import part_shared_dims, without_false_claims
from shapeserve.runtime.outputs import Outputs, one_output_row_each
from shapeserve.runtime.resize.variants import Edit, ResizeOptions, Variant, VariantBuilder
from shapeserve.runtime.samples import Sample, find_sample
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec
from shapeserve.tensors.spec import InputSpec


@dataclass(frozen=True)
class Origin:
    """The parts of a program that no resize changes."""

    file: ModelFile
    context: Context
    cipher: Cipher | None
    exported: Signature
    parts_dims: bool  # whether `exported` separates dims that share a name in the file
    tracer: Tracer
    explainer: Explainer
    lookups: list[Lookup]
    outputs: Outputs
    node_outputs: dict[str, list[str]]
    cost_follows_shape: bool
    maps_data: bool  # whether the engine reads some external data from its file as it runs
    columns: ColumnFacts

    def read(self) -> OnnxFile:
        file = self.file.read()
        unzip_maps(file.model)
        if self.parts_dims:
            set_input_shapes(file.model, self.exported.shapes())
        return file


@dataclass(frozen=True)
class Program:
    origin: Origin
    signature: Signature
    variant: Variant
    engine: Engine
    options: ResizeOptions = field(default_factory=ResizeOptions)
    int8: Int8 | None = None

    @classmethod
    def load(
        cls, model_file: ModelFile, context: Context, save_in: Path | None = None
    ) -> "Program":
        """If given a folder, the engine saves its optimised graph there as it starts."""
        file = model_file.read()
        model, labels = file.model, unzip_maps(file.model)
        engine = start_engine(file, context, save_in)
        declared, tracer = read_signature(model, engine, labels), Tracer(model, file.data_dir)

        def start_with(shapes: Mapping[str, Shape]) -> Engine:
            set_input_shapes(model, shapes)
            return start_engine(file, context)

        exported = part_shared_dims(declared, tracer, engine, start_with)
        if parts_dims := exported is not declared:
            engine = start_with(exported.shapes())
        exported = without_false_claims(exported, tracer, engine)
        outputs = Outputs(ShapePredictor(model, file.data_dir, exported, tracer), exported)
        node_outputs: dict[str, list[str]] = {}
        for node in model.graph.node:
            if node.name:
                made = node_outputs.setdefault(node.name, [])
                made += [name for name in node.output if name in exported.outputs]
        origin = Origin(
            model_file,
            context,
            file.cipher,
            exported,
            parts_dims,
            tracer,
            Explainer(tracer, exported.main_inputs),
            list(find_lookups(tracer, exported.inputs.values())),
            outputs,
            node_outputs,
            cost_follows_shape(model, exported),
            file.data_dir is not None and bool(mapped_tensors(model)),
            read_columns(model, exported),
        )
        return cls(origin, outputs.as_exported, Variant(), engine)

    def execute(
        self, feeds: Tensors, outputs: Sequence[str], control: RunControl | None = None
    ) -> Tensors:
        """Run feeds that the signature has already converted and checked."""
        lookups = self.origin.lookups
        if lookups and not self.engine.device.is_cpu and (error := bad_index(lookups, feeds)):
            raise error
        return dict(zip(outputs, self.engine.run(feeds, outputs, control), strict=True))

    def execute_merged(
        self, feeds: Tensors, outputs: Sequence[str], control: RunControl | None = None
    ) -> Tensors:
        """Run several requests' rows. Fails if their values could give other answers than alone."""
        if not self.engine.has_watch:
            return self.execute(feeds, outputs, control)
        results = self.execute(feeds, [*outputs, WATCH_OUTPUT], control)
        if math.isnan(results.pop(WATCH_OUTPUT)):
            raise InferenceFailed("a maximum over a NaN depends on the batch")
        return results

    def explain(self, error: InferenceFailed, feeds: Tensors) -> InferenceFailed:
        """Restate an engine error in terms of the inputs, if the graph shows its cause."""
        if isinstance(error, EngineFailed):
            return error
        is_lookup = error.details.get("operator") == "Gather"
        if is_lookup and (explained := bad_index(self.origin.lookups, feeds)):
            return explained
        rows = self.origin.exported.static_batch
        one_row = feeds | {name: feeds[name][:rows] for name in self.variant.edit.batched}
        return self.origin.explainer.explain(error, one_row) or error

    def run(self, feeds: Tensors, outputs: Sequence[str]) -> Tensors:
        try:
            return self.execute(feeds, outputs)
        except InferenceFailed as error:
            raise self.explain(error, feeds) from error.__cause__

    def infer_shapes(
        self,
        specs: Sequence[InputSpec],
        values: Mapping[str, object],
        row_by_row: bool | None = None,
    ) -> list[TensorSpec]:
        """The output specs after a resize to `specs`, given these inputs' values."""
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
        edit = self._edit(wanted, self.options.row_by_row if row_by_row is None else row_by_row)
        return list(self.origin.outputs.complete(wanted, edit, arrays).outputs.values())

    def resized(self, specs: Sequence[InputSpec], given: ResizeOptions | None = None) -> "Program":
        """Earlier options carry over, but `force` does so only while the forced sizes are kept."""
        given, exported = given or ResizeOptions(), self.origin.exported
        shapes = resize_inputs(self.signature, exported, specs)
        row_by_row = self.options.row_by_row if given.row_by_row is None else given.row_by_row
        edit = self._edit(exported.with_shapes(shapes), row_by_row)
        stays_forced = self.options.force and edit.shapes == self.variant.edit.shapes
        return self.with_shapes(shapes, ResizeOptions(given.force or stays_forced, row_by_row))

    def with_shapes(self, shapes: Mapping[str, Shape], options: ResizeOptions) -> "Program":
        """This program with exactly these input shapes, and the file's for the other inputs."""
        origin = self.origin
        wanted = origin.exported.with_shapes(shapes)
        if wanted.inputs == self.signature.inputs and options == self.options:
            return self
        if self.int8 is not None:  # a resize is checked in float32, and int8 is then measured anew
            return replace(self, int8=None).restarted().with_shapes(shapes, options)
        edit = self._edit(wanted, options.row_by_row)
        unchanged = wanted.inputs == origin.exported.inputs
        signature = (
            origin.outputs.as_exported if unchanged else origin.outputs.complete(wanted, edit)
        )
        batch = wanted.dim(edit.batched[0], 0) if edit.batched else Dim()
        one_row = origin.outputs.for_one_row(wanted, edit) if edit.batched else signature
        start = partial(start_engine, context=origin.context)
        builder = VariantBuilder(
            origin.exported, origin.tracer, origin.read, start, one_row, options
        )
        variant, engine = builder.build(edit, batch, (self.variant, self.engine))
        if edit.batched and variant.method == "repaired":
            signature = one_output_row_each(signature, batch)
        return Program(origin, signature, variant, engine, options)

    def with_weights(self, weights: Mapping[str, Array]) -> "Program":
        """Starts a new engine, because one with replaceable weights would run more slowly."""
        fresh = Program.load(self.origin.file.with_weights(weights), self.origin.context)
        resized = fresh.with_shapes(self.signature.shapes(), self.accepted)
        return replace(resized, options=self.options)

    @property
    def accepted(self) -> ResizeOptions:
        """Options that repeat this program's resize on other weights without a new refusal."""
        return ResizeOptions(force=True, row_by_row=bool(self.variant.edit.batched))

    def graph(self) -> OnnxFile:
        """A fresh copy of the graph that the engine runs."""
        return replace(self.variant.apply(self.origin.read(), self.origin.exported), int8=self.int8)

    def restarted(self) -> "Program":
        """With a new engine, for another context or precision."""
        return replace(self, engine=start_engine(self.graph(), self.origin.context))

    def find_sample(self) -> Sample:
        """Find sample inputs that run. Costs at least one run."""
        origin = self.origin
        return find_sample(self.engine, origin.tracer, self.signature.main_inputs, origin.columns)

    def judge_batching(self, sample: Sample) -> Verdict:
        """Decide whether requests can be batched. Costs several runs."""
        if self.variant.method == "row_by_row":
            return Verdict(False, "the model runs row by row, so merging would gain nothing")
        exported, edit = self.origin.exported, self.variant.edit
        if edit.batched and edit.batched == tuple(spec.name for spec in exported.main_inputs):
            return Verdict(True, INDEPENDENT, every_shape=True)  # the repair already proved it
        if edit.batched:
            return Verdict(False, "only some of its inputs were resized to take rows")
        taken = exported.with_shapes(edit.shapes)
        return judge_batching(self.engine, self.origin.tracer, taken, sample)

    def _edit(self, wanted: Signature, row_by_row: bool | None) -> Edit:
        return Edit.between(self.origin.exported, wanted, self.origin.tracer, row_by_row)


def start_engine(
    graph: OnnxFile | SavedGraph,
    context: Context,
    save_in: Path | None = None,
    *,
    trace_in: Path | None = None,
) -> Engine:
    threads, device = context.threads or usable_cores(), Device.named(context.device)
    start = partial(
        Engine,
        threads=threads,
        device=device,
        libraries=context.custom_op_libraries,
        trace_in=trace_in,
    )
    if isinstance(graph, SavedGraph):
        return start(graph)
    # What was decrypted must not reach a disk, and a device's kernels cannot be saved.
    may_save = graph.cipher is None and device.is_cpu
    model = guard_divisions(graph.model) if device.is_cpu else guard_indices(graph.model)
    model = watch_for_nan(model)
    if graph.int8 is not None:
        model = multiply_in_int8(model, graph.data_dir, graph.int8)
    return start(model, data_dir=graph.data_dir, save_in=save_in if may_save else None)
