"""Start a server, and drive it with wrk."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx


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


@contextmanager
def serving(command: list[str], **env: str) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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


_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(%s, "rb"):read("*a")
%s
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format(
    '\\n{"per_second": %%f, "median_ms": %%f, "p99_ms": %%f, "refused": %%d, "broken": %%d}',
    (summary.requests - e.status) / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    e.status, e.connect + e.read + e.write + e.timeout))
end
"""


def drive(url: str, request: Request, connections: int, seconds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        body, script = Path(folder, "body"), Path(folder, "script.lua")
        body.write_bytes(request.body)
        headers = [f'wrk.headers["{name}"] = "{value}"' for name, value in request.headers.items()]
        script.write_text(_SCRIPT % (json.dumps(str(body)), "\n".join(headers)))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"-s{script}"]
        result = subprocess.run(
            ["wrk", *options, url + request.path], capture_output=True, text=True, check=True
        )
    return json.loads(result.stdout.splitlines()[-1])
