"""Finds the function that computes a node of an ATen graph, and calls it on tracers."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tracejit import foreign
from tracejit.frontend.core.extents import as_size
from tracejit.frontend.core.numbers import Number, number_of
from tracejit.frontend.core.trace import refuse
from tracejit.interop.aten import arithmetic, layers, shapes
from tracejit.interop.operators.values import Operator, array, full
from tracejit.ir.sizes import maximum, minimum

ATEN_OPERATORS = arithmetic.implements | layers.implements | shapes.implements
_PLACING = frozenset(("device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"))
_DTYPE_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _DTYPE_NAMES}
_SCALARS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
# To PyTorch a 0-d tensor has an axis 0, which NumPy's lacks. Only reductions and views allow for that here.
_NEEDS_AN_AXIS = frozenset(
    "_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data cumprod cumsum gather "
    "index_add index_select roll scatter scatter_add scatter_reduce sort topk unfold".split()
)


def _on_numbers(function: Operator) -> Operator:
    return lambda *operands: function(*map(number_of, operands))


_ON_SIZES: dict[Any, Operator] = {
    **{getattr(operator, name): getattr(operator, name) for name in "eq ne lt le gt ge".split()},
    **{(f := getattr(operator, name)): _on_numbers(f) for name in "add sub mul floordiv mod neg truediv pow".split()},
    **{function: _on_numbers(function) for function in (math.floor, math.ceil, math.trunc)},
    torch.sym_float: _on_numbers(lambda x: x * 1.0),
    torch.sym_max: lambda a, b: maximum(a, b) if isinstance(a + b, int) else max(a, b),
    torch.sym_min: lambda a, b: minimum(a, b) if isinstance(a + b, int) else min(a, b),
    torch.sym_sum: sum,
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
    torch.ops.aten.sym_numel.default: lambda x: math.prod(x.shape),
}

_signature = functools.cache(inspect.signature)


def example_of(node: Node) -> Any:
    """Return the fake tensor, symbolic number or list of them that PyTorch has inferred for a node."""
    return node.meta.get("val")


def is_scalar(node: Node) -> bool:
    return isinstance(example_of(node), _SCALARS)


def tensors_in(nested: Any) -> list[Any]:
    return [x for x in torch.utils._pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def dtype_for(dtype: Any) -> np.dtype | None:
    """Return NumPy's dtype for one of PyTorch's, if the operators take it."""
    if dtype is torch.bfloat16:
        try:
            return np.dtype(foreign.bfloat16_type())
        except BufferError:
            return None
    return _DTYPES.get(dtype)


def memory_order(tensor: Any) -> list[int]:
    """Return a tensor's axes from outermost to innermost. That leaves no guard on its symbolic strides."""
    strides = [step if type(step) is int else step.node.hint or 0 for step in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def function_for(target: Any) -> Operator | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = str(target).removeprefix("aten.")
    return ATEN_OPERATORS.get(name) or ATEN_OPERATORS.get(name.rpartition(".")[0])


def fills_its_storage(tensor: Any) -> bool:
    holds = torch.fx.experimental.symbolic_shapes.statically_known_true
    is_dense = torch._prims_common.is_contiguous_or_false(tensor.permute(memory_order(tensor)))
    return is_dense and holds(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size())


def _suits(name: str, tensors: list[Any]) -> bool:
    """Return whether our form of an operator takes these tensors, given that PyTorch's does."""
    if name in _NEEDS_AN_AXIS and any(x.ndim == 0 for x in tensors):
        return False
    if name == "gather" or name.startswith("scatter"):  # to PyTorch an empty index may have any number of axes
        return tensors[0].ndim == tensors[1].ndim
    return not (name == "convolution" or "avg_pool" in name) or tensors[0].is_floating_point()


class AtenCall(NamedTuple):
    """A node's function, and its arguments, among which other nodes stand for their values."""

    function: Operator
    args: tuple
    kwargs: dict[str, Any]
    example: Any

    def traced(self, values: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg((self.args, self.kwargs), values.__getitem__)
        return _like(self.function(*[[*x] if isinstance(x, list) else x for x in args], **kwargs), self.example)


def as_scalar(x: Any) -> Any:
    """Return a number as the operators take it, which for an integer is as a size."""
    return as_size(x) if type(x) is Number and type(x.current) is int else x


def _like(result: Any, example: Any) -> Any:
    """Return a result with the dtypes that PyTorch has inferred, once it is checked to have the same shapes."""
    if isinstance(example, list | tuple):
        return [_like(x, each) for x, each in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor):
        return None if example is None else as_scalar(result)
    result = full([*example.shape], 0, np.float32) if result is None else array(result)  # which nothing reads
    if result.ndim != example.ndim or any(type(n) is int and n != m for n, m in zip(example.shape, result.shape)):
        refuse(f"it gives the shape {result.shape}, where PyTorch gives {(*example.shape,)}.")
    return array(result, dtype_for(example.dtype))


def call_of(node: Node, device: Any) -> AtenCall | None:
    """Return how a node is computed in a program on `device`, or None if it has to run in PyTorch."""
    example, operands = example_of(node), map_arg(node.args, example_of)
    if is_scalar(node) and (function := _ON_SIZES.get(node.target)):
        return AtenCall(function, node.args, {}, example)
    if (function := function_for(node.target)) is None:
        return None
    for x in tensors_in([operands, map_arg(node.kwargs, example_of), example]):
        is_here = x.device == device or (x.device.type == "cpu" and x.ndim == 0 and x is not example)
        if not is_here or dtype_for(x.dtype) is None or x.layout != torch.strided:
            return None
    if not _suits(node.target.overloadpacket.__name__, tensors_in(operands)):
        return None
    kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACING}
    wanted = _signature(function).parameters
    if "dtype" in wanted:
        kwargs["dtype"] = dtype_for(tensors_in(example)[0].dtype)
    if "dtypes" in wanted:
        kwargs["dtypes"] = [dtype_for(x.dtype) for x in tensors_in(example)]
    if "common" in wanted:
        kwargs["common"] = dtype_for(torch.result_type(*[x if torch.is_tensor(x) else _plain(x) for x in operands]))
    if "order" in wanted:
        if not fills_its_storage(operands[0]):
            return None
        kwargs["order"] = memory_order(operands[0])
    try:
        _signature(function).bind(*node.args, **kwargs)
    except TypeError:
        return None
    return AtenCall(function, node.args, kwargs, example)


def _plain(number: Any) -> Any:
    """Return a number of the same kind that is not symbolic."""
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(number), number)
