"""Predict a run's largest tensors from its inputs, so that one past a limit never starts."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from shapeserve.errors import TooLarge
from shapeserve.graph.symbolic import Step, Tensor, Trace
from shapeserve.host import TimeShare
from shapeserve.runtime.program import Program
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors

_MAX_SHAPE_ELEMENTS = 8  # an input with more is data, and not a shape, a count or a scale
_REMEMBERED = 8
_MAX_ELEMENT_BYTES = 4  # types are not traced, and ids of 8 bytes look up floats
_ONE_BYTE = (
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "IsInf",
    "IsNaN",
    "Less",
    "LessOrEqual",
    "QuantizeLinear",
    "DynamicQuantizeLinear",
)

_tracing = TimeShare(0.05, burst_seconds=3)

Extents = dict[str, tuple[float, ...]]


class Footprint:
    """It may miss a run, for lack of time or of a shape rule, so it is not the only guard."""

    def __init__(self, program: Program, max_output_bytes: int, max_run_bytes: float) -> None:
        self._program, self._max_output_bytes = program, max_output_bytes
        self._max_run_bytes = max_run_bytes if program.engine.device.is_cpu else math.inf
        self._known: deque[tuple[Extents, float]] = deque(maxlen=_REMEMBERED)

    def check(self, feeds: Tensors, outputs: Sequence[str]) -> None:
        """Raises `TooLarge`."""
        if self._program.variant.edit.batched:  # the traced graph is the one for a single row
            return
        arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
        inputs = {name: self._traced(array) for name, array in arrays.items()}
        extents = {name: _extents(tensor) for name, tensor in inputs.items()}
        # Attention grows with the square of its input, and little else grows faster.
        for known, share in list(self._known):
            if _growth(known, extents) <= share**-0.5:
                return
        if _tracing.is_spent:
            return
        with _tracing.spending():
            trace = self._program.origin.tracer.trace(inputs)
        share = max(1e-12, *self._output_shares(trace, outputs), *self._inner_shares(trace, arrays))
        if trace.mismatch is None:
            self._known.appendleft((extents, share))

    def _traced(self, array: Array) -> Tensor:
        may_be_shape = array.size <= _MAX_SHAPE_ELEMENTS and array.dtype.kind in "iuf"
        if may_be_shape and not self._program.origin.cost_follows_shape:
            return Tensor(array.shape, np.array(array), array.dtype)
        return Tensor(array.shape)

    def _output_shares(self, trace: Trace, outputs: Sequence[str]) -> Iterator[float]:
        limit = self._max_output_bytes
        for name in filter(trace.outputs.__contains__, outputs):
            spec, tensor = self._program.signature.outputs[name], trace.outputs[name]
            if (size := _elements(tensor) * spec.dtype.element_bytes) > limit:
                raise TooLarge(
                    f"tensor {name!r} of shape {list(tensor.shape or ())} would be over the limit "
                    f"of {limit} bytes (--max-tensor-bytes)",
                    tensor=name,
                    limit=limit,
                )
            yield size / limit

    def _inner_shares(self, trace: Trace, arrays: dict[str, Array]) -> Iterator[float]:
        """What comes of the weights alone is worked out at load, or fused away."""
        limit = self._max_run_bytes
        widths: dict[Tensor | None, int] = {trace.inputs[n]: a.itemsize for n, a in arrays.items()}
        for step in trace.steps:
            given = [widths[tensor] for tensor in step.inputs if tensor in widths]
            for tensor in step.outputs if given else ():
                widths[tensor] = _element_bytes(step, given[0])
                if (size := _elements(tensor) * widths[tensor]) > limit:
                    raise TooLarge(
                        f"at these inputs, {step.node} would make a tensor of shape "
                        f"{list(tensor.shape or ())}, and a run may take {limit} bytes "
                        "(--max-run-bytes)",
                        hint="send smaller inputs, or fewer rows at once",
                        node=step.node.name,
                        limit=limit,
                    )
                yield size / limit


def _element_bytes(step: Step, of_input: int) -> int:
    if step.node.op == "Cast" and isinstance(step.attribute("to"), int):
        return tensor_dtype_to_np_dtype(step.attribute("to")).itemsize
    if step.node.op == "ConstantOfShape" and (value := step.attribute("value")) is not None:
        return int(value.itemsize)
    return 1 if step.node.op in _ONE_BYTE else min(of_input, _MAX_ELEMENT_BYTES)


def _elements(tensor: Tensor) -> int:
    """0 if it is not known."""
    sizes = [size if isinstance(size, int | np.integer) else 0 for size in tensor.shape or ()]
    return math.prod(map(int, sizes))


def _extents(tensor: Tensor) -> tuple[float, ...]:
    values = () if tensor.value is None else tensor.value.ravel().tolist()
    return tuple(max(1.0, abs(float(extent))) for extent in (*(tensor.shape or ()), *values))


def _growth(old: Extents, new: Extents) -> float:
    """How many times larger than before an input may be."""
    growth = 1.0
    for name, extents in new.items():
        if len(before := old.get(name, ())) != len(extents):
            return math.inf
        ratios = (max(1.0, now / was) for now, was in zip(extents, before, strict=True))
        growth = max(growth, math.prod(ratios))
    return growth
