"""A model's versions other than the default.

One that is on trial, as a staged version is, stays in memory. Any other loads when asked for, and
goes when idle.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from shapeserve.errors import NotReady
from shapeserve.serving.lifecycle.desired_state import Plan
from shapeserve.serving.lifecycle.loader import Loader
from shapeserve.serving.lifecycle.residency import Size
from shapeserve.serving.lifecycle.served_model import LoadFailure, ServedModel

log = logging.getLogger(__name__)

_IDLE_SECONDS = 5.0


class _Version:
    def __init__(self, plan: Plan, number: int, loader: Loader, evict: Callable[[], bool]) -> None:
        self.wanted = plan.versions[number], plan.error
        self.served: ServedModel | None = None
        self.failure: LoadFailure | None = None
        self.shadow: ServedModel | None = None
        self.waiting, self.is_on_trial = 0, number in plan.on_trial
        self.slot = loader.residency.claim(f"{plan.id}/{number}", Size(), evict)
        self.load = asyncio.create_task(self._load(plan, number, loader))

    @property
    def is_in_use(self) -> bool:
        is_held = self.served and (self.served.leases or self.is_on_trial)
        return bool(self.waiting or not self.load.done() or is_held)

    def is_stale(self) -> bool:
        """One on trial is never idle, so it must follow its files as the default does."""
        if self.served and self.is_on_trial and not self.served.loaded.is_outdated:
            return self.served.loaded.is_stale()
        return self.failure is not None and self.failure.is_stale()

    def has_changed(self, plan: Plan, number: int) -> bool:
        if self.wanted != (plan.versions[number], plan.error):
            return True
        return bool(
            self.served and not self.served.loaded.is_outdated and self.served.loaded.is_stale()
        )

    def is_idle(self) -> bool:
        if self.is_in_use:
            self.slot.last_used[0] = time.monotonic()
            return False
        if self.slot.last_used[0] > time.monotonic() - _IDLE_SECONDS:
            return False
        model = self.served
        return not (model and model.settings.keeps_versions_loaded) or model.loaded.is_stale()

    async def _load(self, plan: Plan, number: int, loader: Loader) -> None:
        try:
            loaded = await loader.load(plan, number, None, is_awaited=not self.is_on_trial)
            await loader.record_last_good(plan.id, number, loaded, is_default=False)
        except LoadFailure as failure:
            if (accepted := await loader.load_last_good(plan, number)) is None:
                self.failure = failure.with_traceback(None)
                return
            log.error("model %r: version %d serves as it was: %s", plan.id, number, failure.error)
            loaded = accepted[1]
        self.served = loader.serve(plan.id, number, loaded, self.slot)
        loader.residency.confirm(self.slot, loaded.size)


class OtherVersions:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._versions: dict[int, _Version] = {}
        self.pinned: set[str] = set()  # by a pipeline's steps, so they are never idle

    def __bool__(self) -> bool:
        return bool(self._versions)

    async def get(self, plan: Plan, number: int) -> ServedModel | None:
        """None if it was deleted or changed during its load."""
        version = self._start(plan, number)
        version.waiting += 1
        try:
            await asyncio.wait([version.load])
        finally:
            version.waiting -= 1
        if version.failure is not None and self._versions.get(number) is version:
            raise NotReady(
                f"version {number} of model {plan.id!r} failed to load: {version.failure.error}"
            )
        if not version.load.cancelled():
            version.load.result()
        return version.served

    def loaded(self, number: int) -> ServedModel | None:
        return version.served if (version := self._versions.get(number)) else None

    def holds(self, served: object) -> bool:
        return any(version.served is served for version in self._versions.values())

    def shadow(self, plan: Plan) -> ServedModel | None:
        """The plan's shadow, with queues of its own for the copies."""
        if (version := self._versions.get(plan.traffic.shadow or 0)) is None:
            return None
        if version.shadow is None and version.served:
            version.shadow = self._loader.serve_copies(version.served, version.slot)
        return version.shadow

    def failures(self) -> dict[int, LoadFailure]:
        """Of those on trial."""
        return {n: v.failure for n, v in self._versions.items() if v.failure and v.is_on_trial}

    async def settled(self) -> None:
        while loads := [
            v.load for v in self._versions.values() if v.is_on_trial and not v.load.done()
        ]:
            await asyncio.wait(loads)

    def follow(self, plan: Plan | None) -> None:
        """Load those on trial, and drop those that are gone or idle."""
        for number, version in list(self._versions.items()):
            version.is_on_trial = plan is not None and number in plan.on_trial
            is_gone = plan is None or plan.unloaded or number not in plan.versions
            if str(number) in self.pinned and plan and not is_gone:
                is_gone = version.has_changed(plan, number)
            elif not (is_gone or version.is_on_trial):
                is_gone = version.is_idle()
            if is_gone:
                self._drop(number)
        if plan is not None:
            for number in plan.on_trial:
                self._start(plan, number)

    def _start(self, plan: Plan, number: int) -> _Version:
        version, wanted = self._versions.get(number), (plan.versions[number], plan.error)
        if version and (version.wanted != wanted or version.is_stale()):
            self._drop(number)
        if number not in self._versions:
            evict = partial(self._evict, number)
            self._versions[number] = _Version(plan, number, self._loader, evict)
        return self._versions[number]

    def drop_crashing(self) -> None:
        for number, version in list(self._versions.items()):
            served = version.served
            if served and self._loader.taken_out(served.id, number, served.loaded.spec):
                self._drop(number)

    def _evict(self, number: int) -> bool:
        if (version := self._versions.get(number)) is None or version.is_in_use:
            return False
        if version.served is not None:
            self._loader.metrics.meter(version.served.id, str(number)).evicted()
        self._drop(number)
        return True

    def _drop(self, number: int) -> None:
        version = self._versions.pop(number)
        version.load.cancel()
        self._loader.residency.release(version.slot)
