"""Install each peer into an environment of its own, and start it there."""

import json
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
from uv import find_uv_bin

from benchmarks.harness import free_port
from benchmarks.peers.catalog import SCRIPTS, Config, Peer
from benchmarks.routes import Exam
from benchmarks.server import Server
from benchmarks.workloads import WORK, Workload

_LOADED_LINE = "a worker has loaded the model"
_NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",  # Triton's S3 client would ask for a region at start-up
    "BENTOML_DO_NOT_TRACK": "True",
    "OTEL_SDK_DISABLED": "true",
}


def _python(peer: Peer) -> Path:
    return WORK / "envs" / peer.packages[0].partition("==")[0] / "bin/python"


def install(peer: Peer) -> None:
    """With our own versions of ONNX Runtime and orjson. Does nothing the second time."""
    wanted = [*peer.packages, *(f"{name}=={version(name)}" for name in ("onnxruntime", "orjson"))]
    folder = _python(peer).parents[1]
    receipt, contents = folder / "installed.txt", "\n".join([sys.version, *wanted])
    if receipt.exists() and receipt.read_text() == contents:
        return
    print(f"Installing {peer.packages[0]}", flush=True)
    uv = [find_uv_bin(), "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
    # Compiled as pip would, or the peer's start-up would include that work.
    options = ["--compile-bytecode", "--python", _python(peer)]
    subprocess.run([*uv, "pip", "install", *options, *wanted], check=True)
    receipt.write_text(contents)


def start(peer: Peer, config: Config, workload: Workload, exam: Exam, **more: object) -> Server:
    """`more` is added to what the peer's script is told."""
    port = free_port()
    setup = asdict(config) | {
        "port": port,
        "model": str(workload.model),
        "binary": workload.binary,
        "inputs": {name: _spec(array) for name, array in workload.feeds.items()},
        "output": _spec(exam.answers[0]),
        "loaded_line": _LOADED_LINE,
        **more,
    }

    def ready(server: Server) -> bool:
        # An answer shows only that one worker is up.
        return config.workers == 1 or server.log().count(_LOADED_LINE) >= config.workers

    env = _NO_TELEMETRY | {
        "PEER_SETUP": json.dumps(setup),
        "PYTHONPATH": str(SCRIPTS),
        "BENTOML_HOME": str(WORK / "bentoml"),
    }
    return Server([str(_python(peer)), *peer.arguments(port)], port, exam, ready, env)


def _spec(array: np.ndarray) -> dict:
    return {"dtype": array.dtype.name, "shape": array.shape}
