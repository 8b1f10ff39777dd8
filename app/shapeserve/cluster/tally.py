"""The metrics of all replicas, added up in one place so that no scrape sees a counter fall."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from prometheus_client.core import Metric

from shapeserve.errors import NotReady
from shapeserve.serving.meter import DEPTH_AT, LAST_RUN_AT, Statistics
from shapeserve.serving.metrics import Label, Metrics
from shapeserve.tensors.dtypes import Array

REPORT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # then a replica is taken for dead


class Total(Metrics):
    """Only for reading. Replicas stand for workers, and the first has everybody's counts."""

    def __init__(self, blocks: Array, live: int, dead: int) -> None:
        self._counts = blocks
        self._regions = np.zeros(live, [("restarts", "i8")])
        self._regions["restarts"][0] = dead

    def _blocks(self, slot: int) -> Array:
        return self._counts[:0] if slot else self._counts


class ReplicaMetrics(Metrics):
    """Counts for one replica, and shows the total that was last fetched."""

    total: Total | None = None

    def counts(self) -> Array:
        return self._blocks(0).copy()

    def families(self, states: Mapping[str, str]) -> Iterator[Metric]:
        return self._shown().families(states)

    def statistics(self, model: str | None = None) -> dict[Label, Statistics]:
        return self._shown().statistics(model)

    def _shown(self) -> Total:
        if self.total is None:
            raise NotReady("the replicas' metrics cannot be added up just now")
        return self.total


class _Report(NamedTuple):
    counts: Array
    heard_at: float


class Tally:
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

    async def total(self, replica: str, counts: Array) -> Total:
        await self.report(replica, counts)
        since = time.monotonic() - _SILENT_SECONDS
        live = [each.counts for each in self._reports.values() if each.heard_at > since]
        dead = [_at_rest(each.counts) for each in self._reports.values() if each.heard_at <= since]
        return Total(_added([*live, *dead, *self._retired_counts]), max(len(live), 1), len(dead))


def _at_rest(counts: Array) -> Array:
    counts = counts.copy()
    counts["cells"][:, DEPTH_AT] = 0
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
