"""Sums of products: matrix multiplication and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.dtypes import working_dtype
from tracejit.ir.graph import ArrayType, Node, Op, Shape, Value
from tracejit.ir.ops.movement import Section, move_axis, reshape
from tracejit.ir.ops.scalar import Map


class Bilinear(Op):
    """The base of ops that are linear in each of two operands: products and convolutions."""

    def evaluate(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        wide = [operand.astype(working_dtype(operand.dtype), copy=False) for operand in (left, right)]
        return self._sum_of_products(*wide).astype(left.dtype, copy=False)

    def _sum_of_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def batch(self, left: Value, right: Value) -> Value:
        return self.batch_some((left, right), (True, True))

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value:
        raise NotImplementedError

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        (left, right), parts = node.inputs, []
        if tangents[0] is not None:
            parts.append(self(tangents[0], right))
        if tangents[1] is not None:
            parts.append(self(left, tangents[1]))
        return [reduce(Map("add"), parts)]


@dataclass(frozen=True)
class Contract(Bilinear):
    """A two-operand einsum. Each label is in at least two of the three lists, and once in each."""

    left: Shape
    right: Shape
    result: Shape

    def extents(self, left: Shape, right: Shape) -> dict[int, int]:
        return dict(zip(self.left + self.right, left + right, strict=True))

    def infer(self, left: ArrayType, right: ArrayType) -> ArrayType:
        extents = self.extents(left.shape, right.shape)
        assert left.dtype == right.dtype and left.shape == tuple(extents[label] for label in self.left)
        assert set(self.left) ^ set(self.right) <= set(self.result)
        return left.with_shape([extents[label] for label in self.result])

    def _sum_of_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum(left, self.left, right, self.right, self.result, optimize=left.dtype.kind in "fc")

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        if position == 0:
            return Contract(self.result, self.right, self.left)(cotangent, node.inputs[1])
        return Contract(self.left, self.result, self.right)(node.inputs[0], cotangent)

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value:
        new = (max(self.left + self.right, default=-1) + 1,)
        return Contract(new * is_batched[0] + self.left, new * is_batched[1] + self.right, new + self.result)(*operands)


class Geometry(NamedTuple):
    """The form sum(x[n, g, c, stride * o + dilation * k - before] * w[g, f, c, k] * y[n, g, f, o]).

    All three shapes are stored, because a stride makes the input's size ambiguous.
    """

    x: Shape
    w: Shape
    y: Shape
    strides: Shape
    before: Shape
    dilations: Shape
    groups: int
    exact: bool = False  # written as plain NumPy, so it is allowed no less precision than a matmul

    @property
    def reach(self) -> Shape:
        """The extent of padded input that the windows span, for each spatial axis."""
        axes = zip(self.y[2:], self.strides, self.w[2:], self.dilations)
        return tuple((count - 1) * step + (size - 1) * gap + 1 for count, step, size, gap in axes)


@dataclass(frozen=True)
class Conv(Bilinear):
    """The derivative of the geometry's form in `mode`, given its other two arrays in the order x, w, y.

    Mode y is convolution, x is transposed convolution and w is the weight gradient. The adjoints of
    each mode are the other two, to any order.
    """

    mode: str
    geometry: Geometry

    @property
    def roles(self) -> str:
        return "xwy".replace(self.mode, "")

    def infer(self, left: ArrayType, right: ArrayType) -> ArrayType:
        assert [left, right] == [left.with_shape(getattr(self.geometry, role)) for role in self.roles]
        return left.with_shape(getattr(self.geometry, self.mode))

    def _sum_of_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        form, groups = self.geometry, self.geometry.groups
        arrays = {self.mode: np.zeros(getattr(form, self.mode), left.dtype), **dict(zip(self.roles, (left, right)))}
        padded_shape = [max(reach, n + p) for reach, n, p in zip(form.reach, form.x[2:], form.before)]
        interior = (slice(None), slice(None), *Section.box(form.before, form.x[2:]).slices)
        padded = np.zeros((*form.x[:2], *padded_shape), left.dtype)
        padded[interior] = arrays["x"]
        x = padded.reshape(form.x[0], groups, form.w[1], *padded_shape)
        w = arrays["w"].reshape(groups, form.w[0] // groups, *form.w[1:])
        y = arrays["y"].reshape(form.y[0], groups, form.w[0] // groups, *form.y[2:])
        space = "ijk"[: len(form.strides)]
        labels = {"x": "ngc" + space, "w": "gfc", "y": "ngf" + space}
        formula = "{},{}->{}".format(*[labels[role] for role in self.roles + self.mode])
        for tap in np.ndindex(*form.w[2:]):
            starts = tuple(k * gap for k, gap in zip(tap, form.dilations))
            seen = Section(starts, form.strides, form.y[2:]).slices[:-1]
            views = {"x": x[(..., *seen)], "w": w[(..., *tap)], "y": y}
            views[self.mode] += np.einsum(formula, *[views[role] for role in self.roles], optimize=True)
        return padded[interior] if self.mode == "x" else arrays[self.mode]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        values = {self.mode: cotangent, **dict(zip(self.roles, node.inputs))}
        other = Conv(self.roles[position], self.geometry)
        return other(*[values[role] for role in other.roles])

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value:
        """Fold the examples into the images, filters, channels or groups: whichever just the batched arrays have."""
        form, size = self.geometry, operands[is_batched.index(True)].shape[0]
        shared = "".join(role for role, batched in zip(self.roles, is_batched) if not batched)
        # For each such array: the axis that they join, and how many blocks of it lie outside them.
        places = {
            "w": {"x": (0, 1), "y": (0, 1)},
            "x": {"w": (0, form.groups), "y": (1, form.groups)},
            "y": {"x": (1, form.groups), "w": (1, 1)},
            "": {"x": (1, 1), "w": (0, 1), "y": (1, 1)},
        }[shared]
        shapes: dict[str, Any] = {}
        apart: dict[str, Shape] = {}
        for role, (axis, blocks) in places.items():
            shape = getattr(form, role)
            shapes[role] = (*shape[:axis], size * shape[axis], *shape[axis + 1 :])
            apart[role] = (*shape[:axis], blocks, shape[axis] // blocks, *shape[axis + 1 :])
        joined = [
            reshape(move_axis(reshape(x, (size, *apart[role])), 0, places[role][0] + 1), shapes[role])
            if role in places
            else x
            for role, x in zip(self.roles, operands)
        ]
        result = Conv(self.mode, form._replace(**shapes, groups=form.groups * (1 if shared else size)))(*joined)
        shape, axis = apart[self.mode], places[self.mode][0] + 1
        result = move_axis(reshape(result, (*shape[:axis], size, *shape[axis:])), axis, 0)
        return reshape(result, (size, *getattr(form, self.mode)))
