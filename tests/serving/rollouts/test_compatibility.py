"""No new version breaks callers unless it is forced to."""

import numpy as np
import pytest

from shapeserve import Client, errors
from tests.support.graphs import MEAN_OF_SIX, dense, floats, graph, scale
from tests.support.hooks import with_hooks
from tests.support.server import Server, eventually, npz, output, refusal


def model(signature, body="y = Identity(x)", **weights):
    return graph(f"{signature} {{ {body} }}", **weights)


def classifier(labels):
    body = f"""label, y = ai.onnx.ml.LinearClassifier <classlabels_strings = {labels},
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0]> (x)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = {labels}> (y)"""
    return model("(float[N, 2] x) => (seq(map(string, float)) scores)", body)


def encoder(cities):
    body = f"hot = ai.onnx.ml.OneHotEncoder <cats_strings = {cities}, zeros = 0> (x)"
    return model(
        "(string[N, 1] x) => (float[N] y)",
        f"{body} y = ReduceSum <keepdims = 0> (hot, a)",
        a=[1, 2],
    )


def lookup(rows):
    return model("(int64[N] x) => (float[N, 2] y)", "y = Gather(t, x)", t=floats(rows, 2))


def positions(count):
    body = "n = Shape <start = 1> (x) p = Slice(t, zero, n) y = Add(x, p)"
    return model("(float[N, S] x) => (float[N, S] y)", body, t=floats(count), zero=[0])


FREE = "(float[N, 4] x) => (float[N, 4] y)"
SAME = model(FREE)
PAIR = "(float[{}] a, float[{}] b) => (float[] y)", "y = Concat <axis = 0> (a, b)"
BREAKING = {
    "input": (SAME, model("(float[N, 4] z) => (float[N, 4] y)", "y = Abs(z)"), "'x' is gone"),
    "required": (
        SAME,
        model("(float[N, 4] x, float[1] z) => (float[N, 4] y)", "y = Add(x, z)"),
        "'z' is now required",
    ),
    "dtype": (
        SAME,
        model("(int32[N, 4] x) => (float[N, 4] y)", "y = Cast <to = 1> (x)"),
        "takes int32, and took float32",
    ),
    "narrower": (SAME, model("(float[1, 4] x) => (float[1, 4] y)"), "takes the shape [1, 4]"),
    "tied": (
        model(PAIR[0].format("N", "M"), PAIR[1]),
        model("(float[N] a, float[N] b) => (float[] y)", "y = Sum(a, b)"),
        "must now be equal",
    ),
    "output": (SAME, model("(float[N, 4] x) => (float[N, 4] z)", "z = Abs(x)"), "'y' is gone"),
    "type": (
        SAME,
        model("(float[N, 4] x) => (double[N, 4] y)", "y = Cast <to = 11> (x)"),
        "is float64, and was float32",
    ),
    "width": (dense(4, 3), dense(4, 5), "has the shape [N, 5], and had [N, 3]"),
    "one-row": (SAME, model(FREE, "y = Reshape(x, s)", s=[1, 4]), "[3, 4]"),
    "fails": (
        SAME,
        model(FREE, "f = Cast <to = 7> (x) i = Add(f, far) y = Gather(t, i)", far=9, t=floats(2)),
        "it fails on inputs",
    ),
    "nan": (scale(1), scale(np.nan), "is NaN"),
    "infinite": (scale(1), scale(np.inf), "is infinite"),
    "raw-bytes": (
        SAME,
        model("(double[N, 4] x) => (float[N, 4] y)", "y = Cast <to = 1> (x)"),
        "takes float64, and took float32",
    ),
    "default-gone": (
        model("(float[N, 4] x, float t) => (float[N, 4] y)", "y = Div(x, t)", t=np.float32(2)),
        SAME,
        "'t' is gone",
    ),
    "rows-lost": (
        SAME,
        model("(float[N, 4] x) => (float[1, 4] y)", "y = ReduceSum(x, a)", a=[0]),
        "has the shape [1, 4], where it had [3, 4]",
    ),
    "no-rows": (
        SAME,
        model(f"{FREE[:-1]}, float z)", "y = Abs(x) z = ReduceSum <keepdims = 0> (x)"),
        "'z' has no rows",
    ),
    "shorter": (positions(512), positions(128), "[1, 512]"),
    "labels": (classifier('["a", "b"]'), classifier('["b", "a"]'), "'b' at position 0"),
    "categories": (encoder('["Oslo", "Rome"]'), encoder('["Oslo"]'), "no longer takes 'Rome'"),
    "ids": (lookup(9), lookup(5), "takes ids below 5"),
}
HARMLESS = {
    "weights": (dense(), dense(seed=1)),
    "wider": (model("(float[1, 4] x) => (float[1, 4] y)"), SAME),
    "wider-type": (
        model("(float[N] a, float[N] b) => (float[N] y)", "y = Add(a, b)"),
        model("(double[N] a, float[N] b) => (float[N] y)", "c = Cast <to = 1> (a) y = Add(c, b)"),
    ),
    "renamed-dim": (SAME, model("(float[rows, 4] x) => (float[rows, 4] y)")),
    "more-outputs": (SAME, model(f"{FREE[:-1]}, float[N, 4] z)", "y = Abs(x) z = Neg(x)")),
    "more-ids": (lookup(5), lookup(9)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with_hooks(folder, "hooked", SAME, "def postprocess(outputs):\n    return [*outputs]")
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize("id", BREAKING)
def test_a_breaking_upload_is_explained_and_changes_nothing(server, id):
    old, new, difference = BREAKING[id]
    before = server.upload(id, old).json()

    error = refusal(server.upload(id, new), 409, "breaking_change")

    assert any(difference in each for each in error["differences"]), error
    assert server.info(id) | {"persistent": True} == before
    assert server.upload(id, new, force=True).json()["version"] == "2"


@pytest.mark.parametrize("id", HARMLESS)
def test_a_version_that_takes_and_gives_at_least_as_much_passes(server, id):
    assert [server.upload(id, each).json().get("version") for each in HARMLESS[id]] == ["1", "2"]


def test_a_hook_cannot_be_given_outputs_that_it_does_not_know(server):
    error = refusal(server.upload("hooked", HARMLESS["more-outputs"][1]), 409, "breaking_change")

    assert error["differences"] == ["its postprocess hook would also get the outputs 'z'"]


def test_weights_are_checked_and_the_client_has_the_differences(server):
    with Client(str(server.base_url)) as client:
        client.upload("spoilt", scale(2))
        with pytest.raises(errors.BreakingChange) as error:
            client.update_weights("spoilt", {"k": np.float32("nan")})

        assert error.value.differences == ["output 'y' is NaN for inputs that gave numbers"]
        assert (
            client.update_weights("spoilt", {"k": np.float32("nan")}, force=True)["version"] == "2"
        )


def test_a_resize_carries_over_if_it_fits_and_is_never_forced_on_another_graph(server):
    static = "(float[1, 2] x) => (float[1, 2] y)", "y = Mul(x, k)"
    server.upload("resized", model(*static, k=np.float32(2)))
    server.resize("resized", {"x": [-1, 2]})
    server.upload("forced", MEAN_OF_SIX)
    server.resize("forced", {"x": [1, 9, 3]}, force=True)

    assert server.upload("resized", model(*static, k=np.float32(3))).is_success
    assert output(server.predict("resized", [[1, 2]] * 3)).tolist() == [[3, 6]] * 3
    assert server.upload("resized", dense(5), force=True).json()["inputs"][0]["shape"] == [-1, 5]
    refusal(server.upload("forced", MEAN_OF_SIX), 409, "breaking_change")


def test_a_version_that_was_staged_by_force_needs_force_to_get_traffic(server):
    server.upload("staged", dense(4, 3))
    refusal(server.upload("staged", dense(4, 5), stage=True), 409, "breaking_change")
    server.upload("staged", dense(4, 5), stage=True, force=True)
    split, promote = {"split": {"1": 99, "2": 1}}, "/models/staged/versions/2/promote"

    refusal(server.put("/models/staged/traffic", json=split), 409, "breaking_change")
    refusal(server.post(promote), 409, "breaking_change")
    assert server.put("/models/staged/traffic", json={"shadow": 2}).is_success
    assert server.post(promote, params={"force": True}).json()["version"] == "2"


def test_a_change_with_a_stale_etag_is_refused(server):
    server.upload("tagged", scale(1))
    first = {"if-match": server.get("/models/tagged").headers["etag"]}

    assert server.put("/models/tagged", content=scale(2), headers=first).is_success
    for method, path, content in (
        ("PUT", "", scale(3)),
        ("PUT", "/weights", npz(k=np.float32(3))),
        ("PUT", "/traffic", b'{"shadow": 1}'),
        ("POST", "/resize", b'{"inputs": {"x": [1, 1]}}'),
        ("POST", "/versions/1/promote", None),
        ("POST", "/train", None),
        ("DELETE", "/versions/2", None),
    ):
        reply = server.request(method, f"/models/tagged{path}", content=content, headers=first)
        refusal(reply, 412, "precondition_failed")
    assert server.put("/models/tagged", content=scale(3), headers={"if-match": "*"}).is_success
    assert server.put("/models/new", content=scale(3), headers={"if-match": "*"}).status_code == 412
    only_new = [
        server.put("/models/new", content=scale(3), headers={"if-none-match": "*"}) for _ in "12"
    ]
    assert [reply.status_code for reply in only_new] == [200, 412]


@pytest.mark.parametrize("query", ["staged=true", "Stage=true", "stage=true&stage=false", "stage="])
def test_a_parameter_that_is_not_understood_uploads_nothing(server, query):
    error = refusal(server.put(f"/models/typo?{query}", content=scale(1)), 400, "invalid_request")

    assert "'stage'" in error["error"]
    assert server.get("/models/typo").status_code == 404


def test_a_resize_reaches_the_staged_versions_and_waits_for_the_end_of_a_split(server):
    static, path = ("(float[1, 2] x) => (float[1, 2] y)", "y = Mul(x, k)"), "/models/both"
    server.upload("both", model(*static, k=np.float32(1)))
    server.upload("both", model(*static, k=np.float32(2)), stage=True)

    def staged_shape():
        return server.get(path, params={"version": 2}).json()["inputs"][0]["shape"]

    server.put(f"{path}/traffic", json={"split": {"1": 50, "2": 50}})
    refusal(server.resize("both", {"x": [-1, 2]}), 409, "invalid_state")
    refusal(server.delete(f"{path}/resize"), 409, "invalid_state")
    server.delete(f"{path}/traffic")
    server.resize("both", {"x": [-1, 2]})
    assert staged_shape() == [-1, 2]
    server.delete(f"{path}/resize")
    assert staged_shape() == [1, 2]
    server.resize("both", {"x": [-1, 2]})
    assert server.post(f"{path}/versions/2/promote").is_success
    assert output(server.predict("both", [[1, 2]] * 3)).tolist() == [[2, 4]] * 3


def test_a_shadow_with_other_labels_does_not_agree(server):
    old, new, _ = BREAKING["labels"]
    server.upload("relabelled", old)
    server.upload("relabelled", new, stage=True, force=True)
    server.put(path := "/models/relabelled/traffic", json={"shadow": 2})

    server.predict("relabelled", [[1, 2]])

    outputs = eventually(lambda: server.get(path).json()["report"]["outputs"])
    assert "labels" in outputs["scores"]["mismatch"]
