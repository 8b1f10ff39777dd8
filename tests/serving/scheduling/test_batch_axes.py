"""Models whose batch is not on axis 0, against plain ONNX Runtime."""

import io

import numpy as np
import pytest

from tests.support import rpc
from tests.support.crowd import at_once, together
from tests.support.graphs import floats, graph, oracle, two_layers
from tests.support.server import Server, eventually, folder_of, npz, refusal

GRU_WEIGHTS = {"w": floats(1, 12, 3), "r": floats(1, 12, 4, seed=1)}
MODELS = {
    "gru": two_layers("GRU"),
    "lstm": two_layers("LSTM"),
    "unnamed": two_layers("GRU", x="?, ?, 3", state="?, ?, 4"),
    "named_apart": two_layers("LSTM", x="a, b, 3", state="2, c, 4"),
    "time_first": graph(
        "(float[T, N, 3] x) => (float[] y, float[] hn) { y, hn = GRU <hidden_size = 4> (x, w, r) }",
        **GRU_WEIGHTS,
    ),
    "outputs_only": graph(
        """(float[N, T, 3] x) => (float[] hn) {
            t = Transpose <perm = [1, 0, 2]> (x)  all, hn = GRU <hidden_size = 4> (t, w, r)
        }""",
        **GRU_WEIGHTS,
    ),
    "square": graph("(float[N, N] x) => (float[N, N] y) { t = Transpose(x)  y = Add(x, t) }"),
    "unnamed_square": graph("(float[?, ?] x) => (float[] y) { t = Transpose(x)  y = Add(x, t) }"),
    "turned": graph("(float[N, W] x) => (float[] y, float[] z) { y = Transpose(x)  z = Neg(x) }"),
    "apart": graph("(float[2, A] a, float[2, B] b) => (float[] y) { y = Add(a, b) }"),
    "largest": graph("(float[9, N] x) => (float[1, N] y) { y = ReduceMax(x, first) }", first=[0]),
    "lookup": graph("(int64[2, N] x) => (float[] y) { y = Gather(table, x) }", table=floats(10, 2)),
    "mixing": graph(
        "(float[1, batch, 4] x) => (float[] y) { [across] y = Softmax <axis = 1> (x) }"
    ),
    # Its output has the batch on axis 1 if there are 7 steps, and otherwise on axis 0.
    "moving": graph(
        """(float[T, N] x) => (float[] y) {
            steps = Shape <end = 1> (x)  is_seven = Equal(steps, seven)  s = Softmax <axis = 0> (x)
            y = If(is_seven) <
                then_branch = keep () => (float[] kept) { kept = Identity(s) },
                else_branch = turn () => (float[] turned) { turned = Transpose(s) }>
        }""",
        seven=[7],
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("axes"), **MODELS)
    folder_of(folder, padded=MODELS["gru"])
    (folder / "padded.toml").write_text("inputs.x.pad = { axis = 1 }")
    with Server(folder, "--grpc-port", 0) as server:
        yield server


def step(model, rows, seed):
    states = "hc" if model in ("lstm", "named_apart") else "h"
    feeds = {name: floats(2, rows, 4, seed=seed + ord(name)) for name in states}
    return {"x": floats(rows, 2, 3, seed=seed), **feeds}


def outputs_of(reply):
    return {name: np.float32(each["data"]) for name, each in reply["outputs"].items()}


def assert_as_alone(model, feeds, outputs):
    expected = oracle(MODELS[model], feeds)
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, atol=1e-5, strict=True)


def answered(server, model, requests):
    """Sends them at once, checks each answer, and gives the answers and the count of runs."""
    replies, runs = at_once(server, model, requests)
    for feeds, reply in zip(requests, replies, strict=True):
        assert_as_alone(model, feeds, outputs_of(reply))
    return [*map(outputs_of, replies)], runs


def merged(server, model, requests):
    """The first runs of a shape go alone, to measure its cost."""
    eventually(lambda: answered(server, model, requests)[1] < len(requests))


@pytest.mark.parametrize(
    ("model", "where"),
    [
        ("gru", "axis 1 of 'h', 'hn'"),
        ("unnamed", "axis 1 of 'h', 'hn'"),
        ("named_apart", "axis 1 of 'h', 'c', 'hn', 'cn'"),
        ("time_first", "axis 1 of 'x', 'hn' and axis 2 of 'y'"),
        ("outputs_only", "axis 1 of 'hn'"),
    ],
)
def test_the_reason_says_where_the_batch_is(server, model, where):
    batching = server.info(model)["batching"]

    assert batching["enabled"], batching
    assert batching["reason"].endswith(f"; the batch is on {where}")


def test_a_refusal_is_about_the_axis_that_is_named_as_the_batch(server):
    assert server.info("mixing")["batching"] == {
        "enabled": False,
        "reason": "with the batch on axis 1 of 'x', "
        "Softmax node 'across' works along the batch axis",
    }


@pytest.mark.parametrize("model", ["gru", "lstm", "unnamed", "named_apart"])
@pytest.mark.parametrize("counts", [(1, 1, 1, 1, 1), (2, 1, 3, 1)])
def test_streams_that_share_runs_each_carry_their_own_state(server, model, counts):
    streams = [step(model, rows, at) for at, rows in enumerate(counts)]
    merged(server, model, streams)

    for _ in range(3):
        answers, _ = answered(server, model, streams)
        for feeds, outputs in zip(streams, answers, strict=True):
            feeds |= {name: outputs[f"{name}n"] for name in feeds if name != "x"}


@pytest.mark.parametrize("steps", [1, 3])
def test_a_time_axis_in_front_is_not_taken_for_the_batch(server, steps):
    merged(server, "time_first", [{"x": floats(steps, 3, 3, seed=at)} for at in range(4)])


def test_sequences_of_other_lengths_run_apart(server):
    requests = [{"x": floats(steps, 1, 3)} for steps in (2, 4, 5)]

    assert answered(server, "time_first", requests)[1] == 3


def test_only_the_outputs_may_have_the_batch_elsewhere(server):
    merged(server, "outputs_only", [{"x": floats(1, 2, 3, seed=at)} for at in range(4)])


@pytest.mark.parametrize("model", ["square", "unnamed_square"])
def test_a_square_input_has_no_batch(server, model):
    requests = [{"x": floats(2, 2, seed=at)} for at in range(4)]

    assert not server.info(model)["batching"]["enabled"]
    assert [answered(server, model, requests)[1] for _ in range(3)] == [4, 4, 4]


def test_a_request_whose_inputs_disagree_on_the_rows_runs_alone(server):
    merged(server, "apart", [{"a": floats(2, 1, seed=at), "b": floats(2, 1)} for at in range(4)])
    uneven = [{"a": floats(2, 1), "b": floats(2, 3)}, {"a": floats(2, 3), "b": floats(2, 1)}]

    assert [answered(server, "apart", uneven)[1] for _ in range(3)] == [2, 2, 2]


def test_a_shape_that_moves_an_outputs_batch_runs_alone(server):
    merged(server, "moving", [{"x": floats(4, 1, seed=at)} for at in range(4)])
    square = [{"x": floats(7, 1, seed=at)} for at in range(7)]

    assert [answered(server, "moving", square)[1] for _ in range(5)] == [7] * 5


def test_a_request_that_fails_a_batch_fails_alone(server):
    requests = [{"x": np.int64([[at], [at + 1]])} for at in range(4)]
    merged(server, "lookup", requests)

    (*replies, failed), _ = at_once(server, "lookup", [*requests, {"x": [[0], [10]]}])

    assert "error" in failed
    for feeds, reply in zip(requests, replies, strict=True):
        assert_as_alone("lookup", feeds, outputs_of(reply))


def test_a_maximum_over_a_nan_is_what_it_is_alone(server):
    requests = [{"x": floats(9, 1, seed=at)} for at in range(9)]
    merged(server, "largest", requests)
    for at, feeds in enumerate(requests):
        feeds["x"][at] = np.nan

    answered(server, "largest", requests)


@pytest.mark.parametrize("counts", [(1,), (1, 2, 3)])
@pytest.mark.parametrize("protocol", ["npz", "grpc"])
def test_binary_replies_hold_each_callers_own_rows(server, protocol, counts):
    def by_npz(feeds):
        headers = dict.fromkeys(("content-type", "accept"), "application/x-npz")
        reply = server.post("/models/lstm/predict", content=npz(**feeds), headers=headers)
        return dict(np.load(io.BytesIO(reply.content)))

    def by_grpc(feeds):
        reply = client.call("ModelInfer", rpc.infer_request("lstm", **feeds))
        return {
            tensor.name: np.frombuffer(raw, np.float32).reshape(tuple(tensor.shape))
            for tensor, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }

    def some_were_merged():
        before = server.metric("batch_size_count", model="lstm")
        answers = together(by_npz if protocol == "npz" else by_grpc, requests)
        for feeds, outputs in zip(requests, answers, strict=True):
            assert_as_alone("lstm", feeds, outputs)
        return server.metric("batch_size_count", model="lstm") - before < len(requests)

    requests = [step("lstm", counts[at % len(counts)], at) for at in range(48)]
    with rpc.Client(server) as client:
        eventually(some_were_merged)


def test_padding_is_refused(server):
    assert "needs the batch on axis 0" in server.info("padded")["padding"]["reason"]


@pytest.mark.parametrize("model", ["time_first", "outputs_only"])
def test_tritons_configuration_claims_no_batch_axis(server, model):
    config = server.get(f"/v2/models/{model}/config").json()

    assert (config["max_batch_size"], "dynamic_batching" in config) == (0, False)


@pytest.mark.parametrize(
    ("path", "key"),
    [("/v1/models/turned:predict", "instances"), ("/models/turned/predict", "records")],
)
def test_a_reply_by_rows_is_refused_even_if_its_sizes_happen_to_fit(server, path, key):
    reply = server.post(path, json={key: [{"x": [1, 2]}, {"x": [3, 4]}]})

    assert "'y' has its batch on axis 1" in refusal(reply, 400, "invalid_request")["error"]
