"""Vector loads and stores, none of which leaves its buffer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.masks import LiveLanes, first_lanes, last_lanes, load_masked, store_masked
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import (
    INT32,
    StackSlot,
    Vector,
    call,
    constant,
    intrinsic,
    joined,
    lane_numbers,
    llvm_type,
    loop,
    on_stack,
    select,
)
from tracejit.ir.sizes import Size, maximum, minimum, same
from tracejit.ir.target import CpuTarget

_WIDEST_SHUFFLED_STRIDE = 3
_LANES_PER_BASE = 3  # that an x86 address reaches from a base and a step
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class CpuAddress:
    """The elements base[offsets]. Only the first `active` of the `lanes` count.

    `offsets` has every lane, or else lane 0 alone and a `stride`. Where `mask` is false an offset may be
    anything; `span` is then the least and greatest offset that is safe to read. With `live`, only those lanes count.
    """

    base: Pointer
    offsets: Vector
    stride: int | None
    lanes: int
    active: int
    mask: Vector | None = None
    span: tuple[int, int] = (0, 0)
    live: LiveLanes | None = None

    def load(self) -> Vector:
        if self.mask is None:
            return self._load_all()
        if self.stride is None or same(self.stride, 0):
            return select(self.mask, replace(self, offsets=self._clamped(self.offsets))._load_all(), 0)
        builder, reach = self.base.builder, self.stride * (self.active - 1)
        result = StackSlot(constant(builder, 0, self.base.dtype, self.lanes))
        if self.mask.lanes == 1:
            with builder.if_then(self.mask.value):
                result.set(self._load_all())
            return result.get()
        # A masked lane nearly always lands elsewhere in the buffer, where reading it does no harm.
        low, high = self.span[0] - minimum(reach, 0), self.span[1] - maximum(reach, 0)
        with builder.if_else(((self.offsets >= low) & (self.offsets <= high)).value, likely=True) as (safe, edge):
            with safe:
                result.set(replace(self, live=None)._load_all())
            with edge:
                lanes = stack_array(builder, self.base.dtype, self.lanes)
                with loop(builder, 0, self.lanes) as lane:
                    (lanes + lane).store((self.base + self._clamped(self.offsets + lane * self.stride)).load())
                result.set(lanes.load(self.lanes))
        return select(self.mask, result.get(), 0)

    def store(self, vector: Vector) -> None:
        vector, builder = vector.splat(self.lanes), vector.builder
        if self.mask is not None and self.mask.lanes > 1 and self.live is not None:
            replace(self, mask=None).store_where(self.mask, vector)
        elif self.mask is not None and self.mask.lanes > 1:
            for lane in range(self.active):
                with builder.if_then(self.mask.shuffle([lane]).value):
                    self._element(lane).store(vector.shuffle([lane]))
        elif self.mask is not None:
            with builder.if_then(self.mask.value):
                replace(self, mask=None).store(vector)
        elif self.live is not None:
            self._store_live(vector, self.live)
        elif self._has_stride(1):
            self._element(0).store(vector.shuffle(range(self.active)))
        elif self._has_stride(-1):
            self._element(self.active - 1).store(vector.shuffle(range(self.active)[::-1]))
        else:
            for lane, element in enumerate(self._elements()):
                element.store(vector.shuffle([lane]))

    def store_where(self, chosen: Vector, vector: Vector) -> None:
        """Stores the lanes that are `chosen`, and does not touch the others' memory."""
        builder = vector.builder
        if chosen.lanes == 1:
            with builder.if_then(chosen.value):
                self.store(vector)
            return
        chosen = chosen if self.mask is None else chosen & self.mask
        packed = self._bits(chosen)
        every = packed.type((1 << self.active) - 1) if self.live is None else self._bits(self.live.mask)
        packed = builder.and_(packed, every)
        with builder.if_else(builder.icmp_unsigned("==", packed, every)) as (whole, some):
            with whole:
                replace(self, mask=None).store(vector)
            with some:
                self._store_lanes(packed, vector.splat(self.lanes))

    def _has_stride(self, stride: int) -> bool:
        return self.stride is not None and same(self.stride, stride)

    def _bits(self, mask: Vector) -> ir.Value:
        return mask.builder.bitcast(mask.value, ir.IntType(self.lanes))

    def _store_live(self, vector: Vector, live: LiveLanes) -> None:
        backwards = range(self.lanes)[::-1]
        if self._has_stride(1):
            store_masked(self._element(0), vector, live.mask)
        elif self._has_stride(-1):
            store_masked(self._element(self.lanes - 1), vector.shuffle(backwards), last_lanes(live.count, self.lanes))
        else:
            self._store_lanes(self._bits(live.mask), vector)

    def _store_lanes(self, packed: ir.Value, vector: Vector) -> None:
        """Visit the set bits of `packed`, which costs one mispredicted branch where a test of each would cost many."""
        builder, kind = vector.builder, packed.type
        (values := stack_array(builder, self.base.dtype, self.lanes)).store(vector)
        if self.stride is None:
            (offsets := stack_array(builder, self.offsets.dtype, self.lanes)).store(self.offsets)
        with builder.if_then(builder.icmp_unsigned("!=", packed, kind(0))):
            before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(body)
            builder.position_at_end(body)
            left = builder.phi(kind)
            number = call(builder, f"llvm.cttz.i{self.lanes}", kind, [left, ir.IntType(1)(1)])
            number = (builder.zext if self.lanes < 64 else builder.trunc)(number, ir.IntType(64))
            lane = Vector(builder, number, np.dtype(np.int64))
            if self.stride is None:
                offset = (offsets + lane).load().convert(np.int64)
            else:
                offset = self.offsets + lane * self.stride
            (self.base + offset).store((values + lane).load())
            rest = builder.and_(left, builder.sub(left, kind(1)))
            left.add_incoming(packed, before)
            left.add_incoming(rest, builder.block)
            builder.cbranch(builder.icmp_unsigned("!=", rest, kind(0)), body, after)
            builder.position_at_end(after)

    def _clamped(self, offsets: Vector) -> Vector:
        return intrinsic("smax", intrinsic("smin", offsets, self.span[1]), self.span[0])

    def _element(self, lane: int) -> Pointer:
        if self.stride is None:
            return self.base + self.offsets.shuffle([lane]).convert(np.int64)
        return self.base + (self.offsets + lane * self.stride)

    def _elements(self) -> Iterator[Pointer]:
        """Yield each active lane's address. The multiples of a symbolic stride would not all fit in registers."""
        if type(self.stride) is not Size:
            yield from map(self._element, range(self.active))
            return
        start, step = replace(self._element(0), dtype=_BYTE), self.stride * self.base.dtype.itemsize
        for lane in range(self.active):
            if lane % _LANES_PER_BASE == 0:
                start = (start + step * min(lane, _LANES_PER_BASE)).anchored()
            yield replace(start + step * (lane % _LANES_PER_BASE), dtype=self.base.dtype)

    def _load_all(self) -> Vector:
        stride = self.stride
        if self._has_stride(0) or self.active == 1:
            return self._element(0).load()
        if self.live is not None:
            return self._load_live(self.live)
        # Spare lanes must not repeat the last lane: for AVX-512, LLVM 22 miscompiles some shuffles of that form, and
        # never finishes others.
        spare = self.lanes - self.active
        if type(stride) is int and abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            lowest = 0 if stride > 0 else self.active - 1
            run = self._element(lowest).load(abs(stride) * (self.active - 1) + 1)
            positions = [(lane - lowest) * stride for lane in range(self.active)]
            return run.shuffle(positions + [run.lanes] * spare, self.filler(run.lanes) if spare else None)
        elements = [element.load() for element in self._elements()]
        return joined(elements + [self.filler(1)] * spare)

    def filler(self, lanes: int) -> Vector:
        """Return what spare lanes hold: a number that sends no arithmetic down a slow path."""
        number = self.live.filler if self.live else 1
        return constant(self.base.builder, number * (self.base.dtype.kind == "f"), self.base.dtype, lanes)

    def _load_live(self, live: LiveLanes) -> Vector:
        builder, stride, lanes = self.base.builder, self.stride, self.lanes
        if self._has_stride(1):
            return load_masked(self._element(0), live.mask, self.filler(lanes))
        if type(stride) is int and abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            width, count = abs(stride) * lanes, (live.count - 1) * abs(stride) + 1
            first, mask = (0, first_lanes(count, width)) if stride > 0 else (width - 1, last_lanes(count, width))
            run = load_masked(self._element(0) + -first, mask, self.filler(width))
            return run.shuffle([first + lane * stride for lane in range(lanes)])
        if stride is None:  # the spare lanes read the first one's element
            offsets = select(live.mask, self.offsets, self.offsets.shuffle([0]))
            return replace(self, offsets=offsets, live=None)._load_all()
        result = StackSlot(self.filler(lanes))
        with loop(builder, 0, live.count) as lane:
            here = lane_numbers(builder, np.int32, lanes).equal(lane.convert(np.int32))
            result.set(select(here, (self.base + (self.offsets + lane * stride)).load(), result.get()))
        return result.get()


def stream(start: Pointer, vector: Vector, target: CpuTarget) -> None:
    """Store whole cache lines without first reading them. A fence must follow before another thread looks."""
    builder, size = start.builder, target.vector_bytes
    address = Vector(builder, builder.ptrtoint(start.value, ir.IntType(64)), np.dtype(np.int64))
    with builder.if_else((address & size - 1).equal(0).value, likely=True) as (aligned, unaligned):
        with aligned:
            store = builder.store(vector.value, builder.bitcast(start.value, vector.value.type.as_pointer()), size)
            store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        with unaligned:
            start.store(vector)


def stack_array(builder: ir.IRBuilder, dtype: np.dtype, count: int, alignment: int = 64) -> Pointer:
    """Reserve `count` elements of the stack as one array, since LLVM leaves a counted allocation in memory."""
    memory = on_stack(builder, ir.ArrayType(ir.IntType(8), count * dtype.itemsize))
    memory.align = alignment
    return Pointer(builder, builder.bitcast(memory, ir.IntType(8).as_pointer()), dtype)


def table(builder: ir.IRBuilder, numbers: np.ndarray) -> Pointer:
    """Return a constant array in the kernel's object code."""
    kind = ir.ArrayType(llvm_type(numbers.dtype), numbers.size)
    memory = ir.GlobalVariable(builder.module, kind, builder.module.get_unique_name("table"))
    memory.initializer, memory.global_constant, memory.linkage = kind(numbers.ravel().tolist()), True, "private"
    memory.align = 64
    return Pointer(builder, builder.bitcast(memory, ir.IntType(8).as_pointer()), numbers.dtype)


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose a square block in registers: each round swaps one bit of the row and lane numbers."""
    count, rows = len(rows), list(rows)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane + bit for lane in range(count)]
        for row in (row for row in range(count) if not row & bit):
            first, second = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = first.shuffle(low, second), first.shuffle(high, second)
    return rows
