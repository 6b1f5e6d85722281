"""Graph breaks: what a trace cannot see into runs in Python, between compiled pieces."""

import contextlib
import copy
import datetime
import functools
import itertools
import runpy
import sys
import threading
import traceback
import tracemalloc
import types
import warnings
import weakref
import zlib

import numba
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate, interpolate, linalg, ndimage, optimize, sparse, spatial, stats
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import tracejit
from tests.support import assert_same, interpreting, normal, strict

GRID = np.linspace(-4, 4, 9)
SPLINE, CUBIC = interpolate.CubicSpline(GRID, GRID**2), np.poly1d([1.0, 0, 2])
FACTORS = splu(sparse.eye(5, format="csc") * 2)


def compare(function, *calls):
    """Make the calls on one compiled function, and on the function itself. Return the compiled one."""
    compiled = strict(function)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(compiled(*ours), function(*theirs), looseness=1e3)
        assert_same([x for x in ours if type(x) is np.ndarray], [x for x in theirs if type(x) is np.ndarray])
    return compiled


def vectors(*sizes):
    return [(normal(size, seed=seed),) for seed, size in enumerate(sizes)]


@numba.njit
def double_in_place(x):
    x *= 2
    return x[0]


LIBRARY_CALLS = {
    "spline": lambda x: np.exp(-SPLINE(x * x)),
    "spline made inside": lambda x: interpolate.CubicSpline(np.arange(len(x)), x * x).derivative()(x) + 1,
    "poly1d": lambda x: np.exp(-CUBIC(x)),
    "splu": lambda x: FACTORS.solve(x[:5] * x[:5]),
    "Polynomial.fit": lambda x: np.polynomial.Polynomial.fit(x, x * x, 2)(x),
    "KDTree": lambda x: spatial.KDTree(x[:, None]).query(x[:, None] + 1)[0],
    "gaussian_kde": lambda x: stats.gaussian_kde(x)(x),
    "Rotation": lambda x: Rotation.from_rotvec(x[:3]).apply(x[1:4]),
    "solve_ivp": lambda x: integrate.solve_ivp(lambda t, y: -y * x[0], (0, 1), x).y[:, -1],
    "quad": lambda x: x * integrate.quad(lambda t: np.sin(t * x.sum()), 0, 1)[0],
    "curve_fit": lambda x: optimize.curve_fit(lambda t, a, b: a * t + b, x, x * x)[0].round(4),
    "minimize": lambda x: optimize.minimize(lambda p: ((p - x) ** 2).sum(), 0 * x).x.round(4),
    "rosen_der": lambda x: optimize.rosen_der(x),
    "vectorize": lambda x: np.vectorize(lambda v: v if v > 0 else 0.0)(x) + 1,
    "frompyfunc": lambda x: np.frompyfunc(abs, 1, 1)(x).astype(float),
    "njit that writes": lambda x: x + double_in_place(x) + x,
    "sklearn": lambda x: r2_score(x, x * x) + Ridge().fit(x[:, None], x * x).predict(x[:, None]),
    "pandas": lambda x: np.exp(pd.Series(x).rolling(2, min_periods=1).mean().to_numpy()),
    "groupby": lambda x: pd.DataFrame({"k": x > 0, "v": x * x}).groupby("k")["v"].transform("sum").values - x,
    "xarray": lambda x: np.sin(xr.DataArray(x, dims="t").cumsum("t").values),
    "masked": lambda x: np.ma.masked_less(x, 0).mean() * x,
    "dates": lambda x: np.diff((x * 100).astype("i8").astype("M8[s]")) / np.timedelta64(1, "s"),
    "datetime": lambda x: x * (datetime.date(2020, 1, 1) + datetime.timedelta(days=float(x[0]) * 99)).month,
    "strings": lambda x: x * (np.where(x > 0, "up", "down") == "up"),
    "text": lambda x: x * len(f"{x.sum():.2f}"),
    "extended precision": lambda x: (x.astype(np.longdouble) ** 2).astype(float) + x.astype(object).sum(),
    "generic_filter": lambda x: ndimage.generic_filter(x * x, lambda window: window.sum(), 3),
    "matrix": lambda x: np.asarray(np.matrix(x).T * np.matrix(x)) + np.frombuffer(x.tobytes()),
    "bootstrap": lambda x: stats.bootstrap((x,), np.mean, n_resamples=20, rng=0).standard_error,
    "a C function": lambda x: x + zlib.crc32(np.round(x).astype(np.int8)) % 7,
}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_library_call(name):
    compare(LIBRARY_CALLS[name], *vectors(6, 6, 8))


def test_objects_that_are_passed_in():
    def column(frame):
        return np.exp(frame["a"].to_numpy()) + frame.shape[1]

    frames = [pd.DataFrame({"a": normal(n)} | {str(k): 1 for k in range(n)}) for n in (3, 4, 5)]
    compare(column, *[(frame,) for frame in frames])
    compare(lambda t: np.diff(t) / np.timedelta64(1, "s") + 1, (np.arange(4).astype("M8[m]"),))
    compare(lambda m: np.sqrt(m.filled(1.0)) + m.mean(), (np.ma.masked_less(normal(9), 0),))
    compare(lambda table, x: table(x) * x, (SPLINE, normal(4)), (CUBIC, normal(4)), (np.sin, normal(4)))


def test_an_object_that_changes_is_never_stale():
    model, x = Ridge(), normal(8, 2)
    compiled = strict(lambda x: np.tanh(model.predict(x * 2)))
    for seed in range(3):
        model.fit(x, normal(8, seed=seed))
        assert_same(compiled(x), np.tanh(model.predict(x * 2)))


def test_state_that_only_a_library_sees(capsys):
    def function(x, counter, generator):
        with np.printoptions(precision=2):
            print(x * 2)
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.warn("noted", stacklevel=1)
        return x * next(counter) + generator.spawn(1)[0].normal() + len(caught)

    outcomes = []
    for run in (function, strict(function)):
        state = itertools.count(), np.random.default_rng(0)
        outcomes.append(([run(x, *state) for (x,) in vectors(3, 3, 3)], capsys.readouterr().out))
    assert_same(*outcomes)


def test_new_data_and_sizes_cost_no_traces():
    compiled = compare(LIBRARY_CALLS["spline"], *vectors(20, 21))
    misses = compiled.cache_info().misses
    for (x,) in vectors(*range(22, 31)):
        assert_same(compiled(x), LIBRARY_CALLS["spline"](x))
    assert compiled.cache_info().misses == misses
    assert compiled.cache_info().compiled + compiled.cache_info().loaded >= 2


def test_steps_and_effects_happen_once_and_in_order(capsys):
    def function(x, log):
        count = 0

        def noting(v):
            nonlocal count
            count += 1
            log.append(len(log))
            print("called", len(log))
            return v

        print("before")
        log.append("start")
        x += 1
        y = np.vectorize(noting, otypes=[float])(x)
        if y.sum() > 2:
            log.append("large")
            y = y * count
        print("after", count)
        return y + len(log)

    compiled, outcomes = strict(function), []
    for run in (function, compiled):
        log, arrays = [], [np.array([-5.0, 1]), np.array([5.0, 1]), np.array([1.0, 2, 3])]
        outcomes.append(([run(x, log) for x in arrays], arrays, log, capsys.readouterr().out))
    assert_same(*outcomes)


def test_what_is_evaluated_before_a_step_is_not_changed_by_it():
    def function(x):
        state = {"scale": 2.0}
        bump = np.vectorize(lambda v: state.update(scale=state["scale"] + 1) or v, otypes=[float])
        return state["scale"] * x + bump(x) * state["scale"], [x * 1, double_in_place(x), x * 1]

    compare(function, *vectors(3, 3))


def test_a_callback_runs_on_every_call_even_if_the_other_arguments_are_constant(capsys):
    def function(x, k):
        def integrand(t):
            print(x[0])
            return t * k

        table = np.fromfunction(lambda i: print(x[1]) or i, (3,))
        return x * integrate.fixed_quad(integrand, 0, 1, n=2)[0] + table

    compiled, outcomes = strict(function), []
    for run in (function, compiled):
        outcomes.append(([run(np.arange(3.0) + k, k / 2) for k in range(4)], capsys.readouterr().out))
    assert_same(*outcomes)
    assert compiled.cache_info().misses == 1


def test_a_callee_is_looked_up_before_its_arguments():
    def function(x):
        box = types.SimpleNamespace(f=np.sin)
        swap = np.vectorize(lambda v: setattr(box, "f", np.cos) or v, otypes=[float])
        first = box.f(swap(x))
        return first, box.f(x), (x * x).dot(SPLINE(x)), np.float32(SPLINE(x[0])), float(SPLINE(x[1]))

    compare(function, *vectors(3, 3))


def test_a_function_that_a_comprehension_calls_is_split_too():
    def function(x):
        return [helper(x, gain) for gain in (1.0, 2.0)]

    assert len(compare(function, *vectors(3, 3)).explain(normal(3)).kernels) == 2


def test_a_bare_except_that_tries_again_does_not_hang():
    def function(x):
        while True:
            try:
                return SPLINE(x) * x
            except:  # noqa: E722
                continue

    debugger = sys.gettrace()
    compare(function, *vectors(3, 3))
    assert sys.gettrace() is debugger


def test_memory_that_an_object_shares_stays_shared():
    def function(x):
        y = x * 2
        masked = np.ma.masked_array(y, y < 0)
        y += 1
        first = masked.sum()
        masked[0] = 7.0
        return first, y * x

    compare(function, *vectors(5, 5))


def loops(x):
    total, rows = 0.0, []
    for step in range(6):
        x = np.tanh(SPLINE(x) - step)
        if step == 1:
            continue
        rows.append(x * step)
        total += x.sum()
        if total < -9:
            break
    else:
        x = x * 3 + 1
    while SPLINE(x[0]) < 30:
        x = abs(x) * 2 + 1
        if x[1] > 5:
            return total, rows
    return x, total


def handlers(x):
    y = x + 1
    try:
        y = y * 2
        with np.errstate(all="ignore"), contextlib.suppress(IndexError):
            y = SPLINE(y) * np.sqrt(x * x)
            y = y + 1
            y = y[np.argmax(x) * 2] * x
        y = interpolate.interp1d(GRID, GRID)(x * 4) * y
    except ValueError as error:
        return y - len(type(error).__name__)
    finally:
        x *= 2
    return y


def statements(x, /, scale=2.0, *rest, shift=1.0, **options):
    global LAST
    import math

    y: np.ndarray = x * scale
    a, b = SPLINE(y[:2] + shift)
    y += SPLINE(y) * a
    y[:2] -= SPLINE([a, b])
    LAST = math.floor(SPLINE(1.5))
    if not SPLINE(0.5) < 1:
        raise ValueError(SPLINE(0.5))
    match len(rest) + len(options):
        case 0:
            z = [SPLINE(v) * 2 for v in x] if b > 0 else SPLINE(*[x], **{"nu": 1})
        case _:
            z = None
    del a
    return y * LAST, z, (w := SPLINE(x + 1)) * w


def helper(x, gain=1.0):
    return np.exp(-SPLINE(x * gain))


def recursive(x, depth=3):
    return SPLINE(x) if depth == 0 else np.tanh(recursive(x * 0.5, depth - 1))


class Base:
    def __call__(self, x):
        return SPLINE(x * x) + 1


class Model(Base):
    def __init__(self):
        self.__calls = 0

    def __call__(self, x):
        self.__calls += 1
        return super().__call__(np.sin(x)) * self.__calls


def closures(x):
    k = x.sum() * 0.1

    def slope(t, y):
        return -k * y

    pairs = zip(x, x * 2)
    first = integrate.solve_ivp(slope, (0, 1), x + 1).y[:, -1]
    k = k * 2
    return first + integrate.solve_ivp(slope, (0, 1), x).y[:, -1], slope(0, x), [*pairs], slope.__qualname__


def reads_its_frame(x, condition="v > @limit"):
    limit, floor = x.mean() * 2, x.min() + 0.1  # noqa: F841
    frame = pd.DataFrame({"v": x})
    return len(frame.query(condition)), len(frame.query("v > @floor")), x * floor


def assigns_in_an_expression(x):
    a = x * 2
    return a + (a := SPLINE(x)) + a, [a, (a := x + 1), SPLINE(a)]


def shadows_a_variable(x):
    v = x * 2
    sums = [sum(v * w for w in (1, 2)) for v in SPLINE(x)]
    return sums, {v: sum(v for _ in "ab") for v in (1, 2)}, v + 1


def reads_a_message(x):
    try:
        y = SPLINE(x)
        return y * 2 + np.ones(3)
    except ValueError as error:
        return str(error), len(vars(error))


def tries_again(x):
    while True:
        try:
            return SPLINE(x) * 2
        except Exception:
            continue


def catches_a_warning(x):
    with warnings.catch_warnings(action="error"):
        try:
            return np.log(SPLINE(x) - 99) * 2
        except RuntimeWarning:
            return x


def descends(x, depth=600):
    if depth == 0:
        return x
    y = np.tanh(SPLINE(x))
    return descends(y, depth - 1)


def rolled(x):
    y = SPLINE(x).copy()
    for _ in range(200_000):
        for i in range(1, 3):
            y[i] = 0.5 * y[i] + 0.25 * y[i - 1]
    return SPLINE(y)


@pytest.mark.parametrize(
    "function",
    [
        *(loops, handlers, statements, recursive, closures, reads_its_frame),
        *(assigns_in_an_expression, shadows_a_variable, reads_a_message, tries_again, catches_a_warning, descends),
        lambda x: helper(x + 1, gain=2.0) * helper(x),
        functools.partial(helper, gain=3.0),
        SPLINE,
        lambda x: tracejit.vmap(lambda v: SPLINE(v) * 2)(x) + 1,
        lambda x: tracejit.scan(lambda c, v: (c + SPLINE(v), c), 0.0, x),
        lambda x: SPLINE(tracejit.grad(lambda v: np.sin(v).sum())(x)),
    ],
    ids=lambda function: getattr(function, "__name__", type(function).__name__),
)
def test_python_around_steps(function):
    compare(function, *vectors(5, 5, 5, 7), (np.full(5, 0.1),), (np.linspace(-3, 3, 5),))


def test_methods():
    ours, theirs = strict(Model()), Model()
    for (x,) in vectors(4, 4, 4):
        assert_same(ours(x), theirs(x))


def test_a_loop_between_steps_is_rolled():
    x = normal(3)
    assert_same(strict(rolled)(x), SPLINE(SPLINE(x)[0] / np.array([1, 2, 4])))


def test_a_piece_that_keeps_changing_is_divided_without_a_warning(recwarn):
    def function(frame, x):
        found = {}
        for name in frame:
            found[name.upper()] = (x * x).sum() + len(name)
        return found

    compare(function, (pd.DataFrame({f"c{n}": [n] for n in range(40)}), normal(4)))
    assert not recwarn.list


def test_an_error_in_a_step_has_its_own_type_line_and_effects():
    def function(x):
        x += 1
        return interpolate.interp1d(GRID, GRID)(x * 2) + 1

    compiled, x = strict(function), np.array([0.0, 5.0])
    compiled(np.zeros(2))
    with pytest.raises(ValueError, match="interpolation range") as caught:
        compiled(x)
    ours = [frame for frame in traceback.extract_tb(caught.tb) if frame.name == "function"]
    assert "interp1d" in ours[-1].line
    assert_same(x, np.array([1.0, 6.0]))
    with pytest.raises(TypeError, match=r"function\(\) missing 1 required"):
        compiled()


def test_other_refusals_still_count_after_a_break(tmp_path):
    np.save(path := str(tmp_path / "scale.npy"), np.arange(3.0))

    def function(x):
        y = SPLINE(x) + 1
        return y * np.load(path)

    with pytest.raises(tracejit.TraceError, match=r"numpy\.load"):
        strict(function)(normal(3))
    with pytest.warns(tracejit.FallbackWarning, match="That statement runs in NumPy"):
        assert_same(tracejit.compile(function)(normal(3)), function(normal(3)))


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_no_handler_hides_a_refusal(caught):
    def function(x):
        y = SPLINE(x)
        try:
            return y * np.load("absent.npy")
        except caught:
            return y

    with pytest.raises(tracejit.TraceError, match=r"numpy\.load"):
        strict(function)(normal(3))


def test_a_refusal_inside_a_step_does_not_repeat_the_call():
    inner, log = strict(lambda x, path: x if path is None else np.load(path)), []

    def function(x, path):
        log.append(SPLINE(x))
        return np.vectorize(lambda v: inner(v, path[0]))(x)

    compiled = tracejit.compile(function)
    compiled(normal(2), [None])
    with pytest.raises(tracejit.TraceError):
        compiled(normal(2), ["absent.npy"])
    assert len(log) == 2


def test_a_variable_that_was_not_kept_is_never_read_silently():
    def function(x, condition):
        limit = x.mean() * 2
        frame = pd.DataFrame({"v": x - limit})
        return len(frame.query(condition))

    with pytest.raises(tracejit.TraceError, match="caller's frame"):
        strict(function)(normal(5), "v > @limit")


def test_a_function_without_source_falls_back_with_the_reason():
    function = eval("lambda x: np.exp(-SPLINE(x))")
    with pytest.warns(tracejit.FallbackWarning, match="source is missing"):
        assert_same(tracejit.compile(function)(normal(3)), function(normal(3)))


def test_a_call_keeps_none_of_its_arrays():
    compiled = strict(loops)
    for _ in range(2):
        compiled(normal(5))
    reference = weakref.ref(x := normal(5))
    compiled(x)
    del x
    assert reference() is None


def test_threads_may_split_one_function_together():
    compiled, results = strict(loops), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: compiled(normal(5, seed=n))})) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([results[n] for n in range(4)], [loops(normal(5, seed=n)) for n in range(4)], looseness=1e3)


def test_tensors_made_by_a_step_stay_tensors():
    torch = pytest.importorskip("torch")

    def function(x):
        tensor = torch.from_numpy(x * x)
        return np.sin((tensor * 2).exp().numpy())

    compare(function, *vectors(3, 3))
    given = torch.from_numpy(normal(3))
    assert_same(strict(lambda x: SPLINE(x.astype(float)) + x)(given), SPLINE(normal(3)) + normal(3))


def test_a_lone_library_call_is_made_by_the_function_itself():
    factors = linalg.lu_factor(normal(4, 4))

    def function(b):
        return linalg.lu_solve(factors, b)

    compiled = compare(function, *vectors(4, 4), (normal(4, 2),))
    with pytest.raises(ValueError, match="infs or NaNs") as caught:
        compiled(np.full(4, np.nan))
    assert compiled.cache_info().misses == 1
    seen = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert seen[1:4] == ["__call__", "call", "function"]


def written(folder, *lines):
    """Return a function of `x` with these lines, from a file."""
    (path := folder / "written.py").write_text("\n    ".join(["def function(x):", *lines]))
    return runpy.run_path(str(path), {"np": np, "SPLINE": SPLINE})["function"]


def test_hundreds_of_breaks(tmp_path):
    terms = ", ".join(f"SPLINE({n / 100})" for n in range(250))
    with interpreting():
        compare(written(tmp_path, *["x = SPLINE(x) / 4"] * 250, f"return x * 2, {terms}"), *vectors(3, 3))


def test_a_statement_that_is_too_deep_to_split_falls_back(tmp_path):
    function = written(tmp_path, "y = SPLINE(x)", "return y" + " + y" * 400)
    with pytest.warns(tracejit.FallbackWarning, match="nested too deeply"):
        assert_same(tracejit.compile(function)(normal(3)), function(normal(3)))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is Python 3.12's")
def test_a_type_alias_reads_its_variable_late(tmp_path):
    compare(written(tmp_path, "k = SPLINE(x)", "type A = k", "k = k * 2", "return SPLINE(k), A.__value__"), *vectors(3))


def test_the_results_of_steps_are_let_go(tmp_path):
    function, x = written(tmp_path, *["x = np.tanh(SPLINE(x))"] * 12, "return x"), normal(50_000)
    compiled = compare(function, (x,))
    tracemalloc.start()
    try:
        compiled(x)
        assert tracemalloc.get_traced_memory()[1] < 6 * x.nbytes
    finally:
        tracemalloc.stop()


def test_an_unbound_variable_raises_what_python_does():
    def function(x):
        y = SPLINE(x)
        if y.sum() > 1000:
            z = y * 2
        return z * y

    with pytest.raises(UnboundLocalError, match="local variable 'z'"):
        strict(function)(normal(3))


def test_new_labels_cost_no_traces():
    tables = [pd.Series(normal(n), index=range(n, 2 * n), name=str(n)) for n in (3, 4, 5, 6)]
    for given in (tables, [xr.DataArray(x.values, dims=x.name, attrs={x.name: 1}) for x in tables]):
        compiled = compare(lambda table: np.exp(table.values)[table.values > 0] * float(table.mean()), *zip(given[:2]))
        compiled(given[2])
        misses = compiled.cache_info().misses
        compiled(given[3].copy()[:5])
        assert compiled.cache_info().misses == misses


def test_a_table_as_an_index_and_objects_that_are_printed(capsys):
    def function(x, chosen, model):
        print(chosen)
        print(model, x * 2)
        return x[chosen] * 2

    args = normal(3), pd.Series([True, False, True]), Ridge()
    assert_same(*[(run(*args), capsys.readouterr().out) for run in (strict(function), function)])


def test_a_long_list_is_read_by_python():
    def function(x):
        values = [SPLINE(v) for v in x]
        return np.array(values) * 2

    compare(function, *vectors(1100))
    assert [step.operation for step in strict(function).explain(normal(1100)).library_steps][-1] == "np.array"


def test_single_elements_in_a_loop_are_left_to_python():
    def function(x):
        for i in range(1, len(x)):
            x[i] = SPLINE(x[i] / 4) * x[i] + x[i - 1] * 0.5
            if x[i] > 0.5:
                x[i] -= x[0] * 2

    counts = compare(function, *vectors(6, 6)).cache_info()
    assert counts.compiled + counts.loaded == 0


def test_a_lone_operation_on_a_gpu_array_stays_there(cuda):
    class Late:  # whose members are captured only when they are read
        w = tracejit.to_device(normal(3), "cuda")

    def function(x):
        for _ in range(2):
            y = SPLINE(x)
            z = y * Late.w
        return z

    result = strict(function)(normal(3))
    assert type(result) is type(Late.w)
    assert_same(np.asarray(result), SPLINE(normal(3)) * normal(3))


@pytest.mark.parametrize("inspect", [tracejit.benchmark, lambda function, *args: strict(function).explain(*args)])
def test_looking_at_a_call_leaves_its_objects_alone(inspect):
    def function(frame, lists, generator):
        frame["a"] += 1
        lists[0].append(generator.spawn(1))

    frame, lists, generator = pd.DataFrame({"a": [1.0]}), np.array([[], [1]], object), np.random.default_rng(0)
    inspect(function, frame, lists, generator)
    assert (frame["a"][0], lists[0], generator.bit_generator.seed_seq.n_children_spawned) == (1.0, [], 0)
