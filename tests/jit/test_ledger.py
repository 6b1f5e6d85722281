"""A function that compiling does not pay for stays near NumPy's time. The clock here is simulated."""

import math
import warnings
from contextlib import suppress

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, normal, strict, unrolling
from tracejit import FallbackWarning, RetraceWarning, pipeline
from tracejit.ir import assumptions, sizes
from tracejit.jit import building, fallback, ledger, zero_copy

CALLS = 300
SETTINGS = {"name": ""}


class Machine:
    """A clock that tracing, building, compiled runs and NumPy's runs move on by fixed times."""

    trace, build, run, numpy = 0.01, 0.1, 0.001, 0.001

    def __init__(self, monkeypatch):
        self.now, self.traces = 0.0, 0
        trace = self.taking("trace", building.trace)

        def counted(*args):
            self.traces += 1
            return trace(*args)

        def build(boundary, *_):
            return self.taking("run", pipeline.interpreted(boundary))

        monkeypatch.setattr(ledger, "clock", lambda: self.now)
        monkeypatch.setattr(building, "trace", counted)
        monkeypatch.setattr(pipeline, "_build", self.taking("build", build))
        monkeypatch.setattr(fallback, "_call", self.taking("numpy", fallback._call))
        monkeypatch.setattr(zero_copy, "run_on_views", fallback._call)

    def taking(self, cost, function):
        def timed(*args):
            self.now += getattr(self, cost)
            return function(*args)

        return timed


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def halvings(x):
    while x.max() > 1:
        x = x / 2
    return x


def positives(x):
    return sum(value for value in x if value > 0)


def root(x):
    try:
        return math.sqrt(x[0])
    except ValueError:
        return None


def checked(x):
    if x[0] < 0:
        raise ValueError("negative")
    return x


def keyed(x, key):
    return x * {key: 2}[key]


def named(x):
    return x * len(SETTINGS["name"])


def renamed(n):
    SETTINGS["name"] = f"step {n}"
    return (np.ones(2),)


STREAMS = {
    "iterations": (
        halvings,
        lambda n: [np.array([2.0 ** (n * 7 % 50)])],
        FallbackWarning,
        "while x.max.*keeps changing",
    ),
    "elements": (positives, lambda n: [normal(12, seed=n)], FallbackWarning, "value > 0.*keeps changing"),
    "number": (keyed, lambda n: [np.ones(2), n + 2], RetraceWarning, r"argument 1 .*test_ledger.py:\d+"),
    "size": (lambda x: x * len(str(len(x))), lambda n: [np.ones(n + 2)], RetraceWarning, r"test_ledger.py:\d+"),
    "list": (lambda xs: sum(xs), lambda n: [(np.ones(1),) * (n + 2)], RetraceWarning, "argument 0"),
    "frozen": (lambda w: w + 1, lambda n: [tracejit.freeze(np.full(2, n))], RetraceWarning, "argument 0"),
    "caught": (root, lambda n: [np.array([-1.0])], FallbackWarning, "keeps catching"),
    "caught later": (root, lambda n: [np.array([1.0 - 2 * bool(n)])], FallbackWarning, "keeps catching"),
    "raised": (checked, lambda n: [np.array([-1.0])], None, None),
}


@pytest.mark.parametrize("name", STREAMS)
@unrolling()
def test_no_stream_falls_far_behind_numpy(machine, name):
    function, arguments, category, message = STREAMS[name]
    compiled, first, traces_at_warning = tracejit.compile(function), None, None
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in range(CALLS):
            with suppress(ValueError):
                assert_same(compiled(*arguments(n)), function(*arguments(n)))
            first = first or machine.now
            traces_at_warning = traces_at_warning or (machine.traces if caught else None)
    assert machine.now <= 2 * CALLS * machine.numpy + 3 * first
    assert [each.category for each in caught] == [category] * bool(category)
    assert machine.traces <= 4 and traces_at_warning in (None, machine.traces)
    if category:
        assert pytest.RaisesExc(match=message).matches(caught[0].message)


def test_a_string_that_keeps_changing_is_named(machine):
    compiled = tracejit.compile(named)
    with pytest.warns(RetraceWarning, match=r"SETTINGS\[name\] changes") as caught:
        for n in range(30):
            assert_same(compiled(*renamed(n)), named(*renamed(n)))
    assert (len(caught), machine.traces) == (1, 8)


def test_an_ordinary_program_compiles_whatever_that_costs(machine):
    def step(x, training):
        y = x * 2 if training else x
        if y.sum() > 10:
            return y
        return -y if y.sum() > 0 else y + 1

    compiled, machine.numpy = tracejit.compile(step), math.inf
    calls = [(np.full(n, 0.5), True) for n in (3, 4, 0, 1)]
    calls += [(np.full(5, value), flag) for flag in (False, True) for value in (0.5, 9.0, -1.0)]
    calls += [(np.ones(2, dtype), False) for dtype in (np.float32, np.int32, np.int64, np.int16)]
    with warnings.catch_warnings(action="error"):
        for arguments in calls:
            machine.build *= 2
            assert_same(compiled(*arguments), step(*arguments))
    assert machine.now < math.inf


def test_lengths_from_the_data_are_ordinary_at_0_and_1_too(machine):
    def tails(x):
        return np.sort(x[x < 0]), np.sort(x[x > 0])

    compiled, machine.numpy = tracejit.compile(tails), math.inf
    for below, above in ((2, 3), (4, 3), (4, 5), (0, 5), (1, 5), (6, 0), (6, 1), (0, 0)):
        x = np.repeat([-1.0, 1.0, 0.0], [below, above, 12 - below - above])
        assert_same(compiled(x), tails(x))
    assert machine.now < math.inf


def test_a_function_that_settles_down_is_compiled_again(machine):
    compiled = tracejit.compile(keyed)
    with pytest.warns(RetraceWarning):
        for key in [*range(2, 100), *[100] * 600]:
            compiled(np.ones(2), key)
    hits = compiled.cache_info().hits
    compiled(np.ones(2), 100)
    assert (compiled.cache_info().hits, machine.traces) == (hits + 1, 4)


def test_retracing_goes_on_where_it_pays(machine):
    compiled, machine.run = tracejit.compile(keyed), 1.0
    with warnings.catch_warnings(action="error"):
        for key in range(30):
            compiled(np.ones(2), key)
    assert machine.traces == 30


def test_a_mended_call_is_compiled_after_many_that_raised(machine):
    compiled = tracejit.compile(checked)
    for _ in range(10):
        with pytest.raises(ValueError, match="negative"):
            compiled(np.array([-1.0]))
    for _ in range(3):
        assert_same(compiled(np.ones(1)), np.ones(1))
    assert compiled.cache_info()[:2] == (1, 1)


def test_plans_for_single_sizes_are_charged_too(machine, monkeypatch):
    build = pipeline._build

    def pinning(*args):
        for name in assumptions.present_values():
            int(sizes.named(name))
        return build(*args)

    monkeypatch.setattr(pipeline, "_build", pinning)
    compiled = tracejit.compile(lambda x: x + 1)
    with pytest.warns(RetraceWarning, match="sizes keep changing") as caught:
        for n in range(20, 60):
            assert_same(compiled(np.ones(n)), np.full(n, 2.0))
    assert (len(caught), compiled.cache_info().misses, compiled.traces.ledger.builds) == (1, 2, 4)


@unrolling()
def test_strict_functions_go_on_compiling_and_gradients_are_interpreted(machine):
    compiled, gradient = strict(halvings), tracejit.grad(lambda x: halvings(x).sum())
    with pytest.warns(RetraceWarning) as caught:
        for count in range(24):
            assert_same(compiled(np.array([2.0**count])), np.ones(1))
            assert_same(gradient(np.array([2.0**count])), np.array([0.5**count]))
    assert ["goes on compiling" in str(caught[0].message), "interpreted" in str(caught[1].message)] == [True, True]
    assert (len(caught), compiled.cache_info().misses, gradient.cache_info().misses) == (2, 24, 20)


def test_gpu_arrays_are_never_left_to_numpy(cuda, monkeypatch):
    times = iter(range(10**6))
    monkeypatch.setattr(ledger, "clock", lambda: next(times))
    state = {"x": np.ones(2)}
    compiled = tracejit.compile(lambda key: state["x"] * {key: 2}[key])
    with pytest.warns(RetraceWarning):
        for key in range(2, 30):
            compiled(key)
    compiled.traces.ledger.note_waste(1e9)
    state["x"] = tracejit.to_device(np.ones(2), cuda)
    assert compiled.traces.ledger.is_resting
    assert_same(np.asarray(compiled(99)), np.full(2, 2.0))
