"""Pipelines, streams and generation: `python -m benchmarks.pipelines`."""

import argparse
import sys

from benchmarks.pipelines import chain, generation, streams
from benchmarks.routes import Disqualified
from benchmarks.server import exit_on_signals

PARTS = {"chain": chain, "streams": streams, "generation": generation}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    exit_on_signals()
    try:
        for name in options.only:
            PARTS[name].compare(options.seconds, options.repeats)
    except Disqualified as error:
        sys.exit(f"a server failed: {error}")


if __name__ == "__main__":
    main()
