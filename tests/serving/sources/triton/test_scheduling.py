"""Triton's `ensemble_scheduling` and `sequence_batching`."""

import numpy as np
import pytest

from tests.support import rpc
from tests.support.graphs import dense, floats, oracle
from tests.support.pipelines import COUNTER
from tests.support.server import Server, output, refusal
from tests.support.triton import (
    CONTROLLED,
    CONTROLS,
    ENSEMBLE,
    IMPLICIT_STATE,
    model_folder,
    scheduled_repository,
)

LABELS = {"labels.txt": "a\nb\nc"}
BAD = {
    "type": (ENSEMBLE.replace("TYPE_FP32", "TYPE_FP16", 1), LABELS, "has data_type TYPE_FP16"),
    "dims": (ENSEMBLE.replace("[4]", "[5]"), LABELS, "is [-1, 5] with the batch axis"),
    "unlisted": (
        ENSEMBLE.replace('name: "RAW"', 'name: "R"'),
        LABELS,
        "no step takes the input 'R'",
    ),
    "no-file": (IMPLICIT_STATE, {"1/model.onnx": COUNTER}, "no initial state file 'hundred'"),
    "short-file": (
        IMPLICIT_STATE,
        {"1/model.onnx": COUNTER, "initial_state/hundred": b"abc"},
        "takes 4 bytes, got 3",
    ),
    "outside": (
        IMPLICIT_STATE.replace('"hundred"', '"../../sum/config.pbtxt"'),
        {"1/model.onnx": COUNTER},
        "outside the model's folder",
    ),
    "one-value": (CONTROLS.replace("[5, 7]", "[5]"), {"1/model.onnx": CONTROLLED}, "one for true"),
    "no-control": (CONTROLS.replace('"END"', '"FIN"'), {"1/model.onnx": CONTROLLED}, "input 'FIN'"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = scheduled_repository(tmp_path_factory.mktemp("repository"))
    for id, (config, files, _) in BAD.items():
        model_folder(root / id, config, files)
    with Server(root, "--grpc-port", 0, "--workers", 2) as server:
        yield server


def infer(server, model, x, **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [x]}
    body = {"inputs": [tensor], "parameters": {f"sequence_{k}": v for k, v in parameters.items()}}
    return server.post(f"/v2/models/{model}/infer", json=body)


def data(reply):
    assert reply.status_code == 200, reply.text
    return {tensor["name"]: tensor["data"] for tensor in reply.json()["outputs"]}


def test_an_ensemble_runs_the_versions_that_it_names(server):
    x = floats(2, 4)

    reply = server.predict("ensemble", {"RAW": x.tolist()})

    np.testing.assert_allclose(output(reply, "SCORES"), oracle(dense(), {"x": 2 * x})["y"], 1e-5)
    assert reply.json()["version"] == "3"
    assert server.info("ensemble")["outputs"][0]["labels"] == ["a", "b", "c"]
    refusal(server.predict("ensemble", floats(9, 4).tolist()), 400, "shape_mismatch")


def test_the_configurations_say_how_each_is_scheduled(server):
    ensemble, stateful = (
        server.get(f"/v2/models/{id}/config").json() for id in ("ensemble", "sum")
    )

    assert (ensemble["platform"], ensemble["max_batch_size"]) == ("ensemble", 8)
    assert [step["model_name"] for step in ensemble["ensemble_scheduling"]["step"]] == [
        "scale",
        "head",
    ]
    assert stateful["sequence_batching"]["max_sequence_idle_microseconds"] == 60_000_000
    assert "dynamic_batching" not in stateful
    assert [tensor["name"] for tensor in stateful["input"] + stateful["output"]] == ["x", "total"]


def test_loading_an_ensemble_loads_its_models(server):
    for id in "ensemble", "head":
        server.post(f"/v2/repository/models/{id}/unload")

    assert server.post("/v2/repository/models/ensemble/load").status_code == 200

    assert server.predict("ensemble", floats(1, 4).tolist()).status_code == 200


@pytest.mark.parametrize(("model", "factor"), [("sum", 1), ("over_state", 3)])
def test_implicit_state_starts_from_its_file(server, model, factor):
    assert data(infer(server, model, 1, id="a", start=True)) == {"total": [100 + factor]}
    assert data(infer(server, model, 2, id="a", end=True)) == {"total": [100 + 3 * factor]}
    refusal(infer(server, model, 1, id="a"), 404, "not_found")
    assert "keeps state" in refusal(infer(server, model, 1, id=0), 400, "invalid_request")["error"]


def test_control_inputs_tell_the_model_about_its_sequence(server):
    steps = {"start": True}, {}, {"end": True}

    answers = [data(infer(server, "controlled", 1, id=42, **flags)) for flags in steps]

    assert [each["told"] for each in answers] == [[1, 5, 1, 42], [0, 5, 1, 42], [0, 7, 1, 42]]
    assert [each["next"] for each in answers] == [[1], [11], [111]]
    assert "as a number" in infer(server, "controlled", 1, id="a", start=True).json()["error"]


def test_steps_sent_ahead_on_a_grpc_stream_run_in_order_whatever_their_size(server):
    def step(id, digit):
        x = np.full((1, 2_000_000 if digit % 2 else 1), digit, np.float32)
        parameters = {"sequence_id": {"int64_param": id}}
        return rpc.infer_request("controlled", x=x) | {"parameters": parameters}

    ids = range(1, 5)
    for id in ids:  # on new connections, so that either worker may have it
        headers = {"connection": "close"}
        body = {"inputs": [[0]], "sequence": {"id": id, "start": True}}
        assert server.post("/models/controlled/predict", json=body, headers=headers).is_success
    with rpc.Client(server) as client:
        replies = list(client.stream(step(id, digit) for digit in range(1, 5) for id in ids))

    assert [reply.error_message for reply in replies] == [""] * 16
    last = [reply.infer_response.raw_output_contents[1] for reply in replies[-4:]]
    assert [np.frombuffer(each, np.float32).item() for each in last] == [1234] * 4


@pytest.mark.parametrize("id", BAD)
def test_a_configuration_that_does_not_fit_fails_at_load(server, id):
    assert BAD[id][2] in server.info(id)["reason"]
