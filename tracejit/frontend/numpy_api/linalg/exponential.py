"""The derivatives of the matrix exponential."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.linalg import each_matrix
from tracejit.frontend.numpy_api.linalg.parts import largest_magnitude
from tracejit.frontend.numpy_api.linalg.systems import LinearStep
from tracejit.frontend.operands import as_array

derivative_of = Registry()


def _blocks(on_diagonal: Any, above: Any) -> Any:
    return np.block([[on_diagonal, above], [np.zeros_like(above), on_diagonal]])


@dataclass(frozen=True)
class _Frechet(LinearStep):
    """The routine that gives the Fréchet derivative of the exponential at a, in the direction e.

    That is also the upper right block of the exponential of [[a, e], [0, a]], from which its own derivative follows.
    """

    name = "expm"

    def run(self, a: np.ndarray, e: np.ndarray) -> np.ndarray:
        return each_matrix("expm_frechet", a, e, compute_expm=False)

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return self(coefficients[0].mT, cotangent)

    def tangent(self, operands: Sequence[Any], tangents: Sequence[Any], result: Any) -> Any:
        (a, e), (da, de), size = operands, tangents, result.shape[-1]
        if da is None:
            return self(a, de)
        # A large e would cost the exponential more squarings, and so accuracy.
        scale = largest_magnitude(e)
        change = _blocks(da, np.zeros_like(e) if de is None else de / scale)
        return self(_blocks(a, e / scale), change)[..., :size, size:] * scale


@derivative_of("scipy.linalg.expm")
def _exponential(result: Any, d: Any, A: Any) -> Any:
    return _Frechet()(*[as_array(x, result.dtype).reshape(result.shape) for x in (A, d(A))])
