"""Python environments for programs whose packages cannot be beside ours."""

import os
import subprocess
import sys

from tests.support.graphs import ROOT


def run(*command, seconds=900):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, timeout=seconds
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def environment(name, packages):
    """Its interpreter. It is made on first use, and then kept."""
    path, uv = ROOT / ".tools" / name, [sys.executable, "-m", "uv", "--quiet"]
    # uv does not read pip's setting, which may hold a build of torch without CUDA.
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    run(*uv, "venv", "--allow-existing", "--python", sys.executable, path)
    run(*uv, "pip", "install", *links, "--python", path, *packages)
    return path / "bin/python"


def add_ons(name, packages):
    """A folder for PYTHONPATH, with packages that would disturb an environment's other users."""
    path, uv = ROOT / ".tools" / name, [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "pip", "install", "--no-deps", "--python", sys.executable, "--target", path, *packages)
    return path
