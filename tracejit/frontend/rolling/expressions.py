"""Rewrites the expressions that hide a branch or an assignment, as calls of `hooks`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import Any

HOOKS = "\0the hooks"  # a constant that is replaced once the code has been compiled
THUNK = ".thunk"  # the parameter that marks a lambda as ours
_WALKED = ("range", "enumerate", "zip", "reversed")
_FOLDED = ("sum", "min", "max", "any", "all")
_FOLD, _ITEM = ".fold", ".item"
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def hook(name: str, *args: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Constant(HOOKS), name, ast.Load()), list(args), list(keywords))


def thunk(body: ast.expr, *names: str) -> ast.expr:
    parameters = ast.arguments([], [*map(ast.arg, names)], None, [ast.arg(THUNK)], [ast.Constant(None)], None, [])
    return ast.Lambda(parameters, body)


def _may_be_put_off(*nodes: ast.expr) -> bool:
    """Return whether expressions mean the same in a lambda. Text is followed only within one function's bytecode."""
    return not any(
        isinstance(x, ast.NamedExpr | ast.JoinedStr) or (isinstance(x, ast.Name) and x.id == "super")
        for node in nodes
        for x in ast.walk(node)
    )


def _folded_argument(node: ast.AST) -> ast.expr | None:
    """Return the one argument of a call such as `sum(items)`."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FOLDED:
            return None if isinstance(argument, ast.Starred) else argument
    return None


def _may_be_folded(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Return whether a comprehension means the same with a scope for each iteration, so that none has a closure."""
    nodes = [*ast.walk(node)]
    used_up = [node, *map(_folded_argument, nodes)]
    has_closure = any(isinstance(x, ast.Lambda | ast.GeneratorExp) and x not in used_up for x in nodes)
    names = [{x.id for x in ast.walk(each.target) if isinstance(x, ast.Name)} for each in node.generators]
    is_rebound = len(set().union(*names)) < sum(map(len, names))
    is_async = any(isinstance(x, ast.Await) or getattr(x, "is_async", False) for x in nodes)
    return _may_be_put_off(node) and not (has_closure or is_rebound or is_async)


def _on_fold(method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(load(_FOLD), method, ast.Load()), list(args), [])


class Expressions(ast.NodeTransformer):
    """The rewriter of one function's expressions. A variable that is `unsure` may be read before it is assigned."""

    def __init__(self, unsure: frozenset[str], only_names: bool = False) -> None:
        self._unsure, self._only_names = unsure, only_names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return hook("bound", node) if node.id in self._unsure and isinstance(node.ctx, ast.Load) else node
        if isinstance(node, ast.pattern):
            return node
        if self._only_names:
            return self.generic_visit(node)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.JoinedStr):
            return Expressions(self._unsure, only_names=True).visit(node)
        return super().visit(node)

    def condition(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _may_be_put_off(*node.values[1:]):
            return self._short_circuit(node.op, [*map(self.condition, node.values)])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.visit(node)
        return hook("truth", self.visit(node))

    def first_condition(self, node: ast.expr) -> ast.expr:
        """Rewrite the test with which a `while` loop begins."""
        return hook("entering", thunk(self.condition(node))) if _may_be_put_off(node) else self.condition(node)

    def iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` loop goes over."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _WALKED:
            keywords = [*map(self.visit, node.keywords)]
            return hook("walk", self.visit(node.func), *map(self.iterable, node.args), keywords=keywords)
        return self.visit(node)

    @staticmethod
    def _short_circuit(op: ast.boolop, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = hook("conjunction" if isinstance(op, ast.And) else "disjunction", value, thunk(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not _may_be_put_off(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node.op, [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return hook("negation", self.condition(node.operand)) if type(node.op) is ast.Not else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _may_be_put_off(node.body, node.orelse):
            return self.generic_visit(node)
        return hook("choose", self.condition(node.test), thunk(self.visit(node.body)), thunk(self.visit(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        names = [_COMPARISONS.get(type(op)) for op in node.ops]
        if len(names) > 1 and all(names) and _may_be_put_off(*node.comparators):
            operands = [thunk(self.visit(x)) for x in node.comparators]
            return hook("chain", self.visit(node.left), ast.Constant(tuple(names)), *operands)  # type: ignore[arg-type]
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn() as op], comparators=[items]):
                found = hook(
                    "is_among" if isinstance(items, ast.Tuple | ast.List) else "is_in",
                    self.visit(node.left),
                    self.visit(items),
                )
                return found if isinstance(op, ast.In) else hook("negation", found)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Store) and not node.attr.startswith("__"):
            node.value = hook("owner", node.value, ast.Constant(node.attr))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        is_computed = isinstance(node.ctx, ast.Load) and not isinstance(
            node.slice, ast.Constant | ast.Slice | ast.Tuple
        )
        if is_computed or isinstance(node.ctx, ast.Store):
            node.value = hook("container", node.value)
        return node

    def _stored(self, node: ast.expr) -> ast.expr:
        """Rewrite the value of an assignment, in which a list may be made that a loop is going to change."""
        column = ast.Constant(node.col_offset)
        match node:
            case ast.List() | ast.Call(func=ast.Name(id="list")):
                return hook("listed", column, self.visit(node))
            case ast.BinOp(left=ast.List(), op=ast.Mult()):
                return hook("repeated", column, self.visit(node.left), self.visit(node.right))
            case ast.BinOp(left=ast.List()) | ast.BinOp(right=ast.List()):
                return hook("listed", column, self.visit(node))
            case ast.Tuple():
                node.elts = [*map(self._stored, node.elts)]
            case ast.Dict():
                node.keys, node.values = (
                    [key and self.visit(key) for key in node.keys],
                    [*map(self._stored, node.values)],
                )
            case _:
                return self.visit(node)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.targets, node.value = [*map(self.visit, node.targets)], self._stored(node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        node.target, node.value = self.visit(node.target), node.value and self._stored(node.value)
        return node

    def _loops(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """Return the function that runs a comprehension's loops for a fold. See `folds.py`."""
        body = _on_fold("add", self.visit(node.elt))
        for each in reversed(node.generators):
            for test in reversed(each.ifs):
                body = _on_fold("when", self.condition(test), thunk(body))
            once = ast.comprehension(self.visit(each.target), ast.Tuple([load(_ITEM)], ast.Load()), [], 0)
            body = _on_fold("each", self.iterable(each.iter), thunk(ast.ListComp(body, [once]), _ITEM))
        return thunk(body, _FOLD)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        if not _may_be_folded(node):
            return self.generic_visit(node)
        return hook("comprehension", ast.Constant(node.col_offset), self._loops(node))

    def visit_Call(self, node: ast.Call) -> Any:
        if (argument := _folded_argument(node)) is None:
            return self.generic_visit(node)
        column, function = ast.Constant(node.col_offset), self.visit(node.func)
        if not (isinstance(argument, ast.GeneratorExp) and _may_be_folded(argument)):
            return hook("reduced", column, function, self.visit(argument))
        generator = Expressions(self._unsure, only_names=True).visit(copy.deepcopy(argument))
        return hook("folded", column, function, self._loops(argument), thunk(generator))
