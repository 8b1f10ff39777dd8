"""Collect ONNX nodes and constants, drop those that no output needs, and name the rest."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from shapeserve.engine.messages import check_name
from shapeserve.formats.mindir.values import MAX_RANK, Tensor
from shapeserve.graph.traverse import FLOATS, upstream, written_sizes
from shapeserve.tensors.dtypes import Array

_IR_VERSION = 10
_MAX_SHAPE_ELEMENTS = 64
_OPSET = helper.make_opsetid("", 20)


class _UniqueNames:
    """Hands out each name once, and numbers the repeats."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while not name or name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name


class GraphBuilder:
    """Tensors are named by serial number until `finish`, when it is known which ones remain."""

    def __init__(self) -> None:
        self.scope = ""  # the readable name of the MindIR node that is being converted
        self._scope_start = 0
        self._scope_operands: list[Tensor] = []
        self._count = 0
        self._nodes: list[onnx.NodeProto] = []
        self._checks: list[str] = []  # results that nothing need read
        self._inputs: list[tuple[str, Tensor]] = []
        self._weights: dict[str, tuple[str, Array]] = {}
        self._constants: dict[str, tuple[str, Array]] = {}

    def enter(self, scope: str) -> None:
        self.scope, self._scope_start, self._scope_operands = scope, len(self._nodes), []

    def shapes_in_scope(self) -> dict[str, tuple[int, ...]]:
        """Infer the shapes of the current MindIR node's results, for when the file lacks them.

        With a dynamic dim, MindSpore's Squeeze gives an unknown rank, as does every later node.
        Converters need ranks, branches test them, and ONNX requires one for each output.
        """
        return _infer_shapes(self._nodes[self._scope_start :], self._scope_operands)

    def _serial(self) -> str:
        self._count += 1
        return str(self._count)

    def input(self, name: str, declared: Tensor) -> Tensor:
        tensor = Tensor(self._serial(), declared.dtype, declared.shape)
        self._inputs.append((name, tensor))
        return tensor

    def weight(self, name: str, array: Array) -> Tensor:
        tensor = Tensor(self._serial(), helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        self._weights[tensor.name] = name, array
        return tensor

    def constant(self, array: Array) -> Tensor:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        fill = array.item(0) if array.size and (array == array.flat[0]).all() else None
        if fill is not None and array.size > 1 and _is_data(array, dtype):
            shape = self.constant(np.array(array.shape, np.int64))
            [made] = self.node("Expand", [self.constant(np.array(array.flat[0])), shape])
        elif array.dtype == np.float32 and not array.ndim:
            # In an attribute, so that it is not mistaken for a weight.
            [made] = self.node("Constant", [], value_float=array.item())
        else:
            made = Tensor(self._serial())
            self._constants[made.name] = "constant", array
        return Tensor(made.name, dtype, array.shape, array, fill)

    def node(
        self, operator: str, inputs: Sequence[Tensor | None], outputs: int = 1, **attributes: Any
    ) -> tuple[Tensor, ...]:
        results = [self._serial() for _ in range(outputs)]
        names = [tensor.name if tensor else "" for tensor in inputs]
        self._scope_operands += filter(None, inputs)
        while names and not names[-1]:  # the engine treats a blank last input as a null tensor
            names.pop()
        self._nodes.append(helper.make_node(operator, names, results, self.scope, **attributes))
        return tuple(map(Tensor, results))

    def require_zero(self, value: Tensor, message: str) -> Tensor:
        """Gives zeros, or fails the run with that message."""
        [zeros] = self.node("Gather", [self.constant(np.zeros(1, np.int64)), value])
        self._nodes[-1].name = check_name(message)
        return zeros

    def require(self, is_wrong: Tensor, message: str) -> None:
        [number] = self.node("Cast", [is_wrong], to=onnx.TensorProto.INT64)
        self._checks.append(self.require_zero(number, message).name)

    def finish(self, results: Sequence[Tensor]) -> onnx.ModelProto:
        outputs = self._output_tensors(results)
        nodes, needed = upstream(self._nodes, [*outputs, *self._checks])
        _name_nodes(nodes, outputs)
        constants = {key: entry for key, entry in self._constants.items() if key in needed}
        arrays = self._weights | constants
        names = self._name_tensors(outputs, arrays, nodes)

        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[_OPSET])
        model.producer_name, model.graph.name = "shapeserve", "mindir"
        graph = model.graph
        graph.input.extend(_declare(names[t.name], t) for _, t in self._inputs)
        graph.output.extend(_declare(names[key], tensor) for key, tensor in outputs.items())
        for node in nodes:
            node.input[:] = [names[key] for key in node.input]
            node.output[:] = [names[key] for key in node.output]
        graph.node.extend(nodes)
        for key, (_, array) in arrays.items():
            graph.initializer.add().CopyFrom(numpy_helper.from_array(array, names[key]))
        return model

    def _output_tensors(self, results: Iterable[Tensor]) -> dict[str, Tensor]:
        """Add an Identity for a result that is an input, a weight or a repeat, to rename it."""
        unclaimed = {name for node in self._nodes for name in node.output}
        outputs = {}
        for result in results:
            made = result if result.name in unclaimed else self.node("Identity", [result])[0]
            unclaimed.discard(made.name)
            outputs[made.name] = result
        return outputs

    def _name_tensors(
        self,
        outputs: Iterable[str],
        arrays: dict[str, tuple[str, Array]],
        nodes: Iterable[onnx.NodeProto],
    ) -> dict[str, str]:
        """Assign unique names. Outputs have priority, then inputs, constants and node results."""
        wanted = {key: f"output_{index}" for index, key in enumerate(outputs)}
        wanted |= {tensor.name: name for name, tensor in self._inputs}
        wanted |= {key: name for key, (name, _) in arrays.items()}
        for node in nodes:
            for index, key in enumerate(node.output):
                wanted.setdefault(key, f"{node.name}:{index}" if index else node.name)
        names = _UniqueNames()
        return {"": ""} | {key: names.unique(name) for key, name in wanted.items()}


def _is_data(array: Array, dtype: int) -> bool:
    """Whether it may be stored as an Expand. Shapes and axes may not: other passes read them."""
    return dtype in FLOATS or array.size > _MAX_SHAPE_ELEMENTS


def _name_nodes(nodes: Sequence[onnx.NodeProto], outputs: dict[str, Tensor]) -> None:
    """A MindIR node's name goes to its ONNX node that makes an output, or else to its last."""
    names, seen = _UniqueNames(), set()
    last_first = nodes[::-1]
    for node in sorted(last_first, key=lambda node: outputs.keys().isdisjoint(node.output)):
        scope = node.name
        node.name = names.unique(f"{scope}/{node.op_type}" if scope in seen else scope)
        seen.add(scope)


def _declare(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape = None if tensor.shape is None else [None if d < 0 else d for d in tensor.shape]
    return helper.make_tensor_value_info(name, tensor.dtype, shape)


def _infer_shapes(
    nodes: Sequence[onnx.NodeProto], operands: Iterable[Tensor]
) -> dict[str, tuple[int, ...]]:
    """Run ONNX's shape inference on `nodes`, whose inputs are `operands`."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=[_OPSET])
    model.graph.node.extend(nodes)
    made = {name for node in nodes for name in node.output}
    for tensor in {t.name: t for t in operands if t.dtype and t.name not in made}.values():
        if tensor.array is not None and tensor.array.size <= 2 * MAX_RANK:
            model.graph.initializer.append(numpy_helper.from_array(tensor.array, tensor.name))
        elif tensor.shape is not None and tensor.rank == 1 and tensor.dims[0] > MAX_RANK:
            # Hide the length: as a Reshape's target, it would make inference create that many dims.
            model.graph.input.append(_declare(tensor.name, Tensor("", tensor.dtype, (-1,))))
        else:
            model.graph.input.append(_declare(tensor.name, tensor))
    found = written_sizes(shape_inference.infer_shapes(model).graph.value_info)
    return {n: tuple(max(d, -1) for d in s) for n, s in found.items() if len(s) <= MAX_RANK}
