"""Reads a running function's bytecode, to learn what it will do with the value that it is computing.

Every answer errs towards "it may do anything", so an instruction that is not recognised costs only speed.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_IDLE = ("NOP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
_CALLS = ("CALL", "CALL_KW")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_WAYS_OUT = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_HAS_SPECIFICATION, _CONVERSION = 4, 3  # in the argument of FORMAT_VALUE


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """And the number of the instruction at each offset, counting its caches as its own."""
    instructions, numbers = list(dis.get_instructions(code)), {}
    ends = [*[instruction.offset for instruction in instructions[1:]], len(code.co_code)]
    for number, (instruction, end) in enumerate(zip(instructions, ends)):
        numbers.update(dict.fromkeys(range(instruction.offset, end, 2), number))
    return instructions, numbers


def _running(frame: FrameType) -> int:
    instructions, numbers = _instructions(frame.f_code)
    number = numbers[frame.f_lasti]
    return number + (instructions[number].opname == "PRECALL")  # which makes some calls itself


def _effect(instruction: dis.Instruction) -> int:
    if instruction.opname in _IDLE:
        return 0
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)


def _consumer(code: CodeType, number: int) -> int:
    """The instruction that takes the value which instruction `number` leaves on top of the stack."""
    (instructions, numbers), above = _instructions(code), 0
    while True:
        number += 1
        while instructions[number].opname == "JUMP_FORWARD":
            number = numbers[instructions[number].argval]
        above += _effect(instruction := instructions[number])
        is_abrupt = instruction.opname in ("COPY", "SWAP", "RAISE_VARARGS", *_WAYS_OUT)
        if is_abrupt or (above <= 0 and instruction.opname not in _IDLE):
            return number


def _is_between_values(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasjrel or instruction.opname in ("PUSH_NULL", "EXTENDED_ARG")


def _callee(frame: FrameType, call: int) -> Any:
    """What instruction `call` calls, if that is a name, a constant, or attributes of one. Otherwise None."""
    instructions, _ = _instructions(frame.f_code)
    number, above = call - 1, -1 - _effect(instructions[call])
    while number > 0 and (above > 0 or _is_between_values(instructions[number])):
        # Only one arm of a conditional expression leaves its value.
        above -= -1 if instructions[number].opname == "JUMP_FORWARD" else _effect(instructions[number])
        number -= 1
    attributes, last = [], number
    while instructions[number].opname in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
        attributes += [instructions[number].argval] * (instructions[number].opname != "EXTENDED_ARG")
        number -= 1
    root = instructions[number]
    if any(other.is_jump_target for other in instructions[number + 1 : last + 2]):
        return None  # it is one of several
    try:
        if root.opname == "LOAD_CONST":
            found = root.argval
        elif root.opname == "LOAD_GLOBAL":
            found = frame.f_globals[root.argval] if root.argval in frame.f_globals else frame.f_builtins[root.argval]
        elif root.opname in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"):
            found = frame.f_locals[root.argval]
        else:
            return None
        for name in reversed(attributes):
            found = _attribute(found, name)
    except (KeyError, AttributeError):
        return None
    return found


def _attribute(owner: Any, name: str) -> Any:
    """A property would run the user's code a second time."""
    return None if isinstance(getattr(type(owner), name, None), property) else getattr(owner, name)


def _makes_text(frame: FrameType, number: int) -> bool:
    """Whether the instruction's result is the text of its operands, with nothing cut or padded afterwards."""
    instructions, _ = _instructions(frame.f_code)
    instruction = instructions[number]
    if instruction.opname == "FORMAT_VALUE":
        return not ((instruction.arg or 0) & _HAS_SPECIFICATION and (instruction.arg or 0) & _CONVERSION)
    if instruction.opname not in _CALLS:
        return instruction.opname in _FORMATS
    callee = _callee(frame, number)
    if type(callee) is type(format) and isinstance(callee.__self__, str):
        return callee.__name__ == "format" and "!" not in callee.__self__
    return callee is str or callee is repr or callee is format


def _keeps_text(instruction: dis.Instruction) -> bool:
    if instruction.opname == "FORMAT_VALUE":
        return not instruction.arg
    is_sum = instruction.opname == "BINARY_OP" and instruction.argrepr in ("+", "+=")
    return is_sum or instruction.opname in ("BUILD_STRING", "FORMAT_SIMPLE", "BUILD_TUPLE")


def text_only_reaches(frame: FrameType, is_outlet: Callable[[Any], bool], is_whole: bool = False) -> bool:
    """Whether the text that `frame` is making is only ever joined to others and handed to an outlet, unread.

    An outlet is a function that is called with it, or the code of a frame that it is returned to.
    With `is_whole`, the running instruction is known to give the text as it is.
    """
    if not (is_whole or _makes_text(frame, _running(frame))):
        return False
    pending, variables = [(frame, _running(frame))], set()
    while pending:
        frame, number = pending.pop()
        instructions, _ = _instructions(frame.f_code)
        use = instructions[number := _consumer(frame.f_code, number)]
        if _keeps_text(use):
            pending.append((frame, number))
        elif use.opname == "STORE_FAST":
            if (frame, use.argval) not in variables:
                variables.add((frame, use.argval))
                for place, other in enumerate(instructions):
                    names = other.argval if type(other.argval) is tuple else (other.argval,)
                    if "LOAD_FAST" in other.opname and use.argval in names:
                        if use.argval in names[:-1]:
                            return False
                        pending.append((frame, place))
        elif use.opname == "RETURN_VALUE" and (caller := frame.f_back) is not None:
            if not is_outlet(caller.f_code):
                place = _running(caller)
                is_call = _instructions(caller.f_code)[0][place].opname in _CALLS
                is_direct = is_call and getattr(_callee(caller, place), "__code__", None) is frame.f_code
                if not (is_direct or _makes_text(caller, place)):
                    return False
                pending.append((caller, place))
        elif use.opname != "POP_TOP" and not (use.opname in _CALLS and is_outlet(_callee(frame, number))):
            return False
    return True


@lru_cache(maxsize=1024)
def runs_to_its_end(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is the head of a `for` loop that nothing but an error leaves early."""
    instructions, numbers = _instructions(code)
    call = numbers[offset] + (instructions[numbers[offset]].opname == "PRECALL")
    following = [other for other in instructions[call + 1 :][:5] if other.opname not in _IDLE]
    if [other.opname for other in following[:2]] != ["GET_ITER", "FOR_ITER"]:
        return False
    head = following[1]
    body = instructions[numbers[head.offset] + 1 : numbers[head.argval]]
    jumps = [other for other in body if other.opcode in dis.hasjrel]
    goes_round = bool(body) and body[-1].opname == "JUMP_BACKWARD"
    stays = all(head.offset - 4 <= jump.argval < head.argval for jump in jumps)
    return goes_round and stays and not any(other.opname in _WAYS_OUT for other in body)
