"""Between complex numbers and their real and imaginary parts.

A cotangent c is paired with a tangent t as Re(c * t), with no conjugate. Under that pairing the adjoint of an op that
is linear over the complex numbers is its plain transpose, so only the two ops here need rules of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tracejit.ir.dtypes import complex_dtype, is_complex, part_dtype
from tracejit.ir.graph import ArrayType, Node, Op, Value
from tracejit.ir.ops.constants import full, or_zeros


def from_parts(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Return the complex array with these parts.

    `real + 1j * imaginary` would spread a NaN or infinity from one part to the other.
    """
    joined = np.empty(real.shape, complex_dtype(real.dtype))
    joined.real, joined.imag = real, imaginary
    return joined


def as_pairs(array: np.ndarray) -> np.ndarray:
    """Return a view of a complex array as a real one with a last axis of 2."""
    return array[..., None].view(part_dtype(array.dtype))


def from_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return the inverse of `as_pairs`. It is a view unless the two parts of a number lie apart."""
    adjacent = pairs if pairs.strides[-1] == pairs.itemsize else np.ascontiguousarray(pairs)
    return adjacent.view(complex_dtype(pairs.dtype))[..., 0]


@cache
def numpy_fuses_products() -> bool:
    """Return whether NumPy multiplies complex arrays with fused multiply-adds on this processor."""
    left, right = np.full(4, complex(1 + 2.0**-30, 1)), np.full(4, complex(1 - 2.0**-30, 1))
    return bool((left * right).real.all())


@dataclass(frozen=True)
class Component(Op):
    """The real or the imaginary part. In NumPy it is a view."""

    imaginary: bool

    def infer(self, z: ArrayType) -> ArrayType:
        assert is_complex(z.dtype)
        return ArrayType(z.shape, part_dtype(z.dtype))

    def evaluate(self, z: np.ndarray) -> np.ndarray:
        return z.imag if self.imaginary else z.real

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        return [tangents[0] and self(tangents[0])]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        zero = full(0, cotangent.type)
        return join(zero, -cotangent) if self.imaginary else join(cotangent, zero)

    def replaced(self, z: Value, part: Value) -> Value:
        """Return `z` with `part` in the place of this one."""
        return join(real_part(z), part) if self.imaginary else join(part, imaginary_part(z))

    def batch(self, z: Value) -> Value:
        return self(z)


@dataclass(frozen=True)
class Complex(Op):
    """The op that makes a complex array of a real and an imaginary part."""

    def infer(self, real: ArrayType, imaginary: ArrayType) -> ArrayType:
        assert real == imaginary
        return ArrayType(real.shape, complex_dtype(real.dtype))

    def evaluate(self, real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
        return from_parts(real, imaginary)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        return [self(*map(or_zeros, tangents, node.inputs))]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return -imaginary_part(cotangent) if position else real_part(cotangent)

    def batch(self, real: Value, imaginary: Value) -> Value:
        return self(real, imaginary)


real_part, imaginary_part, join = Component(imaginary=False), Component(imaginary=True), Complex()


def parts(z: Value) -> tuple[Value, Value]:
    return real_part(z), imaginary_part(z)


def conjugate(z: Value) -> Value:
    """Return the complex conjugate. A real value is its own."""
    return join(real_part(z), -imaginary_part(z)) if is_complex(z.dtype) else z
