"""Uploads, versions, unloading and deletion, on two workers."""

import pytest

from tests.support.crowd import on_every_worker, together, traffic
from tests.support.graphs import naming_external_data, scale
from tests.support.server import Server, eventually, folder_of, output, refusal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("lifecycle"), mine=scale(1))
    for version in (1, 2):
        folder_of(folder / f"numbered/{version}", model=scale(version))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--workers", 2, "--keep-versions", 3, "--poll-seconds", 60) as server:
        yield server


def factors(server, model, **fields):
    """What each worker multiplies by, or its status."""
    request = {"model": model, "inputs": [[1]], **fields}
    replies = on_every_worker(server, "POST", "/predict", json=request)
    return {output(reply).item() if reply.is_success else reply.status_code for reply in replies}


def stored_files(folder):
    return set((folder / ".shapeserve/files").glob("*"))


def test_each_upload_is_the_next_version_and_deleting_rolls_back(server, folder):
    before = stored_files(folder)
    for version in (1, 2, 3, 4):
        assert server.upload("m", scale(version)).json()["version"] == str(version)
        assert factors(server, "m") == {version}

    assert server.info("m")["versions"] == ["2", "3", "4"]
    assert len(stored_files(folder) - before) == 3
    assert factors(server, "m", version="2") == {2}
    assert factors(server, "m", version=1) == {404}

    assert server.delete("/models/m/versions/4").json()["version"] == "3"
    assert factors(server, "m") == {3}
    assert server.upload("m", scale(5)).json()["version"] == "5"

    assert server.delete("/models/m").json()["state"] == "deleted"
    assert factors(server, "m") == {404}
    assert stored_files(folder) == before


def test_a_resize_belongs_to_its_version(server):
    server.upload("shaped", scale(1))

    assert server.resize("shaped", {"x": [2, 1]}).json()["version"] == "1"
    assert factors(server, "shaped") == {400}
    server.upload("shaped", scale(2))
    server.delete("/models/shaped/resize")
    assert factors(server, "shaped") == {2}
    server.delete("/models/shaped/versions/2")
    assert factors(server, "shaped") == {400}


def test_the_users_files_are_unloaded_but_never_deleted(server, folder):
    assert server.delete("/models/mine").json()["state"] == "unloaded"
    assert factors(server, "mine") == {404}
    refusal(server.resize("mine", {"x": [1, 1]}), 409, "invalid_state")
    assert server.post("/models/mine/load").json()["state"] == "ready"
    assert factors(server, "mine") == {1}

    assert server.delete("/models/numbered/versions/2").json()["versions"] == ["1"]
    assert factors(server, "numbered") == {1}
    server.post("/models/numbered/unload")
    assert [server.post("/models/numbered/load").json()["version"] for _ in "ab"] == ["1", "2"]
    assert (folder / "mine.onnx").read_bytes() == scale(1)


def test_a_deleted_upload_does_not_come_back_with_the_users_file(server):
    version = server.upload("mine", scale(2)).json()["version"]
    server.delete("/models/mine/versions/1")

    assert server.delete(f"/models/mine/versions/{version}").json()["state"] == "unloaded"
    assert server.post("/models/mine/load").json()["versions"] == ["1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (scale(9)[:50], "cut short"), (naming_external_data("lock"), "external data")],
    ids=["empty", "truncated", "external"],
)
def test_a_bad_upload_changes_nothing(server, folder, content, message):
    version = server.upload("steady", scale(7)).json()["version"]
    before = stored_files(folder)

    assert message in refusal(server.upload("steady", content), 400, "invalid_model")["error"]

    assert factors(server, "steady") == {7}
    assert (server.info("steady")["version"], stored_files(folder)) == (version, before)


@pytest.mark.parametrize("id", ["%2e%2e", "..%2Fescape", ".hidden", "a%00b", "a%0Ab", "x" * 129])
def test_ids_are_plain_names(server, id):
    assert server.upload(id, scale(1)).status_code in (400, 404)


def test_ids_cannot_differ_only_by_case(server):
    assert "letter case" in refusal(server.upload("MINE", scale(1)), 409, "invalid_state")["error"]


def test_concurrent_changes_serialise(server):
    replies = together(lambda k: server.upload("race", scale(k)).json(), range(1, 9))

    versions = [int(reply["version"]) for reply in replies]
    assert sorted(versions) == list(range(1, 9))
    assert factors(server, "race") == {versions.index(8) + 1}


def test_no_request_fails_during_swaps_and_each_answer_is_its_versions(server):
    server.upload("swap", scale(1))
    clients = 4

    with traffic(lambda: server.predict("swap", [[1]]), clients) as replies:
        for version in range(2, 10):
            server.upload("swap", scale(version))
            # Each client may have one request from before the swap.
            enough = len(replies) + clients + 1
            eventually(lambda enough=enough: len(replies) >= enough)

    assert all(output(reply).item() == int(reply.json()["version"]) for reply in replies)
    assert len({reply.json()["version"] for reply in replies}) > 4
