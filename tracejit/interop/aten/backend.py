"""The function that `torch.compile(model, backend="tracejit")` finds through its entry point."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule

from tracejit.errors import FallbackWarning, TraceError, printable
from tracejit.interop.aten.calls import function_for, memory_order
from tracejit.interop.aten.partition import Partition, name_of
from tracejit.jit import api

_OPTIONS = ("strict", "precision")
# Beyond those that lead to Core ATen.
_DECOMPOSED = (
    "_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _unsafe_masked_index addmv "
    "adaptive_max_pool2d batch_norm_backward diagonal_scatter grid_sampler_2d isfinite native_batch_norm "
    "upsample_bicubic2d upsample_nearest2d_backward"
).split()


def _dropout(x: Any, ratio: float, train: bool | None) -> tuple[Any, Any]:
    """Return what dropout does, with the mask that PyTorch itself would draw.

    The draw needs only the shape of x, so it can be made before the program that computes x.
    """
    if train is False or ratio in (0, 1):
        kept = torch.full_like(x, train is False or ratio == 0, dtype=torch.bool)
        return x * kept, kept
    order = memory_order(x)  # in which PyTorch draws
    drawn = torch.ops.aten.bernoulli.p(
        torch.empty([x.shape[n] for n in order], dtype=torch.bool, device=x.device), 1 - ratio
    )
    kept = drawn.permute([order.index(axis) for axis in range(x.ndim)])
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - ratio)), kept


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Return how PyTorch is to write the operators that are lacking in terms of others."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, x) for x in _DECOMPOSED])}
    lacking = [op for op in table if not function_for(op) and torch.Tag.nondeterministic_seeded not in op.tags]
    return {op: table[op] for op in lacking} | {torch.ops.aten.native_dropout.default: _dropout}


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has captured. Inductor's `mode` makes no difference."""
    if unknown := sorted({*(options or {})} - {*_OPTIONS}):
        raise ValueError(
            printable(f"the options of the tracejit back end are {' and '.join(_OPTIONS)}, not {unknown}.")
        )
    chosen = api.compile(compile_graph, **options or {}).options
    warned: set[str] = set()
    visible: list[int] = []

    def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **rest: Any) -> Any:
        visible.append(num_fwd_outputs)
        return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)

    def compiler(graph: GraphModule, _: Any, is_backward: bool = False) -> Callable[[list[Any]], Any]:
        stages = Partition(graph)
        names = sorted({*map(name_of, stages.missing)} - warned)
        if names and chosen.strict:
            raise TraceError(f"{', '.join(names)} cannot be compiled. Without `strict`, PyTorch runs such operators.")
        for name in names:
            warnings.warn(
                FallbackWarning(f"{name} cannot be compiled, so PyTorch runs it between kernels."), stacklevel=1
            )
        warned.update(names)
        saved = graph.graph.find_nodes(op="placeholder") if is_backward else ()
        run = stages.compiled(chosen, visible[0] if visible and not is_backward else None, saved).forward
        boxed = functools.partial(run)
        boxed._boxed_call = True  # type: ignore[attr-defined]  # it empties the list of its inputs, to free them early
        return boxed

    backend = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=functools.partial(compiler, is_backward=True),
        partition_fn=partition,
        decompositions=_decompositions(),
    )
    return backend(module, examples)
