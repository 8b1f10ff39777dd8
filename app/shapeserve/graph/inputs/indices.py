"""Make an index that is out of range fail on a GPU, whose kernels read or write stray memory.

Each index is compared with its axis, and the outcome is looked up in a table of strings. Only the
CPU has a kernel for that, and it checks. The operator may run first, so it gets 0 instead.
"""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto

from shapeserve.engine.messages import check_name, is_check
from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import allow_bare_initializers, with_functions_inlined
from shapeserve.graph.traverse import all_graphs, all_nodes, attribute, describe, standard_nodes

_BY_TUPLE = ("GatherND", "ScatterND")
_INDEXING = ("Gather", "GatherElements", "Scatter", "ScatterElements", *_BY_TUPLE)


def guard_indices(model: onnx.ModelProto) -> onnx.ModelProto:
    """A guarded copy, or the model itself if it has no such operator."""
    graphs = (model.graph, *(onnx.GraphProto(node=f.node) for f in model.functions))
    if not any(standard_nodes(all_nodes(graph), _INDEXING) for graph in graphs):
        return model
    guarded, serial = with_functions_inlined(model), count()
    allow_bare_initializers(guarded)
    for graph in reversed([*all_graphs(guarded.graph)]):
        shapes = {node.output[0] for node in standard_nodes(graph.node, ["Shape"])}
        for at, node in reversed([*enumerate(graph.node)]):
            # The engine keeps arithmetic on shapes on the CPU, and fuses nodes by its pattern.
            if standard_nodes([node], _INDEXING) and node.input[0] not in shapes:
                _guard(b := Builder(f"shapeserve/index{next(serial)}", graph), node)
                for new in reversed(b.nodes):
                    graph.node.insert(at, new)
    return guarded


def _guard(b: Builder, node: onnx.NodeProto) -> None:
    data, indices = node.input[:2]
    if node.op_type in _BY_TUPLE:
        first = b.ints([attribute(node, "batch_dims", 0)])
        width = b.op("Gather", b.op("Shape", indices), b.ints([-1]))
        sizes = b.op("Slice", b.op("Shape", data), first, b.op("Add", first, width))
    else:
        sizes = b.op("Gather", b.op("Shape", data), b.constant(attribute(node, "axis", 0)))
    # In doubles, since a GPU may compare only the low half of an int64.
    index, size = (b.op("Cast", name, to=TensorProto.DOUBLE) for name in (indices, sizes))
    too_high = b.op("Not", b.op("Less", index, size))
    is_bad = b.op("Or", too_high, b.op("Less", index, b.op("Neg", size)))
    bad = b.op("Cast", is_bad, to=TensorProto.DOUBLE)
    total = b.op("Cast", b.op("ReduceSum", bad, keepdims=0), to=TensorProto.INT64)
    unique = b.op("Gather", b.constant(np.array([""], object)), total)
    message = f"{describe(node)}: an index is out of range"
    b.nodes[-1].name = (node.name if is_check(node.name) else check_name(message)) + unique
    harmless = b.op("Sub", index, b.op("Mul", index, bad))
    node.input[1] = b.op("Cast", harmless, to=TensorProto.INT64)
