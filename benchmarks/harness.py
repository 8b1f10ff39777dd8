"""Start a server, and drive it with wrk."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

_SCRIPT = Path(__file__).with_name("load.lua")
_PATIENCE = 30  # seconds for one reply


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Running:
    url: str
    process: subprocess.Popen
    ready_seconds: float

    def pids(self) -> list[int]:
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text()
        return [self.process.pid, *map(int, children.split())]

    def memory_mb(self, measure: str = "VmRSS") -> list[float]:
        """For each process. `VmHWM` is the peak."""
        found = []
        for pid in self.pids():
            with suppress(OSError, IndexError):  # it has just ended
                status = Path(f"/proc/{pid}/status").read_text()
                found.append(int(status.split(f"{measure}:")[1].split()[0]) * 1024 / 1e6)
        return found


def shapeserve(path: Path, *flags: object) -> list[str]:
    return [sys.executable, "-m", "shapeserve", "serve", str(path), *map(str, flags)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command: list[str], **env: str) -> Iterator[Running]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log, httpx.Client() as client:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--port", str(port)], env=os.environ | env, stdout=log, stderr=log
        )
        try:
            while not _is_ready(client, url):
                if process.poll() is not None or time.perf_counter() - started > 120:
                    log.seek(0)
                    raise RuntimeError(f"the server did not become ready:\n{log.read()}")
                time.sleep(0.02)
            yield Running(url, process, time.perf_counter() - started)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def _is_ready(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health/ready").is_success
    except httpx.TransportError:
        return False


def drive(
    url: str,
    request: Request | Sequence[Request],
    connections: int,
    seconds: float,
    *,
    drain: bool = False,
) -> dict[str, float]:
    """Several requests take turns, with the path and headers of the first.

    With `drain`, the requests in flight at the end are waited for and counted. A short run
    otherwise understates a server that is slow or answers in batches, and leaves it busy.
    """
    requests = [request] if isinstance(request, Request) else request
    with tempfile.TemporaryDirectory() as folder:
        for number, each in enumerate(requests, start=1):
            Path(folder, str(number)).write_bytes(each.body)
        settings = {"FOLDER": folder, "BODIES": len(requests), "CONNECTIONS": connections}
        if drain:
            settings["DRAIN_AFTER"] = seconds
        options = ["-t1", f"-c{connections}", f"--timeout={_PATIENCE}s", f"-s{_SCRIPT}"]
        options.append(f"-d{math.ceil(seconds) + _PATIENCE * drain}s")
        options += [f"-H{name}: {value}" for name, value in requests[0].headers.items()]
        result = subprocess.run(
            ["wrk", *options, url + requests[0].path],
            env=os.environ | {f"LOAD_{name}": str(value) for name, value in settings.items()},
            capture_output=True,
            text=True,
            check=True,
        )
    return json.loads(result.stdout.splitlines()[-1])
