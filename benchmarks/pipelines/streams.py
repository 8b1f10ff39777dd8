"""64 streams of a 256-unit GRU: with the state in the server, and carried by its callers."""

import json
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser

from benchmarks import routes
from benchmarks.pipelines import callers
from benchmarks.pipelines.rounds import alternate, report_ratio
from benchmarks.routes import Disqualified, Exam, right_answers
from benchmarks.server import Server, start_shapeserve, stop
from benchmarks.workloads import WORK

FOLDER = WORK / "streams"
STREAMS, FEATURES, UNITS, CLASSES, STEPS = 64, 64, 256, 10, 8
RAW, TEXT, HTTP = "WebSocket, raw frames", "WebSocket, JSON", "Sequences over HTTP"
CARRIED, UNBATCHED = "Callers carry the state", "The same, with no batching"


def write_models() -> None:
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        gru (float[batch, {FEATURES}] x, float[1, batch, {UNITS}] h)
            => (float[batch, {CLASSES}] y, float[1, batch, {UNITS}] hn) <int64[1] zero = {{0}}> {{
            step = Unsqueeze(x, zero)
            every, hn = GRU <hidden_size = {UNITS}, linear_before_reset = 1> (step, w, r, "", "", h)
            last = Squeeze(hn, zero)
            y = MatMul(last, head)
        }}""")
    shapes = {"w": (1, 3 * UNITS, FEATURES), "r": (1, 3 * UNITS, UNITS), "head": (UNITS, CLASSES)}
    for seed, (name, shape) in enumerate(shapes.items()):
        weight = np.random.default_rng(seed).standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for id in "plain", "stateful":
        onnx.save(model, FOLDER / f"{id}.onnx")
    (FOLDER / "stateful.toml").write_text('state.h = "hn"')


@cache
def chunks(stream: int) -> np.ndarray:
    return np.random.default_rng(stream).standard_normal((STEPS, 1, FEATURES), np.float32)


@cache
def alone(stream: int) -> list[np.ndarray]:
    """A stream's first answers, from ONNX Runtime."""
    session, h, answers = (
        ort.InferenceSession(FOLDER / "plain.onnx"),
        np.zeros((1, 1, UNITS), "f"),
        [],
    )
    for x in chunks(stream):
        y, h = session.run(None, {"x": x, "h": h})
        answers.append(y)
    return answers


@cache
def texts(stream: int) -> list[bytes]:
    return [json.dumps(x.tolist()).encode() for x in chunks(stream)]


def over_websocket(stream: int, *, is_text: bool) -> callers.Script:
    bodies = (
        [b'{"inputs":%b}' % x for x in texts(stream)] if is_text else map(bytes, chunks(stream))
    )
    frames = [callers.frame(body, is_text=is_text) for body in bodies]
    yield callers.handshake("/models/stateful/stream")
    for frame in cycle(frames):  # noqa: UP028 (a cycle cannot be sent the replies)
        yield frame


def over_http(stream: int) -> callers.Script:
    id = uuid.uuid4().hex.encode()

    def step(x: bytes, flags: bytes = b"") -> bytes:
        body = b'{"inputs":%b,"sequence":{"id":"%b"%b}}' % (x, id, flags)
        return callers.post(b"/models/stateful/predict", body)

    first, *rest = texts(stream)
    yield step(first, b',"start":true')
    for request in cycle(map(step, (*rest, first))):  # noqa: UP028
        yield request


def carrying(stream: int) -> callers.Script:
    """It copies the state's text from each reply into the next request, as cheaply as can be."""
    h = json.dumps([[[0.0] * UNITS]]).encode()
    for x in cycle(texts(stream)):
        body = b'{"inputs":{"x":%b,"h":%b}}' % (x, h)
        reply = yield callers.post(b"/models/plain/predict", body)
        h = reply[reply.rindex(b":") + 1 : -len(b"}}}")]


def streamed(server: Server, script: Callable, seconds: float) -> float:
    with server.running():
        rate, replies = callers.call(server.port, STREAMS, seconds, script)
    for stream, own in enumerate(replies):
        answers = [
            json.loads(r[r.index(b'{"model"') :])["outputs"]["y"]["data"] for r in own[:STEPS]
        ]
        if not np.allclose(answers, alone(stream), atol=1e-4):
            raise Disqualified(f"stream {stream} got a wrong answer")
    return rate


def compare(seconds: float, repeats: int) -> None:
    write_models()
    h = np.tanh(np.random.default_rng(0).standard_normal((1, 1, UNITS), np.float32))
    cases = [{"x": chunks(0)[0], "h": h}]
    route = replace(
        routes.NATIVE, path="/models/plain/predict", read=lambda r: r["outputs"]["y"]["data"]
    )
    exam = Exam.of(route, cases, right_answers(FOLDER / "plain.onnx", cases), False)
    servers = []
    try:
        servers.append(server := start_shapeserve(FOLDER, exam))
        servers.append(unbatched := start_shapeserve(FOLDER, exam, ["--no-batching"]))
        timers = {
            CARRIED: partial(streamed, server, carrying, seconds),
            HTTP: partial(streamed, server, over_http, seconds),
            TEXT: partial(streamed, server, partial(over_websocket, is_text=True), seconds),
            RAW: partial(streamed, server, partial(over_websocket, is_text=False), seconds),
            UNBATCHED: partial(streamed, unbatched, carrying, seconds),
        }
        rates = alternate(timers, repeats, "Steps")
    finally:
        stop(servers)
    for name in RAW, TEXT, HTTP:
        report_ratio(rates, name, UNBATCHED, 2)
        report_ratio(rates, name, CARRIED)
