"""The `shapeserve` command."""

import gc
import os
import sys


def main() -> None:
    # Before numpy loads: we do no linear algebra with it, and its threads do not survive a fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make no garbage, and looking for it would take a tenth of the start-up. Frozen
    # objects are also left alone in forked workers, which keeps their pages shared.
    gc.disable()
    from shapeserve.cli.commands import commands
    from shapeserve.cli.logs import printable
    from shapeserve.errors import ShapeserveError

    gc.freeze()
    gc.enable()
    try:
        commands(prog_name="shapeserve")
    except ShapeserveError as error:
        sys.exit(f"error: {printable(str(error))}")
