"""The text routes' own fields and errors, and bad input."""

import json
from base64 import b64decode

import numpy as np
import pytest

from tests.support.server import Server, refusal
from tests.support.text_models import (
    MAX_TOKENS,
    WORDS,
    alone,
    assert_close,
    classifier,
    embedder,
    logits,
    text_of,
    transformer,
    unit,
    write,
)

MODEL, RERANKER = transformer(), transformer(logits(1))
TEXTS, LONG = [text_of(3), text_of(9), text_of(1)], " ".join(WORDS)
MEANS = np.array([alone(MODEL, text).mean(0) for text in TEXTS])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write(folder / "embedder", embedder("Normalize"))
    write(folder / "reranker", classifier("LABEL_0"))
    write(folder / "mood", classifier("sad", "glad") | {"mood.toml": "truncate = true"})
    key = {"authorization": "Bearer key"}
    with Server(folder, "--api-key", "key", headers=key) as server:
        yield server


def embeddings(server, input, **fields):
    return server.post("/v1/embeddings", content=json.dumps({"input": input, **fields}))


def vectors(reply):
    assert reply.status_code == 200, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def openai_refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    assert {"message", "type", "param", "code"} <= reply.json()["error"].keys()
    return reply.json()["error"]


def test_embeddings_come_in_openais_shape_and_their_tokens_are_counted(server):
    before = server.metric("tokens_total", model="embedder")

    reply = embeddings(server, TEXTS, model="embedder", user="someone")

    assert_close(vectors(reply), unit(MEANS))
    assert [(d["object"], d["index"]) for d in reply.json()["data"]] == [
        ("embedding", at) for at in range(3)
    ]
    assert reply.json()["usage"] == {"prompt_tokens": 19, "total_tokens": 19}
    assert (reply.json()["model"], reply.headers["x-model-version"]) == ("embedder", "1")
    assert server.metric("tokens_total", model="embedder") - before == 19


def test_base64_and_fewer_dimensions(server):
    [text] = vectors(embeddings(server, TEXTS[0], encoding_format="base64", dimensions=5))

    assert_close(np.frombuffer(b64decode(text), "<f4"), unit(MEANS[0, :5]))
    assert "has 8" in openai_refusal(embeddings(server, "w1", dimensions=9))["message"]


def test_a_model_is_found_by_its_task_or_a_hub_name_and_never_by_a_guess(server):
    assert embeddings(server, "w1").json()["model"] == "embedder"
    assert embeddings(server, "w1", model="org/embedder").json()["model"] == "embedder"
    assert openai_refusal(embeddings(server, "w1", model="text-embedding-3-small"), 404)
    assert openai_refusal(embeddings(server, "w1", version=2), 404)
    assert (
        "its task is classify" in openai_refusal(embeddings(server, "w1", model="mood"))["message"]
    )
    reply = server.post("/v1/rerank", json={"model": "mood", "query": "w1", "documents": ["w2"]})
    assert "cannot rerank" in refusal(reply, 400, "invalid_request")["message"]


def test_the_list_of_models_suits_both_clients(server):
    listed = server.get("/v1/models").json()

    assert (
        listed["models"]
        == [each["id"] for each in listed["data"]]
        == ["embedder", "mood", "reranker"]
    )
    assert [server.info(id)["task"] for id in listed["models"]] == ["embed", "classify", "rerank"]


@pytest.mark.parametrize(
    ("input", "message"),
    [
        ([], "has 0 texts"),
        ("", "input[0] is empty"),
        (["w1", ""], "input[1] is empty"),
        (["w1", None], "input[1] must be a text"),
        (["w1", ["w2", "w3"]], "input[1] must be a text"),
        ({"text": "w1"}, "must be a text or a list"),
        (["w1", "w2 \ud800"], r"input[1] has half of a surrogate pair, '\ud800'"),
        ([101, 7592], "check_embedding_ctx_length=False"),
        ([[101, 7592], [101]], "check_embedding_ctx_length=False"),
        ([[7] * 200] * 200, "check_embedding_ctx_length=False"),
        (["w1"] * 8193, "send 1 to 8192"),
        (["w1"] * 2000 + [LONG], f"input[2000] has 42 tokens, and the model takes {MAX_TOKENS}"),
        ("," * (1 << 20), "input[0] has 1048578 tokens"),
        ("a" * (5 << 20), "input[0] has over 4194304 characters"),
    ],
    ids=lambda value: str(value)[:20].encode("unicode_escape").decode(),
)
def test_bad_input_is_explained(server, input, message):
    assert message in openai_refusal(embeddings(server, input))["message"]


def test_a_misspelt_key_a_missing_key_and_a_deadline_are_as_at_predict(server):
    assert "'truncate'" in openai_refusal(embeddings(server, "w1", truncat=True))["message"]
    reply = server.post("/v1/embeddings", json={"input": "w1"}, headers={"authorization": ""})
    assert openai_refusal(reply, 401)["code"] == "unauthorized"
    many = {"input": [text_of(30)] * 8192}
    reply = server.post("/v1/embeddings", json=many, headers={"request-timeout": "0.001"})
    assert openai_refusal(reply, 504)["type"] == "server_error"


def test_thousands_of_texts_keep_their_order_and_a_huge_word_is_answered(server):
    assert_close(vectors(embeddings(server, TEXTS * 1000)), np.tile(unit(MEANS), (1000, 1)))
    assert embeddings(server, "a" * (1 << 20)).json()["usage"]["total_tokens"] == 3


def test_a_long_text_is_cut_only_if_the_request_or_the_settings_say(server):
    def tei(**fields):
        return server.post("/embed", json={"inputs": LONG, "normalize": False, **fields})

    assert refusal(tei(), 400, "invalid_request")["error_type"] == "Validation"
    for side, kept in ("Right", WORDS[:30]), ("left", WORDS[10:]):
        got = tei(truncate=True, truncation_direction=side).json()
        assert_close(got, [alone(MODEL, " ".join(kept)).mean(0)])
    assert server.post("/models/mood/classify", json={"inputs": LONG}).is_success
    assert not server.post(
        "/models/mood/classify", json={"inputs": LONG, "truncate": False}
    ).is_success


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_are_ranked_and_those_that_were_cut_are_marked(server, path):
    kept = [*TEXTS, " ".join(WORDS[: MAX_TOKENS - 5])]
    scores = 1 / (1 + np.exp(-np.ravel([alone(RERANKER, "w1 w2", text) for text in kept])))
    body = {"query": "w1 w2", "documents": [*TEXTS, {"text": LONG}], "return_documents": True}

    results = server.post(path, json=body).json()["results"]

    assert [result["index"] for result in results] == np.argsort(-scores).tolist()
    assert_close([result["relevance_score"] for result in results], -np.sort(-scores))
    assert [r["document"]["text"] for r in results if r.get("truncated")] == [LONG]
    assert server.post(path, json=body | {"top_n": 2}).json()["results"] == results[:2]
    assert server.post(path, json=body | {"truncate": False}).status_code == 400


def test_a_document_can_be_cut_shorter_and_a_query_is_cut_only_if_asked(server):
    body = {"query": "w1", "documents": [LONG], "raw_scores": True}

    [short] = server.post("/v2/rerank", json=body | {"max_tokens_per_doc": 3}).json()["results"]
    both = server.post("/v2/rerank", json=body | {"query": LONG})

    assert_close(short["relevance_score"], alone(RERANKER, "w1", "w0 w1 w2"))
    long_query = body | {"query": " ".join(WORDS[:20]), "max_tokens_per_doc": 3, "truncate": False}
    assert server.post("/v2/rerank", json=long_query).json()["results"][0]["truncated"]
    assert "with the query" in refusal(both, 400, "invalid_request")["error"]
    assert server.post("/v2/rerank", json=body | {"query": LONG, "truncate": True}).is_success


def test_the_routes_of_text_embeddings_inference(server):
    scores = np.ravel([alone(RERANKER, "w1", text) for text in TEXTS])
    body = {"query": "w1", "texts": TEXTS, "raw_scores": True, "return_text": True}

    for prefix in "", "/models/reranker":
        ranks = server.post(f"{prefix}/rerank", json=body).json()
        assert [rank["text"] for rank in ranks] == [TEXTS[at] for at in np.argsort(-scores)]
        assert_close([rank["score"] for rank in ranks], -np.sort(-scores))
    for path in "/embed", "/models/embedder/embed", "/":
        assert_close(server.post(path, json={"inputs": TEXTS}).json(), unit(MEANS))
    compared = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
    assert_close(
        server.post("/", json={"inputs": compared}).json(), unit(MEANS)[1:] @ unit(MEANS)[0]
    )


def test_text_that_goes_to_the_wrong_route_is_told_the_right_one(server):
    assert (
        "/embed route" in refusal(server.predict("embedder", "Hi"), 400, "invalid_request")["hint"]
    )
    assert "/v1/embeddings" in refusal(server.post("/embeddings"), 404, "not_found")["hint"]
