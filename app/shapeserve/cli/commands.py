"""The list of commands."""

from typing import Annotated

import typer

from shapeserve import __version__
from shapeserve.cli.export import export
from shapeserve.cli.inspect import inspect
from shapeserve.cli.predict import predict
from shapeserve.cli.serve import serve
from shapeserve.cli.train import train

commands = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, inspect, predict, export, train):
    commands.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shapeserve {__version__}")
        raise typer.Exit


@commands.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Point it at an ONNX file and get a validated, batched, fast inference API."""
