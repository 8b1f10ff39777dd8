"""A worker's background work: look for changes, drop what is idle, sweep the cache."""

import asyncio
import logging
import time
from contextlib import closing
from itertools import count
from typing import TYPE_CHECKING

from shapeserve.serving.pipelines.entry import Entry, PipelineEntry
from shapeserve.serving.sources.events import ScanTimer
from shapeserve.serving.sources.source import Source

if TYPE_CHECKING:
    from shapeserve.serving.lifecycle.manager import ModelManager

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 1.5  # scans go on this long after an event, since a change must be seen to end
_TIDIED_A_POLL = 200  # models, on average
_SWEEP_SECONDS = 2.0
_SWEEP_SHARE = 0.01  # of the time


class Poller:
    def __init__(self, manager: "ModelManager", source: Source, workers: int) -> None:
        self._manager, self._source, self._workers = manager, source, workers

    async def keep_polling(self) -> None:
        """A `poll_seconds` that the user set is kept to, whatever a scan costs."""
        manager = self._manager
        always, busy_until = "poll_seconds" in manager.settings.model_fields_set, 0.0
        with closing(ScanTimer(self._workers)) as timer:
            for polls in count():
                await asyncio.sleep(manager.settings.poll_seconds)
                try:
                    if timer.has_events():
                        busy_until = time.monotonic() + _SETTLING_SECONDS
                    is_busy = self._source.is_changing or time.monotonic() < busy_until
                    tidies = polls % (1 + len(manager.entries) // _TIDIED_A_POLL) == 0
                    if (tidies and self._tidy()) or always or is_busy or timer.is_due():
                        await asyncio.to_thread(self._watch, timer, list(manager.entries.values()))
                        await manager.refresh(patient=True)
                        timer.scanned(manager.scan_seconds)
                except Exception:
                    log.exception("could not check the models for changes")

    def _tidy(self) -> bool:
        """Drop idle versions, and say whether anything waits for the next scan."""
        manager = self._manager
        is_waiting = bool(manager.state_problem or self._source.problem)
        for entry in manager.entries.values():
            if isinstance(entry, PipelineEntry):
                entry.follow_steps()
            elif entry.others or entry.plan.on_trial:
                entry.others.follow(entry.plan)
            if entry.plan.is_downloading or (entry.failure and entry.failure.is_due):
                is_waiting = True
        return is_waiting

    def _watch(self, timer: ScanTimer, entries: list[Entry]) -> None:
        loads = filter(None, (entry.last_load for entry in entries))
        read = (path for load in loads for path in load.watched)
        timer.watch({*self._source.folders(), *(path.parent for path in read)})

    async def keep_sweeping(self) -> None:
        manager, pause = self._manager, _SWEEP_SECONDS
        await manager.first_loads_ended.wait()
        while True:
            await asyncio.sleep(pause)
            if manager.loader.needs_sweep and not (self._source.problem or manager.state_problem):
                manager.loader.needs_sweep, started = False, time.monotonic()
                versions = {id: entry.plan.kept_versions for id, entry in manager.entries.items()}
                if await asyncio.to_thread(manager.loader.preparer.cache.sweep, versions):
                    manager.loader.needs_sweep = True
                pause = max(_SWEEP_SECONDS, (time.monotonic() - started) / _SWEEP_SHARE)
