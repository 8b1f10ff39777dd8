"""The `Servable` for a pipeline, bound to one version of each of its models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn, TypeAlias

from shapeserve.errors import InvalidRequest, ShapeserveError
from shapeserve.graph.columns import ColumnFacts
from shapeserve.runtime.samples import Sample
from shapeserve.serving.lifecycle.served_model import LoadedPipeline, ServedModel, Summary
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.pipelines.example import find_example
from shapeserve.serving.pipelines.running import Run, Task, in_step, tasks_of
from shapeserve.serving.pipelines.summary import PipelineSummary, summarise
from shapeserve.serving.servable import Cancel, Deliver, Lease, RequestInfo, Servable
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.text.options import Task as TextTask
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.signature import Tensors, TensorSpec
from shapeserve.tensors.spec import InputSpec

_REMEMBERED = 64  # choices of outputs
_MAX_RUNS_AT_ONCE = 16  # for a lone caller, when each step runs inside the one before


class ServedPipeline:
    def __init__(
        self,
        id: str,
        version: str,
        loaded: LoadedPipeline,
        own_labels: Mapping[str, tuple[str, ...]],
        steps: Sequence["Served"],
        meter: Meter,
    ) -> None:
        """Raises `InvalidSettings` if the steps do not fit."""
        self.id, self.version, self.steps, self.meter = id, version, steps, meter
        self.loaded, self.settings, self.hooks = loaded, loaded.spec.settings, loaded.hooks
        self.summary: PipelineSummary = summarise(loaded, [s.summary for s in steps], own_labels)
        self._wiring, self.signature = self.summary.wiring, self.summary.signature
        self.labels = self.signature.labels(self.summary.labels)
        self.is_stateful = self.summary.is_stateful
        self.batch_axes: Mapping[str, int] = {
            name: axis
            for step in self._wiring.steps
            for its, name in (*step.inputs.items(), *step.outputs.items())
            if (axis := steps[step.at].batch_axes.get(its))
        }
        self._may_run_at_once = self.summary.runs <= _MAX_RUNS_AT_ONCE
        self._tasks: dict[tuple[str, ...], list[Task]] = {}
        self._example: Sample | None = None
        self.layout: Layout = self._layout()

    def check_room(self, priority: int, stated_deadline: float | None) -> None:
        """In every queue, so that no early step is run for nothing."""
        for step in self._wiring.steps:
            try:
                self.steps[step.at].check_room(priority, stated_deadline)
            except ShapeserveError as error:
                raise in_step(error, step.name) from None

    def submit(
        self,
        request: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        *,
        alone: bool = False,
    ) -> Cancel:
        tasks = self._tasks.get(outputs) or self._plan(outputs)
        run = Run(tasks, request, feeds, outputs, deliver, alone and self._may_run_at_once)
        run.start()
        return run.cancel

    def _plan(self, outputs: tuple[str, ...]) -> list[Task]:
        self.require_steps()
        if len(self._tasks) >= _REMEMBERED:
            self._tasks.clear()
        stateful = {at for at, served in enumerate(self.steps) if served.is_stateful}
        steps = self._wiring.needed_for(outputs, stateful)  # or a state would miss this input
        self._tasks[outputs] = tasks_of(steps, [(served, served.meter) for served in self.steps])
        return self._tasks[outputs]

    def require_steps(self) -> None:
        if not self.steps:
            raise takes_no_tensors(self.id)

    async def example(self) -> Sample:
        if self._example is None:
            self.require_steps()
            of_steps = [await served.example() for served in self.steps]
            self._example = await find_example(self, self._wiring, of_steps)
        return self._example

    def infer_shapes(
        self, specs: Sequence[InputSpec], values: Mapping[str, object], row_by_row: bool | None
    ) -> list[TensorSpec]:
        own = self.signature
        self.require_steps()
        shapes = resize_inputs(own, own, specs) if specs else own.shapes()
        shapes = {name: shape for name, shape in shapes.items() if name not in values}
        made: dict[str, TensorSpec] = {}
        for step in self._wiring.steps:
            served = self.steps[step.at]
            given = [
                InputSpec(shapes[name], name=its)
                for its, name in step.inputs.items()
                if shapes.get(name) and served.signature.inputs[its].kind == "tensor"
            ]
            known = {its: values[name] for its, name in step.inputs.items() if name in values}
            try:
                for spec in given:  # a resize could open these, but a request cannot
                    served.signature.input(spec.name or "").shape.merge_with(spec.shape)
                outputs = served.infer_shapes(given, known, row_by_row)
            except ShapeserveError as error:
                raise in_step(error, step.name) from None
            for output in outputs:
                if name := step.outputs.get(output.name):
                    made[name], shapes[name] = replace(output, name=name), output.shape
        return [made[name] for name in own.outputs]

    def summary_with(self, old: ServedModel, new: Summary, *, is_next: bool) -> PipelineSummary:
        """As it would be with `new` for `old`. A version that `is_next` skips the pinned steps."""
        summaries: list[Summary | PipelineSummary] = []
        for served, given in zip(self.steps, self.settings.steps, strict=True):
            if isinstance(served, ServedPipeline):
                summaries.append(served.summary_with(old, new, is_next=is_next))
            else:
                is_kept = served is not old or (is_next and given.version is not None)
                summaries.append(served.summary if is_kept else new)
        return summarise(self.loaded, summaries, {})

    def text(self, task: TextTask) -> NoReturn:
        raise InvalidRequest(f"{self.id!r} is a pipeline, and takes no text")

    def image(self) -> ImageDescription:
        if self.summary.image is None:
            raise InvalidRequest(
                f"pipeline {self.id!r} takes no photos: that needs one input, whose steps all "
                "prepare a photo in the same way"
            )
        return self.summary.image

    def _layout(self) -> Layout:
        """A table's cells are read as the steps that take them would read them."""
        own = self.settings
        columns = own.columns or self.summary.columns
        layout = Layout(self.signature, ColumnFacts(), columns, own.categories)
        for name in self.signature.inputs:
            takers = self._wiring.takers(name)
            layout.read_as(name, [(self.steps[step.at].layout, its) for step, its in takers])
        return layout

    def acquire(self) -> Lease:
        """So the request runs the versions that it began with."""
        for served in self.steps:
            served.acquire()
        return self

    renew = acquire

    @property
    def servable(self) -> Servable:
        return self

    def release(self) -> None:
        for served in self.steps:
            served.release()


Served: TypeAlias = ServedModel | ServedPipeline


def takes_no_tensors(id: str) -> InvalidRequest:
    return InvalidRequest(
        f"{id!r} is a `handle` hook, and takes no tensors", hint="POST to its /invoke route"
    )
