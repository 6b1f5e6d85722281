"""Finds the loops that tracing has unrolled, from the order of a graph's operations alone.

Source lines play no part, so operations that are written out, applied in a loop or read from a model file get the same
plan. Each operation becomes one character of a string. Adjacent copies of a substring are merged into one, shortest
first, until none is left. Inner loops thus shrink to one iteration each, whatever their trip counts, and then the
iterations of the loop around them match too.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.graph import Node
from tracejit.ir.ops.movement import StridedMovement
from tracejit.ir.ops.rotation import Rotate
from tracejit.ir.sizes import Size, lowest

_LEAST_ITERATIONS = 12
# A network's layers repeat too, but it is better compiled whole, since layouts spread through it.
_LEAST_NETWORK_ITERATIONS = 512
_NESTING = 4  # a loop with few iterations counts if the loops around it bring it to this many times the least
_MOST_UNROLLED = 96  # operations of a loop that is better left as it is, since they can fuse
_MOST_TRIP_COUNTS = 3  # of a loop that stays unrolled, since each needs a kernel of its own
_MOST_UNMATCHED = 512  # operations of one kind outside loops, beyond which they count as an irregular loop's
_PER_LAYER = 32  # further ones that a layer's normalisation, activation and optimiser may add
_MOST_LAYERS = 3 * _LEAST_NETWORK_ITERATIONS  # counting each one's two gradients. Any more come from a loop.
_LARGE_PRODUCT = 1 << 19  # multiplications, from which BLAS beats a plain sum despite the call
_PHRASE = 4  # operations in a row that show an irregular loop, if they keep recurring
# For lining up a first or last iteration with its neighbour, all in operations.
_LONGEST_ALIGNED, _MOST_SKIPPED, _LEAST_MATCHED = 1024, 8, 3
_PERIODS = (4, 16, 64, 256, 1024, 4096)
_MOST_COMPARISONS = 1 << 25  # in one search for repeats, which bounds its time


class Site(NamedTuple):
    """A place in a loop's body. The nodes that it has in different iterations share it."""

    group: Hashable  # the same for the copies that an unrolled inner loop makes of one operation
    copy: Hashable  # tells those copies apart


class _Repeat(NamedTuple):
    """Adjacent copies of a sequence of operations."""

    starts: list[int]  # the position of each copy's first operation
    stop: int
    period: int  # the length of a copy, with its own repeats merged


def is_view(node: Node) -> bool:
    """Return whether a node only rearranges its operand, in a way that an offset and strides can express."""
    return isinstance(node.op, StridedMovement)


def _multiplications(node: Node) -> int:
    """Return the work of a matrix product. A convolution always counts as a large one."""
    if not isinstance(op := node.op, ops.Contract):
        return _LARGE_PRODUCT * isinstance(op, ops.Conv)
    return math.prod(op.extents(*[operand.shape for operand in node.inputs]).values())


def _irregular_beside_layers(text: str, sites: list[Site | None], least: int, operations: list[Node]) -> set[int]:
    """Return the positions in irregular loops, given that each large product may bring a layer's operations with it.

    Whether a product is large is asked only if that can matter, since it is a guard.
    """

    @cache
    def given(layers: int) -> set[int]:
        return _in_irregular_loops(text, sites, least + _PER_LAYER * (layers if layers < _MOST_LAYERS else 0))

    if not given(0):
        return given(0)
    works = [*map(_multiplications, operations)]
    fewest = sum(lowest(work) >= _LARGE_PRODUCT for work in works)
    most = sum(type(work) is Size or work >= _LARGE_PRODUCT for work in works)
    if most < _MOST_LAYERS and given(fewest) == given(most):
        return given(most)
    return given(sum(work >= _LARGE_PRODUCT for work in works))


def find_sites(nodes: Sequence[Node], is_network: bool = False, apart: Container[Node] = ()) -> dict[Node, Site]:
    """Return the site of each node that lies in a loop, which those that are `apart` never do.

    A graph with a convolution is always taken for a network.
    """
    # Views and constants are left out, since the simplifier shares them between iterations.
    operations = [node for node in nodes if node.inputs and not is_view(node) and node not in apart]
    is_network = is_network or any(type(node.op) is ops.Conv for node in operations)
    least = _LEAST_NETWORK_ITERATIONS if is_network else _LEAST_ITERATIONS
    sites = _sites_of_operations(operations, least)
    # What a loop has collected is often joined in one go.
    joins = [node for node in operations if len(node.inputs) >= least and type(node) is Node]
    sites |= {node: Site(node, 0) for node in joins if node not in sites}
    if sites:
        _add_feeders(nodes, sites)
    elif sum(map(is_view, nodes)) < _NESTING * least:
        return sites
    # A loop may do nothing but collect views.
    used = {value for node in nodes for value in node.inputs}
    returned = [node for node in nodes if is_view(node) and node.outputs[0] not in used]
    return sites | {node: Site(type(node.op).__name__, 0) for node in returned if len(returned) >= least}


def _kind(node: Node) -> Hashable:
    """Return what an operation has in common with its copies in other iterations, whose shapes may differ."""
    op = node.op
    return op if type(op) is ops.Map else type(op).__name__, node.outputs[0].dtype


def _sites_of_operations(operations: list[Node], least: int) -> dict[Node, Site]:
    letters: dict[Hashable, str] = {}
    text = "".join([letters.setdefault(_kind(node), chr(len(letters))) for node in operations])
    if max(Counter(text).values(), default=0) < least:
        return {}
    groups, repeats = _merge_repeats(text)
    loops = defaultdict(list)
    for repeat in repeats:
        loops[groups[repeat.starts[0]], repeat.period].append(repeat)
    is_looping, starts, rolled = bytearray(len(text)), set[int](), list[_Repeat]()
    for runs in loops.values():
        counts = [len(run.starts) for run in runs]
        if max(counts) < least and sum(counts) < _NESTING * least:
            continue
        longest = max(runs, key=lambda run: run.stop - run.starts[0])
        is_short = longest.stop - longest.starts[0] <= _MOST_UNROLLED and len(set(counts)) <= _MOST_TRIP_COUNTS
        if is_short and all(map(_fuses, operations[longest.starts[0] : longest.stop])):
            continue
        for run in runs:
            is_looping[run.starts[0] : run.stop] = b"\1" * (run.stop - run.starts[0])
            if max(counts) >= least or not is_short:  # or else it is a part of the body of the loop around it
                starts.update(run.starts)
                rolled.append(run)
    sites: list[Site | None] = [None] * len(text)
    copies: dict[int, int] = {}
    for position, group in enumerate(groups):
        if position in starts:
            copies = {}
        if is_looping[position]:
            copies[group] = copy = copies.get(group, -1) + 1
            sites[position] = Site(group, copy)
    for run in sorted(rolled, key=lambda run: -run.period):
        _add_ragged_ends(text, run, sites)
    for position in _irregular_beside_layers(text, sites, least, operations):
        sites[position] = Site(text[position], 0)
    return {node: site for node, site in zip(operations, sites) if site is not None}


def _in_irregular_loops(text: str, sites: list[Site | None], least: int) -> set[int]:
    """Return the positions without a site that lie in loops whose iterations differ, as when a body has branches.

    Such a loop has no adjacent copies. It shows as a long run that is mostly made of the same few short phrases.
    """
    unmatched = [position for position, site in enumerate(sites) if site is None]
    letters = Counter(text[position] for position in unmatched)
    found = {position for position in unmatched if letters[text[position]] > max(_MOST_UNMATCHED, least)}
    phrases = [text[position : position + _PHRASE] for position in range(len(text))]
    counts = Counter(phrases)
    common = [position for position, phrase in enumerate(phrases) if counts[phrase] >= least]
    runs: list[list[int]] = []
    for position in common:
        if not runs or position - runs[-1][-1] > _MOST_SKIPPED + _PHRASE:
            runs.append([])
        runs[-1].append(position)
    for run in runs:
        rest = [position for position in range(run[0], min(run[-1] + _PHRASE, len(text))) if sites[position] is None]
        if len(rest) > _MOST_UNROLLED and 2 * len(run) >= run[-1] - run[0]:
            found.update(rest)
    return found


def _fuses(node: Node) -> bool:
    """Return whether a run of such nodes can be one kernel. A store can, if each is to another argument."""
    if type(node.op) is ops.Store:
        return node.inputs[0].node is None
    if type(node.op) is ops.Gather:  # of one number, such as a polynomial's next coefficient
        return not node.outputs[0].shape
    return isinstance(node.op, ops.Map | ops.Cast | Rotate)


def _add_ragged_ends(text: str, run: _Repeat, sites: list[Site | None]) -> None:
    """Give sites to a loop's first and last iterations, which simplification has often left unlike the others."""
    first, last = range(run.starts[0], run.starts[1]), range(run.starts[-1], run.stop)
    before, after = range(first.start - 1, -1, -1), range(last.stop, len(text))
    for outside, iteration in ((before, first[::-1]), (after, last)):
        gap = list(itertools.takewhile(lambda position: sites[position] is None, outside[: 3 * len(iteration)]))
        if not gap or len(iteration) > _LONGEST_ALIGNED:
            continue
        # Both run away from the loop, and the alignment ends at the first long part that does not match.
        model = list(iteration) * -(-len(gap) // len(iteration))
        done = 0
        for ours, theirs, length in _alignment("".join(text[p] for p in gap), "".join(text[p] for p in model)):
            for position in gap[done:ours]:
                sites[position] = Site(position, 0)
            for position, counterpart in zip(gap[ours : ours + length], model[theirs:]):
                sites[position] = sites[counterpart]
            done = ours + length


def _alignment(ours: str, theirs: str) -> Iterator[tuple[int, int, int]]:
    """Yield the start in each text and the length of matching blocks, skipping as little as possible between them."""
    skips = sorted(itertools.product(range(_MOST_SKIPPED), repeat=2), key=sum)
    here = there = 0
    while here < len(ours):
        for mine, yours in skips:
            start, other = here + mine, there + yours
            length = sum(itertools.takewhile(bool, map(operator.eq, ours[start:], theirs[other:])))
            if length >= (_LEAST_MATCHED if mine or yours else 2):
                break
        else:
            return
        yield start, other, length
        here, there = start + length, other + length


def _merge_repeats(text: str) -> tuple[list[int], list[_Repeat]]:
    """Return, for each position, the first one that it has been merged with, and every repeat that was found."""
    groups, repeats = list(range(len(text))), list[_Repeat]()
    positions = list(range(len(text) + 1))  # in the original text, of each letter that is left and of the end
    for longest in _PERIODS:
        while len(text) * longest <= _MOST_COMPARISONS or longest <= _PERIODS[2]:
            pieces, kept, done = [], list[int](), 0
            for match in re.finditer(rf"(?s)(.{{1,{longest}}}?)\1++", text):
                (start, stop), period = match.span(), len(match[1])
                repeats.append(_Repeat(positions[start:stop:period], positions[stop], period))
                body = positions[start : start + period]
                for number, position in enumerate(positions[start + period : stop]):
                    groups[position] = body[number % period]
                pieces.append(text[done : start + period])
                kept += positions[done : start + period]
                done = stop
            if not done:
                break
            text, positions = "".join(pieces) + text[done:], kept + positions[done:]
        if 2 * longest >= len(text):
            break
    for position, earlier in enumerate(groups):
        groups[position] = groups[earlier]
    return groups, repeats


def _add_feeders(nodes: Sequence[Node], sites: dict[Node, Site]) -> None:
    """Put each view and constant into the loop of the first node that uses it."""
    first_uses: dict[Node, tuple[Node, int]] = {}
    for node in reversed(nodes):
        if (not node.inputs or is_view(node)) and node in first_uses:
            user, place = first_uses[node]
            if (site := sites.get(user)) is not None:
                is_joined = site.group is user  # all the parts of one join come from the same place
                sites[node] = Site((site.group, 0 if is_joined else place), site.copy)
        for place, value in enumerate(node.inputs):
            if value.node is not None:
                first_uses[value.node] = node, place
