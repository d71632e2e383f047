"""Draws a forecast's memory and timeline as SVG."""

import itertools
from typing import Any
from xml.sax.saxutils import escape

from shardline._util.report import by_tier, size

_LEFT, _WIDTH, _ROW = 90, 820, 34
_COLOURS = (
    *("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677"),
    *("#aa3377", "#ee7733", "#332288", "#bbbbbb", "#44aa99"),
)
_LANES = ("compute", "gather", "reduce", "offload", "replicas")


def draw(forecast: dict[str, Any], limits: dict[str, int], title: str) -> str:
    parts = [_text(10, 22, title, 'font-weight="bold"')]
    bottom = _memory(parts, by_tier(forecast["memory"]), limits, 40)
    bottom = _timeline(parts, forecast["timeline"]["spans"], bottom + 24)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 190}" height="{bottom}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
        + "".join(parts)
        + "</svg>\n"
    )


def _text(x: float, y: float, text: str, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {extra}>{escape(text)}</text>'


def _box(x: float, y: int, width: float, colour: str, height: int = _ROW - 8) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.2f}" height="{height}" fill="{colour}"/>'


def _memory(
    parts: list[str], tiers: dict[str, dict[str, int]], limits: dict[str, int], top: int
) -> int:
    kinds = dict.fromkeys(kind for uses in tiers.values() for kind in uses)
    colours = dict(zip(kinds, itertools.cycle(_COLOURS)))
    for tier, uses in ((tier, uses) for tier, uses in tiers.items() if uses):
        total, limit = sum(uses.values()), limits.get(tier, 0)
        scale, x = _WIDTH / max(total, limit), float(_LEFT)
        parts += [_text(10, top + 18, tier), _box(x, top, limit * scale, "#eeeeee")]
        for kind, count in uses.items():
            parts.append(_box(x, top, count * scale, colours[kind]))
            x += count * scale
        label = size(total) + (f" of {size(limit)}" if limit else "")
        parts.append(_text(_LEFT + _WIDTH + 8, top + 18, label))
        top += _ROW
    for place, (kind, colour) in enumerate(colours.items()):
        x, y = _LEFT + place % 5 * _WIDTH / 5, top + place // 5 * 20
        parts += [_box(x, y, 12, colour, 12), _text(x + 17, y + 11, kind)]
    return top + (len(colours) + 4) // 5 * 20


def _timeline(parts: list[str], spans: list[dict[str, Any]], top: int) -> int:
    end = max((span["end_seconds"] for span in spans), default=1.0)
    scale = _WIDTH / end
    for lane, colour in zip(_LANES, _COLOURS[::2], strict=False):
        boxes: list[list[float]] = []  # Spans that are less than a pixel apart are joined.
        own = [span for span in spans if span["lane"] == lane]
        for span in own:
            left, right = span["begin_seconds"] * scale, span["end_seconds"] * scale
            if boxes and left - boxes[-1][1] < 0.3:
                boxes[-1][1] += right - left
            else:
                boxes.append([left, right])
        if boxes:
            busy = sum(span["end_seconds"] - span["begin_seconds"] for span in own) / end
            parts += [_text(10, top + 18, lane), _box(_LEFT, top, _WIDTH, "#eeeeee")]
            parts += [_box(_LEFT + left, top, right - left, colour) for left, right in boxes]
            parts.append(_text(_LEFT + _WIDTH + 8, top + 18, f"busy {busy:.0%}"))
            top += _ROW
    for tick in range(5):
        parts.append(
            _text(
                _LEFT + tick * _WIDTH / 4,
                top + 10,
                f"{tick * end / 4:.3g} s",
                'text-anchor="middle"',
            )
        )
    return top + 24
