"""The user's text reaches no terminal through our errors, warnings and reports as something that it would obey."""

import functools
import io
import linecache
import sys
import warnings

import numpy as np
import pytest

import tracejit
from tests.support import interpreting, strict
from tracejit import FallbackWarning, TraceError, distributed
from tracejit.runtime import progress

NAME = "prix\x1b[2J\x9b\u202e\r\n\x07é字\u3000می\u200cشود"
SHOWN = "prix\\x1b[2J\\x9b\\u202e\\r\\n\\x07é字\u3000می\u200cشود"
Odd = type(NAME, (), {})
X = np.ones(2)


def assert_clean(text, lines=1):
    assert not set("\x1b\x9b\u202e\r\x07") & set(text), repr(text)
    assert lines is None or text.count("\n") == lines - 1
    assert "prix\\x1b[2J" in text


def named(body, monkeypatch):
    """A function whose name, file and source line all have the text in them."""
    source, scope = f"def f(x):\n    return {body}  # prix\x1b[2J\u202e\n", {"np": np}
    monkeypatch.setitem(linecache.cache, NAME, (len(source), None, source.split("\n"), NAME))
    exec(compile(source, NAME, "exec"), scope)
    function = scope["f"]
    function.__code__, function.__qualname__ = function.__code__.replace(co_name=NAME), NAME
    return function


def test_a_key_is_shown_with_its_escapes_and_its_ordinary_letters():
    compiled = tracejit.compile(lambda table: table[NAME] * 2, debug_nans=True)
    for _ in range(2):
        with pytest.raises(FloatingPointError) as caught:
            compiled({NAME: X * np.nan})
        assert_clean(str(caught.value))
        assert SHOWN in str(caught.value)


@pytest.mark.parametrize("body", ["x + np.ones(3)", "x[5]", "x.missing", "x.base", "np.sqrt(-x)"])
def test_errors_that_name_a_line(body, monkeypatch):
    with interpreting(), pytest.raises(Exception) as caught:
        tracejit.compile(named(body, monkeypatch), strict=True, debug_nans=True)(X)
    notes = getattr(caught.value, "__notes__", [])
    assert_clean(" ".join([str(caught.value), *notes]))


def test_warnings_and_reports(monkeypatch):
    falling, sound = (tracejit.compile(named(body, monkeypatch)) for body in ("x.base", "np.sort(x * 2)"))
    with pytest.warns(FallbackWarning) as caught:
        falling(X)
    assert_clean(str(caught[0].message))
    for function in falling, sound:
        report = function.explain(X)
        for text in str(report), report.summary(), report.html(), str(function.profile(X)):
            assert_clean(text, lines=None)
    assert all("\x1b" not in text for text in (report.graph, report.kernels[0].source))


MISTAKES = [
    lambda: tracejit.compile(Odd()),
    lambda: tracejit.benchmark(Odd()),
    lambda: tracejit.grad(Odd()),
    lambda: tracejit.grad(lambda x: Odd())(X),
    lambda: tracejit.grad(np.sum)(Odd()),
    lambda: tracejit.jvp(np.sin, Odd(), ()),
    lambda: tracejit.vmap(np.sin, Odd()),
    lambda: tracejit.vmap(np.sin)(Odd()),
    lambda: tracejit.scan(np.add, Odd(), X),
    lambda: tracejit.cond(Odd(), np.sin, np.cos),
    lambda: tracejit.nn.dropout(X, 0.5, rng=Odd()),
    lambda: tracejit.optim.sgd({NAME: X}, {NAME: np.ones(3)}, rate=0.1),
    lambda: distributed.all_reduce({NAME: Odd()}),
    lambda: strict(lambda x: getattr(x, NAME))(X),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=range(len(MISTAKES)))
def test_mistakes_that_quote_a_name(mistake):
    with pytest.raises((TypeError, ValueError, AttributeError, TraceError)) as caught:
        mistake()
    assert_clean(str(caught.value))


def test_the_progress_line(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.showing(NAME):
        progress.report("tracing")
    assert_clean(terminal.getvalue().split("\r")[1])


@pytest.mark.parametrize("falls_back", [False, True])
def test_the_users_own_errors_and_warnings_stay_as_they_are(falls_back):
    @functools.partial(tracejit.compile, strict=not falls_back)
    def complaining(x, fails):
        x = x.base if falls_back else x
        if fails:
            raise ValueError(NAME)
        warnings.warn(NAME, stacklevel=1)

    with pytest.warns(UserWarning) as warned:
        complaining(X, False)
        with pytest.raises(ValueError) as caught:
            complaining(X, True)
    assert caught.value.args == (NAME,) and NAME in [str(warning.message) for warning in warned]
