"""Put one server's parts together. HTTP, the fast path and gRPC all work with this."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from shapeserve.api.auth import Auth
from shapeserve.api.core.access_log import AccessLog
from shapeserve.api.core.forwarding import answer_forwarded
from shapeserve.api.core.handler import Handler
from shapeserve.api.core.request_context import Admission
from shapeserve.host import usable_memory
from shapeserve.serving.cache.model_cache import ModelCache
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.loader import Loader, TrialLoad
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.preparing import Preparer
from shapeserve.serving.lifecycle.residency import Residency, model_budget
from shapeserve.serving.memory import keep_trimming
from shapeserve.serving.metrics.counts import Counts
from shapeserve.serving.metrics.shared import Metrics
from shapeserve.serving.peers.links import Links
from shapeserve.serving.peers.worker_group import WorkerGroup
from shapeserve.serving.rollouts.shadows import Shadows
from shapeserve.serving.scheduling.contention import Contention
from shapeserve.serving.sequences.claims import Claims
from shapeserve.serving.sequences.directory import Directory
from shapeserve.serving.sequences.sequences import Sequences
from shapeserve.serving.sources.source import Source
from shapeserve.serving.state.store import Store
from shapeserve.serving.supervision.crashes import Crashes
from shapeserve.serving.supervision.watchdog import Watchdog
from shapeserve.serving.supervision.worker_status import WorkerStatus
from shapeserve.serving.training.jobs import Jobs


class Services:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        source: Source,
        workers: int = 1,
        trial_load: TrialLoad | None = None,
    ) -> None:
        """Raises if a key file, the path or the stored state is unusable. Call before forking."""
        self.settings, self.model_keys = settings, settings.model_keys
        self.group = WorkerGroup(workers)
        self.metrics = Metrics(workers, slots := self.group.slots)
        self.contention = Contention()
        self.preparer = Preparer(settings, ModelCache(settings, source.owner))
        self.residency = Residency(model_budget(settings), self.group)
        max_run_bytes = settings.max_run_bytes or usable_memory() // 4
        self.watchdog, self.crashes = Watchdog(WorkerStatus(slots), max_run_bytes), Crashes()
        loader = Loader(
            settings,
            self.preparer,
            self.residency,
            self.metrics,
            self.contention,
            self.watchdog,
            self.crashes,
            trial_load,
        )
        self.manager = ModelManager(settings, source, store, loader, self.group)
        self.admin = Admin(self.manager)
        self.jobs = Jobs(self.admin)
        self.admission = Admission(settings, Auth(settings, store))
        self.watchdog.request_bytes = lambda: self.admission.held_bytes
        self.shadows = Shadows(self.manager, self.contention)
        directory = Directory(self.group, settings.max_sequences)
        self.sequences = Sequences(self.manager, directory, Claims(store, source.owner))
        self.links = Links(self.group)
        self.handler = Handler(self.manager, self.shadows, self.sequences, self.links)
        self.access_log = AccessLog(settings, self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter in each worker."""
        self.admission.restart()
        works = (
            keep_trimming(),
            self.watchdog.keep_watching(self.manager.take_out_crashing),
            self.shadows.keep_running(),
            self.shadows.keep_writing(),
        )
        tasks = [asyncio.create_task(work) for work in works]
        try:
            answer = partial(answer_forwarded, self.admission, self.handler.handle)
            with self.access_log.running(), self.links.listening(answer):
                async with self.manager.running(), self.jobs.running(), self.sequences.running():
                    yield
        finally:
            for task in tasks:
                task.cancel()

    async def counts(self) -> Counts:
        """Every worker's metrics. They may have to be fetched, so check the caller's key first."""
        return self.metrics.counts()
