from dataclasses import replace

import numpy as np
import pytest

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Builder, Graph, Value, building
from tracejit.ir.interpret import interpret
from tracejit.ir.printer import format_graph
from tracejit.ir.verify import VerificationError, verify

VECTOR = ArrayType((2,), np.dtype(np.float32))


def graph_of(function, count=1):
    inputs = [Value(VECTOR) for _ in range(count)]
    with building(Builder(Source("/home/model.py", 7, "f", "step"))) as builder:
        return builder.finish(inputs, function(builder, *inputs))


def with_region(body):
    tangent = graph_of(lambda _, x, a, b, dx: [-dx, dx], count=4)
    return graph_of(lambda builder, x: builder.add(ops.Call("pair", body, tangent), (x,)))


PAIR = graph_of(lambda _, x: [-x, x * x])


def test_a_node_with_a_region_and_two_results():
    graph = with_region(PAIR)
    verify(graph)
    assert [array.tolist() for array in interpret(graph, [np.float32([2, 3])])] == [[-2, -3], [4, 9]]
    assert format_graph(graph).splitlines()[:6] == [
        "graph(%0: float32[2]):",
        "  %1: float32[2], %2: float32[2] = Call(name='pair') %0  # model.py:7 step",
        "    graph(%0: float32[2]):",
        "      %1: float32[2] = negative %0  # model.py:7 step",
        "      %2: float32[2] = multiply %0, %0  # model.py:7 step",
        "      return %1, %2",
    ]


def mistyped():
    graph = graph_of(lambda _, x: [-x])
    graph.nodes[0].op = ops.Reshape((1, 2))
    return graph


def ill_formed():
    graph = graph_of(lambda _, x: [-x])
    graph.nodes[0].op = ops.Reshape((3,))
    return graph


CHAIN = graph_of(lambda _, x: [-(x * x)])
BROKEN = {
    "before its definition": replace(CHAIN, nodes=CHAIN.nodes[::-1]),
    "defines a value twice": replace(CHAIN, nodes=CHAIN.nodes * 2),
    "never defined": replace(CHAIN, nodes=CHAIN.nodes[:1]),
    "listed twice": replace(CHAIN, inputs=CHAIN.inputs * 2),
    "results of the wrong types": mistyped(),
    "operands of the wrong types": ill_formed(),
    "an output is never": with_region(Graph(PAIR.inputs, (), PAIR.outputs)),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_verifier_finds(fault):
    with pytest.raises(VerificationError, match=fault):
        verify(BROKEN[fault])
