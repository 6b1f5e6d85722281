from types import SimpleNamespace

import numpy as np
import pytest

import tracejit
from tests.support import normal, plan_of, unrolling
from tracejit import nn
from tracejit.ir.assumptions import assuming
from tracejit.ir.dtypes import FLOAT64
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType
from tracejit.ir.sizes import symbol, value_of
from tracejit.passes.kernels.memory import plan_arena


@unrolling()
def test_a_chain_needs_two_buffers_however_long():
    def chain(x, w):
        for _ in range(12):
            x = np.tanh(x @ w)
        return x

    assert plan_of(chain, normal(64, 32), normal(32, 32)).arena_bytes == 2 * 64 * 32 * 8


def test_live_buffers_never_overlap():
    def loss(weights, x):
        for w in weights:
            x = nn.max_pool(nn.relu(nn.conv(x, w, padding=1)), 2)
        return x.sum()

    weights = [normal(8, 3, 3, 3), normal(20, 8, 3, 3), normal(5, 20, 3, 3)]
    plan = plan_of(tracejit.grad(loss), weights, normal(2, 3, 16, 16))
    uses = {b: [n for n, launch in enumerate(plan.launches) if b in dict(launch.arguments)] for b in plan.offsets}
    sizes = {buffer: buffer.type.size * buffer.type.dtype.itemsize for buffer in plan.offsets}
    assert plan.arena_bytes < sum(sizes.values())
    for number in range(len(plan.launches)):
        live = sorted((plan.offsets[b], sizes[b]) for b, used in uses.items() if used[0] <= number <= used[-1])
        ends = [start + size for start, size in live]
        assert all(end <= start for end, start in zip(ends, [start for start, _ in live[1:]] + [plan.arena_bytes]))


@pytest.mark.parametrize("rows", [1, symbol(0)])
def test_buffers_that_are_alive_at_the_peak_leave_no_gaps(rows):
    """Each layer keeps a small array, which would otherwise split the gap that its large one has just left."""
    with assuming({"n0": 3}):
        kept = [Buffer(ArrayType((rows, 8), FLOAT64)) for _ in range(6)]
        passing = [Buffer(ArrayType((rows, 64 + 8 * n), FLOAT64)) for n in range(6)]
        steps = [*[[buffer] for pair in zip(passing, kept) for buffer in pair], [*kept, Buffer(passing[-1].type)]]
        _, size = plan_arena([SimpleNamespace(arguments=[(buffer, 0) for buffer in step]) for step in steps])
        assert value_of(size) == value_of(rows) * 8 * (6 * 8 + 104)


def test_buffers_between_convolutions_are_channels_last():
    def network(x, first, second):
        return nn.conv(nn.max_pool(nn.conv(x, first), 2), second)

    plan = plan_of(network, normal(2, 3, 12, 12), normal(16, 3, 3, 3), normal(4, 16, 3, 3))
    assert [buffer.strides[1] for buffer in plan.offsets] == [1, 1]
    assert plan.outputs[0].strides == (36, 9, 3, 1)


def test_frozen_weights_are_packed_once():
    w = tracejit.freeze(normal(64, 32, 3, 3))
    plan = plan_of(lambda x: nn.conv(x, w), normal(1, 32, 9, 9))
    assert (len(plan.setup), len(plan.launches)) == (1, 1)
    assert plan.launches[0].kernel.product.packed
    assert all(buffer.role is Role.CONSTANT for buffer, _ in plan.setup[0].arguments)
