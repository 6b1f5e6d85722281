"""Random loops whose iterations are independent, and near misses in which one small thing ties them together."""

from tests.random_programs.python_loops.expressions import Scope
from tests.random_programs.python_loops.statements import RESULTS, indented, private


def _reduction(writer, scope, v):
    """A count, an extreme or a sum of the variable `v`."""
    test, i = writer.condition(scope, 1), scope.indices[0][0]
    return writer.pick(
        indented(f"if {test}:", ["c0 += 1"]),
        [f"c0 += {writer.integer(scope, 1)}"],
        [f"c1 = {writer.pick('min', 'max')}(c1, {writer.integer(scope, 1)})"],
        [f"s0 = {writer.pick('min', 'max')}(s0, {v})"],
        indented(f"if {v} > s1:", [f"s1 = {v}", *[f"c1 = {i}"] * writer.chance(0.5)]),
        [f"s1 += {v}"],
        [f"bins[k[{i}]] += 1"],
    )


def _tie(writer, scope, v, place):
    """A statement through which an iteration may see another."""
    i, j, test = scope.indices[0][0], dict(map(reversed, scope.indices)).get("m", "0"), writer.rarely(scope)
    other = writer.pick(f"{i} - 1", f"({i} + 1) % n", f"n - 1 - {i}", f"k[{i}]", f"{i} // 2", "0", f"{i} - 4")
    cell = writer.pick(f"{other}, {j}", f"{i}, {j} - 1", f"{i} - 1, ({j} + 1) % m", f"{i}, 0", f"0, {j}")
    near = f"out[{other}]" if place.startswith("out") else f"grid[{cell}]"
    return writer.pick(
        [f"{v} += 0.5 * {near}"],
        [f"{v} += 0.5 * {near}"],
        [f"{near} {writer.pick('=', '+=')} {v}"],
        [f"{near} {writer.pick('=', '+=')} {v}"],
        [f"{writer.pick('x', 'y')}[{other}] = {v}"],
        [f"{v}, s0 = {v} + 0.5 * s0, {v}"],
        indented(f"if {test}:", [f"s0 = {v}"]) + [f"{v} += s0"] * writer.chance(0.5),
        ["c0 += 1", f"{v} += c0"],
        [f"s0 = max(s0, {v})", f"{v} -= s0"],
        indented(f"if {v} > 0:", [f"y[c0 % n] = {v}", "c0 += 1"]),
        indented(f"if {test}:", [writer.pick("break", RESULTS)]),
        [f"s1 = {v}"],
    )


def independent_loop(writer, vectors):
    """A loop or nest that fills `out` or `grid`. With the feature "ties" its iterations are not quite independent."""
    i, j, v, c = map(writer.fresh, "iivc")
    is_nest, inner = writer.chance(0.35), writer.restricted("helpers", "slices", "bad indices", "large integers")
    scope = Scope(indices=((i, "n"), (j, "m"))[: 1 + is_nest], vectors=vectors, depth=1 + is_nest)
    inner.slice_store = inner.assignment
    body = [f"{v} = {inner.real(scope)}", f"{c} = 0"]
    scope = private(scope, (v,), (c,))
    if writer.chance(0.3):
        limit = writer.pick("12", "count", f"k[{i}] % 9")
        step = [f"{v} = {v} * {v} + {inner.element(scope)}", f"{c} += 1"]
        body += indented(f"while {c} < {limit} and abs({v}) < 2:", step)
    for _ in range(writer.rng.randint(0, 2)):
        body += inner.statement(scope, 0) if writer.chance(0.6) else inner.loop(scope)
    if writer.chance(0.1):
        body += indented(f"if {inner.condition(scope)}:", ["continue"])
    place = f"grid[{i}, {j}]" if is_nest else f"out[{i}]"
    if writer.chance(0.15):
        place = writer.pick(f"b[{i}, {j}]", f"grid[{i}][{j}]") if is_nest else writer.pick(f"y[{i}]", f"out[-1 - {i}]")
    endings = [[f"{place} {writer.pick('=', '=', '+=')} {v} + {c}"]]
    if writer.chance(0.2):
        endings = [indented(f"if {inner.condition(scope)}:", endings[0])]
    endings += [_reduction(inner, scope, v) for _ in range(writer.pick(0, 0, 1, 2))]
    if "ties" in writer.features:
        endings.insert(writer.pick(0, 0, 1), _tie(inner, scope, v, place))
    body += [line for ending in endings for line in ending]
    for name, axis in reversed(scope.indices):
        bounds = writer.pick(*[axis] * 5, f"1, {axis} - 1", f"{axis} - 1, -1, -1", f"0, {axis}, 2", f"count, {axis}")
        body = indented(f"for {name} in range({bounds}):", body)
    return indented(f"for {writer.fresh('i')} in range(count):", body) if writer.chance(0.1) else body
