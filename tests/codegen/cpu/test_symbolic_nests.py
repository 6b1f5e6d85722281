"""Loop nests whose sizes are symbols: they stay within their arrays, are few, and round as specialised ones do."""

import ctypes
import mmap
from collections import Counter

import numpy as np
import pytest

from tests.codegen.cpu.test_targets import TARGETS
from tests.support import assert_same, normal, strict
from tracejit import pipeline, tree
from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.machine import assembly
from tracejit.ir.assumptions import assuming
from tracejit.ir.size_classes import cheapest
from tracejit.ir.sizes import holds, symbol


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rewriting(x):
    x[:, ::-1] = np.roll(x, 3, 1)
    x[:, ::2] += 1
    np.copyto(x, 7, where=x > 1)
    return x


def fenced(array):
    """Return a copy that ends where readable memory does."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


# The lengths lie on both sides of a register, a step, a block, compensation and splitting.
SUMS = {
    "whole": (lambda x: (x.sum(), (x * x).sum(), np.exp(x).sum()), [(9,), (33,), (1024,), (1090,), (4200,), (81920,)]),
    "rows": (softmax, [(9, 2), (11, 13), (12, 33), (9, 150), (3, 5000)]),
    "columns": (lambda x: x.sum(0), [(7, 3), (16, 2050), (17, 40), (70, 70), (1500, 50), (300, 260)]),
    "two loops": (lambda x: x[:, ::-1].sum(), [(9, 20), (40, 130), (3, 1100), (300, 300), (4, 20000)]),
}


@pytest.mark.parametrize(("name", "dtype"), [*[(name, np.float32) for name in SUMS], ("rows", np.float64)])
def test_a_sum_has_the_same_bits_whether_its_sizes_are_symbols_or_not(name, dtype):
    function, shapes = SUMS[name]
    generic = strict(function)
    generic(normal(*[extent + 30 for extent in shapes[0]], dtype=dtype))
    for shape in shapes:
        x = fenced(normal(*shape, dtype=dtype))
        assert_same(results := generic(x), strict(lambda x: function(x))(x), exact=True)
        for got, want in zip(tree.leaves(results), tree.leaves(function(x.astype(float)))):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6 * np.sqrt(x.size) * (name != "rows"))
    assert generic.cache_info().misses == 2


MOVES = {
    "strides": (lambda x: x[:, ::-2] + x[:, ::2] + x[:, ::-3].max(1, keepdims=True), "f4"),
    "padding": (lambda x: np.pad(x > 0, 1), "f8"),
    "transpose": (lambda x: (x.T.copy(), x.T.reshape(-1) + 1), "i2"),
    "lookups": (lambda x: np.cumsum(np.take_along_axis(x, abs(x) % 5, 1), 1), "i4"),
    "stores": (rewriting, "f4"),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_ragged_end_touches_only_its_own_elements(name):
    (function, dtype), generic = MOVES[name], strict(MOVES[name][0])
    for shape in (30, 199), *[(20 + columns % 3, columns) for columns in range(200, 330, 7)], (19, 35), (21, 15):
        x = (normal(*shape) * 4).astype(dtype)
        assert_same(generic(fenced(x)), function(x), exact=True)
    assert generic.cache_info().misses == 2


def test_no_kernel_is_compiled_more_than_three_times(monkeypatch):
    compiles, compile = Counter(), CpuKernel.compile

    def counting(kernel, *args):
        compiles[kernel.listing()] += 1
        return compile(kernel, *args)

    monkeypatch.setattr(CpuKernel, "compile", counting)
    generic = strict(lambda x: softmax(3 * x))
    for length in np.geomspace(10, 200_000, 40).astype(int):
        generic(np.ones((2 + 1000 // length, length), np.float32))
    assert max(compiles.values()) <= 3 and len(compiles) <= 8


def test_masked_ends_assemble_for_other_processors(monkeypatch):
    plans, make_plan = [], pipeline.make_plan
    monkeypatch.setattr(pipeline, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    generic = strict(lambda x: x[::-1] + x)
    generic(normal(40)), generic(normal(50))
    (launch,) = plans[-1].launches
    with assuming({"n0": 50}):
        texts = {name: assembly(CpuKernel(launch, t).lower()[0], t) for name, (t, *_) in TARGETS.items()}
    assert "vmaskmovpd" in texts["avx2"] and "{%k" in texts["avx512"] and "fadd" in texts["neon"]


def test_the_guards_of_a_choice_span_the_sizes_that_make_it():
    def choose(*sizes):
        return cheapest(lambda a, b: [a * b, 40 + 0 * a, 400 / a], sizes, (1, 2, 4, 8, 16))

    points = [(a, b) for a in (2, 3, 7, 8, 99) for b in (2, 5, 16)]
    for a, b in points:
        with assuming({"n0": a, "n1": b}) as assumptions:
            assert choose(symbol(0), symbol(1)) == choose(a, b)
        served = [point for point in points if holds(assumptions.guards, dict(zip(("n0", "n1"), point)))]
        assert {choose(*point) for point in served} == {choose(a, b)}
        assert len(served) > 1
