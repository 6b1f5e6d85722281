"""Value numbering for routines: it folds flags, and drops each load, check or operation that repeats an earlier one."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeAlias

from tracejit.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Expression,
    Literal,
    Load,
    Position,
    Rewriter,
    accesses,
    walk,
)
from tracejit.ir.graph import BOOL, INT64
from tracejit.ir.locality import cost_of
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Locate,
    Register,
    Require,
    SwapBuffers,
    assignments,
    instructions,
    targets_of,
)

_MOST_EARLY = 6  # operations of the second test in `a and b`, which is made even if the first has failed
_Known: TypeAlias = dict[tuple, Expression]  # by an expression and the versions of what it reads


def simplified(body: Body) -> Body:
    return _ValueNumbering(body).block(body, {})


def inverted(flag: Expression) -> Expression:
    return FALSE if flag is TRUE else TRUE if flag is FALSE else Apply("invert", BOOL, (flag,))


def folded(expression: Expression) -> Expression:
    """Return a selection or an operation on flags in a simpler form, if an operand is a constant."""
    match expression:
        case Apply("where", _, (condition, chosen, otherwise)):
            if condition is TRUE or condition is FALSE or chosen is otherwise:
                return otherwise if condition is FALSE else chosen
            if {chosen, otherwise} == {TRUE, FALSE}:
                return condition if chosen is TRUE else inverted(condition)
        case Apply("invert", _, (flag,)) if flag.dtype == BOOL:
            return inverted(flag)
        case Apply(name, _, (first, second)) if {first, second} & {TRUE, FALSE}:
            flag, truth = (first, second) if second is TRUE or second is FALSE else (second, first)
            if name in ("bitwise_and", "bitwise_or"):
                return flag if (truth is TRUE) == (name == "bitwise_and") else truth
            if name in ("equal", "not_equal", "bitwise_xor"):
                return flag if (truth is TRUE) == (name == "equal") else inverted(flag)
    return expression


class _ValueNumbering:
    def __init__(self, body: Body) -> None:
        self._counts, self._versions = assignments(body), Counter[Register | Buffer]()
        self._replaced: dict[Expression, Expression] = {}
        self._definitions: dict[Expression, Expression] = {}  # of the registers that are made from stable values

    def _is_stable(self, value: Expression) -> bool:
        """Return whether a value costs nothing, and stays the same for as long as it can be used."""
        if isinstance(value, Register):
            return self._counts[value] == 1
        return isinstance(value, Literal | Position) and not value.children

    def _key(self, expression: Expression) -> tuple:
        leaves = [x.buffer if isinstance(x, Load) else x for x in walk([expression]) if isinstance(x, Load | Register)]
        return expression, *[self._versions[leaf] for leaf in leaves]

    def _change(self, body: Body) -> None:
        """Note that whatever a body assigns has a new value."""
        for target in [target for each in instructions(body) for target in targets_of(each)]:
            if not self._is_stable(target):
                self._versions[target.buffer if isinstance(target, Load) else target] += 1

    def _value(self, root: Expression, known: _Known) -> Any:
        done: dict[Expression, Expression] = {}
        for old in walk([root]):
            new = self._undone(folded(self._replaced.get(old) or self._with_children(old, done)))
            done[old] = known.get(self._key(new), new)
        return done[root]

    @staticmethod
    def _with_children(old: Expression, done: dict[Expression, Expression]) -> Any:
        changed = {child: done[child] for child in old.children}
        return old if all(a is b for a, b in changed.items()) else Rewriter(replacing=changed)(old)

    def _undone(self, expression: Expression) -> Expression:
        """Return the flag that an expression only inverts twice, or makes an integer and then a flag again."""
        if isinstance(expression, Apply) and expression.name in ("invert", "cast") and expression.dtype == BOOL:
            inner = self._definitions.get(expression.operands[0], expression.operands[0])
            if isinstance(inner, Apply) and inner.name == expression.name and inner.operands[0].dtype == BOOL:
                return inner.operands[0]
        return expression

    def _learn(self, flag: Expression, truth: bool, known: _Known) -> _Known:
        known[self._key(flag)] = TRUE if truth else FALSE
        if (opposite := known.get(self._key(inverted(flag)))) is not None and isinstance(opposite, Register):
            known[self._key(opposite)] = FALSE if truth else TRUE
        if isinstance(inner := self._definitions.get(flag, flag), Apply) and inner.name == "invert":
            self._learn(inner.operands[0], not truth, known)
        return known

    def block(self, body: Body, known: _Known) -> Body:
        return tuple(new for old in body for new in self._instruction(old, known))

    def _instruction(self, old: Instruction, known: _Known) -> Body:
        match old:
            case Assign(target, value):
                return self._assign(target, self._value(value, known), known)
            case Require(condition):
                if (condition := self._value(condition, known)) is TRUE:
                    return ()
                if condition is not FALSE:
                    self._learn(condition, True, known)
                return (Require(condition),)
            case Locate(target, subscript, extent):
                operands = self._value(subscript, known), self._value(extent, known)
                key = "checked", *self._key(Apply("position", INT64, operands))
                if known.setdefault(key, target) is target:
                    return (Locate(target, *operands),)
                self._replaced[target] = known[key]
                return ()
            case If():
                return self._branch(old, known)
            case SwapBuffers():
                self._change((old,))
                return (old,)
        if isinstance(old, For):
            old = old._replace(iterations=self._value(old.iterations, known))
        self._change(old.body)
        new = old._replace(condition=self._value(old.condition, known), body=self.block(old.body, dict(known)))
        self._change(old.body)
        return (new,)

    def _assign(self, target: Register | Load, value: Expression, known: _Known) -> Body:
        if isinstance(target, Load):
            target = self._with_children(target, {child: self._value(child, known) for child in target.children})
        elif self._is_stable(target):
            if self._is_stable(value):
                self._replaced[target] = value
                return ()
            known[self._key(value)] = target
            if isinstance(value, Apply) and all(map(self._is_stable, value.operands)):
                self._definitions[target] = value
        self._change(result := (Assign(target, value),))
        if isinstance(target, Load) and self._is_stable(value) and not _reads_itself(target):
            known[self._key(target)] = value
        return result

    def _branch(self, old: If, known: _Known) -> Body:
        """Return a branch, or selections if it only chooses between values that are there or tests a little more."""
        condition = self._value(old.condition, known)
        if condition is TRUE or condition is FALSE:
            self._counts -= assignments(old.otherwise if condition is TRUE else old.chosen)
            return self.block(old.chosen if condition is TRUE else old.otherwise, known)
        known_in = [self._learn(condition, truth, dict(known)) for truth in (True, False)]
        sides = [*map(self.block, (old.chosen, old.otherwise), known_in)]
        self._change((old,))
        first, second = map(assignments, sides)
        results = [x for x in first if first[x] == second[x] == 1 and self._counts[x] == 2]
        self._counts.subtract(results)  # from here on, they are as good as assigned once
        both = [each for side in sides for each in side]
        early = [x for x in both if isinstance(x, Assign) and x.target not in results and self._is_stable(x.target)]
        ends = [{x.target: x.value for x in side if isinstance(x, Assign) and x.target in results} for side in sides]
        values = [condition, *[value for end in ends for value in end.values()]]
        is_choice = len(both) == len(early) + 2 * len(results) == len(early) + sum(map(len, ends))
        is_short_circuit = all(x.dtype == BOOL for x in results) and _may_run_early([x.value for x in early])
        if not is_choice or (early and not is_short_circuit) or any(x.children or x in results for x in values):
            return (If(condition, *sides),)
        chosen = [Assign(x, Apply("where", x.dtype, (condition, ends[0][x], ends[1][x]))) for x in results]
        return self.block((*early, *chosen), known)


def _may_run_early(values: list[Expression]) -> bool:
    """Return whether some values are cheap, and read only where the counters say, which is inside their buffers."""
    return cost_of(values) <= _MOST_EARLY and not any(access.children for access in accesses(values))


def _reads_itself(target: Load) -> bool:
    """Return whether a store's address is loaded from its own buffer, so that the store may move it."""
    return any(isinstance(x, Load) and x.buffer is target.buffer for x in walk(target.children))
