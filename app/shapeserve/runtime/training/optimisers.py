"""Turn gradients into changes of the weights, in place. The formulas are PyTorch's."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from shapeserve.runtime.training.config import TrainCfg
from shapeserve.tensors.dtypes import Array


class Optimiser(Protocol):
    def update(self, gradients: Sequence[Array], rate: float) -> None:
        """Take one step. The gradients serve as scratch space."""


class Sgd:
    def __init__(self, weights: Sequence[Array], momentum: float) -> None:
        self._weights = weights
        self._momentum = momentum
        self._velocities = _zeros(weights) if momentum else []

    def update(self, gradients: Sequence[Array], rate: float) -> None:
        for index, (weight, gradient) in enumerate(zip(self._weights, gradients, strict=True)):
            direction = gradient
            if self._momentum:
                direction = self._velocities[index]
                direction *= self._momentum
                direction += gradient
            weight -= np.multiply(direction, rate, out=gradient)


class Adam:
    def __init__(
        self, weights: Sequence[Array], betas: tuple[float, float], epsilon: float
    ) -> None:
        self._state = list(zip(weights, _zeros(weights), _zeros(weights), strict=True))
        self._betas = betas
        self._epsilon = epsilon
        self._steps = 0

    def update(self, gradients: Sequence[Array], rate: float) -> None:
        self._steps += 1
        first, second = self._betas
        # The two averages are kept as plain sums, and these scalars hold every correction.
        mean_scale = (1 - first) / (1 - first**self._steps)
        root_scale = math.sqrt((1 - second) / (1 - second**self._steps))
        for (weight, total, squares), scratch in zip(self._state, gradients, strict=True):
            total *= first
            total += scratch
            squares *= second
            squares += np.square(scratch, out=scratch)
            np.sqrt(squares, out=scratch)
            scratch += self._epsilon / root_scale
            np.divide(total, scratch, out=scratch)
            scratch *= rate * mean_scale / root_scale
            weight -= scratch


def make_optimiser(weights: Sequence[Array], config: TrainCfg) -> Optimiser:
    if config.optimizer == "adam":
        return Adam(weights, config.betas, config.epsilon)
    return Sgd(weights, config.momentum)


def _zeros(weights: Sequence[Array]) -> list[Array]:
    # Unlike zeros_like, this takes no memory until the first step.
    return [np.zeros(weight.shape, weight.dtype) for weight in weights]
