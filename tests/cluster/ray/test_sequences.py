"""Sequences, streams, pipelines and the routes for text, tables and photos, on two replicas."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from shapeserve import Client, errors
from tests.support import photos, tables, text_models
from tests.support.crowd import together
from tests.support.graphs import floats, oracle, scale
from tests.support.pipelines import (
    COUNTER,
    COUNTER_STATE,
    carried,
    chain,
    gru,
    sequence,
    with_settings,
)
from tests.support.ray_cluster import free_port, ray_cluster
from tests.support.server import Server, eventually, folder_of, output, refusal

pytestmark = pytest.mark.cluster
KEY = "key"
PATIENCE = 300
MOST = 32 << 20
HOOKS = {
    "pid": "import os\n\ndef handle(request):\n    return os.getpid()",
    "gated": """
import pathlib, time

def handle(request):
    yield "first"
    while not pathlib.Path(request.text).exists():
        time.sleep(0.01)
    yield request.models["double"].run([[1]])["y"].item()
""",
    "endless": """
import pathlib, time

def handle(request):
    note = pathlib.Path(request.query["note"])
    try:
        while True:
            with note.open("a") as file:
                file.write(".")
            yield "x" * int(request.query["size"])
            time.sleep(0.002)
    finally:
        note.with_suffix(".closed").touch()
""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("ray"), counter=COUNTER, gru=gru(), double=scale(2))
    with_settings(folder, counter=COUNTER_STATE, gru='[state]\nh = "hn"')
    with_settings(folder, twice=chain("double", "double"))
    for id, source in HOOKS.items():
        (folder / f"{id}.py").write_text(source)
        with_settings(folder, **{id: f'hooks = "{id}.py"'})
    text_models.write(folder / "embedder", text_models.embedder())
    described = {"config": photos.CLASSIFIER, "preprocessor_config": photos.VIT}
    photos.add_model(folder, "animals", photos.scorer(), **described)
    shutil.copy(tables.CHURN, folder)
    flags = "--port", free_port(), "--replicas=2", f"--api-key={KEY}", f"--max-body-bytes={MOST}"
    headers = {"authorization": f"Bearer {KEY}"}
    # So that the proxy finds a replica silent at once, and not ten seconds after its last word.
    with (
        ray_cluster({"num_cpus": 2}, RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S="0") as cluster,
        Server(folder, "--ray", cluster.address, *flags, env=cluster.env, headers=headers) as it,
    ):
        yield it


@pytest.fixture
def client(server):
    with Client(str(server.base_url), api_key=KEY, trust_env=False) as client:
        yield client


def add_one(server, id, *, routed=True, **flags):
    body = {"inputs": [[1]], "sequence": sequence(id, **flags)}
    headers = {"x-session-id": id} if routed else {}
    return server.post("/models/counter/predict", json=body, headers=headers)


def total(reply):
    return output(reply, "total").item()


def pid_of(server, session):
    reply = server.post("/models/pid/invoke", headers={"x-session-id": session})
    return reply.json() if reply.is_success else None


def pids(server):
    return {pid_of(server, f"any{n}") for n in range(20)} - {None}


def started_on_each_replica(server, prefix):
    """The id of a new sequence, by the process that has it."""
    ids = {}
    for id in (f"{prefix}{n}" for n in range(40)):
        ids[pid_of(server, id)] = id
        if len(ids) == 2:
            break
    assert [total(add_one(server, id, start=True)) for id in ids.values()] == [1, 1]
    return ids


def opened(server, session=None):
    url = f"ws://127.0.0.1:{server.port}/models/counter/stream"
    headers = {"authorization": f"Bearer {KEY}"} | ({"x-session-id": session} if session else {})
    return connect(url, additional_headers=headers, proxy=None)


def test_with_the_header_every_sequence_stays_on_its_replica(server):
    def run(id):
        replies = [add_one(server, id, start=at == 0, end=at == 5) for at in range(6)]
        assert [total(reply) for reply in replies] == [1, 2, 3, 4, 5, 6]
        [replica] = {reply.headers["x-replica"] for reply in replies}
        return replica

    assert len(set(together(run, (f"routed{n}" for n in range(32))))) == 2


def test_without_it_steps_are_spread_and_get_their_state_or_a_404(server):
    home, count, missed = add_one(server, "a", routed=False, start=True).headers["x-replica"], 1, 0

    while count < 5 or missed < 5:
        assert count + missed < 200
        if (reply := add_one(server, "a", routed=False)).headers["x-replica"] == home:
            count += 1
            assert total(reply) == count
        else:
            assert "another replica" in refusal(reply, 404, "not_found")["error"]
            missed += 1


def test_an_id_that_starts_again_on_another_replica_leaves_no_state_behind(server):
    sessions = started_on_each_replica(server, "moves").values()

    def send(session, **flags):
        body = {"inputs": [[1]], "sequence": sequence("moved", **flags)}
        return server.post("/models/counter/predict", json=body, headers={"x-session-id": session})

    first, second = sessions
    assert [total(send(first, start=True)), total(send(first))] == [1, 2]
    assert total(send(second, start=True)) == 1

    refusal(send(first), 404, "not_found")
    assert total(send(second)) == 2


def test_other_requests_go_to_the_less_busy_replica(server):
    with ExitStack() as stack:
        streams = [stack.enter_context(opened(server, session="busy")) for _ in range(8)]
        [busy] = {stream.response.headers["x-replica"] for stream in streams}

        replies = [server.predict("double", [[1]]) for _ in range(20)]

    # Not none, since the idle replica may be late in telling the proxy of its load.
    assert [reply.headers["x-replica"] for reply in replies].count(busy) < 5


def test_steps_wait_for_a_silent_replica_and_hold_up_nobody_else(server):
    (pid, stuck), (_, free) = started_on_each_replica(server, "waits").items()

    with ThreadPoolExecutor(12) as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            waiting = [threads.submit(add_one, server, stuck) for _ in range(12)]
            for count in range(2, 8):
                assert total(add_one(server, free)) == count
                assert output(server.predict("double", [[1]])) == 2
        finally:
            os.kill(pid, signal.SIGCONT)

    assert sorted(total(step.result()) for step in waiting) == [*range(2, 14)]


def test_each_websocket_is_a_sequence_with_no_header(client):
    def run(seed):
        chunks = [floats(1, 2, 3, seed=100 * seed + at) for at in range(5)]
        with client.stream("gru") as stream:
            answers = [stream.predict({"x": x})["y"] for x in chunks]
        np.testing.assert_allclose(answers, carried(gru(), chunks), atol=1e-5)

    together(run, range(8))


def test_a_websocket_takes_binary_frames_outlives_a_mistake_and_ends_cleanly(server):
    with opened(server) as stream:
        stream.send(np.float32([2]).tobytes())
        stream.send(b"abc")
        stream.send(json.dumps({"inputs": [[3]], "sequence": {"end": True}}))

        first, mistake, last = (json.loads(stream.recv(60)) for _ in range(3))
        with pytest.raises(ConnectionClosed, match="1000"):
            stream.recv(60)

    assert [reply["outputs"]["total"]["data"] for reply in (first, last)] == [[[2]], [[5]]]
    assert mistake["code"] == "shape_mismatch"


@pytest.mark.parametrize(
    ("key", "model", "error", "why"),
    [
        ("wrong", "counter", errors.Unauthorized, "key is wrong"),
        (KEY, "countr", errors.NotFound, "did you mean 'counter'"),
    ],
)
def test_the_client_says_why_a_stream_was_refused(server, key, model, error, why):
    client = Client(str(server.base_url), api_key=key, trust_env=False)
    with client, pytest.raises(error, match=why):
        client.stream(model)


def test_the_proxy_limits_a_message_to_16_mib(client):
    with client.stream("counter") as stream, pytest.raises((errors.TooLarge, ConnectionError)):
        stream.predict({"x": np.zeros((4 << 20, 1), np.float32)})


def test_a_declared_pipeline_runs(server):
    replies = together(lambda x: server.predict("twice", [[x]]), range(16))

    assert [output(reply).item() for reply in replies] == [4 * x for x in range(16)]


def test_events_arrive_as_they_come(client, tmp_path):
    events = client.events("gated", str(tmp_path / "go"))

    assert next(events) == "first"
    (tmp_path / "go").touch()
    assert list(events) == [2]


def test_a_reader_who_leaves_closes_the_generator(server, tmp_path):
    note = tmp_path / "note"

    with server.stream("POST", f"/models/endless/invoke?note={note}&size=1") as reply:
        next(reply.iter_lines())

    eventually(note.with_suffix(".closed").exists)


def test_what_the_proxy_keeps_for_a_stalled_reader_is_limited(server, tmp_path):
    note = tmp_path / "note"

    with server.stream("POST", f"/models/endless/invoke?note={note}&size={1 << 20}") as reply:
        eventually(note.with_suffix(".closed").exists)
        *events, last, _ = reply.read().split(b"\n\n")

    assert len([event for event in events if b"x" in event]) == note.stat().st_size - 1 == 31
    assert json.loads(last.partition(b"data: ")[2])["limit"] == MOST


def test_text_tables_and_photos_are_served(server):
    text, rows, photo = text_models.text_of(5), tables.customers(), photos.noise(16, 16)

    embedded = server.post("/v1/embeddings", json={"model": "embedder", "input": text})
    scored = server.post("/models/churn/predict", json={"records": rows})
    labelled = photos.send(server, "animals/classify", *[photos.saved(photo)] * 2)

    mean = text_models.alone(text_models.transformer(), text).mean(axis=0)
    text_models.assert_close(embedded.json()["data"][0]["embedding"], mean)
    chances = [record["probability"]["leaves"] for record in scored.json()["records"]]
    text_models.assert_close(chances, tables.chances_of_leaving(rows))
    scores = oracle(photos.scorer(), {"x": np.float32(photos.tensor(photo, mean=0.5, std=0.5))})
    best = photos.LABELS[scores["y"].argmax()]
    assert [labels[0]["label"] for labels in labelled.json()["results"]] == [best, best]


def test_a_dead_replica_takes_only_its_own_sequences_with_it(server):
    (pid, lost), (_, kept) = started_on_each_replica(server, "dies").items()

    os.kill(pid, signal.SIGKILL)

    assert total(add_one(server, kept)) == 2
    eventually(lambda: add_one(server, lost).status_code != 500, PATIENCE)
    refusal(add_one(server, lost), 404, "not_found")


def test_ids_that_move_to_an_added_replica_get_a_404_and_can_start_again(server):
    eventually(lambda: len(pids(server)) == 2, PATIENCE)
    dead, kept = pids(server)
    ids = [id for id in (f"added{n}" for n in range(80)) if pid_of(server, id) == kept]
    assert {total(add_one(server, id, start=True)) for id in ids} == {1}

    os.kill(dead, signal.SIGKILL)
    eventually(lambda: len(pids(server) - {dead}) == 2, PATIENCE)

    moved = [id for id in ids if pid_of(server, id) != kept]
    assert 0 < len(moved) < len(ids)
    assert {total(add_one(server, id)) for id in ids if id not in moved} == {2}
    for id in moved:
        refusal(add_one(server, id), 404, "not_found")
        assert [total(add_one(server, id, start=True)), total(add_one(server, id))] == [1, 2]
