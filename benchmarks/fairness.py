"""How long a tiny request takes while heavy ones keep the same worker busy."""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import Request, drive, serving, shapeserve
from benchmarks.workloads import prepare

_RAMP_SECONDS = 1


def request(model: str, feeds: dict[str, np.ndarray], rows: int = 1) -> Request:
    inputs = {name: np.repeat(array, rows, 0).tolist() for name, array in feeds.items()}
    return Request(f"/models/{model}/predict", json.dumps({"inputs": inputs}).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--seconds", type=int, default=8)
    arguments, flags = parser.parse_known_args()
    workloads = [prepare(name) for name in ("tiny", "text", "image-json")]
    tiny, text, image = workloads
    small = request(tiny.name, tiny.feeds)
    floods = {
        "text, 32 connections": (request(text.name, text.feeds), 32),
        "3 MB of JSON, 32 connections": (request(image.name, image.feeds), 32),
        "25 MB of JSON, 4 connections": (request(image.name, image.feeds, rows=8), 4),
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        for workload in workloads:
            Path(folder, f"{workload.name}.onnx").symlink_to(workload.model)
        with serving(shapeserve(Path(folder), "--workers", 1, *flags)) as server:

            def report(beside: str) -> None:
                run = drive(server.url, small, 1, arguments.seconds)
                print(f"| {beside} | {run['median_ms']:.1f} | {run['p99_ms']:.1f} |", flush=True)

            print("| Beside | Median, ms | p99, ms |\n|---|---|---|")
            report("Nothing")
            for name, (heavy, connections) in floods.items():
                seconds = arguments.seconds + 2 * _RAMP_SECONDS
                flood = pool.submit(drive, server.url, heavy, connections, seconds, drain=True)
                time.sleep(_RAMP_SECONDS)
                report(name)
                if (run := flood.result())["refused"] or run["broken"]:
                    raise RuntimeError(f"heavy requests failed: {run}")


if __name__ == "__main__":
    main()
