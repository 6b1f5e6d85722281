"""The graph as inline SVG: a box for each step with its operations inside, and an edge for each handover."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tracejit.explain.items import Handover, Item
from tracejit.explain.layers import Point, lay_out
from tracejit.explain.markup import Markup, joined, tag
from tracejit.explain.words import clipped, counted, listed, size

# Text is monospaced, so that its width is known without a browser.
_CHARACTER, _PADDING, _ROW, _PILL_GAP = 6.7, 9, 21, 4
_NARROWEST, _WIDEST, _MOST_ROWS = 150, 250, 3
_MARGIN, _ARROW = 10, 6
_SMALLEST_SCALE = 0.72  # below which the picture scrolls rather than shrinks


class _Drawing(NamedTuple):
    width: float
    height: float
    content: Markup


def picture(items: Sequence[Item], anchor: Callable[[Item], str], slowed: Container[Item]) -> Markup:
    """Draw the steps as SVG.

    Each box links to `anchor(item)`. Those that are `slowed` by a stray float64 are marked.
    """
    drawings: dict[Item, _Drawing] = {}

    def graph(members: Sequence[Item]) -> _Drawing:
        shown = [item for item in members if item in drawings]
        return _graph(shown, [drawings[item] for item in shown])

    for item in reversed(items):  # so that a loop's body is drawn before the loop
        is_loop = item.report is None
        drawings[item] = (
            _frame(item, anchor(item), graph(item.children)) if is_loop else _box(item, anchor(item), item in slowed)
        )
    width, height, content = graph([item for item in items if item.parent is None])
    width, height = round(width + 2 * _MARGIN), round(height + 2 * _MARGIN)
    return tag(
        "svg",
        content,
        viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        width=width,
        height=height,
        style=f"min-width:{round(width * _SMALLEST_SCALE)}px",
        role="group",
        aria_label="The graph, grouped by kernel",
    )


def _graph(items: Sequence[Item], boxes: Sequence[_Drawing]) -> _Drawing:
    places = {item: place for place, item in enumerate(items)}
    edges: dict[tuple[int, int], list[Handover]] = {}
    for item in items:
        for producer, handover in item.incoming.items():
            if producer in places and producer is not item:
                ends = places[producer], places[item]
                edges.setdefault((min(ends), max(ends)), []).append(handover)
    layout = lay_out([box[:2] for box in boxes], list(edges))
    lines = [_edge(route, handovers) for route, handovers in zip(layout.routes, edges.values())]
    placed = [
        tag("g", box.content, transform=f"translate({x:.1f} {y:.1f})") for box, (x, y) in zip(boxes, layout.corners)
    ]
    return _Drawing(layout.width, layout.height, joined([lines, placed]))


def _edge(route: list[Point], handovers: list[Handover]) -> Markup:
    """Draw one edge.

    It points up as well, or instead, where a loop hands a value back to an earlier step.
    """
    (start_x, start_y), (end_x, end_y) = route[0], route[-1]
    downwards = {each.producer.number < each.consumer.number for each in handovers}
    points = [*route[:-1], (end_x, end_y - _ARROW * (True in downwards))]
    path = f"M{start_x:.0f} {start_y:.0f}"
    for (x, y), (next_x, next_y), after in zip(points, points[1:], [*points[2:], None]):
        if round(x) != round(next_x):
            path += (
                f"V{y:.0f}C{x:.0f} {(y + next_y) / 2:.0f} {next_x:.0f} {(y + next_y) / 2:.0f} {next_x:.0f} {next_y:.0f}"
            )
        elif after is None:
            path += f"V{next_y:.0f}"
    heads = [(end_x, end_y, -_ARROW) if is_down else (start_x, start_y, _ARROW) for is_down in sorted(downwards)]
    title = "\n".join(
        f"{each.producer.number} to {each.consumer.number}: {listed([*each.types], 3)}, {size(each.bytes)}\n"
        + each.full_reason
        for each in handovers
    )
    return tag(
        "g.edge" + ".back" * (True not in downwards),
        tag("title", title),
        tag("path.wire", d=path),
        [tag("path.head", d=f"M{x:.0f} {y:.0f}l-3.5 {back}h7z") for x, y, back in heads],
    )


def _rows(names: Sequence[str]) -> list[list[str]]:
    rows: list[list[str]] = [[]]
    for place, name in enumerate(clipped(name, 28) for name in names):
        is_last_row, more = len(rows) == _MOST_ROWS, [f"+{len(names) - place}"]
        if rows[-1] and _row_width([*rows[-1], name, *more * is_last_row]) > _WIDEST - 2 * _PADDING:
            if is_last_row:
                return [*rows[:-1], rows[-1] + more]
            rows.append([])
        rows[-1].append(name)
    return rows


def _pill_width(name: str) -> float:
    return len(name) * _CHARACTER + 10


def _row_width(names: Sequence[str]) -> float:
    return sum(_pill_width(name) + _PILL_GAP for name in names) - _PILL_GAP


def _hint(item: Item) -> Markup:
    hint = [f"{clipped(str(line))}  {clipped(line.text, 100)}" for line in item.lines[:8]]
    hint += [f"and {counted(len(item.lines) - 8, 'more line')}"] * (len(item.lines) > 8)
    return tag("title", "\n".join(hint) or item.kind)


def _frame(loop: Item, anchor: str, body: _Drawing) -> _Drawing:
    title = f"{loop.number} {loop.operations[0]}"
    width = max(body.width, (len(title) + len(loop.remark) + 2) * _CHARACTER) + 2 * _MARGIN
    height = body.height + 26 + _MARGIN
    frame = tag(
        f"a.box.{loop.kind}",
        _hint(loop),
        tag("rect.frame", width=width, height=height, rx=10),
        tag("text.title", title, x=_MARGIN, y=17),
        tag("text", loop.remark, x=width - _MARGIN, y=17, text_anchor="end"),
        href=f"#{anchor}",
    )
    inside = tag("g", body.content, transform=f"translate({(width - body.width) / 2:.1f} 26)")
    return _Drawing(width, height, tag("g", frame, inside))


def _box(item: Item, anchor: str, is_slowed: bool) -> _Drawing:
    rows, results = _rows(item.operations), item.results
    title = f"{item.number} {item.kind}"
    note = item.remark or ("result" if item.writes_a_result else "in place" * bool(item.updates))
    foot = clipped(results[0], 30) + f" +{len(results) - 1}" * (len(results) > 1) if results else ""
    texts = [len(title) + len(note) + 2, len(foot)]
    width = max(_NARROWEST, max(*map(_row_width, rows), *[n * _CHARACTER for n in texts]) + 2 * _PADDING)
    height = 44 + _ROW * len(rows)
    pills = []
    for number, row in enumerate(rows):
        x, y = float(_PADDING), 23 + _ROW * number
        for name in row:
            pills.append(tag("rect.pill", x=x, y=y, width=_pill_width(name), height=17, rx=4))
            pills.append(tag("text", name, x=x + 5, y=y + 12.5))
            x += _pill_width(name) + _PILL_GAP
    content = tag(
        f"a.box.{item.kind}",
        _hint(item),
        tag("rect.frame", width=width, height=height, rx=7),
        tag("text.title", title, x=_PADDING, y=16),
        tag("text.faint", note, x=width - _PADDING, y=16, text_anchor="end") if note else None,
        pills,
        tag("text.slowed" if is_slowed else "text.faint", foot, x=_PADDING, y=height - 9),
        href=f"#{anchor}",
    )
    return _Drawing(width, height, content)
