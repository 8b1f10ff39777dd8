"""Add up the workers' or replicas' counters, as statistics and as Prometheus metrics."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from shapeserve.serving.metrics.meter import (
    BATCH,
    CELLS,
    DEPTHS,
    EVICTIONS_AT,
    LAST_RUN_AT,
    LATENCY,
    LOADS_AT,
    MODEL_CELLS,
    OUTCOMES,
    QUEUE,
    SEQUENCES_AT,
    STAGES_AT,
    STATE_BYTES_AT,
    TOKENS_AT,
    Histogram,
    Stage,
    Statistics,
)
from shapeserve.tensors.dtypes import Array

STATES = ("loading", "ready", "available", "failed", "unloaded")

# The counts of one version of one model.
BLOCK = np.dtype(
    [
        ("name", "S384"),  # the longest file name, a dot, and the longest operator name
        ("version", "S24"),
        ("cells", "f8", CELLS),
        ("inherited", "f8", MODEL_CELLS),  # what the block had counted for earlier versions
    ]
)

Label = tuple[str, str]  # model and version


@dataclass(frozen=True)
class Counts:
    blocks: Sequence[Array]  # arrays of BLOCK, which add up to the whole
    workers: int
    restarts: int

    def statistics(self, model: str | None = None) -> dict[Label, Statistics]:
        """Every worker's counts, summed for each version of one model or of all."""
        return {label: Statistics(cells) for label, cells in self._by_version(model).items()}

    def _by_version(self, model: str | None) -> dict[Label, list[float]]:
        totals: dict[Label, Array] = defaultdict(lambda: np.zeros(CELLS))
        for blocks in self.blocks:
            for block in blocks if model is None else blocks[blocks["name"] == model.encode()]:
                total = totals[label_of(block)]
                last_run = max(total[LAST_RUN_AT], block["cells"][LAST_RUN_AT])
                total += block["cells"]
                total[:MODEL_CELLS] -= block["inherited"]
                total[LAST_RUN_AT] = last_run
        return {label: total.tolist() for label, total in totals.items()}

    def version_families(self, kept: Container[Label]) -> Iterator[Metric]:
        """Apart from the models' own series, which must not fall when a version goes."""
        shown = {label: cells for label, cells in self._by_version(None).items() if label in kept}
        labels = ["model", "version"]
        yield _outcome_family("version_requests", labels, shown)
        yield _histogram_family(LATENCY._replace(name=f"version_{LATENCY.name}"), labels, shown)

    def families(self, states: Mapping[str, str]) -> Iterator[Metric]:
        """Every worker's counts, summed, for those in `states` that have been used."""
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(CELLS))
        for blocks in self.blocks:
            for block in blocks:
                totals[label_of(block)[0]] += block["cells"]
        used = [model for model in states if states[model] != "available" or model in totals]
        shown = {model: totals[model].tolist() for model in ("", *used)}

        yield _outcome_family("requests", ["model"], {(m,): cells for m, cells in shown.items()})
        del shown[""]
        for histogram in (LATENCY, QUEUE, BATCH):
            yield _histogram_family(histogram, ["model"], {(m,): c for m, c in shown.items()})
        yield _stage_family(shown)

        depth = GaugeMetricFamily("shapeserve_queue_depth", "Requests waiting.", labels=["model"])
        state = GaugeMetricFamily(
            "shapeserve_model_state", "1 for the model's state.", labels=["model", "state"]
        )
        tokens = CounterMetricFamily(
            "shapeserve_tokens", "Tokens in the texts that were answered.", labels=["model"]
        )
        for model, cells in shown.items():
            depth.add_metric([model], sum(cells[DEPTHS]))
            if cells[TOKENS_AT]:
                tokens.add_metric([model], cells[TOKENS_AT])
            for name in STATES:
                state.add_metric([model, name], states[model] == name)
        yield from (depth, state, tokens)
        for name, at in ("loads", LOADS_AT), ("evictions", EVICTIONS_AT):
            total = sum(cells[at] for cells in totals.values())
            yield CounterMetricFamily(
                f"shapeserve_model_{name}", f"Model {name}, in any worker.", total
            )
        for name, about, at in (
            ("shapeserve_sequences", "Open sequences and WebSockets.", SEQUENCES_AT),
            ("shapeserve_state_bytes", "Bytes of their state.", STATE_BYTES_AT),
        ):
            yield GaugeMetricFamily(name, about, totals[""][at])
        yield GaugeMetricFamily("shapeserve_workers", "Worker processes.", self.workers)
        yield CounterMetricFamily("shapeserve_worker_restarts", "Workers replaced.", self.restarts)


def label_of(block: Array) -> Label:
    return bytes(block["name"]).decode(), bytes(block["version"]).decode()


def _outcome_family(name: str, labels: list[str], series: Mapping[Any, list[float]]) -> Metric:
    family = CounterMetricFamily(
        f"shapeserve_{name}", "Inference requests.", labels=[*labels, "outcome"]
    )
    for values, cells in series.items():
        for outcome, count in zip(OUTCOMES, cells, strict=False):
            if count or (values[0] and outcome == "ok"):
                family.add_metric([*values, outcome], count)
    return family


def _histogram_family(
    histogram: Histogram, labels: list[str], series: Mapping[Any, list[float]]
) -> Metric:
    family = HistogramMetricFamily(f"shapeserve_{histogram.name}", histogram.help, labels=labels)
    edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    for values, cells in series.items():
        counts = accumulate(cells[histogram.start : histogram.sum_at])
        family.add_metric(values, list(zip(edges, counts, strict=True)), cells[histogram.sum_at])
    return family


def _stage_family(models: Mapping[str, list[float]]) -> Metric:
    family = SummaryMetricFamily(
        "shapeserve_stage_seconds", "Time spent in each stage.", labels=["model", "stage"]
    )
    for model, cells in models.items():
        for stage in Stage:
            if count := int(cells[at := STAGES_AT + 2 * stage]):
                family.add_metric([model, stage.name.lower()], count, cells[at + 1])
    return family
