"""Enough of `tracejit.nn` in JAX to run the example models, with every image channels-last as JAX's users have it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

LAYOUT = ("NHWC", "HWIO", "NHWC")
EPSILON = 1e-5
MOMENTUM = 0.1


@dataclass
class Maps:
    """Feature maps that are stored as (N, H, W, C), and look like (N, C, H, W) to a model."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        batch, height, width, channels = self.array.shape
        return batch, channels, height, width

    def __len__(self) -> int:
        return len(self.array)

    def __add__(self, other: "Maps") -> "Maps":
        return Maps(self.array + other.array)

    def mean(self, axis: tuple[int, ...]) -> Any:
        return self.array.transpose(0, 3, 1, 2).mean(axis)

    def reshape(self, *shape: int) -> Any:
        return self.array.transpose(0, 3, 1, 2).reshape(shape)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.concatenate or keywords != {"axis": 1}:
            return NotImplemented
        return Maps(jnp.concatenate([maps.array for maps in arguments[0]], axis=-1))


@dataclass
class Running:
    """A statistic that `batch_norm_train` replaces, since JAX cannot write in place."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


@contextmanager
def standing_in(package: str) -> Iterator[None]:
    """Make this module the `nn` of each of the package's modules."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{package}.") and hasattr(module, "nn"):
                stack.enter_context(mock.patch.object(module, "nn", sys.modules[__name__]))
        yield


def as_kernels(parameters: dict[str, Any]) -> dict[str, Any]:
    """Transpose weights from (H, W, C, F) to the shape that a model expects.

    XLA cancels this against the transpose in `conv`.
    """
    return {name: w.transpose(3, 2, 0, 1) if w.ndim == 4 else w for name, w in parameters.items()}


def plain(x: Any) -> Any:
    return x.array if isinstance(x, Maps) else x


def _like(x: Any, array: Any) -> Any:
    return Maps(array) if isinstance(x, Maps) else array


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value


def conv(x: Maps, w: Any, b: Any = None, *, stride: Any = 1, padding: Any = 0) -> Maps:
    margins = [(margin, margin) for margin in _pair(padding)]
    y = lax.conv_general_dilated(x.array, w.transpose(2, 3, 1, 0), _pair(stride), margins, dimension_numbers=LAYOUT)
    return Maps(y if b is None else y + b)


def conv_transpose(x: Maps, w: Any, *, stride: Any, padding: Any, output_size: tuple[int, int]) -> Maps:
    margins = [
        (size - 1 - margin, wanted - 1 + margin - (extent - 1) * step)
        for size, margin, wanted, extent, step in zip(
            w.shape[2:], _pair(padding), output_size, x.shape[2:], _pair(stride)
        )
    ]
    kernel = w.transpose(2, 3, 1, 0)
    return Maps(lax.conv_transpose(x.array, kernel, _pair(stride), margins, None, LAYOUT, transpose_kernel=True))


def _pooled(x: Maps, identity: float, combine: Any, size: int, stride: int | None, padding: int) -> Any:
    steps, margins = (1, *_pair(stride or size), 1), [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    return lax.reduce_window(x.array, identity, combine, (1, size, size, 1), steps, margins)


def max_pool(x: Maps, size: int, *, stride: int | None = None, padding: int = 0) -> Maps:
    return Maps(_pooled(x, -np.inf, lax.max, size, stride, padding))


def avg_pool(x: Maps, size: int, *, stride: int | None = None, padding: int = 0) -> Maps:
    return Maps(_pooled(x, 0.0, lax.add, size, stride, padding) / size**2)


def reorg(x: Maps) -> Maps:
    batch, channels, height, width = x.shape
    blocks = x.array.reshape(batch, height // 2, 2, width // 2, 2, channels)
    return Maps(blocks.transpose(0, 1, 3, 2, 4, 5).reshape(batch, height // 2, width // 2, 4 * channels))


def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, var: Any) -> Any:
    return _like(x, (plain(x) - mean) * (scale * lax.rsqrt(var + EPSILON)) + bias)


def batch_norm_train(x: Any, scale: Any, bias: Any, *, axes: None, running: tuple[Running, Running]) -> Any:
    values = plain(x)
    over, count = tuple(range(values.ndim - 1)), values.size // values.shape[-1]
    mean, var = values.mean(over), values.var(over)
    for statistic, latest in zip(running, (mean, var * count / (count - 1))):
        statistic.array += MOMENTUM * (latest - statistic.array)
    return batch_norm(x, scale, bias, mean, var), mean, var


def relu(x: Any) -> Any:
    return _like(x, jax.nn.relu(plain(x)))


def leaky_relu(x: Any, slope: float = 0.01) -> Any:
    return _like(x, jax.nn.leaky_relu(plain(x), slope))


def sigmoid(x: Any) -> Any:
    return _like(x, jax.nn.sigmoid(plain(x)))


def softmax(x: Any) -> Any:
    return jax.nn.softmax(x)


def softmax_cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def l2_loss(x: Maps, targets: Any) -> Any:
    return 0.5 * jnp.square(x.array - targets).sum(axis=(1, 2, 3))
