"""Make a command's flags from a pydantic model's fields, so that the two cannot drift apart."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

Command = Callable[..., None]


def with_flags(
    fields: Mapping[str, FieldInfo], panels: Mapping[str, str]
) -> Callable[[Command], Command]:
    """The command gets, as keywords, the flags that were given. `panels` start at a field."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**given: Any) -> None:
            command(**{k: v for k, v in given.items() if k not in fields or v not in (None, [])})

        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters = [*own, *_parameters(fields, panels)]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _parameters(
    fields: Mapping[str, FieldInfo], panels: Mapping[str, str]
) -> Iterator[inspect.Parameter]:
    panel = "Options"
    for name, field in fields.items():
        panel = panels.get(name, panel)
        default = False if field.default in (None, ()) else str(field.default)
        info = (
            typer.Argument(help=field.description, show_default=False, metavar=name.upper())
            if field.is_required()
            else typer.Option(help=field.description, show_default=default, rich_help_panel=panel)
        )
        annotation = Annotated[_flag_type(field.annotation) | None, info]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        yield inspect.Parameter(name, kind, default=None, annotation=annotation)


def _flag_type(kind: Any) -> Any:
    """Only as much as the parser needs; the model does the checking."""
    if any(get_origin(option) is tuple for option in (kind, *get_args(kind))):
        return list[str]
    while get_origin(kind) is not None:
        kind = get_args(kind)[0]
    return kind if kind in (bool, int, float, Path) else str
