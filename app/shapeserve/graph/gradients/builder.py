"""Write new nodes without naming every tensor between them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper


class Builder:
    """Collects nodes, in order. Their names start with a prefix that the caller keeps unique."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{self._prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def like(self, node: onnx.NodeProto, *inputs: str) -> str:
        """A node with this one's attributes, on other inputs."""
        name = self.op(node.op_type, *inputs)
        self.nodes[-1].attribute.extend(node.attribute)
        return name

    def constant(self, value: ArrayLike) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def ints(self, values: Iterable[int]) -> str:
        return self.constant(np.array(list(values), np.int64))

    def number(self, value: float, like: str) -> str:
        return self.op("CastLike", self.constant(np.float64(value)), like)

    def reshape(self, tensor: str, *sizes: int) -> str:
        return self.op("Reshape", tensor, self.ints(sizes))


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    kept = list(nodes)
    del graph.node[:]
    graph.node.extend(kept)


def set_attributes(node: onnx.NodeProto, **values: Any) -> None:
    """Set some attributes; None removes one."""
    for old in [attribute for attribute in node.attribute if attribute.name in values]:
        node.attribute.remove(old)
    node.attribute.extend(
        helper.make_attribute(name, value) for name, value in values.items() if value is not None
    )
