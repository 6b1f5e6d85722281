"""Products of integers, of bfloat16, and with narrow weights."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tracejit
from tests import oracle
from tests.codegen.cpu.test_generic_products import check_bits
from tests.codegen.cpu.test_targets import X86, assembled
from tests.support import assert_same, check, normal, strict
from tracejit import pipeline
from tracejit.codegen.cpu.machine import host_target
from tracejit.ir.target import CpuTarget
from tracejit.runtime import program


@pytest.fixture(params=["host", "no vnni"])
def any_processor(request, monkeypatch):
    if request.param == "no vnni":
        target = replace(host_target(), features=re.sub(r"\+(\w+vnni)\b", r"-\1", host_target().features))
        monkeypatch.setattr(pipeline, "host_target", lambda: target)


def integers(dtype, *shape):
    """Return random integers, a third of which are the least or the greatest of their dtype."""
    limits, generator = np.iinfo(dtype), np.random.default_rng(shape)
    ends = generator.choice(np.array([limits.min, limits.max], dtype), shape)
    return np.where(generator.random(shape) < 1 / 3, ends, generator.integers(limits.min, limits.max, shape, dtype))


def wide(x):
    return x.astype(np.int32)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (np.int8, np.int8, np.int32),
        (np.uint8, np.uint8, np.int64),
        (np.int8, np.uint8, np.int16),
        (np.int16, np.int16, np.int32),
        (np.int16, np.int16, np.int64),
        (np.uint32, np.int8, np.uint32),
    ],
)
def test_integers_are_exact_and_wrap_as_in_numpy(left, right, result):
    check(lambda a, b: a.astype(result) @ b.astype(result), integers(left, 19, 603), integers(right, 603, 70))


def test_a_sum_of_bytes_may_outgrow_int32():
    a, b = np.full((2, 70_000), 255, np.uint8), np.full((70_000, 3), -128, np.int8)
    assert check(lambda a, b: a.astype(np.int64) @ b.astype(np.int64), a, b).max() < -(2**31)


def test_zero_points_of_rows_and_of_columns(any_processor):
    def matmul(a, b, rows, columns):
        return (wide(a) - wide(rows)) @ (wide(b) - wide(columns))

    a, rows, columns = integers(np.uint8, 2, 13, 37), integers(np.uint8, 13, 1), integers(np.int8, 21)
    check(matmul, a, integers(np.int8, 21, 37).T, rows, columns)
    frozen = tracejit.freeze(integers(np.int8, 37, 21))
    check(lambda a: matmul(a, frozen, rows, columns), a)


def test_what_varies_along_the_depth_is_no_zero_point():
    a, b = integers(np.uint8, 9, 40), integers(np.int8, 40, 20)
    check(lambda a, b, z: (wide(a) - wide(z)) @ wide(b), a, b, integers(np.uint8, 40))


@pytest.mark.parametrize("channels", [1, 6])
def test_a_convolution_pads_after_its_zero_point_is_taken_off(any_processor, channels):
    def convolve(x, w, zero):
        padded = np.pad(wide(x) - wide(zero), [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
        return np.einsum("ncyxij,fcij->nfyx", windows, wide(w) - 3)

    check(
        convolve, integers(np.uint8, 2, channels, 9, 8), integers(np.uint8, 10, channels, 3, 3), np.array(200, np.uint8)
    )


def test_a_quantised_layer_hands_bytes_to_the_next():
    def layers(x, w, zero):
        hidden = np.clip((wide(x) @ wide(w)) >> 9, 0, 255).astype(np.uint8)
        return (wide(hidden) - wide(zero)) @ wide(w)

    arguments = integers(np.uint8, 12, 32), integers(np.int8, 32, 32), np.array(7, np.uint8)
    check(layers, *arguments)
    assert "int32[12,32]" not in str(strict(layers).explain(*arguments).kernels[0])


def exact_product(a, b):
    with np.errstate(all="ignore"):
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)


@pytest.mark.parametrize("rows", [2, 20])
def test_bfloat16_keeps_subnormal_operands_and_sums(rows):
    """The dot instruction would flush them. Small integers times a power of two have exact sums."""
    multiply = strict(np.matmul)
    a, b = np.rint(normal(rows, 301) * 2), np.rint(normal(301, 70) * 2)
    for left, right in [(-131, 100), (100, -131), (-70, -70), (-57, -56), (0, 0)]:
        x, w = (a * 2.0**left).astype(bfloat16), (b * 2.0**right).astype(bfloat16)
        assert_same(multiply(x, w), exact_product(x, w), exact=True)
    x, w = np.zeros_like(x), np.zeros_like(w)
    x[-1, -1], w[-1, -1] = 2.0**-130, np.inf
    assert multiply(x, w)[-1, -1] == np.inf


def test_a_tiny_bfloat16_changes_no_bit_of_another_row():
    multiply, x, w = strict(np.matmul), normal(20, 301, dtype=bfloat16), normal(301, 70, dtype=bfloat16)
    usual = multiply(x, w)
    x[0, ::50] = 2.0**-130
    assert_same(multiply(x, w)[1:], usual[1:], exact=True)


def test_half_a_word_reads_nothing_beyond_the_depth():
    x, w = normal(9, 8, dtype=bfloat16), normal(20, 8, dtype=bfloat16)
    x[:, 7] = w[:, 7] = np.nan
    check(lambda x, w: x[:, :7] @ w[:, :7].T, x, w)


def test_symbolic_sizes_give_the_same_bits():
    shapes = [(20, 30, 40), (37, 601, 90), (2, 3, 5)]
    check_bits(np.matmul, *[(normal(m, k, dtype=bfloat16), normal(k, n, dtype=bfloat16)) for m, k, n in shapes])
    multiply = strict(product := lambda a, b: wide(a) @ wide(b))
    for m, k, n in shapes:
        check(product, integers(np.int8, m, k), integers(np.int8, n, k).T, compiled=multiply)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_frozen_weights_stay_narrow_for_any_number_of_rows(monkeypatch, dtype):
    made, empty = [], program._empty_constant
    monkeypatch.setattr(program, "_empty_constant", lambda buffer: made.append(buffer.type.dtype) or empty(buffer))
    w, scales = tracejit.freeze((normal(600, 450) * 30).astype(dtype)), normal(450, dtype=np.float32)
    x, dense = normal(9, 600, dtype=np.float32), lambda x, scales: x @ (w * scales)
    compiled = strict(dense)
    many = check(dense, x, scales, compiled=compiled)
    assert_same(compiled(x[:1], scales), many[:1], exact=True)
    assert made == [dtype]


AVX2 = "+sse2,+avx,+avx2,+fma"


@pytest.mark.parametrize(
    ("processor", "features", "dtype", "instruction"),
    [
        ("haswell", AVX2, np.int8, r"vpmaddwd.*ymm"),
        ("alderlake", AVX2 + ",+avxvnni", np.int8, r"vpdpbusd.*ymm"),
        ("cascadelake", AVX2 + ",+avx512f,+avx512bw,+avx512vnni", np.int8, r"vpdpbusd.*zmm"),
        ("znver4", AVX2 + ",+avx512f,+avx512bw,+avx512bf16", bfloat16, r"vdpbf16ps.*zmm"),
    ],
)
def test_a_tile_uses_the_dot_instruction_and_never_spills(monkeypatch, processor, features, dtype, instruction):
    sums, w = np.int32 if dtype is np.int8 else np.float32, tracejit.freeze(np.ones((256, 128), dtype))
    target, x = CpuTarget(X86, processor, features, 2), np.ones((48, 256), dtype)
    (text,) = assembled(monkeypatch, target, lambda x: x.astype(sums) @ w.astype(sums), x)
    loops = re.findall(r"^(\.LBB\w+):((?:(?!\.LBB).*\n)*?\s+j\w+\s.*\1\n)", text, re.MULTILINE)
    hottest = max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))
    assert len(re.findall(instruction, hottest)) >= 12
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", hottest)


@pytest.mark.parametrize(("dtype", "sums"), [(np.int8, np.int32), (bfloat16, np.float32)])
def test_the_printed_source_of_a_product_in_words_agrees(dtype, sums):
    w = tracejit.freeze(np.ones((7, 20), dtype))
    assert oracle.check_kernels(lambda x: x.astype(sums) @ w.astype(sums), np.ones((9, 7), dtype))
