"""A text model through its files' changes, versions, resizes, restarts and the Hub."""

import pytest

from shapeserve import Client, errors
from tests.support.manual import example
from tests.support.server import eventually
from tests.support.text_models import alone, assert_close, described, embedder, transformer, write

MODEL, OTHER, TEXT = transformer(), transformer(seed=9), "w1 w2 w3"
CLS = {"1_Pooling/config.json": {"pooling_mode": "cls"}}


def embed(server, **options):
    with Client(str(server.base_url)) as client:
        return client.embed("e", TEXT, **options)


def test_a_changed_file_takes_effect_and_a_bad_one_leaves_the_model_serving(serve, tmp_path):
    folder = write(tmp_path / "e", embedder())
    server = serve(tmp_path)

    write(folder, CLS)
    eventually(lambda: server.info("e")["text"]["pooling"] == ["cls"])
    write(folder, {"tokenizer.json": "{"})
    eventually(lambda: "tokenizer.json cannot be used" in server.info("e").get("reason", ""))

    assert_close(embed(server), alone(MODEL, TEXT)[0])


def test_each_version_answers_for_itself_after_a_resize_and_a_restart(serve, tmp_path):
    files = embedder()
    write(tmp_path / "e", {"1/model.onnx": files.pop("onnx/model.onnx")} | files)
    write(tmp_path / "e/2", embedder(pooling_mode="cls") | {"model.onnx": MODEL})
    first = serve(tmp_path, "--workers", 2)

    assert first.upload("e", OTHER).json()["task"] == "embed"
    assert first.resize("e", {"input_ids": [4, 9]}).json()["task"] == "embed"

    for server in first, serve(tmp_path):
        assert_close(embed(server, version=1), alone(MODEL, TEXT).mean(0))
        assert_close(embed(server, version=2), alone(MODEL, TEXT)[0])
        assert_close(embed(server), alone(OTHER, TEXT)[0])


def test_without_the_extra_the_notice_and_the_route_give_the_command(serve, tmp_path):
    write(tmp_path / "models/e", embedder())
    write(tmp_path / "old/tokenizers-0.22.1.dist-info", {"METADATA": "Version: 0.22.1"})

    server = serve(tmp_path / "models", cwd=tmp_path / "old")

    assert "pip install 'shapeserve[text]'" in server.info("e")["notices"][0]
    with pytest.raises(errors.InvalidRequest, match=r"pip install 'shapeserve\[text]'"):
        embed(server)
    assert_close(embed(serve(tmp_path / "models")), alone(MODEL, TEXT).mean(0))


def test_the_manuals_settings_take_effect(serve, tmp_path):
    settings = example("docs/text.md", "task =")
    write(tmp_path / "e", {"model.onnx": MODEL, "e.toml": settings} | described())

    assert serve(tmp_path).info("e")["text"] == {
        "max_tokens": 24,
        "truncate": True,
        "prompts": {"query": "query: ", "document": "passage: "},
        "default_prompt": "document",
        "pooling": ["mean"],
        "normalize": True,
        "dimensions": 8,
    }
