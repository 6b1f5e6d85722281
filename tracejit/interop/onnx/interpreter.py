"""Runs the nodes of an ONNX graph on tracers.

An operator is a function of the table, a function that the model defines, or one that the standard defines by others.
"""

from __future__ import annotations

import functools
import graphlib
import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import defs, helper

from tracejit.errors import TraceError, printable
from tracejit.frontend.core.trace import refuse
from tracejit.interop.onnx import arithmetic, control, indexing, layers, quantized, recurrent, sampling, shapes
from tracejit.interop.onnx.graphs import (
    CallerAttribute,
    ModelDefinition,
    ModelGraph,
    ModelNode,
    ModelReader,
    opsets_of,
)
from tracejit.interop.operators.nodes import at_node
from tracejit.interop.operators.values import Operator, array, constant

OLDEST_OPSET, NEWEST_OPSET = 9, 29
_MODULES = arithmetic, control, indexing, layers, quantized, recurrent, sampling, shapes
OPERATORS = {name: forms for module in _MODULES for name, forms in module.implements.items()}
_NOT_EXPANDED = frozenset(("Bernoulli", "SequenceMap"))  # whose definitions draw numbers, or hold a graph

_signature = functools.cache(inspect.signature)


def schema_of(name: str, opset: int) -> Any:
    """Return the standard's definition of an operator, or None unless it is one of a known version.

    An older opset will do for an operator that has not changed since.
    """
    try:
        schema, oldest = (defs.get_schema(name, version) for version in (opset, max(opset, OLDEST_OPSET)))
    except defs.SchemaError:
        return None
    is_known = oldest.since_version == schema.since_version <= NEWEST_OPSET and opset <= defs.onnx_opset_version()
    return schema if is_known else None


def is_expanded(schema: Any) -> bool:
    """Return whether an operator runs as the standard defines it in terms of others."""
    is_defined = schema.has_function or schema.has_context_dependent_function
    return is_defined and schema.name not in OPERATORS and schema.name not in _NOT_EXPANDED


def _operator(node: ModelNode) -> Operator:
    forms = OPERATORS[node.key[1]]
    return forms[max(since for since in forms if since <= node.opset)]


def _reachable(definition: ModelDefinition) -> Iterator[ModelNode]:
    """Yield the nodes of the main graph and of the functions that it calls, other than those calls."""
    calls: dict[Any, set] = {}
    pending: list[tuple[Any, ModelGraph]] = [(None, definition.graph)]
    for key, graph in pending:
        if key not in calls:
            calls[key] = {node.key for node in graph.walk() if node.key in definition.functions}
            pending += [(callee, definition.functions[callee]) for callee in calls[key]]
            yield from (node for node in graph.walk() if node.key not in definition.functions)
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise ValueError(printable(f"the model's function `{error.args[1][0][1]}` calls itself.")) from None


def require_supported(definition: ModelDefinition) -> None:
    """Refuse a model with operators that cannot be compiled, and name them all."""
    missing: dict[str, ModelNode] = {}
    nodes = [*_reachable(definition)]
    for node in nodes:
        schema = None if node.key[0] else schema_of(node.key[1], node.opset)
        if schema is None or not (schema.name in OPERATORS or is_expanded(schema)):
            missing.setdefault(node.title, node)
    if missing:
        listed = ", ".join(f"{title} (first at node `{node.source}`)" for title, node in sorted(missing.items()))
        known, advice = range(OLDEST_OPSET, defs.onnx_opset_version() + 1), "Export the model without them."
        if any(node.key[0] == "com.microsoft" for node in missing.values()):
            advice = "Use the model from before ONNX Runtime optimised it, or quantise it in the QDQ format."
        for opset in {node.opset for node in missing.values() if not node.key[0] and node.opset not in known}:
            advice = f"The model has opset {opset}. Convert it to one from {known[0]} to {known[-1]}, or update onnx."
        raise TraceError(f"these operators cannot be compiled: {listed}. {advice}")
    for node in nodes:
        schema = schema_of(node.key[1], node.opset)
        unknown = sorted(node.attributes.keys() - schema.attributes.keys())
        if unknown or not schema.min_input <= len(node.inputs) <= schema.max_input:
            fault = f"an attribute `{unknown[0]}`" if unknown else f"{len(node.inputs)} inputs"
            raise ValueError(printable(f"{node.source.describe()} cannot have {fault} in opset {node.opset}."))


class GraphScope(NamedTuple):
    """What a graph can see: the values around it, the attributes of the function that it is in, and other functions."""

    values: ChainMap[str, Any]
    attributes: Mapping[str, Any]
    definition: ModelDefinition
    names_nodes: bool = True  # those in the standard's definition of an operator go by that operator's name


def run_graph(graph: ModelGraph, scope: GraphScope, *inputs: Any, given: Mapping[str, Any] | None = None) -> list[Any]:
    """Return a graph's outputs. The arrays that are `given` take the place of its constants."""
    if len(inputs) != len(graph.inputs):
        raise ValueError(f"a graph of {len(graph.inputs)} inputs is given {len(inputs)}.")
    values = {name: (given or {}).get(name) for name in graph.constants}
    values = {name: constant(graph.constants[name]) if x is None else x for name, x in values.items()}
    values |= {declared.name: _traced(x) for declared, x in zip(graph.inputs, inputs)} | {"": None}
    scope = scope._replace(values=scope.values.new_child(values))
    for node in graph.stabilized:
        with at_node(node.source if scope.names_nodes else None):
            results = _results(node, scope, [scope.values[name] for name in node.inputs])
            if any(node.outputs[len(results) :]):
                refuse(f"only {len(results)} of its outputs can be compiled.")
            values.update((name, _traced(result)) for name, result in zip(node.outputs, results) if name)
    return [scope.values.get(name) for name in graph.outputs]


def _traced(value: Any) -> Any:
    return value if value is None or type(value) is list else array(value)


def _results(node: ModelNode, scope: GraphScope, inputs: list[Any]) -> Sequence[Any]:
    attributes = {}
    for name, value in node.attributes.items():
        if type(value) is CallerAttribute:
            value = scope.attributes.get(value.name)
        if value is not None:
            attributes[name] = functools.partial(run_graph, value, scope) if type(value) is ModelGraph else value
    if (body := scope.definition.functions.get(node.key)) is None and node.key[1] in OPERATORS:
        operator = _operator(node)
        if "outputs" in _signature(operator).parameters:
            attributes["outputs"] = len(node.outputs)
        results = operator(*inputs, **attributes)
        return results if type(results) is tuple else (results,)
    inner = GraphScope(ChainMap(), {}, scope.definition, names_nodes=body is not None and scope.names_nodes)
    body = body or _expansion(node, inputs, attributes)
    inputs += [None] * (len(body.inputs) - len(inputs))
    return run_graph(body, inner._replace(attributes=body.defaults | attributes), *inputs)


def _expansion(node: ModelNode, inputs: list[Any], attributes: dict[str, Any]) -> ModelGraph:
    """Return the standard's definition of a node, which may depend on its attributes and on its inputs' types."""
    if (schema := schema_of(node.key[1], node.opset)) is None or not is_expanded(schema):
        refuse(f"it needs the operator {node.title}, which cannot be compiled.")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max([each for each in versions if each <= node.opset], default=min(versions))
    if schema.has_function:
        text = schema.get_function_with_opset_version(version)
    else:
        names = ["" if x is None else name for x, name in zip(inputs, node.inputs)]
        call = helper.make_node(schema.name, names, node.outputs)
        for name, value in attributes.items():
            call.attribute.append(helper.make_attribute(name, value, attr_type=schema.attributes[name].type))
        types = [_type_of(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    if not (proto := onnx.FunctionProto.FromString(text)).node:
        refuse("the standard does not define it for these inputs and attributes.")
    proto.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    return ModelReader().function(proto, {"": version} | opsets_of(proto))


def _type_of(x: Any) -> Any:
    if x is None:
        return onnx.TypeProto()
    shape = [extent if type(extent) is int else None for extent in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
