"""Derivatives and batches of loops over elements: their values, their traces, and the work of one iteration."""

import itertools
from unittest import mock

import numpy as np
import pytest

import tracejit
from tests.nested_programs import Plain
from tests.support import interpreting, normal, optimized, strict
from tracejit import custom_vjp, grad, jvp, pipeline, vjp, vmap
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED
from tracejit.ir import ops
from tracejit.ir.assumptions import assuming
from tracejit.ir.specialize import specialized
from tracejit.ir.stages import all_symbols


def for_range(c, start, stop, body, state):
    """The loop that `for i in range(start, stop)` stands for. It is counted if its bounds are integers."""

    def advance(pair):
        return pair[0] + 1, body(*pair)

    if isinstance(start, int) and isinstance(stop, int):
        return c.scan(lambda pair, _: (advance(pair), None), (np.int64(start), state), length=stop - start)[0][1]
    return c.while_loop(lambda pair: pair[0] < stop, advance, (np.int64(start), state))[1]


def recurrence(c, x):
    y = np.sin(x) / 2

    def step(i, _):
        def add():
            y[i] += 0.9 * y[i - 1] * x[0]

        def square():
            y[i] += y[i - 1] ** 2 / 9

        c.cond(x[i] > 0, add, square)

    for_range(c, 1, len(x), step, None)
    return np.sin(y).sum()


def table(c, x):
    n = len(x)
    cost = np.zeros((n, n))

    def row(i, _):
        def cell(j, _):
            def from_above():
                cost[i, j] = cost[i - 1, j] + np.tanh(x[i] * x[j])

            def from_left():
                cost.reshape(-1)[i * n + j] = np.sin(cost[i, j - 1]) + (x[i] - x[j]) ** 2

            c.cond(cost[i - 1, j] < cost[i, j - 1] + 0.01 * x[j], from_above, from_left)

        for_range(c, 1, n, cell, None)

    for_range(c, 1, n, row, None)
    return cost[-1].sum()


def particles(c, x):
    force = np.zeros_like(x)

    def particle(i, energy):
        def pair(j, energy):
            gap = x[i] - x[j]

            def near():  # whose slope is infinite for a particle and itself
                force[i] += gap / np.sqrt(gap * gap + 0.1)
                force[j] -= np.sqrt(gap * gap)
                return energy + np.log(gap * gap)

            return c.cond((gap * gap < 0.5) & (i != j), near, lambda: energy)

        return for_range(c, 0, i + 1, pair, energy)

    return for_range(c, 0, len(x), particle, np.float64(0)) + np.sin(force).sum()


def ragged_sweep(c, x):
    """A sweep of Gauss and Seidel's method, whose rows read the array that the outer loop writes."""
    y, n = np.cos(x), len(x)

    def row(i, _):
        count = np.where(x[i] > 1, n, x[i] > 0).astype(np.int64)
        y[i] = np.tanh(for_range(c, 0, count, lambda k, total: total + x[k] * y[(i + 3 * k) % n] / 9, x[i]))

    for_range(c, 0, n, row, None)
    return (y * y).sum()


def while_in_branch_in_while(c, x):
    y = x * x

    def shrink(i, _):
        def halve():
            y[i] = c.while_loop(lambda v: v > 0.3, lambda v: np.sin(v) * 0.6, y[i] + y[i - 1])

        c.cond(x[i] > -0.5, halve, lambda: None)

    for_range(c, 1, (x > -1).sum(), shrink, None)
    return np.sqrt(y + 1).sum()


each_loop = pytest.mark.parametrize("loop", [recurrence, table, particles, ragged_sweep, while_in_branch_in_while])


def slope(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def assert_gradient(gradient, function, x):
    direction = normal(*x.shape, seed=9)
    np.testing.assert_allclose((gradient * direction).sum(), slope(function, x, direction), rtol=1e-5, atol=1e-6)


def real(loop):
    return lambda x: loop(tracejit, x)


def plain(loop):
    return lambda x: loop(Plain, x)


def check_gradients(loop, device):
    gradient = strict(grad(real(loop)), device)
    for x in normal(6), normal(6, seed=1) - 9, normal(6, seed=2) + 1:
        assert_gradient(gradient(x), plain(loop), x)
    assert gradient.cache_info().misses == 1


@each_loop
def test_one_trace_gives_the_gradient_for_any_data(loop):
    check_gradients(loop, "cpu")


def test_a_ragged_nest_on_cuda(cuda):
    check_gradients(ragged_sweep, cuda)


def curvature(function):
    return lambda x: grad(lambda x: np.sin(grad(function)(x)).sum())(x)


TRANSFORMS = {
    "grad": grad,
    "jvp": lambda f: lambda x: jvp(f, (x,), (np.cos(x),)),
    "second order": curvature,
    "vmap of grad": lambda f: lambda x: vmap(grad(f))(np.stack([x, -x])),
    "grad of vmap": lambda f: grad(lambda x: vmap(f)(np.stack([x, -x])).sum()),
}


def traced(function, x):
    """Return the graph of a call."""
    with mock.patch.object(pipeline, "build", side_effect=lambda boundary, *_: pipeline.interpreted(boundary)) as build:
        strict(function)(x)
    return build.call_args.args[0]


def whole_array_work(graph, large, is_in_loop=False):
    """Yield what computes or copies a `large` array in an iteration that has no inner loop of that many."""
    for position, node in enumerate(graph.nodes):
        op, later = node.op, {*graph.outputs, *[x for user in graph.nodes[position + 1 :] for x in user.inputs]}
        is_loop = isinstance(op, ops.Scan)
        for region in op.regions:
            yield from whole_array_work(region, large, is_in_loop or (is_loop and op.length != 2))
        if not is_in_loop:
            continue
        if isinstance(op, ops.Scatter | ops.Update | ops.Scan):
            overwritten = node.inputs[: op.carried if is_loop else 1]
            yield from (f"{op} copies {x}" for x in overwritten if x in later and x.type.size >= large)
        if is_loop:
            yield from (f"{op} stacks {y}" for y in op.body.outputs[op.carried :] if y.type.size >= large)
        elif not isinstance(op, ops.Scatter | ops.Update | ops.Cond | ops.Reshape):
            read = () if isinstance(op, ops.Gather | ops.Slice) else node.inputs
            yield from (f"{op} on {x}" for x in (*read, *node.outputs) if x.type.size >= large)


@pytest.mark.parametrize(
    ("loop", "transform"),
    [
        *[(loop, "grad") for loop in (table, particles, while_in_branch_in_while)],
        *itertools.product((recurrence, ragged_sweep), TRANSFORMS),
    ],
)
def test_an_iteration_does_no_work_on_whole_arrays(loop, transform):
    boundary = traced(TRANSFORMS[transform](real(loop)), normal(9))
    with assuming(all_symbols(boundary)):
        graph = specialized(optimized(boundary).graph)
    assert any(isinstance(node.op, ops.Scan) for node in graph.nodes) and not [*whole_array_work(graph, 9)]


@pytest.mark.parametrize("loop", [recurrence, while_in_branch_in_while])
def test_second_derivatives_and_batches(loop):
    x, direction, function = normal(5, seed=2), normal(5, seed=3), real(loop)
    with interpreting():
        curve = slope(strict(grad(function)), x, direction)
        np.testing.assert_allclose(strict(tracejit.hessian(function))(x) @ direction, curve, rtol=1e-5, atol=1e-6)
        found = strict(grad(lambda x: grad(function)(x) @ direction))(x)
        np.testing.assert_allclose(found, curve, rtol=1e-5, atol=1e-6)
        for example, gradient in zip((x, -x), strict(TRANSFORMS["vmap of grad"](function))(x)):
            assert_gradient(gradient, plain(loop), example)


def test_a_ragged_nest_saves_a_row_for_each_iteration_that_it_makes():
    boundary = traced(grad(real(ragged_sweep)), np.array([-1, 2, -1, 0.5, 0.5, -1, -1.0]))
    assert [*all_symbols(boundary).values()] == [7 + 1 + 1]


def test_python_loops_that_are_rolled():
    def loss(x):
        y, total = x * x, 0.0
        for i in range(1, len(x)):
            while y[i] > 0.5:
                y[i] = 0.6 * y[i] + 0.1 * np.sin(y[i - 1])
            for j in range(i):
                if x[j] > 1.5:
                    break
                total += np.sqrt(y[i] + y[j]) if x[j] > 0 else y[j] ** 2
        return total

    gradient = strict(grad(loss))
    for seed in range(3):
        assert_gradient(gradient(x := normal(FEWEST_ROLLED + 1, seed=seed)), loss, x)
    assert gradient.cache_info().misses == 1


def halved(c, x):
    return c.while_loop(lambda v: np.abs(v).sum() > 1, lambda v: np.sin(v) / 2 + v / 3, x)[0] ** 2


def with_rule(c, x):
    function = custom_vjp(lambda x: halved(c, x))
    function.defvjp(lambda x: (halved(c, x), x), lambda x, g: vjp(real(halved), x)[1](g))
    return function(x)


def pulled_back(xs):
    return vmap(lambda x: vjp(real(halved), x)[1](1.0)[0])(xs)


@pytest.mark.parametrize(
    "gradients",
    [
        vmap(grad(real(halved))),
        pulled_back,
        grad(lambda xs: vmap(real(halved))(xs).sum()),
        lambda xs: tracejit.scan(lambda total, x: (total + x[0], grad(real(halved))(x)), 0.0, xs)[1],
        lambda xs: np.stack([tracejit.cond(x[0] < 99, grad(real(halved)), lambda x: x, x) for x in xs]),
        lambda xs: np.stack([grad(real(with_rule))(x) for x in xs]),
        vmap(grad(real(with_rule))),
    ],
    ids=["vmap", "vjp", "around vmap", "scan", "cond", "rule", "rule in vmap"],
)
def test_a_gradient_within_a_region_has_room_for_its_longest_run(gradients):
    compiled = strict(gradients)
    for scale in [[0.1], [0.1]], [[0.1], [30]], [[900], [2]]:
        xs = np.array([[0.5, 1.0], [-0.3, 0.8]]) * scale
        xs[:, 0] = np.minimum(xs[:, 0], 50)
        for x, gradient in zip(xs, compiled(xs)):
            assert_gradient(gradient, plain(halved), x)
    assert compiled.cache_info().misses == 1


def test_trip_counts_that_depend_on_earlier_gradients():
    def descend(x):
        return tracejit.scan(lambda x, _: (3 * x - grad(real(halved))(x), None), x, length=3)[0]

    x = expected = np.array([0.5, 1.0])
    for _ in range(3):
        expected = 3 * expected - np.array([slope(plain(halved), expected, unit) for unit in np.eye(2)])
    with interpreting():
        np.testing.assert_allclose(strict(descend)(x), expected, rtol=1e-6)


def test_a_batch_of_no_gradients():
    assert strict(vmap(grad(real(halved))))(np.ones((0, 2))).shape == (0, 2)


def test_a_pullback_outlives_its_trace():
    for x in np.array([0.1, 0.2]), np.array([5.0, 9.0]), np.array([50.0, 1.0]):
        assert_gradient(vjp(real(halved), x)[1](1.0)[0], plain(halved), x)
