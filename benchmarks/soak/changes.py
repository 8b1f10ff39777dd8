"""Uploads, loads and evictions under traffic, and on a full disk."""

import io
import json
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import accumulate
from pathlib import Path

import httpx
import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import processes
from benchmarks.harness import Request, drive, serving, shapeserve
from benchmarks.soak.common import (
    MB,
    client,
    graph,
    rows,
    scale,
)
from benchmarks.workloads import mlp


def swaps(folder: Path) -> str:
    def change(http: httpx.Client) -> None:
        for version in range(2, 102):
            http.put("/models/m", content=scale(version)).raise_for_status()

    return f"100 swaps under 32 connections: {_under_load(folder, change)}"


def rollouts(folder: Path) -> str:
    def change(http: httpx.Client) -> None:
        for version in range(2, 102):
            http.put("/models/m?stage=true", content=scale(version)).raise_for_status()
            for traffic in {"shadow": version}, {"split": {1: 50, version: 50}}:
                http.put("/models/m/traffic", json=traffic).raise_for_status()
            http.post(f"/models/m/versions/{version}/promote").raise_for_status()
            assert http.delete(f"/models/m/versions/{version}").json()["version"] == "1"

    rounds = "100 rounds of stage, shadow, split, promote and roll back under 32 connections"
    return f"{rounds}: {_under_load(folder, change)}"


def beside_a_shadow(folder: Path) -> str:
    """Each figure is the median of five rounds, in which the cases take turns."""
    cases = {"alone": None, "shadow": {"shadow": 2}, "split": {"split": {1: 90, 2: 10}}}
    lines = []
    for name, widths in ("tiny", [32, 64, 10]), ("mlp", [784, 2048, 2048, 10]):
        (own := folder / name).mkdir()
        onnx.save(model := mlp(widths), own / "m.onnx")
        figures = {case: [] for case in cases}
        request = Request("/predict", json.dumps({"inputs": [[0.5] * widths[0]]}).encode())
        with serving(shapeserve(own)) as server, client(server) as http:
            http.put("/models/m?stage=true", content=model.SerializeToString()).raise_for_status()
            for case, traffic in [*cases.items()] * 5:
                http.request("PUT" if traffic else "DELETE", "/models/m/traffic", json=traffic)
                busy, lone = (drive(server.url, request, n, 2) for n in (32, 1))
                figures[case].append((busy["per_second"], lone["median_ms"], lone["p99_ms"]))
        for case, found in figures.items():
            lines.append(
                "{} {}: {:,.0f}/s, {:.2f} / {:.2f} ms".format(name, case, *np.median(found, 0))
            )
    return "; ".join(lines)


def _under_load(folder: Path, change: Callable[[httpx.Client], None]) -> str:
    """Each version multiplies by its own number."""

    def ask() -> tuple[int, int]:
        answered = wrong = 0
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
            while not done.is_set():
                connection.request("POST", "/predict", b'{"inputs": [1]}')
                reply = json.load(connection.getresponse())
                answered += 1
                wrong += "error" in reply or reply["outputs"]["y"]["data"] != [
                    int(reply["version"])
                ]
        return answered, wrong

    done = threading.Event()
    (folder / "m.onnx").write_bytes(scale(1))
    with (
        serving(shapeserve(folder)) as server,
        client(server) as http,
        ThreadPoolExecutor(32) as pool,
    ):
        askers = [pool.submit(ask) for _ in range(32)]
        try:
            change(http)
        finally:
            done.set()
        answered, wrong = map(sum, zip(*(asker.result() for asker in askers), strict=True))
    assert not wrong
    return f"{answered:,} requests, {wrong} failed or wrong"


def kills(folder: Path) -> str:
    """Uploads and resizes take turns; the kill comes at a random point of each."""
    (folder / "m.onnx").write_bytes(scale(1))
    rng, allowed, new, landed = random.Random(0), {(1, -1)}, None, 0
    for turn in range(51):
        with serving(shapeserve(folder)) as server, client(server) as http:
            info = http.get("/models/m").json()
            state = version, size = int(info["version"]), info["inputs"][0]["shape"][0]
            answer = http.post("/predict", json={"inputs": [1] * abs(size)}).json()
            assert state in allowed
            assert answer["outputs"]["y"]["data"][0] == version
            landed += state == new
            new = (version, turn + 1) if turn % 2 else (version + 1, size)
            allowed = {state, new}
            killer = threading.Timer(
                rng.uniform(0, 0.06 if turn % 2 else 0.15), server.process.kill
            )
            killer.start()
            with suppress(httpx.TransportError):
                if turn % 2:
                    http.post(
                        "/models/m/resize", json={"inputs": {"x": [turn + 1]}}
                    ).raise_for_status()
                else:
                    http.put("/models/m", content=scale(version + 1)).raise_for_status()
                allowed = {new}
            killer.join()
    return f"kill -9 during 50 changes: {landed} restarts had the new state, {50 - landed} the old"


def load_cycles(folder: Path) -> str:
    onnx.save(mlp([3500, 3500, 10]), folder / "m.onnx")
    loaded, unloaded = [], []
    with serving(shapeserve(folder, "--workers", 1)) as server, client(server) as http:
        for _ in range(30):
            http.post("/predict", content=rows(1, 3500).body).raise_for_status()
            loaded.append(server.memory_mb()[1])
            http.post("/models/m/unload").raise_for_status()
            time.sleep(1.5)
            unloaded.append(server.memory_mb()[1])
            http.post("/models/m/load").raise_for_status()
    return (
        f"30 load and unload cycles of a 49 MB model: the worker has {loaded[0]:.0f} MB loaded; "
        f"unloaded, {unloaded[0]:.0f}, {unloaded[14]:.0f} and {unloaded[-1]:.0f} MB after cycles "
        "1, 15 and 30"
    )


def padded_scale(k: int, size: int) -> onnx.ModelProto:
    """For an input of 1 it also gives k, as the largest of `size` bytes of weights."""
    model = onnx.load_from_string(
        graph("(float[1] x) => (float[1] y) { p = Mul(x, w) y = ReduceMax(p) }")
    )
    weights = np.linspace(0, k, size // 4, dtype=np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def many_models(folder: Path) -> str:
    """Each model multiplies by its own number, so another's answer would show."""

    def ask(seed: int) -> tuple[int, int]:
        rng, answered, wrong = random.Random(seed), 0, 0
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
            while not done.is_set():
                [number] = rng.choices(numbers, cum_weights=popularity)
                connection.request("POST", f"/models/m{number}/predict", b'{"inputs": [1]}')
                reply = json.load(connection.getresponse())
                answered += 1
                wrong += "error" in reply or reply["outputs"]["y"]["data"] != [number]
        return answered, wrong

    numbers, done, memory = range(1, 1001), threading.Event(), []
    popularity = list(accumulate(1 / number for number in numbers))  # Zipf's law
    for number in numbers:
        onnx.save(padded_scale(number, MB), folder / f"m{number}.onnx")
    flags = "--load", "on-demand", "--max-model-bytes", int(50.5 * MB)
    with (
        serving(shapeserve(folder, *flags)) as server,
        client(server) as http,
        ThreadPoolExecutor(16) as pool,
    ):
        askers = [pool.submit(ask, seed) for seed in range(16)]
        try:
            for _ in range(6):
                time.sleep(40)
                memory.append(processes.memory_mb(server.pids()))
        finally:
            done.set()
        answered, wrong = map(sum, zip(*(asker.result() for asker in askers), strict=True))
        counts = re.findall(r"_evictions_total\S* (\d\S*)", http.get("/metrics").text)
    assert not wrong
    return (
        f"1,000 models of 1 MB in room for 50: {answered:,} requests, {wrong} failed or wrong; "
        f"{sum(map(float, counts)):,.0f} evictions; "
        f"MB every 40 s: {', '.join(f'{mb:.0f}' for mb in memory)}"
    )


def training_beside_serving(folder: Path) -> str:
    onnx.save(mlp([784, 512, 10]), folder / "m.onnx")
    rng, data = np.random.default_rng(0), io.BytesIO()
    np.savez(data, x=rng.random((4096, 784), np.float32), label=rng.integers(0, 10, 4096))
    with serving(shapeserve(folder)) as server, client(server) as http:
        idle = drive(server.url, rows(1, 784), 1, 5)
        job = http.post("/models/m/train?epochs=10000", content=data.getvalue()).headers["location"]
        busy = drive(server.url, rows(1, 784), 1, 5)
        steps = http.delete(job).json()["step"]
    return (
        f"one connection, median / p99: {idle['median_ms']:.2f} / {idle['p99_ms']:.2f} ms "
        f"idle, {busy['median_ms']:.2f} / {busy['p99_ms']:.2f} ms while a job took {steps} steps"
    )


def full_disk(folder: Path) -> str:
    """The state folder is a small file system, in a mount namespace of the server's own."""
    (folder / "m.onnx").write_bytes(scale(1))
    (state := folder / ".state").mkdir()
    mount = 'mount -t tmpfs -o size=4m none "$0" && exec "$@"'
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        mount,
        state,
        *shapeserve(folder, "--state-dir", state),
    ]
    with serving(command) as server, client(server) as http:
        for id, k in ("m", 2), ("m", 3), ("other", 4):
            http.put(f"/models/{id}", content=scale(k)).raise_for_status()
        filler = Path(f"/proc/{server.process.pid}/root{state}/filler")
        with suppress(OSError):
            filler.write_bytes(bytes(5 * MB))
        upload = http.put("/models/m", content=scale(5)).status_code
        rollback = http.delete("/models/m/versions/3").status_code
        delete = http.delete("/models/other").status_code
        assert http.post("/predict", json={"inputs": [1]}).json()["outputs"]["y"]["data"] == [2]
    return f"on a full disk: an upload {upload}, a rollback {rollback}, a delete {delete}"


TRIALS = (
    swaps,
    rollouts,
    beside_a_shadow,
    kills,
    load_cycles,
    many_models,
    training_beside_serving,
    full_disk,
)
