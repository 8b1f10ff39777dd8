import json

import numpy as np
import pytest

from tests.support.text_models import (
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

pytestmark = pytest.mark.clients

QUERY, *TEXTS = (text_of(length) for length in (2, 3, 9, 1))


def test_each_client_gets_the_models_answers(serve, run_program, tmp_path):
    write(tmp_path / "embedder", embedder("Normalize"))
    write(tmp_path / "reranker", classifier("LABEL_0"))
    write(tmp_path / "mood", classifier("sad", "glad"))
    url = str(serve(tmp_path, "--api-key", "key").base_url).rstrip("/")
    right = unit(np.array([alone(transformer(), text).mean(0) for text in TEXTS]))
    scores = 1 / (1 + np.exp(-np.ravel([alone(transformer(logits(1)), QUERY, t) for t in TEXTS])))
    moods = np.exp(alone(transformer(logits(2)), QUERY))

    printed = run_program("text", "use_text_clients.py", url, QUERY, *TEXTS)

    vectors, ranks, labels, similarities = json.loads(printed)
    assert_close([*vectors.values()], [right] * 7)
    assert_close([*ranks.values()], [[(at, scores[at]) for at in np.argsort(-scores)]] * 3)
    assert_close([labels["sad"], labels["glad"]], moods / moods.sum())
    assert_close(similarities, right @ right[0])
