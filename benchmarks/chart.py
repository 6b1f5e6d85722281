"""The chart of the manual's performance page: a bar for each workload, with its speed over the fastest peer's."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import lacks_peers
from benchmarks.results import Results, Row, mean_ratio

AHEAD, BEHIND, GREY = "#2a78b5", "#d9742b", "#555555"
ROW_INCHES = 0.2
# Text stays text, and the same figures give the same file.
STYLE = {"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "chart"}


def _columns(suites: dict[str, list[Row]]) -> list[list[str]]:
    """Arrange the suites, in order, in one column or in the two that are closest in height."""
    names = list(suites)
    splits = [[names[:cut], names[cut:]] for cut in range(1, len(names))] or [[names]]
    return min(splits, key=lambda columns: max(_height(suites, column) for column in columns))


def _height(suites: dict[str, list[Row]], column: list[str]) -> int:
    return sum(len(suites[name]) + 2 for name in column) - 1


def _draw_column(axes: Any, suites: dict[str, list[Row]], column: list[str]) -> None:
    position, labels = 0, {}
    for suite in column:
        title = f"{suite}: geometric mean {mean_ratio(suites[suite]):.2f}x"
        axes.annotate(
            title,
            (0, position),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            weight="bold",
            backgroundcolor="white",
        )
        for row in suites[suite]:
            position += 1
            ratio, labels[position] = row["ratio"], row["name"]
            axes.barh(position, math.log2(ratio), 0.72, color=AHEAD if ratio >= 1 else BEHIND, zorder=2)
            note = f" {ratio:.2f}x{'*' * lacks_peers(row)} {row['fastest_peer']}"
            axes.text(max(0, math.log2(ratio)), position, note, va="center", color=GREY, size=7.5)
        position += 2
    axes.set_yticks(list(labels), list(labels.values()))
    axes.axvline(0, color="black", linewidth=0.8, zorder=2.5)
    axes.grid(axis="x", color="#e8e8e8")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: Results, file: Path) -> None:
    """Save the chart of a run's ratios.

    The scale is logarithmic, so that being twice as fast and half as fast give bars of one length.
    """
    compared = {suite: [row for row in rows if row.get("ratio")] for suite, rows in results.suites.items()}
    suites = {suite: rows for suite, rows in compared.items() if rows}
    rows, columns = [row for members in suites.values() for row in members], _columns(suites)
    height = max(_height(suites, column) for column in columns)
    doublings = [math.log2(row["ratio"]) for row in rows]
    lowest, highest = min(-0.25, *doublings), max(1, *doublings)
    ticks = range(math.ceil(lowest), math.floor(highest) + 1)
    run = results.runs[0]
    caption = f"{run['processor']}; threads: {run['threads']}. Each bar names its fastest peer."
    caption += " * Some peer did not run." * any(map(lacks_peers, rows))

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 1.1 + ROW_INCHES * height), layout="constrained", facecolor="white")
        for axes, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns):
            _draw_column(axes, suites, column)
            axes.set_xticks(ticks, [f"{2.0**tick:g}x" for tick in ticks])
            # The room on the right is for the longest bar's note.
            axes.set(xlim=(lowest - 0.05, highest + 0.45 * (highest - lowest)), ylim=(height - 0.3, -0.7))
        figure.suptitle("tracejit's speed over the fastest peer's (right of 1x is faster)", size=12, weight="bold")
        figure.supxlabel(caption, size=8, color=GREY)
        figure.savefig(file, dpi=130, metadata={"Date": None})
