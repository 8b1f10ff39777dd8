"""Independent servers on one state folder, as the pods of a Deployment are."""

import os
import signal

import pytest

from tests.support.crowd import on_every_worker, together
from tests.support.graphs import scale
from tests.support.server import eventually, folder_of, output, refusal


@pytest.fixture
def start(serve, tmp_path):
    models = folder_of(tmp_path / "models", m=scale(1))
    # Polling is all but off, so nothing here passes by the luck of a poll.
    shared = ("--state-dir", tmp_path / "state", "--poll-seconds=3600")
    return lambda *flags: serve(models, *shared, *flags)


def test_an_acknowledged_change_is_served_by_every_worker_of_every_server(start):
    first, second = start(), start("--workers=2")

    def from_both():
        replies = on_every_worker(second, "POST", "/predict", json={"inputs": [[1]]})
        return [*replies, first.predict("m", [[1]])]

    for factor, server in enumerate((first, second, first), start=2):
        assert server.upload("m", scale(factor)).is_success
        assert {output(reply).item() for reply in from_both()} == {factor}
    assert first.resize("m", {"x": [-1, 2]}).is_success
    for reply in from_both():
        refusal(reply, 400, "shape_mismatch")
    assert second.delete("/models/m/resize").is_success

    replies = together(lambda k: (first, second)[k % 2].upload("m", scale(k)), range(4))
    factors = {int(reply.json()["version"]): k for k, reply in enumerate(replies)}
    assert sorted(factors) == [5, 6, 7, 8]
    assert {output(reply).item() for reply in from_both()} == {factors[8]}


def test_a_frozen_server_withholds_the_acknowledgement_and_a_dead_one_does_not(start, tmp_path):
    first, second = start("--load-timeout-seconds=8"), start()

    os.killpg(second.process.pid, signal.SIGSTOP)
    error = refusal(first.resize("m", {"x": [-1, 2]}), 504, "deadline_exceeded")["error"]
    assert "the change is stored" in error
    assert first.info("m")["inputs"][0]["shape"] == [-1, 2]
    os.killpg(second.process.pid, signal.SIGCONT)
    eventually(lambda: second.info("m")["inputs"][0]["shape"] == [-1, 2])

    os.killpg(second.process.pid, signal.SIGKILL)
    assert first.delete("/models/m/resize").is_success
    assert len(list((tmp_path / "state/servers").iterdir())) == 1
