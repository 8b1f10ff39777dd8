"""The values that pass between MindIR nodes: tensors, plain constants, and tuples of either."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from onnx import TensorProto, helper

from shapeserve.errors import InvalidModel
from shapeserve.protos import Message
from shapeserve.tensors.dtypes import Array

MAX_RANK = 32
INTEGERS = (
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32),
)  # those that an int64 holds
# The engine has few kernels for these types, so they are computed in a wider one.
WIDER: dict[int, int] = {
    **dict.fromkeys((TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8), TensorProto.INT32),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), TensorProto.INT32),
    TensorProto.BFLOAT16: TensorProto.FLOAT,
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in the ONNX graph. MindIR's run-time scalars are tensors of rank 0."""

    name: str
    dtype: int = TensorProto.UNDEFINED
    shape: tuple[int, ...] | None = None  # as exported: -1 is dynamic, None an unknown rank
    array: Array | None = None  # a constant's elements; never a weight's, as those can be updated
    fill: float | None = None  # the value of all elements, if known to be the same

    @property
    def dims(self) -> tuple[int, ...]:
        if self.shape is None:
            raise Unsupported("on a tensor of unknown rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)


@dataclass(frozen=True, eq=False)
class Function:
    """A subgraph, with the leading arguments that were bound to it."""

    graph: Message
    raises: bool
    bound: tuple["Value", ...] = ()


@dataclass(frozen=True, eq=False)
class SizeTest:
    """A condition on dynamic dims. It may guard a `raise`, but not choose between two results."""

    holds: Tensor


Value: TypeAlias = "Tensor | Function | SizeTest | float | str | tuple[Value, ...] | None"


class Unsupported(Exception):
    """A valid use of an operator that is not converted. The text follows the operator's name."""


def damaged(problem: str) -> InvalidModel:
    return InvalidModel(f"the MindIR file is damaged or cut short: {problem}")


def as_array(value: object, dtype: int) -> Array:
    """Converts as MindSpore does: a mask value of -1e9 becomes -inf in float16."""
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(dtype))
