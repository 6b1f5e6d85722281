"""Random loops, and the statements in them. Each method returns lines of source."""

from dataclasses import replace

from tests.random_programs.python_loops.expressions import OTHER_AXIS, Expressions

RESULTS = "RESULTS"  # stands for what the program returns, which is known last
DEEPEST = 3


def indented(head, lines):
    return [head, *["    " + line for line in lines]]


class Statements(Expressions):
    def __init__(self, rng, features):
        super().__init__(rng, features)
        self.names = 0

    def fresh(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def head(self, scope):
        """The first line of a `for`, the scope of its body, and its variable."""
        used = [axis for _, axis in scope.indices]
        axis = OTHER_AXIS[used[-1]] if used and self.chance(0.6) else self.pick("n", "n", "n", "m")
        i, v, u = self.fresh("i"), self.fresh("v"), self.fresh("v")
        inner = scope.plus(indices=((i, axis),), depth=1)
        outer = [name for name, each in scope.indices if each == axis]
        vector = self.pick(*[name for name, each in scope.vectors if each == axis])
        if outer and self.chance(0.6):
            j = outer[-1]
            bounds = self.pick(j, f"{j} + 1, {axis}", f"{j}, -1, -1", f"max(0, {j} - 2), min({axis}, {j} + 3)")
            if axis == "n" and self.chance(0.4):
                bounds = self.pick(f"starts[{j}], starts[{j} + 1]", f"k[{j}]", f"{j}, k[{j}]")
            return f"for {i} in range({bounds}):", inner, i
        if self.chance(0.6):
            bounds = self.pick(axis, axis, f"len({vector})", f"1, {axis}", f"1, {axis} - 1", f"{axis} - 1, -1, -1")
            if self.chance(0.25):
                bounds = self.pick(f"0, {axis}, 2", f"min(count, {axis})", f"count, {axis}", f"0, {axis}, count + 1")
            return f"for {i} in {self.pick(*[f'range({bounds})'] * 7, f'reversed(range({bounds}))')}:", inner, i
        plain, rows = scope.plus(depth=1), self.pick("a", "b") + ".T" * (axis == "m")
        row = ((v, OTHER_AXIS[axis]),)
        steps = self.pick("count", "13", "-2, count", "count - 5", lambda: f"{self.integer(scope, 1)} % 5")
        return self.pick(
            (f"for {i} in range({steps}):", plain.plus(integers=(i,)), i),
            (f"for {i} in range({steps}):", plain.plus(integers=(i,)), i),
            (f"for {v} in {self.pick(vector, f'reversed({vector})', f'{vector}[1::2]')}:", plain.plus(floats=(v,)), v),
            (f"for {i}, {v} in enumerate({vector}):", inner.plus(floats=(v,)), i),
            (f"for {v}, {u} in zip({vector}, {self.pick('y', 'x[1:]', 'w')}):", plain.plus(floats=(v, u)), v),
            (f"for {i}, ({v}, {u}) in enumerate(zip({vector}, x), 1):", plain.plus(floats=(v, u), integers=(i,)), i),
            (f"for {i}, {v} in enumerate({rows}):", inner.plus(vectors=row * 2), i),
            (f"for {v} in {rows}:", plain.plus(vectors=row * 2), None),
            (f"for {i} in k:", scope.plus(indices=((i, "n"),), depth=1), i),
        )

    def for_loop(self, scope):
        head, inner, variable = self.head(scope)
        lines = indented(head, self.block(inner))
        if self.chance(0.3, "jumps"):
            lines += indented("else:", self.assignment(scope))
        if variable and self.chance(0.15) and (target := self.target(scope, variable[0] == "i")):
            start = [f"{variable} = {'-1' if variable[0] == 'i' else '0.0'}"] * self.chance(0.7)
            lines = [*start, *lines, f"{target} += {variable}"]
        return lines

    def while_loop(self, scope):
        """Each of these ends, whatever the rest of its body does."""
        j, v, axis = self.fresh("j"), self.fresh("v"), self.pick("n", "m")
        counted, indexed = scope.plus(integers=(j,), depth=1), scope.plus(indices=((j, axis),), depth=1)
        match self.rng.randrange(5):
            case 0:
                test = self.pick("", f" and not ({self.rarely(indexed)})")
                start, test, inner = [f"{j} = -1"], f"{j} < {axis} - 1{test}", indexed
                body = [f"{j} += 1"]
            case 1:
                start, inner = [f"{v} = 3 * {self.real(scope, 1)}", f"{j} = 0"], counted.plus(floats=(v,))
                test, body = f"abs({v}) > 0.2 and {j} < 9", [f"{v} = 0.5 * {v} + 0.01", f"{j} += 1"]
            case 2:
                start, test, inner = [f"{j} = 0"], "True", counted
                body = [f"{j} += 1", *indented(f"if {j} > count or {self.rarely(counted)}:", ["break"])]
            case 3:
                start, test, inner = (
                    [f"{j} = {self.pick('count', 'k[0]', self.integer(scope, 1))} % 6 + 2"],
                    f"{j} != 1",
                    counted,
                )
                body = [f"{j} = {j} // 2 if {j} % 2 == 0 else 3 * {j} + 1"]
            case _:
                start, test, inner = [f"{j} = {axis}"], self.pick(j, f"{j} > 0"), indexed
                body = [self.pick(f"{j} -= 1", f"{j} //= 2")]
        lines = [*start, *indented(f"while {test}:", body + self.block(inner))]
        if self.chance(0.2, "jumps"):
            lines += indented("else:", self.assignment(scope))
        return lines + [f"{target} += {j}" for target in [self.target(scope, True)] if target and self.chance(0.5)]

    def loop(self, scope):
        return self.while_loop(scope) if self.chance(0.25) else self.for_loop(scope)

    def target(self, scope, is_integer):
        return self.pick(*[name for name in scope.own if (name in scope.integers) == is_integer] or [None])

    def assignment(self, scope):
        if self.chance(0.35) and (c := self.target(scope, True)):
            if self.chance(0.5, "large integers"):
                factor = self.pick(3, 31, 1000003, 2**31)
                return [f"{c} = ({c} * {factor} + {self.integer(scope, 0)}){self.pick('', '', ' % (2**31 - 1)')}"]
            value = self.integer(scope)
            return [self.pick(f"{c} += 1", f"{c} += {value}", f"{c} = {value}", f"{c} = max({c}, {value})")]
        s, other, value = self.target(scope, False), self.target(scope, False), self.real(scope)
        forms = f"{s} += {value}", f"{s} -= {value}", f"{s} = 0.5 * {s} + {value}", f"{s} = {value}"
        return [self.pick(*forms, *forms, f"{s} = max({s}, {value})", f"{s}, {other} = {other}, {value}")]

    def store(self, scope):
        if self.chance(0.15):
            return [f"bins[{self.index(scope, 'n')}] {self.pick('+=', '=')} {self.integer(scope, 1)}"]
        place = self.element(scope)
        if self.chance(0.1):
            other = self.element(scope)
            return [f"{place}, {other} = {other}, {place}"]
        return [f"{place} {self.pick('=', '=', '+=', '-=')} {self.real(scope)}"]

    def slice_store(self, scope):
        part, i, j, value = self.window(scope), self.index(scope, "n"), self.index(scope, "m"), self.real(scope, 1)
        forms = f"x[{part}] *= 0.5", f"y[{part}] = {value}", f"x[{part}] += 0.25 * y[{part}]", f"a[{i}] = w * {value}"
        return [self.pick(*forms, f"b[{part}, {j}] -= x[{part}]", f"a[[0, {i}]] = a[[{i}, 0]]", f"b[{i}] += a[{i}]")]

    def whole_arrays(self, scope):
        s, value = self.target(scope, False), self.real(scope, 1)
        line = self.pick(
            f"u = 0.5 * u + x * {value}",
            "u[1:-1] = 0.25 * (u[:-2] + u[2:]) + 0.5 * u[1:-1]",
            "u, old = np.tanh(u - old), u",
            "u, old = old, u",
            "u = np.where(u > 0, 0.5 * u, u + 0.3)",
            "u -= 0.05 * (a @ np.tanh(u @ a))",
            "old[:] = u",
            "y += 0.1 * u",
            f"{s} = np.abs(u - old).sum()",
            f"{s} += u @ x",
        )
        return [line]

    def branch(self, scope, nesting):
        def side():
            return self.block(scope, nesting + 1, most=2)

        lines = indented(f"if {self.condition(scope)}:", side())
        if self.chance(0.2):
            lines += indented(f"elif {self.condition(scope)}:", side())
        return lines + (indented("else:", side()) if self.chance(0.4) else [])

    def jump(self, scope):
        if self.chance(0.35):
            return indented(f"if {self.condition(scope)}:", ["continue"])
        raising = ["raise ValueError('too large')"] * ("bad indices" in self.features)
        before = self.assignment(scope) if self.chance(0.3) else []
        return indented(f"if {self.rarely(scope)}:", [*before, self.pick("break", "break", RESULTS, *raising)])

    def statement(self, scope, nesting):
        if scope.depth < DEEPEST and self.chance(0.35 / (scope.depth + nesting)):
            return self.loop(scope)
        if nesting < 2 and self.chance(0.25):
            return self.branch(scope, nesting)
        if self.chance(0.25, "jumps"):
            return self.jump(scope)
        if self.chance(0.3, "whole arrays"):
            return self.whole_arrays(scope)
        if self.chance(0.25, "slices"):
            return self.slice_store(scope)
        if self.chance(0.3, "lists"):
            return [self.pick(f"items.append(np.float64({self.real(scope)}))", f"rows.append(w * {self.real(scope)})")]
        if self.chance(0.25, "objects"):
            return [self.pick(f"state.push({self.real(scope, 1)})", f"state.cells[{self.index(scope, 'n')}] += 1")]
        if self.chance(0.3, "draws"):
            draw = self.pick("rng.random()", "rng.normal()", "rng.uniform(-1, 1)", "x[rng.integers(n)]")
            return [f"{self.target(scope, False)} += {self.pick(draw, draw, 'rng.standard_normal(m) @ w')}"]
        return self.store(scope) if self.chance(0.5, "stores") else self.assignment(scope)

    def block(self, scope, nesting=0, most=3):
        lines = []
        for _ in range(self.rng.randint(1, most)):
            if self.chance(0.15):
                lines.append(f"{(name := self.fresh('v'))} = {self.real(scope)}")
                scope = scope.plus(floats=(name,))
            lines += self.statement(scope, nesting)
        return lines

    def restricted(self, *features):
        """A writer that shares this one's names and chances, and has only some of its features."""
        other = Statements(self.rng, self.features & {*features})
        other.fresh = self.fresh
        return other


def private(scope, floats=(), integers=()):
    """The scope in which just these new variables may be assigned."""
    return replace(scope.plus(floats=floats, integers=integers), own=floats + integers)
