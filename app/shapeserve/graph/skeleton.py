"""Output shapes without running: load a weightless copy of the graph and ask the engine."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from shapeserve.engine import Engine
from shapeserve.errors import InvalidModel, ShapeMismatch
from shapeserve.graph.edits import set_input_shapes
from shapeserve.graph.signature import read_shape
from shapeserve.graph.traverse import copy_model
from shapeserve.tensors.samples import TRIAL_SIZES, sample_shapes
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Port, Signature

# Small tensors and index tensors can decide shapes; other weights only have one.
_KEPT_ELEMENTS = 64
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_TRIALS = 2

Shapes = dict[str, Shape]


class Skeleton:
    def __init__(self, model: onnx.ModelProto, data_dir: Path | None, exported: Signature) -> None:
        self._model = _without_weights(model)
        self._data_dir = data_dir
        self._exported = exported

    def output_ports(self, inputs: list[Port]) -> list[Port]:
        """The outputs for these inputs. Raises if the graph cannot take their shapes."""
        given = Signature(inputs, ())
        try:
            derived = self._ask(_tensor_shapes(given))
        except InvalidModel as error:
            if self._is_usable():
                message = f"the model cannot take these shapes: {error}"
                raise ShapeMismatch(message, **error.details) from error
            derived = {}
        trials = list(islice(self._trials(given), _TRIALS))
        return [
            replace(port, shape=self._settle(port, derived.get(port.name), given, trials))
            for port in self._exported.outputs.values()
        ]

    def _ask(self, shapes: Mapping[str, Shape]) -> Shapes:
        model = copy_model(self._model)
        set_input_shapes(model, shapes)
        engine = Engine(model, data_dir=self._data_dir, optimise="basic")
        return {value.name: read_shape(value.shape) for value in engine.outputs if value.shape}

    def _is_usable(self) -> bool:
        """Some graphs do not load without their weights; then a failure says nothing of shapes."""
        try:
            self._ask(_tensor_shapes(self._exported))
        except InvalidModel:
            return False
        return True

    def _trials(self, given: Signature) -> Iterator[tuple[Shapes, Shapes]]:
        """Input and output shapes at some concrete sizes, to test what the file claims."""
        ports = [given.inputs[name] for name in _tensor_shapes(given)]
        if all(port.shape.is_fixed for port in ports):
            return
        for rows, size in enumerate(TRIAL_SIZES, start=2):
            inputs = {n: Shape.of(sizes) for n, sizes in sample_shapes(ports, rows, size).items()}
            with suppress(InvalidModel):
                yield inputs, self._ask(inputs)

    def _settle(
        self,
        port: Port,
        derived: Shape | None,
        given: Signature,
        trials: list[tuple[Shapes, Shapes]],
    ) -> Shape:
        """Each dim as derived; else as the file claims, unless a trial contradicts that."""
        claimed = port.shape.dims
        if port.kind != "tensor" or (derived is None and claimed is None):
            return port.shape
        found = (derived.dims if derived else None) or (Dim(),) * len(claimed or ())
        if claimed is None or len(claimed) != len(found):
            claimed = (Dim(),) * len(found)
        current, exported = given.named_dims(), self._exported.named_dims()
        dims = []
        for axis, (dim, claim) in enumerate(zip(found, claimed, strict=True)):
            if dim.name in current:
                dim = given.dim(*current[dim.name][0])
            elif not dim.is_fixed:
                source = exported[claim.name][0] if claim.name in exported else None
                dim = given.dim(*source) if source else Dim.fixed(claim.low)
                holds = all(
                    _size(outputs, port.name, axis)
                    in (-1, _size(inputs, *source) if source else claim.size)
                    for inputs, outputs in trials
                )
                if not holds or not (source or claim.is_fixed):
                    dim = Dim()
            dims.append(dim)
        return Shape(tuple(dims))


def _size(shapes: Shapes, name: str, axis: int) -> int:
    sizes = shapes[name].sizes if name in shapes else None
    return sizes[axis] if sizes and axis < len(sizes) else -1


def _tensor_shapes(signature: Signature) -> Shapes:
    return {
        port.name: port.shape
        for port in signature.main_inputs
        if port.kind == "tensor" and port.shape.dims is not None
    }


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which large weights are inputs. Built field by field, so none is ever copied."""
    source = model.graph
    graph = onnx.GraphProto(name=source.name, input=source.input, output=source.output)
    graph.sparse_initializer.extend(source.sparse_initializer)
    inputs = {value.name for value in source.input}

    def lift(name: str, tensor: TensorProto) -> bool:
        if tensor.data_type in _INDEX_TYPES or math.prod(tensor.dims) <= _KEPT_ELEMENTS:
            return False
        if name not in inputs:
            graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        return True

    graph.initializer.extend(t for t in source.initializer if not lift(t.name, t))
    graph.node.extend(
        node
        for node in source.node
        if not (node.op_type == "Constant" and lift(node.output[0], node.attribute[0].t))
    )
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )
