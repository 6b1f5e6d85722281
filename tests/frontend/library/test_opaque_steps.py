"""Where a call has to be one graph, as under `grad`, what cannot be traced runs as steps of the program."""

import copy
import dataclasses
import datetime
import gc
import importlib
import pickle
import types
import weakref

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, optimize, sparse, spatial, stats
from scipy.sparse.linalg import splu
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.preprocessing import OneHotEncoder

import tracejit
from tests.support import normal, strict
from tracejit import TraceError, custom_vjp, grad, value_and_grad

GRID = np.linspace(0.1, 0.9, 4)
KNOTS = np.linspace(-3, 3, 9)
SPLINE = interpolate.CubicSpline(KNOTS, np.sin(KNOTS))
SLOPE = SPLINE.derivative()
FRAME = pd.DataFrame({"a": GRID, "b": GRID**2})
DATES = np.array(["2020-01-01", "2020-01-03", "2020-02-01", "2021-01-01"], "M8[D]")
RECORDS = np.array([(x, 3) for x in GRID], [("x", "f8"), ("n", "i1")])
MODEL = LinearRegression().fit(normal(9, 4), normal(9))
TREE = spatial.KDTree(normal(7, 1))
calls = 0


@numba.njit
def cubes(x):
    return x * x * x


@numba.njit
def square_into(x, out):
    for i in range(len(x)):
        out[i] = x[i] * x[i]


class Recorder(bytearray):
    """An object that no trace can see into, since its base keeps state in C."""

    def __init__(self):
        self.seen, self.kept = [], None

    def note(self, x):
        self.seen.append(np.array(x))
        return len(self.seen) * 1.0

    def keep(self, x):
        self.kept = x

    def double(self):
        self.kept *= 2

    def run(self, function, *args):
        return function(*args)


def differences(f, x, step=1e-6):
    return np.array([(f(x + change) - f(x - change)) / (2 * step) for change in step * np.eye(len(x))])


def check_gradient(f, *rest, traces=1, rtol=1e-5, **options):
    """Compare a value and its gradient with plain Python's, at two points."""
    compiled = value_and_grad(tracejit.compile(f, strict=True, **options))
    for w in GRID.copy(), GRID[::-1] + 0.05:
        value, gradient = compiled(w, *rest)
        assert_allclose(value, f(w, *rest), rtol=1e-9)
        assert_allclose(gradient, differences(lambda w: f(w, *rest), w), rtol=rtol, atol=1e-7)
    assert compiled.cache_info().misses == traces


def overwritten(x):
    square_into(x, out := np.empty_like(x))
    return out


BESIDE = {
    "column": lambda x: FRAME["a"].to_numpy(),
    "asarray": lambda x: np.asarray(FRAME)[:, 1],
    "series": lambda x: (FRAME.a * 2 + x).values / len(FRAME),
    "frame made inside": lambda x: pd.DataFrame({"x": x}).rolling(2, min_periods=1).mean()["x"].to_numpy(),
    "iteration": lambda x: sum(FRAME[name].to_numpy() * {"a": 1, "b": 3}[name] for name in FRAME.columns),
    "rows": lambda x: x * [row.a for row in FRAME.itertuples()],
    "subscript": lambda x: x * x[FRAME.a > 0.5].sum(),
    "fields": lambda x: SPLINE(RECORDS["x"]) * RECORDS["n"] + np.concatenate([RECORDS, RECORDS])["x"][2:6],
    "copies": lambda x: copy.copy(FRAME).a.values + copy.deepcopy([SPLINE])[0](x),
    "protocols": lambda x: x * [hasattr(y, name) for y in (FRAME, SPLINE) for name in ("__len__", "__call__")],
    "spline": lambda x: SPLINE(x),
    "spline made inside": lambda x: interpolate.CubicSpline(KNOTS, KNOTS * x[0])(x),
    "spline from a function": lambda x: interpolate.make_interp_spline(np.arange(5.0), np.arange(5.0) ** 2)(x),
    "tree made inside": lambda x: spatial.cKDTree(x[:, None]).query(KNOTS[:4, None])[0],
    "estimator": lambda x: MODEL.predict(np.outer(x, x)) + MODEL.coef_,
    "metric": lambda x: r2_score(x, x * x) * x,
    "njit": lambda x: cubes(x + 1),
    "njit in place": overwritten,
    "quad": lambda x: integrate.quad(lambda t: np.exp(-t * x[1]), 0, 1)[0] * x,
    "vectorize": lambda x: np.vectorize(lambda t: t if t > 0.5 else 0.0)(x),
    "dates": lambda x: (DATES - DATES[0]) / np.timedelta64(1, "D") + datetime.date(2020, 3, 1).toordinal() % 7,
    "masked": lambda x: np.ma.masked_less(x, 0.5).filled(2.0),
    "class method": lambda x: spatial.transform.Rotation.from_rotvec(x[:3]).as_quat(),
    "method as a callback": lambda x: x * integrate.quad(stats.norm.pdf, 0, x[0])[0],
    "distribution": lambda x: stats.gaussian_kde(x)(x) + stats.norm.fit(x)[0],
}


@pytest.mark.parametrize("name", BESIDE)
def test_an_opaque_use_beside_the_derivative(name):
    def loss(w, x):
        return np.sum(w * w * BESIDE[name](x))

    compiled = grad(loss)
    for x in GRID.copy(), GRID + 0.25:
        assert_allclose(compiled(GRID, x), 2 * GRID * BESIDE[name](x))
    assert compiled.cache_info().misses == 1


def test_steps_run_between_the_kernels_of_a_gpu(cuda):
    check_gradient(lambda w, x: np.sum(w * w * SPLINE(x * 2)), GRID, device=cuda)
    compiled = strict(lambda x: np.exp(SPLINE(x * 2)) * FRAME["a"].to_numpy())
    for x in GRID, GRID + 1:
        assert_allclose(np.asarray(compiled(tracejit.to_device(x, cuda))), compiled.function(x))


def test_a_strict_function_without_source_has_steps():
    compiled = strict(eval("lambda x, recorder: np.exp(x * recorder.note(x))"))
    recorder = Recorder()
    for number, x in enumerate([GRID, GRID + 1], 1):
        assert_allclose(compiled(x, recorder), np.exp(x * number))


def test_objects_are_read_on_every_call():
    compiled = grad(lambda w, frame, model: np.sum(w * frame["a"].to_numpy() * model.predict(np.eye(4))))
    frame, model = FRAME.copy(), LinearRegression()
    for seed in range(3):
        frame.loc[0, "a"], frame = seed, frame.copy() if seed else frame
        model.fit(normal(9, 4, seed=seed), normal(9))
        assert_allclose(compiled(GRID, frame, model), frame["a"] * model.predict(np.eye(4)))
    assert compiled.cache_info().misses == 1


def test_new_lengths_soon_need_no_trace():
    compiled = grad(lambda w, frame: np.sum(np.asarray(frame) @ w) / len(frame))
    for rows in 5, 7, 11, 12:
        frame = pd.DataFrame(normal(rows, 4))
        assert_allclose(compiled(GRID, frame), frame.mean())
    assert compiled.cache_info().misses == 2


def test_integer_results_and_unused_ones_need_no_derivative():
    def loss(w):
        distances, nearest = TREE.query(w[:, None])
        return np.sum((w - TREE.data[nearest, 0]) ** 2 * SPLINE(GRID)) + (distances > 9).sum()

    check_gradient(loss)


def stored(w):
    (recorder := Recorder()).keep(w)
    return recorder.kept.sum()


def refitted(w, model=LinearRegression()):  # noqa: B008
    model.fit(np.eye(4), w)
    return model.intercept_ + w.sum()


def refilled(w, buffer=GRID * 2):  # which has the contents already, as after a plain call at the same point
    return Recorder().run(lambda x, out: np.multiply(x, 2, out).size, w, buffer) * (buffer @ w)


def refilled_unseen(w, read):
    Recorder().run(lambda x: np.multiply(x, 2, DOUBLED).size, w)
    return read() @ w


def read_afterwards(w):
    Recorder().run(lambda x: SPACE.__dict__.update(first=x[0]) or 1, w)
    return SPACE.first * w.sum()


def raised(w):
    def fail(x):
        raise ValueError(float(x))

    try:
        Recorder().run(fail, w[0])
    except ValueError as error:
        return error.args[0] * w[0]


DOUBLED, SPACE = GRID * 2, type("Space", (), {})()
THROUGH = {
    "an argument that seems unchanged": refilled,
    "a global that seems unchanged": lambda w: refilled_unseen(w, lambda: DOUBLED),
    "an object that seems unchanged": lambda w: refilled_unseen(w, lambda: Recorder().run(lambda: DOUBLED + 0)),
    "a new attribute": read_afterwards,
    "an exception": raised,
    "call": lambda w: SPLINE(w).sum(),
    "njit": lambda w: cubes(w).sum(),
    "a write of what was there": lambda w: overwritten(w * 0).sum(),
    "object": lambda w: interpolate.CubicSpline(GRID, w)(0.5) + w.sum(),
    "factors": lambda w: splu(sparse.diags_array(w).tocsc()).solve(GRID).sum(),
    "closure": lambda w: integrate.quad(lambda t: t * w[0], 0, 1)[0],
    "list": lambda w: Recorder().run(sum, [w[0], w[1]]),
    "series": lambda w: (w * FRAME["a"]).sum(),
    "text": lambda w: float(Recorder().run(str, w[0])),
    "a store": stored,
    "an estimator": refitted,
}


@pytest.mark.parametrize("name", THROUGH)
def test_a_derivative_through_an_opaque_call_is_an_error(name):
    with pytest.raises(TraceError, match=r"test_opaque_steps.py:\d+ .* has no derivative.*custom_vjp"):
        grad(THROUGH[name])(GRID)


def test_forward_mode_has_none_either():
    with pytest.raises(TraceError, match="custom_vjp"):
        tracejit.jvp(lambda w: SPLINE(w), (GRID,), (GRID,))


def in_scan(w, recorder):
    return tracejit.scan(lambda total, x: (total + w * recorder.note(x), None), w, GRID)[0].sum()


def in_vmap(w, recorder):
    return tracejit.vmap(lambda x: w * recorder.note(x))(GRID).sum()


def in_a_long_loop(w, recorder):
    for i in range(14):
        w = w + w * recorder.run(lambda: recorder.note(i) if i % 2 else 0.5) / 100  # noqa: B023
    return w.sum()


def around_a_branch(w, recorder):
    recorder.note(0)
    if w[0] > 0.5:
        recorder.note(1)
    recorder.note(1)
    return tracejit.checkpoint(lambda w: np.sin(w * recorder.note(2)))(w).sum()


@pytest.mark.filterwarnings("ignore::tracejit.FallbackWarning")  # of `scan` and `vmap` in the plain run
@pytest.mark.parametrize("function", [in_scan, in_vmap, in_a_long_loop, around_a_branch])
def test_each_step_runs_once_and_in_order(function):
    compiled = value_and_grad(function)
    for w in GRID, GRID[::-1].copy(), GRID:
        ours, theirs = Recorder(), Recorder()
        value, gradient = compiled(w, ours)
        assert_allclose(value, function(w, theirs))
        assert ours.seen == theirs.seen
        assert_allclose(gradient, differences(lambda w: function(w, Recorder()), w), rtol=1e-5)


class TooLarge(Exception):
    pass


def test_an_exception_reaches_the_users_except():
    def limited(x):
        recorder.note(x)
        if x > 1:
            raise TooLarge("no")
        return x

    def loss(w, x, catches):
        try:
            return w.sum() * recorder.run(limited, x)
        except TooLarge:
            if not catches:
                raise
            return -w.sum()

    recorder, compiled = Recorder(), grad(loss)
    assert [compiled(GRID, x, True)[0] for x in (0.5, 2.0, 0.25, 3.0)] == [0.5, -1, 0.25, -1]
    with pytest.raises(TooLarge):
        compiled(GRID, 4.0, False)
    assert recorder.seen == [0.5, 2.0, 0.25, 3.0, 4.0]


def test_a_step_writes_to_an_argument():
    def loss(w, x, out):
        square_into(x, out)
        return w @ out

    compiled = grad(loss)
    for x in np.zeros(4), GRID:
        assert_allclose(compiled(GRID, x, out := np.zeros(4)), x * x)
        assert_allclose(out, x * x)


def test_objects_can_be_returned_and_are_then_let_go():
    compiled = grad(lambda w, y: (w.sum(), interpolate.CubicSpline(GRID, y)), has_aux=True)
    for y in GRID, -GRID:
        reference = weakref.ref(spline := compiled(GRID, y)[1])
        assert_allclose(spline(GRID), y)
    del spline
    gc.collect()
    assert reference() is None


def test_a_callback_may_count_its_calls():
    def loss(w):
        def integrand(t):
            global calls
            nonlocal count
            calls, count, counts["calls"] = calls + 1, count + 1, counts["calls"] + 1
            points.append(t)
            return t

        return w.sum() * integrate.quad(integrand, 0, counts["end"])[0]

    count, counts, points, compiled, first = 0, {"calls": 0, "end": 2.0}, [], grad(loss), calls
    for number in 1, 2, 3:
        assert_allclose(compiled(GRID), 2)
        assert calls - first == count == counts["calls"] == len(points) == 21 * number
    assert compiled.cache_info().misses == 1


def bump():
    global calls
    calls += 1


def reads_a_global(w, recorder, data):
    recorder.run(bump)
    return w.sum() * calls


def reads_a_local(w, recorder, data):
    def count():
        nonlocal number
        number += 1

    number = 0
    recorder.run(count)
    return w.sum() * number


def reads_a_list(w, recorder, data):
    recorder.run((items := []).append, 1)
    return w.sum() * len(items)


def reads_a_namespace(w, recorder, data):
    recorder.run(setattr, box := types.SimpleNamespace(scale=1), "scale", 2)
    return w.sum() * box.scale


def reads_a_matrix(w, recorder, data):
    recorder.run(lambda matrix: matrix.setdiag(1, 1), matrix := sparse.diags_array(data["x"]).tocsr())
    return w @ (matrix @ GRID)


def reads_a_shape(w, recorder, data):
    recorder.run(lambda x: x.resize(2, 2), x := data["x"] + 1)
    return w.sum() * len(x)


def reads_an_array(w, recorder, data):
    recorder.run(lambda box: box["x"].fill(data["x"][0] + 1), data)
    return w @ data["x"]


def writes_before(w, recorder, data):
    data["x"][0] += 1
    return w.sum() * recorder.run(lambda box: box["x"][0], data)


def stores_before(w, recorder, data):
    global calls
    calls = 5
    return w.sum() * recorder.run(lambda: calls)


def writes_to_what_is_kept(w, recorder, data):
    recorder.keep(x := data["x"] + 1)
    x += 1
    return w @ recorder.kept


def rebinds_what_is_kept(w, recorder, data):
    recorder.keep(lambda: scale)
    scale = 2.0
    return w.sum() * recorder.kept()


def reads_what_is_kept(w, recorder, data):
    recorder.keep(x := data["x"] + 1)
    recorder.double()
    return w @ x


def writes_to_an_attribute(w, recorder, data):
    recorder.keep(data["x"] + 1)
    recorder.kept[0] = 0
    return w @ recorder.kept


def reads_an_old_attribute(w, recorder, data):
    recorder.keep(data["x"] + 1)
    before = recorder.kept
    recorder.double()
    return w @ before


UNSEEN = [reads_a_global, reads_a_local, reads_a_list, reads_a_namespace, reads_an_array, writes_before, stores_before]
UNSEEN += [writes_to_what_is_kept, rebinds_what_is_kept, reads_what_is_kept, writes_to_an_attribute]


@pytest.mark.parametrize("function", [*UNSEEN, reads_an_old_attribute, reads_a_matrix, reads_a_shape])
def test_a_change_that_one_side_would_miss_is_refused(function):
    compiled = grad(function)
    with pytest.raises(TraceError, match=r"would not see the change|shares memory"):
        gradient = compiled(GRID, Recorder(), {"x": np.ones(4)})
        assert function is reads_a_global and gradient[0] == calls  # which it has read only after the step
        compiled(GRID, Recorder(), {"x": np.ones(4)})


def test_an_object_that_is_done_with_does_not_hold_up_a_write():
    def loss(w, x):
        x = x.copy()
        for _ in range(2):
            tree = spatial.cKDTree(x[:, None])
            x += tree.query(KNOTS[:4, None])[0]
        return w @ x

    check_gradient(loss, GRID)


def test_an_object_keeps_the_array_itself():
    def loss(w, x, row, recorder):
        recorder.keep(x[row, ::2])
        return w.sum() * recorder.kept[0], np.ma.masked_array(x, x < 0)

    compiled, recorder = grad(loss, has_aux=True), Recorder()
    for size, row in (4, 0), (5, 1), (6, 2), (7, np.int64(1)):
        gradient, masked = compiled(GRID, x := normal(3, size), row, recorder)
        assert_allclose(gradient, x[row, 0])
        x += 1
        assert_allclose(recorder.kept, x[row, ::2])
        masked[0, 0] = 7
        assert x[0, 0] == 7


def test_a_result_is_the_array_that_objects_hold():
    def loss(w, x, first, second):
        first.keep(y := x * 2)
        second.keep(y)
        return w @ y, (y[1:], first.kept)

    compiled, first, second = grad(loss, has_aux=True), Recorder(), Recorder()
    for x in GRID, GRID + 1:
        part, whole = compiled(GRID, x, first, second)[1]
        second.double()
        assert_allclose(first.kept, 4 * x)
        assert_allclose(whole, 4 * x)
        assert_allclose(part, 4 * x[1:])


def keeps_what_was_written(w, recorder, x):
    x += 1
    recorder.keep(x)
    return w.sum(), None


def keeps_a_part(w, recorder, x):
    recorder.keep((y := x + 1)[1:])
    return w.sum(), y


def keeps_a_list(w, recorder, x):
    recorder.keep(items := [1])
    return w.sum(), items


def shares_between_objects(w, recorder, x):
    masked = np.ma.masked_array((y := x + 1)[1:])
    recorder.keep(y[1:])
    recorder.double()
    return w.sum() * masked.sum(), None


@pytest.mark.parametrize("function", [keeps_what_was_written, keeps_a_part, keeps_a_list, shares_between_objects])
def test_a_copy_that_would_be_noticed_is_refused(function):
    with pytest.raises(TraceError, match=r"Give it a copy|would not see the change"):
        grad(function, has_aux=True)(GRID, Recorder(), np.ones(4))


def test_an_object_may_turn_out_to_share_an_argument():
    def loss(w, recorder, x):
        kept = recorder.kept
        x += 1
        return w @ kept

    compiled, recorder, x = grad(loss), Recorder(), np.zeros(4)
    recorder.keep(GRID)
    assert_allclose(compiled(GRID, recorder, x), GRID)
    recorder.keep(x)
    with pytest.raises(TraceError, match=r"shares memory|would not see the change"):
        compiled(GRID, recorder, x)


def test_a_step_sees_its_own_write_under_another_name():
    def bump(y):
        y += 1
        return state.sum()

    def loss(w, x):
        before = x * 1
        return w @ before * Recorder().run(bump, x[1:]) + w @ x

    state, compiled = np.zeros(4), grad(loss)
    for number in range(3):
        ones = np.array([0, 1, 1, 1])
        assert_allclose(compiled(GRID, state), ones * (number * 3 * (number + 1) + number + 1))
    assert_allclose(state, [0, 3, 3, 3])


def test_a_step_may_return_its_argument():
    def loss(w, x):
        u = x + 0
        for _ in range(2):
            v = Recorder().run(lambda u: np.multiply(u, 2, out=u), u)
            v += 1
        return w @ u

    check_gradient(loss, GRID)


def test_a_call_keeps_to_one_side_of_a_tie():
    def loss(w, x, recorder):
        side = 1.0 if x.sum() > 0.5 else 2.0
        return w.sum() * side * recorder.run(lambda: recorder.note(side))

    for seed in range(8):  # of which kernels and NumPy are likely to round some apart
        x = normal(1000, seed=seed) * 1e17
        gradient = grad(loss)(GRID, np.concatenate([x, -x[::-1]]), recorder := Recorder())
        assert recorder.seen == [gradient[0]]


def test_a_library_finds_no_variable_in_the_callers_frame():
    def loss(w, args):
        return w.sum() * len(FRAME.query("a > @args"))

    with pytest.raises(TraceError, match="caller's frame"):
        grad(loss)(GRID, 0.5)


def test_polynomial_objects_have_derivatives():
    fitted = np.polynomial.Chebyshev.fit(KNOTS, np.sin(KNOTS), 3)
    check_gradient(lambda w, p: p(w) @ np.polyval(p, w), np.poly1d([1, 2, 3]))
    check_gradient(lambda w: np.polynomial.Polynomial([1, 2, 3], domain=[0, 4]).deriv()(w) @ fitted(w))
    compiled = tracejit.hessian(lambda w, p: p(w).sum())
    for p in fitted, fitted * 2, fitted**2:
        assert_allclose(compiled(GRID, p), np.diag(p.deriv(2)(GRID)))
    with pytest.raises(TraceError, match="has no derivative"):
        grad(lambda w: np.polynomial.Polynomial(w)(w).sum())(GRID)


def test_a_sparse_matrix_from_a_library_multiplies_a_differentiated_value():
    def loss(w, labels):
        matrix = encoder.transform(labels)
        return np.sum(np.sin(matrix @ w) @ matrix * w)

    encoder, compiled = OneHotEncoder().fit([[label] for label in "abcd"]), grad(loss)
    for text in "abdda", "ccbad", "bcadbba":
        labels = np.array([*text])[:, None]
        assert_allclose(compiled(GRID, labels), differences(lambda w: loss(w, labels), GRID), rtol=1e-6, atol=1e-9)  # noqa: B023


def test_a_library_may_tidy_a_matrix():
    def loss(w, x):
        factor = sparse.diags_array([x, x[1:]], offsets=[0, 1], format="csc")
        Recorder().run(lambda matrix: matrix.prune(), matrix := factor @ factor)
        return w @ splu(matrix).solve(x) + w @ (matrix @ w)

    check_gradient(loss, GRID)


def test_only_the_installed_package_that_fails_is_opaque(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "just_numpy.py").write_text("def square(x):\n    return x * x\n")
    (folder / "with_state.py").write_text(
        "import threading\nlocal = threading.local()\ndef scaled(x):\n    return x * getattr(local, 'scale', 3)\n"
    )
    monkeypatch.syspath_prepend(folder)
    just_numpy, with_state = map(importlib.import_module, ("just_numpy", "with_state"))
    check_gradient(lambda w: just_numpy.square(w) @ with_state.scaled(GRID))


def with_rules(function, forward, backward):
    (custom := custom_vjp(function)).defvjp(forward, backward)
    return custom


def decay(rates):
    return integrate.solve_ivp(lambda t, y: -rates * y, (0, 1), np.ones(4), rtol=1e-10, atol=1e-12).y[:, -1]


def decay_backward(rates, g):
    return (-integrate.solve_ivp(lambda t, a: -rates * a, (0, 1), g, rtol=1e-10, atol=1e-12).y[:, -1],)


def root(w):
    return optimize.brentq(lambda x: x**3 + x - w.sum(), -9, 9, xtol=1e-14)


def least(w):
    gradient = tracejit.grad(lambda x: np.sum(np.cosh(x) - w * x))
    return optimize.root(gradient, np.zeros(4), tol=1e-13).x


def factors_of(w):
    return splu(sparse.diags_array([2 + w, -np.ones(3)], offsets=[0, 1]).tocsc())


def solve_forward(w):
    factors = factors_of(w)
    return (x := factors.solve(GRID)), (factors, x)


def square_backward(x, g):
    square_into(np.sqrt(2 * x), slopes := np.empty_like(x))
    return (g * slopes,)


spline = with_rules(lambda x: SPLINE(x), lambda x: (spline(x), x), lambda x, g: (g * slope(x),))
slope = with_rules(lambda x: SLOPE(x), lambda x: (SLOPE(x), x), lambda x, g: (g * SLOPE.derivative()(x),))
CUSTOM = {
    "spline": spline,
    "solve_ivp": with_rules(decay, lambda w: (decay(w), w), decay_backward),
    "brentq": with_rules(root, lambda w: ((x := root(w)), x), lambda x, g: (np.full(4, g / (3 * x * x + 1)),)),
    "compiled callback": with_rules(least, lambda w: ((x := least(w)), x), lambda x, g: (g / np.cosh(x),)),
    "splu": with_rules(
        lambda w: solve_forward(w)[0], solve_forward, lambda kept, g: (-kept[0].solve(g, trans="T") * kept[1],)
    ),
    "njit": with_rules(overwritten, lambda x: (overwritten(x), x), square_backward),
    "only backward": with_rules(np.square, lambda x: (x * x, x), square_backward),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_rules_may_be_opaque(name):
    check_gradient(lambda w: np.sum(np.sin(CUSTOM[name](w) * w)), rtol=1e-4)


def test_opaque_rules_under_the_other_transforms():
    solve, expected = CUSTOM["splu"], differences(CUSTOM["splu"], GRID).T
    assert_allclose(tracejit.jacobian(solve)(GRID), expected, atol=1e-8)
    pullbacks = [tracejit.vjp(solve, w)[1] for w in (GRID, GRID + 1)]
    gc.collect()
    assert_allclose([pullbacks[0](row)[0] for row in np.eye(4)], expected, atol=1e-8)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(pullbacks[1])
    assert_allclose(tracejit.jvp(spline, (GRID,), (GRID,))[1], GRID * SLOPE(GRID))
    assert_allclose(tracejit.hessian(lambda w: spline(w).sum())(GRID), np.diag(SLOPE.derivative()(GRID)))
    assert_allclose(grad(grad(lambda x: spline(x)))(0.5), SLOPE.derivative()(0.5))
    assert_allclose(tracejit.vmap(grad(lambda x: spline(x)))(GRID), SLOPE(GRID))
    with pytest.raises(TraceError, match=r"not linear|no derivative"):
        tracejit.hessian(lambda w: solve(w).sum())(GRID)


def test_residuals_are_as_they_were_at_the_call():
    def forward(x, scale):
        square_into(x, buffer)
        return (y := buffer * scale), (y, {"squares": [buffer]}, x, scale)

    def loss(w, scale):
        u, scale = w, scale.copy()
        for _ in range(3):
            u = step(u, scale)
            u[0] = 1
            scale += 0.5
        return u.sum()

    buffer, step = np.zeros(4), custom_vjp(lambda x, scale: overwritten(x) * scale, nondiff_argnums=[1])
    step.defvjp(forward, lambda scale, kept, g: (2 * g * kept[1]["squares"][0] / kept[2] * scale,))
    check_gradient(loss, GRID, rtol=1e-4)


def test_what_a_rule_cannot_cover_is_refused():
    scaling = with_rules(cubes, lambda x: (cubes(x), 3 * x * x), lambda slopes, g: (np.multiply(slopes, g, slopes),))
    with pytest.raises(TraceError, match="writes to a residual"):
        tracejit.jacobian(scaling)(GRID)
    with pytest.raises(TraceError, match="what it closes over"):
        grad(lambda w: with_rules(cubes, lambda x: (cubes(x) * w, x), lambda x, g: (g,))(w).sum())(GRID)


def test_each_rule_runs_once_at_any_size():
    @dataclasses.dataclass
    class Scale:
        factor: float

    def forward(x, scale):
        recorder.note(1)
        return x * scale.factor, scale

    def backward(scale, g):
        recorder.note(2)
        return g * scale.factor, None

    def descend(w):
        gradient = grad(lambda w: np.sum(scaled(w, Scale(3.0)) ** 2))(w)
        return gradient.sum() if gradient[0] > 0 else 0.0

    recorder, scaled = Recorder(), with_rules(lambda x, scale: x * scale.factor, forward, backward)
    compiled = value_and_grad(lambda c, w: c * descend(w))
    for size, sign in (4, 1), (5, -1), (6, 1), (7, 1):
        assert_allclose(compiled(1.0, np.full(size, sign * 1.0))[0], 18 * size * (sign > 0))
    assert recorder.seen == [1, 2] * 4


def test_a_backward_rule_that_changes_captured_state_runs_at_new_sizes():
    def backward(x, g):
        log.append(len(g))
        return (3 * np.sqrt(cubes(x) * x) * g,)

    log, custom = [], with_rules(cubes, lambda x: (cubes(x), x), backward)
    compiled = grad(lambda w: custom(w).sum())
    for size in 3, 4, 5:
        assert_allclose(compiled(np.full(size, 2.0)), np.full(size, 12))
    assert log == [3, 4, 5] and compiled.cache_info().misses == 2


@pytest.mark.parametrize("method", ["explain", "profile"])
def test_a_look_at_a_call_changes_nothing(method, capsys):
    def loss(w, x, model, recorder):
        square_into(x, x)
        recorder.run(lambda: print(log.append(1)))
        return w @ model.fit(np.eye(4), x).predict(np.eye(4)) * recorder.note(x)

    log, x, model, recorder, compiled = [], GRID.copy(), LinearRegression(), Recorder(), grad(loss)
    assert "predict" in str(getattr(compiled, method)(GRID, x, model, recorder))
    assert not (log or recorder.seen or hasattr(model, "coef_") or capsys.readouterr().out or (x != GRID).any())
    assert_allclose(compiled(GRID, x, model, recorder), GRID**2)


def test_a_report_lists_the_steps():
    report = pickle.loads(pickle.dumps(grad(lambda w: w @ SPLINE(GRID)).explain(GRID + 1)))
    assert "library CubicSpline" in str(report)
