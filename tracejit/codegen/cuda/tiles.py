"""The configurations of a product on the GPU, and the cost model that ranks them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tracejit.codegen.cuda.instructions import WARP
from tracejit.ir.arithmetic import (
    WARPGROUP_LINE,
    Arithmetic,
    arithmetic,
    multiplications,
    packs_by_depth,
)
from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import working_dtype
from tracejit.ir.index import ceil_divide, volume
from tracejit.ir.loops import Product
from tracejit.ir.size_classes import estimate
from tracejit.ir.sizes import Size, maximum
from tracejit.ir.target import CudaTarget

WORTH_TIMING = 1 << 28  # multiply-adds
_WORTH_WARPGROUPS = 1 << 22
_MOST_SUM_REGISTERS = {"fma": 64, "mma": 128, "wgmma": 128}
_OTHER_REGISTERS, _REGISTERS = 60, 1 << 16  # of a thread, and of a multiprocessor

# One multiprocessor of an H100, in cycles: its multiply-adds and bytes in each, and its waits.
_RATES = {
    ("fma", Arithmetic.FMA): 110,
    ("mma", Arithmetic.DOUBLE): 120,
    ("mma", Arithmetic.SPLIT): 170,
    ("mma", Arithmetic.TF32): 550,
    ("mma", Arithmetic.HALF): 1200,
    ("wgmma", Arithmetic.SPLIT): 340,
    ("wgmma", Arithmetic.TF32): 1024,
    ("wgmma", Arithmetic.HALF): 2048,
}
_LOADED_BYTES, _STORED_BYTES = 40, 20
_STEP_WAIT, _BLOCK_WAIT = 200, 2500


class Tiles(NamedTuple):
    """A block's tile, shared by a grid of warps (tensor cores) or of threads (FMA), with `stages` in shared memory."""

    rows: int
    columns: int
    depth: int
    workers_down: int
    workers_across: int
    stages: int
    engine: str

    @property
    def threads(self) -> int:
        return self.workers_down * self.workers_across * (1 if self.engine == "fma" else WARP)

    @property
    def sums(self) -> int:
        """How many each thread holds."""
        return self.rows * self.columns // self.threads

    def is_lighter(self, other: Any) -> bool:
        return self.sums < other.sums


# A tensor core's depth is given for float32. The same bytes hold twice as many 16-bit floats, and half as many float64.
TILES = [
    Tiles(128, 256, 32, 8, 1, 4, "wgmma"),
    Tiles(256, 128, 32, 8, 1, 4, "wgmma"),
    Tiles(128, 128, 32, 8, 1, 4, "wgmma"),
    Tiles(128, 128, 32, 8, 1, 3, "wgmma"),
    Tiles(256, 64, 32, 8, 1, 4, "wgmma"),
    Tiles(128, 64, 32, 8, 1, 4, "wgmma"),
    Tiles(128, 64, 32, 8, 1, 3, "wgmma"),
    Tiles(64, 128, 32, 4, 1, 4, "wgmma"),
    Tiles(64, 64, 32, 4, 1, 4, "wgmma"),
    Tiles(64, 32, 32, 4, 1, 6, "wgmma"),
    Tiles(128, 128, 32, 2, 2, 3, "mma"),
    Tiles(128, 128, 32, 2, 4, 3, "mma"),
    Tiles(128, 64, 32, 2, 2, 3, "mma"),
    Tiles(64, 64, 32, 2, 2, 4, "mma"),
    Tiles(128, 32, 32, 4, 1, 3, "mma"),
    Tiles(32, 32, 32, 2, 2, 4, "mma"),
    Tiles(128, 128, 16, 16, 16, 3, "fma"),
    Tiles(128, 64, 16, 16, 16, 3, "fma"),
    Tiles(64, 64, 16, 16, 16, 3, "fma"),
    Tiles(128, 32, 16, 16, 8, 3, "fma"),
    Tiles(32, 32, 16, 8, 8, 3, "fma"),
]


def _estimated_shape(product: Product) -> list[int]:
    """Return the batch, rows, columns and depth. A symbolic one stands for its class, the first of which is wide."""
    sizes = map(volume, (product.batch, product.rows, [product.column], product.depth))
    return [estimate(maximum(size, 16), most=1 << 16) if type(size) is Size else size for size in sizes]


def estimated_work(product: Product) -> int:
    """Return the multiply-adds of a product, or of the middle of its size class."""
    return math.prod(_estimated_shape(product))


@choice
def _engine(product: Product, target: CudaTarget) -> str:
    method = arithmetic(product, target)
    if method is Arithmetic.FMA:
        return "fma"
    if method is Arithmetic.HALF and target.warpgroups:
        return "wgmma" if product.column.extent > 32 and multiplications(product) >= _WORTH_WARPGROUPS else "mma"
    return "wgmma" if product.packed and packs_by_depth(product, target) else "mma"


def ranked_tiles(product: Product, target: CudaTarget) -> list[Tiles]:
    """Return the configurations that fit the card, the most promising first.

    A large product's first has a block for each multiprocessor, if any has. Only timing can prefer fewer blocks.
    """
    model = _CostModel(product, target)
    options = [tiles for tiles in TILES if tiles.engine == model.engine]
    if model.engine != "fma":
        options = [tiles._replace(depth=tiles.depth * 4 // model.itemsize) for tiles in options]
    ranked = sorted(filter(model.fits, options), key=model.cycles)
    filling = [tiles for tiles in ranked if model.blocks(tiles) >= target.multiprocessors]
    return list(dict.fromkeys(filling[: estimated_work(product) >= WORTH_TIMING] + ranked))


class _CostModel:
    def __init__(self, product: Product, target: CudaTarget) -> None:
        self._target, self._method = target, arithmetic(product, target)
        self._batch, self._rows, self._columns, self._depth = _estimated_shape(product)
        self.engine, self._sum_bytes = _engine(product, target), working_dtype(product.left.dtype).itemsize
        self.itemsize = self._sum_bytes if self.engine == "fma" else product.left.dtype.itemsize

    def blocks(self, tiles: Tiles) -> int:
        return ceil_divide(self._rows, tiles.rows) * ceil_divide(self._columns, tiles.columns) * self._batch

    def _lines(self, tiles: Tiles) -> int:
        return tiles.rows + tiles.columns * (2 if self._method is Arithmetic.SPLIT and self.engine == "wgmma" else 1)

    def _shared_bytes(self, tiles: Tiles) -> int:
        padding = tiles.rows if self.engine == "wgmma" else 2 * (tiles.rows + tiles.columns)
        staged = tiles.stages * (self._lines(tiles) * tiles.depth * self.itemsize + 16 * padding)
        return max(staged, (tiles.rows + 4) * (tiles.columns + 8) * self._sum_bytes)

    def _sum_registers(self, tiles: Tiles) -> int:
        return tiles.sums * self._sum_bytes // 4 * (2 if self._method is Arithmetic.SPLIT else 1)

    def fits(self, tiles: Tiles) -> bool:
        if self.engine == "wgmma" and tiles.columns * self.itemsize < WARPGROUP_LINE:
            return False  # its lines may have to run along the columns
        in_registers = self._sum_registers(tiles) <= _MOST_SUM_REGISTERS[self.engine]
        return in_registers and self._shared_bytes(tiles) <= self._target.shared_bytes

    def cycles(self, tiles: Tiles) -> float:
        """Estimate the time. Blocks that share a multiprocessor hide each other's waiting, not their work."""
        steps, each = ceil_divide(self._depth, tiles.depth), self.blocks(tiles)
        each = ceil_divide(each, self._target.multiprocessors)
        registers = tiles.threads * min(self._sum_registers(tiles) + _OTHER_REGISTERS, 255)
        together = max(1, min(self._target.shared_bytes // self._shared_bytes(tiles), _REGISTERS // registers, each))
        multiplying = tiles.rows * tiles.columns * tiles.depth / _RATES[self.engine, self._method]
        loading = self._lines(tiles) * tiles.depth * self.itemsize / _LOADED_BYTES
        storing = tiles.rows * tiles.columns * self._sum_bytes / _STORED_BYTES
        work = steps * (max(multiplying, loading) + min(multiplying, loading) / 4) + storing
        return max(each * work, ceil_divide(each, together) * (work + steps * _STEP_WAIT + _BLOCK_WAIT))
