"""The first two derivatives of the determinant, which exist for a singular matrix too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.linalg import singular_triples, solution
from tracejit.frontend.numpy_api.linalg.systems import inverse_of
from tracejit.frontend.numpy_api.matrices import eye
from tracejit.frontend.operands import as_value
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, ArrayType, Node
from tracejit.ir.ops.library import Library, Routine, Tangents

derivative_of = Registry()


def _inverses(a: np.ndarray) -> np.ndarray:
    return solution(a, np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape))


def _products_of_others(x: np.ndarray) -> np.ndarray:
    """Return each element's product of the others along the last axis, without dividing."""
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:], after[..., :-1] = x[..., :-1].cumprod(-1), x[..., :0:-1].cumprod(-1)[..., ::-1]
    return before * after


def _adjugate(a: np.ndarray) -> np.ndarray:
    """Return det(a) * inv(a).

    The determinant is applied as two factors, since it may be out of range when this is not.
    """
    with np.errstate(all="ignore"):
        inverse, determinant = _inverses(a), np.linalg.det(a)[..., None, None]
        adjugate = determinant * inverse
        if (is_extreme := (abs(determinant) < np.finfo(a.dtype).tiny) | np.isinf(determinant)).any():
            sign, size = (x[..., None, None] for x in np.linalg.slogdet(a.astype(np.result_type(a, float))))
            np.copyto(adjugate, inverse * np.exp(size / 2) * np.exp(size / 2) * sign, where=is_extreme)
        if (is_singular := ~np.isfinite(inverse).all((-2, -1))).any():
            u, s, vh = singular_triples(a[is_singular])
            scaled = u * _products_of_others(s)[..., None, :]
            adjugate[is_singular] = np.linalg.det(u @ vh)[..., None, None] * (scaled @ vh).mT.conj()
    return adjugate


def _curvatures(a: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return which matrices are too close to singular for their inverses to be of use, and for those u, vh and the
    minors.

    The minor at (i, j) is det(u @ vh) times the product of all singular values but those two. The diagonal is zero.
    """
    u, vh, minors = (np.zeros(a.shape, a.dtype) for _ in range(3))
    with np.errstate(all="ignore"):
        condition = abs(a).max((-2, -1), initial=0) * abs(_inverses(a)).max((-2, -1), initial=0)
        if (is_close := np.asarray(~(condition < np.finfo(a.dtype).eps ** -0.5))).any():
            u[is_close], s, vh[is_close] = singular_triples(a[is_close])
            diagonal, sign = np.eye(a.shape[-1], dtype=bool), np.linalg.det(u[is_close] @ vh[is_close])
            products = _products_of_others(np.where(diagonal, 1, s[..., None, :]))
            minors[is_close] = np.where(diagonal, 0, products) * sign[..., None, None]
    return is_close[..., None, None], u, vh, minors


@dataclass(frozen=True)
class _Adjugate(Routine):
    run = staticmethod(_adjugate)

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return _adjugate


@dataclass(frozen=True)
class _Curvatures(Routine):
    run = staticmethod(_curvatures)


def _unknown(node: Node, tangents: Tangents) -> Tangents:
    return [None, *[tangents[0] and tangents[0] * np.nan] * 3]


def _adjugate_tangent(node: Node, tangents: Tangents) -> Tangents:
    """Return the tangent of the adjugate.

    Its own derivative is NaN for a matrix that is close to singular.
    """
    assert tangents[0] is not None
    a, da, adjugate = map(Tracer.holding, (node.inputs[0], tangents[0], node.outputs[0]))
    inverse = inverse_of(a)
    usual = inverse * (adjugate.mT * da).sum((-2, -1), keepdims=True) - adjugate @ da @ inverse
    types = (ArrayType((*a.shape[:-2], 1, 1), BOOL), *[a.read().type] * 3)
    is_close, u, vh, minors = map(Tracer.holding, Library("det", _Curvatures(), types, _unknown).results(a.read()))
    inner, identity = u.mT.conj() @ da @ vh.mT.conj(), eye(a.shape[-1], dtype=a.dtype)
    diagonal = minors @ (inner * identity).sum(-1, keepdims=True)
    rotated = vh.mT.conj() @ (diagonal * identity - minors * inner) @ u.mT.conj()
    # A mask on whole matrices has to reach through the products, so that the NaN of the other side stays there.
    chosen = as_value(is_close, BOOL, a.shape)
    return [ops.Select(ops.Reach.PRODUCTS)(chosen, rotated.read(), usual.read())]


@derivative_of(np.linalg.det, "scipy.linalg.det")
def _determinant(x: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    matrix = as_value(a, x.dtype)
    adjugate = Tracer.holding(Library("det", _Adjugate(), (matrix.type,), _adjugate_tangent)(matrix))
    return (adjugate.mT * d(a)).sum((-2, -1))
