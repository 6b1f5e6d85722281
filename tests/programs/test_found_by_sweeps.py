"""Programs at unusual sizes that the random programs found faults with."""

import numpy as np
import pytest
from scipy import special

from tests.support import check, normal, strict
from tracejit import grad, nn


@pytest.mark.parametrize("make", [lambda n: np.tri(n), lambda n: np.ones((n, 3)), lambda n: np.tri(5, n)])
def test_a_product_of_formulas_whose_size_changes(make, device):
    def function(x):
        matrix = make(len(x))
        return matrix @ matrix.T, matrix.T @ matrix

    compiled = strict(function, device)
    for size in 35, 11, 70:
        check(function, normal(size), compiled=compiled)


def test_an_empty_mask_need_not_fit():
    def function(x, mask):
        x[mask > 0] = 2
        return x[mask > 0], x[mask[:, 0] > 0]

    check(function, normal(3, 5), normal(0, 5))
    with pytest.raises(IndexError, match="boolean index"):
        strict(function)(normal(3, 5), normal(0, 4))


@pytest.mark.parametrize("axis", [0, 1])
def test_logsumexp_of_an_empty_array(axis):
    check(lambda x: special.logsumexp(x, axis, return_sign=True), normal(0, 3))
    assert strict(grad(lambda x: np.exp(special.logsumexp(x, axis)).sum()))(normal(0, 3)).shape == (0, 3)


def test_a_strided_convolution_whose_result_shrinks_to_one_column():
    def loss(x, w):
        return (nn.conv(x, w, stride=3, padding=1) ** 2).sum()

    compiled, w = strict(grad(loss, (0, 1))), normal(8, 2, 3, 1)
    for width in 14, 3, 2:
        check(grad(loss, (0, 1)), normal(1, 2, 8, width), w, compiled=compiled)
