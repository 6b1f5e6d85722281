"""The division of a function into pieces and steps, which grows finer with each refusal.

A *piece* is a run of statements that is compiled as one function. A *step* is a statement that Python runs. A function
starts as one piece. A piece that is refused gives way to a step with a piece on either side, and the blocks of a
compound step are pieces in turn. A *driver* is the code of the steps, with a call in the place of each piece.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from tracejit.errors import Source, SourceSpan, is_library
from tracejit.frontend.rolling.liveness import (
    LOOPS,
    SCOPES,
    Exits,
    LiveVariables,
    Variables,
    assigned,
    jumps,
    own_nodes,
    used,
)
from tracejit.frontend.splitting.isolation import Isolator, computes
from tracejit.frontend.splitting.outlining import FunctionSyntax, Jump, copied, parsed, span_of

# A driver's parameters. The first runs its pieces, and the second holds the cells of its variables.
_DRIVER_PARAMETERS = ("<split>", "<cells>")
# Each division copies and traces the rest of its piece again. Without these limits, a function with many breaks would
# take quadratic time over its first call, and its drivers would nest until the stack ran out.
_MOST_REPEATS = 48  # a piece's statements times its depth, above which they are halved beforehand
_MOST_DEPTH = 32  # beyond which there are only steps
_TOO_MANY_BREAKS = "it lies among too many other steps."
_CATCHES_WARNINGS = "it lies at a handler of NumPy's warnings, which compiled code does not give."
_JUMPS = {
    ast.Break: f"if jump_[0] == {Jump.BREAK.value}: break",
    ast.Continue: f"if jump_[0] == {Jump.CONTINUE.value}: continue",
    ast.Return: f"if jump_[0] == {Jump.RETURN.value}: return jump_[1]",
}


class PythonStep(NamedTuple):
    """A statement that Python runs, and why."""

    source: Source  # its `operation` is the text of the expression that is the cause
    reason: str


@dataclass(eq=False)
class Piece:
    """Some statements, and the variables that may be read after them."""

    statements: list[ast.stmt]
    live: Variables
    exits: Exits
    is_repeated: bool  # Python runs a loop around it
    depth: int = 0  # the number of divisions that have led to it
    replacement: list[ast.stmt] | None = None  # once it has been divided


class OutlinedPiece(NamedTuple):
    """A piece as a function without parameters. See `Jump` for its result."""

    code: CodeType
    outputs: tuple[str, ...]  # the variables that it returns. It assigns the other live ones through their cells
    dead: tuple[str, ...]  # those that it assigns and that nothing reads afterwards, so they are never computed


def _catches_warnings(roots: Sequence[ast.AST]) -> bool:
    caught = used([node.type for node in own_nodes(roots) if isinstance(node, ast.ExceptHandler)])
    return bool(caught & {"RuntimeWarning", "Warning"})


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Yield the blocks of a compound statement. A handler has to stay where it is, since it sees the exception."""
    if not (isinstance(statement, SCOPES) or _catches_warnings(getattr(statement, "handlers", []))):
        for owner in (statement, *getattr(statement, "cases", ())):
            yield from filter(None, (getattr(owner, field, None) for field in ("body", "orelse")))


class Division:
    """The pieces and steps of one function.

    Syntax trees refer to them by number: a `pass` may have the attribute `piece`, and any statement `step`. Threads
    need no lock, since numbers are never reused and a piece is replaced by one assignment.
    """

    def __init__(self, syntax: FunctionSyntax, globals_: dict[str, Any]) -> None:
        self._globals = globals_
        self.syntax, self.pieces, self.steps = syntax, dict[int, Piece](), dict[int, PythonStep]()
        self._numbers, self._enters_calls = itertools.count(), False
        self._isolator = Isolator(self._is_private, self._is_fixed, self._temporary)
        self.whole = self._numbered(Piece(syntax.body, frozenset(), Exits(), False))

    def _is_private(self, name: str) -> bool:
        return name in self.syntax.variables and name not in self.syntax.assigned_by_expressions

    def _is_fixed(self, callee: ast.expr) -> bool:
        """Return whether a callee is a builtin or a module's member, which tracing has to meet under its own name."""
        root = callee
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name) or root.id in self.syntax.variables:
            return False
        found = self._globals.get(root.id)
        return root is callee if found is None else isinstance(found, ModuleType) and is_library(found.__name__)

    def _temporary(self) -> str:
        return f"<value {next(self._numbers)}>"

    def _variables_in(self, statements: Sequence[ast.stmt]) -> Variables:
        names = self.syntax.mentioned(statements) | assigned(statements)
        return frozenset(name for name in names if name in self.syntax.variables or name.startswith("<value"))

    def _numbered(self, piece: Piece) -> int:
        self.pieces[number := next(self._numbers)] = piece
        return number

    def _slot(self, piece: Piece) -> list[ast.stmt]:
        """Return what stands for a new piece in a driver."""
        if not any(map(computes, piece.statements)):
            return piece.statements
        if piece.depth > _MOST_DEPTH:
            return self._as_steps(piece, _TOO_MANY_BREAKS)
        if _catches_warnings(piece.statements):
            return self._as_steps(piece, _CATCHES_WARNINGS)
        slot: Any = ast.copy_location(ast.Pass(), piece.statements[0])
        slot.piece = self._numbered(piece)
        return [slot]

    def _as_steps(self, piece: Piece, reason: str) -> list[ast.stmt]:
        return [self._noted(x, x, reason) if computes(x) else x for x in copied(piece.statements)]

    def _replace(self, piece: Piece, parts: Sequence[list[ast.stmt] | ast.stmt]) -> None:
        """Replace a piece by parts, of which each is the statements of a new piece, or a step."""
        live, depth, replacement = piece.live, piece.depth + 1, list[ast.stmt]()
        for part in filter(None, reversed(parts)):
            statements = part if isinstance(part, list) else [part]
            liveness = LiveVariables(statements, live, piece.exits)
            replacement[:0] = _releasing(liveness.at_entry - live, statements[-1])
            if isinstance(part, list):
                replacement[:0] = self._slot(Piece(part, live, piece.exits, piece.is_repeated, depth))
            else:
                for block in _blocks(part):
                    is_repeated = piece.is_repeated or isinstance(part, LOOPS)
                    block[:] = self._slot(Piece([*block], *liveness.around[block[0]], is_repeated, depth))
                replacement.insert(0, part)
            live = liveness.at_entry
        piece.replacement = replacement

    def _noted(self, statement: Any, cause: ast.AST, reason: str) -> ast.stmt:
        code, statement.step = self.syntax.code, next(self._numbers)
        source = Source(code.co_filename, span_of(cause)[0][0], code.co_name, self.syntax.text_of(cause))
        self.steps[statement.step] = PythonStep(source, reason)
        return statement

    def break_at(self, piece: Piece, spans: Sequence[SourceSpan], reason: str, entered: int) -> None:
        """Make a step of what was refused. The first `entered` spans call the user's functions, which are split too."""
        file, statements = self.syntax.code.co_filename, piece.statements
        found = [(n, x) for x in spans for n, each in enumerate(statements) if x.file == file and _lies_in(x, each)]
        if not found:
            return self.halve(piece, reason)
        position, span = next((each for each in found if each[1].end[1]), found[0])
        before, step, after, expression = self._isolator.isolate(statements[position], span)
        self._noted(step, expression or statements[position], reason)
        for call in _calls_at([x for x in spans[:entered] if x.file == file], expression or step):
            self._enters_calls = True
            [entering] = parsed("split_.splitter.entering(callee)", call)
            entering.value.args, call.func = [call.func], entering.value
        rest = [*after, *statements[position + 1 :]]
        middle = len(rest) // 2 if len(rest) * piece.depth > _MOST_REPEATS else 0
        self._replace(piece, [[*statements[:position], *before], step, rest[:middle], rest[middle:]])

    def halve(self, piece: Piece, reason: str) -> None:
        """Divide a piece when it is not known which of its statements is at fault."""
        statements = piece.statements
        if len(statements) == 1:
            return self._replace(piece, [self._noted(copied(statements[0]), statements[0], reason)])
        kept = piece.live.union(*piece.exits, self.syntax.always_live)
        suspects = [n for n, x in enumerate(statements) if not computes(x) and assigned([x]) & kept]  # such as a `def`
        middle = suspects[0] if suspects else len(statements) // 2
        self._replace(piece, [statements[:middle], statements[middle : middle + 1], statements[middle + 1 :]])

    def leave_to_python(self, piece: Piece, reason: str) -> None:
        """Make steps of a piece's statements. Their blocks, which may not have run yet, become pieces."""
        if len(piece.statements) > 1 and any(isinstance(x, LOOPS) for x in piece.statements):
            return self._replace(piece, [[x] for x in piece.statements])
        self._replace(piece, self._as_steps(piece, reason))

    def outline(self, piece: Piece) -> OutlinedPiece:
        """Return a piece as a function."""
        statements, always = piece.statements, self.syntax.always_live | piece.exits.raising
        names, written = self._variables_in(statements), assigned(statements)
        shared = names & (always | LiveVariables(statements, piece.live, piece.exits).at_entry | (names - written))
        kept = piece.live.union(always, *piece.exits[1:] * bool(jumps(statements) - {ast.Return}))
        outputs, dead = sorted((names & written & kept) - shared), sorted(names & written - kept)

        def cleared(variables: Sequence[str]) -> list[ast.stmt]:
            return [ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)) for name in variables]

        first = cleared(outputs) if jumps(statements) - {ast.Return} else []
        last = cleared([name for name in dead if name in shared])
        code = self.syntax.outlined([*first, *statements, *last], shared, outputs=outputs)
        return OutlinedPiece(code, tuple(outputs), tuple(dead))

    def driver(self, piece: Piece, is_timed: bool) -> CodeType:
        """Return the driver of a piece that has been replaced."""
        statements = _Expander(self.pieces, is_timed).block(piece.replacement or [])
        return self.syntax.outlined(
            statements, self.syntax.variables | self._variables_in(statements), _DRIVER_PARAMETERS
        )

    def has_only_steps(self) -> bool:
        """Return whether the function's driver would do just what the function does."""
        return not self._enters_calls and all(piece.replacement is not None for piece in [*self.pieces.values()])


def _releasing(dead: Variables, like: ast.stmt) -> list[ast.stmt]:
    """Return the statements that let go of the dead temporaries, as the expression that they came from would have."""
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(dead) if name.startswith("<value")]
    return [ast.copy_location(ast.Assign(targets, ast.Constant(None)), like)] * bool(targets)


def _calls_at(spans: Sequence[SourceSpan], step: ast.AST) -> set[ast.Call]:
    """Return the calls in a step that these spans end with. A compound step leaves those to its blocks."""
    calls = [] if hasattr(step, "body") else [x for x in own_nodes([step]) if isinstance(x, ast.Call)]
    return {call for call in calls for span in spans if span_of(call)[1] == span.end}


def _lies_in(span: SourceSpan, statement: ast.stmt) -> bool:
    """Return whether a statement holds a span. One without columns, such as generated code has, counts by its line."""
    start, end = span_of(statement)
    if not span.end[1]:
        return start[0] <= span.start[0] <= end[0]
    return start <= span.start and span.end <= end


class _Expander(ast.NodeTransformer):
    """Puts in the place of each piece its replacement, or else a call of it."""

    def __init__(self, pieces: dict[int, Piece], is_timed: bool) -> None:
        self._pieces, self._is_timed = pieces, is_timed

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.visit(ast.Module(copied(statements), [])).body

    def visit(self, node: Any) -> Any:
        if hasattr(node, "piece"):
            return self._piece(node)
        node = node if isinstance(node, (ast.expr, *SCOPES)) else self.generic_visit(node)
        if self._is_timed and hasattr(node, "step"):
            [timed] = parsed(f"with split_.timing({node.step}): pass", node)
            timed.body = [node]
            return timed
        return node

    def _piece(self, slot: Any) -> list[ast.stmt]:
        piece = self._pieces[slot.piece]
        if piece.replacement is not None:
            return self.block(piece.replacement)
        call, kinds = f"split_.runners[{slot.piece}].run(cells_)", jumps(piece.statements)
        tests = "".join(f"\n {text}" for kind, text in _JUMPS.items() if kind in kinds)
        return parsed(f"if jump_ := {call}:{tests}" if tests else call, slot)
