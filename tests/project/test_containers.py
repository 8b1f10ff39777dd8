"""The images, run by Podman. `make test-deploy` builds them first."""

import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.support.containers import ENV, IMAGE, RAY_IMAGE, podman
from tests.support.graphs import ROOT, graph, scale
from tests.support.manifests import bearer, manifest, variables
from tests.support.ray_cluster import require_loopback_only
from tests.support.server import eventually, folder_of, output, refusal

pytestmark = pytest.mark.deploy
PATIENCE = 180
SAMPLE = (ROOT / "examples/digits.json").read_bytes()
# Its operator needs one of the image's locales.
LOWER = graph(
    '(string[N] x) => (string[M] y) { y = StringNormalizer <case_change_action = "LOWER"> (x) }'
)


@pytest.fixture
def client():
    require_loopback_only()
    headers = {"connection": "close"}  # since containers come and go
    options = {"headers": headers, "timeout": 60, "trust_env": False}
    with httpx.Client(base_url="http://127.0.0.1:8000", **options) as client:
        yield client


@pytest.fixture
def compose(tmp_path):
    address = f"unix://{tmp_path}/socket"
    env = os.environ | ENV | {"DOCKER_HOST": address, "SHAPESERVE_ADMIN_KEY": "the-admin-key"}

    def compose(*arguments):
        command = ["docker-compose", "--project-name=trial", *arguments]
        subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=PATIENCE)

    podman("tag", IMAGE, "docker.io/library/trial-shapeserve")  # as Compose would name it
    with ExitStack() as stack:
        engine = subprocess.Popen(["podman", "system", "service", "--time=600", address], env=env)
        stack.enter_context(engine)
        stack.callback(engine.terminate)
        eventually((tmp_path / "socket").exists)
        stack.callback(compose, "down", "--volumes")
        yield compose


@contextmanager
def running(pod, *command, models):
    """The pod's container, with its user, limits on rights, variables and volumes."""
    [container] = pod["containers"]
    flags = ["--cap-drop=all", "--security-opt=no-new-privileges", "--read-only-tmpfs=false"]
    flags += ["--read-only"] * container["securityContext"].get("readOnlyRootFilesystem", False)
    flags += [f"--env={name}={value}" for name, value in variables(container).items()]
    for mount in container["volumeMounts"]:
        path = mount["mountPath"]
        flags.append(f"--volume={models}:{path}:ro" if mount.get("readOnly") else f"--tmpfs={path}")
    flags += [f"--user={pod['securityContext']['runAsUser']}", "--network=host", "--pull=never"]
    name = podman("run", "--detach", *flags, container["image"], *command).stdout.strip()
    try:
        yield name
    finally:
        print(podman("logs", name).stdout)  # pytest shows it if the test fails
        podman("rm", "--force", "--time=0", name)


def passes(client, path):
    with suppress(httpx.TransportError):
        return client.get(path).is_success


def is_healthy(container):
    return podman("healthcheck", "run", container, check=False).returncode == 0


def test_compose_serves_the_models_and_keeps_a_change_for_the_next_container(client, compose):
    name, up = "trial-shapeserve-1", ("up", "--detach", "--no-build", "--pull=never")

    compose(*up)

    eventually(lambda: is_healthy(name), PATIENCE)
    assert podman("exec", name, "id", "-u").stdout == "10001\n"
    assert output(client.post("/predict", content=SAMPLE), "scores").argmax() == 7
    refusal(client.put("/models/lower", content=LOWER), 401, "unauthorized")
    assert client.put("/models/lower", content=LOWER, headers=bearer("admin-key")).is_success
    compose("stop")
    assert podman("inspect", "--format={{.State.ExitCode}}", name).stdout == "0\n"

    compose(*up, "--force-recreate")
    eventually(lambda: passes(client, "/v2/health/ready"), PATIENCE)
    assert output(client.post("/models/lower/predict", json={"inputs": ["É"]})).item() == "é"


def test_the_deployments_container_runs_and_is_unhealthy_with_nothing_to_serve(client, tmp_path):
    pod = manifest("Deployment")["spec"]["template"]["spec"]
    [container] = pod["containers"]
    models = folder_of(tmp_path / "models", m=b"not a model")

    with running(pod, *container["command"], *container["args"], models=models) as name:
        eventually(lambda: passes(client, container["livenessProbe"]["httpGet"]["path"]), PATIENCE)
        assert not is_healthy(name)

        folder_of(models, m=scale(2))
        eventually(lambda: passes(client, container["startupProbe"]["httpGet"]["path"]), PATIENCE)
        assert is_healthy(name)
        reply = client.post("/predict", json={"inputs": [[1]]}, headers=bearer("api-key"))
        assert output(reply) == 2
        assert client.put("/models/n", content=scale(3), headers=bearer("admin-key")).is_success
        podman("exec", name, *container["lifecycle"]["preStop"]["exec"]["command"])


def test_rays_image_has_the_extras_and_the_file_that_stops_metadata_requests(tmp_path):
    pod = manifest("RayService")["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    assert pod["containers"][0]["image"] == RAY_IMAGE
    script = "import PIL, pyarrow, tokenizers, shapeserve.cluster.ray.application"

    with running(pod, "sleep", "600", models=tmp_path) as name:
        podman("exec", name, "python", "-c", script)
        assert podman("exec", name, "sh", "-c", "cat ~/ray_bootstrap_config.yaml").stdout == "{}\n"
