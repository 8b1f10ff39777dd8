"""Bars for every server: a row for each workload, with throughput left and latency right."""

from html import escape

from benchmarks.server import CONNECTIONS
from benchmarks.targets import OURS

_PANELS = {
    "per_second": (f"Requests a second at {CONNECTIONS} connections", "Longer is better"),
    "median_ms": ("Median ms at one connection", "Shorter is better"),
}
_MARGIN, _LABELS, _PANEL, _BAR, _LINE = 20, 180, 350, 285, 17
_WIDTH = 2 * _MARGIN + _LABELS + len(_PANELS) * _PANEL
# It brings its own background, since a page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.strong { font-weight: 700 } .heading { font-size: 14px; font-weight: 700 }
.card { fill: #fff; stroke: #d0d7de } line { stroke: #d0d7de }
.ours { fill: #0969da } .peer { fill: #9aa4af }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #0d1117; stroke: #3d444d } line { stroke: #3d444d }
  .ours { fill: #4493f8 } .peer { fill: #656f7b }
}
"""


def number(value: float) -> str:
    """At least two significant digits."""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def svg(results: dict[str, dict], titles: dict[str, str]) -> str:
    y, parts = _MARGIN + 10 + _LINE, []
    for column, (title, hint) in enumerate(_PANELS.values()):
        parts += [_text(_left(column), y - _LINE, title, "strong"), _text(_left(column), y, hint)]
    for workload, result in results.items():
        servers = result["servers"]
        parts.append(f'<line x1="{_MARGIN}" x2="{_WIDTH - _MARGIN}" y1="{y + 12}" y2="{y + 12}"/>')
        y += 32
        parts.append(_text(_MARGIN, y, workload, "heading"))
        for name in sorted(servers, key=lambda name: -servers[name].get("per_second", 0)):
            y += _LINE
            parts += _server(y, name, titles[name], servers)
    height = y + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
            f'width="{_WIDTH}" height="{height}" role="img">',
            "<title>Throughput and latency of Shapeserve and other servers</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _server(y: int, name: str, title: str, servers: dict[str, dict]) -> list[str]:
    weight, colour = ("strong", "ours") if name in OURS else ("", "peer")
    parts = [_text(_MARGIN, y, title, weight)]
    for column, figure in enumerate(_PANELS):
        x, value = _left(column), servers[name].get(figure)
        if value is None:
            parts.append(_text(x, y, "disqualified"))
            continue
        width = max(1, _BAR * value / max(each.get(figure, 0) for each in servers.values()))
        parts += [
            f'<rect class="{colour}" x="{x}" y="{y - 10}" width="{width:.1f}" height="12" rx="2"/>',
            _text(x + width + 5, y, number(value), weight),
        ]
    return parts


def _left(column: int) -> int:
    return _MARGIN + _LABELS + column * _PANEL


def _text(x: float, y: int, content: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y}">{escape(content)}</text>'
