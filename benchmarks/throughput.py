"""Shapeserve with no flags, beside plain FastAPI and ONNX Runtime in process: `make bench`."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

import httpx
import numpy as np
import onnxruntime as ort

from benchmarks.harness import Request, Running, drive, serving, shapeserve
from benchmarks.workloads import NAMES, Workload, prepare

CONNECTIONS = 32
JSON = {"Content-Type": "application/json"}
BYTES = {"Content-Type": "application/octet-stream"}
PLAIN_FASTAPI = [sys.executable, "-m", "uvicorn", "benchmarks.plain_fastapi:app", "--no-access-log"]


def our_request(workload: Workload) -> tuple[Request, Callable]:
    if not workload.binary:
        body = json.dumps({"inputs": _lists(workload)}).encode()
        return Request("/predict", body, JSON), lambda reply: _first(reply["outputs"].values())
    [(name, array)] = workload.feeds.items()
    tensor = {"name": name, "shape": array.shape, "datatype": "FP32"}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": array.nbytes}}]})
    headers = BYTES | {"Inference-Header-Content-Length": str(len(head))}
    request = Request("/v2/models/model/infer", head.encode() + array.tobytes(), headers)
    return request, lambda reply: _first(reply["outputs"])


def plain_request(workload: Workload) -> tuple[Request, Callable]:
    request = (
        Request("/predict-bytes", workload.feeds["x"].tobytes(), BYTES)
        if workload.binary
        else Request("/predict", json.dumps(_lists(workload)).encode(), JSON)
    )
    return request, lambda reply: reply["output"]


def _lists(workload: Workload) -> dict[str, list]:
    return {name: array.tolist() for name, array in workload.feeds.items()}


def _first(tensors) -> list:
    return next(iter(tensors))["data"]


def measure(
    server: Running, request: Request, read: Callable, expected: np.ndarray, seconds: int
) -> tuple[float, float]:
    """Requests a second at many connections, and the median milliseconds at one."""
    reply = httpx.post(server.url + request.path, content=request.body, headers=request.headers)
    answer = np.reshape(read(reply.raise_for_status().json()), expected.shape)
    np.testing.assert_allclose(answer, expected, atol=1e-4 * np.abs(expected).max())
    drive(server.url, request, 2, 1)
    alone = drive(server.url, request, 1, max(1, seconds // 2))
    # A slow server needs time for several rounds, or most of its work would go uncounted.
    rounds = round(5 * CONNECTIONS * alone["median_ms"] / 1000)
    loaded = drive(server.url, request, CONNECTIONS, max(seconds, rounds))
    if any(run["refused"] or run["broken"] for run in (alone, loaded)):
        raise RuntimeError(f"requests failed: {alone}, {loaded}")
    return loaded["per_second"], alone["median_ms"]


def in_process(workload: Workload) -> tuple[np.ndarray, float]:
    """The right answer, and the most rows a second at any batch size."""
    session = ort.InferenceSession(workload.model)
    best = 0.0
    for batch in (1, 4, 16, 64):
        feeds = {name: array.repeat(batch, axis=0) for name, array in workload.feeds.items()}
        session.run(None, feeds)
        runs, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 0.5:
            session.run(None, feeds)
            runs += 1
        best = max(best, runs * batch / elapsed)
    return session.run(None, workload.feeds)[0], best


def compare(workload: Workload, seconds: int, repeats: int, flags: list[str]) -> str:
    expected, limit = in_process(workload)
    ours, plain = [], []
    for _ in range(repeats):
        with serving(shapeserve(workload.model, *flags)) as server:
            rate, latency = measure(server, *our_request(workload), expected, seconds)
            ours.append((rate, latency, server.ready_seconds, max(server.memory_mb())))
        with serving(PLAIN_FASTAPI, MODEL=str(workload.model)) as server:
            plain.append(measure(server, *plain_request(workload), expected, seconds))
    rate, latency, ready, memory = map(statistics.median, zip(*ours, strict=True))
    plain_rate, plain_latency = map(statistics.median, zip(*plain, strict=True))
    return (
        f"| {workload.name} | {rate:,.0f} / {latency:.2f} "
        f"| {plain_rate:,.0f} / {plain_latency:.2f} "
        f"| {rate / plain_rate:.1f}x | {limit:,.0f} | {ready:.1f} | {memory:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    print(f"Requests a second at {CONNECTIONS} connections / median ms at one connection\n")
    print("| Workload | Shapeserve | FastAPI | Ratio | In process | Ready, s | Largest, MB |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.only:
        print(compare(prepare(name), arguments.seconds, arguments.repeats, flags), flush=True)


if __name__ == "__main__":
    main()
