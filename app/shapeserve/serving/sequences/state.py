"""The tensors that a stateful model feeds back to itself, and a run that carries them."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from shapeserve.errors import (
    InvalidRequest,
    InvalidValue,
    MissingInput,
    ShapeMismatch,
    ShapeserveError,
    TooLarge,
    quote,
    wrong_shape,
)
from shapeserve.serving.config.state_settings import Control
from shapeserve.serving.servable import Cancel, Deliver, Outcome, RequestInfo, SequenceStep
from shapeserve.tensors.dtypes import STRING, Array, DType
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, Tensors

Size: TypeAlias = int | tuple[str, int]  # or that of a caller's input on this axis


def needs_sequence(model: str) -> InvalidRequest:
    return InvalidRequest(
        f"model {model!r} keeps state, so each request belongs to a sequence",
        hint='at /predict, add "sequence": {"id": "a", "start": true} and then only the id; or '
        "put sequence_id in the query or in Triton's parameters, "
        "or open the WebSocket at the model's /stream, as Client.stream does",
    )


def require_state_fits(size: int, max_state_bytes: int) -> None:
    if size > (most := max_state_bytes // 2):
        raise TooLarge(
            f"the sequence's state would take {size} bytes, and one may take {most} "
            "(half of --max-state-bytes)",
            limit=most,
        )


@dataclass(frozen=True)
class HiddenInput:
    name: str
    dtype: DType
    sizes: tuple[Size, ...]  # at the start of a sequence

    def shape(self, given: Tensors) -> list[int]:
        return [size if isinstance(size, int) else _size_of(given, *size) for size in self.sizes]

    def filled(self, value: object, given: Tensors) -> Array:
        return np.full(self.shape(given), value, self.dtype.numpy)


@dataclass(frozen=True)
class StateTensor(HiddenInput):
    output: str
    initial: object  # a value, or one row; None for the graph's own default


@dataclass(frozen=True)
class StateLayout:
    signature: Signature  # as callers see it
    whole: Signature
    tensors: tuple[StateTensor, ...]
    controls: tuple[tuple[HiddenInput, Control], ...]

    def feeds(self, given: Tensors, step: SequenceStep) -> Tensors:
        """The caller's, with the state and the controls."""
        if (state := step.before.get(step.place)) is None:
            state = {tensor.name: tensor.filled(tensor.initial, given) for tensor in self._filled}
        for name, axis, source, its_axis in self._followed:
            # A graph might broadcast the state, and then answer for rows that it has never seen.
            if (had := state[name].shape[axis]) != (got := _size_of(given, source, its_axis)):
                problem = f"expected {had}, as in the sequence's earlier steps, got {got}"
                raise wrong_shape(source, problem, had, got, axis=its_axis)
        feeds = given | state
        for hidden, control in self.controls:
            feeds[hidden.name] = hidden.filled(_control_value(hidden, control, step), given)
        self.whole.check(feeds)
        return feeds

    def made_bytes(self, given: Tensors, step: SequenceStep) -> int:
        """What `feeds` would allocate. An empty input can state any number of rows."""
        made = [hidden for hidden, _ in self.controls]
        made += () if step.place in step.before else self._filled
        return sum(math.prod(each.shape(given)) * each.dtype.element_bytes for each in made)

    def first_feeds(self, given: Tensors) -> Tensors:
        return self.feeds(given, SequenceStep("1", start=True, end=False))

    def why_unfit(self, tensor: StateTensor, array: Array) -> ShapeMismatch | None:
        """State that the model would not take back would fail every later step."""
        taken = self.whole.inputs[tensor.name].shape
        if Shape(taken.sizes).is_compatible_with(array.shape):
            return None
        return ShapeMismatch(
            f"these inputs give the state {tensor.output!r} the shape {[*array.shape]}, and "
            f"the model takes it back as {tensor.name!r} with the shape {taken}",
            hint=f"send one row at a time, or resize {tensor.name!r} too",
            tensor=tensor.name,
        )

    @cached_property
    def _filled(self) -> list[StateTensor]:
        return [tensor for tensor in self.tensors if tensor.initial is not None]

    @cached_property
    def _followed(self) -> list[tuple[str, int, str, int]]:
        return [
            (tensor.name, axis, *size)
            for tensor in self.tensors
            for axis, size in enumerate(tensor.sizes)
            if not isinstance(size, int)
        ]


class Stateful:
    """Wraps a scheduler's `submit`. To the scheduler, a step is a request like any other."""

    def __init__(
        self, model: str, layout: StateLayout, submit: Callable[..., Cancel], max_state_bytes: int
    ) -> None:
        self._model, self._layout, self._submit = model, layout, submit
        self._max_state_bytes = max_state_bytes
        self._fed_back = tuple(dict.fromkeys(tensor.output for tensor in layout.tensors))
        self._is_hidden = layout.signature.outputs.keys().isdisjoint(self._fed_back)

    def submit(
        self,
        request: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        *,
        alone: bool = False,
    ) -> Cancel:
        if (step := request.sequence) is None:
            raise needs_sequence(self._model)
        if (step.start or self._layout.controls) and (size := self._layout.made_bytes(feeds, step)):
            require_state_fits(size, self._max_state_bytes)
            request.hold(size)
        every = outputs + self._fed_back
        every = every if self._is_hidden else tuple(dict.fromkeys(every))
        feeds = self._layout.feeds(feeds, step)
        keep = partial(self._keep, step, feeds, outputs, deliver)
        return self._submit(request, feeds, every, keep, alone=alone)

    def _keep(
        self,
        step: SequenceStep,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        outcome: Outcome,
    ) -> None:
        if isinstance(outcome, Exception):
            deliver(self._explained(outcome))
            return
        state = step.after[step.place] = {}
        for tensor in self._layout.tensors:
            array, before = outcome[tensor.output], feeds.get(tensor.name)
            if (before is None or array.shape != before.shape) and (
                error := self._layout.why_unfit(tensor, array)
            ):
                deliver(error)
                return
            # A view would keep its whole batch in memory, and a hook may write to what it gets.
            is_shared = isinstance(array.base, np.ndarray) or tensor.output in outputs
            state[tensor.name] = array.copy() if is_shared else array
        deliver({name: outcome[name] for name in outputs})

    def _explained(self, error: Exception) -> Exception:
        """Callers do not know the state, which the engine may blame."""
        name = error.details.get("tensor") if isinstance(error, ShapeserveError) else None
        if any(tensor.name == name for tensor in self._layout.tensors):
            error = copy.copy(error)  # other requests of a batch may share it
            error.args = (f"{error}; {name!r} is the sequence's state, which the inputs must fit",)
        return error


def _size_of(given: Tensors, name: str, axis: int) -> int:
    if name not in given or given[name].ndim <= axis:
        raise MissingInput(f"the state takes its size from axis {axis} of {name!r}", tensor=name)
    return int(given[name].shape[axis])


def _control_value(hidden: HiddenInput, control: Control, step: SequenceStep) -> object:
    if control.kind != "id":
        return control.values[{"start": step.start, "end": step.end, "ready": True}[control.kind]]
    if hidden.dtype is STRING:
        return step.id
    most = np.iinfo(hidden.dtype.numpy).max
    if not (step.id.isascii() and step.id.isdigit() and int(step.id) <= most):
        raise InvalidValue(
            f"the model takes a sequence's id as a number up to {most}, got {quote(step.id)}"
        )
    return int(step.id)
