"""Keep one worker's models in step with the source and the stored state."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from shapeserve.errors import (
    InvalidRequest,
    InvalidState,
    NotFound,
    NotReady,
    StorageFailed,
    listing,
    quote,
    suggest,
)
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.desired_state import Plan, make_plans
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.loader import Loader
from shapeserve.serving.lifecycle.polling import Poller
from shapeserve.serving.lifecycle.served_model import (
    LoadedModel,
    LoadedPipeline,
    LoadFailure,
    ServedModel,
)
from shapeserve.serving.peers.membership import Membership
from shapeserve.serving.peers.worker_group import WorkerGroup
from shapeserve.serving.pipelines.entry import Entry, PipelineEntry
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.rollouts.split import Caller
from shapeserve.serving.servable import Lease
from shapeserve.serving.sources.external_data import model_bytes
from shapeserve.serving.sources.source import ModelFiles, Source
from shapeserve.serving.state.schema import State
from shapeserve.serving.state.store import Store

log = logging.getLogger(__name__)


class ModelManager:
    def __init__(
        self, settings: Settings, source: Source, store: Store, loader: Loader, group: WorkerGroup
    ) -> None:
        """Raises if the stored state is unusable. Starts nothing."""
        self.settings, self.store, self.loader, self.owner = settings, store, loader, source.owner
        self._source, self._group = source, group
        self.membership = Membership(settings, store, source.owner, group)
        self.state: State = store.read()
        self.state_problem: str | None = None
        self.found: dict[str, ModelFiles] = {}
        self.entries: dict[str, Entry] = {}
        self.pipelines: list[PipelineEntry] = []  # those among the entries
        self.notices: list[str] = []  # those that belong to no entry
        self.is_running = False
        self.first_loads_ended = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self.scan_seconds = self._last_crash = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts the loads and does not wait for them, so that health can answer meanwhile."""
        async with AsyncExitStack() as held:
            await held.enter_async_context(self._source.running(is_leader=self._group.is_leader))
            held.enter_context(self.membership.following(self._catch_up))
            held.enter_context(self.loader.residency.running())
            await self.refresh()
            if self.state.revision and self._group.is_leader:
                self.store.reserve_space()
            poller = Poller(self, self._source, self._group.size)
            works = self._settle(), poller.keep_polling(), poller.keep_sweeping()
            tasks = [asyncio.create_task(work) for work in works]
            self.is_running = True
            try:
                yield
            finally:
                self.is_running = False
                for task in tasks:
                    task.cancel()
                for entry in self.entries.values():
                    entry.close()
                self.entries, self.pipelines = {}, []

    @property
    def has_settled(self) -> bool:
        """Whether the first loads have ended, in every worker."""
        return self.is_running and self.first_loads_ended.is_set() and self._group.has_settled

    @property
    def is_stopping(self) -> bool:
        return self._group.accepts_until is not None

    @property
    def is_ready(self) -> bool:
        if self.is_stopping:
            return False
        entries = self.entries.values()
        if not self.has_settled or any(entry.is_serving for entry in entries):
            return self.has_settled
        unreadable = self._source.problem or any(found.unreadable for found in self.found.values())
        return not (unreadable or any(entry.state == "failed" for entry in entries))

    def take_out_crashing(self) -> None:
        if (latest := self.loader.crashes.latest) != self._last_crash:
            self._last_crash = latest
            for entry in self.entries.values():
                entry.take_out_if_crashing()

    def files(self, id: str) -> ModelFiles:
        return self.found.get(id, ModelFiles())

    def require_readable(self, id: str) -> None:
        """A change must not build on a listing or a state that may be out of date."""
        plan = self.entries[id].plan if id in self.entries else None
        problem = self.state_problem or self._source.problem or (plan and plan.unreadable)
        if problem := problem or self.files(id).unreadable:
            raise StorageFailed(problem)

    def entry(self, id: str | None) -> Entry:
        """With no id, the only model there is."""
        if id is not None and (entry := self.entries.get(id)) is not None:
            return entry
        if id is None and len(self.entries) == 1 and self.is_running:
            return next(iter(self.entries.values()))
        if not self.is_running:
            raise NotReady("the server has not started", hint="run the app's lifespan")
        if id is not None and (problem := self.files(id).unreadable):
            raise NotReady(problem, model=id)
        if id is not None:
            raise NotFound(f"unknown model {quote(id)}", hint=suggest(id, self.entries, "models"))
        entries = list(self.entries.values())
        if len(entries) > 1:
            entries = [e for e in entries if e.is_serving or e.state == "loading"] or entries
        if len(entries) > 1:
            ids = listing([entry.plan.id for entry in entries])
            raise InvalidRequest(f"say which 'model' to use; the models are {ids}")
        if not entries:
            raise NotFound("there are no models to serve")
        return entries[0]

    def model_entry(self, id: str) -> ModelEntry:
        """For what only a model has, such as weights and versions."""
        if isinstance(entry := self.entry(id), PipelineEntry):
            raise _is_pipeline(id)
        return entry

    def upload_target(self, id: str) -> ModelEntry | None:
        """None for a new id. A `handle` hook with no model file may be given one."""
        entry = self.entries.get(id)
        if entry is None or (isinstance(entry, PipelineEntry) and not entry.steps):
            return None
        return self.model_entry(id)

    async def get_model(self, id: str, version: str | None) -> ServedModel:
        if not isinstance(served := await self.get(id, version), ServedModel):
            raise _is_pipeline(id)
        return served

    def _step(self, id: str) -> Entry:
        if (entry := self.entries.get(id)) is None:
            raise NotFound(f"unknown model {quote(id)}", hint=suggest(id, self.entries, "models"))
        return entry

    async def get(self, id: str | None, version: str | None) -> Served:
        """The model, with no lease. Use `acquire` to run it."""
        try:
            return await self.entry(id).version(version)
        except (NotFound, NotReady):
            # Another worker or server may have stored it, or deleted it, a moment ago.
            if not self.is_running or not self._state_has_moved():
                raise
        await self.refresh()
        entry = self.entry(id)
        await entry.settled()
        return await entry.version(version)

    async def acquire(
        self, id: str | None, version: str | None, caller: Caller | None = None
    ) -> Lease:
        if (entry := self.known(id)) and (served := entry.choose(version, caller)):
            return served.acquire()
        # The wait gets a task of its own, because the fast path calls this outside any.
        loaded = await asyncio.create_task(self.get(id, version))
        entry = self.known(
            id
        )  # a pipeline's steps may have splits, which apply once all are loaded
        return ((entry and entry.choose(version, caller)) or loaded).acquire()

    def known(self, id: str | None) -> Entry | None:
        try:
            return self.entry(id)
        except (InvalidRequest, NotFound, NotReady):
            return None

    async def refresh(self, *, patient: bool = False, prepared: LoadedModel | None = None) -> None:
        """Read the source and the state, and start whatever loads they call for."""
        async with self._refreshing:
            loads = {id: entry.last_load for id, entry in self.entries.items()}
            last = {id: entry.plan for id, entry in self.entries.items()}
            plans, stale = await asyncio.to_thread(self._read_plans, patient, loads, last)
            kept = {
                id for id in last if id in plans and plans[id].is_pipeline == last[id].is_pipeline
            }
            eager = await self._to_load_at_once([plans[id] for id in plans if id not in kept])
            is_quiet = not self._group.is_leader
            self.loader.needs_sweep |= any(
                id not in plans or plans[id].versions.keys() != plan.versions.keys()
                for id, plan in last.items()
            )
            for id, plan in last.items():
                if not plan.unloaded and (id not in plans or plans[id].unloaded):
                    self.loader.preparer.cache.forget_default(id)
            for id in self.entries.keys() - kept:
                self.entries[id].close()
                log.log(logging.DEBUG if is_quiet else logging.INFO, "model %r is gone", id)
            self.entries = {
                id: self.entries[id] if id in kept else self._new_entry(plan, id in eager)
                for id, plan in plans.items()
            }
            self._follow(plans, stale, prepared)
            self._update_notices()

    def _new_entry(self, plan: Plan, is_eager: bool) -> Entry:
        if plan.is_pipeline:
            return self.new_pipeline(plan)
        is_quiet = not self._group.is_leader
        return ModelEntry(plan, self.loader, is_quiet=is_quiet, is_lazy=not is_eager)

    def new_pipeline(self, plan: Plan) -> PipelineEntry:
        return PipelineEntry(plan, self.loader, self._step, is_quiet=not self._group.is_leader)

    def _follow(
        self, plans: dict[str, Plan], stale: set[str], prepared: LoadedModel | None
    ) -> None:
        self.pipelines = [e for e in self.entries.values() if isinstance(e, PipelineEntry)]
        pinned = defaultdict[str, set[str]](set)
        for pipeline in self.pipelines:
            pipeline.follow(plans[pipeline.plan.id], again=pipeline.plan.id in stale)
            for step in pipeline.steps:
                pinned[step.model].update(filter(None, [step.pinned]))
        for id, plan in plans.items():
            if isinstance(entry := self.entries[id], ModelEntry):
                fits = prepared and plan.target == (plan.default, prepared.spec, None)
                entry.others.pinned = pinned[id]
                entry.follow(plan, again=id in stale, prepared=prepared if fits else None)
        for pipeline in self.pipelines:
            pipeline.follow_steps()

    async def pipelines_settled(self, id: str) -> None:
        """Return when the pipelines that are this id, or run it, have followed its change."""
        if isinstance(entry := self.entries.get(id), PipelineEntry):
            entry.follow(entry.plan, again=entry.failure is not None)
            await entry.settled()
        waiting, seen = [id], {id}
        while waiting:
            step = waiting.pop()
            for pipeline in self.pipelines:
                if pipeline.plan.id not in seen and any(s.model == step for s in pipeline.steps):
                    await pipeline.settled()
                    seen.add(pipeline.plan.id)
                    waiting.append(pipeline.plan.id)

    async def _to_load_at_once(self, plans: list[Plan]) -> set[str]:
        if self.settings.load == "on-demand" or not plans:
            return set()
        files = {plan.id: plan.versions[plan.default].file for plan in plans if not plan.unloaded}
        that_fit = self.loader.residency.that_fit
        fitting = await asyncio.to_thread(that_fit, [*files], lambda id: model_bytes(files[id]))
        return fitting | {plan.id for plan in plans if plan.unloaded}

    async def _catch_up(self, id: str) -> None:
        """Return when this model is served as it is now stored."""
        await self.refresh()
        if entry := self.entries.get(id):
            entry.follow(entry.plan, again=entry.failure is not None)
            await entry.settled()
        await self.pipelines_settled(id)

    def _read_plans(
        self,
        patient: bool,
        loads: dict[str, LoadFailure | LoadedModel | LoadedPipeline | None],
        last: dict[str, Plan],
    ) -> tuple[dict[str, Plan], set[str]]:
        """Blocks. Also gives the ids whose last load should be repeated."""
        started = time.thread_time()
        try:
            self.state, self.state_problem = self.store.read(), None
        except StorageFailed as error:
            if self.state_problem is None and self._group.is_leader:
                log.error("%s (serving on as before, and refusing changes)", error)
            self.state_problem = str(error)
        self.found = self._source.scan(patient=patient)
        device = self.settings.device
        plans = make_plans(self.found, self.state, self.store, self.owner, device, last)
        readable = (id for id, plan in plans.items() if plan.unreadable is None)
        stale = {id for id in readable if (load := loads.get(id)) and load.is_stale()}
        self.scan_seconds = time.thread_time() - started
        return plans, stale

    def _update_notices(self) -> None:
        absent = {id: found for id, found in self.found.items() if id not in self.entries}
        problems = [self._source.problem, *(found.unreadable for found in absent.values())]
        aliases = {found.alias for found in self.found.values()}
        notices = [
            *dict.fromkeys(filter(None, problems)),
            *self._source.notices(self.entries),
            *(
                f"the file of model {id!r} is gone, so its stored changes are set aside"
                for id in self.state.ids()
                if id not in self.entries and id not in aliases
                if any(r.base and r.owner in (None, self.owner) for r in self.state.records(id))
            ),
        ]
        for notice in notices:
            if notice not in self.notices and self._group.is_leader:
                log.warning("%s", notice)
        self.notices = notices

    def _state_has_moved(self) -> bool:
        try:
            return self.store.read().revision != self.state.revision
        except StorageFailed:
            return False

    async def _settle(self) -> None:
        for entry in list(self.entries.values()):
            await entry.settled()
        self.first_loads_ended.set()
        self._group.report_settled()


def _is_pipeline(id: str) -> InvalidState:
    return InvalidState(
        f"{id!r} is a pipeline, and has no model file of its own",
        hint="edit its settings, or use the model of one of its steps",
    )
