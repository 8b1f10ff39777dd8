"""The client against what a network or a proxy may do, played by a scripted server."""

import json
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shapeserve import Client, ShapeserveError, errors

FULL = (503, {"Retry-After": "7"}, json.dumps({"error": "full", "code": "overloaded"}))
FINE = (200, {}, json.dumps({"outputs": [], "versions": []}))
DROP = None


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.paths.append(self.path)
        if (reply := self.server.replies.pop(0)) is not DROP:
            status, headers, body = reply
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture(scope="module")
def listener():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def scripted(listener):
    def client(*replies, **options):
        listener.replies, listener.paths = list(replies), []
        url = f"http://127.0.0.1:{listener.server_port}/under/"
        return Client(url, verify=False, trust_env=False, **options)

    return client


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.predict("m", {"x": [1]}),
        lambda client: client.model("m"),
        lambda client: client.shapes("m"),
        lambda client: client.export("m"),
        lambda client: client.job("m", "1"),
    ],
)
def test_a_safe_call_is_repeated_when_the_server_says(scripted, listener, pauses, call):
    with scripted(FULL, DROP, FINE) as client:
        call(client)

    assert len(listener.paths) == 3
    assert listener.paths[0].startswith("/under/")
    assert 7 <= pauses[0] < 8
    assert pauses[1] < 1


@pytest.mark.parametrize(("reply", "kind"), [(FULL, errors.Overloaded), (DROP, ConnectionError)])
@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.upload("m", b"model"),
        lambda client: client.update_weights("m", {"w": [1.0]}),
        lambda client: client.train("m", {"x": [1.0]}),
        lambda client: client.delete("m", 2),
        lambda client: client.resize("m", {"x": [1]}),
        lambda client: client.invoke("m", "text"),
    ],
)
def test_a_call_that_may_change_something_is_sent_once(scripted, listener, call, reply, kind):
    with scripted(reply, FINE) as client, pytest.raises(kind) as caught:
        call(client)

    assert len(listener.paths) == 1
    assert ("may have carried out" in str(caught.value)) == (reply is DROP)


@pytest.mark.parametrize(
    ("options", "wait", "tries"),
    [
        ({}, "1", 4),
        ({"retries": 0}, "1", 1),
        ({"timeout": 30}, "40", 1),
        ({"timeout": None}, "86400", 1),
        ({}, "soon", 4),
    ],
)
def test_retries_are_bounded(scripted, listener, options, wait, tries):
    busy = (429, {"Retry-After": wait}, "slow down")

    with scripted(*[busy] * 9, **options) as client, pytest.raises(errors.Overloaded):
        client.models()

    assert len(listener.paths) == tries


def test_retry_after_may_be_a_date(scripted, pauses):
    date = formatdate(time.time() + 50, usegmt=True)

    with scripted((503, {"Retry-After": date}, ""), FINE) as client:
        client.model("m")

    assert 10 < pauses[0] < 51


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [
        (200, ShapeserveError, 1),
        (301, ShapeserveError, 1),
        (401, errors.Unauthorized, 1),
        (413, errors.TooLarge, 1),
        (500, ShapeserveError, 1),
        (502, errors.NotReady, 4),
        (504, errors.DeadlineExceeded, 1),
    ],
)
@pytest.mark.parametrize("method", [Client.model, Client.weights, lambda c, m: c.predict(m, {})])
def test_a_proxys_page_becomes_the_nearest_error(scripted, listener, method, status, kind, tries):
    page = (status, {}, "<h1>Gateway\n says no</h1>" + "x" * 9000)

    with scripted(*[page] * 4) as client, pytest.raises(kind, match="Gateway says no") as caught:
        method(client, "m")

    assert (type(caught.value), caught.value.status, len(listener.paths)) == (kind, status, tries)
    assert len(str(caught.value)) < 300


def test_a_newer_servers_code_and_fields_are_kept(scripted):
    document = {"error": "no", "code": "newer", "message": "a field like any other"}

    with scripted((409, {}, json.dumps(document))) as client:  # noqa: SIM117
        with pytest.raises(errors.InvalidState) as caught:
            client.models()

    assert caught.value.to_json() == document


def test_a_refused_connection_names_the_server_and_no_secret(pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with Client(f"http://me:secret@{address}", trust_env=False) as client:
            assert not client.is_ready()
            with pytest.raises(errors.NotReady, match=f"connect to http://{address}: ") as caught:
                client.models()

    assert isinstance(caught.value, ConnectionError)
    assert pauses == sorted(pauses)
    assert len(pauses) == 3


def test_silence_times_out_and_is_not_repeated(pauses):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with Client(address, timeout=0.1, trust_env=False) as client, pytest.raises(TimeoutError):
            client.models()

    assert pauses == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "127.0.0.1:port"},
        {"url": ""},
        {"api_key": "secret\nmore"},
        {"timeout": 0},
        {"retries": -1},
    ],
)
def test_bad_settings_are_refused_at_once(arguments):
    with pytest.raises(errors.InvalidSettings) as caught:
        Client(**arguments)

    assert "secret" not in str(caught.value)
