"""`explain` and `profile` of a function with graph breaks."""

import pickle

import numpy as np
import pandas as pd
from scipy import interpolate

from tests.support import assert_same, normal, strict

SPLINE = interpolate.CubicSpline(np.arange(4.0), np.arange(4.0) ** 2)
TABLE, SEEN, GENERATOR = pd.DataFrame({"a": [1.0, 2.0]}), [], np.random.default_rng(0)
NOTING = np.vectorize(lambda v: SEEN.append(v) or v, otypes=[float])


def analysis(frame, x):
    x *= GENERATOR.uniform(1, 2)
    for _ in range(3):
        x = np.tanh(SPLINE(x * 0.5) + x)
    frame["<b>"] = TABLE["b"] = NOTING(x[:2])
    print("done")
    return x


def test_the_report_lists_steps_with_their_shares_and_then_each_piece():
    report = strict(analysis).explain(TABLE.copy(), normal(100))
    assert {"SPLINE", "NOTING"} <= {step.operation for step in report.library_steps}
    assert [kernel.operations for kernel in report.kernels][-2:] == [("multiply",), ("add", "tanh")]
    shares = [int(line.split("%")[0]) for line in str(report).splitlines() if line[5:6] == "%"]
    assert abs(sum(shares) - 100) <= len(shares) / 2
    assert "It runs 3 times." in " ".join(str(report).split())
    assert "Kernel source" in report.html() and "&lt;b&gt;" in report.html()
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_profile_counts_each_run():
    profile = strict(analysis).profile(TABLE.copy(), normal(100))
    assert {timing.operations: timing.count for timing in profile.library_steps}["SPLINE",] == 3
    assert profile.kernels[-1].count == 3
    assert np.isclose(sum(timing.share for timing in profile.kernels + profile.library_steps), 1)


def test_a_rehearsal_leaves_no_mark(capsys):
    compiled, frame, x, state = strict(analysis), TABLE.copy(), normal(5), GENERATOR.bit_generator.state
    table = TABLE
    compiled.explain(frame, x)
    assert (list(frame), list(TABLE), SEEN, capsys.readouterr().out) == (["a"], ["a"], [], "")
    assert TABLE is table and GENERATOR.bit_generator.state == state and compiled.cache_info() == (0, 0, 0, 0)
    assert_same(x, normal(5))


def test_a_library_object_is_one_step():
    assert [step.operation for step in strict(SPLINE).explain(normal(3)).library_steps] == ["CubicSpline"]
