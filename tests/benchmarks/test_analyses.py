"""The analyses of the benchmark, and the check of their results. No time is looked at."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import results, worker
from benchmarks.analyses import report
from benchmarks.analyses.analysis import Analysis
from benchmarks.analyses.run import Server, largest_error
from benchmarks.analyses.workloads import SMALL
from benchmarks.engines import OURS
from tests.support import interpreting


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(worker, "settle", lambda: None)
    return Server(OURS, 1)


@pytest.mark.parametrize("analysis", SMALL, ids=lambda analysis: analysis.name)
def test_each_call_has_data_of_its_own(analysis):
    first, again, second = (analysis.function(*analysis.arguments(call)) for call in (0, 0, 1))
    assert largest_error(again, first, analysis.tolerance) == 0
    with pytest.raises(worker.EngineError, match="wrong result"):
        largest_error(second, first, analysis.tolerance)


TABLE = pd.DataFrame({"hours": [3, 4], "mean": [1e-6, 2e-6]}, index=["north", "south"])


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"total": 1e6}, "total is float, not float64"),
        ({"total": np.float64("nan")}, r"is nan.*\(total\)"),
        ({"other": 1}, "result has other keys"),
        ({"table": TABLE.set_axis(["south", "north"])}, "table has other rows"),
        ({"table": TABLE.assign(hours=[3, 5])}, "1 whole numbers differ"),
        ({"table": TABLE * [1, 1.001]}, r"float64\(2,\), expected int64"),
        ({"table": TABLE.assign(mean=[1e-6, 2.001e-6])}, r"is 5.0e-04.*\(mean\)"),
    ],
)
def test_a_wrong_result_is_refused(changes, complaint):
    right = {"total": np.float64(1e6), "table": TABLE}
    with pytest.raises(worker.EngineError, match=complaint):
        largest_error(right | changes, right, 1e-9)


def test_the_table_shows_the_traces_of_what_was_measured_and_leaves_out_a_failure(server):
    analysis = Analysis(lambda x: {"doubled": 2 * x}, lambda rng, n: (rng.random(n),), range(5, 6), range(2, 3))
    measured = {"name": "doubling", "failures": {}} | server.compare(analysis, 3)
    table = report.table(results.Results([], [measured, {"name": "broken", "failures": {OURS: "wrong result"}}]))
    _, _, row, mean = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    assert (row[0], row[5], row[6]) == ("doubling", "1", "1") and mean[3] == row[3]


@pytest.mark.parametrize("analysis", SMALL, ids=lambda analysis: analysis.name)
def test_an_analysis_compiles_and_agrees_with_python_on_new_data(analysis, server):
    with interpreting():
        assert server.compare(analysis, 3)["error"] <= analysis.tolerance
