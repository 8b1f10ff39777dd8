import os
import signal
from pathlib import Path

import numpy as np
import pytest

from shapeserve.formats.encrypted import cipher_of, encrypt
from tests.support.crowd import on_every_worker
from tests.support.graphs import dense, floats
from tests.support.server import Server, eventually, folder_of, is_alive, npz, output, refusal

KEY = b"0123456789abcdef"
X = floats(200, 4)
LABELS = X[:, :3].argmax(axis=1)
DATA = npz(x=X, label=LABELS)
ENDLESS = {"epochs": 100_000, "batch_size": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    names = ("m", "cancelled", "killed", "changed", "diverges")
    folder = folder_of(tmp_path_factory.mktemp("jobs"), **dict.fromkeys(names, dense()))
    (folder / "key").write_bytes(KEY)
    return folder_of(folder, sealed=encrypt(dense(), KEY))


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
