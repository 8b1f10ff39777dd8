"""One id on several servers that share a state folder."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shapeserve import Client
from tests.support.crowd import together
from tests.support.pipelines import COUNTER, COUNTER_STATE, SLOW_COUNTER, sequence, with_settings
from tests.support.server import eventually, folder_of, output, refusal


@pytest.fixture
def folder(tmp_path):
    folder = folder_of(tmp_path / "models", counter=COUNTER, slow=SLOW_COUNTER)
    return with_settings(folder, counter=COUNTER_STATE, slow=COUNTER_STATE)


@pytest.fixture
def pair(serve, folder):
    return serve(folder, "--workers", 1), serve(folder, "--workers", 2)


def send(server, x=((1,),), id="a", model="counter", seconds=60, **flags):
    body = {"inputs": x, "sequence": sequence(id, **flags)}
    headers = {"request-timeout": str(seconds)}
    return server.post(f"/models/{model}/predict", json=body, headers=headers)


def total(reply):
    return output(reply, "total").item()


def claims(folder):
    return os.listdir(folder / ".shapeserve/sequences/claims")


def test_an_id_that_starts_again_elsewhere_leaves_no_state_behind(pair, folder):
    first, second = pair
    send(first, id="other", start=True)

    for new, old in [pair, pair[::-1]] * 2:
        assert total(send(new, [[10]], start=True)) == 10
        refusal(send(old), 404, "not_found")
        assert [total(send(new)) for _ in range(3)] == [11, 12, 13]

    refusal(send(first, [[1, 2]], start=True), 400, "shape_mismatch")
    assert total(send(second)) == 14
    assert total(send(first, start=True, end=True)) == 1
    assert [send(server).status_code for server in pair] == [404, 404]
    assert total(send(first, id="other", end=True)) == 2
    eventually(lambda: not claims(folder))


def test_of_starts_that_race_at_most_one_is_left(pair):
    ids = [f"s{n}" for n in range(12)]
    starts = [(server, id) for id in ids for server in pair]

    replies = together(lambda start: send(start[0], id=start[1], start=True), starts)

    assert {total(reply) for reply in replies} == {1}
    for id in ids:
        assert sorted(send(server, id=id).status_code for server in pair) == [200, 404]


def test_a_start_that_never_gets_its_turn_leaves_the_id_claimed(pair):
    first, second = pair
    send(first, 1, model="slow", start=True)

    with ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(send, first, 10**12, model="slow", seconds=2)
        eventually(lambda: first.metric("batch_size_count", model="slow") == 2)
        assert send(first, 1, model="slow", seconds=0.1, start=True).status_code == 504
    assert stuck.result().status_code == 504

    assert total(send(second, 7, model="slow", start=True)) == 7
    refusal(send(first, 1, model="slow"), 404, "not_found")


def test_a_start_that_is_refused_takes_nothing(serve, folder):
    first, second = serve(folder), serve(folder, "--max-state-bytes", 8)
    send(first, start=True)
    for id in "bc":
        send(second, id=id, start=True)

    refusal(send(second, start=True), 503, "overloaded")

    assert total(send(first)) == 2


def test_a_silent_server_keeps_its_ids_and_a_dead_one_does_not(pair, folder):
    first, second = pair
    for id in "ab":
        send(first, id=id, start=True)
    [worker] = first.children

    os.kill(worker, signal.SIGSTOP)
    try:
        assert "another replica" in refusal(send(second, start=True), 409, "invalid_state")["error"]
        refusal(send(second), 404, "not_found")
        eventually(lambda: not os.listdir(folder / ".shapeserve/sequences/wanted"))
    finally:
        os.kill(worker, signal.SIGKILL)

    assert [total(send(second, start=True)), total(send(second))] == [1, 2]
    assert len(claims(folder)) == 1


def test_a_server_that_stops_leaves_no_claims(serve, folder):
    server = serve(folder, "--workers", 1)
    send(server, start=True)

    server.process.terminate()
    server.process.wait(30)

    assert not claims(folder)


def test_sequences_end_if_their_claims_are_deleted(pair, folder):
    first, second = pair
    send(first, start=True)

    shutil.rmtree(folder / ".shapeserve/sequences")

    eventually(lambda: send(first).status_code == 404)
    assert [total(send(server, start=True)) for server in (first, second)] == [1, 1]
    refusal(send(first), 404, "not_found")


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_copy_of_the_state_folder_holds_no_id(serve, folder, tmp_path, symlinks):
    send(original := serve(folder, "--workers", 1), start=True)
    shutil.copytree(folder / ".shapeserve", tmp_path / "copy", symlinks=symlinks)

    restored = serve(folder, "--workers", 1, "--state-dir", tmp_path / "copy")

    assert [total(send(restored, start=True)), total(send(original))] == [1, 2]


@pytest.mark.parametrize("flags", [(), ("--sequence-ids",)])
def test_behind_a_load_balancer_ids_need_the_operators_word(serve, folder, flags):
    server = serve(folder, *flags)

    for id, (name, value) in enumerate({"x-forwarded-for": "192.0.2.1", "host": "a.test"}.items()):
        body = {"inputs": [[1]], "sequence": sequence(id, start=True)}
        start = server.post("/predict?model=counter", json=body, headers={name: value})
        if flags:
            assert [total(start), total(send(server, id=id))] == [1, 2]
        else:
            assert "--sequence-ids" in refusal(start, 409, "invalid_state")["hint"]
            refusal(send(server, id=id), 404, "not_found")
        body["sequence"]["end"] = True  # which keeps nothing
        assert total(server.post("/predict?model=counter", json=body, headers={name: value})) == 1


def test_without_ids_only_streams_keep_state(serve, folder):
    server = serve(folder, "--workers", 1, "--no-sequence-ids")

    assert "/stream" in refusal(send(server, start=True), 409, "invalid_state")["hint"]
    with Client(str(server.base_url), trust_env=False) as client, client.stream("counter") as it:
        assert [it.predict({"x": [[1]]})["total"].item() for _ in range(2)] == [1, 2]
