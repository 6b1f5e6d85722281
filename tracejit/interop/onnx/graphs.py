"""An ONNX model as plain data, read from its protocol buffers."""

from __future__ import annotations

import functools
import graphlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tracejit.errors import MODEL_FILE, Source, TraceError, printable
from tracejit.frontend.core.wrapper import Immutable
from tracejit.ir.dtypes import DTYPES
from tracejit.tree import freeze

Opsets = Mapping[str, int]  # by domain
FunctionKey = tuple[str, str, str]  # a domain, a name and an overload


class CallerAttribute(NamedTuple):
    """An attribute in a function's body that has the value of one of its caller's."""

    name: str


class ModelNode(NamedTuple):
    """One operator of a graph. An absent input or output has an empty name."""

    source: Source
    key: FunctionKey
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def title(self) -> str:
        return ".".join(filter(None, self.key[:2]))


class Declaration(NamedTuple):
    """What a graph says of an input. An extent that may vary is a name, and whatever is not declared is None."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None
    is_sequence: bool
    is_optional: bool


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """A model's main graph, a branch, a loop's body or a function's. `defaults` are the last one's attributes."""

    inputs: tuple[Declaration, ...]
    outputs: tuple[str, ...]
    nodes: tuple[ModelNode, ...]
    constants: dict[str, np.ndarray]
    defaults: dict[str, Any]

    @functools.cached_property
    def stabilized(self) -> list[ModelNode]:
        """Its nodes, with each logarithm of a sum of exponentials as one operator, which keeps more digits."""
        givers, nodes = {name: node for node in self.nodes for name in node.outputs[:1]}, []
        for node in self.nodes:
            total = givers.get(node.inputs[0]) if node.title == "Log" else None
            powers = givers.get(total.inputs[0]) if total and total.title == "ReduceSum" else None
            if total and powers and powers.title == "Exp":
                key, inputs = ("", "ReduceLogSumExp", ""), (*powers.inputs, *total.inputs[1:])
                node = node._replace(key=key, inputs=inputs, attributes=total.attributes)
            nodes.append(node)
        return nodes

    def walk(self) -> Iterator[ModelNode]:
        """Yield its nodes, and those of the graphs inside them."""
        for node in self.nodes:
            yield node
            for inner in node.attributes.values():
                yield from inner.walk() if type(inner) is ModelGraph else ()


@dataclass(frozen=True, eq=False)
class ModelDefinition(Immutable):
    graph: ModelGraph
    functions: dict[FunctionKey, ModelGraph]


def dtype_of(code: int) -> np.dtype:
    """Return NumPy's dtype for one of ONNX's, if it can be compiled."""
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise ValueError(f"{code} is no ONNX type.")
    if (dtype := np.dtype(helper.tensor_dtype_to_np_dtype(code))) not in DTYPES:
        raise TraceError(f"the type {TensorProto.DataType.Name(code)} cannot be compiled. Export with another type.")
    return dtype


def opsets_of(proto: Any) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in proto.opset_import}


def read_model(model: Any) -> ModelDefinition:
    """Return the definition of a `ModelProto`, or of the model in a file."""
    folders, name = list[str](), "the model"
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        # They differ for a link. In Hugging Face's cache, a model and its data are both links into one other folder.
        folders = [os.path.realpath(os.path.dirname(name)), os.path.dirname(os.path.realpath(name))]
        with open(name, "rb") as file:
            data = file.read()
        try:
            model = onnx.ModelProto.FromString(data)
        except Exception as error:
            advice = "It may be damaged, cut short or of another format. Download or export it again."
            raise ValueError(printable(f"{name} cannot be read as an ONNX model. {advice}")) from error
    elif not isinstance(model, onnx.ModelProto):
        raise TypeError(printable(f"from_onnx takes a path or an onnx.ModelProto, not {type(model).__name__}."))
    if not (model.graph.output and model.opset_import):
        raise ValueError(printable(f"{name} has no outputs or no opset, so it is not a whole ONNX model."))
    reader, opsets = ModelReader(folders), opsets_of(model)
    functions = {(f.domain, f.name, f.overload): reader.function(f, opsets | opsets_of(f)) for f in model.functions}
    return ModelDefinition(reader.graph(model.graph, opsets, frozenset()), functions)


def _declaration(info: Any) -> Declaration:
    kind, is_optional, is_sequence = info.type, info.type.HasField("optional_type"), False
    kind = kind.optional_type.elem_type if is_optional else kind
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        raise TraceError("only tensors and sequences of them can be compiled.")
    tensor = kind.tensor_type
    extents = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in tensor.shape.dim
    ]
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Declaration(info.name, dtype, (*extents,) if tensor.HasField("shape") else None, is_sequence, is_optional)


def _about(subject: str, read: Any, *arguments: Any) -> Any:
    """Return read(*arguments), with the subject in any error."""
    try:
        return read(*arguments)
    except TraceError as error:
        raise TraceError(f"{subject}: {error.args[0]}", error.source) from None
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(printable(f"{subject}: {error}")) from None


def _names_read(node: Any) -> set[str]:
    """Return a node's inputs, and the names that the graphs inside it take from around them."""
    names = {*node.input}
    for graph in (x.g for x in node.attribute if x.HasField("g")):
        own = {x.name for x in (*graph.input, *graph.initializer)}.union(*[inner.output for inner in graph.node])
        names |= {x.name for x in graph.output}.union(*map(_names_read, graph.node)) - own
    return names


def _sorted(nodes: list[Any]) -> list[Any]:
    """Return each node after those that it reads. The standard asks for that, but float16 converters break it."""
    givers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = {number: sorted(givers[x] for x in _names_read(node) if x in givers) for number, node in enumerate(nodes)}
    if all(giver < number for number in needs for giver in needs[number]):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:  # which is reported as an input that no node has given
        return nodes


class ModelReader:
    """Reads the graphs of one model. External data must lie in one of its `folders`."""

    def __init__(self, folders: Sequence[str] = ()) -> None:
        self._folders, self._numbers = folders, itertools.count(1)

    def graph(self, proto: Any, opsets: Opsets, outer: frozenset[str]) -> ModelGraph:
        constants = {x.name: _about(f"initializer `{x.name}`", self._tensor, x) for x in proto.initializer}
        for x in proto.sparse_initializer:
            constants[x.values.name] = _about(f"initializer `{x.values.name}`", self._dense, x)
        inputs = [_about(f"input `{x.name}`", _declaration, x) for x in proto.input if x.name not in constants]
        known, outputs = outer | {*constants, *[x.name for x in inputs]}, tuple(x.name for x in proto.output)
        return ModelGraph((*inputs,), outputs, self._nodes(proto.node, opsets, known, outputs), constants, {})

    def function(self, proto: Any, opsets: Opsets) -> ModelGraph:
        inputs = tuple(Declaration(name, None, None, False, True) for name in proto.input)
        defaults = {x.name: self.attribute(x, opsets, set()) for x in proto.attribute_proto}
        nodes = self._nodes(proto.node, opsets, frozenset(proto.input), ())
        return ModelGraph(inputs, (*proto.output,), nodes, {}, defaults)

    def _nodes(self, protos: Any, opsets: Opsets, known: frozenset[str], outputs: Any) -> tuple[ModelNode, ...]:
        nodes, defined = [], {"", *known}
        for proto in _sorted([*protos]):
            domain, number = "" if proto.domain == "ai.onnx" else proto.domain, next(self._numbers)
            source = Source(MODEL_FILE, number, str(proto.name or f"{proto.op_type} {number}"), str(proto.op_type))
            if missing := [name for name in proto.input if name not in defined]:
                raise ValueError(printable(f"{source.describe()} needs `{missing[0]}`, which no node gives before it."))
            attributes = {
                x.name: _about(source.describe(), self.attribute, x, opsets, defined) for x in proto.attribute
            }
            key = domain, source.operation, proto.overload
            nodes.append(ModelNode(source, key, opsets.get(domain, 0), (*proto.input,), (*proto.output,), attributes))
            defined.update(proto.output)
        if missing := [name for name in outputs if name not in defined]:
            raise ValueError(printable(f"no node gives the output `{missing[0]}`."))
        return tuple(nodes)

    def attribute(self, proto: Any, opsets: Opsets, defined: set[str]) -> Any:
        if proto.ref_attr_name:
            return CallerAttribute(proto.ref_attr_name)
        value = helper.get_attribute_value(proto)
        match proto.type:
            case AttributeProto.TENSOR:
                return self._tensor(value)
            case AttributeProto.SPARSE_TENSOR:
                return self._dense(value)
            case AttributeProto.GRAPH:
                return self.graph(value, opsets, frozenset(defined))
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [each.decode() for each in value]
        return value

    def _tensor(self, proto: Any) -> np.ndarray:
        dtype = dtype_of(proto.data_type)
        if min(proto.dims, default=0) < 0:
            raise ValueError(f"its shape {[*proto.dims]} has a negative extent.")
        if proto.data_location != TensorProto.EXTERNAL:
            return freeze(numpy_helper.to_array(proto))
        entries = {entry.key: entry.value for entry in proto.external_data}
        path, count = self._path(entries.get("location", "")), math.prod(proto.dims)
        offset, size = int(entries.get("offset", 0)), count * dtype.itemsize
        if int(entries.get("length", size)) != size or not 0 <= offset <= os.path.getsize(path) - size:
            raise ValueError(f"{entries['location']} does not hold its {size:,} bytes. It may have been cut short.")
        return freeze(np.fromfile(path, dtype, count, offset=offset).reshape(proto.dims))

    def _path(self, location: str) -> str:
        if not self._folders:
            raise ValueError(f"its data lie in {location}. Pass the model's path, or load the data with onnx.load.")
        for folder in self._folders:
            path = os.path.realpath(os.path.join(folder, location))
            if not any(map(Path(path).is_relative_to, self._folders)):
                advice = "Put the data itself beside the model, and not a link to it."
                raise ValueError(f"its data lie in {location}, which leads out of the model's folder. {advice}")
            if os.path.isfile(path):
                return path
        raise ValueError(
            f"its data lie in {location}, which is no file in the model's folder. Download or copy it there."
        )

    def _dense(self, proto: Any) -> np.ndarray:
        values, indices = self._tensor(proto.values), self._tensor(proto.indices)
        dense = np.zeros(proto.dims, values.dtype)
        places = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else (*indices.T,)
        dense.reshape(-1)[np.ravel_multi_index(places, dense.shape)] = values
        return freeze(dense)
