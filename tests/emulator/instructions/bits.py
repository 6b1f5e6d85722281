"""Logic, shifts and bit fields."""

import numpy as np

from ..operands import TYPES, literal, unsigned
from .registry import BITS, instruction

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def low_bits(count, dtype):
    """NumPy, like PTX, shifts everything out when the count reaches the width."""
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


def bit_length(value):
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return np.bitwise_count(value).astype(np.uint32)


def concatenate(low, high):
    return high.astype(np.uint64) << 32 | low


@instruction(r"(and|or|xor)\.(pred|b16|b32|b64)")
def logic(operands, name, kind):
    return operands.compute(LOGIC[name], kind, kind, kind)


@instruction(r"not\.(pred|b16|b32|b64)")
def invert(operands, kind):
    return operands.compute(np.invert, kind, kind)


@instruction(r"lop3\.b32")
def lookup_logic(operands):
    truth = int(literal(operands.expect(5)[4], "u32")[0])

    def apply(a, b, c, _):
        result = a & b & c & 0
        for row in range(8):
            if truth >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return operands.compute(apply, *["b32"] * 5)


@instruction(rf"(shl)\.{BITS}")
@instruction(r"(shr)\.([bsu](?:16|32|64))")
def shift(operands, name, kind):
    function = np.left_shift if name == "shl" else np.right_shift
    dtype = TYPES[kind]
    if dtype == np.uint32:
        return operands.compute(function, kind, kind, "u32")
    return operands.compute(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), kind, kind, "u32")


@instruction(r"shf\.([lr])\.(clamp|wrap)\.b32")
def funnel_shift(operands, direction, mode):
    def apply(low, high, count):
        count = np.minimum(count, 32) if mode == "clamp" else count & 31
        return (concatenate(low, high) >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return operands.compute(apply, *["b32"] * 4)


@instruction(r"bfe\.([su](?:32|64))")
def extract_field(operands, kind):
    width = int(kind[1:])

    def apply(value, position, length):
        position, length = position & 255, length & 255
        mask = low_bits(np.minimum(length, width - np.minimum(position, width)), value.dtype)
        field = value >> position & mask
        if kind[0] == "u":
            return field
        negative = (value >> np.minimum(position + length - 1, width - 1) & 1 == 1) & (length > 0)
        return np.where(negative, field | ~mask, field)

    return operands.compute(apply, unsigned(kind), unsigned(kind), "u32", "u32")


@instruction(r"bfi\.(b32|b64)")
def insert_field(operands, kind):
    def apply(field, base, position, length):
        mask = low_bits(length & 255, base.dtype) << (position & 255)
        return base & ~mask | field << (position & 255) & mask

    return operands.compute(apply, kind, kind, kind, "u32", "u32")


@instruction(r"prmt\.b32")
def permute_bytes(operands):
    def apply(low, high, selectors):
        source, result = concatenate(low, high), 0
        for index in range(4):
            selector = selectors >> 4 * index
            byte = source >> 8 * (selector & 7) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * index
        return result.astype(np.uint32)

    return operands.compute(apply, *["b32"] * 4)


@instruction(r"clz\.(b32|b64)")
def leading_zeros(operands, kind):
    return operands.compute(lambda value: 8 * value.itemsize - bit_length(value), "u32", kind)


@instruction(r"bfind(\.shiftamt)?\.(u32|u64)")
def find_highest_bit(operands, as_shift, kind):
    def apply(value):
        length = bit_length(value)
        return np.where(value == 0, length - 1, 8 * value.itemsize - length) if as_shift else length - 1

    return operands.compute(apply, "u32", kind)


@instruction(r"popc\.(b32|b64)")
def count_bits(operands, kind):
    return operands.compute(lambda value: np.bitwise_count(value).astype(np.uint32), "u32", kind)


@instruction(r"brev\.(b32|b64)")
def reverse_bits(operands, kind):
    def apply(value):
        return np.packbits(np.unpackbits(value.byteswap().view(np.uint8)), bitorder="little").view(value.dtype)

    return operands.compute(apply, kind, kind)
