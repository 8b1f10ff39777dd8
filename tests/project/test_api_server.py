"""The manifests, applied to a real API server and its controllers. No node runs their pods."""

import copy
import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.graphs import ROOT
from tests.support.manifests import manifest
from tests.support.manual import example, steps
from tests.support.ray_cluster import free_port, require_loopback_only
from tests.support.server import eventually

pytestmark = pytest.mark.deploy
PATIENCE = 180


def kubectl(*arguments, given=None):
    text = given and json.dumps(given)
    command = ["kubectl", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)


def get(*what):
    return json.loads(kubectl("get", *what, "--output=json").stdout)


def complaints(document):
    result = kubectl("create", "--dry-run=server", "--filename=-", given=document)
    assert result.stderr or result.returncode == 0
    return result.stderr


def pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}


def write_credentials(folder, url):
    key, token = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex()
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "accounts.key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": url, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "config").write_text(json.dumps(config))


@pytest.fixture(scope="module", autouse=True)
def _control_plane(tmp_path_factory):
    require_loopback_only()
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    write_credentials(folder, f"https://127.0.0.1:{port}")

    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))

        def start(program, **options):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            process = subprocess.Popen([program, *flags], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        start("etcd", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls=peers)
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # which would refuse a loopback address
            secure_port=port,
            cert_dir=folder,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="test",
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
        )
        eventually(lambda: kubectl("get", "--raw=/readyz").stdout == "ok", PATIENCE)
        start("kube-controller-manager", kubeconfig="config", secure_port=0, leader_elect="false")
        eventually(lambda: kubectl("get", "serviceaccount/default").returncode == 0, PATIENCE)
        strictest = [f"pod-security.kubernetes.io/{how}=restricted" for how in ("enforce", "warn")]
        kubectl("label", "namespace/default", *strictest).check_returncode()
        yield


def test_the_manuals_commands_make_two_pods_that_the_service_and_the_budget_cover():
    script = "\n".join(command for command, _ in steps(example("docs/scaling.md", "$ kubectl")))

    result = subprocess.run(["sh", "-ec", script], cwd=ROOT, capture_output=True)

    assert (result.returncode, result.stderr) == (0, b"")  # not even a warning
    selector = get("service/shapeserve")["spec"]["selector"]
    labels = ",".join(f"{name}={value}" for name, value in selector.items())
    # The second is the autoscaler's doing.
    eventually(lambda: len(get("pods", "--selector", labels)["items"]) == 2, PATIENCE)
    eventually(lambda: get("pdb/shapeserve")["status"]["expectedPods"] == 2, PATIENCE)
    kubectl("apply", "--filename", ROOT / "deploy/server.yaml").check_returncode()
    assert get("deployment/shapeserve")["spec"]["replicas"] == 2


def test_the_pods_of_kuberay_and_kserve_would_be_admitted():
    """Their operators add to these, and are not here."""
    cluster, runtime = (
        manifest("RayService")["spec"]["rayClusterConfig"],
        manifest("ServingRuntime"),
    )
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    specs = [group["template"]["spec"] for group in groups]
    specs.append({key: runtime["spec"][key] for key in ("containers", "volumes")})

    assert [complaints(pod(spec)) for spec in specs] == [""] * 3


def test_the_api_server_notices_mistakes():
    spec = manifest("Deployment")["spec"]["template"]["spec"]
    lax = copy.deepcopy(spec)
    del lax["containers"][0]["securityContext"]

    assert "violates PodSecurity" in complaints(pod(lax))
    assert "unknown field" in complaints(pod(spec | {"enableServiceLink": False}))
    assert 'Not found: "models"' in complaints(pod(spec | {"volumes": []}))
