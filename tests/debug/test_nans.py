"""`debug_nans` names the line whose NaN reached a result, and no other."""

import functools
import inspect
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, interpreting, normal, run_python
from tracejit import nn, pipeline

debugged = functools.partial(tracejit.compile, strict=True, debug_nans=True)


def blamed(function, *args, compiled=None):
    """The message of the error, which must name the line of `function` that ends in `# here`."""
    lines, first = inspect.getsourcelines(function)
    (line,) = [number for number, text in enumerate(lines, first) if text.rstrip().endswith("# here")]
    with pytest.raises(FloatingPointError) as caught:
        (compiled or debugged(function))(*args)
    assert re.findall(r"test_nans.py:(\d+)", str(caught.value)) == [str(line)]
    return str(caught.value)


def update(x, w):
    safe = np.where(x > 0, np.log(x), 0)
    w += 1
    root = np.sqrt(x + 1)  # here
    w *= np.log(x + 2) + root
    return (safe + root).sum()


def test_the_first_nan_is_named_and_arguments_stay_intact(device):
    compiled, w = debugged(update, device=device), np.ones(6)[::2]
    check(update, np.array([1, -0.5, 2]), w.copy(), compiled=compiled)
    message = blamed(update, np.array([1.0, -5, 2]), w, compiled=compiled)
    assert "`sqrt` made a NaN" in message and "sqrt(-4.0)" in message and "backward" not in message
    assert_same(w, np.ones(3), exact=True)


def test_device_arrays_stay_intact(cuda):
    x, w = tracejit.to_device((np.array([1.0, -5, 2]), np.ones(3)), cuda)
    blamed(update, x, w)
    assert_same(np.asarray(w), np.ones(3), exact=True)


def sliced_away(x):
    rows = np.stack([np.log(x), x])
    rows[1] += np.arccos(x)  # here
    return (rows @ np.ones((3, 2), x.dtype))[1]


def overwritten(x):
    y = np.sqrt(x)
    y[np.isnan(y)] = 0
    return y[::-1] + (x - x) / (x - x)  # here


def from_infinities(x):
    big = np.exp(np.abs(x) * 1000)
    return (big * x).sum()  # here


def in_a_region(x):
    return nn.softmax(np.exp(x * 1000))  # here


def through_a_step(x):
    y = np.log(x)  # here
    return np.sort(y) * 2


def made_by_a_step(x):
    return np.fft.fft(np.exp(np.abs(x) * 1000)) + 1  # here


def in_a_loop(x):
    total = np.zeros_like(x)
    for turn in range(40):
        total += np.nansum(np.log(x))
        total += np.sqrt(np.abs(x) + 30 - turn)  # here
    return total


def written_down(x):
    y = np.where(x > 0, x, np.nan)  # here
    return y * 2


def in_a_complex_number(x):
    z = (1 + 1j) * np.log(x)  # here
    return np.abs(z * z)


@pytest.mark.parametrize(
    "function",
    [
        *(sliced_away, overwritten, from_infinities, in_a_region, through_a_step),
        *(made_by_a_step, in_a_loop, written_down, in_a_complex_number),
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_only_a_nan_that_reaches_a_result_is_blamed(function, dtype):
    with interpreting():
        blamed(function, np.array([0.5, -2, 3], dtype))


def in_a_scan(x):
    def turn(total, row):
        unused = np.log(row)
        root = np.sqrt(total + row)  # here
        return total + 0 * root, unused

    return tracejit.scan(turn, np.float64(1), x)[0]


def before_a_scan(x):
    y = np.log(x)  # here
    return tracejit.scan(lambda total, row: (total + np.sqrt(row * row), total), np.float64(0), y)


def in_a_branch_of_a_loop(x):
    def lower(x):
        return np.arcsin(x * 3)  # here

    def turn(state):
        return state[0] + 1, tracejit.cond(state[0] == 2, lower, np.tanh, state[1])

    return tracejit.while_loop(lambda state: state[0] < 4, turn, (0, x))


@pytest.mark.parametrize("function", [in_a_scan, before_a_scan, in_a_branch_of_a_loop])
def test_nans_are_followed_through_regions(function):
    assert "backward" not in blamed(function, np.array([0.5, -2, 3]))


def test_the_backward_pass_of_a_scan_is_told_from_the_forward():
    def length(x):
        def turn(total, row):
            return total + row * row, None  # here

        return np.sqrt(tracejit.scan(turn, np.float64(0), x)[0])

    assert "backward pass" in blamed(length, np.zeros(3), compiled=debugged(tracejit.grad(length)))


def test_discarded_nans_raise_nothing(device):
    def careful(x):
        slopes = tracejit.grad(lambda x: np.where(x > 0, np.sqrt(x), x).sum())(x)
        return slopes, np.logaddexp(x, -np.inf), np.nanmax(np.log(x)), np.sinc(x), np.exp(x * 1000)

    x = np.array([4.0, -2, 0])
    assert_same(debugged(careful, device=device)(x)[0], np.array([0.25, 1, 1]))


def test_a_path_that_is_not_taken_raises_nothing():
    compiled = debugged(lambda x: np.sqrt(x) if x.min() >= 0 else -x)
    assert [compiled(np.array([x])) for x in (4.0, -4.0, 9.0, -1.0)] == [2, 4, 3, 1]


@pytest.mark.parametrize(
    ("params", "rate", "name"),
    [({"w": np.array([np.nan, 1])}, 1.0, r"params\[w\]"), ({"w": np.ones(2)}, np.nan, "rate")],
)
def test_an_argument_that_held_it_is_named(params, rate, name):
    def scaled(params, rate, shift):
        return np.log(shift) + params["w"] * rate + shift

    with pytest.raises(FloatingPointError, match=f"argument `{name}` already held a NaN"):
        debugged(scaled)(params, rate, -np.ones(2))


def returned_number(x, rate):
    y = np.sqrt(rate - 1)  # here
    return {"y": y * 2}


def stored_number(x, rate):
    x += 1
    y = np.log(rate - 1)  # here
    return x.sum(), y


def used_number(x, rate):
    discarded = np.where(rate > 0, x, np.log(rate - 2))
    y = np.arccosh(rate)  # here
    return discarded * (rate + y) + rate


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("function", [returned_number, stored_number, used_number])
def test_arithmetic_on_numbers_is_watched(function):
    compiled = debugged(function)
    check(function, np.ones(2), 1.5, compiled=compiled)
    blamed(function, x := np.ones(2), 0.5, compiled=compiled)
    assert_same(x, np.ones(2), exact=True)
    check(function, np.ones(2), 3.0, compiled=compiled)


@pytest.mark.parametrize("weights", [[np.nan, 1], [np.nan, np.nan]])
def test_a_frozen_array_is_an_input(weights):
    frozen = tracejit.freeze(np.array(weights))
    with interpreting(), pytest.raises(FloatingPointError, match="a frozen array already held"):
        debugged(lambda x: np.exp(x) * frozen)(np.ones(2))


def test_an_unused_nan_in_an_argument_raises_nothing():
    assert debugged(lambda x: x[1:].sum())(np.array([np.nan, 1, 2])) == 3


def steep(x):
    y = x * 2
    z = np.abs(y) ** 2  # here
    return np.sqrt(z).sum()


def test_the_backward_pass_is_told_from_the_forward(device):
    x = np.array([0.0, 1])
    assert debugged(steep, device=device)(x) == 2
    assert "backward pass" in blamed(steep, x, compiled=tracejit.grad(debugged(steep, device=device)))


def test_a_forward_nan_under_grad_is_not_called_backward():
    def loss(x):
        y = np.sqrt(x)  # here
        return (y * y).sum()

    with interpreting():
        assert "backward" not in blamed(loss, -np.ones(2), compiled=debugged(tracejit.grad(loss)))


def test_what_vjp_saves_is_no_result(monkeypatch):
    monkeypatch.setenv("TRACEJIT_DEBUG_NANS", "1")
    with interpreting():
        _, pullback = tracejit.vjp(lambda x: np.where(x > 0, np.sqrt(x), x), np.array([4.0, -1]))
        assert_same(pullback(np.ones(2)), (np.array([0.25, 1]),))


def test_draws_are_made_once():
    def noisy(x, rng):
        return np.log(rng.permutation(x) + rng.normal(x.sum(), 1e-3))  # here

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    assert_same(debugged(noisy)(normal(4) ** 2, ours), noisy(normal(4) ** 2, theirs))
    assert ours.random() == theirs.random()
    blamed(noisy, -np.ones(4), ours)


def test_a_nan_of_the_compiled_program_alone_is_admitted(monkeypatch):
    monkeypatch.setattr(pipeline, "build", lambda *_: lambda x: [x * np.nan])
    with pytest.raises(FloatingPointError, match="where NumPy's arithmetic gives none"):
        debugged(lambda x: x + 1)(np.ones(2))


def test_a_fallback_is_checked_too():
    def uncompilable(x):
        eval("1")
        return np.sqrt(x)  # here

    compiled = tracejit.compile(uncompilable, debug_nans=True)
    with pytest.warns(tracejit.FallbackWarning):
        assert compiled(np.array([4.0])) == 2
    assert "ran in NumPy" in blamed(uncompilable, -np.ones(1), compiled=compiled)


def test_it_is_off_by_default_and_survives_pickling():
    assert np.isnan(tracejit.compile(written_down)(-np.ones(1)))
    blamed(written_down, -np.ones(1), compiled=pickle.loads(pickle.dumps(debugged(written_down))))


def test_the_variable_covers_every_function():
    code = """if True:
        import numpy as np, tracejit
        try:
            tracejit.grad(lambda x: (np.sqrt(x) ** 2).sum())(-np.ones(2))
        except FloatingPointError as error:
            print(error)"""
    assert "<string>:4 in <lambda>: `sqrt` made a NaN" in run_python(code, TRACEJIT_DEBUG_NANS=1).stdout
