"""Each template at the shapes and configurations that the table of operations is too small to reach."""

import numpy as np
import pytest

import tracejit
from tests import references
from tests.passes.kernels.test_fusion import layer_norm, softmax
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn
from tracejit.codegen.cuda import kernel, product, tuning
from tracejit.runtime.cuda import tuning as trials

F4 = np.float32


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def normalise_in_place(x, totals):
    totals += x.sum(-1)
    x /= totals[:, None]


def scatter_twice(x, index, part):
    x[index] = part
    np.add.at(x, index[::-1], part)


PROGRAMS = {
    "a ragged vector": (lambda x: x * 2 + x[::-1], [(1003,)]),
    "misaligned slices": (lambda x: x[:, 1:-3] + x[:, 4:], [(37, 72)]),
    "rows within a warp": (softmax, [(301, 12)]),
    "rows across warps": (layer_norm, [(9, 3000), (3000,)]),
    "rows too long for registers": (softmax, [(3, 20_004)]),
    "columns": (lambda x: softmax(x, 0), [(700, 44)]),
    "split columns": (lambda x: (x.sum(0), x.max(0), x.argmin(0)), [(9001, 12)]),
    "a whole array": (lambda x: (x.sum(), (x > 4).any(), x.astype(np.int8).min()), [(300_001,)]),
    "reductions in place": (normalise_in_place, [(5, 700), (5,)]),
    "a transpose": (lambda x, y: x.transpose(0, 2, 1) * y, [(3, 45, 70), (70, 45)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_programs(cuda, name, dtype):
    function, shapes = PROGRAMS[name]
    check(function, *[normal(*s, dtype=dtype, seed=n) + dtype(0.5) for n, s in enumerate(shapes)], device=cuda)


@pytest.mark.parametrize("shape", [(50,), (300, 12)])
def test_colliding_stores_keep_their_order(cuda, shape):
    index = np.random.default_rng(0).integers(-shape[0], shape[0], 500)
    check(scatter_twice, normal(*shape), index, normal(500, *shape[1:]), device=cuda, exact=True)


def test_a_product_and_a_sum_round_separately(cuda):
    x = normal(999, dtype=F4)
    check(lambda a, b: (a * a - b * b, a * b + 1), x, x.copy(), device=cuda, exact=True)


def test_a_long_sum_does_not_drift_and_repeats(cuda):
    total, x = strict(np.sum, cuda), np.full(2_000_000, 0.7, F4)
    assert total(x) == pytest.approx(x.sum(dtype=float), rel=3e-7)
    noise = normal(2_000_000, dtype=F4)
    assert total(noise).tobytes() == total(noise).tobytes()


def test_sixty_four_bit_indices(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "_NARROW", 0)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    args = normal(40, 36), normal(40, 36, seed=1), np.array([3, -1, 0])
    check(lambda a, b, i: (softmax(a @ b.T)[i], a.T + np.pad(b, 1).T[2:, :-2]), *args, device=cuda)


def three_modes(x, w, cotangent):
    y, pullback = tracejit.vjp(lambda x, w: nn.conv(x, w, stride=(1, 2), padding=1), x, w)
    return nn.relu(y + 1), *pullback(cotangent)


@pytest.mark.parametrize("tiles", product._TENSOR_TILES + product._FMA_TILES, ids=lambda t: "-".join(map(str, t)))
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_every_tile_configuration(cuda, monkeypatch, tiles, layout):
    """Small whole numbers are exact in TF32, so a misplaced element cannot hide in a tolerance."""
    monkeypatch.setattr(kernel, "ranked_tiles", lambda *_: [tiles])
    rng = np.random.default_rng(0)
    x, w, cotangent = (rng.integers(-3, 4, s).astype(F4) for s in [(2, 20, 9, 15), (132, 20, 3, 3), (2, 132, 9, 8)])
    args = layout(x), w, layout(cotangent)
    actual = tracejit.compile(three_modes, device=cuda, strict=True, precision="fast")(*args)
    with interpreting():
        for got, expected in zip(actual, strict(three_modes)(*args), strict=True):
            np.testing.assert_array_equal(got, expected)


def test_a_weight_gradient_is_summed_in_parts(cuda):
    x, w, cotangent = normal(3, 4, 33, 66), normal(8, 4, 3, 3), normal(3, 8, 33, 33)
    kinds = [found.kind for found in strict(three_modes, cuda).explain(x, w, cotangent).kernels]
    assert "reduce" in kinds
    with interpreting():
        expected = strict(three_modes)(x, w, cotangent)
    assert_same(strict(three_modes, cuda)(x, w, cotangent), expected)


@pytest.mark.parametrize(("precision", "is_exact"), [("highest", True), ("default", True), ("fast", False)])
def test_precision_decides_where_tf32_is_used(cuda, precision, is_exact):
    x, w, a = normal(1, 32, 8, 8, dtype=F4), normal(16, 32, 3, 3, dtype=F4), normal(40, 200, dtype=F4)
    both = tracejit.compile(lambda: (nn.conv(x, w), a @ a.T), device=cuda, strict=True, precision=precision)
    expected = references.conv(x.astype(float), w), a.astype(float) @ a.T
    for actual, wanted in zip(both(), expected):
        error = np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
        assert error < 1e-6 if is_exact else 1e-5 < error < 5e-4


def test_the_default_precision_sees_small_changes_on_a_large_offset(cuda):
    """Near 1000, TF32 counts in halves. Filters and cotangents that sum to zero leave only what it would lose."""
    x, w, cotangent = 1000 + normal(2, 16, 8, 8), normal(16, 16, 3, 3), normal(2, 16, 6, 6)
    w, cotangent = w - w.mean((1, 2, 3), keepdims=True), cotangent - cotangent.mean((0, 2, 3), keepdims=True)

    def modes(x, w, cotangent):
        y, pullback = tracejit.vjp(nn.conv, x, w)
        return y, *pullback(cotangent)

    args = [array.astype(F4) for array in (x, w, cotangent)]
    with interpreting():
        expected = strict(modes)(*[array.astype(float) for array in args])
    for actual, wanted in zip(strict(modes, cuda)(*args), expected, strict=True):
        assert np.abs(actual - wanted).max() < 1e-3 * np.abs(wanted).max()


def test_an_inner_function_keeps_its_highest_precision(cuda):
    inner = tracejit.compile(lambda x, w: nn.conv(x, w), precision="highest")
    outer = tracejit.compile(lambda x, w: inner(x, w) + 1, device=cuda, precision="fast")
    (found,) = outer.explain(normal(1, 8, 8, 8, dtype=F4), normal(16, 8, 3, 3, dtype=F4)).kernels
    assert "mma" not in found.ptx


def test_timing_chooses_tiles_once(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 0)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    timed, time_kernel = {}, trials.time_kernel
    monkeypatch.setattr(trials, "time_kernel", lambda *args: timed.setdefault(args[1], time_kernel(*args)))
    a, b = normal(70, 50), normal(50, 90)[::-1]
    check(np.matmul, a, b, device=cuda)
    (entry,) = tmp_path.rglob("*.kernel")
    assert len(timed) == 3 and min(timed, key=timed.get).object_code in entry.read_bytes()
    timed.clear()
    check(np.matmul, a, b, device=cuda)
    assert not timed


def test_a_small_index_from_a_huge_numerator(device):
    def sampled(x):
        return np.broadcast_to(x, (10_000_000, 1001)).reshape(-1)[::100_000_007] + 1

    x = normal(1001)
    assert_same(strict(sampled, device)(x), x[np.arange(101) * 100_000_007 % 1001] + 1)


def test_a_product_of_an_operand_gathered_by_contiguous_indices(cuda):
    def gathered(c):
        c.fill(0.5)
        return np.dot(np.take_along_axis(c, c.argmax(axis=0, keepdims=True), 0), c[2, 4:, :])

    check(gathered, np.ones((7, 12, 8)), device=cuda)
