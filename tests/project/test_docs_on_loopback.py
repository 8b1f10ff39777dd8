"""The manual's commands that start Ray or listen on every address, with only loopback."""

import os
import shlex
import subprocess
from contextlib import suppress

import httpx
import numpy as np
import pytest

from tests.support.graphs import scale
from tests.support.manifests import rooted
from tests.support.manual import ACTIVATED, example, steps
from tests.support.ray_cluster import ray_cluster, require_loopback_only
from tests.support.rpc import Client
from tests.support.server import eventually, folder_of, output

pytestmark = pytest.mark.cluster

DEFAULTS = ACTIVATED | {"SHAPESERVE_PORT": "", "SHAPESERVE_WORKERS": ""}
DASHBOARD = "http://127.0.0.1:8265"


def test_the_command_in_place_of_tritonserver_serves_on_its_ports(serve, tmp_path):
    require_loopback_only()
    folder_of(tmp_path / "models/m/1", model=scale(2))
    command = rooted(example("docs/triton.md", "shapeserve serve"), tmp_path)

    server = serve(None, command=shlex.split(command), env=DEFAULTS)

    assert (server.port, server.grpc_address) == (8000, "127.0.0.1:8001")
    assert output(server.predict("m", [[1]])) == 2
    with Client(server) as client:
        assert client.infer("m", x=np.float32([[1]])) == 2


def test_both_ways_to_deploy_on_ray_give_two_replicas(serve, tmp_path):
    [(command, _)] = steps(example("docs/scaling.md", "$ shapeserve serve"))
    config = example("docs/scaling.md", "http_options")
    models = folder_of(tmp_path / "models", m=scale(2))
    command, config = (text.replace("/shared/models", str(models)) for text in (command, config))
    (file := tmp_path / "serve.yaml").write_text(config)

    with ray_cluster({"num_cpus": 2, "include_dashboard": True}) as cluster:
        env = DEFAULTS | cluster.env
        server = serve(None, command=shlex.split(command), env=env)

        def wait_for_two_replicas():
            replicas = set()

            def both_answered():
                with suppress(httpx.TransportError):  # until Ray's proxy is up
                    if (reply := server.predict("m", [[1]])).is_success:
                        assert output(reply) == 2
                        replicas.add(reply.headers["x-replica"])
                return len(replicas) == 2

            eventually(both_answered, 300)
            return replicas

        first = wait_for_two_replicas()
        server.process.terminate()
        assert server.process.wait(300) == 0

        subprocess.run(["serve", "deploy", "-a", DASHBOARD, file], env=os.environ | env, check=True)
        assert not first & wait_for_two_replicas()
