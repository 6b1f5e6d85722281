"""Which guard of a trace a call has failed, and what that guard saw.

A guard function calls `miss()` where it gives up. The line that it is on is then evaluated again, one condition at a
time. That runs nothing which the guard function has not run, and costs a call that passes its guards nothing.
"""

from __future__ import annotations

import ast
import enum
import functools
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.guard_function import GuardFunction

_HASHED = frozenset((int, float, complex, str, bytes, bool, type(None)))
_MOST_ITEMS = 32  # of a list or tuple that go into its fingerprint
_CONSTANT = re.compile(r"\bc\d+\b")
_NUMBER = re.compile(r"(?<![\w.])\d[\d.e]*")
# A program has only so many values of these types.
_ENUMERABLE = (bool, type(None), type, np.dtype, np.ufunc, enum.Enum, types.CodeType, types.ModuleType)


class Relation(enum.Enum):
    """What a condition asks of its subject."""

    EQUAL = enum.auto()  # to a constant
    SAME = enum.auto()  # as a constant
    OTHER = enum.auto()  # the subject is the tuple of the variables that it mentions


class _Condition(NamedTuple):
    relation: Relation
    subject: str
    expected: str  # the constant, or else the whole condition


class Difference(NamedTuple):
    """How a call differs from a trace."""

    subject: str  # alike in all the traces that test the same thing
    values: tuple[Hashable, ...]  # the call's and the trace's, but for those of which there can only be a few
    is_text: bool


class GuardFailure:
    """The place where a guard function has given up. The class itself is that function's `miss`."""

    __slots__ = ("line", "variables")

    def __init__(self, has_raised: bool = False) -> None:
        frame = sys._getframe(1)
        self.line, self.variables = frame.f_lineno, dict(frame.f_locals)
        if has_raised and (traceback := sys.exc_info()[2]) is not None:
            self.line = traceback.tb_lineno

    def _seen(self, guard_function: GuardFunction) -> tuple[_Condition | None, Any]:
        """Return the first condition of the line that does not hold, and the value of its subject."""
        conditions, code = _parsed(guard_function.guard_at(self.line))
        try:
            number, value = eval(code, guard_function.namespace, self.variables)
        except Exception:  # as the guard itself did
            return None, None
        return conditions[number], value

    def fingerprint(self, guard_function: GuardFunction) -> int:
        """Return a hash of what the guard saw."""
        condition, value = self._seen(guard_function)
        return id(value) if condition and condition.relation is Relation.SAME else _fingerprint(value)

    def difference(self, guard_function: GuardFunction) -> Difference:
        condition, value = self._seen(guard_function)
        if condition is None:
            return Difference(_CONSTANT.sub("c", guard_function.guard_at(self.line)), (), False)
        if condition.relation is Relation.OTHER:
            test = _CONSTANT.sub("c", condition.expected)
            return Difference(_NUMBER.sub("0", test), (test,), False)
        subject, expected = _CONSTANT.sub("c", condition.subject), eval(condition.expected, guard_function.namespace)
        if condition.relation is Relation.SAME:  # a new object may well have the id of the one before
            return Difference(subject, () if _is_enumerable(value) else (subject, object()), False)
        values = tuple(_fingerprint(each) for each in (value, expected) if not _is_enumerable(each))
        return Difference(subject, values, type(value) in (str, bytes))


def reporting(call: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a compiled guard function that returns a `GuardFailure` in place of MISS.

    The code is copied too, since Python adapts it to its globals as it runs.
    """
    return types.FunctionType(call.__code__.replace(), call.__globals__ | {"miss": GuardFailure})


def _is_enumerable(value: Any) -> bool:
    return issubclass(type(value), _ENUMERABLE) or (type(value) is int and value in (0, 1))


def _fingerprint(value: Any) -> int:
    """Hash a value without running any of the user's code."""
    kind = type(value)
    if kind in _HASHED:
        return hash(value)
    if kind is tuple or kind is list:
        return hash((len(value), *map(_fingerprint, value[:_MOST_ITEMS])))
    return hash(value) if issubclass(kind, np.dtype | np.number) else id(kind)


@functools.lru_cache(maxsize=4096)
def _parsed(line: str) -> tuple[list[_Condition], types.CodeType]:
    """Return a line's conditions, and code that gives the number and the subject of the first that does not hold."""
    tests: list[ast.expr] = []
    match ast.parse(line).body:
        case [ast.If(test=ast.UnaryOp(operand=test))]:
            tests = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        case [ast.Assign(targets=[ast.List(elts=names)], value=items)]:
            tests = [ast.parse(f"len({ast.unparse(items)}) == {len(names)}", mode="eval").body]
    conditions = [*map(_condition, tests)]
    choices = [f"({n}, {conditions[n].subject}) if not ({ast.unparse(test)}) else " for n, test in enumerate(tests)]
    return conditions, compile("".join([*choices, "None"]), "<tracejit guard>", "eval")


def _condition(test: ast.expr) -> _Condition:
    last = test.values[-1] if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else test
    match last:
        case ast.Compare(ops=[ast.Eq() | ast.Is() as operator, *_], comparators=[other, *_]) if not _variables(other):
            relation = Relation.EQUAL if isinstance(operator, ast.Eq) else Relation.SAME
            return _Condition(relation, ast.unparse(last.left), ast.unparse(other))
    return _Condition(Relation.OTHER, f"[{', '.join(_variables(test))}]", ast.unparse(test))


def _variables(expression: ast.expr) -> list[str]:
    names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
    return [name for name in names if re.fullmatch(r"[vnm]\d+", name)]
