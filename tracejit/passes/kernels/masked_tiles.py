"""Finds the tiles of a chain that a mask of indices rules out, and those that it leaves whole.

A masked term is seldom zero by its form alone: exp(-inf - m) * v is NaN if v is infinite. So interval arithmetic finds
bounds on the operands under which it is exactly zero, a small kernel checks those bounds on each call, and tiles are
skipped only if they hold. Skipping thus never changes a result.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tracejit.errors import Source
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import (
    Access,
    Apply,
    Buffer,
    Expression,
    Literal,
    Load,
    Position,
    Rewriter,
    Role,
    Within,
    accesses,
    cast,
    literal,
    replaced,
    select,
    size_value,
    unwidened,
    walk,
    widened,
    within,
)
from tracejit.ir.graph import BOOL, ArrayType
from tracejit.ir.index import ZERO, Index, Lookup, Variable, round_up, volume
from tracejit.ir.loops import CHAIN_ROWS, Chain, Kernel, Statement, single
from tracejit.ir.ops import identity
from tracejit.ir.sizes import maximum, symbols_of
from tracejit.ir.target import Target
from tracejit.passes.kernels.chain_limits import chain_limits
from tracejit.passes.kernels.intervals import EITHER, ZEROS, Interval, Intervals, intervals

_INT32 = np.dtype(np.int32)
_MOST_TESTS, _LARGEST_INDEX = 4, 1 << 28
_MOST_TILES = 256  # along each axis, for the analysis
_BOUNDS = (2.0**30, 2.0**15, 2.0**10, 2.0**4)  # on the operands, of which the loosest that is enough is checked

# What a test of indices gives throughout a tile: never, sometimes or always.
_TRUTHS = (ZEROS, EITHER, Interval(1, 1))


def skip_masked_tiles(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Give each chain its `usual` tests and `live` columns, after any kernels that check its operands."""
    least, checks, result = chain_limits(target).worth_skipping, _RangeChecks(), list[Kernel]()
    for kernel in kernels:
        if kernel.chain:
            kernel = _analysed(kernel, least, checks)
            result += checks.take_new()
        result.append(kernel)
        checks.forget(kernel.writes)
    return result


class _RangeChecks:
    """The kernels that find whether an operand ever exceeds a bound or is NaN. Chains share them where they can."""

    def __init__(self) -> None:
        self._loops: dict[tuple[int, int], Variable] = {}  # by their place in an operand, and their extent
        self._flags: dict[Expression, tuple[float, Load]] = {}
        self._readers: dict[Buffer, list[Expression]] = defaultdict(list)
        self._new: list[Kernel] = []

    def flag(self, leaf: Expression, bound: float, sources: tuple[Source, ...]) -> Load:
        """Return the element that says so, or says so of a tighter bound."""
        loops = dict.fromkeys(v for x in walk([leaf]) for index in x.indices for v in _in_order(index))
        own = {v: self._loops.setdefault((place, v.extent), Variable(v.extent)) for place, v in enumerate(loops)}
        leaf = Rewriter({variable: Index.of(copy) for variable, copy in own.items()})(widened(leaf))
        if leaf not in self._flags or self._flags[leaf][0] > bound:
            is_tame = Apply("less_equal", BOOL, (Apply("absolute", leaf.dtype, (leaf,)), literal(bound, leaf.dtype)))
            is_wild, flag = Apply("invert", BOOL, (is_tame,)), Load(Buffer(ArrayType((), BOOL), strides=()), ())
            sources = tuple(source._replace(operation="check range") for source in sources[:1])
            self._new.append(single(flag, is_wild, (), inner=own.values(), combine="maximum", sources=sources))
            self._flags[leaf] = bound, flag
            for read in accesses([leaf]):
                self._readers[read.buffer].append(leaf)
        return self._flags[leaf][1]

    def take_new(self) -> list[Kernel]:
        new, self._new = self._new, []
        return new

    def forget(self, writes: Sequence[Access]) -> None:
        for leaf in (leaf for write in writes for leaf in self._readers.pop(write.buffer, ())):
            self._flags.pop(leaf, None)


def _in_order(index: Index) -> Iterator[Variable]:
    """Yield an index's variables, other than those of its lookups, in the order of its terms."""
    for atom in index.terms:
        if not isinstance(atom, Lookup):
            yield from [atom] if isinstance(atom, Variable) else _in_order(atom.numerator)


def _analysed(kernel: Kernel, worth_skipping: int, checks: _RangeChecks) -> Kernel:
    steps = [
        step._replace(statements=tuple(s._replace(value=replaced(s.value, _as_test)) for s in step.statements))
        for step in kernel.steps
    ]
    kernel = replace(kernel, steps=tuple(steps))
    tiles = _MaskedTiles(kernel, worth_skipping, checks)
    if not 0 < len(tiles.tests) <= _MOST_TESTS:
        return kernel
    return tiles.annotated_by_formulas() if tiles.is_symbolic else tiles.annotated()


def _as_index(x: Expression) -> Index | None:
    """Return an integer as an index, if it is an affine function of counters that cannot overflow."""
    if x.dtype.kind not in "iu":
        return None
    match x, [_as_index(operand) for operand in x.operands]:
        case Literal(number=number), _:
            index = Index(int(number))
        case (Position(index=index), _) | (Apply(name="cast"), [Index() as index]):
            pass
        case Apply(name="negative"), [Index() as first]:
            index = first * -1
        case Apply(name="add" | "subtract" as name), [Index() as first, Index() as second]:
            index = first + second if name == "add" else first - second
        case Apply(name="multiply"), [Index() as first, Index() as second] if not (first.terms and second.terms):
            index = first * second.constant if first.terms else second * first.constant
        case _:
            return None
    limits = np.iinfo(x.dtype)
    return index if limits.min <= index.low and index.high <= limits.max and index.magnitude < _LARGEST_INDEX else None


def _as_test(x: Expression) -> Expression:
    """Return a comparison of counters as a test of an index, which needs no 64-bit arithmetic."""
    if not isinstance(x, Apply) or x.name not in ("less", "less_equal") or (high := _as_index(x.operands[1])) is None:
        return x
    left, high = x.operands[0], high - int(x.name == "less")
    if (low := _as_index(left)) is not None:
        return within(high - low, maximum((high - low).high, 0) + 1)
    if isinstance(left, Apply) and left.name == "absolute" and not high.terms and high.constant >= 0:
        distance = _as_index(left.operands[0])
        if distance is not None and -distance.low <= np.iinfo(left.dtype).max:
            return within(distance + high, 2 * high.constant + 1)
    return x


class _MaskedTiles:
    """The analysis of one chain."""

    def __init__(self, kernel: Kernel, worth_skipping: int, checks: _RangeChecks) -> None:
        assert kernel.chain is not None
        self._kernel, self._chain, self._worth_skipping = kernel, kernel.chain, worth_skipping
        self._checks = checks
        self._row, self._column = kernel.chain.row, kernel.inner[-1]
        self._reductions = [statement for statement in kernel.statements if statement.combine]
        self._terms = [statement.value for statement in self._reductions]
        self._maximum = self._reductions[0] if sum(step.inner_loops for step in kernel.steps) > 1 else None
        tests = [x for x in walk(self._terms) if isinstance(x, Within)]
        self.tests = [test for test in tests if test.index.terms.keys() <= {self._row, self._column}]
        self._size = round_up(maximum(self._row.extent, self._column.extent) // _MOST_TILES + 1, CHAIN_ROWS)
        self._elements = volume(v for v in kernel.axes + kernel.inner if v is not kernel.chain.feature)
        numbers = [number for test in self.tests for number in (test.extent, *test.index.numbers())]
        self.is_symbolic = bool(symbols_of([self._row.extent, self._column.extent, *numbers]))

    def _kinds(self, height: int, width: int) -> tuple[np.ndarray, list[Intervals]]:
        """Classify boxes by what the tests give in them. They are `height` apart, and a tile's width apart.

        Return the kind of each box, and the tests' intervals for each kind.
        """
        rows, columns = np.ogrid[: self._row.extent : height, : self._column.extent : self._size]
        kinds = np.zeros((rows.size, columns.size), np.uint8)
        for test in self.tests:
            down, across = (test.index.terms.get(variable, 0) for variable in (self._row, self._column))
            low, high = (
                extreme(down * rows, down * np.minimum(rows + height - 1, self._row.extent - 1))
                + extreme(across * columns, across * np.minimum(columns + width - 1, self._column.extent - 1))
                + test.index.constant
                for extreme in (np.minimum, np.maximum)
            )
            kinds = 3 * kinds + ((high >= 0) & (low < test.extent)) + ((low >= 0) & (high < test.extent))
        shape = (3,) * len(self.tests)
        return kinds, [{test: _TRUTHS[n] for test, n in zip(self.tests, digits)} for digits in np.ndindex(shape)]

    def annotated(self) -> Kernel:
        kinds, truths = self._kinds(self._size, self._size)
        patterns = {frozenset(row) for row in np.unique(self._kinds(1, 1)[0], axis=0).tolist()}
        seen_by_rows = [[truths[kind] for kind in pattern] for pattern in patterns]
        dead, bounds = self._dead_kinds({int(kind): truths[kind] for kind in np.unique(kinds)}, seen_by_rows)
        is_live = ~np.isin(kinds, dead)
        counts = np.bincount(kinds[is_live], minlength=len(truths))
        decided = [kind for kind, tests in enumerate(truths) if EITHER not in tests.values()]
        commonest = truths[max(decided, key=counts.__getitem__)]
        chain = self._with_usual(commonest)

        # Every row keeps a tile, so that one which is wholly masked still meets its own NaN.
        starts, stops = is_live.argmax(1), is_live.shape[1] - is_live[:, ::-1].argmax(1)
        if self._elements * int(is_live.size - (stops - starts).sum()) < self._worth_skipping * is_live.size:
            return replace(self._kernel, chain=chain)
        ends = np.minimum(np.stack([starts, stops], 1) * self._size, self._column.extent).astype(_INT32)
        table = Buffer(ArrayType(ends.shape, _INT32), Role.CONSTANT, (2, 1), ends)
        live: list[Expression] = [Load(table, (Index.of(self._row) // self._size, Index(side))) for side in (0, 1)]
        return self._skipping(chain, live, bounds)

    def annotated_by_formulas(self) -> Kernel:
        """Do as `annotated` does, where sizes are symbolic.

        It looks for a truth of each test such that a tile is dead where any has the other. The columns at which all
        have theirs lie between affine functions of the row.
        """

        def analysis(kept: Intervals) -> tuple[Intervals, list[int], dict[Expression, float]]:
            others = [{test: _TRUTHS[2] if truth == ZEROS else ZEROS} for test, truth in kept.items()]
            kinds = {number: dict.fromkeys(self.tests, EITHER) | other for number, other in enumerate(others)}
            return kept, *self._dead_kinds(kinds, [[kept]])

        truths = itertools.product(_TRUTHS[::-2], repeat=len(self.tests))
        choices: list[Intervals] = [dict(zip(self.tests, each)) for each in truths]
        kept, dead, bounds = max(map(analysis, choices), key=lambda found: len(found[1]))
        chain, spans = self._with_usual(kept), [self._span(test, kept[test]) for test in self.tests]
        lows, highs = ([span[side] for span in spans if span] for side in (0, 1))
        if not dead or len(lows) < len(spans) or self._elements < 2 * self._worth_skipping:
            return replace(self._kernel, chain=chain)
        # The floors took every row to have such a column. If the first and the last have, so have all between.
        pairs = itertools.product([ZERO, *lows], [Index(self._column.extent - 1), *highs])
        if not all((high - low).low >= 0 for low, high in pairs):
            return replace(self._kernel, chain=chain)

        def outermost(end: Index, sign: int) -> Expression:
            """Return the least or the greatest of an end among the rows that share their live columns."""
            is_last = end.terms.get(self._row, 0) * sign > 0
            row = Index.of(self._row) // CHAIN_ROWS * CHAIN_ROWS + (CHAIN_ROWS - 1) * is_last
            return cast(Position(end.substitute({self._row: row})), _INT32)

        start, stop = size_value(0, _INT32), size_value(self._column.extent, _INT32)
        for number in dead:
            start = Apply("maximum", _INT32, (start, outermost(lows[number], -1)))
            stop = Apply("minimum", _INT32, (stop, outermost(highs[number] + 1, 1)))
        return self._skipping(chain, [start, stop], bounds)

    def _span(self, test: Within, truth: Interval | None) -> tuple[Index, Index] | None:
        """Return the first and the last column of a row at which a test has this truth, if they are one run."""
        step = test.index.terms.get(self._column, 0)
        if step not in (-1, 1) or (truth == ZEROS and test.index.high >= test.extent):
            return None
        rest = test.index - Index.of(self._column) * step
        least, most = (test.index.low, -1) if truth == ZEROS else (0, test.extent - 1)
        return (rest * -1 + least, rest * -1 + most) if step > 0 else (rest - most, rest - least)

    def _with_usual(self, truths: Intervals) -> Chain:
        usual = [test if truth != ZEROS else Apply("invert", BOOL, (test,)) for test, truth in truths.items()]
        return replace(self._chain, usual=tuple(usual))

    def _skipping(self, chain: Chain, live: list[Expression], bounds: Mapping[Expression, float]) -> Kernel:
        """Return the chain that keeps to its `live` columns if the bounds hold."""
        flags: list[Expression] = [self._checks.flag(*each, self._kernel.sources) for each in bounds.items()]
        if flags:
            is_wild = reduce(lambda a, b: Apply("bitwise_or", BOOL, (a, b)), flags)
            live = [
                select(is_wild, size_value(whole, _INT32), end) for whole, end in zip((0, self._column.extent), live)
            ]
        return replace(self._kernel, chain=replace(chain, live=tuple(live)))

    def _leaves(self) -> Iterator[Expression]:
        """Yield the largest floats that come from memory and vary along only one axis of the tile."""
        results, pending, seen = {access.buffer for access in self._kernel.writes}, self._terms[::-1], set()
        while pending:
            if (x := pending.pop()) in seen:
                continue
            seen.add(x)
            read = {access.buffer for access in accesses([x])}
            is_two_sided = self._row in x.variables and not x.variables.isdisjoint(self._kernel.inner)
            if is_two_sided or not read.isdisjoint(results):
                pending += x.operands
            elif read and is_float(x.dtype):
                yield x

    def _dead_kinds(
        self, kinds: Mapping[int, Intervals], seen_by_rows: Sequence[Sequence[Intervals]]
    ) -> tuple[list[int], dict[Expression, float]]:
        """Return the kinds of tile that change no result, and the bounds on leaves under which that is so.

        Each row has, among its elements, all the truths of one list of `seen_by_rows`.
        """

        def dead(bounds: Mapping[Expression, float]) -> list[int]:
            given = {leaf: Interval(-most, most) for leaf, most in bounds.items()}
            floors = {s: _floor(s, given, seen_by_rows) for s in self._reductions if s.combine == "maximum"}
            if running := self._maximum:
                # A sweep shifts by a finite number while its maximum is -inf. If that is NaN, so are all its results.
                given[running.target] = Interval(max(floors[running], -_largest(running.value)), math.inf)
            found = {kind: intervals(self._terms, {**given, **tests}) for kind, tests in kinds.items()}
            return [kind for kind in kinds if all(_is_neutral(s, found[kind], floors) for s in self._reductions)]

        leaves = list(self._leaves())
        bounds = max(({leaf: bound for leaf in leaves} for bound in _BOUNDS), key=lambda each: len(dead(each)))
        found = dead(bounds)
        for leaf in leaves:
            if dead(fewer := {other: bound for other, bound in bounds.items() if other is not leaf}) == found:
                bounds = fewer
        return found, bounds


def _is_neutral(reduction: Statement, found: Intervals, floors: Mapping[Statement, float]) -> bool:
    """Return whether a term that lies in the interval `found` for it leaves the result as it is."""
    assert reduction.combine is not None
    interval, neutral = found[reduction.value], float(identity(reduction.combine, reduction.value.dtype))
    return interval is not None and (interval == (neutral, neutral) or interval.high < floors.get(reduction, -math.inf))


def _largest(x: Expression) -> float:
    """Return the largest finite number that a float can be."""
    dtype = unwidened(x).dtype
    return float(np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)))


def _floor(largest: Statement, given: Intervals, seen_by_rows: Sequence[Sequence[Intervals]]) -> float:
    """Return a number that every row's maximum is at least, from what the tests give at some of its elements."""

    def least(tests: Intervals) -> float:
        interval = intervals([largest.value], {**given, **tests})[largest.value]
        return interval.low if interval else -math.inf

    return min(max(map(least, seen)) for seen in seen_by_rows)
