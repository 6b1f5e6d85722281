"""What rewritten code calls. Outside a rolled loop, each hook does what the syntax that it replaces would."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

from tracejit.errors import Source, user_source
from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.poison import is_list_stand_in
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.patterns import is_plain
from tracejit.frontend.operands import as_value
from tracejit.frontend.rolling.branches import Thunk, both_sides, choose, is_unknown, truth
from tracejit.frontend.rolling.branches import negation as negation
from tracejit.frontend.rolling.folds import Comprehension, ListMaker, fold_for
from tracejit.frontend.rolling.lists import ListItems, made_list, repeated_list
from tracejit.frontend.rolling.loops import run_loop, this_loop
from tracejit.frontend.rolling.patterns import MaybeBound, is_scalar
from tracejit.frontend.rolling.places import Assigned as Assigned
from tracejit.frontend.rolling.places import Place, cells_of, note, note_attribute
from tracejit.frontend.rolling.walks import ENDLESS, Described, Walk, plain
from tracejit.frontend.scalars.membership import traced_membership
from tracejit.ir import ops
from tracejit.ir.graph import BOOL


def branch(flag: Any, assigned: Assigned) -> Iterable[bool]:
    """Return the sides of an `if` that are to be run."""
    return both_sides(flag.read(), assigned.live(), assigned.dead()) if is_unknown(flag) else (bool(flag),)


def unless(flag: Any, assigned: Assigned) -> Iterator[bool]:
    """Yield the sides to be run of the code that a jump skips.

    In `vmap` or `scan` the flag of a rolled loop cannot be guarded, so that code is traced as a part of the loop.
    """
    trace = current_trace()
    is_late = type(flag) is Tracer and trace.region is not None and trace.loops.closed and not trace.loops.open
    with trace.loops.rolling([*trace.loops.closed][-1]) if is_late else contextlib.nullcontext():
        yield from branch(negation(flag), assigned)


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
    if not any(map(is_unknown, (x, *items))) or not all(map(is_scalar, (x, *items))):
        return x in items
    return reduce(operator.or_, [item is x or truth(item == x) for item in items], False)


def is_in(x: Any, items: Any) -> Any:
    """Return `x in items`, which needs no guard if that is a set."""
    if type(x) is Number and type(items) in (set, frozenset) and all(map(is_plain, items)):
        return compute(operator.contains, frozenset(items), x)
    found = traced_membership(x, items) if is_unknown(x) and isinstance(items, set | frozenset) else None
    return x in items if found is None else found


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
    if is_unknown(flag):
        return current_trace().is_usual(flag.read())
    return bool(flag) or not raises()


def owner(x: Any, name: str) -> Any:
    """Return the object whose attribute is about to be assigned."""
    if current_trace().loops.scopes:
        note_attribute(x, name)
    return x


def container(x: Any) -> Any:
    """Return what stands for an object whose item is about to be read or assigned."""
    return ListItems(x) if type(x) in (list, tuple, dict) and current_trace().loops.scopes else x


def assigning(variables: Thunk, *globals_: str) -> None:
    """Note the `nonlocal` variables that a lambda mentions, and some `global` ones, which are about to be assigned."""
    if current_trace().loops.scopes:
        for place in (*cells_of(variables), *[Place(variables.__globals__, x, True, f"`{x}`") for x in globals_]):
            note(place)


def _site(column: int) -> Source:
    return user_source("list")._replace(expression=column)


def listed(column: int, items: Any) -> Any:
    """Return what a list display or a call of `list` gives."""
    return made_list(_site(column), items) if type(items) is list else items


def repeated(column: int, items: list[Any], count: Any) -> Any:
    return repeated_list(_site(column), items, count)


def comprehension(column: int, loops: Callable[[Comprehension], Comprehension]) -> Any:
    return loops(ListMaker(_site(column))).result()


def folded(column: int, function: Any, loops: Callable[[Comprehension], Comprehension], generator: Thunk) -> Any:
    """Return `function(generator())`. `loops` gives the same items to a fold."""
    return function(generator()) if (fold := fold_for(function, _site(column))) is None else loops(fold).result()


def reduced(column: int, function: Any, items: Any) -> Any:
    """Return `function(items)`, which for the stand-in of a list may be a rolled loop."""
    fold = fold_for(function, _site(column)) if is_list_stand_in(items) else None
    return function(items) if fold is None else fold.each(items, fold.add).result()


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
