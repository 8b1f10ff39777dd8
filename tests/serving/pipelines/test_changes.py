"""A pipeline while its steps change, are evicted, or are overloaded."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.support.graphs import SLOW, dense, floats, graph, oracle, scale
from tests.support.pipelines import chain, pipeline, step, with_settings
from tests.support.server import eventually, folder_of, output, refusal

# Passes `x` on once it has `total`, so that it comes after a slow step.
AFTER = graph("(float[N, W] x, float total) => (float[N, W] y) { y = Identity(x) }")
SLOW_STEP = {"model": "slow", "inputs": {"steps": "steps"}, "outputs": {"total": "total"}}
# Runs `m` before and after a step that takes as long as the caller likes.
AROUND_SLOW = pipeline(
    step("m", y="first"),
    SLOW_STEP,
    {"model": "after", "inputs": {"x": "first", "total": "total"}, "outputs": {"y": "second"}},
    step("m", x="second"),
)


def answer(server, id="p", **options):
    return output(server.post(f"/models/{id}/predict", json={"inputs": [[1]]}, **options)).item()


@pytest.fixture
def folder(tmp_path):
    return with_settings(folder_of(tmp_path / "models", m=scale(2)), p=chain("m", "m"))


@pytest.fixture
def slow_folder(folder):
    return with_settings(folder_of(folder, slow=SLOW, after=AFTER), p=AROUND_SLOW)


def test_a_new_version_answers_between_requests_and_never_within_one(serve, folder):
    server, seen, is_done = serve(folder, "--workers", 2), set(), False

    def call():
        while not is_done:
            seen.add(answer(server))

    with ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(call) for _ in range(6)]
        try:
            for factor in 3, 5, 7:
                assert server.upload("m", scale(factor)).status_code == 200
                assert answer(server) == factor**2
        finally:
            is_done = True
        assert [call.result() for call in calls] == [None] * 6
    assert seen <= {4, 9, 25, 49}


def test_a_split_sends_each_request_to_one_side_and_a_pinned_step_stays(serve, folder):
    with_settings(folder, pinned=pipeline(step("m", version=1)))
    server = serve(folder, "--keep-versions", 1)
    server.upload("m", scale(3), stage=True)
    server.put("/models/m/traffic", json={"split": {"1": 50, "2": 50}})

    assert {answer(server) for _ in range(40)} == {4, 9}
    assert len({answer(server, headers={"x-routing-key": "k"}) for _ in range(10)}) == 1
    server.post("/models/m/versions/2/promote")
    assert (answer(server), answer(server, "pinned")) == (9, 2)

    with_settings(folder, pinned=pipeline(step("m", version=2)))
    eventually(lambda: answer(server, "pinned") == 3)
    for factor in 5, 7:
        server.upload("m", scale(factor))
    assert (answer(server), answer(server, "pinned")) == (49, 3)


def test_a_change_that_would_break_a_pipeline_is_refused(serve, folder):
    def sliced(width):
        text = "(float[N, W] x) => (float[N, V] y) { s = ReduceSum(x, one)  y = Mul(s, k) }"
        return graph(text, one=[1], k=floats(1, width))

    free = graph("(float[N, W] x) => (float[N, V] y) { y = Identity(x) }")
    folder_of(folder, first=free, head=dense(4, 2))
    server = serve(with_settings(folder, p=chain("first", "head"), outer=chain("p")))

    error = refusal(server.upload("first", sliced(3)), 409, "breaking_change")
    assert "in pipeline 'p', 't1' cannot fit: step 'first' makes" in error["error"]
    error = refusal(server.resize("first", {"x": [-1, 5]}), 409, "breaking_change")
    assert "in pipeline 'outer'" in error["error"]
    assert server.predict("outer", [[1, 2, 3, 4]]).status_code == 200

    assert server.upload("first", sliced(3), force=True).status_code == 200
    assert [server.info(id)["state"] for id in ("p", "outer")] == ["failed"] * 2
    assert "cannot fit" in refusal(server.predict("p", [[1, 2, 3, 4]]), 503, "not_ready")["error"]
    server.delete("/models/first/versions/2")
    assert server.predict("outer", [[1, 2, 3, 4]]).status_code == 200


def test_it_follows_its_models_and_its_own_file(serve, tmp_path):
    folder = with_settings(folder_of(tmp_path / "models", other=scale(5)), p=chain("m", "m"))
    server = serve(folder)
    assert server.info("p")["state"] == "failed"

    server.upload("m", scale(2))
    assert answer(server) == 4
    server.post("/models/m/unload")
    assert "model 'm' is unloaded" in server.info("p")["reason"]
    server.post("/models/m/load")
    assert answer(server) == 4

    for bad, why in ("outputs = [", "p.toml"), (chain("m", "gone"), "unknown model 'gone'"):
        with_settings(folder, p=bad)
        eventually(lambda why=why: why in server.info("p").get("reason", ""))
        assert answer(server) == 4
    with_settings(folder, p=chain("m", "other"))
    eventually(lambda: answer(server) == 10)
    assert "reason" not in server.info("p")

    assert server.post("/models/p/unload").json()["state"] == "unloaded"
    refusal(server.predict("p", [[1]]), 404, "not_found")
    assert server.post("/models/p/load").json()["state"] == "ready"
    (folder / "p.toml").unlink()
    eventually(lambda: server.get("/models/p").status_code == 404)


def test_its_models_load_on_demand_even_if_they_do_not_fit_together(serve, tmp_path):
    a, b = dense(64, 64), dense(64, 64, seed=1)
    folder = with_settings(folder_of(tmp_path / "models", a=a, b=b), p=chain("a", "b"))
    server = serve(folder, "--load", "on-demand", "--max-model-bytes", 20_000)
    assert server.info("p")["state"] == "available"
    x = floats(1, 64)

    for _ in range(3):
        expected = oracle(b, {"x": oracle(a, {"x": x})["y"]})["y"]
        np.testing.assert_allclose(output(server.predict("p", x.tolist())), expected, rtol=1e-4)
        eventually(lambda: server.info("p")["state"] == "available")
    assert server.info("p")["inputs"][0]["shape"] == [-1, 64]


def test_one_deadline_covers_it_and_a_caller_who_leaves_stops_it(serve, slow_folder):
    server, forever = serve(slow_folder), {"inputs": {"x": [[1]], "steps": 10**12}}

    reply = server.post("/models/p/predict", json=forever, headers={"request-timeout": "0.3"})
    refusal(reply, 504, "deadline_exceeded")
    with pytest.raises(httpx.ReadTimeout):
        server.post("/models/p/predict", json=forever, timeout=0.3)

    started = time.monotonic()
    assert output(server.predict("p", {"x": [[1]], "steps": 1})).item() == 4
    assert time.monotonic() - started < 30  # or it waited for a run that should have stopped
    assert server.metric("requests_total", model="after") == 1


def test_pipelines_that_cross_under_full_queues_all_get_an_answer(serve, tmp_path):
    text = """(int64 x) => (int64 y) <float zero = {0}, bool go = {1}> {
        total = Loop(x, go, zero) <body = turn (int64 i, bool on, float sum)
            => (bool more, float next) { more = Identity(on)  next = Add(sum, sum) }>
        none = Cast <to = 7> (total)  y = Add(x, none)
    }"""
    folder = folder_of(tmp_path / "models", a=graph(text), b=graph(text))
    with_settings(folder, ab=chain("a", "b"), ba=chain("b", "a"))
    server = serve(folder, "--max-queue", 2)

    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda n: server.predict(["ab", "ba"][n % 2], 3000), range(150)))

    assert {reply.status_code for reply in replies} == {200, 503}
    assert {output(reply).item() for reply in replies if reply.is_success} == {3000}
    assert output(server.predict("ab", 3)).item() == 3


def test_a_version_that_a_pipeline_needs_is_not_deleted(serve, folder):
    folder_of(folder, first=dense(2, 3), head=dense(4, 2))
    with_settings(folder, p=chain("first", "head"), pinned=pipeline(step("m", version=1)))
    server = serve(folder)
    server.upload("first", dense(2, 4), force=True)
    server.upload("m", scale(3))

    for id, path in ("p", "/models/first/versions/2"), ("pinned", "/models/m/versions/1"):
        assert f"'{id}'" in refusal(server.delete(path), 409, "breaking_change")["error"]
        assert server.info(id)["state"] == "ready"
        assert server.delete(path, params={"force": True}).status_code == 200
        assert server.info(id)["state"] == "failed"


def test_a_resize_that_a_pipeline_needs_is_not_undone(serve, folder):
    rows = "(float[{0}, 2] x) => (float[{0}, 2] y) {{ y = Neg(x) }}"
    folder_of(folder, one=graph(rows.format(1)), three=graph(rows.format(3)))
    server = serve(with_settings(folder, p=chain("one", "three")))
    server.resize("one", {"x": [-1, 2]})

    assert "'p'" in refusal(server.delete("/models/one/resize"), 409, "breaking_change")["error"]
    assert server.predict("p", floats(3, 2).tolist()).status_code == 200
    assert server.delete("/models/one/resize", params={"force": True}).status_code == 200
