"""The direct template's short cuts: operands read in place or exchanged, and symmetric products."""

import numpy as np
import pytest

from tests.codegen.cpu.test_generic_products import check_bits, singles
from tests.codegen.cpu.test_symbolic_nests import fenced
from tests.support import assert_same, check, normal, strict


def is_symmetric(function, *args):
    return any("symmetric" in kernel.listing for kernel in strict(function).explain(*args).kernels)


@pytest.mark.parametrize("shape", [(300, 401), (9000, 101)], ids=str)
def test_a_matrix_times_its_transpose_has_the_bits_of_the_whole_product(shape):
    x = singles(*shape)
    assert is_symmetric(lambda x: x.T @ x, x)
    assert_same(check(lambda x: x.T @ x, x), strict(lambda x, y: x.T @ y)(x, x.copy()), exact=True)


def test_the_epilogue_of_a_symmetric_product_need_not_be_symmetric():
    def update(total, x, scales):
        total += np.maximum(x @ x.swapaxes(1, 2) * scales, -3)

    arguments = normal(2, 203, 203), normal(2, 203, 100), normal(203)
    assert is_symmetric(update, *arguments)
    check(update, *arguments)


def test_only_a_matrix_and_its_own_transpose_are_symmetric():
    x = singles(130, 130)
    for function in lambda x: x @ x, lambda x: x[1:] @ x[:-1].T, lambda x: (x + 1) @ x.T:
        assert not is_symmetric(function, x)


def test_a_symmetric_product_of_changing_sizes():
    check_bits(lambda x: x.T @ x, *[(singles(*shape),) for shape in [(20, 30), (310, 450), (5, 3)]])


def test_a_few_rows_against_a_transposed_matrix_have_the_bits_of_many():
    x, w, dense = singles(150, 300), singles(210, 300), lambda x, w: x @ w.T + w[:, 0]
    assert_same(check(dense, x[:5], w), strict(dense)(x, w)[:5], exact=True)


@pytest.mark.parametrize("view", [np.s_[::-1, ::-2], np.s_[3:, 5:]], ids=str)
def test_a_view_is_multiplied_where_it_lies(view):
    x = np.full((137, 600), np.nan, np.float32)
    x[view] = singles(*x[view].shape)
    check(np.matmul, x[view], singles(x[view].shape[1], 70))


def test_a_vector_times_a_matrix_has_the_same_bits_in_bands_of_any_height():
    """The last matrix outgrows the caches, which only a kernel for constant sizes can know."""
    shapes = [(300, 260), (1001, 333), (2100, 4000)]
    check_bits(np.matmul, *[(singles(depth), singles(depth, columns)) for depth, columns in shapes])
    check(np.matmul, singles(1001), singles(1001, 333))


def test_heads_are_stored_as_the_product_that_merges_them_reads_them():
    def project(weights, values, w):
        return (weights @ values).swapaxes(0, 1).reshape(20, 72) @ w

    arguments = singles(3, 20, 10), singles(3, 10, 24), singles(72, 30)
    check(project, *arguments)
    assert not any("%" in kernel.listing for kernel in strict(project).explain(*arguments).kernels)


def test_a_vector_times_a_matrix_reads_nothing_beyond_the_last_row():
    compiled = strict(np.matmul)
    for depth in 257, 300, 511:
        check(np.matmul, fenced(singles(depth)), fenced(normal(depth, 260, dtype=np.float16)), compiled=compiled)
