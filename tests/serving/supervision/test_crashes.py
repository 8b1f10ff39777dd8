"""A worker that crashes, freezes or sticks is replaced, and the log says what it was doing."""

import ctypes
import os
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.crowd import on_every_worker
from tests.support.graphs import FOREVER, SLOW, dense, floats, graph, scale
from tests.support.server import eventually, folder_of, is_alive, output, refusal
from tests.support.wire import connect, post

CRASHING_HOOK = """import os
def preprocess(request):
    return os.abort() if request.body == b"crash" else [[1]]
"""
# One operator, whose time grows with the square of the box's size.
BOXES = graph(
    """(float[1, 4] box) => (float[1, 512, 1, 1] y) {
        y = RoiAlign <sampling_ratio = 0> (image, box, first)
    }""",
    image=floats(1, 512, 8, 8),
    first=np.int64([0]),
)


def busiest_thread(pid):
    def ticks(task):
        return int((task / "stat").read_text().rpartition(")")[2].split()[11])

    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid)]
    return int(task.name) if ticks(task := max(tasks, key=ticks)) > 50 else None


def is_listening(pid, port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    [inode] = [row[9] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"]
    return any(f"[{inode}]" in os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())


def test_a_crash_in_the_engine_names_the_model_and_the_request(serve, tmp_path):
    server = serve(folder_of(tmp_path, slow=SLOW))
    server.upload("m", scale(2))
    server.predict("m", [[1]])
    [worker] = eventually(lambda: len(server.children) == 1 and server.children)

    with ThreadPoolExecutor() as pool:
        headers = {"x-request-id": "poison-1"}
        reply = pool.submit(server.post, "/models/slow/predict", json=FOREVER, headers=headers)
        ctypes.CDLL(None).tgkill(worker, eventually(lambda: busiest_thread(worker)), signal.SIGFPE)
        assert isinstance(reply.exception(), httpx.TransportError)
    server._transport.close()

    assert output(server.predict("m", [[1]])) == 2
    assert "while running model 'slow' version 1, request poison-1;" in server.log
    assert server.metric("worker_restarts_total") == 1
    assert server.metric("requests_total", model="m") == 2


def test_a_model_that_keeps_crashing_workers_is_taken_out_until_it_is_loaded(serve, tmp_path):
    (folder_of(tmp_path, bad=scale(3), slow=SLOW) / "bad.toml").write_text("hooks = 'hooks.py'")
    (tmp_path / "hooks.py").write_text(CRASHING_HOOK)
    server = serve(tmp_path, "--workers", 2)
    server.headers["connection"] = "close"

    def states():
        return {reply.json()["state"] for reply in on_every_worker(server, "GET", "/models/bad")}

    for _ in range(3):
        eventually(lambda: states() == {"ready"})
        with pytest.raises(httpx.TransportError):
            server.post("/models/bad/invoke", content=b"crash")

    eventually(lambda: states() == {"failed"})
    assert "crashed 3 workers" in server.info("bad")["reason"]
    refusal(server.post("/models/bad/invoke", content=b"crash"), 503, "not_ready")
    assert output(server.predict("slow", {"steps": 2}), "total") == 2
    assert server.post("/models/bad/load").is_success
    assert states() == {"ready"}


def test_being_killed_is_held_against_no_model(serve, tmp_path):
    server = serve(folder_of(tmp_path, slow=SLOW))

    with ThreadPoolExecutor() as pool:
        for runs in 1, 2, 3:
            reply = pool.submit(httpx.post, f"{server.base_url}/predict", json=FOREVER, timeout=60)
            eventually(lambda runs=runs: server.metric("batch_size_count") == runs)
            os.kill(server.children[0], signal.SIGKILL)
            assert reply.exception()
            server._transport.close()

    assert output(server.predict("slow", {"steps": 2}), "total") == 2


def test_a_frozen_worker_is_replaced_and_a_change_waits_for_that(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(1)), "--workers=2", "--hang-timeout-seconds=4")
    os.kill(frozen := server.children[0], signal.SIGSTOP)
    server._transport.close()

    assert server.upload("m", scale(2)).is_success

    assert not is_alive(frozen)
    replies = on_every_worker(server, "POST", "/predict", json={"inputs": [[1]]})
    assert [output(reply) for reply in replies] == [2, 2]
    assert re.search(rf"worker {frozen} died \(frozen for \d+ s", server.log)


def test_others_are_served_beside_a_run_that_is_stuck_and_then_its_worker_goes(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=BOXES))
    [worker], small = server.children, [[0, 0, 2, 2]]
    expected = output(server.predict("m", small))
    server.headers["connection"] = "close"

    huge = {"inputs": [[0, 0, 3000, 3000]]}
    stuck = server.post("/predict", json=huge, headers={"request-timeout": "0.5"})

    refusal(stuck, 504, "deadline_exceeded")
    while is_alive(worker):
        np.testing.assert_array_equal(output(server.predict("m", small)), expected)
    np.testing.assert_array_equal(output(server.predict("m", small)), expected)
    assert "a run of model 'm' is stuck in an operator" in server.log


def test_a_stuck_workers_replacement_serves_while_it_drains(serve, tmp_path):
    server = serve(folder_of(tmp_path, m=BOXES), "--drain-seconds=600")
    server.headers["connection"] = "close"
    request, huge = post({"inputs": [[0, 0, 2, 2]]}), {"inputs": [[0, 0, 3000, 3000]]}

    for restarts in 1, 2:  # the second time, the slots have changed places
        [worker] = eventually(lambda: len(server.children) == 1 and server.children)
        with connect(server) as slow:
            slow.send(request[:-1])
            server.post("/predict", json=huge, headers={"request-timeout": "0.2"})
            eventually(lambda: len(server.children) == 2)
            eventually(lambda worker=worker: not is_listening(worker, server.port))

            assert server.predict("m", [[0, 0, 2, 2]]).is_success
            assert is_alive(worker)
            slow.send(request[-1:])
            assert slow.reply()[0] == 200
        eventually(lambda restarts=restarts: server.metric("worker_restarts_total") == restarts)

    assert (len(server.children), server.metric("workers")) == (1, 1)


def test_a_load_that_ran_out_of_memory_is_tried_again(serve, tmp_path):
    model = dense(3000, 3000)
    server = serve(folder_of(tmp_path, m=model), "--load=on-demand")
    [worker], row = server.children, {"shape": [1, 3000], "fill": 0}
    limits = resource.prlimit(worker, resource.RLIMIT_DATA)
    allocated = int(Path(f"/proc/{worker}/statm").read_text().split()[5]) * resource.getpagesize()

    resource.prlimit(worker, resource.RLIMIT_DATA, (allocated + len(model) * 3 // 4, limits[1]))
    assert "memory" in refusal(server.predict("m", row), 503, "not_ready")["error"]
    resource.prlimit(worker, resource.RLIMIT_DATA, limits)

    eventually(lambda: server.predict("m", row).is_success)
    assert server.metric("worker_restarts_total") == 0
