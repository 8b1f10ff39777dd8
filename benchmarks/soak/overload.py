"""More requests than the server can answer, from callers who give up and from patient ones."""

import os
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import httpx
import onnx

from benchmarks.harness import Request, Running, drive, free_port, serving, shapeserve
from benchmarks.soak.callers import Callers, GrpcCallers, HttpCallers, random_times
from benchmarks.soak.common import raw_post, rows
from benchmarks.workloads import mlp
from shapeserve.api.v2.grpc.schema import INFERENCE, SERVICE

_PATIENCE_SECONDS, _OVERLOAD_SECONDS = 1.0, 12
_CAPACITY_SECONDS, _CALM_SECONDS = 3, 2.5
_WIDTHS = [784, 2048, 2048, 10]


def _http_callers(server: Running, request: Request, *, reuses: bool) -> Callers:
    port = httpx.URL(server.url).port
    return HttpCallers(port, raw_post(request.path, request.body), reuses=reuses)


def _goodput(new_callers: Callable[[], Callers], loads: tuple[int, ...] = (3, 10)) -> str:
    """Capacity is what the same server answers for callers who wait, before and after."""

    def capacity() -> float:
        with closing(new_callers()) as callers:
            return callers.capacity(_CAPACITY_SECONDS)

    capacity()  # the first runs are slower
    found, after = [], capacity()
    for load in loads:
        times, worked = random_times(load * after, _OVERLOAD_SECONDS), time.process_time()
        with closing(new_callers()) as callers:
            calls = callers.arriving(times, _PATIENCE_SECONDS)
        own_share = (time.process_time() - worked) / _OVERLOAD_SECONDS / os.cpu_count()
        time.sleep(_CALM_SECONDS)
        before, after = after, capacity()
        counts, end = Counter(call.status for call in calls), calls[0].started + _OVERLOAD_SECONDS
        assert counts.keys() <= {200, 503, None}, counts
        in_time = sum(call.status == 200 and call.ended < end for call in calls) / _OVERLOAD_SECONDS
        refusal = statistics.median([call.seconds for call in calls if call.status == 503] or [0])
        found.append(
            f"{load}x: {2 * in_time / (before + after):.0%} of capacity in time ({before:.0f}/s "
            f"before, {after:.0f}/s after), {counts[503]:,} 503s in a median of "
            f"{1000 * refusal:.0f} ms, {counts[None]:,} gave up, callers took {own_share:.1%} of "
            "the cores"
        )
    return "; ".join(found)


def goodput(folder: Path, *flags: str, reuses: bool = True) -> str:
    onnx.save(mlp(_WIDTHS), folder / "m.onnx")
    with serving(shapeserve(folder, *flags)) as server:
        return _goodput(partial(_http_callers, server, rows(128, _WIDTHS[0]), reuses=reuses))


def goodput_reconnecting(folder: Path) -> str:
    return goodput(folder, reuses=False)


def goodput_through_asgi(folder: Path) -> str:
    return goodput(folder, "--no-fast-lane")


def goodput_over_grpc(folder: Path, count: int = 256, loads: tuple[int, ...] = (3, 10)) -> str:
    onnx.save(mlp([8, *_WIDTHS[1:]]), folder / "m.onnx")
    message = INFERENCE["ModelInferRequest"](
        model_name="m",
        inputs=[{"name": "x", "datatype": "FP32", "shape": [count, 8]}],
        raw_input_contents=[bytes(count * 8 * 4)],
    ).SerializeToString()
    with serving(shapeserve(folder, "--grpc-port", port := free_port())):
        return _goodput(partial(GrpcCallers, port, f"/{SERVICE}/ModelInfer", message), loads)


def short_runs_over_grpc(folder: Path) -> str:
    """They are short enough for the event loop."""
    return goodput_over_grpc(folder, 48, (3,))


def patient_callers(folder: Path) -> str:
    onnx.save(mlp(_WIDTHS), folder / "m.onnx")
    quick, slow = rows(80, _WIDTHS[0]), rows(2000, _WIDTHS[0])
    with serving(shapeserve(folder, "--workers", 1)) as server:
        with closing(_http_callers(server, quick, reuses=False)) as callers:
            calls = callers.arriving([0] * 500, 60)
        steady = drive(server.url, slow, 32, 15, drain=True)
    return (
        f"500 at once: {sum(call.status == 200 for call in calls)} answered, in "
        f"{max(call.seconds for call in calls):.1f} s; 32 callers of a model that takes "
        f"{1000 / steady['per_second']:.0f} ms: {steady['refused']} refused, in a median of "
        f"{steady['median_ms'] / 1000:.1f} s"
    )


def stalled_senders(folder: Path) -> str:
    onnx.save(mlp([32, 64, 10]), folder / "m.onnx")
    with serving(shapeserve(folder)) as server, ExitStack() as stalled:
        alone = drive(server.url, rows(1, 32), 32, 4)
        for number in range(800):
            address = ("127.0.0.1", httpx.URL(server.url).port)
            connection = stalled.enter_context(socket.create_connection(address))
            start = b"POST /predict HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999999\r\n"
            connection.sendall(start + b"\r\n{" * (number % 2))
        beside = drive(server.url, rows(1, 32), 32, 4)
    share = beside["per_second"] / alone["per_second"]
    return f"800 stalled senders: {share:.0%} of the usual throughput, {beside['refused']} refused"


TRIALS = (
    goodput,
    goodput_reconnecting,
    goodput_through_asgi,
    goodput_over_grpc,
    short_runs_over_grpc,
    patient_callers,
    stalled_senders,
)
