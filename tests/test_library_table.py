"""The rows for the functions of libraries, against finite differences of the libraries themselves.

Library steps do most of their work, so each is traced once for all its derivatives, and only a sample is compiled.
"""

import numpy as np
import pytest

from tests.linalg_cases import LINALG
from tests.operator_cases import OPERATORS
from tests.support import assert_same, interpreting, normal, strict
from tests.test_operations import directions, inner, moved
from tests.test_transform_table import of_data
from tracejit import grad, jvp, value_and_grad, vmap

STEP = 1e-5
COMPILED = {"solve_banded", "cholesky_banded", "lfilter", "map_coordinates"}


def loss_of(case):
    """Return a curved scalar function of the row's arguments, and those."""
    function, point = of_data(case.function, case)
    weights = normal(sum(y.size for y in function(point)))
    return lambda x: np.sin(0.3 * np.concatenate(function(x), None) + 1) @ weights, point


@pytest.mark.parametrize("case", LINALG + OPERATORS, ids=str)
def test_two_orders_both_ways_and_under_vmap(case):
    scalar, point = loss_of(case)
    direction = directions(point, 10)
    ahead, behind = moved(point, direction, STEP), moved(point, direction, -STEP)

    def derivatives(point, pairs):
        (value, first), (slope, forward) = jvp(value_and_grad(scalar), (point,), (direction,))
        backward = grad(lambda x: inner(grad(scalar)(x), direction))(point)
        return value, slope, first, forward, backward, vmap(grad(scalar))(pairs)

    with interpreting():
        value, slope, first, forward, backward, nearby = strict(derivatives)(
            point, [*map(np.stack, zip(ahead, behind))]
        )
    assert value == pytest.approx(scalar(point), rel=1e-10)
    assert slope == pytest.approx((scalar(ahead) - scalar(behind)) / (2 * STEP), rel=1e-5, abs=1e-8)
    assert slope != 0
    assert inner(first, direction) == pytest.approx(slope, rel=1e-9)
    for actual, other, (a, b) in zip(forward, backward, nearby):
        np.testing.assert_allclose(actual, (a - b) / (2 * STEP), rtol=1e-4, atol=1e-6 * (1 + abs(a).max()))
        np.testing.assert_allclose(other, actual, rtol=1e-8, atol=1e-9 * abs(actual).max())


@pytest.mark.parametrize("case", [case for case in LINALG + OPERATORS if case.name in COMPILED], ids=str)
def test_compiled_gradient(case, device):
    scalar, point = loss_of(case)
    with interpreting():
        expected = strict(grad(scalar))(point)
    assert_same(strict(grad(scalar), device)(point), expected, looseness=1000)
