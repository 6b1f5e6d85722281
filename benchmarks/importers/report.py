"""The importers' figures as Markdown tables, for the terminal and for the manual."""

from statistics import geometric_mean

from benchmarks.engines import OURS
from benchmarks.markdown import ENGINE_TITLES, markdown, number, ratio_cell
from benchmarks.programs import NUMPY, ONNX_RUNTIME, TORCH, TORCH_COMPILE
from benchmarks.results import Row


def ratio(row: Row) -> float:
    """Return the faster peer's time over tracejit's."""
    seconds = row["seconds"]
    return min(seconds[peer] for peer in (TORCH, TORCH_COMPILE, ONNX_RUNTIME) if peer in seconds) / seconds[OURS]


def _from_torch(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours, theirs = row["first"][OURS], row["first"].get(TORCH_COMPILE)
        times = [number(row["seconds"].get(engine), 1e3) for engine in (OURS, TORCH, TORCH_COMPILE)]
        firsts = [number(ours), number(theirs), f"{ours / theirs:.2f}" if theirs else ""]
        return [row["name"], *times, ratio_cell(ratio(row)), *firsts, f"{max(row['errors']):.0e}"]

    titles = ["Milliseconds", "tracejit", "Eager", "Inductor", "Ratio", "First call, s", "Inductor's", "Share", "Error"]
    mean = ["Geometric mean", "", "", "", ratio_cell(geometric_mean(map(ratio, rows))), "", "", "", ""]
    return markdown(titles, [*map(cells, rows), mean])


def _from_onnx(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        times = [number(row["seconds"][engine], 1e3) for engine in (OURS, NUMPY, ONNX_RUNTIME)]
        firsts = [number(row["first"][engine]) for engine in (OURS, ONNX_RUNTIME)]
        return [row["name"], *times, ratio_cell(ratio(row)), *firsts, f"{max(row['errors']):.0e}"]

    peer = ENGINE_TITLES[ONNX_RUNTIME]
    titles = ["Milliseconds", "`from_onnx`", "Written in NumPy", peer, "Ratio", "First run, s", f"{peer}'s", "Error"]
    return markdown(titles, map(cells, rows))


def tables(recorded: Row) -> dict[str, str]:
    """Return the table of each mode that has been measured, and of the machine."""
    modes = {
        row["mode"]: [each for each in recorded["rows"] if each["mode"] == row["mode"]] for row in recorded["rows"]
    }
    found = {f"imported_{mode}": (_from_onnx if mode == "onnx" else _from_torch)(rows) for mode, rows in modes.items()}
    setup = [(key.capitalize(), recorded[key]) for key in ("processor", "packages", "command")]
    return {"imported_machine": markdown(["Measured on", recorded["date"]], setup, labels=2), **found}
