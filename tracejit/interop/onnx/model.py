"""`from_onnx`, and the model that it returns."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections import ChainMap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.errors import TraceError, printable
from tracejit.frontend.core.wrapper import Record
from tracejit.interop.operators.values import array
from tracejit.ir.dtypes import is_float
from tracejit.jit import api
from tracejit.jit.compiled import CacheInfo, Compiled

if TYPE_CHECKING:
    from tracejit.debug.profile import Profile
    from tracejit.explain import Report
    from tracejit.interop.onnx.graphs import Declaration, ModelDefinition

# The inputs of floats that set a shape or an option, by their position.
_OPTIONS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (1,), "Dropout": (1,)}


def from_onnx(model: Any, *, device: str | None = None, strict: bool = False, precision: str = "default") -> OnnxModel:
    """Return a compiled function of an ONNX model's inputs. `model` is a path or an `onnx.ModelProto`.

    The options are those of `compile`.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ImportError('from_onnx needs the `onnx` extra. In a checkout, install it with: pip install ".[onnx]"')
    from tracejit.interop.onnx.graphs import read_model
    from tracejit.interop.onnx.interpreter import require_supported

    options = api.compile(_apply, device=device, strict=strict, precision=precision).options
    require_supported(definition := read_model(model))
    body = functools.partial(_apply, definition)
    vars(body).update(__name__="model", __qualname__="model", __doc__=_apply.__doc__)
    return OnnxModel(definition, Compiled(body, options._replace(needs_trace=True)))


class OnnxModel(Record):
    """An ONNX model. Call it with its inputs, in order or by name, for a tuple of its outputs.

    `weights` has its floating-point initializers, frozen. `apply(weights, *inputs)` takes others in their place.
    """

    def __init__(self, definition: ModelDefinition, apply: Compiled) -> None:
        graph, self.apply = definition.graph, apply
        self.input_names, self.output_names = tuple(declared.name for declared in graph.inputs), graph.outputs
        options = {x for node in graph.walk() for n, x in enumerate(node.inputs) if n in _OPTIONS.get(node.title, ())}
        self.weights = {name: x for name, x in graph.constants.items() if is_float(x.dtype) and name not in options}

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        try:
            return self.apply(self.weights, *inputs, **named)
        except TraceError:  # an argument that is not numbers is refused before it has a name
            for name, x in (dict(zip(self.input_names, inputs)) | named).items():
                with contextlib.suppress(ValueError):  # a sequence's arrays may differ in shape
                    if isinstance(x, str | dict | list | np.ndarray) and np.asarray(x).dtype.kind in "OSU":
                        raise TypeError(printable(f"the input `{name}` must be an array of numbers.")) from None
            raise

    def explain(self, /, *inputs: Any, **named: Any) -> Report:
        """Return a report on what a call with these inputs would run."""
        return self.apply.explain(self.weights, *inputs, **named)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Measure each kernel of a call with these inputs."""
        return self.apply.profile(self.weights, *inputs, **named)

    def cache_info(self) -> CacheInfo:
        return self.apply.cache_info()

    def __repr__(self) -> str:
        return printable(f"<ONNX model from ({', '.join(self.input_names)}) to ({', '.join(self.output_names)})>")


def _apply(definition: ModelDefinition, weights: Mapping[str, Any], /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
    """Return the model's outputs for these weights and inputs. A weight that is left out keeps the model's value."""
    from tracejit.interop.onnx.interpreter import GraphScope, run_graph

    graph, names = definition.graph, [declared.name for declared in definition.graph.inputs]
    if not isinstance(weights, Mapping):
        raise TypeError("apply takes a dict of weights, and then the model's inputs.")
    given = dict(zip(names, inputs))
    faults = [f"{len(inputs)} were given"] * (len(inputs) > len(names))
    faults += [
        f"`{name}` is {'given twice' if name in given else 'not one'}"
        for name in named
        if name in given or name not in names
    ]
    given |= named
    faults += [f"`{x.name}` is missing" for x in graph.inputs if given.get(x.name) is None and not x.is_optional]
    if faults:
        raise TypeError(f"the model's inputs are ({', '.join(names)}), but {' and '.join(faults)}.")
    arrays = [_checked_input(declared, given.get(declared.name)) for declared in graph.inputs]
    replaced = {name: _checked_weight(name, x, graph.constants.get(name)) for name, x in weights.items()}
    return tuple(map(_copied, run_graph(graph, GraphScope(ChainMap(), {}, definition), *arrays, given=replaced)))


def _checked_weight(name: str, x: Any, own: np.ndarray | None) -> Any:
    if own is None:
        raise ValueError(f"the model has no weight `{name}`.")
    if ((x := array(x)).shape, x.dtype) != (own.shape, own.dtype):
        raise ValueError(f"the weight `{name}` must be {own.dtype} of shape {own.shape}, not {x.dtype} of {x.shape}.")
    return x


def _checked_input(declared: Declaration, x: Any) -> Any:
    if x is None:
        return None
    if declared.is_sequence:
        return [_checked_input(declared._replace(is_sequence=False), each) for each in x]
    is_typed, dtype, shape = isinstance(x, np.ndarray | np.generic), declared.dtype, declared.shape
    try:
        found = array(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the input `{declared.name}` must be an array of numbers: {error}") from None
    if dtype is not None and found.dtype != dtype:
        if is_typed or not ((found.dtype.kind in "iu" and dtype.kind in "iu") or is_float(dtype)):
            raise TypeError(f"the input `{declared.name}` must be {dtype}, not {found.dtype}. Convert it with astype.")
        found = array(x, dtype)
    if shape is not None and (
        len(shape) != found.ndim or any(type(wanted) is int and n != wanted for n, wanted in zip(found.shape, shape))
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"the input `{declared.name}` must have shape ({wanted}), not {found.shape}.")
    return found


def _copied(output: Any) -> Any:
    """Return an output in memory of its own, in row-major order."""
    return [*map(_copied, output)] if type(output) is list else None if output is None else output.copy("C")
