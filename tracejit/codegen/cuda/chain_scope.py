"""The scalar functions of a chain, whose maps cost as much as its products."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tracejit.codegen.cuda.instructions import computed
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.vectors import Vector, fma, joined
from tracejit.ir.dtypes import FLOAT32, is_half
from tracejit.ir.expressions import Apply, Expression, Literal
from tracejit.ir.loops import Chain

_LOG2_E = math.log2(math.e)


def _exp2(y: Vector) -> Vector:
    return joined([computed("ex2.approx.ftz.f32 $0, $1;", FLOAT32, y.shuffle([lane])) for lane in range(y.lanes)])


def without_factor(x: Expression) -> tuple[Expression, float]:
    """Return a float as something else times a positive, finite number, which may be 1."""
    if isinstance(x, Apply) and x.name == "multiply" and x.dtype.kind == "f" and not is_half(x.dtype):
        for operand, factor in x.operands, x.operands[::-1]:
            if isinstance(factor, Literal) and 0 < factor.number < math.inf:
                return operand, float(factor.number)
    return x, 1


@dataclass(frozen=True, kw_only=True)
class ChainScope(CudaScope):
    chain: Chain
    is_sweeping: bool = True  # as against finishing the results
    gain: float | None = None  # a power of two by which exponentials are too large, if subnormal ones may be flushed

    def exp(self, x: Vector) -> Vector:
        """Return exp(x), by the card's own 2**y where it is only a weight.

        That instruction is fast only if it flushes subnormal results. So either a gain lifts those that matter into its
        range, or it finds the square root.
        """
        if x.dtype != FLOAT32 or self.chain.precision == "highest" or not (self.chain.weighs and self.is_sweeping):
            return self.elementary["exp"](x)
        if self.gain is None:
            root = _exp2(x * (_LOG2_E / 2))
            return root * root
        return _exp2(x * _LOG2_E if self.gain == 1 else fma(x, _LOG2_E, math.log2(self.gain)))

    def _emit(self, expression: Expression) -> Vector:
        match expression:
            case Apply(name="exp", operands=(exponent,), dtype=dtype) if is_half(dtype):
                return self.conversions.narrow(self.exp(self.conversions.widen(self.values[exponent])), dtype)
            case Apply(name="exp", operands=(exponent,)):
                return self.exp(self.values[exponent])
            case Apply(name="subtract", operands=(scaled, shift)):
                operand, factor = without_factor(scaled)
                if factor < 1 and math.frexp(factor)[0] == 0.5:  # the product is exact, so fusing it changes nothing
                    return fma(self.values[operand], factor, -self.values[shift])
        return super()._emit(expression)
