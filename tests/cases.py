"""The table of operations. A row gets one tested for values, dtypes, two orders of gradient, jvp and vmap."""

import zlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.optimize
import scipy.special

from tests import references
from tracejit import nn


@dataclass(frozen=True)
class Data:
    """An argument whose dtype the test chooses. Any other argument of a case is passed as it is."""

    shape: tuple
    low: float = -2
    high: float = 2

    def make(self, rng, dtype):
        if np.dtype(dtype).kind == "f":
            return np.asarray(rng.uniform(self.low, self.high, self.shape), dtype)
        return np.asarray(rng.integers(max(1, 50 * self.low) if self.low >= 0 else -100, 100, self.shape)).astype(dtype)


def real(*shape):
    return Data(shape)


def positive(*shape):
    return Data(shape, 0.5, 2)


def unit(*shape):
    return Data(shape, -0.9, 0.9)


class Case:
    """`kinds` are the dtype kinds that it takes; `exact` demands NumPy's very bits."""

    def __init__(self, name, function, *args, kinds="f", exact=False, smooth=True, reference=None):
        self.name, self.function, self.args, self.reference = name, function, args, reference or function
        self.kinds, self.exact, self.smooth = kinds, exact, smooth and "f" in kinds

    def arguments(self, dtype=np.float64):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [a.make(rng, dtype) if isinstance(a, Data) else a.copy() for a in self.args]

    def __repr__(self):
        return self.name


ALL, NUMBERS = "fiub", "fiu"
exact = partial(Case, kinds=NUMBERS, exact=True)
moving = partial(Case, kinds=ALL, exact=True)
discrete = partial(Case, kinds=ALL, exact=True, smooth=False)


def layer(name, function, *args):
    """`function` takes the module to draw its operators from."""
    return Case(name, partial(function, nn), *args, reference=partial(function, references))


def ufuncs(make, names, *args, **options):
    return [make(name, getattr(np, name), *args, **options) for name in names.split()]


def assigned(key):
    def assign(x, new):
        x = x * x
        x[key] = new
        return x

    return assign


def shift_in_place(x):
    x = x.copy()
    x[1:] += x[:-1]
    x[:] = x[::-1]
    x *= x
    return x


def through_views(x):
    x = x + x
    before = x * x
    column, row = x.T[1], x[0]
    column *= x[:, 2]
    x.reshape(-1)[::5] = 1
    return before, row, x


def filled(x):
    out = np.zeros((3, 2, 4), x.dtype)
    for row in range(3):
        out[row, 0] = x[row] * x[row - 1]
        for column in range(2):
            out[row, 1, column] += x[row, column]
    return out


def stencil(u):
    u = u.copy()
    for _ in range(3):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] * u[1:-1, 2:])
    return u


def masked(x):
    x = x + x
    x[x > 1] = 0
    return x


def with_out(x, y):
    out = np.empty_like(x)
    np.multiply(x, y, out=out)
    np.add(out, x, out=out, where=y > 0)
    return out


def added_at(x, index, addend):
    x = x * x
    np.add.at(x, index, addend)
    return x


def maximum_at(x, index, other):
    x = x * x
    np.maximum.at(x, index, other)
    return x


def assigned_at(x, index, new):
    x = x * x
    x[index] = new
    x[index[0]][1] = new[0, 0]
    return x


def added_through_index(x, index):
    x = x * x
    x[index] += x[0]
    return x


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def block(nn, x, w, scale, bias):
    y, mean, var = nn.batch_norm_train(nn.conv(x, w, padding=1), scale, bias)
    return nn.max_pool(nn.leaky_relu(y, 0.1), 2), mean, var


ROWS = np.array([2, 0, 2, -1, -3])
COLUMNS = np.array([1, 3, 1, 0, -2], np.int32)
MASK = np.array([True, False, True, True])

CASES = [
    # Elementwise
    *ufuncs(exact, "subtract divide", real(3, 19), positive(19)),
    *ufuncs(moving, "add multiply maximum minimum fmax fmin", real(3, 1, 5), real(4, 5)),
    *ufuncs(exact, "floor_divide remainder fmod", real(37), positive(37)),
    *ufuncs(exact, "negative positive sign", real(37)),
    *ufuncs(moving, "absolute square floor ceil trunc", real(37)),
    *ufuncs(exact, "rint fabs reciprocal sqrt", positive(37), kinds="f"),
    *ufuncs(exact, "copysign heaviside", real(37), real(37), kinds="f"),
    *ufuncs(Case, "exp exp2 expm1 tanh sin cos sinh cosh arctan arcsinh deg2rad rad2deg", real(37)),
    *ufuncs(Case, "log log2 log10 log1p cbrt", positive(37)),
    *ufuncs(Case, "tan arcsin arccos arctanh", unit(37)),
    *ufuncs(Case, "arctan2 hypot logaddexp", real(37), real(37)),
    *ufuncs(discrete, "less less_equal greater greater_equal equal not_equal", real(5, 9), real(9)),
    *ufuncs(discrete, "logical_and logical_or logical_xor", real(37), real(37)),
    *ufuncs(discrete, "logical_not isnan isinf isfinite", real(37)),
    *ufuncs(discrete, "bitwise_and bitwise_or bitwise_xor", real(37), real(37), kinds="iub"),
    *ufuncs(discrete, "left_shift right_shift", real(99), real(99), kinds="iu"),
    discrete("invert", np.invert, real(37), kinds="iub"),
    discrete("signbit", np.signbit, real(37), kinds="f"),
    Case("arccosh", np.arccosh, Data((37,), 1.5, 3)),
    Case("hfft", lambda x: np.fft.hfft(np.fft.ihfft(x, norm="ortho") ** 2, 5), real(2, 6)),
    Case("unique", lambda x: np.unique(x), real(2, 3)),
    Case("rosen", lambda x: (scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)), real(5)),
    Case("erf", scipy.special.erf, real(37)),
    Case("erfc", scipy.special.erfc, real(37)),
    Case("nextafter", np.nextafter, real(37), real(37), exact=True),
    Case("ldexp", lambda x: np.ldexp(x, 3), real(37), exact=True),
    Case("exponent", lambda x: np.frexp(x)[0], real(37), exact=True),
    Case("modulus", lambda x, y: abs(x + 1j * y), real(37), real(37)),
    Case("multiply_add", lambda x, y: ((x + 1j * y) * (y - 2j * x)).imag, real(37), real(37)),
    Case("expit", scipy.special.expit, real(37)),
    Case("power", np.power, positive(37), positive(37), kinds=NUMBERS),
    Case(
        "constant powers", lambda x: (x**2, x**3, x**4, x**7, x**0, x**0.5, x**-1.0, 2**x), positive(9), kinds=NUMBERS
    ),
    exact("python scalars", lambda x: (x * 2 + 1, 0.1 - x, 3 / x, x // 2, 7 % x, x + True), positive(9)),
    exact("numpy scalars", lambda x: (x * np.float64(0.1), np.float32(2) - x, x + np.int8(3)), real(9)),
    moving(
        "where", lambda x, y: (np.where(x > y, x, y), np.where(x, 1, y), np.where(x > 0, 0.5, x)), real(3, 9), real(9)
    ),
    exact("clip", lambda x, y: (np.clip(x, 0, 1), x.clip(None, y), np.clip(x, y, 1.5)), real(3, 9), real(9)),
    exact("round", lambda x: (np.round(x), x.round(1)), real(9)),
    discrete("casts", lambda x: [x.astype(code) for code in "?bhiqfd"], real(37)),
    exact("out and where", with_out, real(3, 9), real(9)),
    exact("outer ufunc", np.subtract.outer, real(3), real(2, 5)),
    exact("0-d", lambda x, y: (x * y, x[()] + y[...], x.sum(), np.where(x > y, x, y)), real(), real()),
    # Reductions
    Case("sum", lambda x: (x.sum(), np.sum(x, 1), x.sum((0, 2), keepdims=True), x.sum(-1)), real(3, 5, 37), kinds=ALL),
    Case("sum with dtype", lambda x: x.sum(0, np.float64), real(5, 3), kinds=ALL),
    Case("prod", lambda x: (x.prod(), np.prod(x, 0), x.prod(1)), positive(3, 5), kinds=ALL),
    Case("mean", lambda x: (x.mean(), np.mean(x, (1, 2)), x.mean(0, keepdims=True)), positive(3, 5, 7), kinds=ALL),
    Case(
        "var", lambda x: (x.var(), np.var(x, 0, ddof=1), x.std(1, keepdims=True), np.std(x)), real(6, 9), kinds=NUMBERS
    ),
    moving("extremes", lambda x: (x.max(), np.min(x, 0), x.max((0, 2), keepdims=True), x.min(-1)), real(3, 5, 37)),
    discrete("positions", lambda x: (x.argmax(), np.argmin(x, 0), x.argmax(-1, keepdims=True)), real(3, 5, 37)),
    discrete("truths", lambda x: ((x > 1).any(1), np.all(x), np.count_nonzero(x > 0, axis=0)), real(5, 3)),
    Case("reduce", lambda x: (np.add.reduce(x), np.maximum.reduce(x, 1)), real(5, 3), kinds=ALL),
    Case("running", lambda x: (x.cumsum(1), x.cumprod(0), np.maximum.accumulate(x, 1)), real(3, 11), kinds=ALL),
    Case("masked mean", lambda x: np.sqrt(x[x > 0]).mean(), real(5, 7)),
    Case("norms", lambda x: [np.linalg.norm(x), *[np.linalg.norm(x, p, 1) for p in (1, 2, np.inf)]], real(4, 6)),
    Case("long sums", lambda x: (x.sum(), (x * x).sum(0), x.mean(1), x.T[:2].sum(1)), positive(2111, 37)),
    Case("layer norm", layer_norm, real(5, 43), real(43)),
    Case("distances", lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)).min(1), real(9, 3), real(21, 3)),
    Case("empty", lambda x: (x * 2, x.sum(0), x.prod(0), x.sum(1), x.T @ x), real(0, 3), kinds=ALL),
    # Products
    Case("matmul", np.matmul, real(13, 21), real(21, 19), kinds=ALL),
    Case("matmul transposed", lambda a, b: (a.T @ b, b.T @ a, a @ a.T), real(21, 13), real(21, 35)),
    Case("matmul vectors", lambda a, v, u: (a @ v, u @ a, v @ v), real(7, 9), real(9), real(7), kinds=NUMBERS),
    Case("matmul batches", lambda a, b, c: (a @ b, a @ c, c.T @ a.mT), real(2, 1, 5, 7), real(3, 7, 4), real(7, 6)),
    Case("small matrices", np.matmul, real(19, 3, 4), real(19, 4, 2)),
    Case("outer matmul", lambda a, b: np.einsum("ikb,bjk->jbi", a, b), real(3, 1, 2), real(2, 5, 1), kinds=NUMBERS),
    Case("matmul deep", np.matmul, unit(5, 2500), unit(2500, 7)),
    Case("matmul epilogue", lambda a, w, b: np.tanh((a @ w).reshape(3, 4, 9) + b), unit(12, 5), unit(5, 9), real(4, 1)),
    Case(
        "dot", lambda a, b: (np.dot(a, b), a.dot(b[0]), np.dot(a[0, 0], b), np.dot(2, a)), real(2, 3, 4), real(5, 4, 3)
    ),
    Case("tensordot", lambda a, b: np.tensordot(a, b, ((0, 2), (2, 1))), real(3, 5, 4), real(6, 4, 3)),
    Case("einsum", lambda a, b: np.einsum("iij,jk,lk->li", a, b, b), real(3, 3, 4), real(4, 5)),
    Case("inner and outer", lambda a, b: (np.inner(a, b), np.outer(a, b), np.vdot(a, a)), real(3, 4), real(2, 4)),
    # Shapes
    moving(
        "reshape", lambda x: (x.reshape(4, -1), x.T.reshape(5, 12), np.reshape(x, (6, 10), order="F")), real(3, 4, 5)
    ),
    moving("ravel", lambda x: (x.ravel(), x.T.flatten(), np.ravel(x[:, ::2]), x.flatten("F")), real(3, 4, 5)),
    moving(
        "transpose",
        lambda x: (x.transpose(1, 2, 0).copy(), np.moveaxis(x, 0, -1) * x.T.swapaxes(0, 1)),
        real(19, 9, 21),
    ),
    moving(
        "unit axes", lambda x: (x.squeeze(), np.expand_dims(x, (0, -1)), np.atleast_2d(x[0, 0]), x[None]), real(3, 1, 4)
    ),
    moving("broadcast_to", lambda x: np.broadcast_to(x, (2, 3, 4)) * x, real(3, 1)),
    moving("flips", lambda x: (np.flip(x) * x, np.flipud(x) * np.fliplr(x)), real(5, 11)),
    moving(
        "concatenate",
        lambda x, y: (np.concatenate([x, y * y, x], 1), np.concatenate((x, y), None)),
        real(3, 2),
        real(3, 9),
    ),
    moving(
        "stacks",
        lambda x, y: (np.stack([x, y], -1), np.hstack([x, y]), np.vstack([x, y]), np.column_stack([x, y])),
        real(5),
        real(5),
    ),
    moving("append", lambda x: np.append(x, x[0]), real(2, 3)),
    moving(
        "split", lambda x: [a * a for a in np.split(x, 3, 1) + np.split(x, [1, 3]) + np.array_split(x, 3)], real(4, 6)
    ),
    moving(
        "tile and repeat",
        lambda x: (np.tile(x, (2, 1, 3)), x.repeat(2, 1), np.repeat(x, [1, 0, 2], 0), x[0, 0].repeat(2, -1)),
        real(3, 4),
    ),
    moving("roll", lambda x: (np.roll(x, 2), np.roll(x, (1, -5), (0, 1))), real(3, 4)),
    moving("diff", lambda x: (np.diff(x), np.diff(x, 2, 0)), real(4, 5)),
    moving("pad", lambda x: (np.pad(x, 1), np.pad(x, ((0, 2), (3, 1)), constant_values=1)), real(3, 9)),
    moving("pad with values", lambda x: np.pad(x, 1, constant_values=(x[0, 0], 1)), real(3, 4)),
    *[
        moving(f"pad {mode}", partial(np.pad, pad_width=((1, 4), (2, 0)), mode=mode), real(3, 4))
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
    # Creation
    moving("like", lambda x: (np.zeros_like(x) + x, np.ones_like(x, float) * x, np.full_like(x, x[0, 0])), real(2, 3)),
    exact(
        "made",
        lambda x: (np.full(3, x[0]) + np.arange(3), np.eye(3) * x, np.ones((2, 3)) * np.linspace(0, 1, 3) * x),
        real(3),
    ),
    moving("array", lambda x: (np.array([[x[0], 1], [x[2], x[1]]]), np.asarray([x, x]), np.array(x, ndmin=2)), real(3)),
    exact("linspace", lambda x: np.linspace(x[0], x[1], 7), real(2)),
    # Indexing
    moving(
        "slices", lambda x: [a * a for a in (x[1], x[::-1, 1::2], x[..., None, -2], x[1, 2, 3], x[5:])], real(3, 4, 19)
    ),
    moving("gather", lambda x, i: (x[i], x[:, i], x[i[0]], x[[0, 2]], np.take(x, i, 1)), real(3, 11), ROWS),
    moving(
        "gather pairs",
        lambda x, i, j: (x[i, j], x[i[:, None], j], x[i, :, j], x[:, 0, i], x[0, :, j]),
        real(3, 4, 5),
        ROWS,
        COLUMNS,
    ),
    moving("take_along_axis", lambda x: np.take_along_axis(x, x.argmax(1)[:, None], 1), real(5, 7)),
    moving("known mask", lambda x: x[:, np.arange(4) != 1], real(3, 4)),
    moving("assign slice", assigned(np.s_[1:, ::-2]), real(3, 9), real(5)),
    moving("assign element", assigned((1, -2)), real(3, 4), real()),
    moving("assign columns", assigned(np.s_[:, [3, 0]]), real(3, 4), real(3, 2)),
    moving("assign at", assigned_at, real(3, 4), ROWS, real(5, 4)),
    moving("add at", added_at, real(3, 11), ROWS, real(5, 11)),
    moving("maximum at", maximum_at, real(3, 11), ROWS, real(5, 11)),
    moving("add through index", added_through_index, real(3, 4), ROWS),
    exact("assign masked", masked, real(3, 9)),
    moving("overlap", shift_in_place, real(41)),
    moving("views", through_views, real(3, 4)),
    moving("fill", filled, real(3, 4)),
    exact("stencil", stencil, unit(7, 13), kinds="f"),
    # Networks
    Case("pad mean", lambda x: np.pad(x, ((2, 0), (1, 3)), "mean", stat_length=(2, 3)), real(4, 5), kinds=NUMBERS),
    moving("pad extremes", lambda x: (np.pad(x, 2, "maximum"), np.pad(x, (0, 1), "minimum")), real(4, 5)),
    Case("pad ramp", lambda x: np.pad(x, ((3, 0), (1, 2)), "linear_ramp", end_values=(1, -2)), real(4, 5)),
    layer("relu", lambda nn, x: nn.relu(x), real(37)),
    layer("leaky_relu", lambda nn, x: (nn.leaky_relu(x), nn.leaky_relu(x, 0.2)), real(37)),
    layer("sigmoid", lambda nn, x: nn.sigmoid(x), real(37)),
    layer("softmax", lambda nn, x: (nn.softmax(x), nn.softmax(x, 1), nn.log_softmax(x, 0)), real(3, 5, 11)),
    layer("cross-entropy", lambda nn, x, t: nn.softmax_cross_entropy(x, t), real(5, 10), np.array([3, 0, 9, 3, 1])),
    layer("soft cross-entropy", lambda nn, x, t: nn.softmax_cross_entropy(x, t), real(5, 10), positive(5, 10)),
    layer("batch_norm", lambda nn, *a: nn.batch_norm(*a), real(2, 3, 4, 5), real(3), real(3), real(3), positive(3)),
    layer("batch_norm_train", lambda nn, *a: nn.batch_norm_train(*a), real(2, 3, 4, 5), real(3), real(3)),
    layer(
        "batch_norm_train axis 0",
        lambda nn, *a: nn.batch_norm_train(*a, axes=(0,)),
        real(6, 3, 4),
        real(3, 4),
        real(3, 4),
    ),
    layer("conv", lambda nn, *a: nn.conv(*a, padding=1), real(2, 3, 6, 7), real(5, 3, 3, 3), real(5)),
    layer("conv 1-d", lambda nn, *a: nn.conv(*a, stride=3, padding="same"), real(2, 3, 20), real(4, 3, 4)),
    layer("conv 3-d", lambda nn, *a: nn.conv(*a, stride=(1, 2, 1)), real(1, 2, 4, 5, 4), real(3, 2, 2, 3, 2)),
    layer(
        "conv strided",
        lambda nn, *a: nn.conv(*a, stride=2, padding=((0, 1), (2, 1))),
        real(2, 3, 8, 9),
        real(4, 3, 3, 1),
    ),
    layer(
        "conv dilated",
        lambda nn, *a: nn.conv(*a, stride=2, dilation=(2, 3), groups=2),
        real(1, 4, 9, 10),
        real(6, 2, 3, 2),
    ),
    layer(
        "conv depthwise", lambda nn, *a: nn.conv(*a, stride=2, padding=1, groups=5), real(2, 5, 7, 6), real(5, 1, 3, 3)
    ),
    layer(
        "max_pool",
        lambda nn, x: (nn.max_pool(x, 2), nn.max_pool(x, 3, stride=2, padding=1, ceil_mode=True)),
        real(2, 3, 6, 7),
    ),
    layer("max_pool wide", lambda nn, x: nn.max_pool(x, 4, stride=1), real(1, 2, 7, 9)),
    layer(
        "avg_pool",
        lambda nn, x: (nn.avg_pool(x, (2, 3)), nn.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True)),
        real(2, 3, 6, 7),
    ),
    layer(
        "avg_pool of real cells",
        lambda nn, x: nn.avg_pool(x, 3, stride=1, padding=1, count_padding=False),
        real(2, 3, 9),
    ),
    layer("global pools", lambda nn, x: (nn.global_max_pool(x), nn.global_avg_pool(x)), real(2, 3, 4, 5)),
    layer(
        "conv_transpose",
        lambda nn, *a: nn.conv_transpose(*a, stride=2, padding=1, output_size=(6, 6)),
        real(2, 3, 4, 3),
        real(3, 5, 3, 3),
        real(5),
    ),
    layer(
        "conv_transpose 1-d",
        lambda nn, *a: nn.conv_transpose(*a, stride=3, padding="same", dilation=2, groups=2),
        real(2, 4, 6),
        real(4, 3, 3),
    ),
    layer(
        "conv_transpose 3-d",
        lambda nn, *a: nn.conv_transpose(*a, stride=(1, 2, 3)),
        real(1, 2, 2, 3, 2),
        real(2, 3, 2, 3, 2),
    ),
    layer("reorg", lambda nn, x: nn.reorg(x), real(2, 3, 4, 6)),
    layer("rectified_sigmoid", lambda nn, x: nn.rectified_sigmoid(x), real(37)),
    layer("power_law", lambda nn, x: nn.power_law(x, 1.4, scale=2, shift=0.5), positive(37)),
    layer("rrelu", lambda nn, x: nn.rrelu(x, r=np.linspace(0, 0.5, 37, dtype=x.dtype)), real(37)),
    layer("cross_entropy", lambda nn, p, t: nn.cross_entropy(p, t), positive(5, 10), positive(5, 10)),
    layer("binary_cross_entropy", lambda nn, p, t: nn.binary_cross_entropy(p, t), Data((5, 9), 0.1, 0.9), unit(5, 9)),
    layer("l1_loss", lambda nn, x, t: (nn.l1_loss(x, t), nn.l1_loss(x)), real(5, 10), real(5, 10)),
    layer("l2_loss", lambda nn, x, t: (nn.l2_loss(x, t), nn.l2_loss(x)), real(5, 10), real(5, 10)),
    layer("spectral_norm", lambda nn, w, u: nn.spectral_norm(w, u), real(5, 3, 2, 2), real(5)),
    layer("block", block, real(3, 2, 6, 6), real(9, 2, 3, 3), real(9), real(9)),
]
