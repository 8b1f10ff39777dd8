"""Staged versions, splits, shadows and promotion."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from shapeserve import Client
from tests.support import photos
from tests.support.crowd import on_every_worker, traffic
from tests.support.graphs import FIXTURES, SLOW, dense, floats, graph, scale
from tests.support.server import Server, eventually, folder_of, npz, output, refusal
from tests.support.text_models import embedder, text_of, transformer, write


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("models"), "--keep-versions=3") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def answer(server, id, key=None, **fields):
    """The version that answered. Each multiplies by its own number."""
    headers = {} if key is None else {"x-routing-key": str(key)}
    reply = server.post(f"/models/{id}/predict", json={"inputs": [[1]], **fields}, headers=headers)
    assert (
        output(reply).item()
        == int(reply.json()["version"])
        == int(reply.headers["x-model-version"])
    )
    return int(reply.json()["version"])


def with_staged(client, id, *staged):
    client.upload(id, scale(1))
    return [client.upload(id, scale(k), stage=True)["staged_version"] for k in staged]


def report(client, id, settled):
    """Once so many copies have been counted."""

    def counted():
        found = client.traffic(id)["report"]
        return (
            found["compared"] + found["skipped"] + sum(found["errors"].values()) >= settled
            and found
        )

    return eventually(counted)


def test_a_staged_version_answers_only_by_name_until_it_is_promoted(server, client):
    assert with_staged(client, "staged", 2, 3) == ["2", "3"]

    assert [answer(server, "staged") for _ in range(4)] == [1] * 4
    assert answer(server, "staged", version=3) == 3
    assert client.promote("staged", 3)["staged"] == ["2"]
    assert answer(server, "staged") == 3
    assert client.roll_back("staged")["version"] == "1"  # and not 2, which never served
    refusal(server.delete("/models/staged/versions/1"), 409, "invalid_state")
    assert client.delete("staged", 2)["versions"] == ["1"]


def test_promoting_an_older_version_goes_back_and_deletes_nothing(server, client):
    client.upload("back", scale(1))
    client.upload("back", scale(2))

    info = client.promote("back", 1)

    assert (info["versions"], info["staged"], answer(server, "back")) == (["1", "2"], ["2"], 1)


def test_weights_and_training_jobs_can_be_staged(client):
    client.upload("trained", dense())
    x = floats(40, 4)

    weights = client.update_weights("trained", {"w": floats(4, 3, seed=1)}, stage=True)
    job = client.train("trained", {"x": x, "label": x[:, :3].argmax(1)}, epochs=3, stage=True)

    assert (weights["version"], weights["staged_version"]) == ("1", "2")
    assert client.wait_for_job("trained", job["job"])["version"] == "3"
    assert (client.model("trained")["version"], client.model("trained")["staged"]) == (
        "1",
        ["2", "3"],
    )


def test_a_split_keeps_each_key_on_one_side_as_its_share_grows(server, client):
    with_staged(client, "split", 2)
    assert [answer(server, "split") for _ in range(4)] == [1] * 4  # which the fast path remembers

    def on_new(share):
        client.set_traffic("split", {1: 100 - share, 2: share})
        return {key for key in range(200) if answer(server, "split", key) == 2}

    few, more = on_new(10), on_new(50)
    unkeyed = Counter(answer(server, "split") for _ in range(100))

    assert (5 < len(few) < 40, 70 < len(more) < 130, few < more) == (True, True, True)
    assert min(unkeyed[1], unkeyed[2]) > 15
    assert {answer(server, "split", key, version=1) for key in few} == {1}
    answered = len(few) + len(more) + unkeyed[2]
    for metric in "version_requests_total", "version_request_seconds_count":
        assert server.metric(metric, model="split", version="2") == answered


@pytest.mark.parametrize(
    ("end", "default"),
    [
        (lambda client, id: client.reset_traffic(id), 1),
        (lambda client, id: client.promote(id, 2), 2),
        (lambda client, id: client.delete(id, 3), 1),
        (lambda client, id: client.upload(id, scale(4)), 4),
    ],
    ids=["reset", "promote", "delete", "upload"],
)
def test_what_ends_a_split(server, client, request, end, default):
    with_staged(client, id := request.node.callspec.id, 2, 3)
    client.set_traffic(id, {2: 50, 3: 50})

    end(client, id)

    assert client.traffic(id)["split"] == {}
    assert {answer(server, id, key) for key in range(10)} == {default}


def test_the_limit_on_kept_versions_spares_those_in_use(client):
    with_staged(client, "kept", 2)
    client.set_traffic("kept", shadow=2)

    infos = [client.upload("kept", scale(k), stage=True) for k in (3, 4)]

    assert [info["versions"] for info in infos] == [["1", "2", "3"], ["1", "2", "4"]]
    assert client.upload("kept", scale(5))["previous_version"] == "1"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({}, 400, "give a split"),
        ({"split": {"1": 9, "2": 1}}, 400, "add up to 10"),
        ({"split": {"1": 110, "2": -10}}, 400, "100"),
        ({"split": {"1": 50, "7": 50}}, 404, "no version '7'"),
        ({"shadow": "1"}, 400, "cannot be the shadow"),
        ({"split": {"1": 50, "2": 50}, "shadow": 2}, 400, "cannot be the shadow"),
        ({"shadows": "2"}, 400, "'shadow'"),
    ],
)
def test_bad_traffic_is_explained(server, client, body, status, message):
    if server.get("/models/bad").is_error:
        refusal(server.upload("bad", scale(1), stage=True), 409, "invalid_state")
        with_staged(client, "bad", 2)

    reply = server.put("/models/bad/traffic", json=body)

    assert (reply.status_code, message in reply.json()["error"]) == (status, True), reply.text


def test_a_shadow_is_compared_and_its_report_has_no_callers_data(server, client):
    client.upload("shadowed", scale(1))
    client.upload(
        "shadowed", graph("(float[N, W] x) => (float[N, W] y) { y = Neg(x) }"), stage=True
    )
    client.set_traffic("shadowed", shadow=2)

    for row in [[0.25, 0], [0, 0], [0.125, 0]] * 2:
        assert output(server.predict("shadowed", [row])).tolist() == [row]
    server.predict("shadowed", [[64, 1]], version=1)

    found = report(client, "shadowed", 6)
    assert (found["compared"], found["errors"], found["shadow_ms"] > 0) == (6, {}, True)
    assert found["outputs"]["y"] == {
        "largest_difference": 0.5,
        "least_cosine": -1,
        "agreement": pytest.approx(1 / 3),
        "unequal": 0,
        "mismatch": None,
    }
    assert server.metric("batch_size_count", model="shadowed") == 7
    assert client.set_traffic("shadowed", {1: 100}, shadow=2)["report"] == found
    client.upload("shadowed", scale(3))
    assert client.traffic("shadowed")["report"]["compared"] == 0
    assert client.promote("shadowed", 2).get("shadow") is None


def test_a_shadow_that_fails_or_never_ends_holds_up_no_answer(server, client):
    quick = graph("(int64 steps) => (float y) { y = Cast <to = 1> (steps) }")
    client.upload("steady", quick)
    for shadow in scale(1), SLOW:
        client.upload("steady", shadow, stage=True, force=True)

    client.set_traffic("steady", shadow=2)
    assert output(server.predict("steady", {"steps": 5})) == 5
    assert report(client, "steady", 1)["errors"] == {"unknown_tensor": 1}

    client.set_traffic("steady", shadow=3)
    assert all(server.predict("steady", {"steps": 10**12}).is_success for _ in range(70))
    assert report(client, "steady", 1)["compared"] == 0
    client.reset_traffic("steady")


def test_each_stage_is_timed_and_an_error_names_its_version(serve, tmp_path):
    write(tmp_path / "text", embedder())
    server = serve(tmp_path)

    server.post("/embed", json={"inputs": "w1"})
    refused = server.post("/embed", json={"inputs": text_of(99)})

    stages = "decode", "preprocess", "run", "postprocess", "encode"
    assert [server.metric("stage_seconds_count", stage=s) for s in stages] == [2, 1, 1, 1, 1]
    assert refused.headers["x-model-version"] == "1"
    assert server.metric("version_requests_total", version="1", outcome="invalid_request") == 1


def test_texts_and_photos_are_shadowed(serve, tmp_path):
    write(tmp_path / "text", embedder())
    photos.add_model(tmp_path, "photos", photos.scorer(), "[inputs.x.image]\nscale = 1")
    server = serve(tmp_path)
    with Client(str(server.base_url)) as client:
        for id, model in ("text", transformer(seed=1)), ("photos", photos.scorer()):
            client.upload(id, model, stage=True)
            client.set_traffic(id, shadow=2)

        client.embed("text", [text_of(length) for length in range(1, 20)])
        [text] = report(client, "text", 1)["outputs"].values()
        for count in 1, 3:
            photos.send(server, "photos/predict", *[photos.saved(photos.noise())] * count)
        found = report(client, "photos", 2)

    assert text["least_cosine"] < 0.99
    assert (found["compared"], [each["agreement"] for each in found["outputs"].values()]) == (
        2,
        [1],
    )


def test_it_all_holds_in_every_worker_under_load_and_after_a_kill(serve, tmp_path):
    flags = "--workers=2", "--max-model-bytes=1"
    server = serve(folder_of(tmp_path, m=scale(1), other=scale(1)), *flags)
    with Client(str(server.base_url)) as client, traffic(lambda: answer(server, "m"), 2) as answers:
        for k in 2, 3, 4:
            client.upload("m", scale(k), stage=True)
        client.promote("m", 2)
        client.set_traffic("m", {2: 0, 3: 100}, shadow=4)
        replies = on_every_worker(server, "POST", "/models/m/predict", json={"inputs": [[1]]})
        assert {output(reply).item() for reply in replies} == {3}
    with Client(str(server.base_url)) as client:
        eventually(lambda: answer(server, "m") and client.traffic("m")["report"]["compared"])
    server.process.kill()

    server = serve(tmp_path, *flags)
    loads = server.metric("model_loads_total")
    answer(server, "other")

    assert {*answers} <= {1, 2, 3}
    assert (answer(server, "m"), answer(server, "m", version=4)) == (3, 4)
    assert server.metric("model_loads_total") == loads + 1
    assert server.get("/models/m/traffic").json()["report"]["compared"]
    server.delete("/models/m/traffic")
    assert [*(tmp_path / ".shapeserve/shadows").iterdir()] == []


def test_the_default_stands_in_for_a_version_that_no_longer_loads(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(1)))
    server.upload("m", scale(2), stage=True)
    server.put("/models/m/traffic", json={"split": {"2": 100}})
    server.process.kill()
    shutil.rmtree(tmp_path / ".shapeserve/cache")
    next((tmp_path / ".shapeserve/files").iterdir()).write_bytes(b"spoilt")

    server = serve(tmp_path)

    assert answer(server, "m") == 1
    assert "version 2 failed to load" in server.info("m")["notices"][0]


def test_the_sample_folder_of_format_2_opens_whole(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-2", tmp_path, dirs_exist_ok=True)
    server = serve(tmp_path / "models", "--state-dir", tmp_path / "state")

    info, found = server.info("m"), server.get("/models/m/traffic").json()

    assert (info["version"], info["staged"]) == ("2", ["3", "4"])
    assert (found["split"], found["shadow"]) == ({"2": 75, "3": 25}, "4")
    assert found["report"]["outputs"]["y"]["largest_difference"] == 2
    assert [answer(server, "m", version=v) for v in range(1, 5)] == [1, 2, 3, 4]


def test_a_folder_of_format_1_becomes_format_2_at_its_first_change(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-1", tmp_path, dirs_exist_ok=True)
    server = serve(tmp_path / "models", "--state-dir", tmp_path / "state")
    before = server.get("/models").json()["models"]

    server.put("/models/uploaded/weights?stage=true", content=npz(k=np.float32(4)))
    server.delete("/models/uploaded/versions/4")

    assert json.loads((tmp_path / "state/state.json").read_text())["format"] == 2
    assert server.get("/models").json()["models"] == before


def test_staging_never_deletes_the_version_that_a_rollback_goes_to(server, client):
    for k in 1, 2, 3:
        client.upload("tried", scale(k))
    for k in 4, 5, 6:
        client.upload("tried", scale(k), stage=True)

    assert client.model("tried")["versions"] == ["2", "3", "6"]
    client.roll_back("tried")
    assert answer(server, "tried") == 2


@pytest.mark.parametrize("way", ["staged", "deleted"])
@pytest.mark.parametrize("discards", [False, True])
def test_a_rejected_version_stays_so_when_another_file_changes(serve, tmp_path, way, discards):
    for k in 1, 2:
        folder_of(tmp_path / f"m/{k}", model=scale(k))
    server = serve(tmp_path)
    if way == "staged":
        server.post("/models/m/versions/1/promote")
    else:
        server.delete("/models/m/versions/2")

    def factor():
        return output(server.predict("m", [[1]])).item()

    folder_of(tmp_path / "m/1", model=scale(5))
    eventually(lambda: factor() != 1)
    assert factor() == 5
    if discards:
        assert server.delete("/models/m/set-aside").json()["version"] == "1"
    server.post("/models/m/versions/2/promote" if way == "staged" else "/models/m/load")
    assert factor() == 2


def test_a_staged_version_whose_own_file_is_replaced_serves(serve, tmp_path):
    for k in 1, 2:
        folder_of(tmp_path / f"m/{k}", model=scale(k))
    server = serve(tmp_path)
    server.post("/models/m/versions/1/promote")

    folder_of(tmp_path / "m/2", model=scale(7))

    assert eventually(lambda: output(server.predict("m", [[1]])).item() == 7)
