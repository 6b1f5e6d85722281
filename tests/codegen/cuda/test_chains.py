"""Chains of products on the GPU: attention, its gradient, and their relatives."""

import math
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests.codegen.cuda.test_products import use_engine
from tests.oracle import check_kernels
from tests.support import assert_same, check, in_numpy, normal, strict
from tracejit import nn
from tracejit.codegen.cuda import chain
from tracejit.passes.kernels.chain_limits import CudaLimits


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(q, k, v):
    return softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v


def causal(q, k, v):
    return softmax(np.where(np.tri(q.shape[-2], k.shape[-2], dtype=bool), q @ k.mT / 4, -np.inf)) @ v


def operands(dtype, queries=130, keys=150, width=16, features=16):
    shapes = (queries, width), (keys, width), (keys, features)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def gradients(function, *args):
    result, pullback = tracejit.vjp(function, *args)
    return pullback(result)


@pytest.mark.parametrize(
    ("dtype", "precision", "looseness"),
    [(np.float64, "default", 1), (np.float32, "highest", 1), (bfloat16, "default", 8), (np.float16, "default", 1)],
)
def test_attention_is_one_kernel(cuda, monkeypatch, dtype, precision, looseness):
    monkeypatch.setattr(CudaLimits, "least_bytes_for_direct_sums", 0)
    compiled = tracejit.compile(attention, device=cuda, strict=True, precision=precision)
    args = operands(dtype, keys=149, width=12, features=7)
    check(attention, *args, compiled=compiled, looseness=looseness)
    assert len(compiled.explain(*args).kernels) == 1


def test_infinities_and_nan_are_where_numpy_has_them(cuda, monkeypatch):
    monkeypatch.setattr(CudaLimits, "worth_skipping", 1)
    compiled = strict(causal, cuda)
    assert "check range" in compiled.explain(*operands(np.float32)).kernels[0].operations
    changes = [(0, (0, 0), 1), (0, (70, 3), np.nan), (1, (0, 2), np.inf), (1, (149, 0), np.nan)]
    changes += [(2, (140, 1), np.nan), (2, (100, 5), np.inf), (2, (0, 5), -np.inf)]
    for number, place, value in changes:
        args = operands(np.float32)
        args[number][place] = value
        check(causal, *args, compiled=compiled, looseness=2)


def rounded(q, k, v):
    return softmax(q @ k.mT / 4).astype(v.dtype) @ v


@pytest.mark.parametrize(
    ("function", "dtype", "tolerance"),
    [(attention, np.float32, 1e-5), (attention, bfloat16, 3e-5), (rounded, bfloat16, 1e-2)],
)
def test_attention_over_the_whole_range_of_floats(cuda, function, dtype, tolerance):
    q, k, v = operands(np.float64, queries=128, keys=128)
    cases = [(q * 1e-38, k * 5e37, v * 1e-37), (q, k, np.abs(v).clip(0, 1) * 3e38)]
    for gap, value in (88, 3e38), (88, np.inf), (120, np.inf):  # the first weight is subnormal, or else zero
        keys, values = np.zeros_like(k), np.ones_like(v)
        keys[:127, 0], keys[0, 0], values[0] = -gap / 2, -gap, value
        cases.append((np.full_like(q, 4), keys, values))
    compiled = strict(function, cuda)
    for case in cases:
        args = [x.astype(dtype) for x in case]
        expected = in_numpy(function, *args)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(compiled(*args), expected, rtol=tolerance, atol=tolerance * largest)


def test_exponentials_that_are_no_weights_are_accurate(cuda):
    def function(a, b):
        scores = a @ b.T
        return np.exp(scores - scores.max(1, keepdims=True)).min(1)

    a, b = (np.round(2 * x).astype(bfloat16) for x in operands(np.float64)[:2])
    expected = in_numpy(function, a.astype(float), b.astype(float)).astype(np.float32)
    assert 0 < expected[expected > 0].min() < 1e-38
    np.testing.assert_array_max_ulp(strict(function, cuda)(a, b), expected, maxulp=4)


def test_a_sum_that_is_found_from_a_product_of_huge_values(cuda, monkeypatch):
    monkeypatch.setattr(chain, "_LONG_SWEEP", 0)

    def function(q, k, v, a):
        weights = softmax(q @ k.T)
        return weights @ v, (weights * (a @ v.T)).sum(1)

    q, k, v = operands(np.float64)
    args = [x.astype(bfloat16) for x in (q / 8, k, np.abs(v).clip(0, 1) * 3e38, q / 64)]
    check(function, *args, device=cuda, looseness=16)


def test_a_mask_of_indices_within_an_operand(cuda):
    def function(a, b):
        is_kept = np.arange(150) < 100
        return np.where(is_kept, a @ np.where(is_kept[:, None], b, 0).T, -np.inf).max(1)

    check(function, *operands(np.float16)[:2], device=cuda)


def test_masked_tiles_are_skipped(cuda, emulator, monkeypatch):
    if emulator is None:
        pytest.skip("only the emulator counts")
    monkeypatch.setattr(CudaLimits, "worth_skipping", 1)
    compiled, sectors = strict(causal, cuda), []
    for last in (0, np.nan):
        q, k, v = operands(np.float32)
        v[-1] = last
        emulator.memory.sectors.clear()
        compiled(q, k, v)
        sectors.append(emulator.memory.sectors["load"])
    assert sectors[0] < 0.85 * sectors[1]


def test_grouped_queries_with_a_soft_cap_a_bias_and_padding(cuda):
    def function(q, k, v, bias, lengths):
        scores = 5 * np.tanh(np.einsum("bihd,bjhd->bhij", q, np.repeat(k, 2, axis=2)) / 5) + bias
        scores = np.where(np.arange(k.shape[1]) < lengths[:, None, None, None], scores, -np.inf)
        weights = softmax(scores).astype(v.dtype)
        return (weights @ np.repeat(v, 2, axis=2).swapaxes(1, 2)).astype(v.dtype)

    q, k, v = normal(2, 40, 4, 16), normal(2, 72, 2, 16), normal(2, 72, 2, 16, seed=1)
    args = q.astype(np.float32), k.astype(np.float32), v.astype(bfloat16), normal(4, 40, 72, dtype=np.float32)
    result = check(function, *args, np.array([50, 0]), device=cuda)
    assert np.isnan(result[1]).all() and len(strict(function, cuda).explain(*args, np.array([50, 0])).kernels) == 1


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_the_gradient_of_attention(cuda, monkeypatch, engine):
    use_engine(monkeypatch, engine)
    monkeypatch.setattr(CudaLimits, "worth_skipping", 1)
    function, args = partial(gradients, partial(nn.attention, causal=True)), operands(bfloat16, queries=128, keys=192)
    expected = strict(function, "cpu")(*[x.astype(np.float64) for x in args])
    assert_same(strict(function, cuda)(*args), tuple(x.astype(bfloat16) for x in expected))


def test_a_maximum_is_found_again_in_a_transposed_tile(cuda):
    """Its gradient compares recomputed scores with it, so every kernel must give them the same bits."""
    function = tracejit.grad(lambda a, b: (a @ b.T / 3).max(1).sum(), (0, 1))
    a, b, _ = operands(np.float32)
    assert_same(strict(function, cuda)(a, b), strict(function, "cpu")(a, b))


def test_a_quotient_is_rounded_alike_beside_another_product(cuda):
    def function(a, b, c, d):
        scores = a @ b.T / 3
        top = scores.max(1, keepdims=True)
        return np.exp(scores - top).sum(1), ((scores == top) * (c @ d.T)).sum(0)

    a, b, d = operands(bfloat16)
    check(function, a, b, a[::-1], d, device=cuda, looseness=4)


def test_nearest_neighbours(cuda):
    def nearest(a, b):
        return ((b * b).sum(1) - 2 * a @ b.T).argmin(1)

    check(nearest, *operands(np.float32)[:2], device=cuda)


def test_a_picked_logit_has_the_bits_of_its_rows_maximum(cuda):
    def margins(a, b, labels):
        logits = a @ b.T
        return logits.max(1) - logits[np.arange(len(a)), labels]

    a, b, _ = operands(np.float32)
    compiled, labels = strict(margins, cuda), (a @ b.T).argmax(1)
    assert not compiled(a, b, labels).any() and "[130,150]" not in str(compiled.explain(a, b, labels))


def test_an_operand_that_is_overwritten_before_the_second_product(cuda):
    def function(q, k, v):
        weights = softmax(q @ k.T)
        k[1:] = 0
        return weights @ v

    check(function, *operands(np.float32), device=cuda, looseness=4)


def test_the_printed_source_agrees(cuda):
    args = operands(np.float32, queries=512, keys=32, width=2, features=2)
    assert check_kernels(attention, *args, device=cuda) == 1


@pytest.mark.parametrize("mask", [None, np.arange(6) != 2, normal(5, 6)])
def test_nn_attention(mask):
    q, k, v = normal(2, 4, 5, 3), normal(2, 2, 6, 3), normal(2, 1, 6, 7)
    scores = 0.3 * q @ np.repeat(k, 2, axis=1).mT + np.triu(np.full((5, 6), -np.inf), 1)
    if mask is not None:
        scores += in_numpy(np.log, mask.astype(float)) if mask.dtype == bool else mask
    assert_same(np.asarray(nn.attention(q, k, v, mask=mask, causal=True, scale=0.3)), softmax(scores) @ v)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3,), (4, 3), (4, 3)], "heads, length"),
        ([(5, 3), (4, 2), (4, 3)], "width of q"),
        ([(4, 5, 3), (3, 5, 3), (3, 5, 3)], "divide"),
    ],
)
def test_nn_attention_checks_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        nn.attention(*map(np.ones, shapes))
