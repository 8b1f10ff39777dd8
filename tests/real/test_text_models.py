"""Exports of real text models answer as sentence-transformers and transformers do."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapeserve import Client
from shapeserve.errors import InvalidRequest
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.server import Server
from tests.support.text_exports import EXPORTS, answers, export

pytestmark = pytest.mark.real

EMBEDDERS = ("minilm", "mpnet", "multilingual", "xlm-r", "decoder", "dense", "pooled")


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    export(*EMBEDDERS, "reranker", "classifier")
    state = tmp_path_factory.mktemp("state")
    with Server(EXPORTS, "--state-dir", state, "--load", "on-demand") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_the_librarys_whatever_shares_the_batch(server, client, name):
    expected = answers(name)
    texts = expected["texts"]

    assert_close(client.embed(name, texts), expected["embed"])
    assert server.metric("batch_size_count", model=name) < len(texts) / 2
    with ThreadPoolExecutor(8) as callers:
        assert_close(
            [*callers.map(lambda text: client.embed(name, text), texts)], expected["embed"]
        )
    assert_close(client.embed(name, expected["long_text"], truncate=True), expected["long"])
    with pytest.raises(InvalidRequest, match=r"input\[1\] has \d+ tokens"):
        client.embed(name, ["Short.", expected["long_text"]])
    if "query" in expected:
        assert_close(client.embed(name, texts, prompt_name="query"), expected["query"])


@pytest.mark.usefixtures("server", "state_home")
def test_a_hub_export_pools_as_its_base_model_says(serve):
    expected = answers("minilm")
    (starting, _), call = steps(example("docs/text.md", "$ shapeserve serve hf"))
    (same, _), headline = steps(example("README.md", "$ shapeserve serve hf"))
    hub = serve(None, command=starting.removesuffix("&").split(), env=ACTIVATED)

    assert same == starting
    check_step(*call, port=hub.port)
    check_step(*headline, port=hub.port)
    assert hub.info("all-MiniLM-L6-v2")["text"] == {
        "max_tokens": 256,
        "pooling": ["mean"],
        "normalize": True,
        "dimensions": 384,
    }
    with Client(str(hub.base_url)) as client:
        for name in ("Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"):
            assert_close(client.embed(name, expected["texts"]), expected["embed"])


def test_a_cross_encoder_gives_the_librarys_scores(client):
    expected = answers("reranker")
    documents = [*expected["texts"], expected["long_text"]]

    for options, key in ({}, "rerank"), ({"raw_scores": True}, "raw"):
        results = client.rerank("reranker", expected["question"], documents, **options)

        order = [result["index"] for result in results]
        assert order == np.argsort(-np.array(expected["raw"])).tolist()
        assert_close([r["relevance_score"] for r in results], np.array(expected[key])[order])
        assert [r["index"] for r in results if r.get("truncated")] == [len(documents) - 1]


def test_a_classifier_gives_the_pipelines_labels(client):
    expected = answers("classifier")

    results = client.classify("classifier", expected["texts"])

    for got, wanted in zip(results, expected["classify"], strict=True):
        assert [each["label"] for each in got] == [each["label"] for each in wanted]
        assert_close([each["score"] for each in got], [each["score"] for each in wanted])
