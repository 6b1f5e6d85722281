"""Each template at the shapes and configurations that the table of operations is too small to reach."""

import numpy as np
import pytest

from tests.passes.kernels.test_fusion import layer_norm, softmax
from tests.support import assert_same, check, normal, strict
from tracejit.codegen.cuda import kernel

F4 = np.float32


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def normalise_in_place(x, totals):
    totals += x.sum(-1)
    x /= totals[:, None]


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


def test_a_small_index_from_a_huge_numerator(device):
    def sampled(x):
        return np.broadcast_to(x, (10_000_000, 1001)).reshape(-1)[::100_000_007] + 1

    x = normal(1001)
    assert_same(strict(sampled, device)(x), x[np.arange(101) * 100_000_007 % 1001] + 1)
