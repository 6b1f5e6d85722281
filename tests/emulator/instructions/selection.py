"""Moves, comparisons and selection."""

import numpy as np

from ..errors import Refusal
from ..operands import TYPES, elements, literal, unsigned
from ..rounding import flush
from .bits import LOGIC
from .registry import WORD, instruction

SIGNED = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
COMPARISONS = {
    "b": {"eq": np.equal, "ne": np.not_equal},
    "s": SIGNED,
    "u": {**SIGNED, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
    "f": {
        **SIGNED,
        "ne": lambda a, b: (a < b) | (a > b),
        "equ": lambda a, b: ~((a < b) | (a > b)),
        "neu": np.not_equal,
        "ltu": lambda a, b: ~(a >= b),
        "leu": lambda a, b: ~(a > b),
        "gtu": lambda a, b: ~(a <= b),
        "geu": lambda a, b: ~(a < b),
        "num": lambda a, b: (a == a) & (b == b),
        "nan": lambda a, b: (a != a) | (b != b),
    },
}


@instruction(r"mov\.(pred|[bsu](?:16|32|64)|f32|f64)")
def move(operands, kind):
    destination, source = operands.expect(2)
    if source[0] == "{":
        return pack(operands, destination, elements(source), kind)
    if destination[0] == "{":
        return unpack(operands, elements(destination), source, kind)
    return operands.compute(lambda value: value, kind, kind)


def pack(operands, destination, parts, kind):
    width, dtype = int(kind[1:]) // len(parts), TYPES[kind]

    def join(first, *others):
        whole = first.astype(dtype)
        for index, value in enumerate(others, start=1):
            whole = whole | value.astype(dtype) << width * index
        return whole

    return operands.assign(destination, kind, join, [operands.reader(part, f"b{width}") for part in parts])


def unpack(operands, parts, source, kind):
    width = int(kind[1:]) // len(parts)
    dtype = TYPES[f"b{width}"]
    read, write = operands.reader(source, kind), operands.writer(parts, f"b{width}")

    def step(registers, batch):
        whole = read(registers)
        write(registers, [(whole >> width * index).astype(dtype) for index in range(len(parts))])

    return step


def comparison(name, flushing, kind):
    if name not in COMPARISONS[kind[0]] or (flushing and kind != "f32"):
        raise Refusal(f"unknown comparison for .{kind}")
    compare = COMPARISONS[kind[0]][name]
    return (lambda a, b: compare(flush(a), flush(b))) if flushing else compare


@instruction(rf"setp\.([a-z]+)(?:\.(and|or|xor))?(\.ftz)?\.{WORD}")
def set_predicate(operands, name, combination, flushing, kind):
    compare = comparison(name, flushing, kind)
    if combination:
        return operands.compute(lambda a, b, c: LOGIC[combination](compare(a, b), c), "pred", kind, kind, "pred")
    if kind[0] == "s" and name in ("eq", "ne"):
        kind = unsigned(kind)
    return operands.compute(compare, "pred", kind, kind)


@instruction(rf"set\.([a-z]+)(\.ftz)?\.([suf]32)\.{WORD}")
def set_value(operands, name, flushing, result, kind):
    compare = comparison(name, flushing, kind)
    true = literal("1.0" if result == "f32" else "-1", result)
    return operands.compute(lambda a, b: compare(a, b) * true, result, kind, kind)


@instruction(rf"selp\.{WORD}")
def select(operands, kind):
    return operands.compute(lambda a, b, condition: np.where(condition, a, b), kind, kind, kind, "pred")
