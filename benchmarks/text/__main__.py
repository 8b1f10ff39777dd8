"""Texts a second, and one query's time. Each round times every server and the limit in turn."""

import argparse
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import mean, median

from benchmarks.routes import Disqualified
from benchmarks.server import exit_on_signals, stop
from benchmarks.text.loads import Limit, Load, make_loads
from benchmarks.text.servers import SERVERS

OURS, LIMIT = "Shapeserve", "The engine alone"


def compare(load: Load, limit: Limit, options: argparse.Namespace) -> None:
    rates, latencies, texts = defaultdict(list), defaultdict(list), len(load.requests[0])
    with ExitStack() as stack:
        entrants = {}
        for name in (OURS, *options.peers):
            if entrant := SERVERS[name](load):
                entrants[name] = entrant
                stack.callback(stop, [entrant[0]])
        for _ in range(options.repeats):
            rates[LIMIT].append(limit.texts_per_second(load))
            for name, (server, requests) in [*entrants.items()]:
                try:
                    timed = server.time(requests, load.connections, options.seconds)
                    rates[name].append(timed["per_second"] * texts)
                except Disqualified as reason:
                    if name == OURS:
                        raise
                    print(f"{name} is left out: {reason}\n")
                    del entrants[name]
            if texts == 1:
                latencies[LIMIT].append(limit.median_ms(load))
                for name, (server, requests) in entrants.items():
                    latencies[name].append(
                        server.time(requests, 1, options.seconds / 2)["median_ms"]
                    )
        memory = {name: f"{server.memory_mb():.0f}" for name, (server, _) in entrants.items()}
    print(
        "| | Texts a second | Ours ÷ this | One query, ms | Ours ÷ this | MB |\n" + "|---" * 6 + "|"
    )
    for name in (*entrants, LIMIT):
        cells = [name, *_cells(rates, name, "{:.0f}"), *_cells(latencies, name, "{:.1f}")]
        print("|", " | ".join([*cells, memory.get(name, "")]), "|", flush=True)


def _cells(figures: dict[str, list[float]], name: str, form: str) -> tuple[str, str]:
    if not figures:
        return "", ""
    ratios = [ours / theirs for ours, theirs in zip(figures[OURS], figures[name], strict=True)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return form.format(median(figures[name])), "" if name == OURS else spread


def main() -> None:
    parser, loads, peers = (
        argparse.ArgumentParser(description=__doc__),
        make_loads(),
        [*SERVERS][1:],
    )
    parser.add_argument("--only", nargs="+", choices=loads, default=[*loads])
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    exit_on_signals()
    with closing(Limit()) as limit:
        for name in options.only:
            load = loads[name]
            tokens = load.tokens([text for texts in load.requests for text in texts])
            length = mean(feeds["input_ids"].size for feeds in tokens)
            print(f"\n{name}: {length:.0f} tokens on average, {load.connections} connections\n")
            compare(load, limit, options)


if __name__ == "__main__":
    main()
