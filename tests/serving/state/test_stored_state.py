import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import httpx
import pytest

from tests.support.graphs import FIXTURES, dense, scale
from tests.support.server import SHAPESERVE, eventually, folder_of, output, refusal


def described(server):
    return {info.pop("id"): info for info in server.get("/models").json()["models"]}


def test_every_acknowledged_change_survives_a_kill(serve, tmp_path):
    server = serve(folder_of(tmp_path, resized=scale(1), unloaded=scale(1)))
    for k in (2, 3, 4):
        server.upload("uploaded", scale(k))
    server.delete("/models/uploaded/versions/3")
    server.resize("resized", [{"name": "x", "shape": [-1, 2], "shape_range": [[1, 5]]}])
    assert server.post("/models/unloaded/unload").json()["persistent"] is True
    before = described(server)

    server.process.kill()
    restarted = serve(tmp_path)

    assert described(restarted) == before
    assert output(restarted.predict("uploaded", [[1]])) == 3


def test_a_kill_during_changes_leaves_the_old_or_the_new_state(serve, tmp_path):
    delays, acknowledged = random.Random(0), 1
    server = serve(tmp_path)
    server.upload("m", scale(1))

    for _ in range(4):
        killer = threading.Timer(delays.uniform(0, 0.4), server.process.kill)
        killer.start()
        with suppress(httpx.TransportError):
            while True:
                acknowledged = int(server.upload("m", scale(acknowledged + 1)).json()["version"])
        killer.join()

        server = serve(tmp_path)
        reply = server.predict("m", [[1]])
        assert int(reply.json()["version"]) == output(reply) in (acknowledged, acknowledged + 1)
        acknowledged = int(reply.json()["version"])


def test_an_upload_cut_off_by_a_kill_is_cleared_away(serve, tmp_path):
    server, files = serve(tmp_path), tmp_path / ".shapeserve/files"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"PUT /models/m HTTP/1.1\r\nhost: localhost\r\ncontent-length: 999\r\n\r\nhalf"
        )
        eventually(lambda: list(files.glob("*.model")))
        server.process.kill()
        server.process.wait()

    serve(tmp_path).upload("m", scale(2))

    assert [file.read_bytes() for file in files.iterdir()] == [scale(2)]


def test_the_sample_folder_of_format_1_opens_whole(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-1", tmp_path, dirs_exist_ok=True)
    server = serve(tmp_path / "models", "--state-dir", tmp_path / "state")

    models = described(server)

    assert {id: (info["state"], info["versions"]) for id, info in models.items()} == {
        "numbered": ("ready", ["1"]),
        "overridden": ("ready", ["1", "2"]),
        "resized": ("ready", ["1"]),
        "unloaded": ("unloaded", ["1"]),
        "uploaded": ("ready", ["1", "2"]),
    }
    assert models["resized"]["inputs"][0]["shape"] == [-1, 2]
    assert models["resized"]["inputs"][0]["shape_range"] == [[1, 5]]
    assert output(server.predict("overridden", [[1]])) == 5
    assert [output(server.predict("uploaded", [[1]], version=v)) for v in "12"] == [2, 3]
    assert server.upload("uploaded", scale(9)).json()["version"] == "4"


def factors(server):
    """What each version of each model multiplies by."""
    return {
        id: [output(server.predict(id, [[1]], version=v)).item() for v in info["versions"]]
        for id, info in described(server).items()
    }


def test_the_sample_that_lone_files_shared_opens_whole_for_each(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-1-lone", tmp_path, dirs_exist_ok=True)
    models, state = tmp_path / "models", ("--state-dir", tmp_path / "state")
    a, b = (serve(models / file, "--name=m", *state) for file in ("a.onnx", "b.onnx"))

    assert (factors(a), factors(b)) == ({"extra": [7], "m": [1, 3]}, {"extra": [7], "m": [2, 4]})
    assert a.info("m")["inputs"][0]["shape"] == [-1, 1]
    a.upload("m", scale(8))
    b.upload("m", scale(9))
    assert (factors(a)["m"], factors(b)["m"]) == ([1, 3, 8], [2, 4, 9])
    assert factors(serve(models, *state)) == {"a": [1], "b": [2, 5], "extra": [7]}


@pytest.mark.parametrize("second", [1, 2], ids=["equal files", "different files"])
def test_each_lone_file_and_their_folder_have_their_own_state(serve, tmp_path, second):
    folder_of(tmp_path, a=scale(1), b=scale(second), m=scale(1))
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    servers = [*(serve(path, "--name=m") for path in paths), serve(tmp_path)]

    for k in (10, 20):
        for n, server in enumerate(servers):
            assert server.upload("m", scale(k + n)).is_success
    servers[0].upload("extra", scale(7))

    assert factors(servers[1]) == {"m": [second, 11, 21]}
    assert factors(servers[2]) == {"a": [1], "b": [second], "m": [1, 12, 22]}
    assert factors(serve(paths[0], "--name=m")) == {"extra": [7], "m": [1, 10, 20]}


def test_a_frozen_server_of_another_file_holds_up_no_change(serve, tmp_path):
    folder_of(tmp_path, a=scale(1), b=scale(2))
    flags = ("--state-dir", tmp_path / ".state")
    a, b = serve(tmp_path / "a.onnx", *flags), serve(tmp_path / "b.onnx", *flags)

    os.killpg(b.process.pid, signal.SIGSTOP)

    assert a.upload("a", scale(3)).is_success


def test_changes_that_apply_elsewhere_are_pointed_out(serve, tmp_path):
    serve(folder_of(tmp_path, a=scale(1)) / "a.onnx").upload("a", scale(2))

    [notice] = serve(tmp_path).info("a")["notices"]
    [renamed] = serve(tmp_path / "a.onnx", "--name=n").get("/models").json()["notices"]

    assert "the lone file a.onnx" in notice
    assert "'a' is gone, so its stored changes are set aside" in renamed


def test_folders_on_one_state_folder_keep_each_others_uploads(serve, tmp_path):
    folders = [folder_of(tmp_path / f"f{k}", m=scale(k)) for k in (1, 2, 3)]
    servers = [serve(folder, "--state-dir", tmp_path / "state") for folder in folders]

    for k, server in enumerate(servers):
        server.upload("m", scale(10 + k))

    assert [factors(server)["m"] for server in servers] == [[1, 10], [2, 11], [3, 12]]


def test_changes_that_are_set_aside_stay_until_they_are_discarded(serve, tmp_path):
    server = serve(tmp_path)
    for k in (1, 2, 3, 1):
        folder_of(tmp_path, m=scale(k))
        server.upload("m", scale(10 * k))

    assert factors(server) == {"m": [1, 10, 10]}
    assert "set aside" in server.info("m")["notices"][0]
    assert "notices" not in server.delete("/models/m/set-aside").json()
    assert [f.read_bytes() for f in (tmp_path / ".shapeserve/files").iterdir()] == [scale(10)] * 2
    refusal(server.delete("/models/m/set-aside"), 404, "not_found")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "mod', "corrupt"),
        ('{"format": 1, "models": {"m": {"uploads": {"1": "../x"}}}}', "corrupt"),
        ('{"format": 99, "shiny": true}', "from a newer Shapeserve"),
    ],
)
def test_an_unreadable_state_stops_the_start_and_is_left_alone(tmp_path, content, message):
    file = folder_of(tmp_path / ".shapeserve") / "state.json"
    file.write_text(content)

    command = [*SHAPESERVE, "serve", tmp_path, "--port=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert file.read_text() == content


def test_a_state_damaged_under_a_running_server_only_stops_changes(serve, tmp_path):
    server, file = serve(tmp_path), tmp_path / ".shapeserve/state.json"
    server.upload("m", scale(2))
    good = file.read_text()

    file.write_text(good[:30])

    assert "corrupt" in refusal(server.upload("m", scale(3)), 503, "storage_failed")["error"]
    assert "corrupt" in server.get("/health").json()["state_problem"]
    assert (output(server.predict("m", [[1]])), file.read_text()) == (2, good[:30])
    file.write_text(good)
    assert server.upload("m", scale(3)).json()["versions"] == ["1", "2"]


def test_a_disk_with_no_room_changes_nothing(serve, tmp_path):
    server, state = serve(tmp_path, "--log-level=info"), tmp_path / ".shapeserve"
    server.upload("m", scale(2))
    before = {file: file.read_bytes() for file in state.rglob("*.*")}
    [worker] = server.children

    resource.prlimit(worker, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    for reply in (server.upload("m", dense(40, 40)), server.resize("m", {"x": [5, 5]})):
        assert "nothing was changed" in refusal(reply, 503, "storage_failed")["error"]

    assert {file: file.read_bytes() for file in state.rglob("*.*")} == before
    assert output(server.predict("m", [[1]])) == 2
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert server.upload("m", scale(3)).json()["version"] == "2"


def test_changes_work_but_say_so_when_the_folder_cannot_be_written(serve, tmp_path):
    # Below a file, nobody can write; permissions would not stop root.
    folder_of(tmp_path, m=scale(1))
    server = serve(
        tmp_path, "--state-dir", tmp_path / "m.onnx/state", env={"TMPDIR": str(tmp_path)}
    )

    assert server.upload("m", scale(2)).json()["persistent"] is False
    assert output(server.predict("m", [[1]])) == 2
    server.process.terminate()
    server.process.wait()
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_servers_that_share_a_state_folder_converge(serve, tmp_path):
    # The first change makes the folder, so it may not wait for the second server. That one must
    # then find it when asked, and not be halfway through a poll.
    first, second = serve(tmp_path), serve(tmp_path, "--poll-seconds=3600")

    first.upload("m", scale(2))
    assert output(second.predict("m", [[1]])) == 2
    assert second.upload("m", scale(3)).json()["version"] == "2"
    eventually(lambda: output(first.predict("m", [[1]])) == 3)
    assert json.loads((tmp_path / ".shapeserve/state.json").read_text())["format"] == 2
