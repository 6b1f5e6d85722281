"""Integer arithmetic."""

import numpy as np

from ..operands import TYPES, unsigned
from .registry import INTEGER, instruction

WRAPPING = {"add": np.add, "sub": np.subtract, "mul.lo": np.multiply}


def doubled(kind):
    return f"{kind[0]}{2 * int(kind[1:])}"


def high_product(a, b):
    if a.itemsize < 8:
        wide = np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")
        return (wide >> 8 * a.itemsize).astype(a.dtype)
    if a.dtype.kind == "i":
        high = high_product(a.view(np.uint64), b.view(np.uint64)).view(np.int64)
        return high - (a >> 63 & b) - (b >> 63 & a)
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)


@instruction(rf"(add|sub|mul\.lo)\.{INTEGER}")
def wrapping(operands, name, kind):
    return operands.compute(WRAPPING[name], *[unsigned(kind)] * 3)


@instruction(rf"mad\.lo\.{INTEGER}")
def multiply_add(operands, kind):
    return operands.compute(lambda a, b, c: a * b + c, *[unsigned(kind)] * 4)


@instruction(rf"(mul|mad)\.hi\.{INTEGER}")
def multiply_high(operands, name, kind):
    if name == "mul":
        return operands.compute(high_product, kind, kind, kind)
    return operands.compute(lambda a, b, c: high_product(a, b) + c, kind, kind, kind, kind)


@instruction(r"(mul|mad)\.wide\.([su](?:16|32))")
def multiply_wide(operands, name, kind):
    wide = doubled(kind)
    dtype = TYPES[wide]
    if name == "mul":
        return operands.compute(lambda a, b: a.astype(dtype) * b.astype(dtype), wide, kind, kind)
    return operands.compute(lambda a, b, c: a.astype(dtype) * b.astype(dtype) + c, wide, kind, kind, wide)


@instruction(rf"(div|rem)\.{INTEGER}")
def divide(operands, name, kind):
    def truncating(a, b):
        remainder = np.fmod(a, b)
        result = remainder if name == "rem" else (a - remainder) // b
        # Division by zero is unspecified. NumPy's answer is 0, so giving 0 would hide a kernel's missing guard.
        return np.where(b == 0, ~np.zeros_like(b), result)

    return operands.compute(truncating, kind, kind, kind)


@instruction(rf"(min|max)\.{INTEGER}")
def extremum(operands, name, kind):
    return operands.compute(np.minimum if name == "min" else np.maximum, kind, kind, kind)


@instruction(r"(abs|neg)\.(s(?:16|32|64))")
def change_sign(operands, name, kind):
    return operands.compute(np.abs if name == "abs" else np.negative, kind, kind)


@instruction(r"(add|sub)(c)?()(\.cc)?\.([su](?:32|64))")
@instruction(r"(mad)(c)?(\.lo|\.hi)(\.cc)?\.([su](?:32|64))")
def with_carry(operands, name, carry_in, half, carry_out, kind):
    """Multi-word arithmetic. The forms with no carry at all were claimed above."""
    word = unsigned(kind)
    destination, *texts = operands.expect(4 if name == "mad" else 3)
    readers = [operands.reader(text, word) for text in texts]
    read_carry = operands.reader(operands.builder.carry if carry_in else "0", "pred")
    write = operands.writer([destination], word)
    write_carry = operands.writer([operands.builder.carry if carry_out else "_"], "pred")

    def step(registers, batch):
        *factors, b = [read(registers) for read in readers]
        if half == ".hi":
            a = high_product(*[factor.view(TYPES[kind]) for factor in factors]).view(b.dtype)
        else:
            a = factors[0] * factors[1] if half else factors[0]
        carry = read_carry(registers)
        if name == "sub":
            result, overflow = a - b - carry, (a < b) | (a == b) & carry
        else:
            result = a + b + carry
            overflow = (result < a) | (result == a) & carry
        write(registers, [result])
        write_carry(registers, [overflow])

    return step


@instruction(r"dp(?:2a\.(lo|hi)|4a)\.(u32|s32)\.(u32|s32)")
def dot_product(operands, half, left_kind, right_kind):
    """Of four bytes with four bytes, or of two halves with the low or high two bytes."""
    count, skipped = 2 if half else 4, 2 * (half == "hi")

    def field(word, kind, bits, position):
        value = word.astype(np.int64) >> bits * position & (1 << bits) - 1
        return value - (value >> bits - 1 << bits) if kind == "s32" else value

    def apply(left, right, addend):
        terms = [
            field(left, left_kind, 32 // count, n) * field(right, right_kind, 8, n + skipped) for n in range(count)
        ]
        return (sum(terms) + addend).astype(np.uint32)

    return operands.compute(apply, *["b32"] * 4)
