"""Counters in memory that the workers share, so any of them can report for all.

Each worker writes only its own region, and a replacement carries on from the
counts of the worker that died.
"""

import mmap
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from shapeserve import errors
from shapeserve.tensors.dtypes import Array

STATES = ("loading", "ready", "failed", "unloaded")
_OUTCOMES = ("ok", "abandoned", *(getattr(errors, name).code for name in errors.__all__))
_OUTCOME_AT = {outcome: at for at, outcome in enumerate(_OUTCOMES)}
_SECONDS = (
    1e-4,
    2.5e-4,
    5e-4,
    1e-3,
    2.5e-3,
    5e-3,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    60,
)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Histogram(NamedTuple):
    """A count for each bound and for what is above them all, then the sum."""

    name: str
    help: str
    bounds: tuple[float, ...]
    start: int

    @property
    def sum_at(self) -> int:
        return self.start + len(self.bounds) + 1


_LATENCY = _Histogram(
    "request_seconds", "From a request's first byte to its reply.", _SECONDS, len(_OUTCOMES)
)
_QUEUE = _Histogram("queue_seconds", "Time spent waiting to run.", _SECONDS, _LATENCY.sum_at + 1)
_BATCH = _Histogram("batch_size", "Rows in each run.", _ROWS, _QUEUE.sum_at + 1)
_DEPTH_AT = _BATCH.sum_at + 1
_COMPUTE_AT = _DEPTH_AT + 1
_CELLS = _COMPUTE_AT + 1

_NAME_BYTES = 256
_MAX_MODELS = 8192  # later ones count under the empty name; untouched pages cost nothing
_BLOCK = np.dtype([("name", f"S{_NAME_BYTES}"), ("version", "S24"), ("cells", "f8", _CELLS)])
_REGION = np.dtype([("used", "i8"), ("restarts", "i8"), ("blocks", _BLOCK, _MAX_MODELS)])


class Meter:
    """One model's counters in one worker."""

    def __init__(self, cells: Array) -> None:
        self.lock = threading.Lock()  # held for `queued` and `started`, which run threads call
        self._cells = cells.data  # several times quicker to index than an array

    def answered(self, outcome: str, seconds: float) -> None:
        self._cells[_OUTCOME_AT[outcome]] += 1
        self._observe(_LATENCY, seconds)

    def queued(self, change: int) -> None:
        self._cells[_DEPTH_AT] += change

    def started(self, rows: int, waits: list[float]) -> None:
        self.queued(-len(waits))
        self._observe(_BATCH, rows)
        for seconds in waits:
            self._observe(_QUEUE, seconds)

    def ran(self, requests: int, rows: int, seconds: float) -> None:
        """Called on the event loop, after a run that answered so many requests."""
        self._cells[_COMPUTE_AT] += requests * seconds  # type: ignore[call-overload]

    def _observe(self, histogram: _Histogram, value: float) -> None:
        _, _, bounds, start = histogram
        self._cells[start + bisect_left(bounds, value)] += 1
        self._cells[start + len(bounds) + 1] += value  # type: ignore[call-overload]


class Metrics:
    """Make it before forking; then each worker calls `claim` with its own slot."""

    def __init__(self, workers: int = 1) -> None:
        self._regions = np.frombuffer(mmap.mmap(-1, workers * _REGION.itemsize), _REGION)
        self._regions["used"] = 1
        self.claim(0)

    def claim(self, slot: int) -> None:
        self._slot = slot
        blocks = self._blocks(slot)
        self._meters = {_label(block): Meter(block["cells"]) for block in blocks}

    def worker_died(self, slot: int) -> None:
        self._regions["restarts"][slot] += 1
        self._blocks(slot)["cells"][:, _DEPTH_AT] = 0

    def meter(self, model: str, version: str = "") -> Meter:
        """Only for ids that exist, or a caller could make up labels. "" is for all the others."""
        if (meter := self._meters.get((model, version))) is None:
            used = int(self._regions["used"][self._slot])
            if used == _MAX_MODELS:
                return self._meters["", ""]
            block = self._regions["blocks"][self._slot][used]
            block["name"], block["version"] = model.encode(), version.encode()
            self._regions["used"][self._slot] += 1
            meter = self._meters[model, version] = Meter(block["cells"])
        return meter

    def families(self, states: Mapping[str, str]) -> Iterator[Metric]:
        """Every worker's counts, summed, for the models in `states`."""
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(_CELLS))
        for slot in range(len(self._regions)):
            for block in self._blocks(slot):
                totals[_label(block)[0]] += block["cells"]
        shown = {model: totals[model].tolist() for model in ("", *states)}

        requests = CounterMetricFamily(
            "shapeserve_requests", "Inference requests.", labels=["model", "outcome"]
        )
        for model, cells in shown.items():
            for outcome, count in zip(_OUTCOMES, cells, strict=False):
                if count or (model and outcome == "ok"):
                    requests.add_metric([model, outcome], count)
        yield requests
        del shown[""]
        for histogram in (_LATENCY, _QUEUE, _BATCH):
            yield _histogram_family(histogram, shown)

        depth = GaugeMetricFamily("shapeserve_queue_depth", "Requests waiting.", labels=["model"])
        state = GaugeMetricFamily(
            "shapeserve_model_state", "1 for the model's state.", labels=["model", "state"]
        )
        for model, cells in shown.items():
            depth.add_metric([model], cells[_DEPTH_AT])
            for name in STATES:
                state.add_metric([model, name], states[model] == name)
        yield from (depth, state)
        yield GaugeMetricFamily("shapeserve_workers", "Worker processes.", len(self._regions))
        restarts = int(self._regions["restarts"].sum())
        yield CounterMetricFamily("shapeserve_worker_restarts", "Workers replaced.", restarts)

    def _blocks(self, slot: int) -> Array:
        blocks: Array = self._regions["blocks"][slot][: self._regions["used"][slot]]
        return blocks


def _label(block: Array) -> tuple[str, str]:
    return bytes(block["name"]).decode(errors="replace"), bytes(block["version"]).decode()


def _histogram_family(histogram: _Histogram, models: Mapping[str, list[float]]) -> Metric:
    family = HistogramMetricFamily(f"shapeserve_{histogram.name}", histogram.help, labels=["model"])
    edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    for model, cells in models.items():
        counts = accumulate(cells[histogram.start : histogram.sum_at])
        family.add_metric([model], list(zip(edges, counts, strict=True)), cells[histogram.sum_at])
    return family
