"""Which code is loaded, how a load fails, and what a slow hook can hold up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.triton_load import triton_load
from tests.support.crowd import together
from tests.support.graphs import ROOT, floats, graph, identity, oracle, scale
from tests.support.hooks import with_hooks
from tests.support.server import Server, eventually, folder_of, output, refusal
from tests.support.triton import manager_of

BROKEN = {
    "missing": (None, "cannot read the hooks file 'missing_hooks.py': No such file"),
    "syntax": ("\ndef preprocess(:", "syntax_hooks.py, line 2: SyntaxError: "),
    "binary": ("\0", "binary_hooks.py: "),
    "module": ("import no_such", "line 1: ModuleNotFoundError: No module named 'no_such'"),
    "name": ("from numpy import nope", "ImportError: cannot import name 'nope' from 'numpy'"),
    "data": ("open(__file__ + '.txt')", "No such file or directory: 'data_hooks.py.txt'"),
    "elsewhere": ("open('/no such/private folder/a.txt')", "No such file or directory: 'a.txt'"),
    "exit": ("import sys\nsys.exit('no licence')", "line 2: SystemExit: no licence"),
    "neither": ("def pre_process(request): ...", "no 'preprocess', 'postprocess' or 'handle'"),
    "value": ("preprocess = 3", "'preprocess' must be a function of (request)"),
    "arguments": ("def postprocess(a, b, c): ...", "a function of (outputs) or (outputs, request)"),
    "async": ("async def preprocess(request): ...", "cannot be async"),
}
DATACLASS = """
from __future__ import annotations
import dataclasses, pickle

@dataclasses.dataclass
class Answer:
    total: float

def postprocess(outputs):
    return pickle.loads(pickle.dumps(Answer(float(outputs["y"].sum()))))
"""
# Waits, if asked to, until the file `go` is there. Each call that waits leaves a mark.
WAITING = """
import pathlib, time, uuid

def preprocess(request):
    here = pathlib.Path(__file__).parent
    if request.body == b"wait":
        (here / f"{uuid.uuid4()}.mark").touch()
        while not (here / "go").exists():
            time.sleep(0.05)
    return [1]
"""


def answering(text):
    return f"preprocess = lambda request: [[1]]\npostprocess = lambda outputs: {text!r}"


def marks(folder):
    return len(list(folder.glob("*.mark")))


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward") / "private folder"
    for id, (source, _) in BROKEN.items():
        with_hooks(folder, id, identity(), source)
    with_hooks(folder, "good", identity(), DATACLASS)
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize("id", BROKEN)
def test_a_bad_file_fails_its_model_with_a_reason_and_no_path(ward, id):
    info = ward.info(id)

    assert info["state"] == "failed"
    assert BROKEN[id][1] in info["reason"]
    assert "/" not in info["reason"]
    assert "private" not in info["reason"]
    refusal(ward.post(f"/models/{id}/invoke"), 503, "not_ready")


def test_the_file_is_an_ordinary_module(ward):
    assert ward.post("/models/good/invoke", json={"inputs": [1, 2]}).json() == {"total": 3}


def test_the_manual_shows_the_file_that_it_serves():
    assert (ROOT / "examples/digits_hooks.py").read_text() in (ROOT / "docs/hooks.md").read_text()


def test_edits_take_effect_and_a_bad_one_leaves_the_old_hooks_serving(serve, tmp_path):
    hooks = with_hooks(tmp_path, "m", scale(2), None)
    server = serve(tmp_path)

    hooks.write_text(answering("one"))
    eventually(lambda: server.post("/models/m/invoke").text == "one")
    hooks.write_text("def (")
    eventually(lambda: "SyntaxError" in server.info("m").get("reason", ""))
    assert server.post("/models/m/invoke").text == "one"
    hooks.write_text(answering("two"))
    eventually(lambda: server.post("/models/m/invoke").text == "two")

    assert server.resize("m", {"x": [1, 1]}).status_code == 200
    assert server.post("/models/m/invoke").text == "two"
    assert not list(tmp_path.rglob("*.pyc"))


def test_no_code_runs_unless_the_operators_settings_name_it(serve, tmp_path):
    folder, proof = folder_of(tmp_path / "models", m=scale(2)), tmp_path / "ran"
    code = f"open({str(proof)!r}, 'w').close()\n{answering('ran')}"
    for name in ("m.py", "hooks.py", "new.py"):
        (folder / name).write_text(code)
    naming = onnx.load_from_string(scale(3))
    onnx.helper.set_model_props(naming, {"hooks": str(folder / "hooks.py")})
    server = serve(folder)

    for id, body in [("up.py", code), ("m.toml", 'hooks = "hooks.py"'), ("m", code)]:
        refusal(server.upload(id, body), 400, "invalid_model")
    refusal(server.upload("m", scale(3), hooks="hooks.py"), 400, "invalid_request")
    for id in ("m", "new", "new.toml"):
        reply = server.upload(id, naming.SerializeToString())
        assert (reply.json()["state"], reply.json().get("hooks")) == ("ready", None)
        refusal(server.post(f"/models/{id}/invoke?hooks=hooks.py", content=code), 404, "not_found")
    assert not proof.exists()

    (folder / "new.toml").write_text('hooks = "hooks.py"')
    eventually(lambda: server.post("/models/new/invoke").text == "ran")
    assert proof.exists()


def test_settings_among_the_files_of_a_triton_load_name_no_code(tmp_path):
    folder, proof = folder_of(tmp_path / "models"), tmp_path / "ran"
    code = f"open({str(proof)!r}, 'w').close()\n{answering('ran')}".encode()
    files = {"1/model.onnx": scale(2), "m.toml": b'hooks = "hooks.py"', "hooks.py": code}

    async def load():
        async with manager_of(folder) as manager:
            await triton_load(Admin(manager), "m", '{"backend": "onnxruntime"}', files)
        async with manager_of(folder) as restarted:
            return await restarted.get("m", None)

    assert asyncio.run(load()).loaded.hooks is None
    assert not proof.exists()


def test_requests_share_batches_and_each_gets_its_own_rows(serve, tmp_path):
    model = graph(
        """(float[N, 1] x) => (float[N, 1] y) {
            wide = Mul(x, w)  bent = Sin(wide)  y = ReduceMean(bent, axes)
        }""",
        w=floats(1, 200_000),
        axes=[1],
    )
    source = """
import threading
four = threading.Barrier(4)

def preprocess(request):
    request.state["n"] = request.json
    four.wait(30)
    return [[request.json]]

def postprocess(outputs, request):
    return [request.state["n"], outputs["y"].item()]
"""
    with_hooks(tmp_path, "m", model, source)
    server = serve(tmp_path)

    expected = oracle(model, {"x": np.float32(range(32))[:, None]})["y"]

    def some_shared_a_run():
        before = server.metric("batch_size_sum")
        replies = together(lambda n: server.post("/models/m/invoke", json=n).json(), range(32))
        np.testing.assert_allclose(replies, np.c_[range(32), expected], atol=1e-5)
        assert server.metric("batch_size_sum") == before + 32
        return server.metric("batch_size_count") < before + 32

    eventually(some_shared_a_run)


def test_a_hanging_hook_holds_up_only_its_own_model(serve, tmp_path):
    with_hooks(tmp_path, "stuck", identity(), WAITING)
    with_hooks(tmp_path, "other", scale(2), answering("fine"))
    server = serve(tmp_path, "--max-queue=40")

    with ThreadPoolExecutor(41) as pool:
        waiting = [
            pool.submit(server.post, "/models/stuck/invoke", content="wait") for _ in range(41)
        ]
        [refused] = eventually(lambda: [call for call in waiting if call.done()])
        eventually(lambda: marks(tmp_path) == 8)

        assert server.post("/models/other/invoke").text == "fine"
        assert output(server.predict("stuck", [5])) == [5]
        assert server.get("/health/ready").status_code == 200
        assert server.upload("new", scale(3)).json()["state"] == "ready"
        assert marks(tmp_path) == 8
        (tmp_path / "go").touch()

    refusal(refused.result(), 503, "overloaded")
    assert sorted(call.result().status_code for call in waiting) == [200] * 40 + [503]


def test_calls_that_outlive_their_deadline_are_bounded(serve, tmp_path):
    with_hooks(tmp_path, "m", identity(), WAITING)
    server = serve(tmp_path, "--timeout-seconds=0.2")

    def invoke(body):
        return server.post("/models/m/invoke", content=body)

    for reply in together(invoke, ["wait"] * 8):
        refusal(reply, 504, "deadline_exceeded")
    eventually(lambda: invoke("").status_code == 200)
    eventually(lambda: together(invoke, ["wait"] * 8) and marks(tmp_path) >= 32)

    for body in ("", "wait"):
        assert "stuck" in refusal(invoke(body), 503, "overloaded")["error"]
    assert marks(tmp_path) == 32
    (tmp_path / "go").touch()
    eventually(lambda: invoke("").status_code == 200)
