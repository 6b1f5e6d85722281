"""Traces both sides of a condition inside a rolled loop, and joins them in a `Cond`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NoReturn

from tracejit.errors import user_source
from tracejit.frontend.core import regions
from tracejit.frontend.core.poison import contents_of, is_list_stand_in
from tracejit.frontend.core.trace import current_trace, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_value
from tracejit.frontend.rolling import aliases
from tracejit.frontend.rolling.patterns import (
    Arrays,
    Fixed,
    Irregular,
    Leaf,
    Optional,
    Pattern,
    Scalars,
    assembled,
    mutable_parts,
    split,
    values_of,
    widened,
)
from tracejit.frontend.rolling.places import UNBOUND, Block, Place
from tracejit.frontend.scalars.choices import Choice, as_dtype
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Value
from tracejit.ir.ranges import IntegerRange
from tracejit.ir.sizes import maximum, minimum

Thunk = Callable[[], Any]


def is_unknown(x: Any) -> bool:
    """Return whether `x` is one element that only the call can tell, and a rolled loop is open."""
    if type(x) is Tracer:
        return bool(current_trace().loops.open) and x.selection is None and not x.known and x.size == 1
    return type(x) is Choice and bool(current_trace().loops.open)


def _as_flag(x: Any) -> Tracer:
    return Tracer.holding(as_dtype(x, BOOL) if type(x) is Choice else ops.reshape(as_value(x, BOOL), ()), (), bool)


def truth(x: Any) -> Any:
    """Return `bool(x)`, which inside a rolled loop may be traced."""
    x = contents_of(x).traced_length() > 0 if is_list_stand_in(x) else x
    return run_operation("branch", _as_flag, x) if is_unknown(x) else bool(x)


def negation(flag: Any) -> Any:
    if not is_unknown(flag):
        return not flag
    return run_operation("not", lambda: Tracer.holding(ops.apply("invert", flag.read()), (), bool))


def choose(flag: Any, chosen: Thunk, otherwise: Thunk) -> Any:
    """Return `chosen() if flag else otherwise()`."""
    if not is_unknown(flag):
        return chosen() if flag else otherwise()
    result = Place(CellType(), "cell_contents", name="an expression")
    for side in both_sides(flag.read(), [result]):
        result.set(chosen() if side else otherwise())
    return result.get()


def peel_or_unroll(cause: str, is_for_branch: bool = False) -> NoReturn:
    """Try the innermost rolled loop again with its first iteration apart, or else give it up."""
    loops = current_trace().loops
    if loops.peel(loop := loops.open[-1], is_for_branch):
        loops.start_again()
    loops.blame(loop)
    refuse(f"{cause}.")


def admitted(place: Place, pattern: Pattern, x: Any, block: Block) -> Pattern:
    """Return the pattern of a place that may hold `x` too, as it does when `block` ends."""
    try:
        pattern = widened(pattern, x, {None, *current_trace().open_regions()} - {block.region})
    except Irregular as error:
        was_none = x is None or block.before.get(place, UNBOUND) is None
        peel_or_unroll(f"{place.name} {error}", block.is_branch and was_none)
    if place.is_checked is None and type(pattern) is Optional:
        peel_or_unroll(f"{place.name} is set on some paths only")
    return pattern


def both_sides(choice: Value, live: Sequence[Place], dead: Sequence[Place] = ()) -> Iterator[bool]:
    """Yield True and then False, for the caller to run each side. The `live` places then hold the result."""
    trace, source = current_trace(), user_source("if")
    loop, blocks = trace.loops.open[-1], list[Block]()
    for side in (True, False):
        blocks.append(block := Block("if", loop))
        with block.running():
            block.watch([*live, *dead])
            yield side
        block.require_pure_derivative()
    for place in dead:
        place.set(UNBOUND)
    places = [place for place in blocks[0].before | blocks[1].before if place not in dead]
    ends = [{place: block.after.get(place, place.get()) for place in places} for block in blocks]
    patterns = {place: admitted(place, Fixed(ends[0][place]), ends[1][place], blocks[1]) for place in places}
    sides = [[pair for place in places for pair in split(patterns[place], end[place])] for end in ends]
    outputs, leaves = [], [leaf for leaf, _ in sides[0]]
    for block, end, pairs in zip(blocks, ends, sides):
        block.require_new([x for place in places for x in mutable_parts(patterns[place], end[place])])
        with block.region.resumed():
            outputs.append([values_of(leaf, x) for leaf, x in pairs])
    trace.builder.source = source
    flat = [[value for values in side for value in values] for side in outputs]
    results = iter(regions.join_branches(choice, blocks[0].region, blocks[1].region, *flat))
    built = []
    for leaf, *own in zip(leaves, *outputs):
        values = [next(results) for _ in leaf.types]
        _note_range(leaf, values, own)
        built.append(leaf.build(values, source))
    arrays = [number for number, leaf in enumerate(leaves) if type(leaf) is Arrays]
    aliases.link_branches([built[n] for n in arrays], [[side[n][1] for n in arrays] for side in sides], loop)
    remaining = iter(built)
    for place in places:
        place.set(assembled(patterns[place], remaining, place.is_checked))
    for block in blocks:
        block.region.release()


def _note_range(leaf: Leaf, results: Sequence[Value], sides: Sequence[Sequence[Value]]) -> None:
    if isinstance(leaf, Scalars) and (position := leaf.integer) is not None:
        ranges = current_trace().ranges
        lows, highs = zip(*[ranges.of(side[position]) for side in sides])
        ranges.known[results[position]] = IntegerRange(minimum(*lows), maximum(*highs))
