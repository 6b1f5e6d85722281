"""Compiles some of a function's statements as a function of their own, which shares its variables through cells."""

from __future__ import annotations

import ast
import dis
import enum
import pickle
import re
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, TypeVar

from tracejit.frontend.rolling import source
from tracejit.frontend.rolling.liveness import LOOPS, SCOPES, Variables, assigned, declared, own_nodes, used
from tracejit.frontend.rolling.rewriting import INSPECTING, key_of

Tree = TypeVar("Tree")

_DEFERRED = (*SCOPES, ast.GeneratorExp, getattr(ast, "TypeAlias", ast.Lambda))  # these read variables later
_MOST_NESTING = 150  # of a syntax tree. Copying and rewriting one take several frames for each level
_TOO_DEEP = "one of its statements is nested too deeply"


class Jump(enum.IntEnum):
    """How outlined statements have ended. They return this, then the function's result, then their outputs."""

    NONE, BREAK, CONTINUE, RETURN = range(4)


def copied(tree: Tree) -> Tree:
    return pickle.loads(pickle.dumps(tree))


def parsed(text: str, like: ast.AST) -> list[Any]:
    """Return generated statements at the line of `like`. A name such as `jump_` becomes `<jump>`, which no user has."""
    statements = ast.parse(text).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id.endswith("_"):
            node.id = f"<{node.id[:-1]}>"
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = like.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0
    return statements


def span_of(node: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def contains(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> bool:
    first, last = span_of(node)
    return first <= start and end <= last


def _returning(jump: Jump, result: ast.expr | None, outputs: Sequence[str], like: ast.AST) -> ast.stmt:
    [statement] = parsed(f"return {jump.value}, None", like)
    statement.value.elts[1:] = [result or ast.Constant(None), *[ast.Name(name, ast.Load()) for name in outputs]]
    return statement


class _Jumps(ast.NodeTransformer):
    """Turns each jump that leaves some statements into a `return` that tells their caller to make it."""

    def __init__(self, outputs: Sequence[str]) -> None:
        self._outputs, self._depth = outputs, 0

    def block(self, statements: Iterable[ast.stmt]) -> list[ast.stmt]:
        return [*map(self.visit, statements)]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Return):
            return _returning(Jump.RETURN, node.value, (), node)
        if isinstance(node, ast.Break | ast.Continue) and not self._depth:
            return _returning(Jump[type(node).__name__.upper()], None, self._outputs, node)
        if not isinstance(node, LOOPS):
            return node if isinstance(node, (ast.expr, *SCOPES)) else self.generic_visit(node)
        self._depth += 1
        node.body = self.block(node.body)
        self._depth -= 1
        node.orelse = self.block(node.orelse)
        return node


def _captured(comprehension: Any) -> Variables:
    """Return those of a comprehension's variables that a closure in it reads."""
    closures = [node for node in ast.walk(comprehension) if isinstance(node, _DEFERRED)]
    return assigned([each.target for each in comprehension.generators]) & used(closures)


def _over_generator(node: Any) -> ast.expr:
    """Return a comprehension whose variables have a scope of their own.

    From Python 3.12 on, one that a closure reads would otherwise overwrite a free variable of the same name.
    """
    is_dict = isinstance(node, ast.DictComp)
    text = {ast.ListComp: "[x_ for x_ in x_]", ast.SetComp: "{x_ for x_ in x_}"}.get(type(node))
    outer = parsed(text or "{k_: x_ for k_, x_ in x_}", node)[0].value
    item = ast.Tuple([node.key, node.value], ast.Load()) if is_dict else node.elt
    outer.generators[0].iter = ast.GeneratorExp(item, node.generators)
    return ast.fix_missing_locations(ast.copy_location(outer, node))


class _Movable(ast.NodeTransformer):
    """Rewrites what depends on the function that a statement stands in."""

    def __init__(self, first_parameter: str | None, variables: Variables) -> None:
        self._self, self._variables = first_parameter, variables

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(target=ast.Name(), value=None):
                return ast.copy_location(ast.Pass(), node)
            case ast.AnnAssign(value=ast.expr() as value):
                node = ast.copy_location(ast.Assign([node.target], value), node)
            case ast.Call(func=ast.Name(id="super"), args=[]) if self._self:
                node.args = [ast.copy_location(ast.Name(name, ast.Load()), node) for name in ("__class__", self._self)]
            case ast.ListComp() | ast.SetComp() | ast.DictComp() if _captured(node) & self._variables:
                node = _over_generator(node)
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


def _defines(node: Any, code: CodeType) -> bool:
    """Return whether a definition with the code's name and line can be its own. Lambdas may share both."""
    for instruction in dis.get_instructions(code) if isinstance(node, ast.Lambda) else ():
        line, end_line, column, end_column = (n or 0 for n in instruction.positions or ())
        span = (line, column), (end_line, end_column)
        is_inner = instruction.opname == "MAKE_FUNCTION" and span == span_of(node)
        if is_inner or (end_column and not contains(node, *span)):
            return False
    return True


def _definition(statement: ast.stmt, code: CodeType) -> tuple[Any, str | None] | None:
    """Return the node that defines the code, and the name of the innermost class around it."""
    found, pending = [], [(statement, None)]  # type: list[Any], list[tuple[ast.AST, str | None]]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, SCOPES) and key_of(node) == (code.co_name, code.co_firstlineno) and _defines(node, code):
            found.append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found[-1] if found and all(contains(node, *span_of(found[-1][0])) for node, _ in found) else None


def _nesting(node: ast.AST) -> int:
    depth, level = 0, [node]
    while level := [child for parent in level for child in ast.iter_child_nodes(parent)]:
        depth += 1
    return depth


def _seeing_locals(body: Sequence[ast.stmt]) -> Variables:
    """Return the names in some code that could tell a local variable from one in a cell. `vars(x)` could not."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    callees = {x.func for x in nodes if isinstance(x, ast.Call) and x.args}
    names = [x for x in nodes if isinstance(x, ast.Name) and not (x.id in ("vars", "dir") and x in callees)]
    return frozenset(name.id for name in names) & (INSPECTING | {"UnboundLocalError"})


class Unsplittable(Exception):
    """Raised for a function whose statements cannot be run apart. Its message says why, in a clause."""


class FunctionSyntax:
    """A function's statements and variables."""

    def __init__(self, code: CodeType) -> None:
        try:
            found = source.definition_of(code)
        except RecursionError:
            raise Unsplittable(_TOO_DEEP) from None
        if found is None or (definition := _definition(found[1], code)) is None:
            raise Unsplittable("its source is missing or has changed")
        if _nesting(definition[0]) > _MOST_NESTING:
            raise Unsplittable(_TOO_DEEP)
        (node, self._class), self._file, self.code = definition, found[0], code
        body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
        body = body[1:] if len(body) > 1 and not isinstance(node, ast.Lambda) and ast.get_docstring(node) else body
        own, self._place = [*own_nodes(body)], ast.Pass(lineno=code.co_firstlineno)
        if isinstance(node, ast.AsyncFunctionDef) or any(isinstance(x, ast.Yield | ast.YieldFrom) for x in own):
            raise Unsplittable("it is a generator or a coroutine")
        self._arguments = arguments = node.args
        every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
        self._parameters = [each for each in every if each]
        self._globals = declared(own, ast.Global)
        self.variables = assigned(body).union([each.arg for each in self._parameters], code.co_freevars) - self._globals
        private = {name for name in self.variables if name.startswith("__") and not name.endswith("__")}
        if obstacles := private | _seeing_locals(body) - self.variables:
            raise Unsplittable(f"it uses `{min(obstacles)}`")
        has_self = "__class__" in code.co_freevars and code.co_argcount
        self.body = [*map(_Movable(self._parameters[0].arg if has_self else None, self.variables).visit, body)]
        self.always_live = self.variables & self._read_unseen(own)
        nodes = [node for statement in self.body for node in ast.walk(statement)]
        named = [node.target.id for node in nodes if isinstance(node, ast.NamedExpr)]
        self.assigned_by_expressions = declared(nodes, ast.Nonlocal).union(code.co_freevars, named)
        self._originals = {span_of(x): x for x in reversed(nodes) if isinstance(x, ast.expr | ast.stmt)}

    def _read_unseen(self, own: Sequence[ast.AST]) -> Variables:
        """Return the names that may be read where no statement says so.

        Closures read some. Others are found in the caller's frame by libraries, as in `frame.query("x > @limit")`, so a
        variable counts if a string names it or if nothing else reads it.
        """
        inner = [node for node in own if isinstance(node, _DEFERRED)]
        comments = {node.value for node in own if isinstance(node, ast.Expr)}
        texts = [x.value for x in own if isinstance(x, ast.Constant) and type(x.value) is str and x not in comments]
        unread = [name for name in self.variables - used(self.body) if not name.startswith("_")]
        return self.mentioned(inner).union(self.code.co_freevars, re.findall(r"\w+", " ".join(map(str, texts))), unread)

    @staticmethod
    def mentioned(roots: Sequence[ast.AST]) -> Variables:
        """Return the names that some code, or a function in it, reads or shares with an outer function."""
        return used(roots) | declared((node for root in roots for node in ast.walk(root)), ast.Nonlocal)

    def text_of(self, node: ast.AST) -> str:
        """Return the first line of a node as the user wrote it, before any temporaries. A call is its function."""
        found = self._originals.get(span_of(node), node)
        while isinstance(found, ast.Return | ast.Expr) and found.value:
            found = found.value
        return ast.unparse(found.func if isinstance(found, ast.Call) else found).partition("\n")[0]

    def binder(self) -> CodeType:
        """Return code with the function's parameters, less their defaults, that returns a dict of their values."""
        arguments, names = copied(self._arguments), [each.arg for each in self._parameters]
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for node in ast.walk(arguments):
            if isinstance(node, ast.arg):
                node.annotation = None
        values = ast.Dict([*map(ast.Constant, names)], [ast.Name(name, ast.Load()) for name in names])
        return self._compiled([ast.Return(values)], (), arguments)

    def outlined(
        self,
        statements: Sequence[ast.stmt],
        shared: Iterable[str],
        parameters: Sequence[str] = (),
        outputs: Sequence[str] | None = None,
    ) -> CodeType:
        """Return the code of some statements, whose free variables are those that are `shared`. See `Jump`."""
        body = _Jumps(outputs or ()).block(copied(statements))
        body += [] if outputs is None else [_returning(Jump.NONE, None, outputs, self._place)]
        arguments = ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])
        return self._compiled(body, sorted(shared), arguments)

    def _compiled(self, body: list[ast.stmt], shared: Sequence[str], arguments: ast.arguments) -> CodeType:
        code, place = self.code, self._place
        [scope], [outer], [inner] = (
            parsed(text, place) for text in ("class C: pass", "def f(): pass", "def f(): pass")
        )
        declarations = [ast.Nonlocal([*shared]), ast.Global(sorted(self._globals))]  # type: list[Any]
        inner.name, inner.args, inner.body = code.co_name, arguments, [*(x for x in declarations if x.names), *body]
        outer.name, outer.args.args = "<outlined>", [*map(ast.arg, shared)]
        outer.body = [inner] if code.co_name in shared else [ast.Global([code.co_name]), inner]
        scope.name, scope.body = self._class, [outer]  # which mangles private attributes as the function's class did
        statement = ast.fix_missing_locations(scope if self._class else outer)
        [made] = [each for each in self._file.compiled([statement], code) if each.co_name == outer.name]
        [made] = [each for each in made.co_consts if type(each) is CodeType]
        made = _renamed(made, made.co_qualname, code.co_qualname)
        source.register(made, statement)
        return made


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    constants = tuple(_renamed(x, old, new) if type(x) is CodeType else x for x in code.co_consts)
    return code.replace(co_consts=constants, co_qualname=code.co_qualname.replace(old, new, 1))
