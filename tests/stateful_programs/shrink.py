"""Shortens a program that differs from plain Python, by deleting statements for as long as it still does."""

import ast

from tests.stateful_programs.compare import COMPILED, compare


def _lists(node):
    """Each list of statements or of returned items in a tree, the outer ones first."""
    for child in ast.walk(node):
        for field in "body", "orelse", "finalbody":
            if isinstance(items := getattr(child, field, None), list):
                yield items
        if isinstance(child, ast.Return) and isinstance(child.value, ast.List):
            yield child.value.elts


def _is_same_fault(found, original):
    """Deleting code can make a new fault, which shows as a new error or refusal."""
    if not found.difference or not found.errors <= original.errors or (found.refusal and not original.refusal):
        return False
    return found.difference.partition("Python raises")[2] == original.difference.partition("Python raises")[2]


def shrink(source, compiled_names=COMPILED):
    """The shorter program, and how it differs."""
    tree, outcome = ast.parse(source), compare(source, compiled_names)

    def still_differs():
        nonlocal source, outcome
        try:
            found = compare(text := ast.unparse(tree) + "\n", compiled_names)
        except SyntaxError:
            return False
        if differs := _is_same_fault(found, outcome):
            source, outcome = text, found
        return differs

    before = None
    while before != source:
        before = source
        for items in _lists(tree):
            for position in reversed(range(len(items))):
                item = items[position]
                is_block = isinstance(item, ast.If | ast.For | ast.With | ast.Try)
                for replacement in [[], item.body] if is_block else [[]]:
                    items[position : position + 1] = replacement
                    if still_differs():
                        break
                    items[position : position + len(replacement)] = [item]
    return source, outcome
