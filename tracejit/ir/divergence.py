"""Divergence analysis: how the values of a loop's body differ between neighbouring iterations.

A value's *stride* is how much it grows from one iteration to the next. It is zero for a uniform value, and None for one
that follows no such rule. Strides that cancel give None too, since only uniform operands make a scalar.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from tracejit.ir.expressions import Apply, Buffer, Expression, Literal, Load, Position, accesses, walk
from tracejit.ir.graph import INT64
from tracejit.ir.index import Index, Lookup, Variable
from tracejit.ir.locality import cost_of
from tracejit.ir.routines import Assign, Body, For, Locate, Register, assignments, bodies_of, operands_of
from tracejit.ir.sizes import same

_WRAPPING = "position", "remainder", "minimum", "maximum"  # which leave most subscripts as they are
_MOST_CHEAP_WORK = 8


def is_uniform(stride: int | None) -> bool:
    return stride is not None and same(stride, 0)


def _unless_cancelled(stride: int) -> int | None:
    return None if is_uniform(stride) else stride


def is_cheap(body: Body) -> bool:
    """Return whether a side of a branch is only a little arithmetic, which may as well run when no lane needs it."""
    if not all(isinstance(each, Assign) and isinstance(each.target, Register) for each in body):
        return False
    values = [operand for each in body for operand in operands_of(each)]
    return not accesses(values) and cost_of(x for x in walk(values) if isinstance(x, Apply)) <= _MOST_CHEAP_WORK


class Divergence:
    """The strides of a loop's values, among the iterations that reach them. Those of `carried` registers are None."""

    def __init__(
        self, loop: For, private: Container[Buffer], carried: Container[Register] = (), is_hopeful: bool = False
    ) -> None:
        """Analyse the loop. If it `is_hopeful`, no subscript wraps round or is clamped."""
        self._axis, self._private, self._is_hopeful = loop.variable, private, is_hopeful
        self._everywhere = assignments(loop.body)
        self._strides: dict[Register, int | None] = {r: None for r in self._everywhere if r in carried}
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._visit(loop.body, self._everywhere)
        self._hopeful = None if is_hopeful else Divergence(loop, private, carried, True)

    def _visit(self, body: Body, under_mask: Counter[Register]) -> None:
        """Find the strides of a body's registers. `under_mask` has the assignments in the innermost divergent body."""
        for each in body:
            if isinstance(each, Assign | Locate) and isinstance(target := each.target, Register):
                value = each.value if isinstance(each, Assign) else Apply("position", INT64, operands_of(each))
                stride, count = self.stride(value), self._everywhere[target]
                if count > 1 and (under_mask[target] < count or not is_uniform(stride)):
                    stride = None
                old = self._strides.get(target, 0)
                if old is not None and (stride is None or not same(old, stride)) and (count == 1 or stride is None):
                    self._strides[target], self._is_settled = stride, False
            for inner in bodies_of(each):
                diverges = not all(is_uniform(self.stride(operand)) for operand in operands_of(each))
                self._visit(inner, assignments(inner) if diverges else under_mask)

    def stride(self, root: Expression) -> int | None:
        if isinstance(root, Register):
            return self._strides.get(root, 0)
        if isinstance(root, Position):
            return self.index_stride(root.index)
        if isinstance(root, Load):
            return 0 if root.buffer not in self._private and is_uniform(self.index_stride(root.offset)) else None
        strides = [*map(self.stride, root.operands), *map(self.index_stride, root.indices)]
        if all(map(is_uniform, strides)):
            return 0
        known = [stride for stride in strides if stride is not None]
        if not isinstance(root, Apply) or root.dtype != INT64 or len(known) != 2 or len(strides) != 2:
            return None
        first, second = known
        if root.name in ("add", "subtract"):
            return _unless_cancelled(first + second if root.name == "add" else first - second)
        factors = [int(x.number) for x in root.operands if isinstance(x, Literal)]
        if root.name == "multiply" and factors and abs(factors[0]) < 2**31:
            return _unless_cancelled((first + second) * factors[0])
        is_kept = self._is_hopeful and root.name in _WRAPPING and (is_uniform(second) or is_uniform(first))
        return first + second if is_kept else None

    def index_stride(self, index: Index) -> int | None:
        steps = []
        for atom, factor in index.terms.items():
            if isinstance(atom, Variable):
                stride: int | None = int(atom is self._axis)
            elif isinstance(atom, Lookup):
                stride = self.stride(atom.value)
            else:
                stride = 0 if is_uniform(self.index_stride(atom.numerator)) else None
            if stride is None:
                return None
            if not is_uniform(stride):
                steps.append(stride * factor)
        return _unless_cancelled(sum(steps)) if steps else 0

    def usually(self, expression: Expression) -> bool:
        """Return whether an integer, or the address of a load, grows by one except where it wraps or is clamped."""
        assert self._hopeful is not None
        hopeful = self._hopeful
        stride = hopeful.index_stride(expression.offset) if isinstance(expression, Load) else hopeful.stride(expression)
        return stride is not None and same(stride, 1)

    def is_side_by_side(self, access: Load) -> bool:
        """Return whether the lanes' elements are usually neighbours in memory."""
        return is_uniform(self.index_stride(access.offset)) if access.buffer in self._private else self.usually(access)
