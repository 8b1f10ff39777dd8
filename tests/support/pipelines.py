"""Settings files for pipelines, and small stateful models."""

import json

import numpy as np

from tests.support.graphs import floats, graph, oracle

# `total` is the sum of the sequence's inputs so far, so an answer shows which steps came before.
COUNTER = graph(
    """(float[N, 1] x, float[N, 1] sum) => (float[N, 1] total, float[N, 1] next) {
        total = Add(x, sum)  next = Identity(total)
    }"""
)
COUNTER_STATE = '[state]\nsum = "next"\n'
# Its answer is the sequence's inputs in order, as the digits of a number.
DIGITS_SO_FAR = graph(
    """(double[N] x, double[1] seen) => (double[1] y, double[1] next) {
        digit = ReduceMax(x)  shifted = Mul(seen, ten)  y = Add(shifted, digit)  next = Identity(y)
    }""",
    ten=np.float64(10),
)
DIGITS_STATE = '[state]\nseen = "next"\n'
# Adds `x` to its sum one at a time, so a step takes as long as the caller likes.
SLOW_COUNTER = graph(
    """(int64 x, float sum) => (float total, float next) <bool go = {1}> {
        total = Loop(x, go, sum) <body = turn (int64 i, bool on, float so_far)
            => (bool more, float after) {
                one = Constant <value = float {1}> ()  more = Identity(on)  after = Add(so_far, one)
        }>
        next = Identity(total)
    }"""
)


def gru(hidden=4, width=3, batch="batch", other="batch"):
    """`other` is the name that the state gives its batch axis."""
    return graph(
        f"""(float[{batch}, time, {width}] x, float[1, {other}, {hidden}] h)
            => (float[{batch}, {hidden}] y, float[1, {other}, {hidden}] hn) {{
            t = Transpose <perm = [1, 0, 2]> (x)
            every, hn = GRU <hidden_size = {hidden}> (t, w, r, "", "", h)
            y = Squeeze(hn, zero)
        }}""",
        w=floats(1, 3 * hidden, width) / 2,
        r=floats(1, 3 * hidden, hidden, seed=1) / 2,
        zero=[0],
    )


def carried(model, chunks, hidden=4):
    """What plain ONNX Runtime gives a caller who carries the state of `gru`."""
    h, answers = np.zeros((1, len(chunks[0]), hidden), np.float32), []
    for x in chunks:
        results = oracle(model, {"x": x, "h": h})
        h = results["hn"]
        answers.append(results["y"])
    return answers


def step(model, x="x", y="y", **keys):
    """Of a model whose tensors are `x` and `y`."""
    return {"model": model, "inputs": {"x": x}, "outputs": {"y": y}, **keys}


def pipeline(*steps, outputs=("y",), **keys):
    lines = _lines({"outputs": outputs, **keys})
    for each in steps:
        lines += ["[[steps]]", *_lines(each)]
    return "\n".join([*lines, ""])


def chain(*models, **keys):
    names = ["x", *(f"t{at}" for at in range(1, len(models))), "y"]
    return pipeline(*(step(m, *names[at : at + 2]) for at, m in enumerate(models)), **keys)


def _lines(table):
    return [f"{json.dumps(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value):
    return "{ " + ", ".join(_lines(value)) + " }" if isinstance(value, dict) else json.dumps(value)


def with_settings(folder, **settings):
    for id, text in settings.items():
        (folder / f".{id}").write_text(text)
        (folder / f".{id}").replace(folder / f"{id}.toml")
    return folder


def sequence(id, start=False, end=False):
    return {"id": id, "start": start, "end": end}
