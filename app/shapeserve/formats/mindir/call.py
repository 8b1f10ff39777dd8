"""The interface for converters: read one MindIR node's arguments, and emit ONNX nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from shapeserve.formats.integers import Integers
from shapeserve.formats.mindir import reader, refusals
from shapeserve.formats.mindir.builder import GraphBuilder
from shapeserve.formats.mindir.values import SizeTest, Tensor, Unsupported, Value, as_array
from shapeserve.protos import Message

# A list becomes an int64 constant, and None an omitted input.
Operand: TypeAlias = Tensor | list[int] | None

_MAX_LIST = 4096
_CHANNELS_FIRST = (None, 0, 14, "NCHW", "NCDHW")


class Call:
    """One MindIR node. A bad argument raises TypeError or ValueError, reported as file damage."""

    def __init__(
        self,
        graph: GraphBuilder,
        inputs: Sequence[Value],
        parameters: Sequence[str],
        attributes: Mapping[str, Message],
        declared: Value,
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.declared = declared
        self._given = dict(zip(parameters, inputs, strict=False))
        self._attributes = attributes

    @property
    def x(self) -> Tensor:
        """The first input."""
        return self.to_tensor(self.inputs[0])

    @property
    def result(self) -> Tensor:
        """The declared type of the result, or of the first of several."""
        first = self.declared[0] if isinstance(self.declared, tuple) else self.declared
        if not isinstance(first, Tensor):
            raise TypeError("its result has no type")
        return first

    def get(self, name: str, default: Value = None) -> Value:
        """Look in the inputs, then the attributes: MindSpore releases differ on which they use."""
        value = self._given.get(name)
        if name not in self._given and name in self._attributes:
            value = reader.constant(self._attributes[name], self.graph.constant)
        return default if value is None else value

    def tensor(self, name: str, dtype: int | None = None) -> Tensor:
        return self.to_tensor(self.get(name), dtype)

    def optional(self, name: str, dtype: int | None = None) -> Tensor | None:
        return None if self.get(name) is None else self.tensor(name, dtype)

    def tensors(self, name: str, dtype: int) -> list[Tensor]:
        items = self.get(name)
        if not isinstance(items, tuple) or not items:
            raise TypeError(f"{name} is not a tuple of tensors")
        return [self.to_tensor(item, dtype) for item in items]

    def number(self, name: str, default: float | None = None) -> float:
        [number] = _numbers(name, self.get(name, default))
        return float(number)

    def integers(self, name: str, default: Value = None) -> list[int]:
        return [int(number) for number in _numbers(name, self.get(name, default))]

    def integer(self, name: str, default: int | None = None) -> int:
        [number] = self.integers(name, default)
        return number

    def flag(self, name: str) -> bool:
        return bool(self.integer(name, 0))

    def choice(self, name: str, codes: Sequence[str], default: str | None = None) -> str:
        """An enum, given as text of either case (attribute) or an index into `codes` (input)."""
        value = self.get(name, default)
        found = dict(enumerate(codes)).get(value) if isinstance(value, int) else value
        if not isinstance(found, str) or found.lower() not in codes:
            raise Unsupported(f"with a {name} other than {' or '.join(codes)}")
        return found.lower()

    def require_channels_first(self) -> None:
        if self.get("format") not in _CHANNELS_FIRST:
            raise Unsupported("with channels last")

    def emit(self, operator: str, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.emit_several(operator, 1, *inputs, **attributes)[0]

    def emit_several(
        self, operator: str, outputs: int, *inputs: Operand, **attributes: Any
    ) -> tuple[Tensor, ...]:
        tensors = [
            self.graph.constant(np.array(item, np.int64)) if isinstance(item, list) else item
            for item in inputs
        ]
        return self.graph.node(operator, tensors, outputs, **attributes)

    @property
    def exact(self) -> Integers[Tensor]:
        def op(operator: str, *terms: Tensor | int) -> Tensor:
            int64 = TensorProto.INT64
            tensors = (self.scalar(t, int64) if isinstance(t, int) else t for t in terms)
            return self.emit(operator, *tensors)

        return Integers(op, self.graph.require_zero)

    def scalar(self, number: float, dtype: int | None = None) -> Tensor:
        """A scalar constant, of the result's dtype by default."""
        return self.graph.constant(as_array(number, dtype or self.result.dtype))

    def to_tensor(self, value: Value, dtype: int | None = None) -> Tensor:
        if isinstance(value, int | float):
            natural = helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
            return self.scalar(value, dtype or natural)
        if isinstance(value, SizeTest):
            raise refusals.control_flow()
        if not isinstance(value, Tensor):
            raise TypeError("a tensor is missing")
        if dtype is None or dtype == value.dtype:
            return value
        if value.fill is not None and value.shape == ():
            return self.scalar(value.fill, dtype)
        return Tensor(self.emit("Cast", value, to=dtype).name, dtype, value.shape)

    def vector(self, value: Value) -> Tensor | list[int]:
        """A shape or a list of indices, whose elements may be known only at run time."""
        if is_constant(value):
            return [int(number) for number in _numbers("a shape", value)]
        if isinstance(value, Tensor):
            numbers = self.to_tensor(value, TensorProto.INT64)
            return self.emit("Unsqueeze", numbers, [0]) if value.shape == () else numbers
        if not isinstance(value, tuple) or any(isinstance(item, tuple) for item in value):
            raise TypeError("a shape is not a list of numbers")
        return self.emit("Concat", *map(self.vector, value), axis=0)


class Operator(NamedTuple):
    convert: Callable[[Call], Value]
    parameters: str = "x"  # the names of its inputs, in the order of the newest release
    keeps_fill: bool = False  # whether it only moves the elements of its first input


def each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


def is_constant(value: Value) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(
        item.array is not None if isinstance(item, Tensor) else isinstance(item, int | float)
        for item in items
    )


def _numbers(name: str, value: Value) -> list[float]:
    """Flatten a constant: a number, a tuple, a tuple of tuples or a tensor."""
    numbers: list[float] = []
    for row in value if isinstance(value, tuple) else (value,):
        for item in row if isinstance(row, tuple) else (row,):
            if isinstance(item, int | float):
                numbers.append(item)
            elif not isinstance(item, Tensor):
                raise TypeError(f"{name} is missing, or not numeric")
            elif item.array is None:
                raise Unsupported(f"with {name} computed at run time")
            else:
                numbers += item.array.flat[: _MAX_LIST + 1].tolist()
            if len(numbers) > _MAX_LIST:
                raise ValueError(f"{name} is too long")
    return numbers
