"""One stream of distilgpt2's tokens, against a plain ONNX Runtime loop."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

from benchmarks.harness import serving, shapeserve
from benchmarks.pipelines.rounds import alternate, report_ratio
from benchmarks.routes import Disqualified
from benchmarks.workloads import WORK
from examples.generate.prepare import prepare

FOLDER = WORK / "generation"
PROMPT, TOKENS = "The history of the city begins with", 128
OURS, PLAIN = "Server-sent events", "A plain loop"


def plain_loop(session: ort.InferenceSession, ids: list[int]) -> list[int]:
    pasts, tokens = session.get_inputs()[1:], []
    cache = [np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts]
    for _ in range(TOKENS):
        feeds = {past.name: each for past, each in zip(pasts, cache, strict=True)}
        logits, *cache = session.run(None, {"input_ids": np.array([ids]), **feeds})
        tokens += (ids := [int(logits.argmax())])
    return tokens


def streamed(url: str) -> list[int]:
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", f"/models/generate/invoke?max_tokens={TOKENS}", PROMPT)
        events = (line for line in connection.getresponse() if line.startswith(b"data: "))
        return [json.loads(line[6:]).get("token") for line in events]


def rate(generate: Callable[[], list[int]], expected: list[int]) -> float:
    started = time.perf_counter()
    if generate() != expected:
        raise Disqualified("other tokens than the plain loop's")
    return TOKENS / (time.perf_counter() - started)


def compare(seconds: float, repeats: int) -> None:
    """A round is one reply, however long that takes."""
    if not (model := FOLDER / "generate/model.onnx").exists():
        prepare(model.parent)
    ids = Tokenizer.from_file(model.with_name("tokenizer.json")).compile().encode(PROMPT).ids
    plain = partial(plain_loop, ort.InferenceSession(model), ids)
    with serving(shapeserve(FOLDER)) as server:
        expected, ours = plain(), partial(streamed, server.url)
        rate(ours, expected)
        timers = {PLAIN: partial(rate, plain, expected), OURS: partial(rate, ours, expected)}
        report_ratio(alternate(timers, repeats, "Tokens"), OURS, PLAIN, 0.9)
