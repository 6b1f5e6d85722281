"""Operand text to functions of the register file.

The register file is a list of arrays. Each has one element per thread, or a single element when all threads agree,
which makes constants and loop counters nearly free. An array is never changed in place: a write replaces it.
A register always holds the NumPy type of its declaration, so the need for a reinterpretation is known when decoding.
"""

import re
from functools import cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from .errors import Refusal

TYPES = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
ADDRESS = re.compile(r"\[([\w$%]+)(?:\+?(-?\w+))?\]")


class Register(NamedTuple):
    slot: int
    dtype: np.dtype


def unsigned(kind):
    """The unsigned type of the same width. Registers hold it, so it is the cheapest where the sign is irrelevant."""
    return "u" + kind[1:]


@cache
def literal(text, kind):
    dtype = TYPES[kind]
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        size = (len(text) - 2) // 2
        value = np.array([int(text[2:], 16)], f"u{size}").view(f"f{size}")
        return value.view(dtype) if size == dtype.itemsize else value.astype(dtype)
    if dtype.kind != "f" and re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", text):
        return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)
    if dtype.kind == "f" and re.fullmatch(r"-?\d+\.\d*", text):
        return np.array([float(text)], dtype)
    raise Refusal(f"unknown .{kind} operand `{text}`")


def elements(text):
    """The members of a vector operand; a scalar is a vector of one."""
    return text.strip("{}()").split(",")


class Operands:
    """The operands of one instruction. It notes which registers are used, for the scheduler's sake."""

    def __init__(self, texts, names, builder):
        self.texts = texts
        self.names = names
        self.builder = builder
        self.reads = []
        self.writes = []
        self.gathers = None  # "warp" or "block", if those threads must arrive together

    def expect(self, count):
        if len(self.texts) != count:
            raise Refusal(f"expected {count} operands")
        return self.texts

    def reader(self, source, kind):
        """A function from the register file to the operand's values, as type `kind`."""
        if isinstance(source, str):
            if source[0] == "!":
                positive = self.reader(source[1:], kind)
                return lambda registers: ~positive(registers)
            if source[0] in "-0123456789":
                return itemgetter(self.builder.constant(literal(source, kind)).slot)
            source = self.names.register(source)
        slot, held = source
        wanted = TYPES[kind]
        self.reads.append(slot)
        if held == wanted:
            return itemgetter(slot)
        if held.itemsize == wanted.itemsize:
            return lambda registers: registers[slot].view(wanted)
        if held.itemsize < wanted.itemsize or held.kind == "f":
            raise Refusal(f"a {held} register cannot be read as .{kind}")
        narrow = np.dtype(f"u{wanted.itemsize}")
        return lambda registers: registers[slot].astype(narrow).view(wanted)

    def target(self, destination, kind):
        """The slot to write, and the function that fits a `kind` value to it, or None if it fits already."""
        given = TYPES[kind]
        if destination == "_":
            destination = self.builder.register(given)
        slot, held = self.names.register(destination) if isinstance(destination, str) else destination
        self.writes.append(slot)
        if held == given:
            return slot, None
        if held.itemsize == given.itemsize:
            return slot, lambda value: value.view(held)
        if held.itemsize < given.itemsize or "f" in (held.kind, given.kind):
            raise Refusal(f"a {held} register cannot be written as .{kind}")
        return slot, lambda value: value.astype(held)

    def writer(self, destinations, kind):
        """A function that puts one array into each destination."""
        targets = [self.target(destination, kind) for destination in destinations]

        def write(registers, values):
            for (slot, fit), value in zip(targets, values, strict=True):
                registers[slot] = fit(value) if fit else value

        return write

    def address(self, text):
        """A function from the register file to the addresses, as int64, of an operand such as `[%rd1+8]`."""
        base, offset = split_address(text)
        # A 32-bit address wraps before it is widened: the base alone may be negative.
        narrow = not base[0].isdigit() and self.names.register(base).dtype.itemsize == 4
        kind = "u32" if narrow else "s64"
        read, displacement = self.reader(base, kind), literal(str(offset), kind)
        if narrow:
            return lambda registers: (read(registers) + displacement).astype(np.int64)
        return lambda registers: read(registers) + displacement

    def compute(self, function, result, *sources):
        """The step for `destination = function(*sources)`, given the type of each operand."""
        destination, *texts = self.expect(len(sources) + 1)
        return self.assign(destination, result, function, [self.reader(*pair) for pair in zip(texts, sources)])

    def assign(self, destination, kind, function, readers):
        slot, fit = self.target(destination, kind)
        apply = (lambda *values: fit(function(*values))) if fit else function
        # Most instructions executed are one of these, and a loop over the readers would double their cost.
        match readers:
            case [first]:

                def step(registers, batch):
                    registers[slot] = apply(first(registers))

            case [first, second]:

                def step(registers, batch):
                    registers[slot] = apply(first(registers), second(registers))

            case [first, second, third]:

                def step(registers, batch):
                    registers[slot] = apply(first(registers), second(registers), third(registers))

            case _:

                def step(registers, batch):
                    registers[slot] = apply(*[read(registers) for read in readers])

        return step


def split_address(text):
    if not (match := ADDRESS.fullmatch(text)):
        raise Refusal(f"unknown address `{text}`")
    return match[1], int(match[2] or "0", 0)


def table(readers, registers, threads, dtype):
    """The values of several operands, with a row for each thread."""
    values = np.empty((threads, len(readers)), dtype)
    for column, read in enumerate(readers):
        values[:, column] = read(registers)
    return values
