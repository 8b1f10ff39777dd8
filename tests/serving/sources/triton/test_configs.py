"""config.pbtxt: what is honoured, ignored and refused."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest

from tests.support.graphs import (
    FOREVER,
    SLOW,
    dense,
    floats,
    graph,
    oracle,
    save_with_external_data,
    scale,
)
from tests.support.server import eventually, output, refusal
from tests.support.triton import model_folder, settled

THREE_VERSIONS = {f"{n}/model.onnx": scale(n) for n in (1, 2, 3)}
TENSORS = """
    input [{ name: "x" data_type: TYPE_FP32 dims: [ 4 ] }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [ 3 ] }]
"""
EVERY_SPELLING = """
    # größer
    platform: 'onnxruntime_' "onnx"; backend: "onnxruntime", max_batch_size : 0x8
    input: < name: "x", data_type: 11, format: FORMAT_NONE dims: 4 optional: False >
    output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
    version_policy: { all: {} }
    instance_group [ { count: 1 kind: KIND_GPU gpus: [ 0, 1 ]
        rate_limiter { resources [ { name: "R" global: True count: 2 } ] } } ]
    dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100
        priority_queue_policy { key: 1 value: { timeout_action: DELAY } } }
    optimization { graph : { level : 1 } cuda { graphs: true graph_spec [ { batch_size: 1
        input { key: "x" value: { dim: [ 4 ] } } } ] }
        execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt"
            parameters { key: "precision_mode" value: "FP16" } } ] } }
    model_warmup [ { name: "w" batch_size: 1
        inputs: { key: "x" value: { data_type: TYPE_FP32 dims: 4 zero_data: true } } } ]
    parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
    parameters: [ { key: "execution_mode", value { string_value: "1" } } ]
    response_cache { enable: true }
    model_transaction_policy { decoupled: false }
    batch_input [ ]
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_in_every_spelling_loads_and_says_what_is_ignored(add, server, encoding):
    info = add(EVERY_SPELLING.replace("\n", "\r\n").encode(encoding), dense())
    x = floats(8, 4)

    ignored, gpu = info["notices"]
    for setting in ("optimization", "model_warmup", "response_cache", "'execution_mode'", "gpus"):
        assert setting in ignored
    assert "intra_op" not in ignored
    assert "KIND_GPU" in gpu
    assert any("WARNING" in line.upper() and ignored in line for line in server.log.splitlines())
    assert info["batching"]["enabled"]
    reply = server.predict(info["id"], x.tolist())
    np.testing.assert_allclose(output(reply), oracle(dense(), {"x": x})["y"], rtol=1e-5)


def test_requests_must_fit_both_the_config_and_the_graph(add, server):
    model = graph("(float[N, H, 2] x) => (float[N, H, 2] y) { y = Neg(x) }")
    info = add('max_batch_size: 2 input { name: "x" dims: [3, -1] }', model)

    assert [info[side][0]["shape"] for side in ("inputs", "outputs")] == [[-1, 3, 2]] * 2
    assert server.predict(info["id"], floats(2, 3, 2).tolist()).is_success
    for shape, axis in ((3, 3, 2), 0), ((1, 4, 2), 1), ((1, 3, 3), 2):
        reply = server.predict(info["id"], floats(*shape).tolist())
        assert refusal(reply, 400, "shape_mismatch")["axis"] == axis


def test_output_dims_say_what_the_graph_leaves_open(add):
    model = graph("(float[N] x) => (int64[A, B] y) { y = NonZero(x) }")

    assert add('output { name: "y" dims: [1, 5] }', model)["outputs"][0]["shape"] == [1, 5]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("\n\nmax_bach_size: 8", "line 3: unknown field 'max_bach_size'; did you mean 'max_batch"),
        ("input {\n dim: 4 }", "line 2: unknown field 'dim'; did you mean 'dims'?"),
        ("input { data_type: FP32 }", "line 1: Enum type"),
        ("input [ {", "config.pbtxt"),
        ('input { name: "x" data_type: 99 }', "99 is not a data_type"),
        ('input { name: "x" data_type: TYPE_FP16 }', "TYPE_FP16, but the model has TYPE_FP32"),
        ('output { name: "y" data_type: TYPE_INT64 }', "output 'y' has data_type TYPE_INT64"),
        ('input { name: "X" }', "no input 'X'; did you mean 'x'?"),
        ('output { name: "z" }', "no output 'z'"),
        ('input { name: "x" } input { name: "x" }', "listed 2 times"),
        ('input { name: "x" dims: [-1, 5] }', "is [-1, 5], but the model has [N, 4]"),
        ('input { name: "x" dims: [0] }', "each positive or -1"),
        (TENSORS, "dims leave out the batch axis if"),
        ('max_batch_size: 1 output { name: "y" dims: 9 }', "output 'y' is [-1, 9] with the batch"),
        ("max_batch_size: -1", "cannot be negative"),
        ('input { name: "x" dims: 4 reshape { shape: [3] } }', "do not hold the same elements"),
        ('input { name: "x" dims: 6 reshape { shape: [2, 3] } }', "the model has [N, 4]"),
        ('default_model_filename: "../1/model.onnx"', "outside the model's folder"),
        ('default_model_filename: "other.onnx"', "no numbered folder holds 'other.onnx'"),
        ('output { name: "y" label_filename: "../../labels" }', "outside the model's folder"),
        ('output { name: "y" label_filename: "/labels" }', "outside the model's folder"),
        ('output { name: "y" label_filename: "no.txt" }', "there is no file 'no.txt'"),
        ("version_policy { specific { versions: 7 } }", "names none of the versions [1]"),
        ('parameters { key: "intra_op_thread_count" value { string_value: "x" } }', "got 'x'"),
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
        ('batch_input { target_name: "n" }', "batch_input"),
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('model_operations { op_library_filename: "ops.so" }', "op_library_filename"),
        ('model_repository_agents { agents { name: "checksum" } }', "model_repository_agents"),
    ],
)
def test_a_config_that_cannot_be_honoured_fails_its_model_by_name(add, root, config, message):
    info = add(config, dense())

    assert info["state"] == "failed"
    assert message in info["reason"]
    assert str(root) not in info["reason"]


def test_models_of_other_backends_fail_and_the_rest_serve(serve, tmp_path):
    ensemble = 'platform: "ensemble" ensemble_scheduling { step { model_name: "good" } }'
    model_folder(tmp_path / "pipeline", ensemble, {})
    model_folder(tmp_path / "script", 'backend: "python"', {"1/model.py": ""})
    model_folder(tmp_path / "plan", 'platform: "tensorrt_plan"', {"1/model.plan": ""})
    model_folder(tmp_path / "good", 'name: "other"', {"1/model.onnx": scale(2)})
    server = serve(tmp_path)

    for id, why in {
        "pipeline": "needs an output",
        "script": "'python'",
        "plan": "tensorrt",
    }.items():
        assert why in refusal(server.predict(id, [[1]]), 503, "not_ready")["error"]
    assert "'other' is ignored" in server.info("good")["notices"][0]
    assert output(server.post("/predict", json={"inputs": [[1]]})) == 2
    assert server.get("/health/ready").is_success
    assert server.delete("/models/script").json()["state"] == "unloaded"


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", "3"),
        ("version_policy { latest { num_versions: 2 } }", "23"),
        ("version_policy { all { } }", "123"),
        ("version_policy { specific { versions: [ 2, 1, 8 ] } }", "12"),
    ],
)
def test_the_version_policy_chooses_the_versions(add, server, policy, versions):
    id = add(policy, files=THREE_VERSIONS)["id"]

    replies = {v: server.predict(id, [[1]], version=v) for v in "123"}

    assert [v for v, reply in replies.items() if reply.status_code != 404] == list(versions)
    assert [output(replies[v]) for v in versions] == list(map(int, versions))
    assert output(server.predict(id, [[1]])) == int(versions[-1])
    assert server.upload(id, scale(9)).json()["version"] == "4"


@pytest.mark.parametrize("name", ["model.onnx", "net"])
def test_a_model_may_be_a_folder_with_external_data(add, server, tmp_path, name):
    model, x = dense(40, 30), floats(1, 40)
    save_with_external_data(model, tmp_path / "model.onnx")
    files = {f"1/{name}/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    config = 'default_model_filename: "net"' if name == "net" else None

    reply = server.predict(add(config, files=files)["id"], x.tolist())

    np.testing.assert_allclose(output(reply), oracle(model, {"x": x})["y"], rtol=1e-5)


def test_a_models_own_folder_can_be_served_under_another_name(serve, tmp_path):
    files = {"1/model.onnx": scale(1), "1/best.onnx": scale(2)}
    folder = model_folder(tmp_path / "m", 'default_model_filename: "best.onnx"', files)

    assert output(serve(folder, "--name=best").predict("best", [[1]])) == 2


def test_batching_needs_both_the_config_and_the_verdict(add):
    mixing = graph("(float[N, 4] x) => (float[N, 4] y) { y = Softmax <axis = 0> (x) }")
    unbatched = TENSORS.replace("[ 4", "[ -1, 4").replace("[ 3", "[ -1, 3")

    assert "Softmax" in add("max_batch_size: 8 dynamic_batching {}", mixing)["batching"]["reason"]
    assert add(unbatched, dense())["batching"] == {
        "enabled": False,
        "reason": "max_batch_size is 0 in config.pbtxt",
    }
    # Triton completes a config that leaves tensors out, and then batches.
    assert add('input { name: "x" dims: 4 }', dense())["batching"]["enabled"]


def test_instances_run_at_once_and_the_queue_has_the_configs_limit(add, server):
    queue = "dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    id = add(f"instance_group {{ count: 2 kind: KIND_CPU }} {queue}", SLOW)["id"]

    with ExitStack() as callers:

        def call_forever(until):
            before = server.metric(until, model=id)
            caller = callers.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            caller.request("POST", f"/models/{id}/predict", json.dumps(FOREVER))
            eventually(lambda: server.metric(until, model=id) > before)

        call_forever(until="batch_size_count")
        assert output(server.predict(id, {"steps": 3}), "total") == 3
        for until in "batch_size_count", "queue_depth", "queue_depth":
            call_forever(until)
        refusal(server.predict(id, {"steps": 3}), 503, "overloaded")


def test_edits_are_picked_up_and_a_bad_one_leaves_the_model_serving(add, server, root):
    labelled = 'output { name: "y" label_filename: "labels.txt" }'
    id = add(labelled, dense(), {"labels.txt": "cat\r\n\r\n狗\r\n"})["id"]
    assert server.info(id)["outputs"][0]["labels"] == ["cat", "", "狗"]

    (root / id / "labels.txt").write_text("a\nb\nc")
    eventually(lambda: server.info(id)["outputs"][0]["labels"] == ["a", "b", "c"])

    server.resize(id, {"x": [5, 4]})
    (root / id / "config.pbtxt").write_text("max_batch_size: 2")
    eventually(lambda: server.info(id)["inputs"][0].get("shape_range") == [[0, 2]])
    assert "resize of version 1 is set aside" in server.info(id)["notices"][0]

    (root / id / "config.pbtxt").write_text("batch_input {}")
    assert "batch_input" in eventually(lambda: server.info(id).get("reason"))
    assert server.predict(id, floats(2, 4).tolist()).is_success


def test_the_settings_file_wins_key_by_key(server, root):
    config = f"max_batch_size: 2 {TENSORS}".replace("[ 3 ]", '[ 3 ] label_filename: "l"')
    settings = 'labels = ["a", "b", "c", "d"]\n[inputs.x]\nshape_range = [[1, 9]]'
    files = {"1/model.onnx": scale(1), "l": "d\ne\nf", "both.toml": settings}
    model_folder(root / "both", config, files)

    info = settled(server, "both")

    assert (info["inputs"][0]["shape"], info["inputs"][0]["shape_range"]) == ([-1, 4], [[1, 9]])
    assert info["outputs"][0]["labels"] == ["a", "b", "c", "d"]
