"""What ONNX Runtime does in process, with no server around it."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnxruntime as ort

from benchmarks.peers.catalog import CORES, THREADS, WORKERS, Config
from benchmarks.workloads import Workload

CANDIDATES = [replace(base, batch=size) for base in (THREADS, WORKERS) for size in (1, 4, 16, 64)]


class InProcess:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        # A pool each, or one process could be given two of the parallel runs in turn.
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in range(CORES)]

    def rows_per_second(self, config: Config, seconds: float) -> float:
        self._run(config, 0)  # loads and warms, so that the timed runs start together
        return self._run(config, seconds)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()

    def _run(self, config: Config, seconds: float) -> float:
        pools = self._pools[: config.workers]
        runs = [pool.submit(_rate, self._workload, config, seconds) for pool in pools]
        return sum(run.result() for run in runs)


@cache
def _session(model: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def _rate(workload: Workload, config: Config, seconds: float) -> float:
    session = _session(workload.model, config.threads)
    feeds = {name: array.repeat(config.batch, axis=0) for name, array in workload.feeds.items()}
    rows, started = 0, time.perf_counter()
    while True:
        session.run(None, feeds)
        rows += config.batch
        if (elapsed := time.perf_counter() - started) >= seconds:
            return rows / elapsed
