"""HTTP as clients really speak it. The suite runs with the fast path, and again without."""

import gzip
import json
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import trustme

from shapeserve import Settings
from tests.support.graphs import FOREVER, LOOKUP, SLOW, graph, scale
from tests.support.server import SHAPESERVE, Server, eventually, folder_of, output
from tests.support.wire import LIVE, connect, post

GROW = graph("(int64[N] x) => (float[] y) { y = ConstantOfShape(x) }")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("connections"), m=scale(2), slow=SLOW, grow=GROW)
    with Server(folder, "--read-timeout-seconds", 4) as server:
        yield server


def double(number, *headers, **options):
    return post({"inputs": [[number]]}, *headers, **options)


def test_pipelined_requests_of_every_kind_are_answered_in_order(server):
    slow = post({"inputs": {"steps": 20_000}}, model="slow")
    with connect(server) as wire:
        wire.send(slow + double(1) + LIVE + post(b"{") + double(2) + double(3))

        assert wire.reply()[1]["outputs"]["total"]["data"] == 20_000
        assert wire.number() == 2
        assert wire.reply() == (200, {"live": True})
        assert wire.reply()[0] == 400
        assert [wire.number(), wire.number()] == [4, 6]
        wire.send(post(b"{") * 3 + double(4))
        assert [wire.reply()[0] for _ in range(4)] == [400, 400, 400, 200]


def test_a_request_may_arrive_a_byte_at_a_time(server):
    with connect(server) as wire:
        for number in range(3):
            for byte in double(number):
                wire.send(bytes([byte]))
            assert wire.number() == 2 * number


def test_a_body_that_pauses_is_answered(server):
    request = post(b'{"inputs": [[4]]}'.ljust(200_000))
    with connect(server) as wire:
        wire.send(request[:-100_000])
        time.sleep(1.3)  # past a quarter of the read timeout, when the fast path gives it up
        wire.send(request[-100_000:] + double(5))

        assert [wire.number(), wire.number()] == [8, 10]


def test_chunks_trailers_and_unannounced_gzip_mix_with_plain_requests(server):
    chunked = (
        b"POST /models/m/predict HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        b'5\r\n{"inp\r\nc\r\nuts": [[3]]}\r\n0\r\nX-Request-Id: trailer\r\n\r\n'
    )
    with connect(server) as wire:
        for request in (chunked, double(3), post(gzip.compress(b'{"inputs": [[3]]}')), double(3)):
            wire.send(request)
            assert wire.number() == 6


def test_a_client_that_expects_to_be_told_to_continue_is(server):
    head, body = double(4, "Expect: 100-continue").split(b"\r\n\r\n")
    with connect(server) as wire:
        wire.send(head + b"\r\n\r\n")
        assert wire.readline() + wire.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.send(body)

        assert wire.number() == 8


@pytest.mark.parametrize("sent", [double(1, "Connection: close"), double(1, version="1.0")])
def test_a_connection_closes_when_its_client_says_so(server, sent):
    with connect(server) as wire:
        wire.send(sent)

        assert (wire.number(), wire.headers["connection"], wire.read(1)) == (2, "close", b"")


@pytest.mark.parametrize("path", ["/health", "/v2/health/ready", "/v2/models/m", "/models/nothing"])
def test_head_is_get_without_the_body(server, path):
    head, get = server.head(path), server.get(path)

    assert (head.status_code, head.content) == (get.status_code, b"")
    assert head.headers["content-length"] == get.headers["content-length"]


def test_each_reply_has_a_date_and_its_own_request_id(server):
    with connect(server) as wire:
        ids = []
        for header in ["X-Other: a"] * 4 + ["X-Request-ID:  mine \t"]:
            wire.send(double(1, header))
            wire.reply()
            ids.append(wire.headers["x-request-id"])

    assert wire.headers.keys() == {
        "date",
        "content-type",
        "content-length",
        "x-request-id",
        "x-model-version",
    }
    assert (len(set(ids)), ids[-1]) == (5, "mine")


def test_an_idle_connection_outlasts_the_read_timeout(server):
    early = post(b"{}").replace(b"/predict", b"/nowhere")
    with connect(server) as plain, connect(server) as untidy, connect(server) as refused:
        for wire, first, rest in (
            (plain, double(1), b""),
            (untidy, LIVE, b"\r\n"),
            (refused, early[:-2], b"{}"),
        ):
            wire.send(first)
            wire.reply()
            wire.send(rest)
        time.sleep(6)

        for wire in plain, untidy, refused:
            wire.send(double(2))
            assert wire.number() == 4


def test_a_connection_is_closed_once_it_has_idled_as_long_as_is_set(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(2)), "--keep-alive-seconds=1")

    for request in double(1), LIVE:
        with connect(server) as wire:
            wire.send(request)
            assert (wire.reply()[0], wire.read(1)) == (200, b"")


def test_the_default_keep_alive_outlasts_the_ten_minutes_of_googles_load_balancers(tmp_path):
    assert Settings(path=tmp_path).keep_alive_seconds > 600


def test_idle_connections_give_way_when_descriptors_run_short(serve, tmp_path):
    folder = folder_of(tmp_path, m=scale(2))
    limited = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *SHAPESERVE, "serve", folder]
    server = serve(None, command=limited)

    with ExitStack() as stack:
        arriving, *wires = [stack.enter_context(connect(server)) for _ in range(2)]
        arriving.send(double(1) + double(4)[:-3])
        for number in range(500):
            wires[-1].send(double(1) if number % 2 else LIVE)
            assert wires[-1].reply()[0] == 200
            wires.append(stack.enter_context(connect(server)))

        assert server.upload("other", scale(3)).is_success
        assert wires[0].read(1) == wires[1].read(1) == b""
        arriving.send(double(4)[-3:])
        wires[-2].send(double(5))
        assert [arriving.number(), arriving.number(), wires[-2].number()] == [2, 8, 10]


def test_a_slow_reader_gets_whole_replies_and_holds_nobody_up(server):
    with connect(server) as wire:
        wire.send(post({"inputs": [2_000_000]}, model="grow"))
        wire.peek(1)
        wire.send(double(1))

        assert output(server.predict("m", [[1]])) == 2
        assert wire.reply()[1]["outputs"]["y"]["data"] == [0] * 2_000_000
        assert wire.number() == 2


def test_a_client_that_never_reads_is_dropped(server):
    def is_dropped():
        try:
            wire.send(b"\r\n")  # which HTTP allows between requests
        except ConnectionError:
            return True

    with connect(server) as wire:
        wire.send(post({"inputs": [8_000_000]}, model="grow"))
        wire.peek(1)

        eventually(is_dropped)


@pytest.mark.parametrize("count", [1, 3])
def test_a_client_that_has_only_stopped_sending_is_answered(server, count):
    with connect(server) as wire:
        wire.send(post({"inputs": {"steps": 20_000}}, model="slow") * count)
        wire.connection.shutdown(socket.SHUT_WR)

        totals = [wire.reply()[1]["outputs"]["total"]["data"] for _ in range(count)]

        assert (totals, wire.read()) == ([20_000] * count, b"")


def test_a_reader_that_is_slow_but_steady_is_not_dropped(server):
    with connect(server) as wire:
        wire.send(post({"inputs": [4_000_000]}, "Connection: close", model="grow"))
        for _ in range(60):  # past the read timeout, and too little for the kernel to take more
            wire.read(10_000)
            time.sleep(0.1)

        assert wire.read().endswith(b"0\r\n\r\n")


def test_any_number_of_small_requests_may_be_pipelined(server):
    with connect(server) as wire, ThreadPoolExecutor() as pool:
        pool.submit(wire.send, b"".join(map(double, range(3000))))

        assert [wire.number() for _ in range(3000)] == list(range(0, 6000, 2))


def test_leaving_mid_body_or_mid_run_is_counted_and_frees_the_model(server):
    before = server.metric("requests_total", outcome="abandoned")
    runs = server.metric("batch_size_count", model="slow")
    with connect(server) as running, connect(server) as sending:
        running.send(post(FOREVER, model="slow"))
        sending.send(double(1)[:-3])
        eventually(lambda: server.metric("batch_size_count", model="slow") > runs)

    eventually(lambda: server.metric("requests_total", outcome="abandoned") == before + 2)
    assert output(server.predict("slow", {"steps": 2}), "total") == 2


def test_keys_are_checked_on_each_request_over_tls(serve, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = "--tls-cert", tmp_path / "pem", "--api-key", "right"
    server = serve(folder_of(tmp_path, m=scale(2)), *flags, verify=tls)

    with connect(server, tls) as wire:
        statuses = []
        for key in ("right", "right", "right", "wrong", "", "right"):
            wire.send(double(1, f"Authorization: Bearer {key}"))
            statuses.append(wire.reply()[0])

    assert statuses == [200, 200, 200, 401, 401, 200]


def test_a_drain_closes_idle_connections_and_finishes_arriving_requests(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(2)))
    with connect(server) as idle, connect(server) as arriving, connect(server) as untidy:
        for wire in arriving, untidy:
            wire.send(double(1))
            wire.reply()
        untidy.send(double(4)[:-3])
        arriving.send(double(4)[:-3])
        for _ in range(2):  # the second is read after whatever was sent before the first
            idle.send(double(1))
            idle.reply()
        server.process.send_signal(signal.SIGTERM)

        assert idle.read(1) == b""
        for wire, extra in (arriving, b""), (untidy, b"\r\n"):
            wire.send(double(4)[-3:] + extra)
            assert (wire.number(), wire.headers["connection"]) == (8, "close")
    assert server.process.wait(30) == 0


def test_a_repeated_request_follows_each_change_to_its_model(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(2)))

    def repeated():
        replies = [server.post("/predict", json={"inputs": [[1, 2]]}) for _ in range(5)]
        [text] = {reply.text for reply in replies}
        return json.loads(text)

    assert repeated()["outputs"]["y"]["data"] == [[2, 4]]
    server.upload("m", scale(3))
    assert (repeated()["version"], repeated()["outputs"]["y"]["data"]) == ("2", [[3, 6]])
    server.resize("m", {"x": [1, 3]})
    assert repeated()["code"] == "shape_mismatch"
    server.delete("/models/m/resize")
    assert "outputs" in repeated()
    server.upload("other", scale(1))
    assert "say which 'model'" in repeated()["error"]
    assert server.metric("requests_total", model="m", outcome="ok") == 20


@pytest.mark.parametrize(
    ("model", "good", "odd", "answer"),
    [
        ("float", "[1.5, 2]", "[1e300, 2]", "invalid_value"),
        ("float", "[1.5, 2]", "[1.5, 2e]", "invalid_request"),
        ("float", "[[1], [2]]", "[[1], []]", "shape_mismatch"),
        ("float16", "[1, 2]", "[1, 70000]", "invalid_value"),
        ("uint8", "[1, 2]", "[1, 300]", "invalid_value"),
        ("int64", "[1, 2]", "[1, 2.5]", "invalid_value"),
        ("int64", "[1, 2]", "[1, 9007199254740993]", [1, 9007199254740993]),
        (
            "float",
            '{"shape": [1, 2], "data": [1, 2]}',
            '{"shape": [2, 1], "data": [1, 2]}',
            [[1], [2]],
        ),
        (
            "float",
            '{"dtype": "int8", "data": [1]}',
            '{"dtype": "int8", "data": [300]}',
            "invalid_value",
        ),
    ],
)
def test_a_request_that_resembles_earlier_ones_is_judged_by_itself(zoo, model, good, odd, answer):
    def send(inputs):
        return zoo.post(f"/models/{model}/predict", content=f'{{"inputs": {inputs}}}').json()

    assert all("outputs" in send(good) for _ in range(4))

    reply = send(odd)

    assert (reply.get("code") or reply["outputs"]["y"]["data"]) == answer


def test_a_repeated_request_may_give_another_shape_or_nan(serve, tmp_path):
    root = graph("(float[N] x) => (float[N] y) { y = Sqrt(x) }")
    server = serve(folder_of(tmp_path, grow=GROW, root=root))

    for size in (2, 2, 2, 2, 3, 0, 2):
        assert output(server.predict("grow", [size])).shape == (size,)
    roots = [output(server.predict("root", [x])) for x in (4, 4, 4, 4, -1, 9)]
    np.testing.assert_array_equal(np.ravel(roots), [2, 2, 2, 2, np.nan, 3])


def test_requests_that_come_one_at_a_time_are_counted_and_may_fail(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=LOOKUP))
    rows = [[1, 2]] * 30 + [[1, 99], [3, 4]]

    statuses = [server.predict("m", ids).status_code for ids in rows]

    assert statuses == [200] * 30 + [400, 200]
    assert server.metric("requests_total", outcome="ok") == 31
    assert [server.metric(f"batch_size_{part}") for part in ("count", "sum")] == [32, 64]
    assert server.metric("queue_depth") == 0
    [statistics] = server.get("/v2/models/m/stats").json()["model_stats"]
    assert (statistics["execution_count"], statistics["inference_count"]) == (31, 62)
