"""Turn a program's matrix products to int8, if that is shown to be close enough and faster."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from shapeserve.errors import InferenceFailed, InvalidSettings
from shapeserve.graph.int8 import Int8, Measured, find_products
from shapeserve.host import cpu_features, thread_clock
from shapeserve.runtime.program import Program, start_engine
from shapeserve.tensors.difference import Difference, compare_values
from shapeserve.tensors.signature import Tensors

_LEAST_SPEEDUP = 1.1
_TIMED_FEEDS, _TIMINGS = 3, 5
_REMEDY = "remove `precision` from the model's settings file"


def in_int8(program: Program, samples: Sequence[Tensors]) -> Program:
    """`samples` show how large each channel gets. Raises `InvalidSettings`."""
    if not program.engine.device.is_cpu:
        raise InvalidSettings("int8 is only for the CPU", hint=_REMEDY)
    file = program.graph()
    inputs = {product.weight: product.node.input[0] for product in find_products(file.model)}
    if not inputs:
        raise InvalidSettings(
            "int8 would be no faster: past its first layer, the model has no matrix product with "
            "float32 weights of 64 by 64 or more, or its opset is below 11",
            hint=_REMEDY,
        )
    names = sorted({*inputs.values()})
    own = {output.name for output in file.model.graph.output}
    file.model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in own)
    engine, peaks = start_engine(file, program.origin.context), dict.fromkeys(names, np.float32(0))
    for feeds in samples:
        for name, x in zip(names, engine.run(feeds, names), strict=True):
            peaks[name] = np.fmax(peaks[name], np.abs(x).reshape(-1, x.shape[-1]).max(0, initial=0))
    del engine, file
    by_weight = {weight: np.asarray(peaks[name]) for weight, name in inputs.items()}
    return replace(program, int8=Int8(by_weight, _weight_steps())).restarted()


def _weight_steps() -> int:
    """x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights can overflow."""
    return 63 if os.uname().machine == "x86_64" and "vnni" not in cpu_features() else 127


def require_gain(
    runs: Sequence[Callable[[int], Tensors]], count: int, samples: str, tolerance: float
) -> Measured:
    """`runs` answer the sample of a number below `count`, in float32 and in int8."""
    try:
        answers = [[run(at) for run in runs] for at in range(count)]
    except InferenceFailed as failure:
        raise InvalidSettings(
            f"int8 cannot be checked on {samples}: {failure}", hint=_REMEDY
        ) from None
    errors, total = [], Difference()
    for name in answers[0][0]:
        pairs = [(exact[name], rough[name]) for exact, rough in answers]
        found = sum((compare_values(a, b) for a, b in pairs), Difference())
        errors.append(found.relative_error)
        total += found
    if not (error := max(errors)) <= tolerance:
        raise InvalidSettings(
            f"in int8 its error on {samples} is {error:.3g}, and the tolerance is {tolerance:g}",
            hint=f"{_REMEDY}, or raise `precision_tolerance`",
        )
    if (speedup := _speedup(runs, count)) < _LEAST_SPEEDUP:
        raise InvalidSettings(f"int8 is no faster: {speedup:.2f} times as fast", hint=_REMEDY)
    return Measured(samples, error, total.least_cosine, total.top1_agreement, speedup)


def _speedup(runs: Sequence[Callable[[int], Tensors]], count: int) -> float:
    """The best of several times, in turn, by this thread's own clock."""
    clock = thread_clock()
    seconds = np.full((min(count, _TIMED_FEEDS), len(runs)), math.inf)
    for _, at, side in np.ndindex(_TIMINGS, *seconds.shape):
        started = clock()
        runs[side](at)
        seconds[at, side] = min(seconds[at, side], clock() - started)
    exact, rough = seconds.sum(0)
    return float(exact / rough)
