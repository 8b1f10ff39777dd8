"""Follow the batch axis from the inputs to the outputs, node by node."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper, inliner

from shapeserve.engine import Engine
from shapeserve.graph.rows.facts import BATCHES, Observation, Rows, RowsMayMix, Visit
from shapeserve.graph.rows.lengths import Lengths
from shapeserve.graph.rows.numbering import Numbering
from shapeserve.graph.rows.rules import ARGUMENTS, RANDOM, REGROUPING, Rule, rule_of
from shapeserve.graph.rows.sizes import SIZE_OPERATORS, grows_with_batch, holds_batch_size
from shapeserve.graph.rows.text import join_tokenizers
from shapeserve.graph.traverse import (
    STANDARD_DOMAINS,
    describe,
    in_dependency_order,
    integer_constants,
    require_standard_opset,
    subgraphs,
)
from shapeserve.tensors.signature import Feeds

_MEASURING = ("Shape", "Size")
_SHAPE_OF = "shapeserve/shape of "
_VALUE_OF = "shapeserve/value of "


class RowWalk:
    """Takes over `model`. Both steps raise `RowsMayMix` with the first reason they find."""

    def __init__(
        self, model: onnx.ModelProto, data_dir: Path | None, inputs: Collection[str]
    ) -> None:
        """Refuse what needs no run to refuse, then load a copy that reports on its tensors."""
        if model.functions:
            model = inliner.inline_local_functions(model)
        self._opset = require_standard_opset(model)
        self._inputs = inputs
        self._outputs = [output.name for output in model.graph.output]
        nodes = join_tokenizers(in_dependency_order(model.graph), self._outputs)
        self._nodes = [_without_tensors(node) for node in nodes]
        self._constants = integer_constants(model.graph)
        watched = _watched_tensors(self._nodes, inputs)
        for operator, prefix, names in zip(
            ("Shape", "Identity"), (_SHAPE_OF, _VALUE_OF), watched, strict=True
        ):
            for name in sorted(names):
                model.graph.node.append(helper.make_node(operator, [name], [prefix + name]))
                model.graph.output.add(name=prefix + name)
        self._engine = Engine(model, data_dir=data_dir, optimise="none")

    def prove(self, make_feeds: Callable[[int], Feeds]) -> None:
        small, large = (self._observe(make_feeds(batch)) for batch in BATCHES)
        rows = dict.fromkeys(self._inputs, Rows(axis=0, step=1))
        sized: set[str] = set()
        lengths = Lengths(self._inputs, self._constants)
        numbering = Numbering(self._nodes, lengths)
        for node in self._nodes:
            placed = {}
            visit = Visit(
                node,
                self._opset,
                {at: rows[name] for at, name in enumerate(node.input) if name in rows},
                {at for at, name in enumerate(node.input) if name in sized},
                small,
            )
            if node.op_type == "Dropout" and any(visit.argument(2, "training_mode", [])):
                raise visit.refuse("draws random numbers")
            if node.op_type in _MEASURING:
                if visit.rows and grows_with_batch(visit, large):
                    sized.update(node.output)
            elif visit.rows or visit.sized:
                rule = rule_of(node)
                if rule is None or not all(at in rule.size for at in visit.sized):
                    if holds_batch_size(visit, large):
                        sized.update(node.output)
                elif numbering.reads_own_rows(visit):  # then it is like a look-up in a table
                    visit = replace(visit, rows={1: visit.rows[1]})
                    placed = _follow_rows(visit, rule, large)
                else:
                    numbering.follow(visit)
                    placed = _follow_rows(visit, rule, large)
            rows.update(placed)
            lengths.follow(visit, placed)
        for name in self._outputs:
            numbering.check_output(name)
            if rows.get(name) != Rows(0, 1) or small.shapes[name][0] != BATCHES[0]:
                raise RowsMayMix(f"output {name!r} does not have one row for each input row")

    def _observe(self, feeds: Feeds) -> Observation:
        names = [output.name for output in self._engine.outputs[len(self._outputs) :]]
        shapes, values = {}, {}
        for name, result in zip(names, self._engine.run(feeds, names), strict=True):
            if name.startswith(_SHAPE_OF):
                shapes[name.removeprefix(_SHAPE_OF)] = tuple(result.tolist())
            else:
                values[name.removeprefix(_VALUE_OF)] = result
        return Observation(shapes, values)


def _without_tensors(node: onnx.NodeProto) -> onnx.NodeProto:
    """A copy to reason about, so that the model's weights can be let go."""
    if any(subgraphs(node)):
        raise RowsMayMix(f"{describe(node)} is control flow, which is not analysed")
    if node.op_type in RANDOM:
        raise RowsMayMix(f"{describe(node)} draws random numbers")
    copy = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
    if node.domain in STANDARD_DOMAINS:
        copy.attribute.extend(a for a in node.attribute if not a.HasField("t"))
    return copy


def _watched_tensors(
    nodes: list[onnx.NodeProto], inputs: Collection[str]
) -> tuple[set[str], set[str]]:
    """The tensors whose shapes, and those whose values, the walk will need."""
    data, shapes = set(inputs), set(inputs)
    measured: set[str] = set()
    values: set[str] = set()
    for node in nodes:
        outputs = [name for name in node.output if name]
        if node.op_type in _MEASURING:
            measured.update(outputs)
        elif not data.isdisjoint(node.input):
            if rule_of(node) is None:
                raise RowsMayMix(f"{describe(node)} is not known to keep rows apart")
            data.update(outputs)
            shapes.update(outputs)
        elif not measured.isdisjoint(node.input):
            measured.update(outputs)
            if node.op_type in SIZE_OPERATORS:
                values.update(node.input[1:] if node.op_type == "Gather" else node.input)
        arguments = ARGUMENTS.get(node.op_type, ())
        values.update(name for at, name in enumerate(node.input) if at in arguments)
    return shapes | measured, (values | measured) - data - {""}


def _follow_rows(visit: Visit, rule: Rule, large: Observation) -> dict[str, Rows]:
    if not all(at in rule.data for at in visit.rows):
        raise visit.refuse("takes a parameter from the rows' values")
    if visit.rows:
        rule.check(visit)
    return {name: _place_rows(visit, name, large) for name in visit.node.output if name}


def _place_rows(visit: Visit, output: str, large: Observation) -> Rows:
    small, big = visit.seen.shapes[output], large.shapes[output]
    grown = [axis for axis, sizes in enumerate(zip(small, big, strict=False)) if len({*sizes}) > 1]
    if len(small) != len(big) or len(grown) != 1:
        raise visit.refuse("combines the rows of a batch")
    [axis] = grown
    if small[axis] * BATCHES[1] != big[axis] * BATCHES[0]:
        raise visit.refuse("changes the batch axis")
    if not visit.rows:  # made from a constant and a shape: every row gets the same
        return Rows(axis, small[axis] // BATCHES[0])
    if (at := REGROUPING.get(visit.node.op_type, -1)) in visit.rows:
        return _regroup(visit, visit.rows[at], visit.shape(at), small, axis)
    layouts = {(visit.shape(at)[rows.axis], rows.step) for at, rows in visit.rows.items()}
    length, step = layouts.pop()
    if layouts or length != small[axis]:
        raise visit.refuse("changes the batch axis")
    return Rows(axis, step)


def _regroup(
    visit: Visit, rows: Rows, before: tuple[int, ...], after: tuple[int, ...], axis: int
) -> Rows:
    """A reshape keeps each element's flat position, and so the stride from row to row."""
    stride = rows.step * math.prod(before[rows.axis + 1 :])
    step, rest = divmod(stride, math.prod(after[axis + 1 :]) or 1)
    if rest or not step or after[axis] % (step * BATCHES[0]):
        raise visit.refuse("puts elements of different rows side by side")
    return Rows(axis, step)
