"""A `handle` hook: loops and branches over models in Python, and replies that stream."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from shapeserve import Client, errors
from tests.support.graphs import LOOKUP, SLOW, scale
from tests.support.pipelines import COUNTER, COUNTER_STATE, chain, with_settings
from tests.support.server import Server, eventually, folder_of, output, refusal

HOOKS = {
    "loop": """
def handle(request):
    x = [[request.json]]
    while x[0][0] < 100:
        x = request.models["double"].run({"x": x})["y"]
    return {"x": x, "version": request.models["double"].version}
""",
    "many": """
def handle(request):
    results = request.models["twice"].run_many([[[n]] for n in range(request.json)], "y")
    return [result["y"].item() for result in results]
""",
    "runs": """
def handle(request):
    return request.models[request.query["model"]].run(request.json)
""",
    "own": """
def handle(request):
    return request.models[request.model].run([[1]])["y"].item() + 1
""",
    "sums": """
def handle(request):
    counter = request.models["counter"]
    for x in request.json:
        yield counter.run([[abs(x)]], start=x < 0)["total"].item()
""",
    "echo": """
from shapeserve.errors import InvalidRequest

def handle(request):
    for item in request.json:
        if item == "refuse":
            raise InvalidRequest("not that")
        yield {"bug": object(), "raw": b"two\\nlines"}.get(str(item), item)
""",
    "endless": """
import itertools, pathlib, time

def handle(request):
    note, count = pathlib.Path(request.query["note"]), 0
    try:
        for count in itertools.count():
            if request.query.get("wait") and count:
                while True:
                    try:
                        request.models["slow"].run(10**12)
                    except Exception:
                        pass
            with note.open("a") as file:
                file.write(".")
            yield "x" * 65536
    finally:
        note.with_suffix(".closed").touch()
""",
    "versions": """
import pathlib, time

def handle(request):
    yield request.models["swapped"].run([[1]])["y"].item()
    while not pathlib.Path(request.text).exists():
        time.sleep(0.01)
    yield request.models["swapped"].run([[1]])["y"].item()
""",
    "broken": "def handle(request)\n    return 1",
    "asynchronous": "async def handle(request):\n    yield 1",
    "exits": "import os\nos._exit(3)\ndef handle(request):\n    return 1",
    "later": "def preprocess(request):\n    return [[1]]",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("handle"), counter=COUNTER, lookup=LOOKUP, slow=SLOW)
    folder_of(folder, double=scale(2), own=scale(3), swapped=scale(2))
    for id, source in HOOKS.items():
        (folder / f"{id}.py").write_text(source)
        with_settings(folder, **{id: f'hooks = "{id}.py"'})
    with Server(
        with_settings(folder, counter=COUNTER_STATE, twice=chain("double", "double"))
    ) as it:
        yield it


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def test_it_loops_over_a_model_with_no_model_file_of_its_own(server, client):
    with ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda x: client.invoke("loop", x), [1, 3, 50] * 8))

    assert answers == [{"x": [[x]], "version": "1"} for x in (128, 192, 100)] * 8
    assert (server.info("loop")["state"], server.info("loop")["steps"]) == ("ready", [])
    assert "/invoke" in refusal(server.predict("loop", [[1]]), 400, "invalid_request")["error"]


def test_many_runs_come_back_in_order_and_share_batches(server, client):
    def runs():
        return server.metric("batch_size_count", model="double")

    before = runs()

    assert client.invoke("many", 100) == [4 * n for n in range(100)]
    assert runs() - before < 150


def test_a_model_may_have_one_and_still_takes_tensors(server, client):
    assert client.invoke("own") == 4
    assert output(server.predict("own", [[1]])).item() == 3


def test_an_error_names_the_model_and_is_blamed_rightly(server):
    def run(model, inputs):
        return server.post("/models/runs/invoke", params={"model": model}, json=inputs)

    assert refusal(run("lookup", [99]), 400, "inference_failed")["step"] == "lookup"
    assert refusal(run("double", [1]), 400, "shape_mismatch")["step"] == "double"
    assert "did you mean 'double'" in refusal(run("doubel", [1]), 500, "hook_failed")["error"]
    assert "cannot be run from another" in refusal(run("runs", [1]), 500, "hook_failed")["error"]


def test_the_request_is_a_stateful_models_sequence(client):
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda x: client.invoke("sums", [x, 2, -1, 5]), range(16)))

    assert answers == [[x, x + 2, 1, 6] for x in range(16)]


def test_a_request_that_names_a_sequence_is_refused_and_gets_no_fresh_state(server):
    reply = server.post("/models/sums/invoke?sequence_id=a", json=[1])

    assert "itself is the sequence" in refusal(reply, 400, "invalid_request")["error"]


def test_what_it_yields_arrives_as_events_with_every_character(server, client):
    items = [" a\r\n\nevent: error\u2028", {"n": [1]}, None, "raw"]

    reply = server.post("/models/echo/invoke", json=items)

    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith('data: {"n":[1]}\n\ndata: null\n\ndata: two\ndata: lines\n\n')
    assert list(client.events("echo", items)) == [*items[:3], b"two\nlines"]
    assert list(client.events("echo", [])) == []


def test_an_error_has_its_status_before_the_first_event_and_is_the_last_event_after(server, client):
    refusal(server.post("/models/echo/invoke", json=["refuse"]), 400, "invalid_request")

    reply = server.post("/models/echo/invoke", json=[1, "bug", 2])
    first, last = reply.text.removesuffix("\n\n").split("\n\n")
    assert (first, last.split("\n")[0]) == ("data: 1", "event: error")
    assert json.loads(last.partition("data: ")[2])["code"] == "hook_failed"
    events = client.events("echo", [1, "refuse"])
    assert next(events) == 1
    with pytest.raises(errors.InvalidRequest, match="not that"):
        next(events)


def test_a_slow_reader_holds_the_generator_back_and_one_who_leaves_closes_it(server, tmp_path):
    note = tmp_path / "note"
    head = (
        f"POST /models/endless/invoke?note={note} HTTP/1.1\r\nhost: x\r\ncontent-length: 0\r\n\r\n"
    )

    def has_paused():
        before = note.stat().st_size
        time.sleep(0.3)
        return note.stat().st_size == before

    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode())
        eventually(note.exists)
        eventually(has_paused)
        paused_at = note.stat().st_size
        assert paused_at < 500  # what the sockets' buffers hold
        eventually(lambda: connection.recv(1 << 20) and note.stat().st_size > paused_at)
    eventually(note.with_suffix(".closed").exists)


def test_leaving_or_the_deadline_stops_the_run_that_it_waits_for(server, client, tmp_path):
    events = client.events("endless", query={"note": tmp_path / "left", "wait": 1})
    next(events)
    events.close()
    eventually((tmp_path / "left.closed").exists)

    query, headers = {"note": tmp_path / "late", "wait": 1}, {"request-timeout": "1"}
    reply = server.post("/models/endless/invoke", params=query, headers=headers)
    assert '"code":"deadline_exceeded"' in reply.text.rpartition("event: error")[2]
    eventually((tmp_path / "late.closed").exists)
    assert output(server.predict("slow", 2), "total") == 2


def test_a_request_keeps_the_version_that_it_began_with(server, client, tmp_path):
    events = client.events("versions", str(tmp_path / "go"))
    assert next(events) == 2

    assert server.upload("swapped", scale(5)).status_code == httpx.codes.OK
    (tmp_path / "go").touch()

    assert list(events) == [2]
    assert client.invoke("versions", str(tmp_path / "go")) == [5, 5]


@pytest.mark.parametrize(
    ("id", "why"),
    [("broken", "broken.py, line 1"), ("asynchronous", "cannot be async"), ("exits", "crashed")],
)
def test_a_bad_file_fails_at_load(server, id, why):
    assert why in server.info(id)["reason"]


def test_other_hooks_with_no_model_file_wait_for_an_upload(server, client):
    assert server.get("/models/later").status_code == 404

    server.upload("later", scale(2))

    assert output(server.post("/models/later/invoke")).item() == 2


def test_a_long_loop_over_a_pipeline_gives_its_bytes_back(serve, tmp_path):
    folder = with_settings(folder_of(tmp_path, m=scale(1)), p=chain("m", "m"), h='hooks = "h.py"')
    (folder / "h.py").write_text(
        "import numpy\n"
        "def handle(request):\n"
        "    x = numpy.ones((1, 1 << 18))\n"
        "    return sum(request.models['p'].run(x)['y'][0, 0] for _ in range(30))"
    )

    assert serve(folder, "--max-queue-bytes", 5 << 20).post("/models/h/invoke").json() == 30
