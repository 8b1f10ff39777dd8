"""Formulas for the activations that the engine has no float64 kernel for."""

import math
from collections.abc import Callable

from onnx import TensorProto

from shapeserve.formats.mindir.call import Call
from shapeserve.formats.mindir.values import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ERF_LIMIT, _ERF_TERMS = 6, 100  # past 6, erf rounds to 1; at 6, later terms are below rounding


class Doubles:
    def __init__(self, call: Call) -> None:
        self._call = call

    def op(self, operator: str, *terms: Tensor | float) -> Tensor:
        tensors = (
            term if isinstance(term, Tensor) else self._call.scalar(term, TensorProto.DOUBLE)
            for term in terms
        )
        return self._call.emit(operator, *tensors)

    def erf(self, x: Tensor) -> Tensor:
        """2x exp(-x²) / √π times the sum of (2x²)ⁿ / (2n + 1)!!, whose terms do not cancel."""
        op, x = self.op, self.op("Clip", x, -_ERF_LIMIT, _ERF_LIMIT)
        square = op("Mul", x, x)
        # By the terms' ratios: the engine drops an Add of a constant that is 0 as a float32.
        total: Tensor | float = 1
        for n in range(_ERF_TERMS, 0, -1):
            total = op("Add", op("Mul", op("Div", square, n + 0.5), total), 1)
        bell = op("Mul", op("Exp", op("Neg", square)), 2 / math.sqrt(math.pi))
        return op("Clip", op("Mul", op("Mul", x, bell), total), -1, 1)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        op = self.op
        if approximate == "tanh":
            inner = op("Add", x, op("Mul", op("Pow", x, 3), 0.044715))
            step = op("Tanh", op("Mul", inner, math.sqrt(2 / math.pi)))
        else:
            step = self.erf(op("Div", x, math.sqrt(2)))
        return op("Mul", op("Mul", x, 0.5), op("Add", step, 1))

    def hard_sigmoid(self, x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
        return self.op("Clip", self.op("Add", self.op("Mul", x, alpha), beta), 0, 1)

    def softplus(self, x: Tensor) -> Tensor:
        op = self.op
        small = op("Exp", op("Neg", op("Abs", x)))
        rounded = op("Add", small, 1)
        lost = op("Div", op("Sub", small, op("Sub", rounded, 1)), rounded)  # there is no log1p
        return op("Add", op("Relu", x), op("Add", op("Log", rounded), lost))

    def elu(self, x: Tensor, alpha: float, width: float = 1) -> Tensor:
        op = self.op
        half = op("Tanh", op("Div", op("Min", x, 0), 2 * width))  # there is no expm1
        return op("Add", op("Relu", x), op("Div", op("Mul", half, 2 * alpha), op("Sub", 1, half)))

    def leaky_relu(self, x: Tensor, alpha: float) -> Tensor:
        return self.op("Add", self.op("Relu", x), self.op("Mul", self.op("Min", x, 0), alpha))


# By ONNX operator. Each takes a `Doubles`, then the operator's input and attributes.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda d, x, alpha: d.elu(x, alpha, width=alpha),
    "Elu": Doubles.elu,
    "Erf": Doubles.erf,
    "Gelu": Doubles.gelu,
    "HardSigmoid": Doubles.hard_sigmoid,
    "HardSwish": lambda d, x: d.op("Mul", x, d.hard_sigmoid(x)),
    "LeakyRelu": Doubles.leaky_relu,
    "Mish": lambda d, x: d.op("Mul", x, d.op("Tanh", d.softplus(x))),
    "Selu": lambda d, x: d.op("Mul", d.elu(x, _SELU_ALPHA), _SELU_SCALE),
    "Softplus": Doubles.softplus,
    "Softsign": lambda d, x: d.op("Div", x, d.op("Add", d.op("Abs", x), 1)),
}
