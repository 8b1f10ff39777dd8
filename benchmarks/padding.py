"""What padding gains on MiniLM, with requests of 8 to 64 tokens: `python -m benchmarks.padding`."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.routes import NATIVE, Disqualified, Exam, right_answers
from benchmarks.server import CONNECTIONS, Server, exit_on_signals, start_shapeserve, stop
from benchmarks.workloads import Workload, prepare, tokens

LENGTHS = range(8, 65)
PAD = "[inputs.{name}]\npad = {{ axis = 1, value = 0 }}\n"


def mixed_lengths(model: Path) -> Exam:
    """Each length is as common as any other, and they come in no order."""
    rng = np.random.default_rng(0)
    cases = [tokens(rng, length) for length in rng.permutation([*LENGTHS] * 2)]
    return Exam.of(NATIVE, cases, right_answers(model, cases), binary=False)


def start(folder: Path, workload: Workload, exam: Exam, padded: bool) -> Server:
    folder.mkdir()
    (folder / "model.onnx").symlink_to(workload.model)
    if padded:
        (folder / "model.toml").write_text("".join(PAD.format(name=n) for n in workload.feeds))
    return start_shapeserve(folder, exam)


def compare(folder: Path, seconds: float, repeats: int) -> dict[str, list[float]]:
    """Without and with padding: the medians of throughput, p99 and latency at one connection."""
    workload = prepare("text")
    exam = mixed_lengths(workload.model)
    servers, runs = {}, {"off": [], "on": []}
    try:
        for name in runs:
            servers[name] = start(folder / name, workload, exam, padded=name == "on")
        for number in range(repeats):
            for name in list(runs)[:: -1 if number % 2 else 1]:
                loaded = servers[name].time(exam.requests, CONNECTIONS, seconds)
                alone = servers[name].time(exam.requests, 1, seconds / 2)
                runs[name].append((loaded["per_second"], loaded["p99_ms"], alone["median_ms"]))
                print(f"padding {name}: {loaded['per_second']:.1f} a second", flush=True)
        for server in servers.values():
            server.check(exam)
    finally:
        stop(servers.values())
    return {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    exit_on_signals()
    try:
        with tempfile.TemporaryDirectory() as folder:
            medians = compare(Path(folder), options.seconds, options.repeats)
    except Disqualified as error:
        sys.exit(f"Shapeserve failed: {error}")
    print(f"\n| Padding | Requests a second at {CONNECTIONS} connections | p99 ms ", end="")
    print("| Median ms at one connection |\n|---|---|---|---|")
    for name, (rate, p99, median) in medians.items():
        print(f"| {name} | {rate:.1f} | {p99:.0f} | {median:.1f} |")
    gain = medians["on"][0] / medians["off"][0]
    print(f"\nPadding gives {gain:.2f} times the throughput. Every checked answer was right.")


if __name__ == "__main__":
    main()
