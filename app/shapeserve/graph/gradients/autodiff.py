"""Add gradients to a graph that has a loss. No other module uses onnx-ad."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import onnx

from shapeserve.errors import InvalidModel, InvalidSettings, install_hint, listing
from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import add_initializer, prune
from shapeserve.graph.gradients.context import Fixed, NodeContext
from shapeserve.graph.gradients.convolution import widen_convolutions
from shapeserve.graph.gradients.parameters import reached_by_gradient
from shapeserve.graph.gradients.rules import RULES
from shapeserve.graph.traverse import all_nodes, describe, reads, written_sizes

_PREFIX = "shapeserve/gradient/"
_OURS = "shapeserve/rule"
_table_lock = threading.Lock()


class _NoGradient(Exception):
    """A gradient cannot pass a node."""

    def __init__(self, node: onnx.NodeProto, reason: str) -> None:
        super().__init__(f"{describe(node)} {reason}")
        self.node = node


def require_autodiff() -> Any:
    try:
        return import_module("onnx_ad")
    except ImportError as error:
        raise InvalidSettings(
            "training needs the 'train' extra, which is not installed",
            hint=install_hint("train"),
        ) from error


def differentiate(
    model: onnx.ModelProto, loss: str, weights: Sequence[str]
) -> tuple[onnx.ModelProto, list[str]]:
    """Return a model that also outputs the gradients of `loss` for `weights`, and their names.

    `weights` are graph inputs. A gradient has as many elements as its weight, but maybe another
    shape. Call `fix_sizes` first, so that the model's shapes are declared.
    """
    library = require_autodiff()
    try:
        with _our_rules(model):
            result = library.reverse(model, list(weights), [loss], prefix=_PREFIX, layout="onnx")
    except _NoGradient as error:
        # A node that onnx-ad added to expand an operator is not in our graph: then name all
        # weights.
        before = reached_by_gradient(model.graph, reads(error.node))
        raise _cannot_train([w for w in weights if w in before] or weights, str(error)) from error
    except Exception as error:  # it reports graphs that it cannot read in many ways
        raise _cannot_train(weights, str(error)) from error

    # onnx-ad puts seed directions on an extra last axis. A single constant seed folds away.
    graph = result.graph
    add_initializer(graph, graph.input.pop().name, np.ones(1, np.float32))
    gradients = graph.output[-len(weights) :]
    _skip_reshaping(graph, gradients)
    # onnx-ad fills in zeros where it sees no path, and such a weight would never move.
    zeros = {node.output[0] for node in graph.node if node.op_type == "ConstantOfShape"}
    if unreached := [w for w, g in zip(weights, gradients, strict=True) if g.name in zeros]:
        raise _cannot_train(unreached, "no gradient of the loss arrives there")
    # The engine runs even the nodes that no output needs, and the rules leave many.
    prune(graph, [value.name for value in graph.output])
    widen_convolutions(graph, _fixed_shapes(model.graph))
    return result, [value.name for value in gradients]


def _fixed_shapes(graph: onnx.GraphProto) -> dict[str, Fixed]:
    written = written_sizes((*graph.input, *graph.value_info, *graph.output))
    return {name: sizes for name, sizes in written.items() if min(sizes, default=0) > 0}


def _skip_reshaping(graph: onnx.GraphProto, gradients: Sequence[onnx.ValueInfoProto]) -> None:
    """Output each gradient from before its final reshapes, which would only copy it."""
    producers = {name: node for node in graph.node for name in node.output}
    taken = {value.name for value in graph.output}
    for value in gradients:
        value.type.tensor_type.ClearField("shape")
        while (node := producers[value.name]).op_type in ("Identity", "Reshape", "Unsqueeze") or (
            node.op_type == "Expand"
            and node.input[0].startswith(_OURS)  # ours are already full-size
        ):
            if node.input[0] in taken or node.input[0] not in producers:
                break
            value.name = node.input[0]
        taken.add(value.name)


def _cannot_train(weights: Sequence[str], reason: str) -> InvalidModel:
    return InvalidModel(
        f"cannot train {listing(weights)}: {reason}",
        hint="set `trainable` to weights that come later in the graph",
        weights=list(weights),
    )


@contextmanager
def _our_rules(model: onnx.ModelProto) -> Iterator[None]:
    """Install our rules in onnx-ad's process-wide table, and restore it afterwards."""
    table = import_module("onnx_ad.rules").REVERSE
    with _table_lock:
        theirs = dict(table)
        for operator in {node.op_type for node in all_nodes(model.graph)} | theirs.keys():
            table[operator] = partial(_apply, theirs.get(operator))
        try:
            yield
        finally:
            table.clear()
            table.update(theirs)


def _apply(
    theirs: Callable[..., Any] | None, context: Any, node: onnx.NodeProto, gradients: list[str]
) -> Any:
    if node.op_type in RULES:
        shapes = [context.shapes.static(name) for name in (node.output[0], *node.input) if name]
        if None not in shapes and (found := _apply_ours(context, node, gradients[0], shapes)):
            return found
    if theirs is None:
        raise _NoGradient(node, "has no gradient")
    try:
        return theirs(context, node, gradients)
    except require_autodiff().UnsupportedOperator as error:
        raise _NoGradient(node, f"has no gradient here ({error})") from error


def _apply_ours(
    context: Any, node: onnx.NodeProto, gradient: str, shapes: list[Fixed]
) -> list[str | None]:
    """Our rules do not use onnx-ad's extra last axis, so remove it and add it back."""
    b = Builder(context.b.name(_OURS))
    last = b.ints([-1])
    plain = b.op("Squeeze", context.full(gradient, node.output[0]), last)
    wanted = [context.asked_for(name) for name in node.input]
    found = RULES[node.op_type](b, NodeContext(node, shapes[1:], shapes[0], plain, wanted))
    found = [name and b.op("Unsqueeze", name, last) for name in found or ()]
    context.b.nodes.extend(b.nodes)
    return found
