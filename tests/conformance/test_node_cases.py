"""Every operator case of ONNX's that plain ONNX Runtime passes gets its answer from the server."""

import json
import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.support.graphs import ROOT
from tests.support.node_cases import difference, generated_node_cases, runnable_node_cases

pytestmark = pytest.mark.conformance
HEADER_LENGTH = "Inference-Header-Content-Length"
PUBLISHED = (ROOT / "docs/conformance.md").read_text()
# The order of the engine's sums depends on where in memory an input starts.
ROUNDING = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
DATATYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{u}INT{b}": np.dtype(f"{u.lower()}int{b}") for u in ("", "U") for b in (8, 16, 32, 64)},
}


def to_json(value):
    if isinstance(value, list):
        return [to_json(item) for item in value]
    return None if value is None else {"shape": value.shape, "data": value.ravel().tolist()}


def from_json(value):
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if value is None:
        return None
    array = np.array(value["data"], object if value["dtype"] == "string" else value["dtype"])
    return array if array.size else array.reshape(value["shape"])


def to_block(array):
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, array.flat))


def from_block(block, dtype):
    if dtype.kind != "O":
        return np.frombuffer(block, dtype)
    texts = []
    while block:
        end = 4 + int.from_bytes(block[:4], "little")
        texts.append(block[4:end].decode())
        block = block[end:]
    return np.array(texts, object)


def native_json(server, case):
    # Not httpx's encoder, which refuses NaN.
    body = json.dumps({"inputs": {name: to_json(value) for name, value in case.feeds.items()}})
    reply = server.post("/models/case/predict", content=body)
    assert reply.status_code == 200, reply.text
    return {name: from_json(value) for name, value in reply.json()["outputs"].items()}


def v2_binary(server, case):
    names = {dtype: name for name, dtype in DATATYPES.items()}
    blocks = [to_block(array) for array in case.feeds.values()]
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": names[array.dtype],
            "parameters": {"binary_data_size": len(block)},
        }
        for (name, array), block in zip(case.feeds.items(), blocks, strict=True)
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    reply = server.post(
        "/v2/models/case/infer",
        content=b"".join([head, *blocks]),
        headers={HEADER_LENGTH: str(len(head))},
    )
    assert reply.status_code == 200, reply.text
    results, end = {}, int(reply.headers[HEADER_LENGTH])
    for output in json.loads(reply.content[:end])["outputs"]:
        start, end = end, end + output["parameters"]["binary_data_size"]
        array = from_block(reply.content[start:end], DATATYPES[output["datatype"]])
        results[output["name"]] = array.reshape(output["shape"])
    return results


def fits_v2(case):
    return case.takes_tensors and case.gives_tensors


def check(server, case):
    uploaded = server.upload("case", case.model, force=True)
    assert uploaded.status_code == 200, uploaded.text
    for route in [native_json, v2_binary] if fits_v2(case) else [native_json]:
        results = route(server, case)
        assert list(results) == list(case.results), route.__name__
        for name, expected in case.results.items():
            rounding = ROUNDING.get(str(getattr(expected, "dtype", "")), 0)
            fault = difference(results[name], expected, rounding, rounding)
            assert fault is None, f"{route.__name__}, output {name!r}"


@pytest.fixture(scope="module")
def cases():
    return [case for case in runnable_node_cases() if case.passes]


def published(label):
    return int(re.search(rf"\| {label}.*\| ([\d,]+) \|", PUBLISHED)[1].replace(",", ""))


def test_the_cases_are_as_many_as_published(cases):
    """Other releases, and other processors, add some cases and lose some; but not a tenth."""
    counts = {
        "Generated": len(generated_node_cases()),
        "Plain ONNX Runtime passes": len(cases),
        "Through the native route": len(cases),
        "Through the v2 route": sum(map(fits_v2, cases)),
    }
    print(f"onnx {onnx.__version__}, onnxruntime {ort.__version__}: {counts}")

    assert {label: n for label, n in counts.items() if n < 0.9 * published(label)} == {}
    graphs = [onnx.load_from_string(case.model).graph for case in cases if not fits_v2(case)]
    for side in ("input", "output"):
        kinds = {v.type.WhichOneof("value") for graph in graphs for v in getattr(graph, side)}
        assert kinds >= {"sequence_type", "optional_type"}


def test_every_case_gets_the_engines_own_answer(cases, serve, tmp_path):
    server, faults = serve(tmp_path, "--keep-versions=1"), {}

    for case in cases:
        try:
            check(server, case)
        except AssertionError as fault:
            faults[case.name] = str(fault)[:400]

    assert cases
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
