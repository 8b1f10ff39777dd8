"""One request's way through a pipeline. Each step joins its model's queue once it has its inputs.

Nothing waits for room in a queue, so there is no deadlock: a step that finds none is refused.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

from shapeserve.errors import ShapeserveError
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.pipelines.wiring import Step
from shapeserve.serving.servable import (
    SMALL_BYTES,
    Cancel,
    Deliver,
    InnerRequest,
    Outcome,
    RequestInfo,
    Servable,
)
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of


class Task(NamedTuple):
    """A step as it runs for one choice of outputs."""

    step: Step
    servable: Servable
    meter: Meter
    outputs: tuple[str, ...]
    needs: int  # how many tasks come right before it
    followers: tuple[int, ...]


def tasks_of(steps: Sequence[Step], models: Sequence[tuple[Servable, Meter]]) -> list[Task]:
    def feeds(first: Step, second: Step) -> bool:
        return not set(first.outputs.values()).isdisjoint(second.inputs.values())

    return [
        Task(
            step,
            *models[step.at],
            tuple(step.outputs),
            sum(feeds(other, step) for other in steps),
            tuple(at for at, other in enumerate(steps) if feeds(step, other)),
        )
        for step in steps
    ]


def in_step(error: Exception, step: str) -> Exception:
    """The same error, with the step's name. Other requests of a batch may share the original."""
    if not isinstance(error, ShapeserveError):
        return error
    named = copy.copy(error)
    inner = error.details.get("step")
    named.args = (f"step {step!r}: {error}",)
    named.details = {**error.details, "step": f"{step}/{inner}" if inner else step}
    return named


class Run:
    __slots__ = (
        "_alone",
        "_deliver",
        "_needs",
        "_outputs",
        "_request",
        "_running",
        "_tasks",
        "_unfinished",
        "_values",
    )

    def __init__(
        self,
        tasks: list[Task],
        request: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        alone: bool,
    ) -> None:
        self._tasks, self._request, self._outputs, self._alone = tasks, request, outputs, alone
        self._values, self._unfinished = dict(feeds), len(tasks)
        self._deliver: Deliver | None = deliver
        self._needs = [task.needs for task in tasks]
        self._running: dict[int, Cancel] = {}

    def start(self) -> None:
        for at, task in enumerate(self._tasks):
            if not task.needs and self._deliver:
                self._submit(at)

    def cancel(self) -> None:
        self._deliver, self._values = None, {}
        while self._running:
            self._running.popitem()[1]()

    def _submit(self, at: int) -> None:
        step, servable, _, outputs, _, _ = self._tasks[at]
        request, values, feeds = self._request, self._values, {}
        for own, name in step.inputs.items():
            if (value := values.get(name)) is not None:
                feeds[own] = value
        if servable.is_stateful and (sequence := request.sequence):
            request = InnerRequest(request, replace(sequence, place=(*sequence.place, step.at)))
        take = partial(self._take, at, perf_counter())
        try:
            servable.signature.check(feeds)
            cancel = servable.submit(request, feeds, outputs, take, alone=self._alone)
        except Exception as error:
            take(error)
            return
        if self._deliver and self._needs[at] == 0:  # unless it ran at once
            self._running[at] = cancel

    def _take(self, at: int, started: float, outcome: Outcome) -> None:
        if (deliver := self._deliver) is None:
            return
        step, _, meter, _, _, followers = self._tasks[at]
        self._running.pop(at, None)
        self._needs[at], self._unfinished = -1, self._unfinished - 1
        if isinstance(outcome, Exception):
            meter.answered(outcome_of(outcome), perf_counter() - started)
            self._fail(deliver, outcome, step)
            return
        meter.answered("ok", perf_counter() - started)
        if self._unfinished and (size := size_of(outcome)) > SMALL_BYTES:
            try:
                self._request.hold(size)
            except ShapeserveError as error:
                self._fail(deliver, error, step)
                return
        values = self._values
        for own, value in outcome.items():
            values[step.outputs[own]] = value
        if not self._unfinished:
            self._deliver, self._values = None, {}
            deliver({name: values[name] for name in self._outputs})
        for follower in followers:
            self._needs[follower] -= 1
            if self._needs[follower] == 0 and self._deliver:
                self._submit(follower)

    def _fail(self, deliver: Deliver, error: Exception, step: Step) -> None:
        self.cancel()
        deliver(in_step(error, step.name))


def outcome_of(error: Exception) -> str:
    """As the metrics name it."""
    return error.code if isinstance(error, ShapeserveError) else ShapeserveError.code
