"""The counters of one model version in one worker, and their layout in shared memory."""

import copy
import threading
import time
from bisect import bisect_left
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from shapeserve import errors
from shapeserve.tensors.dtypes import Array

OUTCOMES = ("ok", "abandoned", *(getattr(errors, name).code for name in errors.__all__))
_OUTCOME_AT = {outcome: at for at, outcome in enumerate(OUTCOMES)}
_SUBSECOND = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
_SECONDS = (*_SUBSECOND, 1, 2.5, 10, 60)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Stage(IntEnum):
    DECODE, PREPROCESS, RUN, POSTPROCESS, ENCODE = range(5)


class Histogram(NamedTuple):
    """A count for each bound and for what is above them all, then the sum."""

    name: str
    help: str
    bounds: tuple[float, ...]
    start: int

    @property
    def sum_at(self) -> int:
        return self.start + len(self.bounds) + 1


LATENCY = Histogram(
    "request_seconds", "From a request's first byte to its reply.", _SECONDS, len(OUTCOMES)
)
QUEUE = Histogram("queue_seconds", "Time spent waiting to run.", _SECONDS, LATENCY.sum_at + 1)
BATCH = Histogram("batch_size", "Rows in each run.", _ROWS, QUEUE.sum_at + 1)
DEPTHS = slice(BATCH.sum_at + 1, BATCH.sum_at + 3)  # of the queues for tensors and for texts
SEQUENCES_AT, STATE_BYTES_AT = DEPTHS.stop, DEPTHS.stop + 1
GAUGES = slice(DEPTHS.start, STATE_BYTES_AT + 1)  # which end with their worker
LOADS_AT, EVICTIONS_AT, TOKENS_AT = range(GAUGES.stop, GAUGES.stop + 3)
STAGES_AT = TOKENS_AT + 1  # a count and a time for each
MODEL_CELLS = STAGES_AT + 2 * len(Stage)  # these are also summed over a model's versions

_FAILED_SECONDS_AT, _COMPUTE_AT, _ROWS_AT, LAST_RUN_AT, _RUNS_AT = range(
    MODEL_CELLS, MODEL_CELLS + 5
)
_RUN_STAGE_AT = STAGES_AT + 2 * Stage.RUN
# A count and a time for the runs of each size. Larger runs go under size 0.
_LARGEST_LISTED_RUN = 64
CELLS = _RUNS_AT + 2 * (_LARGEST_LISTED_RUN + 1)

# Every request comes through here, and a constant is quicker than a field.
_LATENCY_AT, _LATENCY_SUM_AT = LATENCY.start, LATENCY.sum_at
_QUEUE_AT, _QUEUE_SUM_AT = QUEUE.start, QUEUE.sum_at
_BATCH_AT, _BATCH_SUM_AT = BATCH.start, BATCH.sum_at


class Meter:
    def __init__(self, cells: Array) -> None:
        self._lock = threading.Lock()  # for `started`, which run threads call
        self._cells: Any = cells.data  # several times quicker to index than an array
        self._depth_at: int = DEPTHS.start

    @classmethod
    def unread(cls) -> "Meter":
        return cls(np.zeros(CELLS))

    def for_texts(self) -> "Meter":
        """The same counters, with the depth of the model's other queue."""
        meter = copy.copy(self)
        meter._depth_at += 1
        return meter

    def answered(self, outcome: str, seconds: float) -> None:
        cells = self._cells
        cells[_OUTCOME_AT[outcome]] += 1.0
        cells[_LATENCY_AT + bisect_left(_SECONDS, seconds)] += 1.0
        cells[_LATENCY_SUM_AT] += seconds
        if outcome != "ok":
            cells[_FAILED_SECONDS_AT] += seconds

    def passed(self, stage: Stage, since: float) -> float:
        """Gives the time, by `perf_counter`."""
        at, now = STAGES_AT + 2 * stage, time.perf_counter()
        self._cells[at] += 1.0
        self._cells[at + 1] += now - since
        return now

    def loaded(self) -> None:
        self._cells[LOADS_AT] += 1.0

    def evicted(self) -> None:
        self._cells[EVICTIONS_AT] += 1.0

    def set_depth(self, waiting: int) -> None:
        self._cells[self._depth_at] = waiting

    def set_sequences(self, count: int, state_bytes: int) -> None:
        self._cells[SEQUENCES_AT], self._cells[STATE_BYTES_AT] = count, state_bytes

    def count_tokens(self, count: int) -> None:
        self._cells[TOKENS_AT] += count

    def started(self, rows: int, waits: list[float]) -> None:
        cells = self._cells
        with self._lock:
            cells[_BATCH_AT + bisect_left(_ROWS, rows)] += 1.0
            cells[_BATCH_SUM_AT] += rows
            cells[_QUEUE_SUM_AT] += sum(waits)
            for seconds in waits:
                cells[_QUEUE_AT + bisect_left(_SECONDS, seconds)] += 1.0

    def ran(self, requests: int, rows: int, seconds: float) -> None:
        """Called on the event loop, after a run that answered so many requests."""
        cells = self._cells
        cells[_COMPUTE_AT] += requests * seconds
        cells[_RUN_STAGE_AT] += 1.0
        cells[_RUN_STAGE_AT + 1] += seconds
        cells[_ROWS_AT] += rows
        cells[LAST_RUN_AT] = time.time()
        at = _RUNS_AT + 2 * rows if rows <= _LARGEST_LISTED_RUN else _RUNS_AT
        cells[at] += 1.0
        cells[at + 1] += seconds


class Spent(NamedTuple):
    times: int
    seconds: float


class Statistics:
    """A meter's cells as named values."""

    def __init__(self, cells: list[float]) -> None:
        self.outcomes = dict(zip(OUTCOMES, map(int, cells), strict=False))
        self.failed = Spent(int(sum(cells[1 : len(OUTCOMES)])), cells[_FAILED_SECONDS_AT])
        answering = max(cells[LATENCY.sum_at] - self.failed.seconds, 0)
        self.succeeded = Spent(self.outcomes["ok"], answering)
        self.queued = Spent(int(sum(cells[QUEUE.start : QUEUE.sum_at])), cells[QUEUE.sum_at])
        self.computed = Spent(self.succeeded.times, cells[_COMPUTE_AT])
        self.waiting, self.rows = int(sum(cells[DEPTHS])), int(cells[_ROWS_AT])
        self.last_run = cells[LAST_RUN_AT]  # in seconds since 1970
        counts, seconds = cells[_RUNS_AT::2], cells[_RUNS_AT + 1 :: 2]
        self.runs = int(sum(counts))
        self.runs_by_size = {
            size: Spent(int(count), seconds[size])
            for size, count in enumerate(counts)
            if size and count
        }
