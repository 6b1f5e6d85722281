"""Recognises the registers of a loop whose last values can be put together, bit for bit, from those of its parts.

The body is run on symbols, which gives each register's next value as a formula in the present ones. That is expanded
into a decision diagram, so the way in which the user wrote the branches makes no difference.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Expression,
    Literal,
    Load,
    Rewriter,
    accesses,
    replaced,
    walk,
)
from tracejit.ir.graph import BOOL
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Register,
    While,
    assignments,
    instructions,
    operands_of,
    registers_in,
    stored_buffers,
)
from tracejit.passes.routines.simplify import folded

_MOST_CASES = 256
_MOST_NODES = 512  # of one formula
_CONNECTIVES = "invert", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "not_equal", "where"


class RunningBest(NamedTuple):
    """A running maximum or minimum, and the registers that are set whenever it improves, such as its position."""

    key: Register
    is_maximum: bool
    members: tuple[Register, ...]  # the key is one
    constants: dict[Register, Expression]  # the members that are always set to the same number

    def improves(self, candidate: Expression, best: Expression) -> Expression:
        return Apply("less", BOOL, (best, candidate) if self.is_maximum else (candidate, best))


class Reductions(NamedTuple):
    """All that a loop carries."""

    sums: dict[Register, int]  # each with the most terms that an iteration adds, where 2 stands for any more
    latches: dict[Register, Literal]  # each with the one value that it may be given
    selections: tuple[RunningBest, ...]
    tallies: tuple[Buffer, ...] = ()  # arrays of integers that it only adds to

    @property
    def registers(self) -> list[Register]:
        return [*self.sums, *self.latches, *[member for each in self.selections for member in each.members]]

    @property
    def float_terms(self) -> int:
        """The most terms that an iteration adds to a sum whose order matters."""
        return max([terms for register, terms in self.sums.items() if register.dtype.kind not in "iu"], default=0)

    def renamed(self, names: Mapping[Register, Register]) -> Reductions:
        def keys(table: dict[Register, Any]) -> dict[Register, Any]:
            return {names[register]: entry for register, entry in table.items()}

        selections = [
            RunningBest(names[key], is_maximum, tuple(names[member] for member in members), keys(constants))
            for key, is_maximum, members, constants in self.selections
        ]
        return Reductions(keys(self.sums), keys(self.latches), tuple(selections))


class _NoReduction(Exception):
    """The loop does more with what it carries than reduce it."""


def reductions_of(loop: For, carried: Collection[Register]) -> Reductions | None:
    """Return the reductions that the carried registers are, or None if any of them is something else."""
    try:
        return _SymbolicIteration(carried, itertools.count(-1, -1)).summary(loop) if carried else Reductions({}, {}, ())
    except _NoReduction:
        return None


def _where(condition: Expression, chosen: Expression, otherwise: Expression) -> Expression:
    return folded(Apply("where", chosen.dtype, (condition, chosen, otherwise)))


class _SymbolicIteration:
    """One iteration, on symbols. A value is *tainted* if it depends on a carried register."""

    def __init__(self, carried: Collection[Register], numbers: Iterator[int]) -> None:
        self._carried, self._numbers, self._cases = carried, numbers, 0
        self._names: dict[Expression, Register] = {}
        self._written: set[Buffer] = set()
        self.last: dict[Any, Expression] = {}  # the registers' values at the end
        self._order: dict[Expression, int] = {}  # of the conditions, as they were met

    def _unknown(self, dtype: np.dtype) -> Register:
        return Register(next(self._numbers), dtype)

    def _name(self, value: Expression) -> Register:
        """Return a symbol for an untainted value. It has the same one each time, unless it reads what may change."""
        if any(access.buffer in self._written for access in accesses([value])):
            return self._unknown(value.dtype)
        return self._names.setdefault(value, self._unknown(value.dtype))

    def _is_tainted(self, value: Expression) -> bool:
        return any(each in self._carried for each in walk([value]))

    def summary(self, loop: For | While) -> Reductions:
        values: dict[Any, Expression] = {register: register for register in self._carried}
        self._written = stored_buffers(loop.body)
        self._run(loop.body, values, False)
        if any(self._is_tainted(values.get(each, each)) for each in registers_in([loop.condition])):
            raise _NoReduction
        self.last = values
        sums, latches, gates = {}, {}, dict[Register, Expression]()
        for register in self._carried:
            leaves = self._leaves(diagram := self._diagram(self._canonical(values[register])))
            changes = [leaf for leaf in leaves if leaf is not register]
            if all(terms := [self._terms(leaf, register) for leaf in changes]) and register.dtype.kind in "iuf":
                sums[register] = max(terms, default=0)
            elif len({*changes}) == 1 and isinstance(changes[0], Literal) and register.dtype.kind in "biu":
                latches[register] = changes[0]
            else:
                gates[register] = self._gate(diagram, register)
        selections = []
        for gate in dict.fromkeys(gates.values()):
            members = tuple(register for register in gates if gates[register] is gate)
            selections.append(self._selection(members, values))
        return Reductions(sums, latches, tuple(selections))

    def _run(self, body: Body, values: dict[Any, Expression], is_conditional: bool) -> None:
        """Update the values of the registers. In a branch on a tainted value, nothing else may happen."""
        for each in body:
            read = {x: values[x] for x in registers_in(operands_of(each)) if x in values}
            operands = [*map(Rewriter(replacing=read), operands_of(each))]
            if isinstance(each, Assign) and isinstance(each.target, Register):
                if not self._is_tainted(value := operands[0]):
                    value = self._name(value) if value.children or isinstance(value, Load) else value
                elif any(map(self._is_tainted, accesses([value]))) or len([*walk([value])]) > _MOST_NODES:
                    raise _NoReduction
                values[each.target] = value
            elif isinstance(each, If):
                sides = dict(values), dict(values)
                for side, inner in zip(sides, (each.chosen, each.otherwise)):
                    self._run(inner, side, is_conditional or self._is_tainted(operands[0]))
                values |= {x: _where(operands[0], value, sides[1][x]) for x, value in sides[0].items() if x in sides[1]}
            elif is_conditional or any(map(self._is_tainted, operands)):
                raise _NoReduction
            elif isinstance(each, For | While):
                self._run_loop(each, values)

    def _run_loop(self, loop: For | While, values: dict[Any, Expression]) -> None:
        """Update the values as if an inner loop were one step of each of its reductions."""
        assigned = assignments(loop.body)
        read = registers_in(operand for each in instructions(loop.body) for operand in operands_of(each))
        tainted = [x for x in dict.fromkeys([*read, *assigned]) if x in values and self._is_tainted(values[x])]
        others = [register for register in assigned if register in values and register not in tainted]
        before = dict(values)
        values |= {register: self._unknown(register.dtype) for register in others}
        if not tainted:
            return
        inner = _SymbolicIteration(tainted, self._numbers)
        sums, latches, selections, _ = inner.summary(loop)
        if not assigned.keys() >= {*tainted} or any(inner._is_tainted(inner.last.get(x, x)) for x in others):
            raise _NoReduction
        for register in sums:
            for _ in range(2):
                values[register] = Apply("add", register.dtype, (values[register], self._unknown(register.dtype)))
        values |= {register: _where(self._unknown(BOOL), x, before[register]) for register, x in latches.items()}
        for selection in selections:
            best = {member: self._unknown(member.dtype) for member in selection.members} | selection.constants
            improves = selection.improves(best[selection.key], before[selection.key])
            values |= {member: _where(improves, best[member], before[member]) for member in best}

    def _canonical(self, root: Expression) -> Expression:
        """Return a formula with the `maximum` and `minimum` of integers written as selections."""

        def selection(x: Expression) -> Expression:
            if not (isinstance(x, Apply) and x.name in ("maximum", "minimum") and x.dtype.kind in "iu"):
                return x
            new, old = sorted(x.operands, key=self._is_tainted)
            return _where(Apply("less", BOOL, (old, new) if x.name == "maximum" else (new, old)), new, old)

        return replaced(root, selection)

    def _diagram(self, formula: Expression) -> Expression:
        """Return a formula as nested selections: on untainted conditions, then comparisons, then carried flags."""
        if not self._is_tainted(formula):
            return formula
        self._cases += 1
        if self._cases > _MOST_CASES:
            raise _NoReduction
        conditions = [x for x in walk([formula]) if x.dtype == BOOL and not isinstance(x, Literal) and _is_basic(x)]
        if not conditions:
            return formula
        for each in conditions:
            self._order.setdefault(each, len(self._order))
        first = min(conditions, key=lambda x: (self._is_tainted(x), x in self._carried, self._order[x]))

        def given(truth: Expression) -> Expression:
            return self._diagram(replaced(formula, lambda x: truth if x is first else folded(x)))

        return _where(first, given(TRUE), given(FALSE))

    def _is_branch(self, diagram: Expression) -> bool:
        return isinstance(diagram, Apply) and diagram.name == "where" and not self._is_tainted(diagram.operands[0])

    def _leaves(self, diagram: Expression) -> list[Expression]:
        """Return what a diagram may be, once its untainted conditions are decided."""
        return (
            [x for side in diagram.operands[1:] for x in self._leaves(side)] if self._is_branch(diagram) else [diagram]
        )

    def _terms(self, value: Expression, register: Register) -> int:
        """Return how many untainted terms a value adds to the register, up to 2, or 0 if it does something else."""
        count = 0
        while isinstance(value, Apply) and value.name in ("add", "subtract"):
            term, value = sorted(value.operands, key=self._is_tainted) if value.name == "add" else value.operands[::-1]
            if self._is_tainted(term):
                return 0
            count += 1
        return min(count, 2) if value is register else 0

    def _gate(self, diagram: Expression, register: Register) -> Expression:
        """Return the condition under which a register is given an untainted value. Otherwise it has to stay."""
        if diagram is register:
            return FALSE
        if not (isinstance(diagram, Apply) and diagram.name == "where"):
            raise _NoReduction
        condition, chosen, otherwise = diagram.operands
        if self._is_branch(diagram):
            first, second = self._gate(chosen, register), self._gate(otherwise, register)
            return first if first is second else Apply("where", BOOL, (condition, first, second))
        if self._is_tainted(chosen) or otherwise is not register:
            raise _NoReduction
        return condition

    def _selection(self, members: tuple[Register, ...], values: Mapping[Any, Expression]) -> RunningBest:
        diagrams = {member: self._diagram(self._canonical(values[member])) for member in members}
        updates = {member: {x for x in self._leaves(diagrams[member]) if x is not member} for member in members}
        news = {member: {x.operands[1] for x in updates[member]} for member in members}
        constants = {x: new.pop() for x, new in news.items() if len(new) == 1 and isinstance(next(iter(new)), Literal)}
        for key, is_maximum in itertools.product(members, (True, False)):
            selection = RunningBest(key, is_maximum, members, {x: new for x, new in constants.items() if x is not key})
            if all(x.operands[0] is selection.improves(x.operands[1], key) for x in updates[key]):
                return selection
        raise _NoReduction


def _is_basic(flag: Expression) -> bool:
    """Return whether a flag is more than a combination of others."""
    is_connective = isinstance(flag, Apply) and flag.name in _CONNECTIVES
    return not (is_connective and all(operand.dtype == BOOL for operand in flag.operands))
