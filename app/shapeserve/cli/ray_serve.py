"""Entry points for Ray Serve: `shapeserve serve --ray`, and the builder for `serve deploy`.

`shapeserve.cli.ray_serve:build` is in users' config files, and must stay where it is.
"""

import logging
import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shapeserve.cli.logs import start_logging
from shapeserve.cluster.ray.settings import FIELDS, RaySettings, refuse_unfit, split_settings
from shapeserve.errors import InvalidSettings, install_hint, quote, suggest
from shapeserve.serving.config.settings import Settings

if TYPE_CHECKING:
    from ray.serve import Application

log = logging.getLogger(__name__)

_SHOWN = "Ray shows them in its dashboard; set SHAPESERVE_{} on the nodes"
_NOT_ARGUMENTS = {
    "api_key": _SHOWN.format("API_KEY"),
    "admin_key": _SHOWN.format("ADMIN_KEY"),
    "host": "set it under http_options",
    "port": "set it under http_options",
    "keep_alive_seconds": "set keep_alive_timeout_s under http_options",
    "ray_proxies": "set proxy_location",
    "ray": "the application runs on the cluster that it is sent to",
}


def build(args: dict[str, Any]) -> "Application":
    """`args` are the flags of `shapeserve serve`, spelt as in `state_dir`, and `path`."""
    for name in args:
        if name in _NOT_ARGUMENTS:
            raise InvalidSettings(f"{name!r} cannot be in args: {_NOT_ARGUMENTS[name]}")
        if name not in FIELDS:
            raise InvalidSettings(f"unknown key {quote(name)}", hint=suggest(name, FIELDS, "keys"))
    settings, layout = split_settings(args)
    refuse_unfit(settings)
    from shapeserve.cluster.ray.application import application

    return application(settings, layout, start_logging)


def run(settings: Settings, layout: RaySettings) -> None:
    """Serve until the process gets a signal."""
    refuse_unfit(settings)
    if settings.port == 0:
        raise InvalidSettings("--port 0 does not work on Ray: its proxies need a fixed port")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray forwards the replicas' logs, and by default colours and deduplicates them.
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    try:
        from shapeserve.cluster.ray.driver import deployed
    except ImportError as error:
        raise InvalidSettings("--ray needs the ray extra", hint=install_hint("ray")) from error

    with suppress(KeyboardInterrupt), deployed(settings, layout, start_logging):
        log.info(
            "listening on %s port %d (Ray replicas: %d)",
            settings.host,
            settings.port,
            layout.replicas,
        )
        while True:
            signal.pause()
