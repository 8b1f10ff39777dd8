"""The client against a real server."""

import pickle
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from shapeserve import Client, InputSpec, errors
from tests.support import scikit
from tests.support.crowd import together
from tests.support.graphs import ADD, SLOW, dense, floats, graph, identity, oracle, scale
from tests.support.hooks import with_hooks
from tests.support.server import Server, eventually, folder_of
from tests.support.triton import model_folder

TYPES = {
    name: {"float": "float32", "double": "float64", "string": object}.get(name, name)
    for name in (
        *("float", "double", "float16", "bfloat16", "bool", "string"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
ODD_ID = "猫 50%2F?#+"
ECHO = """
def preprocess(request):
    return [1]

def postprocess(outputs, request):
    if request.query.get("read") == "all":
        files = [[*file[:3], file.body.decode()] for file in request.files]
        return [request.version, request.form, files]
    return getattr(request, request.query.get("read", "body"))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: identity(name, "[]") for name in TYPES} | {
        ODD_ID: scale(2),
        "add": ADD,
        "slow": SLOW,
        "forest": scikit.forest(),
        "two": graph("(float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }"),
        "sequence": graph("(seq(float[N, W]) x) => (seq(float[N, W]) y) { y = Identity(x) }"),
        "join": graph("(seq(float[N]) x) => (float[M] y) { y = ConcatFromSequence <axis=0> (x) }"),
        "split": graph("(double[N] x) => (seq(double[1]) y) { y = SplitToSequence(x) }"),
        "optional": graph("(optional(float[N]) x) => (optional(float[N]) y) { y = Identity(x) }"),
        "map": graph(
            """(map(string, float) x) => (float[1, 2] y) {
                y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
            }"""
        ),
        "range": graph("(int64 n) => (int64[N] y) { y = Range(zero, n, one) }", zero=0, one=1),
    }
    folder = folder_of(tmp_path_factory.mktemp("client"), **models)
    with_hooks(folder, "echo", identity(), ECHO)
    with Server(folder, "--api-key=user", "--admin-key=admin") as server:
        server.headers["authorization"] = "Bearer user"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(str(server.base_url), api_key="user", admin_key="admin\n") as client:
        yield client


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("name", TYPES)
def test_every_dtype_comes_back_in_every_layout(client, name):
    dtype = np.dtype(TYPES[name])
    if dtype.kind == "O":
        values = ["", "猫", "a\0b", "NaN"]
    else:
        bounds = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
        values = [0, 1, 1, 0] if dtype.kind == "b" else [bounds(dtype).min, 0, 1, bounds(dtype).max]
    x = np.array(values * 3, dtype).reshape(3, 4)

    for sent in (x, x.T, x[::-1, ::2], x[0, 1, ...], x[:0], np.broadcast_to(x[0], (2, 4))):
        y = client.predict(name, {"x": sent})["y"]
        same(y, sent)
        assert y.flags.writeable


@pytest.mark.parametrize(
    ("model", "sent", "expected"),
    [
        ("float", np.array([1.5, np.nan, -np.inf], ">f4"), np.float32([1.5, np.nan, -np.inf])),
        ("int64", np.array([258], ">i2"), np.int64([258])),
        ("float", np.float64(0.1), np.float32(0.1)),
        ("float", 3, np.float32(3)),
        ("float", [[1, float("inf")]], np.float32([[1, np.inf]])),
        ("float", [np.float32([0.1]), np.float32([2])], np.float32([[0.1], [2]])),
        ("float", np.array([1, 2.5], object), np.float32([1, 2.5])),
        ("uint64", [2**64 - 1, 1.0], np.uint64([2**64 - 1, 1])),
        ("string", [], np.array([], object)),
        ("string", "猫", np.array("猫", object)),
        ("string", np.array(["猫", "b"]), np.array(["猫", "b"], object)),
        ("string", np.array(["猫".encode()]), np.array(["猫"], object)),
        ("map", {"b": 2.0}, np.float32([[0, 2]])),
        ("join", [np.float32([1]), np.float32([2, 3])], np.float32([1, 2, 3])),
        ("optional", np.float32([1]), np.float32([1])),
    ],
)
def test_other_forms_of_input_take_the_models_dtype(client, model, sent, expected):
    same(client.predict(model, {"x": sent})["y"], expected)


def test_sequences_are_lists_and_absent_optionals_are_left_out(client, server):
    items = [floats(2, 3), floats(0, 5), np.float32([[np.nan]])]

    for got, sent in zip(client.predict("sequence", {"x": items})["y"], items, strict=True):
        same(got, sent)
    for _ in range(3):
        same(client.predict("split", {"x": np.array([0.1, 2])})["y"], [[0.1], [2.0]])
    assert server.metric("requests_total", model="split") == 4  # binary is tried only once
    assert client.predict("optional", {"x": None}) == {}


def test_a_classifier_answers_as_the_engine_does(client):
    [spec] = client.model("forest")["inputs"]
    feeds = {spec["name"]: floats(5, spec["shape"][1])}

    labels, scores = client.predict("forest", feeds).values()

    expected_labels, expected_scores = oracle(scikit.forest(), feeds).values()
    same(labels, expected_labels)
    np.testing.assert_allclose(scores, [list(row.values()) for row in expected_scores], atol=1e-6)


def test_outputs_can_be_chosen(client):
    assert list(client.predict("two", {"x": [-1]})) == ["y", "z"]
    assert client.predict("two", {"x": [-1]}, ["z"]) == {"z": [1]}


def test_threads_share_a_client(client):
    sums = together(lambda n: client.predict("add", {"a": [[n]], "b": np.ones((1, 1))}), range(64))

    assert [outputs["y"].item() for outputs in sums] == list(range(1, 65))


def test_ids_are_escaped_and_cannot_reach_another_route(client):
    assert client.predict(ODD_ID, {"x": [[1]]})["y"] == 2
    assert client.model(ODD_ID)["id"] == ODD_ID
    for id in ("add/resize", "..", ""):
        with pytest.raises(errors.InvalidRequest, match="cannot name a model"):
            client.delete(id)


def test_an_error_is_rebuilt_with_its_fields_and_hint(client, server):
    feeds = {"a": [1, 2], "b": [[1, 2]]}

    with pytest.raises(errors.ShapeMismatch) as caught:
        client.predict("add", {name: np.array(value) for name, value in feeds.items()})

    error = pickle.loads(pickle.dumps(caught.value))
    assert error.to_json() == server.predict("add", feeds).json()
    assert (error.tensor, error.got, error.status) == ("a", [2], 400)
    assert error.hint == "the batch axis seems to be missing: send shape [1, 2]"
    eventually(lambda: error.request_id in server.log)


@pytest.mark.parametrize(
    ("model", "feeds", "kind"),
    [
        ("flaot", {"x": [1]}, errors.NotFound),
        ("float", {}, errors.MissingInput),
        ("float", {"z": np.ones(1)}, errors.UnknownTensor),
        ("float", {"x": [[1], [1, 2]]}, errors.ShapeMismatch),
        ("float", {"x": np.array([1j])}, errors.DtypeMismatch),
        ("float", {"x": np.array(["a"])}, errors.DtypeMismatch),
        ("float", {"x": {1, 2}}, errors.InvalidRequest),
        ("float", np.ones(1), errors.InvalidRequest),
        ("uint8", {"x": np.array([300])}, errors.InvalidValue),
        ("string", {"x": np.array([b"\xff"])}, errors.InvalidValue),
    ],
)
def test_each_mistake_raises_its_own_class(client, model, feeds, kind):
    with pytest.raises(kind):
        client.predict(model, feeds)


def test_a_call_can_have_its_own_timeout(client):
    with pytest.raises(errors.DeadlineExceeded) as caught:
        client.predict("slow", {"steps": 10**12}, timeout=0.1)

    assert isinstance(caught.value, TimeoutError)
    assert client.predict("slow", {"steps": 3})["total"] == 3


def test_each_key_opens_its_own_routes(server):
    url = f"127.0.0.1:{server.port}"
    with Client(url) as nobody, Client(url, api_key="user") as user:
        assert nobody.is_ready()
        assert nobody.health() == {"live": True, "ready": True}
        with pytest.raises(errors.Unauthorized):
            nobody.models()
        with pytest.raises(errors.Forbidden):
            user.unload("add")
        assert user.health()["models"]["add"] == {"state": "ready"}
    with Client(url, admin_key="admin") as admin:
        assert "add" in [model["id"] for model in admin.models()]
        assert "shapeserve_model_state" in admin.metrics()
    with pytest.raises(errors.InvalidState, match="closed"):
        admin.models()


def test_invoke_sends_and_returns_bytes_text_and_json(client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"PNG")

    assert client.invoke("echo", b"\0\xff") == b"\0\xff"
    assert client.invoke("echo", path) == b"PNG"
    assert client.invoke("echo", path, query={"read": "content_type"}) == "image/png"
    assert client.invoke("echo", "猫", query={"read": "text"}) == "猫"
    assert client.invoke("echo", {"x": np.arange(2)}, query={"read": "json"}) == {"x": [0, 1]}
    assert client.invoke(
        "echo", {"top": 3}, files={"a": path, "b": b"raw"}, query={"read": "all"}, version=1
    ) == [
        "1",
        {"top": "3"},
        [["a", "a.png", "image/png", "PNG"], ["b", "b", "application/octet-stream", "raw"]],
    ]
    with pytest.raises(errors.HookFailed, match="AttributeError"):
        client.invoke("echo", query={"read": "nothing"})


def test_versions_come_and_go(client, tmp_path):
    def factor(**options):
        return client.predict("life", {"x": [[1]]}, **options)["y"].item()

    (path := tmp_path / "three.onnx").write_bytes(scale(3))

    client.upload("life", scale(2))
    assert client.upload("life", path)["versions"] == ["1", "2"]
    assert (factor(), factor(version=1)) == (3, 2)
    assert client.roll_back("life")["version"] == "1"
    with pytest.raises(errors.InvalidState, match="no earlier version"):
        client.roll_back("life")
    assert client.unload("life")["state"] == "unloaded"
    assert client.load("life")["state"] == "ready"
    assert factor() == 2
    assert client.delete("life")["state"] == "deleted"


@pytest.mark.parametrize(
    ("policy", "factors"),
    [
        ("", [2, 1]),
        ("version_policy { latest { num_versions: 2 } }", [2, 1]),
        ("version_policy { specific { versions: [1, 3] } }", [1]),
        ("version_policy { specific { versions: 3 } }", []),
    ],
    ids=["default", "latest", "specific", "one"],
)
def test_a_rollback_reaches_what_a_version_policy_allows(serve, tmp_path, policy, factors):
    model_folder(tmp_path / "m", policy, {f"{n}/model.onnx": scale(n) for n in (1, 2, 3)})

    with Client(str(serve(tmp_path).base_url)) as client:
        for factor in factors:
            promised = client.model("m").get("previous_version")
            assert client.roll_back("m")["version"] == promised == str(factor)
            assert client.predict("m", {"x": [[1]]})["y"].item() == factor
        with pytest.raises(errors.InvalidState, match="no earlier version"):
            client.roll_back("m")
        assert client.model("m")["state"] == "ready"


@pytest.mark.parametrize("given", [str, Path.read_bytes], ids=["path", "bytes"])
def test_an_upload_is_sent_without_a_copy(client, tmp_path, given):
    with (path := tmp_path / "large.onnx").open("wb") as file:
        file.truncate(32 << 20)
    source = given(path)

    tracemalloc.start()
    try:
        with pytest.raises(errors.InvalidModel):
            client.upload("large", source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 8 << 20


def test_a_refusal_is_heard_in_the_middle_of_an_upload(server):
    with Client(str(server.base_url), admin_key="wrong") as client:  # noqa: SIM117
        with pytest.raises(errors.Unauthorized):
            client.upload("large", bytes(32 << 20))


def test_shapes_are_previewed_changed_and_reset(client):
    client.upload("sized", graph("(double[N, 4] x) => (double[N, 4] y) { y = Neg(x) }"))

    assert client.shapes("sized", {"x": np.array([7, 4])})["y"]["shape"] == [7, 4]
    assert client.shapes("range", values={"n": np.int64(5)})["y"]["shape"] == [5]
    assert client.resize("sized", {"x": (2, 4)})["outputs"][0]["shape"] == [2, 4]
    ranged = client.resize("sized", [InputSpec([-1, 4], name="x", shape_range=[[1, 8]])])
    assert ranged["inputs"][0]["shape_range"] == [[1, 8]]
    assert "shape_range" not in client.reset_shapes("sized")["inputs"][0]


def test_weights_are_read_replaced_and_exported(client, tmp_path):
    client.upload("tuned", dense())
    w, x = client.weights("tuned")["w"], floats(2, 4)
    safetensors.numpy.save_file({"w": w * 3}, path := tmp_path / "w.safetensors")

    assert client.update_weights("tuned", {"w": w * 2})["version"] == "2"
    assert client.update_weights("tuned", path)["version"] == "3"

    same(client.weights("tuned", version=2)["w"], w * 2)
    np.testing.assert_allclose(oracle(client.export("tuned"), {"x": x})["y"], x @ w * 3, 1e-4)
    np.testing.assert_allclose(
        oracle(client.export("tuned", version=1), {"x": x})["y"], x @ w, 1e-4
    )


def test_jobs_are_started_awaited_and_cancelled(client):
    client.upload("learner", dense())
    data = {"x": floats(64, 4), "label": floats(64, 4).argmax(1) % 3}
    settings = {"optimizer": "adam", "betas": (0.8, 0.9), "shuffle": False, "trainable": ["w"]}

    job = client.train("learner", data, epochs=3, **settings)["job"]
    done = client.wait_for_job("learner", job, timeout=120)
    endless = client.train("learner", data, epochs=100_000, batch_size=1)["job"]
    with pytest.raises(TimeoutError):
        client.wait_for_job("learner", endless, timeout=0)
    client.cancel_job("learner", endless)

    assert (done["state"], done["version"], len(done["history"])) == ("succeeded", "2", 3)
    assert client.wait_for_job("learner", endless, timeout=120)["state"] == "cancelled"
    assert [status["job"] for status in client.jobs("learner")] == [job, endless]


def test_not_being_ready_is_an_answer(serve, tmp_path):
    server = serve(folder_of(tmp_path, broken=b"not a model"))

    with Client(str(server.base_url)) as client:
        assert not client.is_ready()
        assert client.health()["models"]["broken"]["state"] == "failed"
