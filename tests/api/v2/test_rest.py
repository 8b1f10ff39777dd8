import base64
import json

import numpy as np
import pytest

from tests.support.graphs import SLOW, floats, identity, scale
from tests.support.server import folder_of, output, refusal

LENGTH = "inference-header-content-length"


def binary(name, datatype, shape, size):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def infer(zoo, model, request, blocks=b""):
    head = json.dumps(request).encode()
    headers = {LENGTH: str(len(head))}
    return zoo.post(f"/v2/models/{model}/infer", content=head + blocks, headers=headers)


def split(reply):
    length = int(reply.headers[LENGTH])
    return json.loads(reply.content[:length]), reply.content[length:]


def test_health_and_metadata(zoo):
    assert zoo.get("/v2/health/live").json() == {"live": True}
    assert "broken" not in str(refusal(zoo.get("/v2/health/ready"), 503, "not_ready"))
    assert "binary_tensor_data" in zoo.get("/v2").json()["extensions"]
    assert zoo.get("/v2/").json() == zoo.get("/v2").json()
    assert zoo.get("/v2/models/digits/versions/1/ready").json() == {"name": "digits", "ready": True}
    refusal(zoo.get("/v2/models/broken/ready"), 503, "not_ready")
    refusal(zoo.get("/v2/models/digits/versions/2/ready"), 404, "not_found")
    assert zoo.get("/v2/models/digits").json() == {
        "name": "digits",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 64]}],
        "outputs": [{"name": "scores", "datatype": "FP32", "shape": [-1, 10]}],
    }


def test_json_inference_echoes_the_id_and_lets_unknown_keys_by(zoo):
    tensor = {"name": "x", "shape": [2, 1], "datatype": "INT32", "data": [1, 2]}

    reply = zoo.post(
        "/v2/models/int64/versions/1/infer",
        json={"id": "abc", "model_name": "int64", "inputs": [tensor], "outputs": []},
    )

    assert reply.json() == {
        "model_name": "int64",
        "model_version": "1",
        "id": "abc",
        "outputs": [{"name": "y", "datatype": "INT64", "shape": [2, 1], "data": [1, 2]}],
    }


@pytest.mark.parametrize(
    ("model", "datatype", "shape", "block"),
    [
        ("float", "FP32", [2, 3], floats(2, 3).tobytes()),
        ("float", "FP32", [0, 3], b""),
        ("float16", "FP16", [], np.float16(0.1).tobytes()),
        ("bfloat16", "BF16", [1], b"\xc0\x3f"),
        ("bool", "BOOL", [2], b"\x01\x00"),
        ("string", "BYTES", [2], b"\x02\0\0\0\xc3\xa9" + bytes(4)),
    ],
)
def test_binary_tensors_come_back_byte_for_byte(zoo, model, datatype, shape, block):
    request = {
        "inputs": [binary("x", datatype, shape, len(block))],
        "parameters": {"binary_data_output": True},
    }

    head, blocks = split(infer(zoo, model, request, block))

    assert (head["outputs"], blocks) == ([binary("y", datatype, shape, len(block))], block)


def test_json_and_binary_mix_in_both_directions(zoo):
    inputs = [{"name": "b", "data": [[1, 2]]}, binary("a", "FP64", [1, 2], 16)]
    outputs = [{"name": "file", "parameters": {"binary_data": True}}, {"name": "y"}]

    added = infer(zoo, "add", {"inputs": inputs}, np.float64([10, 20]).tobytes())
    head, blocks = split(
        infer(zoo, "two", {"inputs": [{"name": "x", "data": [-3]}], "outputs": outputs})
    )

    assert added.json()["outputs"][0]["data"] == [11, 22]
    assert (blocks, head["outputs"][1]["data"]) == (np.float32(3).tobytes(), [3])


def test_a_body_with_no_json_is_the_only_input(zoo):
    pixels = floats(2, 3, 32, 32).tobytes()

    head, blocks = split(zoo.post("/v2/models/image/infer", content=pixels, headers={LENGTH: "0"}))

    assert (head["outputs"][0]["shape"], blocks) == ([2, 3, 32, 32], pixels)


@pytest.mark.parametrize(
    ("model", "tensor", "blocks", "code"),
    [
        ("float", binary("x", "FP32", [2], 4), bytes(4), "shape_mismatch"),
        ("float", binary("x", "FP32", [2], 8), bytes(4), "shape_mismatch"),
        ("float", binary("x", "FP32", [1], 4), bytes(8), "invalid_request"),
        ("float", binary("x", "FP32", [1], -4), bytes(4), "invalid_request"),
        ("float", binary("x", "BYTES", [1], 4), bytes(4), "dtype_mismatch"),
        ("bool", binary("x", "BOOL", [1], 1), b"\x02", "invalid_value"),
        ("string", binary("x", "BYTES", [1], 5), b"\xff\xff\xff\xffa", "invalid_request"),
        ("string", binary("x", "BYTES", [1], 5), b"\x01\0\0\0\xff", "invalid_value"),
    ],
)
def test_bad_framing_is_refused(zoo, model, tensor, blocks, code):
    refusal(infer(zoo, model, {"inputs": [tensor]}, blocks), 400, code)


@pytest.mark.parametrize("length", ["-1", "abc", "999"])
def test_a_bad_length_header_is_refused(zoo, length):
    reply = zoo.post("/v2/models/float/infer", content="{}", headers={LENGTH: length})

    refusal(reply, 400, "invalid_request")


def test_a_parameter_that_would_change_the_answer_is_not_ignored(zoo):
    request = {"inputs": [{"name": "x", "data": [1]}], "parameters": {"sequence_id": 7}}

    assert "no state" in refusal(infer(zoo, "float", request), 400, "invalid_request")["error"]


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_a_large_binary_tensor_comes_back_whole(zoo, dtype):
    datatype, size = ("FP32", 4) if dtype == "float" else ("BF16", 2)
    block = np.arange(50_000 * size, dtype=np.uint8).tobytes()
    request = {
        "inputs": [binary("x", datatype, [500, 100], len(block))],
        "parameters": {"binary_data_output": True},
    }

    assert split(infer(zoo, dtype, request, block))[1] == block


@pytest.mark.parametrize(
    ("accepted", "used"), [("gzip", "gzip"), ("deflate", "deflate"), ("gzip, deflate", None)]
)
def test_a_reply_is_compressed_for_a_client_that_names_one_encoding(zoo, accepted, used):
    request = {"inputs": [{"name": "x", "data": list(range(1000))}]}

    reply = zoo.post("/v2/models/int64/infer", json=request, headers={"accept-encoding": accepted})

    assert reply.headers.get("content-encoding") == used
    assert reply.json()["outputs"][0]["data"] == list(range(1000))


def classes(zoo, model, inputs, count, output="y"):
    outputs = [{"name": output, "parameters": {"classification": count}}]
    return infer(zoo, model, {"inputs": inputs, "outputs": outputs})


@pytest.mark.parametrize(
    ("model", "data", "count", "shape", "expected"),
    [
        ("float", [1, "NaN", 2.5, 1], 9, [4], "2.500000:2 1.000000:0 1.000000:3 nan:1"),
        ("uint8", [0, 255, 7], 2, [2], "255:1 7:2"),
        ("int64", [-(2**63), -1], 1, [1], "-1:1"),
        ("bfloat16", [1, 3], 1, [1], "3.000000:1"),
        ("float", [], 3, [0], ""),
    ],
)
def test_classification_lists_the_best_first(zoo, model, data, count, shape, expected):
    [got] = classes(zoo, model, [{"name": "x", "data": data}], count).json()["outputs"]

    assert got == {"name": "y", "datatype": "BYTES", "shape": shape, "data": expected.split()}


def test_classification_ranks_each_row_alone(zoo):
    inputs = [{"name": "a", "data": [[1, 2, 3], [9, 8, 7]]}, {"name": "b", "data": [[0] * 3] * 2}]

    [got] = classes(zoo, "add", inputs, 1).json()["outputs"]

    assert (got["shape"], got["data"]) == ([2, 1], ["3.000000:2", "9.000000:0"])


def test_classification_uses_the_labels_in_the_model(zoo):
    info = zoo.info("forest")
    [port], [scores] = info["inputs"], [each for each in info["outputs"] if "labels" in each]
    inputs = [{"name": port["name"], "data": floats(1, port["shape"][1]).tolist()}]

    [best] = classes(zoo, "forest", inputs, 1, scores["name"]).json()["outputs"][0]["data"]

    _, index, label = best.split(":")
    assert label == str(scores["labels"][int(index)])


@pytest.mark.parametrize(("model", "data", "count"), [("string", ["a"], 1), ("float", [1], -1)])
def test_a_classification_that_makes_no_sense_is_refused(zoo, model, data, count):
    refusal(classes(zoo, model, [{"name": "x", "data": data}], count), 400, "invalid_request")


def test_the_configuration_has_bare_integers_and_leaves_out_the_batch_axis(zoo):
    config = zoo.get("/v2/models/digits/versions/1/config").json()

    assert (config["name"], config["max_batch_size"]) == ("digits", 64)
    assert [(i["name"], i["data_type"], i["dims"]) for i in config["input"]] == [
        ("x", "TYPE_FP32", [64])
    ]
    assert "sequence_batching" not in config


def test_every_model_has_a_configuration(zoo):
    for name in zoo.get("/v2/models").json()["models"]:
        assert zoo.get(f"/v2/models/{name}/config").json()["name"] == name


def test_the_index_says_why_a_model_is_unavailable(zoo):
    everything = {each["name"]: each for each in zoo.post("/v2/repository/index").json()}
    ready = zoo.post("/v2/repository/index", json={"ready": True}).json()

    assert everything["add"] == {"name": "add", "version": "1", "state": "READY"}
    assert everything["broken"]["state"] == "UNAVAILABLE"
    assert everything["broken"]["reason"] == zoo.info("broken")["reason"]
    assert {each["name"] for each in ready} == everything.keys() - {"broken"}


@pytest.mark.parametrize(
    "parameters",
    [{"confg": "{}"}, {"config": {}}, {"file:1/model.onnx": "%%%"}, {"file:1/model.onnx": 3}],
)
def test_a_load_with_bad_parameters_is_refused(zoo, parameters):
    reply = zoo.post("/v2/repository/models/new/load", json={"parameters": parameters})

    refusal(reply, 400, "invalid_request")


def test_load_and_unload_need_the_admin_key(serve, tmp_path):
    server = serve(folder_of(tmp_path, stats=SLOW), "--api-key=user", "--admin-key=admin")
    user, admin = ({"authorization": f"Bearer {key}"} for key in ("user", "admin"))
    upload = {"config": "{}", "file:1/model.onnx": base64.b64encode(scale(3)).decode()}

    def change(model, action, headers, **body):
        return server.post(f"/v2/repository/models/{model}/{action}", headers=headers, json=body)

    refusal(server.post("/v2/repository/index"), 401, "unauthorized")
    refusal(change("stats", "unload", user), 403, "forbidden")
    refusal(change("new", "load", user, parameters=upload), 403, "forbidden")
    assert change("stats", "unload", admin).status_code == 200
    assert server.post("/v2/repository/index", headers=user).json()[0]["reason"] == "unloaded"
    assert change("stats", "load", admin).status_code == 200
    assert change("new", "load", admin, parameters=upload).status_code == 200

    server.headers.update(user)
    assert output(server.predict("new", [[2]])) == [[6]]
    assert {"inputs", "model_stats"} <= server.get("/v2/models/stats").json().keys()
    late = {"inputs": [{"name": "steps", "data": 10**12}], "parameters": {"timeout": 50_000}}
    refusal(infer(server, "stats", late), 504, "deadline_exceeded")


def test_an_id_that_is_not_unicode_does_not_spoil_the_outputs(zoo):
    body = rb'{"id": "\ud800", "inputs": [{"name": "x", "data": [1.5]}]}'

    reply = zoo.post("/v2/models/float/infer", content=body).json()

    assert (reply["id"], reply["outputs"][0]["data"]) == ("\ud800", [1.5])


def test_labels_that_do_not_fit_an_output_of_free_width_are_not_given(serve, tmp_path):
    folder_of(tmp_path, free=identity(shape="[N, C]"))
    (tmp_path / "free.toml").write_text('labels = ["heading", "cat", "dog"]')
    server = serve(tmp_path)

    fitting, shifted = (
        classes(server, "free", [{"name": "x", "data": [row]}], 1) for row in ([1, 2, 3], [1, 2])
    )

    assert fitting.json()["outputs"][0]["data"] == ["3.000000:2:dog"]
    assert "3 labels, but 2 classes" in refusal(shifted, 400, "invalid_settings")["error"]
