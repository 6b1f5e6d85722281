"""Unrolled Python loops: their results, and that neither the kernels nor the copying grow with the trip count."""

import itertools

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, check, normal, strict, unrolling
from tracejit import pipeline
from tracejit.ir.index import volume
from tracejit.ir.plan import Launch


@pytest.fixture(autouse=True)
def _unrolled():
    with unrolling():
        yield


def diffuse(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])


def eliminate(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def substitute(lower, b):
    y = np.zeros_like(b)
    for i in range(len(b)):
        y[i] = (b[i] - lower[i, :i] @ y[:i]) / lower[i, i]
    return y


def reflect(r):
    y, alpha = np.zeros_like(r), r[0]
    for k in range(1, len(r)):
        alpha = (r[k] + np.dot(r[:k][::-1], y[:k])) / 9
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha
    return y


def attend(queries, keys):
    outputs = []
    for t in range(1, len(queries) + 1):
        scores = keys[:, :t] @ queries[t - 1]
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        outputs.append((weights[:, :, None] * keys[:, :t]).sum(axis=1) / weights.sum(axis=-1, keepdims=True))
    return np.stack(outputs)


def drive(x, steps):
    for step in range(steps):
        x = x * 0.9 + np.sin(0.3 * step + 1)
    return x


def advect(u, steps):
    for _ in range(steps):
        u = u - 0.2 * (np.roll(u, -1, axis=1) - np.roll(u, 2, axis=0))
    return u


def count_prefixes(values, places):
    totals = np.zeros(7)
    for i in range(len(values)):
        np.add.at(totals, places[:i], values[:i] * np.argmax(values[: i + 1]))
    return totals


def update_blocks(a):
    for k in range(0, len(a) - 2, 2):
        a[k + 2 :, k + 2 :] -= 0.01 * a[k + 2 :, k : k + 2] @ a[k : k + 2, k + 2 :]


def sieve(marks):
    for step in range(2, len(marks) // 8):
        marks[step::step] += marks[::-step][: len(marks[step::step])] % 3


def flatten_corners(a):
    return sum((a[:i, :i].T * 2).ravel()[::3].max() for i in range(1, len(a)))


def square_corners(a):
    return sum(np.max(np.tanh(a[:i, :i]).T @ np.tanh(a[:i, :i])) for i in range(1, len(a)))


def count_matches(letters):
    matches = np.zeros(())
    for first, second in itertools.pairwise(letters):
        matches = matches + second if first < second else matches * 0.5 - first
    return matches


def use_corners(a):
    total = 0.0
    for i in range(2, len(a)):
        corner = np.tril(np.tanh(a[:i, :i])) + np.eye(i)
        corner[np.argmax(corner[:, 0]), np.argmin(corner[-1])] = 2
        total += corner[np.argmin(corner[:, 1])].sum() + np.trace(corner) + np.diag(corner[0]).sum()
    return total


def dominant(n):
    return normal(n, n) / n + 2 * np.eye(n)


LOOPS = {
    diffuse: lambda n: (normal(70, 71), n),
    eliminate: lambda n: (dominant(n),),
    substitute: lambda n: (dominant(n), normal(n)),
    reflect: lambda n: (normal(n) / 4,),
    attend: lambda n: (normal(n, 5), normal(3, n, 5)),
    drive: lambda n: (normal(9000), 4 * n),  # fewer would be one kernel
    advect: lambda n: (normal(5, 37), n),
    count_prefixes: lambda n: (normal(n), np.arange(n) * 3 % 7),
    sieve: lambda n: (np.arange(8 * n),),
    flatten_corners: lambda n: (normal(n, n),),
    square_corners: lambda n: (normal(n // 3 + 10, n // 3 + 10),),
    count_matches: lambda n: (np.resize(normal(41), 4 * n),),
    use_corners: lambda n: (normal(n, n),),
    update_blocks: lambda n: (dominant(2 * n),),
}
each_loop = pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)


class Planned(Exception):
    pass


@pytest.fixture
def plan_of(monkeypatch):
    """The plan of a call, with nothing compiled."""
    make_plan = pipeline.make_plan

    def stop(*args):
        raise Planned(make_plan(*args))

    def planned(function, *args):
        with monkeypatch.context() as patch, pytest.raises(Planned) as raised:
            patch.setattr(pipeline, "make_plan", stop)
            strict(function)(*args)
        return raised.value.args[0]

    return planned


@each_loop
def test_a_loop_agrees_with_numpy(function, device):
    check(function, *LOOPS[function](21), device=device, looseness=16)


@each_loop
def test_the_kernels_do_not_grow_with_the_trip_count(function, plan_of):
    short, long = (plan_of(function, *LOOPS[function](trips)) for trips in (41, 161))
    assert len(long.distinct_launches()) <= len(short.distinct_launches()) <= 24
    assert all(isinstance(step, Launch) for step in long.launches)


def test_loops_that_stop_early_are_shared_among_threads():
    check(eliminate, dominant(500), looseness=16)


@pytest.mark.parametrize(
    "store",
    [
        "a[i, 3] += 1",
        "a[i][3] = a[i - 1][4]",
        "a.T[3, i : i + 2] *= 2",
        "a.reshape(-1)[i] = i",
        "a[order[i], 3] -= 1",
        "a[i, :2], a[0, :2] = a[0, :2].copy(), a[i, :2].copy()",
    ],
)
def test_an_update_does_not_copy_its_array(store, plan_of):
    namespace = {"__name__": __name__}
    exec(compile(f"def update(a, order):\n    for i in range(1, 50):\n        {store}", "update.py", "exec"), namespace)
    arguments = normal(64, 64), np.arange(64)[::-1].copy()
    plan = plan_of(namespace["update"], *arguments)
    # A checked index costs a copy on the way in and one on the way out, so that a bad one changes nothing.
    assert sum(volume(launch.kernel.axes) > 16 for launch in plan.launches) <= 2 * ("order" in store)
    check(namespace["update"], *arguments, exact=True)


def test_large_products_that_keep_changing_shape_share_their_kernels(plan_of):
    def shrink(a, steps=20):
        for k in range(steps):
            a[k:, k:] = a[k:, k:] @ a[k:, k:] / 100 + 1

    short, long = (plan_of(shrink, normal(120, 120), steps).launches for steps in (20, 30))
    assert len({launch.kernel for launch in long}) == len({launch.kernel for launch in short}) <= 6 < 20 <= len(short)
    check(shrink, normal(120, 120), looseness=16)


def test_a_fixed_product_beside_a_growing_slice_keeps_its_loops(device):
    weights = tracejit.freeze(normal(16, 32))

    def mixed(x, v):
        total = np.zeros((16, 32))
        for i in range(2, 16):
            total = np.tanh(total[:, :16] @ weights) * v[:i].sum() + x
        return total

    check(mixed, normal(16, 32), normal(16), device=device, looseness=1e4)


def test_the_gradient_of_a_loop_with_growing_slices(device):
    lower, b = np.tril(dominant(20)), normal(20)
    gradient = strict(tracejit.grad(lambda lower, b: substitute(lower, b).sum(), argnums=(0, 1)), device)(lower, b)
    back = np.linalg.solve(lower.T, np.ones(20))
    assert_same(gradient, (-np.tril(np.outer(back, np.linalg.solve(lower, b))), back), looseness=16)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8, bool])
def test_a_periodic_stencil_is_one_kernel(dtype, device):
    def neighbours(x):
        return np.roll(x, 1, axis=0) + np.roll(x, -3, axis=1) * np.roll(x, 20, axis=1)

    for shape in [(3, 2), (4, 7), (3, 45)]:
        x = (normal(*shape) * 3).astype(np.int8).astype(dtype)
        check(neighbours, x, device=device, exact=True)
        assert len(strict(neighbours).explain(x).kernels) == 1


def test_a_shrinking_sum_of_constants_is_not_computed_once_for_all(device):
    def total(x, order):
        found = 0.0
        for i in range(13):
            found += np.dot(x[order[i], i + 1 :], x[1, i:-1])
            x.fill(1.5)
        return found

    check(total, normal(5, 33), np.arange(13) % 5, device=device)


def test_a_loop_over_arguments_updates_each_where_it_lies(plan_of):
    def step(weights, speeds):
        for weight, speed in zip(weights, speeds):
            speed *= 0.9
            speed += weight
            weight -= 0.1 * speed

    arguments = [[normal(50 + n, seed=seed) for n in range(20)] for seed in range(2)]
    assert plan_of(step, *arguments).arena_bytes == 0
    check(step, *arguments, exact=True)
