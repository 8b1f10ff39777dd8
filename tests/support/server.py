"""A real `shapeserve serve` process on a free loopback port."""

import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

SHAPESERVE = [sys.executable, "-m", "shapeserve"]


def eventually(check, seconds=30):
    """The first truthy result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return result


def folder_of(folder, **models):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        (folder / f"{name}.onnx").write_bytes(model)
    return folder


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def output(reply, name="y"):
    assert reply.status_code == 200, reply.text
    tensor = reply.json()["outputs"][name]
    dtype = object if tensor["dtype"] == "string" else tensor["dtype"]
    return np.array(tensor["data"], dtype).reshape(tensor["shape"])


def refusal(reply, status, code):
    """The error's body, after checking all that every error has in common."""
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    assert reply.headers["content-type"] == "application/json"
    assert not re.search(r"Traceback|/tmp/|site-packages|onnxruntime_src", reply.text)
    return reply.json()


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def is_alive(pid):
    try:
        return process_state(pid) != "Z"
    except OSError:
        return False


class _OneThreadAConnection(httpx.BaseTransport):
    """In a pool that threads share, httpx may close a connection that another has just taken."""

    def __init__(self, verify):
        self._tls, self._idle = httpx.create_ssl_context(verify, trust_env=False), []

    def handle_request(self, request):
        try:
            transport = self._idle.pop()
        except IndexError:
            transport = httpx.HTTPTransport(self._tls)
        try:
            with closing(transport.handle_request(request)) as response:
                response.read()
            return response
        finally:
            self._idle.append(transport)

    def close(self):
        for transport in self._idle:
            transport.close()


class Server(httpx.Client):
    """The process, and a client for it."""

    def __init__(
        self, path, *flags, env=None, wait=True, command=None, cwd=None, verify=True, **options
    ):
        transport = _OneThreadAConnection(verify)
        super().__init__(timeout=60, trust_env=False, transport=transport, **options)
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self._wait = wait
        self.process = subprocess.Popen(
            command or [*SHAPESERVE, "serve", str(path), *map(str, flags)],
            env=os.environ
            | {"SHAPESERVE_PORT": "0", "SHAPESERVE_WORKERS": "1", "SHAPESERVE_POLL_SECONDS": "0.1"}
            | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=self._log,
            process_group=0,  # so that a server under `make` ends too
        )
        self._scheme = "https" if "--tls-cert" in flags else "http"

    def __enter__(self):
        super().__enter__()
        try:
            self.port = int(eventually(self._logged_port, 600))
            self.base_url = f"{self._scheme}://127.0.0.1:{self.port}"
            if self._wait:
                eventually(lambda: "still loading" not in self.get("/health/ready").text, 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log)  # pytest shows it if the test fails
        self._log.close()

    def _logged_port(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on \S+ port (\d+)", self.log)
        return found and found[1]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def grpc_address(self):
        return "127.0.0.1:" + re.search(r"gRPC is on port (\d+)", self.log)[1]

    @property
    def children(self):
        pid = self.process.pid
        return [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]

    def predict(self, model, inputs, **fields):
        return self.post("/predict", json={"model": model, "inputs": inputs, **fields})

    def resize(self, model, inputs, **options):
        return self.post(f"/models/{model}/resize", json={"inputs": inputs, **options})

    def upload(self, model, content, **query):
        return self.put(f"/models/{model}", content=content, params=query)

    def info(self, model):
        return self.get(f"/models/{model}").json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"shapeserve_{name}" and labels.items() <= sample.labels.items()
        )
