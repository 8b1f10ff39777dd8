"""An upload that is a model's whole folder."""

import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pytest

from shapeserve import Client, errors
from tests.support.graphs import (
    dense,
    floats,
    naming_external_data,
    oracle,
    save_with_external_data,
    scale,
)
from tests.support.server import Server, output, refusal
from tests.support.text_models import (
    alone,
    as_bytes,
    assert_close,
    classifier,
    embedder,
    transformer,
    write,
)

MODEL = {"model.onnx": scale(2)}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return buffer.getvalue()


def tarred(files, **links):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (entry := tarfile.TarInfo(name)).size = len(content := as_bytes(content))
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(tmp_path_factory, state):
    flags = "--state-dir", state, "--max-upload-bytes=2000000", "--keep-versions=2"
    with Server(tmp_path_factory.mktemp("models"), *flags) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


@pytest.mark.parametrize(
    "archive",
    [
        zipped(MODEL),
        tarred({"./export/onnx/model.onnx": scale(2), "./export/onnx/model_int8.onnx": scale(3)}),
        gzip.compress(tarred({"Churn.ONNX": scale(2), ".git/config": ""})),
        zipped({"m/": "", "m/net.onnx": scale(2), "__MACOSX/m/._net.onnx": "", "m/train.py": ""}),
        zipped({"m\\net.onnx": scale(2)}),
    ],
)
def test_archives_as_people_make_them_give_the_same_model(server, state, archive):
    assert output(server.upload("m", archive).is_success and server.predict("m", [[1]])) == 2
    assert [*state.rglob("*.py")] == []


def test_the_client_sends_a_folder_with_its_external_data(client, state, tmp_path):
    save_with_external_data(dense(40, 30), tmp_path / "model.onnx")
    (tmp_path / "model.safetensors").write_bytes(bytes(3_000_000))
    before, feeds = {*state.glob("files/*")}, {"x": floats(2, 40)}

    client.upload("external", tmp_path)

    assert_close(client.predict("external", feeds)["y"], oracle(dense(40, 30), feeds)["y"])
    client.delete("external")
    assert {*state.glob("files/*")} == before


def test_each_version_has_its_own_files_and_a_lone_file_takes_the_last_ones(client, tmp_path):
    client.upload("text", write(tmp_path / "1", embedder()))
    client.upload("text", write(tmp_path / "2", embedder(pooling_mode="cls")))
    tokens = alone(transformer(), "w1 w2")

    assert_close(client.embed("text", "w1 w2", version=1), tokens.mean(0))
    assert_close(client.embed("text", "w1 w2"), tokens[0])
    for seed in 1, 2:  # by then the archive's own version is gone
        client.upload("text", transformer(seed=seed))
        assert_close(client.embed("text", "w1 w2"), alone(transformer(seed=seed), "w1 w2")[0])


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        (embedder(), {"model.onnx": transformer()}, "takes no text"),
        (embedder("Normalize"), embedder(), "no longer normalised"),
        (embedder(), embedder() | {"tokenizer_config.json": {"model_max_length": 9}}, "9 tokens"),
        (classifier("bad", "good"), classifier("good", "bad"), "'good' at position 0"),
        (
            classifier("bad", "good"),
            classifier("bad", "good", problem_type="multi_label_classification"),
            "come from sigmoid",
        ),
    ],
    ids=["task", "normalize", "length", "labels", "activation"],
)
def test_its_task_and_labels_are_checked(client, request, old, new, difference):
    client.upload(id := request.node.callspec.id, zipped(old))

    with pytest.raises(errors.BreakingChange, match=difference):
        client.upload(id, zipped(new))


@pytest.mark.parametrize(
    ("archive", "status", "message"),
    [
        (zipped(MODEL | {"../out": ""}), 400, "outside the archive"),
        (tarred(MODEL | {"/out": ""}), 400, "outside the archive"),
        (tarred(MODEL, weights="../../admin.key"), 400, "is a link"),
        (zipped({"model.onnx": naming_external_data("../../state.json")}), 400, "outside"),
        (zipped(MODEL | {"m.toml": 'hooks = "h.py"', "h.py": ""}), 400, "no hooks"),
        (tarred(MODEL | {"./model.onnx": scale(3)}), 400, "twice"),
        (zipped(MODEL | {"a/" * 20 + "b": ""}), 400, "too long"),
        (zipped({"a.onnx": scale(1), "b.onnx": scale(2)}), 400, "several models"),
        (zipped({"archive/data.pkl": ""}), 400, "export the model to ONNX"),
        (zipped(MODEL)[:-30], 400, "no whole"),
        (tarred(MODEL | {"config.json": "{}"})[:1024], 400, "no whole"),
        (gzip.compress(scale(2)), 400, "no whole"),
        (lzma.compress(tarred(MODEL)), 400, "packed with xz"),
        (tarred({"mod\udce8le/model.onnx": scale(2)}), 400, "not UTF-8"),
        (zipped(MODEL | {"zeros": np.zeros(3_000_000, np.uint8).tobytes()}), 413, "--max-upload"),
        (zipped({f"{at}/": "" for at in range(10_001)}), 413, "10000 entries"),
    ],
)
def test_a_bad_archive_is_explained_and_leaves_nothing(server, state, archive, status, message):
    before = {*state.glob("files/*")}

    error = refusal(
        server.upload("bad", archive), status, {400: "invalid_model", 413: "too_large"}[status]
    )

    assert message in error["error"]
    assert {*state.glob("files/*")} == before
