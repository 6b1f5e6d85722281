"""SciPy's sparse matrices, as traced code sees them. SciPy itself is never imported.

A product of compressed rows or columns with a dense array is a kernel. All else is a library step. While a derivative
is being taken, what such a step returns is also written as an expression, which `numpy_api.sparse` explains.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit import tree
from tracejit.frontend.capture.layouts import capture_extents
from tracejit.frontend.core.opaque import has_opaque
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.trace import current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import dispatch
from tracejit.frontend.library.patterns import attributes_of
from tracejit.frontend.library.steps import SparseStandIn, call_step
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.library.trials import is_compressed
from tracejit.frontend.numpy_api.derivatives import held
from tracejit.frontend.numpy_api.sparse.assembly import assembles, matrix_product, stored_values
from tracejit.frontend.numpy_api.sparse.expressions import (
    Compressed,
    Expression,
    SparseArgument,
    stored,
    term_count,
    values_in,
)
from tracejit.frontend.numpy_api.sparse.solvers import solves
from tracejit.frontend.numpy_api.sparse.tangents import are_constant, with_tangent_of, without_derivative
from tracejit.frontend.operands import as_array, from_array, shape_of
from tracejit.ir.dtypes import is_half, is_inexact
from tracejit.ir.graph import Shape

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_MESSAGE = (
    "this use of a sparse matrix cannot be compiled. It can be added, multiplied, indexed, solved with, converted, and "
    "passed to nn.sparse_conv. To differentiate its values, build it from them in the function, or pass them there as "
    "`values=`."
)
_METHODS = frozenset(
    "asformat astype conj conjugate copy diagonal max mean min multiply power sum toarray tobsr tocoo tocsc tocsr "
    "todense todia trace transpose".split()
)
_SORT_IN_PLACE = frozenset(("abs", "max", "min", "power", "todia"))
_TRANSPOSES = {"csr": "csc", "csc": "csr"}
_ARRAYS = ("data", "indices", "indptr")
_MOST_TERMS = 4096
_OF_AXES = "for a sparse array with other than two axes"
_OF_DATA = "for the `data` of its result, since SciPy drops and reorders entries"


@dataclass(frozen=True)
class MatrixSource:
    """The user's matrix, which the guard function reaches by `name`.

    A part is captured, and so guarded, when it is read.
    """

    real: Any
    name: str
    label: str
    environment: Environment
    attributes: dict[str, Any] = field(default_factory=dict)  # all of them, once a library step has needed them
    extents: list[int] = field(default_factory=list)  # its shape, once a product has needed that

    def array(self, key: str) -> Any:
        return self.environment.capture(getattr(self.real, key), f"{self.name}.{key}", f"{self.label}.{key}")

    def fixed(self, key: str) -> Any:
        value, guard_function = getattr(self.real, key), current_trace().guard_function
        guard_function.require(f"{self.name}.{key} == {guard_function.constant(value)}")
        return value


class _SparseMatrix(SparseStandIn):
    """The stand-in for a SciPy sparse matrix.

    Some stand-ins answer only to the matrix's own attributes, so the methods here are called through the class.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to it

    def _attribute(self, name: str) -> Any:
        kind = type(self).kind(self)
        if name == "T":
            return _uncounted(type(self)._attribute(self, "transpose"))
        if name == "dot":
            return lambda other: self @ other if getattr(other, "shape", ()) else self * other
        if name in _METHODS and hasattr(kind, name):
            return partial(run_operation, name, _call, name, getattr(kind, name), self)
        return kind if name == "__class__" else refuse_opaque(_MESSAGE)

    def kind(self) -> type:
        raise NotImplementedError

    def compressed(self) -> Compressed | None:
        """Return its arrays if it has two axes, and its rows or columns are compressed."""
        raise NotImplementedError

    def assembled(self) -> Expression | None:
        """Return the expression that its tangent follows, or None if that follows the values which it stores."""
        return None

    def detached(self) -> Any:
        """Return the matrix for a call whose derivative comes from `assembled`."""
        return self


@dataclass
class _Assembly:
    """What a matrix that was made under a derivative has beside its attributes."""

    expression: Expression
    data: Any  # without a derivative. In a loop even one that is never used would have to be known
    copies: list[Any] = field(default_factory=list)  # the storage of each `data` that a step was given


class MadeMatrix(_SparseMatrix):
    """A sparse matrix that a library returned to traced code."""

    _kind: type
    _attributes: dict[str, Any]
    _assembly: _Assembly | None

    def __init__(self, kind: type, attributes: dict[str, Any], assembly: _Assembly | None = None) -> None:
        vars(self).update(_kind=kind, _attributes=attributes, _assembly=assembly)

    @staticmethod
    def of(matrix: Any) -> MadeMatrix:
        """Return the stand-in for a real matrix, whose attributes may hold tracers."""
        attributes = tree.map_leaves(lambda x: from_array(x) if type(x) is np.ndarray else x, attributes_of(matrix))
        return MadeMatrix(type(matrix), attributes)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @property
    def format(self) -> str:
        return self._kind._format  # type: ignore[attr-defined]

    @property
    def shape(self) -> Shape:
        return self._attributes["_shape"]

    @property
    def dtype(self) -> np.dtype:
        return self._attributes["data"].dtype

    def kind(self) -> type:
        return self._kind

    def parts(self) -> tuple[type, dict[str, Any]]:
        return self._kind, self._attributes

    def compressed(self) -> Compressed | None:
        if self.format not in _TRANSPOSES or len(self.shape) != 2:
            return None
        return _compressed(self.format, self.shape, self._attributes.__getitem__)

    def assembled(self) -> Expression | None:
        is_written = any(type(x) is Tracer and x.storage.written_at for x in tree.leaves(self._attributes))
        return None if self._assembly is None or is_written else self._assembly.expression

    def detached(self) -> Any:
        if self._assembly is None or self.assembled() is None:
            return self
        attributes = self._attributes | {"data": self._assembly.data}
        attributes = tree.map_leaves(lambda x: x.copy("K") if type(x) is Tracer else x, attributes)
        self._assembly.copies.append(attributes["data"].storage)
        return MadeMatrix(self._kind, attributes)

    def __getattr__(self, name: str) -> Any:
        if name not in _ARRAYS or name not in self._attributes:
            return len(self.shape) if name == "ndim" else self._attribute(name)
        if self._assembly is not None and any(storage.written_at for storage in self._assembly.copies):
            refuse(f"`.{name}` cannot be compiled under a derivative once SciPy has sorted it. Read it before.")
        return self._attributes[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data" or value is not self.data:
            refuse_opaque(_MESSAGE)


class _Transposed(MadeMatrix):
    """The transpose of compressed rows or columns. It is a view, so SciPy need not make it until a step takes it."""

    def __init__(self, matrix: Any) -> None:
        form, family = type(matrix).kind(matrix).__name__.split("_")
        kind = getattr(sys.modules["scipy.sparse"], f"{_TRANSPOSES[form]}_{family}")
        vars(self).update(_kind=kind, _matrix=matrix, _assembly=None)

    @property
    def _attributes(self) -> dict[str, Any]:  # type: ignore[override]
        matrix = self._matrix
        made = run_operation("transpose", _call_scipy, "transpose", type(matrix).kind(matrix).transpose, (matrix,), {})
        if current_trace().tapes and type(matrix).assembled(matrix) is None and is_inexact(made.dtype):
            _replace_data(made, with_tangent_of(made.data, matrix.data[: made.data.shape[0]]))
        return made._attributes

    @property
    def shape(self) -> Shape:
        return self._matrix.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self._matrix.dtype

    def compressed(self) -> Any:
        return type(self._matrix).compressed(self._matrix).transposed()

    def assembled(self) -> Expression | None:
        expression = type(self._matrix).assembled(self._matrix)
        return expression and expression.transposed()

    def detached(self) -> Any:
        return _Transposed(type(self._matrix).detached(self._matrix))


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

    def compressed(self) -> Compressed | None:
        origin = source_of(self)
        if origin.real.format not in _TRANSPOSES or len(origin.real.shape) != 2:
            return None
        if not origin.extents:
            origin.extents.extend(
                capture_extents(origin.environment, origin.real.shape, f"{origin.name}._shape", origin.label)
            )
            origin.environment.history.presume_varying(f"{origin.label}.data", f"{origin.label}.indices")
        return _compressed(origin.real.format, tuple(origin.extents), origin.array)

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        origin = source_of(self)
        if name in _ARRAYS and origin.real.format in ("csr", "csc", "bsr"):
            return origin.array(name)
        if name in ("shape", "dtype", "ndim", "format", "nnz"):
            return origin.fixed(name)
        return _SparseMatrix._attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `matrix.data -= step` ends by storing the array where it already is.
        if name != "data" or value is not self.data:
            refuse_opaque(_MESSAGE)


def _uncounted(operation: Callable[[], Any]) -> Any:
    """Run an operation without counting it as one of the user's, so that `a.T @ x` is a lone product."""
    count = current_trace().operations
    result = operation()
    current_trace().operations = count
    return result


def source_of(matrix: CapturedMatrix) -> MatrixSource:
    return object.__getattribute__(matrix, "origin")


def _is_matrix(x: Any) -> bool:
    return issubclass(type(x), _SparseMatrix)


def _is_plain(x: Any) -> bool:
    """Return whether it stands for compressed rows or columns, in a class of SciPy's own."""
    kind = type(x).kind(x) if _is_matrix(x) else object
    return kind.__module__ in ("scipy.sparse._csr", "scipy.sparse._csc") and type(x).compressed(x) is not None


def _compressed(form: str, shape: Any, arrays: Callable[[str], Any]) -> Compressed:
    """Return a matrix's arrays, which must have the lengths that its shape asks for."""
    values, indices, starts = map(arrays, _ARRAYS)
    lines = shape[form == "csc"]
    if values.ndim != 1 or indices.shape != values.shape or starts.shape != (lines + 1,):
        refuse("the lengths of this sparse matrix's arrays do not fit each other. Mend it, and call check_format().")
    return Compressed(shape, starts[: lines + 1], indices, values, form == "csc")


def _expression_of(matrix: Any) -> Expression:
    if (expression := type(matrix).assembled(matrix)) is not None:
        return expression
    if type(matrix) is _Transposed:
        return _expression_of(matrix._matrix).transposed()
    return stored(matrix.format, matrix.shape, type(matrix).parts(matrix)[1].__getitem__)


def _require_canonical(origin: MatrixSource, name: str, is_certain: bool) -> None:
    """Refuse a method that would sort a matrix's entries in place.

    If the method is certain to sort the entries, one call in NumPy leaves a matrix that later calls can take.
    """
    if hasattr(origin.real, "has_canonical_format") and not origin.fixed("has_canonical_format"):
        message = f"`{name}` would sort this matrix's entries in place. Call its sum_duplicates() beforehand."
        if is_certain and (name != "todia" or origin.real.format == "coo"):
            current_trace().environment.leave_call(message)
        refuse(message)


def _subscripted(matrix: Any, key: Any) -> Any:
    """Return matrix[key], where the key has a dict in the place of each slice."""
    items = [slice(*x.values()) if type(x) is dict else x for x in (key if type(key) is tuple else [key])]
    return matrix[tuple(items) if type(key) is tuple else items[0]]


def _call_scipy(name: str, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if name not in _METHODS and function is not getattr(operator, function.__name__, None):
        return dispatch(function, *args, **kwargs)
    has_axis = len(args) > 1 or kwargs.get("axis") is not None
    if type(args[0]) is CapturedMatrix and (name in _SORT_IN_PLACE or (name == "sum" and not has_axis)):
        _require_canonical(source_of(args[0]), name, is_certain=name == "power" or not has_axis)
    if name == "getitem":  # a slice's bounds may vary, as a minibatch's do, and only containers can hold operands
        key = _mapped(lambda x: {"start": x.start, "stop": x.stop, "step": x.step}, slice, args[1])
        return call_step(name, _subscripted, (args[0], key), {})
    # A product with a dense array cannot fail, and its type follows from its operands' alone.
    is_product = name == "matmul" and any(type(x) is Tracer and x.shape for x in args)
    return call_step(name, function, args, kwargs, harmless=2 * is_product)


def _kernel_product(left: Any, right: Any) -> Any:
    """Return the product of compressed rows or columns with a dense array, or None for other operands."""
    matrix, dense = (left, right) if _is_matrix(left) else (right, left)
    if type(dense) not in (Tracer, np.ndarray) or dense.ndim not in (1, 2) or not _is_plain(matrix):
        return None
    a, x = type(matrix).compressed(matrix), as_array(dense)
    fits = a.shape[1] == x.shape[0] if matrix is left else a.shape[0] == x.shape[-1]
    if not fits or is_half(x.dtype) or is_half(a.values.dtype) or np.result_type(x.dtype, a.values.dtype).kind == "b":
        return None
    return matrix_product(None, a, x) if matrix is left else matrix_product(None, x, a)


def _within(x: Any) -> list[Any]:
    """Return what a call's nested arguments hold."""
    if type(x) not in (list, tuple, dict):
        return [x]
    return [found for item in (x.values() if type(x) is dict else x) for found in _within(item)]


def _mapped(function: Callable[[Any], Any], kind: type, x: Any) -> Any:
    """Return a call's nested arguments, with a function applied to those of one kind."""
    if type(x) is dict:
        return {key: _mapped(function, kind, item) for key, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_mapped(function, kind, item) for item in x)
    return function(x) if issubclass(type(x), kind) else x


def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    matrices = [*filter(_is_matrix, _within((args, kwargs)))]
    if name == "transpose" and len(args) == 1 and not kwargs and _is_plain(args[0]):
        return _Transposed(args[0])
    if name in ("mul", "pow") and type(matrices[0]).kind(matrices[0]).__name__.endswith("_matrix"):
        is_product = all(_is_matrix(x) or shape_of(x) for x in args)
        name = "matrix_power" if name == "pow" else "matmul" if is_product else name
    is_stored = all(type(x).assembled(x) is None for x in matrices)
    if name == "matmul" and is_stored and (result := _kernel_product(*args)) is not None:
        return result  # which has derivatives of its own
    has_rule = current_trace().tapes and (name in assembles or name in solves) and not has_opaque((args, kwargs))
    if not has_rule:
        return _call_scipy(name, function, args, kwargs)
    if any(len(x.shape) != 2 for x in matrices):
        given = [type(x).parts(x)[1]["data"] for x in matrices] + _within((args, kwargs))
        return _without_derivative(name, _call_scipy(name, function, args, kwargs), _OF_AXES, given)
    given = _within(_mapped(lambda x: values_in(_expression_of(x)), _SparseMatrix, (args, kwargs)))
    causes = [as_array(x) for x in given if type(x) is Tracer]
    if is_stored and are_constant(causes):
        return _call_scipy(name, function, args, kwargs)  # so a few rows of a data set cost no more than those rows
    # The expressions come first, since a step may sort its arguments.
    described = _mapped(lambda x: SparseArgument(type(x).detached(x), _expression_of(x)), _SparseMatrix, (args, kwargs))
    detached, keywords = _mapped(operator.attrgetter("matrix"), SparseArgument, described)
    if name != "matmul" or (result := _kernel_product(*detached)) is None:
        result = _call_scipy(name, function, detached, keywords)
    if not (is_stored or type(_values_of(result)) is Tracer):  # no rule serves it, so it must not hide the tangents
        return _call_scipy(name, function, args, kwargs)
    return _with_derivative(name, result, described[0], described[1], causes, is_stored)


def _values_of(result: Any) -> Any:
    """Return the array that has the numbers of a step's first result, if there is one."""
    first = result[0] if type(result) is tuple else result
    return first._attributes["data"] if type(first) is MadeMatrix else first


def _with_derivative(name: str, result: Any, args: tuple, kwargs: dict, causes: list[Any], is_stored: bool) -> Any:
    """Return a step's result with its derivative. Each sparse matrix in the arguments has become a `SparseArgument`."""
    array = _values_of(result)
    if type(array) is not Tracer or array.known or not is_inexact(array.dtype):
        return result
    expressions, keywords = _mapped(operator.attrgetter("expression"), SparseArgument, (args, kwargs))
    try:
        if array.dtype.kind != "c" and any(x.dtype.kind == "c" for x in causes):
            raise NoDerivative("when it drops imaginary parts")
        if name in solves:
            return solves[name](name, result, *args, **kwargs)
        if type(result) is not MadeMatrix:
            return with_tangent_of(result, assembles[name](result.shape, *expressions, **keywords))
        if len(result.shape) != 2:
            raise NoDerivative(_OF_AXES)
        if is_stored and (values := stored_values(name, result.format, args, kwargs)) is not None:
            return _replace_data(result, with_tangent_of(array, values.reshape(-1)[: array.size]))
        expression = assembles[name](result.shape, *expressions, **keywords)
        if term_count(expression) > _MOST_TERMS:  # as in a recurrence, which may double them at each step
            raise NoDerivative(f"for a matrix that takes more than {_MOST_TERMS:,} terms to write out")
    except NoDerivative as lack:
        return _without_derivative(name, result, str(lack), causes)
    vars(result)["_assembly"] = _Assembly(expression, held(array))
    return _without_derivative(name, result, _OF_DATA, causes)


def _without_derivative(name: str, result: Any, lacking: str, given: list[Any]) -> Any:
    """Return a step's result, with tangents that say what it is `lacking` if one of the `given` tracers varies."""
    causes = [as_array(x) for x in given if type(x) is Tracer]
    marked = partial(without_derivative, name=name, lacking=lacking, causes=causes)
    return (
        _replace_data(result, marked(_values_of(result)))
        if type(result) is MadeMatrix
        else _mapped(marked, Tracer, result)
    )


def _replace_data(matrix: MadeMatrix, equal: Any) -> MadeMatrix:
    """Give a new matrix's values another derivative. It is no write, so they keep what memory they share."""
    matrix._attributes["data"].storage.value = equal.read()
    return matrix


def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the functions or classes of `scipy.sparse` from traced code."""
    return run_operation(function.__name__, _call, function.__name__, function, *args, **kwargs)


def _operator(name: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda *operands: run_operation(name, _call, name, function, *operands[:: -1 if reflected else 1])


def _refuse(*_: Any, **__: Any) -> Any:
    refuse_opaque(_MESSAGE)


def _rebinding(name: str) -> Callable[..., Any]:
    """Return `+=` or `-=`, which SciPy leaves to the plain operator in all formats that keep arrays."""
    return lambda a, b: (
        NotImplemented if getattr(type(a).kind(a), name).__module__ == "scipy.sparse._base" else _refuse()
    )


for _name in ("__iadd__", "__isub__"):
    setattr(_SparseMatrix, _name, _rebinding(_name))
for _name in "add sub mul truediv matmul pow".split():
    setattr(_SparseMatrix, f"__{_name}__", _operator(_name, reflected=False))
    setattr(_SparseMatrix, f"__r{_name}__", _operator(_name, reflected=True))
for _name in "neg abs getitem".split():
    setattr(_SparseMatrix, f"__{_name}__", _operator(_name, reflected=False))
# In place, these would change what another name sees. The others would otherwise answer as for any object.
for _name in "imul itruediv setitem eq ne bool iter len array repr".split():
    setattr(_SparseMatrix, f"__{_name}__", _refuse)
