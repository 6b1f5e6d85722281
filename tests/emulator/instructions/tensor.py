"""Tensor-core products and the loads that feed them.

The layouts restate the PTX ISA's "Matrix Fragments for mma.m16n8k8" and "Matrix Fragments for mma.m16n8k16 with
floating point type": element `i` of a lane's fragment has a row and a column in terms of the lane's group
(`lane // 4`) and its place in that group (`lane % 4`).
"""

import numpy as np

from ..access import LOAD
from ..memory import transfer
from ..operands import table
from ..scheduler import WARP
from .conversion import widen
from .registry import instruction
from .transfer import vector
from .warp import DIVERGENT_WARP


def layout(count, position):
    """For each row and column of a matrix, the index of that element among a warp's fragments, lane after lane."""
    places = [position(lane // 4, lane % 4, i) for lane in range(WARP) for i in range(count)]
    rows, columns = np.array(places).T
    indices = np.empty((rows.max() + 1, columns.max() + 1), np.intp)
    indices[rows, columns] = np.arange(len(places))
    return indices


ACCUMULATOR = layout(4, lambda group, place, i: (group + 8 * (i // 2), 2 * place + i % 2))
ACCUMULATOR_FRAGMENTS = np.argsort(ACCUMULATOR, axis=None)
TF32_LEFT = layout(4, lambda group, place, i: (group + 8 * (i % 2), place + 4 * (i // 2)))
TF32_RIGHT = layout(2, lambda group, place, i: (place + 4 * i, group))
HALF_LEFT = layout(8, lambda group, place, i: (group + 8 * (i // 2 % 2), 2 * place + i % 2 + 8 * (i // 4)))
HALF_RIGHT = layout(4, lambda group, place, i: (2 * place + i % 2 + 8 * (i // 2), group))


def numbers(words, kind):
    if kind == "tf32":
        # The hardware ignores the low bits: it truncates an operand that was not rounded first.
        return widen((words & 0xFFFFE000).view(np.float32), "f32")
    return widen(words.view(np.float16 if kind == "f16" else np.uint16), kind)


@instruction(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.(tf32)\.tf32\.f32")
@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(f16|bf16)\.\1\.f32")
def multiply_accumulate(operands, kind):
    destination, *sources = operands.expect(4)
    left, right, addend = (
        [operands.reader(member, held) for member in vector(text, count)]
        for text, count, held in zip(sources, (4, 2, 4), ("b32", "b32", "f32"))
    )
    left_layout, right_layout = (TF32_LEFT, TF32_RIGHT) if kind == "tf32" else (HALF_LEFT, HALF_RIGHT)
    write = operands.writer(vector(destination, 4), "f32")
    operands.gathers = "warp"

    def step(registers, batch):
        batch.require_whole_groups(WARP, DIVERGENT_WARP)
        warps = batch.size // WARP

        def matrices(readers, indices):
            fragments = numbers(table(readers, registers, batch.size, np.uint32), kind)
            return fragments.reshape(warps, -1).take(indices, axis=1)

        products = matrices(left, left_layout) @ matrices(right, right_layout)
        fragments = products.reshape(warps, -1).take(ACCUMULATOR_FRAGMENTS, axis=1).reshape(-1, 4)
        fragments += table(addend, registers, batch.size, np.float32)
        write(registers, fragments.T.astype(np.float32, order="C"))

    return step


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(?:\.(shared)(?:::cta)?)?\.b16")
def load_matrices(operands, number, transposed, space):
    """Lane 8m + r points at row r of matrix m. Lane 4r + p receives elements 2p and 2p + 1 of each row r."""
    count = int(number)
    destination, address = operands.expect(2)
    locate, write = operands.address(address), operands.writer(vector(destination, count), "b32")
    operands.gathers = "warp"

    def step(registers, batch):
        batch.require_whole_groups(WARP, DIVERGENT_WARP)
        threads = batch.threads if count == 4 else batch.threads[batch.threads % WARP < 8 * count]
        rows = np.zeros((batch.size, 8), np.uint16)
        transfer(batch, space, LOAD, locate(registers), threads, rows)
        matrices = rows.reshape(-1, 4, 8, 8)[:, :count].transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        write(registers, np.ascontiguousarray(matrices).reshape(count, -1).view(np.uint32))

    return step


@instruction(r"mma\.sync\.aligned\.m(8|16)n8k(4|8|16)\.row\.col\.f64\.f64\.f64\.f64")
def multiply_doubles(operands, rows, depth):
    halves, quarters = int(rows) // 8, int(depth) // 4
    layouts = [
        layout(halves * quarters, lambda group, place, i: (group + 8 * (i % halves), place + 4 * (i // halves))),
        layout(quarters, lambda group, place, i: (place + 4 * i, group)),
        layout(2 * halves, lambda group, place, i: (group + 8 * (i // 2), 2 * place + i % 2)),
    ]
    destination, *sources = operands.expect(4)
    readers = [[operands.reader(m, "f64") for m in vector(t, each.size // WARP)] for t, each in zip(sources, layouts)]
    write, order = operands.writer(vector(destination, len(readers[2])), "f64"), np.argsort(layouts[2], axis=None)
    operands.gathers = "warp"

    def step(registers, batch):
        batch.require_whole_groups(WARP, DIVERGENT_WARP)
        warps = batch.size // WARP
        left, right, addend = (
            table(each, registers, batch.size, np.float64).reshape(warps, -1).take(indices, axis=1)
            for each, indices in zip(readers, layouts)
        )
        fragments = (left @ right + addend).reshape(warps, -1).take(order, axis=1).reshape(batch.size, -1)
        write(registers, np.ascontiguousarray(fragments.T))

    return step
