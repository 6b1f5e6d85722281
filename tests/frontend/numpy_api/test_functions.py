"""The long tail of NumPy's functions, which are composed of others, so the interpreter tests most of it."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import tracejit
from tests.support import assert_same, check, in_numpy, interpreting, normal, strict
from tracejit import tree


def changed(change):
    """change(a, x) writes to `a`, a copy of `x`."""

    def function(x):
        change(a := x.copy(), x)
        return a

    return function


def with_nan(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 5 % 3 == 0, np.nan, x) if x.dtype.kind == "f" else x


def strided(x, shape, *steps):
    return as_strided(x, shape, [step * x.itemsize for step in steps])


def diagonal_follows_writes(a, x):
    seen = a.diagonal(1)
    a *= x
    np.einsum("ii->i", a[:, :4])[::-1] += seen


def ranks(x):
    return np.argmax(x, 0)


# Each takes an array of shape (4, 5).
FOR_ALL = {
    "cumsum": lambda x: (x.cumsum(), np.cumsum(x, 0), x.T.cumsum(-1, float), x[:0].cumsum(0), np.cumsum(x[0, 0])),
    "cumprod": lambda x: (x.cumprod(1), np.cumulative_prod(x, axis=0, include_initial=True), np.cumulative_sum(x[0])),
    "accumulate": lambda x: [f.accumulate(x, 1) for f in (np.add, np.maximum, np.minimum, np.logical_or)],
    "methods with keywords": lambda x: (
        x.astype(dtype=float),
        x.astype(float, order="F", casting="safe", subok=False).strides,
        x.astype(x.dtype, "K", "no", True, False) is x,
        x[0, 0].astype(dtype=float),
        changed(lambda a, x: a.put(indices=[1, 7], values=x[0, :2]))(x),
    ),
    "ndenumerate": lambda x: [(position, item) for position, item in np.ndenumerate(x[:2].T)],
    "zeroth power": lambda x: np.linalg.matrix_power(x[:, :4], 0),
    "reduce a list": lambda x: (
        np.maximum.reduce([x[0], x[1], x[2]]),
        np.logical_and.reduce((x > 0, x < 2), 0),
        np.add.accumulate([x[0, 0], x[1, 1]]),
        np.multiply.outer([x[0, 0], x[0, 1]], x[1]),
        np.add.reduce([x, x], (0, 1)),
        (np.add if x.ndim > 2 else np.minimum).reduce(x),
    ),
    "reduce with out": changed(lambda a, x: (np.maximum.reduce(x, out=a[0]), np.minimum.accumulate(x[1], out=a[1]))),
    "nan sums": lambda x: [f(with_nan(x), 0) for f in (np.nansum, np.nanprod, np.nancumsum, np.nancumprod)],
    "nan means": lambda x: [f(with_nan(x), 1) for f in (np.nanmean, np.nanvar, np.nanstd)],
    "nan extremes": lambda x: [f(with_nan(x), 1) for f in (np.nanmax, np.nanmin, np.nanargmax, np.fmin.reduce)],
    "var where": lambda x: (x.var(0, where=np.arange(4)[:, None] > 0, ddof=1), np.std(x, where=x > x.min())),
    "diagonal": lambda x: (x.diagonal(), np.diag(x, -1), x[None].diagonal(2, 2, 1), x.diagonal(7), x.trace(1)),
    "diagonal view": changed(diagonal_follows_writes),
    "diag": lambda x: (np.diag(x[0]), np.diag(x[1], 2), np.diagflat(x[:2, :2], -1)),
    "fill_diagonal": changed(
        lambda a, x: (np.fill_diagonal(a, 1), np.fill_diagonal(a[1:], x[0, :2]), np.fill_diagonal(a.T[:, :2], 0, True))
    ),
    "triangles": lambda x: (
        np.tril(x),
        np.triu(x[None], 1),
        np.tril(x[0], -1),
        x[:, :4][np.triu_indices_from(x[:, 1:])],
    ),
    "patterns": lambda x: (x * np.eye(4, 5, 1, x.dtype), x * np.tri(4, 5, -1, bool), np.identity(4) @ x),
    "arange": lambda x: [x[0, 0] * np.arange(*a) for a in ((3,), (2, 9, 3), (4, -3, -2), (3, 1), (0.5, 2))],
    "kron": lambda x: (np.kron(x[:2], x[1:, :3]), np.kron(x[0], x[:2]), np.kron(x[0, 0], x[1, 1])),
    "vander": lambda x: (np.vander(x[0], 3), np.vander(x[1], increasing=True)),
    "rot90": lambda x: [np.rot90(x, k) for k in range(-1, 4)],
    "meshgrid": lambda x: (np.meshgrid(x[0], x[:, 0]), np.meshgrid(x[0], x[1, :2], [1], indexing="ij", sparse=True)),
    "broadcast_arrays": lambda x: np.broadcast_arrays(x[0], x[:, :1], 2),
    "ix_": lambda x: x[np.ix_(ranks(x), [True, False, True, True, False])],
    "unravel_index": lambda x: (np.unravel_index(x.argmax(), x.shape), np.unravel_index(ranks(x), (2, 3), "F")),
    "ravel_multi_index": lambda x: np.ravel_multi_index((ranks(x), 2), x.shape),
    "einsum of one": lambda x: [np.einsum(f, x[:, :4]) for f in ("ij", "ji", "ii", "ii->i", "ij->", "...j->...")],
    "einsum of two": lambda x: [
        np.einsum(f, x, x) for f in ("ij,kj", "ij,ij->i", "ij,kl->il", "...j,...j", "ij,ij->ji", "aB, aC")
    ],
    "einsum of many": lambda x: (
        np.einsum("ij,kj,kl,i->l", x, x, x, x[:, 0], optimize=True),
        np.einsum("i,ij,j", x[:, 0], x, x[0]),
        np.einsum(",ij,iik->jk", x[0, 0], x[:2], x.reshape(2, 2, 5)),
    ),
    "einsum broadcasts": lambda x: (np.einsum("...i,...i->...", x[:, None], x), np.einsum("ij,ij->", x[:1], x[:, :1])),
    "einsum with a dtype": lambda x: [np.einsum(f, x, dtype=float) for f in ("ij->", "ij->ji")],
    "einsum sublists": lambda x: (np.einsum(x, [0, 30], x, [2, 30]), np.einsum(x, [..., 1], x[0], [1], [1, ...])),
    "vecdot": lambda x: (np.vecdot(x, x[0]), np.vecdot(x, x, axis=0), np.vecdot(x[0], x[1])),
    "windows": lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x.T, (2, 2), (0, 0))[::2]),
    "as_strided": lambda x: (
        as_strided(x, (2, 2, 2, 3), (2 * x.strides[0], 2 * x.strides[1], *x.strides)),
        as_strided(x.T[::-1], (4, 2, 4), (x.T[::-1].strides[0], x.T[::-1].strides[0], x.strides[0])),
        strided(x, (3, 1, 2, 4), 6, 9, 0, 1),
        strided(x[2], (4, 4), -1, 2),
        strided(x[1:, 2], (2, 2, 3), 1, 1, 1),
        as_strided(x, (2, 3)),
    ),
    "convolve": lambda x: [
        f(x[0, :m], x[1, :n], mode)
        for f in (np.convolve, np.correlate)
        for mode in ("full", "same", "valid")
        for m, n in ((5, 2), (2, 5), (4, 4), (3, 4), (5, 1))
    ],
    "select": lambda x: (np.select([x > 1, x[0] > 0], [x, x[1]], 3), np.select([x > 0], [0.5])),
    "choose": lambda x: (ranks(x).choose(x), np.choose(ranks(x) - 1, [x, 1], mode="wrap")),
    "take": lambda x: (x.take([7, -30], mode="wrap"), np.take(x, ranks(x) * 2 - 1, 1, mode="clip")),
    "put": changed(lambda a, x: (a.put([1, 7, -2], x[0, :2]), np.put(a.T, 33, 1, mode="clip"))),
    "putmask": changed(lambda a, x: (np.putmask(a, x > 0, x[0, :3]), np.putmask(a.T, x.T > 1, 1))),
    "place": changed(lambda a, x: np.place(a.T, x.T > 0, x[0, :3])),
    "multi_dot": lambda x: [np.linalg.multi_dot(c) for c in ([x, x.T, x], [x[0], x.T, x, x[1]], [x, x.T, x[:, 0]])],
    "linalg": lambda x: (
        np.linalg.trace(x[None], offset=1),
        np.linalg.matmul(x, np.linalg.matrix_transpose(x)),
        np.linalg.vecdot(x, x, axis=0) * np.linalg.tensordot(np.linalg.diagonal(x), x, axes=1),
    ),
    "put_along_axis": changed(lambda a, x: np.put_along_axis(a, ranks(x)[None], x[:1], 0)),
    "copyto": changed(lambda a, x: (np.copyto(a, x[0], where=x > 0), np.copyto(a[0], 1.5, "unsafe"))),
    "flat": lambda x: (x.T.flat[3], x.flat[::6], x.T.flat[[1, 7]], list(x[:2, :2].flat), len(x.flat)),
    "flat stores": changed(lambda a, x: (a.T.flat.__setitem__(np.s_[::3], x[0, :2]), setattr(a[1:3], "flat", x[0]))),
    "memory order": lambda x: (x.T.ravel("K"), x.T[::-1].flatten("K"), x.T.flags.c_contiguous, x.T.flags["F"]),
    "subscripted": lambda x: (np.r_[x[0], 1, 2:4], np.c_[x, x[:, 0]], np.mgrid[:4, 0:1:5j] * x, np.ogrid[:4] * x[0, 0]),
    "resize": lambda x: (np.resize(x, (3, 9)), np.resize(x.T, 3)),
    "equality": lambda x: (np.array_equal(x, x[::-1]), np.array_equal(with_nan(x), with_nan(x), True)),
    "nan_to_num": lambda x: (np.nan_to_num(with_nan(x), nan=2), np.nan_to_num(x[0, 0])),
    "apply_along_axis": lambda x: (np.apply_along_axis(np.max, 0, x), np.apply_along_axis(np.outer, 1, x, x[0, :2])),
    "stacks": lambda x: (np.dstack([x, x]), np.hsplit(x, [2]), np.vsplit(x, 2), np.unstack(x, axis=1)),
    "block": lambda x: (np.block([[x, x[:, :1]], [x[0], 1]]), np.block([x[0], 2]), np.block(x)),
    "delete": lambda x: (
        np.delete(x, 1, 0),
        np.delete(x, [0, -1], 1),
        np.delete(x, x.argmax()),
        np.delete(x, np.s_[::2]),
    ),
    "insert": lambda x: (np.insert(x, 1, 0, 1), np.insert(x, -1, x[0], 0), np.insert(x, [1, 1, 3], x[:, :1], 1)),
    "diff": lambda x: (np.diff(x, prepend=x[0, 0]), np.diff(x, 2, 0, append=x[:1])),
    "repeat": lambda x: np.repeat(x, np.arange(5) % 3, 1),
    "at": changed(lambda a, x: [f.at(a, ranks(x)[:4], x) for f in (np.add, np.maximum, np.minimum)]),
    "tolist": lambda x: x[:2].astype(float).tolist(),
}
FOR_NUMBERS = {
    "ptp": lambda x: (np.ptp(x), np.ptp(x, 0, keepdims=True)),
    "average": lambda x: (
        np.average(x, 0, returned=True),
        np.average(x, 1, [1, 2, 3, 4, 5], True),
        np.average(x, None, x * x),
    ),
    "weighted cov": lambda x: (
        np.cov(x, aweights=np.arange(5) / 3),
        np.cov(x[0], x[1], True, True, None, ranks(x) + 1),
        np.cov(x.T, ddof=2, fweights=[3, 1, 0, 2], aweights=[1, 2, 3, 0.5]),
    ),
    "cov": lambda x: (np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(x[0], x[1], ddof=2), np.cov(x[0])),
    "corrcoef": lambda x: (np.corrcoef(x), np.corrcoef(x[0], x[1]), np.corrcoef(x[0])),
    "trapezoid": lambda x: (
        np.trapezoid(x),
        np.trapezoid(x, x[:, 0], axis=0),
        np.trapezoid(x[0], dx=0.1),
        np.ediff1d(x),
    ),
    "gradient": lambda x: (np.gradient(x), np.gradient(x, 0.5, axis=1, edge_order=2), np.gradient(x[0, :2])),
    "uneven gradient": lambda x: [np.gradient(x, 2, [0, 1, 3, 4, 8], edge_order=order) for order in (1, 2)],
    "polyval": lambda x: (np.polyval(x[0, :3], x), np.polyval([1, 0.5], x[0, 0])),
    "cross": lambda x: (np.cross(x[:, :3], x[0, 2:]), np.cross(x[:3], x[1:], axis=0), np.cross(x[0, :3], [0, 0, 1])),
    "closeness": lambda x: (np.isclose(x, x[0], atol=0.5), np.allclose(x, x * (1 + 1e-7)), np.isclose(with_nan(x), 1)),
    "infinities": lambda x: (
        np.isposinf(y := np.where(x > 0, np.inf, x)),
        np.isneginf(-y),
        np.nan_to_num(-y, neginf=1),
    ),
    "piecewise": lambda x: np.piecewise(x, [x < 0, x > 1], [np.negative, 3, lambda part: part * part]),
    "subtract at": changed(lambda a, x: np.subtract.at(a, (ranks(x), 1), x[0])),
    "log sum": lambda x: (np.logaddexp.reduce(x * 1.0), np.logaddexp.reduce(x * 1.0, None)),
}
FUNCTIONS = FOR_ALL | FOR_NUMBERS


def sample(dtype):
    x = normal(4, 5, seed=3)
    return x > 0 if dtype == "bool" else (x * (1 if "float" in dtype else 3)).astype(dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_dtypes(name):
    for dtype in ["float64", "float32", "int32"] + ["bool"] * (name in FOR_ALL):
        with interpreting():
            check(FUNCTIONS[name], sample(dtype), looseness=4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    def scalar(x):
        leaves = [leaf for leaf in tree.leaves(FUNCTIONS[name](x)) if np.result_type(leaf).kind == "f"]
        return np.sum(x) + sum(
            np.sum(np.sin(leaf + np.arange(np.size(leaf)).reshape(np.shape(leaf)))) for leaf in leaves
        )

    x, direction = sample("float64"), normal(4, 5)
    with interpreting():
        gradient = tracejit.grad(scalar)(x.copy())
    ahead, behind = (in_numpy(scalar, x + step * direction) for step in (1e-6, -1e-6))
    assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", ["diagonal view", "diag", "einsum of many", "as_strided", "at", "subtract at"])
def test_compiled(name, device):
    check(FUNCTIONS[name], sample("float64"), device=device, looseness=4)


@pytest.mark.parametrize("shape", [(20011,), (3, 300), (300, 19)])
def test_long_running_results(shape, device):
    def running(x, counts):
        axis = int(np.argmax(shape))
        return x.cumsum(axis), np.maximum.accumulate(x, axis), counts.cumsum(axis)

    check(running, normal(*shape), normal(*shape) > 0, device=device, exact=device != "cuda", looseness=16)


def test_a_running_product_has_a_gradient_at_zeros():
    with interpreting():
        gradient = tracejit.grad(lambda x: np.cumprod(x).sum())(np.array([2.0, 0.0, 3.0, 0.0, 5.0]))
    assert_same(gradient, np.array([1.0, 8.0, 0.0, 0.0, 0.0]))


def test_multiplying_at_indices_has_values_but_no_gradient(device):
    multiplied = changed(lambda a, x: np.multiply.at(a, ranks(x), x[0]))
    check(multiplied, sample("float64"), device=device, exact=True)
    with pytest.raises(tracejit.TraceError, match=r"multiply.at"):
        tracejit.grad(lambda x: multiplied(x).sum())(sample("float64"))


def test_padding_meets_no_infinite_tap():
    with interpreting():
        check(np.convolve, np.arange(1.0, 6), np.array([np.inf, 1, 2]))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.einsum("ij,jk", x, x), ValueError),
        (lambda x: np.einsum("ii", x), ValueError),
        (lambda x: np.einsum("i", x), ValueError),
        (lambda x: np.einsum("ij->ik", x), ValueError),
        (lambda x: np.einsum("...j->j", x), ValueError),
        (lambda x: np.choose(ranks(x) + 1, x[:2]), ValueError),
        (lambda x: np.nanargmax(x * np.nan), ValueError),
        (lambda x: np.average(x, weights=x * 0), ZeroDivisionError),
        (lambda x: np.unravel_index(ranks(x) + 1, (1,)), ValueError),
        (lambda x: x.diagonal().fill(0), ValueError),
        (lambda x: sliding_window_view(x, 6, 1), ValueError),
        (lambda x: np.convolve(x, x), ValueError),
        (lambda x: np.gradient(x[:1]), ValueError),
    ],
)
def test_mistakes_raise_as_in_numpy(function, error):
    with pytest.raises(error):
        function(sample("float64"))
    with interpreting(), pytest.raises(error):
        strict(function)(sample("float64"))


def test_strides_that_leave_the_array_are_refused():
    with pytest.raises(tracejit.TraceError, match="as_strided"):
        strict(lambda x: strided(x, (3, 4), 2, 1))(normal(20)[:5])


@pytest.mark.parametrize(
    "formula", ["ijk,jl->lki", "ijk,kj->ji", "kji,lj", "...j,lj->l...", "ijk,ij->kji", "ijk,lm->mki"]
)
def test_einsum_lays_its_result_out_as_numpy_does(formula):
    def strides_of_results(a, b):
        cubes = [a.transpose(order) for order in itertools.permutations(range(3))]
        return [np.einsum(formula, cube, matrix).strides for cube in cubes for matrix in (b, b.T)]

    with interpreting():
        check(strides_of_results, normal(3, 3, 3), normal(3, 3))
