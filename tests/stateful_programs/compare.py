"""Runs a program in plain Python and under tracejit, and finds the first difference."""

import ast
import contextvars
import decimal
import gc
import io
import linecache
import random
import re
import sys
import types
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np

import tracejit
from tests.stateful_programs.snapshot import MODULE, is_same, snapshot

_FILE = f"{MODULE}.py"


def _plain_scan(function, carry, xs):
    for x in xs:
        carry, _ = function(carry, x)
    return carry, None


# The names that a program is given.
PLAIN = {"entry": lambda function: function, "cond": lambda test, a, b: a() if test else b(), "scan": _plain_scan}
COMPILED = {"entry": tracejit.compile, "cond": tracejit.cond, "scan": tracejit.scan}


class Event(NamedTuple):
    """What is known once a top-level statement has run."""

    line: int
    error: str | None  # the name of its class
    state: dict  # for a call: its exception, the output so far, and all that the script can reach


class Outcome(NamedTuple):
    refusal: str | None  # the first reason that tracejit gave
    difference: str | None
    errors: frozenset  # the classes of what plain Python raised


class Run:
    """One execution of a program, in a fresh module. An error ends only the top-level statement that raised it."""

    def __init__(self, source, code, names):
        self.events, self.refusals, self.was_stopped = [], [], False
        self._module, self._collects = types.ModuleType(MODULE), "__del__" in source
        self._imported = sorted(set(re.findall(r"settings_\d+", source)))
        self._output = {"stdout": io.StringIO(), "stderr": io.StringIO()}
        vars(self._module).update(names, __file__=_FILE, _watch=self._watch)
        with self._isolated():
            contextvars.Context().run(self._execute, code)

    def _execute(self, code):
        """NumPy's error state and the decimal context are context variables, so both start afresh."""
        random.seed(0)
        np.random.seed(0)
        exec(code, vars(self._module))

    @contextmanager
    def _isolated(self):
        sys.modules[MODULE], seeds = self._module, (random.getstate(), np.random.get_state())
        try:
            stdout, stderr = self._output.values()
            with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings(action="always"):
                warnings.showwarning = self._note_warning
                yield
        finally:
            random.setstate(seeds[0])
            np.random.set_state(seeds[1])
            for name in [MODULE, *self._settings()]:
                del sys.modules[name]

    def _settings(self):
        return {name: sys.modules[name] for name in self._imported if name in sys.modules}

    def _note_warning(self, message, category, *_):
        if category.__module__.startswith("tracejit"):
            self.refusals.append(str(message))

    @contextmanager
    def _watch(self, line, is_call):
        name = raised = None
        try:
            yield
        except tracejit.TraceError as error:
            self.refusals.append(str(error))
            self.was_stopped = True  # the call did not happen, so the two runs part here
        except Exception as error:
            # tracejit adds the user's line to libraries' messages, and may word them otherwise.
            is_own = type(error).__module__ == MODULE or type(error) in (KeyError, AssertionError)
            name = type(error).__name__
            raised = name, error.args if is_own else "too large" in error.args
        if not self.was_stopped:
            self.events.append(Event(line, name, self._state(raised) if is_call else {}))

    def _state(self, raised):
        if self._collects:
            gc.collect()
        names = {name: x for name, x in sorted(vars(self._module).items()) if name[0] != "_" and name not in PLAIN}
        output = {name: stream.getvalue() for name, stream in self._output.items()}
        hidden = {
            "random": random.random.__self__,
            "np.random": np.random.mtrand._rand,
            "decimal": decimal.getcontext(),
            "np.geterr()": str(np.geterr()),
        }
        hidden = {f"<{name}>": x for name, x in hidden.items()}
        with np.errstate(all="ignore"):
            return snapshot({"<exception>": raised} | output | names | self._settings() | hidden)


def _watched(source):
    """The program's code, with each top-level statement in a `with _watch(...)`."""
    tree = ast.parse(source)
    for position, statement in enumerate(tree.body):
        is_call = isinstance(statement, ast.Expr | ast.With) and "step(" in ast.unparse(statement)
        (wrapper,) = ast.parse(f"with _watch({statement.lineno}, {is_call}): pass").body
        wrapper.body, tree.body[position] = [statement], wrapper
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    return compile(tree, _FILE, "exec")


def _first_difference(plain, compiled):
    for expected, actual in zip(plain.events, compiled.events):
        if expected.error != actual.error:
            return f"line {expected.line}: Python raises {expected.error}, and tracejit {actual.error}"
        for path in expected.state | actual.state:
            wanted, got = expected.state.get(path, "absent"), actual.state.get(path, "absent")
            if not is_same(wanted, got):
                return f"line {expected.line}: {path} is {wanted} in Python, and {got} with tracejit"
    return None


def compare(source, compiled_names=COMPILED):
    code = _watched(source)
    plain, compiled = Run(source, code, PLAIN), Run(source, code, compiled_names)
    errors = frozenset(event.error for event in plain.events if event.error)
    return Outcome(next(iter(compiled.refusals), None), _first_difference(plain, compiled), errors)
