"""Joins two chains that sweep the same tiles, one along the rows and one down the columns, so that both use one sweep.

The gradients of a product's two operands are such a pair. Joined, a task has to take a whole matrix of the stack. That
suits only a CPU with few threads, and changes no bit of the results, so the number of threads may decide it.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Dot, Rewriter, walk
from tracejit.ir.index import Index, ceil_divide, position, unravel, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import same
from tracejit.ir.target import CpuTarget, Target
from tracejit.passes.kernels.sweeps import by_dependence, conflict

_REACH = 64  # kernels between the two
_MOST_ORDERS = 24  # of the axes of the stack, that are tried
_FEWEST_FEATURES = 16  # which fill the lanes of a sum down the columns


def join_chain_pairs(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Return the kernels with each such pair joined. They must be flat."""
    if not isinstance(target, CpuTarget):
        return kernels
    order: list[Kernel] = []
    for kernel in kernels:
        for place in reversed(range(max(len(order) - _REACH, 0), len(order))) if _may_join(kernel) else ():
            other = order[place]
            if _may_join(other) and (joined := _joined(other, kernel, target) or _joined(kernel, other, target)):
                before, after = by_dependence(other, order[place + 1 :])
                if not any(conflict(each, kernel) for each in [other, *after]):
                    order[place:] = [*before, joined, *after]
                    break
        else:
            order.append(kernel)
    return order


def _may_join(kernel: Kernel) -> bool:
    return bool(kernel.chain and not kernel.chain.across) and sum(step.inner_loops for step in kernel.steps) == 1


def _dots(kernel: Kernel) -> set[Dot]:
    return {x for x in walk(statement.value for statement in kernel.statements) if isinstance(x, Dot)}


@choice
def _keeps_threads_busy(tasks: int, threads: int) -> bool:
    """Return whether they idle for less than the share of the work that joining saves."""
    return tasks >= 3 * threads or 3 * ceil_divide(tasks, threads) * threads <= 4 * tasks


def _joined(host: Kernel, guest: Kernel, target: CpuTarget) -> Kernel | None:
    """Return the host with the guest over its own variables, if the guest only takes products of the host's tiles."""
    assert host.chain is not None and guest.chain is not None
    row, feature, (*outer, column) = guest.chain.row, guest.chain.feature, host.inner
    if {dot.depth for dot in _dots(guest)} != {dot.depth for dot in _dots(host)} or len(guest.inner) > 1:
        return None
    if feature is None or any(s.combine and feature not in s.value.variables for s in guest.statements):
        return None
    batch = [v for v in host.axes if v not in (host.chain.row, host.chain.feature)]
    stack = [v for v in guest.axes if v not in (row, feature)]
    extents = (volume(stack), volume(batch + outer)), (row.extent, column.extent)
    if not all(same(*pair) for pair in (*extents, (guest.inner[0].extent, host.chain.row.extent))):
        return None
    for order in itertools.islice(itertools.permutations(stack), _MOST_ORDERS):
        mapping = dict(zip(order, unravel(position(batch + outer), [v.extent for v in order])))
        mapping |= {row: Index.of(column), guest.inner[0]: Index.of(host.chain.row)}
        moved = guest.rewritten(Rewriter(mapping), axes=(*batch, *outer, column, feature), inner=(host.chain.row,))
        if moved.chain and _dots(moved) == _dots(host):
            if feature.extent < _FEWEST_FEATURES or not _keeps_threads_busy(volume(batch), target.threads):
                return None
            across = replace(moved, chain=replace(moved.chain, row=column))
            sources = (*dict.fromkeys(host.sources + guest.sources),)
            return replace(host, chain=replace(host.chain, across=across), sources=sources)
    return None
