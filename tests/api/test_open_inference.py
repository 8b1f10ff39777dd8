import json

import numpy as np
import pytest

from tests.support.graphs import floats
from tests.support.server import refusal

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
    assert zoo.get("/v2/health/ready").json() == {"live": True, "ready": True}
    assert "binary_tensor_data" in zoo.get("/v2").json()["extensions"]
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
    outputs = [{"name": "y", "parameters": {"classification": 2}}]

    reply = infer(zoo, "float", {"inputs": [{"name": "x", "data": [1]}], "outputs": outputs})

    assert "classification" in refusal(reply, 400, "invalid_request")["error"]
