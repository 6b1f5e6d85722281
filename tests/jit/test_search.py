"""A call finds its trace in a few steps, however many the function has."""

import gc
import weakref

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, strict, unrolling
from tracejit.jit import traces
from tracejit.jit.search import Search

COUNT = 24
STATE = {"mode": ""}
X = np.ones(2)
WEIGHTS = [tracejit.freeze(np.full(2, n)) for n in range(COUNT)]


def in_mode(n, *arguments):
    STATE["mode"] = "a" * n
    return arguments


def counted_up(x, n):
    step = 0
    while step < n:
        step += 1
    return x * step


VARIETIES = {
    "pinned size": (lambda x: x * len(str(len(x))), lambda n, _: [np.ones(n + 2)]),
    "pinned integer": (lambda x, n: x * len(str(n)), lambda n, _: [X, n]),
    "tested integer": (counted_up, lambda n, _: [X, n]),
    "structure": (lambda xs: sum(xs), lambda n, _: [(X,) * (n + 1)]),
    "identity": (lambda w: w + 1, lambda n, _: [WEIGHTS[n]]),
    "global": (lambda x: x * len(STATE["mode"]), lambda n, _: in_mode(n, X)),
    "two things": (lambda x, n: x * len(STATE["mode"] + str(n)), lambda n, _: in_mode(n % 4, X, n // 4)),
    "global and any size": (lambda x: x * len(STATE["mode"]), lambda n, call: in_mode(n, np.ones(call + 2))),
    "path": (lambda x: x * len(str(int(x[0]))), lambda n, _: [np.full(1, float(n))]),
}


@pytest.mark.parametrize("name", VARIETIES)
@unrolling()
def test_a_trace_is_found_without_trying_the_others(name, monkeypatch):
    function, arguments = VARIETIES[name]
    compiled, steps, rng = strict(function), [], np.random.default_rng(0)
    order = [*range(COUNT), *[int(n) for _ in range(3) for n in rng.permutation(COUNT)]]
    with interpreting():
        for call, n in enumerate(order):
            compiled(*arguments(n, call))
    misses, attempt = compiled.cache_info().misses, Search.attempt
    monkeypatch.setattr(Search, "attempt", lambda *args: steps.append(None) or attempt(*args))
    monkeypatch.setattr(traces.Traces, "most_recent_first", None)
    for call, n in enumerate(rng.permutation(COUNT).tolist(), len(order)):
        steps.clear()
        assert_same(compiled(*arguments(n, call)), function(*arguments(n, call)))
        assert len(steps) <= 4
    assert COUNT <= misses == compiled.cache_info().misses


def test_a_dropped_trace_frees_its_program(monkeypatch):
    monkeypatch.setattr(traces, "_MOST_TRACES", 5)
    compiled, programs = strict(lambda x, n: x * len(str(n))), []
    for n in [*range(12), 8, 11, 9]:
        compiled(X, n)
        programs.append(weakref.ref(compiled.traces.latest.guard_function.namespace["program"]))
    gc.collect()
    assert len({program() for program in programs} - {None}) == 5
    assert compiled.cache_info()[:2] == (3, 12)


def test_a_trace_goes_with_its_frozen_arrays():
    compiled, weights = strict(lambda w: w + 1), [tracejit.freeze(np.full(2, n)) for n in range(3)]
    for position in range(3):
        compiled(weights[position])
    del weights[:2]
    gc.collect()
    assert len(compiled.traces) == 1
