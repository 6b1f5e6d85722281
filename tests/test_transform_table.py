"""Every row of the table under `jvp` and `vmap`: all through the interpreter, and a sample compiled."""

import numpy as np
import pytest

from tests.cases import CASES, Data
from tests.support import assert_same, in_numpy, interpreting, normal, strict
from tracejit import jvp, tree, vjp, vmap

SMOOTH = [case for case in CASES if case.smooth]
STEP, EXAMPLES = 1e-6, 3
# Between them these reach the rule of every op, and every way in which a product can share an operand.
COMPILED = {"running", "matmul", "pad reflect", "roll", "gather pairs", "assign at", "overlap", "conv dilated"}


def sample(cases):
    chosen = [case for case in cases if case.name in COMPILED]
    assert len(chosen) == len(COMPILED)
    return chosen


def of_data(function, case):
    """The case as a function of a list of its floating-point arguments, and such a list."""
    arguments = case.arguments()

    def varied(point):
        remaining = iter(point)
        return function(*[next(remaining) if isinstance(a, Data) else x for a, x in zip(case.args, arguments)])

    return varied, [x for a, x in zip(case.args, arguments) if isinstance(a, Data)]


def check_tangents(case, device):
    (function, point), (reference, _) = of_data(case.function, case), of_data(case.reference, case)
    direction = [normal(*x.shape, seed=n) for n, x in enumerate(point)]
    weights = tree.map_leaves(lambda y: normal(*np.shape(y), seed=9), expected := in_numpy(reference, point))

    def both_ways(point, direction, weights):
        return *jvp(function, (point,), (direction,)), vjp(function, point)[1](weights)[0]

    result, tangent, cotangent = strict(both_ways, device)(point, direction, weights)
    assert_same(result, expected, looseness=10)
    assert tree.map_leaves(lambda t: (type(t), t.shape, t.dtype), tangent) == tree.map_leaves(
        lambda y: (type(y), y.shape, y.dtype), result
    )
    ahead, behind = (
        tree.leaves(in_numpy(reference, [np.asarray(x + step * d) for x, d in zip(point, direction)]))
        for step in (STEP, -STEP)
    )
    for actual, a, b in zip(tree.leaves(tangent), ahead, behind, strict=True):
        slope = (a - b) / (2 * STEP) if a.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, slope, rtol=1e-5, atol=1e-7 * (1 + np.abs(a).max(initial=0)))
    forward = sum(np.sum(t * w) for t, w in zip(tree.leaves(tangent), tree.leaves(weights)))
    assert forward == pytest.approx(sum(np.sum(c * d) for c, d in zip(cotangent, direction)), rel=1e-10, abs=1e-12)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_jvp(case):
    with interpreting():
        check_tangents(case, None)


@pytest.mark.parametrize("case", sample(SMOOTH), ids=str)
def test_compiled_jvp(case, device):
    check_tangents(case, device)


def patterns(count):
    """All arguments along the first axis; then each alone along the last, and all but each."""
    alone = [tuple(-1 if n == chosen else None for n in range(count)) for chosen in range(count)]
    others = [tuple(None if n == shared else 0 for n in range(count)) for shared in range(count)]
    return [(0,) * count, *alone, *(others if count > 2 else [])]


def check_mapped(case, device, chosen=slice(None)):
    dtype, rng = np.float64 if "f" in case.kinds else np.int64, np.random.default_rng(0)
    # An array of indices differs between the examples by the order of its entries.
    examples = [
        [a.make(rng, dtype) if isinstance(a, Data) else np.roll(a, n) for n in range(EXAMPLES)] for a in case.args
    ]
    all_axes = patterns(len(examples))[chosen]
    all_arguments = [[x[0] if a is None else np.stack(x, a) for x, a in zip(examples, axes)] for axes in all_axes]

    def mapped(all_arguments):
        return [vmap(case.function, axes)(*arguments) for axes, arguments in zip(all_axes, all_arguments)]

    for axes, actual in zip(all_axes, strict(mapped, device)(all_arguments)):
        results = [
            in_numpy(case.reference, *[x[0 if axis is None else n] for x, axis in zip(examples, axes)])
            for n in range(EXAMPLES)
        ]
        stacks = iter(map(np.stack, zip(*map(tree.leaves, results))))
        assert_same(actual, tree.map_leaves(lambda _: next(stacks), results[0]), exact=case.exact)  # noqa: B023


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap(case):
    with interpreting():
        check_mapped(case, None)


@pytest.mark.parametrize("case", sample(CASES), ids=str)
def test_compiled_vmap(case, device):
    check_mapped(case, device, slice(3 if case.name.startswith("conv") else 1))


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_vmap_commutes_with_differentiation(case):
    """Batching a backward pass reaches ops that no function makes, and the other order transposes batched ones."""
    function, point = of_data(case.function, case)
    rng = np.random.default_rng(1)
    stacks = [np.stack([a.make(rng, np.float64) for _ in range(EXAMPLES)]) for a in case.args if isinstance(a, Data)]

    def gradient(function, point):
        return vjp(lambda x: sum(np.sin(0.3 * y).sum() for y in tree.leaves(function(x))), point)[1](1.0)[0]

    def every_way(stacks):
        shared = [*stacks[:-1], point[-1]] if len(point) > 1 else stacks
        axes = ([0] * (len(point) - 1) + [None if len(point) > 1 else 0],)
        return [
            [gradient(function, [x[n] for x in stacks]) for n in range(EXAMPLES)],
            vmap(lambda x: gradient(function, x))(stacks),
            gradient(vmap(function), stacks),
            vmap(lambda x: gradient(function, x), axes)(shared),
            gradient(vmap(function, axes), shared),
        ]

    with interpreting():
        looped, inside, outside, apart, together = strict(every_way)(stacks)
    assert_same([inside, outside], [[*map(np.stack, zip(*looped))]] * 2, looseness=1000)
    assert_same(together, [*apart[:-1], np.asarray(apart[-1].sum(0))] if len(point) > 1 else apart, looseness=1000)
