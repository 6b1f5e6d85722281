"""Spells the arguments of an opaque step as the real objects that plain Python would have passed."""

from __future__ import annotations

import functools
import operator
import types
from typing import Any

import numpy as np

from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.capture.modules import Globals
from tracejit.frontend.core.bytecode import nested_code
from tracejit.frontend.core.numbers import Number, number_of
from tracejit.frontend.core.opaque import Opaque, referent_of
from tracejit.frontend.core.poison import is_list_stand_in, is_poison, trip
from tracejit.frontend.core.trace import refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import BasicView
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.effects.draws import CapturedGenerator
from tracejit.frontend.library.patterns import Leaf, made_instance
from tracejit.frontend.library.steps import SparseStandIn, StepArguments
from tracejit.frontend.recording.arrays import spelled_view
from tracejit.frontend.recording.results import Results
from tracejit.frontend.rolling import hooks
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import Value
from tracejit.ir.sizes import Size

_IMMUTABLE = (tuple, frozenset, slice, types.FunctionType, types.MethodType)
_OF_A_FUNCTION = ("__defaults__", "__kwdefaults__", "__dict__")


class OpaqueArguments(Results):
    """The lines that build a step's arguments.

    What was captured is the user's own object, and what traced code made is made again. A function gets the real
    globals, and cells with the real values. Arrays are the step's operands. One whose contents are in real memory
    already is *lent*: the call gets that memory, and not a copy.
    """

    def __init__(self, environment: Environment, name: str) -> None:
        super().__init__(environment)
        self._name, self.taken = name, StepArguments(name, None)
        self.operands: dict[Leaf, str] = {}  # the variable for each
        self.given: dict[str, Any] = {}  # the stand-ins of objects that exist already, by their expressions
        self.lent: set[int] = set()  # the numbers of those operands
        self.marks: dict[Value, None] = {}  # of those

    @property
    def made(self) -> dict[str, Any]:
        """The objects that are made again and could then be changed, by their variables."""
        return {self._names[id(x)]: x for x in self._spelled if not issubclass(type(x), _IMMUTABLE)}

    def spell(self, x: Any) -> str:
        kind, constant = type(x := number_of(x)), self._guard_function.constant
        is_size = kind is Number and type(x.formula) is Size and (x.comes_from_data or not x.is_pinned)
        if kind is Tracer or is_size or (kind is np.ndarray and x.dtype in DTYPES):
            if (leaf := self.taken.operand(x)) not in self.operands:
                self.operands[leaf] = self._guard_function.fresh()
                self._lend(leaf, x)
            return self.operands[leaf]
        if kind is Opaque:
            _, name, mark, owner = referent_of(x)
            self.marks.update(dict.fromkeys(filter(None, [mark])))
            self.given[name if owner is None else referent_of(owner).name] = x if owner is None else owner
            return name
        if id(x) in self._environment.origins:
            self.given[self._names[id(x)]] = x
        if id(x) in self._names:
            return self._names[id(x)]
        if kind is types.FunctionType and (x.__closure__ or type(x.__globals__) is Globals):
            return self._function(x)
        if kind is types.BuiltinMethodType and type(x.__self__) in (list, dict, set):
            return f"{self.spell(x.__self__)}.{x.__name__}"
        if issubclass(kind, Wrapper):  # a compiled function keeps its traces from call to call
            rest = {key: item for key, item in vars(x).items() if key in ("options", "precision", "traces")}
            attributes = f"{{**{constant(rest)}, 'function': {self.spell(x.function)}}}"
            return f"{constant(made_instance)}({constant(kind)}, {attributes}, None)"
        if issubclass(kind, SparseStandIn):
            real, parts = kind.parts(x)
            return self._define(x, f"{constant(made_instance)}({constant(real)}, {self.spell(dict(parts))}, None)")
        if is_poison(x) and not is_list_stand_in(x):
            trip(x)
        if kind is functools.partial and x.func is run_operation:
            refuse_opaque(f"`{self._name}` cannot be given a method of a traced value. Wrap it in a lambda.")
        if kind is CapturedGenerator and x._name is None:
            self._require_real_class(x.__class__, False)
        return super().spell(x)

    def _lend(self, leaf: Leaf, x: Any) -> None:
        """Add the line that makes an operand a view of the real array that has its contents, if there is one."""
        if type(x) is not Tracer or leaf.kind is not np.ndarray or x.selection is not None:
            return
        whole = self._environment.trace.opaque.real_array(x.storage)
        if whole is not None and not any(isinstance(view, BasicView) and view.lengths for view in x.views):
            whole = f"{self._guard_function.constant(np.asarray)}({whole})"  # as a memmap's results are to be
            view = spelled_view(x, whole, lambda position: self.spell(Tracer.holding(position, (), int)), self.spell)
            self.lines.append(f"{self.operands[leaf]} = {view}")
            self.lent.add(leaf.number)

    def _define(self, x: Any, expression: str) -> str:
        self._spelled.append(x)
        name = self._names[id(x)] = self._guard_function.fresh()
        self.lines.append(f"{name} = {expression}")
        return name

    def _function(self, function: types.FunctionType) -> str:
        """Add the lines that make a function. Its cells are filled last, since they may lead back to it."""
        constant, code = self._guard_function.constant, self._as_written(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        new = [cell for cell in cells.values() if id(cell) not in self._names]
        stores: list[tuple] = [
            (self._define(cell, f"{constant(types.CellType)}()"), cell, "cell_contents") for cell in new
        ]
        variables = constant(self._environment.original_of(function.__globals__))
        closure = "".join(f"{self.spell(cells[key])}, " for key in code.co_freevars)
        create = f"{constant(types.FunctionType)}({constant(code)}, {variables}, None, None, ({closure}))"
        name = self._define(function, create)
        stores += [(name, function, key) for key in _OF_A_FUNCTION if getattr(function, key)]
        for target, owner, key in stores:
            if (item := read_slot(owner, key)) is not UNREAD:
                spelled = self.spell(item)
                self.lines.append(f"{target}.{key} = {spelled}")
        return name

    def _as_written(self, code: types.CodeType) -> types.CodeType:
        """Return the user's own code for a nested function, which may have been rewritten for its loops."""
        if not any(item is hooks for inner in nested_code(code) for item in inner.co_consts):
            return code
        place = operator.attrgetter("co_filename", "co_firstlineno", "co_name")
        outer = [x.__code__ for x in self._environment.originals() if type(x) is types.FunctionType]
        found = [x for each in outer for x in nested_code(each) if place(x) == place(code)]
        spans = {span for inner in nested_code(code) for span in inner.co_positions()}  # one line may have two lambdas
        return max(found, key=lambda x: len(spans.intersection(x.co_positions())))

    def _require_real_class(self, kind: type, is_offered: bool) -> None:
        if not (is_offered or id(kind) in self._environment.origins):
            self._environment.trace.opaque.stop_opening(kind)
            refuse(f"`{self._name}` cannot be given a {kind.__qualname__} made in the function. Make it outside.")
