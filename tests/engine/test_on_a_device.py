"""Streams, pipelines and swaps under load on a GPU, against plain ONNX Runtime on the CPU.

They use a software driver. With `--device`, they use that device and the machine's own driver.
"""

import json
import signal
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest
from websockets.sync.client import connect

from tests.support.crowd import on_every_worker, together, traffic
from tests.support.devices import device_options
from tests.support.graphs import (
    LOOKUP,
    STATIC_CNN,
    dense,
    floats,
    graph,
    oracle,
    plain_session,
    two_layers,
)
from tests.support.pipelines import pipeline, sequence, step, with_settings
from tests.support.server import Server, eventually, folder_of, output, refusal

pytestmark = pytest.mark.browser

STREAMS, STEPS, WIDTH, WORDS = 64, 6, 16, 50
# One head of attention over a cache that starts empty.
DECODER = graph(
    f"""(int64[N, 1] x, float[N, P, {WIDTH}] keys, float[N, P, {WIDTH}] values)
        => (float[] y, float[] all_keys, float[] all_values) {{
        word = Gather(table, x)  q = MatMul(word, wq)  k = MatMul(word, wk)  v = MatMul(word, wv)
        all_keys = Concat <axis = 1> (keys, k)  all_values = Concat <axis = 1> (values, v)
        turned = Transpose <perm = [0, 2, 1]> (all_keys)  scores = MatMul(q, turned)
        weights = Softmax(scores)  seen = MatMul(weights, all_values)  sum = Add(seen, word)
        normal = LayerNormalization(sum, gain)  y = MatMul(normal, head)
    }}""",
    table=floats(WORDS, WIDTH),
    gain=floats(WIDTH, seed=1),
    head=floats(WIDTH, WORDS, seed=2),
    **{name: floats(WIDTH, WIDTH, seed=3 + n) / 4 for n, name in enumerate(["wq", "wk", "wv"])},
)
MODELS = {
    "gru": two_layers("GRU"),
    "lstm": two_layers("LSTM"),
    "decoder": DECODER,
    **{f"branch{n}": dense(WIDTH, WIDTH, seed=n) for n in range(3)},
    "join": graph(
        """(float[N, W] a, float[N, W] b, float[N, W] c) => (float[N, W] y) {
            ab = Add(a, b)  y = Add(ab, c)
        }"""
    ),
    "swapped": dense(WIDTH, WIDTH),
    "cnn": STATIC_CNN,
    "lookup": LOOKUP,
}
# Each state's output, and its first shape.
STATES = {
    "gru": {"h": ("hn", (2, 1, 4))},
    "lstm": {"h": ("hn", (2, 1, 4)), "c": ("cn", (2, 1, 4))},
    "decoder": {name: (f"all_{name}", (1, 0, WIDTH)) for name in ("keys", "values")},
}
FAN = pipeline(
    *(step(f"branch{n}", y=name) for n, name in enumerate("abc")),
    {"model": "join"},
)
GENERATE = f"""
def handle(request):
    word = request.json
    for _ in range({STEPS}):
        word = int(request.models["decoder"].run({{"x": [[word]]}})["y"].argmax())
        yield word
"""


@pytest.fixture(scope="module", params=[1, 4], ids="workers{}".format)
def server(request, tmp_path_factory):
    if request.param > 1 and not request.config.getoption("--device"):
        pytest.skip("too slow on a software driver")
    folder = folder_of(tmp_path_factory.mktemp("models"), **MODELS)
    (folder / "generate.py").write_text(GENERATE)
    states = {
        id: "".join(f'state.{name} = "{made}"\n' for name, (made, _) in state.items())
        for id, state in STATES.items()
    }
    with_settings(folder, fan=FAN, generate='hooks = "generate.py"', **states)
    flags, env = device_options(request.config)
    with Server(folder, *flags, "--workers", request.param, env=env) as server:
        on_every_worker(server, "GET", "/health/ready")
        workers = server.children
        yield server
        assert server.children == workers
        server.process.send_signal(signal.SIGTERM)
        assert (server.process.wait(60), "Traceback" in server.log) == (0, False)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def alone(model):
    """A function that takes the steps of one sequence on the CPU."""
    session, states = plain_session(MODELS[model]), STATES[model]
    state = {name: np.zeros(shape, np.float32) for name, (_, shape) in states.items()}

    def take(x):
        y, *after = session.run(["y", *(made for made, _ in states.values())], {"x": x, **state})
        state.update(zip(states, after, strict=True))
        return y

    return take


def chunk(model, seed):
    if model == "decoder":
        return np.random.default_rng(seed).integers(WORDS, size=(1, 1))
    return floats(1, 1 + seed % 2, 3, seed=seed)


def test_every_model_is_on_the_device(server):
    for model in MODELS:
        assert server.info(model)["provider"] != "CPUExecutionProvider", model
    for model in STATES:
        assert server.info(model)["batching"]["enabled"], server.info(model)["batching"]


@pytest.mark.parametrize("model", STATES)
def test_interleaved_streams_equal_the_same_streams_alone(server, model):
    url = f"ws://127.0.0.1:{server.port}/models/{model}/stream"
    references, seeds = [alone(model) for _ in range(2 * STREAMS)], count()

    with ExitStack() as stack:
        sockets = [stack.enter_context(connect(url, proxy=None)) for _ in range(STREAMS)]
        for at in range(STEPS):
            chunks = [chunk(model, next(seeds)) for _ in references]

            def over_http(n, at=at, chunks=chunks):
                place = sequence(n + 1, start=at == 0, end=at == STEPS - 1)
                return output(server.predict(model, {"x": chunks[n].tolist()}, sequence=place))

            for socket, x in zip(sockets, chunks[STREAMS:], strict=True):
                socket.send(json.dumps({"inputs": {"x": x.tolist()}}))
            answers = together(over_http, range(STREAMS))
            answers += [json.loads(socket.recv(60))["outputs"]["y"]["data"] for socket in sockets]
            for answer, reference, x in zip(answers, references, chunks, strict=True):
                assert_close(answer, reference(x))

    assert server.metric("batch_size_count", model=model) < 2 * STREAMS * STEPS


def check_fan(server, seed):
    x = floats(1 + seed % 3, WIDTH, seed=seed)
    expected = sum(oracle(MODELS[f"branch{n}"], {"x": x})["y"] for n in range(3))
    assert_close(output(server.predict("fan", x.tolist())), expected)


def check_generator(server, seed):
    take, words = alone("decoder"), [seed % WORDS]
    for _ in range(STEPS):
        words.append(int(take(np.int64([words[-1:]])).argmax()))
    lines = server.post("/models/generate/invoke", json=words[0]).text.splitlines()
    assert [line for line in lines if line.startswith("data")] == [f"data: {w}" for w in words[1:]]


def test_parallel_steps_and_generators_share_the_device(server):
    together(lambda n: (check_fan if n % 4 else check_generator)(server, n), range(400))


def test_a_bad_index_fails_only_its_own_request(server):
    ids = [10 if n % 8 == 0 else n % 10 for n in range(128)]

    replies = together(lambda id: server.predict("lookup", [id]), ids)

    for id, reply in zip(ids, replies, strict=True):
        if id == 10:
            refusal(reply, 400, "inference_failed")
        else:
            assert_close(output(reply), oracle(LOOKUP, {"ids": np.int64([id])})["y"])


def test_swaps_and_resizes_under_load_fail_no_request(server):
    versions = {str(n + 1): dense(WIDTH, WIDTH, seed=n) for n in range(5)}
    seeds = count()

    def check_swapped(server, seed):
        reply = server.predict("swapped", (x := floats(2, WIDTH, seed=seed)).tolist())
        assert_close(output(reply), oracle(versions[reply.json()["version"]], {"x": x})["y"])

    def check_cnn(server, seed, rows=1):
        x = floats(rows, 2, 8, 8, seed=seed)
        expected = [oracle(STATIC_CNN, {"x": row[None]})["y"][0] for row in x]
        assert_close(output(server.predict("cnn", x.tolist())), expected)

    def check_any():
        seed = next(seeds)
        (check_swapped, check_cnn, check_fan, check_generator)[seed % 4](server, seed)

    with traffic(check_any, clients=16) as results:
        for version in [*versions][1:]:
            assert server.upload("swapped", versions[version]).json()["version"] == version
            rows = 1 if int(version) % 2 else -1
            assert server.resize("cnn", {"x": [rows, 2, 8, 8]}).is_success
            check_cnn(server, 0, rows=1 if rows == 1 else 5)
            before = len(results)
            eventually(lambda before=before: len(results) > before + 32)

    assert not any(results)
