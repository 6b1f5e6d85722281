"""A plain matrix multiplication as BLAS describes it. It stands in the cache as a kernel's code would."""

from __future__ import annotations

import json
from typing import NamedTuple

from tracejit.ir.executable import Code

SYMBOL = "cublasLtMatmul"
ALIGNMENT = 16  # of each matrix's first element, in bytes


class GemmMatrix(NamedTuple):
    """A stack of column-major matrices, whose strides are in elements. It is used as it lies, or `transposed`."""

    argument: int  # its position among the launch's
    dtype: str
    transposed: bool
    rows: int
    columns: int
    column_stride: int
    batch_stride: int


class Gemm(NamedTuple):
    """result = left @ right, by the algorithm that has this `rank` in the library's own order of merit."""

    left: GemmMatrix
    right: GemmMatrix
    result: GemmMatrix
    batch: int
    in_tf32: bool
    rank: int

    def as_code(self) -> Code:
        return Code(json.dumps(self).encode(), SYMBOL, 0, 0)

    @staticmethod
    def from_code(code: Code) -> Gemm:
        left, right, result, *rest = json.loads(code.object_code)
        return Gemm(GemmMatrix(*left), GemmMatrix(*right), GemmMatrix(*result), *rest)
