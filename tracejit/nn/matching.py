"""The layers of dense image matching: descriptors of unit length, and the correlation of their patches."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array
from tracejit.ir import ops
from tracejit.ir.graph import Shape
from tracejit.ir.index import ceil_divide
from tracejit.nn.arguments import floating, like, operator_function, spatial_rank, widened
from tracejit.nn.convolution import conv

_NORMALIZATIONS = {"none": "none", "static": "static", "s": "static", "dynamic": "dynamic", "d": "dynamic"}
_TILE = 4  # patches along each side, so that a product has 16 filters to fill its vectors with
_MOST_WASTE = 3  # the factor of extra arithmetic that a product's speed still makes up for


@operator_function
def pixel_norm(x: Any, squared_length: Any = 1, *, eps: Any = 1e-16) -> Any:
    """Return x * sqrt(squared_length / (sum(x ** 2) + eps)), where the sum is over each pixel's channels."""
    x = floating("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C, *spatial), but has shape {x.shape}.")
    if not (squared_length >= 0 and eps >= 0):
        raise ValueError(f"squared_length and eps must be at least 0, but are {squared_length} and {eps}.")
    wide = widened(x)
    length = np.sqrt((wide * wide).sum(1, keepdims=True) + as_array(eps, wide.dtype))
    return (wide * (np.sqrt(as_array(squared_length, wide.dtype)) / length)).astype(x.dtype, copy=False)


@operator_function
def border_rectification(x: Any, table: Any) -> Any:
    """Multiply x by `table` (C, *odd sides), whose edges lie on x's edges and whose centre covers the interior."""
    x, table = floating("x", x), floating("table", table)
    if table.ndim != spatial_rank(x) + 1 or table.shape[0] != x.shape[1] or not all(k % 2 for k in table.shape[1:]):
        raise ValueError(
            f"for x of shape {x.shape}, table must have {x.shape[1]} channels and then {x.ndim - 2} odd sides, "
            f"but has shape {table.shape}."
        )
    for axis in range(1, table.ndim):
        side, extent = table.shape[axis], x.shape[axis + 1]
        place, middle = counting(extent), number_of(side // 2)
        table = np.take(table, np.where(place < middle, place, np.maximum(middle, place + (side - extent))), axis)
    return Tracer.holding((widened(x) * widened(table)).astype(x.dtype, copy=False).read(), like(x))


@operator_function
def patch_correlation(x: Any, size: int, *, radius: Any = None, padding: Any = None, normalize: str = "dynamic") -> Any:
    """Correlate each size x size patch of A with B, where x (N, 2C, H, W) is A and then B along the channels.

    Each patch, in row-major order, is one channel of the result. Entry (y, x) of its (H + 1, W + 1) map puts the
    patch's pixel (size // 2, size // 2) on B's pixel (y, x). With a `radius`, the map is instead the square of side
    2 * radius + 1 around the patch's own place, and `padding=-radius` crops A so that no patch leaves B.

    `normalize` is "none", "static" (times size ** 2, over the number of taps inside B) or "dynamic" (over the sum of
    the patch's squares at those taps). The last two give 0 where the divisor is 0, and beyond 0..H by 0..W.
    """
    x, size = floating("x", x), operator.index(size)
    if x.ndim != 4 or x.shape[1] % 2:
        raise ValueError(f"x must have shape (N, 2 * C, H, W), two images' channels in turn, but has shape {x.shape}.")
    if not isinstance(normalize, str) or normalize not in _NORMALIZATIONS:
        raise ValueError(f"normalize must be 'none', 'static' or 'dynamic', not {normalize!r}.")
    radius = None if radius is None else operator.index(radius)
    crop = _crop(size, radius, padding)
    (count, channels, height, width), sides = x.shape, [extent - 2 * crop for extent in x.shape[2:]]
    if any(side < size or side % size for side in sides):
        cropped = f" once {crop} is cropped from each edge" if crop else ""
        raise ValueError(f"the sides of x, of shape {x.shape}, must be positive multiples of size={size}{cropped}.")
    wide, channels, grid = widened(x), channels // 2, (sides[0] // size, sides[1] // size)
    first, second = wide[:, :channels, crop : height - crop, crop : width - crop], wide[:, channels:]
    patches = first.reshape(count, channels, grid[0], size, grid[1], size).transpose(0, 2, 4, 1, 3, 5)

    # Per axis, where in B each entry of each patch's map lies. Without a radius all patches have the same places.
    if radius is None:
        y = _correlated(patches.reshape(count, grid[0] * grid[1], channels, size, size), second, size // 2)
        places = [np.arange(extent + 1)[None] for extent in (height, width)]
    else:
        y = _correlated_nearby(patches, second, radius, radius - crop)
        places = [crop + size // 2 + size * np.arange(n)[:, None] + np.arange(-radius, radius + 1) for n in grid]
    if normalize != "none":
        down, across = (_taps_inside(*pair, size).astype(wide.dtype) for pair in zip(places, (height, width)))
        if _NORMALIZATIONS[normalize] == "static":
            divisor = as_array(down.sum(2) / size)[:, None, :, None] * (across.sum(2) / size)[:, None]
            divisor = divisor.reshape(-1, *y.shape[2:])
        else:
            divisor = _energy_inside(patches, down, across)
        y = np.where(divisor == 0, 0, y / np.where(divisor == 0, 1, divisor))
    return Tracer.holding(y.astype(x.dtype, copy=False).read(), like(x, y.shape))


def _crop(size: int, radius: int | None, padding: Any) -> int:
    """Return how many pixels A loses at each edge."""
    if size < 1:
        raise ValueError(f"size must be positive, but is {size}.")
    if radius is not None and radius < 0:
        raise ValueError(f"radius must be at least 0, or None to search everywhere, but is {radius}.")
    allowed = [size // 2] if radius is None else [radius, -radius]
    padding = allowed[0] if padding is None else operator.index(padding)
    if padding not in allowed:
        choices = " or ".join(map(str, allowed))
        raise ValueError(f"with size={size} and radius={radius}, padding must be {choices}, but is {padding}.")
    return max(-padding, 0)


def _taps_inside(places: np.ndarray, extent: int, size: int) -> np.ndarray:
    """Return a new last axis, of whether each tap falls inside B. None does for a place beyond 0..extent."""
    taps = places[..., None] - size // 2 + np.arange(size)
    return (taps >= 0) & (taps < extent) & ((places >= 0) & (places <= extent))[..., None]


def _energy_inside(patches: Any, down: np.ndarray, across: np.ndarray) -> Any:
    """Return for each entry of each map, the sum of the patch's squares at the taps inside B."""
    count, rows, columns, _, size, _ = patches.shape
    by_row = ((patches * patches).sum(3)[..., None, :] * across[:, None]).sum(5)
    by_row = by_row.reshape(count, rows * columns, size, across.shape[1])
    down = np.repeat(down, columns, 0) if len(down) > 1 else down
    # Written out, the last sum fuses into the division. A reduction would be stored, at the size of the result.
    return sum(by_row[:, :, tap, None] * down[..., tap, None] for tap in range(size))


def _correlated(filters: Any, images: Any, before: int | None = None) -> Any:
    """Return each image (G, C, H, W) with filters of its own (G, F, C, k, k).

    Padding `before` gives H + 1 by W + 1 maps.
    """
    count, features, channels, size, _ = filters.shape
    groups = max(count, 1)
    maps = conv(
        images.reshape(1, count * channels, *images.shape[2:]),
        filters.reshape(count * features, count * channels // groups, size, size),
        padding=0 if before is None else [(before, size - before)] * 2,
        groups=groups,
    )
    return maps.reshape(count, features, *maps.shape[2:])


def _correlated_nearby(patches: Any, second: Any, radius: int, margin: int) -> Any:
    """Correlate each patch with the pixels near it.

    One patch alone has nothing to reuse. So a tile of them is correlated with all that any of them needs of B,
    which is a product, and each then keeps its own square.
    """
    count, rows, columns, channels, size, _ = patches.shape
    side = 2 * radius + 1
    most = _TILE if (side + (_TILE - 1) * size) ** 2 <= _MOST_WASTE * side**2 else 1
    tile = min(most, rows), min(most, columns)
    tiles = ceil_divide(rows, tile[0]), ceil_divide(columns, tile[1])
    whole = tiles[0] * tile[0], tiles[1] * tile[1]

    filters = _embedded(patches, (0,) * 6, (count, *whole, channels, size, size))
    filters = filters.reshape(count, tiles[0], tile[0], tiles[1], tile[1], channels, size, size).swapaxes(2, 3)
    padded = _embedded(second, (0, 0, margin, margin), (count, channels, *[n * size + 2 * radius for n in whole]))
    window = ops.Window(tuple(n * size + 2 * radius for n in tile), tuple(n * size for n in tile))
    images = Tracer.holding(window(padded.read())).transpose(0, 2, 3, 1, 4, 5)
    groups = count * tiles[0] * tiles[1]
    maps = _correlated(
        filters.reshape(groups, tile[0] * tile[1], channels, size, size),
        images.reshape(groups, channels, *window.sizes),
    )

    maps = maps.reshape(count, *tiles, *tile, *maps.shape[2:])
    maps = _staggered(_staggered(maps, (3, 5), size, side), (4, 6), size, side)
    maps = maps.swapaxes(2, 3).reshape(count, *whole, side, side)[:, :rows, :columns]
    return maps.reshape(count, rows * columns, side, side)


def _embedded(x: Any, starts: Shape, shape: Shape) -> Any:
    return Tracer.holding(ops.Pad(ops.Section.box(starts, x.shape), shape)(x.read()))


def _staggered(x: Any, axes: tuple[int, int], step: int, length: int) -> Any:
    """Return x[i, i * step : i * step + length] over two axes. Rereading rows at a longer pitch needs no gather."""
    x = np.moveaxis(x, axes, (-2, -1))
    *rest, count, pitch = x.shape
    flat = _embedded(x.reshape(*rest, count * pitch), (0,) * (x.ndim - 1), (*rest, count * (pitch + step)))
    return np.moveaxis(flat.reshape(*rest, count, pitch + step)[..., :length], (-2, -1), axes)
