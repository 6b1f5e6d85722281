"""Dependence analysis: whether one iteration of a loop may touch an element that another stores."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from tracejit.ir.expressions import Apply, Buffer, Expression, Literal, Load, Position, accesses, walk
from tracejit.ir.graph import INT64
from tracejit.ir.index import Index, Lookup, Variable
from tracejit.ir.routines import (
    Assign,
    For,
    If,
    Locate,
    Register,
    SwapBuffers,
    While,
    assignments,
    bodies_of,
    expressions_of,
    instructions,
    operands_of,
    registers_in,
    stored_buffers,
    targets_of,
)
from tracejit.ir.sizes import assume_at_most, lowest, same

_MOST_PAIRS = 1 << 12
_DEEPEST = 16  # definitions that a subscript is followed through


class _LinearForm(NamedTuple):
    """The integer `sum(factor * term) + rest`, where the rest is anything from `low` to `high`.

    A term is a counter, or an expression that stays the same throughout the loop.
    """

    terms: dict[Variable | Expression, int]
    low: int = 0
    high: int = 0

    def plus(self, other: _LinearForm, factor: int = 1) -> _LinearForm:
        terms = self.terms | {term: self.terms.get(term, 0) + x * factor for term, x in other.terms.items()}
        low, high = (other.low, other.high) if lowest(factor) >= 0 or factor >= 0 else (other.high, other.low)
        return _LinearForm(
            {t: x for t, x in terms.items() if not same(x, 0)}, self.low + low * factor, self.high + high * factor
        )

    def bounded(self, counters: Container[Variable | Expression]) -> _LinearForm:
        """Return it with some counters taken into the rest."""
        result = _LinearForm({t: x for t, x in self.terms.items() if t not in counters}, self.low, self.high)
        for term, factor in self.terms.items():
            if isinstance(term, Variable) and term in counters:
                result = result.plus(_LinearForm({}, 0, term.extent - 1), factor)
        return result


def has_independent_memory(loop: For, private: Container[Buffer]) -> bool:
    """Return whether no iteration reads or stores an element that another stores, outside the `private` arrays."""
    inside = list(instructions(loop.body))
    if any(buffer not in private for each in inside if isinstance(each, SwapBuffers) for buffer in each):
        return False
    stores = {x: None for each in inside for x in targets_of(each) if isinstance(x, Load) and x.buffer not in private}
    groups: dict[Buffer, list[Load]] = defaultdict(list)
    for expression in expressions_of(loop.body):
        if isinstance(expression, Load):
            groups[expression.buffer].append(expression)
    pairs, subscripts = [(store, other) for store in stores for other in groups[store.buffer]], _Subscripts(loop)
    return len(pairs) <= _MOST_PAIRS and all(
        any(map(subscripts.never_meet, store.coordinates, other.coordinates)) for store, other in pairs
    )


def tallies_of(loop: For, private: Container[Buffer]) -> list[Buffer]:
    """Return the arrays of integers that a loop only adds to, as a histogram's. Any order gives the same sums."""
    inside, updates = list(instructions(loop.body)), Counter[Buffer]()
    uses = Counter(x for each in inside for operand in operands_of(each) for x in registers_in([operand]))
    assigned = assignments(loop.body)
    for body in loop.body, *[body for each in inside for body in bodies_of(each)]:
        loaded: dict[Expression, Load] = {}  # since the last store or nested body
        for first, second in pairwise(body):
            match first, second:
                case Assign(Register() as old, Load() as place), _ if uses[old] == assigned[old] == 1:
                    if all(assigned[register] <= 1 for register in registers_in([place])):
                        loaded[old] = place
                case Assign(Register() as new, Apply("add", _, terms)), Assign(Load() as place, value):
                    is_alone = value is new and uses[new] == assigned[new] == 1
                    updates[place.buffer] += is_alone and [*map(loaded.get, terms)].count(place) == 1
                case (Assign(Load()) | If() | For() | While() | SwapBuffers(), _):
                    loaded.clear()
    touches = Counter(x.buffer for each in inside for x in accesses([*operands_of(each), *targets_of(each)]))
    return [
        x for x, count in updates.items() if 2 * count == touches[x] and x.type.dtype.kind in "iu" and x not in private
    ]


class _Subscripts:
    """The subscripts of one loop, as linear forms."""

    def __init__(self, loop: For) -> None:
        self._counter, self._assigned, self._written = loop.variable, assignments(loop.body), stored_buffers(loop.body)
        inside = list(instructions(loop.body))
        self._inner = {each.variable for each in inside if isinstance(each, For)}
        self._definitions: dict[Expression, Assign | Locate] = {
            x.target: x
            for x in inside
            if isinstance(x, Assign | Locate) and isinstance(x.target, Register) and self._assigned[x.target] == 1
        }

    def never_meet(self, first: Index, second: Index) -> bool:
        """Return whether two subscripts differ whenever they belong to different iterations."""
        if (wrapped := self._wrapped(first)) is not None and first == second:
            return wrapped
        a, b, counter = (
            self._of_index(first).bounded(self._inner),
            self._of_index(second).bounded(self._inner),
            {self._counter},
        )
        step = a.terms.get(self._counter, 0)
        is_in_step = not same(step, 0) and same(step, b.terms.get(self._counter, 0))
        gap = a.plus(b, -1) if is_in_step else a.bounded(counter).plus(b.bounded(counter), -1)
        if (gap := gap.bounded({term for term in gap.terms if isinstance(term, Variable)})).terms:
            return False
        if is_in_step:
            step = step if lowest(step) >= 0 else -step
            return assume_at_most(1 - step, gap.low) and assume_at_most(gap.high, step - 1)
        return assume_at_most(1, gap.low) or assume_at_most(gap.high, -1)

    def _wrapped(self, index: Index) -> bool | None:
        """Return True for a subscript that may count from the end, but does not go far enough to come round again."""
        found = self._definitions.get(index.atom.value) if isinstance(index.atom, Lookup) else None
        if not isinstance(found, Locate) or (form := self._of(found.subscript, _DEEPEST)) is None:
            return None
        extent, step = self._of(found.extent, _DEEPEST), form.terms.get(self._counter, 0)
        if (
            extent is None
            or extent.terms
            or not (same(step, 1) or same(step, -1))
            or not self._inner.isdisjoint(form.terms)
        ):
            return None
        is_exact = same(form.low, form.high) and same(extent.low, extent.high)
        return (is_exact and assume_at_most(self._counter.extent, extent.low)) or None

    def _of_index(self, index: Index, depth: int = _DEEPEST) -> _LinearForm:
        total = _LinearForm({}, index.constant, index.constant)
        for atom, factor in index.terms.items():
            alone = Index.of(atom)
            if isinstance(atom, Variable):
                part: _LinearForm | None = _LinearForm({atom: 1})
            else:
                part = self._of(atom.value, depth - 1) if isinstance(atom, Lookup) else self._invariant(Position(alone))
            total = total.plus(part or _LinearForm({}, alone.low, alone.high), factor)
        return total

    def _of(self, value: Expression, depth: int) -> _LinearForm | None:
        if value.dtype != INT64 or depth <= 0:
            return None
        if isinstance(value, Literal):
            return _LinearForm({}, int(value.number), int(value.number)) if abs(int(value.number)) < 2**40 else None
        if isinstance(value, Position):
            return self._of_index(value.index, depth)
        if isinstance(found := self._definitions.get(value), Assign):
            return self._of(found.value, depth - 1)
        if isinstance(value, Apply) and value.name in ("add", "subtract", "multiply"):
            first, second = (self._of(operand, depth - 1) for operand in value.operands)
            if first and second and value.name != "multiply":
                return first.plus(second, 1 if value.name == "add" else -1)
            for form, factor in ((first, second), (second, first)) if first and second else ():
                if not factor.terms and same(factor.low, factor.high):
                    return _LinearForm({}).plus(form, factor.low)
        return self._invariant(value)

    def _invariant(self, value: Expression) -> _LinearForm | None:
        varies = self._counter in value.variables or not self._inner.isdisjoint(value.variables)
        changes = any(x in self._assigned or (isinstance(x, Load) and x.buffer in self._written) for x in walk([value]))
        return None if varies or changes else _LinearForm({value: 1})
