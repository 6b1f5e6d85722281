"""Seeded geometries of convolution and pooling against the float64 references. GEOMETRIES sets how many."""

import os
import random

import numpy as np
import pytest

from tests import references
from tests.support import assert_same, interpreting, normal, strict
from tracejit import nn, vjp

COUNT = int(os.environ.get("GEOMETRIES", 32))
OPERATORS = ["conv", "conv_transpose", "max_pool", "avg_pool"]


def geometry(seed):
    """The operator's name, its arrays and its options."""
    rng, name = random.Random(seed), OPERATORS[seed % len(OPERATORS)]
    sizes = [rng.randint(1, 3) for _ in range(rng.choice([1, 2, 2, 3]))]
    strides = [rng.randint(1, 3) for _ in sizes]
    pairs = [(rng.randrange(size), rng.randrange(size)) for size in sizes]
    options = {"stride": strides, "padding": rng.choice(["same", "valid", pairs, [before for before, _ in pairs]])}
    groups, inputs, outputs = rng.choice([1, 1, 2, 5]), rng.choice([1, 3, 9]), rng.choice([1, 4, 17])
    x = normal(rng.randint(1, 3), groups * inputs, *[rng.randint(5, 10 - len(sizes)) for _ in sizes])
    if name.endswith("pool"):
        options |= {"size": sizes, "ceil_mode": rng.random() < 0.5}
        return name, [x], options | ({"count_padding": rng.random() < 0.5} if name == "avg_pool" else {})
    options |= {"groups": groups, "dilation": [rng.randint(1, 2) for _ in sizes]}
    if name == "conv":
        return name, [x, normal(groups * outputs, inputs, *sizes), normal(groups * outputs)], options
    arrays = [x, normal(groups * inputs, outputs, *sizes), normal(groups * outputs)]
    if options["padding"] != "same" and rng.random() < 0.7:
        natural = references.conv_transpose(*arrays, **options).shape[2:]
        options["output_size"] = [max(1, n + rng.randint(1 - step, step - 1)) for n, step in zip(natural, strides)]
    return name, arrays, options


def test_the_interpreter():
    for seed in range(160):
        name, arrays, options = geometry(seed)
        with interpreting():
            actual = getattr(nn, name)(*arrays, **options)
        assert_same(actual, getattr(references, name)(*arrays, **options))


@pytest.mark.parametrize("seed", range(1000, 1000 + COUNT))
def test_values_and_gradients(seed, device):
    name, arrays, options = geometry(seed)
    narrow = [array.astype(np.float32) for array in arrays]
    arrays = [array.astype(float) for array in narrow]

    def reference(*arrays):
        return getattr(references, name)(*arrays, **options)

    def both_ways(arrays, cotangent):
        y, pullback = vjp(lambda *arrays: getattr(nn, name)(*arrays, **options), *arrays)
        return y, pullback(cotangent)

    expected = reference(*arrays)
    cotangent = normal(*expected.shape, dtype=np.float32, seed=1)
    y, gradients = strict(both_ways, device)(narrow, cotangent)
    assert_same(y, expected.astype(np.float32))
    for position, gradient in enumerate(gradients):
        step = 1e-7 * normal(*gradient.shape, seed=2)
        change = reference(*[array + step if n == position else array for n, array in enumerate(arrays)]) - expected
        assert np.vdot(gradient, step) == pytest.approx(
            np.vdot(change, cotangent), abs=1e-12 * float(np.linalg.norm(gradient))
        )
