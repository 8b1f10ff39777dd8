"""What Ray adds to each request: one replica beside one plain worker, both with one thread.

Run it as `scripts/loopback_only.sh python -m benchmarks.ray_cost`.
"""

import argparse
import io
import json
import tempfile
from pathlib import Path

import httpx
import numpy as np
import onnxruntime as ort

from benchmarks.harness import Request, drive, serving, shapeserve
from benchmarks.workloads import Workload, prepare
from tests.support.ray_cluster import ray_cluster, require_loopback_only

NAMES = ("tiny", "mlp", "image-binary")
CONNECTIONS = 32


def request_for(workload: Workload) -> Request:
    [array] = workload.feeds.values()
    path = f"/models/{workload.name}/predict"
    if not workload.binary:
        return Request(path, json.dumps({"inputs": array.tolist()}).encode())
    np.save(body := io.BytesIO(), array)
    return Request(path, body.getvalue(), {"Content-Type": "application/octet-stream"})


def measure(url: str, workload: Workload, seconds: int) -> tuple[float, float]:
    """Requests a second at many connections, and the median milliseconds at one."""
    request = request_for(workload)
    [expected] = ort.InferenceSession(workload.model).run(None, workload.feeds)
    reply = httpx.post(url + request.path, content=request.body, headers=request.headers)
    [answer] = reply.raise_for_status().json()["outputs"].values()
    np.testing.assert_allclose(answer["data"], expected, atol=1e-4 * np.abs(expected).max())
    alone = drive(url, request, 1, seconds / 2, drain=True)
    loaded = drive(url, request, CONNECTIONS, seconds, drain=True)
    if any(run["refused"] or run["broken"] for run in (alone, loaded)):
        raise RuntimeError(f"requests failed: {alone}, {loaded}")
    return loaded["per_second"], alone["median_ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3)
    seconds = parser.parse_args().seconds
    require_loopback_only()
    workloads = [prepare(name) for name in NAMES]
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads:
            Path(folder, f"{workload.name}.onnx").symlink_to(workload.model.absolute())
        # One after the other, since an idle cluster takes a share of the cores too.
        with serving(shapeserve(Path(folder), "--workers=1", "--threads=1")) as server:
            plain = [measure(server.url, workload, seconds) for workload in workloads]
        with (
            ray_cluster({"num_cpus": 1}) as cluster,
            serving(shapeserve(Path(folder), "--ray", cluster.address), **cluster.env) as server,
        ):
            on_ray = [measure(server.url, workload, seconds) for workload in workloads]

    print(f"Requests a second at {CONNECTIONS} connections / median ms at one connection\n")
    print("| Workload | One worker | One replica | Rate kept | Added ms |")
    print("|---|---|---|---|---|")
    for name, (rate, ms), (ray_rate, ray_ms) in zip(NAMES, plain, on_ray, strict=True):
        print(
            f"| {name} | {rate:,.0f} / {ms:.2f} | {ray_rate:,.0f} / {ray_ms:.2f} "
            f"| {ray_rate / rate:.0%} | {ray_ms - ms:.1f} ({ray_ms / ms:.1f}x) |"
        )


if __name__ == "__main__":
    main()
