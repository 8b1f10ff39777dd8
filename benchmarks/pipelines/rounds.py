"""Time several ways of doing one job in alternating rounds, and report their ratios."""

import statistics
from collections.abc import Callable

Rates = dict[str, list[float]]


def alternate(timers: dict[str, Callable[[], float]], repeats: int, unit: str) -> Rates:
    rates: Rates = {name: [] for name in timers}
    for number in range(repeats):
        for name in list(timers)[:: -1 if number % 2 else 1]:
            rates[name].append(timers[name]())
    print(f"\n| | {unit} a second | Least and most |\n|---|---|---|")
    for name, each in rates.items():
        print(f"| {name} | {statistics.median(each):,.1f} | {min(each):,.1f} to {max(each):,.1f} |")
    return rates


def report_ratio(rates: Rates, ours: str, other: str, target: float | None = None) -> None:
    """The median of each round's own, since the machine drifts between rounds."""
    ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[other], strict=True))
    verdict = f" (target {target}: {'met' if ratio >= target else 'MISSED'})" if target else ""
    print(f"{ours} ÷ {other}: {ratio:.2f}{verdict}", flush=True)
