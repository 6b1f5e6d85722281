"""Rewrites a function so that its loops and branches are driven by `hooks`, in the function's own frame.

    for i in range(n):         for i in hooks.loop(hooks.walk(range, n), variables, going):
        if x[i] < 0:               skipped = False
            break                  for side in hooks.branch(hooks.truth(x[i] < 0), variables):
        total += x[i]                  if side:
                                           going, skipped = False, True
                                   for side in hooks.unless(skipped, variables):
                                       if side:
                                           total += x[i]

A driver runs a block as often as tracing needs: a body until its types settle, and both sides of a traced condition.
In between it reads and sets the variables through their cells, which it finds in the closure of a lambda. Outside a
rolled loop, the function does just what it did before.
"""

from __future__ import annotations

import ast
import copy
import dis
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from tracejit.frontend.core.bytecode import NEVER_READS, nested_code
from tracejit.frontend.rolling import hooks
from tracejit.frontend.rolling.expressions import HOOKS, THUNK, Expressions, hook, load, thunk
from tracejit.frontend.rolling.liveness import (
    LOOPS,
    SCOPES,
    TRIES,
    LiveVariables,
    assigned,
    declared,
    jumps,
    own_nodes,
    used,
)
from tracejit.frontend.rolling.returns import LEFT, hoisted, is_endless
from tracejit.frontend.rolling.source import definition_of

_RETURNED, _RESULT, _SIDE = ".returned", ".result", ".side"  # no name of the user's starts with a dot
INSPECTING = frozenset(("locals", "vars", "dir", "eval", "exec"))
_OF_INTEREST: tuple[str, ...] = (
    "JUMP",
    "FOR_ITER",
    "STORE_ATTR",
    "STORE_SUBSCR",
    "UNARY_NOT",
    "BINARY_SUBSCR",
    "BINARY_OP",
)
_OF_INTEREST += ("STORE_GLOBAL", "STORE_DEREF", "BUILD_LIST")
_OPCODES = frozenset(code for name, code in dis.opmap.items() if any(part in name for part in _OF_INTEREST))


class _LoopFlags(NamedTuple):
    going: str  # false once the loop has ended
    skipped: str  # true once the rest of this iteration is to be skipped
    broken: str  # true once its `else` is to be skipped


def _set(name: str, value: ast.expr | bool) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], ast.Constant(value) if isinstance(value, bool) else value)


def _cells(names: Iterable[str], *parameters: str) -> ast.expr:
    return thunk(ast.Tuple([*map(load, sorted(names))], ast.Load()), *parameters)


def _placed(statements: list[ast.stmt], like: ast.AST) -> list[ast.stmt]:
    """Give new nodes a line, and an empty span, so that no span of the user's seems to lie in one of their calls."""
    line: int = like.lineno  # type: ignore[attr-defined]
    pending: list[tuple[Any, int]] = [(statement, line) for statement in statements]
    while pending:
        node, line = pending.pop()
        if "lineno" in node._attributes and not hasattr(node, "lineno"):
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = 0
        elif isinstance(node, ast.stmt) and getattr(node, "is_placed", False):
            continue
        node.is_placed = True
        pending += [(child, getattr(node, "lineno", line)) for child in ast.iter_child_nodes(node)]
    return statements


def _ends(block: Sequence[ast.stmt]) -> bool:
    """Return whether control is sure never to run off the end of a block."""
    match block[-1:]:
        case [ast.If(body=body, orelse=orelse)]:
            return _ends(body) and _ends(orelse)
    return bool(block) and (isinstance(block[-1], ast.Return | ast.Raise) or is_endless(block[-1]))


def obstacle_in(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str | None:
    """Return why flags and cells would change a function's meaning, if they would. It completes "its function"."""
    if isinstance(function, ast.AsyncFunctionDef):
        return "is a coroutine"
    for node in own_nodes(function.body):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return "is a generator"
        if isinstance(node, ast.Name) and node.id in INSPECTING:
            return f"uses `{node.id}`"
        if isinstance(node, (*TRIES, ast.With)):
            # A jump is called off if what it leaves raises an exception that is then handled.
            inner = [x for x in own_nodes(ast.iter_child_nodes(node)) if getattr(x, "finalbody", type(x) is ast.With)]
            if jumps([*inner, *getattr(node, "finalbody", ())]):
                return f"jumps out of a `with` or `finally` in the statement at line {node.lineno}"
    private = [name for name in assigned(function.body) if name.startswith("__")]  # which a class would mangle
    return f"assigns `{min(private)}`, which starts with two underscores" if private else None


class _FunctionRewriter:
    """Rewrites the statements of one function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        body, own = function.body, [*own_nodes(function.body)]
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        nonlocals, globals_ = declared(own, ast.Nonlocal), declared(own, ast.Global)
        self._nonlocals, self._globals = nonlocals, globals_
        self._variables = (assigned(body) | parameters) - globals_
        inner = [node for node in own if isinstance(node, (*SCOPES, ast.GeneratorExp))]
        # Any call may assign the first, and read the second.
        self._assigned_elsewhere = self._variables & declared(
            (x for each in inner for x in ast.walk(each)), ast.Nonlocal
        )
        self._always_live = used(inner) | nonlocals | self._assigned_elsewhere
        self._liveness = LiveVariables(body)
        deleted = {node.id for node in own if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)}
        deleted |= assigned(node for node in own if isinstance(node, ast.ExceptHandler))
        unsure = ((self._liveness.at_entry | self._always_live) - parameters) | deleted
        self._unsure = unsure & assigned(node for node in own if isinstance(node, (ast.If, *LOOPS))) - globals_
        self._expressions = Expressions(self._unsure)
        self._loops: list[_LoopFlags] = []
        self._has_early_return = bool(jumps(body[:-1] if isinstance(body[-1], ast.Return) else body))
        self._function = function

    def body(self) -> list[ast.stmt]:
        body = self._function.body
        if not self._has_early_return:
            return self._block(body)
        if not _ends(body):
            body.append(last := ast.Return(None, lineno=body[-1].end_lineno or 0))
            self._liveness.at_end[last] = frozenset()
        return _placed([_set(_RETURNED, False), *self._block(body), ast.Return(load(_RESULT))], self._function)

    def _variables_of(self, rewritten: Sequence[ast.AST], live: frozenset[str], own: Iterable[str] = ()) -> ast.expr:
        """Return the expression for the variables that a construct assigns. Those that are its `own` end with it."""
        flags = {_RETURNED, _RESULT, *[name for flags in self._loops for name in flags], *own}
        names = assigned(rewritten)
        names = (names & self._variables) | {name for name in names if name[0] == "."} | self._assigned_elsewhere
        kept = names & (live | self._always_live | flags)
        dead = _cells(names - kept - {_SIDE}, NEVER_READS)
        return hook("Assigned", _cells(kept - self._unsure), _cells(kept & self._unsure), dead)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            leaves, rest = jumps([statement]), statements[position + 1 :]
            vars(statement).pop("is_placed", None)  # by the rewriter of an outer function
            rewritten += _placed(self._statement(statement), statement)
            if leaves and rest:
                return rewritten + self._unless_left(rest, self._liveness.at_end[statement])
        return rewritten

    def _unless_left(self, statements: Sequence[ast.stmt], live: frozenset[str]) -> list[ast.stmt]:
        left = load(self._loops[-1].skipped if self._loops else _RETURNED)
        return _placed([self._branch(left, self._block(statements), [], live, "unless")], statements[0])

    def _branch(
        self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt], live: frozenset[str], driver: str = "branch"
    ) -> ast.stmt:
        sides = hook(driver, test, self._variables_of([*body, *orelse], live))
        return ast.For(ast.Name(_SIDE, ast.Store()), sides, [ast.If(load(_SIDE), body or [ast.Pass()], orelse)], [])

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        expressions = self._expressions
        match node:
            case ast.If(test=ast.Name(id=name)) if name.startswith(LEFT):
                return [self._branch(node.test, [], self._block(node.body), self._liveness.after[node], "unless")]
            case ast.If():
                test, live = expressions.condition(node.test), self._liveness.after[node]
                return [self._branch(test, self._block(node.body), self._block(node.orelse), live)]
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Continue():
                return [_set(self._loops[-1].skipped, True)]
            case ast.Break():
                return self._leaving(self._loops[-1:])
            case ast.Return() if self._has_early_return:
                result = expressions.visit(node.value or ast.Constant(None))
                return [_set(_RESULT, result), _set(_RETURNED, True), *self._leaving(self._loops)]
            case ast.Raise():
                return [ast.If(hook("raises"), [expressions.visit(node)], [])]
            case ast.Assert():
                node.test = hook("asserted", expressions.condition(node.test))
                return [node]
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                return [self._compound(node)]
        # These read a variable through a name that is no load.
        targets = [node.target] if isinstance(node, ast.AugAssign) else node.targets if type(node) is ast.Delete else []
        read = [_set(name, hook("bound", load(name))) for name in sorted(assigned(targets) & self._unsure)]
        return [*read, *self._noting(assigned([node])), expressions.visit(node)]

    def _noting(self, names: frozenset[str]) -> list[ast.stmt]:
        """Return what tells the loops of the function's callers, too, that outer variables are about to be assigned."""
        globals_, nonlocals = [*map(ast.Constant, sorted(names & self._globals))], names & self._nonlocals
        return [ast.Expr(hook("assigning", _cells(nonlocals), *globals_))] if globals_ or nonlocals else []

    def _compound(self, node: Any) -> ast.stmt:
        if isinstance(node, ast.With):
            node.items = [*map(self._expressions.visit, node.items)]
        elif isinstance(node, ast.Match):
            node.subject = self._expressions.visit(node.subject)
            for case in node.cases:
                case.guard = case.guard and self._expressions.visit(case.guard)
        elif node.orelse and jumps(node.body):
            node.orelse = self._unless_left(node.orelse, self._liveness.at_end[node.orelse[0]])
        else:
            node.orelse = self._block(node.orelse)
        for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in {"body", "finalbody"}.intersection(owner._fields):
                setattr(owner, field, self._block(getattr(owner, field)))
        return node

    @staticmethod
    def _leaving(loops: Iterable[_LoopFlags]) -> list[ast.stmt]:
        return [_set(name, name != flags.going) for flags in loops for name in flags]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        flags = _LoopFlags(*[f".{name} {node.lineno}" for name in _LoopFlags._fields])
        live, exits = self._liveness.after[node], jumps(node.body)
        has_else = bool(node.orelse and exits - {ast.Continue})
        self._loops.append(flags)
        body = [_set(flags.skipped, False)] * bool(exits) + self._block(node.body)
        if isinstance(node, ast.While):
            first = self._expressions.first_condition(copy.deepcopy(node.test))
            again = [_set(flags.going, self._expressions.condition(node.test))]
            body += [self._branch(load(flags.going), again, [], live)] if exits - {ast.Continue} else again
            start, target, items = [_set(flags.going, first)], ast.Name(_SIDE, ast.Store()), hook("endless")
        else:
            start = [_set(flags.going, True)] * bool(exits - {ast.Continue})
            target, items = self._expressions.visit(node.target), self._expressions.iterable(node.iter)
        self._loops.pop()
        variables = self._variables_of([target, *body], live, [flags.broken] * has_else)
        loop = ast.For(target, hook("loop", items, variables, _cells([flags.going] * bool(start))), body, [])
        rest = self._block(node.orelse)
        if has_else:
            start.append(_set(flags.broken, False))
            rest = [self._branch(load(flags.broken), rest, [], live, "unless")]
        return [*start, loop, *rest]


def _rewrite(node: ast.AST) -> None:
    """Rewrite a function in place, and those that it defines."""
    if isinstance(node, ast.Lambda):
        node.body = Expressions(frozenset()).visit(node.body)
        _placed([ast.Expr(node.body)], node)
        return
    inner = [x for x in own_nodes(getattr(node, "body", ())) if isinstance(x, SCOPES) and not isinstance(x, ast.Lambda)]
    if isinstance(node, ast.FunctionDef) and obstacle_in(node) is None:
        node.body = hoisted(node.body)
        node.body = _FunctionRewriter(node).body()
    for definition in inner:
        _rewrite(definition)


def key_of(node: Any) -> tuple[str, int]:
    """Return the name and the first line that a definition's code has."""
    return getattr(node, "name", "<lambda>"), [*getattr(node, "decorator_list", ()), node][0].lineno


def _linked(code: CodeType, outer: CodeType | None = None) -> CodeType:
    """Return the code with the hooks in their place. A thunk takes the name of the function that it is part of."""
    if outer and THUNK in code.co_varnames:
        code = code.replace(co_name=outer.co_name, co_qualname=outer.co_qualname)
    constants = [_linked(x, code) if type(x) is CodeType else x for x in code.co_consts]
    return code.replace(co_consts=tuple(hooks if type(x) is str and x == HOOKS else x for x in constants))


def rewritten(code: CodeType) -> CodeType:
    """Return the rewritten form of a function's code, or the code itself if it has none."""
    has_control = any(not _OPCODES.isdisjoint(each.co_code[::2]) for each in nested_code(code))
    return _rewritten(code, code.co_filename) if has_control else code


@lru_cache(maxsize=1024)
def _rewritten(code: CodeType, _: str) -> CodeType:
    """Return `rewritten(code)`. The file's name is part of the key, since equal code may come from two."""
    if (found := definition_of(code)) is None:
        return code
    (file, statement), key = found, (code.co_name, code.co_firstlineno)
    nodes = [node for node in ast.walk(statement) if isinstance(node, SCOPES) and key_of(node) == key]
    if len(nodes) != 1:
        return code
    try:
        _rewrite(nodes[0])
    except RecursionError:
        return code
    for new in file.compiled([statement], code):
        if (new.co_name, new.co_firstlineno) == key and THUNK not in new.co_varnames:
            return _linked(new) if new.co_freevars == code.co_freevars else code
    return code
