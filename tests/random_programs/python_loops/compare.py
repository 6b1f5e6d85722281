"""Holds an engine to plain Python's results, types, writes and errors, and its derivatives to finite differences."""

import contextlib
import copy
import itertools
import re
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import numpy as np

import tracejit
from tests.random_programs.compare import Fault, load
from tests.random_programs.python_loops.generate import write
from tests.random_programs.rounding import Undetermined
from tests.support import in_numpy, interpreting, spreading
from tracejit.jit import building

# The most lines that plain Python may run in a call, for that call to be made on each engine.
MOST_LINES = {"cpu": 150_000, "interpreter": 3_000, "cuda": 1_500}
LONGEST = 48  # lines of a function
EXAMPLES, NUDGED_RUNS, STEP = 3, 12, 2.0**-22
ERRORS = IndexError, ValueError, ZeroDivisionError, OverflowError, UnboundLocalError


def _is_float(x):
    return isinstance(x, float) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "f")


def _differentiated(arguments):
    return [position for position, x in enumerate(arguments) if isinstance(x, np.ndarray) and _is_float(x)]


def _direction(position, shape):
    return np.random.default_rng(position).standard_normal(shape)


def _loss(values):
    total = np.float64(0)
    for number, x in enumerate(values):
        total = total + np.sum(np.cos(number + np.arange(np.size(x))).reshape(np.shape(x)) * x)
    return total


def _named(results, arguments):
    """The results, or else the exception's type and line, and what the arguments hold."""
    if isinstance(results, Exception):
        frames = [each for each in traceback.extract_tb(results.__traceback__) if each.filename.startswith("<program")]
        line = re.search(r"<program \d+>:(\d+)", "\n".join([str(results), *getattr(results, "__notes__", ())]))
        named = {"the error": f"{type(results).__name__} at line {frames[-1].lineno if frames else line and line[1]}"}
    else:
        named = {f"result {position}": x for position, x in enumerate(results)}
    for position, x in enumerate(arguments):
        x = copy.deepcopy(x).random() if isinstance(x, np.random.Generator) else x
        parts = vars(x) if hasattr(x, "push") else {"": x}
        named |= {f"argument {position} {name}".strip(): part for name, part in parts.items()}
    return named


@contextlib.contextmanager
def _counting(counts):
    """Count the program's lines as they run, and end it if they are too many."""

    def on_line(*_):
        counts["lines"] += 1
        if counts["lines"] > MOST_LINES["cpu"]:
            raise Undetermined("it runs too long")
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith("<program") else None)
    try:
        yield
    finally:
        sys.settrace(before)


def _stacked(examples):
    """The arguments of a mapped call. Every array is mapped."""
    return [np.stack(each) if isinstance(each[0], np.ndarray) else each[0] for each in zip(*examples)]


class Expectation:
    """What plain Python gives for one call. Raises Undetermined if that takes too long, or is of no use."""

    def __init__(self, source, module, call):
        self.source, self.module, self.call, self.transform = source, module, call, module["TRANSFORM"]
        self.precision = 1e-6 if "float32" in source else 1e-14
        with _counting(counts := Counter()):
            self.values = self._run(self.arguments())
        self.lines, self.raises = counts["lines"], "the error" in self.values
        self.slopes = [] if self.raises or self.transform not in ("grad", "jvp") else list(self._slopes())

    def __str__(self):
        return f"call {self.call}, at {self.module['SIZES'][self.call]}"

    def arguments(self):
        make = self.module["arguments"]
        return _stacked(make(self.call, n) for n in range(EXAMPLES)) if self.transform == "vmap" else make(self.call)

    def _run(self, arguments):
        program = self.module["program"]
        try:
            if self.transform != "vmap":
                return _named(in_numpy(program, *arguments), arguments)
            examples = [[x[n] if isinstance(x, np.ndarray) else x for x in arguments] for n in range(EXAMPLES)]
            results = [in_numpy(program, *example) for example in examples]
        except ERRORS as error:
            if self.transform == "vmap":  # whose examples have no order
                raise Undetermined("an example raises") from error
            return _named(error, arguments)
        if any(len({*map(np.shape, each)}) > 1 or np.array(each).dtype == object for each in zip(*results)):
            raise Undetermined("the examples' results cannot be stacked")
        return _named([np.array(each) for each in zip(*results)], arguments)

    def _slopes(self):
        """For each array of floats: the slope along its direction, and that slope's own error."""
        if any(type(x) is int and abs(x) > 2**40 for x in self.values.values()):
            raise Undetermined("a large integer swamps the loss")
        size = sum(np.abs(x).sum() for x in self.values.values())
        for position in _differentiated(self.arguments()):
            left, middle, right = (self._moved(position, distance) for distance in (-STEP, 0, STEP))
            slope, error = (right - left) / (2 * STEP), (abs(left - 2 * middle + right) + 1e-15 * size) / STEP
            if not error <= 1e-4 * (1 + abs(slope)) < np.inf:
                raise Undetermined("the loss is not smooth here")
            yield slope, error

    def _moved(self, position, distance):
        arguments = self.arguments()
        arguments[position][...] += distance * _direction(position, arguments[position].shape)
        try:
            return float(in_numpy(_scored(self.module["program"]), *arguments)[0])
        except ERRORS as error:
            raise Undetermined("the loss is not smooth here") from error

    def _nudged(self, run):
        """The values for data that is a few roundings away. Equal numbers stay equal."""
        arguments = self.arguments()
        for position in _differentiated(arguments):
            x = arguments[position]
            x *= 1 + self.precision * in_numpy(lambda: np.nan_to_num(np.sin(1e4 * (run + 1) * x)))  # noqa: B023
        return self._run(arguments)

    def mismatch(self, actual):
        """The first difference, in words, or None. Raises Undetermined if rounding alone could make one like it."""
        if found := self._difference(actual, 1):
            for run in range(NUDGED_RUNS):
                if self._difference(self._nudged(run), 0.5, only=found[0]):
                    raise Undetermined("the result depends on rounding")
        return found and found[1]

    def _difference(self, actual, share, only=None):
        """The name of a value that differs by more than a share of the tolerance, and the difference in words."""
        if actual.keys() != self.values.keys():
            return "", f"it gives {actual.get('the error', 'results')}, and Python {self.values.get('the error')}"
        for name, want in self.values.items():
            if only not in (None, name):
                continue
            got = actual[name]
            kinds = [(type(x).__name__, str(getattr(x, "dtype", "")), np.shape(x)) for x in (got, want)]
            if kinds[0] != kinds[1]:
                return name, f"{name} is {kinds[0]}, and Python's is {kinds[1]}"
            tolerance = 64 * share * self.precision
            right = in_numpy(np.isclose, got, want, tolerance, tolerance, True) if _is_float(want) else got == want
            if not np.all(right):
                at = np.unravel_index(np.argmin(right), np.shape(right))
                ours, theirs = (np.asarray(x)[at] for x in (got, want))
                return name, f"{name} at {list(map(int, at))} is {ours!r}, and Python's is {theirs!r}"
        return None

    def wrong_slope(self, slopes):
        pairs = self.slopes if self.transform == "grad" or not self.slopes else [np.sum(self.slopes, 0)]
        for number, ((want, error), got) in enumerate(zip(pairs, slopes, strict=True)):
            if not abs(got - want) <= 4 * error + 1e-6 * (1 + abs(want)):
                return f"slope {number} is {got!r}, and differences give {want!r}"
        return None


def expectations(source):
    """One for each call that is determined. Raises Undetermined unless Python answers one."""
    module, found = load(source), []
    for call in range(len(module["SIZES"])):
        with contextlib.suppress(Undetermined):
            found.append(Expectation(source, module, call))
    if not found:
        raise Undetermined("no call decides")
    return found


def generate(seed):
    """Return the text of a seed's program, and its expectations. Most of its calls have an answer."""
    for attempt in itertools.count():
        with contextlib.suppress(Undetermined):
            if (source := write(seed, attempt)).partition("def program")[2].count("\n") > LONGEST:
                continue
            expected = expectations(source)
            if sum(not each.raises for each in expected) >= 3:
                return source, expected


def _scored(program):
    def loss_and_results(*arguments):
        results = program(*arguments)
        return _loss([*results, *[arguments[position] for position in _differentiated(arguments)]]), results

    return loss_and_results


def _transformed(expectation):
    """A function that gives the derivatives, if there are any to check, and the results."""
    program, sample = load(expectation.source)["program"], expectation.arguments()
    positions, scored = _differentiated(sample), _scored(program)
    mapped = tracejit.vmap(program, tuple(0 if isinstance(x, np.ndarray) else None for x in sample))

    def forward(tangents, *arguments):
        def of_floats(*floats):
            given = dict(zip(positions, floats))
            return scored(*[given.get(position, x) for position, x in enumerate(arguments)])

        (_, results), (slope, _) = tracejit.jvp(of_floats, tuple(arguments[n] for n in positions), tangents)
        return (slope,), results

    return {
        None: lambda _, *arguments: ((), program(*arguments)),
        "grad": lambda _, *arguments: tracejit.grad(scored, tuple(positions), has_aux=True)(*arguments),
        "jvp": forward,
        "vmap": lambda _, *arguments: ((), mapped(*arguments)),
    }[expectation.transform]


def _outcome(compiled, expectation):
    """The slopes, the named values and the exception of one call."""
    arguments, transform = expectation.arguments(), expectation.transform
    directions = tuple(_direction(n, arguments[n].shape) for n in _differentiated(arguments))
    try:
        slopes, results = in_numpy(compiled, directions if transform == "jvp" else (), *arguments)
    except Exception as error:
        return (), _named(error, arguments), error
    return [*map(np.vdot, slopes, directions)] if transform == "grad" else slopes, _named(results, arguments), None


def _fault(expectation, slopes, values, error):
    message = expectation.mismatch(values)
    if message and error is not None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = frame.name if frame.filename.startswith("<") else f"{frame.filename}:{frame.lineno}"
        return Fault(type(error).__name__, f"{expectation}: {message}: {error} ({place})", place)
    if message:
        return Fault("mismatch", f"{expectation}: {message}")
    message = expectation.wrong_slope(slopes)
    return message and Fault("wrong gradient", f"{expectation}: {message}")


def _gist(reason):
    return re.sub(r"\d+", "N", re.sub(r"^(.*<program \d+>:\d+( in \w+)?[:,] )", "", reason.partition("\n")[0]))[:150]


def find_fault(expected, engine, counts=None):
    """Make a program's calls, given its `expectations`. `counts` is a dict for what became of its loops and calls.

    A call that `strict=True` refuses is counted, and made again without that.
    """
    expected = [each for each in expected if each.lines <= MOST_LINES[engine]]
    if not expected:
        return None
    function, device = _transformed(expected[0]), "cuda" if engine == "cuda" else "cpu"
    strict, lenient = (tracejit.compile(function, strict=is_strict, device=device) for is_strict in (True, False))
    tally, reasons, recordings, trace, fault = Counter(), set(), [], building.trace, None
    with (
        mock.patch.object(building, "trace", lambda *args: recordings.append(trace(*args)) or recordings[-1]),
        interpreting() if engine == "interpreter" else contextlib.nullcontext(),
        # The loops are too short for threads and vectors, so half the programs get those regardless.
        spreading() if np.sum(expected[0].module["SIZES"]) % 2 else contextlib.nullcontext(),
        warnings.catch_warnings(action="ignore"),
    ):
        for expectation in expected:
            if reasons and expectation.lines > MOST_LINES["interpreter"]:  # unrolled, it might take minutes
                continue
            outcome = _outcome(strict, expectation)
            if is_refused := isinstance(outcome[2], tracejit.TraceError):
                reasons.add("refused: " + _gist(str(outcome[2])))
                outcome = _outcome(lenient, expectation)
            tally.update({"calls": 1, "calls refused": is_refused, "calls that raise": expectation.raises})
            try:
                fault = None if isinstance(outcome[2], tracejit.TraceError) else _fault(expectation, *outcome)
            except Undetermined:
                tally["calls undetermined"] += 1
            if fault:
                break
            if not expectation.raises:
                unrolled = [pair for each in recordings for pair in each.unrolled.items()]
                reasons |= {"unrolled: " + _gist(why) for loop, why in unrolled if loop.file.startswith("<program")}
                tally["rolled"] |= any(each.rolled for each in recordings)
            recordings.clear()
    if counts is not None:
        is_rolled = tally.pop("rolled", 0)
        counts.update(tally, traces=strict.cache_info().misses, reasons=sorted(reasons))
        counts["with a rolled loop"] = is_rolled
        counts["with no loop given up and no call refused"] = int(is_rolled and not reasons)
        counts[f"rolled under {expected[0].transform or 'no transform'}"] = is_rolled
    return fault or None
