from pathlib import Path

import numpy as np
import onnx
import pytest

from shapeserve import Model, errors
from tests.support.crowd import at_once, together
from tests.support.graphs import oracle, plain_session
from tests.support.manual import example
from tests.support.server import eventually, output, refusal

pytestmark = pytest.mark.real
HIDDEN = "last_hidden_state"


def tokens(rows, length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def lists(feeds):
    return {name: array.tolist() for name, array in feeds.items()}


def test_it_is_served_from_the_cache_batched_and_right(serve, minilm, tmp_path):
    server = serve(minilm, "--name=minilm", "--state-dir", tmp_path)
    feeds = tokens(24, 16)
    expected = oracle(minilm, feeds)[HIDDEN]

    def some_shared_a_run():
        replies = together(
            lambda row: server.predict("minilm", lists({n: a[[row]] for n, a in feeds.items()})),
            range(24),
        )
        answers = np.concatenate([output(reply, HIDDEN) for reply in replies])
        np.testing.assert_allclose(answers, expected, atol=1e-4)
        return server.metric("batch_size_count") < server.metric("batch_size_sum")

    eventually(some_shared_a_run, 120)  # runs that are slowed past 50 ms are not merged
    short_mask = tokens(2, 8) | {"attention_mask": np.ones((2, 1), int)}
    refusal(server.predict("minilm", lists(short_mask)), 400, "shape_mismatch")
    resized = server.resize("minilm", {"input_ids": [2, -1]}).json()
    assert resized["outputs"][0]["shape"] == [2, -1, 384]


def test_it_is_padded_with_the_manuals_settings(serve, minilm, tmp_path):
    (tmp_path / "minilm.onnx").symlink_to(minilm)
    (tmp_path / "minilm.toml").write_text(example("docs/settings.md", "[inputs]"))
    server = serve(tmp_path)
    requests = [tokens(1, length, seed=length) for length in range(9, 33)]

    def replies_from_shared_runs():
        replies, runs = at_once(server, "minilm", requests)
        return runs < len(requests) and replies

    assert server.info("minilm")["padding"]["enabled"]
    replies = eventually(replies_from_shared_runs, 120)
    session = plain_session(minilm)
    for feeds, reply in zip(requests, replies, strict=True):
        [expected] = session.run(None, feeds)
        np.testing.assert_allclose(reply["outputs"][HIDDEN]["data"], expected, atol=1e-4)


def test_its_dynamically_quantised_twin_is_not_batched(serve, minilm_quantised):
    batching = serve(minilm_quantised).info("model_quantized")["batching"]

    assert not batching["enabled"]
    assert "DynamicQuantizeLinear" in batching["reason"]


def test_shapes_are_predicted_up_to_its_longest_input(minilm):
    model = Model().build(minilm)

    for shape in ([1, 1], [3, 17], [2, 512]):
        assert model.infer_shapes({"input_ids": shape})[HIDDEN].shape == (*shape, 384)
    with pytest.raises(errors.ShapeMismatch, match="node '/embeddings/"):
        model.infer_shapes({"input_ids": [1, 600]})


def test_int8_weights_are_small_and_faithful(minilm, tmp_path):
    feeds = tokens(4, 32)

    Model().build(minilm).export(path := tmp_path / "small.onnx", quantization_type=1)

    onnx.checker.check_model(path)
    full, small = (oracle(file, feeds)[HIDDEN].mean(axis=1) for file in (minilm, path))
    cosine = (full * small).sum(1) / np.linalg.norm(full, axis=1) / np.linalg.norm(small, axis=1)
    print(path.stat().st_size / Path(minilm).stat().st_size, cosine)
    assert path.stat().st_size < 0.3 * Path(minilm).stat().st_size
    assert cosine.min() > 0.999
