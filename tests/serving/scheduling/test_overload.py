"""Deadlines, priorities and shedding, through a server."""

import json
import time
from contextlib import ExitStack

import pytest

from tests.support.crowd import together
from tests.support.graphs import FOREVER, SLOW, scale
from tests.support.server import Server, eventually, folder_of, refusal
from tests.support.wire import connect, post

PRIORITIES = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
HOOKS = "import time\ndef preprocess(request):\n    time.sleep(1)\n    return [[1]]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("overload"), slow=SLOW, shed=SLOW, hooked=scale(1))
    folder_of(folder / "ranked/1", model=SLOW)
    (folder / "ranked/config.pbtxt").write_text(PRIORITIES)
    (folder / "hooked.toml").write_text("hooks = 'hooks.py'")
    (folder / "hooks.py").write_text(HOOKS)
    with Server(folder) as server:
        yield server


def occupy(server, stack, model):
    """A connection whose request runs until it is closed."""
    runs = server.metric("batch_size_count", model=model)
    stack.enter_context(connect(server)).send(post(FOREVER, model=model))
    eventually(lambda: server.metric("batch_size_count", model=model) > runs)


@pytest.mark.parametrize("header", ["Request-Timeout: 0.2", "x-envoy-expected-rq-timeout-ms: 200"])
def test_a_header_shortens_the_deadline_of_each_request_that_has_it(server, header):
    name, value = header.split(": ")
    for steps in 1, 2, 3, 10**12:
        body = {"inputs": {"steps": steps}}
        reply = server.post("/models/slow/predict", json=body, headers={name: value})

    assert "within 0.2 s" in refusal(reply, 504, "deadline_exceeded")["error"]
    assert server.post(
        "/models/slow/predict", json={"inputs": 1}, headers={name: "soon"}
    ).is_success


@pytest.mark.parametrize(
    ("model", "priorities", "first"),
    [("slow", [0, 7, 5], 2), ("ranked", [3, 0, 3], 1), ("ranked", [3, 3, 9], 2)],
)
def test_the_highest_priority_runs_first(server, model, priorities, first):
    with ExitStack() as waiting, ExitStack() as running:
        occupy(server, running, model)
        wires = [waiting.enter_context(connect(server)) for _ in priorities]
        for at, (wire, priority) in enumerate(zip(wires, priorities, strict=True)):
            steps = {"name": "steps", "shape": [], "data": [1 if at == first else 10**12]}
            body = post({"inputs": [steps], "parameters": {"priority": priority}})
            wire.send(body.replace(b"/models/m/predict", b"/v2/models/%b/infer" % model.encode()))
        eventually(lambda: server.metric("queue_depth", model=model) == len(wires))
        running.close()

        assert wires[first].reply()[0] == 200


@pytest.mark.parametrize("path", ["shed/predict", "hooked/invoke"])
def test_once_callers_keep_giving_up_requests_are_refused(server, path):
    request = post(json.dumps(FOREVER).encode()).replace(b"m/predict", path.encode())

    def ask(number):
        time.sleep(number % 32 / 100)
        with connect(server) as wire:
            wire.connection.settimeout(0.4)
            wire.send(request)
            try:
                return wire.reply()[1].get("code"), wire.headers.get("retry-after")
            except TimeoutError:
                return None

    eventually(lambda: ("overloaded", "1") in together(ask, range(96)))


def test_a_lone_models_full_queue_refuses_before_the_body_is_parsed(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=SLOW), "--max-queue=1")

    with ExitStack() as stack:
        occupy(server, stack, "m")
        stack.enter_context(connect(server)).send(post(FOREVER))
        eventually(lambda: server.metric("queue_depth") == 1)

        refusal(server.post("/predict", content=b"not JSON"), 503, "overloaded")
    assert server.metric("requests_total", model="m", outcome="overloaded") == 1
