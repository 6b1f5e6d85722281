"""Seeded random programs and geometries, against NumPy.

TRACEJIT_TEST_SEEDS=5000 makes the run longer. For programs alone, `python -m tests.random_programs` does that better.
"""

import os

import numpy as np
import pytest

import tracejit
from tests import references
from tests.random_programs.compare import runnable
from tests.random_programs.run import KINDS
from tests.random_programs.statements import pick
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn

SEEDS = range(int(os.environ.get("TRACEJIT_TEST_SEEDS", 40)))
STRIDED_UNIT_AXES = (222, 265, 385)  # seeds whose input has an axis of one element under a stride
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 33, 70]


def strided(rng, shape, dtype):
    """Small whole numbers, so that sums are exact in any order, in memory of any layout."""
    order = rng.permutation(len(shape))
    steps = [pick(rng, [1, 1, 1, 1, 2, -1, 5]) for _ in shape]
    base = rng.integers(-3, 4, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return base.transpose(np.argsort(order))[(*[slice(None, None, step) for step in steps], ...)]


def check_program(seed, engine, kind="arrays", calls=None):
    generate, _, find_fault, shrink = KINDS[kind]
    source, expected = generate(seed)
    if fault := find_fault(expected[:calls], engine, counts := {}):
        source, fault = shrink(source, engine, fault)
        pytest.fail(f"{fault.kind}: {fault.message}\n\n{runnable(source, engine)}", pytrace=False)
    return counts


@pytest.mark.parametrize("seed", range(3 * len(SEEDS) // 2))
def test_programs_on_the_interpreter(seed):
    check_program(seed, "interpreter")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_programs_on_the_cpu(seed):
    check_program(seed, "cpu")


@pytest.mark.parametrize("seed", SEEDS[2 : 2 + len(SEEDS) // 6])
def test_programs_on_cuda(seed, cuda):
    check_program(seed, cuda)


@pytest.mark.parametrize("seed", [2, 3, 4, 6, 7, 8, 9, 10])
def test_python_loops_on_the_interpreter(seed):
    assert check_program(seed, "interpreter", "loops", calls=3)["with a rolled loop"]


@pytest.mark.parametrize("seed", [14])
def test_python_loops(seed, device):
    assert check_program(seed, device, "loops", calls=2)["with a rolled loop"]


@pytest.mark.parametrize("seed", sorted({*SEEDS, *STRIDED_UNIT_AXES}))
def test_convolutions(seed, device):
    if device == "cuda" and seed not in {*SEEDS[: len(SEEDS) // 2], *STRIDED_UNIT_AXES}:
        pytest.skip("the emulator takes half the seeds")
    rng = np.random.default_rng(seed)
    rank, groups, dtype = pick(rng, [1, 2, 2, 2, 3]), pick(rng, [1, 1, 1, 2, 3]), pick(rng, ["f4", "f4", "f8"])
    sizes, stride, dilation = (
        rng.choice(options, rank).tolist() for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3, 4], [1, 1, 2, 3])
    )
    padding = rng.integers(0, 4, (rank, 2)).tolist()
    extents = [(k - 1) * d + 1 + int(rng.integers([300, 30, 7][rank - 1])) for k, d in zip(sizes, dilation)]
    channels, features = pick(rng, [1, 2, 3, 8, 17, 40, 70]), pick(rng, [1, 2, 7, 16, 24, 37, 100])
    x = strided(rng, (pick(rng, [1, 2, 5]), channels * groups, *extents), dtype)
    w = strided(rng, (features * groups, channels, *sizes), dtype)
    w = tracejit.freeze(w) if rng.random() < 0.3 else w
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    expected = references.conv(x, w, **options)
    cotangent = strided(rng, expected.shape, dtype)

    # Small whole numbers are exact in TF32, but not through Winograd's transforms, which are tested apart.
    @tracejit.compile(strict=True, device=device, precision="fast" if device == "cuda" else "highest")
    def all_three(x, w, cotangent):
        y, pullback = tracejit.vjp(lambda x, w: nn.conv(x, w, **options), x, w)
        return y, *pullback(cotangent)

    y, dx, dw = all_three(x, w, cotangent)
    np.testing.assert_array_equal(y, expected)
    # Each gradient is the adjoint of the reference, so probing it with random arrays pins it down.
    for probe_seed in range(2):
        u, v = normal(*x.shape, seed=probe_seed), normal(*w.shape, seed=probe_seed)
        assert np.vdot(dx, u) == pytest.approx(np.vdot(references.conv(u, w, **options), cotangent), abs=1e-6)
        assert np.vdot(dw, v) == pytest.approx(
            np.vdot(references.conv(x.astype(float), v, **options), cotangent), abs=1e-6
        )


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_pools(seed, device):
    rng = np.random.default_rng(seed)
    rank, name = pick(rng, [1, 2, 2, 3]), pick(rng, ["max_pool", "avg_pool"])
    size = rng.integers(1, 5, rank).tolist()
    options = {
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": [[int(rng.integers(k // 2 + 1))] * 2 for k in size],
        "ceil_mode": bool(rng.integers(2)),
    }
    x = strided(rng, (2, pick(rng, [1, 5, 16, 35]), *[k + int(rng.integers(30 // rank)) for k in size]), "f8")

    def pool(x, module=nn):
        return getattr(module, name)(x, size, **options)

    check(pool, x, reference=lambda x: pool(x, references), device=device)
    actual = strict(tracejit.grad(lambda x: (pool(x) ** 2).sum()), device)(x)
    with interpreting():
        assert_same(actual, tracejit.grad(lambda x: (pool(x) ** 2).sum())(x))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_matrix_products(seed, device):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (pick(rng, [*EXTENTS, 129, 300, 601]) for _ in range(3))
    depth *= pick(rng, [1, 1, 11])
    batch, dtype = pick(rng, [(), (), (3,), (2, 1)]), pick(rng, ["f4", "f8"])
    a, b = strided(rng, (*batch, rows, depth), dtype), strided(rng, (*batch[: rng.integers(3)], depth, columns), dtype)
    b = tracejit.freeze(b) if rng.random() < 0.3 else b
    check(lambda a, b, c: np.maximum((a + 1) @ b, c), a, b, strided(rng, (columns,), dtype), device=device)
