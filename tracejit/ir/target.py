"""What the passes and the code generator know about the machine."""

from dataclasses import dataclass

import numpy as np

from tracejit.ir.index import ceil_divide


@dataclass(frozen=True)
class Target:
    triple: str
    processor: str
    features: str
    threads: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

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

    def panel_width(self, dtype: np.dtype, columns: int) -> int:
        """The columns in one register tile of a product: as many as fit, unless that mostly adds padding."""
        lanes = self.lanes(dtype)
        widths = [lanes * count for count in range(self.registers // 8, 1, -1)]
        return lanes if columns <= lanes else min(widths, key=lambda width: ceil_divide(columns, width) * (width + 2))
