"""Which of a function's variables a statement assigns, and which may still be read after it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Variables = frozenset[str]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
LOOPS = (ast.For, ast.While)
TRIES = (ast.Try, ast.TryStar)
_NONE: Variables = frozenset()


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes that belong to the same function as `roots`, without the variables of comprehensions."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def assigned(roots: Iterable[ast.AST]) -> Variables:
    """Return the names that some code binds or deletes."""
    names: list[str | None] = []
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.append(node.rest)
        elif type(name := getattr(node, "name", None)) is str:  # of a definition, a handler or a pattern
            names.append(name)
    return frozenset(filter(None, names))


def used(roots: Iterable[ast.AST | None]) -> Variables:
    """Return the names that some code, or a function in it, may need to be bound."""
    nodes = [node for root in roots if root for node in ast.walk(root)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)]
    read = [node for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)]
    return frozenset(name.id for name in (*read, *updated))


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> Variables:
    """Return the names in the declarations of one kind among these nodes."""
    return frozenset(name for node in nodes if isinstance(node, kind) for name in node.names)


def jumps(roots: Iterable[ast.AST]) -> set[type]:
    """Return the kinds of `break`, `continue` and `return` that leave some statements."""
    found: set[type] = set()
    for node in roots:
        if isinstance(node, ast.Break | ast.Continue | ast.Return):
            found.add(type(node))
        elif isinstance(node, LOOPS):
            found |= (jumps(node.body) & {ast.Return}) | jumps(node.orelse)
        elif not isinstance(node, (ast.expr, *SCOPES)):
            found |= jumps(ast.iter_child_nodes(node))
    return found


def _overwritten(targets: Iterable[ast.expr]) -> Variables:
    """Return the names that an assignment to `targets` is sure to bind."""
    names: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _overwritten(target.elts)
    return frozenset(names)


class Exits(NamedTuple):
    """The variables that are live wherever control may jump to."""

    raising: Variables = _NONE
    breaking: Variables = _NONE
    continuing: Variables = _NONE


_NO_EXITS = Exits()


class LiveVariables:
    """The live variables of one function's body.

    A jump becomes a flag, so its path goes on to the end of the blocks that it leaves. What is live at its target
    therefore counts as live there.
    """

    def __init__(self, body: Sequence[ast.stmt], live: Variables = _NONE, exits: Exits = _NO_EXITS) -> None:
        """Analyse a body. If it is only a part of a function, `live` and `exits` tell what is read after it."""
        self.around: dict[ast.stmt, tuple[Variables, Exits]] = {}  # the same for each block, by its statements
        self.after: dict[ast.stmt, Variables] = {}  # for a loop, after each iteration
        self.at_end: dict[ast.stmt, Variables] = {}  # of the block that the statement is in, by any path
        self.at_entry = self._block(body, live, exits)

    def _block(self, statements: Sequence[ast.stmt], live: Variables, exits: Exits) -> Variables:
        at_end = live.union(*exits)
        self.around |= dict.fromkeys(statements, (live, exits))
        for statement in reversed(statements):
            self.at_end[statement] = at_end
            self.after[statement] = live.union(*exits) if jumps([statement]) else live | exits.raising
            live = self._before(statement, live | exits.raising, exits) | exits.raising
        return live

    def _before(self, node: ast.stmt, live: Variables, exits: Exits) -> Variables:
        match node:
            case ast.Break():
                return exits.breaking
            case ast.Continue():
                return exits.continuing
            case ast.Return():
                return used([node])
            case ast.Assign():
                return (live - _overwritten(node.targets)) | used([node])
            case ast.AnnAssign(value=ast.expr()):
                return (live - _overwritten([node.target])) | used([node])
            case ast.If():
                return used([node.test]) | self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
            case ast.For() | ast.While():
                return self._loop(node, live, exits)
            case ast.With():  # which may swallow an exception
                return used(node.items) | self._block(node.body, live, exits._replace(raising=live))
            case ast.Try() | ast.TryStar():
                rest = used([*node.handlers, *node.finalbody])
                exits = exits._replace(raising=live.union(rest, *exits))
                for block in (node.finalbody, *[handler.body for handler in node.handlers]):
                    self._block(block, live, exits)
                return self._block(node.body, self._block(node.orelse, live, exits), exits)
            case ast.Match():
                cases = [self._block(case.body, live, exits) | used([case.pattern, case.guard]) for case in node.cases]
                return live.union(used([node.subject]), *cases)
        return live | used([node])

    def _loop(self, node: ast.For | ast.While, live: Variables, exits: Exits) -> Variables:
        is_for = isinstance(node, ast.For)
        header = node.target if isinstance(node, ast.For) else node.test
        head = self._block(node.orelse, live, exits) | used([header])
        for _ in range(2):  # the second time with what the next iteration reads
            inside = self._block(node.body, head, exits._replace(breaking=live, continuing=head))
            head |= inside - _overwritten([header] * is_for)
        self.after[node] |= head
        return head | used([node.iter] if isinstance(node, ast.For) else [])
