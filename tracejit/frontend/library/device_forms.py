"""The library functions that CuPy can run on a GPU with NumPy's results.

A function is here only if its answer is unique. Eigenvectors, singular vectors and QR factors are not, since their
signs depend on the algorithm. A form raises LinAlgError where the answer is in doubt, which leaves the step to NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend.library import purity
from tracejit.frontend.library.calls import CallStep, Raised
from tracejit.frontend.library.extents import ANY, FROM_DATA
from tracejit.frontend.library.patterns import Leaf
from tracejit.ir.dtypes import is_half
from tracejit.ir.graph import ArrayType
from tracejit.ir.ops.library import DeviceForm

# LAPACK raises on a pivot of exactly zero, which other rounding may just miss. Such a matrix is far beyond this.
_WORST_CONDITION = 1e10
_TRANSFORMS = {f"{way}{kind}fft{axes}" for way in ("", "i") for kind in ("", "r") for axes in ("", "2", "n")}


def device_form(step: CallStep) -> DeviceForm | None:
    """Return the form of a step, if its function has one for these arguments."""
    call = step.call
    if step.draws or call.copied or isinstance(step.outcome, Raised) or FROM_DATA in step.formulas:
        return None
    name = getattr(call.function, "__name__", "")
    if name in _TRANSFORMS and purity.module_of(call.function).startswith(("numpy.fft", "scipy.fft.")):
        choose: Callable[..., DeviceForm | None] = partial(transform_form, name, step.types[0])
        if any(ANY in leaf.type.shape for leaf in call.leaves):
            choose = partial(_form_for_any_size, name, step)
    elif name in _ON_MATRICES and call.function is getattr(np.linalg, name):
        choose = _ON_MATRICES[name]
    else:
        return None
    arguments, count = call.arguments.build(call.leaves), 2 if name == "solve" else 1
    arrays = [x for x in arguments[:count] if type(x) is Leaf and x.kind is np.ndarray and not is_half(x.type.dtype)]
    if len(arrays) < count or {*arrays} != {*call.leaves}:
        return None
    options = dict(zip(purity.parameter_names(call.function)[count:], arguments[count:]))
    form = choose(*[x.type for x in arrays], **options, **call.keywords.build(call.leaves))
    return form and partial(_as_step, form, [x.number for x in arrays], step)


def _as_step(form: DeviceForm, numbers: Sequence[int], step: CallStep, cupy: Any, *operands: Any) -> list[Any]:
    if step.gated:
        _require(operands[-1])
    results = form(cupy, *[operands[number] for number in numbers])
    if step.checked and any(ANY in leaf.type.shape for leaf in step.call.leaves):
        examples = [_one_example(x, leaf.type) for x, leaf in zip(operands, step.call.leaves)]
        if any(_one_example(x, type).shape != type.shape for x, type in zip(results, step.types_for(examples))):
            raise np.linalg.LinAlgError("the step has to report that its results have other shapes")
    return [*results, *[True] * step.checked]


def _one_example(array: Any, like: ArrayType) -> ArrayType:
    """Return an array's type without the leading axes that a `vmap` has given it."""
    return like.with_shape(array.shape[array.ndim - len(like.shape) :])


def _require(holds: Any) -> None:
    if not holds.all():
        raise np.linalg.LinAlgError("only NumPy can say what its answer is")


def transform_form(name: str, result: ArrayType, a: ArrayType, norm: Any = None, **given: Any) -> DeviceForm | None:
    """Return the form of a Fourier transform. NumPy has run the call, so its arguments are valid."""
    sizes: Any
    axes: Any
    if name.endswith("t"):
        sizes, axes = [given.get("n")], [given.get("axis", -1)]
    else:
        sizes, axes = given.get("s"), given.get("axes", (-2, -1) if name.endswith("2") else None)
        sizes = None if sizes is None else np.atleast_1d(sizes).tolist()
        axes = range(-len(a.shape if sizes is None else sizes), 0) if axes is None else np.atleast_1d(axes).tolist()
    if not axes or not a.shape or len(lengths := _lengths(axes, result)) < len(axes):
        return None
    if name.startswith("r"):
        last, size = [*lengths][-1], sizes[-1] if sizes else None
        lengths[last] = a.shape[last] if size in (None, -1) else int(size)
    if min(lengths.values()) < 2:
        return None
    return partial(_transformed, name.partition("fft")[0], lengths, norm, result.dtype)


def _form_for_any_size(name: str, step: CallStep, a: ArrayType, **options: Any) -> DeviceForm:
    return partial(_transformed_at_any_size, name, step, options)


def _transformed_at_any_size(name: str, step: CallStep, options: dict[str, Any], cupy: Any, a: Any) -> list[Any]:
    example = _one_example(a, step.call.leaves[0].type)
    if (form := transform_form(name, step.types_for([example])[0], example, **options)) is None:
        raise np.linalg.LinAlgError("CuPy does not transform so short an axis as NumPy does")
    return form(cupy, a)


def _lengths(axes: Sequence[int], result: ArrayType) -> dict[int, int]:
    """Return the result's extent along each axis. They are counted from the end, which leading axes do not move."""
    return {int(axis) % len(result.shape) - len(result.shape): result.shape[axis] for axis in axes}


def _transformed(kind: str, lengths: dict[int, int], norm: Any, dtype: np.dtype, cupy: Any, a: Any) -> list[Any]:
    """Return a Fourier transform of some `kind`, which is what comes before "fft" in its name, as `dtype`."""
    *others, last = lengths
    axes = [*sorted(others), last] if "r" in kind else sorted(lengths)
    sizes = [lengths[axis] for axis in axes]  # CuPy would skip resizing for a tuple that equals the array's shape
    a = cupy.ascontiguousarray(a, np.finfo(dtype).dtype if kind == "r" else np.promote_types(dtype, np.complex64))
    if kind != "ir":
        return [getattr(cupy.fft, f"{kind}fftn")(a, sizes, axes, norm)]
    spectrum = cupy.moveaxis(cupy.fft.ifftn(a, sizes[:-1], axes[:-1], norm) if others else a.copy(), last, -1)
    # NumPy ignores the imaginary parts that no real signal has. For cuFFT, they make the result undefined.
    for frequency in (0,) if sizes[-1] % 2 else (0, sizes[-1] // 2):
        spectrum.imag[..., frequency : frequency + 1] = 0
    return [cupy.moveaxis(cupy.fft.irfft(spectrum, sizes[-1], -1, norm), -1, last)]


def _in_double(a: Any) -> Any:
    """Return a matrix in double precision, in which NumPy's linear algebra works whatever it is given."""
    return a.astype(np.promote_types(a.dtype, np.float64), copy=False)


def solutions(cupy: Any, a: Any, b: Any) -> list[Any]:
    """Solve stacks of linear systems that broadcast. One more right-hand side estimates the condition numbers."""
    size, batch = a.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch and math.prod(a.shape[:-2]) == 1:  # a matrix that the systems share is factored once
        columns = cupy.moveaxis(b, -2, 0)
        (x,) = solutions(cupy, a.reshape(size, size), columns.reshape(size, columns.size // size))
        return [cupy.moveaxis(x.reshape(columns.shape), 0, -2)]
    a, probe = _in_double(a), cupy.sin(cupy.arange(1.0, size + 1) ** 2)[:, None]
    sides = cupy.concatenate([cupy.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (b, probe)], axis=-1)
    x = cupy.linalg.solve(cupy.broadcast_to(a, (*batch, size, size)), sides)
    _require(abs(a).sum(axis=-1).max(axis=-1) * abs(x[..., -1]).max(axis=-1) < _WORST_CONDITION)
    return [x[..., :-1]]


def _solve(ranks: tuple[int, int], cupy: Any, a: Any, b: Any) -> list[Any]:
    """Solve for a matrix and a right-hand side of these ranks, after any leading axes that both have."""
    leading, is_vector = a.ndim - ranks[0], ranks[1] == 1
    a, b = (
        x.reshape(*x.shape[:leading], *[1] * (leading + max(ranks) - x.ndim), *x.shape[leading:])
        for x in (a, b[..., None] if is_vector else b)
    )
    (x,) = solutions(cupy, a, b)
    return [x[..., 0] if is_vector else x]


def _inverse(cupy: Any, a: Any) -> list[Any]:
    return solutions(cupy, a, cupy.eye(a.shape[-1]))


def _log_determinant(cupy: Any, a: Any) -> list[Any]:
    solutions(cupy, a, cupy.eye(a.shape[-1], 1))  # since a singular matrix has a sign of exactly zero
    return list(cupy.linalg.slogdet(_in_double(a)))


def _determinant(cupy: Any, a: Any) -> list[Any]:
    sign, logarithm = _log_determinant(cupy, a)
    return [sign * cupy.exp(logarithm)]


def _cholesky(upper: bool, cupy: Any, a: Any) -> list[Any]:
    factor = cupy.linalg.cholesky(_in_double(a.swapaxes(-1, -2) if upper else a))
    _require(factor.diagonal(0, -2, -1) ** 2 * _WORST_CONDITION > a.diagonal(0, -2, -1))
    return [factor.swapaxes(-1, -2) if upper else factor]


def _spectrum(name: str, options: dict[str, Any], cupy: Any, a: Any) -> list[Any]:
    _require(cupy.isfinite(a))  # or the iteration would not converge
    return [getattr(cupy.linalg, name)(_in_double(a), **options)]


def _singular_values_form(a: ArrayType, compute_uv: Any = True, hermitian: Any = False, **_: Any) -> DeviceForm | None:
    return None if compute_uv or hermitian else partial(_spectrum, "svd", {"compute_uv": False})


def _if_real(a: ArrayType, form: DeviceForm) -> DeviceForm | None:
    """Rule out complex matrices. LAPACK ignores the imaginary part of the diagonal, which cuSOLVER does not promise."""
    return None if a.dtype.kind == "c" else form


# Each takes NumPy's arguments, with a type for each array.
_ON_MATRICES: dict[str, Callable[..., DeviceForm | None]] = {
    "solve": lambda a, b: partial(_solve, (len(a.shape), len(b.shape))),
    "inv": lambda a: _inverse,
    "det": lambda a: _determinant,
    "slogdet": lambda a: _log_determinant,
    "cholesky": lambda a, upper=False: _if_real(a, partial(_cholesky, bool(upper))),
    "eigvalsh": lambda a, UPLO="L": _if_real(a, partial(_spectrum, "eigvalsh", {"UPLO": UPLO.upper()})),
    "svd": _singular_values_form,
    "svdvals": partial(_singular_values_form, compute_uv=False),
}
