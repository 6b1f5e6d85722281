"""Unrolled loops whose iterations have many different symbolic sizes, or sizes that nest deeply."""

from types import SimpleNamespace

import numpy as np

from tests.support import assert_same, normal, strict
from tracejit.ir.assumptions import assuming
from tracejit.ir.expressions import Buffer
from tracejit.ir.graph import ArrayType
from tracejit.ir.sizes import symbol
from tracejit.passes.kernels.memory import plan_arena
from tracejit.runtime.formulas import Formulas


def shortened(x):
    for _ in range(26):
        x = x[(len(x) // 50 + len(x) // 70) :]
    return x, x * 2


def test_temporaries_of_hundreds_of_sizes_share_a_slot():
    n = symbol(0)
    with assuming({"n0": 9000}) as assumptions:
        buffers = [Buffer(ArrayType((n * (k + 1) // 401 - n * k // 401,), np.dtype("f8"))) for k in range(401)]
        offsets, size = plan_arena([SimpleNamespace(arguments=[(buffer, 0)]) for buffer in buffers])
    place = (formulas := Formulas(["n0"])).place(size)
    assert not assumptions.guards and set(offsets.values()) == {0}
    assert formulas.evaluate(401 * 16 + 1)[place] == 3 * 64


def test_a_length_that_each_iteration_uses_twice():
    compiled = strict(shortened)
    for n in 2000, 2100, 2333:
        assert_same(compiled(x := normal(n)), shortened(x))


def decimated(x):
    for _ in range(26):
        x = np.concatenate([x[::2], x[1::3] + x.max()])
    return x[1:], x[::-1]


def test_lengths_that_nest_are_traced_once():
    compiled = strict(decimated)
    for n in 20000, 21000, 23333:
        assert_same(compiled(x := np.arange(n)), decimated(x))
    assert compiled.cache_info().misses == 2
