"""Draws the time that an item or a step takes, for us and for each peer, as SVG."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from benchmarks.rows import Row

_LABELS, _BARS, _LINE = 190, 440, 20


def chart(rows: Iterable[Row]) -> str:
    groups: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.unit.startswith("µs a") and row.goal == "faster":
            bars = groups.setdefault(f"{row.work} ({row.unit})", {"wf-airflow": row.ours})
            bars[row.peer] = row.theirs
    longest = max(amount for bars in groups.values() for amount in bars.values())
    parts, y = [], 0
    for title, bars in groups.items():
        y += _LINE + 8
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, amount in bars.items():
            y, width = y + _LINE, round(amount / longest * _BARS, 1)
            colour = "#1d5fc4" if name == "wf-airflow" else "#aab2c4"
            parts += (
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LABELS}" y="{y - 12}" width="{width}" height="15" fill="{colour}"/>',
                f'<text x="{_LABELS + width + 6:g}" y="{y}">{amount:,.0f}</text>',
            )
    size = f'width="{_LABELS + _BARS + 60}" height="{y + _LINE}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">',
            f'<rect {size} fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
