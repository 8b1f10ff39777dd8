"""What the walk knows about a tensor, and about the node in front of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from shapeserve.graph.traverse import attribute, describe
from shapeserve.tensors.dtypes import Array

# Two primes, so that an axis grows in their ratio only if it holds the batch.
BATCHES = (3, 5)


class RowsMayMix(Exception):
    """The reason why rows were not shown to be independent."""


class Rows(NamedTuple):
    """Position `i` along `axis` belongs to row `(i // step) % batch`."""

    axis: int
    step: int


@dataclass(frozen=True)
class Observation:
    """One run: the shape of each tensor, and the values of those that hold no request data."""

    shapes: Mapping[str, tuple[int, ...]]
    values: Mapping[str, Array]


@dataclass(frozen=True)
class Visit:
    node: onnx.NodeProto
    opset: int
    rows: dict[int, Rows]  # by position, the inputs that hold rows
    sized: set[int]  # the positions of inputs that hold the batch size
    seen: Observation  # at the smaller batch

    def refuse(self, why: str) -> RowsMayMix:
        return RowsMayMix(f"{describe(self.node)} {why}")

    def attribute(self, name: str, default: object = None) -> Any:
        return attribute(self.node, name, default)

    def shape(self, position: int) -> tuple[int, ...]:
        return self.seen.shapes[self.node.input[position]]

    def argument(self, position: int, name: str, default: object = None) -> Any:
        """A constant that is an attribute in older opsets and an input in newer ones."""
        if position < len(self.node.input) and self.node.input[position]:
            return self.seen.values[self.node.input[position]].ravel().tolist()
        return self.attribute(name, default)
