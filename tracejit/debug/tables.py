"""Measurements for people, as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple

from tracejit.errors import printable


def duration(seconds: float) -> str:
    unit, scale = next(((unit, scale) for unit, scale in (("s", 1), ("ms", 1e3)) if seconds * scale >= 1), ("us", 1e6))
    return f"{figure(seconds * scale)} {unit}"


def figure(number: float) -> str:
    """Format a number with about three digits, and never an exponent."""
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


class Table(NamedTuple):
    title: str
    alignments: str  # "<" or ">" for each column
    rows: Sequence[Sequence[str]]  # the headings first
    notes: Sequence[str] = ()

    def printable(self) -> Table:
        rows = [[*map(printable, row)] for row in self.rows]
        return Table(printable(self.title), self.alignments, rows, [*map(printable, self.notes)])

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows)]
        cells = [map("{:{}{}}".format, row, self.alignments, widths) for row in self.rows]
        return "\n".join([self.title, *[("  " + "  ".join(row)).rstrip() for row in cells], *self.notes])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ["left" if alignment == "<" else "right" for alignment in self.alignments]
            parts = [f'<{tag} style="text-align:{side}">{html.escape(c)}</{tag}>' for c, side in zip(cells, sides)]
            return f"<tr>{''.join(parts)}</tr>"

        title, *notes = (f"<p>{html.escape(text)}</p>" for text in (self.title, *self.notes))
        rows = "".join(row(cells, "td" if number else "th") for number, cells in enumerate(self.rows))
        # Without these classes a notebook would typeset whatever lies between two dollar signs.
        body = title + f"<table>{rows}</table>" * bool(rows) + "".join(notes)
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


class Tabulated:
    """A result that has a table.

    It shows as its table in `print`, at the prompt and in Jupyter.
    """

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().printable().text()

    def _repr_html_(self) -> str:
        return self._table().printable().html()
