"""Shapeserve with no flags, beside other servers at their best: `make bench`."""

import argparse
import json
import platform
import shutil
import sys
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from benchmarks import report
from benchmarks.contest import GOALS, Contest
from benchmarks.peers import environments
from benchmarks.peers.catalog import CORES, PEERS, Config
from benchmarks.server import exit_on_signals
from benchmarks.targets import ranking
from benchmarks.workloads import NAMES, WORK, prepare

# By workload: each peer's configurations, and its figures in the run whose trials chose them.
CHOICES = WORK / "choices.json"


def load(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, workload: str, part: dict) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(load(path) | {workload: part}, indent=1))
    draft.replace(path)


def leading(servers: dict[str, dict]) -> set[str]:
    return {name for goal in GOALS for name in ranking(servers, goal.figure)[:2]}


def compare(name: str, options: argparse.Namespace, flags: list[str]) -> dict:
    earlier = load(CHOICES).get(name, {"servers": {}})
    reused = earlier if options.reuse or options.leading else {"servers": {}}
    peers = options.peers
    if options.leading:
        peers = [peer for peer in peers if peer in leading(reused["servers"])]
    with closing(Contest(prepare(name), options.seconds, options.trial_seconds)) as contest:
        for peer in peers:
            figures = reused["servers"].get(peer, {})
            saved = {goal: figures.get(f"{goal.name}_config") for goal in GOALS}
            chosen = (
                {goal: Config(**saved[goal]) for goal in GOALS} if all(saved.values()) else None
            )
            contest.enter(PEERS[peer], chosen)
        limit = Config(**reused["limit"]["config"]) if "limit" in reused else contest.choose_limit()
        contest.enter_ours(flags)
        result = contest.rounds(options.repeats, limit)
    servers = earlier["servers"] | result["servers"] | reused["servers"]
    save(CHOICES, name, {"servers": servers, "limit": result["limit"]})
    return result | {"method": method(options, peers, flags)}


def method(options: argparse.Namespace, peers: list[str], flags: list[str]) -> dict:
    versions = {name: version(name) for name in ("shapeserve", "onnxruntime")}
    versions |= dict(PEERS[peer].packages[0].split("==") for peer in peers)
    return {
        "cores": CORES,
        "seconds": options.seconds,
        "repeats": options.repeats,
        "flags": flags,
        "versions": {"Python": platform.python_version()} | versions,
    }


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to Shapeserve.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=NAMES, default=NAMES, help="workloads")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--seconds", type=float, default=2, help="for each throughput figure of a round")
    add("--repeats", type=int, default=3, help="rounds, of which the median counts")
    add("--trial-seconds", type=float, default=0.7, help="for each candidate configuration")
    add("--reuse", action="store_true", help="take the configurations that earlier trials chose")
    add("--leading", action="store_true", help="--reuse, with the two best peers at each measure")
    add("--results", type=Path, default=report.RESULTS, help="a run replaces its workloads there")
    options, flags = parser.parse_known_args()
    if min(options.seconds, options.trial_seconds, options.repeats) <= 0:
        parser.error("--seconds, --trial-seconds and --repeats must be positive")
    if options.leading and (untried := set(options.only) - set(load(CHOICES))):
        parser.error(f"--leading needs an earlier run of {', '.join(sorted(untried))}")
    return options, flags


def main() -> None:
    options, flags = parse()
    if not shutil.which("wrk"):
        sys.exit("wrk is needed; on Debian: apt-get install wrk")
    exit_on_signals()
    for peer in options.peers:
        environments.install(PEERS[peer])
    started = time.monotonic()
    for name in options.only:
        print(f"{name}, at {time.monotonic() - started:.0f} s", flush=True)
        save(options.results, name, compare(name, options, flags))
    print(f"Saved to {options.results} after {time.monotonic() - started:.0f} s\n")
    results = load(options.results)
    print(report.markdown({name: results[name] for name in options.only}))


if __name__ == "__main__":
    main()
