"""Finds the syntax tree of a function, and proves that it is the code which is running.

A file may have been edited since it was imported, and a test runner may have rewritten what it imported. So the source
is compiled again, and counts only if that gives an equal code object.
"""

from __future__ import annotations
import __future__

import ast
import linecache
import pickle
import warnings
import weakref
from functools import cached_property, lru_cache
from types import CodeType

from tracejit.frontend.core.bytecode import nested_code

_FUTURE = __future__.annotations.compiler_flag
_GENERATED: dict[int, bytes] = {}  # by the id of the code


class SourceFile:
    """The text of a module, or of a notebook's cell."""

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        try:
            with warnings.catch_warnings(action="ignore"):
                self._statements = ast.parse(text).body
        except (SyntaxError, ValueError, RecursionError):
            self._statements = []

    def compiled(self, statements: list[ast.stmt], like: CodeType) -> list[CodeType]:
        """Return all the code objects of some top-level statements, or none if they do not compile."""
        try:
            with warnings.catch_warnings(action="ignore"):
                flags = like.co_flags & _FUTURE | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                return nested_code(compile(ast.Module(statements, []), self._name, "exec", flags, dont_inherit=True))
        except (SyntaxError, RecursionError):
            return []

    @cached_property
    def _imports(self) -> list[ast.stmt]:
        """An import of each name that the module may import, since a call of its attribute compiles differently."""
        names = {
            (alias.asname or alias.name).partition(".")[0]
            for statement in self._statements
            if not isinstance(statement, ast.FunctionDef | ast.ClassDef)
            for alias in ast.walk(statement)
            if isinstance(alias, ast.alias) and alias.name != "*"
        }
        return ast.parse("\n".join(f"import {name}" for name in sorted(names))).body

    def statement_at(self, line: int) -> ast.stmt | None:
        return next((each for each in self._statements if line <= (each.end_lineno or 0)), None)

    def verified(self, code: CodeType) -> ast.stmt | None:
        """Return a copy of the top-level statement that defines `code`, or None if none compiles to it."""
        if (statement := self.statement_at(code.co_firstlineno)) is None:
            return None
        # A notebook compiles each statement by itself.
        is_same = any(code in self.compiled([*context, statement], code) for context in (self._imports, []))
        return pickle.loads(pickle.dumps(statement)) if is_same else None


_parsed = lru_cache(maxsize=16)(SourceFile)


def file_of(code: CodeType) -> SourceFile:
    return _parsed(code.co_filename, "".join(linecache.getlines(code.co_filename)))


def register(code: CodeType, statement: ast.stmt) -> None:
    """Note the top-level statement that generated code was compiled from, since its file does not have it."""
    _GENERATED[id(code)] = pickle.dumps(statement)
    weakref.finalize(code, _GENERATED.pop, id(code))


def definition_of(code: CodeType) -> tuple[SourceFile, ast.stmt] | None:
    """Return the file and the top-level statement that a function's code comes from."""
    if id(code) in _GENERATED:
        return file_of(code), pickle.loads(_GENERATED[id(code)])
    if (statement := (file := file_of(code)).verified(code)) is None:
        linecache.checkcache(code.co_filename)  # the module may have been loaded again
        statement = (file := file_of(code)).verified(code)
    return None if statement is None else (file, statement)
