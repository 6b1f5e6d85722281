"""Typed SIMD values over an llvmlite builder.

A `Vector` of one lane is a plain LLVM scalar and is splatted when it meets a wider one. Python numbers
take the other operand's dtype. Nothing here sets a fast-math flag or names an instruction set: each
operation rounds exactly once, and LLVM splits a vector that is wider than the target's registers.

NVVM, which compiles for the GPU, reads an older LLVM with few intrinsics. `on_device` marks each difference.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from tracejit.codegen.lines import define, perform, typed
from tracejit.codegen.sizes import emit_size
from tracejit.ir.dtypes import is_half
from tracejit.ir.graph import BOOL, INT64
from tracejit.ir.sizes import Size

Operand: TypeAlias = "Vector | int | float"

INT32 = ir.IntType(32)

_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
    **{"smin": min, "smax": max},
}


def on_device(builder: ir.IRBuilder) -> bool:
    return builder.module.triple.startswith("nvptx")


@cache
def llvm_type(dtype: np.dtype, lanes: int = 1) -> ir.Type:
    """Return the type in registers, where a boolean is one bit and a 16-bit float is an integer."""
    if dtype.kind == "f" and not is_half(dtype):
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def type_suffix(kind: ir.Type) -> str:
    """Return how LLVM spells a type in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call an intrinsic or a C function, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    if on_device(builder) or isinstance(result, ir.VoidType):
        return builder.call(function, arguments)
    return define(builder, result, f"call {result} {function.get_reference()}({', '.join(map(typed, arguments))})")


class _Splat(ir.Constant):
    """A constant vector in LLVM's short spelling: printing every lane would dominate compile time."""

    def __init__(self, kind: ir.VectorType, element: ir.Constant) -> None:
        self.type, self.constant = kind, element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def constant(builder: ir.IRBuilder, number: Any, dtype: DTypeLike, lanes: int = 1) -> Vector:
    """Return a number in every lane. A symbolic size is computed from the symbols that the kernel was given."""
    dtype = np.dtype(dtype)
    if type(number) is Size:
        return Vector(builder, emit_size(builder, number), INT64).convert(dtype).splat(lanes)
    if is_half(dtype):
        return replace(constant(builder, np.array(number, dtype).view(np.uint16), np.uint16, lanes), dtype=dtype)
    number = float(dtype.type(number)) if dtype.kind == "f" else int(number)
    value = ir.Constant(llvm_type(dtype), number)
    if lanes > 1:
        kind = llvm_type(dtype, lanes)
        value = ir.Constant(kind, [value] * lanes) if on_device(builder) else _Splat(kind, value)
    return Vector(builder, value, dtype, lanes)


def lane_numbers(builder: ir.IRBuilder, dtype: DTypeLike, lanes: int) -> Vector:
    """Return 0, 1, 2, ... across the lanes."""
    dtype = np.dtype(dtype)
    numbers = list(range(lanes)) if lanes > 1 else 0
    return Vector(builder, ir.Constant(llvm_type(dtype, lanes), numbers), dtype, lanes)


def known(operand: Operand) -> int | None:
    """Return the value of a signed integer scalar, if it is a constant."""
    if not isinstance(operand, Vector):
        return operand if type(operand) is int else None
    if type(operand.value) is not ir.Constant or operand.lanes > 1 or operand.dtype.kind != "i":
        return None
    half = 1 << 8 * operand.dtype.itemsize - 1
    return (operand.value.constant + half) % (2 * half) - half


def _folded(name: str, left: Vector, right: Vector) -> Vector | None:
    """Return the result of an operation if it is known while compiling.

    Most index arithmetic is on constants. Doing it here spares LLVM the text, and branches that cannot be taken.
    """
    first, second = known(left), known(right)
    if first is not None and second is not None and name in _FOLDS:
        exact = left.constant(_FOLDS[name](first, second))
        return left.constant(known(exact))
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(name, "none")
    return left if second == neutral else right if first == neutral and name != "sub" else None


def _arithmetic(floating: str, integer: str, reflected: bool = False) -> Callable[[Vector, Operand], Vector]:
    def method(self: Vector, other: Operand) -> Vector:
        left, right = unify(other, self) if reflected else unify(self, other)
        if self.dtype.kind == "i" and (folded := _folded(integer, left, right)) is not None:
            return folded
        if floating == "fmul" and self.dtype.kind == "f" and on_device(self.builder):
            # A plain product would be fused with a following sum, and lose a rounding that NumPy has.
            return _lane_by_lane(f"__nv_{'f' if self.dtype.itemsize == 4 else 'd'}mul_rn", [left, right])
        text = f"{floating if self.dtype.kind == 'f' else integer} {typed(left.value)}, {right.value.get_reference()}"
        return left.like(define(self.builder, left.value.type, text))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Operand], Vector]:
    def method(self: Vector, other: Operand) -> Vector:
        left, right = unify(self, other)
        if (first := known(left)) is not None and (second := known(right)) is not None:
            return constant(self.builder, _FOLDS[symbol](first, second), BOOL)
        if self.dtype.kind == "f":
            emit = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        else:
            emit = self.builder.icmp_signed if self.dtype.kind == "i" else self.builder.icmp_unsigned
        return left.like(emit(symbol, left.value, right.value), BOOL)

    return method


@dataclass(eq=False, slots=True)
class Vector:
    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype
    lanes: int = 1

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equal = _comparison("==")
    not_equal = _comparison("!=")

    def __rshift__(self, other: Operand) -> Vector:
        left, right = unify(self, other)
        emit = self.builder.ashr if self.dtype.kind == "i" else self.builder.lshr
        return left.like(emit(left.value, right.value))

    def __neg__(self) -> Vector:
        if self.dtype.kind != "f":
            return 0 - self
        return -0.0 - self if on_device(self.builder) else self.like(self.builder.fneg(self.value))

    def __invert__(self) -> Vector:
        return self ^ (1 if self.dtype.kind == "b" else -1)

    def __abs__(self) -> Vector:
        return intrinsic("fabs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no value while code is generated; use select()")

    def like(self, value: ir.Value, dtype: DTypeLike | None = None) -> Vector:
        return Vector(self.builder, value, self.dtype if dtype is None else np.dtype(dtype), self.lanes)

    def constant(self, number: Any) -> Vector:
        return constant(self.builder, number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "only a scalar can be widened"
        kind = llvm_type(self.dtype, lanes)
        first = define(self.builder, kind, f"insertelement {kind} undef, {typed(self.value)}, i32 0")
        text = f"shufflevector {typed(first)}, {kind} undef, <{lanes} x i32> zeroinitializer"
        return Vector(self.builder, define(self.builder, kind, text), self.dtype, lanes)

    def shuffle(self, positions: Sequence[int], other: Vector | None = None) -> Vector:
        """Return the chosen lanes of this vector followed by `other`."""
        if other is None and list(positions) == list(range(self.lanes)):
            return self
        if self.lanes == 1 or len(positions) == 1:
            assert other is None
            if self.lanes == 1:
                return self.splat(len(positions))
            value = self.builder.extract_element(self.value, INT32(positions[0]))
        else:
            order = f"<{len(positions)} x i32> <{', '.join(f'i32 {position}' for position in positions)}>"
            text = f"shufflevector {typed(self.value)}, {typed((self if other is None else other).value)}, {order}"
            value = define(self.builder, llvm_type(self.dtype, len(positions)), text)
        return Vector(self.builder, value, self.dtype, len(positions))

    def halves(self) -> tuple[Vector, Vector]:
        half = self.lanes // 2
        return self.shuffle(range(half)), self.shuffle(range(half, 2 * half))

    def view(self, dtype: DTypeLike) -> Vector:
        """Return the same bits as another dtype of the same size."""
        return self.like(self.builder.bitcast(self.value, llvm_type(np.dtype(dtype), self.lanes)), dtype)

    def convert(self, dtype: DTypeLike) -> Vector:
        """Convert as by a C cast. A float that the integer type cannot hold gives poison, so callers select it away."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        assert not is_half(source) and not is_half(target), "`halves` converts these"
        if target.kind == "b":
            return self.not_equal(0)
        if source.kind == "f" and target.kind == "f":
            name = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif target.itemsize < source.itemsize:
            name = "trunc"
        else:
            name = "sext" if source.kind == "i" else "zext"
        return self.like(getattr(self.builder, name)(self.value, llvm_type(target, self.lanes)), target)

    def reduced(self, operation: str) -> Vector:
        """Return the lanes of an integer or boolean vector, combined by LLVM's "or", "smin", "smax" or the like."""
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.{operation}.{type_suffix(self.value.type)}"
        return Vector(self.builder, call(self.builder, name, llvm_type(self.dtype), [self.value]), self.dtype)

    def any(self) -> Vector:
        """Return whether any lane of a boolean vector is set."""
        return self.reduced("or")


def unify(*operands: Operand) -> list[Vector]:
    """Return the operands with one dtype and one lane count. At least one must be a Vector."""
    widest, *others = [operand for operand in operands if isinstance(operand, Vector)]
    for other in others:
        assert other.dtype == widest.dtype, (other.dtype, widest.dtype)
        widest = other if other.lanes > widest.lanes else widest
    return [o.splat(widest.lanes) if isinstance(o, Vector) else widest.constant(o) for o in operands]


def select(condition: Vector, chosen: Operand, otherwise: Operand) -> Vector:
    first, second = unify(chosen, otherwise)
    lanes = max(condition.lanes, first.lanes)
    first, second = first.splat(lanes), second.splat(lanes)
    return first.like(condition.builder.select(condition.value, first.value, second.value))


def intrinsic(name: str, *operands: Operand) -> Vector:
    """Call `llvm.<name>`, for those whose operands and result share one type (sqrt, floor, copysign, smin)."""
    vectors = unify(*operands)
    if name in _FOLDS and (folded := _folded(name, *vectors)) is not None:
        return folded
    if on_device(vectors[0].builder):
        if name in ("smin", "smax"):
            return select(vectors[0] < vectors[1], *(vectors if name == "smin" else vectors[::-1]))
        return libm(name, *vectors)
    kind = vectors[0].value.type
    full_name = f"llvm.{name}.{type_suffix(kind)}"
    return vectors[0].like(call(vectors[0].builder, full_name, kind, [vector.value for vector in vectors]))


def fma(left: Operand, right: Operand, addend: Operand) -> Vector:
    """Return left * right + addend with one rounding."""
    return intrinsic("fma", left, right, addend)


def on_stack(builder: ir.IRBuilder, kind: ir.Type) -> ir.Value:
    """Reserve memory on the stack.

    It is reserved as the function starts, since elsewhere the stack would grow on each iteration of a loop.
    """
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    memory = builder.alloca(kind)
    builder.position_at_end(block)
    return memory


class StackSlot:
    """A mutable Vector. It lives on the stack until LLVM promotes it to registers."""

    def __init__(self, initial: Vector) -> None:
        self._template, self.pointer = initial, on_stack(initial.builder, initial.value.type)
        self.set(initial)

    def get(self) -> Vector:
        kind = self._template.value.type
        return self._template.like(define(self._template.builder, kind, f"load {kind}, {typed(self.pointer)}"))

    def set(self, vector: Vector) -> None:
        perform(vector.builder, f"store {typed(vector.splat(self._template.lanes).value)}, {typed(self.pointer)}")


@contextmanager
def leaving(builder: ir.IRBuilder) -> Iterator[Callable[[Vector], None]]:
    """Enclose a loop, and yield a function that jumps past it unless a condition holds."""
    after = builder.append_basic_block("after")

    def leave_unless(condition: Vector) -> None:
        builder.cbranch(condition.value, rest := builder.append_basic_block(), after)
        builder.position_at_end(rest)

    yield leave_unless
    if not builder.block.is_terminated:
        builder.branch(after)
    builder.position_at_end(after)


@contextmanager
def loop(
    builder: ir.IRBuilder,
    start: Operand,
    stop: Operand,
    step: Vector | int = 1,
    hot: bool = False,
    rolled: bool = False,
) -> Iterator[Vector]:
    """Emit `for counter in range(start, stop, step)` with a counter of start's dtype, or else int64.

    A `hot` loop has the first claim on registers. A `rolled` one is never unrolled.
    """
    first = start if isinstance(start, Vector) else constant(builder, start, np.int64)
    low, high = known(first), known(stop)
    if low is not None and high is not None and low < high <= low + (known(step) or 1):
        yield first
        return
    before = builder.block
    body, after = builder.append_basic_block("loop"), builder.append_basic_block("after")
    builder.cbranch((first < stop).value, body, after)
    builder.position_at_end(body)
    counter = first.like(builder.phi(first.value.type))
    yield counter
    following = counter.like(builder.add(counter.value, unify(counter, step)[1].value, flags=["nsw"]))
    counter.value.add_incoming(first.value, before)
    counter.value.add_incoming(following.value, builder.block)
    branch = builder.cbranch((following < stop).value, body, after)
    if hot:
        branch.set_weights([1000, 1])
    if rolled:
        module = builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        identity = ir.values.MDValue(module, [hint], name=str(len(module.metadata)))
        identity.operands = (identity, hint)  # LLVM knows a loop's metadata by its naming itself first
        branch.set_metadata("llvm.loop", identity)
    builder.position_at_end(after)


def joined(elements: Sequence[Vector]) -> Vector:
    """Return the vector whose lanes are these scalars."""
    first = elements[0]
    if len(elements) == 1:
        return first
    whole = constant(first.builder, 0, first.dtype, len(elements))
    for lane, element in enumerate(elements):
        whole = whole.like(first.builder.insert_element(whole.value, element.value, INT32(lane)))
    return whole


def _lane_by_lane(function: str, vectors: Sequence[Vector]) -> Vector:
    lanes = [[vector.shuffle([lane]) for vector in vectors] for lane in range(vectors[0].lanes)]
    return joined([a[0].like(call(a[0].builder, function, a[0].value.type, [x.value for x in a])) for a in lanes])


def libm(name: str, *operands: Operand) -> Vector:
    """Call the C library's function, one lane at a time. `name` is the float64 spelling."""
    vectors = unify(*operands)
    first, builder = vectors[0], vectors[0].builder
    name += "f" if first.dtype.itemsize == 4 else ""
    element = llvm_type(first.dtype)
    if first.lanes == 1 or on_device(builder):
        return _lane_by_lane("__nv_" * on_device(builder) + name, vectors)
    slots = [StackSlot(vector) for vector in vectors]
    with loop(builder, 0, first.lanes) as lane:
        places = [builder.gep(builder.bitcast(s.pointer, element.as_pointer()), [lane.value]) for s in slots]
        builder.store(call(builder, name, element, [builder.load(place) for place in places]), places[0])
    return slots[0].get()


def rarely(condition: Vector, repair: Callable[[], Vector], usual: Vector) -> Vector:
    """Return select(condition, repair(), usual), where `repair` runs only if some lane needs it."""
    result = StackSlot(usual)
    with usual.builder.if_then(condition.any().value, likely=False):
        result.set(select(condition, repair(), usual))
    return result.get()
