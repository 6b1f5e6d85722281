"""A stray float64 is traced to its cause, and nothing else is mistaken for one."""

import re

import numpy as np
import pytest

import tracejit
from tests.support import strict
from tracejit import nn, optim

X = np.linspace(1, 2, 64 * 32, dtype=np.float32).reshape(64, 32)
W = np.ones((32, 32), np.float32)
GLOBAL_BIAS = np.ones(32)
FROZEN_BIAS, FROZEN_X = tracejit.freeze((np.arange(32.0), X))


def advice(function, *args):
    """The section on stray float64 on one line, or None."""
    _, found, section = str(strict(function).explain(*args)).partition("Stray float64")
    return " ".join(section.split()) if found else None


def default_zeros(x):
    total = np.zeros(32)
    scaled = x * 2
    shifted = scaled + total
    return np.tanh(shifted)


def filled_row_by_row(x):
    out = np.empty(x.shape)
    for row in range(len(x)):
        out[row] = np.exp(x[row])
    return out


def scalar_made_earlier(x):
    norm = x.sum() * np.float64(2)
    return x / norm


def fractions_made_earlier(x):
    ramp = np.arange(32) / 32
    return x * ramp


def loss(w, x):
    return np.tanh(x @ w / np.sqrt(32)).sum()


def two_numbers(x, slope, offset):
    y = x * slope
    return y + offset


STRAYS = {
    "scalar": (lambda x: x / np.sqrt(32), [X], ["`divide` promotes float32", "np.float64 scalar", "`float(...)`"]),
    "scalar argument": (lambda x, rate: x * rate, [X, np.float64(2)], ["scalar that comes from `rate`"]),
    "function of a float": (lambda x, rate: x * np.exp(rate), [X, 0.5], ["scalar that comes from `rate`"]),
    "packed scalars": (two_numbers, [X, np.float64(2), np.float64(3)], ["y = x * slope", "comes from `slope`"]),
    "scalar made earlier": (scalar_made_earlier, [X], ["return x / norm", "np.float64 scalar at"]),
    "zeros": (default_zeros, [X], ["shifted = scaled + total", "`zeros` at", "`dtype=np.float32`"]),
    "empty": (filled_row_by_row, [X], ["out[row] = np.exp(x[row])", "`empty` at", "by default"]),
    "linspace": (lambda x: x * np.linspace(0, 1, 32), [X], ["`linspace` at", "`dtype=np.float32`"]),
    "integers": (lambda x: x * np.arange(32), [X], ["operand of int64", "`.astype(np.float32)`"]),
    "a count": (lambda x: x / (x > 1.5).sum(), [X], ["operand of int64"]),
    "fractions": (fractions_made_earlier, [X], ["return x * ramp", "`divide` at", "operand of int64"]),
    "pixels": (lambda image, w: image / 255 @ w, [X.astype(np.uint8), W], ["`matmul` promotes", "`divide` at"]),
    "argument": (lambda x, w: x @ w, [X.astype(float), W], ["`x` is a float64 array"]),
    "dict item": (lambda p, x: x + p["bias"], [{"bias": np.ones(32)}, X], ["`p[bias]` is a float64 array"]),
    "global": (lambda x: x + GLOBAL_BIAS, [X], ["GLOBAL_BIAS` is a float64 array"]),
    "frozen": (lambda x: np.exp(x) + FROZEN_BIAS, [X], ["frozen array is float64"]),
    "list": (lambda x: x[:, :2] * [0.5, 0.25], [X], ["such as a list of floats"]),
    "draw": (lambda x, rng: x + rng.standard_normal(32), [X, np.random.default_rng(0)], ["standard_normal` at"]),
    "in place": (lambda x, y: np.add(x, y, out=x), [X.copy(), X.astype(float)], ["`y` is a float64 array"]),
    "a mask as floats": (lambda x: x * (x > 1.5).astype(float), [X], ["`astype` at", "Ask it for `np.float32`"]),
    "beside a dtype": (lambda x: np.ones(32, dtype=np.float32) + x / np.sqrt(2), [X], ["np.float64 scalar"]),
    "a function": (lambda x: np.cov(x) * 2, [X], ["`cov` at", "returns float64"]),
    "half": (lambda x: x * np.float64(3), [X.astype(np.float16)], ["promotes float16 to float64"]),
    "complex": (lambda z: z * np.ones(32), [X.astype(np.complex64)], ["promotes complex64 to complex128", "`ones` at"]),
    "gradient": (tracejit.grad(loss), [W, X], ["np.tanh(x @ w / np.sqrt(32))", "np.float64 scalar"]),
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_is_named_once_with_its_line_cause_and_fix(name):
    function, args, phrases = STRAYS[name]
    text = advice(function, *args)
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert text.startswith("test_float64.py:") and text.count("Cause:") == 1


def training_step(w, state, x, labels, rng):
    def loss(w):
        h, _, _ = nn.batch_norm_train(x @ w, w[0], w[1])
        return nn.softmax_cross_entropy(nn.dropout(nn.leaky_relu(h, 0.1), rng=rng), labels).mean()

    optim.adam(w, tracejit.grad(loss)(w), state, rate=1e-3)


def narrowed_again(w, x):
    out = np.zeros(x.shape, np.float32)
    out[1:] = (x @ w).astype(np.float64)[1:] ** 2
    return out.sum()


QUIET = {
    "float64 throughout": (lambda x: np.tanh(x / np.sqrt(3) + np.zeros(32)) * np.arange(32), [X.astype(float)]),
    "integers throughout": (lambda n: (n / 3).mean(axis=0), [X.astype(int)]),
    "Python numbers": (lambda x, rate: x * 0.5 + rate * 2 - 1, [X, 0.1]),
    "the advice taken": (lambda x: x / float(np.sqrt(32)) + np.zeros(32, dtype=np.float32), [X]),
    "small integers": (lambda x, n: x * n, [X, X.astype(np.int16)]),
    "a float of an element": (lambda x: x / float(x.sum()), [X]),
    "only a scalar": (lambda x: x.sum() * np.float64(2), [X]),
    "asked for": (lambda x, w: x.astype(np.float64) @ w + np.zeros(32), [X, W]),
    "an accumulator asked for": (lambda x: x - x.mean(axis=0, dtype=np.float64), [X]),
    "asked for, and differentiated": (tracejit.grad(narrowed_again), [W, X]),
    "narrowed before use": (lambda x: x * np.linspace(0, 1, 32).astype(np.float32), [X]),
    "statistics": (lambda x: (x.var(0), x.std(1), np.median(x), np.linalg.norm(x), x.cumsum(1), np.sinc(x)), [X]),
    "half statistics": (lambda x: (x.mean(0), x.var(0), x @ x.T), [X.astype(np.float16)]),
    "training": (training_step, [W.copy(), optim.adam_state(W), X, np.zeros(64, int), np.random.default_rng(0)]),
    "done once, to constants": (lambda x: x + np.exp(np.sin(FROZEN_X * np.arange(32))).astype(x.dtype), [X]),
}


@pytest.mark.parametrize("name", QUIET)
def test_nothing_else_is_reported(name):
    function, args = QUIET[name]
    assert advice(function, *args) is None


def test_the_cost_counts_what_follows_and_the_bytes_moved():
    text = advice(lambda x: np.exp(np.sin(x * np.float64(2))), X)
    assert "3 operations in step 1 compute in float64" in text
    assert re.findall(r"[\d.]+ kB", text) == [f"{X.size * 8 / 1000:.1f} kB", f"{X.nbytes / 1000:.1f} kB"]


def test_other_wide_arrays_that_would_undo_the_fix_are_named():
    text = advice(lambda x, first, second: x @ first @ second, X, W.astype(float), W.astype(float))
    assert "`first` is a float64 array" in text and "also meets `second`" in text


def test_separate_causes_are_listed_with_the_costliest_first():
    text = advice(lambda small, large: (small * np.arange(32), large * np.float64(2)), X[0], X)
    assert text.count("Cause:") == 2 and text.index("np.float64 scalar") < text.index("operand of int64")
