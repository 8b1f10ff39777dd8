"""What is refused before Ray is even imported."""

import sys

import pytest

from shapeserve.cli.ray_serve import build, run
from shapeserve.cluster.ray.settings import split_settings
from shapeserve.errors import InvalidSettings
from tests.cli.test_serve import failure
from tests.support.graphs import DIGITS


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ray": "local"}, "'local' is not the HOST:PORT"),
        ({"ray": ""}, "is not the HOST:PORT"),
        ({"ray": "ray://127.0.0.1:10001"}, "run this on one of its nodes"),
        ({"workers": 2}, "--workers does not work on Ray: .* use --replicas"),
        ({"lone_threads": 2}, "--lone-threads does not work on Ray"),
        ({"grpc_port": 0}, "--grpc-port does not work on Ray"),
        ({"tls_cert": "a.pem"}, "--tls-cert does not work on Ray"),
        ({"shared_memory": True}, "--shared-memory does not work on Ray"),
        ({"port": 0}, "--port 0 does not work on Ray"),
        ({"replicas": 3, "max_replicas": 2}, "cannot be less than --replicas"),
        ({"target_requests": 4}, "needs --max-replicas"),
        ({}, r"pip install 'shapeserve\[ray\]'"),
    ],
)
def test_what_cannot_work_is_explained(flags, message, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(InvalidSettings, match=message):
        run(*split_settings({"path": DIGITS, "ray": "auto"} | flags))


def test_a_variable_of_rays_cannot_turn_auto_into_a_new_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(InvalidSettings, match="'local' is not"):
        split_settings({"path": DIGITS, "ray": "auto"})


def test_replicas_without_ray_are_not_ignored():
    assert "--replicas needs --ray" in failure(DIGITS, SHAPESERVE_REPLICAS="2")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"admin_key": "secret"}, "dashboard; set SHAPESERVE_ADMIN_KEY"),
        ({"port": 80}, "under http_options"),
        ({"keep_alive_seconds": 80}, "keep_alive_timeout_s under http_options"),
        ({"replica": 2}, "did you mean 'replicas'"),
        ({"workers": 2}, "--workers does not work on Ray"),
    ],
)
def test_the_builder_explains_its_args(args, message):
    with pytest.raises(InvalidSettings, match=message) as refused:
        build({"path": str(DIGITS)} | args)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(
    ("flags", "cpus", "gpus"),
    [
        ({}, 1, 0),
        ({"threads": 4, "device": "CPU"}, 4, 0),
        ({"device": "cuda", "replica_cpus": 0.5}, 0.5, 1),
        ({"device": "webgpu"}, 1, 1),
        ({"device": "cuda:0", "replica_gpus": 0.25}, 1, 0.25),
        ({"device": "cuda:1", "replica_gpus": 2}, 1, 2),
    ],
)
def test_what_a_replica_reserves(flags, cpus, gpus):
    settings, layout = split_settings({"path": DIGITS} | flags)

    assert (layout.cpus(settings), layout.gpus(settings)) == (cpus, gpus)


@pytest.mark.parametrize("flags", [{"device": "cuda:1"}, {"device": "cuda", "replica_gpus": 0}])
def test_a_gpu_that_a_replica_would_not_see_is_refused(flags):
    settings, layout = split_settings({"path": DIGITS} | flags)

    with pytest.raises(InvalidSettings, match="not among a replica's"):
        layout.gpus(settings)
