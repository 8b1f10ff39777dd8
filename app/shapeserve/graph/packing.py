"""Rewrite a transformer so that the operators which treat each token alone skip the padding.

Those operators take nearly all of a run's time. They get the batch's real tokens as the rows of one
matrix, and the others, such as attention, get the padded batch as before. A padded position then
holds a copy of a token of its own row, so this is right only for a model that masks its padding.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import onnx

from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import allow_bare_initializers, prune, sort_nodes
from shapeserve.graph.symbolic import Step, Tensor, Tracer

REAL = "shapeserve/real"  # [tokens]: where each real token is in the flattened batch
SPREAD = "shapeserve/spread"  # [batch, length]: which real token fills each position

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Cast", "Identity"),
    *("Erf", "Tanh", "Relu", "Sigmoid", "Gelu"),
    *("com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu"),
)
_NORMALISING = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
_LAST_AXIS = (-1, 2)


class _TokenWise(NamedTuple):
    op: str
    token_inputs: tuple[bool, ...]  # which are [batch, length, width]


def pack_tokens(
    model: onnx.ModelProto, tracer: Tracer, inputs: Iterable[str], traced: Sequence[tuple[int, int]]
) -> bool:
    """Adds the inputs `REAL` and `SPREAD`. False, with no change, if little would be gained.

    `inputs` are all [batch, length], and `traced` has such shapes from the least to the greatest.
    """
    graph = model.graph
    first, *others = (_find_token_wise(tracer, dict.fromkeys(inputs, shape)) for shape in traced)
    found = {name: kind for name, kind in first.items() if all(o.get(name) == kind for o in others)}
    products = sum(node.op_type in ("MatMul", "Gemm") for node in graph.node)
    if 2 * sum(kind.op == "MatMul" for kind in found.values()) <= products:
        return False
    allow_bare_initializers(model)
    sort_nodes(graph)
    b, packed = Builder("shapeserve/packed", graph), dict[str, str]()

    def as_packed(name: str, is_tokens: bool) -> str:
        if is_tokens and name not in packed:
            packed[name] = b.op("Gather", b.op("Flatten", name, axis=2), REAL)
        return packed[name] if is_tokens else name

    for node in graph.node:
        kind = found.get(node.output[0])
        if kind and _continues(kind, [name in packed for name in node.input]):
            rows = b.like(node, *[*map(as_packed, node.input, kind.token_inputs)])
            b.nodes[-1].domain, b.nodes[-1].name = node.domain, node.name
            _count_axis_from_end(b, b.nodes[-1])
            packed[node.output[0]] = rows
            b.op("Gather", rows, SPREAD, output=node.output[0])  # pruned unless it is needed
        else:
            b.nodes.append(node)
    del graph.node[:]
    graph.node.extend(b.nodes)
    prune(graph, [output.name for output in graph.output])
    for name, rank in (REAL, 1), (SPREAD, 2):
        value = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [None] * rank)
        graph.input.append(value)
    return True


def _find_token_wise(tracer: Tracer, shapes: dict[str, tuple[int, int]]) -> dict[str, _TokenWise]:
    """By the name of the node's output."""
    batch = next(iter(shapes.values()))

    def is_tokens(tensor: Tensor | None) -> bool:
        return bool(tensor and tensor.shape and tensor.shape[:-1] == batch)

    return {
        step.node.outputs[0]: _TokenWise(step.node.op, token_inputs)
        for step in tracer.trace_shapes(shapes).steps
        if len(step.outputs) == 1 and is_tokens(step.outputs[0])
        if _treats_tokens_alone(step, token_inputs := tuple(map(is_tokens, step.inputs)))
    }


def _treats_tokens_alone(step: Step, token_inputs: tuple[bool, ...]) -> bool:
    op = step.node.op
    others = [
        t for t, is_tokens in zip(step.inputs, token_inputs, strict=True) if t and not is_tokens
    ]
    if not any(token_inputs) or any(tensor.shape is None for tensor in others):
        return False
    ranks = [len(tensor.shape or ()) for tensor in others]
    if op == "MatMul":
        return token_inputs[0] and ranks == [2]
    if max(ranks, default=0) > 1:
        return False
    if op == "ReduceMean":
        return step.argument(1, "axes") in ([axis] for axis in _LAST_AXIS)
    return op in _ELEMENTWISE or (op in _NORMALISING and step.attribute("axis", -1) in _LAST_AXIS)


def _continues(kind: _TokenWise, are_packed: list[bool]) -> bool:
    """Packing starts at a product, and takes in a residual. Any other input may be the mask."""
    are_packed = [*compress(are_packed, kind.token_inputs)]
    return kind.op == "MatMul" or (any if kind.op == "Add" else all)(are_packed)


def _count_axis_from_end(b: Builder, node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name == "axis":
            attribute.i = -1
        elif attribute.name == "axes":
            attribute.ints[:] = [-1]
    if node.op_type == "ReduceMean" and len(node.input) > 1:
        node.input[1] = b.ints([-1])
