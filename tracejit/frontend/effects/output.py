"""Printing, logging, warnings and progress bars. They are recorded, and replayed after the call with its values.

The text of a traced value is a marker until then, so it is given only to code that is seen never to read it.
A text that is only the message of an error needs no marker, since a call that raises is run again with the real one.
"""

from __future__ import annotations

import enum
import io
import math
import operator
import os
import re
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.errors import Source, installed_package, is_user_file, user_source
from tracejit.frontend.core.effect import Effect, Spell
from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.mentions import CATCHING
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import Poison, refuse_if_poison
from tracejit.frontend.core.text_flow import TEXT_TYPES, Sink, is_being_raised, percent_templates, sinks_of
from tracejit.frontend.core.trace import Trace, active_trace, current_trace, refusal, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.effects.clocks import CLOCKS, Reading
from tracejit.frontend.effects.journal import is_dry_running
from tracejit.frontend.library.filters import filtered, may_raise
from tracejit.frontend.library.patterns import is_plain
from tracejit.frontend.library.purity import module_of, parameter_names
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.operands import specimen
from tracejit.frontend.scalars.choices import Choice, copied, give_up, sides_of

_STAMP = os.urandom(8).hex()  # so that no text of the user's passes for a marker
# The tab shows whether the text has since been through `repr`, as the strings in a printed list have.
MARKER = re.compile(rf"<tracejit:{_STAMP}(\t|\\t)([0-9]+)>")
_TRACED = (Tracer, Number, Choice, Reading)
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
_BAR_METHODS = ("update", "set_description", "set_description_str", "set_postfix", "set_postfix_str", "close", "write")
_LENGTH_IS_UNKNOWN = "the length of the text of a traced value cannot be read. Leave the result of `write` unused."
OUTPUT_SINKS: set[types.CodeType] = set()  # what is returned to one of these is not read


class Appended(list):
    """The items that a call has appended to a list which it never reads."""


def _snapshot(x: Any) -> Any:
    """Return a copy of x that later writes do not reach."""
    if type(x) in (tuple, list):
        return type(x)(map(_snapshot, x))
    if type(x) is dict:
        return {key: _snapshot(item) for key, item in x.items()}
    if type(x) is Tracer:
        return run_operation("print", lambda: Tracer.holding(x.read(), None, x.python_type))
    if type(x) is Choice:
        return copied(x)
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return x.copy()
    if not (is_plain(x) or issubclass(type(x), (*_TRACED, _Recorded, str, type, enum.Enum))):
        refuse_if_poison(x)
        is_installed = installed_package(getattr(sys.modules.get(type(x).__module__), "__file__", None) or "")
        message = f"a {type(x).__qualname__} may change before it is written out. Pass `str` of it."
        refuse(message, is_opaque=bool(is_installed))
    return x


def _sink(x: Any, place: int | str) -> Sink | None:
    """Return the sink that a function is for one of its arguments, or that a frame's code is for what it is given."""
    if type(x) is types.BuiltinMethodType and x.__name__ == "append" and type(x.__self__) is not Appended:
        current_trace().effect(Output).text_lists.append(x.__self__)
        return None
    if type(x) is Replacement and module_of(assertion := replaced_by(x)).startswith("numpy.testing"):
        name = dict[Any, Any](enumerate(parameter_names(assertion))).get(place, place)
        return Sink.ERROR if name in ("err_msg", "msg") else None
    is_append = type(x) is types.BuiltinMethodType and x.__name__ == "append"
    is_output = x in OUTPUT_SINKS if type(x) is types.CodeType else type(x) is OutputSink
    return Sink.OUTPUT if is_append or is_output else None


def _sample(x: Any) -> Any:
    """Return something of the same type that can be formatted now."""
    if type(x) is tuple:
        return tuple(map(_sample, x))
    if type(x) is dict:
        return {key: _sample(item) for key, item in x.items()}
    if type(x) is Choice:
        return _sample(sides_of(x).first)
    if type(x) is Tracer and x.ndim:
        return np.zeros(2 if x.selection is not None else min(x.size, 2), x.dtype)
    return 0.0 if type(x) is Reading else specimen(x)


def _marker(function: Callable[..., str], *args: Any) -> str:
    texts = current_trace().effect(Output).texts
    if function in (format, operator.mod):
        function(*map(_sample, args))  # so that a format that does not suit the type raises at the user's line
    texts.append((function, _snapshot(args)))
    return f"<tracejit:{_STAMP}\t{len(texts) - 1}>"


def _value_now(x: Any, is_harmless: bool = False) -> Any:
    """Return what a stand-in is on this call, to be made text. Unless that is harmless, it is guarded or refused."""
    trace = current_trace()
    if type(x) is tuple:
        return tuple(_value_now(item, is_harmless) for item in x)
    if type(x) is dict:
        return {key: _value_now(item, is_harmless) for key, item in x.items()}
    if type(x) is Number:
        return x.current if is_harmless else x.pin()
    if type(x) is Choice:
        give_up(x)
    if type(x) is Reading:
        return x.real  # any attribute is refused
    if type(x) is not Tracer:
        return x
    if x.known and x.python_type is np.ndarray:
        constant = trace.guard_function.constant
        trace.guard_function.require(f"{constant(np.get_printoptions)}() == {constant(np.get_printoptions())}")
    if x.known or (x.dtype.kind in "biu" and x.size == 1 and not is_harmless):
        return run_operation("format", x.concrete, "formatting")
    if trace.loops.scopes:
        trace.require_no_region("the text of a traced value")
    if not is_harmless:  # it is refused only if the function goes on to return. This may be the message of an error
        trace.verdict.late_refusal = trace.verdict.late_refusal or refusal(
            "the text of a traced value can be printed, logged or returned, but not read. Keep the value itself.",
            is_opaque=True,
        )
    array = trace.actual(run_operation("format", x.read))
    return array if issubclass(x.python_type, type(array)) else x.python_type(array[()])  # type: ignore[call-arg]


def _made_whole(function: Callable[..., Any], args: tuple) -> list[Tracer]:
    """Return the traced floats that function(*args) turns into integers, as `%d` does."""
    floats = [x for x in tree.leaves(args) if type(x) is Tracer and x.dtype.kind == "f" and not x.ndim]
    if function is not operator.mod:
        return floats if function is int else []

    def rejects_nan(x: Tracer) -> bool:
        try:
            function(*_sample(tree.map_leaves(lambda item: math.nan if item is x else item, args)))
        except ValueError:
            return True
        return False

    return [*filter(rejects_nan, floats)]


def _check_finite(x: Any) -> None:
    check, value = current_trace().check, x.read()
    check(np.isnan(x).read(), value, ValueError, "cannot convert float NaN to integer")
    check(np.isinf(x).read(), value, OverflowError, "cannot convert float infinity to integer")


def _text_in(frame: types.FrameType, function: Callable[..., Any], args: tuple, is_whole: bool = False) -> Any:
    """Return function(*args), which makes text of stand-ins, as truly as the code that is running in `frame` needs."""
    trace = current_trace()
    sinks = Sink.OUTPUT if frame.f_code in OUTPUT_SINKS else sinks_of(frame, _sink, is_whole)
    if sinks is None or (Sink.OUTPUT in sinks and isinstance(function, type) and function is not str):
        return function(*_value_now(args))
    if Sink.ERROR in sinks:
        if is_being_raised(frame) or not trace.effect(Output).may_put_off_message(Sink.HANDLER in sinks):
            return function(*_value_now(args))
        if trace.options.single_use and not trace.loops.scopes:  # a rolled loop that raises is traced again, unrolled
            return function(*_value_now(args, is_harmless=True))
    text = _marker(function, *args) if Sink.OUTPUT in sinks else function(*_sample(args))
    for x in _made_whole(function, args):
        run_operation("format", _check_finite, x)
    return text


def text_of(function: Callable[..., Any], frame: types.FrameType, x: Any, *args: Any) -> Any:
    """Return `str`, `repr` or `format` of a stand-in, or the `float` or `int` that `%` is about to make text of."""
    # The text of an array depends on NumPy's print options, which may change.
    is_constant = x.is_pinned if type(x) is Number else type(x) is Tracer and x.known and not x.ndim
    return function(_value_now(x), *args) if is_constant else _text_in(frame, function, (x, *args))


class FormatString(str):
    """A string constant of code that uses `%`, which would otherwise ask a tracer for a real float."""

    __slots__ = ()

    def __mod__(self, values: Any) -> str:
        items = values if type(values) is tuple else values.values() if type(values) is dict else (values,)
        if active_trace.get() is None or not any(type(item) in _TRACED for item in items):
            return str.__mod__(self, values)
        return _text_in(sys._getframe(1), operator.mod, (str(self), values), is_whole=True)


TEXT_TYPES.add(FormatString)


def with_templates(code: types.CodeType) -> types.CodeType:
    def converted(constant: Any) -> Any:
        if type(constant) is types.CodeType:
            return with_templates(constant)
        return (
            FormatString(constant)
            if type(constant) is str and "%" in constant and constant in percent_templates(code)
            else constant
        )

    constants = tuple(map(converted, code.co_consts))
    return code if all(map(operator.is_, constants, code.co_consts)) else code.replace(co_consts=constants)


def _text(x: Any) -> str:
    return str(x)


OUTPUT_SINKS.add(_text.__code__)


class OutputSink(partial):
    """A function that never reads the text that it is given."""


def _log(logger: Any, source: Source, level: int, message: Any, *args: Any) -> None:
    """Log a message as `logger.log` would from the user's own line. None stands for the module's functions."""
    logging = sys.modules["logging"]
    if logger is None and not (logger := logging.root).handlers:
        logging.basicConfig()
    if logger.isEnabledFor(level):
        logger.handle(
            logger.makeRecord(logger.name, level, source.file, source.line, message, args, None, source.function)
        )


def _warn(source: Source, module: str, message: Any, category: Any) -> None:
    registry = vars(sys.modules[module]).setdefault("__warningregistry__", {}) if module in sys.modules else None
    warnings.warn_explicit(message, category, source.file, source.line, module, registry)


class _Recorded(Facade):
    """Stands for a logger, a stream or a progress bar. It has only the methods that return nothing."""

    __slots__ = ("_kind", "_methods", "_what")

    def __init__(self, what: str, kind: type, **methods: Any) -> None:
        self._what, self._kind, self._methods = what, kind, methods

    def _attribute(self, name: str) -> Any:
        return self._methods[name] if name in self._methods else self._refuse(f"`.{name}`")


class _Bar(_Recorded):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._items:
                yield item
                self.update()
        finally:
            self.close()

    def __enter__(self) -> _Bar:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


class Output(Effect):
    """The effect of printing, logging, warning and showing progress. The calls are made again after the program."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._guard_function = trace.guard_function
        self.texts: list[tuple[Callable[..., str], tuple]] = []  # the call that each marker in a string stands for
        self.text_lists: list[Any] = []  # the lists that such a string would have been appended to
        self._calls: list[tuple[str, tuple, dict]] = []  # the guard function's expression for each function
        self.print = OutputSink(self._print)
        self.has_false_messages = False  # an exception that traced code raises may lack its real message

    def may_put_off_message(self, may_be_caught: bool) -> bool:
        """Return whether this line may give an error's message another text than the real one.

        If traced code turns out to have a handler that could read it, the call is traced again with the real text.
        """
        trace, source = self.trace, user_source("message")
        if source in trace.options.eager:
            return False

        def give_up() -> None:
            trace.verdict.misjudged.add(source)
            refuse("a handler may read this message.", source)

        if may_be_caught:
            trace.mentions.when(CATCHING, give_up)
        self.has_false_messages |= not trace.options.single_use
        return True

    @property
    def count(self) -> int:
        return len(self._calls)

    def replay(self, spell: Spell) -> list[str]:
        """Return the lines that print and log.

        A dry run may call something compiled, such as `cond`, which must then be as silent as the rest of it.
        """
        return [
            f"if not {self._guard_function.constant(is_dry_running)}(): "
            f"{function}({', '.join([*map(spell, args), *[f'{key}={spell(item)}' for key, item in kwargs.items()]])})"
            for function, args, kwargs in self._calls
        ]

    def _call(self, function: str, /, *args: Any, **kwargs: Any) -> None:
        if (trace := active_trace.get()) is not None:
            trace.require_no_region("printing")
        self._calls.append((function, _snapshot(args), _snapshot(kwargs)))

    def _print(self, *objects: Any, **options: Any) -> None:
        print(**{key: item for key, item in options.items() if key != "file"}, file=io.StringIO())  # for its errors
        if options.get("file") is not None and type(options["file"]) is not _Recorded:
            refuse("printing to this cannot be compiled. Do that outside the function.")
        self._call("print", *map(_text, objects), **options)

    def _logging_methods(self, logger: str) -> dict[str, Any]:
        def log(level: int, message: Any, *args: Any, **options: Any) -> None:
            if options:
                refuse(f"logging with `{next(iter(options))}` cannot be compiled. Leave it out.")
            arguments = f"{logger}, {self._guard_function.constant(user_source())}"
            self._call(
                f"{self._guard_function.constant(partial)}({self._guard_function.constant(_log)}, {arguments})",
                level,
                message,
                *args,
            )

        return {"log": OutputSink(log), **{name: OutputSink(log, level) for name, level in _LEVELS.items()}}

    def _logger(self, expression: str, kind: type) -> _Recorded:
        return _Recorded("a logger", kind, **self._logging_methods(expression))

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1) -> None:
        frame = sys._getframe(1)
        if not isinstance(message, str) or not issubclass(category := category or UserWarning, Warning):
            refuse("only a warning that is given as text can be compiled.")
        while stacklevel > 1 and frame.f_back and is_user_file(frame.f_back.f_code.co_filename):
            frame, stacklevel = frame.f_back, stacklevel - 1
        place = Source(frame.f_code.co_filename, frame.f_lineno), frame.f_globals.get("__name__", "")
        if (trace := active_trace.get()) is None:  # a dry run
            return
        category, constant = trace.environment.counterpart(category)[0], self._guard_function.constant
        self._guard_function.require(f"not {constant(filtered(partial(may_raise, category), trace.filters))}()")
        if may_raise(category):
            trace.environment.leave_call(
                "this warning is an error under the filters in force, which cannot be compiled."
            )
        self._call(constant(filtered(partial(_warn, *place, category=category), trace.filters)), message)

    def _bar(self, kind: str, items: Any = None, /, *args: Any, **options: Any) -> _Bar:
        name, items = self._guard_function.fresh(), options.pop("iterable", items)
        if not args[1:] and hasattr(type(items), "__len__"):
            options.setdefault("total", len(items))
        self._call(f"{name} = {kind}", None, *args, **options)
        methods = {method: OutputSink(self._call, f"{name}.{method}") for method in _BAR_METHODS}
        return _Bar("a progress bar", _Bar, _items=items, **methods)

    def members_of(self, module: types.ModuleType) -> dict[str, Any]:
        """Return the stand-ins for a library module's functions that only write, and for clocks."""
        if module is time:
            return {clock.__name__: reader for clock, reader in CLOCKS.items()}
        if module is warnings:
            return {"warn": OutputSink(self._warn)}
        if module.__name__ != "logging":
            return {}

        def get_logger(name: str | None = None) -> _Recorded:
            return self._logger(f"{self._guard_function.constant(module.getLogger)}({name!r})", module.Logger)

        return {"getLogger": get_logger, **self._logging_methods("None")}

    def stand_in(self, real: Any, name: str) -> Any:
        """Return the stand-in for an output sink or clock that the guard function reaches by `name`, or None if it is
        neither.
        """
        guard_function, kind, logging = self._guard_function, type(real), sys.modules.get("logging")
        if logging is not None and kind in (logging.Logger, logging.RootLogger):
            copy: Any = self._logger(name, kind)
        elif real is sys.stdout or real is sys.stderr:
            guard_function.require(
                f"{name} is {guard_function.constant(sys)}.stdout or {name} is {guard_function.constant(sys)}.stderr"
            )

            def write(text: str) -> Any:
                self._call(f"{name}.write", text)
                return Poison(None, _LENGTH_IS_UNKNOWN) if MARKER.search(text) else len(text)

            return _Recorded("a stream", kind, write=OutputSink(write), flush=partial(self._call, f"{name}.flush"))
        elif kind is types.BuiltinFunctionType and real in CLOCKS:
            copy = CLOCKS[real]
        elif real is print:
            copy = self.print
        elif real is warnings.warn:
            copy = OutputSink(self._warn)
        elif kind in (type, types.FunctionType) and str(real.__module__).partition(".")[0] == "tqdm":
            if real.__name__ == "trange":
                bar = guard_function.constant(real.__globals__["tqdm"])
                copy = lambda *args, **options: self._bar(bar, range(*args), **options)  # noqa: E731
            elif kind is type and real.__name__.startswith("tqdm"):
                copy = partial(self._bar, name)
                copy.write = OutputSink(self._call, f"{name}.write")
            else:
                return None
        else:
            return None
        guard_function.require(
            f"type({name}) is {guard_function.constant(kind)}"
            if type(copy) is _Recorded
            else f"{name} is {guard_function.constant(real)}"
        )
        return copy
