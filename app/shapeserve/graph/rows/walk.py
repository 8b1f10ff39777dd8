"""Track which axis holds the batch's rows, node by node from the inputs to the outputs.

The batch size is a symbol throughout, so a proof holds for every batch size, including one.
"""

from collections.abc import Iterable, Mapping

from shapeserve.graph.rows.numbering import RowNumbers
from shapeserve.graph.rows.rules import REGROUPING, RULES, NodeContext, Rows, RowsMayMix, RowsMix
from shapeserve.graph.symbolic import (
    BATCH,
    Size,
    Sizes,
    Step,
    Tensor,
    Tracer,
    Undecided,
    has_batch,
)
from shapeserve.graph.symbolic.sizes import divide, product
from shapeserve.graph.symbolic.tracer import bodies

RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_AS_DATA = "uses the batch size as data"


def prove_rows_independent(tracer: Tracer, shapes: Mapping[str, Sizes]) -> None:
    """As `find_row_axes`, for callers that need every output's rows on axis 0."""
    for name, axis in find_row_axes(tracer, shapes).items():
        if axis:
            raise _lacks_rows(name)


def find_row_axes(tracer: Tracer, shapes: Mapping[str, Sizes]) -> dict[str, int]:
    """Each output's batch axis. Raises `RowsMayMix` unless each row gets what it gets alone.

    A batched input has `BATCH` as one of its sizes. Other symbols stand for any size above zero.
    """
    trace = tracer.trace_shapes(shapes)
    tracker = _RowTracker(trace.inputs.values())
    for step in trace.steps[: -1 if trace.mismatch else None]:
        try:
            tracker.visit(step)
        except (Undecided, LookupError):
            raise RowsMayMix(f"{step.node} has shapes that may change with the batch") from None
    if trace.mismatch:
        raise RowsMayMix(str(trace.mismatch))
    return {name: tracker.output_axis(name, tensor) for name, tensor in trace.outputs.items()}


class _RowTracker:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self._rows: dict[Tensor | None, Rows] = {
            t: Rows(t.shape.index(BATCH), run=1) for t in inputs if t.shape and BATCH in t.shape
        }
        self._sized: set[Tensor | None] = set()  # tensors whose values hold the batch size
        self._padded: dict[Tensor | None, Step] = {}  # tensors that a Tokenizer padded
        self._row_numbers = RowNumbers()

    def visit(self, step: Step) -> None:
        op, inputs = step.node.op, step.inputs
        rows = {at: self._rows[tensor] for at, tensor in enumerate(inputs) if tensor in self._rows}
        ctx = NodeContext(step, rows)
        sized = {at for at, tensor in enumerate(inputs) if tensor in self._sized}
        if bodies(step.node):
            raise ctx.refuse("is control flow, which is not analysed")
        if op in RANDOM or (op == "Dropout" and any(step.argument(2, "training_mode", []))):
            raise ctx.refuse("draws random numbers")
        self._follow_padding(step)
        if op == "CastLike":  # its second input gives only a type
            ctx.rows.pop(1, None)
        is_arithmetic = not ctx.rows and all(t.value is not None for t in step.outputs)
        if op in ("Shape", "Size") or (sized and is_arithmetic):
            if ctx.rows or sized:
                self._sized.update(t for t in step.outputs if _holds_batch_size(t))
        elif not (ctx.rows or sized):
            self._row_numbers.follow(step, None)
        else:
            if (rule := RULES.get(op)) is None or not sized <= set(rule.size):
                raise ctx.refuse(_AS_DATA if sized else "is not known to keep rows apart")
            reads_own_rows = self._row_numbers.reads_own_rows(ctx)
            if reads_own_rows:  # then treat the data as a constant table
                del ctx.rows[0]
            if not all(at in rule.data for at in ctx.rows):
                raise ctx.refuse("takes a parameter from the rows' values")
            if ctx.rows:
                rule.check(ctx)
            for name, tensor in zip(step.node.outputs, step.outputs, strict=True):
                if name:
                    self._rows[tensor] = _place_rows(ctx, tensor)
            if not reads_own_rows:
                self._row_numbers.follow(step, self._rows.get(step.outputs[0]))

    def output_axis(self, name: str, tensor: Tensor) -> int:
        self._row_numbers.check_output(name, tensor)
        if tokenizer := self._padded.get(tensor):
            raise _padding_shows(tokenizer)
        rows = self._rows.get(tensor)
        if rows is None or rows.run != 1 or (tensor.shape or ())[rows.axis] != BATCH:
            raise _lacks_rows(name)
        return rows.axis

    def _follow_padding(self, step: Step) -> None:
        """Allow a Tokenizer's padding only into a TfIdfVectorizer that skips it (scikit-learn)."""
        op = step.node.op
        if op == "com.microsoft.Tokenizer":
            self._padded[step.outputs[0]] = step
        for tokenizer in [self._padded[t] for t in step.inputs if t in self._padded]:
            pad = tokenizer.attribute("pad_value").encode("latin-1")
            if op == "Identity" or (op == "Flatten" and step.attribute("axis", 1) == 1):
                self._padded[step.outputs[0]] = tokenizer
            elif op != "TfIdfVectorizer" or pad in step.attribute("pool_strings", ()):
                raise _padding_shows(tokenizer)


def _lacks_rows(output: str) -> RowsMayMix:
    return RowsMayMix(f"output {output!r} does not have one row for each input row")


def _padding_shows(tokenizer: Step) -> RowsMayMix:
    return RowsMayMix(f"{tokenizer.node} pads each row to the longest in the batch")


def _holds_batch_size(tensor: Tensor) -> bool:
    return tensor.value is None or any(map(has_batch, tensor.value.flat))


def _place_rows(ctx: NodeContext, output: Tensor) -> Rows:
    step, op = ctx.step, ctx.step.node.op
    if (shape := output.shape) is None:
        raise Undecided if ctx.rows else ctx.refuse(_AS_DATA)
    axes = [axis for axis, size in enumerate(shape) if has_batch(size)]
    if len(axes) != 1 or has_batch(each := divide(shape[axes[0]], BATCH)):
        raise ctx.mixes("combines the rows of a batch" if ctx.rows else _AS_DATA)
    [axis] = axes
    if not ctx.rows:  # made from a constant and a shape: every row gets the same
        if op in ("Expand", "Tile", "ConstantOfShape") or (op == "Range" and each == 1):
            return Rows(axis, each)
        raise ctx.mixes(_AS_DATA)
    if (at := REGROUPING.get(op, -1)) in ctx.rows:
        return _regroup(ctx, ctx.rows[at], step.shape(at), shape, axis)
    if op == "Tile":  # each repeat holds all the rows
        if axis != ctx.rows[0].axis:
            raise ctx.mixes("changes the batch axis")
        return ctx.rows[0]
    if len(layouts := {(step.shape(at)[r.axis], r.run) for at, r in ctx.rows.items()}) > 1:
        raise ctx.mixes("pairs elements of different rows")
    length, run = layouts.pop()
    if length != shape[axis]:
        raise ctx.mixes("changes the batch axis")
    return Rows(axis, run)


def _regroup(ctx: NodeContext, rows: Rows, before: Sizes, after: Sizes, axis: int) -> Rows:
    """Locate the rows after a reshape. In flat order, each group holds a block of every row."""
    groups = product(before[: rows.axis]) * divide(before[rows.axis], BATCH * rows.run)
    try:
        groups_in_axis: Size = divide(groups, product(after[:axis]))
        return Rows(axis, divide(after[axis], BATCH * groups_in_axis))
    except Undecided:
        raise RowsMix(f"{ctx.step.node} puts elements of different rows side by side") from None
