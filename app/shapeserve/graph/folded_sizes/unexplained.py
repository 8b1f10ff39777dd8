"""Suspect a constant that has no ordinary explanation, since any formula may have been folded."""

import math
import re
from collections.abc import Iterator

import numpy as np

from shapeserve.graph.folded_sizes.by_value import PIXEL_SCALES, constants_of, numbers_in
from shapeserve.graph.folded_sizes.comparison import Comparison
from shapeserve.graph.symbolic import Step, Tensor
from shapeserve.tensors.dtypes import Array

# A parameter or a buffer is the same at every size. Exporters keep its name, such as `fc.gain`.
_PARAMETER = re.compile(
    r"(?!.*const)((\w+\.)+[a-z]\w*|(.*[_/])?(weight|bias|gamma|beta|ReadVariableOp(/\w+)?)(:\d+)?)",
    re.IGNORECASE,
)
_KNOWN = (
    *(2**0.5, math.sqrt(2 / math.pi), 0.044715, 0.044715 * math.sqrt(2 / math.pi)),  # GELU
    *(1.6732632, 1.0507010, 1.7580993),  # SELU
    *(math.pi, math.tau, math.pi / 2, math.pi / 180, 180, 360, math.sqrt(math.tau)),
    *(math.e, math.log(2), math.log(10), 10 / math.log(10), 20 / math.log(10), math.log(100)),
    *(*PIXEL_SCALES, 32767, 65535),
)
_EPSILON, _MASK, _LARGEST_HALF = 1e-4, 1e4, 65504
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def unexplained_value(traces: Comparison, step: Step) -> str | None:
    if _is_learnt(traces, step):
        return None
    for value, scales in _floats(traces, step):
        numbers = numbers_in(value) - {0, 1}
        # A size gives one number. With more than there are sizes, it has one for each channel.
        if len(numbers) > max(2, traces.resized_axes):
            continue
        for number in sorted(numbers):
            if not _is_ordinary(traces, number, is_half=value.dtype.itemsize < 4, scales=scales):
                return f"has the constant {number:.6g}, which may come from a formula of a size"
    return None


def _floats(traces: Comparison, step: Step) -> Iterator[tuple[Array, bool]]:
    """Integers count only as factors, since others are mostly token ids."""
    found = list(constants_of(traces, step))
    if step.node.op == "Pow":
        found += [(t.value, False) for t in step.inputs if t and traces.is_constant(t)]
    if any(value is None for value, _ in found):  # computed by a node that is not evaluated
        small = (t for t in step.inputs if t and t.value is None and t.shape in ((), (1,)))
        found += [(leaf.value, True) for t in small for _, leaf in traces.sources(t)]
    return ((v, scales) for v, scales in found if v is not None and (scales or v.dtype.kind != "i"))


def _is_learnt(traces: Comparison, step: Step) -> bool:
    """Whether its constant is a named parameter, a layer's bias or a quantised weight's scale."""
    if step.node.captured or step.node.op in _LAYERS:  # these have constants besides their weights
        return False
    constants: list[Tensor] = []
    before = set()
    for name, tensor in zip(step.node.inputs, step.inputs, strict=True):
        if tensor and traces.is_constant(tensor):
            constants.append(tensor)
            if any(_PARAMETER.fullmatch(source) for source, _ in traces.sources(tensor, name)):
                return True
        elif (made := traces.producers.get(tensor)) and (
            made.node.op not in _LAYERS or any(map(traces.is_constant, made.inputs[:2]))
        ):
            before.add(made.node.op)
    is_bias = step.node.op == "Add" and any(tensor.shape for tensor in constants)
    return "DynamicQuantizeLinear" in before or (is_bias and not before.isdisjoint(_LAYERS))


def _is_ordinary(traces: Comparison, number: float, *, is_half: bool, scales: bool) -> bool:
    is_extreme = not math.isfinite(number) or number > 1e30 or number == _LARGEST_HALF
    if is_extreme or (not scales and not _EPSILON < number < _MASK):
        return True
    rounding = 6e-4 if is_half else 2e-7
    roots = [size**power for size in traces.kept_sizes for power in (1, 0.5, 0.25)]
    for known, tolerance in (_KNOWN, max(rounding, 2e-5)), (roots, 2 * rounding):
        if any(np.isclose(n, known, rtol=tolerance, atol=0).any() for n in (number, 1 / number)):
            return True

    def has_digits(n: float, digits: int) -> bool:
        return math.isclose(n, float(f"{n:.{digits}g}"), rel_tol=rounding)

    if has_digits(number, 1) or has_digits(1 / number, 1):
        return True
    # Sizes are whole, so a whole number or half of one is ordinary only as a power of two.
    large = max(number, 1 / number)
    if large > 4 and math.isclose(2 * large, round(2 * large), rel_tol=rounding):
        return math.log2(round(2 * large)).is_integer() or (number < 1 and has_digits(number, 2))
    digits = 2 if is_half else 4
    return has_digits(number, digits) or has_digits(1 / number, digits - 1)
