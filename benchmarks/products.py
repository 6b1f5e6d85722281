"""Matrix products other than the plain one in float32, which is in `programs`."""

from types import ModuleType
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.programs import (
    OPENVINO,
    PEERS,
    TORCH,
    TORCH_COMPILE,
    Matmul,
    MatrixFunction,
    Reference,
    named,
    normal,
)


class MatmulFloat64(Matmul):
    dtype = np.float64
    tolerance = 1e-13
    peers = tuple(peer for peer in PEERS if peer != OPENVINO)  # which would compute in float32

    def inputs(self) -> list[np.ndarray]:
        return [array.astype(np.float64) for array in super().inputs()]


class LeftTransposed(Matmul):
    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.depth, self.rows), normal(1, self.depth, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        left, right = inputs
        return left.T @ right


class RightTransposed(Matmul):
    def inputs(self) -> list[np.ndarray]:
        return [normal(0, self.rows, self.depth), normal(1, self.columns, self.depth)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        left, right = inputs
        return left @ right.T


class MatrixVector(MatrixFunction):
    passes = 1

    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), normal(1, self.columns)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        matrix, vector = inputs
        return matrix @ vector


class VectorMatrix(MatrixFunction):
    passes = 1

    def inputs(self) -> list[np.ndarray]:
        return [*super().inputs(), normal(1, self.rows)]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        matrix, vector = inputs
        return vector @ matrix


class Gram(MatrixFunction):
    """A matrix's transpose times itself. The result is symmetric, so half of the textbook's operations are enough."""

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        (matrix,) = inputs
        return matrix.T @ matrix

    def operation_count(self) -> int:
        return 2 * self.rows * self.columns**2


class MatmulBfloat16(Matmul):
    """A product of bfloat16 that is summed in float32, and rounded once."""

    dtype = bfloat16
    tolerance = 2**-8  # half a unit in the last place
    peers = (TORCH, TORCH_COMPILE)

    def inputs(self) -> list[np.ndarray]:
        return [array.astype(bfloat16) for array in super().inputs()]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        left, right = inputs
        return (left @ right).astype(bfloat16)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch.mm(*inputs)

    def reference(self) -> Reference:
        left, right = (array.astype(np.float64) for array in self.inputs())
        return Reference(named(left @ right), self.operation_count())


class MatmulInt8(Matmul):
    """An exact product of int8 into int32, as in a quantised network."""

    dtype = np.int32
    peers = (TORCH, TORCH_COMPILE)

    def inputs(self) -> list[np.ndarray]:
        generator, shapes = np.random.default_rng(0), [(self.rows, self.depth), (self.depth, self.columns)]
        return [generator.integers(-127, 128, shape, np.int8) for shape in shapes]

    def apply(self, library: ModuleType, weights: Any, *inputs: Any) -> Any:
        left, right = inputs
        return left.astype(np.int32) @ right.astype(np.int32)

    def in_torch(self, torch: Any, held: Any, *inputs: Any) -> Any:
        return torch._int_mm(*inputs)

    def reference(self) -> Reference:
        """Multiply in float64, which holds these sums exactly, and for which NumPy has BLAS."""
        left, right = (array.astype(np.float64) for array in self.inputs())
        return Reference(named((left @ right).astype(np.int32)), self.operation_count())
