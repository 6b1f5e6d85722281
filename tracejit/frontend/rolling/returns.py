"""Moves the `return` statements of a function out of its loops.

    for i in range(n):         left = False
        if is_done(u):         for i in range(n):
            return u               if is_done(u):
        u = step(u)                    left = True
                                       break
                                   u = step(u)
                               if left:
                                   return u

The loop then carries no result, which could have any type, or be a second name for an array that it writes.
"""

from __future__ import annotations

import ast
from typing import Any

from tracejit.frontend.rolling.liveness import LOOPS, jumps

LEFT = ".left"  # begins the name of each flag


def is_endless(node: ast.stmt) -> bool:
    """Return whether it is a `while True` that no `break` ends."""
    match node:
        case ast.While(test=ast.Constant(value=True), body=body):
            return ast.Break not in jumps(body)
    return False


def _at(line: int, node: Any) -> Any:
    return ast.fix_missing_locations(
        ast.copy_location(node, ast.Pass(lineno=line, col_offset=0, end_lineno=line, end_col_offset=0))
    )


def _flag(site: ast.Return, context: ast.expr_context) -> ast.expr:
    return ast.Name(f"{LEFT} {site.lineno} {site.col_offset}", context)


def _setting(site: ast.Return, value: bool) -> ast.stmt:
    return _at(site.lineno, ast.Assign([_flag(site, ast.Store())], ast.Constant(value)))


def _if_left(site: ast.Return, statement: ast.stmt) -> ast.stmt:
    return _at(site.lineno, ast.If(_flag(site, ast.Load()), [statement], []))


def hoisted(statements: list[ast.stmt], sites: list[ast.Return] | None = None) -> list[ast.stmt]:
    """Return a block with no `return` in its loops. If it is in a loop itself, its own go to `sites`.

    One in a `try` or `with` stays, since that has to see what its expression raises.
    """
    block: list[ast.stmt] = []
    for node in statements:
        if isinstance(node, ast.Return) and sites is not None:
            sites.append(node)
            block += [_setting(node, True), _at(node.lineno, ast.Break())]
        elif isinstance(node, ast.If):
            node.body, node.orelse = hoisted(node.body, sites), hoisted(node.orelse, sites)
            block.append(node)
        elif isinstance(node, LOOPS):
            block += _loop(node, sites)
        else:
            block.append(node)
    return block


def _loop(node: ast.For | ast.While, outer: list[ast.Return] | None) -> list[ast.stmt]:
    sites: list[ast.Return] = []
    has_one_way_out = is_endless(node)
    node.body, node.orelse = hoisted(node.body, sites), hoisted(node.orelse, outer)
    if outer is not None:
        outer += sites
        return [node, *[_if_left(site, _at(site.lineno, ast.Break())) for site in sites]]
    after = [_if_left(site, site) for site in sites]
    if sites and has_one_way_out and ast.Return not in jumps(node.body):
        after[-1] = sites[-1]
    return [*[_setting(site, False) for site in sites], node, *after]
