"""Convolutions written over sliding windows become the primitive, and so do their gradients."""

from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import tracejit
from tests.support import check, in_numpy, interpreting, normal
from tracejit import pipeline
from tracejit.ir import ops


def windows(x, size=(3, 2), padding=1):
    """(n, c, h, w, i, j)"""
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), (padding, padding), (0, padding)]), size, (2, 3))


def im2col(x, w):
    seen = windows(x).transpose(0, 2, 3, 1, 4, 5)
    return (seen.reshape(-1, w[0].size) @ w.reshape(len(w), -1).T).reshape(*seen.shape[:3], -1)


def by_strides(x, w):
    n, c, h, v = x.strides
    seen = as_strided(x, (2, 4, 3, 2, 3, 4), (n, c, h, v, 2 * h, 2 * v))
    return w.reshape(len(w), -1) @ seen.reshape(2, 24, 12)


def grouped(x, w):
    seen = windows(x)
    return np.einsum("ngchwij,gfcij->ngfhw", seen.reshape(2, 2, 2, *seen.shape[2:]), w[:, :2].reshape(2, 3, 2, 3, 2))


# x is (2, 4, 7, 8) and w is (6, 4, 3, 2).
RECOGNISED = {
    "einsum": lambda x, w: np.einsum("nchwij,fcij->nfhw", windows(x), w),
    "tensordot": lambda x, w: np.tensordot(w, windows(x)[:, :, ::2, 1::3], ((1, 2, 3), (1, 4, 5))),
    "dilated": lambda x, w: np.einsum("nchwij,fcij->hwfn", windows(x, (5, 2), 2)[..., ::2, :], w[..., ::-1]),
    "im2col": im2col,
    "as_strided": by_strides,
    "multiply and sum": lambda x, w: (windows(x)[:, None] * w[:, :, None, None]).sum((2, 5, 6)),
    "channels last": lambda x, w: np.tensordot(
        sliding_window_view(x.transpose(0, 2, 3, 1), (3, 2), (1, 2)), w.T, ((5, 4, 3), (0, 1, 2))
    ),
    "one axis": lambda x, w: sliding_window_view(x[0, 0, 0], 3) @ w[:, 0, :, 0].T,
    "grouped": grouped,
    "part of the image": lambda x, w: np.einsum("chwij,fcij->fhw", windows(x)[1, ::-2, 2:], w[:, :2]),
    "filter gradient": lambda x, w: np.einsum("nchwij,nfhw->fcij", windows(x), x * w.sum()),
}
OTHERS = {
    "one filter": lambda x, w: np.einsum("nchwij,cij->nhw", windows(x), w[0]),
    "flipped windows": lambda x, w: np.einsum("nchwij,fcij->nfhw", windows(x, (3, 1))[..., ::-1, :], w[..., :1]),
    "a filter for each place": lambda x, w: np.einsum(
        "nchi,fhi->nchf", sliding_window_view(x[..., 0], 3, 2), x[0, :, :5, :3]
    ),
    "ragged rows": lambda x, w: windows(x).reshape(-1, 21) @ x[0, :3, :, :2].reshape(21, 2),
}


def primitives(function, *args):
    with interpreting(), mock.patch.object(pipeline, "build", side_effect=pipeline.build) as build:
        result = function(*args)
    return result, [type(node.op) for node in build.call_args.args[0].graph.nodes]


@pytest.mark.parametrize("name", RECOGNISED | OTHERS)
def test_values_and_gradients(name):
    function, x, w = (RECOGNISED | OTHERS)[name], normal(2, 4, 7, 8), normal(6, 4, 3, 2)
    _, kinds = primitives(check, function, x, w)
    assert kinds.count(ops.Conv) == (name in RECOGNISED)

    def loss(x, w):
        return np.sum(np.sin(function(x, w)))

    (by_x, by_w), kinds = primitives(tracejit.grad(loss, (0, 1)), x, w)
    assert name in OTHERS or (kinds.count(ops.Conv), ops.Contract in kinds, ops.Fold in kinds) == (3, False, False)
    along_x, along_w = normal(*x.shape, seed=1), normal(*w.shape, seed=1)
    ahead, behind = (in_numpy(loss, x + step * along_x, w + step * along_w) for step in (1e-7, -1e-7))
    assert np.sum(by_x * along_x) + np.sum(by_w * along_w) == pytest.approx((ahead - behind) / 2e-7, rel=1e-5)


def test_it_keeps_the_precision_of_plain_numpy(device):
    x, w = normal(1, 32, 16, 16, dtype=np.float32), normal(32, 32, 3, 3, dtype=np.float32)
    x[0, 0, 8, 8] = np.nan

    def convolve(x, w):
        return np.einsum("nchwij,fcij->nfhw", windows(x, (3, 3)), w, optimize=True)

    check(convolve, x, w, compiled=tracejit.compile(convolve, strict=True, device=device))
