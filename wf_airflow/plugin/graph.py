"""Lays a workflow's graph out from left to right, for the template to draw."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from wf_airflow.plugin.layout import lay_out
from wf_core.platform import Outline

WIDTH: Final = 150
HEIGHT: Final = 46
MAX_STEPS_DRAWN: Final = 150
_COLUMN: Final = WIDTH + 46
_ROW: Final = HEIGHT + 26
_MARGIN: Final = 6
_UNSAID: Final = frozenset({"ok", "done", "submitted", "completed_with_errors"})

Point = tuple[float, float]
Pair = tuple[int, int]


@dataclass(frozen=True)
class Box:
    id: str
    type: str
    detail: str
    x: float
    y: float


@dataclass(frozen=True)
class Arrow:
    path: str
    label: str
    label_at: Point
    goes_back: bool


@dataclass(frozen=True)
class Drawing:
    subgraph: str | None
    width: float
    height: float
    boxes: list[Box]
    arrows: list[Arrow]


def draw(outline: Outline) -> Drawing:
    """Give each step a box, and each edge an arrow.

    A very large graph is set out as a grid of its steps, with no arrows.
    """
    number = {step_id: n for n, (step_id, _, _) in enumerate(outline.steps)}
    labels: defaultdict[Pair, list[str]] = defaultdict(list)
    for source, outcome, target in outline.edges if len(number) <= MAX_STEPS_DRAWN else ():
        if target in number:
            labels[number[source], number[target]] += [outcome] * (outcome not in _UNSAID)
    back = _back_edges(number[outline.start], list(labels))
    forward = tuple(pair for pair in labels if pair not in back)
    grid: dict[int, Point] = {n: (n % 6, n // 6) for n in number.values()}
    cells, routes = lay_out(forward) if forward else (grid, {})
    points = {vertex: _cell(*cell) for vertex, cell in cells.items()}
    floor = max(y for _, y in points.values()) + HEIGHT
    arrows = [_forward(routes[pair], points, ", ".join(labels[pair])) for pair in forward]
    lanes = {
        target: lane
        for lane, target in enumerate(
            sorted({t for _, t in back}, key=points.__getitem__, reverse=True)
        )
    }
    arrows += [
        _backward(points[s], points[t], floor + 14 + 10 * lanes[t], ", ".join(labels[s, t]))
        for s, t in back
    ]
    boxes = [Box(*step, *points[n]) for n, step in enumerate(outline.steps)]
    width = max(x for x, _ in points.values()) + WIDTH + _MARGIN
    return Drawing(
        outline.subgraph,
        width,
        floor + _MARGIN + (10 + 10 * len(lanes)) * bool(lanes),
        boxes,
        arrows,
    )


def _back_edges(start: int, pairs: list[Pair]) -> list[Pair]:
    """The edges that close a cycle, such as an item's way back to its loop."""
    back: list[Pair] = []
    seen: set[int] = set()

    def visit(step: int, trail: frozenset[int]) -> None:
        seen.add(step)
        for source, target in pairs:
            if source == step and target in trail:
                back.append((source, target))
            elif source == step and target not in seen:
                visit(target, trail | {target})

    visit(start, frozenset([start]))
    return back


def _cell(column: float, row: float) -> Point:
    return _MARGIN + column * _COLUMN, _MARGIN + row * _ROW


def _forward(route: list[int], points: dict[int, Point], label: str) -> Arrow:
    legs = [
        ((x1 + WIDTH, y1 + HEIGHT / 2), (x2, y2 + HEIGHT / 2))
        for (x1, y1), (x2, y2) in pairwise(map(points.__getitem__, route))
    ]
    curves = (
        f"{x1} {y1}C{(x1 + x2) / 2} {y1} {(x1 + x2) / 2} {y2} {x2} {y2}"
        for (x1, y1), (x2, y2) in legs
    )
    (x1, y1), (x2, y2) = legs[0]
    return Arrow("M" + "L".join(curves), label, ((x1 + x2) / 2, (y1 + y2) / 2 - 4), goes_back=False)


def _backward(source: Point, target: Point, lane: float, label: str) -> Arrow:
    """The arrow of an edge that closes a cycle.

    It leaves and enters by the gaps between columns, so that it crosses no step.
    """
    (x1, y1), (x2, y2) = (
        (source[0] + WIDTH, source[1] + HEIGHT - 8),
        (target[0] + WIDTH / 2, target[1] + HEIGHT),
    )
    return Arrow(f"M{x1} {y1}h5V{lane}H{x2}V{y2}", label, (x1 - 16, lane - 3), goes_back=True)
