"""Pipelines that are declared in ID.toml: what they answer, and what they say of themselves."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapeserve import Client
from tests.support.graphs import ADD, LOOKUP, dense, floats, graph, identity, oracle, scale
from tests.support.pipelines import chain, pipeline, step, with_settings
from tests.support.server import Server, folder_of, npz, output, refusal

ENCODER, HEAD = dense(4, 3), dense(3, 2, seed=1)
ARGMAX = graph("(float[N, W] x) => (int64[N] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }")
MODELS = {
    "encoder": ENCODER,
    "head": HEAD,
    "double": scale(2),
    "triple": scale(3),
    "add": ADD,
    "argmax": ARGMAX,
    "lookup": LOOKUP,
    "vector": identity(),
    "two": graph("(float[N, W] x) => (float[N, W] y, float[N, W] z) { y = Neg(x) z = Abs(x) }"),
}
SUM = {"model": "add", "inputs": {"a": "left", "b": "right"}, "outputs": {"y": "y"}}
LOOK_UP = {"model": "lookup", "inputs": {"ids": "best"}, "outputs": {"y": "y"}}
GOOD = {
    "both": chain("encoder", "head"),
    "narrowed": chain("double", "encoder"),
    "nested": chain("double", "both"),
    "twice": chain("double", "double"),
    # Its steps are not listed in the order in which they run.
    "diamond": pipeline(
        SUM, step("double", y="left"), step("triple", y="right"), outputs=["y", "left"]
    ),
    "pair": pipeline(SUM, step("double", "p", "left"), step("triple", "q", "right")),
    "best": pipeline(step("argmax", y="best"), LOOK_UP),
    "bare": pipeline({"model": "two"}, outputs=["z"]),
    "named": chain("encoder", "head", labels=["no", "yes"], columns=["a", "b", "c", "d"]),
}
BAD = {
    "missing": (chain("encoder", "haed"), "step 'haed': unknown model 'haed'; did you mean 'head'"),
    "shapes": (
        chain("head", "encoder"),
        "'t1' cannot fit: step 'head' makes it as y, float32 [N, 2], "
        "but step 'encoder' takes it as x, float32 [N, 4]",
    ),
    "far-shapes": (chain("head", "double", "encoder"), "'double' makes it as y, float32 [N, 2]"),
    "types": (chain("argmax", "vector"), "'argmax' makes it as y, int64 [N], but step 'vector'"),
    "ranks": (chain("double", "vector"), "'vector' takes it as x, float32 [N"),
    "two-takers": (
        pipeline(SUM, step("encoder", y="left"), step("head", y="right")),
        "'x' cannot fit: step 'encoder' takes it as x, float32 [N, 4], but step 'head' takes",
    ),
    "cycle": (
        pipeline(step("double", "y", "t"), step("triple", "t", "y")),
        "step 'triple' makes 'y' for step 'double'",
    ),
    "itself": (chain("itself"), "the pipelines form a cycle: 'itself' runs 'itself'"),
    "ping": (chain("pong"), "'ping' runs 'pong' runs 'ping'"),
    "pong": (chain("ping"), "'pong' runs 'ping' runs 'pong'"),
    "of-a-bad-one": (chain("missing"), "step 'missing': model 'missing' failed to load"),
    "misspelt": (
        pipeline(step("encoder", y="features"), step("head", x="feature")),
        "step 'encoder' makes 'features', and no output needs that",
    ),
    "made-twice": (
        pipeline(step("double"), step("triple")),
        "both step 'double' and step 'triple'",
    ),
    "no-maker": (pipeline(step("double"), outputs=["z"]), "no step makes the output 'z'"),
    "reversed": (
        pipeline({"model": "double", "inputs": {"pixels": "x"}}),
        "model 'double' has no input 'pixels'; the model's name goes on the left",
    ),
    "half": (pipeline({"model": "add", "inputs": {"a": "x"}}), "gives model 'add' no 'b'"),
    "no-version": (pipeline(step("double", version=7)), "model 'double' has no version '7'"),
    "no-outputs": ('[[steps]]\nmodel = "double"', "a pipeline needs `outputs`"),
    "bad-key": (pipeline({"model": "double", "input": {}}), "did you mean 'inputs'?"),
    "threads": (chain("double", threads=2), "a pipeline takes no `threads`"),
    "not-toml": ("[[steps]]\nmodel = double", "not-toml.toml: Invalid value (at line 2"),
    "bad-labels": (chain("head", labels=["one"]), "has 1 labels for 2 classes"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("pipelines"), **MODELS, beside=scale(1))
    with_settings(folder, **GOOD, **{id: text for id, (text, _) in BAD.items()})
    with_settings(folder, beside=chain("double"), encoder='columns = ["p", "q", "r", "s"]')
    with_settings(folder, head='labels = ["cat", "dog"]')
    with Server(folder, "--grpc-port", 0) as server:
        yield server


def both(x):
    return oracle(HEAD, {"x": oracle(ENCODER, {"x": x})["y"]})["y"]


def test_concurrent_callers_each_get_their_own_answer(server):
    def call(seed):
        x = floats(1 + seed % 3, 4, seed=seed)
        answer = output(server.predict("both", {"x": x.tolist()}))
        np.testing.assert_allclose(answer, both(x), rtol=1e-5, atol=1e-5)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(call, range(200)))


def test_it_answers_over_every_protocol(server):
    x = floats(2, 4)
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": x.ravel().tolist()}
    with Client(str(server.base_url)) as client, client.stream("both") as stream:
        answers = [client.predict("both", {"x": x})["y"], stream.predict({"x": x})["y"]]
    answers += [
        output(server.post("/models/both/predict", content=npz(x=x))),
        server.post("/v2/models/both/infer", json={"inputs": [tensor]}).json()["outputs"][0][
            "data"
        ],
        server.post("/v1/models/both:predict", json={"instances": x.tolist()}).json()[
            "predictions"
        ],
    ]

    for answer in answers:
        np.testing.assert_allclose(np.reshape(answer, (2, 2)), both(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("id", "name", "expected"),
    [
        ("twice", "y", lambda x: 4 * x),
        ("diamond", "y", lambda x: 5 * x),
        ("diamond", "left", lambda x: 2 * x),
        ("nested", "y", lambda x: both(2 * x)),
        ("bare", "z", abs),
    ],
)
def test_steps_are_connected_by_name(server, id, name, expected):
    x = floats(2, 4)

    answer = output(server.predict(id, {"x": x.tolist()}), name)

    np.testing.assert_allclose(answer, expected(x), rtol=1e-5)


def test_only_the_steps_that_the_outputs_need_are_run(server):
    before = [server.metric("requests_total", model=id) for id in ("double", "triple", "diamond")]

    reply = server.predict("diamond", {"x": [[1]]}, outputs=["left"])

    assert list(reply.json()["outputs"]) == ["left"]
    after = [server.metric("requests_total", model=id) for id in ("double", "triple", "diamond")]
    assert np.subtract(after, before).tolist() == [1, 0, 1]


def test_the_signature_follows_from_all_the_steps(server):
    info = server.info("narrowed")

    assert [(t["name"], t["shape"]) for t in info["inputs"]] == [("x", [-1, 4])]
    assert [(t["name"], t["shape"]) for t in info["outputs"]] == [("y", [-1, 3])]
    assert [each["model"] for each in info["steps"]] == ["double", "encoder"]
    assert [each["name"] for each in server.info("twice")["steps"]] == ["double#1", "double#2"]
    error = refusal(server.predict("narrowed", {"x": [[1, 2]]}), 400, "shape_mismatch")
    assert error["error"].startswith("input 'x', axis 1: expected 4, got 2")


def test_inputs_that_a_later_step_needs_equal_are_checked_at_the_door(server):
    reply = server.predict("pair", {"p": [[1]], "q": [[1], [2]]})

    assert "step" not in refusal(reply, 400, "shape_mismatch")


@pytest.mark.parametrize("id", GOOD)
def test_its_example_runs(server, id):
    example = server.get(f"/models/{id}/example").json()

    assert server.post(f"/models/{id}/predict", json=example).status_code == 200
    operation = server.get("/openapi.json").json()["paths"][f"/models/{id}/predict"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["example"] == example


def test_shapes_pass_through_its_steps(server):
    reply = server.post("/models/nested/shapes", json={"inputs": {"x": [5, 4]}})

    assert [(t["name"], t["shape"]) for t in reply.json()["outputs"]] == [("y", [5, 2])]
    wrong = server.post("/models/nested/shapes", json={"inputs": {"x": [5, 9]}})
    assert refusal(wrong, 400, "shape_mismatch")["step"] == "both"


def test_tables_and_labels_come_from_its_steps_unless_it_has_its_own(server):
    [expected] = both(np.float32([[1, 2, 3, 4]]))

    for id, columns, labels in ("both", "pqrs", ["cat", "dog"]), ("named", "abcd", ["no", "yes"]):
        record = dict(reversed([*zip(columns, [1, 2, 3, 4], strict=True)]))
        [row] = server.post(f"/models/{id}/predict", json={"records": [record]}).json()["records"]
        assert row["y"] == pytest.approx(dict(zip(labels, expected, strict=True)))


def test_an_error_at_run_time_names_its_step(server):
    reply = server.predict("best", {"x": [list(range(12))]})

    error = refusal(reply, 400, "inference_failed")
    assert error["step"] == "lookup"
    assert error["error"].startswith("step 'lookup': ")


@pytest.mark.parametrize("id", BAD)
def test_a_mistake_fails_at_load_and_names_both_ends(server, id):
    info = server.info(id)

    assert (info["state"], info["pipeline"]) == ("failed", True)
    assert BAD[id][1] in info["reason"]
    assert BAD[id][1] in refusal(server.predict(id, {"x": [[1]]}), 503, "not_ready")["error"]


def test_steps_beside_a_model_file_are_refused(server):
    assert "there is a model file too" in server.info("beside")["reason"]


def test_what_only_a_model_has_is_refused_with_a_reason(server):
    for reply in (
        server.upload("both", scale(1)),
        server.resize("both", {"x": [1, 4]}),
        server.delete("/models/both/resize"),
        server.get("/models/both/weights"),
        server.post("/models/both/export"),
        server.put("/models/both/traffic", json={"split": {"1": 100}}),
        server.post("/models/both/versions/1/promote"),
    ):
        assert "is a pipeline" in refusal(reply, 409, "invalid_state")["error"]


def test_the_general_route_in_the_docs_starts_with_an_id_and_a_body_that_fit(server):
    operation = server.get("/openapi.json").json()["paths"]["/models/{id}/predict"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    id, body = operation["parameters"][0]["example"], next(iter(examples.values()))["value"]

    assert server.post(f"/models/{id}/predict", json=body).status_code == 200
