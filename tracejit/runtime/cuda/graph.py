"""CUDA graphs of kernel calls and conditional nodes, with an edge only where two nodes touch the same memory."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tracejit.ir.sizes import Size, lowest
from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.cuda.launch import NUMBERS, Bases, KernelCall

_WINDOW = 16  # nodes that are further apart than this keep their order
_MOST_INSTANCES = 4


class Extent(NamedTuple):
    """The bytes from `start` up to `stop`, counted from a base address. Both may be symbolic."""

    slot: int
    start: int
    stop: int


class KernelNode(NamedTuple):
    """A call, with the memory that it reads and writes. If that is not given, it runs alone."""

    call: KernelCall
    reads: Sequence[Extent] = ()
    writes: Sequence[Extent] | None = None


class Conditional(NamedTuple):
    """A body that runs once, or for as long as it `repeats`, if a condition holds. It runs alone.

    `nodes` is given the condition's handle. It returns the call that sets the condition first, and the body.
    """

    repeats: bool
    nodes: Callable[[int], tuple[KernelCall, Sequence[GraphNode]]]
    writes: None = None


GraphNode = KernelNode | Conditional


def _overlap(first: Sequence[Extent], second: Sequence[Extent]) -> bool:
    return any(
        a.slot == b.slot and _may_precede(a.start, b.stop) and _may_precede(b.start, a.stop)
        for a in first
        for b in second
    )


def _may_precede(a: int, b: int) -> bool:
    """Return whether a < b at any sizes, as far as their forms tell."""
    return lowest(a - b) < 0 if type(a) is Size or type(b) is Size else a < b


def _conflict(first: GraphNode, second: GraphNode) -> bool:
    if first.writes is None or second.writes is None:
        return True
    assert isinstance(first, KernelNode) and isinstance(second, KernelNode)
    return _overlap(first.writes, [*second.reads, *second.writes]) or _overlap(first.reads, second.writes)


def dependencies(nodes: Sequence[GraphNode]) -> Iterator[list[int]]:
    """Yield the positions of the nodes that each must wait for, without those that follow from the others.

    A node follows all that are `_WINDOW` or more before it, so two windows' worth of its ancestors tell the rest.
    """
    ancestors: list[int] = []  # for each node, bit n is set if it follows the node n places before it
    for position, node in enumerate(nodes):
        followed, edges = 1, []
        for distance in range(1, min(position, 2 * _WINDOW) + 1):
            earlier = position - distance
            if not followed >> distance & 1 and (distance >= _WINDOW or _conflict(nodes[earlier], node)):
                edges.append(earlier)
                followed |= ancestors[earlier] << distance
        ancestors.append(followed & ((2 << 2 * _WINDOW) - 1))
        yield edges


class CudaGraph:
    """Launches some nodes, whatever their base addresses and their sizes are.

    A loop that keeps each call's results until the next has ended takes a few sets of addresses in turn. Each set that
    comes back so soon gets an instance of its own. For any other, the instance that was last used is patched.
    """

    def __init__(self, nodes: Sequence[GraphNode]) -> None:
        self._nodes, self._edges = nodes, [*dependencies(nodes)]
        self._instances: list[_GraphInstance] = []  # the last to be used comes first
        self._replaced: deque[Bases] = deque(maxlen=_MOST_INSTANCES)

    def launch(self, bases: Bases, stream: int) -> None:
        """Launch the graph. The context must be current."""
        instances, device = self._instances, gpu()
        if not instances or instances[0].bases != bases:
            self._prepare(bases)
        (status,) = device.api.cuGraphLaunch(instances[0].executable, device.handle_of(stream))
        if status:
            device.fail("cuGraphLaunch", status)

    def _prepare(self, bases: Bases) -> None:
        """Put an instance with these bases first."""
        instances = self._instances
        for position, instance in enumerate(instances):
            if instance.bases == bases:
                instances.insert(0, instances.pop(position))
                return
        if not instances or (len(instances) < _MOST_INSTANCES and bases in self._replaced):
            instances.insert(0, _GraphInstance(self._nodes, self._edges, bases))
        else:
            self._replaced.append(instances[0].bases)
            instances[0].patch(bases)


class _GraphInstance:
    """An executable graph, and the base addresses that its nodes have."""

    def __init__(self, nodes: Sequence[GraphNode], edges: Iterable[list[int]], bases: Bases) -> None:
        device = gpu()
        self.bases = bases
        # By base: each call that uses it, with the handle and the description of its node.
        self._users: dict[int, dict[KernelCall, tuple[Any, Any]]] = defaultdict(dict)
        self._sized: dict[KernelCall, tuple[Any, Any]] = {}  # likewise, those that use any of a call's numbers
        graph = device.call("cuGraphCreate", 0)
        weakref.finalize(self, device.release, ("cuGraphDestroy", graph)).atexit = False
        self._fill(graph, nodes, edges, bases)
        self.executable = device.call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, device.release, ("cuGraphExecDestroy", self.executable)).atexit = False

    def patch(self, bases: Bases) -> None:
        """Give new arguments to the nodes whose bases have moved, or whose sizes have changed."""
        device, before, stale = gpu(), self.bases, {}
        self.bases = [None] * len(bases)  # unknown until every patch has gone through
        for slot, users in self._users.items():
            if bases[slot] != before[slot]:
                stale.update(users)
        if (old := before[NUMBERS]) != (new := bases[NUMBERS]):
            for call, node in self._sized.items():
                if old is None or call.own_numbers(old) != call.own_numbers(new):  # type: ignore[misc]
                    stale[call] = node
        update = device.api.cuGraphExecKernelNodeSetParams
        for call, (handle, parameters) in stale.items():
            call.bind(bases)
            if call.own_numbers:
                call.resize(parameters)
            (status,) = update(self.executable, handle, parameters)
            if status:
                device.fail("cuGraphExecKernelNodeSetParams", status)
        self.bases = bases

    def _fill(self, graph: Any, nodes: Sequence[GraphNode], edges: Iterable[list[int]], bases: Bases) -> None:
        handles: list[Any] = []
        for node, earlier in zip(nodes, edges):
            after = [handles[position] for position in earlier]
            if isinstance(node, KernelNode):
                handles.append(self._add_call(graph, node.call, after, bases))
            else:
                handles.append(self._add_conditional(graph, node, after, bases))

    def _add_call(self, graph: Any, call: KernelCall, after: list[Any], bases: Bases) -> Any:
        call.bind(bases)
        parameters = call.node_parameters()
        handle = gpu().call("cuGraphAddKernelNode", graph, after or None, len(after), parameters)
        for slot, _ in call.arguments:
            self._users[slot][call] = handle, parameters
        if call.own_numbers:
            self._sized[call] = handle, parameters
        return handle

    def _add_conditional(self, graph: Any, node: Conditional, after: list[Any], bases: Bases) -> Any:
        device, api = gpu(), gpu().api
        condition = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        test, body = node.nodes(int(condition))
        parameters, kinds = api.CUgraphNodeParams(), api.CUgraphConditionalNodeType
        parameters.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.handle, conditional.size, conditional.ctx = condition, 1, device.context
        conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if node.repeats else kinds.CU_GRAPH_COND_TYPE_IF
        handle = device.call("cuGraphAddNode", graph, [self._add_call(graph, test, after, bases)], None, 1, parameters)
        self._fill(conditional.phGraph_out[0], body, dependencies(body), bases)
        return handle


def launcher(nodes: Sequence[GraphNode]) -> Callable[[Bases, int], None]:
    """Return the function that launches some nodes, given base addresses and a stream. One kernel needs no graph."""
    if not nodes:
        return lambda bases, stream: None
    if len(nodes) == 1 and isinstance(nodes[0], KernelNode):
        return nodes[0].call.launch
    return CudaGraph(nodes).launch
