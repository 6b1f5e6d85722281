"""Reads a running function's bytecode, to learn what it will do with the value that it is computing.

Every answer errs towards "it may do anything", so an instruction that is not recognised costs only speed.
"""

from __future__ import annotations

import dis
import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from string import Formatter
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

_IDLE = ("NOP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
_CALLS = ("CALL", "CALL_KW")
_SEQUENCES = ("BUILD_TUPLE", "BUILD_LIST")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_PUSHES = ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_SMALL", "PUSH_NULL", "BUILD_")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
_LOCAL_ACCESS = re.compile("(?:LOAD|STORE)_FAST")
_WAYS_OUT = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_HAS_SPECIFICATION, _CONVERSION = 4, 3  # in the argument of FORMAT_VALUE
_MOST_PLACES = 200  # that a text is followed to

_READ_VARIABLES = frozenset(("locals", "vars", "f_locals", "eval", "exec"))
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_GIVE_TEXT = frozenset(
    "capitalize center format join ljust lower lstrip replace rjust rstrip strip title upper zfill".split()
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_UNKNOWN = object()
TEXT_TYPES: set[type] = {str}  # whose `+` only joins

_StaleNames = frozenset[str]


class _TextSite(NamedTuple):
    """An instruction whose result will hold the text that is being followed."""

    frame: Any
    number: int
    in_sequence: bool = False  # as an item of a list or tuple, and not as a part of a string
    stale: _StaleNames = frozenset()  # the variables and attributes that may have been assigned to by then


def _single(instruction: Any) -> list[dis.Instruction]:
    """Python 3.13 joins two accesses to local variables into one instruction. This takes them apart again."""
    if len(halves := _LOCAL_ACCESS.findall(instruction.opname)) != 2:
        return [instruction]
    first, second = (
        instruction._replace(opname=name, opcode=dis.opmap[name], argval=variable)
        for name, variable in zip(halves, instruction.argval)
    )
    return [first, second._replace(label=None)]


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    """And the number of the instruction at each offset, counting its caches as its own."""
    instructions, numbers = [half for whole in dis.get_instructions(code) for half in _single(whole)], {}
    ends = [*[instruction.offset for instruction in instructions[1:]], len(code.co_code)]
    for number, (instruction, end) in enumerate(zip(instructions, ends)):
        numbers.update(dict.fromkeys(range(instruction.offset + 2, end, 2), number))
        numbers.setdefault(instruction.offset, number)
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
    return instruction.opcode in dis.hasjrel or instruction.opname in ("PUSH_NULL", "EXTENDED_ARG", "PRECALL")


def _producer(code: CodeType, number: int, above: int) -> int:
    """The last instruction of the operand that lies under `above` others when instruction `number` starts."""
    instructions, number = _instructions(code)[0], number - 1
    while number > 0 and (above > 0 or _is_between_values(instructions[number])):
        # Only one arm of a conditional expression leaves its value.
        above -= -1 if instructions[number].opname == "JUMP_FORWARD" else _effect(instructions[number])
        number -= 1
    return number


def _value(frame: Any, last: int, stale: _StaleNames) -> Any:
    """The value of the expression that ends at `last`, if that is a name, a constant, or attributes of one."""
    instructions, attributes, number = _instructions(frame.f_code)[0], [], last
    while instructions[number].opname in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
        attributes += [instructions[number].argval] * (instructions[number].opname != "EXTENDED_ARG")
        number -= 1
    root = instructions[number]
    if any(other.is_jump_target for other in instructions[number + 1 : last + 1]) or not stale.isdisjoint(attributes):
        return _UNKNOWN
    try:
        if root.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            found = root.argval
        elif root.opname == "LOAD_GLOBAL" and root.argval not in stale:
            found = _global(frame, root.argval)
        elif root.opname in (*_LOCAL_LOADS, "LOAD_DEREF") and root.argval not in stale:
            found = frame.f_locals[root.argval]
        else:
            return _UNKNOWN
        for name in reversed(attributes):
            found = _attribute(found, name)
    except (KeyError, AttributeError):
        return _UNKNOWN
    return found


def _callee(frame: Any, call: int, stale: _StaleNames = frozenset()) -> Any:
    """What instruction `call` calls, or None if that cannot be told."""
    instructions = _instructions(frame.f_code)[0]
    last = _producer(frame.f_code, call, -1 - _effect(instructions[call]))
    found = _UNKNOWN if instructions[last + 1].is_jump_target else _value(frame, last, stale)  # it is one of several
    return None if found is _UNKNOWN else found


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


def _has_plain_fields(template: str) -> bool:
    """Whether `template.format` gives each argument its own specification, and does nothing more with the text."""
    try:
        fields = [field for field in Formatter().parse(template) if field[1] is not None]
    except ValueError:
        return False
    return not any(
        conversion or set(".[") & set(name or "") or "{" in (spec or "") for _, name, spec, conversion in fields
    )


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
        return _has_plain_fields(callee.__self__)
    return callee is str or callee is repr or callee is format


def _operand_is_text(frame: Any, number: int, above: int, stale: _StaleNames, assumed: frozenset = frozenset()) -> bool:
    """Whether an operand of instruction `number` is sure to be a `str`, from either arm of a conditional."""
    instructions = _instructions(frame.f_code)[0]
    last = _producer(frame.f_code, number, above)
    jumps = [n for n, other in enumerate(instructions) if other.opcode in dis.hasjrel]
    arms = [n for n in jumps if instructions[n].argval == instructions[last + 1].offset]
    return _is_text(frame, last, stale, assumed) and all(
        instructions[n].opname == "JUMP_FORWARD" and _operand_is_text(frame, n, 0, stale, assumed) for n in arms
    )


def _is_text(frame: Any, number: int, stale: _StaleNames, assumed: frozenset) -> bool:
    """Whether the result of an instruction is sure to be a `str`. Those of the `assumed` are being asked about."""
    code, instructions = frame.f_code, _instructions(frame.f_code)[0]
    instruction = instructions[number]
    if (code, number) in assumed or instruction.opname in (*_FORMATS, "BUILD_STRING"):
        return True
    assumed |= {(code, number)}
    if instruction.opname == "BINARY_OP":
        left, right = (partial(_operand_is_text, frame, number, n, stale, assumed) for n in (1, 0))
        if instruction.argrepr in ("*", "*="):
            return left() and not instruction.is_jump_target and isinstance(_value(frame, number - 1, stale), int)
        return left() and (instruction.argrepr == "%" or (instruction.argrepr in ("+", "+=") and right()))
    if instruction.opname in _CALLS:
        return _returns_text(_callee(frame, number, stale), stale, assumed)
    if instruction.opname in _LOCAL_LOADS and (name := instruction.argval) in stale:
        # It holds what it does now, or what some assignment gives it.
        stores = [n for n, other in enumerate(instructions) if (other.opname, other.argval) == ("STORE_FAST", name)]
        is_text_now = type(frame.f_locals.get(name, "")) is str
        return is_text_now and all(_operand_is_text(frame, n, 0, stale, assumed) for n in stores)
    return type(_value(frame, number, stale)) in TEXT_TYPES


def _returns_text(callee: Any, stale: _StaleNames, assumed: frozenset) -> bool:
    if type(callee) is BuiltinMethodType and type(callee.__self__) in TEXT_TYPES:
        return callee.__name__ in _GIVE_TEXT
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType or function.__code__.co_flags & _SUSPENDS or len(assumed) > _MOST_PLACES:
        return callee is str or callee is repr or callee is format
    frame, instructions = _Unstarted(function), _instructions(function.__code__)[0]
    stale |= _assigned(instructions)
    return all(
        type(other.argval) is str if other.opname == "RETURN_CONST" else _operand_is_text(frame, n, 0, stale, assumed)
        for n, other in enumerate(instructions)
        if other.opname in _WAYS_OUT
    )


def _assigned(instructions: Sequence[dis.Instruction]) -> _StaleNames:
    return frozenset(other.argval for other in instructions if other.opname.startswith(("STORE_", "DELETE_")))


@lru_cache(maxsize=1024)
def _successors(code: CodeType) -> list[list[int]]:
    """The instructions that may run after each one, handlers of exceptions included."""
    (instructions, numbers), handlers = _instructions(code), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [
        [number + 1] * (not other.opname.startswith(_ENDS) and number + 1 < len(instructions))
        + ([numbers[other.argval]] if other.opcode in dis.hasjrel else [])
        + [numbers[handler.target] for handler in handlers if handler.start <= other.offset < handler.end]
        for number, other in enumerate(instructions)
    ]


@lru_cache(maxsize=4096)
def _reads(code: CodeType, variable: str, start: int) -> list[tuple[int, _StaleNames]] | None:
    """Where the value that a local variable has at `start` is put on top of the stack, and what is assigned on the way.

    None if it may be read in some other way.
    """
    if variable in code.co_cellvars or not _READ_VARIABLES.isdisjoint(code.co_names):
        return None
    instructions, successors = _instructions(code)[0], _successors(code)
    reached, pending = {start: frozenset[str]()}, [start]
    while pending:
        instruction = instructions[number := pending.pop()]
        if instruction.opname == "STORE_FAST" and instruction.argval == variable:
            continue
        stale = reached[number] | _assigned([instruction])
        for following in successors[number]:
            if following not in reached or not stale <= reached[following]:
                reached[following] = reached.get(following, stale) | stale
                pending.append(following)
    return [
        (n, reached[n]) for n in reached if "LOAD_FAST" in instructions[n].opname and instructions[n].argval == variable
    ]


def _through_variable(place: _TextSite, variable: str, start: int) -> list[_TextSite] | None:
    if (reads := _reads(place.frame.f_code, variable, start)) is None:
        return None
    return [place._replace(number=number, stale=place.stale | stale) for number, stale in reads]


class _Unstarted:
    """What is known of a frame that a call is going to make. Its parameters are None until they are told."""

    def __init__(self, function: Any) -> None:
        self.f_code, self.f_globals, self.f_back = function.__code__, function.__globals__, None
        self.f_builtins = function.__builtins__
        self.f_locals: dict[str, Any] = dict.fromkeys(inspect.getargs(self.f_code).args)


def _into_call(
    place: _TextSite, call: int, above: int, is_output_sink: Callable[[Any], bool]
) -> list[_TextSite] | None:
    frame = place.frame
    instructions, callee = _instructions(frame.f_code)[0], _callee(frame, call, place.stale)
    if is_output_sink(callee):
        return []
    if _is_method_of_text(callee, "join"):  # which would take a string apart
        return [place._replace(number=call, in_sequence=False)] if place.in_sequence else None
    function, count = callee.__func__ if type(callee) is MethodType else callee, instructions[call].arg or 0
    has_keywords = any(other.opname in ("KW_NAMES", "CALL_KW") for other in instructions[call - 2 : call + 1])
    position = count - 1 - above + (function is not callee)
    if type(function) is not FunctionType or has_keywords or not 0 <= position < function.__code__.co_argcount:
        return None
    inner, names = _Unstarted(function), function.__code__.co_varnames[: function.__code__.co_argcount]
    given = ["" if _operand_is_text(frame, call, n, place.stale) else None for n in reversed(range(count))]
    inner.f_locals.update(zip(reversed(names), reversed(function.__defaults__ or ())))
    inner.f_locals.update(zip(names, given if function is callee else [callee.__self__, *given]))
    return _through_variable(place._replace(frame=inner), names[position], 0)


def _into_caller(
    place: _TextSite, use: dis.Instruction, is_output_sink: Callable[[Any], bool]
) -> list[_TextSite] | None:
    frame = place.frame
    if (caller := frame.f_back) is None:
        return None
    if use.opname == "RETURN_VALUE" and is_output_sink(caller.f_code):
        return []
    instructions, call = _instructions(caller.f_code)[0], _running(caller)
    callee = _callee(caller, call) if instructions[call].opname in _CALLS else None
    onwards = place._replace(frame=caller, number=call)
    if use.opname == "YIELD_VALUE":
        # Nothing may stand between the two, as `map` might.
        before = [other.opname for other in instructions[:call] if other.opname not in _IDLE][-2:]
        is_followed = _is_method_of_text(callee, "join") and before == ["GET_ITER", "CALL"] and not place.in_sequence
    elif use.opname == "LIST_APPEND":
        is_followed = frame.f_code.co_name == "<listcomp>" and use.arg != 1  # which builds some other list
        onwards = onwards._replace(in_sequence=True)
    else:
        is_followed = getattr(callee, "__code__", None) is frame.f_code or _makes_text(caller, call)
    return [onwards] if is_followed else None


def _onwards(place: _TextSite, is_output_sink: Callable[[Any], bool]) -> list[_TextSite] | None:
    """The instructions whose results hold the text that is the result of this one. None if it may be read."""
    frame = place.frame
    number, above = _consumer(frame.f_code, place.number)
    use = _instructions(frame.f_code)[0][number]
    if use.opname in _SEQUENCES:
        return [place._replace(number=number, in_sequence=True)]
    if use.opname == "STORE_FAST":
        return _through_variable(place._replace(stale=place.stale | {use.argval}), use.argval, number + 1)
    if use.opname in _CALLS:
        return _into_call(place, number, above, is_output_sink)
    if use.opname in ("RETURN_VALUE", "YIELD_VALUE", "LIST_APPEND") and not above:
        return _into_caller(place, use, is_output_sink)
    if use.opname == "BINARY_OP" and use.argrepr in ("+", "+="):
        is_kept = _operand_is_text(frame, number, 1 - above, place.stale)  # anything else has a `+` of its own
    else:
        is_kept = use.opname in ("BUILD_STRING", "FORMAT_SIMPLE") or (use.opname == "FORMAT_VALUE" and not use.arg)
    if is_kept and not place.in_sequence:
        return [place._replace(number=number)]
    return [] if use.opname == "POP_TOP" else None


def text_only_reaches(frame: FrameType, is_output_sink: Callable[[Any], bool], is_whole: bool = False) -> bool:
    """Whether the text that `frame` is making is only ever joined to other strings and handed to an outlet, unread.

    An outlet is a function that is called with it, or the code of a frame that it is returned to.
    With `is_whole`, the running instruction is known to give the text as it is.
    """
    if not (is_whole or _makes_text(frame, _running(frame))):
        return False
    pending = [_TextSite(frame, _running(frame))]
    seen = set(pending)
    while pending:
        if (places := _onwards(pending.pop(), is_output_sink)) is None or len(seen) > _MOST_PLACES:
            return False
        pending += [place for place in places if place not in seen]
        seen.update(places)
    return True


@lru_cache(maxsize=1024)
def percent_templates(code: CodeType) -> frozenset[str]:
    """The string constants that it uses as the left side of `%` and in no other way."""
    instructions = _instructions(code)[0]

    def is_formatted(number: int, may_be_stored: bool) -> bool:
        number, above = _consumer(code, number)
        use = instructions[number]
        if use.opname == "STORE_FAST" and may_be_stored and (reads := _reads(code, use.argval, number + 1)):
            return all(is_formatted(read, False) for read, _ in reads)
        return use.opname == "BINARY_OP" and use.argrepr == "%" and above == 1

    loads = [(n, other.argval) for n, other in enumerate(instructions) if other.opname == "LOAD_CONST"]
    uses = [(text, is_formatted(n, True)) for n, text in loads if type(text) is str and "%" in text]
    return frozenset(text for text, _ in uses) - {text for text, is_template in uses if not is_template}


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it, or any code nested in it, mentions."""
    return [*code.co_names, *[name for item in code.co_consts if type(item) is CodeType for name in names_in(item)]]


def is_used_as_a_class(frame: FrameType) -> bool:
    """Whether what `frame` is looking up is only compared, subscripted, matched or asked for an attribute."""
    use = _instructions(frame.f_code)[0][_consumer(frame.f_code, _running(frame))[0]]
    return use.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "BINARY_", "IS_OP", "COMPARE_OP", "BUILD_TUPLE", "MATCH"))


def callee_given(frame: FrameType) -> Any:
    """The function that is given what `frame` is looking up. None if that is not known."""
    number, _ = _consumer(frame.f_code, _running(frame))
    return _callee(frame, number) if _instructions(frame.f_code)[0][number].opname in _CALLS else None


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
