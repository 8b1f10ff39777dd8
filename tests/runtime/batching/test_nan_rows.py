"""Some kernels keep or skip a NaN by the tensor's shape, so a row with one must run alone."""

import numpy as np
import onnx
import pytest

from tests.support.crowd import at_once
from tests.support.graphs import floats, graph, oracle
from tests.support.server import Server, folder_of


def rows(body, **weights):
    return graph(f"(float[N, 17, 33] x) => (float[] y) {{ {body} }}", one=[1], **weights)


def in_a_function():
    model = onnx.load_from_string(rows("y = local.Top(x, one)"))
    text = '<domain: "local", opset_import: ["": 21]> Top (a, b) => (c) { c = ReduceMax(a, b) }'
    model.functions.append(onnx.parser.parse_function(text))
    model.opset_import.add(domain="local", version=1)
    return model.SerializeToString()


# Each model, and the values that give its operator a NaN.
ODD = [np.nan, np.inf, -np.inf]
CASES = {
    "max": (rows("y = ReduceMax(x, one)"), ODD),
    "min": (rows("y = ReduceMin(x, one)"), ODD),
    "made_inside": (rows("r = Log(x) y = ReduceMax(r, one)"), [-1]),
    "overflow": (
        rows("m = MatMul(x, w) n = MatMul(m, w) y = ReduceMax(n, one)", w=floats(33, 33)),
        [3e38],
    ),
    "in_a_function": (in_a_function(), ODD),
    "in_a_branch": (
        rows(
            """y = If(yes) <then_branch = a () => (float[] p) { p = ReduceMax(x, one) },
                else_branch = b () => (float[] q) { q = ReduceSum(x, one) }>""",
            yes=True,
        ),
        ODD,
    ),
    "masked": (
        rows("m = Add(x, mask) y = ReduceMax(m, one)", mask=np.float32([[0]] * 16 + [[-np.inf]])),
        ODD,
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: model for name, (model, _) in CASES.items()}
    with Server(folder_of(tmp_path_factory.mktemp("nan"), **models)) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_a_row_with_nan_gets_what_it_gets_alone_and_others_are_still_merged(server, name):
    (model, values), rng = CASES[name], np.random.default_rng(0)
    plain = np.abs(floats(12, 1, 17, 33))
    odd = np.where(
        rng.random(plain.shape) < 0.3, rng.choice(np.float32(values), plain.shape), plain
    )

    _, runs = at_once(server, name, [{"x": x} for x in plain])
    replies, _ = at_once(server, name, [{"x": x} for x in odd])

    assert runs < len(plain)
    for x, reply in zip(odd, replies, strict=True):
        assert list(reply["outputs"]) == ["y"]
        got = np.array(reply["outputs"]["y"]["data"], object).astype(np.float32)
        np.testing.assert_allclose(got, oracle(model, {"x": x})["y"], rtol=1e-4, atol=1e-3)
