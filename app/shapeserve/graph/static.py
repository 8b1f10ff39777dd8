"""Two ways to give other batches to a graph that was exported for one batch size."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shapeserve.graph.edits import allow_bare_initializers, write_shape
from shapeserve.graph.traverse import (
    all_graphs,
    in_dependency_order,
    integer_constants,
    require_standard_opset,
)
from shapeserve.tensors.shapes import Shape

_ROW = "row/"


def pinning_reshapes(
    graph: onnx.GraphProto, batched: Collection[str], rows: int
) -> Iterator[tuple[onnx.NodeProto, list[int]]]:
    """Each Reshape of the data whose constant target may start with the batch, and a freer one."""
    data, targets = set(batched), integer_constants(graph)
    for node in in_dependency_order(graph):
        if data.isdisjoint(node.input) or node.op_type == "Shape":
            continue
        data.update(node.output)
        if node.op_type == "Reshape" and (target := targets.get(node.input[-1])):
            first, *rest = target
            if first == rows if -1 in rest else first > 0 and first % rows == 0:
                yield node, [0 if -1 in rest else -1, *rest]


def static_batch(graph: onnx.GraphProto, inputs: Mapping[str, Shape]) -> int:
    """The batch that the graph was exported with. Above one, only a Reshape shows it to be one."""
    leading = {name: shape[0] for name, shape in inputs.items() if shape.dims}
    rows = next(iter(leading.values()), 1)
    batched = [name for name, size in leading.items() if size == rows]
    return rows if rows > 1 and any(pinning_reshapes(graph, batched, rows)) else 1


def free_reshapes(model: onnx.ModelProto, batched: Collection[str], rows: int) -> None:
    """A guess that is right for most graphs. The caller must verify it."""
    allow_bare_initializers(model)
    for node, target in list(pinning_reshapes(model.graph, batched, rows)):
        # A new constant each time, because exporters share equal ones.
        node.input[1] = f"{node.output[0]}/batched shape"
        model.graph.initializer.append(numpy_helper.from_array(np.array(target), node.input[1]))
        del node.attribute[:]  # `allowzero` would read a 0 as a size


def loop_over_rows(
    model: onnx.ModelProto, batched: Collection[str], row_outputs: Mapping[str, Shape]
) -> None:
    """Wrap the whole graph in a Loop that runs it once for each row, which is always right."""
    allow_bare_initializers(model)
    graph, opset = model.graph, require_standard_opset(model)
    inside = {name: _ROW + name for name in (*batched, *row_outputs)}
    body = onnx.GraphProto(name="one row", node=graph.node, output=graph.output)
    rename(body, inside)
    for output in body.output:
        write_shape(output, row_outputs[output.name.removeprefix(_ROW)])
    turn, going, index = (_ROW + name for name in ("/turn", "/going", "/index"))
    nodes = [
        helper.make_node("Reshape", [turn, _constant(graph, "/one", [1])], [index]),
        *(helper.make_node("Gather", [name, index], [inside[name]]) for name in batched),
        *body.node,
        helper.make_node("Identity", [going], [f"{going} on"]),
    ]
    body = helper.make_graph(
        nodes,
        body.name,
        [_scalar(turn, TensorProto.INT64), _scalar(going, TensorProto.BOOL)],
        [_scalar(f"{going} on", TensorProto.BOOL), *body.output],
    )

    stacked = [
        f"{_ROW}/all {name}" if keeps_row_axis(s) else name for name, s in row_outputs.items()
    ]
    sizes, rows = _ROW + "/sizes", _ROW + "/rows"
    del graph.node[:]
    graph.node.extend(
        [
            helper.make_node("Shape", [next(iter(batched))], [sizes]),
            helper.make_node("Gather", [sizes, _constant(graph, "/zero", 0)], [rows]),
            helper.make_node("Loop", [rows, _constant(graph, "/go", True)], stacked, body=body),
        ]
    )
    for made, (name, shape) in zip(stacked, row_outputs.items(), strict=True):
        if made != name:
            graph.node.extend(_joining(graph, made, name, shape, opset))


def keeps_row_axis(row_output: Shape) -> bool:
    """Outputs whose first axis may be the row's are joined along it; others gain a batch axis."""
    return bool(row_output.dims) and row_output[0] in (1, -1)


def _joining(
    graph: onnx.GraphProto, stacked: str, name: str, row: Shape, opset: int
) -> list[onnx.NodeProto]:
    """Nodes that merge the loop's axis with the first axis of each row's output."""
    if row[0] == 1 and opset >= 13:
        return [helper.make_node("Squeeze", [stacked, _ROW + "/one"], [name])]
    if row[0] == 1:
        return [helper.make_node("Squeeze", [stacked], [name], axes=[1])]
    sizes, rest, target = (f"{stacked}/{step}" for step in ("sizes", "rest", "target"))
    later = _constant(graph, f"/later {name}", np.arange(2, len(row) + 1))
    return [
        helper.make_node("Shape", [stacked], [sizes]),
        helper.make_node("Gather", [sizes, later], [rest]),
        helper.make_node(
            "Concat", [_constant(graph, f"/any {name}", [-1]), rest], [target], axis=0
        ),
        helper.make_node("Reshape", [stacked, target], [name]),
    ]


def rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for graph in all_graphs(body):
        for output in graph.output:
            output.name = names.get(output.name, output.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _constant(graph: onnx.GraphProto, name: str, value: object) -> str:
    graph.initializer.append(numpy_helper.from_array(np.array(value), _ROW + name))
    return _ROW + name


def _scalar(name: str, dtype: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, [])
