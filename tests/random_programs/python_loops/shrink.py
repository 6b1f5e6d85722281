"""Cuts a failing program down, for as long as it fails in the same way."""

import ast
import time

from tests.random_programs.python_loops.compare import expectations, find_fault

MOST_SECONDS = 40


def _edits(tree):
    """Each is a list or a node's fields, a key, and what to put there. The largest cuts come first."""
    (calls,) = (node.value.elts for node in tree.body if ast.unparse(node).startswith("SIZES = "))
    for end in range(1, len(calls)):
        yield calls, slice(end, None), []
    nodes = [node for statement in tree.body[-1].body[1:] for node in ast.walk(statement)]
    blocks = [getattr(node, field, []) for node in nodes if isinstance(node, ast.stmt) for field in ("body", "orelse")]
    for block in tree.body[-1].body, *blocks:
        for position, statement in reversed(list(enumerate(block))):
            yield block, slice(position, position + 1), []
            if isinstance(statement, ast.If | ast.While | ast.For):
                yield block, slice(position, position + 1), statement.body
    for node in nodes:
        for field, value in ast.iter_fields(node):
            places = [(value, n) for n in range(len(value))] if isinstance(value, list) else [(vars(node), field)]
            for holder, key in places:
                if isinstance(holder[key], ast.BinOp | ast.BoolOp | ast.UnaryOp | ast.Call | ast.IfExp):
                    operands = [each for each in ast.iter_child_nodes(holder[key]) if isinstance(each, ast.expr)]
                    yield from ((holder, key, each) for each in operands)


def _candidate(source, number):
    """None once there are no more."""
    tree = ast.parse(source)
    for position, (holder, key, replacement) in enumerate(_edits(tree)):
        if position == number:
            holder[key] = replacement
            return ast.unparse(tree) + "\n"
    return None


def shrink(source, engine, fault):
    """A shorter program, and its fault."""
    tried, progress, end = {source}, True, time.perf_counter() + MOST_SECONDS
    while progress:
        number, progress = 0, False
        while time.perf_counter() < end and (candidate := _candidate(source, number)):
            try:
                expected = candidate not in tried and expectations(candidate)
            except Exception:  # most candidates are not programs at all
                expected = None
            tried.add(candidate)
            found = expected and find_fault(expected, engine)
            if found and (found.kind, found.place) == (fault.kind, fault.place):
                source, fault, progress = candidate, found, True
            else:
                number += 1
    return source, fault
