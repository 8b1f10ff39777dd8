"""Whatever its model's files say and whatever shares its batch, a text gets its own answer."""

import numpy as np
import pytest
import safetensors.numpy

from shapeserve import Client, errors
from tests.support.crowd import together
from tests.support.graphs import floats, identity
from tests.support.server import Server
from tests.support.text_models import (
    LAST,
    MIXED_ROWS,
    TOKENIZER,
    VOCABULARY,
    alone,
    assert_close,
    classifier,
    described,
    embedder,
    logits,
    sentence_files,
    text_of,
    transformer,
    unit,
    write,
)

TEXTS = [text_of(length, seed) for seed in range(3) for length in (1, 2, 3, 5, 6, 11, 29, 30)]
MODEL, UNMASKED = transformer(), transformer(masks=False)
BARE = {"model.onnx": MODEL} | described()
WEIGHT, BIAS = floats(5, 16), floats(5)
DENSE = {
    "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    "2_Dense/model.safetensors": safetensors.numpy.save(
        {"linear.weight": WEIGHT, "linear.bias": BIAS}
    ),
}
POOLER = "pooler_output", "N, 8", "pooler_output = Gather <axis = 1> (hidden, first)"
# As in RoBERTa's, a space is part of a token. These three have the ids of w0, w1 and w2.
BYTE_LEVEL = TOKENIZER | {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    "model": {
        "type": "BPE",
        "vocab": {token: at for at, token in enumerate([*[*VOCABULARY][:4], "Ġ", "a", "b"])},
        "merges": [],
    },
}
PROMPTS = {"prompts": {"query": "w1 w2 ", "document": "w3 "}, "default_prompt_name": "document"}


def mean(text, model=MODEL):
    return alone(model, text).mean(0)


def dense(text):
    joined = np.concatenate([alone(MODEL, text)[0], alone(MODEL, text).max(0)])
    return unit(np.tanh(WEIGHT @ joined + BIAS))


# The files, the right answer, and whether texts of different lengths can share a run.
EMBEDDERS = {
    "mean": (embedder(), mean, True),
    "normalized": (embedder("Normalize"), lambda text: unit(mean(text)), True),
    "shortened": (
        embedder("Normalize") | {"config_sentence_transformers.json": {"truncate_dim": 3}},
        lambda text: unit(mean(text))[:3],
        True,
    ),
    "cls": (embedder(pooling_mode="cls"), lambda text: alone(MODEL, text)[0], True),
    "last": (embedder(pooling_mode_lasttoken=True), lambda text: alone(MODEL, text)[-1], True),
    "dense": (
        embedder("Dense", "Normalize", pooling_mode_max_tokens=1, pooling_mode_cls_token=1) | DENSE,
        dense,
        True,
    ),
    "prompted": (
        embedder(pooling_mode="mean", include_prompt=False)
        | {"config_sentence_transformers.json": PROMPTS}
        | {"sentence_bert_config.json": {"max_seq_length": 40}},
        lambda text: alone(MODEL, f"w3 {text}")[2:].mean(0),
        True,
    ),
    "settings": (
        BARE | {"settings.toml": 'pooling = "MAX"\nnormalize = true'},
        lambda text: unit(alone(MODEL, text).max(0)),
        True,
    ),
    "left": (
        {"model.onnx": transformer(LAST)} | described(),
        lambda text: alone(MODEL, text)[-1],
        True,
    ),
    "static": (embedder(model=transformer(shape="1, 32")), mean, False),
    "unmasked": (embedder(model=UNMASKED), lambda text: mean(text, UNMASKED), False),
    "mixing": (embedder(model=transformer(MIXED_ROWS)), lambda text: 2 * mean(text), False),
}
REFUSED = {
    "bare": (BARE, "set `pooling`"),
    "module": (embedder("LSTM"), "module 'LSTM'"),
    "own-code": (embedder("custom.Normalize"), "module 'custom.Normalize'"),
    "pooling": (embedder(pooling_mode_median=True), "pooling 'median'"),
    "pickled": (embedder("Dense") | {"2_Dense/config.json": {}}, "2_Dense/model.safetensors"),
    "activation": (
        embedder("Dense")
        | DENSE
        | {"2_Dense/config.json": {"activation_function": "torch.nn.ELU"}},
        "activation 'torch.nn.ELU'",
    ),
    "sparse": (
        embedder() | {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}},
        "'SparseEncoder'",
    ),
    "tagger": (
        {"model.onnx": transformer(logits(3))} | described("BertForTokenClassification"),
        "architecture 'BertForTokenClassification'",
    ),
    "pooler": (embedder(model=transformer(POOLER)), "with outputs 'pooler_output'"),
    "positions": (embedder() | described(model_type="novel"), "position_ids .* 'novel'"),
    "other-model": (embedder() | described(vocab_size=len(VOCABULARY) + 1), "different models"),
    "labels": (classifier("a", "b") | {"model.onnx": transformer(logits(3))}, "3 scores, but .* 2"),
    "cut-short": (
        embedder() | {"tokenizer.json": '{"version": "1'},
        "tokenizer.json cannot be used",
    ),
    "not-json": (embedder() | {"config.json": "{'a': 1}"}, "'config.json' is not valid JSON"),
}
CLASSIFIERS = {
    "single": (None, lambda x: np.exp(x) / np.exp(x).sum()),
    "multi": ("multi_label_classification", lambda x: 1 / (1 + np.exp(-x))),
    "regression": ("regression", lambda x: x),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (files, *_) in (EMBEDDERS | REFUSED).items():
        write(folder / name, files)
    for name, (problem_type, _) in CLASSIFIERS.items():
        write(folder / name, classifier("a", "b", "c", problem_type=problem_type))
    write(folder / "long", BARE | sentence_files() | {"long.toml": "max_tokens = 49"})
    spaced = {"tokenizer.json": BYTE_LEVEL, "tokenizer_config.json": {"add_prefix_space": True}}
    write(folder / "spaced", embedder() | spaced)
    generic = {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend"}}
    write(folder / "generic", classifier(0, 1) | generic)
    write(folder / "tensors", described() | {"model.onnx": identity()})
    with Server(folder) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_vector_is_the_one_that_its_text_gets_alone(server, client, name):
    _, right, pads = EMBEDDERS[name]
    expected = [*map(right, TEXTS)]

    assert_close(client.embed(name, TEXTS), expected)
    assert (server.metric("batch_size_count", model=name) < 8) == pads
    assert_close(together(lambda text: client.embed(name, text), TEXTS * 2), expected * 2)


def test_a_named_prompt_replaces_the_default_one(client):
    vector = client.embed("prompted", "w7 w8", prompt_name="query")

    assert_close(vector, alone(MODEL, "w1 w2 w7 w8")[3:].mean(0))
    with pytest.raises(errors.InvalidRequest, match="did you mean 'query'"):
        client.embed("prompted", "w7", prompt_name="Query")


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scores_follow_the_problem_type(client, name):
    model, pair = transformer(logits(3)), ("w1 w2", "w3")
    expected = [CLASSIFIERS[name][1](x) for x in (alone(model, "w4"), alone(model, *pair))]

    results = client.classify(name, ["w4", pair])

    for got, scores in zip(results, expected, strict=True):
        assert [each["label"] for each in got] == ["abc"[at] for at in np.argsort(-scores)]
        assert_close([each["score"] for each in got], -np.sort(-scores))
    assert client.classify(name, "w4", top=1)[0]["label"] == results[0][0]["label"]


def test_the_tokenizers_config_overrides_its_file(client):
    assert_close(client.embed("spaced", "ab"), mean("w0 w1 w2"))

    [pair, joined] = client.classify("generic", [("w1", "w2"), "w1 [SEP] w2"])
    assert_close([each["score"] for each in pair], [each["score"] for each in joined])
    assert {each["label"] for each in pair} == {"0", "1"}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_known_is_refused_by_name_and_tensors_still_serve(server, client, name):
    with pytest.raises(errors.InvalidRequest, match=REFUSED[name][1]) as refusal:
        client.embed(name, "w1")

    info = server.info(name)
    assert "task" not in info
    assert str(refusal.value).partition("no text: ")[2] in info["notices"][0]
    assert server.post(
        f"/models/{name}/predict", json=server.get(f"/models/{name}/example").json()
    ).is_success


def test_settings_for_text_that_cannot_be_met_fail_the_load(server):
    assert "max_tokens is 49, but the model takes 48" in server.info("long")["reason"]


def test_a_graph_that_takes_no_tokens_gets_no_notice_about_the_files_beside_it(server, client):
    assert "notices" not in server.info("tensors")
    with pytest.raises(errors.InvalidRequest, match="needs an input 'input_ids'"):
        client.embed("tensors", "w1")
