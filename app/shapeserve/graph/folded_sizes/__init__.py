"""Find a constant that an exporter may have folded from an input size.

An exporter that is given fixed shapes turns `x.shape[1]` into a number. The graph may still run at
another size, and then gives wrong values. Nothing marks such a number, so it is recognised by its
use and its value, comparing a trace at the exported shapes with one at the new shapes.
"""

from typing import NamedTuple

from shapeserve.graph.folded_sizes.by_use import suspicious_use
from shapeserve.graph.folded_sizes.by_value import numbers_in, suspicious_value
from shapeserve.graph.folded_sizes.comparison import Comparison
from shapeserve.graph.folded_sizes.unexplained import unexplained_value
from shapeserve.graph.symbolic import Node, Trace


class FoldedSize(NamedTuple):
    node: Node
    why: str


def find_folded_size(old: Trace, new: Trace, *, by_use: bool = True) -> FoldedSize | None:
    """Both are traces of one graph, with every input size known."""
    traces = Comparison(old, new)
    for step in old.steps:
        is_shape_arithmetic = step.outputs and step.outputs[0].value is not None
        if is_shape_arithmetic or all(map(traces.is_constant, filter(None, step.inputs))):
            continue
        why = (by_use and suspicious_use(traces, step)) or suspicious_value(traces, step)
        if why := why or unexplained_value(traces, step):
            return FoldedSize(step.node, why)
    for name, tensor in old.outputs.items():
        if traces.is_constant(tensor) and numbers_in(tensor.value) & traces.input_sizes:
            node = Node("Constant", name, (), (name,), {})
            return FoldedSize(node, "is an output, and equals a size that changes")
    return None
