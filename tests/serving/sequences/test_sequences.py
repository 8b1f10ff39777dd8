"""Sequences across workers and versions, and their limits."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.support.graphs import graph
from tests.support.pipelines import (
    COUNTER,
    COUNTER_STATE,
    SLOW_COUNTER,
    pipeline,
    sequence,
    with_settings,
)
from tests.support.server import eventually, folder_of, output, refusal

COUNTS_TWICE = graph(
    """(float[N, 1] x, float[N, 1] sum) => (float[N, 1] total, float[N, 1] next) {
        total = Sum(x, x, sum)  next = Identity(total)
    }"""
)
GROWS = graph(
    """(float[T] x, float[P] past) => (int64[1] length, float[Q] present) {
        present = Concat <axis = 0> (past, x)  length = Shape(present)
    }"""
)


@pytest.fixture
def folder(tmp_path):
    folder = folder_of(tmp_path / "models", counter=COUNTER, slow=SLOW_COUNTER)
    return with_settings(folder, counter=COUNTER_STATE, slow=COUNTER_STATE)


def send(client, id, x=((1,),), model="counter", headers=None, version=None, **flags):
    body = {"inputs": {"x": x}, "sequence": sequence(id, **flags), "version": version}
    return client.post(f"/models/{model}/predict", json=body, headers=headers)


def total(reply):
    return output(reply, "total").item()


@pytest.fixture
def connect():
    """Connections that stay open, which the server shares evenly among its workers."""
    with ExitStack() as stack:

        def connect(server, count):
            options = {"base_url": server.base_url, "trust_env": False, "timeout": 60}
            clients = [stack.enter_context(httpx.Client(**options)) for _ in range(count)]
            by_worker = {}
            for client in clients:
                worker = client.get("/health/live").headers["x-request-id"].partition("-")[0]
                by_worker.setdefault(worker, []).append(client)
            assert len(by_worker) > 1
            return [*by_worker.values()]

        yield connect


def test_any_worker_answers_and_no_step_is_lost_or_doubled(serve, folder, connect):
    server = serve(folder, "--workers", 3)
    clients = [client for group in connect(server, 9) for client in group]
    send(clients[0], "a", [[0]], start=True)

    with ThreadPoolExecutor(len(clients)) as threads:
        totals = threads.map(lambda client: [total(send(client, "a")) for _ in range(30)], clients)

    assert sorted(np.ravel(list(totals))) == list(range(1, 271))
    assert server.metric("requests_total", model="counter") == 271
    for client in clients:
        assert (reply := send(client, "a", [[5]], start=True)).headers["x-model-version"] == "1"
        assert total(reply) == 5
        refusal(send(client, "a", [[1, 2]]), 400, "shape_mismatch")
    assert total(send(clients[-1], "a", end=True)) == 6
    assert {send(client, "a").status_code for client in clients} == {404}


def test_a_step_that_passes_its_deadline_on_any_worker_changes_nothing(serve, folder, connect):
    groups = connect(serve(folder, "--workers", 2), 4)
    send(groups[0][0], "a", 1, "slow", start=True)

    for count, (client, *_) in enumerate(groups, 2):
        reply = send(client, "a", 10**12, "slow", {"request-timeout": "0.2"})
        refusal(reply, 504, "deadline_exceeded")
        assert total(send(client, "a", 1, "slow")) == count


def test_a_lost_worker_loses_only_its_own_sequences_and_says_so(serve, folder, connect):
    server = serve(folder, "--workers", 2)
    for id, (client, *_) in zip("ab", connect(server, 4), strict=True):
        send(client, id, start=True)
    assert [total(send(server, id)) for id in "ab"] == [2, 2]

    os.kill(server.children[0], signal.SIGKILL)
    with httpx.Client(base_url=server.base_url, headers={"connection": "close"}) as client:
        eventually(lambda: "died" in server.log or "SIGKILL" in server.log)
        kept, lost = sorted((send(client, id) for id in "ab"), key=lambda r: r.status_code)

        assert total(kept) == 3
        assert "lost with its worker" in (error := refusal(lost, 404, "not_found"))["error"]
        assert total(send(client, error["sequence"], start=True)) == 1


def test_a_sequence_stays_on_its_version(serve, folder, connect):
    server = serve(folder, "--workers", 2)
    (first, *_), (second, *_) = connect(server, 4)
    send(first, "old", start=True)

    assert server.upload("counter", COUNTS_TWICE).status_code == 200

    assert total(send(first, "new", start=True)) == 2
    assert [total(send(client, "old")) for client in (first, second)] == [2, 3]
    assert send(second, "old").json()["version"] == "1"
    assert "stays on" in refusal(send(second, "old", version=2), 409, "invalid_state")["error"]
    assert total(send(second, "old", start=True)) == 2
    assert total(send(second, "old")) == 4
    shadow = server.put("/models/counter/traffic", json={"shadow": "1"})
    assert "keeps state" in refusal(shadow, 400, "invalid_request")["error"]
    server.post("/models/counter/unload")
    assert "unloaded" in refusal(send(second, "new"), 404, "not_found")["error"]


def test_sequences_are_limited_in_number_and_idle_time(serve, folder):
    with_settings(folder, slow="sequence_idle_seconds = 0.2\n" + COUNTER_STATE)
    server = serve(folder, "--max-sequences", 2)
    send(server, "kept", start=True)
    send(server, "brief", 1, "slow", start=True)
    eventually(lambda: send(server, "third", start=True).is_success)

    assert "idle for 0.2 s" in refusal(send(server, "brief", 1, "slow"), 404, "not_found")["error"]
    assert (
        "--max-sequences" in refusal(send(server, "more", start=True), 503, "overloaded")["error"]
    )
    time.sleep(0.3)
    assert total(send(server, "kept", end=True)) == 2
    assert total(send(server, "more", start=True)) == 1


def test_a_pipeline_lasts_as_long_as_its_stateful_steps(serve, folder):
    with_settings(folder, counter="sequence_idle_seconds = 600\n" + COUNTER_STATE)
    with_settings(folder, line=pipeline({"model": "counter"}, outputs=["total"]))
    server = serve(folder, "--sequence-idle-seconds", 0.1)
    send(server, "kept", model="line", start=True)
    send(server, "brief", 1, "slow", start=True)

    time.sleep(0.3)

    assert total(send(server, "kept", model="line")) == 2
    eventually(lambda: (server.metric("sequences"), server.metric("state_bytes")) == (1, 4))
    assert "idle for 600 s" in send(server, "other", model="line").json()["error"]


def test_state_is_limited_in_bytes(serve, tmp_path):
    folder = with_settings(folder_of(tmp_path, grows=GROWS), grows='[state]\npast = "present"')
    server = serve(folder, "--max-state-bytes", 800)

    def grow(id, count, **flags):
        return send(server, id, [0] * count, "grows", **flags)

    grow("a", 90, start=True)
    assert refusal(grow("a", 11), 413, "too_large")["limit"] == 400
    grow("b", 90, start=True)
    assert "--max-state-bytes" in refusal(grow("c", 30, start=True), 503, "overloaded")["error"]
    assert output(grow("a", 20, end=True), "length").item() == 110
    assert output(grow("c", 30, start=True), "length").item() == 30


@pytest.mark.parametrize("route", ["/predict", "/v2/models/counter/infer"])
def test_steps_that_differ_only_in_their_ids_stay_apart(serve, tmp_path, route):
    server = serve(with_settings(folder_of(tmp_path, counter=COUNTER), counter=COUNTER_STATE))

    def step(id, x, start=False):
        flags = {"start": True} if start else {}
        body = {"inputs": [[x]], "sequence": {"id": id, **flags}}
        if "v2" in route:
            parameters = {f"sequence_{key}": value for key, value in body["sequence"].items()}
            body = {"inputs": [{"name": "x", "data": [[x]]}], "parameters": parameters}
        reply = server.post(route, json=body)
        outputs = reply.json().get("outputs")
        return (
            np.ravel((outputs[0] if "v2" in route else outputs["total"])["data"])[0]
            if outputs
            else reply
        )

    ids = [1, 12, 21, "a", "a.1", "b-1", "01", "é", 'a"1']
    for id in ids:
        step(id, 0, start=True)

    for count in range(1, 5):
        assert [step(id, x) for x, id in enumerate(ids)] == [count * x for x in range(len(ids))]
        assert [step(id, 1).status_code for id in (2, "c", 1.5)] == [404, 404, 400]


def test_a_sequence_does_not_outlive_an_unload_of_its_model_or_of_a_step(serve, folder):
    server = serve(with_settings(folder, line=pipeline({"model": "counter"}, outputs=["total"])))
    for model in "counter", "line":
        send(server, "a", model=model, start=True)

    for action in "unload", "load":
        server.post(f"/models/counter/{action}")

    assert [send(server, "a", model=model).status_code for model in ("counter", "line")] == [
        404
    ] * 2
