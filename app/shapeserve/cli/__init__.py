"""The `shapeserve` command."""

import os
import sys


def main() -> None:
    # Before numpy loads: we do no linear algebra with it, and its threads do not survive a fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from shapeserve.cli.commands import commands
    from shapeserve.cli.logs import printable
    from shapeserve.errors import ShapeserveError

    try:
        commands(prog_name="shapeserve")
    except ShapeserveError as error:
        sys.exit(f"error: {printable(str(error))}")
