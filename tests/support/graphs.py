"""Small real ONNX graphs, and plain ONNX Runtime as the oracle for them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
DIGITS = ROOT / "models/digits.onnx"


def graph(text, opset=21, **weights):
    """The bytes of a model in ONNX's text syntax, from its input list on."""
    imports = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model.SerializeToString()


def plain_session(model, optimise=True):
    options = ort.SessionOptions()
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options)


def oracle(model, feeds):
    """What plain ONNX Runtime answers, by output name."""
    session = plain_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def identity(dtype="float", shape="[N]"):
    return graph(f"({dtype}{shape} x) => ({dtype}{shape} y) {{ y = Identity(x) }}")


def scale(factor):
    """y = factor * x, so an answer tells which model gave it."""
    return graph("(float[N, W] x) => (float[N, W] y) { y = Mul(x, k) }", k=np.float32(factor))


def dense(inputs=4, outputs=3, seed=0):
    text = f"(float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}"
    return graph(text, w=floats(inputs, outputs, seed=seed))


def recurrent(operator, before="Identity"):
    """Exported for one step of one row, with time first."""
    gates = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    text = f"""(float[1, 1, 3] x) => (float[] y, float[] last) {{
        t = {before}(x)  y, last = {operator} <hidden_size = 2> (t, w, r)
    }}"""
    return graph(text, w=floats(1, gates, 3), r=floats(1, gates, 2, seed=1))


def two_layers(operator, x="N, T, 3", state="2, N, 4"):
    """A GRU or an LSTM as PyTorch exports it with the batch first, and its states as inputs."""
    states, gates = ("hc", 16) if operator == "LSTM" else ("h", 12)

    def each(form):
        return [form.format(name) for name in states]

    lines = ["x0 = Transpose <perm = [1, 0, 2]> (x)"]
    for at in range(2):
        given, made = ", ".join(each(f"{{}}_in{at}")), ", ".join(each(f"{{}}_out{at}"))
        lines += [
            *each(f"{{0}}_in{at} = Slice({{0}}, n{at}, n{at + 1}, n0)"),
            f"y{at}, {made} = {operator} <hidden_size = 4> (x{at}, w{at}, r, , , {given})",
            f"x{at + 1} = Squeeze(y{at}, n1)",
        ]
    lines += each("{0}n = Concat <axis = 0> ({0}_out0, {0}_out1)")
    inputs, outputs = ", ".join(each(f"float[{state}] {{}}")), ", ".join(each("float[] {}n"))
    return graph(
        f"""(float[{x}] x, {inputs}) => (float[] y, {outputs}) {{
            {"  ".join(lines)}  y = Transpose <perm = [1, 0, 2]> (x2)
        }}""",
        w0=floats(1, gates, 3),
        w1=floats(1, gates, 4, seed=1),
        r=floats(1, gates, 4, seed=2),
        **{f"n{n}": [n] for n in range(3)},
    )


def save_with_external_data(model, path, location="weights.bin"):
    proto = onnx.load_from_string(model)
    (path.parent / location).unlink(missing_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def naming_external_data(location):
    """A model that reads its four weights from `location`."""
    model = onnx.load_from_string(dense(2, 2))
    weight = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weight, location, offset=0, length=16)
    weight.ClearField("raw_data")
    return model.SerializeToString()


ADD = graph("(float[N, W] a, float[N, W] b) => (float[N, W] y) { y = Add(a, b) }")
# Fails inside the graph for an index past 9.
LOOKUP = graph(
    "(int64[N] ids) => (float[N, 4] y) { [lookup] y = Gather(table, ids) }", table=floats(10, 4)
)
# Takes as long as the caller likes: `steps` turns of a loop.
SLOW = graph(
    """(int64 steps) => (float total) <float zero = {0}, bool go = {1}> {
        total = Loop(steps, go, zero) <body = turn (int64 i, bool on, float sum)
            => (bool more, float next) {
                one = Constant <value = float {1}> ()
                more = Identity(on)
                next = Add(sum, one)
        }>
    }"""
)
FOREVER = {"inputs": {"steps": 10**12}}
DIVIDE = graph("(int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }")
# `x.sum(1) / x.shape[1]`, exported for a length of 6.
MEAN_OF_SIX = graph(
    "(float[1, 6, 3] x) => (float[1, 1, 3] y) { s = ReduceSum(x, one) [fold] y = Mul(s, k) }",
    one=[1],
    k=np.float32(1 / 6),
)
# As PyTorch exports a small network when it is given one example.
STATIC_CNN = graph(
    """(float[1, 2, 8, 8] x) => (float[1, 3] y) {
        c = Conv(x, filters)  features = Relu(c)
        [flatten] flat = Reshape(features, size)  y = Gemm <transB = 1> (flat, head)
    }""",
    filters=floats(4, 2, 3, 3),
    size=[1, 144],
    head=floats(3, 144, seed=1),
)
# Three biases that an exporter merged since they were equal: one by an alias, and one by its name.
MERGED_BIASES = graph(
    """(float[N, 4] x) => (float[N, 4] y) {
        alias = Identity(bias)  a = Gemm(x, w, bias)  b = Gemm(a, w, alias)  y = Gemm(b, w, bias)
    }""",
    w=floats(4, 4),
    bias=np.zeros(4, np.float32),
)
