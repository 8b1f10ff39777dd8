"""Let a graph that was exported for one batch size try another."""

from collections.abc import Collection

import onnx

from shapeserve.graph.gradients.builder import Builder, replace_nodes, set_attributes
from shapeserve.graph.traverse import copy_model, integer_constants


def exported_batch(model: onnx.ModelProto, inputs: Collection[str]) -> tuple[int, list[str]]:
    """The batch size that the file fixes and the inputs that have it; 0 if it fixes none."""
    leading = {
        value.name: value.type.tensor_type.shape.dim[0].dim_value
        for value in model.graph.input
        if value.name in inputs and value.type.tensor_type.shape.dim
    }
    if not leading or min(leading.values()) <= 0:
        return 0, []
    rows = next(iter(leading.values()))
    return rows, [name for name, size in leading.items() if size == rows]


def reopen_batch(model: onnx.ModelProto, rows: int) -> onnx.ModelProto:
    """A copy whose Reshapes keep any batch. It is a guess: compare its results before use."""
    model = copy_model(model)
    graph = model.graph
    constants, targets = integer_constants(graph), Builder("shapeserve/batch")
    for node in graph.node:
        sizes = constants.get(node.input[1], []) if node.op_type == "Reshape" else []
        if sizes[:1] == [rows]:
            node.input[1] = targets.ints([0 if -1 in sizes else -1, *sizes[1:]])
            set_attributes(node, allowzero=None)
    replace_nodes(graph, [*targets.nodes, *graph.node])
    return model
