"""A device either runs the model or is refused. These pass with a GPU and without one."""

import subprocess

import numpy as np
import pytest

from shapeserve import Context, Model
from shapeserve.errors import InvalidSettings
from tests.support.crowd import together
from tests.support.devices import device_options
from tests.support.graphs import LOOKUP, SLOW, STATIC_CNN, dense, floats, graph, identity, oracle
from tests.support.server import SHAPESERVE, folder_of, output, refusal


@pytest.mark.parametrize(
    ("device", "explanation"),
    [
        ("tpu", "onnxruntime_ep_tpu is not installed"),
        ("gpu", "the devices are cpu, cuda, webgpu"),
        ("cuda:one", "is not a device"),
        ("os.path", "is not a device"),
        (0, "is not a device"),
    ],
)
def test_an_unknown_device_is_explained(device, explanation):
    with pytest.raises(InvalidSettings, match=explanation):
        Context(device=device)


@pytest.mark.parametrize("device", ["cuda:99", "webgpu:99"])
def test_a_missing_device_stops_the_start(tmp_path, device):
    command = [*SHAPESERVE, "serve", folder_of(tmp_path, m=dense()), "--port=0", "--device", device]

    result = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert result.returncode != 0
    assert f"device '{device}' is not available" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_missing_device_fails_a_build():
    with pytest.raises(InvalidSettings, match="WebGpuExecutionProvider finds"):
        Model().build(dense(), context=Context(device="webgpu:99"))


def test_each_model_reports_its_provider_and_none_falls_back(serve, tmp_path):
    folder_of(tmp_path, plain=dense(), gpu=dense(), missing=dense())
    (tmp_path / "gpu.toml").write_text('device = "webgpu"')
    (tmp_path / "missing.toml").write_text('device = "webgpu:99"')
    server = serve(tmp_path)

    plain, gpu, missing = map(server.info, ("plain", "gpu", "missing"))

    assert (plain["device"], plain["provider"]) == ("cpu", "CPUExecutionProvider")
    assert (missing["state"], "not available" in missing["reason"]) == ("failed", True)
    if gpu["state"] == "failed":
        assert "device 'webgpu' is not available" in gpu["reason"]
    else:
        assert gpu["provider"] == "WebGpuExecutionProvider"
        expected = oracle(dense(), {"x": (x := floats(2, 4))})["y"]
        np.testing.assert_allclose(output(server.predict("gpu", x.tolist())), expected, atol=1e-5)


@pytest.fixture
def serve_on_webgpu(serve, tmp_path, pytestconfig):
    flags, env = device_options(pytestconfig)
    return lambda **models: serve(folder_of(tmp_path, **models), *flags, env=env)


@pytest.mark.browser
def test_webgpu_serves_the_cpus_answers_on_a_software_driver(serve_on_webgpu):
    server = serve_on_webgpu(cnn=STATIC_CNN, loop=SLOW, text=identity("string"))
    requests = [{"x": floats(1, 2, 8, 8, seed=seed)} for seed in range(12)]

    cnn = server.resize("cnn", {"x": [-1, 2, 8, 8]}).json()
    replies = together(lambda feeds: server.predict("cnn", feeds["x"].tolist()), requests)

    assert (cnn["provider"], cnn["batching"]["enabled"]) == ("WebGpuExecutionProvider", True)
    for feeds, reply in zip(requests, replies, strict=True):
        np.testing.assert_allclose(output(reply), oracle(STATIC_CNN, feeds)["y"], atol=1e-3)
    assert "Loop" in server.info("loop")["cpu_operators"]
    assert server.info("text")["provider"] == "CPUExecutionProvider"
    assert server.post("/models/cnn/unload").is_success
    assert output(server.predict("loop", {"steps": 3}), "total") == 3


@pytest.mark.browser
def test_a_gpu_refuses_the_indices_that_the_cpu_does(serve_on_webgpu):
    columns = graph(
        """(int64[N] ids) => (float[4, N, 1] y) <int64[1] last = {1}> {
            narrow = Cast <to = 6> (ids)
            column = Unsqueeze(narrow, last)
            y = Gather <axis = -1> (table, column)
        }""",
        table=floats(4, 10),
    )
    server = serve_on_webgpu(rows=LOOKUP, columns=columns)

    for name, model in ("rows", LOOKUP), ("columns", columns):
        expected = oracle(model, {"ids": np.int64([-10, 9])})["y"]
        np.testing.assert_array_equal(output(server.predict(name, [-10, 9])), expected)
        for index in (10, -11):
            error = refusal(server.predict(name, [0, index]), 400, "inference_failed")
            assert f"'ids' has the index {index}, and its table takes -10 to 9" in error["error"]


@pytest.mark.browser
def test_and_also_those_that_the_graph_computes(serve_on_webgpu):
    def indexing(body, opset=21):
        text = f"""(float[2, 3] x, float[1] at) => (float[] y) {{
            sum = Add(at, at)  i = Cast <to = 7> (sum)  column = Reshape(i, square)
            pair = Concat <axis = 1> (zero, column)  {body}
        }}"""
        return graph(text, opset, square=[1, 1], zero=[[0]], new=floats(1), news=floats(1, 1))

    models = {
        "gather": indexing("[g] y = Gather <axis = -1> (x, i)", opset=9),
        "elements": indexing("[g] y = GatherElements <axis = 1> (x, column)"),
        "tuples": indexing("[g] y = GatherND(x, pair)"),
        "scatter": indexing("[g] y = ScatterElements <axis = 1> (x, column, news)"),
        "scatter_tuples": indexing("[g] y = ScatterND(x, pair, new)"),
        "branch": indexing(
            """yes = Cast <to = 9> (at)  y = If(yes) <
                then_branch = a () => (float[] p) { [g] p = Gather <axis = 1> (x, i) },
                else_branch = b () => (float[] q) { q = Neg(x) }>"""
        ),
    }
    server, x = serve_on_webgpu(**models), floats(2, 3)

    for name, model in models.items():
        assert server.info(name)["provider"] == "WebGpuExecutionProvider"
        for index in 2, -3:
            expected = oracle(model, {"x": x, "at": np.float32([index / 2])})["y"]
            reply = server.predict(name, {"x": x.tolist(), "at": [index / 2]})
            np.testing.assert_array_equal(output(reply), expected)
        for index in 3, -4, 2**32:
            reply = server.predict(name, {"x": x.tolist(), "at": [index / 2]})
            error = refusal(reply, 400, "inference_failed")["error"]
            assert "node 'g': an index is out of range" in error


@pytest.mark.browser
def test_a_model_that_the_device_cannot_run_is_not_served(serve_on_webgpu):
    half = graph(
        """(float[N, 4] x) => (float[N, 3] y) {
            narrow = Cast <to = 10> (x)  product = MatMul(narrow, w)  y = Cast <to = 1> (product)
        }""",
        w=floats(4, 3).astype(np.float16),
    )
    server, x = serve_on_webgpu(half=half, full=dense()), floats(2, 4)

    info, upload = server.info("half"), server.upload("full", half)

    if info["state"] == "failed":  # not every driver has float16
        assert "requires f16" in info["reason"]
        assert "float32" in refusal(upload, 400, "invalid_model")["hint"]
    else:
        assert server.predict("half", x.tolist()).is_success
    expected = oracle(dense(), {"x": x})["y"]
    np.testing.assert_allclose(output(server.predict("full", x.tolist())), expected, atol=1e-2)


@pytest.mark.browser
def test_a_tensor_too_large_for_the_device_is_a_lack_of_memory(serve_on_webgpu, pytestconfig):
    if pytestconfig.getoption("--device"):
        pytest.skip("a real card may have room for it")
    spread = graph(
        """(float[1] x, int64[2] size) => (float y) {
            all = Expand(x, size)  y = ReduceMax <keepdims = 0> (all)
        }"""
    )
    server = serve_on_webgpu(spread=spread)

    refusal(server.predict("spread", {"x": [1], "size": [2**15, 2**15]}), 503, "out_of_memory")
    assert output(server.predict("spread", {"x": [1], "size": [2, 2]})) == 1


@pytest.mark.browser
def test_a_branch_that_ends_on_the_cpu_keeps_its_result(serve_on_webgpu):
    branching = graph(
        """(bool go, float[2] x) => (float[2] y) {
            size = Abs(x)
            chosen = If(go) <
                then_branch = a () => (float[2] p) { p = Sum(size, size) },
                else_branch = b () => (float[2] q) { q = Neg(x) }>
            y = Add(chosen, size)
        }"""
    )
    server = serve_on_webgpu(m=branching)

    for n in range(1, 4):
        assert output(server.predict("m", {"go": True, "x": [n, -n]})).tolist() == [3 * n] * 2
