"""Lays out boxes in rows from top to bottom, so that edges run downwards and never through a box.

The rows are centred on one axis. An edge that skips rows runs beside them in a straight lane, which all such edges
from one box share. Short lanes are laid first and long ones outside them, so a backward pass nests without crossings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

Point = tuple[float, float]
Edge = tuple[int, int]

_ROW_GAP, _BOX_GAP, _LANE_GAP, _PORT_GAP = 28, 16, 6, 12
_WIDEST_ROW = 520  # more boxes go on the next row, so that the picture grows downwards only


class Layout(NamedTuple):
    width: float
    height: float
    corners: list[Point]  # the top left of each box
    routes: list[list[Point]]  # of each edge, downwards. It is vertical except between rows


def lay_out(sizes: Sequence[Point], edges: Sequence[Edge]) -> Layout:
    """Lay out a graph of boxes in rows.

    An edge is two positions in `sizes`, the smaller first.
    """
    if not sizes:
        return Layout(0, 0, [], [])
    above: list[list[int]] = [[] for _ in sizes]
    for upper, lower in edges:
        above[lower].append(upper)
    levels, rows = _rows(sizes, above)
    centres, reaches = _centres(sizes, above, rows)
    lanes = _lanes(edges, levels, centres, reaches)
    # Where each edge comes from and goes to, as its two boxes see it.
    ends = [(lanes[u],) * 2 if levels[v] - levels[u] > 1 else (centres[v], centres[u]) for u, v in edges]
    exits = _ports([(upper, end[0]) for (upper, _), end in zip(edges, ends)], sizes, centres)
    entries = _ports([(lower, end[1]) for (_, lower), end in zip(edges, ends)], sizes, centres)
    tops, bottoms = [0.0], []
    for row in rows:
        bottoms.append(tops[-1] + max(sizes[box][1] for box in row))
        tops.append(bottoms[-1] + _ROW_GAP + _LANE_GAP * bool(lanes))
    extent = [*lanes.values(), *reaches, *[-reach for reach in reaches]]
    left, routes = min(extent), []
    for (upper, lower), start, stop in zip(edges, exits, entries):
        first, last = levels[upper], levels[lower]
        route = [(start, tops[first] + sizes[upper][1]), (start, bottoms[first])]
        if last - first > 1:
            route += [(lanes[upper], tops[first + 1]), (lanes[upper], bottoms[last - 1])]
        routes.append([(x - left, y) for x, y in [*route, (stop, tops[last])]])
    corners = [(centres[box] - width / 2 - left, tops[levels[box]]) for box, (width, _) in enumerate(sizes)]
    return Layout(max(extent) - left, bottoms[-1], corners, routes)


def _rows(sizes: Sequence[Point], above: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Assign boxes to rows.

    Boxes keep their order, and one shares the latest row if it needs nothing in it and there is room.
    """
    levels: list[int] = []
    rows: list[list[int]] = []
    for box in range(len(sizes)):
        if not rows or _width([*rows[-1], box], sizes) > _WIDEST_ROW or not set(rows[-1]).isdisjoint(above[box]):
            rows.append([])
        rows[-1].append(box)
        levels.append(len(rows) - 1)
    return levels, rows


def _width(row: Sequence[int], sizes: Sequence[Point]) -> float:
    return sum(sizes[box][0] + _BOX_GAP for box in row) - _BOX_GAP


def _centres(sizes: Sequence[Point], above: list[list[int]], rows: list[list[int]]) -> tuple[list[float], list[float]]:
    """Return the centre of each box, and each row's half width. A row is ordered by where its boxes' operands lie."""
    centres, reaches = [0.0] * len(sizes), [_width(row, sizes) / 2 for row in rows]
    for row, reach in zip(rows, reaches):
        left = -reach
        for box in sorted(row, key=lambda box: round(fmean([centres[other] for other in above[box]] or [0]))):
            centres[box] = left + sizes[box][0] / 2
            left += sizes[box][0] + _BOX_GAP
    return centres, reaches


def _lanes(edges: Sequence[Edge], levels: list[int], centres: list[float], reaches: list[float]) -> dict[int, float]:
    """Return, for each box with edges that skip rows, the place of its lane."""
    users = defaultdict(list)
    for upper, lower in edges:
        if levels[lower] - levels[upper] > 1:
            users[upper].append(lower)
    spans = {box: range(levels[box] + 1, levels[max(lowers)]) for box, lowers in users.items()}
    taken = {side: [reach + _BOX_GAP / 2 for reach in reaches] for side in (1, -1)}
    lanes = {}
    for box in sorted(spans, key=lambda box: len(spans[box])):
        leaning = (centres[box] + fmean([centres[user] for user in users[box]])) / 2
        places = [side * (max(taken[side][level] for level in spans[box]) + _LANE_GAP) for side in taken]
        lanes[box] = place = min(places, key=lambda place: abs(place - leaning))
        for level in spans[box]:
            taken[1 if place > 0 else -1][level] = abs(place)
    return lanes


def _ports(ends: list[tuple[int, float]], sizes: Sequence[Point], centres: list[float]) -> list[float]:
    """Return where each edge meets its box: towards its other end, and apart from edges that go elsewhere."""
    others: dict[int, set[float]] = defaultdict(set)
    for box, other in ends:
        others[box].add(other)
    ports = {}
    for box, places in others.items():
        reach, centre = sizes[box][0] / 2 - _PORT_GAP, centres[box]
        gap, least = min(_PORT_GAP, 2 * reach / len(places)), centre - reach
        for rank, other in enumerate(sorted(places), 1):
            most = centre + reach - gap * (len(places) - rank)
            ports[box, other] = min(max((centre + other) / 2, least), most)
            least = ports[box, other] + gap
    return [ports[end] for end in ends]
