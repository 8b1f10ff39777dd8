"""A real Ray cluster on this machine, with everything that would leave loopback turned off.

Run as a program, this file is the process that holds the nodes. So Ray is never imported by
whoever uses the cluster, and never without the switches.
"""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

# Ray's defaults suppose an idle machine: it lowers its workers' priority, starts spare ones, and
# gives up on a proxy that is slow to start.
FOR_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}
_PORTS = itertools.count(8100)


def require_loopback_only():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise RuntimeError(
            f"refusing to run beside the network interfaces {others}; "
            "start this with scripts/loopback_only.sh"
        )


def free_port():
    """The namespace is ours alone, and Ray picks its own ports from higher ranges."""
    return next(_PORTS)


class RayCluster:
    """`env` is for every process that joins it."""

    def __init__(self, process, home, env):
        self._process, self.home, self.env = process, home, env
        self.address, self.nodes = None, []

    def add_node(self, **options):
        number, self.address = self._ask("add", {"include_dashboard": False} | options)
        self.nodes.append(number)

    def kill_node(self, number):
        """Nodes count from the head, which is 0."""
        self._ask("kill", self.nodes[number])

    def _ask(self, *order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def ray_cluster(*nodes, **variables):
    """Each node is a dict of Ray's options, such as `num_cpus`. The first is the head."""
    require_loopback_only()
    with ExitStack() as stack:
        # Short, because Ray puts Unix sockets in it.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        # With this file in place, Ray does not ask the metadata addresses which cloud it is in.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = (
            variables
            | FOR_A_BUSY_MACHINE
            | {
                "HOME": home,
                "RAY_TMPDIR": home,
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": stack.enter_context(_usage_sink()),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
                "RAY_SERVE_ENABLE_HA_PROXY": "0",
                "RAY_AUTH_MODE": "disabled",
            }
        )
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)  # the end of its input stops the nodes
        cluster = RayCluster(process, Path(home), env)
        for options in nodes:
            cluster.add_node(**options)
        yield cluster


@contextmanager
def _usage_sink():
    """Ray sends one report even when reporting is off."""

    class Sink(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def _kill(cluster, node):
    """As a power cut would: the node's workers get no chance to finish."""
    import psutil  # Ray brings its own

    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for process in [*raylet.children(recursive=True), raylet]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    cluster.remove_node(node, allow_graceful=False)


def _hold_nodes():
    require_loopback_only()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(enable_token_auth=False), {}
    try:
        for number, line in enumerate(sys.stdin):
            order, argument = json.loads(line)
            if order == "add":
                # With no TPUs declared, Ray does not look for them in the metadata.
                nodes[number] = cluster.add_node(
                    node_ip_address="127.0.0.1", resources={"TPU": 0}, **argument
                )
            else:
                _kill(cluster, nodes.pop(argument))
            print(json.dumps([number, cluster.address]), file=replies, flush=True)
    finally:
        for node in reversed(nodes.values()):
            _kill(cluster, node)


if __name__ == "__main__":
    _hold_nodes()
