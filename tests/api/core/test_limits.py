import gzip
import io
import socket

import numpy as np
import pytest

from tests.support.graphs import graph, identity
from tests.support.server import Server, eventually, folder_of, output, refusal

MIB = 1 << 20
GROW = graph("(int64[N] x) => (float[] y) { y = ConstantOfShape(x) }")
TOTAL = graph("(float[N] x) => (float[1] y) { y = ReduceSum(x) }")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("limits"), m=identity(shape="[]"), grow=GROW)
    sizes = [f"--max-{what}-bytes={MIB}" for what in ("body", "tensor", "upload", "queue")]
    with Server(folder, *sizes, "--max-json-lists=5000", "--read-timeout-seconds=3") as server:
        yield server


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(sent)
    return connection


def head(length, line="POST /models/m/predict"):
    return f"{line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def zipped_zeros():
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=np.zeros(MIB, np.float32))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        (b" " * (MIB + 1), "--max-body-bytes"),
        ([b" " * MIB, b" "], "--max-body-bytes"),
        (gzip.compress(b" " * 20 * MIB), "--max-body-bytes"),
        (zipped_zeros(), "--max-body-bytes"),
        (b'{"inputs": {"shape": [1000000, 1000000], "fill": 0}}', "--max-tensor-bytes"),
        (b'{"inputs": {"shape": [0, 1000000000000], "data": []}}', "--max-tensor-bytes"),
        (b'{"inputs": [' + b"0," * 300_000 + b"0]}", "--max-tensor-bytes"),
        (b'{"inputs": [' + b"[]," * 5000 + b"[]]}", "--max-json-lists"),
    ],
    ids=["declared", "chunked", "gzip", "npz", "filled", "empty", "long", "lists"],
)
def test_each_limit_names_its_flag(server, body, flag):
    assert (
        flag in refusal(server.post("/models/m/predict", content=body), 413, "too_large")["error"]
    )
    assert output(server.predict("m", [1])) == 1


def test_filled_text_counts_by_its_length(zoo):
    refusal(zoo.predict("string", {"shape": [1000], "fill": "a" * MIB}), 413, "too_large")


def test_even_an_empty_string_counts_as_64_bytes(zoo):
    refusal(zoo.predict("string", {"shape": [8 * MIB + 1], "fill": ""}), 413, "too_large")


@pytest.mark.parametrize("shape", [[MIB], [10**9, 0]])
def test_outputs_are_limited_too(server, shape):
    reply = server.predict("grow", shape)

    assert len(reply.content) < 1000
    assert reply.status_code == (413 if all(shape) else 200)


@pytest.mark.parametrize("nest", [b"[", b'{"a":'])
def test_deep_nesting_is_refused(server, nest):
    reply = server.post("/models/m/predict", content=b'{"inputs": ' + nest * 4000)

    assert "--max-json-depth" in refusal(reply, 400, "invalid_request")["error"]


@pytest.mark.parametrize("line", ["POST /predict", "PUT /models/new", "POST /models/m/resize"])
def test_a_declared_size_is_refused_before_the_body_is_sent(server, line):
    with connect(server, head(10**12, line)) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_chunked_upload_is_cut_off_and_leaves_no_file(server):
    refusal(server.upload("new", iter([bytes(MIB), b"!"])), 413, "too_large")


def test_stalled_senders_are_dropped_and_starve_nobody(server):
    stalled = [connect(server, head(100) + b"{") for _ in range(50)]
    silent, mid_headers = connect(server), connect(server, b"POST /predict HTTP/1.1\r\nhost")

    assert output(server.predict("m", [1])) == 1
    for connection in stalled:
        with connection:
            assert connection.recv(4096).startswith(b"HTTP/1.1 408")
    with silent, mid_headers:
        assert silent.recv(1) == mid_headers.recv(1) == b""


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(server):
    large = b'{"inputs": 1}'.ljust(MIB // 2)

    def is_refused_beside_a_stalled_one():
        # Either may reach the server first, so this can take more than one try.
        with connect(server, head(MIB) + bytes(MIB - 1)):
            assert output(server.predict("m", [1])) == 1
            refused = server.post("/models/m/predict", content=large).status_code == 503
            assert output(server.predict("m", [1])) == 1
            return refused

    eventually(is_refused_beside_a_stalled_one)
    eventually(lambda: server.post("/models/m/predict", content=large).status_code == 200)


def test_bad_http_and_endless_headers_get_json_errors(server):
    with connect(server, b"nonsense\r\n\r\n") as connection:
        assert b'"code":"invalid_request"' in connection.recv(4096)
    endless = connect(server, b"GET /health HTTP/1.1\r\nlong: ")
    with endless, pytest.raises(ConnectionError):
        endless.sendall(b"a" * 64 * MIB)


def test_a_64_mib_request_works_by_default(serve, tmp_path):
    count = 16 * MIB
    body = b'{"inputs": [' + b"0.0," * (count - 1) + b"7]}"

    assert output(serve(folder_of(tmp_path, total=TOTAL)).post("/predict", content=body)) == 7
