"""The state of a built `Model`: its program, its trainer and their combined signature."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import onnx

from shapeserve.errors import InvalidState, ShapeMismatch
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.formats.readers import require_not_overwritten
from shapeserve.graph.weights import with_parted_copies
from shapeserve.runtime.export import export_program, finish_export
from shapeserve.runtime.program import Program
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.runtime.training.config import TrainCfg
from shapeserve.tensors.dtypes import FLOAT32, Array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec
from shapeserve.tensors.spec import InputSpec

if TYPE_CHECKING:
    from shapeserve.runtime.training.trainer import Trainer

_LOSS = TensorSpec("loss", FLOAT32, Shape([]))


class ModelState:
    def __init__(self, program: Program, train_cfg: TrainCfg | None) -> None:
        self.program = program  # its weights may lag behind the trainer's; see `current`
        self._trainer: Trainer | None = None
        if train_cfg:
            from shapeserve.runtime.training import trainer  # inference never needs it

            self._trainer = trainer.Trainer(program, train_cfg)
        self._synced_at = 0
        self._syncing = Lock()
        self._promised: dict[str, Shape] = {}  # output shapes from `set_shape`
        self.is_training = False
        self._update_signature()

    @property
    def trainer(self) -> "Trainer":
        if self._trainer is None:
            raise InvalidState(
                "this model was built for inference only", hint="give build a TrainCfg"
            )
        return self._trainer

    def current(self) -> Program:
        """The program with the trained weights, rebuilt only when they have changed."""
        trainer = self._trainer
        if trainer is not None and trainer.changes != self._synced_at:
            with self._syncing:
                if (changes := trainer.changes) != self._synced_at:
                    self.program = self.program.with_weights(trainer.weights())
                    self._synced_at = changes
        return self.program

    def infer(self, data: Mapping[str, object], outputs: Sequence[str] | None) -> Tensors:
        program = self.current()
        signature = program.signature
        if self._label is not None:
            data = {name: value for name, value in data.items() if name != self._label.name}
        feeds = signature.convert(data)
        signature.check(feeds)
        if maps_data := program.origin.maps_data:
            require_not_overwritten(program.origin.file.reader)
        results = program.run(feeds, signature.select_outputs(outputs))
        if maps_data:  # again, since it may have been written during the run
            require_not_overwritten(program.origin.file.reader)
        return self._as_promised(results)

    def learn(self, data: Mapping[str, object]) -> Tensors:
        feeds = self.signature.convert(data)
        self._any_batch.check(feeds)
        results = self.trainer.step(feeds)
        return {name: results[name] for name in self.signature.outputs}

    def set_train_mode(self, train: bool) -> None:
        if train or self._trainer is not None:
            self.trainer.flush()
        self.is_training = train
        self._update_signature()

    def resize(self, specs: Sequence[InputSpec], options: ResizeOptions) -> None:
        self.program = self.current().resized(self.without_label(specs), options)
        self._promised = {}
        self._update_signature()

    def without_label(self, specs: Sequence[InputSpec]) -> Sequence[InputSpec]:
        """Drop any spec for the label, whose batch size follows the inputs automatically."""
        if self._label is None:
            return specs
        if len(specs) == len(self.signature.main_inputs) and specs[-1].name is None:
            return specs[:-1]
        return [spec for spec in specs if spec.name != self._label.name]

    def refine_input(self, name: str, shape: Shape) -> None:
        self.program = self.program.resized([InputSpec(shape, name=name)])
        self._update_signature()

    def refine_output(self, name: str, shape: Shape) -> None:
        self._promised[name] = shape
        self._update_signature()

    def update_weights(self, weights: Mapping[str, Array]) -> None:
        weights = with_parted_copies(self.program.origin.file.read().model, weights)
        self.program = self.current().with_weights(weights)
        if self._trainer is not None:
            self._trainer.set_weights(weights)
            self._synced_at = self._trainer.changes

    def export(
        self, quantization_type: int, outputs: Sequence[str] | None, *, with_loss: bool
    ) -> onnx.ModelProto:
        if not with_loss or self._trainer is None:
            return export_program(self.current(), quantization_type, outputs)
        if outputs:
            raise InvalidState("output_tensor_names needs is_only_export_infer, as in MindSpore")
        shapes = self.program.origin.exported if self.program.variant.edit.batched else None
        signature = self._with_label(shapes or self.program.signature)
        file = OnnxFile(self._trainer.model_with_loss())
        return finish_export(file, signature, quantization_type, None)

    @property
    def _label(self) -> TensorSpec | None:
        return self._trainer.label if self._trainer else None

    def _with_label(self, signature: Signature) -> Signature:
        if (label := self._label) is None:
            return signature
        first = signature.main_inputs[0].shape.dims if signature.main_inputs else None
        if first and label.shape.dims:
            label = replace(label, shape=Shape([first[0], *label.shape.dims[1:]]))
        label = replace(label, optional=not self.is_training)
        return Signature([*signature.inputs.values(), label], signature.outputs.values())

    def _update_signature(self) -> None:
        signature = self._with_label(self.program.signature)
        outputs = [
            replace(spec, shape=spec.shape.merge_with(self._promised.get(spec.name)))
            for spec in signature.outputs.values()
            if not (self.is_training and spec.name == _LOSS.name)
        ]
        inputs = signature.inputs.values()
        self.signature = Signature(inputs, [_LOSS, *outputs] if self.is_training else outputs)
        # The last batch of an epoch is often smaller, so training accepts any batch size.
        opened = {p.name: Shape([None, *p.shape.dims[1:]]) for p in inputs if p.shape.dims}
        if self._label is not None:
            opened[self._label.name] = Shape(None)  # the trainer checks it against the outputs
        self._any_batch = self.signature.with_shapes(opened)

    def _as_promised(self, results: Tensors) -> Tensors:
        for name, shape in self._promised.items():
            result = results.get(name)
            if isinstance(result, np.ndarray) and not shape.is_compatible_with(result.shape):
                raise ShapeMismatch(
                    f"output {name!r}: set_shape promised {shape}, got {list(result.shape)}",
                    tensor=name,
                    expected=str(shape),
                    got=list(result.shape),
                )
        return results
