"""`compare` and `profile`, on each kind of data."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from shapeserve import Client, errors
from shapeserve.cli.commands import commands
from tests.support import photos
from tests.support.graphs import ROOT, dense, floats, graph, oracle, scale
from tests.support.server import Server, folder_of, npz
from tests.support.text_models import alone, classifier, embedder, text_of, transformer, write

X, TEXTS = floats(6, 4), [text_of(length) for length in (2, 5, 9)]
PHOTO_SETTINGS = "[inputs.x.image]\nscale = 1"
VERSIONS = {
    "dense": (dense(), dense(seed=1)),
    "text": (transformer(), transformer(seed=1)),
    "photos": (photos.scorer(), photos.scorer(last="Neg")),
}


def run(*arguments, status=0):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    for side in 0, 1:
        own = folder_of(folder / "ab"[side], dense=VERSIONS["dense"][side])
        (own / "dense.toml").write_text('columns = ["p", "q", "r", "s"]')
        write(own / "text", embedder(model=VERSIONS["text"][side]))
        photos.add_model(own, "photos", VERSIONS["photos"][side], PHOTO_SETTINGS)
    rows = [dict(zip("pqrs", row, strict=True)) for row in X.tolist()]
    files = {
        "x.npz": npz(x=X),
        "x.json": X.tolist(),
        "x.jsonl": "\n".join(map(json.dumps, rows)),
        "x.csv": "p;q;r;s\n" + "\n".join(";".join(map(str, row)) for row in X.tolist()),
        "texts.csv": "id,body\n" + "\n".join(f"1,{text}" for text in TEXTS),
    }
    write(folder, files | {f"album/{n}.png": photos.saved(photos.noise(seed=n)) for n in range(3)})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "a", "--state-dir", folder / "state") as server:
        for id, (_, second) in VERSIONS.items():
            assert server.upload(id, second, stage=True).is_success
        yield server


@pytest.fixture(params=["files", "served"])
def compare(request, folder, monkeypatch):
    monkeypatch.chdir(folder)

    def compare(id, *options):
        models = [f"{side}/{id}" + ".onnx" * (id == "dense") for side in "ab"]
        if request.param == "served":
            models = [f"{id}@1", f"{id}@2", "--url", request.getfixturevalue("server").base_url]
        found = run("compare", *models, *options, "--json", status=1)
        return found, next(iter(found["outputs"].values()))

    return compare


@pytest.mark.parametrize("data", ["x.npz", "x.json", "x.jsonl", "x.csv"])
def test_tensors_and_rows_give_the_differences_that_plain_runs_have(compare, data):
    a, b = (oracle(model, {"x": X})["y"] for model in VERSIONS["dense"])
    cosines = np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    found, y = compare("dense", "--data", data)

    assert (found["data"], found["rows"], found["is_within"]) == (data, 6, False)
    assert [y["largest_difference"], y["least_cosine"], y["agreement"]] == pytest.approx(
        [np.abs(a - b).max(), cosines.min(), np.mean(a.argmax(1) == b.argmax(1))], abs=1e-5
    )


def test_texts_and_photos(compare):
    a, b = (np.array([alone(m, text).mean(0) for text in TEXTS[:2]]) for m in VERSIONS["text"])

    texts, vectors = compare("text", "--data=texts.csv", "--text=body", "--rows=2")
    album, scores = compare("photos", "--data=album")

    assert (texts["rows"], album["rows"]) == (2, 3)
    assert vectors["largest_difference"] == pytest.approx(np.abs(a - b).max(), abs=1e-5)
    assert (scores["least_cosine"], scores["agreement"]) == (pytest.approx(-1), 0)


def test_with_no_data_it_says_what_it_made_up(compare):
    assert compare("dense")[0]["data"] == "made-up inputs"
    assert compare("text")[0]["data"] == "made-up sentences"


def test_the_exit_status_follows_the_tolerance_and_nothing_passes_unseen(tmp_path, monkeypatch):
    renamed = graph("(float[N, W] x) => (float[N, W] z) { z = Identity(x) }")
    models = {"one": scale(1), "near": scale(1.001), "nan": scale(np.nan), "renamed": renamed}
    monkeypatch.chdir(folder_of(tmp_path, **models, dense=dense()))

    assert "not within" in run("compare", "one.onnx", "near.onnx", status=1)
    assert "largest difference" in run("compare", "one.onnx", "near.onnx", "--tolerance=0.01")
    assert "NaN" in run("compare", "nan.onnx", "nan.onnx", status=1)
    assert "only the first has it" in run("compare", "one.onnx", "renamed.onnx", status=1)
    with pytest.raises(errors.InvalidRequest, match="model B: input 'x', axis 1"):
        run("compare", "one.onnx", "dense.onnx")


def test_a_quantised_export_is_compared_with_its_original(tmp_path):
    data = ROOT / "examples/digits.json"

    printed = run(
        "export",
        ROOT / "models/digits.onnx",
        "--quantize",
        "-o",
        tmp_path / "q.onnx",
        "--data",
        data,
    )
    again = run(
        "compare", ROOT / "models/digits.onnx", tmp_path / "q.onnx", "--data", data, "--tolerance=1"
    )

    assert printed.splitlines()[1:3] == again.splitlines()[:2]
    assert "top-1 agreement 1 of 1" in printed


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense.onnx", []),
        ("dense.onnx", ["--data=x.csv"]),
        ("text", ["--data=texts.csv", "--text=body"]),
        ("photos", ["--data=album"]),
        ("photos", ["--data=album/0.png"]),
    ],
)
def test_a_profile_has_each_stage_operator_and_batch_size(folder, monkeypatch, model, options):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("shapeserve.cli.measuring.profile._SECONDS_A_SIZE", 0)

    found = run("profile", f"a/{model}", *options, "--json")

    assert [*found["stage_seconds"]] == ["preprocess", "run", "postprocess"]
    assert min(found["stage_seconds"].values()) > 0
    assert "MatMul" in found["operators"]
    assert sum(found["nodes"].values()) == pytest.approx(1)
    assert {"1", "256"} <= found["rows_per_second"].keys()


def test_equal_scores_for_other_labels_are_a_difference(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, a=dense(), b=dense()))
    write(tmp_path, {"a.toml": 'labels = ["p", "q", "r"]', "b.toml": 'labels = ["q", "p", "r"]'})
    assert "cannot be compared: labels" in run("compare", "a.onnx", "b.onnx", status=1)

    own, other = classifier("NEG", "POS"), classifier("bad", "good")
    with Server(folder_of(tmp_path / "served")) as server, Client(str(server.base_url)) as client:
        for name, files in ("own", own), ("other", other):
            client.upload("c", write(tmp_path / name, files), force=True)
        served = "--url", server.base_url

        assert "compared: labels" in run("compare", "c@1", "c@2", *served, status=1)
        assert "compared" not in run("compare", "c@1", "c@1", *served)


def test_made_up_inputs_have_both_signs_and_ids_from_the_whole_table(tmp_path, monkeypatch):
    one = "(float[N, 4] x) => (float[N, 4] y) {{ y = {}(x) }}"
    lookup, table = "(int64[N] x) => (float[N, 2] y) { y = Gather(t, x) }", floats(100, 2)
    cut = np.where(np.arange(100)[:, None] < 2, table, np.float32(0))
    models = {op: graph(one.format(op)) for op in ("Identity", "Relu", "Log")}
    models |= {"whole": graph(lookup, t=table), "cut": graph(lookup, t=cut)}
    monkeypatch.chdir(folder_of(tmp_path, **models))

    assert "not within" in run("compare", "Identity.onnx", "Relu.onnx", status=1)
    assert "not within" in run("compare", "whole.onnx", "cut.onnx", status=1)
    assert "NaN" not in run("compare", "Log.onnx", "Log.onnx")


def test_tensors_with_no_rows_prove_nothing(folder, tmp_path):
    (data := tmp_path / "none.npz").write_bytes(npz(x=X[:0]))

    with pytest.raises(errors.InvalidRequest, match="has no rows"):
        run("compare", folder / "a/dense.onnx", folder / "b/dense.onnx", "--data", data)


def test_int8_is_compared_with_float32_whatever_the_settings_say(tmp_path, monkeypatch):
    monkeypatch.setattr("shapeserve.runtime.precision._LEAST_SPEEDUP", 0)
    text = "(float[N, 4] x) => (float[N, 64] y) { h = MatMul(x, first) y = MatMul(h, w) }"
    monkeypatch.chdir(folder_of(tmp_path, m=graph(text, first=floats(4, 64), w=floats(64, 64))))
    (tmp_path / "m.toml").write_text('precision = "int8"')

    assert "not within" in run("compare", "m.onnx", "m.onnx", "--int8", status=1)
