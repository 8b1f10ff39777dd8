"""How long `/health/live` takes beside the largest requests and replies."""

import gzip
import io
from collections.abc import Callable
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

import grpc
import numpy as np

from benchmarks.harness import Running, free_port
from benchmarks.soak.common import (
    MB,
    NEGATE,
    SUM,
    connected,
    grpc_call,
    one_worker,
    probing,
    raw_post,
)
from shapeserve.api.v2.grpc.messages import field_head
from shapeserve.api.v2.grpc.schema import INFERENCE

_FILL = "(int64[1] x) => (float[] y) { y = ConstantOfShape(x) }"
_ECHO = "(string[N] x) => (string[N] y) { y = Identity(x) }"
_LARGEST_BYTES = (256 << 20) - 1024

# A model, and what makes the request: whole for HTTP, or a message for gRPC.
Case = tuple[str, Callable[[], bytes]]


def _over_http(server: Running, request: bytes) -> object:
    with connected(server) as connection:
        connection.sendall(request)
        (reply := HTTPResponse(connection)).begin()
        while reply.read(MB):
            pass
    return reply.status


def _over_grpc(port: int, message: bytes) -> object:
    with grpc_call(port) as call:
        try:
            call(message, timeout=120)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def _beside(folder: Path, cases: dict[str, Case]) -> str:
    found = []
    for name, (model, make) in cases.items():
        is_http, port = (request := make()).startswith(b"POST "), free_port()
        with one_worker(folder, model, "--grpc-port", port) as (server, peak):
            with probing(server) as times:
                status = _over_http(server, request) if is_http else _over_grpc(port, request)
            found.append(f"{name}, {status}: {max(times):.0f} ms and {peak():.0f} MB")
    return f"the slowest probe and the peak, beside: {'; '.join(found)}"


def _listed(item: bytes, count: int, last: bytes, path: str = "/predict") -> bytes:
    return raw_post(path, b'{"inputs": [%b%b]}' % (item * count, last))


def _saved(save: Callable[..., None], array: np.ndarray) -> bytes:
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _message(datatype: str, count: int, raw: bytes = b"", typed: bytes = b"") -> bytes:
    tensor = INFERENCE["InferTensor"](name="x", datatype=datatype, shape=[count])
    encoded = tensor.SerializeToString() + (typed and _field(5, typed))
    return _field(1, b"m") + _field(5, encoded) + (raw and _field(7, raw))


def _field(number: int, value: bytes) -> bytes:
    return field_head(number << 3 | 2, len(value)) + value


def probes(folder: Path) -> str:
    fill = b'{"inputs": {"shape": [%d], "fill": 0.1}}' % (64 << 20)
    number = b"0.1234567,"
    cases = {
        "256 MiB out as JSON": partial(raw_post, "/predict", fill),
        "17 MiB with one NaN": partial(_listed, number, (17 << 20) // 10, b"NaN"),
        "250 MB in and out": partial(_listed, number, 25 * MB, b"1"),
        "100 MB of NaN": partial(_listed, b"NaN,", 25 * MB, b"1"),
        "250 MB, ragged at its end": partial(_listed, number, 25 * MB, b"[1]"),
    }
    return _beside(folder, {name: (NEGATE, make) for name, make in cases.items()})


def probes_beside_short_bodies(folder: Path) -> str:
    """They are short enough to be decoded on the event loop, were it not for what they hold."""
    zeros = np.zeros(60 * MB, np.float32)
    cases = {
        "4 MB of NaN": partial(_listed, b"NaN,", MB, b"1"),
        "240 MB in an npz": lambda: raw_post("/predict", _saved(np.savez_compressed, zeros)),
        "240 MB in gzip": lambda: raw_post("/predict", gzip.compress(_saved(np.save, zeros), 1)),
    }
    return _beside(folder, {name: (SUM, make) for name, make in cases.items()})


def probes_beside_grpc(folder: Path) -> str:
    def raw(size: int) -> bytes:
        return _message("FP32", size // 4, bytes(size))

    def typed(size: int) -> bytes:
        return _message("FP32", size // 4, typed=_field(6, bytes(size)))

    def asking_for(size: int) -> bytes:
        return _message("INT64", 1, np.int64(size // 4).tobytes())

    cases = {
        "64 MiB in and out": (NEGATE, partial(raw, 64 << 20)),
        "256 MiB in": (SUM, partial(raw, _LARGEST_BYTES)),
        "256 MiB in, typed": (SUM, partial(typed, _LARGEST_BYTES)),
        "512 MiB out": (_FILL, partial(asking_for, 512 << 20)),
    }
    return _beside(folder, cases)


def _strings(count: int) -> dict[str, Case]:
    def binary() -> bytes:
        head = b'{"inputs": [{"name": "x", "shape": [%d], "datatype": "BYTES", ' % count
        head += b'"parameters": {"binary_data_size": %d}}], ' % len(block)
        head += b'"parameters": {"binary_data_output": true}}'
        header = f"inference-header-content-length: {len(head)}\r\n"
        return raw_post("/v2/models/m/infer", head + block, header)

    def numpy() -> bytes:
        return raw_post("/predict", _saved(np.save, np.full(count, "ab")), "accept: npz\r\n")

    block = b"\2\0\0\0ab" * count
    cases = {
        "JSON": partial(_listed, b'"ab",', count - 1, b'"ab"'),
        "v1": partial(_listed, b'"ab",', count - 1, b'"ab"', "/v1/models/m:predict"),
        "npy": numpy,
        "binary": binary,
        "gRPC": partial(_message, "BYTES", count, block),
        "typed gRPC": partial(_message, "BYTES", count, typed=_field(8, b"ab") * count),
    }
    return {f"{count:,} as {name}": (_ECHO, make) for name, make in cases.items()}


def probes_beside_strings(folder: Path) -> str:
    return _beside(folder, _strings(500_000))


def probes_beside_millions_of_strings(folder: Path) -> str:
    return _beside(folder, _strings(2_000_000))


TRIALS = (
    probes,
    probes_beside_short_bodies,
    probes_beside_grpc,
    probes_beside_strings,
    probes_beside_millions_of_strings,
)
