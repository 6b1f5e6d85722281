"""Runs NumPy code with the freedom that a compiler has: to round a sum or a math function differently.

Each such operation's result is moved at random by up to the error that it is allowed. What no such run changes must
match bit for bit, and anything else may differ by as much as the runs do. So no tolerance is chosen for a program.
Sums of small multiples of a quarter are exact in any order, and are not moved.
"""

import ast
import functools
import itertools
import math
import operator
import warnings
from contextlib import contextmanager

import numpy as np

ULPS = 4
MATH = set(
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh arctan2 "
    "hypot cbrt float_power power pow ipow angle erf erfc expit".split()
)
# Exact for real numbers, but made of several roundings for complex ones.
COMPLEX_MATH = set("truediv itruediv divide reciprocal sqrt abs absolute sign square".split())
PRODUCTS = set("mul imul multiply outer multiply.outer kron polyval".split())
SUMS = set(
    "sum add.reduce cumsum add.accumulate trace trapezoid matmul dot inner vdot vecdot tensordot einsum convolve "
    "correlate conv".split()
)
MEANS = set("mean average nansum nanmean avg_pool".split())
LONG_PRODUCTS = set("prod cumprod multiply.reduce".split())
SPREADS = set("var std".split())
# Accurate as a share of the largest element, or of 1.
NORMWISE = set("norm logaddexp logsumexp softmax fft ifft rfft irfft fft2 solve inv cholesky det eigvalsh".split())
# NumPy's choice between 0.0 and -0.0 depends on the processor.
CHOICES = set(
    "max min nanmax maximum minimum fmax fmin clip ptp maximum.reduce maximum.accumulate sort median unique "
    "max_pool".split()
)


class Undetermined(Exception):
    """NumPy does not define the program's results, or they depend too much on rounding."""


@contextmanager
def strict_numpy():
    """Overflow and NaN are ordinary, but a cast that loses all meaning is an error."""
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore", invalid="warn"):
        warnings.filterwarnings("ignore", "(?!invalid value encountered in cast)", RuntimeWarning)
        yield


class _Marker(ast.NodeTransformer):
    """Sends every call, inexact operator and stored value through the `Rounding` in the namespace."""

    OPERATORS = (("mul", ast.Mult), ("truediv", ast.Div), ("pow", ast.Pow), ("matmul", ast.MatMult))

    def _through(self, method, *arguments, keywords=()):
        function = ast.Attribute(ast.Name("rounding", ast.Load()), method, ast.Load())
        return ast.Call(function, list(arguments), list(keywords))

    def _name(self, op):
        return next((name for name, kind in self.OPERATORS if isinstance(op, kind)), None)

    def visit_Call(self, node):
        self.generic_visit(node)
        return self._through("call", node.func, *node.args, keywords=node.keywords)

    def visit_BinOp(self, node):
        self.generic_visit(node)
        name = self._name(node.op)
        return self._through("operate", ast.Constant(name), node.left, node.right) if name else node

    def visit_AugAssign(self, node):
        self.generic_visit(node)
        if not (name := self._name(node.op)):
            return node
        current = ast.parse(ast.unparse(node.target), mode="eval").body
        return ast.Assign([node.target], self._through("operate", ast.Constant("i" + name), current, node.value))

    def visit_Assign(self, node):
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Subscript):
            node.value = self._through("stored", node.value)
        return node


@functools.lru_cache(64)
def marked(source):
    return compile(ast.fix_missing_locations(_Marker().visit(ast.parse(source))), "<rounded>", "exec")


def _finite(value):
    value = np.asarray(value)
    value = value.astype(complex if value.dtype.kind == "c" else float)
    return np.where(np.isfinite(value), value, 0)


def _in_quarters(value):
    value = 4 * _finite(value)
    return bool(np.all(value == np.rint(value)))


class Rounding:
    """One run's errors."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def stored(self, value):
        """NumPy stores some overlapping vectors element by element. What depends on that is not determined."""
        return value.copy() if isinstance(value, np.ndarray) else value

    def operate(self, name, left, right):
        return self.call(getattr(operator, name), left, right)

    def call(self, function, /, *arguments, **options):
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(owner, np.ufunc):
            name = f"{owner.__name__}.{name}"
        elif isinstance(owner, np.ndarray | np.generic) and name in SUMS | MEANS | LONG_PRODUCTS | SPREADS:
            function, arguments = getattr(np, name), (owner, *arguments)
        elif function is sum:  # Python adds in order
            name = ""
        if name == "copyto":  # NumPy checks nothing when the source is the target, not even that it can be written
            arguments = arguments[0], self.stored(arguments[1])
        if np.dtype(options.get("dtype")).kind in "iu" and not np.isfinite(arguments[0]).all():
            raise Undetermined("NaN and infinities have no value as integers")
        if name.endswith(".at") and not arguments[0].flags.writeable:
            raise Undetermined("NumPy overlooks that the array is read-only")
        if name in ("add.at", "subtract.at"):
            target, _, added = arguments
            if target.dtype.kind in "fc" and not (_in_quarters(target) and _in_quarters(added)):
                raise Undetermined("repeated indices may be added in any order")
        # Copied, since the call may overwrite one. An axis stays the int that it is.
        kinds = np.ndarray | np.generic if name in SUMS | MEANS else np.ndarray | np.generic | float | int | complex
        operands = [np.copy(each) if isinstance(each, kinds) else each for each in arguments]
        result = function(*arguments, **options)
        if type(result) is float and owner is math:
            return float(self.call(getattr(np, name), *map(np.float64, arguments))) if name in MATH else result
        if not isinstance(result, np.ndarray | np.generic) or result.dtype.kind not in "fc" or not result.size:
            return result
        error = self._error(name, function, operands, options, result)
        signless = name in SUMS | MEANS | CHOICES | NORMWISE or (result.dtype.kind == "c" and error is not None)
        return result if error is None and not signless else self._moved(result, error, signless)

    def _error(self, name, function, operands, options, result):
        """How far each element may be from NumPy's, or None."""
        limits, size = np.finfo(result.dtype), np.abs(_finite(result))
        eps, arrays = float(limits.eps), [each for each in operands if isinstance(each, np.ndarray)]
        is_complex = any(each.dtype.kind == "c" for each in arrays)
        mixes = name in NORMWISE or (is_complex and name in SUMS | MEANS | LONG_PRODUCTS | SPREADS)
        if mixes and not all(np.isfinite(each).all() for each in arrays):
            raise Undetermined("libraries differ in where they spread NaN")
        if name in NORMWISE:
            return 2 * ULPS * eps * (size.max() + name.startswith("log"))
        if name in ("pow", "ipow") and not is_complex and operands[1].ndim == 0 and operands[1] == 2:
            return None
        if is_complex and name in PRODUCTS and all(map(_in_quarters, arrays)) and 32 * size.max() * eps < 1:
            return None
        if name in MATH or (is_complex and name in COMPLEX_MATH | PRODUCTS):
            return ULPS * np.where(size, np.maximum(eps * size, float(limits.smallest_subnormal)), 0)
        if name in LONG_PRODUCTS:
            if np.abs(np.log2(np.abs(_finite(arrays[0])) + (_finite(arrays[0]) == 0))).sum() > limits.maxexp - 2:
                raise Undetermined("a partial product may overflow")
            return (2 + arrays[0].size ** 0.5) * eps * size
        if name in SPREADS:
            share = (2 + (arrays[0].size / result.size) ** 0.5) * eps
            return share * size + (share * np.abs(_finite(arrays[0])).max(initial=0)) ** (2 if name == "var" else 1)
        if name not in SUMS | MEANS:
            return None
        # The same call gives the sum of the terms' magnitudes, and their number.
        is_factor = [isinstance(x, np.ndarray) for x in operands]
        factors = list(itertools.compress(operands, is_factor))
        options = {key: value for key, value in options.items() if key not in ("dtype", "out")}

        def with_factors(change):
            return np.abs(function(*[change(x) if flag else x for flag, x in zip(is_factor, operands)], **options))

        total = _finite(with_factors(lambda x: np.abs(_finite(x))))
        if total.max() > float(limits.max):
            raise Undetermined("a partial sum may overflow")
        if name in SUMS and all(map(_in_quarters, factors)) and 4 ** len(factors) * total.max() * eps < 1:
            return None
        terms = factors[0].size / result.size if name in MEANS else with_factors(lambda x: np.ones(x.shape))
        allowed = (2 + np.sqrt(terms) / 2) * eps * total
        if name == "einsum":  # it adds in order, so NumPy's own result can be further than that from the truth
            wide = [x.astype(np.result_type(x, np.longdouble)) if f else x for f, x in zip(is_factor, operands)]
            allowed = allowed + np.abs(_finite(function(*wide, **options) - result))
        return allowed

    def _moved(self, result, error, signless):
        """In place, since the layout decides which later results are views."""
        array = result if isinstance(result, np.ndarray) else np.array(result)
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            if error is not None:
                step = error * self.rng.uniform(0.5, 1, part.shape) * self.rng.choice([-1, 1], part.shape)
                np.copyto(part, part + step, where=step != 0, casting="same_kind")
                # Which NaN a math function makes differs from one library to the next.
                np.negative(part, out=part, where=np.isnan(part) & (self.rng.random(part.shape) < 0.5))
            if signless:
                np.negative(part, out=part, where=(part == 0) & (self.rng.random(part.shape) < 0.5))
        return array if array is result else array[()]


class Measuring(Rounding):
    """A run that rounds as NumPy does, and notes the largest array that any call makes."""

    largest = 0

    def call(self, function, /, *arguments, **options):
        result = function(*arguments, **options)
        self.largest = max(self.largest, getattr(result, "size", 0))
        return result


def parts(value):
    """As real arrays."""
    value = np.asarray(value)
    return [value.real, value.imag] if value.dtype.kind == "c" else [value]


def leeway(plain, rounded):
    """For each real part: how far the rounded runs' values are from the plain one, and where they keep its sign."""
    if any(type(each) is not type(plain) or np.shape(each) != np.shape(plain) for each in rounded):
        raise Undetermined("rounding changes a type or a shape")
    found, scale = [], np.abs(_finite(plain)).max(initial=0)
    for part, *others in zip(parts(plain), *map(parts, rounded)):
        distance, signed = np.zeros(part.shape), ~np.isnan(part)
        for other in others:
            same = (other == part) | (np.isnan(other) & np.isnan(part))
            distance = np.maximum(distance, np.where(same, 0, np.abs(other.astype(float) - part)))
            signed = signed & (np.signbit(other) == np.signbit(part))
            if part.dtype.kind != "f" and not same.all():
                raise Undetermined("rounding changes an integer")
        # A comparison to fewer than half of the digits would show little.
        if part.dtype.kind == "f" and not np.all(distance <= float(np.finfo(part.dtype).eps) ** 0.5 * scale):
            raise Undetermined("rounding changes a value too much")
        found.append((distance, signed))
    return found
