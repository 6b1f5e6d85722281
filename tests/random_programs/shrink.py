"""Cuts a failing program down, for as long as it fails in the same way."""

import ast
import itertools

from tests.random_programs.compare import expectations, find_fault
from tests.random_programs.rounding import Undetermined

MOST_TRIALS = 200  # that reach the engine; most candidates are not programs at all, which is quick to find


def _edits(tree):
    """Each is a list or a node's fields, a key, and what to put there. The largest cuts come first."""
    making, program = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    results = program.body[-1].value.elts
    (calls,) = (node.value.elts for node in tree.body if ast.unparse(node).startswith("SIZES = "))
    for position in reversed(range(len(calls))):
        yield calls, slice(position, position + 1), []
    for end, statement in enumerate(program.body[:-1], 1):
        for target in getattr(statement, "targets", []):
            if isinstance(target, ast.Name):
                yield program.body, slice(end, None), ast.parse(f"return ({target.id},)").body
    for position in range(len(results)):
        yield results, slice(position, position + 1), []
    # These are kept or dropped whole, since an edit could make a `while` endless, or a generator unseeded.
    whole = [node for node in ast.walk(program) if isinstance(node, ast.While)]
    whole += [node for node in making.body if " = np.random." in ast.unparse(node)]
    kept = {inner for node in whole for inner in ast.walk(node)}
    nodes = [node for node in [*ast.walk(program), *ast.walk(making)] if node not in kept]
    for block in [
        getattr(node, field, []) for node in nodes if isinstance(node, ast.stmt) for field in ("body", "orelse")
    ]:
        for position, statement in reversed(list(enumerate(block))):
            yield block, slice(position, position + 1), []
            if isinstance(statement, ast.If | ast.While):
                yield block, slice(position, position + 1), statement.body
    for node in nodes:
        for field, value in ast.iter_fields(node):
            places = [(value, n) for n in range(len(value))] if isinstance(value, list) else [(vars(node), field)]
            for holder, key in places:
                yield from ((holder, key, simpler) for simpler in _simpler(holder[key], node))
    made = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    parameters = [each.arg for each in program.args.args]
    for node in ast.walk(program):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in made - {*parameters}:
            yield from ((vars(node), "id", name) for name in parameters if node not in kept)


def _simpler(node, parent):
    if isinstance(node, ast.Constant) and type(node.value) is int and ast.unparse(parent).startswith("range("):
        return [ast.Constant(value) for value in sorted({2, 13, node.value // 2}) if value < node.value]
    if isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp | ast.Call | ast.Subscript | ast.Attribute):
        operands = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        inner = [each.value for each in operands if isinstance(each, ast.Attribute)]
        return [each for each in inner + operands if not isinstance(each, ast.Slice | ast.Tuple)]
    return []


def _candidate(source, number):
    """None once there are no more."""
    tree = ast.parse(source)
    for position, (holder, key, replacement) in enumerate(_edits(tree)):
        if position == number:
            holder[key] = replacement
            return ast.unparse(tree) + "\n"
    return None


def _without_unused_arguments(source):
    tree = ast.parse(source)
    making, program = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    used = {node.id for node in ast.walk(program) if isinstance(node, ast.Name)}
    is_used = [each.arg in used for each in program.args.args]
    for items in program.args.args, making.body[-1].value.elts:
        items[:] = itertools.compress(items, is_used)
    return ast.unparse(tree) + "\n"


def shrink(source, engine, fault):
    """A shorter program, and its fault."""
    tried, trials = {source}, 0

    def take(candidate):
        nonlocal source, fault, trials
        if candidate in tried or trials == MOST_TRIALS:
            return False
        tried.add(candidate)
        try:
            _without_unused_arguments(candidate)  # which needs both functions to end as they did
            found = find_fault(expectations(candidate), engine)
        except (Undetermined, SyntaxError, AttributeError, ValueError):
            return False
        trials += 1
        if found is None or (found.kind, found.place) != (fault.kind, fault.place):
            return False
        source, fault = candidate, found
        return True

    progress = True
    while progress:
        number, progress = 0, take(_without_unused_arguments(source))
        while trials < MOST_TRIALS and (candidate := _candidate(source, number)):
            if take(candidate):
                progress = True
            else:
                number += 1
    return source, fault
