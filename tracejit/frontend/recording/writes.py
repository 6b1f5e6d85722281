"""Works out what a call stores in the arrays that it was given or captured.

A program stores only to elements that the user's code wrote, and only if every test of the call has held. Other threads
may be at work on the rest of the array. Each array gets its new contents in the cheapest of these ways that applies:

- Updates and scatters that need no mask stay as they are, and the back ends run them in place, in loops too.
- A few regions that are written again and again, such as the whole array, are computed aside and stored at the end.
- Each write becomes a `Store`, whose mask includes the tests. A loop runs only if they have held. If they need that
  loop, and it is short beside the array, it runs once for them and once more to write.
- The writes go to a copy, and the elements that have changed are stored at the end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.core.overlap import Separation
from tracejit.frontend.core.trace import Trace, refuse
from tracejit.frontend.core.tracer import Storage
from tracejit.frontend.core.views import Movements, Write
from tracejit.frontend.recording.branch_writes import BranchWrite, branch_write
from tracejit.frontend.recording.overlays import overlay
from tracejit.frontend.recording.region_writes import RegionWrite, make_conditional, region_write
from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.graph import BOOL, ArrayType, Node, Value, has_sizes, same_shape
from tracejit.ir.index import dense_strides, overlaps_itself
from tracejit.ir.ops.complex import imaginary_part, real_part
from tracejit.ir.ops.stores import cover
from tracejit.ir.sizes import value_of
from tracejit.ir.updates import updated_operand

_FEW = 8  # regions or writes, each of which may need a kernel of its own

_AnyWrite = Write | BranchWrite | RegionWrite


def written_arrays(environment: Environment) -> dict[str, Value]:
    """Return the final contents of each array that the call writes, by the guard function's name for the array."""
    storages = {}
    for name, tracer in environment.arrays.items():
        if (source := tracer.storage.written_at) is not None:
            if overlaps_itself(tracer.shape, tracer.storage.strides):
                refuse("this writes to an array whose elements overlap. Pass a copy of it.", source)
            environment.guard_function.require(f"{name}.flags.writeable")
            storages[name] = tracer.storage
    originals = [environment.trace.inputs[name][0] for name in storages]
    return dict(zip(storages, _Stores(environment.trace).finals(originals, list(storages.values()))))


class _Stores:
    """Adds the stores to a trace whose function has returned."""

    def __init__(self, trace: Trace) -> None:
        self._builder, self._gate = trace.builder, trace.tests.holds
        self._early: set[Node] | None = None
        self._contents = trace.array
        # Each write that becomes stores, with the array's first value, by the node that makes its result.
        self._replayed: dict[Node | None, list[tuple[Value, _AnyWrite]]] = defaultdict(list)
        self._snapshots: dict[Value, Value] = {}
        self._renamed: dict[Value, Value] = {}  # the result of each replayed write, as it lies in the array

    def finals(self, originals: Sequence[Value], storages: Sequence[Storage]) -> list[Value]:
        """Return the new contents of each array, given the value that it had when the call began."""
        traced = list(self._builder.nodes)
        regions = [self._choose(original, storage) for original, storage in zip(originals, storages)]
        if self._replayed or self._snapshots:
            self._rewrite(traced)
        finals = []
        for original, storage, paths in zip(originals, storages, regions):
            self._builder.source = storage.written_at or self._builder.source
            final = self._renamed.get(storage.value, storage.value)
            finals.append(self._write_back(original, final, paths) if paths else final)
        return finals

    def _choose(self, original: Value, storage: Storage) -> list[Movements]:
        """Chooses how an array is written, and returns the regions of it that are to be stored at the end."""
        writes = _writes_since(original, storage)
        if writes is not None:
            if writes and writes[0].is_whole:
                return [] if self._gate is None else [()]
            if not writes or (self._gate is None and all(write.is_plain for write in writes)):
                return []
            is_costly = value_of(sum(write.size for write in writes) - original.type.size) > 0  # either way is right
            if is_costly:
                paths = dict.fromkeys(write.region() for write in writes)
                sections = [path[0].section for path in paths if path and len(path) == 1 and type(path[0]) is ops.Slice]
                if cover(sections, original.shape):
                    return [()]
                if len(paths) <= _FEW and None not in paths:
                    return [path for path in paths if path is not None]
            # The tests need a copy with the early writes, so those are made twice.
            repeated = writes if is_costly else [write for write in writes if write.after.node in self._early_nodes()]
            if len(repeated) <= _FEW and all(self._may_replay(write, storage) for write in writes):
                for write in writes:
                    self._replayed[write.after.node].append((original, write))
                return []
        self._builder.source = storage.written_at or self._builder.source
        self._snapshots[original] = ops.Snapshot()(original)
        return [(real_part,), (imaginary_part,)] if is_complex(original.dtype) else [()]

    def _may_replay(self, write: _AnyWrite, storage: Storage) -> bool:
        if not isinstance(write, RegionWrite):
            return True
        if not write.is_plain or write.after.node not in self._early_nodes():
            return write.is_plain
        # The sizes decide whether it works on a copy. In another layout than that, its sums could round otherwise.
        return same_shape(storage.strides, dense_strides(write.after.shape)) and write.is_worth_repeating

    def _early_nodes(self) -> set[Node]:
        """Return the nodes that must see every write before them, even on a call that goes on to fail a test.

        These are the tests, and whatever comes before the last test and cannot be run on nonsense.
        """
        if self._early is None:
            self._early, last = set(), self._gate and self._gate.node
            for node in reversed(self._builder.nodes if last else ()):
                is_sensitive = self._early and (node.op.is_library or node.op.regions)
                if node is last or is_sensitive or node in self._early:
                    self._early.add(node)
                    self._early.update(value.node for value in node.inputs if value.node)
        return self._early

    def _rewrite(self, traced: list[Node]) -> None:
        """Put the snapshots first, and then each replayed store after its write and after all the tests."""
        builder, early = self._builder, self._early_nodes() if self._replayed else set()
        first = next((number for number, node in enumerate(traced) if node in self._replayed), len(traced))
        for node in traced if self._snapshots else ():
            _rename(node, self._snapshots)
        builder.nodes[:] = builder.nodes[len(traced) :] + traced[:first]
        overlays: dict[Value, Value] = {}
        for node in filter(early.__contains__, traced[first:]):
            _rename(node, overlays)
            builder.nodes.append(node)
            builder.source = node.source
            if node in self._replayed and (value := overlay(node, self._contents)) is not None:
                overlays[node.outputs[0]] = value
        current: dict[Value, Value] = {}
        for node in traced[first:]:
            if node not in early:
                _rename(node, self._renamed)
                builder.nodes.append(node)
            replayed = self._replayed.get(node, [])
            if regions := [(original, write.after) for original, write in replayed if isinstance(write, RegionWrite)]:
                self._replay_region(node, node in early, regions, current)
            for original, write in replayed:
                if isinstance(write, RegionWrite):
                    continue
                builder.source, value = node.source, current.get(original, original)
                for store, operands, mask in write.edits():
                    part, *indices = map(self._renamed.get, operands, operands)
                    value = store(value, part, self._gated(mask and self._renamed.get(mask, mask)), *indices)
                current[original] = self._renamed[write.after] = value

    def _replay_region(
        self, node: Node, is_early: bool, written: list[tuple[Value, Value]], current: dict[Value, Value]
    ) -> None:
        """Make a loop or branch work on the arrays themselves, once the tests have held. An early one is copied.

        `written` has each array's first value, and the result of the node that is its contents afterwards.
        """
        operands, self._builder.source = [*map(self._renamed.get, node.inputs, node.inputs)], node.source
        for original, after in written:
            operands[updated_operand(after) or 0] = current.get(original, original)
        late = self._builder.add(node.op, tuple(operands))[0].node if is_early else node
        assert late is not None
        late.inputs = tuple(operands)
        if self._gate is not None:
            make_conditional(late, self._gate)
        for original, after in written:
            current[original] = self._renamed[after] = late.outputs[node.outputs.index(after)]

    def _write_back(self, original: Value, final: Value, paths: list[Movements]) -> Value:
        stored = original
        for path in paths:
            part, mask = _seen_through(path, final), None
            if original in self._snapshots:
                mask = ops.apply("bits_differ", part, _seen_through(path, self._snapshots[original]))
            stored = ops.Store(path)(stored, part, self._gated(mask))
        return stored

    def _gated(self, mask: Value | None) -> Value:
        if mask is None:
            return self._gate or ops.full(True, ArrayType((), BOOL))
        return mask if self._gate is None else mask & ops.broadcast(self._gate, mask.shape)


def _writes_since(start: Value, storage: Storage) -> list[_AnyWrite] | None:
    """Return the writes that lead from `start`, or from the last that covered the array, to its final contents.

    None means that something, such as a library call, has changed elements without saying which.
    """
    found, value = [], storage.value
    while value is not start:
        write: _AnyWrite | None = storage.writes.get(value)
        if write is None and (before := storage.rebound.get(value)) is not None:
            write = branch_write(before, value) if storage.has_plain_writes else None
            write = write or region_write(before, value, storage.has_plain_writes)
        if write is None:
            return None
        found.append(write)
        value = start if write.is_whole else write.before
    return found[::-1]


def _rename(node: Node, names: dict[Value, Value]) -> None:
    node.inputs = tuple(map(names.get, node.inputs, node.inputs))


def _seen_through(path: Movements, value: Value) -> Value:
    return reduce(lambda seen, op: op(seen), path, value)


def require_separation(environment: Environment) -> None:
    """Add the line that refuses a call in which a written array shares memory with another."""
    guard_function = environment.guard_function
    places = [tracer.storage.written_at for tracer in environment.arrays.values()]
    sources = {position: source for position, source in enumerate(places) if source is not None}
    if sources and len(environment.arrays) > 1:
        arrays = [
            *environment.arrays,
            *environment.copied,
        ]  # they are distinct objects, so they are apart if each owns its memory
        has_views = " or ".join(f"{name}.base is not None" for name in arrays)
        labels, trace = [guard_function.labels.get(name, name) for name in arrays], environment.trace
        layouts = [(x.shape, x.element_strides) for x in environment.arrays.values()]
        separation = Separation(sources, labels, trace.options.joined, bool(trace.sizes.values) and has_sizes(layouts))
        guard_function.add(f"if {has_views}: {guard_function.constant(separation)}({', '.join(arrays)})")
