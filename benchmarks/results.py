"""The figures of one run or of several, as they are kept in JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self

from benchmarks.workloads import WORKLOADS

Row = dict[str, Any]


@dataclass
class Results:
    runs: list[Row]  # each one's machine and settings
    workloads: list[Row] = field(default_factory=list)  # "run" is the "started" of the run that measured it
    growth: Row | None = None

    @property
    def suites(self) -> dict[str, list[Row]]:
        suites: dict[str, list[Row]] = {}
        for row in self.workloads:
            suites.setdefault(row["suite"], []).append(row)
        return suites

    @property
    def failed(self) -> bool:
        return any(row and row["failures"] for row in [*self.workloads, self.growth])

    def save(self, file: Path | None) -> None:
        """Write the figures as JSON, with a line for each run and each workload."""
        if file:
            runs, workloads = (",\n".join(map(json.dumps, rows)) for rows in (self.runs, self.workloads))
            growth = json.dumps(self.growth)
            file.write_text(f'{{"runs": [\n{runs}\n], "workloads": [\n{workloads}\n], "growth": {growth}}}\n')

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls(**json.loads(file.read_text()))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"{file} cannot be read as the --json output of a run: {error}") from None


def merge(files: list[Path]) -> Results:
    """Combine the results in several files.

    A later file's row replaces an earlier one's whole, so no ratio compares times from different runs.
    """
    parts = [Results.read(file) for file in files]
    rows = {row["name"]: row for part in parts for row in part.workloads}
    if not rows:
        raise ValueError("the files hold no workloads")
    used = {row["run"] for row in rows.values()}
    runs = {run["started"]: run for part in parts for run in part.runs if run["started"] in used}
    machines = sorted({f"{run['processor']} with --threads {run['threads']}" for run in runs.values()})
    if len(machines) > 1:
        raise ValueError(f"runs on different machines or threads cannot be merged: {'; '.join(machines)}")
    order = dict.fromkeys([*(workload.name for workload in WORKLOADS), *rows])
    growth = next((part.growth for part in reversed(parts) if part.growth), None)
    return Results(list(runs.values()), [rows[name] for name in order if name in rows], growth)


def ratio_to(row: Row, peer: str | None = None) -> float | None:
    """Return a peer's time over tracejit's. The default is the fastest peer."""
    return row.get("ratios", {}).get(peer) if peer else row.get("ratio")


def mean_ratio(rows: list[Row], peer: str | None = None) -> float | None:
    ratios = [ratio for row in rows if (ratio := ratio_to(row, peer))]
    return geometric_mean(ratios) if ratios else None
