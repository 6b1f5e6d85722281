"""Recognises the products that are a plain matrix multiplication, which cuBLASLt can run in a kernel's place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tracejit.ir.arithmetic import Arithmetic, arithmetic, left_matrix
from tracejit.ir.executable import Code, Fetch, compile_now
from tracejit.ir.expressions import TRUE, Apply, Expression, Read
from tracejit.ir.gemm import ALIGNMENT, Gemm, GemmMatrix
from tracejit.ir.index import Variable, dense_strides, volume
from tracejit.ir.plan import Launch
from tracejit.ir.target import CudaTarget


@cache
def _library_version() -> str | None:
    """Return the version of cuBLAS's package, which PyTorch brings, without loading the library."""
    from importlib import metadata

    return next((package.version for package in metadata.distributions(name="nvidia-cublas")), None)


@dataclass(frozen=True)
class GemmCandidate:
    """One of the library's algorithms for a product, by its place in the library's own ranking."""

    gemm: Gemm

    @property
    def description(self) -> str:
        return f"{self.gemm} by cuBLASLt {_library_version()}"

    def compile(self, fetch: Fetch = compile_now) -> Code:
        return self.gemm.as_code()


def _stride(read: Read, variables: Sequence[Variable]) -> int | None:
    """Return how far a read moves with each step of these flattened variables, if that is always the same."""
    step = read.offset.stride(variables[-1]) if variables else 0
    units = dense_strides([variable.extent for variable in variables])
    is_even = step is not None and all(read.offset.stride(v) == step * unit for v, unit in zip(variables, units))
    return step if is_even else None


def _matrix(launch: Launch, read: Expression, *groups: Sequence[Variable]) -> GemmMatrix | None:
    """Describe a read as a stack of matrices. The `groups` are the variables of its rows, columns and batch."""
    if not isinstance(read, Read) or read.mask is not TRUE or read.offset.lookups():
        return None
    down, across, batch = (_stride(read, group) for group in groups)
    rows, columns = volume(groups[0]), volume(groups[1])
    if down is None or across is None or batch is None or batch < 0:
        return None
    argument = launch.parameters.index(read.buffer)
    if launch.arguments[argument][1] * read.dtype.itemsize % ALIGNMENT:
        return None
    if down == 1 and across >= rows:
        return GemmMatrix(argument, read.dtype.name, False, rows, columns, across, batch)
    if across == 1 and down >= columns:
        return GemmMatrix(argument, read.dtype.name, True, columns, rows, down, batch)
    return None


def library_candidates(launch: Launch, target: CudaTarget, count: int) -> list[GemmCandidate]:
    """Return the library's best few algorithms for a launch, if it is a product with nothing fused into it."""
    kernel, product = launch.kernel, launch.kernel.product
    if not product or kernel.dynamic_bounds or len(kernel.statements) > 1 or not _library_version():
        return []
    ((stored, value, _),), method = kernel.statements, arithmetic(product, target)
    if isinstance(value, Apply) and value.name == "cast" and value.dtype == product.left.dtype:
        (value,) = value.operands
    if method is Arithmetic.SPLIT or not isinstance(value, Read) or value.buffer is not product.result:
        return []
    sides = [(left_matrix(product), product.rows), (product.right, (product.column,))]
    for (first, down), (second, across) in sides, sides[::-1]:
        left = _matrix(launch, first, down, product.depth, product.batch)
        right = _matrix(launch, second, product.depth, across, product.batch)
        result = _matrix(launch, stored, down, across, product.batch)
        if left and right and result and not result.transposed:
            in_tf32, batch = method is Arithmetic.TF32, volume(product.batch)
            return [GemmCandidate(Gemm(left, right, result, batch, in_tf32, rank)) for rank in range(count)]
    return []
