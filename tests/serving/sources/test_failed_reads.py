"""A file that cannot be read is not a file that is gone: nothing changes, and it is read again."""

import asyncio
import errno
import os
import resource
import subprocess
from pathlib import Path

import pytest

from shapeserve import errors
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.rollouts import new_versions
from tests.support.graphs import ROOT, dense, save_with_external_data, scale
from tests.support.server import SHAPESERVE, Server, eventually, folder_of, output, refusal
from tests.support.triton import manager_of, model_folder

FILES = [
    "m",
    "m/2",
    "m/2/model.onnx",
    "m/2/weights.bin",
    "m/config.pbtxt",
    "m/m.toml",
    "m/labels.txt",
    "m/hooks.py",
    "add.json",
]


def repository(root):
    files = {
        "1/model.onnx": dense(),
        "m.toml": "labels = 'labels.txt'\nhooks = 'hooks.py'",
        "labels.txt": "a\nb\nc",
        "hooks.py": "preprocess = lambda request: request.json",
    }
    folder = model_folder(folder_of(root) / "m", "max_batch_size: 2", files)
    save_with_external_data(dense(seed=1), folder_of(folder / "2") / "model.onnx")
    (root / "add.json").write_bytes((ROOT / "models/add.json").read_bytes())
    return root


def make_loop(path):
    """Permissions do not stop root, but a link to itself does. Returns the way back."""
    away = path.rename(path.with_name(".away"))
    path.symlink_to(path.name)

    def restore():
        path.unlink()
        away.rename(path)

    return restore


def listed(server):
    return server.get("/models").json()


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    with Server(repository(tmp_path_factory.mktemp("healthy"))) as server:
        return listed(server)


@pytest.mark.parametrize("name", FILES)
def test_what_is_unreadable_at_the_start_is_reported_and_then_loaded(
    serve, tmp_path, healthy, name
):
    restore = make_loop(repository(tmp_path) / name)
    server, id = serve(tmp_path), name.partition("/")[0].removesuffix(".json")

    error = refusal(server.get(f"/models/{id}/example"), 503, "not_ready")["error"]

    assert f"cannot read {Path(name).name!r}" in error
    restore()
    eventually(lambda: listed(server) == healthy)


@pytest.mark.parametrize("name", [name for name in FILES if Path(name).suffix])
def test_a_failed_read_is_not_remembered(tmp_path, monkeypatch, name):
    target, failing = repository(tmp_path) / name, [True]
    id = name.partition("/")[0].removesuffix(".json")

    def failing_for_target(real):
        def call(path, *arguments, **options):
            if failing and str(path) == str(target):
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return real(path, *arguments, **options)

        return call

    monkeypatch.setattr(Path, "open", failing_for_target(Path.open))
    monkeypatch.setattr(os, "open", failing_for_target(os.open))

    async def main():
        async with manager_of(tmp_path, poll_seconds=0.05) as manager, asyncio.timeout(60):
            with pytest.raises(errors.NotReady, match=f"{target.name}': Input/output error"):
                await manager.get(id, None)
            failing.clear()
            while not (id in manager.entries and manager.entries[id].served):
                await asyncio.sleep(0.02)
            return await manager.get("m", None)

    served = asyncio.run(main())

    assert (served.version, served.loaded.summary.labels) == ("2", {"y": ("a", "b", "c")})


def test_a_failed_digest_sets_no_upload_aside(tmp_path, monkeypatch):
    file, real = folder_of(tmp_path, m=scale(1)) / "m.onnx", Path.open

    def fail(path, *arguments, **options):
        if path == file:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), str(path))
        return real(path, *arguments, **options)

    async def chunks():
        yield scale(2)

    async def main():
        async with manager_of(tmp_path, poll_seconds=3600) as manager:
            await new_versions.upload(Admin(manager), "m", chunks())
            os.utime(file, (0, 0))  # so that its digest is taken again
            with monkeypatch.context() as patch:
                patch.setattr(Path, "open", fail)
                with pytest.raises(errors.StorageFailed, match="Too many open files"):
                    await Admin(manager).unload("m")
            during = manager.entry("m").plan
            await manager.refresh()
            return during, manager.entry("m").plan

    during, after = asyncio.run(main())

    assert list(during.versions) == list(after.versions) == [1, 2]
    assert (after.unreadable, after.notices) == (None, [])


@pytest.mark.parametrize("name", ["m", "m/2", "m/2/model.onnx", "m/config.pbtxt", "m/m.toml"])
def test_a_model_that_becomes_unreadable_stays_as_it_was(serve, tmp_path, healthy, name):
    server = serve(repository(tmp_path), "--poll-seconds=3600")
    before = server.info("m")
    restore = make_loop(tmp_path / name)

    refusal(server.post("/models/m/unload"), 503, "storage_failed")

    [notice] = (during := server.info("m")).pop("notices")
    assert (during, f"cannot read {Path(name).name!r}" in notice) == (before, True)
    restore()
    assert server.post("/models/m/load").is_success
    assert listed(server) == healthy


@pytest.mark.parametrize(
    ("away", "flags"),
    [("models", []), ("models/.shapeserve", []), ("state", ["--state-dir=state"])],
)
def test_a_folder_that_is_away_for_a_while_changes_nothing(serve, tmp_path, away, flags):
    server = serve(folder_of(tmp_path / "models", m=scale(1), own=scale(5)), *flags, cwd=tmp_path)
    server.upload("m", scale(2))
    before = listed(server)

    (tmp_path / away).rename(tmp_path / "away")
    eventually(lambda: "state_problem" in server.get("/health").json())

    refusal(server.upload("m", scale(3)), 503, "storage_failed")
    assert [output(server.predict(id, [[1]])) for id in ("m", "own")] == [2, 5]
    assert not (tmp_path / away).exists()
    (tmp_path / "away").rename(tmp_path / away)
    eventually(lambda: listed(server) == before)
    assert server.upload("m", scale(3)).json()["versions"] == ["1", "2", "3"]


def test_a_worker_with_no_descriptors_left_serves_on_and_catches_up(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(1)))
    server.upload("m", scale(2))
    [worker] = server.children
    limits = resource.prlimit(worker, resource.RLIMIT_NOFILE)

    resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, limits[1]))
    os.utime(tmp_path / "m.onnx", (0, 0))
    folder_of(tmp_path, new=scale(3))
    eventually(lambda: "the model stays as it was" in server.log)
    resource.prlimit(worker, resource.RLIMIT_NOFILE, limits)

    eventually(lambda: server.info("new").get("state") == "ready")
    assert output(server.predict("m", [[1]])) == 2
    assert "is gone" not in server.log


def test_a_server_that_can_read_none_of_its_models_is_not_ready(serve, tmp_path):
    (tmp_path / "m.onnx").symlink_to(".volume/m.onnx")
    server = serve(tmp_path)

    refusal(server.get("/health/ready"), 503, "not_ready")
    assert "cannot read 'm.onnx'" in listed(server)["notices"][0]
    folder_of(tmp_path / ".volume", m=scale(1))
    eventually(lambda: server.info("m").get("state") == "ready")


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("models", "models"),
        ("models/.shapeserve", "unmounted"),
        ("models/.shapeserve/state.json", "state.json"),
    ],
)
def test_an_unreadable_folder_or_state_stops_the_start(tmp_path, link, target):
    folder_of((tmp_path / link).parent)
    (tmp_path / link).symlink_to(target)

    command = [*SHAPESERVE, "serve", tmp_path / "models", "--port=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "cannot read" in result.stderr
