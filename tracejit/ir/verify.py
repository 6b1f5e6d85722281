"""Checks the invariants that every pass may assume and must keep."""

from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import ArrayType, Graph


class InvalidGraphError(Exception):
    """A fault of the compiler's, never of the user's."""


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise InvalidGraphError("an input is listed twice")
    for node in graph.nodes:
        where = f"{node.op} at {node.source}"
        if not defined.issuperset(node.inputs):
            raise InvalidGraphError(f"{where} uses a value before its definition")
        try:
            types = node.op.infer(*[value.type for value in node.inputs])
        except (AssertionError, ValueError) as error:
            raise InvalidGraphError(f"{where} has operands of the wrong types") from error
        if [v.type for v in node.outputs] != ([types] if isinstance(types, ArrayType) else list(types)):
            raise InvalidGraphError(f"{where} has results of the wrong types")
        for value in node.outputs:
            if value in defined or value.node is not node:
                raise InvalidGraphError(f"{where} defines a value twice")
            if value.dtype not in DTYPES:
                raise InvalidGraphError(f"{where} makes the unsupported dtype {value.dtype}")
            defined.add(value)
        for region in node.op.regions:
            verify(region)
    if not defined.issuperset(graph.outputs):
        raise InvalidGraphError("an output is never defined")
