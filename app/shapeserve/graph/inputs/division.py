"""Make an integer Div fail, where it would kill the process.

The least integer divided by -1 does not fit its type, and the CPU traps on it. The engine does
check for a zero divisor, so the divisor is made zero in just that case.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import checker, helper, numpy_helper, shape_inference

from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import import_domains, with_functions_inlined
from shapeserve.graph.shapes.weightless import without_weights
from shapeserve.graph.traverse import (
    INDEX_TYPES,
    all_graphs,
    constants,
    copy_model,
    standard_nodes,
)

_FLOAT_ONLY = ("Exp", "ReduceL2", "Sigmoid", "Softplus", "Sqrt")  # so types need not be inferred
_MAX_READ_ELEMENTS = 1 << 16


def guard_divisions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A guarded copy, or the model itself if it needs no guard or its types cannot be told."""
    try:
        return _guarded(model)
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError):
        return model


def _guarded(model: onnx.ModelProto) -> onnx.ModelProto:
    has_hidden = any(_suspects(onnx.GraphProto(node=f.node)) for f in model.functions)
    inlined = with_functions_inlined(model) if has_hidden else model
    suspects = [_suspects(graph) for graph in all_graphs(inlined.graph)]
    if not any(suspects):
        return model
    import_domains(bare := without_weights(inlined), model)
    typed = all_graphs(shape_inference.infer_shapes(bare).graph)
    found = [_integer_types(graph, names) for graph, names in zip(typed, suspects, strict=True)]
    if not any(found):
        return model
    guarded = inlined if has_hidden else copy_model(model)
    for graph, types in reversed([*zip(all_graphs(guarded.graph), found, strict=True)]):
        for node in [node for node in graph.node if not types.keys().isdisjoint(node.output)]:
            _guard(graph, node, types[node.output[0]])
    return guarded


def _suspects(graph: onnx.GraphProto) -> set[str]:
    """The results of the divisions whose divisor may be -1 in a run."""
    if not (divisions := standard_nodes(graph.node, ["Div"])):
        return set()
    tensors = dict(constants(graph))
    for given in graph.input:  # a request may override these
        tensors.pop(given.name, None)
    floats = {node.output[0] for node in standard_nodes(graph.node, _FLOAT_ONLY)}
    return {
        node.output[0]
        for node in divisions
        if floats.isdisjoint(node.input) and not all(name in tensors for name in node.input)
        if all(tensors[name].data_type in INDEX_TYPES for name in node.input if name in tensors)
        if node.input[1] not in tensors or _may_hold_minus_one(tensors[node.input[1]])
    }


def _may_hold_minus_one(tensor: onnx.TensorProto) -> bool:
    if tensor.external_data or math.prod(tensor.dims) > _MAX_READ_ELEMENTS:
        return True
    return bool((numpy_helper.to_array(tensor) == -1).any())


def _integer_types(graph: onnx.GraphProto, names: Iterable[str]) -> dict[str, int]:
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return {name: types[name] for name in names if types.get(name) in INDEX_TYPES}


def _guard(graph: onnx.GraphProto, node: onnx.NodeProto, data_type: int) -> None:
    dtype, (dividend, divisor) = helper.tensor_dtype_to_np_dtype(data_type), node.input
    b = Builder(f"{node.output[0]}/guard")
    is_least = b.op("Equal", dividend, b.constant(np.array(np.iinfo(dtype).min, dtype)))
    overflows = b.op("And", is_least, b.op("Equal", divisor, b.constant(np.array(-1, dtype))))
    node.input[1] = b.op("Mul", divisor, b.op("Cast", b.op("Not", overflows), to=data_type))
    at = next(at for at, other in enumerate(graph.node) if other.output == node.output)
    for new in reversed(b.nodes):
        graph.node.insert(at, new)
