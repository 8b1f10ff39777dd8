"""Models, requests and connections that the trials share."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import grpc
import httpx
from onnx import parser

from benchmarks.harness import Request, Running, serving, shapeserve
from shapeserve.api.v2.grpc.schema import SERVICE

MB = 1_000_000
NEGATE = "(float[N] x) => (float[N] y) { y = Neg(x) }"
SUM = "(float[N] x) => (float[1] y) { y = ReduceSum(x) }"

_PROBE = """
import http.client, select, sys, time
connection = http.client.HTTPConnection(sys.argv[1], timeout=60)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    started = time.perf_counter()
    connection.request("GET", "/health/live")
    connection.getresponse().read()
    print((time.perf_counter() - started) * 1000, flush=True)
"""


def graph(text: str) -> bytes:
    return parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g {text}'
    ).SerializeToString()


def scale(k: int) -> bytes:
    return graph(f"(float[N] x) => (float[N] y) <float k = {{{k}}}> {{ y = Mul(x, k) }}")


def rows(count: int, width: int) -> Request:
    return Request(
        "/predict", json.dumps({"inputs": {"shape": [count, width], "fill": 1}}).encode()
    )


def client(server: Running) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=120)


def timed(call: Callable[[], httpx.Response]) -> tuple[httpx.Response, float]:
    started = time.perf_counter()
    return call(), (time.perf_counter() - started) * 1000


def post_large(server: Running, body: bytes, length: int) -> tuple[int, float]:
    """The status and the milliseconds. httpx itself is slow to send a large body."""
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/predict", body, {"content-length": str(length)})
        return connection.getresponse().status, (time.perf_counter() - started) * 1000


def raw_post(path: str, body: bytes, headers: str = "") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
    return f"{head}{headers}\r\n".encode() + body


def connected(server: Running) -> socket.socket:
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)


def worker_pids(server: Running) -> list[int]:
    return server.pids()[1:]


@contextmanager
def grpc_call(port: int) -> Iterator[grpc.UnaryUnaryMultiCallable]:
    """`ModelInfer`, on a connection of its own."""
    options = {
        "use_local_subchannel_pool": 1,
        "enable_http_proxy": 0,
        "max_receive_message_length": -1,
    }
    named = [(f"grpc.{name}", value) for name, value in options.items()]
    with grpc.insecure_channel(f"127.0.0.1:{port}", named) as channel:
        yield channel.unary_unary(f"/{SERVICE}/ModelInfer")


@contextmanager
def one_worker(
    folder: Path, model: str, *flags: object
) -> Iterator[tuple[Running, Callable[[], float]]]:
    """Also gives the worker's peak MB above its start."""
    (folder / "m.onnx").write_bytes(graph(model))
    with serving(
        shapeserve(folder, "--workers", 1, "--shutdown-delay-seconds", 0, *flags)
    ) as server:
        idle = server.memory_mb()[1]
        yield server, lambda: server.memory_mb("VmHWM")[1] - idle


@contextmanager
def probing(server: Running) -> Iterator[list[float]]:
    """Collects the milliseconds that /health/live takes, in a process that our GIL cannot stall."""
    command = [sys.executable, "-c", _PROBE, server.url.removeprefix("http://")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=MB
    ) as probe:
        probe.stdout.readline()
        times: list[float] = []
        yield times
        time.sleep(0.2)  # the request's memory is freed after its reply
        times += map(float, probe.communicate()[0].split())
    assert probe.returncode == 0
