"""One model id in one worker: its plan, the version that serves, and the load under way."""

import asyncio
import logging

from shapeserve.serving.config.labels import label_notices
from shapeserve.serving.lifecycle.base_entry import BaseEntry
from shapeserve.serving.lifecycle.desired_state import Plan
from shapeserve.serving.lifecycle.loader import Loader
from shapeserve.serving.lifecycle.other_versions import OtherVersions
from shapeserve.serving.lifecycle.residency import Size, Slot
from shapeserve.serving.lifecycle.served_model import (
    LoadedModel,
    LoadFailure,
    ServedModel,
    Summary,
    WatchedFiles,
)
from shapeserve.serving.rollouts.split import Caller, choose
from shapeserve.serving.sources.external_data import model_bytes


class ModelEntry(BaseEntry):
    def __init__(self, plan: Plan, loader: Loader, *, is_quiet: bool, is_lazy: bool) -> None:
        super().__init__(plan, is_quiet=is_quiet)
        self.served: ServedModel | None = None
        self.summary: Summary | None = None
        self._summarised = WatchedFiles()  # what the summary was made from
        self.others = OtherVersions(loader)
        self._loader = loader
        self._is_lazy = is_lazy  # it is not in memory, and loads at its next request
        self._loading: asyncio.Task[None] | None = None
        self._waiting = 0
        self._slot: Slot | None = None
        self._size: Size | None = None
        self._target: object = None

    @property
    def state(self) -> str:
        if self.served is not None:
            return "ready"
        if self._is_available:
            return "ready" if self._loader.residency.is_loaded(self.plan.id) else "available"
        return "unloaded" if self.plan.unloaded else "failed" if self.failure else "loading"

    @property
    def is_serving(self) -> bool:
        """Whether it answers requests, at once or after a load."""
        return self.served is not None or self._is_available

    @property
    def _is_available(self) -> bool:
        return self._is_lazy and not (self.plan.unloaded or self.plan.is_downloading)

    @property
    def notices(self) -> list[str]:
        notices = list(self.plan.notices)
        if self.plan.unreadable and self.served:
            notices.append(f"{self.plan.unreadable}; the model stays as it was")
        for number, failure in self.others.failures().items():
            notices.append(
                f"version {number} failed to load, so it gets no traffic: {failure.error}"
            )
        if summary := self.summary:
            notices += label_notices(summary.labels, summary.signature)
            notices += filter(None, [summary.notice])
            if summary.why_no_text:
                notices.append(f"it takes tensors, but no text: {summary.why_no_text}")
            if summary.why_no_image:
                notices.append(f"it takes tensors, but no photos: {summary.why_no_image}")
            if summary.image and (found := summary.image.classifier) and not found.has_names:
                notices.append("its classes have no names; set `labels` in its settings file")
        if self.served and (why := self.served.loaded.why_uncached):
            notices.append(
                f"it has no prepared copy, so each worker reads its files: {why} (--cache-dir)"
            )
        return notices

    @property
    def last_load(self) -> LoadFailure | LoadedModel | None:
        return self.failure or (self.served.loaded if self.served else None)

    def follow(
        self, plan: Plan, *, again: bool = False, prepared: LoadedModel | None = None
    ) -> None:
        """Start to serve `plan`, with the `prepared` model if given. `again` repeats a load."""
        self.plan = plan
        self._log_notices()
        self.others.follow(plan)
        if plan.on_trial and self._is_lazy:
            self._is_lazy, again = False, True
        if plan.target == self._target and not (again and self._loading is None) and not prepared:
            return
        self._stop_loading()
        self._target = plan.target
        if plan.unloaded:
            self._drop()
            self.failure = self.summary = None
            self._end_period()
            self._log(logging.INFO, "model %r is unloaded")
        elif prepared is not None:
            self._switch(plan.default, prepared)
        elif self._is_lazy and plan.error is None:
            self._drop()
            self.failure = self.summary = self._size = None
        elif not plan.is_downloading:
            self._loading = asyncio.create_task(self._load_default(plan))

    def close(self) -> None:
        """Requests that hold a lease go on."""
        self._is_gone, self._is_lazy = True, False
        self._end_period()
        self._stop_loading()
        self._drop()
        self.others.follow(None)

    def take_out_if_crashing(self) -> None:
        self.others.drop_crashing()
        served, taken_out = self.served, self._loader.taken_out
        if served and (failure := taken_out(served.id, int(served.version), served.loaded.spec)):
            self._drop()
            self.failure = failure
            self._log(logging.ERROR, "model %r: %s", failure.error)

    async def settled(self) -> None:
        while self._loading is not None:
            await asyncio.wait([self._loading])
        await self.others.settled()

    async def make_resident(self) -> None:
        """If it is only available, load it. All who ask meanwhile wait for the same load."""
        self._waiting += 1
        try:
            while self._is_available:
                if self._loading is None:
                    self._loading = asyncio.create_task(self._load_default(self.plan))
                await asyncio.wait([self._loading])
        finally:
            self._waiting -= 1

    async def read_summary(self) -> None:
        """From its prepared copy, if it has one, for a model that this worker has not loaded."""
        if self._is_available and await asyncio.to_thread(self._summarised.have_changed):
            self.summary, self._summarised = None, WatchedFiles()
        if self.summary is None and self._is_available:
            plan, read = self.plan, self._loader.preparer.summary
            found = await asyncio.to_thread(read, plan.id, plan.versions[plan.default])
            if found and self.summary is None and self.plan.target == plan.target:
                self.summary, self._summarised = found

    def current(self) -> ServedModel:
        if self.served is None:
            raise self._why_not_served()
        return self.served

    def choose(self, version: str | None, caller: Caller | None) -> ServedModel | None:
        """The default or the split's choice. None if the request needs another, or a load."""
        served = self.served
        if version is not None:
            return served if served and version == served.version else None
        if caller is not None and (split := self.plan.traffic.split):
            number = choose(split, self.plan.id, caller.routing_key)
            # The default stands in for one that is not loaded.
            return (number != self.plan.default and self.others.loaded(number)) or served
        return served

    def resident(self, version: str | None, caller: Caller | None) -> ServedModel | None:
        """As `choose`, but also any other version that is in memory."""
        served = self.choose(version, caller)
        return served or (
            self.others.loaded(int(version)) if version and version.isdecimal() else None
        )

    def holds(self, served: object) -> bool:
        return served is self.served or self.others.holds(served)

    @property
    def is_split(self) -> bool:
        return bool(self.plan.traffic.split)

    @property
    def is_stateful(self) -> bool:
        return self.plan.versions[self.plan.default].settings.is_stateful

    async def version(self, version: str | None) -> ServedModel:
        """Any kept version. One that is not in memory is loaded first."""
        while not (self._is_gone or self.plan.unloaded or self._serves(version)):
            if version is None or self.number(version) == self.plan.default:
                if self.served is not None:
                    await self.settled()
                await self.make_resident()
                if version is None or self.served is None or self._serves(version):
                    break
            if other := await self.others.get(self.plan, self.number(version)):
                return other
        return self.current()

    def _serves(self, version: str | None) -> bool:
        return self.served is not None and version in (None, self.served.version)

    async def _load_default(self, plan: Plan) -> None:
        try:
            if self._slot is None:
                file = plan.versions[plan.default].file
                self._claim(self._size or Size(await asyncio.to_thread(model_bytes, file)))
            previous = self.served.loaded if self.served else None
            loaded = await self._loader.load(plan, plan.default, previous, is_awaited=self._is_lazy)
            await self._loader.record_last_good(plan.id, plan.default, loaded, is_default=True)
            self._switch(plan.default, loaded)
        except LoadFailure as failure:
            if self.served and plan.has_removed(int(self.served.version), self.served.loaded.spec):
                self.served = None
            if self.served is None and (accepted := await self._loader.load_last_good(plan, None)):
                self._switch(*accepted)
            self._fail(plan.default, failure)
        finally:
            if self._loading is asyncio.current_task():
                self._loading, self._is_lazy = None, False
                if self.served is None:
                    self._drop()

    def _stop_loading(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
            self._loading = None

    def _claim(self, size: Size) -> Slot:
        if self._slot is None:
            self._slot = self._loader.residency.claim(self.plan.id, size, self._evict)
        return self._slot

    def _switch(self, number: int, loaded: LoadedModel) -> None:
        level = logging.DEBUG if self._is_lazy else logging.INFO  # that may be for each request
        slot = self._claim(loaded.size)
        self.served = self._loader.serve(self.plan.id, number, loaded, slot)
        self.failure, self.summary, self._size = None, loaded.summary, loaded.size
        self._is_lazy, self._summarised = False, loaded.watched
        self._log(level, "model %r: serving version %d", number)
        self._log_notices()
        self._loader.residency.confirm(slot, loaded.size)

    def _evict(self) -> bool:
        is_needed = self._loading or self._waiting or self.plan.on_trial
        if self.served is None or self.served.leases or is_needed:
            return False
        self._loader.metrics.meter(self.plan.id, self.served.version).evicted()
        self._drop()
        self._is_lazy = True
        return True

    def _drop(self) -> None:
        self.served = None
        if self._slot is not None:
            self._loader.residency.release(self._slot)
            self._slot = None
