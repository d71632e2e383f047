"""Turns the runs of the benchmark of loss curves into a table and a plot."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import tables
from curves_variants import VARIANTS

TOLERANCE = 0.005
_SEEDS = ("exact", "seed-1", "seed-2")
_COLOURS = {
    "exact": "#000000",
    "bf16": "#6b7280",
    "state": "#0072b2",
    "weights": "#009e73",
    "gradients": "#e69f00",
    "no-masters": "#cc79a7",
    "all": "#d55e00",
}
_BAND = "#d9dee4"
_WIDTH, _TOP, _BOTTOM = 320, 40, 260  # Of a panel.

Results = dict[str, dict[str, Any]]  # By the names of VARIANTS. All have the same "steps".


def _gaps(results: Results, name: str) -> list[float]:
    """The held-out loss over its baseline's, less one, at each point."""
    baseline = results[VARIANTS[name].baseline or name]["losses"]
    return [a / b - 1 for a, b in zip(results[name]["losses"], baseline, strict=True)]


def _options(results: Results) -> list[str]:
    return [name for name in results if VARIANTS[name].baseline and name not in _SEEDS]


def missed(results: Results) -> list[str]:
    """The options whose last held-out loss is too far from exact training's."""
    return [name for name in _options(results) if not abs(_gaps(results, name)[-1]) <= TOLERANCE]


def table(results: Results) -> str:
    rows = []
    for name, result in results.items():
        gaps, variant = _gaps(results, name), VARIANTS[name]
        cells = [
            f"{gap:+.2%}" if variant.baseline else "" for gap in (gaps[-1], max(gaps, key=abs))
        ]
        rows.append([variant.label, f"{result['losses'][-1]:.4f}", *cells])
    return tables.table(["Run", "Last held-out loss", "Over exact", "At the worst point"], rows)


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'


@dataclasses.dataclass(frozen=True)
class _Panel:
    left: int
    steps: list[int]
    ticks: list[float]

    def x(self, step: int) -> float:
        return self.left + _WIDTH * step / self.steps[-1]

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return _BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low)

    def points(self, values: Iterable[float]) -> list[str]:
        return [f"{self.x(s):.1f},{self.y(v):.1f}" for s, v in zip(self.steps, values, strict=True)]


def round_ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that cover the values."""
    span = max(values) - min(values)
    gap = next(g for e in range(-3, 9) for m in (1, 2, 5) if 7 * (g := m * 10.0**e) >= span)
    return [i * gap for i in range(math.floor(min(values) / gap), math.ceil(max(values) / gap) + 1)]


def _draw(
    left: int, title: str, steps: list[int], curves: dict[str, list[float]], limits: Sequence[float]
) -> list[str]:
    """One panel. The seeds make a band, and each limit a dashed line."""
    finite = [value for curve in curves.values() for value in curve if math.isfinite(value)]
    panel = _Panel(left, steps, round_ticks([*limits, *finite]))
    seeds = list(zip(*(curves[name] for name in _SEEDS if name in curves), strict=True))
    outline = panel.points(map(min, seeds)) + panel.points(map(max, seeds))[::-1]
    parts = [label(left, 24, title), f'<polygon points="{" ".join(outline)}" fill="{_BAND}"/>']
    for tick in panel.ticks:
        parts.append(f'<path d="M{left},{panel.y(tick):.1f}h{_WIDTH}" stroke="#0002"/>')
        parts.append(label(left - 6, panel.y(tick) + 4, f"{tick:g}", "end"))
    dashed = 'stroke="black" stroke-dasharray="4"'
    parts += [f'<path d="M{left},{panel.y(limit):.1f}h{_WIDTH}" {dashed}/>' for limit in limits]
    parts += [label(panel.x(step), _BOTTOM + 18, str(step), "middle") for step in steps]
    parts.append(label(left + _WIDTH / 2, _BOTTOM + 36, "Step", "middle"))
    for name in filter(curves.__contains__, _COLOURS):
        style = f'fill="none" stroke="{_COLOURS[name]}" stroke-width="1.5"'
        parts.append(f'<polyline points="{" ".join(panel.points(curves[name]))}" {style}/>')
    return parts


def plot(results: Results) -> str:
    """An SVG of the held-out losses, and of how far each is from its baseline."""
    steps, limit, size = results["exact"]["steps"], 100 * TOLERANCE, 'width="780" height="360"'
    losses = {name: result["losses"] for name, result in results.items()}
    percent = {name: [100 * gap for gap in _gaps(results, name)] for name in results}
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        *_draw(50, "Held-out loss", steps, losses, ()),
        *_draw(440, "Over exact training in the same dtype, %", steps, percent, (-limit, limit)),
    ]
    legend = {VARIANTS[name].label: colour for name, colour in _COLOURS.items() if name in results}
    for i, (name, colour) in enumerate((legend | {"Range of exact seeds": _BAND}).items()):
        x, y = 50 + 180 * (i % 4), 322 + 22 * (i // 4)
        parts.append(f'<rect x="{x}" y="{y - 8}" width="18" height="7" fill="{colour}"/>')
        parts.append(label(x + 24, y, name))
    return "\n".join([*parts, "</svg>", ""])
