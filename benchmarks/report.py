"""The saved results of `benchmarks.throughput`, as Markdown tables and as a chart."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import chart
from benchmarks.peers.catalog import PEERS, Config
from benchmarks.server import CONNECTIONS
from benchmarks.targets import OURS, verdicts
from benchmarks.workloads import NAMES, WORK

RESULTS = WORK / "results.json"
TITLES = {name: f"Shapeserve, {route}" for name, route in OURS.items()} | {
    name: peer.title for name, peer in PEERS.items()
}
_LIMIT = "ONNX Runtime in process"
_TIMES = "\N{MULTIPLICATION SIGN}"


def markdown(results: dict[str, dict]) -> str:
    sections = [
        f"Requests a second at {CONNECTIONS} connections / median ms at one connection:",
        _speeds(results),
        "Our figure over the other's. A target is met only if both routes meet it:",
        _targets(results),
        f"p99 ms at {CONNECTIONS} connections:",
        _by_server(results, lambda figures: _number(figures.get("p99_ms"))),
        "MB in all processes after load (PSS) / seconds from launch to the first answer, "
        "in the configuration for throughput:",
        _by_server(results, _pair("memory_mb", "ready_seconds")),
        f"Configurations for throughput / for latency, as workers {_TIMES} engine threads:",
        _configurations(results),
        *_disqualifications(results),
        *_methods(results),
    ]
    return "\n\n".join(sections)


def _number(value: float | None) -> str:
    return "none" if value is None else chart.number(value)


def _pair(first: str, second: str) -> Callable[[dict], str]:
    return lambda figures: f"{_number(figures.get(first))} / {_number(figures.get(second))}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join([_row(header), "|---" * len(header) + "|", *map(_row, rows)])


def _by_server(results: dict, cell: Callable[[dict], str], names: Iterable[str] = TITLES) -> str:
    columns = [result["servers"] for result in results.values()]
    rows = [
        [TITLES[name], *(cell(column[name]) if name in column else "none" for column in columns)]
        for name in names
        if any(name in column for column in columns)
    ]
    return _table(["Server", *results], rows)


def _speeds(results: dict) -> str:
    limits = [_number(result["limit"]["per_second"]) for result in results.values()]
    table = _by_server(results, _pair("per_second", "median_ms"))
    return f"{table}\n{_row([f'{_LIMIT}, rows a second', *limits])}"


def _targets(results: dict) -> str:
    rows = []
    for workload, result in results.items():
        for verdict in verdicts(workload, result):
            ratios = ["none" if r is None else f"{r:.2f}{_TIMES}" for r in verdict.ratios]
            rows.append(
                [
                    workload,
                    verdict.measure,
                    (TITLES | {"limit": _LIMIT}).get(verdict.against, "none"),
                    *ratios,
                    *[""] * (len(OURS) - len(ratios)),
                    f"at {'least' if verdict.at_least else 'most'} {verdict.target}{_TIMES}",
                    "met" if verdict.met else "**missed**" if verdict.against else "no peer",
                ]
            )
    routes = [f"`{route}`" for route in OURS.values()]
    return _table(["Workload", "Measure", "Against", *routes, "Target", "Result"], rows)


def _configurations(results: dict) -> str:
    def cell(figures: dict) -> str:
        configs = [figures.get(key) for key in ("throughput_config", "latency_config")]
        return " / ".join(str(Config(**config)) if config else "none" for config in configs)

    limits = [str(Config(**result["limit"]["config"])) for result in results.values()]
    return f"{_by_server(results, cell, PEERS)}\n{_row([_LIMIT, *limits])}"


def _disqualifications(results: dict) -> list[str]:
    lines = [
        f"- {workload}: {TITLES[case['server']]} ({case['config']}): {case['reason']}"
        for workload, result in results.items()
        for case in result["disqualified"]
    ]
    if not lines:
        return ["No request failed, and every checked answer was right."]
    return ["Disqualified:", "\n".join(lines)]


def _methods(results: dict) -> list[str]:
    """Workloads may come from different runs."""
    workloads: dict[str, list[str]] = {}
    for workload, result in results.items():
        method = result["method"]
        versions = ", ".join(f"{name} {version}" for name, version in method["versions"].items())
        flags = f"`{' '.join(method['flags'])}`" if method["flags"] else "no flags"
        text = (
            f"median of {method['repeats']}, {method['seconds']:g} s each, on {method['cores']} "
            f"cores; Shapeserve with {flags}; {versions}."
        )
        workloads.setdefault(text, []).append(workload)
    return [f"For {', '.join(names)}: {text}" for text, names in workloads.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--chart", type=Path, help="where to write an SVG: docs/performance.svg")
    options = parser.parse_args()
    if not options.results.exists():
        parser.error(f"there are no results in {options.results}; run `make bench` first")
    saved = json.loads(options.results.read_text())
    results = {name: saved[name] for name in NAMES if name in saved}
    print(markdown(results))
    if options.chart:
        options.chart.write_text(chart.svg(results, TITLES))


if __name__ == "__main__":
    main()
