import itertools
from unittest import mock

import numpy as np
import pytest

from tests.support import assert_same, interpreting, normal, plan_of, strict, unrolling
from tracejit import grad, scan
from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType
from tracejit.ir.ops import residuals
from tracejit.ir.ops.fewest_bytes import is_light, worth_recomputing
from tracejit.ir.regions import graph_of
from tracejit.passes.graph import recompute


def block(w, x):
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    h = (unit * w[2] + 1) @ w[0]
    return x + 0.5 * h * (1 + np.tanh(0.8 * (h + 0.04 * h**3))) @ w[1]


def written_out(weights, x):
    for w in zip(*weights):
        x = block(w, x)
    return (x * x).mean()


def scanned(weights, x):
    return (scan(lambda x, w: (block(w, x), None), x, weights)[0] ** 2).mean()


def arguments(depth, rows, width):
    shapes = (width, 2 * width), (2 * width, width), (width,)
    return tuple(normal(depth, *shape, dtype="f") / width**0.5 for shape in shapes), normal(rows, width, dtype="f")


def at_any_size():
    return mock.patch.multiple(recompute, _WORTH_SAVING=1), mock.patch.multiple(residuals, _LARGE=1)


@unrolling()
@pytest.mark.parametrize(("network", "depth"), [(written_out, 8), (written_out, 16), (scanned, 16)])
def test_a_block_keeps_its_input_and_its_pre_activation(network, depth):
    weights, x = arguments(depth, 1 << 13, 160)
    arrays = plan_of(grad(lambda x, weights: network(weights, x)), x, weights).arena_bytes / x.nbytes
    assert arrays <= 3 * depth + 10


@unrolling()
@pytest.mark.parametrize("network", [written_out, scanned])
def test_recomputed_gradients_are_right_at_changing_sizes(network):
    ours, (planning, tracing) = strict(grad(network)), at_any_size()
    for rows in 20, 27:
        with interpreting():
            expected = grad(network)(*(args := arguments(2, rows, 8)))
        with planning, tracing:
            assert_same(ours(*args), expected, looseness=4)


@unrolling()
def test_a_formula_is_computed_again_after_a_reduction():
    def loss(x):
        y = x
        for _ in range(50):
            y = y * y * 0.25 + x
        return np.log(y.sum())

    x = np.linspace(0, 0.9, 1 << 16)
    assert plan_of(grad(loss), x).arena_bytes < x.nbytes
    with interpreting():
        expected = grad(loss)(x)
    assert_same(strict(grad(loss))(x), expected)


@unrolling()
def test_a_small_network_computes_nothing_twice():
    plan = plan_of(grad(written_out), *arguments(2, 64, 8))
    names = [getattr(e, "name", "") for launch in plan.launches for e in launch.kernel.expressions]
    assert names.count("tanh") == 2


def random_graph(rng):
    def build(*values):
        values = [*values]
        for _ in range(6):
            a, b = (values[n] for n in rng.integers(len(values), size=2))
            dtype = np.dtype(rng.choice(["f2", "f4", "f8"]))
            values.append(ops.cast(a, dtype) if a.dtype != b.dtype or rng.random() < 0.3 else a * b)
        return values

    return graph_of(build, [ArrayType((5,), np.dtype(kind)) for kind in ("f4", "f4", "f8")], Source())


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_keeps_fewer_bytes(seed):
    rng = np.random.default_rng(seed)
    values = [*dict.fromkeys(random_graph(rng).outputs)]
    needed = [value for value in values if rng.random() < 0.5]

    def kept_bytes(again):
        kept = {*needed, *[x for value in again for x in value.operands]} - {*again, values[0]}
        return sum(value.dtype.itemsize for value in kept)

    light = [*filter(is_light, values)]
    choices = [again for count in range(len(light) + 1) for again in itertools.combinations(light, count)]
    best = min(choices, key=kept_bytes)
    ours = worth_recomputing(needed, lambda value: value is values[0])
    assert (kept_bytes(ours), len(ours)) == (kept_bytes(best), len(best))
