"""`[state]`: what a sequence starts with, and what each step gets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.graphs import ADD, floats, graph, scale
from tests.support.pipelines import (
    COUNTER,
    COUNTER_STATE,
    carried,
    gru,
    pipeline,
    sequence,
    step,
    with_settings,
)
from tests.support.server import Server, folder_of, npz, output, refusal

# As a decoder's cache: each of its two states grows along axis 1.
CACHE = graph(
    """(float[N, T] x, float[N, P] "past.0.key", float[N, P] "past.1.key")
        => (float[N, Q] y, float[N, Q] "present.0.key", float[N, Q] "present.1.key") {
        "present.0.key" = Concat <axis = 1> ("past.0.key", x)
        twice = Add(x, x)
        "present.1.key" = Concat <axis = 1> ("past.1.key", twice)
        y = Add("present.0.key", "present.1.key")
    }"""
)
# Nothing in it says how long its state is.
ANY_WIDTH = graph(
    "(float[1] x, float[W] s) => (float[W] y, float[W] t) { y = Add(x, s)  t = Identity(y) }"
)
TIME_FIRST = graph(
    """(float[T, N, 1] x, float[N, 1] h) => (float[N, 1] y, float[N, 1] hn) {
        sum = ReduceSum <keepdims = 0> (x, zero)  y = Add(sum, h)  hn = Identity(y)
    }""",
    zero=[0],
)
PICKY = graph(
    """(int64[1] x, float[1] sum) => (float[1] total, float[1] next) {
        value = Gather(table, x)  total = Add(value, sum)  next = Identity(total)
    }""",
    table=np.float32([0, 1, 2]),
)
COUNT = {"model": "counter", "inputs": {"x": "a"}, "outputs": {"total": "b"}}
COUNT_AGAIN = {"model": "counter", "inputs": {"x": "b"}, "outputs": {"total": "y"}}
PICK = {"model": "picky", "inputs": {"x": "index"}, "outputs": {"total": "picked"}}
SERVED = {
    "counter": (COUNTER, COUNTER_STATE),
    "gru": (gru(), '[state]\nh = "hn"'),
    "unnamed": (gru(batch="?", other="?"), '[state]\nh = "hn"'),
    "cache": (CACHE, '[state]\n"past.*" = "present.*"'),
    "stated": (ANY_WIDTH, '[state]\ns = { output = "t", shape = [2] }'),
    "time-first": (TIME_FIRST, 'state.h = { output = "hn", shape = [-1, 1] }'),
    "returned": (ADD, 'state.b = { output = "y", returned = true }'),
    "picky": (PICKY, COUNTER_STATE),
    "hooked": (COUNTER, 'hooks = "hooks.py"\n' + COUNTER_STATE),
}
BAD = {
    "open": (ANY_WIDTH, 's = "t"', 'its axis 0; give its first shape, as in "s" = { output = "t"'),
    "no-input": (COUNTER, 'summ = "next"', "no input matches 'summ'; did you mean 'sum'?"),
    "reversed": (COUNTER, 'next = "sum"', "the input goes on the left"),
    "no-output": (COUNTER, 'sum = "nxt"', "unknown output 'nxt'; did you mean 'next'?"),
    "unlike": (gru(), 'h = "y"', "cannot be fed back as the input h"),
    "stars": (CACHE, '"past.*" = "present"', "need as many *"),
    "all": (scale(2), 'x = "y"', "every output is state"),
    "shape": (gru(), 'h = { output = "hn", shape = [1, 5] }', "so it cannot be [1, 5]"),
    "dots": (CACHE, 'past.0.key = "present.0.key"', "put a name with dots in quotes"),
    "below": (COUNTER, 'sum = "next"\nthreads = 1', "write threads above [state]"),
    "key": (gru(), 'h = { ouput = "hn" }', "did you mean 'output'?"),
}
HOOKS = """
def preprocess(request):
    return [[len(request.body)]]

def postprocess(outputs, request):
    return {"total": outputs["total"].item() / ("fail" not in request.query)}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("state"), double=scale(2))
    folder_of(folder, **{id: model for id, (model, *_) in (SERVED | BAD).items()})
    with_settings(folder, **{id: text for id, (_, text) in SERVED.items()})
    with_settings(folder, **{id: f"[state]\n{text}" for id, (_, text, _) in BAD.items()})
    steps = step("double", y="a"), COUNT, COUNT_AGAIN, PICK
    with_settings(folder, line=pipeline(*steps, outputs=["y", "picked"]))
    (folder / "hooks.py").write_text(HOOKS)
    with Server(folder) as server:
        yield server


def count(server, id, x, model="counter", **flags):
    return server.predict(model, {"x": x}, sequence=sequence(id, **flags))


def total(reply):
    return output(reply, "total").item()


@pytest.mark.parametrize("model", ["gru", "unnamed"])
def test_interleaved_sequences_equal_callers_who_carry_the_state(server, model):
    def stream(seed):
        chunks = [floats(1 + seed % 2, 2, 3, seed=100 * seed + at) for at in range(6)]
        for at, (x, expected) in enumerate(zip(chunks, carried(gru(), chunks), strict=True)):
            reply = count(server, f"s{seed}", x.tolist(), model, start=at == 0, end=at == 5)
            assert list(reply.json()["outputs"]) == ["y"]
            np.testing.assert_allclose(output(reply), expected, atol=1e-5)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(stream, range(32)))


def test_callers_neither_send_nor_get_the_state(server):
    info = server.info("gru")

    assert [[t["name"] for t in info[side]] for side in ("inputs", "outputs")] == [["x"], ["y"]]
    assert info["stateful"]
    assert info["state_tensors"] == [
        {"input": "h", "output": "hn", "dtype": "float32", "shape": [1, -1, 4]}
    ]
    start = sequence("hidden", start=True)
    sent = server.predict("counter", {"x": [[1]], "sum": [[5]]}, sequence=start)
    asked = server.predict("counter", {"x": [[1]]}, sequence=start, outputs=["next"])
    assert [reply.json()["code"] for reply in (sent, asked)] == ["unknown_tensor"] * 2


def test_a_state_that_grows_starts_empty(server):
    assert output(count(server, "c", [[1, 2]], "cache", start=True)).tolist() == [[3, 6]]
    assert output(count(server, "c", [[3]], "cache")).tolist() == [[3, 6, 9]]


def test_a_stated_shape_settles_what_the_graph_leaves_open(server):
    count(server, "w", [1], "stated", start=True)

    assert output(count(server, "w", [2], "stated")).tolist() == [3, 3]


def test_a_free_axis_of_a_stated_shape_follows_the_batch_and_not_the_time(server):
    assert output(count(server, "t", [[[1]]] * 3, "time-first", start=True)).tolist() == [[3]]


def test_a_state_may_be_returned_too(server):
    for start, expected in (True, 1), (False, 2):
        reply = server.predict("returned", [[1]], sequence=sequence("r", start))
        assert output(reply).item() == expected


def test_a_first_state_is_not_made_if_it_is_past_the_limit(server):
    empty = {"shape": [10**9, 0, 3], "data": []}

    refusal(count(server, "huge", empty, "gru", start=True), 413, "too_large")


@pytest.mark.parametrize("id", BAD)
def test_a_state_that_cannot_work_fails_at_load(server, id):
    assert BAD[id][2] in server.info(id)["reason"]


@pytest.mark.parametrize("id", [*SERVED, "line"])
def test_its_example_runs(server, id):
    example = server.get(f"/models/{id}/example").json()

    assert server.post(f"/models/{id}/predict", json=example).status_code == 200
    assert "notices" not in server.info(id)


def test_an_unknown_or_ended_sequence_never_gets_fresh_state(server):
    assert "no sequence 'new'" in refusal(count(server, "new", [[1]]), 404, "not_found")["error"]
    assert total(count(server, "new", [[1]], start=True)) == 1
    refusal(count(server, "new", [1], "picky"), 404, "not_found")
    assert total(count(server, "new", [[2]], end=True)) == 3
    refusal(count(server, "new", [[1]]), 404, "not_found")


def test_start_begins_a_sequence_again(server):
    count(server, 7, [[5]], start=True)

    assert total(count(server, 7, [[1]], start=True)) == 1
    assert total(count(server, "7", [[1]])) == 2


@pytest.mark.parametrize(
    ("model", "given", "why"),
    [
        ("counter", None, "keeps state"),
        ("counter", {"start": True}, "needs an id"),
        ("counter", {"id": "", "start": True}, "from 1 to 256"),
        ("counter", {"id": "a" * 257, "start": True}, "from 1 to 256"),
        ("counter", {"id": "a", "strat": True}, "unknown key 'sequence.strat'"),
        ("counter", {"id": 7.0, "start": True}, "a text or a whole number"),
        ("counter", {"id": "a", "start": "no"}, "valid boolean"),
        ("double", {"id": "a", "start": True}, "keeps no state"),
        ("counter", "a", 'such as {"id": "a"'),
        ("double", {"id": "a"}, "keeps no state"),
    ],
)
def test_a_request_that_is_no_proper_step_is_refused(server, model, given, why):
    for _ in range(3):  # a template must not let it through
        reply = server.predict(model, {"x": [[1]]}, sequence=given)
        assert why in refusal(reply, 400, "invalid_request")["error"]


def test_a_failed_step_leaves_the_state_as_it_was(server):
    count(server, "f", [1], "picky", start=True)

    for x, flags in ([9], {}), ([9], {"start": True}), ([9], {"end": True}), ([[1]], {}):
        assert count(server, "f", x, "picky", **flags).status_code == 400

    assert total(count(server, "f", [2], "picky")) == 3
    assert count(server, "never", [9], "picky", start=True).status_code == 400
    refusal(count(server, "never", [1], "picky"), 404, "not_found")


def test_a_step_with_other_rows_is_refused_and_not_broadcast(server):
    count(server, "rows", [[1]], start=True)

    error = refusal(count(server, "rows", [[1], [2]]), 400, "shape_mismatch")

    assert error["error"].startswith("input 'x', axis 0: expected 1, as in the sequence's earlier")


def test_the_query_names_the_sequence_of_a_binary_body_or_of_a_hook(server):
    def send(route, body, **query):
        return server.post(route, content=body, params={"sequence_id": "q", **query})

    body = npz(x=np.float32([[2]]))
    assert total(send("/models/counter/predict", body, sequence_start=True)) == 2
    assert total(send("/models/counter/predict", body)) == 4
    assert send("/v1/models/counter:predict", '{"inputs": [[2]]}').json() == {"outputs": [[6]]}

    assert send("/models/hooked/invoke", b"abc", sequence_start=True).json() == {"total": 3}
    refusal(send("/models/hooked/invoke", b"abc", fail=1), 500, "hook_failed")
    assert send("/models/hooked/invoke", b"ab").json() == {"total": 5}


def test_each_step_of_a_pipeline_has_its_own_state_and_all_change_or_none(server):
    def send(index, start=False, **fields):
        inputs = {"x": [[1]], "index": [index]}
        return server.predict("line", inputs, sequence=sequence("p", start), **fields)

    assert output(send(1, start=True)).item() == 2
    assert refusal(send(9), 400, "inference_failed")["step"] == "picky"
    assert output(send(1, outputs=["y"])).item() == 2 + 4
    last = send(2)
    assert (output(last).item(), output(last, "picked").item()) == (2 + 4 + 6, 4)
