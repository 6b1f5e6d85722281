"""Reads a running function's bytecode, to learn what it will do with the value that it is computing.

Every answer errs towards "it may do anything", so an instruction that is not recognised costs only speed.
"""

from __future__ import annotations

import dis
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

_IDLE = ("NOP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
_CALLS = ("CALL", "CALL_KW")
_SEQUENCES = ("BUILD_TUPLE", "BUILD_LIST")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_PUSHES = ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_SMALL", "PUSH_NULL", "BUILD_")
_WAYS_OUT = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_HAS_SPECIFICATION, _CONVERSION = 4, 3  # in the argument of FORMAT_VALUE
_MOST_PLACES = 200  # that a text is followed to

Place = tuple[Any, int]  # a frame, and the number of an instruction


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


_start, _end = operator.attrgetter("lineno", "col_offset"), operator.attrgetter("end_lineno", "end_col_offset")


@lru_cache(maxsize=1024)
def _callee_spans(code: CodeType) -> frozenset[dis.Positions]:
    """The source spans of the names and attributes that `code` calls directly."""
    instructions: list[Any] = [i for i in _instructions(code)[0] if i.positions and None not in i.positions]
    loads = defaultdict(list)
    for instruction in instructions:
        if instruction.opname.startswith("LOAD"):
            loads[_start(instruction.positions)].append(instruction.positions)
    callees = set()
    # A callee is the longest load that starts where its call does and ends inside it.
    for call in (i.positions for i in instructions if i.opname in (*_CALLS, "CALL_FUNCTION_EX")):
        if inside := [span for span in loads[_start(call)] if _end(span) < _end(call)]:
            callees.add(max(inside, key=_end))
    return frozenset(callees)


def is_being_called(frame: FrameType) -> bool:
    """Whether the name that `frame` is looking up is called at once: `np.float32(x)`, not `dtype=np.float32`.

    A type must stay itself wherever it might be compared, and can be replaced only where it is just called.
    """
    instructions, numbers = _instructions(frame.f_code)
    return instructions[numbers[frame.f_lasti]].positions in _callee_spans(frame.f_code)


def asked_for(frame: FrameType) -> str | None:
    """The attribute that is at once taken of what `frame` is looking up: "reduce" for `np.add` in `np.add.reduce`."""
    instructions, number = _instructions(frame.f_code)[0], _running(frame) + 1
    while instructions[number].opname == "EXTENDED_ARG":
        number += 1
    load = instructions[number]
    return load.argval if load.opname in ("LOAD_ATTR", "LOAD_METHOD") and not load.is_jump_target else None


def _effect(instruction: dis.Instruction) -> int:
    if instruction.opname in _IDLE:
        return 0
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)


def _consumer(code: CodeType, number: int) -> tuple[int, int]:
    """The instruction that takes the value which instruction `number` leaves, and how many lie above it by then."""
    (instructions, numbers), above = _instructions(code), 0
    while True:
        number += 1
        while instructions[number].opname == "JUMP_FORWARD":
            number = numbers[instructions[number].argval]
        instruction = instructions[number]
        if instruction.opname in _IDLE:
            continue
        is_abrupt = instruction.opname in ("COPY", "SWAP", "RAISE_VARARGS", *_WAYS_OUT)
        if is_abrupt or above + _effect(instruction) <= 0 or not (above or instruction.opname.startswith(_PUSHES)):
            return number, above
        above += _effect(instruction)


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
            found = _global(frame, root.argval)
        elif root.opname in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"):
            found = frame.f_locals[root.argval]
        else:
            return None
        for name in reversed(attributes):
            found = _attribute(found, name)
    except (KeyError, AttributeError):
        return None
    return found


def _global(frame: FrameType, name: str) -> Any:
    try:
        return frame.f_globals[name]  # not `get`, which would pass over one that is lifted when it is first read
    except KeyError:
        return frame.f_builtins[name]


def _attribute(owner: Any, name: str) -> Any:
    """A property would run the user's code a second time."""
    return None if isinstance(getattr(type(owner), name, None), property) else getattr(owner, name)


def _is_method_of_text(callee: Any, name: str) -> bool:
    return type(callee) is BuiltinMethodType and isinstance(callee.__self__, str) and callee.__name__ == name


def _makes_text(frame: FrameType, number: int) -> bool:
    """Whether the instruction's result is the text of its operands, with nothing cut or padded afterwards."""
    instructions, _ = _instructions(frame.f_code)
    instruction = instructions[number]
    if instruction.opname == "FORMAT_VALUE":
        return not ((instruction.arg or 0) & _HAS_SPECIFICATION and (instruction.arg or 0) & _CONVERSION)
    if instruction.opname not in _CALLS:
        return instruction.opname in _FORMATS
    callee = _callee(frame, number)
    if _is_method_of_text(callee, "format"):
        return "!" not in callee.__self__
    return callee is str or callee is repr or callee is format


def _keeps_text(instruction: dis.Instruction) -> bool:
    if instruction.opname == "FORMAT_VALUE":
        return not instruction.arg
    is_sum = instruction.opname == "BINARY_OP" and instruction.argrepr in ("+", "+=")
    return is_sum or instruction.opname in ("BUILD_STRING", "FORMAT_SIMPLE", *_SEQUENCES)


def _loads(frame: Any, variable: str) -> list[Place] | None:
    """Where a local variable is put on top of the stack. None if it may be read in some other way."""
    places = []
    for number, instruction in enumerate(_instructions(frame.f_code)[0]):
        names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
        if "LOAD_FAST" in instruction.opname and variable in names:
            if instruction.opname.startswith("LOAD") and variable in names[:-1]:
                return None
            places += [(frame, number)] * (variable == names[-1])
    return None if variable in frame.f_code.co_cellvars else places


class _Unstarted:
    """What is known of a frame that a call is going to make."""

    def __init__(self, function: Any) -> None:
        self.f_code, self.f_globals, self.f_back = function.__code__, function.__globals__, None
        self.f_builtins = function.__builtins__
        self.f_locals: dict[str, Any] = {}


def _into_call(frame: Any, call: int, above: int, is_outlet: Callable[[Any], bool]) -> list[Place] | None:
    instructions, callee = _instructions(frame.f_code)[0], _callee(frame, call)
    if is_outlet(callee):
        return []
    function = callee.__func__ if type(callee) is MethodType else callee
    has_keywords = any(other.opname in ("KW_NAMES", "CALL_KW") for other in instructions[call - 2 : call + 1])
    position = (instructions[call].arg or 0) - 1 - above + (function is not callee)
    if type(function) is not FunctionType or has_keywords or not 0 <= position < function.__code__.co_argcount:
        return None
    return _loads(_Unstarted(function), function.__code__.co_varnames[position])


def _into_caller(frame: Any, use: str, is_outlet: Callable[[Any], bool]) -> list[Place] | None:
    if (caller := frame.f_back) is None:
        return None
    if use == "RETURN_VALUE" and is_outlet(caller.f_code):
        return []
    place = _running(caller)
    callee = _callee(caller, place) if _instructions(caller.f_code)[0][place].opname in _CALLS else None
    if use == "YIELD_VALUE":
        is_followed = _is_method_of_text(callee, "join")
    elif use == "LIST_APPEND":
        is_followed = frame.f_code.co_name == "<listcomp>"
    else:
        is_followed = getattr(callee, "__code__", None) is frame.f_code or _makes_text(caller, place)
    return [(caller, place)] if is_followed else None


def _onwards(frame: Any, number: int, is_outlet: Callable[[Any], bool]) -> list[Place] | None:
    """The instructions whose results hold the text that is the result of this one. None if it may be read."""
    instructions, made = _instructions(frame.f_code)[0], number
    number, above = _consumer(frame.f_code, number)
    use = instructions[number]
    if use.opname in _CALLS and _is_method_of_text(_callee(frame, number), "join"):
        # It must be of a list, since a string would be taken apart.
        is_comprehension = instructions[made].opname in _CALLS and _callee(frame, made) is None
        return [(frame, number)] if is_comprehension or instructions[made].opname in _SEQUENCES else None
    if _keeps_text(use):
        return [(frame, number)]
    if use.opname == "STORE_FAST":
        return _loads(frame, use.argval)
    if use.opname in _CALLS:
        return _into_call(frame, number, above, is_outlet)
    if use.opname in ("RETURN_VALUE", "YIELD_VALUE", "LIST_APPEND") and not above:
        return _into_caller(frame, use.opname, is_outlet)
    return [] if use.opname == "POP_TOP" else None


def text_only_reaches(frame: FrameType, is_outlet: Callable[[Any], bool], is_whole: bool = False) -> bool:
    """Whether the text that `frame` is making is only ever joined to others and handed to an outlet, unread.

    An outlet is a function that is called with it, or the code of a frame that it is returned to.
    With `is_whole`, the running instruction is known to give the text as it is.
    """
    if not (is_whole or _makes_text(frame, _running(frame))):
        return False
    pending: list[Place] = [(frame, _running(frame))]
    seen = set(pending)
    while pending:
        if (places := _onwards(*pending.pop(), is_outlet)) is None or len(seen) > _MOST_PLACES:
            return False
        pending += [place for place in places if place not in seen]
        seen.update(places)
    return True


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it, or any code nested in it, mentions."""
    return [*code.co_names, *[name for item in code.co_consts if type(item) is CodeType for name in names_in(item)]]


@lru_cache(maxsize=1024)
def identifies_booleans(code: CodeType) -> bool:
    """Whether it has an `is True` or the like, which no stand-in can answer."""
    instructions = _instructions(code)[0]
    loads = [first for first, second in itertools.pairwise(instructions) if second.opname == "IS_OP"]
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    return any(type(load.argval) is bool for load in loads) or any(map(identifies_booleans, inner))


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
