"""Row numbers, which `transformers` makes to read its mask: `mask[arange(batch), arange(length)]`.

A row's number changes with its place in the batch, so nothing made from it may reach an output.
The one use that cancels out is to read that same row of another tensor.
"""

from collections.abc import Iterable, Iterator

import onnx

from shapeserve.graph.rows.facts import RowsMayMix, Visit
from shapeserve.graph.rows.lengths import Length, Lengths
from shapeserve.graph.traverse import STANDARD_DOMAINS, attribute, describe


class Numbering:
    def __init__(self, nodes: Iterable[onnx.NodeProto], lengths: Lengths) -> None:
        self._makers = {n.output[0]: n for n in nodes if n.domain in STANDARD_DOMAINS and n.output}
        self._lengths = lengths
        self._sources: dict[str, onnx.NodeProto] = {}  # the Range behind each tensor made from one

    def reads_own_rows(self, visit: Visit) -> bool:
        """Whether this node gathers for each row from that row, and from no other."""
        node = visit.node
        if visit.rows.keys() != {0, 1} or node.input[0] in self._sources:
            return False
        if node.op_type == "GatherND":
            return not visit.attribute("batch_dims") and self._by_coordinates(visit)
        return node.op_type == "Gather" and not visit.attribute("axis") and self._by_offsets(visit)

    def follow(self, visit: Visit) -> None:
        """For any other node whose results hold rows."""
        node = visit.node
        source = next((self._sources[name] for name in node.input if name in self._sources), None)
        if node.op_type == "Range":
            if not self._counts(node.output[0], "batch"):
                raise visit.refuse("uses the batch size as data")
            source = node
        if source is not None:
            self._sources.update(dict.fromkeys(filter(None, node.output), source))

    def check_output(self, name: str) -> None:
        if (source := self._sources.get(name)) is not None:
            raise RowsMayMix(f"{describe(source)} numbers the rows, and {name!r} depends on that")

    def _by_coordinates(self, visit: Visit) -> bool:
        """`data[number, ...]`. Each other coordinate stays within its own axis, or fails."""
        data, indices = visit.node.input
        last = (-1, len(visit.shape(1)) - 1)
        joined = self._made_by("Concat", indices)
        if joined is None or attribute(joined, "axis") not in last:
            return False
        first, *others = joined.input
        column = self._made_by("Unsqueeze", first)
        if column is None or not any(axis in last for axis in self._new_axes(column)):
            return False
        return (
            self._lengths.of_axis(data, 0) == "batch"
            and self._counts(first, "batch", through=("Expand", "Unsqueeze"))
            and self._sources.keys().isdisjoint(others)
        )

    def _by_offsets(self, visit: Visit) -> bool:
        """`data.flatten(0, 1)[number * width + arange(width)]`, where `width` is data's axis 1."""
        flat = self._made_by("Flatten", visit.node.input[0])
        if flat is None or attribute(flat, "axis") != 2:
            return False
        width = self._lengths.of_axis(flat.input[0], 1)
        return self._lengths.of_axis(flat.input[0], 0) == "batch" and any(
            self._counts(numbers, "batch")
            and self._lengths.held_by(factor) == [width]
            and self._counts(offsets, width)
            for starts, offsets in self._operands("Add", visit.node.input[1])
            for numbers, factor in self._operands("Mul", starts)
        )

    def _counts(self, tensor: str, limit: Length, through: Iterable[str] = ("Unsqueeze",)) -> bool:
        """Whether it is `arange(limit)`, with axes added."""
        while (node := self._makers.get(tensor)) is not None and node.op_type in through:
            tensor = node.input[0]
        if node is None or node.op_type != "Range":
            return False
        return [self._lengths.held_by(name) for name in node.input] == [[0], [limit], [1]]

    def _made_by(self, operator: str, tensor: str) -> onnx.NodeProto | None:
        node = self._makers.get(tensor)
        return node if node is not None and node.op_type == operator else None

    def _operands(self, operator: str, tensor: str) -> Iterator[tuple[str, str]]:
        """In either order."""
        if (node := self._made_by(operator, tensor)) is not None:
            left, right = node.input
            yield from ((left, right), (right, left))

    def _new_axes(self, unsqueeze: onnx.NodeProto) -> list[Length]:
        return attribute(unsqueeze, "axes") or self._lengths.held_by(unsqueeze.input[-1]) or []
