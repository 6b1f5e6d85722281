"""Chains of products on the CPU: attention, hidden layers, logits, and their gradients."""

import ctypes
import mmap
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.codegen.cuda.test_chains import attention, causal, gradients, softmax
from tests.oracle import check_kernels
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict, unrolling
from tracejit import nn, pipeline
from tracejit.codegen.cpu.machine import host_target
from tracejit.passes.kernels.chain_limits import CpuLimits


@pytest.fixture(autouse=True)
def small_chains(monkeypatch):
    monkeypatch.setattr(CpuLimits, "is_worth_chaining", lambda _, product, __: product.outgrows(product.depth, 0))
    monkeypatch.setattr(CpuLimits, "is_worth_recomputing", lambda *_: True)
    monkeypatch.setattr(CpuLimits, "worth_skipping", 1)


def floats(*shapes, dtype=np.float32):
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def heads(count=2, queries=130, keys=150, width=16, features=16, dtype=np.float32):
    return floats((count, queries, width), (count, keys, width), (count, keys, features), dtype=dtype)


def nests(compiled, *args):
    """For each chain, how many loop nests share its sweep."""
    return [count for kernel in compiled.explain(*args).kernels if (count := kernel.listing.count("chain over"))]


def check_gradients(function, *args, looseness=4):
    """The gradients are those of the graph as it was traced, in float64. Return them, and their function."""
    with interpreting():
        expected = strict(partial(gradients, function))(*[x.astype(float) for x in args])
    compiled = strict(partial(gradients, function))
    assert_same(found := compiled(*args), tuple(x.astype(args[0].dtype) for x in expected), looseness=looseness)
    return found, compiled


def on_host(**changes):
    return mock.patch.object(pipeline, "host_target", lambda: replace(host_target(), **changes))


@pytest.mark.parametrize(("dtype", "looseness"), [(np.float64, 2), (np.float32, 2), (bfloat16, 8), (np.float16, 2)])
def test_attention_is_one_kernel(dtype, looseness):
    compiled, args = strict(attention), heads(queries=301, keys=149, width=12, features=7, dtype=dtype)
    check(attention, *args, compiled=compiled, looseness=looseness)
    assert len(compiled.explain(*args).kernels) == 1


def test_infinities_and_nan_are_where_numpy_has_them():
    compiled = strict(causal)
    assert "check range" in compiled.explain(*heads()).kernels[0].operations
    changes = [(0, (0, 0), 1), (0, (70, 3), np.nan), (1, (0, 2), np.inf), (1, (149, 0), np.nan)]
    changes += [(2, (140, 1), np.nan), (2, (100, 5), np.inf), (2, (0, 5), -np.inf)]
    for number, place, value in changes:
        args = heads()
        args[number][(0, *place)] = value
        check(causal, *args, compiled=compiled, looseness=2)


def test_attention_over_the_whole_range_of_floats():
    q, k, v = heads(1, 128, 128, dtype=np.float64)
    cases = [(q * 1e-38, k * 5e37, v * 1e-37), (q, k, np.abs(v).clip(0, 1) * 3e38)]
    for gap, value in (88, 3e38), (88, np.inf), (120, np.inf):  # the first weight is subnormal, or else zero
        keys, values = np.zeros_like(k), np.ones_like(v)
        keys[0, :127, 0], keys[0, 0, 0], values[0, 0] = -gap / 2, -gap, value
        cases.append((np.full_like(q, 4), keys, values))
    compiled = strict(attention)
    for case in cases:
        check(attention, *[x.astype(np.float32) for x in case], compiled=compiled, looseness=6)


def test_a_row_that_is_swept_again_leaves_the_others_their_bits():
    q, k, v = heads(1)
    v[0, :2, 0], k[0, :, 0], k[0, :2], q[0, :, 0] = 3e38, 0, np.eye(16)[0] * 50, -9
    compiled = strict(attention)
    before = compiled(q, k, v)
    q[0, 0, 0] = 9  # only this row sees the huge values
    after = check(attention, q, k, v, compiled=compiled, looseness=4)
    assert after[0, 0, 0] > 1e38 and np.array_equal(before[0, 1:], after[0, 1:])


def test_grouped_queries_with_a_soft_cap_a_bias_and_padding():
    def function(q, k, v, bias, lengths):
        scores = 5 * np.tanh(np.einsum("bihd,bjhd->bhij", q, np.repeat(k, 2, axis=2)) / np.sqrt(16)) + bias
        scores = np.where(np.arange(k.shape[1]) < lengths[:, None, None, None], scores, -np.inf)
        return softmax(scores) @ np.repeat(v, 2, axis=2).swapaxes(1, 2)

    args = *floats((2, 40, 4, 16), (2, 72, 2, 16), (2, 72, 2, 16), (4, 40, 72)), np.array([50, 0])
    compiled = strict(function)
    result = check(function, *args, compiled=compiled, looseness=1e9)  # float64, from scores of float32
    assert np.isnan(result[1]).all() and len(compiled.explain(*args).kernels) == 1


def windowed(q, k, v):
    distance = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    return softmax(np.where((distance >= 0) & (distance < 70), q @ k.mT / 4, -1e30)) @ v


def shared_keys(q, k, v):
    return causal(q.reshape(2, -1, *q.shape[1:]), k[:2, None], v[:2, None])


@pytest.mark.parametrize("function", [windowed, shared_keys])
def test_the_gradient_takes_one_sweep_or_two_with_the_same_bits(function):
    args = heads(4, 330, 330, width=20, features=20)
    with on_host(threads=1):
        joined, compiled = check_gradients(function, *args)
        assert nests(compiled, *args) == [1, 2]
    with mock.patch("tracejit.passes.kernels.chain_pairs._keeps_threads_busy", return_value=False):
        assert_same((compiled := strict(partial(gradients, function)))(*args), joined, exact=True)
        assert nests(compiled, *args) == [1, 1, 1]


def test_a_gradient_is_nan_wherever_an_unskipped_tile_would_make_it():
    args = heads()
    args[2][0, 140, 1] = np.nan
    check_gradients(causal, *args)


def test_sizes_that_change_give_the_bits_of_constant_ones():
    def function(q, k, v):
        return causal(q, k, v), gradients(causal, q, k, v)

    generic = strict(function)
    with interpreting():
        generic(*heads(6, 140, 140))
    for count, length in (8, 200), (7, 257), (12, 192):
        found = generic(*(args := heads(count, length, length)))
    assert generic.cache_info().misses == 2 and nests(generic, *args)
    assert_same(found, strict(function)(*args), exact=True)


def test_narrow_registers():
    if not host_target().is_x86:
        pytest.skip("needs an x86 processor")
    with on_host(processor="x86-64", features="", threads=1):
        check_gradients(causal, *heads(dtype=np.float64))


def test_a_gated_hidden_layer_that_is_deeper_than_a_block():
    def function(x, gate, up, down):
        return x + (np.tanh(x @ gate / 12) * (x @ up)) @ down / 99

    args = floats((2, 301, 140), (140, 290), (140, 290), (290, 140))
    assert nests(check_gradients(function, *args)[1], *args)[0] == 1
    assert len(strict(function).explain(*args).kernels) == 1


def by_index(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels])


def along_axis(logits, labels):
    top = logits.max(-1, keepdims=True)
    total = top + np.log(np.exp(logits - top).sum(-1, keepdims=True))
    return np.take_along_axis(total - logits, labels[:, None], -1)[:, 0]


def on_diagonal(logits, labels):
    return -np.diag(nn.log_softmax(logits, 0)) - np.diag(nn.log_softmax(logits, 1))


@pytest.mark.parametrize("loss", [by_index, along_axis, on_diagonal, nn.softmax_cross_entropy])
def test_logits_are_never_stored(loss):
    labels, args = np.random.default_rng(0).integers(0, 300, 300), floats((300, 9), (9, 300))
    _, compiled = check_gradients(lambda x, w: loss(x @ w, labels), *args)
    assert "[300,300]" not in str(compiled.explain(*args)).partition("Not fused")[0]


def test_a_picked_logit_has_the_bits_of_its_rows_maximum():
    def margins(x, w, labels):
        logits = x @ w
        return logits.max(1) - logits[np.arange(len(x)), labels]

    x, w = floats((100, 33), (33, 300))
    compiled, labels = strict(margins), (x @ w).argmax(1) - 300
    assert not compiled(x, w, labels).any() and nests(compiled, x, w, labels) == [1]
    with pytest.raises(IndexError):
        compiled(x, w, labels + 600)


def test_a_pairwise_kernel_and_its_nearest_neighbours():
    def function(a, b, weights):
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        return np.exp(-squares / 8) @ weights, squares.argmin(1), (squares < 4).any(0), squares.mean()

    check(function, *floats((210, 3), (190, 3), (190,), dtype=np.float64), looseness=4)


def test_a_long_sum_stays_accurate():
    a, b = np.ones((1024, 2), np.float32), np.full((2, 100_000), 0.05, np.float32)
    found = strict(lambda a, b: np.abs(a @ b).sum(1))(a, b)
    assert_same(found, np.full(1024, in_numpy(np.sum, np.full(100_000, 0.1, np.float32))))


def test_the_printed_source_of_a_joined_pair_agrees():
    with on_host(threads=1):
        assert check_kernels(partial(gradients, attention), *heads(2, 33, 34, dtype=np.float64)) == 3


@pytest.mark.parametrize("shapes", [[(1, 4), (50, 4), (50, 3)], [(), (), (50, 3)], [(40, 1), (50, 4), (50, 1)]])
def test_arguments_that_are_broadcast(shapes):
    args = [np.broadcast_to(x, shape) for x, shape in zip(floats(*shapes), [(40, 4), (50, 4), (50, 3)])]
    check(attention, *args, looseness=2)


def test_an_operand_made_by_many_stencils_is_planned_quickly():
    def function(q, k, v):
        for _ in range(24):
            q = (np.roll(q, 1, 1) + np.roll(q, -1, 1) + q) / 3
        return attention(q, k, v)

    with unrolling():
        assert nests(strict(function), *heads()) == [1]


def test_heads_are_stored_as_the_product_that_merges_them_reads_them():
    def project(q, k, v):
        return attention(q, k, v).swapaxes(0, 1).reshape(130, 72) @ v.reshape(72, 150)

    arguments = heads(count=3, features=24)
    check(project, *arguments, looseness=2)
    kernels = strict(project).explain(*arguments).kernels
    assert "chain" in kernels[0].listing and "// 24" not in kernels[-1].listing


def test_heads_that_are_merged_into_a_result_need_no_copy():
    def merged(q, k, v):
        return attention(q, k, v).swapaxes(0, 1).reshape(q.shape[1], -1)

    compiled = strict(merged)
    for args in heads(count=3), heads(count=2, queries=67), heads(count=4, queries=140):
        check(merged, *args, compiled=compiled, looseness=2)
        assert len(compiled.explain(*args).kernels) == 1


def test_a_large_causal_mask_is_not_computed_while_its_gradient_is_traced():
    args = heads(count=1, queries=4096, keys=4096)
    tracemalloc.start()
    try:
        strict(partial(gradients, causal)).explain(*args)
        assert tracemalloc.get_traced_memory()[1] < 2 * 4096**2
    finally:
        tracemalloc.stop()


def test_spare_lanes_read_nothing_beyond_the_rows():
    def scale(a, b, table):
        table[:, 0] = 1 / np.exp(a @ b / 9 + table[:, :1]).sum(1)

    def look_up(a, b, table):
        return b[0, (a @ b + table[:, :1] > 0).astype(int)].sum(1)

    def look_up_by_row(a, b, table):
        return np.take_along_axis(table, (a @ b > 0).astype(int), 1).sum(1)

    page, (a, b) = mmap.PAGESIZE, floats((33, 3), (3, 50))
    memory = np.frombuffer(mmap.mmap(-1, 34 * page), np.float32).reshape(34, -1)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[33].ctypes.data), ctypes.c_size_t(page), 0) == 0
    for function in scale, look_up, look_up_by_row:
        check(function, a, b, memory[:33, :2], looseness=2)


def test_a_mask_that_divides_indices_is_exact():
    def function(q, k, v):
        distance = np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
        return softmax(np.where(distance / 49 >= 1, q @ k.mT, -9)) @ v  # 49 * (1 / 49) is less than 1

    check(function, *heads(), looseness=8)


def test_a_picked_quotient_has_the_bits_of_its_rows_maximum():
    def margins(x, w, labels):
        chances = softmax(logits := x @ w / 7)
        return [each.max(1) - each[np.arange(len(x)), labels] for each in (logits, chances)]

    x, w = floats((100, 9), (9, 300))
    assert not np.any(strict(margins)(x, w, (x @ w).argmax(1)))


def test_a_scale_made_from_a_symbolic_size_gives_the_bits_of_a_constant_one():
    def function(q, k, v):
        weights = softmax(scores := q @ k.mT / q.shape[-1] ** 0.5)
        return weights @ k, (weights * scores).sum(-1)

    generic = strict(function)
    with interpreting():
        generic(*heads(width=10))
    assert_same(generic(*(args := heads(width=14))), strict(function)(*args), exact=True)


def test_a_divisor_whose_reciprocal_is_out_of_range():
    def function(a, b, divisor):
        return np.exp(-np.abs(a @ b / divisor)).sum(1)

    compiled, (a, b) = strict(function), floats((40, 2), (2, 50))
    for scale, divisor in (1, 0), (1, np.inf), (1, np.nan), (1e37, 3e38), (1e-39, -1e-39):
        check(function, a.round() * np.float32(scale), b.round(), np.float32(divisor), compiled=compiled, looseness=2)
