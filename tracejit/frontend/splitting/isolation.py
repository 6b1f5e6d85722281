"""Takes an opaque expression out of its statement, so that what is computed before and after it can be compiled.

    y = np.exp(spline(x * x)) + 1        a = x * x              # before
                                         b = spline(a)          # the step
                                         y = np.exp(b) + 1      # after

Python's order of evaluation is kept: whatever came before the expression is computed first, into a temporary.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tracejit.errors import SourceSpan
from tracejit.frontend.splitting.outlining import contains, copied

# These evaluate each of their operands once, in order.
_EAGER = (ast.Attribute, ast.BinOp, ast.Call, ast.List, ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp)
_COMPUTING = (ast.AugAssign, ast.BinOp, ast.Call, ast.Compare, ast.For, ast.Subscript, ast.UnaryOp, ast.While)
# A piece cannot hand over a closure or a generator, and unpacking has to stay where it is.
_IMMOVABLE = (ast.GeneratorExp, ast.Lambda, ast.Starred)


class Isolated(NamedTuple):
    """What a statement has become."""

    before: list[ast.stmt]
    step: ast.stmt
    after: list[ast.stmt]
    expression: ast.expr | None  # the opaque part of the step, unless that is all of it


def computes(node: ast.AST) -> bool:
    """Return whether running some code may do more than move references about."""
    if isinstance(node, ast.Lambda | ast.FunctionDef | ast.ClassDef):
        return False
    if isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant):
        return False
    return isinstance(node, _COMPUTING) or any(map(computes, ast.iter_child_nodes(node)))


def _operands(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the operands of an eager expression in order, and none of any other. A method counts as its object."""
    if isinstance(node, ast.Call):
        yield node.func.value if isinstance(node.func, ast.Attribute) else node.func
        yield from node.args
        for keyword in node.keywords:
            yield keyword.value if keyword.arg else ast.copy_location(ast.Starred(keyword.value, ast.Load()), keyword)
    elif isinstance(node, ast.Dict) and all(node.keys):
        yield from (part for pair in zip(node.keys, node.values) for part in pair if part)
    elif isinstance(node, _EAGER) or (isinstance(node, ast.Compare) and len(node.ops) == 1):
        yield from (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))


def _only_takes_from(parent: ast.expr, child: ast.expr) -> bool:
    """Return whether `parent` is a part or a method's result of `child`, which is most likely opaque if that is."""
    if not isinstance(parent, ast.Attribute | ast.Subscript | ast.Call):
        return False
    first, *others = _operands(parent)
    return first is child and not any(map(computes, others))


def _is_movable(node: ast.AST) -> bool:
    return not any(isinstance(part, _IMMOVABLE) for part in ast.walk(node))


class _Replacing(ast.NodeTransformer):
    def __init__(self, names: dict[ast.AST, str]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        if node in self._names:
            self.generic_visit(node)  # a method's object has a temporary too
            return ast.copy_location(ast.Name(self._names[node], ast.Load()), node)
        return self.generic_visit(node)


class Isolator:
    """Isolates expressions in one function.

    `is_private` says of a name whether it is a variable that no expression can assign. `fresh` names a temporary.
    `is_fixed` says of a callee whether it is sure to be the same after a step.
    """

    def __init__(
        self, is_private: Callable[[str], bool], is_fixed: Callable[[ast.expr], bool], fresh: Callable[[], str]
    ) -> None:
        self._is_private, self._is_fixed, self._fresh = is_private, is_fixed, fresh

    def isolate(self, statement: ast.stmt, span: SourceSpan | None) -> Isolated:
        """Isolate the expression at `span`. If there is none, the statement itself is the step, less its operand."""
        statement = copied(statement)
        if (root := self._root(statement)) is None:
            return Isolated([], statement, [], None)
        path = self._path(root, span) if span else []
        if not path:
            is_handed_over = computes(root) and _is_movable(root) and not isinstance(statement, ast.For)
            return Isolated(self._hoist([root] * is_handed_over, statement), statement, [], None)
        opaque = path[-1]
        while len(path) > 1 and _only_takes_from(path[-2], path[-1]):
            path.pop()
        earlier = [x for parent, child in itertools.pairwise(path) for x in self._before(parent, child)]
        before = self._hoist([*earlier, *self._worth_hoisting(opaque)], statement)
        if len(path) == 1 and not hasattr(statement, "body"):
            return Isolated(before, statement, [], opaque)
        return Isolated(before, self._hoist(path[-1:], statement)[0], [statement], opaque)

    def _root(self, statement: ast.stmt) -> ast.expr | None:
        """Return the expression that a statement evaluates first, and once."""
        match statement:
            case ast.Assign(value=root) | ast.Expr(value=root) | ast.If(test=root) | ast.For(iter=root):
                return root
            case ast.AugAssign(target=ast.Name(id=name)) if self._is_private(name):
                return statement.value
            case ast.Return():
                return statement.value
        return None

    def _path(self, root: ast.expr, span: SourceSpan) -> list[ast.expr]:
        """Return the expressions from `root` down to the innermost around the span that can be taken out."""
        path: list[ast.expr] = []
        choices = [root]
        while node := next((each for each in choices if contains(each, span.start, span.end)), None):
            if isinstance(node, (ast.Name, ast.Constant, *_IMMOVABLE)):
                break
            if path and not all(self._is_inert(x) or _is_movable(x) for x in choices[: choices.index(node)]):
                break
            path.append(node)
            choices = [*_operands(node)]
        return path

    def _is_inert(self, node: ast.expr) -> bool:
        """Return whether it makes no difference when an operand is evaluated."""
        if isinstance(node, ast.Lambda):
            return not (node.args.defaults or any(node.args.kw_defaults))
        return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and self._is_private(node.id))

    def _before(self, parent: ast.expr, child: ast.expr | None) -> list[ast.expr]:
        """Return what has to be evaluated before the operand `child`, or before `parent` itself."""
        operands = [*_operands(parent)]
        earlier = operands[: operands.index(child)] if child else operands
        if earlier and isinstance(parent, ast.Call):
            if self._is_fixed(parent.func):
                del earlier[0]
            elif isinstance(parent.func, ast.Attribute):  # a step could put another method in its place
                earlier.insert(1, parent.func)
        return [x for x in earlier if not self._is_inert(x)]

    def _worth_hoisting(self, expression: ast.expr) -> list[ast.expr]:
        """Return an expression's operands, as far as the last that computes something and can be moved."""
        operands = self._before(expression, None)
        operands = operands[: next((n for n, x in enumerate(operands) if not _is_movable(x)), None)]
        while operands and (operands[-1] is getattr(expression, "func", None) or not computes(operands[-1])):
            operands.pop()
        return operands

    def _hoist(self, expressions: list[ast.expr], statement: ast.stmt) -> list[ast.stmt]:
        """Put a temporary in the place of each expression, and return their assignments."""
        names: dict[ast.AST, str] = {expression: self._fresh() for expression in expressions}
        _Replacing(names).visit(statement)
        return [
            ast.fix_missing_locations(ast.copy_location(ast.Assign([ast.Name(names[x], ast.Store())], x), x))
            for x in expressions
        ]
