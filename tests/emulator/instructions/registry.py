"""Each decoder claims opcodes by a pattern that spells out every modifier, so an unknown one matches nothing."""

import re
from functools import cache

from ..errors import Refusal

INTEGER = r"([su](?:16|32|64))"
BITS = r"(b(?:16|32|64))"
FLOAT = r"(f32|f64)"
WORD = r"([bsu](?:16|32|64)|f32|f64)"
DECODERS = []


def instruction(pattern):
    """Registers `decoder(operands, *groups of the pattern)`, which returns a step."""

    def register(decoder):
        DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


@cache
def find(opcode):
    for pattern, decoder in DECODERS:
        if match := pattern.fullmatch(opcode):
            return decoder, match.groups()
    raise Refusal(f"unknown instruction or modifier `{opcode}`")


def decode(opcode, operands):
    decoder, groups = find(opcode)
    return decoder(operands, *groups)
