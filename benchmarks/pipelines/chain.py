"""Three tiny models in a row: a pipeline, a client's three calls, and Triton's ensemble."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from benchmarks import routes
from benchmarks.harness import Request
from benchmarks.peers import environments
from benchmarks.peers.catalog import PEERS, THREADS, WORKERS
from benchmarks.pipelines.rounds import alternate, report_ratio
from benchmarks.routes import Exam, right_answers
from benchmarks.server import CONNECTIONS, Server, start_shapeserve, stop
from benchmarks.workloads import WORK, Workload, mlp

FOLDER = WORK / "chain"
WIDTHS = {"first": [32, 64, 32], "second": [32, 64, 32], "third": [32, 64, 10]}
OURS, CALLS, TRITON = "A pipeline", "Three calls by the client", "Triton's ensemble"
TRITON_CONFIGS = (
    replace(THREADS, threads=1, batch=32),
    replace(THREADS, threads=1, batch=8),
    replace(WORKERS, batch=8),
    WORKERS,
)


def write_models() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    names, lines = ["x", "a", "b", "y"], ['outputs = ["y"]']
    for at, (id, widths) in enumerate(WIDTHS.items()):
        onnx.save(mlp(widths, seed=at), FOLDER / f"{id}.onnx")
        lines += ["[[steps]]", f'model = "{id}"']
        lines += [f'inputs.x = "{names[at]}"', f'outputs.y = "{names[at + 1]}"']
    (FOLDER / "model.toml").write_text("\n".join(lines))


def rate(server: Server, requests: list[Request], seconds: float) -> float:
    """Of whole chains. The client's own work between its calls costs nothing here."""
    return server.time(requests, CONNECTIONS, seconds)["per_second"] / len(requests)


def compare(seconds: float, repeats: int) -> None:
    write_models()
    cases = [{"x": np.random.default_rng(n).standard_normal((1, 32), np.float32)} for n in range(4)]
    feeds, calls = cases, []
    for id in WIDTHS:
        body = {"model": id, "inputs": {"x": feeds[0]["x"].tolist()}}
        calls.append(Request("/predict", json.dumps(body).encode(), routes.JSON))
        answers = right_answers(FOLDER / f"{id}.onnx", feeds)
        feeds = [{"x": answer} for answer in answers]
    ours = Exam.of(replace(routes.NATIVE, path="/models/model/predict"), cases, answers, False)
    theirs = Exam.of(routes.V2, cases, answers, False)
    steps = {id: [str(FOLDER / f"{id}.onnx"), widths[-1]] for id, widths in WIDTHS.items()}
    workload = Workload("chain", FOLDER, cases[0])
    environments.install(triton := PEERS["triton"])
    servers = []
    try:
        servers.append(server := start_shapeserve(FOLDER, ours))
        trials = {}
        for config in TRITON_CONFIGS:
            servers.append(
                peer := environments.start(triton, config, workload, theirs, steps=steps)
            )
            trials[config, peer] = rate(peer, theirs.requests[:1], seconds)
        config, peer = max(trials, key=trials.__getitem__)
        timers = {
            CALLS: partial(rate, server, calls, seconds),
            OURS: partial(rate, server, ours.requests[:1], seconds),
            TRITON: partial(rate, peer, theirs.requests[:1], seconds),
        }
        rates = alternate(timers, repeats, "Chains")
        server.check(ours)
        peer.check(theirs)
    finally:
        stop(servers)
    print(f"Triton's best configuration for each step: {config}")
    report_ratio(rates, OURS, CALLS, 2)
    report_ratio(rates, OURS, TRITON, 1.5)
