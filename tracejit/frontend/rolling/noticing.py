"""Finds the loops that traced code is running as they were written, and tells whether rewriting could roll them."""

from __future__ import annotations

import ast
import sys
from functools import lru_cache
from types import CodeType, FrameType

from tracejit.errors import Source
from tracejit.frontend.core.bytecode import running_loops
from tracejit.frontend.core.hot_loops import NO_RANGE
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.rolling import hooks
from tracejit.frontend.rolling.rewriting import key_of, obstacle_in
from tracejit.frontend.rolling.source import SourceFile, definition_of, file_of

_NO_SOURCE = "the source of its function is missing, or is not the code that was loaded"
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def is_in_loop(reasons: dict[Source, str], over_arrays: bool) -> bool:
    """Return whether traced code is running a loop that rewriting might roll. Those that it would not go in `reasons`.

    With `over_arrays`, the innermost frame is making something to loop over. Otherwise a `for` counts only if it goes
    over the result of a call, since most others go over lists.
    """
    frame: FrameType | None = sys._getframe(1)
    is_rewriting, is_found = bool(current_trace().loops.choices.rewrites), False
    while frame is not None:
        if type(frame.f_globals) is not dict:  # which sets the copies of the user's functions apart
            code = frame.f_code
            lines = running_loops(frame) if _is_plain_function(code) else []
            for line in lines[-1:] if over_arrays else lines:
                reason = _reason(file_of(code), code, line, over_arrays, is_rewriting)
                is_found |= reason is None
                if reason and (line == frame.f_lineno or not over_arrays):
                    reasons[Source(code.co_filename, line, code.co_name, "loop")] = reason
            if over_arrays:
                is_found |= _heads_comprehension(file_of(code), frame.f_lineno)
                break
        frame = frame.f_back
    return is_found


@lru_cache(maxsize=256)
def _heads_comprehension(file: SourceFile, line: int) -> bool:
    """Return whether a line makes what a list comprehension or a generator expression goes over."""
    nodes = ast.walk(statement) if (statement := file.statement_at(line)) else ()
    heads = [x.iter for node in nodes if isinstance(node, ast.ListComp | ast.GeneratorExp) for x in node.generators]
    return any(head.lineno <= line <= (head.end_lineno or 0) for head in heads)


def _is_plain_function(code: CodeType) -> bool:
    """Return whether it comes from a `def`, and has not been rewritten."""
    return code.co_name.isidentifier() and not any(constant is hooks for constant in code.co_consts)


@lru_cache(maxsize=256)
def _reason(file: SourceFile, code: CodeType, line: int, over_arrays: bool, is_rewriting: bool) -> str | None:
    """Return why the loop at a line is not rolled, or None if it may be. It is empty if no such statement is there."""
    nodes = [*ast.walk(statement)] if (statement := file.statement_at(line)) else []
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    function = next((node for node in functions if key_of(node) == (code.co_name, code.co_firstlineno)), None)
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.While, *_COMPREHENSIONS))]
    loops = [node for node in loops if node.lineno <= line <= (node.end_lineno or 0)]
    if function is None or not loops:
        if (found := definition_of(code)) is None:
            return _NO_SOURCE
        return "" if found[0] is file else _reason(found[0], code, line, over_arrays, is_rewriting)
    if isinstance(loop := max(loops, key=lambda node: node.lineno), _COMPREHENSIONS):
        return ""
    if isinstance(loop, ast.For) and not (over_arrays or isinstance(loop.iter, ast.Call)):
        return NO_RANGE if definition_of(code) else _NO_SOURCE
    if obstacle := obstacle_in(function):
        return f"its function {obstacle}"
    if not is_rewriting:
        return None
    return "its function is nested too deeply" if definition_of(code) else _NO_SOURCE
