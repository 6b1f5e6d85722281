"""Normalisations, activations, resizing and ignored targets, against PyTorch's values and gradients."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_same, normal, strict
from tracejit import grad, nn

torch = pytest.importorskip("torch")
F = torch.nn.functional

LABELS = np.array([[2, -100, 0, 5, 5], [-100, 1, 3, -100, 4]])
ROWS, IMAGES = normal(3, 4, 7), normal(2, 6, 4, 5)
SEVEN, SIX = [normal(7, seed=n) for n in (1, 2)], [normal(6, seed=n) for n in (1, 2)]


def resizing(x, size, mode, corners=False):
    theirs = {"mode": mode, "align_corners": corners} if mode != "nearest" else {}
    ours = {"mode": "linear", "align_corners": corners} if theirs else {}
    return lambda x: nn.resize(x, size, **ours), lambda x: F.interpolate(x, size, **theirs), x


CASES = {
    "layer_norm": (nn.layer_norm, lambda x, *rest: F.layer_norm(x, (7,), *rest), ROWS, *SEVEN),
    "bare layer_norm": (lambda x: nn.layer_norm(x, eps=0.1), lambda x: F.layer_norm(x, (7,), eps=0.1), ROWS[0, 0]),
    "rms_norm": (nn.rms_norm, lambda x, scale: F.rms_norm(x, (7,), scale, 1e-6), ROWS, SEVEN[0]),
    "group_norm": (lambda x, *p: nn.group_norm(x, 2, *p), lambda x, *p: F.group_norm(x, 2, *p), IMAGES, *SIX),
    "group_norm of rows": (lambda x: nn.group_norm(x, 2), lambda x: F.group_norm(x, 2), normal(3, 8)),
    "gelu": (nn.gelu, F.gelu, ROWS),
    "tanh gelu": (lambda x: nn.gelu(x, True), lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "silu": (nn.silu, F.silu, ROWS),
    "nearest": resizing(IMAGES, (9, 3), "nearest"),
    "linear": resizing(ROWS, 16, "linear"),
    "bilinear": resizing(IMAGES, (3, 11), "bilinear"),
    "corners": resizing(IMAGES, (7, 1), "bilinear", corners=True),
    "trilinear": resizing(normal(1, 2, 1, 3, 4), 3, "trilinear"),
    "ignore_index": (
        lambda x: nn.softmax_cross_entropy(x, LABELS, ignore_index=-100),
        lambda x: F.cross_entropy(x, torch.from_numpy(LABELS), reduction="none"),
        normal(2, 6, 5),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    ours, theirs, *arrays = CASES[name]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*tensors)
    weights = normal(*expected.shape, seed=3)
    expected.backward(torch.from_numpy(weights))
    both = strict(lambda xs: (ours(*xs), grad(lambda xs: (ours(*xs) * weights).sum())(xs)), device)
    assert_same(both(arrays), (expected.detach().numpy(), [x.grad.numpy() for x in tensors]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm", "tanh gelu", "silu", "bilinear"])
def test_16_bit_floats_are_rounded_once(name, dtype):
    ours, _, x, *rest = CASES[name]
    x = (300 * x).astype(dtype)
    assert_same(ours(x, *rest), ours(x.astype(np.float32), *rest).astype(dtype), exact=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_serves_changing_sizes(mode):
    ours = "nearest" if mode == "nearest" else "linear"
    doubled = strict(lambda x: nn.resize(x, (2 * x.shape[2], 8), mode=ours))
    for side in 20, 23, 27, 30:
        x = normal(2, 3, side, side + 1)
        assert_same(doubled(x), F.interpolate(torch.from_numpy(x), (2 * side, 8), mode=mode).numpy())
    assert doubled.cache_info().misses == 2


def test_an_ignored_row_may_hold_anything():
    logits, labels = np.array([[0, 0.0], [np.nan, -np.inf]]), np.array([1, 7])
    assert nn.softmax_cross_entropy(logits, labels, ignore_index=7).tolist() == [np.log(2), 0]
    slopes = grad(lambda x: nn.softmax_cross_entropy(x, labels, ignore_index=7).sum())(logits)
    assert slopes.tolist() == [[0.5, -0.5], [0, 0]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.layer_norm(ROWS, SIX[0]), ValueError, r"scale must have shape \(7,\)"),
        (lambda: nn.rms_norm(np.float32(1)), ValueError, "scalar"),
        (lambda: nn.group_norm(IMAGES, 4), ValueError, "divide the 6 channels"),
        (lambda: nn.gelu(ROWS, "none"), TypeError, "True or False"),
        (lambda: nn.resize(IMAGES, 3, mode="cubic"), ValueError, "'linear'"),
        (lambda: nn.resize(IMAGES, 3, align_corners=True), ValueError, "align_corners"),
        (lambda: nn.resize(IMAGES[..., :0], 3), ValueError, "no cells"),
        (lambda: nn.resize(IMAGES, 0), ValueError, "positive"),
        (lambda: nn.softmax_cross_entropy(ROWS, ROWS, ignore_index=0), ValueError, "class numbers"),
        (lambda: nn.softmax_cross_entropy(normal(2, 6, 5), LABELS, ignore_index=0), IndexError, "-100"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=rf"test_against_torch\.py:\d+.*{message}"):
        call()
