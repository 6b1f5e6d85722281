"""The derivatives of eigenvalues, singular values and their vectors.

A complex vector is determined only up to a phase, which LAPACK fixes by making one element real. The tangents keep that
element real, so they are those of the very vectors that were returned.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.linalg import eigenpairs, eigenvectors, singular_triples
from tracejit.frontend.library.steps import call_step
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options
from tracejit.frontend.numpy_api.linalg.parts import adjoint, diagonal, is_complex, mirrored, with_diagonal
from tracejit.frontend.numpy_api.linalg.systems import solved
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir.graph import Node
from tracejit.ir.ops.library import Library, Routine, Tangents

derivative_of = Registry()

_ROUNDINGS = 16


def _resolution(values: Any) -> Any:
    """Return the least gap that tells two values apart.

    Eigenvalues or singular values that are closer than this may be equal ones that rounding has split.
    """
    return abs(values).max(-1, keepdims=True, initial=0)[..., None] * (_ROUNDINGS * float(np.finfo(values.dtype).eps))


def _reciprocal_gaps(values: Any) -> Any:
    """Return 1 / (values[j] - values[i]) at (i, j), and 0 on the diagonal.

    It is infinite for values that may be equal.
    """
    gaps = values[..., None, :] - values[..., :, None]
    return with_diagonal(np.where(abs(gaps) <= _resolution(values), np.inf, 1 / gaps), 0)


def _undefined(gaps: Any, moved: Any, also: Any = False) -> Any:
    """Return a row with NaN for each vector whose value is repeated, and else 0.

    Such a vector has no derivative, and a cotangent that merely happens to be zero must not hide that. In a product
    it does not, whereas a vector that is never read still does no harm.
    """
    marks = np.where(np.isinf(gaps).any(-2, keepdims=True) | also, np.nan, np.zeros_like(moved))
    return np.einsum("...ij,...ij->...j", marks, moved)[..., None, :]


def _turn(element: Any, change: Any, scale: Any = 1) -> Any:
    """Return the multiple of each vector that, added to its tangent, keeps this element of it real.

    Near zero the element decides the phase only by chance, and dividing by it would swamp with rounding error even a
    derivative that does not depend on phases. The phase is then held still.
    """
    is_telling = abs(element.real) > float(np.finfo(element.dtype).eps) ** (1 / 3) * scale
    return np.where(is_telling, change.imag / np.where(is_telling, element.real, 1), 0) * -1j


def _hermitian_pairs(pairs: Any, da: Any, lower: bool, b: Any = None, db: Any = None) -> Any:
    """Return the tangents of the solutions of a v = value b v, for Hermitian a and b. Without b it is the identity."""
    values, vectors = pairs
    moved, gaps = da @ vectors, _reciprocal_gaps(values)
    if b is not None:
        moved = moved - (weighed := db @ vectors) * values[..., None, :]
    change = vectors @ (gaps * (adjoint(vectors) @ moved)) + _undefined(gaps, moved)
    if b is not None:
        change = change - vectors * (vectors.conj() * weighed).real.sum(-2, keepdims=True) / 2
    if is_complex(vectors) and b is None:
        end = slice(1) if lower else slice(-1, None)
        change = change + vectors * _turn(vectors[..., end, :], change[..., end, :])
    elif is_complex(vectors):  # the real element is one of the product with the Cholesky factor of b
        if lower:
            row, scale = b[..., :1, :], np.sqrt(b[..., :1, :1].real)
            turn = _turn(row @ vectors, row @ change + weighed[..., :1, :], scale)
        else:
            turn = _turn(vectors[..., -1:, :], change[..., -1:, :], np.linalg.norm(vectors, axis=-2, keepdims=True))
        change = change + vectors * turn
    return (vectors.conj() * moved).real.sum(-2), change


@derivative_of(np.linalg.eigh, eigenpairs)
def _eigh(result: Any, d: Any, a: Any, UPLO: str = "L") -> Any:
    lower = UPLO.upper() == "L"
    return _hermitian_pairs(result, mirrored(d(a), lower), lower)


@derivative_of(np.linalg.eigvalsh)
def _hermitian_values(values: Any, d: Any, a: Any, UPLO: str = "L") -> Any:
    return _eigh(call_step("eigh", eigenpairs, (as_array(a), UPLO), {}, harmless=1), d, a, UPLO)[0]


@derivative_of("scipy.linalg.eigh", "scipy.linalg.eigvalsh")
def _scipy_eigh(result: Any, d: Any, a: Any, b: Any = None, *, lower: Any = True, **options: Any) -> Any:
    require_options(options, type=(1,), subset_by_value=(None,))
    require_fixed(lower=lower, subset_by_index=(subset := options.get("subset_by_index")))
    if type(result) is Tracer and b is None:
        change = _hermitian_values(result, d, a, "L" if lower else "U")
        return change if subset is None else change[..., int(subset[0]) : int(subset[1]) + 1]
    require_options(options, subset_by_index=(None,))
    pencil = [] if b is None else [mirrored(part, lower) for part in (as_array(b), d(b))]
    if type(result) is Tracer:
        return _values(result, *_reduced(mirrored(as_array(a), lower), mirrored(d(a), lower), *pencil))
    return _hermitian_pairs(result, mirrored(d(a), lower), lower, *pencil)


def _pairs(values: Any, vectors: Any, da: Any) -> tuple[Any, Any]:
    """Return the tangents of any matrix's eigenvalues, and of its vectors of unit length whose largest part is real."""
    values = values if is_complex(vectors) else values.real
    inner, gaps = solved(vectors, da @ vectors), _reciprocal_gaps(values)
    change = vectors @ (gaps * inner) + _undefined(gaps, inner)
    along = -(vectors.conj() * change).real.sum(-2, keepdims=True)
    if is_complex(vectors) and vectors.size:
        largest = np.argmax(np.where(vectors.imag == 0, abs(vectors.real), -1), -2, keepdims=True)
        is_real = counting(vectors.shape[-2])[:, None] == largest
        along = along + _turn(*[np.where(is_real, x, 0).sum(-2, keepdims=True) for x in (vectors, change)])
    return diagonal(inner), change + vectors * along


@dataclass(frozen=True)
class _Eigenvectors(Routine):
    """The routine that gives the eigenvectors of complex matrices, in the order of given eigenvalues."""

    run = staticmethod(eigenvectors)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any] | None:
        return eigenvectors if all(is_batched) else None


def _vectors_tangent(node: Node, tangents: Tangents) -> Tangents:
    if tangents[0] is None:
        return [None]
    return [_pairs(*map(Tracer.holding, (node.inputs[1], node.outputs[0], tangents[0])))[1].read()]


def _values(values: Any, a: Any, da: Any) -> Any:
    """Return the tangent of eigenvalues that came without their vectors."""
    matrix, roots = (as_value(x, np.result_type(values.dtype, np.complex64)) for x in (a, values))
    vectors = Tracer.holding(Library("eig", _Eigenvectors(), (matrix.type,), _vectors_tangent)(matrix, roots))
    change = diagonal(solved(vectors, da @ vectors))
    return change if is_complex(values) else change.real


def _reduced(a: Any, da: Any, b: Any, db: Any) -> tuple[Any, Any]:
    """Return the matrix that has the eigenvalues of a v = value b v, and its tangent."""
    matrix = solved(b, a)
    return matrix, solved(b, da - db @ matrix)


@derivative_of(np.linalg.eig)
def _eig(result: Any, d: Any, a: Any) -> Any:
    return _pairs(result[0], result[1], d(a))


@derivative_of(np.linalg.eigvals)
def _eigenvalues(values: Any, d: Any, a: Any) -> Any:
    return _values(values, as_array(a), d(a))


@derivative_of("scipy.linalg.eigvals")
def _scipy_eigenvalues(values: Any, d: Any, a: Any, b: Any = None, *args: Any, **options: Any) -> Any:
    require_options(dict(zip(["homogeneous_eigvals"], args[2:]), **options), homogeneous_eigvals=(False,))
    return _values(values, *((as_array(a), d(a)) if b is None else _reduced(as_array(a), d(a), as_array(b), d(b))))


@derivative_of("scipy.linalg.eig")
def _scipy_eig(
    result: Any, d: Any, a: Any, b: Any = None, left: Any = False, right: Any = True, *args: Any, **options: Any
) -> Any:
    require_fixed(left=left, right=right)
    if not (left or right):
        return _scipy_eigenvalues(result, d, a, b, *args[1:], **options)
    require_options(dict(zip(["homogeneous_eigvals"], args[3:]), **options), homogeneous_eigvals=(False,))
    (values, *bases), changes = result, []
    for vectors, is_left in zip(bases, [True] * bool(left) + [False]):
        # The left vectors are the right ones of the conjugate transposes.
        given = [as_array(a), d(a), *([] if b is None else [as_array(b), d(b)])]
        given = [*map(adjoint, given)] if is_left else given
        da = given[1] if b is None else _reduced(*given)[1]
        change, moved = _pairs(values.conj() if is_left else values, vectors, da)
        has_phases = b is not None and is_complex(vectors)  # which LAPACK leaves arbitrary
        changes.append(NoDerivative("for complex vectors with `b`") if has_phases else moved)
    return change if right else change.conj(), *changes


def singular_change(a: Any, da: Any) -> Any:
    """Return the tangent of the singular values."""
    u, _, vh = call_step("svd", singular_triples, (a,), {}, harmless=1)
    return (u.conj() * (da @ adjoint(vh))).sum(-2).real


def _singular_triples(triples: Any, a: Any, da: Any, is_hermitian: bool = False) -> tuple[Any, Any, Any]:
    u, s, vh = triples
    if u.shape[-1] != vh.shape[-2]:  # the vectors beyond the rank are arbitrary
        refusal = NoDerivative("with `full_matrices=True`")
        return refusal, singular_change(a, da), refusal
    v = adjoint(vh)
    right, left = da @ v, adjoint(da) @ u
    inner, gaps, row, column = adjoint(u) @ right, _reciprocal_gaps(s), s[..., None, :], s[..., :, None]
    # The gaps between the squares are taken as two factors, since a square could leave the dtype's range.
    share = with_diagonal(row / (row + column), 0)
    du = u @ (gaps * (inner * share + adjoint(inner) * share.mT))
    dv = v @ (gaps * (inner * share.mT + adjoint(inner) * share))
    if u.shape[-2] > u.shape[-1]:
        du = du + (right - u @ inner) / row
    if v.shape[-2] > v.shape[-1]:
        dv = dv + (left - v @ adjoint(inner)) / row
    change, is_null = (u.conj() * right).sum(-2), row <= _resolution(s)
    du = du + _undefined(gaps, right, is_null & (is_complex(u) or u.shape[-2] > u.shape[-1]))
    dv = dv + _undefined(gaps, left, is_null & (is_complex(u) or v.shape[-2] > v.shape[-1]))
    if is_complex(u):
        du = du + u * (change.imag[..., None, :] / row * 1j)
        vectors, moved = (u, du) if is_hermitian or u.shape[-2] < v.shape[-2] else (v, dv)
        turn = _turn(vectors[..., :1, :], moved[..., :1, :])
        du, dv = du + u * turn, dv + v * turn
    return du, change.real, adjoint(dv)


@derivative_of(singular_triples, np.linalg.svdvals, "scipy.linalg.svd", "scipy.linalg.svdvals")
def _svd(result: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    a, da = as_array(a), d(a)
    return singular_change(a, da) if type(result) is Tracer else _singular_triples(result, a, da)


@derivative_of(np.linalg.svd)
def _numpy_svd(
    result: Any, d: Any, a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False
) -> Any:
    require_fixed(hermitian=hermitian)
    matrix, change = (mirrored(x, True) if hermitian else x for x in (as_array(a), d(a)))
    if type(result) is Tracer:
        return singular_change(matrix, change)
    return _singular_triples(result, matrix, change, hermitian)
