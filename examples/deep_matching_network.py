"""DeepMatching (Revaud, Weinzaepfel, Harchaoui and Schmid) as compiled programs, and its reciprocal filter.

Small patches of the first image are correlated with all of the second. Each level of a pyramid then scores patches
twice as large, letting their four quarters move a little, and the best paths back down the pyramid are the matches.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

import tracejit
from tracejit import nn

PATCH = 4  # the side of the smallest patches, in descriptor pixels
LARGEST_PATCH = 999  # in image pixels
POWER = 1.4
NINTH_CHANNEL = 0.3  # which gives a featureless patch something to match
QUARTERS = list(itertools.product((-1, 1), repeat=2))
MATCH = np.dtype([("x0", int), ("y0", int), ("x1", int), ("y1", int), ("score", float)])


@dataclass(frozen=True)
class Pyramid:
    """The geometry of the pyramid of patches.

    The sides and the search radius are in image pixels, and descriptors have 2 ** downscale fewer.
    """

    height: int
    width: int
    downscale: int = 1
    radius: int | None = None

    @property
    def factor(self) -> int:
        return 2**self.downscale

    @property
    def step(self) -> int:
        """The distance between patches, at every level."""
        return PATCH * self.factor

    @property
    def start(self) -> int:
        """The descriptor pixel of the second image at which the first patch's map starts, along either axis."""
        return 0 if self.radius is None else PATCH // 2 - self.radius // self.factor

    def grid(self, level: int) -> tuple[int, int]:
        return self.height // self.step + (level > 0), self.width // self.step + (level > 0)

    def sides(self) -> list[tuple[int, int]]:
        """The sides of the maps at each level."""
        rows, columns = self.grid(0)
        sides = [(PATCH * rows + 1, PATCH * columns + 1)]
        if self.radius is not None:
            sides = [(2 * self.radius // self.factor + 1,) * 2]
        largest = min(LARGEST_PATCH, max(rows, columns) * self.step)
        while self.step * 2 ** len(sides) <= largest and min(sides[-1]) > 3:
            if self.radius is not None and sides[-1][0] % 4 != 1:  # the pooled map would have no centre
                break
            sides.append((sides[-1][0] // 2 + 1, sides[-1][1] // 2 + 1))
        return sides

    def quarters(self, level: int) -> list[tuple[int, ...]]:
        """Return how far off each child of a patch is on the grid, and then on the pooled maps."""
        apart = {side: (side - 1) // 2 if level == 1 else side * 2 ** (level - 2) for side in (-1, 1)}
        return [(apart[v], apart[u], *((v, u) if self.radius is None else (0, 0))) for v, u in QUARTERS]

    def averaging(self, level: int) -> Any:
        """The weights of the 3 x 3 sparse convolution that takes the mean of each patch's children."""
        grid, below = self.grid(level), self.grid(level - 1)
        j, i = np.indices(grid).reshape(2, -1)
        entries = []
        for down, across, v, u in self.quarters(level):
            (parents,) = np.nonzero(
                (j + down >= 0) & (j + down < below[0]) & (i + across >= 0) & (i + across < below[1])
            )
            children = (j[parents] + down) * below[1] + i[parents] + across
            entries.append([parents, (children * 3 + v + 1) * 3 + u + 1])
        rows, columns = np.concatenate(entries, axis=1)
        return sparse.csr_array((1 / np.bincount(rows)[rows], (rows, columns)), (len(j), below[0] * below[1] * 9))

    def memory(self) -> int:
        """Estimate the bytes that matching float32 images takes, erring a little high."""
        entries = sum(np.prod([*self.grid(level), *sides], dtype=float) for level, sides in enumerate(self.sides()))
        return int(4 * (2.5 * entries + 64 * self.height * self.width))


def smoothed(x: np.ndarray, sigma: float, padding: int = 2) -> np.ndarray:
    """A 5 x 5 Gaussian blur of each channel that does not dim the borders."""
    channels, bell = x.shape[1], np.exp(-(np.arange(-2, 3) ** 2) / (2 * sigma**2))
    kernels = np.broadcast_to(np.outer(bell, bell).astype(x.dtype), (channels, 1, 5, 5))
    mass = nn.conv(np.ones((1, channels, 5, 5), x.dtype), kernels, padding=padding, groups=channels)[0]
    return nn.border_rectification(nn.conv(x, kernels, padding=padding, groups=channels), 1 / mass)


@tracejit.compile(strict=True)
def descriptors(images: np.ndarray, factor: int) -> np.ndarray:
    """Turn (N, H, W, 3) in 0..255 into each pixel's gradient in eight directions: (N, 9, H / factor, W / factor)."""
    grey = smoothed(images.mean(axis=3)[:, None], 1 / 0.996, padding=3)
    across, down = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    angles = np.arange(8).reshape(8, 1, 1) * np.pi / 4
    x = nn.relu(across * np.cos(angles).astype(grey.dtype) + down * np.sin(angles).astype(grey.dtype))
    x = smoothed(nn.rectified_sigmoid(0.2 * smoothed(x, 1 / 0.996)), 1 / 1.004)
    x = np.concatenate([x, np.full_like(x[:, :1], NINTH_CHANNEL)], axis=1)
    return nn.pixel_norm(nn.max_pool(x, factor), 1 / PATCH**2)


def pooled(maps: np.ndarray) -> np.ndarray:
    return nn.max_pool(maps, 3, stride=2, padding=1, ceil_mode=True)


# Small differences between neighbouring entries decide each path, so the sums are the most accurate ones.
@tracejit.compile(strict=True, precision="highest")
def responses(features: np.ndarray, pyramid: Pyramid, matrices: Sequence[Any]) -> list[np.ndarray]:
    """Score each patch of the first image at each place in the second: (1, patches, *sides) for each level."""
    radius = None if pyramid.radius is None else pyramid.radius // pyramid.factor
    both = features.reshape(1, -1, *features.shape[2:])
    levels = [nn.power_law(nn.patch_correlation(both, PATCH, radius=radius, normalize="static"), POWER)]
    for matrix in matrices:
        levels.append(nn.power_law(nn.sparse_conv(pooled(levels[-1]), matrix, size=3, padding=1), POWER))
    return levels


def shifted(x: np.ndarray, offsets: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """An array of `shape` that holds x[p] at p + offsets, and zero elsewhere."""
    widths = [(max(offset, 0), max(size - offset - extent, 0)) for offset, size, extent in zip(offsets, shape, x.shape)]
    return np.pad(x, widths)[tuple(slice(max(-offset, 0), max(-offset, 0) + n) for offset, n in zip(offsets, shape))]


def descended(scores: np.ndarray, maps: np.ndarray, pyramid: Pyramid, level: int) -> np.ndarray:
    """Turn the best score of a path through each entry of `level`, (*grid, *sides), into the same for the level below.

    `maps` are that level's responses. Each entry asks those above it, so no two threads write to one place.
    """
    grid, (height, width) = pyramid.grid(level - 1), maps.shape[2:]
    shape = (*grid, *scores.shape[2:])
    best, maps = pooled(maps).reshape(shape), maps.reshape(*grid, height, width)
    inherited = np.zeros_like(best)
    for offsets in pyramid.quarters(level):
        inherited = np.maximum(inherited, shifted(scores, offsets, shape))
    totals = np.where((inherited > 0) & (best > 0), inherited + best, 0)

    # A path moves to the first entry of its 3 x 3 window that holds the maximum.
    padded = shifted(maps, (0, 0, 1, 1), (*grid, 2 * shape[2] + 1, 2 * shape[3] + 1))
    chosen = np.zeros(shape, np.int8)
    for a, b in reversed(list(np.ndindex(3, 3))):
        chosen = np.where(padded[..., a::2, b::2][..., : shape[2], : shape[3]] == best, np.int8(3 * a + b), chosen)

    # Entry y lies in the windows y // 2 and (y + 1) // 2, at the tap y + 1 - 2 * window.
    totals, chosen = (x.repeat(2, axis=2).repeat(2, axis=3) for x in (totals, chosen))
    y, x = np.arange(height)[:, None], np.arange(width)
    result = np.zeros_like(maps)
    for v, u in np.ndindex(2, 2):
        tap = (3 * ((y + v) % 2 + 1 - v)).astype(np.int8) + ((x + u) % 2 + 1 - u).astype(np.int8)
        window = np.s_[..., v : v + height, u : u + width]
        result = np.maximum(result, np.where(chosen[window] == tap, totals[window], 0))
    return result


def best_in_cells(scores: np.ndarray, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """The best score in each PATCH x PATCH cell of maps that start `margin` into one, and where it lies in the cell."""
    counts = [-(-(side + margin) // PATCH) for side in scores.shape[2:]]
    padded = shifted(scores, (0, 0, margin, margin), (*scores.shape[:2], PATCH * counts[0], PATCH * counts[1]))
    cells = padded.reshape(*scores.shape[:2], counts[0], PATCH, counts[1], PATCH)
    best = cells.max(axis=(3, 5))
    places = np.arange(PATCH**2, dtype=np.int8).reshape(PATCH, 1, PATCH).T  # by column, as ties are broken
    return best, np.where(cells == best[:, :, :, None, :, None], places, np.int8(0)).max(axis=(3, 5))


@tracejit.compile(strict=True)
def candidates(levels: Sequence[np.ndarray], pyramid: Pyramid) -> tuple[np.ndarray, np.ndarray]:
    """The best path from each patch to each cell of the second image. No other can be the best of either."""
    scores = levels[-1].reshape(*pyramid.grid(len(levels) - 1), *levels[-1].shape[2:])
    for level in range(len(levels) - 1, 0, -1):
        scores = descended(scores, levels[level - 1], pyramid, level)
    return best_in_cells(scores, pyramid.start % PATCH)


def reciprocal(scores: np.ndarray, places: np.ndarray, pyramid: Pyramid) -> np.ndarray:
    """The candidates that are the best both of their patch and of their cell. A tie goes to the larger coordinates."""
    rows, columns = pyramid.grid(0)
    j, i, down, across = np.nonzero(scores)
    score, (right, below) = scores[j, i, down, across], np.divmod(places[j, i, down, across], PATCH)
    if pyramid.radius is not None:  # each map lies around its own patch
        down, across = down + j + pyramid.start // PATCH, across + i + pyramid.start // PATCH
    (inside,) = np.nonzero((down >= 0) & (down < rows) & (across >= 0) & (across < columns))
    step, factor = pyramid.step, pyramid.factor

    def winners(owners: np.ndarray) -> set[tuple]:
        best = np.zeros(rows * columns, score.dtype)
        np.maximum.at(best, owners[inside], score[inside])
        tied = inside[score[inside] == best[owners[inside]]]
        x0, y0 = step * i[tied] + step // 2, step * j[tied] + step // 2
        x1, y1 = step * across[tied] + factor * right[tied], step * down[tied] + factor * below[tied]
        ranked = sorted(zip(owners[tied], zip(x0, y0, x1, y1, score[tied])))
        return set(dict(ranked).values())

    matches = np.array(list(winners(j * columns + i) & winners(down * columns + across)), MATCH)
    return np.sort(matches, order=["y0", "x0"])


def match(images: np.ndarray, downscale: int = 1, radius: int | None = None, device: str = "cpu") -> np.ndarray:
    """The matches between two floating-point images (2, H, W, 3) in 0..255, as an array of MATCH."""
    pyramid = Pyramid(images.shape[1], images.shape[2], downscale, radius)
    rows, columns = pyramid.grid(0)
    matrices = [pyramid.averaging(level).astype(images.dtype) for level in range(1, len(pyramid.sides()))]
    # A compiled function runs where its arguments live, so the pyramid never leaves the device.
    cropped = tracejit.to_device(images[:, : rows * pyramid.step, : columns * pyramid.step], device)
    levels = responses(descriptors(cropped, pyramid.factor), pyramid, tracejit.freeze(matrices))
    scores, places = tracejit.to_device(candidates(levels, pyramid), "cpu")
    del levels
    return reciprocal(scores, places, pyramid)
