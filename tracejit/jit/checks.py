"""Lets a call on the GPU learn the outcome of its tests without waiting for all its kernels.

The program makes every test itself, and writes to its arguments only if all hold. The caller needs the outcome too, to
raise the error from the call that has it. Tests that only look at integers, as those of labels and indices do, need
none of the call's heavy work. If those integers are on the host, the host repeats the tests. Otherwise they go first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tracejit import pipeline
from tracejit.frontend.recording.finishing import Recording
from tracejit.ir import ops
from tracejit.ir.assumptions import assuming
from tracejit.ir.graph import Builder, Graph
from tracejit.ir.plan import Boundary

_MOST_NODES = 256  # beyond which the tests are those of a loop, which is best left in one piece
_MOST_GROWTH = 4  # of a value in the tests, over the largest input


def _light_tests(graph: Graph, outcome: int) -> Graph | None:
    """Return the part of a graph that computes the result `outcome`, if it is cheap and the same on every device."""
    needed = Builder(nodes=[node for node in graph.nodes if not node.op.has_effects]).finish(
        [], [graph.outputs[outcome]]
    )
    nodes, used = needed.nodes, {value for node in needed.nodes for value in node.inputs}
    inputs, made = [value for value in graph.inputs if value in used], [y for node in nodes for y in node.outputs]
    if len(nodes) > _MOST_NODES or not used <= {*inputs, *made}:
        return None
    if any(node.op.is_library or node.op.regions or isinstance(node.op, ops.Bilinear) for node in nodes):
        return None
    largest = _MOST_GROWTH * max((value.type.size for value in inputs), default=0)
    if any(value.dtype.kind not in "biu" or value.type.size > largest for value in inputs + made):
        return None
    return Graph(tuple(inputs), nodes, needed.outputs)


def build_with_early_outcome(
    recording: Recording,
    placement: pipeline.Placement,
    build: Callable[[Boundary, pipeline.Placement], pipeline.Runner],
) -> pipeline.Runner:
    """Return the program for a recording that has tests, and whose results stay on the GPU."""
    boundary, outcome = recording.boundary, recording.results.index("passed")
    assert boundary is not None
    graph = boundary.graph
    with assuming(boundary.symbols):  # each way is right for any sizes
        tests = _light_tests(graph, outcome)
    if tests is None:
        return build(boundary, placement._replace(awaited=outcome))
    positions = [position for position, value in enumerate(graph.inputs) if value in tests.inputs]
    if not set(positions) <= set(recording.on_host):
        nodes = tuple(dict.fromkeys([*tests.nodes, *graph.nodes]))
        first = replace(boundary, graph=Graph(graph.inputs, nodes, graph.outputs))
        return build(first, placement._replace(awaited=outcome))
    strides = tuple(recording.on_host[position] for position in positions)
    on_host = build(Boundary(tests, strides, ((),), (), boundary.symbols), pipeline.Placement("cpu"))
    on_device, count = build(boundary, placement), len(graph.inputs)

    def run(*inputs: Any) -> list[Any]:
        sizes = inputs[count:]
        (passed,) = on_host(*[inputs[n] for n in positions], *sizes)  # before the call may write to them
        results = on_device(*inputs)
        results[outcome] = passed
        return results

    return run
