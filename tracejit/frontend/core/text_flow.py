"""An escape analysis, over bytecode, for the text of a traced value.

`f"{loss:.3f}"` must give a `str` while tracing, before the value exists, so it gives a marker that is replaced after
each call. That is right only if nothing reads the marker. This module follows the string forwards from the instruction
that makes it, through variables, concatenations, lists, calls and returns, until every path ends in a sink.

A sink is either an output, or the message of an error. A message may be any text in a trace that does not raise it.
"""

from __future__ import annotations

import dis
import enum
import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from string import Formatter
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from tracejit.errors import PACKAGE_FOLDER
from tracejit.frontend.core import bytecode
from tracejit.frontend.core.bytecode import CALLS, Use, VariableNames, callee_of, disassemble
from tracejit.frontend.core.trace import current_trace, refuse

TEXT_TYPES: set[type] = {str}  # the types whose `+` only concatenates

_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_STORES = ("STORE_FAST", "STORE_DEREF")
_MAKE_FUNCTIONS = ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")
_HAS_SPECIFICATION, _CONVERSION = 4, 3  # bit masks for the argument of FORMAT_VALUE
_AS_STR = 1  # the conversion `!s`
_MOST_SITES = 200  # the analysis gives up after following a text this far
_READ_ANY_VARIABLE = frozenset(("locals", "vars", "f_locals", "eval", "exec"))
_METHODS_GIVING_TEXT = frozenset(
    "capitalize center format join ljust lower lstrip replace rjust rstrip strip title upper zfill".split()
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Sink(enum.Flag):
    """Where a text ends up."""

    NOWHERE = 0
    OUTPUT = enum.auto()
    ERROR = enum.auto()  # the message of an exception that may be raised
    HANDLER = enum.auto()  # and that exception may be caught


# Gives the sink that a function is for the argument with this position or keyword, or that the code of a frame is for
# what is returned to it. None if it may read the text.
SinkTest = Callable[[Any, int | str], Sink | None]


class _TextSite(NamedTuple):
    """An instruction whose result will hold the text that is being followed."""

    frame: Any
    number: int
    in_sequence: bool = False  # the text is an item of a list or tuple there, and not a part of a string
    stale: VariableNames = frozenset()  # the variables and attributes that may have been assigned by then
    is_whole: bool = True  # it has not been cut, padded or otherwise rewritten on the way
    is_protected: bool = False  # a call that has yet to be made, and that leads there, has an exception handler


class _FutureFrame:
    """What is known of the frame that a call is going to make. A parameter whose value is not known is None."""

    def __init__(self, function: Any, caller: Any = None) -> None:
        self.caller: Any = getattr(caller, "caller", caller)  # the innermost frame that is running
        self.f_code, self.f_globals, self.f_back = function.__code__, function.__globals__, None
        self.f_builtins = function.__builtins__
        self.f_locals: dict[str, Any] = dict.fromkeys(inspect.getargs(self.f_code).args)


def sinks_of(frame: FrameType, sink_test: SinkTest, is_whole: bool = False) -> Sink | None:
    """Return the sinks of the text that `frame` is making, or None if it may be read before it gets to one.

    With `is_whole`, the caller knows that the running instruction gives the text as it is, without cutting or padding.
    """
    if not bytecode.IS_KNOWN:
        refuse(bytecode.unknown_bytecode("the text of a traced value"))
    running = disassemble(frame.f_code).running_at(frame.f_lasti)
    is_whole = is_whole or _gives_whole_text(frame, running)
    if not (is_whole or _gives_only_text(frame, running)):
        return None
    pending, sinks = [_TextSite(frame, running, is_whole=is_whole)], Sink.NOWHERE
    seen = set(pending)
    while pending:
        site = pending.pop()
        for use in disassemble(site.frame.f_code).uses(site.number):
            found = _judged(site, use, sink_test)
            if found is None or len(seen) > _MOST_SITES:
                return None
            if isinstance(found, Sink):
                sinks |= found
            else:
                pending += [other for other in found if other not in seen]
                seen.update(found)
    return sinks


def is_being_raised(frame: FrameType) -> bool:
    """Return whether `frame` has nothing left to do but raise an exception."""
    code = disassemble(frame.f_code)
    return bytecode.IS_KNOWN and code.must_raise(code.running_at(frame.f_lasti))


def is_applying_percent(frame: FrameType) -> bool:
    """Return whether `frame` is applying `%` to a string."""
    if not bytecode.IS_KNOWN:
        return False
    code = disassemble(frame.f_code)
    number = code.running_at(frame.f_lasti)
    return _is_percent(code[number]) and _operand_is_text(frame, number, 1, frozenset())


def _is_percent(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr in ("%", "%=")


def _judged(site: _TextSite, use: Use, sink_test: SinkTest) -> list[_TextSite] | Sink | None:
    """Return what `_follow` does, with what the surroundings of the use add to that.

    Code that is on its way to a `raise` may read the text, unless a handler could go on with what it has made of it.
    """
    if disassemble(site.frame.f_code).must_raise(use.number) and not _is_protected(site, use.number):
        return Sink.ERROR
    found = _follow(site, use, sink_test)
    if found is Sink.OUTPUT and not site.is_whole:
        return None
    return Sink.ERROR | Sink.HANDLER if found is Sink.ERROR and _is_protected(site, use.number) else found


def _is_protected(site: _TextSite, number: int) -> bool:
    """Return whether traced code has a handler for an exception at this instruction of the site's frame."""
    if site.is_protected or number in disassemble(site.frame.f_code).protected:
        return True
    frame = site.frame.caller if type(site.frame) is _FutureFrame else site.frame
    while (frame := frame.f_back) is not None and frame is not current_trace().first_frame:
        if not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            code = disassemble(frame.f_code)
            if code.running_at(frame.f_lasti) in code.protected:
                return True
    return False


def _follow(site: _TextSite, use: Use, sink_test: SinkTest) -> list[_TextSite] | Sink | None:
    """Return the sites that hold the text once `use` has taken it, or the sink that it is, or None if it may read."""
    code = disassemble(site.frame.f_code)
    instruction = code[use.number]
    operation = instruction.opname
    if operation in ("BUILD_TUPLE", "BUILD_LIST"):
        return [site._replace(number=use.number, in_sequence=True)]
    if operation == "LIST_APPEND":
        # From Python 3.12 on, a comprehension runs in its function's frame, and hides variables there while it lasts.
        hidden = {step.argval for step in code.instructions if step.opname == "LOAD_FAST_AND_CLEAR"}
        return [site._replace(number=use.number, in_sequence=True, stale=site.stale | hidden)]
    if operation in _STORES:
        variable = instruction.argval
        return _follow_variable(site._replace(stale=site.stale | {variable}), variable, use.number + 1)
    if operation in CALLS:
        return _follow_into_call(site, use, sink_test)
    if operation in ("RETURN_VALUE", "YIELD_VALUE") and not use.above:
        return _follow_into_caller(site, operation, sink_test)
    if _is_percent(instruction) and not use.above and _operand_is_text(site.frame, use.number, 1, site.stale):
        return [site._replace(number=use.number, in_sequence=False, is_whole=False)]
    if operation in _FORMATS and use.above == _has_specification(instruction):
        is_plain = not (site.in_sequence or use.above) and (instruction.arg or 0) in (0, _AS_STR)
        return [site._replace(number=use.number, in_sequence=False, is_whole=site.is_whole and is_plain)]
    if operation == "BINARY_OP" and instruction.argrepr in ("+", "+="):
        # Anything but a string has a `+` of its own, which might read the text.
        is_kept = _operand_is_text(site.frame, use.number, 1 - use.above, site.stale)
    else:
        is_kept = operation == "BUILD_STRING"
    if is_kept and not site.in_sequence:
        return [site._replace(number=use.number)]
    return [] if operation == "POP_TOP" or (operation.startswith("POP_JUMP") and operation.endswith("NONE")) else None


def _has_specification(instruction: dis.Instruction) -> bool:
    has_flag = instruction.opname == "FORMAT_VALUE" and bool((instruction.arg or 0) & _HAS_SPECIFICATION)
    return has_flag or instruction.opname == "FORMAT_WITH_SPEC"


def _follow_variable(site: _TextSite, variable: str, start: int) -> list[_TextSite] | None:
    reads = _reads(site.frame.f_code, variable, start)
    if reads is None:
        return None
    return [site._replace(number=number, stale=site.stale | stale) for number, stale in reads]


def _follow_into_call(site: _TextSite, use: Use, sink_test: SinkTest) -> list[_TextSite] | Sink | None:
    frame, call = site.frame, use.number
    code, callee = disassemble(frame.f_code), callee_of(frame, call, site.stale)
    count, keywords = code[call].arg or 0, code.keywords_of(call)
    places: list[int | str] = [*range(count - len(keywords)), *keywords]
    below = use.above - (code[call].opname == "CALL_KW")  # which has the keywords on top
    if _makes_raised_error(code, call, callee):
        return Sink.ERROR
    if below >= count:
        return None
    place = places[-1 - below]
    if (sink := sink_test(callee, place)) is not None:
        return sink
    if _is_method_of_text(callee, "join"):  # given a string instead of a sequence, it would take the text apart
        return [site._replace(number=call, in_sequence=False)] if site.in_sequence else None
    if _is_method_of_text(callee, "format") and _has_plain_fields(callee.__self__, may_convert=True):
        return [site._replace(number=call, in_sequence=False, is_whole=False)]
    is_method = type(callee) is MethodType
    function = callee.__func__ if is_method else callee
    if type(function) is not FunctionType:
        return None
    inner, parameters = _FutureFrame(function, frame), inspect.getargs(function.__code__)
    names = parameters.args[: function.__code__.co_argcount]
    inner.f_locals.update(zip(reversed(names), reversed(function.__defaults__ or ())), **function.__kwdefaults__ or {})
    inner.f_locals.update(zip(names, [callee.__self__] if is_method else ()))
    by_place: dict[Any, str] = {**dict(enumerate(names[is_method:])), **{name: name for name in parameters.args}}
    for above, other in enumerate(reversed(places), use.above - below):
        if other in by_place:
            inner.f_locals[by_place[other]] = _known_argument(frame, call, above, site.stale)
    site = site._replace(frame=inner, is_protected=site.is_protected or call in code.protected)
    if place in by_place:
        return _follow_variable(site, by_place[place], 0)
    is_gathered = type(place) is int and parameters.varargs is not None
    return _follow_variable(site._replace(in_sequence=True), str(parameters.varargs), 0) if is_gathered else None


def _known_argument(frame: Any, call: int, above: int, stale: VariableNames) -> Any:
    """Return a string for an argument that is one, or the class of exceptions that it is. Otherwise None."""
    if _operand_is_text(frame, call, above, stale):
        return ""
    found = bytecode.operand_of(frame, call, above, stale)
    return found if _is_plain_error(found) else None


def _is_plain_error(kind: Any) -> bool:
    """Return whether it is a class of exceptions that runs no Python code to make one."""
    if type(kind) is not type or not issubclass(kind, BaseException):
        return False
    return FunctionType not in (type(kind.__init__), type(kind.__new__))


def _makes_raised_error(code: bytecode.Disassembly, call: int, callee: Any) -> bool:
    """Return whether a call only makes the exception of a `raise` or an `assert`."""
    is_raised = all(code[use.number].opname == "RAISE_VARARGS" for use in code.uses(call))
    # `assert` passes its message in the place of a method's object, so that the call has no arguments.
    return is_raised and (_is_plain_error(callee) or (not code[call].arg and code.is_assertion(call)))


def _follow_into_caller(site: _TextSite, operation: str, sink_test: SinkTest) -> list[_TextSite] | Sink | None:
    frame, caller = site.frame, site.frame.f_back
    if caller is None:
        return None
    if operation == "RETURN_VALUE" and (sink := sink_test(caller.f_code, 0)) is not None:
        return sink
    code = disassemble(caller.f_code)
    call = code.running_at(caller.f_lasti)
    callee = callee_of(caller, call)
    if operation == "YIELD_VALUE":
        # The generator expression must be the very argument of `join`, with nothing such as `map` between the two.
        is_followed = _is_method_of_text(callee, "join") and not site.in_sequence
        is_followed = is_followed and all(_starts_generator(code, number) for number in code.producers(call, 0))
    else:
        is_direct_call = frame.f_code.co_name == "<listcomp>" or getattr(callee, "__code__", None) is frame.f_code
        is_followed = is_direct_call or _gives_whole_text(caller, call)
    return [site._replace(frame=caller, number=call)] if is_followed else None


def _starts_generator(code: bytecode.Disassembly, number: int) -> bool:
    """Return whether an instruction is the call that turns a generator expression's code into a generator."""
    if code[number].opname != "CALL" or code[number].arg or code[number - 1].opname == "PUSH_NULL":
        return False
    return all(code[maker].opname in _MAKE_FUNCTIONS for maker in code.producers(number, 1))


def _assigned(instructions: Iterable[dis.Instruction]) -> VariableNames:
    return frozenset(step.argval for step in instructions if step.opname.startswith(("STORE_", "DELETE_")))


@lru_cache(maxsize=4096)
def _reads(code_object: CodeType, variable: str, start: int) -> list[tuple[int, VariableNames]] | None:
    """Return the loads that see the value which a local variable has at `start`, or None if it may be read otherwise.

    Each load comes with the names that may be assigned on the way to it.
    """
    code = disassemble(code_object)
    # Such as `locals()`, which pytest calls for the message of a failed `assert`.
    of_all = [
        n
        for n, step in enumerate(code.instructions)
        if step.opcode in dis.hasname and step.argval in _READ_ANY_VARIABLE
    ]
    if not (bytecode.is_private(code_object, variable) and all(map(code.must_raise, of_all))):
        return None
    reached, pending = {start: frozenset[str]()}, [start]
    while pending:
        number = pending.pop()
        if code[number].opname in _STORES and code[number].argval == variable:
            continue
        stale = reached[number] | _assigned([code[number]])
        for following in code.successors[number]:
            if following not in reached or not stale <= reached[following]:
                reached[following] = reached.get(following, stale) | stale
                pending.append(following)
    load = "LOAD_DEREF" if variable in code_object.co_cellvars else "LOAD_FAST"
    loads = [number for number in reached if load in code[number].opname and code[number].argval == variable]
    if any(code[number].opname == "LOAD_FAST_AND_CLEAR" for number in loads):  # a comprehension sets it aside
        return None
    return [(number, reached[number]) for number in reached if number in loads or number in of_all]


def _is_method_of_text(callee: Any, name: str) -> bool:
    return type(callee) is BuiltinMethodType and isinstance(callee.__self__, str) and callee.__name__ == name


def _has_plain_fields(template: str, may_convert: bool = False) -> bool:
    """Return whether `template.format` only formats each argument with a fixed specification."""
    try:
        fields = [field for field in Formatter().parse(template) if field[1] is not None]
    except ValueError:
        return False
    return not any(
        (conversion and not may_convert) or set(".[") & set(name or "") or "{" in (spec or "")
        for _, name, spec, conversion in fields
    )


def _gives_whole_text(frame: FrameType, number: int) -> bool:
    """Return whether the instruction's result is the text of its operands, with nothing cut or padded afterwards."""
    instruction = disassemble(frame.f_code)[number]
    if instruction.opname == "FORMAT_VALUE":
        flags = instruction.arg or 0
        return not (flags & _HAS_SPECIFICATION and flags & _CONVERSION)
    if instruction.opname not in CALLS:
        return instruction.opname in _FORMATS
    callee = callee_of(frame, number)
    if _is_method_of_text(callee, "format"):
        return _has_plain_fields(callee.__self__)
    return callee is str or callee is repr or callee is format


def _gives_only_text(frame: FrameType, number: int) -> bool:
    """Return whether the instruction gives a string, and does nothing else with the text of its operands."""
    instruction = disassemble(frame.f_code)[number]
    if _is_percent(instruction):
        return _operand_is_text(frame, number, 1, frozenset())
    callee = callee_of(frame, number)
    is_format = _is_method_of_text(callee, "format") and _has_plain_fields(callee.__self__, may_convert=True)
    return instruction.opname in _FORMATS or is_format


def _operand_is_text(
    frame: Any, number: int, above: int, stale: VariableNames, assumed: frozenset = frozenset()
) -> bool:
    """Return whether the operand of instruction `number` that lies under `above` others is sure to be a `str`."""
    producers = disassemble(frame.f_code).producers(number, above)
    return all(_is_text(frame, producer, stale, assumed) for producer in sorted(producers))


def _is_text(frame: Any, number: int, stale: VariableNames, assumed: frozenset) -> bool:
    """Return whether the result of an instruction is sure to be a `str`.

    `assumed` holds the instructions that are being asked about already. Taking those for text ends any cycle.
    """
    code = disassemble(frame.f_code)
    instruction = code[number]
    if (frame.f_code, number) in assumed or instruction.opname in (*_FORMATS, "BUILD_STRING"):
        return True
    assumed |= {(frame.f_code, number)}
    if instruction.opname == "BINARY_OP":
        left, right = (partial(_operand_is_text, frame, number, above, stale, assumed) for above in (1, 0))
        if instruction.argrepr in ("*", "*="):
            return left() and isinstance(bytecode.operand_of(frame, number, 0, stale), int)
        return left() and (instruction.argrepr == "%" or (instruction.argrepr in ("+", "+=") and right()))
    if instruction.opname in CALLS:
        return _returns_text(callee_of(frame, number, stale), stale, assumed)
    if instruction.opname in bytecode.LOCAL_LOADS and instruction.argval in stale:
        # The variable holds either what it does now, or what one of its assignments gives it.
        store = "STORE_FAST", instruction.argval
        stores = [n for n, step in enumerate(code.instructions) if (step.opname, step.argval) == store]
        is_text_now = type(frame.f_locals.get(instruction.argval, "")) is str
        return is_text_now and all(_operand_is_text(frame, n, 0, stale, assumed) for n in stores)
    return type(bytecode.result_of(frame, number, stale)) in TEXT_TYPES


def _returns_text(callee: Any, stale: VariableNames, assumed: frozenset) -> bool:
    if type(callee) is BuiltinMethodType and type(callee.__self__) in TEXT_TYPES:
        return callee.__name__ in _METHODS_GIVING_TEXT
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType or function.__code__.co_flags & _SUSPENDS or len(assumed) > _MOST_SITES:
        return callee is str or callee is repr or callee is format
    frame, instructions = _FutureFrame(function), disassemble(function.__code__).instructions
    stale |= _assigned(instructions)
    return all(
        type(step.argval) is str if step.opname == "RETURN_CONST" else _operand_is_text(frame, n, 0, stale, assumed)
        for n, step in enumerate(instructions)
        if step.opname in bytecode.EXITS
    )


def percent_templates(code: CodeType) -> frozenset[str]:
    """Return the string constants that a code object uses as the left side of `%` and in no other way."""
    return _percent_templates(code) if bytecode.IS_KNOWN else frozenset()


@lru_cache(maxsize=1024)
def _percent_templates(code_object: CodeType) -> frozenset[str]:
    code = disassemble(code_object)

    def is_formatted(use: Use, may_be_stored: bool) -> bool:
        instruction = code[use.number]
        if instruction.opname == "STORE_FAST" and may_be_stored:
            reads = _reads(code_object, instruction.argval, use.number + 1) or []
            return bool(reads) and all(is_formatted(later, False) for read, _ in reads for later in code.uses(read))
        return instruction.opname == "BINARY_OP" and instruction.argrepr == "%" and use.above == 1

    templates, others = set(), set()
    for number, step in enumerate(code.instructions):
        if step.opname == "LOAD_CONST" and type(step.argval) is str and "%" in step.argval:
            if all(is_formatted(use, True) for use in code.uses(number)):
                templates.add(step.argval)
            else:
                others.add(step.argval)
    return frozenset(templates - others)
