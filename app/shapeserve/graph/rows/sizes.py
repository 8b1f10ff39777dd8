"""Arithmetic on the batch size, which exporters use to build the shapes of reshapes and masks.

Each element of such a tensor must be a constant or a multiple of the batch size, for every batch.
Two runs can show that only if the operators are linear, so `min(batch, 8)` is refused by name.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from shapeserve.graph.rows.facts import BATCHES, Observation, Visit
from shapeserve.tensors.dtypes import Array

_WIDE_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE)
_AS_DATA = "uses the batch size as data"


def holds_batch_size(visit: Visit, large: Observation) -> bool:
    """Whether the results of this node, which reads the batch size, still depend on it."""
    inputs = [(visit.seen.values.get(name), large.values.get(name)) for name in visit.node.input]
    is_linear = _LINEAR.get(visit.node.op_type)
    if visit.rows or is_linear is None or not is_linear(visit, inputs):
        raise visit.refuse(_AS_DATA)
    return grows_with_batch(visit, large)


def grows_with_batch(visit: Visit, large: Observation) -> bool:
    grows = False
    for name in visit.node.output:
        small, big = visit.seen.values[name], large.values[name]
        if small.shape != big.shape:
            raise visit.refuse(_AS_DATA)
        moved = small != big
        if not np.array_equal(small[moved] * BATCHES[1], big[moved] * BATCHES[0]):
            raise visit.refuse(_AS_DATA)
        grows |= bool(moved.any())
    return grows


_Pairs = list[tuple[Array | None, Array | None]]


def _moves_first_input(visit: Visit, inputs: _Pairs) -> bool:
    return visit.sized == {0}


def _divides_exactly(visit: Visit, inputs: _Pairs) -> bool:
    (small, big), (divisor, big_divisor) = inputs
    if small is None or divisor is None or not divisor.all():
        return False
    if 1 in visit.sized:  # the batch size must cancel, as in `batch * length / batch`
        return small.dtype.kind == "i" and bool(((small != big) & (divisor != big_divisor)).all())
    return bool(((small == big) | (small % (divisor * BATCHES[0]) == 0)).all())


def _never_equal(visit: Visit, inputs: _Pairs) -> bool:
    """PyTorch's `expand` compares a shape with -1, which no batch size can be."""
    if len(visit.sized) != 1:
        return False
    [at] = visit.sized
    (small, big), (other, _) = inputs[at], inputs[1 - at]
    if small is None or other is None:
        return False
    return bool(((small == big) | ((small > 0) & (other <= 0))).all())


_LINEAR: dict[str, Callable[[Visit, _Pairs], bool]] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _moves_first_input),
    **dict.fromkeys(("Gather", "ReduceProd", "Slice", "Split"), _moves_first_input),
    **dict.fromkeys(("Add", "Concat", "Mul", "Sub"), lambda visit, inputs: True),
    "Cast": lambda visit, inputs: visit.attribute("to") in _WIDE_TYPES,
    "Div": _divides_exactly,
    "Equal": _never_equal,
    "Where": lambda visit, inputs: 0 not in visit.sized,
}
SIZE_OPERATORS = frozenset(_LINEAR)
