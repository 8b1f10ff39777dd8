"""Counters in memory that the workers share, so any of them can report for all.

Each worker writes only its own region, and a replacement carries on from the
counts of the worker that died.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from shapeserve.serving.meter import (
    BATCH,
    CELLS,
    DEPTH_AT,
    LAST_RUN_AT,
    LATENCY,
    MODEL_CELLS,
    OUTCOMES,
    QUEUE,
    Histogram,
    Meter,
    Statistics,
)
from shapeserve.tensors.dtypes import Array

__all__ = ["Meter", "Metrics"]

STATES = ("loading", "ready", "failed", "unloaded")

_MAX_BLOCKS = 8192  # later meters count under the empty name; untouched pages cost nothing
_VERSIONS_REMEMBERED = 16  # for each model; then a new version takes over an idle one's block
_BLOCK = np.dtype(
    [
        ("name", "S256"),
        ("version", "S24"),
        ("cells", "f8", CELLS),
        ("inherited", "f8", MODEL_CELLS),  # what the block had counted for earlier versions
    ]
)
_REGION = np.dtype([("used", "i8"), ("restarts", "i8"), ("blocks", _BLOCK, _MAX_BLOCKS)])

Label = tuple[str, str]  # model and version


class Metrics:
    """Make it before forking; then each worker calls `claim` with its own slot."""

    def __init__(self, workers: int = 1) -> None:
        self._regions = np.frombuffer(mmap.mmap(-1, workers * _REGION.itemsize), _REGION)
        self._regions["used"] = 1
        self.claim(0)

    def claim(self, slot: int) -> None:
        self._slot = slot
        self._own: dict[Label, Array] = {_label(block): block for block in self._blocks(slot)}
        self._meters = {label: Meter(block["cells"]) for label, block in self._own.items()}

    def worker_died(self, slot: int) -> None:
        self._regions["restarts"][slot] += 1
        self._blocks(slot)["cells"][:, DEPTH_AT] = 0

    def meter(self, model: str, version: str = "") -> Meter:
        """Only for ids that exist, or a caller could make up labels. "" is for all the others."""
        if (meter := self._meters.get((model, version))) is None:
            if (block := self._idle_block(model)) is not None:
                block["inherited"] = block["cells"][:MODEL_CELLS]
                block["cells"][MODEL_CELLS:] = 0
                block["version"] = version.encode()
            elif (used := int(self._regions["used"][self._slot])) < _MAX_BLOCKS:
                block = self._regions["blocks"][self._slot][used]
                block["name"], block["version"] = model.encode(), version.encode()
                self._regions["used"][self._slot] += 1
            else:
                return self._meters["", ""]
            self._own[model, version] = block
            meter = self._meters[model, version] = Meter(block["cells"])
        return meter

    def _idle_block(self, model: str) -> Array | None:
        """A block of the same model keeps that model's sums from ever going down."""
        labels = [label for label in self._own if label[0] == model and label[1]]
        if len(labels) < _VERSIONS_REMEMBERED:
            return None
        for label in labels:
            # A version that is loaded holds its meter, and any other meter ends here.
            if (held := weakref.ref(self._meters.pop(label))()) is None:
                return self._own.pop(label)
            self._meters[label] = held
        return None

    def statistics(self, model: str | None = None) -> dict[Label, Statistics]:
        """Every worker's counts, summed for each version of one model or of all."""
        totals: dict[Label, Array] = defaultdict(lambda: np.zeros(CELLS))
        for slot in range(len(self._regions)):
            blocks = self._blocks(slot)
            for block in blocks if model is None else blocks[blocks["name"] == model.encode()]:
                total = totals[_label(block)]
                last_run = max(total[LAST_RUN_AT], block["cells"][LAST_RUN_AT])
                total += block["cells"]
                total[:MODEL_CELLS] -= block["inherited"]
                total[LAST_RUN_AT] = last_run
        return {label: Statistics(total.tolist()) for label, total in totals.items()}

    def families(self, states: Mapping[str, str]) -> Iterator[Metric]:
        """Every worker's counts, summed, for the models in `states`."""
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(CELLS))
        for slot in range(len(self._regions)):
            for block in self._blocks(slot):
                totals[_label(block)[0]] += block["cells"]
        shown = {model: totals[model].tolist() for model in ("", *states)}

        requests = CounterMetricFamily(
            "shapeserve_requests", "Inference requests.", labels=["model", "outcome"]
        )
        for model, cells in shown.items():
            for outcome, count in zip(OUTCOMES, cells, strict=False):
                if count or (model and outcome == "ok"):
                    requests.add_metric([model, outcome], count)
        yield requests
        del shown[""]
        for histogram in (LATENCY, QUEUE, BATCH):
            yield _histogram_family(histogram, shown)

        depth = GaugeMetricFamily("shapeserve_queue_depth", "Requests waiting.", labels=["model"])
        state = GaugeMetricFamily(
            "shapeserve_model_state", "1 for the model's state.", labels=["model", "state"]
        )
        for model, cells in shown.items():
            depth.add_metric([model], cells[DEPTH_AT])
            for name in STATES:
                state.add_metric([model, name], states[model] == name)
        yield from (depth, state)
        yield GaugeMetricFamily("shapeserve_workers", "Worker processes.", len(self._regions))
        restarts = int(self._regions["restarts"].sum())
        yield CounterMetricFamily("shapeserve_worker_restarts", "Workers replaced.", restarts)

    def _blocks(self, slot: int) -> Array:
        blocks: Array = self._regions["blocks"][slot][: self._regions["used"][slot]]
        return blocks


def _label(block: Array) -> Label:
    return bytes(block["name"]).decode(errors="replace"), bytes(block["version"]).decode()


def _histogram_family(histogram: Histogram, models: Mapping[str, list[float]]) -> Metric:
    family = HistogramMetricFamily(f"shapeserve_{histogram.name}", histogram.help, labels=["model"])
    edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    for model, cells in models.items():
        counts = accumulate(cells[histogram.start : histogram.sum_at])
        family.add_metric([model], list(zip(edges, counts, strict=True)), cells[histogram.sum_at])
    return family
