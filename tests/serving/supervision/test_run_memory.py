"""A run that would take too much memory is refused, or fails alone."""

import pytest

from tests.support.crowd import together
from tests.support.graphs import graph, scale
from tests.support.server import Server, folder_of, output, refusal

MODELS = {
    "attention": """(float[N, T, 4] x) => (float[N, T, 4] y) {
        keys = Transpose <perm = [0, 2, 1]> (x)  [scores] s = MatMul(x, keys)  y = MatMul(s, x)
    }""",
    "output": "(int64[1] x) => (float[] y) { y = ConstantOfShape(x) }",
    "inner": "(int64[1] x) => (float[1] y) { [zeros] z = ConstantOfShape(x) y = ReduceSum(z) }",
    "bytes": """(uint8[N] x) => (uint8[1] y) <int64[1] last = {-1}> {
        both = Concat <axis = 0> (x, x)  y = Gather(both, last)
    }""",
    # No rule gives the size of these beforehand. One takes its memory at once, and one bit by bit.
    "leap": """(int64[N] x) => (float[1] y) {
        size = ReduceSum(x)  z = ConstantOfShape(size)  y = ReduceSum(z)
    }""",
    "creep": """(int64 x) => (float[1, 1] y) <bool go = {1}> {
        rows = Loop(x, go) <body = turn (int64 i, bool on) => (bool more, float[1000] row) {
            more = Identity(on)
            size = Constant <value = int64[1] {1000}> ()
            number = Cast <to = 1> (i)
            row = Expand(number, size)
        }>
        y = ReduceSum(rows)
    }""",
}
# It holds as many floats as `x` adds up to, while it counts to `steps`.
MODELS["hold"] = MODELS["hold_too"] = """(int64[N] x, int64 steps) => (float[1] y) <bool go = {1}> {
    size = ReduceSum(x)  z = ConstantOfShape(size)  zero = ReduceSum(z)
    last = Loop(steps, go, zero) <body = turn (int64 i, bool on, float[1] old)
        => (bool more, float[1] new) { more = Identity(on)  new = Neg(old) }>
    at = Cast <to = 7> (last)  y = Gather(z, at)
}"""
LIMIT = 100_000_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {id: graph(text) for id, text in MODELS.items()}
    folder = folder_of(tmp_path_factory.mktemp("memory"), m=scale(2), **models)
    with Server(folder, "--max-run-bytes", LIMIT) as server:
        yield server
        assert server.metric("worker_restarts_total") == 0


def tokens(rows, length):
    return {"shape": [rows, length, 4], "fill": 1}


@pytest.mark.parametrize(
    ("model", "small", "large", "named"),
    [
        ("attention", tokens(2000, 8), tokens(1, 16_000), "'scores' would make"),
        ("output", [3], [375_000_000], "[375000000] would be over"),
        ("inner", [3], [2**40], "'zeros' would make"),
    ],
)
def test_a_request_whose_tensors_are_too_large_is_refused(server, model, small, large, named):
    assert server.predict(model, small).is_success

    assert named in refusal(server.predict(model, large), 413, "too_large")["error"]
    assert server.predict(model, small).is_success


def test_narrow_elements_count_as_what_they_take(server):
    assert output(server.predict("bytes", {"shape": [LIMIT // 6], "fill": 7})) == 7


@pytest.mark.parametrize(
    ("model", "small", "large"), [("leap", [1] * 99, [10**6] * 99), ("creep", 2, 10**9)]
)
def test_a_run_that_passes_the_limit_fails_alone(server, model, small, large):
    error = refusal(server.predict(model, large), 503, "out_of_memory")

    assert (error["limit"], "--max-run-bytes" in error["hint"]) == (LIMIT, True)
    assert server.predict(model, small).is_success
    assert output(server.predict("m", [[1]])) == 2


def holding(share, steps):
    return {"x": [int(LIMIT * share) // 400] * 100, "steps": steps}


@pytest.mark.parametrize(("share", "steps", "status"), [(0.7, 300_000, 200), (1.5, 10**12, 503)])
def test_a_run_is_not_failed_for_what_another_takes(server, share, steps, status):
    requests = {"hold": holding(0.7, 300_000), "hold_too": holding(share, steps)}

    replies = together(lambda model: server.predict(model, requests[model]), [*requests])

    assert [reply.status_code for reply in replies] == [200, status]
