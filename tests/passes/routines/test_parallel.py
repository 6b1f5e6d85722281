"""Independent iterations run on threads and in vectors, dependent ones do not, and either gives Python's bits."""

import copy

import numpy as np
import pytest

from tests import oracle
from tests.support import assert_same, in_numpy, normal, spreading, strict
from tracejit.codegen.cpu.machine import host_target
from tracejit.ir.assumptions import assuming, choice
from tracejit.ir.expressions import Buffer, Load, Role
from tracejit.ir.graph import INT64, ArrayType
from tracejit.ir.index import Index, Variable
from tracejit.ir.routines import Assign, For, RoutineKernel, Spread, instructions
from tracejit.ir.sizes import named
from tracejit.passes.routines.builder import number
from tracejit.passes.routines.parallel import Independence

THREADS, LANES = Spread.THREADS, Spread.LANES


def diverging(x, k):
    out = np.zeros_like(x)
    for i in range(len(x)):
        v, count = x[i], 0
        while abs(v) < 2 and count < k[i]:
            v, count = v * v + x[i], count + 1
        if count == 3:
            continue
        for j in range(k[i] % 4):
            out[i] += v * x[j]
    return out


def wrapping(x, k):
    out, n = np.zeros((len(x), 2)), len(x)
    for i in range(n):
        out[i, 0] = x[i - 1] + x[(i + 1) % n] + x[min(i + 2, n - 1)]
        if x[i] > 0:
            out[i, 1] = x[k[i] - 4]
    return out


def small_arrays(x, k):
    out = np.zeros_like(x)
    for i in range(len(x)):
        window = np.zeros(4)
        for j in range(k[i] + 12):
            window[(j + k[i]) % 4] += x[i] * j
        out[i] = window[k[i] % 4] - window[0]
    return out


def halves(x, k):
    for i in range(len(x) // 2 - 1):
        x[2 * i + 1] = x[2 * i] + x[2 * i + 2]


def flat_rows(x, k):
    out = np.zeros(len(x) * 13)
    for i in range(len(x)):
        for j in range(13):
            out[i * 13 + j] = x[i] * j
    return out


def extremes(x, k):
    best, place, least, count, has_zero = -np.inf, -1, k[0], 0, False
    for i in range(len(x)):
        if k[i] != 2 and np.rint(x[i] / 9) > best:  # so that the two zeros tie
            best, place = np.rint(x[i] / 9), i
        least = min(least, k[i] - i % 5)
        if x[i] > 0:
            count += k[i]
        if k[i] == 0:
            has_zero = True
    return best, np.signbit(best), place, least, count, has_zero


def nested_maximum(x, k):
    change = 0.0
    for i in range(len(x)):
        for j in range(i):
            change = max(change, abs(x[i] - x[j]))
    return change


def ordered_sum(x, k):
    total = 0.0
    for i in range(len(x)):
        if k[i] != 1:
            total -= x[i] * 10.0 ** (i % 17) / 3
    return total


def tally(x, k):
    counts = np.zeros(9, np.int64)
    for i in range(len(x)):
        counts[k[i] - 2] += i
    return counts


def shifted(x, k):
    for i in range(len(x) - 20):
        x[i + 17] = x[i] + 1


def mirrored(x, k):
    for i in range(len(x)):
        x[i] += x[len(x) - 1 - i]


def twice_round(x, k):
    for i in range(-len(x), len(x)):
        x[i] = x[i] * 2 + i


def float_bins(x, k):
    bins = np.zeros(9)
    for i in range(len(x)):
        bins[k[i]] += x[i]
    return bins


def ranked(x, k):
    counts, out = np.zeros(9, np.int64), np.zeros_like(k)
    for i in range(len(x)):
        counts[k[i]] += 1
        out[i] = counts[k[i]]
    return out


def running_maximum(x, k):
    best = -np.inf
    for i in range(len(x)):
        best = max(best, x[i])
        x[i] = best


def last_of_equals(x, k):
    best, place = k[0], 0
    for i in range(len(x)):
        if k[i] >= best:
            best, place = k[i], i
    return place


def second_best(x, k):
    best = second = -np.inf
    for v in x:
        if v > best:
            best, second = v, best
    return second


def two_terms(x, k):
    total = 0.0
    for i in range(len(x)):
        total = total + x[i] * 1e9 + k[i] / 3
    return total


def cancelling(x, k):
    out = np.zeros_like(x)
    for i in range(len(x)):
        j = i + k[0]
        if j - i > 0:
            out[i] = x[j - i]
    return out


def read_again(x, k):
    best = x[0]
    for i in range(len(x)):
        old = x[i]
        if k[i] > 3:
            x[i] = -old
        new = x[i]
        if old > best:
            best = new
    return best


INDEPENDENT = diverging, wrapping, small_arrays, halves, flat_rows, extremes, nested_maximum, ordered_sum, tally
DEPENDENT = shifted, mirrored, twice_round, float_bins, ranked, running_maximum, last_of_equals, second_best, two_terms


def arguments(size):
    return normal(size, seed=size), np.random.default_rng(size).integers(0, 9, size)


def spreads(function, args, device="cpu"):
    kernels = [each.kernel for each in oracle.launches_of(function, args, device)]
    loops = [x for each in kernels if isinstance(each, RoutineKernel) for x in instructions(each.body)]
    assert loops
    return {each.spread for each in loops if isinstance(each, For)} - {None}


def check_bits(function, device, sizes):
    compiled = strict(function, device)
    for size in sizes:
        ours, theirs = arguments(size), arguments(size)
        assert_same((compiled(*ours), ours), (in_numpy(function, *theirs), theirs), exact=True)


@pytest.mark.parametrize("function", [*INDEPENDENT, cancelling])
@spreading()
def test_independent_iterations_run_at_once(function):
    check_bits(function, "cpu", (150, 67, 33))
    wanted = {THREADS} if host_target().threads > 1 else set()
    assert spreads(function, arguments(150)) >= wanted | (set() if function is tally else {LANES})


@pytest.mark.parametrize("function", [*DEPENDENT, read_again])
@spreading()
def test_dependent_iterations_run_in_order(function):
    check_bits(function, "cpu", [150])
    (kernel,) = [
        x.kernel for x in oracle.launches_of(function, arguments(150), "cpu") if type(x.kernel) is RoutineKernel
    ]
    assert any(isinstance(x, For) and not x.spread and x.variable.extent >= 130 for x in kernel.body)


@pytest.mark.parametrize("function", [diverging, small_arrays, flat_rows, extremes, ordered_sum, mirrored])
@spreading()
def test_on_the_gpu(function, cuda):
    check_bits(function, cuda, [110])
    assert spreads(function, arguments(110), cuda) == (set() if function is mirrored else {THREADS})


def relaxed(u):
    for _ in range(12):
        new, change = u.copy(), 0.0
        for i in range(1, len(u) - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
                change = max(change, abs(new[i, j] - u[i, j]))
        u = new
    return u, change


def test_a_sweep_in_a_time_loop_is_one_parallel_kernel_on_the_gpu(cuda):
    u = normal(20, 19)
    assert_same(strict(relaxed, cuda)(u), relaxed(u), exact=True)
    kernels = [x.kernel for x in oracle.launches_of(relaxed, [u], cuda) if isinstance(x.kernel, RoutineKernel)]
    assert [kernel.last_spread.variable.extent for kernel in kernels if kernel.last_spread] == [18 * 17]


@spreading()
def test_a_bad_index_in_any_part_raises_after_the_stores_before_it(device):
    def gathered(x, k, out):
        for i in range(len(x)):
            if x[i] > -1:
                out[i] = x[k[i]]

    compiled = strict(gathered, device)
    for place in 0, 77, 99:
        x, k = arguments(100)
        x[place], k[place] = 1, 100
        x[50], k[50] = -2, 1000  # which is never used
        ours, theirs = (copy.deepcopy((x, k, np.zeros(100))) for _ in range(2))
        for function, args in (compiled, ours), (gathered, theirs):
            with pytest.raises(IndexError, match="index 100 is out of bounds"):
                function(*args)
        assert_same(ours, theirs, exact=True)


def test_independence_has_hard_guards_even_if_a_heuristic_asks():
    count, far = named("n0"), named("n1")
    with assuming({"n0": 50, "n1": 70}) as assumptions:
        array, i = Buffer(ArrayType((1000,), INT64), Role.INPUT, (1,)), Variable(count)
        loop = For(i, number(count), (Assign(Load(array, (Index.of(i),)), Load(array, (Index(far),))),))
        assert choice(Independence((loop,)).of)(loop) is not None
    assert assumptions.hard_guards == assumptions.guards != ()


def test_short_loops_stay_on_one_thread_and_long_ones_do_not():
    assert THREADS not in spreads(wrapping, arguments(100))
    assert (THREADS in spreads(wrapping, arguments(100_000))) == (host_target().threads > 1)


def test_a_loop_that_only_updates_empty_slices():
    def function(x):
        for _ in range(len(x)):
            x[11:13] += x[12:14]
        return x * 2

    compiled = strict(function, "cpu")
    for size in 14, 4:
        assert_same(compiled(normal(size)), function(normal(size)))


def test_a_failed_check_leaves_no_result_unwritten(cuda):
    def last_of(x, k):
        for i in range(len(k)):
            last = x[k[i]]
        return last

    compiled = strict(last_of, cuda)
    assert compiled(np.arange(3.0), np.full(20, 2)) == 2
    with pytest.raises(IndexError):
        compiled(np.arange(3.0), np.full(20, 3))
