"""Requests and clients that would take much memory, or hold up the probes."""

import gzip
import resource
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import grpc

from benchmarks.harness import free_port, serving, shapeserve
from benchmarks.soak.common import (
    MB,
    NEGATE,
    SUM,
    client,
    connected,
    graph,
    grpc_call,
    one_worker,
    post_large,
    raw_post,
    scale,
    timed,
)
from shapeserve.api.v2.grpc.schema import INFERENCE


def hostile_bodies(folder: Path) -> str:
    (folder / "m.onnx").write_bytes(scale(1))
    bodies = {
        "300 MB declared": (b"", 300 * MB),
        "2 GB in gzip": (gzip.compress(bytes(100 * MB)) * 20, None),
        "8 million deep": (b'{"inputs": ' + b"[" * 8 * MB, None),
        "20 million lists": (b'{"inputs": [' + b"[]," * 20 * MB + b"[]]}", None),
    }
    found = []
    with serving(shapeserve(folder, "--workers", 1)) as server:
        cap = int(server.memory_mb("VmData")[1] + 256) * MB
        resource.prlimit(server.pids()[1], resource.RLIMIT_DATA, (cap, cap))
        for name, (body, declared) in bodies.items():
            status, ms = post_large(server, body, declared or len(body))
            assert status in (400, 413)
            found.append(f"{name}, {status} in {ms:.0f} ms")
    return f"with 256 MB of room: {'; '.join(found)}"


def scaling(folder: Path) -> str:
    (folder / "m.onnx").write_bytes(graph(SUM))
    costs = []
    for count in (MB, 10 * MB):
        body = b'{"inputs": [' + b"0.1234567," * count + b"1]}"
        with serving(shapeserve(folder, "--workers", 1)) as server:
            idle = server.memory_mb()[1]
            times = []
            for _ in range(3):
                status, ms = post_large(server, body, len(body))
                assert status == 200
                times.append(ms)
                time.sleep(2)  # each starts from a trimmed heap, as a rare large request does
            ms = statistics.median(times)
            costs.append((ms, server.memory_mb("VmHWM")[1] - idle, server.memory_mb()[1] - idle))
    (ms, peak, _), (large_ms, large_peak, left) = costs
    return (
        f"10 MB and 100 MB of JSON: {ms:.0f} and {large_ms:.0f} ms, {peak:.0f} and "
        f"{large_peak:.0f} MB at the peak; {left:.0f} MB still held 2 s later"
    )


def endless_requests(folder: Path) -> str:
    def flood(start: bytes, repeated: bytes) -> float:
        sent, until = 0, time.monotonic() + 5
        with connected(server) as connection, suppress(OSError):
            connection.sendall(start)
            connection.settimeout(1)
            while time.monotonic() < until:
                connection.sendall(repeated)
                sent += len(repeated)
        return sent / MB

    chunked = b"POST /predict HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n0\r\n"
    with one_worker(folder, NEGATE) as (server, peak):
        trailers = flood(chunked, b"a: %b\r\n" % (b"b" * 1000))
        pipelined = flood(b"", raw_post("/predict", b'{"inputs": [%b1]}' % (b"1," * 30_000)))
        return (
            f"endless trailers were cut off after {trailers:.0f} MB, and a client that pipelines "
            f"and never reads was held back after {pipelined:.0f} MB; {peak():.0f} MB at the peak"
        )


def unread_replies(folder: Path) -> str:
    request = raw_post("/predict", b'{"inputs": {"shape": [%d], "fill": 0.1}}' % (4 << 20))
    with one_worker(folder, NEGATE) as (server, peak), ExitStack() as stack:
        statuses = Counter()
        for _ in range(148):
            (connection := stack.enter_context(connected(server))).sendall(request)
            statuses[int(connection.recv(12)[9:])] += 1
        return (
            f"148 clients that do not read 16 MiB results: {statuses[200]} are held and "
            f"{statuses[503]} get a 503; {peak():.0f} MB at the peak"
        )


def grpc_senders(folder: Path) -> str:
    def send() -> str:
        with grpc_call(port) as call:
            try:
                return call(message, timeout=120) and "OK"
            except grpc.RpcError as error:
                return error.code().name

    message = INFERENCE["ModelInferRequest"](
        model_name="m",
        inputs=[{"name": "x", "datatype": "FP32", "shape": [10 * MB]}],
        raw_input_contents=[bytes(40 * MB)],
    ).SerializeToString()
    flags = "--grpc-port", (port := free_port()), "--max-queue-bytes", 200 * MB
    with one_worker(folder, SUM, *flags) as (_, peak), ThreadPoolExecutor(64) as pool:
        statuses = Counter(each.result() for each in [pool.submit(send) for _ in range(64)])
        return (
            f"64 connections each send 40 MB into a budget of 200 MB: {dict(statuses)}, and then "
            f"{send()}; {peak():.0f} MB at the peak"
        )


def large_runs(folder: Path) -> str:
    cases = {
        "attention over 16,000 tokens in 12 heads": (
            """(float[N, T, 4] x) => (float[N, T, 4] y) {
                keys = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, keys)  y = MatMul(s, x)
            }""",
            {"shape": [12, 16_000, 4], "fill": 1},
        ),
        "a result of 1.5 GB": (
            "(int64[1] x) => (float[] y) { y = ConstantOfShape(x) }",
            [375 * MB],
        ),
        "10 GB that cannot be predicted": (
            """(int64[N] x) => (float[1] y) {
                size = ReduceSum(x)  z = ConstantOfShape(size)  y = ReduceSum(z)
            }""",
            [25 * MB] * 100,
        ),
    }
    found = []
    for name, (model, inputs) in cases.items():
        with one_worker(folder, model) as (server, peak), client(server) as http:
            reply, ms = timed(partial(http.post, "/predict", json={"inputs": inputs}))
            found.append(f"{name}, {reply.status_code} in {ms:.0f} ms and {peak():.0f} MB")
    return "; ".join(found)


TRIALS = hostile_bodies, scaling, endless_requests, unread_replies, grpc_senders, large_runs
