"""One pipeline in one worker. It follows its own files, and the models of its steps."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeAlias

from shapeserve.errors import InvalidSettings, NotReady, ShapeserveError
from shapeserve.files import cannot_read
from shapeserve.graph.columns import ColumnFacts
from shapeserve.serving.config.labels import read_labels
from shapeserve.serving.config.step_settings import StepSettings, step_names
from shapeserve.serving.lifecycle.base_entry import BaseEntry
from shapeserve.serving.lifecycle.desired_state import Plan
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.loader import Loader
from shapeserve.serving.lifecycle.served_model import LoadedPipeline, LoadFailure, Summary
from shapeserve.serving.pipelines.running import in_step
from shapeserve.serving.pipelines.served_pipeline import Served, ServedPipeline, takes_no_tensors
from shapeserve.serving.pipelines.summary import PipelineSummary, summarise
from shapeserve.serving.rollouts.split import Caller

_MAX_BOUND = 64  # splits of its steps' traffic give several
_MAX_DEPTH = 16


class _Checked(NamedTuple):
    loaded: LoadedPipeline
    labels: dict[str, tuple[str, ...]] | None  # its own; None until its steps have been loaded
    summary: PipelineSummary | None


class _StepLoading(LoadFailure):
    """A step's model is still being downloaded."""


class PipelineEntry(BaseEntry):
    def __init__(
        self, plan: Plan, loader: Loader, find: Callable[[str], "Entry"], *, is_quiet: bool
    ) -> None:
        super().__init__(plan, is_quiet=is_quiet)
        self._loader, self._find = loader, find
        self._latest: LoadedPipeline | LoadFailure | None = None  # what its files now give
        self._last_good: LoadedPipeline | None = None
        self._serving: _Checked | None = None
        self._bound: dict[tuple[Served, ...], ServedPipeline | None] = {}
        self._loading: asyncio.Task[None] | None = None
        self._target: object = None
        self._seen: object = None  # of its steps, at the last check

    @property
    def served(self) -> ServedPipeline | None:
        return self.choose(None, None)

    @property
    def summary(self) -> PipelineSummary | None:
        if served := self.served:
            return served.summary
        return self._serving.summary if self._serving else None

    @property
    def state(self) -> str:
        if self._serving is None:
            return "unloaded" if self.plan.unloaded else "failed" if self.failure else "loading"
        return "ready" if all(e.state == "ready" for e in self._entries()) else "available"

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    @property
    def is_split(self) -> bool:
        return any(entry.is_split for entry in self._entries())

    @property
    def is_stateful(self) -> bool:
        return any(entry.is_stateful for entry in self._entries())

    @property
    def notices(self) -> list[str]:
        return self.plan.notices

    @property
    def last_load(self) -> LoadFailure | LoadedPipeline | None:
        return self._latest

    @property
    def steps(self) -> list[StepSettings]:
        """Those that it runs, and those that its settings now ask for."""
        planned = self.plan.versions[self.plan.default].settings.steps
        return [*planned, *(self._last_good.spec.settings.steps if self._last_good else ())]

    def uses(self, id: str) -> bool:
        return any(
            entry.plan.id == id or (isinstance(entry, PipelineEntry) and entry.uses(id))
            for entry in self._entries()
        )

    def _entries(self) -> Iterator["Entry"]:
        """Of the steps that it runs, which form no cycle."""
        for step in self._serving.loaded.spec.settings.steps if self._serving else ():
            with suppress(ShapeserveError):
                yield self._find(step.model)

    # Requests

    def choose(self, version: str | None, caller: Caller | None) -> ServedPipeline | None:
        """Bound to the versions that would answer this caller. None if one is not in memory."""
        serving = self._serving
        if serving is None or serving.labels is None:
            return None
        if version is not None and version != str(self.plan.default):
            return None
        steps = []
        try:
            for model, pinned in serving.loaded.models:
                if (served := self._find(model).resident(pinned, caller)) is None:
                    return None
                steps.append(served)
        except ShapeserveError:
            return None
        if (key := tuple(steps)) not in self._bound:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            self._bound[key] = None
            with suppress(InvalidSettings):
                self._bound[key] = self._bind(serving, key)
        return self._bound[key]

    resident = choose

    def holds(self, served: object) -> bool:
        return any(bound is served for bound in self._bound.values())

    async def version(self, version: str | None) -> ServedPipeline:
        """The models that are not in memory are loaded first."""
        if version is not None:
            self.number(version)
        if served := self.served:
            return served
        if (serving := self._serving) is None:
            raise self._why_not_served()
        try:
            with ExitStack() as leases:  # or one model's load might evict another
                steps = await self._load_steps(serving.loaded, leases)
                if served := self.served:
                    return served
                checked = await self._summarised(serving.loaded, [s.summary for s in steps])
                if self._serving is serving:
                    self._serving = checked
                return self.served or self._bind(checked, steps)
        except ShapeserveError as error:
            id = self.plan.id
            raise NotReady(f"pipeline {id!r} cannot run: {error}", model=id) from None
        finally:
            self.follow_steps()

    async def _load_steps(self, loaded: LoadedPipeline, leases: ExitStack) -> tuple[Served, ...]:
        steps = loaded.spec.settings.steps
        models = []
        for name, step in zip(step_names(steps), steps, strict=True):
            try:
                models.append(served := await self._find(step.model).version(step.pinned))
            except ShapeserveError as error:
                raise in_step(error, name) from None
            leases.callback(served.acquire().release)
        return tuple(models)

    def _bind(self, checked: _Checked, steps: tuple[Served, ...]) -> ServedPipeline:
        id, version = self.plan.id, str(self.plan.default)
        meter = self._loader.metrics.meter(id, version)
        return ServedPipeline(id, version, checked.loaded, checked.labels or {}, steps, meter)

    async def make_resident(self) -> None:
        with suppress(ShapeserveError):
            await self.version(None)

    async def read_summary(self) -> None:
        """It has one as soon as its steps do."""

    # Changes

    def follow(self, plan: Plan, *, again: bool = False) -> None:
        self.plan = plan
        self._log_notices()
        if plan.target == self._target and not (again and self._loading is None):
            return
        self._stop_loading()
        self._target, self._latest = plan.target, None
        if plan.unloaded:
            self._serve(None)
            self.failure = self._last_good = None
            self._end_period()
            self._log(logging.INFO, "model %r is unloaded")
        else:
            self._loading = asyncio.create_task(self._load())

    def follow_steps(self) -> None:
        """Let go of the versions that were replaced or evicted, and check the new ones."""
        for steps in [*self._bound]:
            if not all(map(self._is_current, steps)):
                del self._bound[steps]
        is_idle = self._loading is None and not (self._is_gone or self.plan.unloaded)
        if is_idle and self._seen != self._look_at_steps():
            self._loading = asyncio.create_task(self._load())

    def take_out_if_crashing(self) -> None:
        plan, serving = self.plan, self._serving
        if serving and (
            failure := self._loader.taken_out(plan.id, plan.default, serving.loaded.spec)
        ):
            self._serve(None)
            self.failure = self._latest = failure
            self._last_good = None
            self._log(logging.ERROR, "model %r: %s", failure.error)

    def close(self) -> None:
        self._is_gone = True
        self._end_period()
        self._stop_loading()
        self._serve(None)

    async def settled(self) -> None:
        self.follow_steps()
        while self._loading is not None:
            await asyncio.wait([self._loading])

    async def try_out(self, *, afresh: bool) -> None:
        """Raises `LoadFailure` if its plan would not serve."""
        await self._check(await self._loader.load_pipeline(self.plan, afresh=afresh))

    def _is_current(self, served: Served) -> bool:
        with suppress(ShapeserveError):
            return self._find(served.id).holds(served)
        return False

    def _look_at_steps(self) -> object:
        """Differs if a check could now end otherwise."""
        seen: list[object] = []
        for step in self.steps:
            try:
                entry = self._find(step.model)
            except ShapeserveError:
                seen.append(None)
                continue
            known = entry.summary
            facts = (
                entry.is_serving,
                entry.failure is None,
                entry.plan.target,
                [*entry.plan.versions],
            )
            seen.append((*facts, known and known.signature))
        return seen

    def _stop_loading(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
            self._loading = None

    async def _load(self) -> None:
        plan, checked = self.plan, None
        if self._latest is None:
            try:
                self._latest = await self._loader.load_pipeline(plan)
            except LoadFailure as failure:
                self._fail(plan.default, failure)
                self._latest = self.failure
        if isinstance(latest := self._latest, LoadedPipeline):
            try:
                checked = await self._check(latest)
            except _StepLoading:
                self.failure = None
            except LoadFailure as failure:
                if self.failure is None or str(self.failure.error) != str(failure.error):
                    self._fail(plan.default, failure)
            else:
                if latest is not self._last_good or self.failure:
                    self._log(logging.INFO, "model %r: serving version %d", plan.default)
                self.failure, self._last_good = None, latest
        if checked is None and self._last_good not in (None, latest):
            with suppress(LoadFailure):  # what served before its files went bad serves on
                checked = await self._check(self._last_good)
        self._serve(checked)
        self._loading, self._seen = None, self._look_at_steps()

    def _serve(self, checked: _Checked | None) -> None:
        before, self._serving = self._serving, checked
        if not (before and checked and before[:2] == checked[:2]):
            self._bound = {}

    async def _check(self, loaded: LoadedPipeline) -> _Checked:
        """Waits for the models that are loading, but loads none that is only available."""
        steps = loaded.spec.settings.steps
        try:
            self._refuse_cycles([self.plan.id], steps, set())
            for name, step in zip(step_names(steps), steps, strict=True):
                try:
                    await self._require_serving(step)
                except ShapeserveError as error:
                    raise in_step(error, name) from None
            summaries = [self._known(step) for step in steps]
            if not all(summaries):
                return _Checked(loaded, None, None)
            return await self._summarised(loaded, [*filter(None, summaries)])
        except ShapeserveError as error:
            raise LoadFailure(InvalidSettings(str(error)), loaded.watched) from None

    async def _require_serving(self, step: StepSettings) -> None:
        await self._find(step.model).settled()
        entry = self._find(step.model)
        if entry.state == "loading":
            raise _StepLoading(NotReady(f"model {step.model!r} is still loading"))
        if step.pinned is not None:
            entry.number(step.pinned)
        if not entry.is_serving or (entry.state == "ready" and step.pinned):
            await entry.version(step.pinned)
        await entry.read_summary()
        if isinstance(entry, PipelineEntry) and not entry.steps:
            raise takes_no_tensors(step.model)

    def _known(self, step: StepSettings) -> Summary | PipelineSummary | None:
        entry = self._find(step.model)
        if served := entry.resident(step.pinned, None):
            return served.summary
        return entry.summary if step.pinned in (None, str(entry.plan.default)) else None

    async def _summarised(
        self, loaded: LoadedPipeline, steps: list[Summary | PipelineSummary]
    ) -> _Checked:
        own, signature = loaded.spec.settings, summarise(loaded, steps, {}).signature
        own.layout(signature, ColumnFacts())
        try:
            labels = await asyncio.to_thread(read_labels, own, signature, loaded.watched)
        except OSError as error:
            raise InvalidSettings(cannot_read(error)) from error
        return _Checked(loaded, labels, summarise(loaded, steps, labels))

    def _refuse_cycles(self, path: list[str], steps: list[StepSettings], clear: set[str]) -> None:
        """Before any wait for a step, since that might be a wait for itself."""
        for id in dict.fromkeys(step.model for step in steps):
            if id in path:
                names = " runs ".join(map(repr, [*path[path.index(id) :], id]))
                raise InvalidSettings(f"the pipelines form a cycle: {names}")
            if len(path) > _MAX_DEPTH:
                raise InvalidSettings(f"pipelines are nested over {_MAX_DEPTH} deep")
            try:
                entry = self._find(id)
            except ShapeserveError:
                continue
            if isinstance(entry, PipelineEntry) and id not in clear:
                self._refuse_cycles([*path, id], entry.steps, clear)
                clear.add(id)


Entry: TypeAlias = ModelEntry | PipelineEntry
