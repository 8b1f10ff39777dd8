"""Keep an application on a running Ray cluster for as long as this process wants it there."""

import logging
import math
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray._raylet import setproctitle  # type: ignore[attr-defined]
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from shapeserve.cluster.ray.application import QUIET, application
from shapeserve.cluster.ray.replica import StartLogging
from shapeserve.cluster.ray.rollback import Snapshot, must_make_room
from shapeserve.cluster.ray.settings import RaySettings
from shapeserve.errors import InvalidSettings
from shapeserve.serving.config.settings import Settings

log = logging.getLogger(__name__)

APPLICATION = "shapeserve"
_CONNECT_SECONDS = 5.0
_PROXIES = {"head": "HeadOnly", "every-node": "EveryNode"}


@contextmanager
def deployed(
    settings: Settings, layout: RaySettings, start_logging: StartLogging
) -> Iterator[None]:
    """Enters when every replica serves. On leaving, they answer what is in flight and stop."""
    _connect(layout.ray or "auto")
    serve_was_running = _get_global_client(raise_if_no_controller_running=False) is not None
    try:
        _start_proxies(settings, layout)
        ours = _take_over(settings, layout, start_logging)
        try:
            yield
        finally:
            if Snapshot(APPLICATION).versions == ours.versions:
                log.info("stopping once the requests in flight are answered")
                serve.delete(APPLICATION)
            else:
                log.info("this command's replicas were replaced or removed, so it stops none")
    finally:
        if not serve_was_running and not serve.status().applications:
            serve.shutdown()  # type: ignore[no-untyped-call]
        ray.shutdown()


def _connect(address: str) -> None:
    # Ray shows each driver's command line in its dashboard, and ours may hold a key.
    setproctitle("shapeserve serve")
    with _explained(f"cannot join the Ray cluster at {address}"):
        if address != "auto":
            # Ray itself would keep trying for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    # In place of Ray's handler, which would make an orderly stop look like a failure.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _start_proxies(settings: Settings, layout: RaySettings) -> None:
    keep_alive = math.ceil(settings.keep_alive_seconds)
    with _explained(f"Ray cannot listen on {settings.host}:{settings.port}"):
        serve.start(
            proxy_location=_PROXIES[layout.ray_proxies],
            http_options={
                "host": settings.host,
                "port": settings.port,
                "keep_alive_timeout_s": keep_alive,
            },
            logging_config=QUIET,
        )
    # A cluster has one set of proxies, and Ray only warns if they are not the ones asked for.
    client = _get_global_client()
    http = client.http_config if client else None
    if http and (http.host, http.port) != (settings.host, settings.port):
        raise InvalidSettings(
            f"Ray Serve already listens on {http.host}:{http.port} in this cluster",
            hint="give that --host and --port, or end it with `serve shutdown`",
        )
    if http and http.keep_alive_timeout_s != keep_alive:
        said = f"Ray Serve already runs, and keeps idle connections {http.keep_alive_timeout_s} s"
        hint = f"for {keep_alive} s (--keep-alive-seconds), end it first with `serve shutdown`"
        if "keep_alive_seconds" in settings.model_fields_set:
            raise InvalidSettings(said, hint=hint)
        log.warning("%s; %s", said, hint)


def _take_over(settings: Settings, layout: RaySettings, start_logging: StartLogging) -> Snapshot:
    """After a failure or a signal, the cluster runs what it ran before."""
    before = Snapshot(APPLICATION)
    overlaps = bool(before) and not must_make_room(layout.cpus(settings), layout.gpus(settings))
    app = application(settings, layout, start_logging, replaces=bool(before), overlaps=overlaps)
    if before:
        how = "each once a new one serves" if overlaps else "which must stop first to make room"
        log.info("replacing the running replicas, %s", how)
    try:
        _start_replicas(app)
    except BaseException:
        if before:
            before.restore()
            log.warning("the application that was running is put back")
        else:
            serve.delete(APPLICATION)
        raise
    return Snapshot(APPLICATION)


def _start_replicas(app: serve.Application) -> None:
    with _explained("the replicas did not start"):
        try:
            serve.run(app, name=APPLICATION)
        except RuntimeError as error:
            # It says only that a deployment failed; that deployment's status says why.
            status = serve.status().applications.get(APPLICATION)
            messages = [part.message for part in status.deployments.values()] if status else []
            raise RuntimeError(max(messages, key=len, default="") or str(error)) from error


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, RuntimeError, RayError, RayServeException) as error:
        # Ray passes on another process's failure as the text of its traceback.
        last_line = str(error).strip().rpartition("\n")[2]
        cause = re.sub(r"^[\w.]+: ", "", last_line)
        raise InvalidSettings(f"{failure}: {cause}") from error
