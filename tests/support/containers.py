"""The container images, built by Podman on stand-ins for their bases, so no registry is needed.

Run as a program, this file builds them. That needs Debian's packages and Python's, so it is done
before the tests enter their namespace.
"""

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

from tests.support.graphs import ROOT

STORE = Path(os.environ.get("IMAGES", ROOT / ".tools/images")).absolute()
IMAGE, RAY_IMAGE = "shapeserve:0.1.0", "shapeserve-ray:0.1.0"
# Settings and storage of its own, so that no stand-in takes the name of a user's real image.
ENV = {
    "HOME": str(STORE),
    "CONTAINERS_STORAGE_CONF": str(STORE / "storage.conf"),
    "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
    "PATH": f"{os.environ['PATH']}:/usr/sbin",  # for iptables
}

_ANY = {"": [{"type": "insecureAcceptAnything"}]}
_SETTINGS = {
    "storage.conf": (
        f'[storage]\ndriver = "overlay"\ngraphroot = "{STORE}/root"\nrunroot = "{STORE}/run"'
    ),
    # Podman's own limits are higher than some machines allow.
    ".config/containers/containers.conf": (
        '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]'
    ),
    ".config/containers/policy.json": json.dumps(
        {
            "default": [{"type": "reject"}],
            "transports": {"tarball": _ANY, "containers-storage": _ANY},
        }
    ),
}
# It trusts what this machine trusts, in case packages come through a proxy.
_PYTHON = """
FROM localhost/debian
COPY trusted.crt /etc/trusted.crt
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_CERT=/etc/trusted.crt
"""
# As in Ray's images, a user of that name owns the Python environment.
_RAY = f"""{_PYTHON}
RUN useradd --uid 1000 --gid 100 --create-home ray
USER 1000
RUN python -m venv /home/ray/env
ENV PATH=/home/ray/env/bin:$PATH HOME=/home/ray LANG=C.UTF-8
"""


def podman(*arguments, check=True):
    command = ["podman", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "text": True, "timeout": 1800}
    result = subprocess.run(command, env=os.environ | ENV, **options)
    assert not (check and result.returncode), result.stdout
    return result


def _build(name, file, context):
    # Only Docker's format keeps a health check.
    options = "--format=docker", "--pull=never", "--network=host"
    podman("build", *options, "--tag", name, "--file", file, context)


def _build_on_stand_in(name, file, stand_in):
    base = next(line for line in file.read_text().splitlines() if line.startswith("FROM "))
    (STORE / "base/Dockerfile").write_text(stand_in)
    _build(f"docker.io/{base.split()[1]}", STORE / "base/Dockerfile", STORE / "base")
    _build(name, file, ROOT)


def _build_all():
    for name, text in _SETTINGS.items():
        (STORE / name).parent.mkdir(parents=True, exist_ok=True)
        (STORE / name).write_text(text)
    if podman("image", "exists", "localhost/debian", check=False).returncode:
        packages = "--include=python3-venv,python-is-python3,ca-certificates"
        archive = STORE / "debian.tar"
        subprocess.run(["mmdebstrap", "--variant=minbase", packages, "trixie", archive], check=True)
        podman("import", "--quiet", archive, "localhost/debian")
        archive.unlink()
    (STORE / "base").mkdir(exist_ok=True)
    trusted = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    shutil.copy(trusted, STORE / "base/trusted.crt")
    _build_on_stand_in(IMAGE, ROOT / "Dockerfile", _PYTHON)
    _build_on_stand_in(RAY_IMAGE, ROOT / "deploy/ray.Dockerfile", _RAY)


if __name__ == "__main__":
    _build_all()
