"""Patch correlation, pixel norm and border rectification, against loops over their definitions."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.differences import check_derivatives
from tests.support import assert_same, interpreting, normal, strict
from tracejit import grad, nn


def pixel_norm(x, squared_length=1):
    y = np.zeros(x.shape)
    for example, *place in np.ndindex(len(x), *x.shape[2:]):
        pixel = x[(example, slice(None), *place)].astype(float)
        y[(example, slice(None), *place)] = pixel * (squared_length / (pixel @ pixel + 1e-16)) ** 0.5
    return y.astype(x.dtype)


def border_rectification(x, table):
    y = np.zeros(x.shape)
    for place in np.ndindex(*x.shape[2:]):
        entry = [j if j < k // 2 else max(k // 2, k - n + j) for j, k, n in zip(place, table.shape[1:], x.shape[2:])]
        y[(..., *place)] = x[(..., *place)] * table[(..., *entry)]
    return y.astype(x.dtype)


def patch_correlation(x, k, radius=None, padding=None, normalize="dynamic"):
    (first, second), (h, w), crop = np.split(x.astype(float), 2, 1), x.shape[2:], max(-(padding or 0), 0)
    sides = (h + 1, w + 1) if radius is None else (2 * radius + 1,) * 2
    corners = list(itertools.product(range(crop, h - crop, k), range(crop, w - crop, k)))
    result = np.zeros((len(x), len(corners), *sides))
    for (patch, (top, left)), (a, b) in itertools.product(enumerate(corners), np.ndindex(*sides)):
        row, column = (a, b) if radius is None else (top + k // 2 + a - radius, left + k // 2 + b - radius)
        us = [u for u in range(k) if 0 <= row - k // 2 + u < h]
        vs = [v for v in range(k) if 0 <= column - k // 2 + v < w]
        if not (us and vs) or (normalize != "none" and not (0 <= row <= h and 0 <= column <= w)):
            continue
        u, v = np.ix_(us, vs)
        taps = first[:, :, top + u, left + v]
        total = (taps * second[:, :, row - k // 2 + u, column - k // 2 + v]).sum((1, 2, 3))
        divisor = {"n": 1, "s": len(us) * len(vs) / k**2, "d": (taps**2).sum((1, 2, 3))}[normalize[0]]
        np.divide(total, divisor, out=result[:, patch, a, b], where=divisor != 0)
    return result.astype(x.dtype)


@pytest.mark.parametrize("x", [normal(2, 9, 3, 5), normal(4, 3, dtype=np.float32)], ids=["maps", "float32 rows"])
def test_pixel_norm(x, device):
    assert_same(strict(nn.pixel_norm, device)(x, 1 / 16), pixel_norm(x, 1 / 16))


def test_pixel_norm_of_nothing_is_zero_with_a_finite_gradient():
    x = np.zeros((1, 3, 2), np.float32)
    assert_same(nn.pixel_norm(x), x, exact=True)
    assert_same(grad(lambda x: nn.pixel_norm(x).sum())(x), x + 1e8)


@pytest.mark.parametrize(
    ("x", "table"),
    [
        (normal(2, 3, 7, 9), normal(3, 5, 5)),
        (normal(1, 2, 3, 1, dtype=np.float32), normal(2, 5, 5)),
        (normal(2, 2, 6), normal(2, 3)),
        (normal(1, 2, 4, 3, 5), normal(2, 3, 1, 5)),
    ],
    ids=["maps", "smaller than the table", "one axis", "three axes"],
)
def test_border_rectification(x, table, device):
    assert_same(strict(nn.border_rectification, device)(x, table), border_rectification(x, table))


def test_border_rectification_undoes_the_dimming_of_a_blur():
    kernel = normal(1, 1, 5, 5) ** 2
    table = 1 / nn.conv(np.ones((1, 1, 5, 5)), kernel, padding=2)[0]
    flat = np.full((1, 1, 8, 11), 3.0)
    assert_same(nn.border_rectification(nn.conv(flat, kernel, padding=2), table), flat)


CORRELATIONS = {
    "everywhere": (normal(2, 4, 8, 4), 4, {}),
    "static float32": (normal(1, 6, 4, 8, dtype=np.float32), 4, {"normalize": "static", "padding": 2}),
    "nearby": (normal(2, 4, 4, 8), 4, {"radius": 4}),
    "cropped": (normal(1, 2, 8, 6), 2, {"radius": 1, "padding": -1, "normalize": "none"}),
    "in tiles": (normal(1, 4, 10, 4), 2, {"radius": 4, "normalize": "s"}),
}


@pytest.mark.parametrize("case", CORRELATIONS)
def test_patch_correlation(case, device):
    x, size, options = CORRELATIONS[case]
    assert_same(strict(nn.patch_correlation, device)(x, size, **options), patch_correlation(x, size, **options))


@pytest.mark.parametrize("normalize", ["none", "static", "d"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_option_of_patch_correlation(size, normalize):
    for radius, padding in [(None, None), (0, None), (3, 3), (2, -2), (2 * size, None), (2 * size, -2 * size)]:
        extra = 2 * max(-(padding or 0), 0)
        x = normal(2, 4, 2 * size + extra, 5 * size + extra)
        x[0, :2, extra // 2 :, : extra // 2 + size + 1] = 0  # so some divisors are zero
        options = {"radius": radius, "padding": padding, "normalize": normalize}
        with interpreting():
            actual = strict(nn.patch_correlation)(x, size, **options)
        assert_same(actual, patch_correlation(x, size, **options))


@pytest.mark.parametrize("shape", [(0, 4, 4, 4), (2, 0, 4, 4)])
@pytest.mark.parametrize("radius", [None, 1])
def test_patch_correlation_of_an_empty_array(shape, radius):
    x = np.zeros(shape)
    assert_same(nn.patch_correlation(x, 2, radius=radius), patch_correlation(x, 2, radius))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("radius", [None, 16])
def test_patch_correlation_is_a_product(radius, target):
    report = strict(nn.patch_correlation, target).explain(normal(2, 18, 32, 48), 4, radius=radius, normalize="static")
    kinds = [kernel.kind for kernel in report.kernels]
    assert "reduce" not in kinds and len({"conv", "matmul"} & set(kinds)) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_rounded_only_at_the_end(dtype):
    """The squares of these numbers overflow float16."""
    x, table = (300 * normal(1, 4, 4, 4)).astype(dtype), normal(4, 3, 3, dtype=np.float16)
    results = strict(lambda x: [nn.pixel_norm(x), nn.border_rectification(x, table), nn.patch_correlation(x, 2)])(x)
    wide = x.astype(float)
    for y, expected in zip(results, [pixel_norm(wide), border_rectification(wide, table), patch_correlation(wide, 2)]):
        assert y.dtype == dtype
        np.testing.assert_allclose(y.astype(float), expected, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-6)


def test_derivatives_of_pixel_norm(device):
    check_derivatives(lambda x: nn.pixel_norm(x, 0.5), lambda x: pixel_norm(x, 0.5), normal(2, 3, 4), device=device)


def test_derivatives_of_border_rectification(device):
    x, table = normal(2, 2, 5, 4), normal(2, 3, 3)
    check_derivatives(nn.border_rectification, border_rectification, x, table, device=device)


@pytest.mark.parametrize("case", ["everywhere", "cropped", "in tiles"])
def test_derivatives_of_patch_correlation(case, device):
    x, size, options = CORRELATIONS[case]
    check_derivatives(
        lambda x: nn.patch_correlation(x, size, **options),
        lambda x: patch_correlation(x, size, **options),
        x,
        device=device,
    )


def test_a_zero_divisor_leaks_no_nan_into_the_gradient():
    x = normal(1, 2, 4, 4)
    x[0, 0, :2, :2] = 0
    with interpreting():
        gradient = grad(lambda x: nn.patch_correlation(x, 2).sum())(x)
    assert np.isfinite(gradient).all() and not gradient[0, 0, :2, :2].any()


@pytest.mark.parametrize(
    ("function", "x", "argument", "options", "message"),
    [
        (nn.pixel_norm, (3,), 1, {}, r"\(N, C, \*spatial\).*\(3,\)"),
        (nn.pixel_norm, (1, 3), -1.0, {}, "at least 0.*-1.0"),
        (nn.border_rectification, (1, 2, 5, 5), np.ones((2, 4, 4)), {}, r"odd sides.*\(2, 4, 4\)"),
        (nn.border_rectification, (1, 2, 5, 5), np.ones((3, 3, 3)), {}, "2 channels"),
        (nn.border_rectification, (1, 2, 5, 5), np.ones((2, 3)), {}, "2 odd sides"),
        (nn.patch_correlation, (1, 3, 4, 4), 4, {}, r"2 \* C.*\(1, 3, 4, 4\)"),
        (nn.patch_correlation, (2, 4, 4), 4, {}, r"\(2, 4, 4\)"),
        (nn.patch_correlation, (1, 2, 4, 6), 4, {}, r"\(1, 2, 4, 6\).*multiples of size=4"),
        (nn.patch_correlation, (1, 2, 4, 4), 0, {}, "size must be positive"),
        (nn.patch_correlation, (1, 2, 4, 4), 4, {"padding": 1}, "padding must be 2, but is 1"),
        (nn.patch_correlation, (1, 2, 4, 4), 4, {"radius": 3, "padding": 2}, "must be 3 or -3"),
        (nn.patch_correlation, (1, 2, 8, 8), 4, {"radius": 1, "padding": -1}, "once 1 is cropped"),
        (nn.patch_correlation, (1, 2, 8, 8), 4, {"radius": 4, "padding": -4}, "once 4 is cropped"),
        (nn.patch_correlation, (1, 2, 4, 4), 4, {"radius": -1}, "None to search everywhere"),
        (nn.patch_correlation, (1, 2, 4, 4), 4, {"normalize": "both"}, "not 'both'"),
    ],
)
def test_errors(function, x, argument, options, message):
    with pytest.raises(ValueError, match=message):
        function(np.ones(x), argument, **options)
    with pytest.raises(TypeError, match="floating-point"):
        function(np.ones(x, int), argument, **options)
