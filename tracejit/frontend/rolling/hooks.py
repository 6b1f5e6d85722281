"""What rewritten code calls. Outside a rolled loop, each hook does what the syntax that it replaces would."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from types import CellType
from typing import Any

from tracejit.frontend.core.trace import current_trace, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_value
from tracejit.frontend.rolling.branches import both_sides
from tracejit.frontend.rolling.loops import run_loop, this_loop
from tracejit.frontend.rolling.patterns import MaybeBound, is_scalar
from tracejit.frontend.rolling.places import Assigned as Assigned
from tracejit.frontend.rolling.places import NotedItems, Place, cells_of, note_attribute
from tracejit.frontend.rolling.walks import ENDLESS, Described, Walk, plain
from tracejit.frontend.scalars.choices import Choice, as_dtype
from tracejit.ir import ops
from tracejit.ir.graph import BOOL

Thunk = Callable[[], Any]


def _is_unknown(x: Any) -> bool:
    """Return whether `x` is one element that only the call can tell, and a rolled loop is open."""
    if type(x) is Tracer:
        return bool(current_trace().loops.open) and x.selection is None and not x.known and x.size == 1
    return type(x) is Choice and bool(current_trace().loops.open)


def _as_flag(x: Any) -> Tracer:
    return Tracer.holding(as_dtype(x, BOOL) if type(x) is Choice else ops.reshape(as_value(x, BOOL), ()), (), bool)


def truth(x: Any) -> Any:
    """Return `bool(x)`, which inside a rolled loop may be traced."""
    return run_operation("branch", _as_flag, x) if _is_unknown(x) else bool(x)


def negation(flag: Any) -> Any:
    if not _is_unknown(flag):
        return not flag
    return run_operation("not", lambda: Tracer.holding(ops.apply("invert", flag.read()), (), bool))


def branch(flag: Any, assigned: Assigned) -> Iterable[bool]:
    """Return the sides of an `if` that are to be run."""
    return both_sides(flag.read(), assigned.live(), assigned.dead()) if _is_unknown(flag) else (bool(flag),)


def choose(flag: Any, chosen: Thunk, otherwise: Thunk) -> Any:
    """Return `chosen() if flag else otherwise()`."""
    if not _is_unknown(flag):
        return chosen() if flag else otherwise()
    result = Place(CellType(), "cell_contents", name="an expression")
    for side in both_sides(flag.read(), [result]):
        result.set(chosen() if side else otherwise())
    return result.get()


def conjunction(left: Any, right: Thunk) -> Any:
    return choose(truth(left), right, lambda: left)


def disjunction(left: Any, right: Thunk) -> Any:
    return choose(truth(left), lambda: left, right)


def chain(left: Any, names: tuple[str, ...], first: Thunk, *others: Thunk) -> Any:
    """Return a chain of comparisons, such as `0 <= i < n`."""
    result = getattr(operator, names[0])(left, right := first())
    return conjunction(result, lambda: chain(right, names[1:], *others)) if others else result


def is_among(x: Any, items: Any) -> Any:
    """Return `x in items`, for a tuple or list that is written out."""
    if not any(map(_is_unknown, (x, *items))) or not all(map(is_scalar, (x, *items))):
        return x in items
    return reduce(operator.or_, [item is x or truth(item == x) for item in items], False)


def bound(x: Any) -> Any:
    """Return the value of a variable, and test that it has one."""
    if type(x) is not MaybeBound:
        return x
    wrong = ops.apply("invert", as_value(x.is_bound, BOOL))
    current_trace().check(wrong, wrong, UnboundLocalError, "a variable is read before it has been assigned")
    return x.value


def _open_branch() -> Any:
    trace = current_trace()
    block = trace.loops.scopes[-1] if trace.loops.scopes else None
    return block.region if block and block.is_branch and block.region is trace.region else None


def raises() -> bool:
    """Return whether a `raise` statement is to run. Under a traced condition, it fails the loop's tests instead."""
    if (region := _open_branch()) is not None:
        region.holds = as_value(False, BOOL)
    return region is None


def asserted(flag: Any) -> bool:
    """Return whether an `assert` statement passes. In a region it becomes one of the tests."""
    if _is_unknown(flag):
        return current_trace().is_usual(flag.read())
    return bool(flag) or not raises()


def owner(x: Any, name: str) -> Any:
    """Return the object whose attribute is about to be assigned."""
    if current_trace().loops.scopes:
        note_attribute(x, name)
    return x


def container(x: Any) -> Any:
    """Return what stands for an object whose item is about to be assigned."""
    return NotedItems(x) if type(x) in (list, dict) and current_trace().loops.scopes else x


def walk(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return what a loop over `function(*args)` goes over."""
    return Described(function, args, kwargs) if Described.accepts(function) else function(*map(plain, args), **kwargs)


def endless() -> Walk:
    return ENDLESS


def entering(test: Thunk) -> Any:
    """Return the first test of a `while` loop, which is traced like the others if the loop may be rolled."""
    loops, loop = current_trace().loops, this_loop()
    with contextlib.nullcontext() if loop in loops.choices.unrolled else loops.rolling(loop):
        return test()


def loop(items: Any, assigned: Assigned, going: Thunk) -> Iterator[Any]:
    """Return the item for each run of a loop's body. `going` mentions the flag that ends it early, if it has one."""
    return run_loop(items, assigned, next(iter(cells_of(going)), None))
