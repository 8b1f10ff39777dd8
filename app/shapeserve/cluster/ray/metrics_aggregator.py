"""The metrics of all replicas, added up in one place so that no scrape sees a counter fall."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from shapeserve.api.services import Services
from shapeserve.errors import NotReady
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.metrics.counts import Counts
from shapeserve.serving.metrics.meter import GAUGES, LAST_RUN_AT
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.state.store import Store
from shapeserve.tensors.dtypes import Array

_REPORT_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
_SILENT_SECONDS = 15.0  # then a replica is taken for dead

# Calls a method of the aggregator with a replica's counts. None if it cannot be reached.
AggregatorCall = Callable[[str, Array], Awaitable[Any]]


class ReplicaServices(Services):
    """A replica serves whether or not the aggregator can be reached."""

    def __init__(self, settings: Settings, store: Store, call_aggregator: AggregatorCall) -> None:
        super().__init__(settings, store, open_source(settings))
        self.admission.max_stream_bytes = settings.max_body_bytes  # Ray has no flow control
        self._call_aggregator = call_aggregator
        self._telling = asyncio.Lock()  # reports must arrive in order

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        reporting = asyncio.create_task(self._keep_reporting())
        try:
            async with super().running():
                await self.manager.first_loads_ended.wait()  # Ray sends requests from here on
                yield
                reporting.cancel()
                await self._tell("retire")
        finally:
            reporting.cancel()

    async def counts(self) -> Counts:
        total: Counts | None = await self._tell("total")
        if total is None:
            raise NotReady("the replicas' metrics cannot be added up just now")
        return total

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._tell("report")

    async def _tell(self, method: str) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS), self._telling:
                counts = np.concatenate(self.metrics.counts().blocks)
                return await self._call_aggregator(method, counts)
        return None


class _Report(NamedTuple):
    counts: Array
    heard_at: float


class MetricsAggregator:
    """Each report has all that its replica ever counted, so a lost one does no harm."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}
        self._retired: set[str] = set()
        self._retired_counts: list[Array] = []

    async def report(self, replica: str, counts: Array) -> None:
        if replica not in self._retired:
            self._reports[replica] = _Report(counts, time.monotonic())

    async def retire(self, replica: str, counts: Array) -> None:
        self._reports.pop(replica, None)
        self._retired.add(replica)
        self._retired_counts = [_added([*self._retired_counts, _at_rest(counts)])]

    async def total(self, replica: str, counts: Array) -> Counts:
        await self.report(replica, counts)
        since = time.monotonic() - _SILENT_SECONDS
        live = [each.counts for each in self._reports.values() if each.heard_at > since]
        dead = [_at_rest(each.counts) for each in self._reports.values() if each.heard_at <= since]
        sums = _added([*live, *dead, *self._retired_counts])
        return Counts([sums], workers=max(len(live), 1), restarts=len(dead))


def _at_rest(counts: Array) -> Array:
    counts = counts.copy()
    counts["cells"][:, GAUGES] = 0
    return counts


def _added(reports: Iterable[Array]) -> Array:
    """One block for each model and version."""
    blocks = np.concatenate(list(reports))
    _, firsts, places = np.unique(
        blocks[["name", "version"]], return_index=True, return_inverse=True
    )
    sums = blocks[firsts]
    for field in ("cells", "inherited"):
        sums[field] = 0
        np.add.at(sums[field], places, blocks[field])
    last_runs = sums["cells"][:, LAST_RUN_AT]
    last_runs[:] = 0
    np.maximum.at(last_runs, places, blocks["cells"][:, LAST_RUN_AT])
    return sums
