import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from shapeserve.formats.encrypted import cipher_of, encrypt
from tests.support.crowd import on_every_worker
from tests.support.graphs import FIXTURES, MERGED_BIASES, dense, floats
from tests.support.server import Server, eventually, folder_of, is_alive, npz, output, refusal

KEY = b"0123456789abcdef"
X = floats(200, 4)
LABELS = X[:, :3].argmax(axis=1)
DATA = npz(x=X, label=LABELS)
ENDLESS = {"epochs": 100_000, "batch_size": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    names = ("m", "cancelled", "killed", "changed", "diverges", "worse", "own", "removed")
    folder = folder_of(tmp_path_factory.mktemp("jobs"), **dict.fromkeys(names, dense()))
    (folder / "key").write_bytes(KEY)
    return folder_of(folder, merged=MERGED_BIASES, sealed=encrypt(dense(), KEY))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--workers=2", "--key-file", folder / "key", "--max-training-jobs=1") as s:
        yield s


def start(server, model, **settings):
    reply = server.post(f"/models/{model}/train", content=DATA, params=settings)
    assert reply.status_code == 202, reply.text
    return reply.headers["location"]


def ended(server, job):
    return eventually(lambda: (s := server.get(job).json())["state"] != "running" and s, 120)


def job_process(server):
    [pid] = [
        int(child)
        for worker in server.children
        for child in Path(f"/proc/{worker}/task/{worker}/children").read_text().split()
    ]
    return pid


def accuracy(server, model):
    return np.mean(output(server.predict(model, X.tolist())).argmax(axis=1) == LABELS)


def test_the_earlier_weights_undo_a_job_that_parted_some(server):
    weights = server.get("/models/merged/weights").content
    before = output(server.predict("merged", X.tolist()))
    assert ended(server, start(server, "merged", epochs=1))["state"] == "succeeded"

    assert server.request("PUT", "/models/merged/weights", content=weights).is_success

    np.testing.assert_array_equal(output(server.predict("merged", X.tolist())), before)


def test_a_finished_job_publishes_a_version_that_can_be_rolled_back(server):
    before = accuracy(server, "m")

    job = start(server, "m", epochs=5, optimizer="adam", learning_rate=0.2)
    status = ended(server, job)

    assert (status["state"], status["version"], status["step"]) == ("succeeded", "2", 30)
    assert status["history"][-1]["validation_loss"] < status["history"][0]["validation_loss"]
    assert [reply.json() for reply in on_every_worker(server, "GET", job)] == [status] * 2
    assert server.get("/models/m/train").json() == {"jobs": [status]}
    assert accuracy(server, "m") > 0.9 > before
    server.delete("/models/m/versions/2")
    assert accuracy(server, "m") == before


def test_a_job_runs_at_low_priority_and_can_be_cancelled(server):
    job = start(server, "cancelled", **ENDLESS)
    eventually(lambda: server.get(job).json()["loss"], 120)
    pid = job_process(server)

    assert os.getpriority(os.PRIO_PROCESS, pid) == 19
    refusal(server.post("/models/m/train", content=DATA), 503, "overloaded")
    assert server.delete(job).json()["state"] == "cancelled"
    assert (is_alive(pid), server.info("cancelled")["versions"]) == (False, ["1"])


def test_a_killed_job_changes_nothing(server):
    job = start(server, "killed", **ENDLESS)

    os.kill(job_process(server), signal.SIGKILL)

    assert ended(server, job)["state"] == "failed"
    assert server.info("killed")["versions"] == ["1"]


def test_a_job_whose_model_changed_meanwhile_publishes_nothing(server):
    job = start(server, "changed", epochs=400)
    os.kill(pid := job_process(server), signal.SIGSTOP)
    server.upload("changed", dense(seed=1))
    os.kill(pid, signal.SIGCONT)

    assert "changed while" in ended(server, job)["error"]
    assert server.info("changed")["versions"] == ["1", "2"]


def test_a_diverging_job_fails_and_says_so(server):
    data = {"x": (X * 1e9).tolist(), "label": X[:, :3].tolist()}
    request = {"data": data, "settings": {"loss": "mse", "learning_rate": 100}}

    status = ended(server, server.post("/models/diverges/train", json=request).headers["location"])

    assert (status["state"], status["version"]) == ("failed", None)
    assert "learning rate" in status["error"]


@pytest.mark.parametrize(("split", "rows"), [(0.1, "held-out"), (0, "training")])
def test_a_job_that_makes_the_model_worse_does_not_go_live(server, split, rows):
    noise = npz(x=X, label=np.arange(200) % 3)
    settings = {"epochs": 2, "learning_rate": 1000, "validation_split": split}
    before = server.info("worse")

    def train(**more):
        reply = server.post("/models/worse/train", content=noise, params=settings | more)
        return ended(server, reply.headers["location"])

    status = train()

    assert (status["state"], status["version"], len(status["history"])) == ("failed", None, 2)
    assert f"worse, so its weights were not kept: the loss on the {rows} rows" in status["error"]
    assert server.info("worse") == before
    assert train(allow_worse=True)["version"] == server.info("worse")["version"] != "1"
    server.delete(f"/models/worse/versions/{server.info('worse')['version']}")


def test_weights_that_the_last_step_ruins_are_never_published(server):
    settings = {"epochs": 1, "batch_size": 200, "loss": "mse", "learning_rate": 1e30}
    body = npz(x=X, label=X[:, :3])

    reply = server.post("/models/worse/train", content=body, params=settings | {"allow_worse": 1})

    assert re.search("went from .* to (inf|nan)", ended(server, reply.headers["location"])["error"])


def test_jobs_end_and_go_with_a_deleted_model(server):
    server.upload("brief", dense())
    done = start(server, "brief", epochs=1)
    ended(server, done)
    running, pid = start(server, "brief", **ENDLESS), job_process(server)

    server.delete("/models/brief")
    server.upload("brief", dense())

    assert server.get("/models/brief/train").json() == {"jobs": []}
    for job in done, running:
        refusal(server.get(job), 404, "not_found")
    assert ended(server, start(server, "brief", epochs=1))["state"] == "succeeded"
    eventually(lambda: not is_alive(pid))


def test_deleting_a_model_of_the_folder_cancels_its_job(server):
    job = start(server, "own", **ENDLESS)

    server.delete("/models/own")

    assert ended(server, job)["state"] == "cancelled"


def test_a_job_ends_with_its_file_and_is_not_the_next_files(server, folder):
    job = start(server, "removed", **ENDLESS)

    (folder / "removed.onnx").unlink()

    assert "is gone" in ended(server, job)["error"]
    folder_of(folder, removed=dense(seed=1))
    server.post("/models/removed/load")
    assert server.get("/models/removed/train").json() == {"jobs": []}


def test_lone_files_have_their_own_jobs_and_slots(serve, tmp_path):
    folder_of(tmp_path, a=dense(), b=dense())
    a, b = (serve(tmp_path / f"{n}.onnx", "--name=m", "--max-training-jobs=1") for n in "ab")

    job = start(a, "m", **ENDLESS)

    assert b.get("/models/m/train").json() == {"jobs": []}
    refusal(b.delete(job), 404, "not_found")
    assert ended(b, start(b, "m", epochs=1))["version"] == "2"


def test_a_status_that_cannot_be_read_is_not_an_unknown_job(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-1-job", tmp_path, dirs_exist_ok=True)
    server = serve(tmp_path / "churn", "--state-dir", tmp_path / "state")
    [status] = tmp_path.glob("state/jobs/*/status.json")

    status.unlink()
    status.symlink_to(status.name)

    refusal(server.get("/models/churn/train"), 503, "storage_failed")
    refusal(server.get(f"/models/churn/train/{status.parent.name}"), 503, "storage_failed")


def test_the_sample_job_of_format_1_follows_its_model_to_the_folders_id(serve, tmp_path):
    shutil.copytree(FIXTURES / "state-1-job", tmp_path, dirs_exist_ok=True)
    server = serve(tmp_path / "churn", "--state-dir", tmp_path / "state")

    [job] = server.get("/models/churn/train").json()["jobs"]

    assert (job["state"], job["version"]) == ("succeeded", "2")
    assert server.get("/models").json() == {"models": [info := server.info("churn")]}
    assert (info["versions"], info["outputs"][0]["labels"][0]) == (["1", "2"], "stays")


def test_bad_data_and_settings_are_refused_before_a_job_exists(server):
    def refused(body, **settings):
        reply = server.post("/models/m/train", content=body, params=settings)
        assert reply.status_code == 400
        return reply.json()["error"]

    before = server.get("/models/m/train").json()
    assert "did you mean 'epochs'" in refused(DATA, epoch=1)
    assert "learning_rate" in refused(DATA, learning_rate=-1)
    assert "label" in refused(npz(x=X, label=LABELS[:7]))
    assert server.get("/models/m/train").json() == before
    refusal(server.get(f"/models/m/train/{'0' * 20}"), 404, "not_found")


def test_an_encrypted_model_stays_encrypted(server, folder):
    before = set(folder.glob(".shapeserve/files/*"))

    assert ended(server, start(server, "sealed", epochs=1))["state"] == "succeeded"

    [stored] = set(folder.glob(".shapeserve/files/*")) - before
    assert cipher_of(stored.read_bytes()) == "AES-GCM"


def test_a_job_ends_with_its_server_and_is_reported_after_a_restart(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=dense()))
    job = start(server, "m", **ENDLESS)
    pid = job_process(server)

    server.process.kill()

    eventually(lambda: not is_alive(pid))
    restarted = serve(tmp_path)
    assert (restarted.get(job).json()["state"], restarted.info("m")["version"]) == ("failed", "1")
