"""Tables: `python -m benchmarks.tables [records] [scoring] [memory]`. `records` needs wrk."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pyarrow as pa
import pyarrow.csv as arrow_csv
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.ensemble import GradientBoostingClassifier

from benchmarks.harness import Request, free_port
from benchmarks.peers.catalog import CORES, SCRIPTS
from benchmarks.routes import JSON, NATIVE, Exam, Route
from benchmarks.server import CONNECTIONS, Server, exit_on_signals, start_shapeserve, stop

COLUMNS = [f"feature_{at}" for at in range(20)]
ROWS = 1_000_000
_LOADED = "the model is loaded"
_RECORDS = Route(
    "/predict",
    lambda feeds, binary: (json.dumps({"records": [_record(feeds["x"][0])]}).encode(), JSON),
    lambda reply: reply["records"][0]["probabilities"],
)


def _record(row: np.ndarray) -> dict[str, float]:
    return dict(zip(COLUMNS, row.tolist(), strict=True))


def _rows(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(count, len(COLUMNS))).round(4)


def write_model(path: Path) -> Path:
    """100 boosted trees of depth 5, about the size of LightGBM's default."""
    rows, noise = _rows(2000, seed=0), _rows(2000, seed=1)[:, 0]
    classes = rows[:, :10].sum(1) + (rows[:, 10:15] * rows[:, 15:]).sum(1) + noise > 0
    trees = GradientBoostingClassifier(max_depth=5, max_features=5, random_state=0)
    types = [("x", FloatTensorType([None, len(COLUMNS)]))]
    model = to_onnx(trees.fit(rows, classes * 1), initial_types=types, options={"zipmap": False})
    model.metadata_props.add(key="feature_names", value=json.dumps(COLUMNS))
    path.write_bytes(model.SerializeToString())
    return path


def _start_fastapi(model: Path, exam: Exam, workers: int) -> Server:
    port = free_port()
    setup = {"model": str(model), "port": port, "workers": workers, "threads": 1, "spin": True}
    setup |= {"off_loop": False, "loaded_line": _LOADED, "columns": COLUMNS}
    return Server(
        [sys.executable, str(SCRIPTS / "fastapi_records_app.py")],
        port,
        exam,
        lambda server: server.log().count(_LOADED) >= workers,
        {"PEER_SETUP": json.dumps(setup)},
    )


def records(model: Path, rounds: int, seconds: float) -> None:
    cases, session = [{"x": row[None]} for row in _rows(16, seed=2)], ort.InferenceSession(model)
    answers = [session.run(None, {"x": np.float32(case["x"])})[1] for case in cases]
    as_records, as_tensors = (Exam.of(way, cases, answers, False) for way in (_RECORDS, NATIVE))
    servers = [ours := start_shapeserve(model, as_records)]
    try:
        contestants: dict[str, tuple[Server, Exam]] = {
            "records": (ours, as_records),
            "tensors": (ours, as_tensors),
        }
        for workers in dict.fromkeys((CORES, 1)):
            servers.append(_start_fastapi(model, as_records, workers))
            contestants[f"FastAPI, workers: {workers}"] = servers[-1], as_records
        rates: dict[str, list[float]] = {name: [] for name in contestants}
        for turn in range(rounds):
            for name, (server, exam) in [*contestants.items()][:: -1 if turn % 2 else 1]:
                requests: list[Request] = [*exam.requests]
                rates[name].append(server.time(requests, CONNECTIONS, seconds)["per_second"])
        for server, exam in contestants.values():
            server.check(exam)
    finally:
        stop(servers)
    rate = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name}: {rate[name]:,.0f} a second ({min(each):,.0f} to {max(each):,.0f})")
    own, tensors = rate.pop("records"), rate.pop("tensors")
    print(f"records / best FastAPI: {own / max(rate.values()):.2f} (target 3)")
    print(f"records / tensors: {own / tensors:.2f} (target 0.7)")


def _write_csv(path: Path, millions: int) -> Path:
    """The same million rows, over and over."""
    table = pa.table([np.arange(ROWS), *_rows(ROWS, seed=3).T], ["id", *COLUMNS])
    options = arrow_csv.WriteOptions(include_header=False)
    arrow_csv.write_csv(table, rows := pa.BufferOutputStream(), options)
    with path.open("wb") as file:
        file.write(",".join(table.column_names).encode() + b"\n")
        file.writelines([rows.getvalue()] * millions)
    return path


def _ours(model: Path, source: Path, target: Path) -> list[object]:
    return ["-m", "shapeserve", "predict", model, source, "-o", target, "--keep", "id"]


def _measure(arguments: list[object]) -> tuple[float, float]:
    """Seconds, and peak megabytes. The kernel's figure at exit would count this process's too."""
    started, peak = time.perf_counter(), 0.0
    with subprocess.Popen([sys.executable, *map(str, arguments)]) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - started, peak


def scoring(model: Path, rounds: int) -> None:
    source = _write_csv(model.with_name("in.csv"), 1)
    own, other = model.with_name("ours.csv"), model.with_name("theirs.csv")
    commands = {
        "shapeserve predict": _ours(model, source, own),
        "pandas and ONNX Runtime": [SCRIPTS / "pandas_script.py", model, source, other],
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for turn in range(rounds):
        for name, command in [*commands.items()][:: -1 if turn % 2 else 1]:
            runs[name].append(_measure(command))
    got, expected = map(arrow_csv.read_csv, (own, other))
    for name in expected.column_names:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5)
    medians = {name: np.median(each, axis=0) for name, each in runs.items()}
    for name, (seconds, peak) in medians.items():
        print(f"{name}: {seconds:.2f} s, {peak:.0f} MB, for {source.stat().st_size / 1e6:.0f} MB")
    ours, theirs = (seconds for seconds, _ in medians.values())
    print(f"speed-up: {theirs / ours:.2f} (target 1.5)")


def memory(model: Path) -> None:
    for millions in 1, 10:
        source = _write_csv(model.with_name("in.csv"), millions)
        seconds, peak = _measure(_ours(model, source, model.with_name("ours.csv")))
        print(f"{millions * ROWS:,} rows: {seconds:.1f} s, {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["records", "scoring", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    exit_on_signals()
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "trees.onnx"))
        parts = {
            "records": lambda: records(model, options.rounds, options.seconds),
            "scoring": lambda: scoring(model, options.rounds),
            "memory": lambda: memory(model),
        }
        for name in options.parts:
            parts[name]()


if __name__ == "__main__":
    main()
