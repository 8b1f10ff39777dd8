"""Add an output that tells whether a NaN may have reached a maximum or a minimum.

Those kernels keep or skip a NaN according to the tensor's shape and address. So a row that has one
can get another answer in a batch than alone, though no other row's values reach it.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from shapeserve.engine import WATCH_OUTPUT
from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import with_functions_inlined
from shapeserve.graph.traverse import (
    RESHAPING,
    all_nodes,
    constants,
    standard_nodes,
    subgraphs,
)

_SENSITIVE = ("Hardmax", "LogSoftmax", "ReduceMax", "ReduceMin")
_PRODUCTS = ("Conv", "Gemm", "MatMul")
# With constants as their other inputs, these make no NaN from values whose squares are finite.
_TAME = (
    *_PRODUCTS,
    *RESHAPING,
    *("Add", "BatchNormalization", "Gather", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "Transpose"),
)


def watch_for_nan(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose `WATCH_OUTPUT` is then NaN, or the model itself if it has no such operator."""
    graphs = (model.graph, *(onnx.GraphProto(node=f.node) for f in model.functions))
    if not any(standard_nodes(all_nodes(graph), _SENSITIVE) for graph in graphs):
        return model
    watched = with_functions_inlined(model)
    has_halves = any(t.data_type == TensorProto.FLOAT16 for _, t in constants(watched.graph))
    _watch(watched.graph, WATCH_OUTPUT, may_hoist=not has_halves)  # which overflow too easily
    return watched


def _watch(graph: onnx.GraphProto, output: str, *, may_hoist: bool) -> None:
    b, fixed = Builder(output), {name for name, _ in constants(graph)}
    fixed -= {given.name for given in graph.input}
    tame = {
        node.output[0]: (node.op_type, varying.pop())
        for node in standard_nodes(graph.node if may_hoist else (), _TAME)
        if len(varying := [name for name in node.input if name and name not in fixed]) == 1
    }
    read = {node.input[0]: None for node in standard_nodes(graph.node, _SENSITIVE)}
    sums = [b.constant(np.float32(0))]
    for name in dict.fromkeys(_hoisted(name, tame) for name in read):
        total = b.op("ReduceSumSquare", b.op("Cast", name, to=TensorProto.FLOAT), keepdims=0)
        # Upstream, an infinity counts too. At the operator it is harmless, and masks hold many.
        is_only_direct = all(name == each or _hoisted(each, tame) != name for each in read)
        sums.append(total if is_only_direct else b.op("Sub", total, total))
    # A graph with a Loop or a Scan is never batched.
    for node in standard_nodes(graph.node, ["If"]):
        if any(standard_nodes(all_nodes(branch), _SENSITIVE) for branch in subgraphs(node)):
            sums.append(result := f"{output}/if{len(sums)}")
            node.output.append(result)
            for at, branch in enumerate(subgraphs(node)):
                _watch(branch, f"{result}/branch{at}", may_hoist=may_hoist)
    b.op("Sum", *sums, output=output)
    graph.node.extend(b.nodes)
    graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, []))


def _hoisted(name: str, tame: Mapping[str, tuple[str, str]]) -> str:
    """A tensor upstream that is cheaper to watch: layers widen their input before a maximum."""
    found = name
    for _ in tame:
        if name not in tame:
            break
        op, name = tame[name]
        # Reading any other tensor would keep the engine from fusing the nodes around it.
        found = name if op in (*_PRODUCTS, "Gather") else found
    return found
