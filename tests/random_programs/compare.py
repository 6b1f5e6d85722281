"""Holds an engine to NumPy's values, types and writes to arguments, and its gradients to finite differences."""

import contextlib
import copy
import linecache
import traceback
from typing import NamedTuple

import numpy as np

import tracejit
from tests.random_programs.rounding import Rounding, Undetermined, leeway, marked, parts, strict_numpy
from tests.support import in_numpy, interpreting, strict

ENGINES = "interpreter", "cpu", "cuda"
# A few rounded runs show that nearly every right result is right. A result is called wrong only after many.
FEW_RUNS, MANY_RUNS = 3, 100
STEP, SLOPE_TOLERANCE = 2.0**-18, 1e-6
CALLS = 2  # the second has other values, so it may take other branches


class Fault(NamedTuple):
    kind: str  # "mismatch", "wrong gradient", or the name of an exception
    message: str
    place: str = ""  # where the exception was raised


def load(source):
    """Errors can quote its lines."""
    name, namespace = f"<program {hash(source) % 10**8}>", {"__name__": "random_program"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace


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
    """What one call may give. Raises Undetermined if that is not defined well enough, or if NumPy raises."""

    def __init__(self, source, seed):
        self.seed, self.rounded = seed, []
        try:
            with strict_numpy():
                self.module, self.code = load(source), marked(source)
                self.values = self._run(self.module["program"])
                self.widen(FEW_RUNS)
                self.slopes = list(self._slopes()) if self.module["DIFFERENTIATED"] else []
        except Exception as error:
            raise Undetermined(f"{type(error).__name__}: {error}") from error

    def arguments(self):
        return self.module["arguments"](self.seed)

    def _run(self, program):
        arguments = self.arguments()
        return _named(program(*arguments), arguments)

    def widen(self, runs):
        with strict_numpy():
            while len(self.rounded) < runs:
                exec(self.code, namespace := {"rounding": Rounding(len(self.rounded))})
                self.rounded.append(self._run(namespace["program"]))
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
        if self._difference(actual):
            self.widen(MANY_RUNS)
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


def expectations(source):
    """One for each call that is determined, which the first must be."""
    found = [Expectation(source, 0)]
    for seed in range(1, CALLS):
        with contextlib.suppress(Undetermined):
            found.append(Expectation(source, seed))
    return found


def _with_gradients(expectation):
    """A function that gives the gradients, if there are any to check, and the results."""
    program, positions = expectation.module["program"], tuple(position for position, *_ in expectation.slopes)

    def loss_and_results(*arguments):
        results = program(*arguments)
        return loss(results), results

    return tracejit.grad(loss_and_results, positions, has_aux=True) if positions else lambda *args: ((), program(*args))


def find_fault(expected, engine):
    """`expected` is a program's `expectations`. Raises Undetermined if they turn out not to decide."""
    compiled = strict(_with_gradients(expected[0]), "cuda" if engine == "cuda" else "cpu")
    outcomes = []
    for expectation in expected:
        arguments = expectation.arguments()
        try:
            with interpreting() if engine == "interpreter" else contextlib.nullcontext():
                gradients, results = in_numpy(compiled, *arguments)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = frame.name if frame.filename.startswith("<") else f"{frame.filename}:{frame.lineno}"
            return Fault(type(error).__name__, f"call {expectation.seed}: {error} ({place})", place)
        outcomes.append((gradients, _named(results, arguments)))
    # Only now, so that a result which a later call overwrote is seen.
    for expectation, (gradients, values) in zip(expected, outcomes):
        if message := expectation.mismatch(values):
            return Fault("mismatch", f"call {expectation.seed}: {message}")
        if message := expectation.wrong_gradient(gradients):
            return Fault("wrong gradient", f"call {expectation.seed}: {message}")
    return None


def runnable(source, engine):
    """The program as a script that prints NumPy's results and then ours."""
    device = "cuda" if engine == "cuda" else "cpu"
    return f"""{source}

if __name__ == "__main__":
    # `python -m tests.random_programs --file FILE` repeats the whole check, with any gradients.
    import tracejit

    for function in program, tracejit.compile(program, strict=True, device="{device}", precision="highest"):
        for seed in range({CALLS}):
            inputs = arguments(seed)
            print(function(*inputs), inputs)
"""
