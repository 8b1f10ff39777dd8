"""Each client has an environment of its own, since their protobuf modules cannot be together."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.graphs import ROOT

PROGRAMS = Path(__file__).parent / "programs"
TRITON = "tritonclient[http,grpc]==2.75.0"
PACKAGES = {
    "triton": [TRITON],
    "kserve": ["kserve==0.21.0"],
    "mindspore": ["mindspore==2.10.0", "numpy<2"],
    "together": [TRITON, "--editable", f"{ROOT}[grpc]"],
}


def run(*command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, timeout=900
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="session")
def python_with():
    """The interpreter of an environment, which is made on first use and then kept."""

    def python(name):
        path, uv = ROOT / ".tools/clients" / name, [sys.executable, "-m", "uv", "--quiet"]
        run(*uv, "venv", "--allow-existing", "--python", sys.executable, path)
        run(*uv, "pip", "install", "--python", path, *PACKAGES[name])
        return path / "bin/python"

    return python


@pytest.fixture(scope="session")
def run_program(python_with):
    """Runs one of programs/, which assert for themselves, and gives what it printed."""
    return lambda name, program, *arguments: run(python_with(name), PROGRAMS / program, *arguments)
