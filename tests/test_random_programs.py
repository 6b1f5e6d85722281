"""Seeded random programs and geometries, against NumPy. TRACEJIT_TEST_SEEDS=5000 makes the run longer."""

import os

import numpy as np
import pytest

import tracejit
from tests import references
from tests.support import assert_same, check, interpreting, normal, strict
from tracejit import nn

SEEDS = range(int(os.environ.get("TRACEJIT_TEST_SEEDS", 40)))
STRIDED_UNIT_AXES = (222, 265, 385)  # seeds whose input has an axis of one element under a stride
EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 33, 70]


def pick(rng, options):
    return options[rng.integers(len(options))]


def strided(rng, shape, dtype):
    """Small whole numbers, so that sums are exact in any order, in memory of any layout."""
    order = rng.permutation(len(shape))
    steps = [pick(rng, [1, 1, 1, 1, 2, -1, 5]) for _ in shape]
    base = rng.integers(-3, 4, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return base.transpose(np.argsort(order))[(*[slice(None, None, step) for step in steps], ...)]


class Program:
    """It makes the same choices whether it runs on arrays or on tracers, since they depend on shapes alone."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def section(self, x):
        def one(extent):
            start, stop = sorted(self.rng.integers(0, extent + 1, 2).tolist())
            options = [slice(None), slice(None), slice(None, None, -1), slice(start, stop + 1), slice(start, None, 2)]
            return pick(self.rng, options)

        return (*map(one, x.shape), ...)

    def partner(self, values, x):
        """Something that broadcasts to x."""
        fitting = [
            v for v in values if v.ndim <= x.ndim and all(a in (1, b) for a, b in zip(v.shape[::-1], x.shape[::-1]))
        ]
        return pick(self.rng, [*fitting, np.flip(x), x.T if x.T.shape == x.shape else x])

    def step(self, values):
        rng = self.rng
        x = pick(rng, values[-3:] + values)
        y, axis = self.partner(values, x), int(rng.integers(x.ndim))
        axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5).tolist()) or (axis,)
        index = rng.integers(-x.shape[axis], max(x.shape[axis], 1), 5) if x.size else slice(None)
        at = (slice(None),) * axis + (index,)

        def update():
            target = x[self.section(x)]
            source = self.partner([*values, x[tuple(map(slice, target.shape))]], target)
            if rng.random() < 0.5:
                target += source.astype(x.dtype)
            else:
                target[...] = source
            return x

        def scatter():
            np.add.at(x, at, x[at]) if rng.random() < 0.5 else x.__setitem__(at, x[at] + 1)
            return x

        def product():
            other = pick(rng, [v for v in values if v.shape[-1] == x.shape[-1]])
            return x @ other.reshape(int(np.prod(other.shape[:-1])), x.shape[-1])[:40].T

        def regrouped():
            divisor = pick(rng, [d for d in range(1, 20) if x.size % d == 0])
            return x.reshape(pick(rng, [(x.size // divisor, divisor), (divisor, 1, x.size // divisor), (x.size,)]))

        options = [
            *[lambda: x + y, lambda: x * y, lambda: np.where(x > y, x, y - 1), lambda: np.floor(x / 3) * 2 - x],
            *[lambda: x.sum(axes, keepdims=True), lambda: x - x.sum(axes, keepdims=True), lambda: x.sum(axis)[None]],
            lambda: x - x.max(axes, keepdims=True) if x.size else x,
            lambda: np.take_along_axis(x, x.argmin(axis, keepdims=True), axis) if x.size else x,
            *[lambda: x[self.section(x)], lambda: x.transpose(rng.permutation(x.ndim).tolist()), regrouped, x.copy],
            lambda: np.pad(x, rng.integers(0, 3, (x.ndim, 2)).tolist(), constant_values=int(rng.integers(2))),
            *[lambda: np.concatenate([x, x * 2], axis), lambda: np.roll(x, 2, axis), lambda: x[at]],
            lambda: x.astype(pick(rng, [np.float32, np.float64, np.int64])),
            *[update, update, scatter, product],
        ]
        result = pick(rng, options)()
        # Folding keeps the numbers small enough to be exact in float32.
        return result if rng.random() < 0.6 else result - np.rint(result / 8).astype(result.dtype) * 8

    def run(self, *arguments):
        values = list(arguments)
        for _ in range(self.rng.integers(3, 12)):
            values += [value for value in [self.step(values)] if value.size < 200_000]
        return values[-1], pick(self.rng, values)


def arguments(seed, dtypes):
    rng = np.random.default_rng([seed, 1])
    shape = [pick(rng, EXTENTS) for _ in range(rng.integers(1, 4))]
    shape[rng.integers(len(shape))] *= pick(
        rng, [1, 1, 1, 1 + 9000 // int(np.prod(shape)), 1 + 90_000 // int(np.prod(shape))]
    )
    return [strided(rng, extents, pick(rng, dtypes)) for extents in (shape, shape, shape[-1:])]


@pytest.mark.parametrize("seed", SEEDS)
def test_programs(seed, device):
    dtypes = [np.float32, np.float32, np.float64, np.int32, np.int8]
    ours, theirs = arguments(seed, dtypes), arguments(seed, dtypes)
    actual = strict(lambda *args: Program(seed).run(*args), device)(*ours)
    assert_same((actual, ours), (Program(seed).run(*theirs), theirs))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_gradients_of_programs(seed, device):
    def loss(args):
        results = Program(seed).run(*[argument.copy() for argument in args])
        return sum((result.astype(float) ** 2).sum() for result in results)

    actual = strict(tracejit.grad(loss), device)(arguments(seed, [np.float64]))
    with interpreting():
        assert_same(actual, tracejit.grad(loss)(arguments(seed, [np.float64])), looseness=1e9)


@pytest.mark.parametrize("seed", sorted({*SEEDS, *STRIDED_UNIT_AXES}))
def test_convolutions(seed, device):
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
    @tracejit.compile(strict=True, device=device, precision="default" if device == "cuda" else "highest")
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
