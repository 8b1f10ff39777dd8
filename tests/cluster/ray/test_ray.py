"""Replicas on a real Ray cluster of several nodes."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import httpx
import numpy as np
import pytest

from shapeserve import Client
from tests.support.crowd import together, traffic
from tests.support.graphs import FOREVER, SLOW, dense, floats, graph, oracle, scale
from tests.support.manifests import bearer, manifest, rooted, variables
from tests.support.pipelines import COUNTER, COUNTER_STATE, sequence, with_settings
from tests.support.ray_cluster import free_port, ray_cluster
from tests.support.server import SHAPESERVE, Server, eventually, folder_of, output, refusal

pytestmark = pytest.mark.cluster
PATIENCE = 300  # Ray starts many processes, each of which imports Ray
NODE = {"num_cpus": 1, "num_gpus": 1}  # Ray takes a node's word for its GPUs
ONE_TRY = {"RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1"}  # so that a failed start ends sooner
API_KEY = "key-on-the-command-line"
WIDE = dense(8, 3)
# Slow enough for requests to queue, and bound by reading its weights, so that batching pays.
DEEP = graph(
    f"""(float[N, 1024] h0) => (float[N, 1024] h40) {{
        {" ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(40))}
    }}""",
    w=floats(1024, 1024) / 32,
)


def on_ray(cluster, path, *flags):
    return Server(path, "--ray", cluster.address, "--port", free_port(), *flags, env=cluster.env)


def stop(server):
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0


def from_replicas(count, send):
    """Every reply, until `count` replicas have given one."""
    replies = []

    def all_answered():
        replies.extend(together(lambda _: send(), range(4)))
        return len({reply.headers["x-replica"] for reply in replies}) >= count

    eventually(all_answered, PATIENCE)
    return replies


def answers(server, count, model):
    return {output(r).item() for r in from_replicas(count, lambda: server.predict(model, [[1]]))}


def failed_start(cluster, path, *flags, **options):
    command = [*SHAPESERVE, "serve", path, "--ray", cluster.address, *map(str, flags)]
    result = subprocess.run(
        command, env=os.environ | cluster.env, capture_output=True, text=True, **options
    )
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def files_holding(text, folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert any("serve" in file.parts for file in files)
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.fixture(scope="module")
def cluster():
    # With a replica beside the proxy, Ray's default would leave the other nodes idle.
    with ray_cluster({"num_cpus": 1}, NODE, NODE, **ONE_TRY) as cluster:
        yield cluster


@pytest.fixture(scope="class")
def server(cluster, tmp_path_factory):
    models = {"wide": WIDE, "counted": scale(1), "steady": scale(7)}
    folder = folder_of(tmp_path_factory.mktemp("models"), slow=SLOW, deep=DEEP, **models)
    # Polling is all but off, so nothing here passes by the luck of a poll.
    flags = ("--replicas=3", f"--api-key={API_KEY}", "--poll-seconds=3600")
    with on_ray(cluster, folder, *flags) as server:
        key = (folder / ".shapeserve/admin.key").read_text().strip()
        server.headers["authorization"] = f"Bearer {key}"
        yield server
        stop(server)


class TestThreeReplicas:
    def test_answers_are_onnx_runtimes_in_both_protocols(self, server):
        x = floats(5, 8)
        expected = oracle(WIDE, {"x": x})["y"]
        v2 = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}

        for reply in from_replicas(3, lambda: server.predict("wide", x.tolist())):
            np.testing.assert_allclose(output(reply), expected, atol=1e-5)
        for reply in from_replicas(3, lambda: server.post("/v2/models/wide/infer", json=v2)):
            [y] = reply.json()["outputs"]
            np.testing.assert_allclose(np.reshape(y["data"], y["shape"]), expected, atol=1e-5)

    def test_a_split_a_shadow_and_a_promotion_reach_every_replica(self, server):
        server.upload("rolled", scale(1))
        for k in 2, 3:
            server.upload("rolled", scale(k), stage=True)
        assert answers(server, 3, "rolled") == {1}

        server.put("/models/rolled/traffic", json={"split": {"2": 100}, "shadow": "3"})
        replies = from_replicas(3, lambda: server.predict("rolled", [[1]]))

        def counted():
            report = server.get("/models/rolled/traffic").json()["report"]
            return report["compared"] + report["skipped"] == len(replies)

        assert {(output(r).item(), r.headers["x-model-version"]) for r in replies} == {(2, "2")}
        eventually(counted, PATIENCE)
        server.post("/models/rolled/versions/3/promote")
        assert answers(server, 3, "rolled") == {3}
        server.delete("/models/rolled")

    def test_mistakes_are_explained_and_a_reply_has_one_request_id(self, server):
        assert refusal(server.predict("wide", [[1]]), 400, "shape_mismatch")["axis"] == 1
        reply = server.get("/nowhere", headers={"x-request-id": "mine"})
        refusal(reply, 404, "not_found")
        assert reply.headers.get_list("x-request-id") == ["mine"]

    def test_the_proxies_have_our_keep_alive_and_cannot_be_given_another(
        self, server, cluster, tmp_path
    ):
        message = failed_start(cluster, tmp_path, "--port", server.port, "--keep-alive-seconds=9")

        assert "keeps idle connections 620 s" in message

    def test_keys_guard_every_replica_and_are_not_in_rays_files(self, server, cluster):
        def as_caller(key, method, path):
            headers = {"authorization": f"Bearer {key}"}
            replies = from_replicas(3, lambda: server.request(method, path, headers=headers))
            return {reply.status_code for reply in replies}

        assert as_caller("wrong", "GET", "/models") == {401}
        assert as_caller("wrong", "GET", "/metrics") == {401}
        assert as_caller(API_KEY, "GET", "/models") == {200}
        assert as_caller(API_KEY, "POST", "/models/wide/unload") == {403}
        assert files_holding(API_KEY, cluster.home) == []
        # Ray's dashboard shows the command line that it read from here.
        assert API_KEY not in Path(f"/proc/{server.process.pid}/cmdline").read_text()

    def test_an_acknowledged_change_is_served_by_every_replica_at_once(self, server):
        for factor in (2, 3, 4):
            assert server.upload("changed", scale(factor)).is_success
            assert answers(server, 3, "changed") == {factor}

        assert server.resize("changed", {"x": [-1, 2]}).is_success
        for reply in from_replicas(3, lambda: server.predict("changed", [[1]])):
            refusal(reply, 400, "shape_mismatch")

    def test_bodies_of_many_chunks_pass_through_the_proxy_whole(self, server):
        model, x = dense(2048, 1024), floats(1024, 2048)  # 8 MiB each

        with Client(str(server.base_url), headers=server.headers, trust_env=False) as client:
            client.upload("large", model)
            y = client.predict("large", {"x": x})["y"]
            client.delete("large")

        np.testing.assert_allclose(y, oracle(model, {"x": x})["y"], atol=1e-3)

    def test_replicas_queue_more_than_rays_default_and_notice_callers_leave(self, server):
        body = json.dumps(FOREVER)
        request = (
            "POST /models/slow/predict HTTP/1.1\r\nhost: localhost\r\n"
            f"authorization: Bearer {API_KEY}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        )

        with ExitStack() as callers:
            for _ in range(30):
                caller = callers.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                caller.sendall(request.encode())
            eventually(lambda: server.metric("queue_depth", model="slow") > 3 * 5, 50)

        eventually(lambda: server.metric("queue_depth", model="slow") == 0, 50)

    def test_waiting_requests_are_batched(self, server):
        x = floats(1, 1024)

        def runs(measure):
            return server.metric(f"batch_size_{measure}", model="deep")

        with traffic(lambda: server.predict("deep", x.tolist()), 32) as replies:
            eventually(lambda: runs("sum") > runs("count"), 120)

        expected = oracle(DEEP, {"h0": x})["h40"]
        for reply in replies:
            np.testing.assert_allclose(output(reply, "h40"), expected, atol=1e-3)

    def test_metrics_are_the_total_whichever_replica_is_asked(self, server):
        def counted():
            return server.metric("requests_total", model="counted", outcome="ok")

        with traffic(lambda: server.predict("counted", [[1]])) as replies:
            eventually(lambda: len({reply.headers["x-replica"] for reply in replies[:]}) == 3)
            seen = [counted() for _ in range(15)]

        assert seen == sorted(seen)
        eventually(lambda: counted() == len(replies))
        assert {counted() for _ in range(10)} == {len(replies)}
        [stats] = server.get("/v2/models/counted/stats").json()["model_stats"]
        assert stats["inference_count"] == len(replies)
        line = f'nv_inference_request_success{{model="counted",version="1"}} {len(replies)}.0'
        assert line in server.get("/metrics").text
        eventually(lambda: server.metric("workers") == 3)
        assert server.metric("model_state", model="counted") == 1

    def test_proxies_that_listen_elsewhere_are_not_passed_over(self, server, cluster, tmp_path):
        message = failed_start(cluster, tmp_path, "--port", free_port())

        assert f"already listens on 127.0.0.1:{server.port}" in message
        assert answers(server, 3, "steady") == {7}

    def test_a_dead_node_costs_only_its_requests_in_flight(self, server, cluster):
        server.upload("steady", scale(8))
        clients = 6

        with traffic(lambda: server.predict("steady", [[1]]), clients) as replies:
            eventually(lambda: len(replies) > 50)
            counted = server.metric("requests_total", model="steady")
            cluster.kill_node(1)
            killed_at = len(replies)
            eventually(lambda: len(replies) > killed_at + 50, PATIENCE)

        answered = [reply for reply in replies if reply.is_success]
        assert len(replies) - len(answered) <= clients
        assert {output(reply).item() for reply in answered} == {8}
        assert server.upload("steady", scale(9)).is_success
        cluster.add_node(**NODE)
        assert answers(server, 3, "steady") == {9}
        eventually(lambda: server.metric("worker_restarts_total") >= 1, PATIENCE)
        assert server.metric("requests_total", model="steady") > counted


def test_replicas_are_added_under_load_and_serve_what_was_stored(cluster, tmp_path):
    scaling = ("--max-replicas=3", "--target-requests=1", "--upscale-seconds=1")
    with on_ray(cluster, folder_of(tmp_path, m=scale(1)), *scaling, "--replica-gpus=1") as server:
        # On one machine, a loopback server with no key would let this through.
        refusal(server.upload("m", scale(2)), 401, "unauthorized")
        key = (tmp_path / ".shapeserve/admin.key").read_text().strip()
        server.headers["authorization"] = f"Bearer {key}"
        server.upload("m", scale(2))
        assert server.metric("workers") == 1

        with traffic(lambda: server.predict("m", [[1]]), 12) as replies:
            # Of the three nodes, two have a GPU to give.
            eventually(lambda: server.metric("workers") == 2, PATIENCE)
            assert answers(server, 2, "m") == {2}
        assert {output(reply).item() for reply in replies} == {2}
        stop(server)


def test_a_second_command_takes_over_only_if_its_replicas_serve(tmp_path):
    old, new = folder_of(tmp_path / "old", m=scale(1)), folder_of(tmp_path / "new", m=scale(2))
    broken = folder_of(tmp_path / "broken", m=b"not a model")
    # A cluster of its own, since the proxies outlive a takeover and keep their port.
    with ray_cluster(NODE, NODE, **ONE_TRY) as cluster, on_ray(cluster, old) as first:
        replica, port = first.predict("m", [[1]]).headers["x-replica"], ("--port", first.port)

        with traffic(lambda: first.predict("m", [[1]]), 1) as replies:
            assert "every model failed to load; 'm'" in failed_start(cluster, broken, *port)
        replies.append(first.predict("m", [[1]]))
        assert {(output(r).item(), r.headers["x-replica"]) for r in replies} == {(1, replica)}

        with on_ray(cluster, new, *port) as second:
            stop(first)
            eventually(lambda: output(second.predict("m", [[1]])) == 2)
            stop(second)


def test_on_a_full_cluster_a_failed_takeover_is_undone(tmp_path):
    old, broken = folder_of(tmp_path / "old", m=scale(1)), folder_of(tmp_path / "new", m=b"junk")
    with (
        ray_cluster(NODE, **ONE_TRY) as cluster,
        on_ray(cluster, old, "--max-replicas=2") as server,
    ):
        assert "failed to load" in failed_start(cluster, broken, "--port", server.port)

        eventually(lambda: server.predict("m", [[1]]).is_success, PATIENCE)
        assert output(server.predict("m", [[1]])) == 1
        stop(server)
        assert "stopping once" in server.log


def test_with_a_read_only_state_folder_changes_and_sequence_ids_are_refused(cluster, tmp_path):
    # Below a file, nobody can write; permissions would not stop root.
    flags = ("--state-dir", tmp_path / "m.onnx/state", "--admin-key=key", "--max-replicas=2")
    folder = with_settings(folder_of(tmp_path, m=scale(2), sum=COUNTER), sum=COUNTER_STATE)
    with on_ray(cluster, folder, *flags) as server:
        server.headers["authorization"] = "Bearer key"

        start = server.predict("sum", [[1]], sequence=sequence("a", start=True))
        assert "no sequence ids" in refusal(start, 409, "invalid_state")["error"]
        refusal(server.upload("m", scale(3)), 503, "storage_failed")
        refusal(server.resize("m", {"x": [2, 2]}), 503, "storage_failed")
        assert output(server.predict("m", [[1]])) == 2
        stop(server)


def test_a_state_folder_that_the_nodes_do_not_share_stops_the_start(tmp_path):
    # One path, which is another folder for a process that was started elsewhere.
    flags = ("--state-dir=/proc/self/cwd/state", "--port", free_port())
    with chdir(folder_of(tmp_path / "node")), ray_cluster(NODE, **ONE_TRY) as cluster:
        message = failed_start(cluster, tmp_path, *flags, cwd=tmp_path)

    assert "is not the same on every node" in message


def test_the_rayservice_serves_the_changes_made_on_an_earlier_cluster(tmp_path):
    spec = manifest("RayService")["spec"]
    [container] = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    models = folder_of(tmp_path / "models", resized=scale(1))
    flags = ("--state-dir", tmp_path / "state", "--admin-key=key")
    with ray_cluster(NODE) as cluster, on_ray(cluster, models, *flags) as server:
        server.headers["authorization"] = "Bearer key"
        assert server.upload("uploaded", scale(5)).is_success
        assert server.resize("resized", {"x": [-1, 2]}).is_success

    config = tmp_path / "serve.yaml"
    config.write_text(rooted(spec["serveConfigV2"], tmp_path))
    head = {"num_cpus": 0, "include_dashboard": True, "dashboard_port": free_port()}
    dashboard = f"http://127.0.0.1:{head['dashboard_port']}"
    with (
        ray_cluster(head, {"num_cpus": 2}, **variables(container)) as cluster,
        httpx.Client(base_url="http://127.0.0.1:8000", timeout=60, trust_env=False) as client,
    ):
        deploy = [Path(sys.executable).with_name("serve"), "deploy", "-a", dashboard, config]
        subprocess.run(deploy, env=os.environ | cluster.env, check=True)

        def described():
            return client.get(f"{dashboard}/api/serve/applications/")

        def predict(model):
            body = {"model": model, "inputs": [[1]]}
            return lambda: client.post("/predict", json=body, headers=bearer("api-key"))

        def status():
            return described().json()["applications"]["shapeserve"]["status"]

        eventually(lambda: status() in ("RUNNING", "DEPLOY_FAILED"), PATIENCE)
        assert status() == "RUNNING", described().text
        assert described().json()["http_options"]["keep_alive_timeout_s"] > 600
        assert {output(reply).item() for reply in from_replicas(2, predict("uploaded"))} == {5}
        for reply in from_replicas(2, predict("resized")):
            refusal(reply, 400, "shape_mismatch")
        refusal(client.get("/models"), 401, "unauthorized")
        assert client.delete("/models/uploaded", headers=bearer("admin-key")).is_success
        assert "the-admin-key" not in described().text
        assert files_holding("the-admin-key", cluster.home) == []
