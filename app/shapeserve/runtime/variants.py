"""When a resize needs another graph than the file's: which one, and the proof that it is right."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed, InvalidModel, ShapeMismatch
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.graph.edits import set_input_shapes
from shapeserve.graph.rows import RowsMayMix
from shapeserve.graph.static import free_reshapes, loop_over_rows, pinning_reshapes
from shapeserve.graph.traverse import describe
from shapeserve.runtime.batching import (
    check_against_parts,
    feeds_that_run,
    prove_rows_independent,
)
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Signature

Method = Literal["dynamic", "repaired", "row_by_row"]

_VERIFIED_PARTS = 3
_BATCH = "shapeserve/batch"
_UNVERIFIED = (
    "the graph runs at the new sizes, but any size that the exporter folded into a constant "
    "stays as it was"
)


@dataclass(frozen=True)
class Edit:
    """How a signature departs from what the file's graph takes. Empty if it does not."""

    # Input shapes with fixed dims changed or tied dims parted; an opened batch is as exported.
    shapes: dict[str, Shape] = field(default_factory=dict)
    # Inputs that were exported for one batch size, and now take others.
    batched: tuple[str, ...] = ()

    @classmethod
    def between(cls, exported: Signature, wanted: Signature) -> "Edit":
        ports = [port for port in exported.main_inputs if port.kind == "tensor" and port.shape]
        batched = tuple(
            p.name for p in ports if exported.opens_batch(p.name, wanted.inputs[p.name].shape)
        )
        shapes, changed = {}, _parts_tied_dims(exported, wanted)
        for port in ports:
            dims = []
            for axis, old in enumerate(port.shape.dims or ()):
                new = wanted.dim(port.name, axis)
                if old.is_fixed and (old.size == new.size or (axis == 0 and port.name in batched)):
                    dims.append(old)
                else:
                    changed |= old.is_fixed
                    dims.append(new if old.is_fixed and new.is_fixed else Dim(name=new.name))
            shapes[port.name] = Shape(dims)
        return cls(shapes if changed else {}, batched)

    def engine_shapes(self, exported: Signature) -> dict[str, Shape]:
        shapes = exported.shapes() | self.shapes
        opened = {name: Shape([_BATCH, *(shapes[name].dims or ())[1:]]) for name in self.batched}
        return self.shapes | opened


@dataclass(frozen=True)
class Variant:
    """An edit, and how its batches run."""

    edit: Edit = field(default_factory=Edit)
    method: Method = "dynamic"
    reason: str = "the file's own graph takes these shapes"
    row_outputs: dict[str, Shape] | None = None  # for row_by_row

    def apply(self, file: OnnxFile, exported: Signature) -> OnnxFile:
        if self.edit != Edit():
            set_input_shapes(file.model, self.edit.engine_shapes(exported))
        if self.row_outputs is not None:
            loop_over_rows(file.model, self.edit.batched, self.row_outputs)
        elif self.edit.batched:
            free_reshapes(file.model, self.edit.batched, exported.static_batch)
        return file


@dataclass(frozen=True)
class Workshop:
    """Builds the engines of one file's variants."""

    exported: Signature
    read: Callable[[], OnnxFile]
    start: Callable[[OnnxFile], Engine]

    def build(
        self, edit: Edit, one_row: Signature, current: tuple[Variant, Engine]
    ) -> tuple[Variant, Engine]:
        """`one_row` is the wanted signature with each opened batch as it was exported."""
        unbatched = Variant(Edit(edit.shapes))
        if edit.shapes:
            unbatched = replace(unbatched, method="repaired", reason=_UNVERIFIED)
        reference = (
            current[1] if current[0].edit == unbatched.edit else self._try(unbatched, one_row)
        )
        if not edit.batched:
            return unbatched, reference
        caveat = f"; {_UNVERIFIED}" if edit.shapes else ""
        reason = f"the graph takes any batch, verified on distinct rows{caveat}"
        repaired = Variant(edit, "repaired", reason)
        try:
            return repaired, self._verified(repaired, reference, one_row)
        except (RowsMayMix, InferenceFailed, InvalidModel) as error:
            if (rows := self.exported.static_batch) > 1:  # it cannot run one row at a time
                node, _ = next(
                    pinning_reshapes(self.read().model.graph, self.exported.inputs, rows)
                )
                raise ShapeMismatch(
                    f"{describe(node)} fixes the batch at {rows}, and freeing it failed: {error}",
                    hint="export the model with a batch of one, or a dynamic one",
                    node=node.name,
                ) from error
            outputs = {port.name: port.shape for port in one_row.outputs.values()}
            reason = f"the graph could not be shown to take a batch: {error}{caveat}"
            looped = Variant(edit, "row_by_row", reason, outputs)
        return looped, self._engine(looped)

    def _engine(self, variant: Variant) -> Engine:
        try:
            return self.start(variant.apply(self.read(), self.exported))
        except InvalidModel as error:
            raise impossible(error) from error

    def _try(self, variant: Variant, signature: Signature) -> Engine:
        """Some operators check their shapes only when run."""
        engine = self._engine(variant)
        inputs = signature.main_inputs
        if variant.edit.shapes and all(port.kind == "tensor" for port in inputs):
            try:
                feeds_that_run(engine, inputs, np.random.default_rng(0))
            except InferenceFailed as error:
                if "node" in error.details and self._made_up_values_run():
                    raise impossible(error) from error
        return engine

    def _made_up_values_run(self) -> bool:
        try:
            engine = self.start(self.read())
            feeds_that_run(engine, self.exported.main_inputs, np.random.default_rng(0))
        except InferenceFailed:
            return False
        return True

    def _verified(self, variant: Variant, reference: Engine, one_row: Signature) -> Engine:
        # A probe alone can be fooled, so the walk must agree; the loop is right either way.
        batched, inputs = variant.edit.batched, one_row.main_inputs
        if any(port.kind != "tensor" for port in inputs):
            raise RowsMayMix("it has an input that is not a tensor")
        engine = self.start(variant.apply(self.read(), self.exported))
        make_feeds = prove_rows_independent(
            engine, variant.apply(self.read(), self.exported), inputs, batched
        )
        rows = self.exported.static_batch
        check_against_parts(engine, reference, make_feeds(_VERIFIED_PARTS * rows), batched, rows)
        return engine


def impossible(error: InvalidModel | InferenceFailed) -> ShapeMismatch:
    cause = str(error).removeprefix("the model refused these inputs: ")
    return ShapeMismatch(f"the model cannot take these shapes: {cause}", **error.details)


def _parts_tied_dims(exported: Signature, wanted: Signature) -> bool:
    """The engine reuses buffers between dims of one name, so it must learn that they differ."""
    new_names = (
        {wanted.dim(*place).name for place in places}
        for places in exported.named_dims().values()
        if len(places) > 1
    )
    return any(len(names) > 1 or None in names for names in new_names)
