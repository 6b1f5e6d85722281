"""On a Python whose bytecode is unknown, what depends on it is refused, and the rest still compiles."""

import numpy as np
import pytest

import tracejit
from tests.support import check, normal, strict
from tracejit.frontend.core import bytecode


@pytest.fixture(autouse=True)
def unknown_python(monkeypatch):
    monkeypatch.setattr(bytecode, "IS_KNOWN", False)


def test_arithmetic_branches_and_loops_compile():
    def function(x, scale):
        for _ in range(3):
            x = np.tanh(x) * scale if x.sum() > 0 else x + int(x[0])
        return x, (x.sum() > 0) is np.True_

    for seed in range(4):
        check(function, normal(5, seed=seed), 1.5)


def test_text_of_a_traced_value_is_refused_and_then_right(capsys):
    def function(x):
        print(f"{x.sum():.1f}")

    with pytest.raises(tracejit.TraceError, match="Python"):
        strict(function)(np.ones(3))
    with pytest.warns(tracejit.FallbackWarning):
        tracejit.compile(function)(np.ones(3))
    assert capsys.readouterr().out == "3.0\n"
