"""`shapeserve serve`. Its flags are made from `Settings`, so the two cannot drift apart."""

import inspect
import logging
import os
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from shapeserve.cli.banner import print_banner
from shapeserve.cli.logs import start_logging
from shapeserve.cluster.supervisor import Supervisor
from shapeserve.errors import suggest
from shapeserve.serving.settings import Settings

log = logging.getLogger(__name__)

_PREFIX = "SHAPESERVE_"
_PANELS = {
    "state_dir": "Stored state",
    "api_key": "Access",
    "max_body_bytes": "Limits",
    "log_level": "Monitoring",
}


def serve(**flags: Any) -> None:
    """Serve a model file, or a folder of them. Each flag is also a SHAPESERVE_* variable."""
    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    start_logging(settings.log_level, settings.log_format)
    known = [f"{_PREFIX}{name.upper()}" for name in Settings.model_fields]
    for variable in os.environ:
        # Only a warning, because Kubernetes sets such variables for a Service of this name.
        if variable.startswith(_PREFIX) and variable not in known:
            log.warning("%s is not a setting; %s", variable, suggest(variable, known, "settings"))
    Supervisor(settings, print_banner).run()


def _parameters() -> list[inspect.Parameter]:
    parameters, panel = [], "Options"
    for name, field in Settings.model_fields.items():
        panel = _PANELS.get(name, panel)
        default = False if field.default is None or field.is_required() else str(field.default)
        info = (
            typer.Argument(help=field.description, show_default=False, metavar="PATH")
            if name == "path"
            else typer.Option(help=field.description, show_default=default, rich_help_panel=panel)
        )
        annotation = Annotated[_flag_type(field) | None, info]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    return parameters


def _flag_type(field: FieldInfo) -> Any:
    kind = field.annotation
    while get_origin(kind) is not None:
        kind = get_args(kind)[0]
    return kind if kind in (bool, int, float, Path) else str


serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {p.name: p.annotation for p in _parameters()}
