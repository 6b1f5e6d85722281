"""Python's loops are rolled, and mean what they do in Python."""

import copy
import traceback
import warnings
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.frontend.rolling.outcomes import assert_rolled, traces_of
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit.frontend.core import trace as tracing


def walks(x):
    total = 0.0
    for i, v in enumerate(x, 1):
        total += i * v
    for u, v in zip(x[1:], reversed(x)):
        total = 0.5 * total + u * v
    for row in np.outer(x, x[:2]):
        total -= row[1]
    return total


def triangle(x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= 0.1 * x[j]


def sparse_rows(x):
    starts, out = np.cumsum(x > 0), np.zeros(len(x))
    for row in range(len(x) - 1):
        for at in range(starts[row], starts[row + 1]):
            out[row] += x[at]
    return out


def conditions(x):
    low = high = 0
    for i in range(1, len(x)):
        if x[i] < -1 or not x[i - 1] < 1:
            low += 1
        elif 0 < x[i] <= 1 and i % 2:
            high += 2 if x[i - 1] > 0 else 1
        else:
            x[i] = 0
    return low, high


def jumps(x):
    total = 0.0
    for i in range(len(x)):
        if x[i] < 0:
            continue
        for j in range(i):
            if x[j] > x[i]:
                break
        else:
            total += x[i]
    return total


def clamp(v):
    if abs(v) > 1:
        return np.sign(v)
    return v


def helpers(x):
    def scaled(v, factors=(1, 2)):
        return [clamp(v * factor) for factor in factors][-1]

    for i in range(len(x)):
        x[i] = scaled(x[i])


class Filter:
    def __init__(self, size):
        self.level, self.count, self.history = 0.0, 0, np.zeros(size)

    def push(self, v):
        self.level += 0.5 * (v - self.level)
        self.history[self.count] = self.level
        self.count += 1


def methods(x):
    state = Filter(len(x))
    for v in x:
        state.push(v)
    return state.level, state.count, state.history


def converging(x):
    previous, steps = np.zeros_like(x), 0
    while np.abs(x - previous).max() > 1e-3:
        previous, x, steps = x, np.cos(x), steps + 1
    return x, steps


def relaxing(x):
    for _ in range(500):
        if np.abs(x).max() < 0.1:
            return x
        x[1:] = 0.4 * (x[1:] + x[:-1])
        x[0] *= 0.5
    return x


def from_the_end(x):
    for i in range(len(x)):
        x[-1 - i] += x[i - 3] + x[int(x[i] > 0) - 2]


def surviving(x):
    for i in range(len(x)):
        if x[i] > 1:
            break
    return i


def in_float32(x):
    total = 0
    for v in x.astype(np.float32):
        total += v
    return total, int(3 * max(0.5, total))


def short_inner_loop(x):
    for i in range(len(x)):
        for j in reversed(range(1)):
            if x[i] > 0:
                break
            x[i] += j + 1


def swapping(x):
    u, new = x.copy(), x.copy()
    while True:
        for i in range(1, len(x) - 1):
            new[i] = 0.5 * (u[i - 1] + u[i + 1]) - 0.2 * u[i]
        u, new = new, u
        if np.abs(new - u).max() < 0.1 or abs(u[1]) > 9:
            return u.copy()


def best_so_far(x):
    best, least = None, np.inf
    for i in range(len(x)):
        x[i] *= 0.5
        if (cost := x @ x) < least:
            best, least = x.copy(), cost
    return best


def powers(x):
    total = 0
    for i in range(len(x)):
        total += (-1) ** i * 3 ** (i % 5) + (i - 4) ** (i % 3) + 2 ** (i % 7)
    return total


def search(x, limit):
    found = []
    for i in range(len(x)):
        for j in range(i):
            if x[i] - x[j] > limit:
                return i, j
        else:
            if x[i] < -limit:
                return np.array(found)
        found.append(x[i])
    return "none"


def test_each_return_may_have_its_own_type():
    x = np.linspace(0, -3, 14)
    assert_rolled(search, (x, 2.0), (-x, 2.0), (x, 5.0), (x, 1.0), (-x, 1.0), most_traces=5)


FUNCTIONS = [walks, triangle, sparse_rows, conditions, jumps, helpers, methods, converging, relaxing, from_the_end]
FUNCTIONS += [surviving, in_float32, short_inner_loop, swapping, best_so_far, powers]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_one_trace_serves_all_data_and_another_all_sizes(function):
    assert_rolled(function, *[(normal(n, seed=seed),) for seed, n in enumerate([20, 20, 20, 31, 45])])


@pytest.mark.parametrize("function", [conditions, sparse_rows], ids=lambda f: f.__name__)
def test_compiled(function, device):
    check(function, normal(14), device=device, looseness=8)


def test_a_loop_may_never_turn():
    def last(x, count):
        total, i = 0, None
        for i in range(count):
            total += x[i]
        return total, i

    def unbound(x):
        for i in range(int(x[0])):  # noqa: B007
            pass
        return i

    traces_of(last, *[(normal(30), count) for count in (20, 25, 0, -1, 1)])
    compiled = strict(unbound)
    assert compiled(np.array([20.0])) == 19
    with pytest.raises(UnboundLocalError):
        compiled(np.array([0.0]))


def test_sums_keep_their_written_order():
    def total(x):
        total = 0.0
        for v in x:
            total += v
        return total

    check(total, normal(5000) * 10.0 ** (np.arange(5000) % 17), exact=True)


def test_integers_do_not_wrap():
    def hashed(x):
        h = 1
        for i in range(len(x)):
            h = h * int(x[i]) + 1
        return h

    compiled = tracejit.compile(hashed)
    with warnings.catch_warnings(action="ignore"):
        for factor in 1, 4, 5, -1000:
            assert_same(compiled(x := np.full(30, factor)), hashed(x))


def indirect(x, order, log):
    total = 0.0
    for step in range(len(order) // 100):
        for i in range(100 * step, 100 * step + 100):
            log[0] = i
            if order[i] == -7:
                raise ValueError("no such item")
            total += x[order[i]]
    return total


@pytest.mark.parametrize(
    "mode, count, bad, kind",
    [("plain", 2000, 5, IndexError), ("grad", 10**6, 5, IndexError), ("grad", 10**6, -7, ValueError)],
)
def test_a_late_error_is_raised_at_its_line_without_unrolling(mode, count, bad, kind):
    order, log = np.zeros(count, int), np.zeros(1, int)
    order[-150] = bad
    with mock.patch.object(tracing, "MOST_OPERATIONS", 2000), pytest.raises(kind) as caught:
        (strict if mode == "plain" else tracejit.grad)(indirect)(np.ones(5), order, log)
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "indirect"]
    assert lines == ["total += x[order[i]]" if bad == 5 else 'raise ValueError("no such item")']
    assert log[0] == count - 150


def test_a_late_error_on_gpu_arrays(cuda):
    order = np.zeros(200, int)
    order[150] = 5
    x, order, log = tracejit.to_device((np.ones(5), order, np.zeros(1, int)), cuda)
    with pytest.raises(IndexError, match="index 5 is out of"):
        strict(indirect)(x, order, log)
    assert tracejit.to_device(log, "cpu")[0] == 150


def test_the_trace_is_as_long_for_any_number_of_iterations():
    lengths = [len(strict(conditions).explain(np.zeros(n)).graph.splitlines()) for n in (10**3, 10**7)]
    assert lengths[0] == lengths[1]


def first_passage(x):
    level = 0.0
    for i in range(len(x)):
        while level > 1:
            level *= 0.5
        level += x[i] ** 2
        if x[i] > 1.2:
            return level
    return -level


def test_transforms_go_through_while_loops_and_early_returns():
    xs, direction = normal(4, 14), normal(14)
    with interpreting():
        for examples in xs, xs[:, :3], xs[:, :1]:
            assert_same(strict(tracejit.vmap(first_passage))(examples), np.array([*map(first_passage, examples)]))
        slope = (first_passage(xs[0] + 1e-6 * direction) - first_passage(xs[0] - 1e-6 * direction)) / 2e-6
        assert tracejit.grad(first_passage)(xs[0]) @ direction == pytest.approx(slope)
        assert tracejit.jvp(first_passage, (xs[0],), (direction,))[1] == pytest.approx(slope)


def test_explain_says_why_a_loop_is_unrolled():
    def named(x):
        table = {}
        for i in range(len(x)):
            table[f"x{i}"] = x[i]
        return table

    check(named, x := normal(14))
    assert "Python needs a value that varies" in str(strict(named).explain(copy.copy(x)))
