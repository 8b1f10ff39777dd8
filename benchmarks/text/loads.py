"""The texts that are sent, their right answers, and what the engine alone does with them."""

import json
import multiprocessing
import random
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.harness import Request
from benchmarks.peers.catalog import CORES
from benchmarks.routes import JSON, Disqualified, Exam, Route
from benchmarks.workloads import WORK
from tests.support.text_exports import EXPORTS, export

EMBEDDER, RERANKER = "Xenova/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_PASSAGES, _A_REQUEST, _MOST_TOKENS, _LIMIT_TOKENS, _LIMIT_BATCHES = 256, 32, 250, 512, 16


@dataclass(frozen=True)
class Load:
    folder: Path
    requests: list[list[str]]
    connections: int
    query: str | None = None  # to rerank

    def tokens(self, texts: list[str]) -> list[dict[str, np.ndarray]]:
        pairs = [(self.query, text) for text in texts] if self.query else texts
        return [
            {
                "input_ids": np.array([each.ids]),
                "attention_mask": np.array([each.attention_mask]),
                "token_type_ids": np.array([each.type_ids]),
            }
            for each in _tokenizer(self.folder).encode_batch(pairs, padding=None, truncation=None)
        ]

    def bodies(self, path: str, model: str) -> list[Request]:
        def body(texts: list[str]) -> dict:
            if self.query:
                return {"query": self.query, "documents": texts}
            return {"input": texts, "encoding_format": "base64"}

        documents = (body(texts) | {"model": model} for texts in self.requests)
        return [Request(path, json.dumps(document).encode(), JSON) for document in documents]

    def right_answer(self, texts: list[str]) -> np.ndarray:
        outputs = [_session(self.folder, 1).run(None, feeds)[0][0] for feeds in self.tokens(texts)]
        if self.query:
            return 1 / (1 + np.exp(-np.ravel(outputs)))
        means = np.array([output.mean(0) for output in outputs])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def exam(self, route: Route, model: str, tolerance: float) -> Exam:
        """Of a few short requests, since each server takes it at its start."""
        few = Load(self.folder, [texts[:4] for texts in self.requests[:8]], 1, self.query)
        answers = [*map(self.right_answer, few.requests)]
        return _Exam(route, few.bodies(route.path, model), answers, tolerance)


@dataclass(frozen=True)
class _Exam(Exam):
    tolerance: float

    def check_reply(self, reply: bytes, case: int = 0) -> None:
        error = np.abs(np.array(self.route.read(json.loads(reply))) - self.answers[case]).max()
        if not error <= self.tolerance:
            raise Disqualified(f"a wrong answer, by {error:.2g}")


def make_loads() -> dict[str, Load]:
    embedder = Path(snapshot_download(EMBEDDER, ignore_patterns="*quantized*"))
    rng, tokenizer = random.Random(0), _tokenizer(embedder)

    def length(text: str) -> int:
        return len(tokenizer.encode(text, padding=None, truncation=None))

    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    paragraphs = [p for p in paragraphs if len(p.split()) >= 4 and length(p) <= _MOST_TOKENS]
    chosen = rng.sample(paragraphs, _PASSAGES)
    queries = [[" ".join(text.split()[: rng.randint(4, 14)])] for text in chosen]
    # Dealt out by length, so that a short run is as hard as a long one.
    ordered, count = sorted(chosen, key=length), _PASSAGES // _A_REQUEST
    passages = [rng.sample(ordered[at::count], _A_REQUEST) for at in range(count)]
    return {
        "queries": Load(embedder, queries, 32),
        "passages": Load(embedder, passages, 4),
        "rerank": Load(_reranker(), passages, 4, "How does a class find a special method?"),
    }


def _reranker() -> Path:
    """The Hub's own files, which every server can read, with an export beside them."""
    folder = WORK / "text" / RERANKER.partition("/")[2]
    if not (folder / "onnx").exists():
        export("reranker")
        files = snapshot_download(RERANKER, allow_patterns=["*.json", "*.txt"])
        shutil.copytree(files, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safe*"))
        shutil.copytree(EXPORTS / "reranker/onnx", folder / "onnx")
    return folder


@cache
def _tokenizer(folder: Path):
    return Tokenizer.from_file(folder / "tokenizer.json").compile()


@cache
def _session(folder: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(folder / "onnx/model.onnx", options, ["CPUExecutionProvider"])


class Limit:
    """One single-threaded process a core, on ready tokens, in full batches of one length."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, spawn) for _ in range(CORES)]

    def texts_per_second(self, load: Load) -> float:
        for is_timed in (False, True):  # so that the timed runs start together
            runs = [pool.submit(_rate, load, is_timed) for pool in self._pools]
            rate = sum(run.result() for run in runs)
        return rate

    def median_ms(self, load: Load) -> float:
        """For one text at a time, on one thread or on all, whichever is quicker."""
        times = (self._pools[0].submit(_median_ms, load, n).result() for n in {1, CORES})
        return min(times)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()


def _rate(load: Load, is_timed: bool) -> float:
    every = load.tokens([text for texts in load.requests for text in texts])
    every.sort(key=lambda feeds: feeds["input_ids"].size)
    step, seconds, tokens = len(every) // _LIMIT_BATCHES, 0.0, 0
    for feeds in every[step // 2 :: step] if is_timed else every[:1]:
        rows = _LIMIT_TOKENS // feeds["input_ids"].size
        batch = {name: array.repeat(rows, 0) for name, array in feeds.items()}
        session, started = _session(load.folder, 1), time.perf_counter()
        session.run(None, batch)
        seconds += (time.perf_counter() - started) / rows
        tokens += feeds["input_ids"].size
    return tokens / seconds / statistics.mean(feeds["input_ids"].size for feeds in every)


def _median_ms(load: Load, threads: int) -> float:
    times = []
    for feeds in load.tokens([texts[0] for texts in load.requests]):
        session, started = _session(load.folder, threads), time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)
