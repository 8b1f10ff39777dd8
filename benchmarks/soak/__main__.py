"""Run the trials, each within a time, and every process within a size."""

import argparse
import resource
import signal
import tempfile
from pathlib import Path

from benchmarks.soak import changes, memory, overload, probes, recovery

_MAX_SECONDS, _MAX_BYTES = 600, 12 << 30


def main() -> None:
    parts = changes, overload, memory, probes, recovery
    trials = {t.__name__: t for part in parts for t in part.TRIALS}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=trials, default=trials)
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for name in options.parse_args().only:
        signal.alarm(_MAX_SECONDS)
        with tempfile.TemporaryDirectory() as folder:
            print(f"- `{name}`: {trials[name](Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
