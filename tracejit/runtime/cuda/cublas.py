"""Matrix multiplication by cuBLASLt, for the products at which it has beaten our own kernels with the same bits."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from tracejit.errors import DeviceError
from tracejit.ir.executable import Code
from tracejit.ir.gemm import ALIGNMENT, SYMBOL, Gemm, GemmMatrix
from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.cuda.launch import LoadedCubin

# The numbers of cublasLt.h and library_types.h.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_LEFT, _TRANSPOSE_RIGHT = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_REDUCTION_SCHEMES, _ALIGNMENTS = 3, (5, 6, 7, 8)
_Heuristic = ctypes.c_uint64 * 12  # which begins with its algorithm


@cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"cuBLASLt cannot be loaded ({error}). Install nvidia-cublas again, or remove it.") from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise DeviceError(f"cublasLt{name} failed with status {status}.")


@cache
def _handle() -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class LoadedGemm:
    """A product that cuBLASLt is ready to run. It has no workspace, so it cannot sum in parts."""

    def __init__(self, code: Code) -> None:
        self.code, self._gemm = code, (gemm := Gemm.from_code(code))
        is_double = gemm.left.dtype == "float64"
        compute = _COMPUTE_64F if is_double else _COMPUTE_TF32 if gemm.in_tf32 else _COMPUTE_32F
        self._one, self._zero = (byref((c_double if is_double else c_float)(number)) for number in (1, 0))
        transposes = {_TRANSPOSE_LEFT: c_int(gemm.left.transposed), _TRANSPOSE_RIGHT: c_int(gemm.right.transposed)}
        with gpu().current():
            self._product = self._made("MatmulDesc", transposes, compute, _TYPES["float64" if is_double else "float32"])
            self._layouts = [self._layout(matrix) for matrix in (gemm.left, gemm.right, gemm.result, gemm.result)]
            wishes = {_REDUCTION_SCHEMES: c_int(0)} | dict.fromkeys(_ALIGNMENTS, c_int(ALIGNMENT))
            wanted, found, count = self._made("MatmulPreference", wishes), (_Heuristic * (gemm.rank + 1))(), c_int()
            problem = _handle(), self._product, *self._layouts
            _call("MatmulAlgoGetHeuristic", *problem, wanted, len(found), found, byref(count))
        if count.value < len(found):
            raise DeviceError("cuBLASLt has no such algorithm for this product. Run `tracejit cache clear`.")
        self._algorithm = found[gemm.rank]

    def _made(self, kind: str, attributes: dict[int, Any], *arguments: object) -> c_void_p:
        """Return one of the library's descriptors, which lives as long as this product."""
        _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", made).atexit = False
        for number, value in attributes.items():
            _call(f"{kind}SetAttribute", made, number, byref(value), c_size_t(ctypes.sizeof(value)))
        return made

    def _layout(self, matrix: GemmMatrix) -> c_void_p:
        stacking = {_BATCH_COUNT: c_int(self._gemm.batch), _BATCH_STRIDE: c_int64(matrix.batch_stride)}
        sizes = map(c_int64, (matrix.rows, matrix.columns, matrix.column_stride))
        return self._made("MatrixLayout", stacking, _TYPES[matrix.dtype], *sizes)

    def launch(self, arguments: Sequence[tuple[int, int]], bases: Sequence[int], stream: int) -> None:
        """Queue the product. The context must be current."""
        places = [arguments[matrix.argument] for matrix in (self._gemm.left, self._gemm.right, self._gemm.result)]
        left, right, result = ((c_void_p(bases[n] + offset), each) for (n, offset), each in zip(places, self._layouts))
        terms = self._one, *left, *right, self._zero, *result, *result
        _call("Matmul", _handle(), self._product, *terms, self._algorithm, None, c_size_t(0), c_void_p(stream))


def load(code: Code) -> LoadedCubin | LoadedGemm:
    """Make any code for the GPU ready to run."""
    return LoadedGemm(code) if code.symbol == SYMBOL else LoadedCubin(code)
