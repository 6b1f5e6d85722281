"""Barriers, shuffles and votes."""

import numpy as np

from ..errors import Fault, Refusal
from ..scheduler import WARP
from .registry import instruction

DIVERGENT_WARP = "divergent warp collective: not every thread of the warp arrived"
FULL_MASK = 0xFFFFFFFF


def ballot(flags):
    """For each thread, its warp's flags as the bits of a word."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(WARP)


def member_check(operands, text):
    """A function that returns the member masks, having checked them against the threads that arrived."""
    operands.gathers = "warp"
    read = operands.reader(text, "b32")

    def check(registers, batch):
        members = read(registers)
        if len(members) == 1 and members[0] == FULL_MASK:
            batch.require_whole_groups(WARP, DIVERGENT_WARP)
            return members
        outsider = members >> batch.all_threads % WARP & 1 == 0
        wrong = batch.active & (outsider | (members & ~ballot(batch.active) != 0))
        if wrong.any():
            raise Fault(f"divergent warp collective: the member mask of {batch.describe(wrong.argmax())} is wrong")
        return members

    return check


@instruction(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?")
def barrier(operands):
    if operands.texts != ["0"]:
        raise Refusal("only barrier 0, for the whole block, is emulated")
    operands.gathers = "block"

    def step(registers, batch):
        batch.require_whole_groups(batch.block_size, "divergent barrier: not every thread of the block arrived")
        batch.shared.pass_barrier(batch.active[:: batch.block_size])

    return step


@instruction(r"bar\.warp\.sync")
def warp_barrier(operands):
    return member_check(operands, *operands.expect(1))


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(operands, mode):
    destinations, *sources, mask = operands.expect(5)
    destination, _, predicate = destinations.partition("|")
    read_value = operands.reader(sources[0], "b32")
    read_offset, read_limits = (operands.reader(source, "s32") for source in sources[1:])
    check = member_check(operands, mask)
    write, write_predicate = operands.writer([destination], "b32"), operands.writer([predicate or "_"], "pred")

    def step(registers, batch):
        members = check(registers, batch)
        lane, offset, limits = batch.all_threads & 31, read_offset(registers) & 31, read_limits(registers)
        segment = limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        match mode:
            case "up":
                source = lane - offset
            case "down":
                source = lane + offset
            case "bfly":
                source = lane ^ offset
            case "idx":
                source = lane & segment | offset & ~segment
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, lane)
        if (members != FULL_MASK).any() and (batch.active & (members >> source & 1 == 0)).any():
            raise Fault("divergent warp collective: a shuffle reads a lane outside its member mask")
        value = read_value(registers)
        write(registers, [value[batch.all_threads - lane + source] if len(value) > 1 else value])
        write_predicate(registers, [valid])

    return step


@instruction(r"vote\.sync\.(all|any)\.(pred)")
@instruction(r"vote\.sync\.(ballot)\.(b32)")
def vote(operands, mode, kind):
    destination, source, mask = operands.expect(3)
    read, check = operands.reader(source, "pred"), member_check(operands, mask)
    write = operands.writer([destination], kind)

    def step(registers, batch):
        members = check(registers, batch)
        votes = ballot(read(registers) & batch.active) & members
        write(registers, [{"all": votes == members, "any": votes != 0, "ballot": votes}[mode]])

    return step
