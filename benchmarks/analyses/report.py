"""The analyses' figures as a Markdown table, for the terminal and for the manual."""

from benchmarks.engines import OURS
from benchmarks.markdown import markdown, number, ratio_cell
from benchmarks.programs import NUMPY
from benchmarks.results import Results, Row, mean_ratio


def table(results: Results) -> str:
    """Give both engines' settled calls and their ratio, and what compiling took."""

    def cells(row: Row) -> list[str]:
        ours, plain = row["engines"][OURS], row["engines"][NUMPY]
        return [
            row["name"],
            *(number(each["settled_seconds"], 1e3) for each in (ours, plain)),
            ratio_cell(row["ratio"]),
            number(ours["first_seconds"]),
            *(str(ours[name]) for name in ("traces", "last_traced_call")),
            *(number(each["seconds"]) for each in (ours, plain)),
        ]

    titles = ["Analysis", "tracejit, ms", "Python, ms", "Ratio", "First call, s", "Traces", "Last traced call"]
    titles += ["All calls, s", "In Python, s"]
    mean = ["Geometric mean", "", "", ratio_cell(mean_ratio(results.workloads)), *[""] * 5]
    return markdown(titles, [*(cells(row) for row in results.workloads if not row["failures"]), mean])


def progress(row: Row) -> str:
    """Describe a row that has just been measured."""
    return f"{row['name']}: " + (row["failures"].get(OURS) or f"{row['ratio']:.2f}x")


def whole(results: Results) -> str:
    return f"\n{table(results)}"
