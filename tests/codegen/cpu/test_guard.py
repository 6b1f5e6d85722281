"""Winograd convolution on hostile data, against the default precision's bound. GEOMETRIES sets how many are drawn."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests.support import normal
from tracejit import nn, vjp
from tracejit.codegen.cpu import templates
from tracejit.codegen.cpu.guard import AccuracyGuard

BOUND = 1e-4  # of the largest magnitude in a result's window, times its filter's sum of magnitudes
FILL = 9.96921e36  # netCDF's mark for a missing value


def three_modes(precision="default", before=lambda x: x, **options):
    def function(x, w, cotangent):
        y, pullback = vjp(lambda x, w: nn.conv(x, w, **options), before(x), w)
        return -y, *pullback(cotangent)

    return tracejit.compile(function, strict=True, precision=precision)


def output_shape(x, w, stride, dilation, padding, groups):
    axes = zip(x[2:], w[2:], stride, dilation, padding)
    return x[0], w[0], *[(n + sum(pad) - (size - 1) * gap - 1) // step + 1 for n, size, step, gap, pad in axes]


def in_float64(x, w, cotangent, stride, dilation, padding, groups):
    """For each mode, its sums and their bounds."""
    shapes, sides, places = (cotangent.shape, x.shape, w.shape), x.shape[2:], cotangent.shape[2:]
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *padding])
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    w = w.astype(float).reshape(groups, -1, *w.shape[1:])
    g = cotangent.astype(float).reshape(len(x), groups, w.shape[1], -1)
    y, dx, dw = np.zeros_like(g), np.zeros_like(x), np.zeros_like(w)
    y_peak, dx_peak, dw_peak = np.zeros_like(g[:, :, :1]), np.zeros_like(x[:, :, :1]), np.zeros_like(w[:, :1])
    g_peak = np.abs(g).max(2).reshape(len(x), groups, 1, *places)
    for tap in np.ndindex(w.shape[3:]):
        at = ..., *[slice(k * gap, k * gap + (n - 1) * s + 1, s) for k, gap, n, s in zip(tap, dilation, places, stride)]
        seen, weights = x[at].reshape(*x.shape[:3], -1), w[..., *tap]
        y += weights @ seen
        dx[at] += (weights.swapaxes(1, 2) @ g).reshape(x[at].shape)
        dw[..., *tap] = (g @ seen.swapaxes(2, 3)).sum(0)
        y_peak = np.maximum(y_peak, np.abs(seen).max(2, keepdims=True))
        dx_peak[at] = np.maximum(dx_peak[at], g_peak)
        dw_peak[..., *tap] = np.abs(seen).max((0, 3))[:, None]
    filters, ones = np.abs(w).reshape(*w.shape[:3], -1).sum(3), (1,) * len(sides)
    inside = ..., *[slice(before, before + n) for n, (before, _) in zip(sides, padding)]
    pairs = [
        (-y, y_peak * filters.sum(2)[..., None]),
        (dx[inside], dx_peak[inside] * filters.sum(1).reshape(groups, -1, *ones)),
        (dw, dw_peak * np.abs(g).sum((0, 3)).reshape(groups, -1, 1, *ones)),
    ]
    return [(sums.reshape(shape), BOUND * scale.reshape(shape)) for (sums, scale), shape in zip(pairs, shapes)]


def specks(rng, a, *values):
    """A few elements, of which some lie on an edge."""
    for value in values * 2:
        a[*[rng.choice([0, n - 1, *rng.integers(n, size=4)]) for n in a.shape]] = value
    return a


def region(rng, a):
    """A mask of about half of each image."""
    grid = np.indices(a.shape[2:])
    return sum(rng.normal() * (place - rng.uniform(0, n)) for place, n in zip(grid, a.shape[2:])) > 0


def edge(rng, a):
    a[..., -1] *= 1e6
    return a


def one_tap(rng, a):
    """Nothing averages the rounding errors out."""
    lone = np.zeros_like(a)
    lone[:, :, *map(rng.integers, a.shape[2:])] = rng.uniform(1, 2)
    return lone


HOSTILE = {
    "nan": lambda rng, a: specks(rng, a, np.nan),
    "infinities": lambda rng, a: specks(rng, a, np.inf, -np.inf),
    "fill value": lambda rng, a: specks(rng, a, FILL / 64),
    "spikes": lambda rng, a: specks(rng, a, 1e3, -1e5, 1e9),
    "bright region": lambda rng, a: a * np.where(region(rng, a), 10 ** rng.uniform(0.3, 6), 1),
    "bright edge": edge,
    "background": lambda rng, a: np.abs(a) * region(rng, a),
    "sparse": lambda rng, a: a * (rng.random(a.shape) < 0.003),
    "long tails": lambda rng, a: a * np.exp(3 * rng.standard_normal(a[:, :1].shape)),
    "offset": lambda rng, a: a + 1e4,
    "one tap": one_tap,
}


def hostile_operands(rng, shapes):
    def drawn():
        return [rng.standard_normal(shape) for shape in shapes]

    for name, spoil in HOSTILE.items():
        x, w, cotangent = drawn()
        yield f"{name} in the images", (spoil(rng, x), w, spoil(rng, cotangent))
        x, w, cotangent = drawn()
        yield f"{name} in the filters", (x * region(rng, x), spoil(rng, w), cotangent * region(rng, cotangent))
    # The transforms would overflow or underflow, where the direct sums do not.
    for scales in (2e38, 1e-30, 1e-30), (1e-30, 2e38, 1e-30), (1e-43, 1e30, 1), (1e30, 1e-43, 1e-43):
        yield f"scales {scales}", [np.clip(a, -1.5, 1.5) * scale for a, scale in zip(drawn(), scales)]
    yield "sums that overflow", [np.abs(a) * 1e25 * region(rng, a) for a in drawn()]
    for contrast in 2, 3, 5, 8, 13, 30:
        x, w, cotangent = drawn()
        x, cotangent = (np.sign(a[:, :1]) * np.where(region(rng, a), contrast, 1) + 0 * a for a in (x, cotangent))
        yield f"equal channels, contrast {contrast}", (x * rng.uniform(1, 2), one_tap(rng, w), cotangent * 1.1)


def check_geometry(seed, x, w, before=lambda x: x, **options):
    ones = [1] * (len(x) - 2)
    options = {"stride": ones, "dilation": ones, "padding": [(0, 0)] * len(ones), "groups": 1} | options
    guarded, direct = (three_modes(precision, before, **options) for precision in ("default", "highest"))
    for name, operands in hostile_operands(np.random.default_rng(seed), [x, w, output_shape(x, w, **options)]):
        with np.errstate(all="ignore"):
            operands = [np.ascontiguousarray(a, np.float32) for a in operands]
            if seed % 2:
                operands[0] = np.moveaxis(np.moveaxis(operands[0], 1, -1).copy(), -1, 1)
            expected = in_float64(before(operands[0]), *operands[1:], **options)
        for mode, actual, plain, (sums, bound) in zip("yxw", guarded(*operands), direct(*operands), expected):
            finite = np.isfinite(plain)
            assert np.array_equal(actual[~finite], plain[~finite], equal_nan=True), (name, mode)
            # Where a result is subnormal, float32 cannot hold it to the bound.
            spacing = np.where((bound > 0) & (np.abs(sums) < 2.0**-126), 2.0**-140, 0)
            errors = np.abs(actual[finite] - sums[finite])
            assert np.isfinite(errors).all() and not (errors > (bound + spacing)[finite]).any(), (name, mode)


@pytest.fixture
def schemes(monkeypatch, tmp_path):
    chosen, choose = [], templates.choose_scheme
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(templates, "choose_scheme", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    return chosen


@pytest.mark.parametrize(
    ("seed", "x", "w", "options"),
    [
        (0, (2, 37, 23, 18), (50, 37, 3, 3), {"padding": [(1, 1), (1, 1)], "before": lambda x: np.maximum(x, 0)}),
        (1, (3, 150, 15, 13), (140, 75, 3, 3), {"groups": 2}),
        (2, (3, 32, 301), (48, 32, 7), {}),
        (3, (2, 64, 31, 20), (160, 64, 7, 3), {"stride": [2, 1], "padding": [(3, 3), (1, 1)]}),
    ],
    ids=["2-D", "groups and blocks", "1-D", "phases that lack a tap"],
)
def test_all_three_modes_keep_to_the_bound(schemes, seed, x, w, options):
    check_geometry(seed, x, w, **options)
    assert sum(map(bool, schemes)) == 3


@pytest.mark.parametrize("seed", range(int(os.environ.get("GEOMETRIES", 2))))
def test_random_geometries(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    sizes = [rng.choice([1, 2, 3, 3, 3, 4, 5, 6, 7, 11][: 13 - 2 * rank]) for _ in range(rank)]
    groups, inputs, outputs = rng.choice([1, 1, 2]), rng.choice([8, 19, 32, 75, 140]), rng.choice([24, 50, 96])
    stride, dilation = ([rng.choice([1] * ones + [2]) for _ in sizes] for ones in (3, 8))
    longest = {1: 400, 2: 24, 3: 6}[rank]
    sides = [(size - 1) * gap + rng.randint(longest // 3, longest) for size, gap in zip(sizes, dilation)]
    padding = [(rng.randrange(size), rng.randrange(size)) for size in sizes]
    x, w = (rng.choice([1, 2, 3, 9]), groups * inputs, *sides), (groups * outputs, inputs, *sizes)
    check_geometry(seed, x, w, stride=stride, dilation=dilation, padding=padding, groups=groups)


X, W = normal(4, 80, 14, 14, dtype=np.float32), normal(40, 80, 3, 3, dtype=np.float32)


def test_a_fill_value_reaches_only_its_own_windows():
    x, w = np.abs(X), tracejit.freeze(np.abs(W) / 720)
    convolve = tracejit.compile(lambda x: nn.conv(x, w), strict=True)
    expected = convolve(x)
    x[:, :, 7, 7] = FILL
    actual = convolve(x)
    assert (actual[..., 5:8, 5:8] > 1e35).all()
    actual[..., 5:8, 5:8] = expected[..., 5:8, 5:8]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_an_infinity_keeps_to_its_windows_in_16_bits(schemes, dtype):
    x, w = X.astype(dtype), np.abs(W).astype(dtype) + dtype(1)
    x[0, 0, 7, 7], x[1, :, :5] = np.inf, 0
    y = tracejit.compile(nn.conv, strict=True)(x, w).astype(np.float32)
    assert np.isposinf(y[0, :, 5:8, 5:8]).all() and np.count_nonzero(~np.isfinite(y)) == 9 * len(w)
    assert not y[1, :, :3].any() and any(schemes)


def test_a_weight_gradient_over_millions_of_equal_terms_keeps_to_the_bound():
    x, g = (np.random.default_rng(seed).uniform(1, 2, (n, 1, 1)).astype(np.float32) for seed, n in enumerate([2, 3]))
    differentiate = tracejit.compile(lambda x, w, g: vjp(lambda w: nn.conv(x, w), w)[1](g)[0], strict=True)
    batch = [np.broadcast_to(a, (1 << 15, len(a), 64, 64)) for a in (x, g)]
    actual = differentiate(batch[0], np.ones((3, 2, 1, 1), np.float32), batch[1])
    np.testing.assert_allclose(actual, g[:, None].astype(float) * x * 2**27, rtol=BOUND)


def test_an_update_in_place_happens_once():
    def accumulate(total, x, w):
        total += nn.conv(x, w)

    total, x = np.ones((4, 40, 12, 12), np.float32), X.copy()
    x[0, 0, 0, 0] = 1e9
    tracejit.compile(accumulate, strict=True)(total, x, W)
    np.testing.assert_allclose(total, nn.conv(x.astype(float), W.astype(float)) + 1, rtol=1e-6, atol=1e-3)


def test_ordinary_data_has_the_bits_of_the_unguarded_method():
    rng, padding = np.random.default_rng(0), [(1, 1), (1, 1)]
    guarded, fast = three_modes(padding=padding), three_modes("fast", padding=padding)
    dense = normal(4, 40, 14, 14, dtype=np.float32)
    for x, cotangent in (X, dense), (np.maximum(X, 0), dense * (rng.random(dense.shape) < 1 / 8) * np.float32(1e-9)):
        for ours, theirs in zip(guarded(x, W, cotangent), fast(x, W, cotangent)):
            assert np.mean(ours != theirs) < 0.002


def test_fast_precision_has_no_guard(schemes, monkeypatch):
    monkeypatch.delattr(AccuracyGuard, "rate_rows")
    actual = tracejit.compile(nn.conv, strict=True, precision="fast")(X, W)
    assert all(schemes) and schemes
    np.testing.assert_allclose(actual, nn.conv(X.astype(float), W.astype(float)), atol=2e-3)
