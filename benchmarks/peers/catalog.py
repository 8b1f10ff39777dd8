"""Each peer's packages, command, routes and candidate configurations."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import routes
from benchmarks.routes import Route
from benchmarks.workloads import Workload

CORES = len(os.sched_getaffinity(0))
SCRIPTS = Path(__file__).parent


@dataclass(frozen=True)
class Config:
    workers: int
    threads: int  # ONNX Runtime's, in each worker; 0 is its default
    batch: int = 1
    spin: bool = True  # idle engine threads poll for work, as they do by default
    off_loop: bool = False  # the model runs on a thread beside the event loop

    def __str__(self) -> str:
        if not self.threads:
            return "defaults"
        parts = [f"{self.workers}\N{MULTIPLICATION SIGN}{self.threads}"]
        parts += [f"batch {self.batch}"] * (self.batch > 1)
        parts += ["no spinning"] * (not self.spin) + ["off the loop"] * self.off_loop
        return ", ".join(parts)


DEFAULTS = Config(workers=1, threads=0)
THREADS = Config(workers=1, threads=CORES)
WORKERS = Config(workers=CORES, threads=1)
QUIET_THREADS = replace(THREADS, spin=False)
BATCHED_THREADS = replace(THREADS, batch=32)
BATCHED_WORKERS = replace(WORKERS, batch=16)
SMALL_BATCHES = replace(WORKERS, batch=8)

_UNBATCHED = (THREADS, WORKERS)
_BATCHED = (*_UNBATCHED, BATCHED_WORKERS, BATCHED_THREADS)
# Engine threads have nothing to do for tiny, and images gain nothing in the engine from a batch.
# A compiled front is cheap enough for the finer choices to matter.
_COMPILED_FRONT = {
    "tiny": (*_BATCHED, SMALL_BATCHES),
    "mlp": (*_BATCHED, QUIET_THREADS),
    "text": (*_BATCHED, SMALL_BATCHES),
    "image": (*_UNBATCHED, QUIET_THREADS, SMALL_BATCHES),
}
_PYTHON_FRONT = {
    "tiny": (*_UNBATCHED, BATCHED_THREADS),
    "mlp": _BATCHED,
    "text": (*_UNBATCHED, SMALL_BATCHES),
    "image": _UNBATCHED,
}


def _always(*configs: Config) -> dict[str, tuple[Config, ...]]:
    return dict.fromkeys(_PYTHON_FRONT, configs)


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    packages: tuple[str, ...]  # the first is the server, and names the environment
    configs: dict[str, tuple[Config, ...]]
    route: Route
    batched_route: Route | None = None
    binary_route: Route | None = None
    launcher: tuple[str, ...] = ()  # where the script does not start the server itself

    def candidates(self, workload: Workload) -> list[Config]:
        # On one core, several are the same.
        return list(dict.fromkeys(self.configs[workload.name.partition("-")[0]]))

    def route_for(self, workload: Workload, config: Config) -> Route:
        if config.batch > 1 and self.batched_route:
            return self.batched_route
        return self.binary_route if workload.binary and self.binary_route else self.route

    def arguments(self, port: int) -> list[str]:
        """For the Python of its environment."""
        script = SCRIPTS / f"{self.name.replace('-', '_')}_app.py"
        return [part.format(port=port) for part in self.launcher] or [str(script)]


_UVICORN = ("uvicorn==0.58.0", "httptools==0.9.0")
_UVLOOP = (*_UVICORN, "uvloop==0.24.0")
_FASTAPI = ("fastapi==0.168.4", *_UVLOOP)

PEERS = {
    peer.name: peer
    for peer in (
        Peer("mosec", "mosec", ("mosec==0.9.8",), _COMPILED_FRONT, routes.MOSEC),
        Peer(
            "triton",
            "Triton, Python backend",
            ("nvidia-pytriton==0.7.0",),
            _COMPILED_FRONT,
            routes.V2,
        ),
        Peer(
            "fastapi",
            "FastAPI, tuned",
            _FASTAPI,
            _always(*_UNBATCHED, QUIET_THREADS, replace(WORKERS, off_loop=True)),
            routes.OPAQUE,
        ),
        Peer(
            "plain-fastapi",
            "FastAPI, as usually written",
            _FASTAPI,
            _always(DEFAULTS),
            routes.PLAIN,
            binary_route=routes.PLAIN_BYTES,
        ),
        Peer(
            "bentoml",
            "BentoML",
            ("bentoml==1.4.40", *_UVLOOP),
            _PYTHON_FRONT,
            routes.OPAQUE,
            batched_route=routes.BENTOML_BATCHED,
            launcher=(
                *("-m", "bentoml", "serve", "bentoml_app:Model", f"--working-dir={SCRIPTS}"),
                *("--host=127.0.0.1", "--port={port}", "--timeout-keep-alive=60"),
            ),
        ),
        Peer(
            "kserve",
            "KServe",
            ("kserve==0.21.0", *_FASTAPI),
            _always(*_UNBATCHED),
            routes.KSERVE_V1,
        ),
        Peer(
            "mlserver",
            "MLServer",
            ("mlserver==1.7.1", *_UVICORN, "uvloop==0.21.0"),  # its workers fail on a later uvloop
            _PYTHON_FRONT,
            routes.OPAQUE,
            batched_route=routes.V2,
        ),
        Peer("litserve", "LitServe", ("litserve==0.2.19", *_FASTAPI), _PYTHON_FRONT, routes.OPAQUE),
    )
}
