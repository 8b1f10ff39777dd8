"""Which tensors a gradient can travel between."""

from collections.abc import Callable, Iterable

import onnx
from onnx import TensorProto

from shapeserve.graph.traverse import attribute, reads

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
# Their results move in steps, or depend on a shape alone.
_FLAT = {
    *("Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "Hardmax", "OneHot"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
    *("Sign", "Floor", "Ceil", "Round", "EyeLike", "RandomNormalLike", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
# How many leading inputs carry a gradient; the others are settings or statistics.
_DATA_INPUTS = {
    "BatchNormalization": 3,
    **dict.fromkeys(("CastLike", "Dropout", "Pad", "Resize", "Upsample"), 1),
}


def smooth_reads(node: onnx.NodeProto) -> set[str]:
    """What the node's outputs have a derivative in."""
    if node.op_type in _FLAT or (node.op_type == "Cast" and attribute(node, "to") not in _FLOATS):
        return set()
    if node.op_type in _DATA_INPUTS:
        return set(node.input[: _DATA_INPUTS[node.op_type]])
    return reads(node)


def upstream(
    graph: onnx.GraphProto,
    tensors: Iterable[str],
    follow: Callable[[onnx.NodeProto], set[str]] = smooth_reads,
) -> set[str]:
    """These tensors and all that they are made from. The nodes must be sorted."""
    found = set(tensors)
    for node in reversed(graph.node):
        if not found.isdisjoint(node.output):
            found |= follow(node) - {""}
    return found
