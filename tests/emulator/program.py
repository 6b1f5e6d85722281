"""A parsed kernel to basic blocks of steps, each step a closure `step(registers, batch)`.

Calls are inlined, so a thread's whole state is its registers and the block that it runs next.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from .errors import Refusal
from .instructions import decode
from .memory import SHARED_START
from .operands import TYPES, Operands, Register, elements, literal
from .parser import Scope, parse

SPECIAL_REGISTERS = {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"}
SPECIAL_REGISTERS |= {"%laneid", "%dynamic_smem_size"}
# Compilers do read undefined registers, harmlessly. A conspicuous value exposes the reads that do harm.
UNDEFINED = {dtype: np.full(dtype.itemsize, 0xFB, np.uint8).view(dtype) for dtype in TYPES.values()}
UNDEFINED[TYPES["pred"]] = np.array([False])
RELEASE_INTERVAL = 24  # dead registers are dropped this many at a time


@dataclass(eq=False)
class Block:
    """Straight-line code. It ends by going to `taken` where `condition` holds and to `following` elsewhere."""

    position: int = -1
    instructions: list = field(default_factory=list)  # (step, operands, text), until the steps are final
    steps: list = field(default_factory=list)
    texts: list = field(default_factory=list)
    outputs: list = field(default_factory=list)  # slots written here whose values outlive the block
    gathers: str | None = None
    condition: object = None
    taken: "Block | None" = None
    following: "Block | None" = None  # None: the thread exits


class Names:
    """What each name means in one scope: a register, a label's block, or the registers of a parameter."""

    def __init__(self, builder, outer=None, declared=None):
        self.builder = builder
        self.outer = outer
        self.declared = declared or {}
        self.meanings = {}

    def find(self, name):
        if name in self.meanings:
            return self.meanings[name]
        if kind := self.declared.get(name) or self.declared.get(name.rstrip("0123456789") + "<"):
            if kind not in TYPES:
                raise Refusal(f"unknown register type .{kind}")
            self.meanings[name] = self.builder.register(TYPES[kind if kind[0] != "s" else "u" + kind[1:]])
            return self.meanings[name]
        if self.outer is None:
            raise Refusal(f"unknown name `{name}`")
        return self.outer.find(name)

    def register(self, name):
        if not isinstance(meaning := self.find(name), Register):
            raise Refusal(f"`{name}` cannot be used as a value")
        return meaning


class Module:
    """Loaded PTX: its tables in device memory, and its kernels by name."""

    def __init__(self, ptx, memory):
        self.source = parse(ptx)
        self.tables = {}
        for variable in self.source.variables:
            if variable.space in ("global", "const"):
                initial = b"".join(literal(value, variable.type).tobytes() for value in variable.values)
                self.tables[variable.name] = memory.allocate_table(initial, variable.size)
        functions = self.source.functions.values()
        self.kernels = {function.name: Kernel(self, function) for function in functions if function.is_kernel}


class Kernel:
    def __init__(self, module, function):
        self.name = function.name
        self.parameter_sizes = [parameter.size for parameter in function.parameters]
        self.most_threads = math.prod(function.directives.get("maxntid", [1024]))
        self.required_threads = math.prod(function.directives.get("reqntid", [0]))
        if max(self.parameter_sizes, default=0) > 8:
            raise Refusal("kernel parameters of more than eight bytes are not emulated")
        builder = Builder(module)
        parameters = [builder.parameter(parameter) for parameter in function.parameters]
        builder.inline(function, parameters, [], exit_to=None)
        builder.finish()
        self.entry = builder.blocks[0]
        self.registers = builder.initial
        self.parameter_slots = [words[0].slot for words in parameters]
        self.special_slots = {name: builder.globals.find(name).slot for name in SPECIAL_REGISTERS}
        self.static_shared = builder.sizes["shared"]
        self.local_size = builder.sizes["local"]


class Builder:
    """Lays out one kernel's registers, variables and blocks."""

    def __init__(self, module):
        self.functions = module.source.functions
        self.initial = []
        self.constants = {}
        self.blocks = []
        self.calling = []
        self.live = set()  # slots that carry a value from one block to another
        self.sizes = {"shared": 0, "local": 0}
        self.dynamic_shared = []
        self.carry = self.register(TYPES["pred"])
        self.globals = Names(self, declared=dict.fromkeys(SPECIAL_REGISTERS, "u32"))
        for variable in module.source.variables:
            if variable.name in module.tables:
                self.globals.meanings[variable.name] = self.address(module.tables[variable.name])
            else:
                self.declare(variable, self.globals)
        self.start(Block())

    def register(self, dtype):
        self.initial.append(UNDEFINED[dtype])
        return Register(len(self.initial) - 1, dtype)

    def constant(self, value):
        key = (value.dtype, value.tobytes())
        if key not in self.constants:
            self.constants[key] = self.register(value.dtype)
            self.initial[-1] = value
        return self.constants[key]

    def address(self, number):
        return self.constant(np.array([number], np.uint64))

    def parameter(self, variable):
        """Parameters are only ever accessed at constant offsets, so each eight bytes can be a register."""
        return [self.register(TYPES["u64"]) for _ in range(0, variable.size, 8)]

    def declare(self, variable, names):
        if variable.space == "param":
            meaning = self.parameter(variable)
        elif variable.space == "shared" and variable.external:
            meaning = self.register(TYPES["u64"])
            self.dynamic_shared.append(meaning.slot)
        elif variable.space in self.sizes:
            offset = round_up(self.sizes[variable.space], variable.alignment)
            self.sizes[variable.space] = offset + variable.size
            meaning = self.address(offset + (SHARED_START if variable.space == "shared" else 0))
        else:
            raise Refusal(f"a .{variable.space} variable inside a function is not emulated")
        names.meanings[variable.name] = meaning

    def start(self, block):
        block.position = len(self.blocks)
        self.blocks.append(block)

    def fall_into(self, block):
        self.blocks[-1].following = block
        self.start(block)

    def branch(self, guard, names, destination):
        block = self.blocks[-1]
        if guard:
            operands = Operands([], names, self)
            block.condition, block.taken = operands.reader(guard, "pred"), destination
            self.live.update(operands.reads)
            self.fall_into(Block())
        else:
            block.following = destination
            self.start(Block())

    def inline(self, function, arguments, results, exit_to):
        if function.name in self.calling:
            raise Refusal("recursion is not emulated")
        self.calling.append(function.name)
        names = Names(self, self.globals)
        for variable, words in zip(function.parameters + function.results, arguments + results, strict=True):
            names.meanings[variable.name] = words
        self.add_scope(function.body, names, exit_to)
        self.calling.pop()

    def add_scope(self, scope, outer, exit_to):
        names = Names(self, outer, scope.registers)
        names.meanings.update({item: Block() for item in scope.items if isinstance(item, str)})
        for variable in scope.variables:
            self.declare(variable, names)
        for item in scope.items:
            if isinstance(item, str):
                self.fall_into(names.find(item))
            elif isinstance(item, Scope):
                self.add_scope(item, names, exit_to)
            else:
                try:
                    self.add_statement(item, names, exit_to)
                except Refusal as refusal:
                    raise Refusal(f"{refusal}, at `{' '.join(item.text.split())}`") from None

    def add_statement(self, statement, names, exit_to):
        match statement.opcode:
            case "bra" | "bra.uni":
                self.branch(statement.guard, names, names.find(statement.operands[0]))
            case "ret" | "exit":
                self.branch(statement.guard, names, exit_to if statement.opcode == "ret" else None)
            case "call" | "call.uni" if not statement.guard:
                self.add_call(statement.operands, names)
            case _:
                operands = Operands(statement.operands, names, self)
                step = decode(statement.opcode, operands)
                if statement.guard:
                    step = guarded(step, operands.reader(statement.guard, "pred"), operands.writes)
                    operands.reads += operands.writes
                if operands.gathers == "block":
                    self.fall_into(Block())
                block = self.blocks[-1]
                block.gathers = block.gathers or operands.gathers
                block.instructions.append((step, operands, statement.text))

    def add_call(self, operands, names):
        lists = operands if operands[0].startswith("(") else ["()", *operands]
        results, name, arguments = [*lists, "()"][:3]
        if name not in self.functions:
            raise Refusal(f"`{name}` has no definition")
        results, arguments = ([names.find(each) for each in elements(text) if each] for text in (results, arguments))
        after = Block()
        self.inline(self.functions[name], arguments, results, exit_to=after)
        self.fall_into(after)

    def finish(self):
        for slot in self.dynamic_shared:
            self.sizes["shared"] = round_up(self.sizes["shared"], 16)
            self.initial[slot] = np.array([SHARED_START + self.sizes["shared"]], np.uint64)
        for block in self.blocks:
            written = set()
            for _, operands, _ in block.instructions:
                self.live.update(slot for slot in operands.reads if slot not in written)
                written.update(operands.writes)
        for block in self.blocks:
            written = {slot for _, operands, _ in block.instructions for slot in operands.writes}
            block.outputs = sorted(written & self.live)
            self.place_steps(block)

    def place_steps(self, block):
        """Interleaves steps that drop dead arrays, without which a long kernel would fall out of the cache."""
        last_use = {}
        for index, (_, operands, _) in enumerate(block.instructions):
            last_use.update(dict.fromkeys(operands.reads + operands.writes, index))
        dead = []
        for index, (step, operands, text) in enumerate(block.instructions):
            block.steps.append(step)
            block.texts.append(text)
            dead += [slot for slot in operands.reads if last_use[slot] == index and slot not in self.live]
            if len(dead) >= RELEASE_INTERVAL:
                block.steps.append(release(dead))
                block.texts.append("")
                dead = []
        block.instructions = []


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def release(slots):
    def step(registers, batch):
        for slot in slots:
            registers[slot] = None

    return step


def guarded(step, read_guard, outputs):
    def guarded_step(registers, batch):
        guard = read_guard(registers)
        count = np.count_nonzero(guard)
        if count == len(guard):
            step(registers, batch)
        elif count:
            outer = batch.active
            before = [registers[slot] for slot in outputs]
            batch.activate(guard & outer)
            step(registers, batch)
            batch.activate(outer)
            for slot, old in zip(outputs, before):
                registers[slot] = np.where(guard, registers[slot], old)

    return guarded_step
