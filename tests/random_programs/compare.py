"""Holds an engine to NumPy's values, types and writes to arguments, and its gradients to finite differences."""

import contextlib
import copy
import functools
import linecache
import re
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import tracejit
from tests.random_programs.plain import in_plain_numpy
from tests.random_programs.rounding import Rounding, Undetermined, leeway, marked, parts, strict_numpy
from tests.support import in_numpy, interpreting, strict

ENGINES = "interpreter", "cpu", "cuda"
# A few rounded runs show that nearly every right result is right. A result is called wrong only after many.
FEW_RUNS, MANY_RUNS = 3, 100
STEP, SLOPE_TOLERANCE = 2.0**-18, 1e-6
# What NumPy raises at a size that a program does not suit. An engine must raise the same.
ERRORS = ValueError, IndexError, ZeroDivisionError, AssertionError
REFUSED = "lines of one array that may cross"  # between which NumPy copies element by element


class Fault(NamedTuple):
    kind: str  # "mismatch", "wrong gradient", "other bits", "no error", or the name of an exception
    message: str
    place: str = ""  # where the exception was raised


def load(source):
    """Errors can quote its lines."""
    name, namespace = f"<program {hash(source) % 10**8}>", {"__name__": "random_program"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # of what shrinking tries
        exec(compile(source, name, "exec"), namespace)
    return namespace


@functools.lru_cache(1)
def _plain_module(source):
    return in_plain_numpy(load(source))


def _named(results, arguments):
    left = [copy.deepcopy(each).random() if isinstance(each, np.random.Generator) else each for each in arguments]
    named = {f"result {position}": value for position, value in enumerate(results)}
    return named | {f"argument {position}": value for position, value in enumerate(left)}


def _is_inexact(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"


def _is_differentiated(argument):
    return isinstance(argument, np.ndarray) and argument.dtype.kind == "f"


def loss(results):
    """Each element has its own weight, so that gradients which are merely in the wrong place do not cancel."""
    total = np.float64(0)
    for number, result in enumerate(results):
        if _is_inexact(result):
            weights = np.cos(number + np.arange(result.size)).reshape(result.shape)
            total = total + np.sum(weights * (result.real + 2 * result.imag if result.dtype.kind == "c" else result))
    return total


class Expectation:
    """What one call may give, or the error that it raises. Raises Undetermined if that is not defined well enough.

    Rounded runs are made only once an engine's result differs from NumPy's, or `widen` asks for them.
    """

    def __init__(self, source, call):
        self.source, self.call, self.rounded, self.error, self.slopes = source, call, [], None, []
        try:
            with strict_numpy():
                self.module = _plain_module(source)
                try:
                    self.values = self._run(self.module["program"])
                except ERRORS as error:
                    self.error = error
                    return
                self.widen(0)
                self.slopes = list(self._slopes()) if self.module["DIFFERENTIATED"] else []
        except Exception as error:
            raise Undetermined(f"{type(error).__name__}: {error}") from error

    def __str__(self):
        return f"call {self.call}, at {self.module['SIZES'][self.call]}"

    def arguments(self):
        return self.module["arguments"](self.call)

    def _run(self, program):
        arguments = self.arguments()
        return _named(program(*arguments), arguments)

    def widen(self, runs):
        with strict_numpy():
            while len(self.rounded) < runs:
                exec(marked(self.source), namespace := {"rounding": Rounding(len(self.rounded))})
                try:
                    self.rounded.append(self._run(in_plain_numpy(namespace)["program"]))
                except Exception as error:
                    raise Undetermined(f"{type(error).__name__}: {error}") from error
            self.leeways = {name: leeway(v, [each[name] for each in self.rounded]) for name, v in self.values.items()}

    def _slopes(self):
        """For each argument: a direction, the slope along it, and that slope's own error."""
        for position, argument in enumerate(self.arguments()):
            if _is_differentiated(argument):
                direction = np.random.default_rng(position).standard_normal(argument.shape)
                far_left, left, middle, right, far_right = (self._moved(position, n * direction) for n in range(-2, 3))
                near, far = (right - left) / (2 * STEP), (far_right - far_left) / (4 * STEP)
                # This fourth difference vanishes where the loss is smooth, and shows a kink or a jump.
                error = (abs(far_left - 4 * left + 6 * middle - 4 * right + far_right) + 1e-15 * abs(middle)) / STEP
                error += abs(near - far) + 1e-15 * self._magnitude() / STEP
                if not error <= SLOPE_TOLERANCE * (1 + abs(near)):
                    raise Undetermined("the loss is not smooth here")
                yield position, direction, near, error

    def _magnitude(self):
        return sum(np.abs(value).sum() for value in self.values.values() if _is_inexact(value))

    def _moved(self, position, direction):
        arguments = self.arguments()
        arguments[position][...] += STEP * direction
        return float(loss(self.module["program"](*arguments)))

    def mismatch(self, actual):
        """The first difference, in words, or None. Raises Undetermined if more rounded runs show the program to be."""
        for runs in FEW_RUNS, MANY_RUNS:
            if not self._difference(actual):
                return None
            self.widen(runs)
        return self._difference(actual)

    def _difference(self, actual):
        if actual.keys() != self.values.keys():
            return f"there are {list(actual)}, and NumPy has {list(self.values)}"
        for name, expected in self.values.items():
            kinds = [(type(x).__name__, str(np.asarray(x).dtype), np.shape(x)) for x in (actual[name], expected)]
            if kinds[0] != kinds[1]:
                return f"{name} is {kinds[0]}, and NumPy's is {kinds[1]}"
            for got, want, (distance, signed) in zip(parts(actual[name]), parts(expected), self.leeways[name]):
                with np.errstate(all="ignore"):
                    near = (distance > 0) & (np.abs(got.astype(float) - want) <= distance)
                same = (got == want) & ((np.signbit(got) == np.signbit(want)) | ~signed)
                if not (right := near | same | (np.isnan(got) & np.isnan(want))).all():
                    at = np.unravel_index(np.argmin(right), right.shape)
                    return (
                        f"{name} differs in {right.size - right.sum()} of {right.size} elements. At "
                        f"{list(map(int, at))} it is {np.asarray(actual[name])[at]!r}, and NumPy's is "
                        f"{np.asarray(expected)[at]!r}, within {distance[at]:.1e}"
                    )
        return None

    def wrong_gradient(self, gradients):
        for (position, direction, slope, error), gradient in zip(self.slopes, gradients, strict=True):
            if (gradient.shape, gradient.dtype) != (direction.shape, direction.dtype):
                return f"the gradient of argument {position} is {gradient.dtype}{list(gradient.shape)}"
            terms = gradient * direction
            if not abs(terms.sum() - slope) <= 4 * error + SLOPE_TOLERANCE * np.linalg.norm(terms) < np.inf:
                return f"the slope in argument {position} is {terms.sum()!r}, and differences give {slope!r}"
        return None


def expectations(source, least=1):
    """One for each call that may be determined. NumPy must answer at least so many, and the first is checked now."""
    found = []
    for call in range(len(_plain_module(source)["SIZES"])):
        with contextlib.suppress(Undetermined):
            found.append(Expectation(source, call))
    answered = [each for each in found if each.error is None]
    if len(answered) < least:
        raise Undetermined("NumPy answers too few calls")
    answered[0].widen(FEW_RUNS)
    return found


def _with_gradients(expected):
    """A function that gives the gradients, if there are any to check, and the results."""
    program = load(expected[0].source)["program"]
    positions = tuple(position for position, *_ in max((each.slopes for each in expected), key=len))

    def loss_and_results(*arguments):
        results = program(*arguments)
        return loss(results), results

    return tracejit.grad(loss_and_results, positions, has_aux=True) if positions else lambda *args: ((), program(*args))


def _outcome(compiled, expectation, engine):
    """The gradients and the named values of one call, or its exception."""
    arguments = expectation.arguments()
    try:
        with interpreting() if engine == "interpreter" else contextlib.nullcontext():
            gradients, results = in_numpy(compiled, *arguments)
    except Exception as error:
        return error
    return gradients, _named(results, arguments)


def _fault(expectation, outcome):
    """Raises Undetermined if the call turns out not to decide."""
    if isinstance(outcome, Exception):
        if isinstance(outcome, tracejit.TraceError) and re.search(REFUSED, str(outcome)):
            raise Undetermined("NumPy's result is an accident")
        if expectation.error is None:
            expectation.widen(FEW_RUNS)
        elif isinstance(outcome, type(expectation.error)) and not isinstance(outcome, tracejit.TraceError):
            return None
        return _raised(expectation, outcome)
    if expectation.error is not None:
        return Fault("no error", f"{expectation}: NumPy raises {expectation.error!r}")
    if message := expectation.mismatch(outcome[1]):
        return Fault("mismatch", f"{expectation}: {message}")
    if message := expectation.wrong_gradient(outcome[0]):
        return Fault("wrong gradient", f"{expectation}: {message}")
    return None


def _raised(expectation, error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = frame.name if frame.filename.startswith("<") else f"{frame.filename}:{frame.lineno}"
    if isinstance(error, tracejit.TraceError):  # all are raised in one place
        place = re.sub(r"[^a-z ]", "", str(error).rpartition("`")[2])[:40]
    instead = f". NumPy raises {expectation.error!r}" if expectation.error else ""
    return Fault(type(error).__name__, f"{expectation}: {error} ({place}){instead}", place)


def _other_bits(expectation, used, fresh):
    """The fault, if a function that has seen other sizes and one that has not disagree in any bit but a NaN's."""
    for outcome in used, fresh:
        if isinstance(outcome, Exception):
            return _raised(expectation, outcome)
    used, fresh = (values | {f"gradient {n}": x for n, x in enumerate(slopes)} for slopes, values in (used, fresh))
    for name in fresh:
        for one, other in zip(parts(used[name]), parts(fresh[name])):
            if one.shape != other.shape or one[one == one].tobytes() != other[other == other].tobytes():
                return Fault("other bits", f"{expectation}: {name} depends on the calls that came before")
    return None


def find_fault(expected, engine, counts=None):
    """Make a program's calls, given its `expectations`. `counts` is a dict for how many traces and kernels they took.

    One later call is also the first of a fresh function, and the first call is repeated at the end.
    """

    def compiled():
        return strict(_with_gradients(expected), "cuda" if engine == "cuda" else "cpu")

    used, answered = compiled(), []
    outcomes = [_outcome(used, expectation, engine) for expectation in expected]
    if counts is not None:
        info = used.cache_info()
        counts.update(calls=len(expected), traces=info.misses, kernels=info.compiled + info.loaded)
    # Only now, so that a result which a later call overwrote is seen.
    for expectation, outcome in zip(expected, outcomes):
        with contextlib.suppress(Undetermined):
            if fault := _fault(expectation, outcome):
                return fault
            answered += [(expectation, outcome)] * (expectation.error is None)
    if not answered:
        raise Undetermined("no call decides")
    first, outcome = answered[0]
    if fault := _other_bits(first, _outcome(used, first, engine), outcome):
        return fault
    if len(answered) == 1 or engine == "interpreter":
        return None
    largest, outcome = max(answered[1:], key=lambda pair: sum(map(np.size, pair[1][1].values())))
    return _other_bits(largest, outcome, _outcome(compiled(), largest, engine))


def runnable(source, engine):
    """The program as a script that prints NumPy's results and then ours."""
    device = "cuda" if engine == "cuda" else "cpu"
    return f"""{source}

if __name__ == "__main__":
    # `python -m tests.random_programs --file FILE` repeats the whole check, with any gradients.
    import tracejit

    for function in program, tracejit.compile(program, strict=True, device="{device}", precision="highest"):
        for call in range(len(SIZES)):
            inputs = arguments(call)
            try:
                print(function(*inputs), inputs)
            except Exception as error:
                print(repr(error))
"""
