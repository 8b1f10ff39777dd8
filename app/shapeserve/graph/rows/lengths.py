"""Which lengths are equal whatever the request's shape.

The walk's runs differ only in their batch. Two numbers that agree in both may still part at another
sequence length, so the equalities here come from the graph's structure alone.
"""

from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias

from onnx import TensorProto

from shapeserve.graph.rows.facts import Rows, Visit
from shapeserve.graph.rows.rules import REGROUPING, rule_of
from shapeserve.graph.traverse import STANDARD_DOMAINS

# A constant, the number of rows, or the length of a tensor's axis.
Length: TypeAlias = int | Literal["batch"] | tuple[str, int]

_SAME_ELEMENTS = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_BROADCASTING = ("Add", "And", "Div", "Mul", "Or", "Sub", "Where")


class Lengths:
    def __init__(self, inputs: Collection[str], constants: Mapping[str, list[int]]) -> None:
        self._constants = constants
        self._elements: dict[str, list[Length]] = {name: [*v] for name, v in constants.items()}
        self._batch_axes = dict.fromkeys(inputs, 0)  # the axes with just one position for each row

    def of_axis(self, tensor: str, axis: int) -> Length:
        return "batch" if self._batch_axes.get(tensor) == axis else (tensor, axis)

    def held_by(self, tensor: str) -> list[Length] | None:
        """The elements of a tensor that is made of lengths and constants."""
        return self._elements.get(tensor)

    def follow(self, visit: Visit, placed: Mapping[str, Rows]) -> None:
        """`placed` has the node's results that hold rows."""
        if placed:
            if self._keeps_batch(visit):
                self._batch_axes.update({name: rows.axis for name, rows in placed.items()})
        elif visit.node.domain in STANDARD_DOMAINS and (elements := self._result(visit)):
            self._elements[visit.node.output[0]] = elements

    def _keeps_batch(self, visit: Visit) -> bool:
        node = visit.node
        if node.op_type == "Reshape" and self.of_axis(node.input[0], 0) == "batch":
            rest = [self.of_axis(node.input[0], axis) for axis in range(1, len(visit.shape(0)))]
            target = self.held_by(node.input[-1]) or []
            return target[:1] == ["batch"] or target == [-1, *rest]
        rule = rule_of(node)
        if rule is None or rule.size or node.op_type in REGROUPING:
            return False
        deciding = visit.rows if node.op_type in _BROADCASTING else [min(visit.rows)]
        return any(node.input[at] in self._batch_axes for at in deciding)

    def _result(self, visit: Visit) -> list[Length] | None:
        node, shapes = visit.node, visit.seen.shapes
        if node.op_type == "Shape" and node.input[0] in shapes:
            lengths = [self.of_axis(node.input[0], axis) for axis in range(len(visit.shape(0)))]
            return lengths[visit.attribute("start", 0) : visit.attribute("end")]
        if not node.input or not all(name in self._elements for name in node.input):
            return None
        first = self._elements[node.input[0]]
        widens = node.op_type == "Cast" and visit.attribute("to") == TensorProto.INT64
        if widens or node.op_type in _SAME_ELEMENTS:
            return first
        if node.op_type == "Concat" and len(shapes.get(node.output[0], ())) == 1:
            return [length for name in node.input for length in self._elements[name]]
        if node.op_type == "Gather" and len(shapes.get(node.input[0], ())) == 1:
            return [first[at] for at in self._constants.get(node.input[1], ())]
        return None
