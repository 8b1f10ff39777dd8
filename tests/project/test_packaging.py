"""The committed product as users install it. No Docker engine is needed, and no image is built."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.graphs import DIGITS, ROOT
from tests.support.manual import ACTIVATED, check_step, example, lines
from tests.support.server import eventually, output, refusal

pytestmark = pytest.mark.packaging
SAMPLE = (ROOT / "examples/digits.json").read_bytes()
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def compose():
    has_plugin = not subprocess.run("docker compose version", shell=True).returncode
    return ["docker", "compose"] if has_plugin else ["docker-compose"]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(serve, clone, tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = f"git+{clone.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
        [package] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "-q", package)
    shutil.copy(DIGITS, tmp_path)

    server = serve(None, command=["venv/bin/shapeserve", "serve", "digits.onnx"])

    assert output(server.post("/predict", content=SAMPLE), "scores").argmax() == 7
    assert server.get("/docs").is_success
    assert server.get("/ui", follow_redirects=True).is_success
    assert not list(tmp_path.glob("venv/lib/*/site-packages/app"))
    job = server.post("/models/digits/train", json={"data": {"x": [[0] * 64], "label": [0]}})
    assert (job.status_code, "[train]" in job.json()["error"]) == (400, True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    ours = (p for p in packages.iterdir() if not p.name.startswith(("pip", "setuptools", "pkg_")))
    files = (file for top in ours for file in (top, *top.rglob("*")) if file.is_file())
    assert sum(file.stat().st_size for file in files) < 300e6
    hub = subprocess.run(
        ["venv/bin/shapeserve", "inspect", "hf://a/b"],
        capture_output=True,
        text=True,
        env=os.environ | {"XDG_STATE_HOME": str(tmp_path)},
    )
    assert "pip install 'shapeserve[remote]'" in hub.stderr


def test_every_dependency_has_a_wheel_for_the_newest_python():
    """So that an install there needs no compiler."""
    options = "--all-extras", "--only-binary=:all:", "--python-version=3.14"

    resolved = run(sys.executable, "-m", "uv", "pip", "compile", *options, ROOT / "pyproject.toml")

    assert "\nonnxruntime==" in resolved


def test_make_serve_in_a_fresh_clone_prints_a_curl_line_that_works(serve, clone):
    start, _ = lines(example("README.md", "make serve"))
    server = serve(None, command=start.split(), cwd=clone, env=ACTIVATED)

    line = eventually(lambda: re.search(r"curl .*", server.log))[0]

    assert '"outputs"' in run("sh", "-c", f"{line} --fail -sS")
    assert {info["state"] for info in server.get("/models").json()["models"]} == {"ready"}


def test_the_quick_start_installs_and_serves(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run("git", "clone", "-q", ROOT, tmp_path)
    install = example("docs/quick-start.md", "python3")
    start = example("docs/quick-start.md", "shapeserve")

    server = serve(None, command=["sh", "-ec", install + start], cwd=tmp_path, env=ACTIVATED)

    assert (tmp_path / ".venv/bin/shapeserve").exists()
    assert output(server.post("/predict", content=SAMPLE), "scores").argmax() == 7


def test_compose_knows_the_manuals_flags_and_services_and_passes_its_key(compose):
    export, up = lines(example("README.md", "export"))
    [up_on_cuda] = lines(example("docs/gpu.md", "docker compose"))
    words = f"{up} {up_on_cuda}".replace("docker compose up", "").split()

    known = run(*compose, "up", "--help").split()
    known += run(*compose, "--profile=cuda", "config", "--services", cwd=ROOT).split()

    assert set(words) <= set(known)
    script = f"{export}; {' '.join(compose)} config | grep -E 'ADMIN_KEY: \"?[0-9a-f]{{32}}'"
    check_step(script, "SHAPESERVE_ADMIN_KEY", cwd=ROOT)


def test_the_compose_file_is_valid(compose):
    env = os.environ | {"SHAPESERVE_ADMIN_KEY": "key", "COMPOSE_PROFILES": "cuda"}

    services = yaml.safe_load(run(*compose, "config", cwd=ROOT, env=env))["services"]

    service, cuda = services["shapeserve"], services["shapeserve-cuda"]
    assert f"AS {cuda['build']['target']}\n" in DOCKERFILE
    assert cuda["environment"] == service["environment"]
    assert service["environment"] == {
        "SHAPESERVE_ADMIN_KEY": "key",
        "SHAPESERVE_API_KEY": "",
        "SHAPESERVE_SEQUENCE_IDS": "true",
    }
    assert "127.0.0.1" in str(service["ports"])
    assert re.search(r"'read_only': True|/models:ro", str(service["volumes"][0]))


def test_the_images_command_and_health_check_work_with_its_environment(serve, tmp_path):
    env = dict(re.findall(r"^ENV (SHAPESERVE_\w+|LANG)=(.*)$", DOCKERFILE, re.MULTILINE))
    command, check = (
        json.loads(re.search(rf"^{line}.*?(\[.*\])$", DOCKERFILE, re.MULTILINE)[1])
        for line in ("CMD", "HEALTHCHECK")
    )
    assert (env["SHAPESERVE_HOST"], env["LANG"]) == ("0.0.0.0", "en_US.UTF-8")
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns(".*"))
    # The mounts and the address are this machine's; the keys are as Compose passes them.
    env |= {name: f"{tmp_path}{env[name]}" for name in ("SHAPESERVE_PATH", "SHAPESERVE_STATE_DIR")}
    env |= {"SHAPESERVE_HOST": "127.0.0.1", "SHAPESERVE_PORT": "0", "SHAPESERVE_WORKERS": ""}
    env |= {"SHAPESERVE_API_KEY": "", "SHAPESERVE_ADMIN_KEY": "key"}
    env |= ACTIVATED

    server = serve(None, command=command, env=env)

    run(*check, env=env | {"SHAPESERVE_PORT": str(server.port)})
    assert server.post("/predict", content=SAMPLE).is_success
    refusal(server.resize("digits", {"x": [8, 64]}), 401, "unauthorized")
    server.headers["authorization"] = "Bearer key"
    assert server.resize("digits", {"x": [8, 64]}).json()["persistent"]
    assert (tmp_path / "state/state.json").exists()
