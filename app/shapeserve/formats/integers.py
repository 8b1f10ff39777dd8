"""Integer powers, sums, means and products. The engine computes them in doubles, which round.

Each works on int64, and wraps around as NumPy does, so the result may be cast to a narrower type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Generic, TypeVar

from shapeserve.tensors.dtypes import Array

_T = TypeVar("_T")  # a format's tensor in the graph

_PIECE = 2**21  # doubles add up 2**32 numbers of this size exactly
_EXACT = 2**53


@dataclass(frozen=True)
class Integers(Generic[_T]):
    op: Callable[..., _T]  # adds a node on tensors and Python integers
    require_zero: Callable[[_T, str], _T]  # gives zeros, or fails the run with that message

    def power(self, base: _T, exponent: _T, bits: int) -> _T:
        """By squaring, for each of the exponent's `bits`."""
        op = self.op
        # A negative exponent leaves only 1 and -1, and divides by zero if the base is 0.
        is_negative = op("Neg", op("Min", op("Sign", exponent), 0))
        result = op("Abs", op("Div", 1, self._either(is_negative, base)))
        rest, square = op("Abs", exponent), base
        for bit in range(bits):
            square = op("Mul", square, square) if bit else base
            rest, is_set = self._divide(rest, 2)
            result = op("Mul", result, self._either(is_set, square))
        return result

    def reduce(self, operator: str, x: _T, apply: Callable[[str, _T], _T]) -> _T:
        """A sum, a mean or a product. `apply` adds a reduction along the wanted axes."""
        add_up = partial(apply, "ReduceSum")
        if operator == "ReduceSum":
            return reduce(self._append, map(add_up, self._pieces(x)))
        if operator == "ReduceMean":
            return self._mean(x, add_up)
        # In doubles, a zero does not undo an earlier overflow.
        has_no_zero = self.op("Abs", apply("ReduceProd", self.op("Sign", x)))
        result = self.op("Mul", apply("ReduceProd", x), has_no_zero)
        excess = self.op("Abs", self.op("Div", result, _EXACT))
        message = "an integer product reaches 2^53, past which it is not exact; use a float type"
        return self.op("Add", result, self.require_zero(excess, message))

    def _mean(self, x: _T, add_up: Callable[[_T], _T]) -> _T:
        """By long division, since the sum may not fit. It is truncated toward zero."""
        op = self.op
        count = add_up(op("Add", op("Mul", x, 0), 1))
        first, *later = map(add_up, self._pieces(x))
        mean, rest = self._divide(first, count)
        for total in later:
            digit, rest = self._divide(self._append(rest, total), count)
            mean = self._append(mean, digit)
        # A rest of the other sign means that the true mean is nearer to zero.
        is_opposed = op("Neg", op("Min", op("Mul", op("Sign", mean), op("Sign", rest)), 0))
        return op("Sub", mean, op("Mul", is_opposed, op("Sign", mean)))

    def _pieces(self, x: _T) -> tuple[_T, _T, _T]:
        rest, low = self._divide(x, _PIECE)
        return *self._divide(rest, _PIECE), low

    def _append(self, high: _T, low: _T) -> _T:
        return self.op("Add", self.op("Mul", high, _PIECE), low)

    def _divide(self, a: _T, b: _T | int) -> tuple[_T, _T]:
        quotient = self.op("Div", a, b)
        return quotient, self.op("Sub", a, self.op("Mul", quotient, b))

    def _either(self, flag: _T, value: _T) -> _T:
        """`value` where the flag is 1, and 1 where it is 0."""
        return self.op("Add", self.op("Mul", flag, self.op("Sub", value, 1)), 1)


def exponent_bits(constant: Array | None, item_bytes: int) -> int:
    largest = 256**item_bytes - 1
    if constant is not None:
        largest = max((abs(int(number)) for number in constant.flat), default=0)
    return min(max(largest.bit_length(), 1), 63)
