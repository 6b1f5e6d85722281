"""Hopper's products by four warps together, and the barrier that also votes.

A product is computed when it starts. Its tiles are read again when it is waited for, so a write to them in between is
seen as a race. Touching its registers too early goes unseen, and so does a missing fence.
"""

import numpy as np

from ..access import LOAD
from ..errors import Fault, Refusal
from ..memory import transfer
from ..operands import elements, table
from ..scheduler import WARP
from .registry import instruction
from .tensor import HALF_LEFT, TF32_LEFT, numbers

GROUP = 4 * WARP
DIVERGENT_GROUP = "divergent warpgroup: not every thread of the four warps arrived"


def chunk_addresses(descriptors, size, transposed):
    """The address of each 16 bytes of a tile of `size` rows or columns, 32 bytes deep, for each warpgroup.

    They are listed by row and then depth, or if the tile is transposed by depth and then row.
    """
    start, leading, stride = ((descriptors[:, None, None] >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if (descriptors >> 46 != 1 << 16).any():
        raise Fault("only tiles with a swizzle of 128 bytes and no base offset are emulated", "NOT_SUPPORTED")
    line, chunk = np.ogrid[:16, : size // 8] if transposed else np.ogrid[:size, :2]
    plain = start + line // 8 * stride + line % 8 * 128 + chunk // 8 * leading + chunk % 8 * 16
    return (plain ^ (plain >> 7 & 7) << 4).reshape(len(descriptors), -1)


def read_chunks(batch, addresses, threads):
    """The words at each warpgroup's addresses, fetched by its threads in turn."""
    rounds = []
    for first in range(0, addresses.shape[1], GROUP):
        rounds.append(np.zeros((batch.size, 4), np.uint32))
        spread = addresses[:, (first + np.arange(GROUP)) % addresses.shape[1]].ravel()
        transfer(batch, "shared", LOAD, spread, threads, rounds[-1])
    return np.concatenate([each.reshape(-1, GROUP, 4) for each in rounds], axis=1)[:, : addresses.shape[1]]


def in_flight(batch):
    """The tiles of each committed group of products, oldest first, and last those of the open group."""
    return vars(batch).setdefault("products", [[]])


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k8\.f32\.(tf32)\.tf32")
@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(f16|bf16)\.\2")
def start_product(operands, columns, kind):
    sums, left, right, adds, *flags = operands.texts
    columns, in_registers = int(columns), left.startswith("{")
    if flags[:2] != ["1", "1"] or len(flags) != (2 if kind == "tf32" else 4 - in_registers):
        raise Refusal("these flags of wgmma are not emulated")
    transposed = [flag == "1" for flag in ["0", "0", *flags[2:]][-2:]]
    fragments = [operands.reader(member, "b32") for member in elements(left)] if in_registers else None
    descriptors = [None if text.startswith("{") else operands.reader(text, "s64") for text in (left, right)]
    addends, read_adds = [operands.reader(m, "f32") for m in elements(sums)], operands.reader(adds, "pred")
    write = operands.writer(elements(sums), "f32")
    operands.gathers = "warp"

    def step(registers, batch):
        batch.require_whole_groups(GROUP, DIVERGENT_GROUP)
        groups = batch.size // GROUP

        def tile(side, size):
            described = np.broadcast_to(descriptors[side](registers), batch.size).reshape(groups, GROUP)
            active = batch.active[::GROUP]  # the other warpgroups are in another branch, and have no descriptor
            described = np.where(active[:, None], described, described[active.argmax()])
            if (described != described[:, :1]).any():
                raise Fault("the threads of a warpgroup disagree on a descriptor")
            addresses = chunk_addresses(described[:, 0], size, transposed[side])
            in_flight(batch)[-1].append((addresses, batch.threads))
            values = numbers(np.ascontiguousarray(read_chunks(batch, addresses, batch.threads)), kind)
            return (
                values.reshape(groups, -1, size).swapaxes(1, 2)
                if transposed[side]
                else values.reshape(groups, size, -1)
            )

        if fragments:
            words = numbers(table(fragments, registers, batch.size, np.uint32), kind).reshape(4 * groups, -1)
            rows = words.take(TF32_LEFT if kind == "tf32" else HALF_LEFT, axis=1).reshape(groups, 64, -1)
        else:
            rows = tile(0, 64)
        # By warpgroup, warp, half of its rows, group of lanes, block of 8 columns, place in the group, and neighbour.
        products = (rows @ tile(1, columns).swapaxes(1, 2)).reshape(groups, 4, 2, 8, columns // 8, 4, 2)
        results = products.transpose(0, 1, 3, 5, 4, 2, 6).reshape(batch.size, -1)
        results += np.where(read_adds(registers)[:, None], table(addends, registers, batch.size, np.float32), 0)
        write(registers, results.T.astype(np.float32, order="C"))

    return step


@instruction(r"wgmma\.fence\.sync\.aligned|fence\.proxy\.async(?:\.shared::cta)?")
def fence(operands):
    return lambda registers, batch: None


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def commit_products(operands):
    return lambda registers, batch: in_flight(batch).append([])


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def await_products(operands):
    allowed = int(*operands.expect(1))

    def step(registers, batch):
        while len(groups := in_flight(batch)) > allowed + 1:
            for addresses, threads in groups.pop(0):
                read_chunks(batch, addresses, threads[batch.active[threads]])

    return step


@instruction(r"bar\.red\.or\.pred")
def any_thread(operands):
    destination, number, source = operands.expect(3)
    if number != "0":
        raise Refusal("only barrier 0, for the whole block, is emulated")
    read, write = operands.reader(source, "pred"), operands.writer([destination], "pred")
    operands.gathers = "block"

    def step(registers, batch):
        batch.require_whole_groups(batch.block_size, "divergent barrier: not every thread of the block arrived")
        batch.shared.pass_barrier(batch.active[:: batch.block_size])
        votes = np.broadcast_to(read(registers), batch.size).reshape(-1, batch.block_size)
        write(registers, [votes.any(axis=1).repeat(batch.block_size)])

    return step
