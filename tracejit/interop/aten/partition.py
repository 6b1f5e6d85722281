"""Cuts an ATen graph into compiled programs, and the nodes that PyTorch runs between them.

Stages alternate between the two, and each node joins the earliest that it can. Views and arithmetic on sizes belong to
no stage: whichever needs one makes it. So PyTorch sees the views, and the sharing of memory, that it has traced.
"""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tracejit.errors import MODEL_FILE, FallbackWarning, Source, TraceError
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.wrapper import Immutable
from tracejit.interop.aten.calls import (
    AtenCall,
    as_scalar,
    call_of,
    dtype_for,
    example_of,
    fills_its_storage,
    is_scalar,
    memory_order,
    tensors_in,
)
from tracejit.interop.operators.nodes import at_node
from tracejit.interop.tensors import as_tensor
from tracejit.jit.compiled import Compiled
from tracejit.jit.options import Options


@dataclass(frozen=True, eq=False)
class AtenProgram(Immutable):
    """The nodes of one stage. Each output has its axes from outermost to innermost, or None if any order will do."""

    inputs: Sequence[Node]
    calls: Mapping[Node, AtenCall]
    outputs: Mapping[Node, list[int] | None]


def _trace(program: AtenProgram, *arguments: Any) -> list[Any]:
    values = {node: as_scalar(x) for node, x in zip(program.inputs, arguments, strict=True)}
    # A size that is the extent of a tensor is taken from there, so that the two are one symbol.
    extents = {
        extent.node.expr: values[node].shape[axis]
        for node in program.inputs
        for axis, extent in enumerate(getattr(example_of(node), "shape", ()))
        if type(extent) is torch.SymInt
    }
    for node in program.inputs:
        if type(size := example_of(node)) is torch.SymInt:
            values[node] = extents.get(size.node.expr, values[node])
    for number, (node, call) in enumerate(program.calls.items(), 1):
        with at_node(Source(MODEL_FILE, number, node.name, name_of(node))):
            values[node] = call.traced(values)
    return [_in_order(values[node], order) for node, order in program.outputs.items()]


def _in_order(x: Any, order: list[int] | None) -> Any:
    if not isinstance(x, np.ndarray):
        return number_of(x)
    return x.copy("K") if order is None else x.transpose(order).copy().transpose(np.argsort(order).tolist())


def _restrided(tensor: Any, order: list[int]) -> Any:
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def name_of(node: Node) -> str:
    """Return a node's operator, and its dtype if that is why it cannot be compiled."""
    name = str(node.target) if isinstance(node.target, torch._ops.OpOverload) else node.target.__name__
    dtypes = [x.dtype for x in tensors_in([map_arg(node.args, example_of), example_of(node)])]
    return next((f"{name} on {dtype}" for dtype in dtypes if dtype_for(dtype) is None), name)


def _relocate(error: Exception, program: AtenProgram) -> None:
    """Have an error of a node name the user's line, and not that of the code which PyTorch generates for a graph."""
    if len(error.args) != 1 or type(message := error.args[0]) is not str:
        return
    if generated := vars(error).get("tracejit_source"):
        message = message.removeprefix(f"{generated.describe()}: ")
    stack = next((node.stack_trace for node in program.calls if f"node `{node.name}`" in message), None)
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', stack or "")
    for file, line, function in reversed(frames):
        if not Path(file).is_relative_to(Path(torch.__file__).parent):
            message = f"{Source(file, int(line), function).describe()}: {message}"
            break
    error.args = (message,)


def _runner(program: AtenProgram, options: Options) -> Any:
    """Return the function of tensors that runs a program. If it cannot be traced, PyTorch runs its nodes."""
    compiled: Compiled = Compiled(functools.partial(_trace, program), options._replace(strict=True, needs_trace=True))
    is_refused = False

    def in_pytorch(arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(program.inputs, arguments))
        for node in program.calls:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            # A view may need the strides that were traced, which a saved tensor need not have.
            target = torch.reshape if node.target is torch.ops.aten.view.default else node.target
            values[node] = target(*args, **kwargs)
        return [values[node] for node in program.outputs]

    def program_of_kernels(*arguments: Any) -> list[Any]:
        nonlocal is_refused
        if not is_refused:
            try:
                return [as_tensor(x) if hasattr(x, "dtype") else x for x in compiled(*arguments)]
            except TraceError as error:
                if options.strict:
                    raise
                is_refused = True
                warnings.warn(FallbackWarning(f"{error} The operators around it run in PyTorch."), stacklevel=1)
            except Exception as error:
                _relocate(error, program)
                raise
        return in_pytorch(arguments)

    program_of_kernels.compiled = compiled  # type: ignore[attr-defined]
    return program_of_kernels


def _draws(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _reads_storage(node: Node) -> bool:
    """Return whether a node finds elements by their strides, as a custom operator that writes to a view does."""
    return node.op == "call_function" and any(word in name_of(node) for word in ("as_strided", "auto_functionalized"))


def _has_gaps(node: Node) -> bool:
    """Return whether a node makes a tensor with memory between or around its elements, as a write to a slice does."""
    is_made = isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
    return is_made and any(x.layout == torch.strided and not fills_its_storage(x) for x in tensors_in(example_of(node)))


class Partition:
    """The stages of a graph. Those of PyTorch have even numbers, and the compiled ones odd numbers."""

    def __init__(self, module: GraphModule) -> None:
        self._module, nodes = module, [*module.graph.nodes]
        devices = [x.device for node in nodes for x in tensors_in(example_of(node))]
        self.device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        self._calls: dict[Node, AtenCall] = {}
        self._stages: dict[Node, int] = {}  # of the nodes that have one
        self._floating: set[Node] = set()
        self.missing: list[Node] = []  # those that are left to PyTorch for want of an operator
        # The order of nodes that write to memory is not shown by their operands.
        mutates = any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in nodes)
        # Programs return dense tensors, so one with gaps is PyTorch's to make if it may be read by its strides.
        needs_strides = any(_reads_storage(node) and not self._call(node) for node in nodes)
        ready, latest_effect = dict[Node, int](), 0  # the first stage that has each value
        for node in nodes[:-1]:
            stage = max([ready[operand] for operand in node.all_input_nodes], default=0)
            is_withheld = mutates or (needs_strides and _has_gaps(node))
            if node.op == "call_function" and not is_withheld and (call := self._call(node)):
                self._calls[node] = call
                if self._is_floating(node):
                    self._floating.add(node)
                else:
                    self._stages[node] = stage = stage | 1
            else:
                stage += stage & 1
                if _draws(node) or (node.is_impure() and node.op == "call_function") or mutates:
                    latest_effect = stage = max(stage, latest_effect)
                self._stages[node] = stage
                self.missing += [node] * (self._is_lacked(node) and not (is_withheld and self._call(node)))
            ready[node] = stage

    def _call(self, node: Node) -> AtenCall | None:
        if node.target is operator.getitem:
            return AtenCall(operator.getitem, node.args, {}, example_of(node)) if node.args[0] in self._calls else None
        return call_of(node, self.device)

    def _is_floating(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._floating
        return is_scalar(node) or node.target is torch.ops.aten.empty.memory_format or node.target.is_view

    def _is_lacked(self, node: Node) -> bool:
        """Return whether PyTorch computes tensors here. Draws stay with it by design, to keep to its generator."""
        results = tensors_in(example_of(node))
        if node.op != "call_function" or node.target is operator.getitem or _draws(node) or not results:
            return False
        devices = {x.device for x in tensors_in([results, map_arg(node.args, example_of)])}
        return devices == {self.device} or self.device.type == "cpu"

    def _sources(self, nodes: Iterable[Node]) -> tuple[set[Node], set[Node]]:
        """Return the floating nodes that lead to these, or are among them, and the others that those start from."""
        floating, fixed, pending = set[Node](), set[Node](), [*nodes]
        while pending:
            if (node := pending.pop()) not in self._floating:
                fixed.add(node)
            elif node not in floating:
                floating.add(node)
                pending += node.all_input_nodes
        return floating, fixed

    def compiled(self, options: Options, visible: int | None = None, saved: Sequence[Node] = ()) -> GraphModule:
        """Return the graph with a call in the place of each compiled stage.

        Outputs after the `visible` ones only pass to a backward graph, where they are `saved`. Images among them keep
        the layout that suits the kernels.
        """
        *nodes, output = self._module.graph.nodes
        members: dict[int, list[Node]] = {}
        for node, stage in self._stages.items():
            members.setdefault(stage, []).append(node)
        needs = {
            stage: self._sources(x for node in own for x in node.all_input_nodes) for stage, own in members.items()
        }
        results = [node for node in output.args[0] if isinstance(node, Node)]
        hidden = [node for node in output.args[0][visible:] if node in self._stages] if visible is not None else []
        shown = [node for node in results if node not in hidden or node in output.args[0][:visible]]
        seen = self._sources(shown)[1].union(*[needs[stage][1] for stage in members if stage % 2 == 0])
        wanted = {node for stage in members for node in needs[stage][1] if self._stages[node] != stage}
        wanted |= seen | {*results}
        graph, copies, traced_layout = Graph(), dict[Node, Node](), dict[Node, Node]()

        def in_pytorch(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, in_pytorch)
            if node in saved and _is_image(node):
                if node not in traced_layout:
                    order = memory_order(example_of(node))
                    traced_layout[node] = graph.call_function(_restrided, (copies[node], order))
                return traced_layout[node]
            return copies[node]

        for stage, own in sorted(members.items()):
            if stage % 2 == 0:
                copies.update((node, graph.node_copy(node, in_pytorch)) for node in own)
                continue
            floating, fixed = needs[stage]
            inputs = [node for node in nodes if node in fixed and self._stages[node] != stage]
            calls = {node: self._calls[node] for node in nodes if node in floating or self._stages.get(node) == stage}
            outputs = {
                node: memory_order(example_of(node)) if node in seen or not _is_image(node) else None
                for node in own
                if node in wanted
            }
            runner = _runner(AtenProgram(inputs, calls, outputs), options._replace(device=self.device.type))
            call = graph.call_function(runner, tuple(copies[node] for node in inputs))
            copies.update((node, graph.call_function(operator.getitem, (call, n))) for n, node in enumerate(outputs))
        graph.output(map_arg(output.args[0], in_pytorch))
        graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        return GraphModule(self._module, graph)


def _is_image(node: Node) -> bool:
    """Return whether a value has the axes that a convolution's result may have, and no two elements in one place."""
    x = example_of(node)
    if not isinstance(x, torch.Tensor) or x.ndim < 3:
        return False
    return torch._prims_common.is_contiguous_or_false(x.permute(memory_order(x)))
