"""The builtins that would see through a stand-in, in forms that give the answer for what it stands for."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, MappingProxyType
from typing import Any

import numpy as np

from tracejit.frontend.capture.logs import Log, holder_of
from tracejit.frontend.core import bytecode
from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.mentions import EVERYTHING
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.opaque import Opaque, opaque_call
from tracejit.frontend.core.poison import Poison, refuse_if_poison
from tracejit.frontend.core.trace import active_trace, operation, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.library import known
from tracejit.frontend.library.steps import SparseStandIn
from tracejit.frontend.numpy_api import sums
from tracejit.frontend.numpy_api.complex_numbers import to_complex
from tracejit.frontend.numpy_api.conversions import to_float, to_int, traced_max, traced_min
from tracejit.frontend.numpy_api.methods import length
from tracejit.frontend.records import RecordArray
from tracejit.frontend.rolling.long_loops import watched_range
from tracejit.frontend.scalars.choices import Choice, give_up


class Supplement:
    """Marks a member that a clone has and the user's class has not."""


def _mention(*names: Any) -> None:
    if (trace := active_trace.get()) is not None:
        trace.mentions.add(name for name in names if type(name) is str)


def _ask(question: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """Put a question about the class of `x` to something real of that class.

    A tracer has an array's methods even when it stands for a scalar. Whether what is made from a memmap is one too
    depends on how it was made, which is not followed.
    """
    if type(x) is Number:
        return question(x.current, *rest)
    if type(x) is not Tracer:
        return question(x, *rest)
    if x.python_type is not np.ndarray:
        return question(x.python_type(0), *rest)
    array, classes = np.zeros((1,) * x.ndim, x.dtype), getattr(active_trace.get(), "array_classes", {})
    kinds = [classes[id(x)]] if id(x) in classes else {np.ndarray, *classes.values()}
    first, *others = (question(array.view(kind), *rest) for kind in kinds)
    if any(other != first for other in others):
        refuse("whether this array is a memmap is not known to compiled code. Ask about the memmap that was passed in.")
    return first


def class_of(x: Any) -> type:
    """Return the class of what `x` stands for. For an object of the user's, that is the clone."""
    if type(x) is not RecordArray:
        refuse_if_poison(x)
    kind = _ask(type, x)
    if not str(kind.__module__).startswith("tracejit.frontend"):
        return kind
    if (claimed := str if issubclass(kind, str) else x.__class__) is kind:
        refuse("asking for the `type` of this cannot be compiled. Use isinstance.")
    return claimed


def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) != 1 or kwargs:
        return type(*args, **kwargs)
    if type(args[0]) is Choice:
        run_operation("type", give_up, *args)
    home = known.home_of(kind := class_of(*args))
    is_offered = home is None or issubclass(kind, BaseException) or known.is_transparent(kind, home)
    if not (is_offered or (home and known.is_numeric(kind, home))):  # its name gives traced code something else
        refuse(f"asking for the `type` of a {kind.__name__} cannot be compiled. Use isinstance.")
    return kind


def type_as_a_value(frame: FrameType) -> Any:
    """Return the stand-in for `type`, where it is not called at once.

    As a function it would show the stand-ins' own classes.
    """
    if not bytecode.IS_KNOWN:
        refuse(bytecode.unknown_bytecode("a use of `type`"))
    if bytecode.is_used_as_a_class(frame):
        return type
    callee = bytecode.receiving_function(frame)
    if callee is map:
        return REPLACEMENTS["type"]
    if getattr(callee, "__name__", None) not in ("isinstance", "issubclass"):
        refuse("passing `type` around cannot be compiled. Pass `lambda x: type(x)`.")
    return type


def _is_ours(x: Any) -> bool:
    """Return whether it is a stand-in whose own class has other methods than the one that it stands for."""
    return issubclass(type(x), Facade | Poison | Wrapper | SparseStandIn)


def _callable(x: Any, /) -> bool:
    return any("__call__" in vars(base) for base in x.__class__.__mro__) if _is_ours(x) else callable(x)


def _isinstance(x: Any, kinds: Any, /) -> bool:
    if _is_ours(x):  # an abstract class would ask about the stand-in's own class too
        kind, stand_in = x.__class__, x
        forward = lambda _, name: getattr(stand_in, name)  # noqa: E731
        x = type(kind.__name__, (), {"__class__": kind, "__hash__": kind.__hash__, "__getattr__": forward})()
    return _ask(isinstance, x, kinds)


def _hasattr(x: Any, name: str, /) -> bool:
    _mention(name)
    return bool(opaque_call("hasattr", hasattr, x, name)) if type(x) is Opaque else _ask(hasattr, x, name)


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    _mention(name)
    if type(x) is Opaque and name.startswith("__"):  # which the stand-in has too
        return default[0] if default and not _hasattr(x, name) else opaque_call(name, getattr, x, name)
    if type(x) not in (Tracer, Number):
        return getattr(x, name, *default)
    if not _ask(hasattr, x, name):
        return _ask(getattr, x, name, *default)
    try:
        return getattr(x, name)
    except AttributeError:
        refuse(f"`.{name}` of a traced value cannot be compiled. Read it outside the function.")


def _changing(function: Callable[..., None]) -> Callable[..., None]:
    def change(x: Any, name: str, /, *value: Any) -> None:
        _mention(name)
        function(x, name, *value)

    return change


def _vars(*args: Any) -> Any:
    if len(args) != 1:
        refuse("`vars()` cannot be compiled. Use locals().")
    _mention(*EVERYTHING)
    found = _ask(vars, *args)
    if type(found) is not MappingProxyType:
        return found
    return MappingProxyType({key: item for key, item in found.items() if not issubclass(type(item), Supplement)})


def _dir(*args: Any) -> list[str]:
    if len(args) != 1:
        refuse("`dir()` cannot be compiled. Use sorted(locals()).")
    _mention(*EVERYTHING)
    return _ask(dir, *args)


def _hash(x: Any, /) -> int:
    if type(x).__hash__ is object.__hash__ and x is not None:
        refuse("the `hash` of an object is its address, which cannot be compiled. Use a name or a position instead.")
    return hash(x)


# A function is replaced wherever it is used. A type is replaced only where it is called, since it may be compared.
REPLACEMENTS: dict[str, Any] = {
    "float": operation("float", to_float),
    "complex": operation("complex", to_complex),
    "int": to_int,
    "max": traced_max,
    "min": traced_min,
    "range": watched_range,
    "type": _type,
    "callable": _callable,
    "delattr": _changing(delattr),
    "dir": _dir,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "hash": _hash,
    "isinstance": _isinstance,
    "len": lambda x, /: holder_of(x).length() if issubclass(type(x), Log) else length(x),
    "setattr": _changing(setattr),
    "vars": _vars,
    **({"sum": sums.traced_sum} if sums.IS_COMPENSATED else {}),
}
