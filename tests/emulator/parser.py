"""PTX text to a tree of declarations and statements. Nothing here knows what an instruction means."""

import re
from dataclasses import dataclass, field

from .errors import Refusal

IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:version|address_size|file|loc)\s[^\n]*", re.DOTALL | re.MULTILINE)
LINKAGE = r"(?:\.(?:visible|weak|common|extern)\s+)*"
TARGET = re.compile(r"\s*\.target\s+sm_(\d+)(\d)a?\b")
HEADER = re.compile(rf"\s*{LINKAGE}\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])")
VARIABLE = re.compile(
    rf"\s*({LINKAGE})\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.([bsuf]\d+)\s+"
    r"(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^;}]*)\}?)?\s*(?:;|\Z)"
)
ITEM = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
STATEMENT = re.compile(r"(?:@(!?[\w%$]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")
DIRECTIVES = {"maxntid", "reqntid", "minnctapersm", "maxnreg", "noreturn"}


@dataclass
class Variable:
    space: str
    name: str
    type: str
    size: int
    alignment: int
    external: bool
    values: list


@dataclass(slots=True)
class Statement:
    guard: str | None
    opcode: str
    operands: list
    text: str


@dataclass
class Scope:
    """One pair of braces. Its items are statements, labels (as strings) and inner scopes."""

    registers: dict = field(default_factory=dict)  # `%r<9>` is filed under "%r<"
    variables: list = field(default_factory=list)
    items: list = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list
    parameters: list
    directives: dict
    body: Scope


@dataclass
class Source:
    target: tuple = (0, 0)
    variables: list = field(default_factory=list)
    functions: dict = field(default_factory=dict)


def parse(ptx):
    text = IGNORED.sub("", ptx).rstrip()
    source = Source()
    position = 0
    while position < len(text):
        if match := TARGET.match(text, position):
            source.target = (int(match[1]), int(match[2]))
        elif match := VARIABLE.match(text, position):
            source.variables.append(parse_variable(match[0]))
        elif not (match := HEADER.match(text, position)):
            raise Refusal(f"unknown declaration `{text[position : position + 80].strip()}`")
        elif match[6] == "{":
            source.functions[match[3]], position = parse_function(text, match)
            continue
        position = match.end()
    return source


def parse_function(text, header):
    kind, results, name, parameters, tuning, _ = header.groups()
    directives = {}
    for directive, numbers in re.findall(r"\.(\w+)([^.]*)", tuning):
        if directive not in DIRECTIVES:
            raise Refusal(f"unknown directive `.{directive}`")
        directives[directive] = [int(number) for number in re.findall(r"\d+", numbers)]
    body, end = parse_scope(text, header.end())
    return Function(name, kind == "entry", parse_list(results), parse_list(parameters), directives, body), end


def parse_list(text):
    return [parse_variable(part) for part in (text or "").split(",") if part.strip()]


def parse_variable(text):
    if not (match := VARIABLE.fullmatch(text)):
        raise Refusal(f"unknown declaration `{text.strip()}`")
    linkage, space, alignment, kind, name, count, initial = match.groups()
    width = int(kind[1:]) // 8
    values = [value.strip() for value in initial.split(",")] if initial else []
    length = 1 if count is None else int(count or len(values))
    return Variable(space, name, kind, width * length, int(alignment or width), "extern" in linkage, values)


def parse_scope(text, position):
    """Reads up to the matching brace, and returns the scope with the position after it."""
    scope = Scope()
    while match := ITEM.match(text, position):
        position = match.end()
        brace, label, line = match.groups()
        if brace == "}":
            return scope, position
        if brace:
            inner, position = parse_scope(text, position)
            scope.items.append(inner)
        elif label:
            scope.items.append(label)
        elif statement := STATEMENT.fullmatch(line):
            guard, opcode, operands = statement.groups()
            scope.items.append(Statement(guard, opcode, OPERAND.findall("".join(operands.split())), line))
        elif registers := REGISTERS.fullmatch(line):
            for name in registers[2].split(","):
                scope.registers[re.sub(r"\d+>", "", name.strip())] = registers[1]
        elif not line.startswith(".pragma"):
            scope.variables.append(parse_variable(line))
    raise Refusal("a brace is never closed")
