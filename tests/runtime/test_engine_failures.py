"""What would crash the engine is an error, and each error is blamed on the right party."""

import numpy as np
import pytest
from onnx import parser

from shapeserve import Model, errors
from shapeserve.engine.messages import run_failure
from tests.support.graphs import graph, oracle

IN_A_FUNCTION = """<ir_version: 9, opset_import: ["": 18, "own": 1]>
    g (T[N] a, T[N] b) => (T[N] y) { y = own.Ratio(a, b) }
    <domain: "own", opset_import: ["": 18]> Ratio (p, q) => (r) { r = Div(p, q) }"""
DIVISIONS = {
    "plain": "(T[N] a, T[N] b) => (T[N] y) { y = Div(a, b) }",
    "computed": "(T[N] a, T[N] b) => (T[N] y) { m = Neg(b) n = Neg(m) q = Div(a, n) y = Abs(q) }",
    "constant": "(T[N] a, T[N] b) => (T[N] y) <T k = {-1}> { q = Div(a, k) y = Add(q, b) }",
    "branch": """(T[N] a, T[N] b) => (T[N] y) {
        size = Size(a)  go = Cast <to = 9> (size)
        y = If(go) <
            then_branch = yes () => (T[N] q) { q = Div(a, b) },
            else_branch = no () => (T[N] same) { same = Identity(a) }>
    }""",
    "function": IN_A_FUNCTION,
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("text", DIVISIONS.values(), ids=DIVISIONS)
def test_the_least_integer_divided_by_minus_one_is_an_error(text, dtype):
    text, least = text.replace("T[", f"{dtype}[").replace("<T", f"<{dtype}"), np.iinfo(dtype).min
    source = parser.parse_model(text).SerializeToString() if text[0] == "<" else graph(text)
    model = Model().build(source)
    fine = {"a": np.array([least + 1, -7, 7], dtype), "b": np.array([-1, 2, -2], dtype)}

    with pytest.raises(errors.InferenceFailed, match="least integer by -1") as raised:
        model.run({"a": np.array([4, least], dtype), "b": np.array([2, -1], dtype)})

    assert raised.value.status == 400
    np.testing.assert_array_equal(model.run(fine)["y"], oracle(source, fine)["y"])


@pytest.mark.parametrize(
    "text",
    [
        """<ir_version: 9, opset_import: ["": 18]> g (float[N] a, float[N] b) => (float[N] y) {
            c = com.microsoft.Gelu(a)  y = Div(c, b)
        }""",
        """<ir_version: 9, opset_import: ["": 18, "own": 1]>
            g (float[N] a, float[N] b) => (float[N] y) { y = own.F(a, b) }
            <domain: "own", opset_import: ["": 18, "com.microsoft": 1]>
            F (p, q) => (r) { c = com.microsoft.Gelu(p)  r = Div(c, q) }""",
        """<ir_version: 3, opset_import: ["": 8]> g (int64[N] a, int64[N] b) => (int64[N] y) {
            size = Size(a)  go = Cast <to = 9> (size)
            y = If(go) <
                then_branch = yes () => (int64[N] q) { q = Div(a, b) },
                else_branch = no () => (int64[N] same) { same = Identity(a) }>
        }""",
    ],
    ids=["no import", "a function's import", "old"],
)
def test_the_guard_stops_no_model_from_loading(text):
    source = parser.parse_model(text).SerializeToString()
    dtype = "int64" if "int64" in text else "float32"
    feeds = {"a": np.array([8], dtype), "b": np.array([2], dtype)}

    np.testing.assert_allclose(Model().build(source).run(feeds)["y"], oracle(source, feeds)["y"])


@pytest.mark.parametrize(
    ("status", "on_cpu", "code"),
    [
        ("std::bad_alloc", True, "out_of_memory"),
        ("Failed to allocate memory for requested buffer of size 9", False, "out_of_memory"),
        ("CUDA failure 2: out of memory ; GPU=0", False, "out_of_memory"),
        ("CUDA failure 700: an illegal memory access was encountered", False, "device_lost"),
        ("CUDNN failure 3000: CUDNN_STATUS_NOT_SUPPORTED", False, "engine_failed"),
        ("Program Cast requires f16 but the device does not support it.", False, "engine_failed"),
        ("The antialias attribute of Resize operator is NOT implemented.", False, "engine_failed"),
        ("WebGPU error scope failed. type=2. Binding is too small", False, "engine_failed"),
        ("Buffer size (9) exceeds the max buffer size limit (8).", False, "out_of_memory"),
        ("WebGPU error scope failed. type=2. [Invalid Buffer (unlabeled)]", False, "out_of_memory"),
        ("Attempting to broadcast an axis by a dimension other than 1", False, "inference_failed"),
        ("stof: 'CUDA failure 700'", True, "inference_failed"),
    ],
)
def test_only_a_refusal_of_the_inputs_is_the_callers_fault(status, on_cpu, code):
    node = "Non-zero status code returned while running Add node. Name:'device lost'"

    error = run_failure(RuntimeError(f"{node} Status Message: {status}"), on_cpu=on_cpu)

    assert (error.code, error.status >= 500) == (code, code != "inference_failed")
