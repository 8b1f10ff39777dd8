"""Recognise a folded size by value: it equals a changed size, or a common function of one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shapeserve.graph.folded_sizes.comparison import Comparison
from shapeserve.graph.symbolic import Step
from shapeserve.graph.symbolic.shape_rules import BROADCASTING, UNARY
from shapeserve.graph.symbolic.tracer import Body, bodies

_POINTWISE = frozenset(f"{BROADCASTING} {UNARY}".split())
_SCALING = ("Div", "Mul")
# The inputs that may hold a count. Other inputs of these operators hold axes or weights.
_COUNTS = {
    **dict.fromkeys(set(BROADCASTING.split()) - {"Pow", "PRelu"}, (0, 1, 2)),
    **dict.fromkeys(("DFT", "OneHot", "ReverseSequence", "Tile", "TopK", "Trilu"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "Clip": (1, 2),
    "Loop": (0,),
}
# Checked only where shapes are unknown. Otherwise `by_use` is more precise for these.
_BOUNDS = {"Expand": (1,), "Gather": (1,), "Reshape": (1,), "Resize": (3,), "Slice": (1, 2)}
PIXEL_SCALES = (127, 127.5, 128, 255, 256)
_COMMON = (2**0.5, 1.5, 2, 3, 4, 5, 6, 10, 100)
_MAX_LISTED = 8  # a longer constant is a weight
_ACTIVATION_STEPS = 4


def suspicious_value(traces: Comparison, step: Step) -> str | None:
    op, sizes = step.node.op, sorted(traces.sizes_before(step))
    for value, scales in constants_of(traces, step):
        numbers = numbers_in(value) - {0}
        if op == "Div" and numbers == {1} and traces.grows_from_one:
            return "divides by 1, which was the size of a resized axis"
        if not (numbers := numbers - {1}):
            continue
        tolerance = 1e-3 if value.dtype.itemsize < 4 else 1e-5
        behind = {
            number: size
            for size in sizes
            for number in numbers
            for form in _forms(traces, step, size, number, scales)
            if math.isclose(number, form, rel_tol=tolerance)
        }
        # A box is scaled by [width, height, width, height], of which only the width may change.
        is_suspect = behind.keys() == numbers or (behind and _repeats_a_pair(value))
        if is_suspect and not _is_idiom(traces, step, numbers):
            number, size = behind.popitem()
            return f"has the constant {number:.6g}, which may come from the size {size}"
    return None


def numbers_in(value: Any) -> set[float]:
    """The distinct absolute values in a constant, or none if it has more than a few."""
    if value is None or value.dtype.kind in "bO":
        return set()
    numbers = set(np.abs(np.ravel(value).astype(float)).tolist())
    return numbers if len(numbers) <= _MAX_LISTED else set()


def _repeats_a_pair(value: Any) -> bool:
    elements = np.ravel(value).tolist()
    return len(elements) in (2, 4) and elements == elements[:2] * (len(elements) // 2)


def constants_of(traces: Comparison, step: Step) -> Iterator[tuple[Any, bool]]:
    """Yield the constants to check, each with whether it is a factor or a divisor."""
    op = step.node.op
    positions = _COUNTS.get(op) or (() if traces.knows_shapes(step) else _BOUNDS.get(op, ()))
    for at, tensor in enumerate(step.inputs):
        if at in positions and tensor and traces.is_constant(tensor):
            yield tensor.value, op in _SCALING
    if op.endswith(("Attention", "Gemm", "MatMul")):
        yield np.float32(step.attribute("alpha", step.attribute("scale", 1))), True
    for body in bodies(step.node):
        yield from _factors(body)
        captured = (t for t in step.inputs[len(step.node.inputs) :] if t and traces.is_constant(t))
        yield from ((t.value, True) for t in captured if t.dtype and t.dtype.kind == "f")


def _factors(body: Body) -> Iterator[tuple[Any, bool]]:
    for node in body.nodes:
        for name in node.inputs if node.op in _SCALING else ():
            if name in body.constants:
                yield body.constants[name].value, True
        for inner in bodies(node):
            yield from _factors(inner)


def _forms(traces: Comparison, step: Step, size: int, number: float, scales: bool) -> list[float]:
    """Values that an exporter may derive from `size`. Fewer count if `number` is a common one."""
    forms: list[float] = [size]
    is_common = np.isclose(max(number, 1 / number), _COMMON, rtol=1e-3).any()
    is_on_a_map = not traces.convolved.isdisjoint(step.inputs)
    # Otherwise small feature maps deep in a network would match every 2 and every 3.
    if (size in traces.input_sizes or size > 4) and not (is_common and is_on_a_map):
        forms += [size - 1]
        if scales:
            forms += [size**0.5, size**2, size / (size - 1), size / math.pi, size / math.tau]
            forms += [math.log(size), math.log(size) ** 0.5]
        if not is_common:
            forms += [size + 1, size / 2, size // 2, (size - 1) / 2, 2 * size, size**0.25]
    return [*forms, *(1 / form for form in forms if scales)]


def _is_idiom(traces: Comparison, step: Step, numbers: set[float]) -> bool:
    """Whether these are the constants of hard-swish, ReLU6, GELU, attention or pixel scaling."""

    def among(*known: float) -> bool:
        forms = [*known, *(1 / number for number in known)]
        return all(np.isclose(number, forms, rtol=1e-3).any() for number in numbers)

    near = _pointwise_neighbours(traces, step)
    ops = {other.node.op for other in near}
    offsets = (t.value for other in near if other.node.op == "Add" for t in other.inputs if t)
    is_shifted = any(numbers_in(value) in ({0.5}, {3}) for value in offsets)
    on_pixels = traces.convolved.isdisjoint(step.inputs)
    widths = _summed_widths(traces, step)
    return (
        among(*(width**power for width in widths for power in (0.5, 0.25)))
        or (among(6) and (step.node.op == "Clip" or (step.node.op == "Min" and "Relu" in ops)))
        or (among(2, 3, 6) and is_shifted and not ops.isdisjoint(("Clip", "Min")))
        or (among(2, 2**0.5) and not ops.isdisjoint(("Erf", "Tanh")))
        or (bool(traces.convolved) and among(*PIXEL_SCALES if on_pixels else [255]))
        or (among(127.5) and "Tanh" in ops)
    )


def _summed_widths(traces: Comparison, step: Step) -> list[int]:
    """The unchanged sizes that an adjacent MatMul sums over, such as an attention head's width."""
    beside = (*map(traces.producers.get, step.inputs), *traces.readers(step))
    lefts = [other.inputs[0] for other in beside if other and other.node.op == "MatMul"]
    return [
        width
        for left in lefts
        if left and left.shape and len(left.shape) - 1 not in traces.changed(left)
        if isinstance(width := left.shape[-1], int) and step.node.op in _SCALING
    ]


def _pointwise_neighbours(traces: Comparison, step: Step) -> set[Step]:
    near = {step}
    for _ in range(_ACTIVATION_STEPS):
        producers = (traces.producers.get(tensor) for other in near for tensor in other.inputs)
        readers = (reader for other in near for reader in traces.readers(other))
        near |= {other for other in (*producers, *readers) if other and other.node.op in _POINTWISE}
    return near
