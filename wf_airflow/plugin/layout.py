"""Sets out a graph with no cycles in columns, so that every edge leads to the right."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from graphlib import TopologicalSorter
from statistics import fmean
from typing import Final

Edge = tuple[int, int]
Cell = tuple[float, float]

_SWEEPS: Final = 2


@functools.lru_cache(maxsize=64)
def lay_out(edges: tuple[Edge, ...]) -> tuple[dict[int, Cell], dict[Edge, list[int]]]:
    """The column and row of each vertex, and the vertices that each edge goes through.

    An edge that passes columns by gets a vertex of its own in each, with a negative number.
    """
    column_of, bends, routes = _columns(edges), itertools.count(-1, -1), {}
    for source, target in edges:
        passed = {next(bends): c for c in range(column_of[source] + 1, column_of[target])}
        column_of |= passed
        routes[source, target] = [source, *passed, target]
    columns: list[list[int]] = [[] for _ in range(max(column_of.values()) + 1)]
    for vertex, column in column_of.items():
        columns[column].append(vertex)
    _reduce_crossings(
        columns, [leg for route in routes.values() for leg in itertools.pairwise(route)]
    )
    tallest = max(map(len, columns))
    cells: dict[int, Cell] = {
        vertex: (column, row + (tallest - len(members)) / 2)
        for column, members in enumerate(columns)
        for row, vertex in enumerate(members)
    }
    return cells, routes


def _columns(edges: tuple[Edge, ...]) -> dict[int, int]:
    """Give each vertex its column.

    A vertex comes after all those that lead to it.
    """
    sources = defaultdict(list)
    for source, target in edges:
        sources[target].append(source)
    column_of: dict[int, int] = {}
    for vertex in TopologicalSorter(sources).static_order():
        column_of[vertex] = max((column_of[s] + 1 for s in sources.get(vertex, ())), default=0)
    return column_of


def _reduce_crossings(columns: list[list[int]], legs: list[Edge]) -> None:
    """Sort each column by the mean row of its neighbours: to the right, then back, a few times."""
    neighbours = defaultdict(list)
    for one, other in legs:
        neighbours[one].append(other)
        neighbours[other].append(one)
    for ordered in [columns, columns[::-1]] * _SWEEPS + [columns]:
        for fixed, moving in itertools.pairwise(ordered):
            row_of = {vertex: row for row, vertex in enumerate(fixed)}
            wanted = {
                vertex: fmean([row_of[n] for n in neighbours[vertex] if n in row_of] or [row])
                for row, vertex in enumerate(moving)
            }
            moving.sort(key=wanted.__getitem__)
