import os
import signal
from pathlib import Path

import pytest

from shapeserve import Model, Settings, errors
from shapeserve.serving.sources.filesystem import Folder
from shapeserve.serving.sources.opening import open_source
from tests.support.graphs import dense, scale
from tests.support.manual import check_step
from tests.support.operators import entry, tensor, text
from tests.support.remote import split_scale
from tests.support.server import eventually, is_alive, output, refusal

URL = "s3://bucket/models"
X = tensor([1, 1])
GRAPH, DATA = split_scale(2, 3)
NEEDED = {
    "flat.onnx": scale(1),
    "flat.toml": b'labels = "names/flat.txt"',
    "names/flat.txt": b"a\nb",
    "later.toml": b"threads = 1",
    "split/model.onnx": GRAPH,
    "split/weights.bin": DATA,
    "split/split.toml": b"threads = 1",
    "hub/onnx/model.onnx": scale(2),
    "hub/tokenizer.json": b"{}",
    "numbered/1/model.onnx": scale(1),
    "numbered/2/model.onnx/model.onnx": GRAPH,
    "numbered/2/model.onnx/weights.bin": DATA,
    "triton/config.pbtxt": b"""default_model_filename: "net.bin"
        output { name: "y" label_filename: "classes.txt" }""",
    "triton/classes.txt": b"a\nb",
    "triton/2/net.bin": scale(2),
    "triton/3/net.bin": scale(3),
    "ops.json": text(entry("Abs", [X], [X]), entry("Neg", [X], [X])),
}
NOT_NEEDED = (
    *("train.csv", "data/0001.json", "data/a.onnx", "split/checkpoint.pt", "flat.ort"),
    *("hub/onnx/model_int8.onnx", "triton/1/net.bin", "hooks.py"),
)


def put(remote, files):
    remote.files = remote.files | {f"models/{name}": content for name, content in files.items()}


def notices(server):
    return " ".join(server.get("/models").json().get("notices", []))


def answer(server, id="m"):
    return output(server.predict(id, [[1]])).item()


def described(found, root_of):
    def name(file):
        return file and (file.path.relative_to(root_of(file.path)), file.entry)

    return {
        id: ([(n, name(file)) for n, file in m.versions][-2:], name(m.config), name(m.triton))
        for id, m in found.items()
    }


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_prefix_is_a_served_folder_and_only_its_models_are_downloaded(remote, tmp_path, scheme):
    files = NEEDED | dict.fromkeys(NOT_NEEDED, b"unused")
    put(remote, files)
    remote.files["models-old/other.onnx"] = scale(1)
    for name, content in files.items():
        (tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "models" / name).write_bytes(content)
    settings = Settings(path=f"{scheme}://bucket/models")

    found = open_source(settings).scan(patient=False)

    def snapshot(path):
        return next(p for p in path.parents if p.parent == settings.folder / "snapshots")

    local = Folder(tmp_path / "models", None).scan(patient=False)
    assert described(found, snapshot) == described(local, lambda path: tmp_path / "models")
    assert remote.downloaded == {f"models/{name}" for name in NEEDED}


def test_every_layout_serves_and_follows_the_bucket(remote, serve):
    put(remote, NEEDED)
    server = serve(URL, "--workers", 2)
    ids = ("flat", "split", "hub", "numbered", "triton")
    assert [answer(server, id) for id in ids] == [1, 6, 2, 6, 3]
    assert {tuple(server.info(id)["outputs"][0]["labels"]) for id in ids[::4]} == {("a", "b")}
    assert "'later.toml' is ignored" in notices(server)
    remote.reads.clear()

    del remote.files["models/hub/onnx/model.onnx"]
    put(remote, {"flat.onnx": scale(5), "new.onnx": scale(7)})

    eventually(lambda: answer(server, "flat") == 5)
    eventually(lambda: server.predict("new", [[1]]).is_success)
    eventually(lambda: server.get("/models/hub").status_code == 404)
    assert sorted(remote.reads) == [("models/flat.onnx", 0), ("models/new.onnx", 0)]
    assert server.log.count("model 'split': serving") == 1
    blobs = Settings(path=URL).folder / "blobs"
    eventually(lambda: len(os.listdir(blobs)) == len(NEEDED) - 1)


@pytest.mark.parametrize(
    ("files", "name", "id"),
    [
        ({"1/model.onnx": scale(1)}, None, "models"),
        ({"model.onnx": scale(1), "models.toml": b""}, None, "models"),
        ({"model.onnx": scale(1)}, "given", "given"),
    ],
)
def test_a_prefix_may_be_one_models_own_folder(remote, fetch, files, name, id):
    put(remote, files)

    assert list(fetch(URL, name=name)[0]) == [id]


def test_names_that_are_no_paths_inside_the_mirror_are_left_out(remote, fetch):
    odd = ("../up.onnx", "/root.onnx", ".hidden.onnx", "a/../model.onnx", "x" * 300 + ".onnx")
    put(remote, dict.fromkeys((*odd, "m.onnx", "m.onnx/model.onnx", "folder/"), scale(1)))

    assert list(fetch(URL)[0]) == ["m"]
    assert remote.downloaded == {"models/m.onnx"}


def test_an_outage_or_a_refusal_removes_nothing_across_restarts(remote, serve):
    put(remote, {"m.onnx": scale(2)})
    server = serve(URL)
    assert server.upload("m", scale(3)).json()["persistent"]

    for remote.status, notice in (503, "is not available"), (403, "refused the request"):
        eventually(lambda notice=notice: notice in notices(server))
        assert answer(server) == 3
    remote.gate.clear()
    restarted = serve(URL)
    assert answer(restarted) == 3
    remote.gate.set()
    eventually(lambda: "serving the last good copy" in notices(restarted))
    assert restarted.get("/health/ready").is_success

    remote.status = None
    eventually(lambda: not notices(restarted))
    assert len(remote.reads) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"m/1/model.onnx": GRAPH[:-9]},
        {"m/1/weights.bin": DATA[:2]},
        {"m/2/model.onnx": GRAPH},
        {"m/2/model.onnx": b""},
        {"m.toml": b'labels = ["a", '},
        {"m.toml": b'labels = "missing.txt"'},
    ],
    ids=["graph", "data", "no data yet", "empty version", "settings", "no labels yet"],
)
def test_a_half_written_change_does_not_replace_a_good_copy(remote, fetch, change):
    put(remote, {"m/1/model.onnx": GRAPH, "m/1/weights.bin": DATA})
    good, _ = fetch(URL)
    put(remote, change | {"other.onnx": scale(1)})

    files, [notice] = fetch(URL)

    assert (files["m"], list(files)) == (good["m"], ["m", "other"])
    assert "cannot be used" in notice
    assert "('m' stays as it was)" in notice


def test_a_graph_and_its_data_switch_together(remote, fetch):
    def factor(**settings):
        files, notices = fetch(URL, **{"source_poll_seconds": 3600} | settings)
        return Model().build(files["m"]).run({"x": [[1]]})["y"].item(), len(notices)

    graph, data = split_scale(5, 7)
    put(remote, {"m.onnx": GRAPH, "weights.bin": DATA})
    assert factor() == (2 * 3, 0)

    put(remote, {"m.onnx": graph})
    assert factor() == (2 * 3, 1)
    put(remote, {"weights.bin": data})
    assert factor() == (5 * 7, 0)

    put(remote, {"weights.bin": DATA})
    assert factor() == (5 * 7, 1)
    assert factor(source_poll_seconds=0.001) == (5 * 3, 0)


def test_an_encrypted_model_is_checked_with_its_key(remote, fetch, tmp_path):
    (key := tmp_path / "key").write_text("ab" * 32)
    (tmp_path / "plain.onnx").write_bytes(dense())
    check_step("shapeserve export plain.onnx -o sealed --enc-key-file key", cwd=tmp_path)
    put(remote, {"m.onnx": (sealed := (tmp_path / "sealed").read_bytes())})
    fetch(URL)
    fetch(URL, key_file=key)
    put(remote, {"m.onnx": sealed[:-1]})

    files, [notice] = fetch(URL, key_file=key)

    assert files["m"].read_bytes() == sealed
    assert "cannot be used" in notice


def test_a_model_that_is_broken_or_closed_fails_alone_until_it_is_mended(remote, serve):
    put(remote, {"m.onnx": scale(1), "closed.onnx": scale(2), "broken.onnx": scale(3)[:-9]})
    remote.statuses["models/closed.onnx"] = 403
    server = serve(URL)

    assert answer(server) == 1
    assert "s3:GetObject" in refusal(server.predict("closed", [[1]]), 503, "not_ready")["error"]
    assert "cut short" in refusal(server.predict("broken", [[1]]), 503, "not_ready")["error"]

    remote.statuses.clear()
    put(remote, {"broken.onnx": scale(3)})
    eventually(lambda: all(server.predict(id, [[1]]).is_success for id in ("closed", "broken")))


def test_a_remote_settings_file_names_no_code_and_no_source(remote, serve, tmp_path):
    (hooks := tmp_path / "hooks.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    lines = {
        "hooks": f'hooks = "{hooks}"',
        "custom_op_libraries": 'custom_op_libraries = ["ops.so"]',
        "source": f'source = "{remote.url}/web/models/hooks.onnx"',
    }
    put(remote, {f"{key}.toml": line.encode() for key, line in lines.items()})
    put(remote, {f"{key}.onnx": scale(1) for key in lines})
    put(remote, {"upload.toml": lines["hooks"].encode(), "alone.toml": lines["source"].encode()})

    server = serve(URL)

    for key in lines:
        assert f"`{key}` is not allowed" in server.predict(key, [[1]]).json()["error"]
    assert "`source` is not allowed" in server.predict("alone", [[1]]).json()["error"]
    assert "`hooks` is not allowed" in server.upload("upload", scale(1)).json()["error"]
    assert not (tmp_path / "ran").exists()
    assert not [path for path, _ in remote.requests if path.startswith("/web")]


def test_the_cache_can_be_deleted_and_the_download_process_killed(remote, serve):
    put(remote, {"m.onnx": scale(1)})
    settings = Settings(path=URL)
    server = serve(URL)

    def downloaders():
        children = (Path(f"/proc/{pid}/task/{pid}/children") for pid in server.children)
        return [int(pid) for file in children for pid in file.read_text().split()]

    [first] = eventually(downloaders)
    os.kill(first, signal.SIGKILL)
    settings.cache_folder.rename(settings.state_folder / "deleted")
    put(remote, {"m.onnx": scale(2)})

    eventually(lambda: answer(server) == 2)
    [second] = downloaders()
    server.process.kill()
    eventually(lambda: not is_alive(second))


@pytest.mark.parametrize(
    ("url", "status", "advice"),
    [
        ("s3://bucket/typo", None, "no such object or prefix"),
        ("s3://typo/models", None, "no such bucket"),
        ("gs://typo/models", None, "no such bucket"),
        ("s3://bucket/models", 403, "AWS_ACCESS_KEY_ID"),
        ("gs://bucket/models", 401, "GOOGLE_APPLICATION_CREDENTIALS"),
        ("az://bucket/models", 403, "AZURE_STORAGE_CONNECTION_STRING"),
        ("az://bucket/models", 500, "not available"),
    ],
)
def test_what_cannot_be_listed_is_explained(remote, fetch, url, status, advice):
    put(remote, {"m.onnx": scale(1)})
    remote.status = status

    with pytest.raises(errors.InvalidSettings, match=f"^{url}: .*{advice}"):
        fetch(url)


def test_a_missing_extra_is_named(remote, fetch, tmp_path, monkeypatch):
    (tmp_path / "botocore.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    with pytest.raises(errors.InvalidSettings, match=r"pip install 'shapeserve\[remote]'"):
        fetch(URL)


def test_a_settings_file_past_the_limit_is_not_downloaded(remote, fetch):
    put(remote, {"m.onnx": scale(1), "m.toml": bytes((64 << 20) + 1)})

    with pytest.raises(errors.InvalidSettings, match=r"'m\.toml' is larger than 67,108,864 bytes"):
        fetch(URL)

    assert "models/m.toml" not in remote.downloaded
