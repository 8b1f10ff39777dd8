"""A model is prepared once. From then on it runs from its copy, whatever becomes of its files."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from shapeserve.formats.encrypted import encrypt
from shapeserve.serving.cache import keys
from shapeserve.serving.lifecycle import preparing
from tests.support.cache import copies, mapped_files
from tests.support.graphs import dense, floats, graph, oracle, save_with_external_data, scale
from tests.support.server import Server, eventually, folder_of, is_alive, output, refusal
from tests.support.triton import manager_of

X = floats(2, 300)
FIRST, SECOND = dense(300, 300), dense(300, 300, seed=1)  # large enough to be mapped
KEY = b"k" * 32


def answers_as(server, model, id="m"):
    got = output(server.predict(id, X.tolist()))
    return np.allclose(got, oracle(model, {"x": X})["y"], atol=1e-3)


def kill_workers(server):
    for worker in (workers := server.children):
        with suppress(ProcessLookupError):  # a trial load's process may just have ended
            os.kill(worker, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, workers)))
    server._transport.close()


def overwrite_unnoticeably(path, content):
    """In place, with the same size and time, as `cp -p` of a reproducible build does."""
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_workers_and_restarts_map_one_copy_and_hold_no_file_of_the_users(serve, tmp_path):
    save_with_external_data(FIRST, folder_of(tmp_path) / "m.onnx")

    for _ in range(2):
        with Server(tmp_path, "--workers=2", "--threads=1", "--lone-threads=2") as server:
            [copy] = copies(tmp_path)
            held = [mapped_files(worker, tmp_path) for worker in server.children]

            assert answers_as(server, FIRST)
            assert held == [{copy / "optimised.weights", copy / "manifest.json"}] * 2


@pytest.mark.parametrize("spoilt", ["m.onnx", "weights.bin", "m.toml", "labels.txt", "hooks.py"])
def test_a_bad_file_does_not_take_a_model_from_a_new_worker_or_a_new_server(
    serve, tmp_path, spoilt
):
    save_with_external_data(FIRST, tmp_path / "m.onnx")
    (tmp_path / "m.toml").write_text("labels = 'labels.txt'\nhooks = 'hooks.py'")
    (tmp_path / "labels.txt").write_text("\n".join(map(str, range(300))))
    (tmp_path / "hooks.py").write_text("preprocess = lambda request: request.json")
    server = serve(tmp_path)
    good, content = server.info("m"), (tmp_path / spoilt).read_bytes()

    (tmp_path / spoilt).write_text("((")
    assert answers_as(server, FIRST)
    bad = eventually(lambda: (info := server.info("m")).get("reason") and info)
    kill_workers(server)

    for later in (server, serve(tmp_path)):
        eventually(lambda later=later: later.info("m") == bad)
        assert answers_as(later, FIRST)
        assert later.post("/models/m/invoke", json={"x": X.tolist()}).is_success
    assert bad == good | {"reason": bad["reason"]}
    (tmp_path / spoilt).write_bytes(content)
    eventually(lambda: server.info("m") == good)


def test_an_upload_outlasts_a_bad_file_under_it(tmp_path):
    with Server(folder_of(tmp_path, m=scale(2))) as server:
        server.upload("m", scale(3))
    folder_of(tmp_path, m=b"bad")

    with Server(tmp_path) as server:
        assert output(server.predict("m", [[1]])) == 3


def test_new_external_data_sets_stored_versions_aside(serve, tmp_path):
    save_with_external_data(FIRST, tmp_path / "m.onnx")
    server, data = serve(tmp_path), (tmp_path / "weights.bin").read_bytes()
    server.upload("m", third := dense(300, 300, seed=2))
    save_with_external_data(SECOND, folder_of(tmp_path / ".new") / "m.onnx")

    (tmp_path / ".new/weights.bin").replace(tmp_path / "weights.bin")
    eventually(lambda: answers_as(server, SECOND))
    assert "set aside" in server.info("m")["notices"][0]

    (tmp_path / "weights.bin").write_bytes(data)
    eventually(lambda: answers_as(server, third))


def test_a_bad_file_does_not_bring_back_what_was_removed(serve, tmp_path):
    for version in 1, 2:
        folder_of(tmp_path / f"versions/{version}", model=scale(version))
    server = serve(folder_of(tmp_path, gone=scale(2), unloaded=scale(3)))
    server.post("/models/unloaded/unload")
    (tmp_path / "gone.onnx").unlink()
    eventually(lambda: server.get("/models/gone").status_code == 404)

    folder_of(tmp_path, gone=b"bad", unloaded=b"bad")
    folder_of(tmp_path / "versions/1", model=b"bad")
    shutil.rmtree(tmp_path / "versions/2")

    for id in "gone", "unloaded", "versions":
        eventually(lambda id=id: server.info(id).get("reason"))
        refusal(server.predict(id, [[1]]), 503, "not_ready")


def test_weights_that_are_damaged_while_they_serve_are_rebuilt(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=FIRST))
    [copy] = copies(tmp_path)

    with (copy / "optimised.weights").open("r+b") as weights:
        weights.write(bytes(os.fstat(weights.fileno()).st_size))

    eventually(lambda: copies(tmp_path) not in ([], [copy]) and answers_as(server, FIRST))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_cache_that_is_deleted_during_a_load_fails_no_model(tmp_path, monkeypatch, is_prepared):
    def start_engine_without_cache(*arguments):
        monkeypatch.undo()
        shutil.rmtree(tmp_path / ".shapeserve/cache")
        return preparing.start_engine(*arguments)

    save_with_external_data(FIRST, tmp_path / "m.onnx")
    if is_prepared:
        loaded_in_process(tmp_path)
    monkeypatch.setattr(preparing, "start_engine", start_engine_without_cache)

    answer = loaded_in_process(tmp_path).program.run({"x": X}, ["y"])["y"]

    np.testing.assert_allclose(answer, oracle(FIRST, {"x": X})["y"], atol=1e-3)


def test_weights_and_exports_come_from_the_copy(serve, tmp_path):
    save_with_external_data(FIRST, tmp_path / "m.onnx")
    server = serve(tmp_path, "--poll-seconds=3600")

    overwrite_unnoticeably(tmp_path / "weights.bin", bytes(4 * 300 * 300))

    weights = safetensors.numpy.load(server.get("/models/m/weights?format=safetensors").content)
    np.testing.assert_array_equal(weights["w"], floats(300, 300))
    exported = server.post("/models/m/export", json={}).content
    np.testing.assert_array_equal(oracle(exported, {"x": X})["y"], oracle(FIRST, {"x": X})["y"])


def test_a_good_replacement_counts_even_with_the_same_size_and_time(serve, tmp_path):
    file = folder_of(tmp_path, m=FIRST) / "m.onnx"
    with Server(tmp_path) as server:
        overwrite_unnoticeably(file, SECOND)
        eventually(lambda: answers_as(server, SECOND))

    overwrite_unnoticeably(file, FIRST)

    assert answers_as(serve(tmp_path), FIRST)


def test_a_folder_that_is_copied_elsewhere_keeps_its_prepared_copies(serve, tmp_path):
    folder_of(tmp_path / "a", m=FIRST)
    (tmp_path / "a/m.toml").write_text("labels = 'labels.txt'")
    (tmp_path / "a/labels.txt").write_text("\n".join(map(str, range(300))))
    with Server(tmp_path / "a"):
        pass

    shutil.copytree(tmp_path / "a", tmp_path / "b")

    assert answers_as(serve(tmp_path / "b"), FIRST)
    assert [c.name for c in copies(tmp_path / "b")] == [c.name for c in copies(tmp_path / "a")]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    overwrite_unnoticeably(path, content)


def loaded_in_process(folder, **settings):
    async def main():
        async with manager_of(folder, **settings) as manager:
            return (await manager.get("m", None)).loaded

    return asyncio.run(main())


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize(
    "name",
    ["manifest.json", "analysis.pickle", "optimised.onnx", "optimised.weights", "originals/m.onnx"],
)
def test_a_damaged_copy_is_rebuilt(tmp_path, name, damage):
    first = loaded_in_process(folder_of(tmp_path, m=FIRST)).copy.folder

    damage(first / name)
    loaded = loaded_in_process(tmp_path)

    assert copies(tmp_path) == [loaded.copy.folder] != [first]
    got = loaded.program.run({"x": X}, ["y"])["y"]
    np.testing.assert_allclose(got, oracle(FIRST, {"x": X})["y"], atol=1e-3)


def test_a_copy_is_only_for_the_same_settings_software_and_cpu(tmp_path, monkeypatch, request):
    first = loaded_in_process(folder_of(tmp_path, m=FIRST)).copy.folder
    assert loaded_in_process(tmp_path, max_queue=3).copy.folder == first
    assert not loaded_in_process(tmp_path, batching=False).batching.enabled

    monkeypatch.setattr(keys, "cpu_features", lambda: "another")
    keys.fingerprint.cache_clear()
    request.addfinalizer(keys.fingerprint.cache_clear)

    assert loaded_in_process(tmp_path).copy.folder != first


def test_a_graph_with_random_outputs_runs_from_the_copy_of_its_file(serve, tmp_path):
    noisy = graph("(float[N] x) => (float[N] y) { y = RandomUniformLike(x) }")
    server = serve(folder_of(tmp_path, m=noisy))

    (tmp_path / "m.onnx").write_bytes(b"")
    kill_workers(server)

    assert eventually(lambda: server.predict("m", [1, 2]).is_success)


def test_nothing_that_was_decrypted_reaches_a_disk(serve, tmp_path):
    model = graph(
        "(float[N, 300] x) => (float[N, 300] y) { y = MatMul(x, secret) }",
        secret=(w := floats(300, 300)),
    )
    (key := tmp_path / "key").write_bytes(KEY)
    models, scratch = (
        folder_of(tmp_path / "models", m=encrypt(model, KEY)),
        folder_of(tmp_path / "t"),
    )
    server = serve(models, "--key-file", key, env={"TMPDIR": str(scratch)})
    assert server.resize("m", [{"name": "x", "shape": [2, 300]}]).is_success

    (models / "m.onnx").write_bytes(b"bad")
    kill_workers(server)

    eventually(lambda: server.info("m")["state"] == "ready")
    assert answers_as(server, model)
    stored = [file for file in tmp_path.rglob("*") if file.is_file() and file != key]
    assert not any(file.name.startswith("optimised") for file in stored)
    for secret in (b"secret", b"MatMul", w.tobytes()[:16], KEY):
        assert not any(secret in file.read_bytes() for file in stored)
    refusal(serve(models).predict("m", X.tolist()), 503, "not_ready")


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "copy_mode"),
    [(0o644, 0o755, 0o755), (0o600, 0o755, 0o700), (0o640, 0o755, 0o700), (0o644, 0o700, 0o700)],
)
def test_a_copy_is_no_more_readable_than_its_file(file_mode, folder_mode, copy_mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder_of(folder / "m", model=FIRST) / "model.onnx").chmod(file_mode)
        (folder / "m").chmod(folder_mode)

        assert loaded_in_process(folder).copy.folder.stat().st_mode & 0o777 == copy_mode


def test_a_cache_that_cannot_be_written_has_a_temporary_stand_in(serve, tmp_path):
    models, scratch = folder_of(tmp_path / "models", m=FIRST), folder_of(tmp_path / "scratch")
    server = serve(models, "--cache-dir=/dev/null/cache", env={"TMPDIR": str(scratch)})

    (models / "m.onnx").write_bytes(b"bad")
    kill_workers(server)

    eventually(lambda: server.info("m")["state"] == "ready")
    assert answers_as(server, FIRST)
    server.process.terminate()
    server.process.wait(30)
    assert not list(scratch.iterdir())


def test_with_no_room_on_any_disk_a_model_serves_from_memory(tmp_path, monkeypatch):
    save_with_external_data(FIRST, tmp_path / "m.onnx")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))

    async def main():
        async with manager_of(tmp_path) as manager:
            return (await manager.get("m", None)).loaded, manager.entry("m").notices

    loaded, [notice] = asyncio.run(main())
    os.truncate(tmp_path / "weights.bin", 0)

    assert "No space left on device (--cache-dir)" in notice
    got = loaded.program.run({"x": X}, ["y"])["y"]
    np.testing.assert_allclose(got, oracle(FIRST, {"x": X})["y"], atol=1e-3)
    assert not copies(tmp_path)


def test_servers_that_prepare_at_once_end_with_one_copy(tmp_path):
    folder_of(tmp_path, m=FIRST)
    starting = [Server(tmp_path) for _ in range(3)]

    with ExitStack() as servers:
        assert all(answers_as(servers.enter_context(server), FIRST) for server in starting)
    with Server(tmp_path):
        eventually(lambda: len(copies(tmp_path)) == 1)


def test_servers_of_other_folders_share_a_cache_and_never_each_others_models(serve, tmp_path):
    flag = f"--cache-dir={tmp_path / 'cache'}"
    first = serve(folder_of(tmp_path / "a", m=FIRST), flag)
    second = serve(folder_of(tmp_path / "b", m=SECOND), flag)
    third = serve(folder_of(tmp_path / "c", m=b"bad"), flag)

    assert answers_as(first, FIRST)
    assert answers_as(second, SECOND)
    refusal(third.predict("m", X.tolist()), 503, "not_ready")


def test_a_cache_that_is_deleted_is_rebuilt_while_serving(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=FIRST))

    shutil.rmtree(tmp_path / ".shapeserve/cache")

    assert answers_as(server, FIRST)
    eventually(lambda: copies(tmp_path))
    eventually(lambda: server.post("/models/m/export", json={}).is_success)


def test_copies_go_with_their_models_and_past_the_limit(serve, tmp_path):
    folder_of(tmp_path / "a", kept=scale(1), replaced=scale(2), removed=scale(3))
    server = serve(tmp_path / "a")
    assert server.upload("uploaded", scale(4)).is_success
    folder_of(tmp_path / "b", **{f"m{n}": dense(300, 300, seed=n) for n in range(5)})
    flags = "--load=on-demand", "--max-model-bytes=1", "--max-cache-bytes=2500000"
    bounded = serve(tmp_path / "b", *flags)

    folder_of(tmp_path / "a", replaced=scale(5))
    (tmp_path / "a/removed.onnx").unlink()
    server.delete("/models/uploaded")
    assert all(answers_as(bounded, dense(300, 300, seed=n), f"m{n}") for n in range(5))

    def left(folder):
        return sorted(
            json.loads((c / "manifest.json").read_text())["model_file"] for c in copies(folder)
        )

    eventually(lambda: len(copies(tmp_path / "a")) == 2 == len(copies(tmp_path / "b")))
    assert left(tmp_path / "a") == ["kept.onnx", "replaced.onnx"]
    assert left(tmp_path / "b") == ["m3.onnx", "m4.onnx"]
    assert answers_as(bounded, dense(300, 300), "m0")
