"""Answers questions about the user's bytecode, chiefly what a running function will do with the value it is computing.

Bytecode changes with every release of Python, so the front end's knowledge of it is kept here and in `text_flow`.
Every answer errs towards "the code may do anything", and on a Python that is not in `KNOWN_VERSIONS` that is the only
answer. Such an answer costs guards or a refusal, never a wrong result.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

KNOWN_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14), (3, 15))
IS_KNOWN = sys.implementation.name == "cpython" and sys.version_info[:2] in KNOWN_VERSIONS

UNKNOWN = object()  # stands for a value that the bytecode does not determine

NEVER_READS = ".never"  # a parameter of the lambdas that mention variables which are dead after a rolled loop

CALLS = ("CALL", "CALL_KW")
NO_OPS = ("NOP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
LOCAL_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NONLOCAL_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")
_NONLOCAL_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")  # the unconditional ones
_NO_FALL_THROUGH = (*_JUMPS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
# These three hold prefixes of instruction names.
_PUSHES = (*_CONSTANT_LOADS, "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "PUSH_NULL", "BUILD_")
_BRANCHES = ("POP_JUMP", "JUMP_IF")
_TOUCH_ONLY_THE_TOP = (*_BRANCHES, "POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "STORE_FAST", "LIST_APPEND")
_LOCAL_ACCESS = re.compile("(?:LOAD|STORE)_FAST")

VariableNames = frozenset[str]


class Use(NamedTuple):
    """An instruction that takes a value off the stack."""

    number: int
    above: int  # how many other values lie above it on the stack when the instruction starts


class Disassembly:
    """The instructions of one code object, numbered from zero, with their control flow and their flow of values."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions = [part for whole in dis.get_instructions(code) for part in _normalized(whole)]
        self.numbers: dict[int, int] = {}  # by offset; the inline caches after an instruction count as part of it
        ends = [*[instruction.offset for instruction in self.instructions[1:]], len(code.co_code)]
        for number, (instruction, end) in enumerate(zip(self.instructions, ends)):
            self.numbers.update(dict.fromkeys(range(instruction.offset + 2, end, 2), number))
            self.numbers.setdefault(instruction.offset, number)
        self._uses: dict[int, list[Use]] = {}

    def __getitem__(self, number: int) -> dis.Instruction:
        return self.instructions[number]

    def running_at(self, offset: int) -> int:
        """Return the number of the instruction that a frame is running when its `f_lasti` is `offset`."""
        number = self.numbers[offset]
        return number + 1 if self[number].opname == "PRECALL" else number  # on 3.11, PRECALL makes some calls itself

    def edges(self, number: int) -> Iterator[tuple[int, int]]:
        """Yield each instruction that may run next if nothing is raised, with the change in stack depth on the way."""
        instruction = self[number]
        if instruction.opname not in _NO_FALL_THROUGH and number + 1 < len(self.instructions):
            yield number + 1, _stack_effect(instruction)
        # The argument of END_ASYNC_FOR is listed as a jump target, but only a debugger uses it.
        if instruction.opcode in dis.hasjrel and instruction.opname != "END_ASYNC_FOR":
            yield self.numbers[instruction.argval], _stack_effect(instruction, jump=True)

    @cached_property
    def successors(self) -> list[list[int]]:
        """The instructions that may run after each one, exception handlers included."""
        handlers = dis.Bytecode(self.code).exception_entries  # type: ignore[attr-defined]
        return [
            [target for target, _ in self.edges(number)]
            + [self.numbers[handler.target] for handler in handlers if handler.start <= step.offset < handler.end]
            for number, step in enumerate(self.instructions)
        ]

    @cached_property
    def protected(self) -> frozenset[int]:
        """The instructions that have an exception handler."""
        return frozenset(n for n, after in enumerate(self.successors) if len(after) > len([*self.edges(n)]))

    def keywords_of(self, call: int) -> tuple[str, ...]:
        """Return the keywords of a call's last arguments."""
        if self[call].opname == "CALL_KW":
            return self[call - 1].argval
        before = itertools.takewhile(lambda step: step.opname in NO_OPS, reversed(self.instructions[:call]))
        return next((self.code.co_consts[step.arg or 0] for step in before if step.opname == "KW_NAMES"), ())

    def is_assertion(self, call: int) -> bool:
        """Return whether a call makes the exception of an `assert`."""
        callees = [self[number] for number in self.producers(call, 1)]
        return all(step.opname == "LOAD_ASSERTION_ERROR" or step.argval is AssertionError for step in callees)

    def must_raise(self, number: int) -> bool:
        """Return whether every path from an instruction leads to a `raise`, with no loop on the way."""
        pending, seen = [number], set[int]()
        while pending:
            if (number := pending.pop()) in seen or self[number].opname == "RAISE_VARARGS":
                continue
            seen.add(number)
            targets = [target for target, _ in self.edges(number)]
            if self[number].opname in EXITS or not targets or min(targets) <= number:
                return False
            pending += targets
        return True

    @cached_property
    def _incoming_edges(self) -> list[list[tuple[int, int]]]:
        incoming: list[list[tuple[int, int]]] = [[] for _ in self.instructions]
        for number in range(len(self.instructions)):
            for target, effect in self.edges(number):
                incoming[target].append((number, effect))
        return incoming

    def uses(self, number: int) -> list[Use]:
        """Return the instructions that may take the result of instruction `number`, one for each path.

        The result of a LIST_APPEND is the list that it appends to.
        """
        if number in self._uses:
            return self._uses[number]
        start = (self[number].arg or 0) - 1 if self[number].opname == "LIST_APPEND" else 0
        pending = [Use(target, start) for target, _ in self.edges(number)]
        found, seen = [], set[int]()
        while pending:
            use = pending.pop()
            if use.number in seen:
                continue
            seen.add(use.number)
            instruction, above = self[use.number], use.above
            if instruction.opname == "SWAP":
                other = (instruction.arg or 0) - 1
                above = {0: other, other: 0}.get(above, above)
            elif _reaches(instruction, above):
                found.append(use)
                continue
            pending += [Use(target, above + effect) for target, effect in self.edges(use.number)]
        self._uses[number] = found
        return found

    def producers(self, number: int, above: int) -> set[int]:
        """Return the instructions that may compute the operand of instruction `number` that lies under `above` others.

        A conditional expression has one for each arm. Instruction 0, which computes nothing, stands for any that
        cannot be traced back, such as an exception that is being handled.
        """
        found, seen, pending = set[int](), set[int](), [(number, above)]
        while pending:
            number, above = pending.pop()
            if number in seen:
                continue
            seen.add(number)
            if not self._incoming_edges[number]:
                found.add(0)
            for source, effect in self._incoming_edges[number]:
                if _leaves_alone(self[source], above, effect):
                    # From Python 3.13 on, a callee lies under the NULL that PUSH_NULL adds, so the count stays at 0.
                    pending.append((source, max(above - effect, 0)))
                else:
                    found.add(source)
        return found

    @cached_property
    def callee_spans(self) -> frozenset[dis.Positions]:
        """The source spans of the names and attributes that the code calls directly."""
        start, end = operator.attrgetter("lineno", "col_offset"), operator.attrgetter("end_lineno", "end_col_offset")
        located: list[Any] = [step for step in self.instructions if step.positions and None not in step.positions]
        loads = defaultdict(list)
        for step in located:
            if step.opname.startswith("LOAD"):
                loads[start(step.positions)].append(step.positions)
        callees = set()
        # A callee is the longest load that starts where its call does and ends inside it.
        for call in (step.positions for step in located if step.opname in (*CALLS, "CALL_FUNCTION_EX")):
            if inside := [span for span in loads[start(call)] if end(span) < end(call)]:
                callees.add(max(inside, key=end))
        return frozenset(callees)


@lru_cache(maxsize=1024)
def disassemble(code: CodeType) -> Disassembly:
    """Return the shared disassembly of a code object."""
    return Disassembly(code)


def _normalized(instruction: Any) -> list[dis.Instruction]:
    """Return the plain instructions that one stands for.

    Python 3.13 joins two accesses to local variables, and 3.15 has an instruction for constants such as "" and True.
    """
    if instruction.opname == "LOAD_COMMON_CONSTANT":
        return [instruction._replace(opname="LOAD_CONST", argval=vars(dis)["_common_constants"][instruction.arg])]
    halves = _LOCAL_ACCESS.findall(instruction.opname)
    if len(halves) != 2:
        return [instruction]
    return [
        instruction._replace(opname=name, opcode=dis.opmap[name], argval=variable)
        for name, variable in zip(halves, instruction.argval)
    ]


def _stack_effect(instruction: dis.Instruction, jump: bool = False) -> int:
    """Return the change in stack depth. Python 3.11 shares a call's between PRECALL and CALL; here CALL has it all."""
    if instruction.opname in NO_OPS:
        return 0
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _reaches(instruction: dis.Instruction, above: int) -> bool:
    """Return whether the instruction may take or read the value that lies under `above` others when it starts."""
    name = instruction.opname
    if name in NO_OPS or name in _JUMPS:
        return False
    if name in EXITS or name in ("RAISE_VARARGS", "RERAISE"):
        return True
    if name == "COPY":
        return (instruction.arg or 0) > above
    left_above = above + _stack_effect(instruction)
    if above == 0:
        return left_above <= 0 or not name.startswith(_PUSHES)
    # Most instructions leave a result. If nothing is left above the value, then that result has taken its place.
    return left_above < 0 if name.startswith(_TOUCH_ONLY_THE_TOP) else left_above <= 0


def _leaves_alone(instruction: dis.Instruction, above: int, effect: int) -> bool:
    """Return whether the value that lies under `above` others after the instruction was there before it too."""
    name = instruction.opname
    if name in (*NO_OPS, *_JUMPS, "PUSH_NULL", "POP_TOP") or name.startswith(_BRANCHES):
        return True
    if name == "SWAP":
        return (instruction.arg or 0) <= above
    return above >= max(effect, 1)


def result_of(frame: Any, number: int, stale: VariableNames) -> Any:
    """Return the result of an instruction that loads a constant, a variable or an attribute of one, or else UNKNOWN.

    The value is read from `frame` as it is now. `stale` names the variables and attributes that may have been
    assigned by the time that the instruction runs.
    """
    instruction = disassemble(frame.f_code)[number]
    operation, name = instruction.opname, instruction.argval
    if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return instruction.argval
    if operation not in (*_ATTRIBUTE_LOADS, *_NONLOCAL_LOADS, *LOCAL_LOADS) or name in stale:
        return UNKNOWN
    try:
        if operation in _ATTRIBUTE_LOADS:
            owner = operand_of(frame, number, 0, stale)
            # Reading a property would run the user's code a second time.
            if owner is UNKNOWN or isinstance(getattr(type(owner), name, None), property):
                return UNKNOWN
            return getattr(owner, name)
        return _global(frame, name) if operation == "LOAD_GLOBAL" else frame.f_locals[name]
    except (KeyError, AttributeError):
        return UNKNOWN


def _global(frame: FrameType, name: str) -> Any:
    try:
        return frame.f_globals[name]  # `get` would pass over a global that is captured when it is first read
    except KeyError:
        return frame.f_builtins[name]


def operand_of(frame: Any, number: int, above: int, stale: VariableNames) -> Any:
    """Return the operand of instruction `number` that lies under `above` others, or UNKNOWN."""
    first, *others = disassemble(frame.f_code).producers(number, above)
    return UNKNOWN if others else result_of(frame, first, stale)


def callee_of(frame: Any, number: int, stale: VariableNames = frozenset()) -> Any:
    """Return what instruction `number` calls, or None if it is no call or its callee cannot be told."""
    instruction = disassemble(frame.f_code)[number]
    if instruction.opname not in CALLS:
        return None
    found = operand_of(frame, number, -1 - _stack_effect(instruction), stale)
    return None if found is UNKNOWN else found


def _uses_of_running(frame: FrameType) -> list[tuple[int, dis.Instruction]]:
    """Return the instructions, with their numbers, that may take the value which `frame` is computing."""
    if not IS_KNOWN:
        return []
    code = disassemble(frame.f_code)
    return [(use.number, code[use.number]) for use in code.uses(code.running_at(frame.f_lasti))]


def is_being_called(frame: FrameType) -> bool:
    """Return whether the name that `frame` is looking up is called at once: `np.float32(x)`, not `dtype=np.float32`.

    A type must stay itself wherever it might be compared, and can be replaced only where it is just called.
    """
    if not IS_KNOWN:
        return False
    code = disassemble(frame.f_code)
    return code[code.numbers[frame.f_lasti]].positions in code.callee_spans


def next_attribute(frame: FrameType) -> str | None:
    """Return the attribute that is at once taken of what `frame` is looking up: "reduce" in `np.add.reduce`."""
    match _uses_of_running(frame):
        case [(_, use)] if use.opname in _ATTRIBUTE_LOADS:
            return use.argval
    return None


def is_used_as_a_class(frame: FrameType) -> bool:
    """Return whether what `frame` is looking up is only compared, subscripted, matched or asked for an attribute."""
    harmless = (*_ATTRIBUTE_LOADS, "BINARY_", "IS_OP", "COMPARE_OP", "BUILD_TUPLE", "MATCH")
    uses = _uses_of_running(frame)
    return bool(uses) and all(use.opname.startswith(harmless) for _, use in uses)


def receiving_function(frame: FrameType) -> Any:
    """Return the function that is passed what `frame` is looking up, or None if that cannot be told."""
    callees = [callee_of(frame, number) for number, _ in _uses_of_running(frame)]
    return callees[0] if len(set(map(id, callees))) == 1 else None


def heads_unbroken_loop(frame: FrameType) -> bool:
    """Return whether the call that `frame` is making heads a `for` loop that nothing but an error leaves early."""
    return IS_KNOWN and _heads_unbroken_loop(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=1024)
def _heads_unbroken_loop(code_object: CodeType, offset: int) -> bool:
    code = disassemble(code_object)
    call = code.running_at(offset)
    following = [step for step in code.instructions[call + 1 : call + 6] if step.opname not in NO_OPS]
    if [step.opname for step in following[:2]] != ["GET_ITER", "FOR_ITER"]:
        return False
    head = following[1]
    body = code.instructions[code.numbers[head.offset] + 1 : code.numbers[head.argval]]
    targets = [step.argval for step in body if step.opcode in dis.hasjrel]
    repeats = bool(body) and body[-1].opname == "JUMP_BACKWARD"
    # A jump back to the head may land on one of two EXTENDED_ARG instructions before it.
    stays = all(head.offset - 4 <= target < head.argval for target in targets)
    return repeats and stays and not any(step.opname in EXITS for step in body)


def running_loops(frame: FrameType) -> list[int]:
    """Return the first line of each loop that `frame` is running or about to enter, from the outermost inwards."""
    return [line for line, last in _loop_lines(frame.f_code) if line <= frame.f_lineno <= last]


@lru_cache(maxsize=1024)
def _loop_lines(code: CodeType) -> list[tuple[int, int]]:
    """Return the first and last line of each loop. On some Pythons, an exception handler looks like one too."""
    steps, spans = [*dis.get_instructions(code)], dict[int, int]()
    for jump in steps:
        if "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            inside = [step.positions for step in steps if jump.argval <= step.offset <= jump.offset]
            if lines := [position.lineno for position in inside if position and position.lineno]:
                spans[min(lines)] = max(spans.get(min(lines), 0), *lines)
    return sorted(spans.items())


def has_jumps(code: CodeType) -> bool:
    """Return whether some code has a branch, a loop or a handler."""
    return bool(code.co_exceptiontable) or not {*dis.hasjrel}.isdisjoint(code.co_code[::2])


def nested_code(code: CodeType) -> list[CodeType]:
    """Return a code object and those of all the functions, classes and comprehensions inside it."""
    return [code, *[inner for item in code.co_consts if type(item) is CodeType for inner in nested_code(item)]]


def is_private(code: CodeType, variable: str) -> bool:
    """Return whether no other code reads or assigns one of a function's variables."""
    sharing = [inner for inner in code.co_consts if type(inner) is CodeType and variable in inner.co_freevars]
    return variable not in code.co_freevars and all(NEVER_READS in inner.co_varnames for inner in sharing)


def names_in(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that a code object, or any nested in it, uses."""
    return [name for inner in nested_code(code) for name in inner.co_names]


def _operands_of(code: CodeType, operation: str) -> list[str]:
    """Return the globals or attributes to which a code object may apply an instruction."""
    if not IS_KNOWN:
        return list(code.co_names)
    if dis.opmap[operation] not in code.co_code[::2]:  # which is far quicker than disassembling
        return []
    return [step.argval for step in disassemble(code).instructions if step.opname == operation]


def deletes_attributes(code: CodeType) -> bool:
    """Return whether the code may have a `del x.name`."""
    return bool(_operands_of(code, "DELETE_ATTR"))


def assigns_globals(code: CodeType) -> bool:
    """Return whether the code, or any nested in it, may assign to a global."""
    return any(_operands_of(inner, "STORE_GLOBAL") for inner in nested_code(code))


def globals_accessed_directly(code: CodeType) -> list[str]:
    """Return the globals that a class body reads or a `del` removes, neither of which goes through `__missing__`."""
    names: list[str] = []
    for inner in nested_code(code):
        is_function = inner.co_flags & inspect.CO_OPTIMIZED
        names += _operands_of(inner, "DELETE_GLOBAL") if is_function else inner.co_names
    return names


def sets_tested_in(code: CodeType) -> set[frozenset]:
    """Return the constant sets that a code object has on the right of an `in`, and uses in no other way."""
    steps = [step for step in disassemble(code).instructions if step.opname not in NO_OPS] if IS_KNOWN else []
    loads = [(step.argval, after.opname) for step, after in itertools.pairwise(steps) if type(step.argval) is frozenset]
    return {items for items, _ in loads} - {items for items, use in loads if use != "CONTAINS_OP"}


def reads_exceptions(code: CodeType) -> bool:
    """Return whether the code may get hold of an exception that is raised, by `except ... as` or as an `__exit__`."""
    if not IS_KNOWN or code.co_name in ("__exit__", "__aexit__"):
        return True
    if not code.co_exceptiontable:
        return False
    steps = [step.opname for step in disassemble(code).instructions if step.opname not in NO_OPS]
    matches = [number for number, name in enumerate(steps) if name in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")]
    return any(steps[number + 2] != "POP_TOP" for number in matches)  # after the jump to the next clause


class IdentityTests(NamedTuple):
    """What some code has on the right of an `is`."""

    names: frozenset[str]  # of globals, attributes and free variables that the code never assigns
    has_others: bool  # whether there is any other operand that may be a number or a tuple
    has_python_booleans: bool  # True, False or the result of a comparison
    has_numpy_booleans: bool  # np.True_ or np.False_


def identity_tests_in(code: CodeType) -> IdentityTests:
    """Return what a code object, and any nested in it, compares by identity."""
    return _identity_tests_in(code) if IS_KNOWN else IdentityTests(frozenset(), True, True, True)


@lru_cache(maxsize=4096)
def _identity_tests_in(code: CodeType) -> IdentityTests:
    codes = nested_code(code)
    steps = [step for inner in codes for step in disassemble(inner).instructions if step.opname != "EXTENDED_ARG"]
    assigned = {step.argval for step in steps if step.opname in _NONLOCAL_STORES}
    assigned.update(name for inner in codes for name in inner.co_cellvars)
    names, has_python_booleans, has_numpy_booleans = set(), False, False
    has_others = not {"is_", "is_not"}.isdisjoint(names_in(code))
    for operand, step in itertools.pairwise(steps):
        if step.opname != "IS_OP":
            continue
        if type(operand.argval) is bool or operand.opname == "COMPARE_OP":
            has_python_booleans = True
        elif operand.argval in ("True_", "False_"):
            has_numpy_booleans = True
        elif operand.opname in _NONLOCAL_LOADS and operand.argval not in assigned and not step.is_jump_target:
            names.add(operand.argval)
        elif operand.opname not in _CONSTANT_LOADS or step.is_jump_target:
            has_others = True
    return IdentityTests(frozenset(names), has_others, has_python_booleans, has_numpy_booleans)


def unknown_bytecode(what: str) -> str:
    """Return the message that refuses `what` because this Python's bytecode is not known."""
    oldest, newest = ("{}.{}".format(*version) for version in (KNOWN_VERSIONS[0], KNOWN_VERSIONS[-1]))
    running = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"compiling {what} means reading bytecode, and that of {running} is not known to this version of tracejit. "
        f"Upgrade tracejit, or use CPython {oldest} to {newest}."
    )
