import json
import subprocess

import pytest
from starlette.testclient import TestClient

from shapeserve import Settings, create_app, errors
from tests.support.graphs import scale
from tests.support.remote import split_scale
from tests.support.server import SHAPESERVE, eventually, output
from tests.support.text_models import alone, as_bytes, assert_close, embedder

DESCRIBING = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("preprocessor_config.json", "modules.json", "config_sentence_transformers.json"),
    *("sentence_bert_config.json", "1_Pooling/config.json"),
)


def test_a_repository_is_served_under_its_name_from_only_the_files_it_needs(remote, serve):
    model, data = split_scale(2, 3, "model.onnx_data")
    needed = {"onnx/model.onnx": model, "onnx/model.onnx_data": data}
    needed |= dict.fromkeys(DESCRIBING, b"{}")
    others = ("onnx/model_quantized.onnx", "model.onnx", "model.safetensors", "onnx/model.toml")
    remote.files = dict.fromkeys([*others, "data/train.json", "other/config.json"], b"x") | needed

    server = serve("hf://org/tiny", "--workers", 2)

    assert output(server.predict("tiny", [[1]])) == 6
    assert sorted(remote.reads) == [(name, 0) for name in sorted(needed)]
    [snapshot] = Settings(path="hf://org/tiny").folder.glob("snapshots/*")
    assert {name: (snapshot / name).read_bytes() for name in needed} == needed


def test_a_revision_a_file_and_a_name_can_be_given(remote, fetch):
    remote.files = {"model.onnx": scale(1), "onnx/model_int8.onnx": scale(2)}

    files, _ = fetch("hf://org/tiny@refs/pr/1/onnx/model_int8.onnx", name="small")

    assert {id: file.read_bytes() for id, file in files.items()} == {"small": scale(2)}


def test_a_restart_does_not_wait_for_the_hub_and_then_takes_a_new_commit(remote, fetch, serve):
    remote.files = {"model.onnx": scale(1), "config.json": b"{}"}
    fetch("hf://org/tiny")
    remote.files = {"onnx/model.onnx": scale(2), "config.json": b"{}"}
    remote.gate.clear()

    server = serve("hf://org/tiny")

    assert output(server.predict("tiny", [[1]])) == 1
    remote.gate.set()
    eventually(lambda: output(server.predict("tiny", [[1]])) == 2)
    assert remote.reads.count(("config.json", 0)) == 1
    eventually(lambda: len([*Settings(path="hf://org/tiny").folder.glob("blobs/*")]) == 2)


def test_a_commit_is_fetched_once_and_never_checked_again(remote, fetch):
    remote.files = {"model.onnx": scale(1)}
    first = fetch(url := f"hf://org/tiny@{remote.commit}")
    remote.requests.clear()

    assert fetch(url) == first
    assert remote.requests == []


@pytest.mark.parametrize(
    ("url", "files", "advice"),
    [
        ("hf://org/typo", ["model.onnx"], "no such repository, or it is private .*HF_TOKEN"),
        ("hf://org/tiny@v9", ["model.onnx"], "no such revision"),
        ("hf://org/tiny", ["model.safetensors"], "no ONNX file; export it .* org/tiny .*/FILE"),
        ("hf://org/tiny", ["enc.onnx", "dec.onnx"], "as /FILE: 'enc.onnx', 'dec.onnx'"),
        ("hf://org/tiny/a.onnx", ["model.onnx"], "has no 'a.onnx'; .* 'model.onnx'"),
    ],
)
def test_what_cannot_be_served_is_explained(remote, fetch, url, files, advice):
    remote.files = dict.fromkeys(files, scale(1))

    with pytest.raises(errors.InvalidSettings, match=f"^{url}: .*{advice}"):
        fetch(url)


def test_a_private_repository_takes_the_token_that_the_hubs_tools_saved(
    remote, fetch, tmp_path, monkeypatch
):
    remote.files, remote.token = {"model.onnx": scale(1)}, "hf_right"
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(errors.InvalidSettings, match="refused the token") as refusal:
        fetch("hf://org/tiny")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text("hf_right\n")

    assert list(fetch("hf://org/tiny")[0]) == ["tiny"]
    assert "hf_wrong" not in str(refusal.value)


def test_the_commands_and_an_embedded_app_take_a_url(remote, tmp_path):
    remote.files = {"model.onnx": scale(3)}

    def run(*words):
        return subprocess.check_output([*SHAPESERVE, *words], input=b"[[1]]", cwd=tmp_path)

    run("export", "hf://org/tiny", "-o", "exported.onnx")
    for model in ("hf://org/tiny", "exported.onnx"):
        assert json.loads(run("predict", model, "-"))["outputs"]["y"]["data"] == [[3]]
    with TestClient(create_app(Settings(path="hf://org/tiny"))) as client:
        eventually(lambda: client.get("/health/ready").is_success)
        assert output(client.post("/models/tiny/predict", json={"inputs": [[1]]})) == 3
    assert len(remote.reads) == 1


def test_an_export_takes_the_pooling_of_its_base_model_and_answers_to_both_names(remote, serve):
    files = {name: as_bytes(content) for name, content in embedder(pooling_mode="cls").items()}
    remote.files, remote.card = files, {"base_model": ["base/tiny"]}
    remote.base_files = ("modules.json", "1_Pooling/config.json")

    server = serve("hf://org/tiny")

    def embed(model):
        return server.post("/embed", json={"model": model, "inputs": "w1", "normalize": False})

    for name in "tiny", "org/tiny", "base/tiny":
        assert_close(embed(name).json(), [alone(files["onnx/model.onnx"], "w1")[0]])
    assert embed("other/tiny").status_code == 404


@pytest.mark.parametrize(
    "card",
    [
        {"base_model": "gone/tiny"},
        {"base_model": "base/tiny", "base_model_relation": "finetune"},
        {"base_model": ["base/tiny", "other/tiny"]},
        {"base_model": "../base/tiny"},
    ],
)
def test_no_pooling_comes_from_a_base_model_that_is_gone_or_may_differ(remote, fetch, card):
    remote.files = {name: as_bytes(content) for name, content in embedder().items()}
    remote.card, remote.base_files = card, ("modules.json", "1_Pooling/config.json")

    folder = fetch("hf://org/tiny")[0]["tiny"].parents[1]

    assert [(folder / name).exists() for name in ("config.json", "modules.json")] == [True, False]
