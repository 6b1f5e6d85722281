"""Chainer's grid for transposed convolution, at its tolerances, to second order.

Every geometry and every pair of dtypes runs, but not each with each: a case is about ten products to compile.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, strict
from tracejit import nn, tree

PAIRS = list(itertools.product(["float16", "float32", "float64"], repeat=2))
TIGHT, LOOSE = (1e-5, 1e-4), (5e-3, 5e-2)


class Layer(NamedTuple):
    stride: int
    dilation: int
    groups: int
    has_bias: bool
    has_size: bool
    extents: tuple = (4, 3)

    def __str__(self):
        options = f"s{self.stride} d{self.dilation} g{self.groups}{' bias' * self.has_bias}{' size' * self.has_size}"
        return f"{len(self.extents)}d {options}"

    @property
    def sizes(self):
        """A given size is as far from the natural one as it may be: beyond it, then short of it."""
        shifts = itertools.cycle([1, -1] if self.has_size and self.stride > 1 else [0])
        return tuple(self.stride * (n - 1) + 2 * self.dilation - 1 + shift for n, shift in zip(self.extents, shifts))

    def shapes(self):
        """Of x, w and y."""
        channels, kernel = 3 * self.groups, (3,) * len(self.extents)
        return (2, channels, *self.extents), (channels, 2, *kernel), (2, 2 * self.groups, *self.sizes)

    def arguments(self, x_dtype, w_dtype):
        """The parameters, a cotangent of y, and one for each parameter's gradient."""
        rng, (x, w, y) = np.random.default_rng(0), self.shapes()
        slots = [(x, x_dtype), (w, w_dtype), (y[1], x_dtype)][: 2 + self.has_bias]
        parameters, directions = ([rng.uniform(-1, 1, shape).astype(dtype) for shape, dtype in slots] for _ in range(2))
        parameters[1] = rng.normal(0, (3 * np.prod(w[2:])) ** -0.5, w).astype(w_dtype)
        return parameters, rng.uniform(-1, 1, y).astype(x_dtype), directions


GRID = [Layer(*options) for options in itertools.product([1, 2], [1, 2], [1, 2], [False, True], [False, True])]


def three_orders(layer):
    options = {"stride": layer.stride, "padding": 1, "dilation": layer.dilation, "groups": layer.groups}
    options["output_size"] = layer.sizes if layer.has_size else None

    def forward(parameters):
        return nn.conv_transpose(*parameters, **options)

    def gradient_of_squares(parameters, seed):
        return tracejit.vjp(lambda parameters: forward(parameters) ** 2, parameters)[1](seed)[0]

    def orders(parameters, seed, directions):
        y, pullback = tracejit.vjp(forward, parameters)
        second, by_seed = tracejit.vjp(gradient_of_squares, parameters, seed)[1](directions)
        return [y], pullback(seed)[0], [*second, by_seed]

    return orders


def reference(layer, parameters, seed, directions):
    """In float64, from the list of every product x[i] * w[j] that is added to y[k]."""
    shapes, terms, rank = layer.shapes(), [], len(layer.extents)
    for (n, c, *place), (o, *tap) in itertools.product(np.ndindex(shapes[0]), np.ndindex(shapes[1][1:])):
        target = [layer.stride * t + layer.dilation * u - 1 for t, u in zip(place, tap)]
        if all(0 <= position < size for position, size in zip(target, layer.sizes)):
            terms.append([(n, c, *place), (c, o, *tap), (n, c // 3 * 2 + o, *target)])
    places = [tuple(index) for index in np.transpose(terms, (1, 2, 0))]

    def missing(*arrays):
        """Of x, w and y, the one that is None, summed from the other two."""
        (which,) = [number for number, array in enumerate(arrays) if array is None]
        total = np.zeros(shapes[which])
        np.add.at(total, places[which], np.prod([a[p] for a, p in zip(arrays, places) if a is not None], axis=0))
        return total

    def bias(given):
        return given[2].reshape(-1, *[1] * rank) if layer.has_bias else 0

    def by_bias(cotangent):
        return [cotangent.sum((0, *range(2, 2 + rank)))] * layer.has_bias

    parameters, seed, directions = tree.map_leaves(lambda x: x.astype(float), (parameters, seed, directions))
    (x, w), (dx, dw) = parameters[:2], directions[:2]
    y = missing(x, w, None) + bias(parameters)
    dy = missing(dx, w, None) + missing(x, dw, None) + bias(directions)
    # The second order is the gradient of sum(2 * seed * y * dy).
    by_y, by_dy = 2 * seed * dy, 2 * seed * y
    second = [missing(None, w, by_y) + missing(None, dw, by_dy), missing(x, None, by_y) + missing(dx, None, by_dy)]
    first = [missing(None, w, seed), missing(x, None, seed), *by_bias(seed)]
    return [y], first, [*second, *by_bias(by_y), 2 * y * dy]


def tolerances(layer, x_dtype, w_dtype):
    """(atol, rtol) for each order."""
    if len(layer.extents) != 2:
        narrow = "float16" in (x_dtype, w_dtype)
        return [(5e-3, 5e-3), (2**-4, 2**-4), (2**-4, 2**-4)] if narrow else [TIGHT, (3e-5, 3e-4), LOOSE]
    if x_dtype == "float16":
        return [LOOSE] * 3
    return [TIGHT, LOOSE, LOOSE] if w_dtype == "float16" else [TIGHT, TIGHT, (1e-4, 1e-3)]


def agrees(layer, pair, device=None, layout=np.asarray):
    args = parameters, seed, _ = tree.map_leaves(layout, layer.arguments(*pair))
    compiled = strict(three_orders(layer), device)
    actual, dtypes = compiled(*args), [parameter.dtype for parameter in parameters]
    assert tree.map_leaves(lambda x: x.dtype, actual) == ([seed.dtype], dtypes, [*dtypes, seed.dtype])
    for results, expected, (atol, rtol) in zip(actual, reference(layer, *args), tolerances(layer, *pair)):
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got.astype(float), want, atol=atol, rtol=rtol, strict=True)
    assert_same(compiled(*args), actual, exact=True)


@pytest.mark.parametrize(("layer", "pair"), list(zip(GRID, itertools.cycle(PAIRS))), ids=str)
def test_every_geometry_on_the_cpu(layer, pair):
    agrees(layer, pair, "cpu")


@pytest.mark.parametrize(("layer", "pair"), [(GRID[10], PAIRS[0]), (GRID[21], PAIRS[3]), (GRID[16], PAIRS[2])], ids=str)
def test_every_option_on_the_gpu(cuda, layer, pair):
    """Mixed operands are widened first, so these pairs reach the products of all three widths."""
    agrees(layer, pair, cuda)


@pytest.mark.parametrize("pair", [PAIRS[1], PAIRS[7]], ids=str)
def test_one_dimension(pair):
    agrees(Layer(2, 1, 1, True, True, (5,)), pair)


def test_three_dimensions(device):
    agrees(Layer(2, 1, 1, True, True, (3, 2, 3)), PAIRS[0], device)


def test_arrays_that_are_not_contiguous(device):
    def scattered(x):
        return np.asfortranarray(np.repeat(x[::-1], 2, axis=-1))[::-1][..., ::2]

    agrees(GRID[-1], PAIRS[0], device, scattered)


@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[4]], ids=str)
def test_a_unit_axis_changes_nothing(pair):
    (x, w, b), *_ = GRID[-1].arguments(*pair)
    deep = nn.conv_transpose(x[:, :, None], w[:, :, None], b, stride=2, padding=(0, 1, 1), groups=2)
    assert_same(deep[:, :, 0], nn.conv_transpose(x, w, b, stride=2, padding=1, groups=2))
