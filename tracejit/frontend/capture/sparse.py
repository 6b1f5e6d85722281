"""SciPy's sparse matrices, as traced code sees them. SciPy itself is never imported."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.trace import current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.patterns import attributes_of
from tracejit.frontend.library.steps import SparseStandIn, call_step
from tracejit.frontend.library.trials import is_compressed
from tracejit.frontend.operands import from_array

_MESSAGE = (
    "this use of a sparse matrix cannot be compiled. It can be multiplied, solved with, converted, and passed to "
    "nn.sparse_conv. To differentiate its values, pass them there as `values=`. Do anything else outside the function."
)
_METHODS = frozenset(
    "astype conj conjugate copy diagonal max mean min multiply power sum toarray tocoo tocsc tocsr todense todia "
    "trace transpose".split()
)

_SORT_IN_PLACE = frozenset(("abs", "max", "min", "power", "todia"))


@dataclass(frozen=True)
class MatrixSource:
    """The user's matrix, which the guard function reaches by `name`.

    A part is captured, and so guarded, when it is read.
    """

    real: Any
    name: str
    capture: Callable[[Any, str], Any]  # of an object and the guard function's expression for it
    attributes: dict[str, Any] = field(default_factory=dict)  # all of them, once a library step has needed them

    def array(self, key: str) -> Any:
        return self.capture(getattr(self.real, key), f"{self.name}.{key}")

    def fixed(self, key: str) -> Any:
        value, guard_function = getattr(self.real, key), current_trace().guard_function
        guard_function.require(f"{self.name}.{key} == {guard_function.constant(value)}")
        return value


class _SparseMatrix(SparseStandIn):
    """The stand-in for a SciPy sparse matrix.

    Its operators, and the methods that leave it as it is, are library steps.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to it

    def _attribute(self, name: str) -> Any:
        kind = type(self).kind(self)
        if name == "T":
            return type(self)._attribute(self, "transpose")()
        if name == "dot":
            return lambda other: self @ other if getattr(other, "shape", ()) else self * other
        if name in _METHODS and hasattr(kind, name):
            return partial(run_operation, name, _call, name, getattr(kind, name), self)
        return kind if name == "__class__" else refuse_opaque(_MESSAGE)

    def kind(self) -> type:
        raise NotImplementedError


def _require_canonical(origin: MatrixSource, name: str, is_certain: bool) -> None:
    """Refuse a method that would sort a matrix's entries in place.

    If the method is certain to sort the entries, one call in NumPy leaves a matrix that later calls can take.
    """
    if hasattr(origin.real, "has_canonical_format") and not origin.fixed("has_canonical_format"):
        message = f"`{name}` would sort this matrix's entries in place. Call its sum_duplicates() beforehand."
        if is_certain and (name != "todia" or origin.real.format == "coo"):
            current_trace().environment.leave_call(message)
        refuse(message)


def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    has_axis = len(args) > 1 or kwargs.get("axis") is not None
    if type(args[0]) is CapturedMatrix and (name in _SORT_IN_PLACE or (name == "sum" and not has_axis)):
        _require_canonical(source_of(args[0]), name, is_certain=name == "power" or not has_axis)
    # A product with a dense array cannot fail, and its type follows from its operands' alone.
    is_product = name == "matmul" and any(type(x) is Tracer and x.shape for x in args)
    return call_step(name, function, args, kwargs, harmless=2 * is_product)


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda *operands: run_operation(name, _call, name, function, *operands[:: -1 if reflected else 1])


class MadeMatrix(_SparseMatrix):
    """A sparse matrix that a library returned to traced code."""

    def __init__(self, matrix: Any) -> None:
        def traced(item: Any) -> Any:
            return from_array(item) if type(item) is np.ndarray else item

        attributes = tree.map_leaves(traced, attributes_of(matrix))
        vars(self).update(_kind=type(matrix), _attributes=attributes, format=matrix.format, shape=matrix.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def kind(self) -> type:
        return self._kind

    def parts(self) -> tuple[type, dict[str, Any]]:
        return self._kind, self._attributes

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "indices", "indptr") and name in self._attributes:
            return self._attributes[name]
        return self.data.dtype if name == "dtype" else len(self.shape) if name == "ndim" else self._attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data" or value is not self.data:
            refuse_opaque(_MESSAGE)


class CapturedMatrix(_SparseMatrix, Poison):
    """A sparse matrix of the user's.

    Its `data` is an array like any other, so a training step can update the values in place.
    """

    def __init__(self, origin: MatrixSource) -> None:
        Poison.__init__(self, origin.real, _MESSAGE)
        object.__setattr__(self, "origin", origin)

    def kind(self) -> type:
        return type(source_of(self).real)

    def parts(self) -> tuple[type, dict[str, Any]]:
        origin = source_of(self)
        if not is_compressed(origin.real):
            refuse_opaque(
                f"a sparse matrix in {origin.real.format.upper()} format cannot be compiled. Convert it with tocsr."
            )
        if not origin.attributes:
            for key, item in attributes_of(origin.real).items():
                holds_arrays = any(type(leaf) is np.ndarray for leaf in tree.leaves(item))
                origin.attributes[key] = origin.array(key) if holds_arrays else origin.fixed(key)
        return type(origin.real), origin.attributes

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        origin = source_of(self)
        if name in ("data", "indices", "indptr") and origin.real.format in ("csr", "csc", "bsr"):
            return origin.array(name)
        if name in ("shape", "dtype", "ndim", "format", "nnz"):
            return origin.fixed(name)
        return _SparseMatrix._attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `matrix.data -= step` ends by storing the array where it already is.
        if name != "data" or value is not self.data:
            refuse_opaque(_MESSAGE)


def _refuse(*_: Any, **__: Any) -> Any:
    refuse_opaque(_MESSAGE)


for _name in "add sub mul truediv matmul pow".split():
    setattr(_SparseMatrix, f"__{_name}__", _operator(_name, reflected=False))
    setattr(_SparseMatrix, f"__r{_name}__", _operator(_name, reflected=True))
for _name in "neg abs getitem".split():
    setattr(_SparseMatrix, f"__{_name}__", _operator(_name, reflected=False))
# In place, these would change what another name sees. The others would otherwise answer as for any object.
for _name in "iadd isub imul itruediv setitem eq ne bool iter len array repr".split():
    setattr(_SparseMatrix, f"__{_name}__", _refuse)


def source_of(matrix: CapturedMatrix) -> MatrixSource:
    return object.__getattribute__(matrix, "origin")
