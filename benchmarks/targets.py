"""Our ratios to the best peer in one workload's results, and whether each meets its target."""

from dataclasses import dataclass

OURS = {"shapeserve": "/predict", "shapeserve-v2": "/v2"}

# Against the best peer: the least throughput, and the most median latency.
TARGETS = {
    "tiny": (1.5, 0.65),
    "mlp": (1.25, 1.0),
    "text": (1.1, 1.0),
    "image-json": (2.5, 0.5),
    "image-binary": (1.1, 0.9),
}
SHARE_OF_LIMIT = {"text": 0.85}
ROUTE_PARITY = 0.95  # two timings of one route differ by this much


@dataclass(frozen=True)
class Verdict:
    measure: str
    against: str | None  # a server's name, or "limit"
    ratios: tuple[float | None, ...]  # for each of our routes; None where a figure is missing
    target: float
    at_least: bool

    @property
    def met(self) -> bool:
        """On every route."""
        return all(
            ratio is not None and (ratio >= self.target if self.at_least else ratio <= self.target)
            for ratio in self.ratios
        )


def ranking(servers: dict[str, dict], figure: str) -> list[str]:
    """The peers that have the figure, best first."""
    peers = [name for name in servers if name not in OURS and figure in servers[name]]
    return sorted(peers, key=lambda name: servers[name][figure], reverse=figure == "per_second")


def verdicts(workload: str, result: dict) -> list[Verdict]:
    figures = result["servers"] | {"limit": result["limit"]}

    def judge(measure, figure, against, target, names=tuple(OURS)) -> Verdict:
        theirs = figures.get(against, {}).get(figure)
        ours = [figures.get(name, {}).get(figure) for name in names]
        ratios = tuple(value / theirs if value and theirs else None for value in ours)
        return Verdict(measure, against, ratios, target, at_least=figure == "per_second")

    fastest, quickest = (
        next(iter(ranking(result["servers"], figure)), None)
        for figure in ("per_second", "median_ms")
    )
    throughput, latency = TARGETS[workload]
    found = [
        judge("Throughput", "per_second", fastest, throughput),
        judge("Median latency", "median_ms", quickest, latency),
        judge("p99 under load", "p99_ms", fastest, 1.0),
    ]
    if workload in SHARE_OF_LIMIT:
        found.append(judge("Throughput", "per_second", "limit", SHARE_OF_LIMIT[workload]))
    native, v2 = OURS
    return [*found, judge("Throughput", "per_second", v2, ROUTE_PARITY, [native])]
