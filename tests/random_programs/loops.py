"""Python loops whose slices shift, grow and shrink, and whose constants change, and branches on values."""

import textwrap
from dataclasses import replace

import numpy as np

from tests.random_programs.scope import Affine, affine
from tests.random_programs.sizes import MOST_TRIPS
from tests.random_programs.statements import CONDITIONS, EXPRESSIONS, WRITES, choose, fill, pick


def _block(heading, statements):
    return heading + "\n" + textwrap.indent("\n".join(statements), "    ")


def _extent(scope, most, changing=True):
    options = [Affine(n) for n in (1, 2, 3, 5, 8, most - 2, most - 1, most, most)]
    for i in map(affine, scope.counters if changing else []):
        options += 2 * [i, i + 1, Affine(most) - i, Affine(most - 1) - i]
    return pick(scope.rng, [each for each in options if scope.within(each, 0, most)])


def _part(scope, name, changing=True):
    """A shape that fits in the variable."""
    extents = [extent for extent in scope.variables[name].shape if scope.rng.random() < 0.65]
    return [_extent(scope, extent, changing) for extent in extents]


def expression(scope, shape, whole, depth=2):
    """Text that broadcasts to the shape. With `whole`, it makes no fractions of whole numbers."""
    rng = scope.rng

    def inner():
        return expression(scope, shape, whole, depth - 1)

    def constant():
        return scope.constant(whole)

    kind = rng.integers(10) if depth else 0
    if kind < 2:
        return scope.operand(shape)
    if kind < 6:
        return f"({inner()} {pick(rng, '++--*')} {pick(rng, [inner, inner, constant])()})"
    if kind == 6:
        forms = ["np.maximum({}, {})", "np.where({} > 0, {}, {})", "({} > {})", "-{}"]
        forms += [] if whole else ["np.tanh({})", "({} / (1 + {} ** 2))", "np.sqrt(1 + {} ** 2)"]
        return pick(rng, forms).format(inner(), inner(), constant())
    if kind == 7 and shape and (x := scope.view(shape)):
        forms = ["np.roll({}, 1, -1)", "np.roll({}, {}, 0)", "np.cumsum({}, -1)", "np.sort({})", "np.flip({})"]
        return pick(rng, forms).format(x, pick(rng, scope.counters))
    if kind == 8 and len(shape) == 2 and (x := scope.view(shape[:1])) and (y := scope.view(shape[1:])):
        return pick(rng, [f"np.outer({x}, {y})", f"({x}[:, None] + {y})"])
    longest = max((extent for value in scope.variables.values() for extent in value.shape), default=0)
    summed = _extent(scope, longest)
    if not (x := scope.view([*shape, summed]) or scope.view([summed])):
        return scope.operand(shape)
    y = scope.view([summed]) or x
    forms = [f"{x}.sum(-1)", f"({x} @ {y})", f"np.dot({x}, {y})", f"({x} * {y}).sum(axis=-1)"]
    if scope.within(summed, 1, longest):
        forms += [f"{x}.max(-1)", f"{x}.argmin(-1)"] + [f"{x}.mean(-1)"] * (not whole)
    return pick(rng, forms)


def _bounded(scope, shape, dtype):
    """An expression that can be stored as the dtype, and that is unlikely to overflow over many iterations."""
    whole, readable = dtype.kind in "biu", scope.only(lambda value: np.can_cast(value.dtype, dtype, "same_kind"))
    forms = ["{} % 5", "{}"] if whole else ["0.25 * {}", "{}"]
    forms += ["{} % 4", "{} % 4", "np.clip({}, -3, 3)"] * (dtype.kind == "f")
    return pick(scope.rng, forms).format(expression(readable, shape, whole))


def _update(scope):
    name = scope.recent(lambda value: value.ndim)
    shape = _part(scope, name)
    if not (target := scope.view(shape, name)):
        return None
    target += "[...]" * (target == name or target.endswith(".T"))
    return f"{target} {pick(scope.rng, ['=', '=', '+=', '-='])} {_bounded(scope, shape, scope.variables[name].dtype)}"


def _on_moving_parts(scope, name, names, before, after):
    """Any form at all, on views whose place and shape change."""
    rng, shape = scope.rng, _part(scope, name)
    first, second = scope.view(shape, name), scope.view(shape)
    if not (first and second):
        return None
    x, y, sums = next(names), next(names), next(names)
    least = np.empty([min(scope.values(extent)) for extent in shape])
    inside, given = replace(scope, variables={x: least, y: least}), {"x": x, "y": y, "whole": y, "mask": f"({y} > 0)"}
    forms = WRITES if rng.random() < 0.3 else pick(rng, EXPRESSIONS)[0]
    if not (text := fill(inside, choose(scope, forms), **given)):
        return None
    if forms is not WRITES:
        before.append(f"{sums} = []")
        after.append(f"{sums} = np.array({sums})")
        text = f"{sums}.append(np.sum({text}))"
    return f"{x}, {y} = {first}, {second}\n{text}"


def _statement(scope, names, before, after):
    """One statement of a loop's body. It may add lines to run `before` and `after` the loop."""
    rng, i, name = scope.rng, scope.counters[-1], scope.recent()
    kind, value = rng.integers(20), scope.variables[name]
    if kind == 0:
        return f"{name} = {name} * 0.5 + {_bounded(scope, value.shape, value.dtype)}"
    if kind == 1:
        shape = _part(scope, name, changing=False)
        if source := scope.view(shape, name):
            scope.variables[new := next(names)] = np.empty([each.constant for each in shape], value.dtype)
            return f"{new} = " + pick(rng, [f"{source}.copy()", source, f"{source} * {scope.constant(whole=True)}"])
    if kind == 2:
        before.append(f"{(total := next(names))} = {pick(rng, ['0', '0.0'])}")
        return f"{total} += {expression(scope, [], False)}"
    if kind == 3 and (source := scope.view(shape := _part(scope, name, changing=False), name)):
        before.append(f"{(rows := next(names))} = []")
        after.append(f"{rows} = np.{pick(rng, ['array', 'stack'])}({rows})")
        return f"{rows}.append({source} + {expression(scope, shape, True, 1)})"
    if kind == 4:
        twins = [other for other, each in scope.variables.items() if each.shape == value.shape and other != name]
        if twins:
            return "{0}, {1} = {1}, {0}".format(name, pick(rng, twins))
    if kind >= 16:
        return _on_moving_parts(scope, name, names, before, after)
    if kind in (5, 6):
        return fill(scope, choose(scope, WRITES))
    if not (update := _update(scope)):
        return None
    if kind == 7:
        return _block(f"if {pick(rng, [f'{i} % 3 == 0', f'{i} == 14', f'{i} > 5', f'{i} % 2'])}:", [update])
    if kind == 8 and (condition := fill(scope, choose(scope, CONDITIONS))):
        return _block(f"if {condition}:", [pick(rng, [update, update, "break"])])
    if kind == 9 and i == "i" and len(scope.points) <= 20:
        heading = pick(rng, ["range(i)", "range(i + 1)", "range(3)", "range(14)", "range(i, 15)"])
        points = [point | {"j": j} for point in scope.points for j in eval(heading, dict(point))]
        if points and (inner := _update(replace(scope, points=points))):
            return _block(f"for j in {heading}:", [inner])
    return update


def loop(scope, names):
    """`names` yields unused names."""
    rng = scope.rng
    extents = [extent for value in scope.variables.values() for extent in value.shape if 13 <= extent <= MOST_TRIPS]
    n = pick(rng, [*extents, *extents, 2, 3, 14, MOST_TRIPS] if extents else [2, 3, 14, 25])
    form = pick(rng, ["range({})"] * 3 + ["range(1, {})", "range({} - 1, -1, -1)", "range(0, {}, 2)"])
    heading = form.format(scope.changing.get(n, n))
    inside = replace(scope, variables=dict(scope.variables), points=[{"i": i} for i in eval(form.format(n))])
    before, after = [], []
    body = [each for _ in range(pick(rng, [1, 1, 2, 2, 3])) if (each := _statement(inside, names, before, after))]
    return "\n".join([*before, _block(f"for i in {heading}:", body), *after]) if body else None


def branch(scope, names):
    rng, x, new = scope.rng, scope.recent(), next(names)
    condition, first, second = (fill(scope, choose(scope, forms)) for forms in (CONDITIONS, WRITES, WRITES))
    if None in (condition, first, second):
        return None
    options = [
        _block(f"if {condition}:", [first]),
        _block(f"if {condition}:", [first]) + "\n" + _block("else:", [second]),
        f"{new} = {x} * 2 if {condition} else {x} - {scope.operand(scope.variables[x].shape)}",
        f"{new} = {x} * {pick(rng, ['max', 'min'])}({scope.view(())}, {scope.view(())})",
        f"{new} = 0\n" + _block(f"while abs({x}).max() > 0.4 and {new} < 30:", [f"{x} = {x} * 0.875", f"{new} += 1"]),
        f"assert {condition}\n{first}",
    ]
    return pick(rng, options)
