"""The configurations of a product on the GPU, and the cost model that ranks them."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.codegen.cuda.instructions import WARP
from tracejit.ir.arithmetic import Arithmetic, arithmetic, has_warpgroups, multiplications, packs_by_depth
from tracejit.ir.dtypes import working_dtype
from tracejit.ir.index import ceil_divide, volume
from tracejit.ir.loops import Product
from tracejit.ir.target import CudaTarget

_WORTH_WARPGROUPS = 1 << 22  # multiply-adds
_MOST_SUMS_BYTES = {"fma": 256, "mma": 512, "wgmma": 512}  # for one thread
_STAGING_COST = 40  # of an element, in multiply-adds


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


def _engine(product: Product, target: CudaTarget) -> str:
    method = arithmetic(product, target)
    if method is Arithmetic.FMA:
        return "fma"
    if method is Arithmetic.HALF and has_warpgroups(target):
        return "wgmma" if product.column.extent > 32 and multiplications(product) >= _WORTH_WARPGROUPS else "mma"
    return "wgmma" if product.packed and packs_by_depth(product, target) else "mma"


def ranked_tiles(product: Product, target: CudaTarget) -> list[Tiles]:
    """Return the configurations that fit the card, the most promising first."""
    engine, is_split = _engine(product, target), arithmetic(product, target) is Arithmetic.SPLIT
    sum_bytes = working_dtype(product.left.dtype).itemsize
    itemsize = sum_bytes if engine == "fma" else product.left.dtype.itemsize

    def fits(tiles: Tiles) -> bool:
        lines = tiles.rows + tiles.columns * (2 if is_split and engine == "wgmma" else 1)
        staged = tiles.stages * (lines + 16) * (tiles.depth * itemsize + 16)
        sums = tiles.rows * tiles.columns * sum_bytes
        in_registers = sums * (2 if is_split else 1) <= _MOST_SUMS_BYTES[engine] * tiles.threads
        return in_registers and max(staged, sums + tiles.rows * 8 * sum_bytes) <= target.shared_bytes

    def time(tiles: Tiles) -> float:
        blocks = ceil_divide(volume(product.rows), tiles.rows) * ceil_divide(product.column.extent, tiles.columns)
        waves = ceil_divide(blocks * volume(product.batch), target.multiprocessors)
        return waves * (tiles.rows * tiles.columns + _STAGING_COST * (tiles.rows + tiles.columns))

    options = [tiles for tiles in TILES if tiles.engine == engine]
    if engine != "fma":
        options = [tiles._replace(depth=tiles.depth * 4 // itemsize) for tiles in options]
    return sorted(filter(fits, options), key=time)
