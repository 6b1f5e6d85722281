"""Merges the kernels of lowering into as few kernels as is legal and worth it.

There are no named patterns. A statement joins a kernel that wrote or read something it reads, when its
loops can be matched to that kernel's, each point touches only what the same point wrote, and no cycle
forms. Epilogues, softmax, normalisation and multi-output kernels all follow from that one rule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tracejit.errors import Source
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import TRUE, Access, Buffer, Load, Rewriter, accesses, is_masked, select, walk
from tracejit.ir.index import Index, Variable, ravel, volume
from tracejit.ir.locality import contiguous_axis
from tracejit.ir.loops import Kernel, Statement, Step
from tracejit.ir.plan import Refusal
from tracejit.ir.target import Parallelism
from tracejit.passes.kernels.lower import Recalled
from tracejit.passes.kernels.split import has_long_rows, is_splittable

_REACH = 256  # how far back a statement looks, which keeps the pass linear
_SIBLINGS = 3
# What fusion may add to a kernel's first statement, or to a long formula.
_MOST_STATEMENTS = 24
_MOST_EXPRESSIONS = 256
_COPY = Source(operation="copy")
_TOO_LARGE = "the kernel of {producer} is as large as a kernel may be, which bounds compile time"
_JOINED_ANOTHER = "{consumer} can join only one kernel, and has joined another that it shares an array with"


class _Refused(Exception):
    """Two kernels cannot fuse.

    Its arguments are the `reason` of a `Refusal`, in a user's words, and perhaps its `other`.
    """


@dataclass(eq=False)
class _Group:
    kernel: Kernel
    position: int
    first: Kernel  # with which it began
    needs: set[_Group] = field(default_factory=set)
    name: object = field(default_factory=object)
    recalled: set[tuple[Buffer, int]] = field(default_factory=set)  # with the scope of each

    @cached_property
    def formula_size(self) -> int:
        """The size of the long formula that it began with, or else zero."""
        return size if (size := _size(self.first)) > _MOST_EXPRESSIONS // 2 and not self.first.product else 0


def fuse(kernels: list[Kernel], parallelism: Parallelism, recalled: Recalled) -> tuple[list[Kernel], list[Refusal]]:
    """Return the merged kernels, and why each value that goes through memory does so."""
    order: list[_Group] = []
    writer: dict[Buffer, _Group] = {}
    readers: dict[Buffer, list[_Group]] = defaultdict(list)  # since the buffer was last written
    written_by: dict[Buffer, Source] = {}
    refusals = []
    for kernel in kernels:
        written = list(dict.fromkeys(access.buffer for access in kernel.writes))
        read = list(dict.fromkeys(access.buffer for access in kernel.reads))
        read = [buffer for buffer in read if not (kernel.chain and buffer in written)]
        producers = sorted({writer[b] for b in read if b in writer}, key=lambda group: -group.position)
        needs = {*producers, *[g for b in written for g in readers[b]], *[writer[b] for b in written if b in writer]}
        reasons: dict[_Group, tuple] = {}
        scopes = recalled.get(written[0], {})
        for group in _hosts(producers, {buffer: readers[buffer][: -_SIBLINGS - 1 : -1] for buffer in read}):
            try:
                _check_kinds(group.kernel, kernel)
                if scopes and group is not order[-1]:
                    _check_not_early(group, read, scopes)
                earlier = _must_precede(group, needs, len(order))
                group.kernel = _merged(group, kernel, parallelism, is_consumer=group in producers)
            except _Refused as refused:
                reasons[group] = refused.args
                continue
            if earlier:
                start = group.position
                order[start:] = sorted(order[start:], key=lambda other: other not in earlier)
                for position in range(start, len(order)):
                    order[position].position = position
            break
        else:
            order.append(group := _Group(kernel, len(order), kernel))
        for buffer in read:
            if (other := writer.get(buffer, group)) is not group:
                reason, *more = reasons.get(other) or (_JOINED_ANOTHER,)
                pair = other.name, group.name
                refusals.append(Refusal(written_by[buffer], _last_source(kernel), reason, pair, *more))
        group.needs |= needs - {group}
        group.recalled.update(scopes.items())
        for buffer in read:
            readers[buffer].append(group)
        for buffer in written:
            writer[buffer], written_by[buffer], readers[buffer] = group, _last_source(kernel), []
    return [replace(g.kernel, group=g.name, stages=_stages(g.kernel)) for g in order], refusals


def _hosts(producers: list[_Group], readers: dict[Buffer, list[_Group]]) -> Iterator[_Group]:
    """Yield the groups that a statement might join: its producers, then the readers of its arrays, largest first."""
    yield from producers
    siblings = {
        buffer: found
        for buffer, groups in readers.items()
        if (found := [group for group in groups if not group.kernel.product and group not in producers])
    }
    has_choice = len({*map(tuple, siblings.values())}) > 1
    yield from dict.fromkeys(
        group for buffer in (_by_size(siblings) if has_choice else siblings) for group in siblings[buffer]
    )


@choice
def _by_size(buffers: Iterable[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: -buffer.type.size)


def _stages(kernel: Kernel) -> tuple[tuple[Source, ...], ...]:
    """Return the sources of a kernel's first step, and of what finishes it.

    Until it is fused, a kernel is one statement, whose last source is its reduction if it has one.
    """
    return kernel.stages or (kernel.sources, kernel.sources[-1:] if kernel.statements[0].combine else ())


def _last_source(kernel: Kernel) -> Source:
    return kernel.sources[-1] if kernel.sources else _COPY


def _must_precede(group: _Group, needs: set[_Group], count: int) -> set[_Group]:
    """Return the later groups that have to move ahead of `group` if it takes on `needs`."""
    if count - group.position > _REACH:
        raise _Refused(f"more than {_REACH} kernels lie between them, which is as far as fusion looks")
    found = {other for other in needs if other.position > group.position}
    pending = list(found)
    while pending:
        for other in (between := pending.pop()).needs:
            if other is group:
                raise _Refused("another kernel has to run between them", between.name)
            if other.position > group.position and other not in found:
                found.add(other)
                pending.append(other)
    return found


def _check_not_early(group: _Group, read: list[Buffer], scopes: dict[Buffer, int]) -> None:
    """Refuse to move a recomputation back to a kernel that only shares with it the values that were kept for it."""
    touched = {access.buffer for access in group.kernel.reads + group.kernel.writes}
    shared = touched.intersection(read)
    if all(buffer in scopes and (buffer, scopes[buffer]) not in group.recalled for buffer in shared):
        raise _Refused("{consumer} is computed in the backward pass, so that its result need not be kept until then")


def _check_kinds(host: Kernel, guest: Kernel) -> None:
    if guest.product or guest.chain:
        raise _Refused("{consumer} reads each element many times, so computing it there would repeat the work")
    for kernel, name in ((guest, "{consumer}"), (host, "{producer}")):
        if kernel.collectives:
            raise _Refused(name + " needs its rows whole, so it has kernels to itself")
        if kernel.is_cumulative:
            raise _Refused(name + " takes its elements one after another, so it has a kernel to itself")
        if kernel.ordered:
            raise _Refused(name + " writes wherever its indices point, so it has a kernel to itself")
    if len(guest.statements) > 1:
        raise _Refused("{consumer} is a part of a long formula with several results, which has a kernel to itself")
    if guest.dynamic_bounds or (host.dynamic_bounds and not host.product):
        raise _Refused("one is a strided transposed convolution, whose loops change length from element to element")


def _size(kernel: Kernel) -> int:
    return sum(1 for _ in walk(statement.value for statement in kernel.statements))


def _merged(group: _Group, guest: Kernel, parallelism: Parallelism, is_consumer: bool) -> Kernel:
    host, first = group.kernel, group.first
    if len(host.statements) - len(first.statements) + 1 >= _MOST_STATEMENTS:
        raise _Refused(_TOO_LARGE)
    mapping = _match_loops(host, guest, is_consumer)
    parallel = frozenset().union(*[mapping[variable].variables for variable in guest.axes])
    reduced = frozenset().union(*[mapping[variable].variables for variable in guest.inner])
    if reduced and not host.inner and parallel | reduced == set(host.axes):
        if host.product:
            if _last_source(guest) is _last_source(host):
                raise _Refused("the sums of {producer} are computed in parts, in parallel, and then added up")
            raise _Refused("products and convolutions are computed in tiles, and {consumer} may reduce across them")
        host = _with_inner(host, reduced)
    inner_loops = parallel | reduced != set(host.axes)
    if reduced:
        agree = (parallel, reduced) == (set(host.axes), set(host.inner))
    else:
        agree = parallel == set(host.axes + host.inner if inner_loops else host.axes)
    if host.chain and (reduced or inner_loops or not is_consumer):
        raise _Refused("products and convolutions are computed in tiles, and {consumer} may reduce across them")
    if not agree:
        if reduced and host.inner:
            raise _Refused("{consumer} reduces over other axes than the kernel of {producer} does")
        raise _Refused("{consumer} loops over other axes than the kernel of {producer} does")

    statement = guest.statements[0].rewritten(Rewriter(mapping))
    if any(index.atom not in host.axes + host.inner for index in mapping.values()):
        axis = host.chain.feature if host.chain else contiguous_axis(host)
        if axis and any(a.offset.stride(axis) is None for a in accesses([statement.target, statement.value])):
            raise _Refused("a reshape lies between them, so one kernel would have to jump about in memory")
    merged = _with_statement(host, statement, inner_loops)
    is_first = len(merged.steps[0].statements) > len(host.steps[0].statements)
    added = _stages(guest) if is_first else ((), guest.sources)
    stages = tuple((*dict.fromkeys(own + new),) for own, new in zip(_stages(host), added))
    merged = replace(merged, sources=(*dict.fromkeys(host.sources + guest.sources),), stages=stages)
    if (size := _size(merged)) > _MOST_EXPRESSIONS and size > _MOST_EXPRESSIONS + group.formula_size:
        raise _Refused(_TOO_LARGE)
    if not host.chain and not is_splittable(merged, parallelism) and has_long_rows(merged, parallelism):
        raise _Refused("the reduction is so long that it is finished in a pass of its own before its result is used")
    return merged


def _with_inner(kernel: Kernel, inner: frozenset[Variable]) -> Kernel:
    """Return an elementwise kernel, rearranged so that a reduction over `inner` can ride along."""
    return replace(
        kernel,
        axes=tuple(variable for variable in kernel.axes if variable not in inner),
        inner=tuple(variable for variable in kernel.axes if variable in inner),
        steps=tuple(Step(True, step.statements) for step in kernel.steps),
    )


def _position(access: Access) -> Index:
    return ravel(access.indices, access.buffer.type.shape)


def _same_element(first: Access, second: Access) -> bool:
    assert isinstance(first, Load) and isinstance(second, Load)
    unmasked = first.mask is TRUE and second.mask is TRUE
    return first is second or (unmasked and _position(first) == _position(second))


def _interleaved(first: Access, second: Access) -> bool:
    """Return whether they keep to different columns, as the two parts of a complex array do."""
    assert isinstance(first, Load) and isinstance(second, Load)
    if not first.indices or first.mask is not TRUE or second.mask is not TRUE:
        return False
    mine, theirs = first.indices[-1], second.indices[-1]
    return not mine.terms and not theirs.terms and mine.constant != theirs.constant


def _match_loops(host: Kernel, guest: Kernel, is_consumer: bool) -> dict[Variable, Index]:
    """Return the guest's variables in terms of the host's, such that both reach a shared element together."""
    variables = guest.axes + guest.inner
    matches = [
        _match(_position(mine), _position(theirs))
        for theirs in host.writes + ([] if host.product else host.reads)
        for mine in guest.reads
        if mine.buffer is theirs.buffer
    ]
    mapping = max((match for match in matches if match is not None), key=len, default=None)
    if mapping is None:
        raise _Refused(_mismatch(host, guest))
    # What is left over can only be an inner loop over the host's rows, as when a row's sum is broadcast back.
    if rest := [variable for variable in variables if variable not in mapping]:
        taken, inner = any(not index.variables.isdisjoint(host.inner) for index in mapping.values()), [*host.inner]
        if fits := is_consumer and not taken and len(rest) == len(inner):  # only then are sizes compared
            rest, inner = (sorted(each, key=lambda variable: variable.extent) for each in (rest, inner))
        if not fits or [v.extent for v in rest] != [v.extent for v in inner]:
            raise _Refused(
                "{consumer} uses each element many times, by broadcasting, so it is computed once and stored"
            )
        mapping.update(zip(rest, map(Index.of, inner)))
    return mapping


def _mismatch(host: Kernel, guest: Kernel) -> str:
    """Return the reason for not fusing, given that the guest does not read the host's elements one for one."""
    for write in host.writes:
        for read in (read for read in guest.reads if read.buffer is write.buffer):
            if any(index.lookups() for index in read.indices):
                return "{consumer} picks elements by index, so any of them may be needed at any time"
            if volume(write.variables) < write.buffer.type.size:
                return "{producer} writes only a part of the array, and {consumer} does not read just that part"
            if volume(read.variables) > write.buffer.type.size:
                return "{consumer} reads it through windows or padding, not element for element"
    return "{consumer} reads a slice or a rearrangement of it, not element for element"


def _digits(position: Index) -> list[tuple[int, Variable]]:
    terms = [(factor, atom) for atom, factor in position.terms.items() if isinstance(atom, Variable)]
    return sorted(terms, key=lambda term: (term[0], term[1].extent))


def _is_dense(position: Index) -> bool:
    """Return whether it counts through a range, once each, as its variables do."""
    digits, step = _digits(position), 1
    for factor, variable in digits:
        if factor != step:
            return False
        step *= variable.extent
    return len(digits) == len(position.terms)


def _match(mine: Index, theirs: Index) -> dict[Variable, Index] | None:
    """Return a one-to-one substitution that turns `mine` into `theirs`."""
    own, other = _digits(mine), _digits(theirs)
    if [(factor, v.extent) for factor, v in own] == [(factor, v.extent) for factor, v in other]:
        return {variable: Index.of(counterpart) for (_, variable), (_, counterpart) in zip(own, other)}
    if _is_dense(mine) and _is_dense(theirs) and volume(mine.variables) == volume(theirs.variables):
        counter = theirs - theirs.constant
        return {variable: counter // factor % variable.extent for factor, variable in own}
    return None


def _with_statement(host: Kernel, statement: Statement, inner_loops: bool) -> Kernel:
    """Place the statement in the earliest step that its reads and its write allow."""
    stores: dict[Buffer, list[tuple[int, Statement]]] = defaultdict(list)
    for number, step in enumerate(host.steps):
        for earlier in step.statements:
            stores[earlier.target.buffer].append((number, earlier))
    first, target = 0, statement.target
    for read in accesses([statement.value]):
        for number, earlier in stores.get(read.buffer, ()):
            if not _same_element(read, earlier.target):
                raise _Refused("{consumer} reads elements that other iterations write, as a transpose or a shift does")
            first = max(first, number + bool(earlier.combine))
    if host.product and any(a.buffer is target.buffer for a in accesses([host.product.left, host.product.right])):
        raise _Refused("{consumer} overwrites an array that the convolution or matrix product is still reading")
    for number, step in enumerate(host.steps):
        for access in accesses(root for s in step.statements for root in (s.target, s.value)):
            if access.buffer is target.buffer and not _interleaved(access, target):
                if not _same_element(access, target):
                    raise _Refused("{consumer} overwrites elements that other iterations still use")
                first = max(first, number + any(s.combine and s.target is access for s in step.statements))

    steps = list(host.steps)
    chosen = next((n for n in range(first, len(steps)) if steps[n].inner_loops == inner_loops), len(steps))
    if chosen == len(steps):
        steps.append(Step(inner_loops, ()))

    def forwarded(read: Access) -> object:
        if read.buffer not in stores:
            return read
        number, earlier = stores[read.buffer][-1]
        if number != chosen:
            return earlier.target
        return select(*earlier.value.operands) if is_masked(earlier.value) else earlier.value

    value = Rewriter(on_access=forwarded)(statement.value)  # type: ignore[arg-type]
    steps[chosen] = Step(inner_loops, (*steps[chosen].statements, statement._replace(value=value)))
    return replace(host, steps=tuple(steps))
