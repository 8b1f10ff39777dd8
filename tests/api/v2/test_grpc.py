import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapeserve.api.v2.grpc.schema import INFERENCE
from tests.support.graphs import ADD, DIGITS, SLOW, floats, identity, oracle
from tests.support.rpc import Client, failure, first_output, infer_request
from tests.support.server import Server, eventually, folder_of

SERVING, NOT_SERVING = 1, 2
FOREVER = infer_request("slow", steps=np.array(10**12))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: identity(name, "[]") for name in ("float", "int64", "uint8", "bool", "string")}
    models |= {"digits": DIGITS.read_bytes(), "add": ADD, "slow": SLOW, "broken": b"no model"}
    folder = folder_of(tmp_path_factory.mktemp("grpc"), **models)
    with Server(folder, "--grpc-port=0", f"--max-body-bytes={8 << 20}") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with Client(server) as client:
        yield client


def typed(model, datatype, shape, **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return {"model_name": model, "inputs": [tensor]}


def test_the_answer_is_onnx_runtimes(client):
    x = floats(3, 64)

    response = client.call("ModelInfer", infer_request("digits", "mine", x=x))

    expected = oracle(DIGITS.read_bytes(), {"x": x})["scores"]
    np.testing.assert_allclose(first_output(response), expected, atol=1e-6)
    assert (response.model_name, response.model_version, response.id) == ("digits", "1", "mine")


@pytest.mark.parametrize(
    ("request_", "raw"),
    [
        (typed("float", "FP32", [2], fp32_contents=[1, 2]), np.float32([1, 2]).tobytes()),
        (typed("float", "FP64", [], fp64_contents=[0.5]), np.float32(0.5).tobytes()),
        (typed("float", "FP32", [0, 2]), b""),
        (typed("uint8", "UINT8", [1], uint_contents=[255]), b"\xff"),
        (typed("bool", "BOOL", [2], bool_contents=[True, False]), b"\1\0"),
        (typed("string", "BYTES", [1], bytes_contents=["é".encode()]), b"\2\0\0\0\xc3\xa9"),
    ],
)
def test_typed_contents_are_answered_raw(client, request_, raw):
    assert client.call("ModelInfer", request_).raw_output_contents == [raw]


ONE = infer_request("float", x=floats(1))


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        (b"\xff\xff", "INVALID_ARGUMENT", "invalid_request"),
        pytest.param(b"\xff" * 10**6, "INVALID_ARGUMENT", "invalid_request", id="noise"),
        pytest.param(b"\x2a\0" * 10**6, "RESOURCE_EXHAUSTED", "too_large", id="empty inputs"),
        (b"", "NOT_FOUND", "not_found"),
        (ONE | {"model_version": "2"}, "NOT_FOUND", "not_found"),
        (ONE | {"model_name": "broken"}, "UNAVAILABLE", "not_ready"),
        (ONE | {"model_name": "digits"}, "INVALID_ARGUMENT", "shape_mismatch"),
        (ONE | {"raw_input_contents": [b"abc"]}, "INVALID_ARGUMENT", "shape_mismatch"),
        (ONE | {"raw_input_contents": [bytes(4)] * 2}, "INVALID_ARGUMENT", "invalid_request"),
        (ONE | {"inputs": ONE["inputs"] * 2}, "INVALID_ARGUMENT", "invalid_request"),
        (ONE | {"outputs": [{"name": "é" * 9000}]}, "INVALID_ARGUMENT", "unknown_tensor"),
        (typed("float", "FP32", [-1], fp32_contents=[1]), "INVALID_ARGUMENT", "shape_mismatch"),
        (typed("float", "FP32", [2], fp32_contents=[1]), "INVALID_ARGUMENT", "shape_mismatch"),
        (typed("float", "FP32", [2**40]), "RESOURCE_EXHAUSTED", "too_large"),
        (typed("float", "FP32", [1], bytes_contents=[b"1"]), "INVALID_ARGUMENT", "invalid_value"),
        (typed("uint8", "UINT8", [1], uint_contents=[256]), "INVALID_ARGUMENT", "invalid_value"),
        (
            FOREVER | {"parameters": {"timeout": {"int64_param": 50_000}}},
            "DEADLINE_EXCEEDED",
            "deadline_exceeded",
        ),
    ],
)
def test_a_mistake_has_a_status_and_our_code(client, request_, status, code):
    name, error = failure(client.call, "ModelInfer", request_)

    assert (name, dict(error.trailing_metadata())["shapeserve-code"]) == (status, code)


def test_typed_contents_may_be_long(client):
    request = typed("string", "BYTES", [100_000], bytes_contents=[b"a"] * 100_000)

    assert client.call("ModelInfer", request).raw_output_contents == [b"\1\0\0\0a" * 100_000]


@pytest.mark.parametrize(
    ("model", "datatype", "field", "values"),
    [
        ("int64", "INT64", "int64_contents", np.arange(-(10**5), 10**5) ** 3),
        ("float", "FP64", "fp64_contents", np.arange(10**5, dtype=np.float32)),
        ("string", "BYTES", "bytes_contents", [b"a" * (n % 200) for n in range(10**4)]),
    ],
)
def test_long_contents_are_cut_between_their_elements(client, model, datatype, field, values):
    request = typed(model, datatype, [len(values)], **{field: list(values)})

    [raw] = client.call("ModelInfer", request).raw_output_contents

    is_text = isinstance(values, list)
    expected = [len(each).to_bytes(4, "little") + each for each in values] if is_text else [values]
    assert raw == b"".join(expected)


def test_a_long_reply_arrives_whole_in_a_call_and_in_a_stream(client):
    x = np.arange(3 << 20, dtype=np.uint8)
    request = infer_request("float", "long", x=x)

    [streamed] = client.stream([request])

    for response in client.call("ModelInfer", request), streamed.infer_response:
        assert response.id == "long"
        np.testing.assert_array_equal(first_output(response), x)
    assert streamed.infer_response.parameters["triton_final_response"].bool_param


@settings(max_examples=40)
@given(st.integers(0, 60), st.binary(min_size=1, max_size=3), st.booleans(), st.booleans())
def test_a_damaged_long_message_is_read_as_protobuf_reads_it(server, at, damage, at_end, is_raw):
    kind, x = INFERENCE["ModelInferRequest"], np.arange(10**5, dtype=np.int64) << 9
    fields = typed("int64", "INT64", [x.size], int64_contents=x)
    message = bytearray(
        kind(**infer_request("int64", x=x) if is_raw else fields).SerializeToString()
    )
    at = len(message) - at if at_end else at
    message[at : at + len(damage)] = damage

    with Client(server) as client:
        call = client.start("ModelInfer", bytes(message))
        assert call.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")
        if call.code().name == "OK":
            tidy = kind.FromString(bytes(message)).SerializeToString()
            assert call.result() == client.call("ModelInfer", tidy)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelReady"])
def test_only_tensors_may_be_long(client, method):
    name = {"model_name" if method == "ModelInfer" else "name": "a" * (5 << 20)}

    assert failure(client.call, method, name)[0] == "RESOURCE_EXHAUSTED"


def test_the_body_limit_replaces_grpcs_own(client):
    x = np.arange(6 << 20, dtype=np.uint8)

    assert np.array_equal(client.infer("uint8", x=x), x)
    assert failure(client.infer, "uint8", x=np.tile(x, 2))[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("outcome", ["deadline_exceeded", "abandoned"])
def test_a_run_stops_when_its_client_gives_up(server, client, outcome):
    before = server.metric("requests_total", model="slow", outcome=outcome)

    def is_stopped_and_counted():
        runs = server.metric("batch_size_count", model="slow")
        call = client.start("ModelInfer", FOREVER, timeout=60 if outcome == "abandoned" else 1)
        if outcome == "abandoned":
            eventually(lambda: server.metric("batch_size_count", model="slow") > runs)
            call.cancel()
        eventually(call.done)
        assert client.infer("slow", steps=np.array(3)) == 3
        return server.metric("requests_total", model="slow", outcome=outcome) > before

    # To a server that read the call late, the deadline looks like a cancellation.
    eventually(is_stopped_and_counted)


def test_a_stream_answers_in_order_and_outlives_a_mistake(client):
    requests = [infer_request("slow", "first", steps=np.array(50_000)), ONE | {"id": "second"}]
    requests += [infer_request("digits", "wrong", x=floats(1))]
    requests += [infer_request("add", a=floats(1, 2), b=np.float32([[i, i]])) for i in range(200)]

    responses = list(client.stream(requests))

    assert [each.infer_response.id for each in responses[:3]] == ["first", "second", "wrong"]
    assert "expected rank 2" in responses[2].error_message
    sums = [first_output(each.infer_response) for each in responses[3:]]
    np.testing.assert_array_equal(sums, [floats(1, 2) + i for i in range(200)])


def test_a_cancelled_stream_stops_its_runs(server, client):
    stream = client.stream([FOREVER] * 3)
    eventually(lambda: server.metric("queue_depth", model="slow") == 2)

    stream.cancel()

    assert client.infer("slow", steps=np.array(3)) == 3


def test_metadata_is_that_of_rest(server, client):
    metadata = client.call("ModelMetadata", {"name": "digits"})
    index = client.call("RepositoryIndex").models

    assert [(i.name, i.datatype, i.shape) for i in metadata.inputs] == [("x", "FP32", [-1, 64])]
    assert client.call("ModelConfig", {"name": "digits"}).config.input[0].dims == [64]
    assert client.call("ServerMetadata").extensions == server.get("/v2").json()["extensions"]
    assert [m.state for m in index] == [
        m["state"] for m in server.post("/v2/repository/index").json()
    ]
    assert len(client.call("ModelStatistics").model_stats) == len(index) - 1
    ready = [client.call("ModelReady", {"name": name}).ready for name in ("add", "broken", "none")]
    assert ready == [True, False, False]


def test_the_health_service_follows_a_model(client):
    assert client.health("Check").status == SERVING
    assert client.health("Check", "broken").status == NOT_SERVING
    assert failure(client.health, "Check", "none")[0] == "NOT_FOUND"

    watch = client.health("Watch", "bool")
    assert next(watch).status == SERVING
    client.call("RepositoryModelUnload", {"model_name": "bool"})
    assert next(watch).status == NOT_SERVING
    client.call("RepositoryModelLoad", {"repository_name": "bool"})  # as KServe writes it
    assert next(watch).status == SERVING


def test_with_no_keys_a_change_cannot_come_through_a_proxy(client):
    proxied = [("x-forwarded-for", "192.0.2.1")]

    status, _ = failure(client.call, "RepositoryModelUnload", {"model_name": "add"}, proxied)

    assert status == "PERMISSION_DENIED"
