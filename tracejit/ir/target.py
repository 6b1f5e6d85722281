"""What the passes and the code generator know about the machine."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tracejit.ir.dtypes import is_bfloat16
from tracejit.ir.index import ceil_divide


class Parallelism(NamedTuple):
    """How finely work must be cut to fill the machine. Results depend on these, and so never on a core count."""

    rows: int  # independent reductions that are enough
    long_row: int  # elements, beyond which fewer rows than that are split even at the cost of fusion
    part_elements: int
    most_parts: int
    product_outputs: int  # enough to need no splitting of the sum
    streams: int | None  # sequential reads that the prefetcher follows, where that matters
    half_operands: bool = False  # whether products take 16-bit floats as they are, rather than as float32
    teams: bool = False  # whether many threads share each reduction, and a launch costs as much as a megabyte moved


@dataclass(frozen=True)
class CpuTarget:
    """A processor, as LLVM names it, and the number of threads to use on it."""

    parallelism: ClassVar = Parallelism(16, 1 << 17, 1 << 14, 128, 1 << 16, 16)

    triple: str
    processor: str
    features: str
    threads: int

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def has_dot(self, dtype: np.dtype) -> bool:
        """Return whether one instruction multiplies all the numbers of this dtype in each 32 bits, and adds them up."""
        if is_bfloat16(dtype):
            return self.has("avx512bf16")
        if dtype in (np.int8, np.uint8):
            return self.has("avx512vnni") or (self.has("avxvnni") and self.vector_bytes < 64)
        return dtype == np.int16 and self.has({16: "sse2", 32: "avx2", 64: "avx512bw"}[self.vector_bytes])

    def panel_width(self, dtype: np.dtype, columns: int) -> int:
        """Return the columns in one register tile of a product: as many as fit, unless that mostly adds padding."""
        lanes = self.lanes(dtype)
        widths = [lanes * count for count in range(self.registers // 8, 1, -1)]
        return lanes if columns <= lanes else min(widths, key=lambda width: ceil_divide(columns, width) * (width + 2))


@dataclass(frozen=True)
class CudaTarget:
    """A GPU: its compute capability, multiprocessors and shared memory."""

    parallelism: ClassVar = Parallelism(256, 1 << 16, 1 << 13, 512, 1 << 19, None, half_operands=True, teams=True)

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # for one block
    # Whether to use Hopper's wgmma. It is asynchronous in ways that the emulator cannot check, so only tests set this
    # until they have passed on a real card.
    warpgroups: bool = False

    def panel_width(self, dtype: np.dtype, columns: int) -> int:
        return 32


H100 = CudaTarget((9, 0), 132, 227 << 10)

Target = CpuTarget | CudaTarget
