"""Install and start Shapeserve, Infinity and llama.cpp's server for one load."""

import subprocess
from base64 import b64decode
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.harness import Request, free_port
from benchmarks.peers.catalog import CORES
from benchmarks.routes import Route
from benchmarks.server import Server, start_shapeserve
from benchmarks.text.loads import EMBEDDER, Load
from benchmarks.workloads import WORK
from tests.support.environments import environment

# optimum 2 does not find the model's file, and a later pyarrow refuses its NumPy.
INFINITY = [
    *("infinity-emb[server,optimum,torch]==0.0.78", "torch==2.13.0", "optimum==1.24.0"),
    *("transformers<4.49", "onnxruntime==1.32.0", "pyarrow<20"),
]
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
_EXACT, _APPROXIMATE = 1e-4, 5e-3  # ours must be the first
_ROUGH = 0.03  # for int8
_INFINITYS_SCORES = 0.2  # they are up to 0.05 off, and its speed is still worth knowing
_SLOTS = 16

Entrant = tuple[Server, list[Request]]


def _vectors(reply: dict) -> list:
    items = sorted(reply["data"], key=lambda item: item["index"])
    return [np.frombuffer(b64decode(item["embedding"]), "<f4") for item in items]


def _scores(reply: dict) -> list:
    return [item["relevance_score"] for item in sorted(reply["results"], key=lambda r: r["index"])]


def _route(load: Load, prefix: str) -> Route:
    path, read = ("rerank", _scores) if load.query else ("embeddings", _vectors)
    return Route(f"{prefix}/{path}", None, read)


def shapeserve(load: Load) -> Entrant:
    route, name = _route(load, "/v1"), "model" if load.query else EMBEDDER
    path, state = load.folder / "onnx/model.onnx" if load.query else f"hf://{EMBEDDER}", "state"
    exam = load.exam(route, name, _EXACT)
    server = start_shapeserve(path, exam, env={"SHAPESERVE_STATE_DIR": state})
    return server, load.bodies(route.path, name)


def shapeserve_int8(load: Load) -> Entrant | None:
    if load.query:
        return None
    (folder := WORK / "text/int8").mkdir(parents=True, exist_ok=True)
    if not (folder / "model").exists():
        (folder / "model").symlink_to(load.folder)
    (folder / "model.toml").write_text('precision = "int8"\npooling = "mean"\nnormalize = true')
    exam = load.exam(route := _route(load, "/v1"), "model", _ROUGH)
    return start_shapeserve(folder, exam), load.bodies(route.path, "model")


def infinity(load: Load) -> Entrant:
    program, port = environment("peers/infinity", INFINITY).with_name("infinity_emb"), free_port()
    command = [program, "v2", "--model-id", load.folder if load.query else EMBEDDER]
    command += ["--served-model-name", "model", "--engine", "optimum", "--device", "cpu"]
    command += ["--pooling-method", "mean", "--onnx-do-not-prefer-quantized", "--no-model-warmup"]
    command += ["--host", "127.0.0.1", "--port", port, "--log-level", "warning"]
    return _peer(command, port, load, _route(load, ""))


def llama_cpp(load: Load) -> Entrant | None:
    """None for reranking, since `to_gguf.py` writes only the embedder."""
    if load.query:
        return None
    prefix, model, port = WORK / "envs/llama.cpp", WORK / "text/minilm.gguf", free_port()
    if not (prefix / "bin/llama-server").exists():
        create = ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, "llama.cpp=9222=cpu*"], check=True)
    if not model.exists():
        source = snapshot_download("sentence-transformers/all-MiniLM-L6-v2")
        python = environment("peers/gguf", ["gguf", "safetensors"])
        subprocess.run([python, Path(__file__).with_name("to_gguf.py"), source, model], check=True)
    command = [prefix / "bin/llama-server", "-m", model, "--embeddings", "--pooling", "mean"]
    command += ["-t", CORES, "-np", _SLOTS, "-c", 512 * _SLOTS, "-b", 512, "-ub", 512]
    command += ["--host", "127.0.0.1", "--port", port, "--log-disable", "--offline"]
    command += ["--threads-http", 2 * load.connections]  # each connection holds one
    return _peer(command, port, load, _route(load, "/v1"))


def _peer(command: list, port: int, load: Load, route: Route) -> Entrant:
    exam = load.exam(route, "model", _INFINITYS_SCORES if load.query else _APPROXIMATE)
    server = Server([*map(str, command)], port, exam, lambda server: True, _NO_TELEMETRY)
    return server, load.bodies(route.path, "model")


SERVERS = {
    "Shapeserve": shapeserve,
    "int8": shapeserve_int8,
    "Infinity": infinity,
    "llama.cpp": llama_cpp,
}
