"""Run loads off the event loop, and give each loaded model its scheduler."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from shapeserve.errors import InvalidSettings, NotReady
from shapeserve.runtime.footprint import Footprint
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.desired_state import Plan
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.preparing import Preparer, warm_up
from shapeserve.serving.lifecycle.residency import Residency, Slot
from shapeserve.serving.lifecycle.served_model import (
    LoadedModel,
    LoadedPipeline,
    LoadFailure,
    ServedModel,
    Trial,
    retry_time,
)
from shapeserve.serving.lifecycle.served_text import ServedText
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.metrics.shared import Metrics
from shapeserve.serving.scheduling.batcher import Batcher
from shapeserve.serving.scheduling.contention import Contention
from shapeserve.serving.scheduling.scheduler import QueueLimits, Scheduler, Supervision
from shapeserve.serving.scheduling.text_batcher import TextBatcher
from shapeserve.serving.supervision.crashes import Crashes, crash_key
from shapeserve.serving.supervision.watchdog import Watchdog
from shapeserve.serving.supervision.worker_status import model_label

_LOADS_AT_ONCE = 2  # from a model's file, which takes a few times its size for a moment
_OPENS_AT_ONCE = 4  # of prepared copies, which must not wait behind those
_MAX_INSTANCES = 16  # in one worker

# Prepares a model where a crash or a hang does no harm. True asks it to ignore an earlier result.
TrialLoad = Callable[[str, LoadSpec, bool], Awaitable[Trial]]


class Loader:
    def __init__(
        self,
        settings: Settings,
        preparer: Preparer,
        residency: Residency,
        metrics: Metrics,
        contention: Contention,
        watchdog: Watchdog,
        crashes: Crashes,
        trial_load: TrialLoad | None,
    ) -> None:
        self.watchdog, self.crashes = watchdog, crashes
        self._settings, self.metrics, self._contention = settings, metrics, contention
        self.preparer, self.residency, self._trial_load = preparer, residency, trial_load
        self.needs_sweep = True  # whether the cache may hold something that nothing needs
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._opens = asyncio.Semaphore(_OPENS_AT_ONCE)

    async def load(
        self,
        plan: Plan,
        number: int,
        previous: LoadedModel | None,
        *,
        afresh: bool = False,
        is_awaited: bool = False,
    ) -> LoadedModel:
        """Raises `LoadFailure`. A load that `is_awaited` by a request skips the warm-up."""
        spec = self._admitted(plan, number, afresh)
        with self.watchdog.status.loading():
            loaded = await self._load(plan.id, spec, previous, afresh)
        if (
            previous
            and previous.text
            and previous.spec.file == spec.file
            and (why := loaded.summary.why_no_text)
        ):
            # A file beside the model has gone bad, so what was loaded serves on.
            raise LoadFailure(InvalidSettings(f"it would take no text: {why}"), loaded.watched)
        if previous and previous.summary.image and (why := loaded.summary.why_no_image):
            same_files = replace(previous.spec, image_files=spec.image_files) == spec
            if same_files:  # likewise; but a resize, or another model, may well take no photos
                raise LoadFailure(
                    InvalidSettings(f"it would take no photos: {why}"), loaded.watched
                )
        if not is_awaited:
            await asyncio.to_thread(warm_up, loaded)
        return loaded

    def taken_out(self, id: str, number: int, spec: LoadSpec) -> LoadFailure | None:
        """Why this version must not serve just now, if it has crashed too many workers."""
        found = self.crashes.taken_out(crash_key(id, number, spec))
        return LoadFailure(found[0], retry_at=found[1]) if found else None

    async def _load(
        self, id: str, spec: LoadSpec, previous: LoadedModel | None, afresh: bool
    ) -> LoadedModel:
        same_file = previous and replace(previous.spec, resize=spec.resize) == spec
        if previous and same_file and not previous.is_stale():
            return await asyncio.to_thread(self.preparer.load, id, spec, previous, None)
        if not (self._trial_load and self._runs_other_code(spec)):
            async with self._opens:
                if loaded := await asyncio.to_thread(self.preparer.open_cached, id, spec):
                    return loaded
        self.needs_sweep = True
        trial = await self._try_out(id, spec, afresh)
        async with self._loads:
            return await asyncio.to_thread(self.preparer.load, id, spec, None, trial)

    async def _try_out(self, id: str, spec: LoadSpec, afresh: bool) -> Trial | None:
        try:
            return await self._trial_load(id, spec, afresh) if self._trial_load else None
        except OSError as error:
            failure = NotReady(f"cannot start the trial load: {error.strerror}")
            raise LoadFailure(failure, retry_at=retry_time(time.monotonic())) from None

    async def load_pipeline(self, plan: Plan, *, afresh: bool = False) -> LoadedPipeline:
        """Its own files only. The models of its steps load by themselves."""
        spec = self._admitted(plan, plan.default, afresh)
        with self.watchdog.status.loading():
            if spec.settings.hooks:
                await self._try_out(plan.id, spec, afresh)
            loaded = await asyncio.to_thread(self.preparer.load_pipeline, spec)
        self._label(plan.id, plan.default, loaded)
        return loaded

    def _admitted(self, plan: Plan, number: int, afresh: bool) -> LoadSpec:
        if plan.error is not None:
            raise LoadFailure(InvalidSettings(plan.error))
        spec = plan.versions[number]
        if afresh:
            self.crashes.forgive(crash_key(plan.id, number, spec))
        if failure := self.taken_out(plan.id, number, spec):
            raise failure
        return spec

    def _label(self, id: str, number: int, loaded: LoadedModel | LoadedPipeline) -> bytes:
        """By which a crash, in a run or in a hook, is laid to this version."""
        label = model_label(crash_key(id, number, loaded.spec), id, number)
        if loaded.hooks is not None:
            loaded.hooks.supervision = self.watchdog.status, label
        return label

    def _runs_other_code(self, spec: LoadSpec) -> bool:
        """Hooks, libraries and drivers may have changed since the copy was made, and may crash."""
        own = spec.settings
        device = (own.device or self._settings.device).lower()
        return bool(own.hooks or own.custom_op_libraries) or device != "cpu"

    async def load_last_good(
        self, plan: Plan, number: int | None
    ) -> tuple[int, LoadedModel] | None:
        """What served before the files went bad, in this process or another."""
        async with self._opens:
            with self.watchdog.status.loading():
                found = await asyncio.to_thread(self.preparer.open_accepted, plan.id, number)
        if found and number is None and plan.has_removed(found[0], found[1].spec):
            return await self.load_last_good(plan, plan.default)
        return None if found and self.taken_out(plan.id, found[0], found[1].spec) else found

    async def record_last_good(
        self, id: str, number: int, loaded: LoadedModel, *, is_default: bool
    ) -> None:
        """Record what to fall back on, should the model's files go bad."""
        if (copy := loaded.copy) is not None:
            accept = self.preparer.cache.accept
            if await asyncio.to_thread(accept, id, number, copy, is_default=is_default):
                self.needs_sweep = True

    def serve(self, id: str, number: int, loaded: LoadedModel, slot: Slot) -> ServedModel:
        (meter := self.metrics.meter(id, str(number))).loaded()
        return self._serve(id, number, loaded, slot, meter, self._contention)

    def serve_copies(self, served: ServedModel, slot: Slot) -> ServedModel:
        """The same model as a shadow. No metric counts its runs, and none is on the event loop."""
        text = served.loaded.text and replace(served.loaded.text, latency_program=None)
        loaded = replace(served.loaded, latency_program=None, text=text)
        return self._serve(served.id, int(served.version), loaded, slot, Meter.unread(), None)

    def _serve(
        self,
        id: str,
        number: int,
        loaded: LoadedModel,
        slot: Slot,
        meter: Meter,
        contention: Contention | None,
    ) -> ServedModel:
        own, server = loaded.spec.settings, self._settings
        limits = QueueLimits(
            own.max_batch_size or server.max_batch_size,
            min(own.max_queue or server.max_queue, server.max_queue),
            min(math.ceil(own.instances / (server.workers or 1)), _MAX_INSTANCES),
            own.priority_levels or math.inf,
            own.default_priority or math.inf,
        )
        footprint = Footprint(loaded.program, server.max_tensor_bytes, self.watchdog.max_run_bytes)
        batcher = Batcher(
            loaded.program, loaded.latency_program, loaded.batching, loaded.padding, footprint
        )
        supervision = Supervision(self.watchdog, id, self._label(id, number, loaded))
        scheduler, text = Scheduler(batcher, limits, meter, contention, supervision), None
        if loaded.text is not None:
            texts = TextBatcher(loaded.text, loaded.program.origin.context.threads or 1)
            queue = Scheduler(texts, limits, meter.for_texts(), contention, supervision)
            text = ServedText(id, str(number), own, loaded.text, queue, meter)
        return ServedModel(
            id, str(number), loaded, scheduler, slot, meter, text, server.max_state_bytes
        )
