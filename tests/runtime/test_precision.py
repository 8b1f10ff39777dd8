"""Matrix products in int8."""

import numpy as np
import onnx
import pytest

from shapeserve import Context, InputSpec, errors
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import open_reader
from shapeserve.runtime.precision import in_int8, require_gain
from shapeserve.runtime.program import Program
from tests.support.graphs import dense, floats, graph, oracle, save_with_external_data
from tests.support.server import folder_of, output

WEIGHTS = {"first": floats(4, 64), "w": floats(64, 96, seed=1), "wt": floats(64, 96, seed=1).T}
PRODUCTS = {
    "MatMul": "y = MatMul(h, w)",
    "Gemm": "y = Gemm <transB = 1> (h, wt, bias)",
    "Transpose": "t = Transpose(wt) y = MatMul(h, t)",
    "shared": "a = MatMul(h, w) b = Gemm <transB = 1> (h, wt) y = Add(a, b)",
}
X = floats(16, 4)


def network(product, opset=21, rows="N"):
    text = f"(float[{rows}, 4] x) => (float[{rows}, 96] y) {{ h = MatMul(x, first) {product} }}"
    return graph(text, opset, bias=floats(96), **WEIGHTS)


def rough(source, samples=X):
    return in_int8(Program.load(ModelFile(open_reader(source), ()), Context(1)), [{"x": samples}])


def error(got, expected):
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("product", PRODUCTS)
def test_each_row_is_close_and_the_same_in_any_batch(product, opset):
    x = X * np.logspace(-3, 3, len(X), dtype=np.float32)[:, None]
    program = rough(model := network(PRODUCTS[product], opset))

    y = program.run({"x": x}, ["y"])["y"]

    assert 1e-4 < error(y, oracle(model, {"x": x})["y"]) < 0.04
    assert error(np.concatenate([program.run({"x": row[None]}, ["y"])["y"] for row in x]), y) < 1e-6


def test_a_nan_stays_in_its_row_and_a_zero_row_is_zero():
    x = np.float32([[1, 2, 3, 4], [0, 0, 0, 0]])
    program = rough(network("r = Sqrt(h) y = MatMul(r, w)"), x[1:])  # some of `h` is negative

    y = program.run({"x": x}, ["y"])["y"]

    assert (np.isnan(y[0]).all(), y[1].any()) == (True, False)


def test_external_data_and_weights_of_seven_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("shapeserve.runtime.precision.cpu_features", lambda: "avx2")
    save_with_external_data(model := network(PRODUCTS["Gemm"]), tmp_path / "m.onnx")

    y = rough(tmp_path / "m.onnx").run({"x": X}, ["y"])["y"]

    assert 1e-4 < error(y, oracle(model, {"x": X})["y"]) < 0.04


def test_a_resize_is_checked_in_float32():
    resized = rough(model := network(PRODUCTS["MatMul"], rows=1), X[:1]).resized(
        [InputSpec([-1, 4])]
    )

    y = resized.run({"x": X}, ["y"])["y"]

    assert (resized.int8, error(y[:1], oracle(model, {"x": X[:1]})["y"]) < 1e-5) == (None, True)


def test_the_callers_own_features_are_never_rounded():
    with pytest.raises(errors.InvalidSettings, match="past its first layer"):
        rough(dense(64, 64), floats(1, 64))


def test_it_is_refused_unless_it_is_faster():
    def slow(at):
        return {"y": np.ones(1) * (sum(range(100_000)) > 0)}

    with pytest.raises(errors.InvalidSettings, match="no faster"):
        require_gain([lambda at: {"y": np.ones(1)}, slow], 1, "ones", 0.1)


def test_a_served_model_reports_its_error_or_is_refused_for_it(serve, tmp_path):
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(8))
    text = f"(float[N, 4] x) => (float[N, 1024] h8) {{ h0 = MatMul(x, first) {layers} }}"
    deep = graph(text, first=floats(4, 1024), w=floats(1024, 1024) / 32)
    folder_of(tmp_path, deep=deep, strict=deep)
    (tmp_path / "deep.toml").write_text('precision = "int8"')
    (tmp_path / "strict.toml").write_text('precision = "int8"\nprecision_tolerance = 0.001')
    server = serve(tmp_path)

    assert "the tolerance is 0.001" in server.info("strict")["reason"]
    info = server.resize("deep", {"x": [16, 4]}).json()
    if "no faster" in info.get("error", ""):
        pytest.skip("int8 is no faster on this CPU")
    measured = error(output(server.predict("deep", X.tolist()), "h8"), oracle(deep, {"x": X})["h8"])

    assert (info["batching"]["enabled"], info["precision"]["measured_on"]) == (
        True,
        "made-up inputs",
    )
    assert 0.5 < measured / info["precision"]["error"] < 2
    exported = onnx.load_from_string(server.post("/models/deep/export").content)
    assert {node.op_type for node in exported.graph.node} == {"MatMul"}
