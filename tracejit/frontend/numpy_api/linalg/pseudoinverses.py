"""The derivatives of pseudoinverses and least squares. They hold while the rank after the cutoff is constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.linalg import singular_triples
from tracejit.frontend.library.steps import call_step
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options
from tracejit.frontend.numpy_api.linalg.parts import adjoint, largest_magnitude, mirrored
from tracejit.frontend.numpy_api.linalg.spectra import singular_change
from tracejit.frontend.numpy_api.linalg.systems import System
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, as_value, shape_of
from tracejit.ir.graph import INT64, Node
from tracejit.ir.ops.library import Library, Routine, Tangents

derivative_of = Registry()


@dataclass(frozen=True)
class _Truncation(System):
    """The system that accounts for singular values which a cutoff has dropped, though they are not zero.

    With x the pseudoinverse of a, and n = a - a x a the part that was dropped, it solves e - n e* x* - x* e* n = da.
    The tangent of x is then what the formula for a constant rank makes of e. Only real multiples pass through it.
    """

    name = "pinv"

    def run(self, a: np.ndarray, x: np.ndarray, da: np.ndarray) -> np.ndarray:
        u, s, vh = singular_triples(a)
        is_kept = s * np.einsum("...ij,...ji->...i", vh @ x, u).real > 0.5
        crosses, row, column = is_kept[..., None, :] != is_kept[..., None], s[..., None, :], s[..., None]
        with np.errstate(all="ignore"):
            ratios = np.where(crosses, np.minimum(row, column) / np.maximum(row, column), 0)
            inner = adjoint(u) @ da @ adjoint(vh)
            return da + u @ (ratios * (ratios * inner + adjoint(inner)) / (1 - ratios**2)) @ vh

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Any:
        return self.run if is_batched[0] == is_batched[1] else None

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return self(*[part.conj() for part in coefficients], cotangent)

    def change(self, coefficients: Sequence[Any], tangents: Sequence[Any], x: Any) -> Any:
        if all(tangent is None for tangent in tangents):
            return None
        (a, inverse), turned = coefficients, adjoint(x)
        da, dx = (np.zeros_like(part) if change is None else change for part, change in zip(coefficients, tangents))
        dropped = a - a @ (inverse @ a)
        moved = da - da @ (inverse @ a) - a @ (dx @ a + inverse @ da)
        pairs = (moved, adjoint(inverse)), (dropped, adjoint(dx))
        return -sum(n @ (turned @ y) + y @ (turned @ n) for n, y in pairs)


def _change_of_inverse(a: Any, da: Any, x: Any, is_truncated: bool) -> Any:
    """Return the tangent of the pseudoinverse x. Unless it `is_truncated`, only zeros were cut off."""
    if a.shape[-2] < a.shape[-1]:  # so that no product is square in the longer side
        return _change_of_inverse(a.mT, da.mT, x.mT, is_truncated).mT
    # The products below have x twice, which could leave the dtype's range.
    scale = largest_magnitude(x)
    a, da, x = as_array(a, x.dtype) * scale, as_array(da, x.dtype) * scale, x / scale
    da = _Truncation()(a, x, da) if is_truncated else da
    left, right = (x @ adjoint(x)) @ adjoint(da), adjoint(x @ da) @ x
    return (left + right - (left @ a + x @ da) @ x - (x @ a) @ right) * scale


def _change_with_cutoffs(result: Any, d: Any, a: Any, da: Any, *cutoffs: Any) -> Any:
    d.ignore(cutoffs)
    x = result if type(result) is Tracer else result[0]
    return _change_of_inverse(a, da, x, any(cutoff is not None for cutoff in cutoffs))


@derivative_of(np.linalg.pinv)
def _pinv(x: Any, d: Any, a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Any:
    require_fixed(hermitian=hermitian)
    return _change_with_cutoffs(
        x, d, *[mirrored(y, True) if hermitian else y for y in (as_array(a), d(a))], rcond, rtol
    )


@derivative_of("scipy.linalg.pinv")
def _scipy_pinv(result: Any, d: Any, a: Any, *, atol: Any = None, rtol: Any = None, **options: Any) -> Any:
    return _change_with_cutoffs(result, d, as_array(a), d(a), atol, rtol)


@derivative_of("scipy.linalg.pinvh")
def _pinvh(
    result: Any, d: Any, a: Any, atol: Any = None, rtol: Any = None, lower: Any = True, *_: Any, **__: Any
) -> Any:
    return _change_with_cutoffs(result, d, mirrored(as_array(a), lower), mirrored(d(a), lower), atol, rtol)


@dataclass(frozen=True)
class _OfRank(Routine):
    """The routine that gives the pseudoinverse of a matrix from so many of its largest singular values."""

    is_truncated: bool

    def run(self, a: np.ndarray, rank: np.ndarray) -> np.ndarray:
        u, s, vh = singular_triples(a)
        with np.errstate(all="ignore"):
            return adjoint((u[:, :rank] / s[:rank]) @ vh[:rank])


def _of_rank_tangent(node: Node, tangents: Tangents) -> Tangents:
    routine: _OfRank = node.op.routine  # type: ignore[attr-defined]
    assert tangents[0] is not None
    a, da, x = map(Tracer.holding, (node.inputs[0], tangents[0], node.outputs[0]))
    return [_change_of_inverse(a, da, x, routine.is_truncated).read()]


def _change_of_fit(a: Any, da: Any, b: Any, db: Any, x: Any, rank: Any, is_truncated: bool) -> tuple[Any, Any]:
    """Return the tangents of the least solution of least squares, and of the squared residuals at full rank."""
    a, da = as_array(a, x.dtype), as_array(da, x.dtype)
    step = Library("lstsq", _OfRank(is_truncated), (a.mT.read().type,), _of_rank_tangent)
    inverse = Tracer.holding(step(a.read(), as_value(rank, INT64)))
    effective = _Truncation()(a, inverse, da) if is_truncated else da
    residual, free = b - a @ x, adjoint(effective) @ (adjoint(inverse) @ x)
    change = inverse @ (db - effective @ x + adjoint(inverse) @ (adjoint(effective) @ residual) - a @ free) + free
    return change, 2 * (residual.conj() * (db - da @ x)).real.sum(0)


@derivative_of(np.linalg.lstsq)
def _least_squares(result: Any, d: Any, a: Any, b: Any, rcond: Any = None) -> Any:
    d.ignore(rcond)
    x, residuals, rank, _ = result
    change, squares = _change_of_fit(as_array(a), d(a), as_array(b), d(b), x, rank, rcond is not None)
    return change, squares if residuals.size else None, None, singular_change(as_array(a), d(a))


@derivative_of("scipy.linalg.lstsq")
def _scipy_least_squares(result: Any, d: Any, a: Any, b: Any, cond: Any = None, *args: Any, **options: Any) -> Any:
    require_options(dict(zip(["lapack_driver"], args[3:]), **options), lapack_driver=(None, "gelsd", "gelss"))
    if as_array(a).ndim != 2 or as_array(b).ndim > 2:
        raise NoDerivative("for a stack of matrices")
    return _least_squares(result, d, a, b, cond)


@derivative_of(np.polyfit)
def _polyfit(result: Any, d: Any, x: Any, y: Any, deg: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("rcond", "full", "w", "cov"), args), **options)
    require_options(given, rcond=(None,), full=(False,), w=(None,), cov=(False,))
    if result.shape[0] > shape_of(x)[0]:
        raise NoDerivative("with fewer points than coefficients")
    powers = np.vander(as_array(x, result.dtype), result.shape[0])
    slopes = np.pad(powers[:, 1:], [(0, 0), (0, 1)]) * counting(result.shape[0])[::-1]
    # As in NumPy, columns of unit length keep the problem well conditioned.
    lengths = np.linalg.norm(powers, axis=0)
    a, da = powers / lengths, slopes * d(x)[:, None] / lengths
    change, _ = _change_of_fit(a, da, as_array(y), d(y), (result.T * lengths).T, result.shape[0], False)
    _, s, _ = call_step("svd", singular_triples, (a,), {}, harmless=1)
    is_determined = s[-1] > s[0] * shape_of(x)[0] * np.finfo(s.dtype).eps
    return (change.T / np.where(is_determined, lengths, np.nan)).T
