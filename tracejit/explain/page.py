"""A report as HTML: a page of its own, or a fragment for a notebook. Neither has a script or refers to another file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracejit.explain.findings import Findings, Stray
from tracejit.explain.items import Item, Obstacle
from tracejit.explain.markup import Content, Markup, prose, tag
from tracejit.explain.picture import picture
from tracejit.explain.steps import KernelReport
from tracejit.explain.style import PAGE_SHEET, SHEET
from tracejit.explain.words import Line, clipped, counted, listed, size
from tracejit.ir.graph import Graph
from tracejit.ir.printer import format_graph

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_MOST_IN_A_LIST = 12
_LONGEST_SOURCE = 40_000  # characters, of one kernel


class _Room(NamedTuple):
    """How much is shown, whatever the size of the program."""

    steps: int
    drawn: int
    rows: int  # of a table
    source: int  # characters, of all kernels together
    nodes: int  # of the graph as text


_ON_A_PAGE = _Room(steps=600, drawn=250, rows=200, source=2_000_000, nodes=2000)
_IN_A_NOTEBOOK = _Room(steps=100, drawn=100, rows=40, source=300_000, nodes=300)
_MOST_CHIPS = 30  # in one list of steps


def page(findings: Findings, graph: Graph | None, pieces: Sequence[Fragment] = ()) -> str:
    root = "tracejit"
    head = tag("head", _HEAD, tag("title", f"{clipped(findings.name)} - tracejit"), _style(root, PAGE_SHEET))
    body = tag(
        "body", tag("main", _Sections(findings, graph, root, _ON_A_PAGE).all(), id=root), _embedded(pieces, root)
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


class Fragment(NamedTuple):
    root: str  # the id with which all of its ids begin
    text: str

    def with_new_ids(self) -> str:
        """Return the HTML with ids of its own.

        Even one report may be shown twice in a notebook.
        """
        return self.text.replace(self.root, _new_id())


def fragment(findings: Findings, graph: Graph | None, pieces: Sequence[Fragment] = ()) -> Fragment:
    root = _new_id()
    sections = _Sections(findings, graph, root, _IN_A_NOTEBOOK, folds=True).all()
    return Fragment(root, f"{tag('div', _style(root), sections, id=root)}{''.join(_embedded(pieces, root))}")


def _embedded(pieces: Sequence[Fragment], root: str) -> list[Markup]:
    """Return the reports on a function's pieces, with ids that begin with its own."""
    return [Markup(piece.text.replace(piece.root, f"{root}-piece-{n}")) for n, piece in enumerate(pieces, 1)]


def _new_id() -> str:
    return f"tracejit-{os.urandom(6).hex()}"


def _style(root: str, more: str = "") -> Markup:
    return tag("style", Markup(more + SHEET.replace("&", f"#{root}")))


def _more(things: Sequence[object], shown: int, noun: str) -> Markup | None:
    left = len(things) - shown
    return tag("p.faint", f"and {counted(left, 'more ' + noun)}") if left > 0 else None


def _table(titles: Sequence[str], rows: Iterable[Iterable[Markup]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", title) for title in titles])) if titles else None
    return tag("table", head, tag("tbody", [tag("tr", row) for row in rows]))


def _lines(lines: Sequence[Line]) -> Content:
    rows = [
        [tag("dt.faint", clipped(str(line)), title=_whereabouts(line)), tag("dd", tag("code", clipped(line.text)))]
        for line in lines[:_MOST_IN_A_LIST]
    ]
    return [tag("dl.lines", rows), _more(lines, _MOST_IN_A_LIST, "line")] if lines else None


def _outcome_row(line: Line, outcome: str) -> list[Markup]:
    return [
        tag("td.amount.faint", tag("code", clipped(str(line), 40))),
        tag("td", tag("code", clipped(line.text))),
        tag("td.prose", prose(outcome)),
    ]


def _whereabouts(line: Line) -> str:
    return clipped(f"in {line.function}")


def _names(names: Iterable[str]) -> Markup:
    return prose(listed([f"`{name}`" for name in names]))


class _Sections:
    def __init__(self, findings: Findings, graph: Graph | None, root: str, room: _Room, folds: bool = False) -> None:
        """Prepare the sections of a report.

        With `folds`, sections can be closed, and have no headings for a notebook to add to its contents.
        """
        self._findings, self._graph, self._root, self._room, self._folds = findings, graph, root, room, folds
        self._source_left = room.source

    def all(self) -> Content:
        findings = self._findings
        sections = {
            "Time": self._parts(),
            "Stray float64": self._strays(),
            "Python loops": self._loops(),
            "Steps": self._steps(),
            "Not fused": self._obstacles(),
            "Lines": self._by_line(),
            "Memory": self._memory(),
            "Guards": self._guards(),
            "Graph": self._listing(),
        }
        anchors = {title: f"{self._root}-{title.lower().replace(' ', '-')}" for title in sections if sections[title]}
        links = [tag("a", title, href=f"#{anchor}") for title, anchor in anchors.items()]
        overview = " ".join(sentence.rstrip(".") + "." for sentence in findings.overview)
        return [
            tag("div.name" if self._folds else "h1", clipped(findings.name)),
            tag("p.lead", prose(clipped(overview.removeprefix(f"{findings.name}: "), 2000))),
            tag("div.facts", [tag("div", tag("b", figure), words) for figure, words in findings.facts]),
            tag("nav.contents", links) if len(links) > 1 and not self._folds else None,
            [self._section(title, anchor, sections[title]) for title, anchor in anchors.items()],
        ]

    def _section(self, title: str, anchor: str, content: Content) -> Markup:
        if self._folds:
            is_open = "" if title in ("Time", "Stray float64", "Steps") else None
            return tag("details.fold", tag("summary", title), content, id=anchor, open=is_open)
        return tag("section", tag("h2", title), content, id=anchor)

    def _anchor(self, item: Item) -> str:
        return f"{self._root}-step-{item.number}"

    def _chip(self, item: Item) -> Markup:
        hint = clipped(f"{item.kind}: {' + '.join(item.operations)}")
        if item.number > self._room.steps:
            return tag(f"span.chip.{item.kind}", str(item.number), title=hint)
        return tag(f"a.chip.{item.kind}", str(item.number), href=f"#{self._anchor(item)}", title=hint)

    def _chips(self, items: Sequence[Item]) -> Content:
        rest = len(items) - _MOST_CHIPS
        return [*map(self._chip, items[:_MOST_CHIPS]), f" and {rest:,} more" if rest > 0 else None]

    def _strays(self) -> Content:
        def card(stray: Stray) -> Markup:
            rows = [[tag("dt.faint", title), tag("dd", prose(text))] for title, text in stray.rows()]
            rows.append([tag("dt.faint", "Steps"), tag("dd.chips", self._chips(stray.items))])
            return tag("div.card.stray", tag("p", tag("b", prose(stray.what))), _lines([stray.line]), tag("dl", rows))

        if not (strays := self._findings.strays):
            return None
        return [tag("div.cards.apart", map(card, strays[:_MOST_IN_A_LIST])), _more(strays, _MOST_IN_A_LIST, "place")]

    def _parts(self) -> Content:
        if not (parts := self._findings.parts):
            return None
        rows = [[tag("td.amount", f"{x.share:.0%}"), *_outcome_row(x.line, x.remark)] for x in parts[: self._room.rows]]
        return [_table(("Share", "Line", "Text", "How it runs"), rows), _more(parts, len(rows), "part")]

    def _loops(self) -> Content:
        if not (loops := self._findings.loops):
            return None
        rows = [_outcome_row(*loop) for loop in loops[: self._room.rows]]
        lead = tag("p.lead", "Each iteration of an unrolled loop is traced, so it takes longer to compile.")
        return [lead, _table(("Loop", "Text", "Outcome"), rows), _more(loops, len(rows), "loop")]

    def _steps(self) -> Content:
        items, room = self._findings.items, self._room
        if not items:
            return None
        slowed = {item for stray in self._findings.strays for item in stray.items}
        lead = (
            "A box is a kernel or a library call. An arrow is a value that goes through memory, and its card says why."
        )
        if len(items) > room.drawn:
            lead += f" The picture shows the first {room.drawn} of {len(items):,}."
        outermost = [item for item in items[: room.steps] if item.parent is None]
        cards = [*map(self._card, outermost), _more(items, room.steps, "step")]
        figure = tag("figure", picture(items[: room.drawn], self._anchor, slowed), tabindex=0)
        return [tag("p.lead", lead), tag("div.steps", figure, tag("div.cards.listed", cards))]

    def _card(self, item: Item) -> Markup:
        heading = [
            tag("span.chip", f"{item.number} {item.kind}"),
            tag("b", clipped(" + ".join(item.operations))),
            tag("span", item.remark) if item.remark else None,
            tag("code.faint", listed(item.results, 3)),
        ]
        handovers = sorted(item.incoming.values(), key=lambda each: -each.bytes)
        rows: list[tuple[Content, Content]] = [
            (
                [tag("span.faint", "From "), self._chip(each.producer)],
                [f"{size(each.bytes)}: ", prose(each.full_reason)],
            )
            for each in handovers[:_MOST_IN_A_LIST]
        ]
        rows += [("", _more(handovers, _MOST_IN_A_LIST, "step"))] * (len(handovers) > _MOST_IN_A_LIST)
        for title, names in (("Reads", item.reads), ("Updates", item.updates)):
            rows += [(tag("span.faint", title), _names(names))] * bool(names)
        notes = tag("dl.note", [[tag("dt", title), tag("dd", text)] for title, text in rows]) if rows else None
        content = tag("div.heading", heading), _lines(item.lines), notes, self._source(item)
        body = [self._card(child) for child in item.children if child.number <= self._room.steps]
        return tag(f"div.card.{item.kind}", content, tag("div.cards", body) if body else None, id=self._anchor(item))

    def _source(self, item: Item) -> Markup | None:
        if not isinstance(item.report, KernelReport):
            return None
        if self._source_left <= 0:
            return tag("p.faint.note", prose("There is no room here for its source, which `report.kernels` has."))
        self._source_left -= len(source := clipped(item.report.source, _LONGEST_SOURCE))
        return tag("details", tag("summary", "Kernel source"), tag("pre", source))

    def _obstacles(self) -> Content:
        def row(obstacle: Obstacle) -> list[Markup]:
            handovers = obstacle.handovers
            pairs = [
                tag("span.pair", self._chip(h.producer), " \u2192 ", self._chip(h.consumer)) for h in handovers[:4]
            ]
            return [
                tag("td.amount", size(obstacle.bytes)),
                tag(
                    "td.prose",
                    tag("div", prose(f"{obstacle.made_by} into {obstacle.used_by}")),
                    tag("div.faint", prose(obstacle.reason)),
                ),
                tag("td", pairs, tag("span.pair.faint", f"+{len(handovers) - 4:,}") if len(handovers) > 4 else None),
            ]

        if not (obstacles := self._findings.obstacles):
            return None
        return [
            tag("p.lead", "Why values go through memory between steps, the largest first."),
            _table(("Size", "Between, and why", "Steps"), map(row, obstacles[: self._room.rows])),
            _more(obstacles, self._room.rows, "reason"),
        ]

    def _by_line(self) -> Content:
        users: dict[Line, list[Item]] = defaultdict(list)
        for item in self._findings.items:
            for line in item.lines:
                users[line].append(item)
        lines = sorted(users)
        rows = [
            [
                tag("td.amount.faint", tag("code", clipped(str(line), 40), title=_whereabouts(line))),
                tag("td", tag("code", clipped(line.text))),
                tag("td.chips.third", self._chips(users[line])),
            ]
            for line in lines[: self._room.rows]
        ]
        lead = tag("p.lead", "Where each of your lines went.")
        return [lead, _table(("Line", "Text", "Steps"), rows), _more(lines, len(rows), "line")] if rows else None

    def _memory(self) -> Content:
        if (memory := self._findings.memory) is None:
            return None
        lead = f"A call peaks at {size(memory.peak)}, beside {size(memory.arguments)} of arguments."
        if memory.temporaries > 1.1 * memory.arena:
            lead += f" Reusing memory fits {size(memory.temporaries)} of temporaries into {size(memory.arena)}."
        parts = memory.parts()
        bar = [tag(f"span.{name}", style=f"flex:{100 * count / memory.peak:.2f}") for name, count, _ in parts if count]
        legend = [
            [tag("dt", tag(f"span.dot.{name}"), name), tag("dd", tag("b", size(count)), f" {remark}")]
            for name, count, remark in parts
        ]
        largest = [
            [
                tag("td.amount", size(large.bytes)),
                tag("td", tag("code", large.type)),
                tag("td", large.role),
                tag("td.prose", self._chip(large.item), " ", prose(large.origin)),
            ]
            for large in memory.largest
        ]
        table = tag("div.apart", _table(("Largest", "Type", "Role", "Step"), largest)) if largest else None
        return [tag("p.lead", lead), tag("div.bar", bar) if bar else None, tag("dl", legend), table]

    def _guards(self) -> Content:
        branches, changes, retraced = self._findings.guards
        rows = [_outcome_row(*branch) for branch in branches[: self._room.rows]]
        facts = [f"It is traced again if {change}." for change in changes[:_MOST_IN_A_LIST]]
        facts += [f"It was last traced again because {retraced}."] * bool(retraced)
        lead = tag("p.lead", "What another call must have in common with this one to use the same program.")
        table = _table(("Branch", "Text", "The program holds while"), rows) if rows else None
        listing = tag("ul", [tag("li", prose(clipped(fact, 2000))) for fact in facts]) if facts else None
        return [lead, table, _more(branches, len(rows), "line"), listing] if rows or facts else None

    def _listing(self) -> Content:
        if (graph := self._graph) is None or not graph.nodes:
            return None
        text = tag("pre", format_graph(graph, most=self._room.nodes))
        return text if self._folds else tag("details", tag("summary", "The simplified graph, as text"), text)
