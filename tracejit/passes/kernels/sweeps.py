"""Merges reductions that recompute the same tiles of a product, so that one sweep serves them all.

Independent ones merge as they are. A sum that needs a row's maximum m merges with it by two identities:
sum(exp(x - m) * g) can be rescaled as m grows, and a factor 1 / sum(exp(x - m)) can wait until the sum is complete.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TypeVar

import numpy as np

from tracejit.errors import Source
from tracejit.ir.expressions import (
    Access,
    Apply,
    Buffer,
    Dot,
    Expression,
    Literal,
    Load,
    Position,
    Rewriter,
    accesses,
    cast,
    is_rounding,
    literal,
    replaced,
    select,
    unrounded,
    walk,
    widened,
)
from tracejit.ir.graph import BOOL
from tracejit.ir.index import Index, Variable, volume
from tracejit.ir.loops import Chain, Kernel, Statement, Step, single
from tracejit.ir.sizes import lowest
from tracejit.passes.kernels.chain_limits import ChainLimits

_MOST_REDUCTIONS = 8
_LINEAR = frozenset("add subtract negative multiply divide where".split())
_REACH = 256  # how far back a sweep looks, which keeps the pass linear
_RANGE = 2.0**64  # of divisors, either side of 1, whose reciprocals are used as they are

# expand(element, position) writes an element in terms of buffers that no map stores.
Expand = Callable[[Load, int], Expression]


@dataclass(frozen=True)
class Sweep:
    """Reductions over the same tiles, on their way to being a kernel with a `Chain`."""

    batch: tuple[Variable, ...]
    row: Variable
    feature: Variable | None
    inner: tuple[Variable, ...]
    reductions: tuple[Statement, ...]
    position: int  # of its last reduction in the original program
    anchors: Mapping[Buffer, Index]  # for each product in it, the number of the element that it takes
    sources: tuple[Source, ...]
    maximum: Statement | None = None  # on which all the `reductions` depend
    beside: tuple[Statement, ...] = ()  # the reductions that do not depend on that maximum
    finish: tuple[Statement, ...] = ()
    picks: bool = False  # it began by finding one element of each row, which an ordinary kernel maps further

    @property
    def statements(self) -> list[Statement]:
        return [*([self.maximum] if self.maximum else []), *self.beside, *self.reductions, *self.finish]

    @cached_property
    def reads(self) -> list[Access]:
        return accesses(statement.value for statement in self.statements)

    @property
    def writes(self) -> list[Access]:
        return [statement.target for statement in self.statements]

    def fits(self, limits: ChainLimits) -> bool:
        terms = [statement.value for statement in self.statements if statement.combine]
        width = self.feature.extent if self.feature else 0
        sums = [width * term.dtype.itemsize for term in terms if self.feature in term.variables]
        dots = sum(isinstance(expression, Dot) for expression in walk(terms))
        if self.beside and not limits.reduces_beside_maximum:
            return False
        has_room = len(sums) < 2 or sum(sums) <= limits.most_sums_bytes
        return dots <= limits.most_dots and len(terms) <= _MOST_REDUCTIONS and has_room


Item = TypeVar("Item", bound=Kernel | Sweep)


def merge_sweeps(items: Sequence[Kernel | Sweep], expand: Expand, limits: ChainLimits, precision: str) -> list[Kernel]:
    """Return the program with its sweeps merged, and made into kernels."""
    sweeps = [item for item in items if isinstance(item, Sweep)]
    inexact = {product for sweep in sweeps if _exponentials(sweep) for product in sweep.anchors}
    # Every sweep of one product must round alike, since the program may compare what two of them compute.
    while more := {p for s in sweeps if not inexact.isdisjoint(s.anchors) for p in s.anchors} - inexact:
        inexact |= more
    merger, order = _Merger(expand, limits, inexact), list[Kernel | Sweep]()
    for item in items:
        if isinstance(item, Sweep):
            merger.place(item, order)
        else:
            order.append(merger.rounded_alike(item))
    return [merger.kernel(item, precision) if isinstance(item, Sweep) else item for item in order]


def recombined(read: Load) -> Load:
    """Return an access in a form that does not depend on the reshapes that led to it."""
    return Load(read.buffer, tuple(index.recombined() for index in read.indices))


class _Merger:
    def __init__(self, expand: Expand, limits: ChainLimits, inexact: set[Buffer]) -> None:
        self._expand, self._limits = expand, limits
        self._inexact = inexact  # products that lead to an exponential, so that no result of theirs is exact anyway
        self._maxima: set[Buffer] = set()  # that have been subtracted from their own terms
        self._normalizers: set[Buffer] = set()  # sums of exp(x - max(x)), which are at least 1 or else NaN
        self._picks: dict[Buffer, Sweep] = {}  # elements of those products, and what finds them

    def place(self, guest: Sweep, order: list[Kernel | Sweep]) -> None:
        """Add a sweep of one reduction to the program, as a part of an earlier one if possible."""
        if self._inexact.issuperset(guest.anchors):
            (statement,) = guest.reductions
            term = replaced(statement.value, partial(self._without_division, guest))
            guest = replace(guest, reductions=(statement._replace(value=term),))
            if guest.picks:
                self._picks[statement.target.buffer] = guest
        for position in reversed(range(max(len(order) - _REACH, 0), len(order))):
            host = order[position]
            if not isinstance(host, Sweep) or not (aligned := _aligned(guest, host)):
                continue
            merged = self._merged(host, aligned)
            exchanged = merged and _exchanged(host, merged, guest.sources)
            if exchanged and not any(_overwrites(other, host) for other in order[position + 1 :]):
                order.append(exchanged)
                return
            if merged and merged.fits(self._limits):
                before, after = by_dependence(host, order[position + 1 :])
                added = [statement for statement in merged.statements if statement not in host.statements]
                newcomer = replace(guest, reductions=tuple(added))
                products = {access.buffer for access in host.writes if host.feature in access.variables}
                needs_product = any(_depends(statement.value, products) for statement in added)
                if not needs_product and not any(conflict(other, newcomer) for other in after):
                    order[position:] = [*before, merged, *after]
                    return
        order.append(guest)

    def rounded_alike(self, kernel: Kernel) -> Kernel:
        """Return a kernel that divides the elements which it picks from a product as the sweeps divide the others."""
        sweep = next((self._picks[read.buffer] for read in kernel.reads if read.buffer in self._picks), None)
        if sweep is None:
            return kernel
        rewrite = partial(replaced, replacement=partial(self._without_division, sweep))
        steps = [
            step._replace(statements=tuple(s._replace(value=rewrite(s.value)) for s in step.statements))
            for step in kernel.steps
        ]
        return replace(kernel, steps=tuple(steps))

    def _stored(self, x: Expression, sweep: Sweep) -> Expression:
        """Return the element that `x` only rounds or widens, or else something that is no element."""
        return unrounded(Rewriter(on_access=lambda read: self._expand(read, sweep.position))(x))

    def _is_normalizer(self, x: Expression, sweep: Sweep) -> bool:
        is_small = not {sweep.row, sweep.inner[-1]} <= x.variables
        return is_small and isinstance(read := self._stored(x, sweep), Load) and read.buffer in self._normalizers

    def _without_division(self, sweep: Sweep, x: Expression) -> Expression:
        """Multiply by the reciprocal of a divisor that many elements share.

        What is not made from a product stays exact, as a mask of indices must. A divisor gives the same bits whether
        or not it is a literal, since it may be made from a size.
        """
        match x:
            case Apply(name="divide", operands=(dividend, divisor)) if not isinstance(dividend, Literal):
                if self._is_normalizer(divisor, sweep):
                    return cast(_product([widened(dividend), _reciprocal(widened(divisor))]), x.dtype)
                if not divisor.variables and any(map(self._is_of_product, walk([dividend]))):
                    return cast(_product([widened(dividend), *_inverse_factors(divisor)]), x.dtype)
        return x

    def _is_of_product(self, x: Expression) -> bool:
        return isinstance(x, Dot) or (isinstance(x, Access) and x.buffer in self._picks)

    def _merged(self, host: Sweep, guest: Sweep) -> Sweep | None:
        results = {access.buffer for access in host.writes if host.feature not in access.variables}

        def exposed(read: Load) -> Expression:
            value = self._expand(read, guest.position)
            return value if _depends(value, results) else read

        (statement,) = guest.reductions
        term = Rewriter(on_access=exposed)(statement.value)
        merged = replace(
            host,
            feature=host.feature or guest.feature,
            position=guest.position,
            anchors={**guest.anchors, **host.anchors},
            sources=(*dict.fromkeys(host.sources + guest.sources),),
        )
        if not _depends(term, results):
            if host.maximum:
                return None if guest.feature else replace(merged, beside=(*host.beside, statement))
            return replace(merged, reductions=(*host.reductions, statement))
        maximum = host.maximum or next(s for s in host.reductions if _depends(term, {s.target.buffer}))
        sums = host.reductions if host.maximum else ()
        beside = host.beside if host.maximum else tuple(s for s in host.reductions if s is not maximum)
        if maximum.combine != "maximum" or statement.combine != "add" or (host.feature and not host.maximum):
            return None
        normalizers = [each.target for each in sums if each.target.buffer in self._normalizers]
        factors: list[Expression] = []
        term = _rescalable(term, maximum, normalizers, results, factors)
        if term is None:
            return None
        self._maxima.add(maximum.target.buffer)
        target, finish = statement.target, host.finish
        if factors:
            total = Load(Buffer(target.buffer.type), target.indices)
            target, finish = total, (*finish, Statement(target, _product([total, _product(factors, total.dtype)])))
        elif _is_exponential(unrounded(term), maximum):
            self._normalizers.add(target.buffer)
        reductions = (*sums, Statement(target, term, "add"))
        return replace(merged, maximum=maximum, beside=beside, reductions=reductions, finish=finish)

    def kernel(self, sweep: Sweep, precision: str) -> Kernel:
        """Return a sweep as a kernel. Its results are laid out with their features innermost."""

        def is_shifted(exponential: Expression) -> bool:
            match exponential.operands[0]:
                case Apply(name="subtract", operands=(_, shift)):
                    return isinstance(read := self._stored(shift, sweep), Load) and read.buffer in self._maxima
            return False

        def only_weighs(reduction: Statement) -> bool:
            is_weighted = sweep.feature in reduction.value.variables or reduction.target.buffer in self._normalizers
            return _is_linear(reduction.value, found) if is_weighted else found.isdisjoint(walk([reduction.value]))

        found = _exponentials(sweep)
        weighs = all(map(is_shifted, found)) and all(only_weighs(s) for s in sweep.statements if s.combine)
        steps = [Step(True, (sweep.maximum, *sweep.beside))] if sweep.maximum else []
        steps += [Step(True, sweep.reductions), *([Step(False, sweep.finish)] if sweep.finish else [])]
        axes = (*sweep.batch, sweep.row, *([sweep.feature] if sweep.feature else []))
        chain = Chain(sweep.row, sweep.feature, precision, weighs, tuple(s.value for s in sweep.finish))
        return Kernel(axes, sweep.inner, tuple(steps), sweep.sources, chain=chain)


def _is_extent(x: Expression) -> bool:
    """Return whether a float is a symbolic size that is at least 1."""
    match x:
        case Apply(name="cast", operands=(Position(index=index),)):
            return not index.terms and lowest(index.constant) >= 1
    return False


def _reciprocal(x: Expression) -> Expression:
    return Apply("divide", x.dtype, (literal(1, x.dtype), x))


def _inverse_factors(divisor: Expression) -> list[Expression]:
    """Return what to multiply by in turn: a power of two that keeps the reciprocal in range, and that reciprocal."""
    wide = widened(divisor)
    if isinstance(divisor, Literal) and 1 / _RANGE <= abs(float(divisor.number)) <= _RANGE:
        return [literal(1 / float(divisor.number), wide.dtype)]
    if _is_extent(divisor):
        return [_reciprocal(wide)]
    low, one, high = (literal(number, wide.dtype) for number in (1 / _RANGE, 1, _RANGE))
    size = Apply("absolute", wide.dtype, (wide,))
    scale = select(Apply("less", BOOL, (size, low)), high, select(Apply("less", BOOL, (high, size)), low, one))
    return [scale, _reciprocal(_product([wide, scale]))]


def _factors(x: Expression) -> list[Expression]:
    if isinstance(x, Apply) and x.name in ("negative", "multiply"):
        factors = [factor for operand in x.operands for factor in _factors(operand)]
        return factors + [literal(-1, x.dtype)] * (x.name == "negative")
    return [x]


def _exchanged(host: Sweep, merged: Sweep, sources: tuple[Source, ...]) -> Kernel | None:
    """Return a kernel that finds the newest sum of `merged` from a product that the host has, with no sweep at all.

    The sum over j of w[j] * (a . b[j]) is a . (the sum over j of w[j] * b[j]). In the gradient of attention, that
    turns the sum of the weights times their cotangents into the result times its cotangent. Only a softmax's
    weights are sure to keep the inner sum in range.
    """
    (target, term, combine), feature = merged.reductions[-1], host.feature
    factors = _factors(term)
    dots = [x for x in factors if isinstance(x, Dot) and feature and x.depth.extent == feature.extent]
    if merged.beside != host.beside:
        return None
    if not host.maximum or combine != "add" or len(dots) != 1 or feature is None or merged.feature in term.variables:
        return None
    across = Rewriter({dots[0].depth: Index.of(feature)})
    theirs, ours = sorted(map(across, dots[0].operands), key=lambda operand: host.row in operand.variables)
    wanted = Counter(factors) - Counter(dots)
    target, later = _finished(target, merged)
    for total, own, _ in host.reductions:
        if feature not in own.variables or total.dtype != term.dtype or own.operands[1] is not widened(theirs):
            continue
        result, applied = _finished(total, host)
        weights = Counter(_factors(own.operands[0]))
        numbers = [*(wanted - weights).elements()]
        if weights <= wanted and not any(x.variables for x in numbers) and applied <= later:
            value = _product([result, ours, *numbers, *(later - applied).elements()])
            return single(target, value, (*host.batch, host.row), inner=[feature], combine="add", sources=sources)
    return None


def _finished(total: Access, sweep: Sweep) -> tuple[Access, Counter[Expression]]:
    """Return where a sum ends up, and the deferred factors that it has by then. Only there may it be read."""
    for target, value, _ in sweep.finish:
        if value.operands[0] is total:
            return target, Counter(_factors(value.operands[1]))
    return total, Counter()


def _product(factors: Sequence[Expression], dtype: np.dtype | None = None) -> Expression:
    """Return the product of some factors, by default in the dtype of the first."""
    common = factors[0].dtype if dtype is None else dtype
    return reduce(lambda a, b: Apply("multiply", common, (a, b)), [cast(factor, common) for factor in factors])


def _exponentials(sweep: Sweep) -> set[Expression]:
    expressions = walk(statement.value for statement in sweep.statements)
    return {x for x in expressions if isinstance(x, Apply) and x.name == "exp"}


def _aligned(guest: Sweep, host: Sweep) -> Sweep | None:
    """Return the guest over the host's variables, such that both take the same element of a product at each point."""
    shared = next((product for product in guest.anchors if product in host.anchors), None)
    if shared is None or volume(guest.batch) != volume(host.batch):
        return None
    mine, theirs = guest.anchors[shared], host.anchors[shared]
    loops = [*guest.batch, guest.row, *guest.inner]
    if mine.constant != theirs.constant or set(mine.terms) != set(loops) or min(mine.terms.values()) < 0:
        return None
    mapping = {v: (theirs - theirs.constant) // mine.terms[v] % v.extent for v in loops}
    if mine.substitute(mapping).recombined() != theirs or set(theirs.terms) != {*host.batch, host.row, *host.inner}:
        return None
    tiled, wanted = (guest.row, *guest.inner), (host.row, *host.inner)
    if [(mapping[v].atom, v.extent) for v in tiled] != [(v, v.extent) for v in wanted]:
        return None
    if guest.feature and host.feature:
        if guest.feature.extent != host.feature.extent:
            return None
        mapping[guest.feature] = Index.of(host.feature)
    rewrite = Rewriter(mapping, recombined)
    reductions = tuple(statement.rewritten(rewrite) for statement in guest.reductions)
    anchors = {product: index.substitute(mapping).recombined() for product, index in guest.anchors.items()}
    return replace(guest, batch=host.batch, row=host.row, inner=host.inner, reductions=reductions, anchors=anchors)


def _overwrites(writer: Kernel | Sweep, other: Kernel | Sweep) -> bool:
    written = {access.buffer for access in writer.writes}
    return any(access.buffer in written for access in other.reads + other.writes)


def conflict(first: Kernel | Sweep, second: Kernel | Sweep) -> bool:
    return _overwrites(first, second) or _overwrites(second, first)


def by_dependence(host: Item, later: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the later kernels that could run before the host, and those that must follow it."""
    free, bound = list[Item](), [host]
    for item in later:
        (bound if any(conflict(other, item) for other in reversed(bound)) else free).append(item)
    return free, bound[1:]


def _depends(x: Expression, buffers: set[Buffer]) -> bool:
    return any(read.buffer in buffers for read in accesses([x]))


def _is_linear(term: Expression, exponentials: set[Expression]) -> bool:
    """Return whether a term only adds, multiplies, rounds and selects what it makes from the `exponentials`."""
    made = set(exponentials)
    for x in walk([term]):
        if not made.isdisjoint(x.operands):
            if not (is_rounding(x) or (isinstance(x, Apply) and x.name in _LINEAR)):
                return False
            made.add(x)
    return True


def _is_exponential(x: Expression, maximum: Statement) -> bool:
    """Return whether x is the exponential of the maximum's own term less the maximum."""
    match x:
        case Apply(name="exp", operands=(Apply(name="subtract", operands=(term, shift)),)):
            return widened(term) is maximum.value and shift is cast(maximum.target, term.dtype)
    return False


def _rescalable(
    x: Expression, maximum: Statement, normalizers: list[Access], results: set[Buffer], factors: list[Expression]
) -> Expression | None:
    """Return a term without the reciprocals of `normalizers` among its factors, which are added to `factors`.

    What is left must be exp(x - maximum) times things that need none of the `results`. If it is not, return None.
    """
    if _is_exponential(x, maximum):
        return x
    if not isinstance(x, Apply) or not (is_rounding(x) or x.name in ("negative", "multiply")):
        return None
    for factor, rest in zip(x.operands, reversed(x.operands)):
        match unrounded(factor):
            case Apply(name="divide", operands=(Literal(number=1), total)) if unrounded(total) in normalizers:
                factors.append(factor)
                return _rescalable(rest, maximum, normalizers, results, factors) if x.name == "multiply" else None
    dependent = [operand for operand in x.operands if _depends(operand, results)]
    if len(dependent) != 1 or not (inner := _rescalable(dependent[0], maximum, normalizers, results, factors)):
        return None
    return x.rebuilt(tuple(inner if operand is dependent[0] else operand for operand in x.operands), ())
