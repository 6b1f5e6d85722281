"""First and second derivatives, against finite differences of an independent reference."""

import numpy as np

from tests.support import normal, strict
from tracejit import grad


def check_derivatives(function, reference, *args, device=None):
    """Of a loss that is not linear in the result, in every argument, each along a direction of its own."""
    weights, positions = normal(*reference(*args).shape, seed=1), tuple(range(len(args)))
    first, second = ([normal(*x.shape, seed=seed + n) for n, x in enumerate(args)] for seed in (10, 20))

    def loss(*args):
        return (weights * function(*args) ** 2).sum()

    def slope(*args):
        gradients = grad(loss, positions)(*args)
        return sum((gradient * step).sum() for gradient, step in zip(gradients, first)), gradients

    def moved(along_first, position, along_second):
        points = [x + along_first * step for x, step in zip(args, first)]
        points[position] = points[position] + along_second * second[position]
        return (weights * reference(*points) ** 2).sum()

    curvatures, gradients = strict(grad(slope, positions, has_aux=True), device)(*args)
    for n in positions:
        step = 1e-6
        expected = (moved(0, n, step) - moved(0, n, -step)) / (2 * step)
        np.testing.assert_allclose((gradients[n] * second[n]).sum(), expected, rtol=1e-6)
        step = 1e-4
        expected = sum(a * b * moved(a * step, n, b * step) for a in (1, -1) for b in (1, -1)) / (4 * step**2)
        np.testing.assert_allclose((curvatures[n] * second[n]).sum(), expected, rtol=1e-4)
