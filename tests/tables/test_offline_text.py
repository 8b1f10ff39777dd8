"""`shapeserve predict --text`."""

import numpy as np
import pandas as pd
import pytest

from shapeserve import errors
from tests.support.tables import json_lines, predict, scored
from tests.support.text_models import (
    alone,
    assert_close,
    classifier,
    embedder,
    text_of,
    unit,
    write,
)

TEXTS = [text_of(1 + seed % 13, seed) for seed in range(30)] * 10


@pytest.fixture(autouse=True)
def _texts(here):
    pd.DataFrame({"Query": "w1 w2", "review": TEXTS}).to_csv("in.csv")


def test_embeddings_are_one_column_of_parquet(here):
    write(here / "embedder", files := embedder("Normalize"))

    predict("embedder", "in.csv", "-o", "out.parquet", "--text", "review", "--keep", "review")

    got, model = pd.read_parquet("out.parquet"), files["onnx/model.onnx"]
    assert [*got["review"]] == TEXTS
    assert_close(np.stack(got["embedding"]), [unit(alone(model, t).mean(0)) for t in TEXTS])


def test_a_classifier_gives_labels_and_a_reranker_scores_pairs(here):
    write(here / "classifier", two := classifier("bad", "good"))
    write(here / "reranker", one := classifier("match"))

    labelled = scored("classifier", "in.csv", "--text", "review")
    ranked = scored("reranker", "in.csv", "--text", "query", "--text", "review")

    margins = np.array([np.diff(alone(two["model.onnx"], text))[0] for text in TEXTS])
    logits = np.array([alone(one["model.onnx"], "w1 w2", text)[0] for text in TEXTS])
    assert [row["label"] == "good" for row in labelled] == [*(margins > 0)]
    assert_close([row["scores"]["good"] for row in labelled], 1 / (1 + np.exp(-margins)))
    assert_close([row["score"] for row in ranked], 1 / (1 + np.exp(-logits)))
    with pytest.raises(errors.InvalidRequest, match="--text twice"):
        predict("reranker", "in.csv", "--text", "review")
    with pytest.raises(errors.MissingInput, match="--text"):
        predict("classifier", "in.csv")


def test_a_text_that_is_empty_or_too_long_is_a_bad_row(here):
    write(here / "embedder", embedder())
    pd.DataFrame({"review": ["w1", None, text_of(99)]}).to_csv("in.csv", index=False)
    arguments = "embedder", "in.csv", "--text", "review", "--errors", "bad.jsonl"

    assert len(scored(*arguments)) == 1
    empty, long = json_lines("bad.jsonl")
    assert (empty["line"], empty["error"], long["line"]) == (3, "the text is empty", 4)
    assert "--truncate" in long["error"]
    assert len(scored(*arguments, "--truncate")) == 2
