"""The WebSocket, with a plain client and with `Client.stream`."""

import base64
import io
import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from starlette.testclient import TestClient
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from shapeserve import Client, Settings, create_app, errors
from tests.support.graphs import SLOW, floats, graph, identity
from tests.support.pipelines import (
    COUNTER,
    COUNTER_STATE,
    DIGITS_SO_FAR,
    DIGITS_STATE,
    SLOW_COUNTER,
    carried,
    gru,
    with_settings,
)
from tests.support.server import Server, eventually, folder_of, output, refusal

KEY = "a key/with signs"
AUDIO = graph(
    """(float[N, T] samples, int64 rate, float[N, 1] sum) => (float[N, 1] total, float[N, 1] next) {
        part = ReduceSum(samples, one)  scale = Cast <to = 1> (rate)
        scaled = Mul(part, scale)  total = Add(scaled, sum)  next = Identity(total)
    }""",
    one=[1],
)


def models_in(folder):
    with_settings(folder_of(folder, digits=DIGITS_SO_FAR), digits=DIGITS_STATE)
    folder_of(folder, counter=COUNTER, gru=gru(), audio=AUDIO, words=identity("string"), slow=SLOW)
    return with_settings(
        folder, counter=COUNTER_STATE, audio=COUNTER_STATE, gru='[state]\nh = "hn"'
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--api-key", KEY, "--cors-origin", "https://app.example", "--workers", 2
    headers = {"authorization": f"Bearer {KEY}"}
    with Server(models_in(tmp_path_factory.mktemp("streams")), *flags, headers=headers) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(str(server.base_url), api_key=KEY) as client:
        yield client


def opened(server, model="counter", query="", key=KEY, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    url = f"ws://127.0.0.1:{server.port}/models/{model}/stream?{query}"
    return connect(url, additional_headers=headers, proxy=None, **options)


def ask(stream, message):
    stream.send(message if isinstance(message, bytes | str) else json.dumps(message))
    return json.loads(stream.recv(30))


def total(reply):
    return reply["outputs"]["total"]["data"][0][0]


def denial(server, **options):
    with pytest.raises(InvalidStatus) as raised, opened(server, **options):
        pass
    return raised.value.response.status_code, json.loads(raised.value.response.body)["error"]


def test_each_connection_is_a_sequence_of_its_own(client):
    def run(seed):
        chunks = [floats(1, 2, 3, seed=100 * seed + at) for at in range(10)]
        with client.stream("gru") as stream:
            answers = [stream.predict({"x": x})["y"] for x in chunks]
        np.testing.assert_allclose(answers, carried(gru(), chunks), atol=1e-5)

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(run, range(32)))


def test_messages_that_are_sent_ahead_are_answered_in_order(server):
    with opened(server, max_queue=None) as stream:
        for x in range(300):
            stream.send(json.dumps({"inputs": [[x]]}))

        assert [total(json.loads(stream.recv(30))) for _ in range(300)] == [*np.cumsum(range(300))]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("nonsense", "invalid_request"),
        ("", "invalid_request"),
        (b"abc", "shape_mismatch"),
        (b"PK\x03\x04abcd", "invalid_request"),
        ({"inputs": [1]}, "shape_mismatch"),
        ({"inputs": [[1]], "model": "gru"}, "invalid_request"),
        ({"inputs": [[1]], "version": 2}, "invalid_request"),
        ({"inputs": [[1]], "sequence": {"id": "a"}}, "invalid_request"),
    ],
)
def test_a_bad_message_gets_an_error_and_the_stream_goes_on(server, message, code):
    with opened(server) as stream:
        for expected in 1, 2, 3, 4:
            assert total(ask(stream, {"inputs": [[1]]})) == expected
            assert ask(stream, message)["code"] == code


def test_a_message_may_start_the_sequence_again_or_end_it(server):
    with opened(server) as stream:
        ask(stream, {"inputs": [[5]]})

        assert total(ask(stream, {"inputs": [[1]], "sequence": {"start": True}})) == 1
        assert total(ask(stream, {"inputs": [[1]], "sequence": {"end": True}})) == 2
        with pytest.raises(ConnectionClosed, match="1000"):
            stream.recv(30)


def test_binary_frames_are_the_samples_of_one_input(server):
    with opened(server, "audio", "input.rate=2") as stream:
        for expected in 1.5, 3, 4.5:
            assert total(ask(stream, np.float32([0.25, 0.5]).tobytes())) == expected
    with opened(server, "audio", "input.rate=2&encoding=pcm16") as stream:
        assert total(ask(stream, np.int16([16384, -32768]).tobytes())) == -1
        # These two samples start as a zip file does.
        assert total(ask(stream, b"PK\x03\x04")) == pytest.approx(-1 + 2 * (19280 + 1027) / 32768)
        assert "multiple of 2 bytes, got 3" in ask(stream, b"abc")["error"]
    with opened(server, "audio") as stream:
        assert "?input.sr=16000" in ask(stream, bytes(8))["error"]


def test_a_message_need_not_name_the_one_input_that_the_query_leaves(server):
    np.save(file := io.BytesIO(), np.float32([[1]]))

    with opened(server, "audio", "input.rate=2") as stream:
        assert [total(ask(stream, {"inputs": [[1]]})) for _ in range(3)] == [2, 4, 6]
        stream.send(file.getvalue())
        assert np.load(io.BytesIO(stream.recv(30)))["total"] == 8


@pytest.mark.parametrize(
    ("options", "status", "why"),
    [
        ({"key": None}, 401, "needs the API key"),
        ({"key": "wrong"}, 401, "key is wrong"),
        ({"origin": "https://other.example"}, 403, "--cors-origin"),
        ({"origin": "null"}, 403, "--cors-origin"),
        ({"model": "countr"}, 404, "did you mean 'counter'"),
        ({"query": "version=3"}, 404, "no version '3'"),
        ({"query": "encodng=pcm16"}, 400, "did you mean 'encoding'"),
        ({"query": "encoding=mp3"}, 400, "only encoding is pcm16"),
        ({"query": "outputs=next"}, 400, "unknown output 'next'"),
        ({"model": "audio", "query": "input.rate=fast"}, 400, "'input.rate' is a number"),
    ],
)
def test_a_handshake_is_refused_with_a_reason(server, options, status, why):
    got, error = denial(server, **options)

    assert got == status
    assert why in error


def test_a_page_of_an_allowed_origin_offers_its_key_as_a_subprotocol(server):
    offered = ["shapeserve", "bearer." + base64.urlsafe_b64encode(KEY.encode()).decode().strip("=")]

    for origin in "https://app.example", str(server.base_url):
        with opened(server, key=None, origin=origin, subprotocols=offered) as stream:
            assert stream.subprotocol == "shapeserve"
            assert total(ask(stream, {"inputs": [[1]]})) == 1


def test_a_plain_request_is_told_that_the_route_is_a_websocket(server):
    assert "ws://" in refusal(server.get("/models/gru/stream"), 400, "invalid_request")["error"]


def test_the_client_raises_the_servers_errors_and_carries_any_tensor(server, client):
    words = np.array(["a\0", "é"], object)
    with client.stream("words") as stream:
        assert stream.predict({"x": words})["y"].tolist() == words.tolist()
    with client.stream("counter") as stream:
        assert stream.predict({"x": [[2]]})["total"].item() == 2
        with pytest.raises(errors.ShapeMismatch, match="expected rank 2"):
            stream.predict({"x": np.float32([2])})
        assert stream.predict({"x": np.float64([[2]])})["total"].item() == 4
    with pytest.raises(errors.InvalidState, match="closed"):
        stream.predict({"x": [[2]]})
    with pytest.raises(errors.NotFound, match="unknown model"):
        client.stream("none")


def test_a_client_that_stops_waiting_ends_its_stream_and_the_run(server, client):
    with client.stream("slow", timeout=1) as stream:
        with pytest.raises(errors.DeadlineExceeded):
            stream.predict({"steps": 10**12})
        with pytest.raises(errors.InvalidState):
            stream.predict({"steps": 1})

    eventually(lambda: server.metric("requests_total", model="slow", outcome="abandoned"))
    assert output(server.predict("slow", 2), "total") == 2


def test_streams_are_limited_in_number_idle_time_and_message_size(serve, tmp_path):
    limits = "--max-sequences", 1, "--sequence-idle-seconds", 2, "--max-body-bytes", 1000
    server = serve(models_in(tmp_path), *limits, "--read-timeout-seconds", 0.4)

    with opened(server) as stream:
        assert "--max-sequences" in denial(server)[1]
        assert "idle for 2 s" in json.loads(stream.recv(30))["error"]
        with pytest.raises(ConnectionClosed, match="1008"):
            stream.recv(30)
    with Client(str(server.base_url)) as client, pytest.raises(errors.TooLarge):
        client.stream("counter").predict({"x": floats(1000, 1)})


def test_a_message_that_never_ends_counts_against_the_budget(serve, tmp_path):
    server = serve(models_in(tmp_path), "--max-queue-bytes", 1 << 20)
    frame = b"\x82\xff" + (15 << 20).to_bytes(8) + bytes(4 + (14 << 20))
    head = (
        "GET /models/counter/stream HTTP/1.1\r\nhost: x\r\nupgrade: websocket\r\n"
        "connection: upgrade\r\nsec-websocket-version: 13\r\n"
        f"sec-websocket-key: {'A' * 22}==\r\n\r\n"
    )

    with ExitStack() as stack:
        held = [socket.create_connection(("127.0.0.1", server.port), 30) for _ in range(10)]
        for connection in map(stack.enter_context, held):
            connection.sendall(head.encode())
            assert b" 101 " in connection.recv(4096)
        for connection in held:
            with suppress(ConnectionError):
                connection.sendall(frame)
        # Four of them fit in the budget and its reserve.
        eventually(lambda: len(select.select(held, [], [], 0)[0]) >= 6)

    eventually(lambda: server.predict("slow", 1).is_success)


def test_a_shutdown_closes_streams_with_a_code_that_says_so(serve, tmp_path):
    server = serve(models_in(tmp_path))

    with opened(server) as stream:
        ask(stream, {"inputs": [[1]]})
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed, match="1012"):
            stream.recv(30)

    assert server.process.wait(20) == 0


def test_an_embedded_app_has_it_too(tmp_path):
    with TestClient(create_app(Settings(path=models_in(tmp_path)))) as app:
        eventually(lambda: app.get("/health/ready").is_success)
        with app.websocket_connect("/models/counter/stream") as stream:
            for expected in 1, 2:
                stream.send_json({"inputs": [[1]]})
                assert total(stream.receive_json()) == expected


def test_a_step_that_is_like_earlier_ones_has_its_deadline_and_its_errors_too(serve, tmp_path):
    folder = with_settings(folder_of(tmp_path, slow=SLOW_COUNTER), slow=COUNTER_STATE)
    server = serve(folder, "--timeout-seconds", 1)

    with opened(server, "slow") as stream:
        answers = [ask(stream, np.int64(x).tobytes()) for x in (1, 1, 1, 10**12, 1)]
        assert answers.pop(3)["code"] == "deadline_exceeded"
        assert [answer["outputs"]["total"]["data"] for answer in answers] == [1, 2, 3, 4]
        stream.send(np.int64(10**12).tobytes())
    eventually(lambda: server.metric("requests_total", outcome="abandoned") == 1)

    with opened(server, "slow") as stream:
        for _ in range(3):
            ask(stream, np.int64(1).tobytes())
        server.post("/models/slow/unload")
        assert ask(stream, np.int64(1).tobytes())["code"] == "not_found"
        with pytest.raises(ConnectionClosed, match="1008"):
            stream.recv(30)


def test_messages_of_every_kind_keep_their_order_however_they_are_sent(server):
    rng, expected = np.random.default_rng(0), 0

    with opened(server, "digits", max_queue=None) as stream:
        for _ in range(150):
            digits = rng.integers(1, 10, rng.integers(1, 4)).tolist()
            for at, digit in enumerate(digits):
                restart = {"sequence": {"start": True}} if at == 0 and expected > 1e9 else {}
                x = [digit] * rng.integers(1, 3)
                is_text = restart or rng.random() < 0.5
                stream.send(
                    json.dumps({"inputs": x, **restart}) if is_text else np.float64(x).tobytes()
                )
            expected *= expected <= 1e9
            for digit in digits:
                expected = 10 * expected + digit
                assert json.loads(stream.recv(30))["outputs"]["y"]["data"] == [expected]
