"""Random expressions over the numbers and arrays that are in scope."""

from dataclasses import dataclass, replace

OTHER_AXIS = {"n": "m", "m": "n"}


@dataclass(frozen=True)
class Scope:
    """What a statement may read. The arrays have the axes `n` and `m`, and `indices` pairs a name with its axis."""

    floats: tuple = ()
    integers: tuple = ()
    indices: tuple = ()
    vectors: tuple = (("x", "n"), ("y", "n"), ("w", "m"))
    matrices: tuple = ("a", "b")
    depth: int = 0
    own: tuple = ()  # the variables that it may assign

    def plus(self, **more):
        return replace(self, **{name: getattr(self, name) + value for name, value in more.items()})


class Expressions:
    """Writes expressions. `features` has the rarer things that this program may use."""

    def __init__(self, rng, features):
        self.rng, self.features = rng, features

    def chance(self, probability, feature=None):
        return (feature is None or feature in self.features) and self.rng.random() < probability

    def pick(self, *options):
        """One of the options. A function among them is called only if it is picked."""
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def constant(self):
        return self.pick("0.5", "0.25", "0.3", "1.0", "1.5", "-0.75", "2.0", "0.1", "t")

    def index(self, scope, axis):
        own = [name for name, each in scope.indices if each == axis]
        i = self.pick(*own, *own[-1:] * 2) if own else self.pick("0", "0", f"({axis} - 1)", f"({axis} // 2)")
        if self.chance(0.1, "bad indices"):
            return self.pick(f"{i} + 1", f"2 * {i}", f"-{i} - 2", lambda: self.integer(scope, 1))
        if self.chance(0.65 if own else 0.3):
            return i
        return self.pick(
            f"{i} - 1",
            f"-1 - {i}",
            f"{axis} - 1 - {i}",
            f"({i} + 1) % {axis}",
            f"{i} // 2",
            f"min({i} + 1, {axis} - 1)",
            f"max({i} - 2, 0)",
            f"k[{i}]" if axis == "n" else i,
            lambda: f"{self.integer(scope, 1)} % {axis}",
        )

    def element(self, scope):
        if scope.matrices and self.chance(0.3):
            i, j = self.index(scope, "n"), self.index(scope, "m")
            return self.pick(*scope.matrices) + self.pick(f"[{i}, {j}]", f"[{i}, {j}]", f"[{i}][{j}]")
        name, axis = self.pick(*scope.vectors)
        return f"{name}[{self.index(scope, axis)}]"

    def window(self, scope):
        """A slice of the axis `n` that moves or grows."""
        i = self.pick(*[name for name, axis in scope.indices if axis == "n"] or ["1"])
        return self.pick(f":{i}", f":{i} + 1", f"{i}:", f"{i} : {i} + 3", f"max(0, {i} - 2) : {i} + 1", f"{i} + 1 :")

    def reduction(self, scope):
        part, i, j = self.window(scope), self.index(scope, "n"), self.index(scope, "m")
        return self.pick(
            f"x[{part}].sum()",
            f"np.dot(x[{part}], y[{part}])",
            f"np.sum(a[{part}, {j}] * y[{part}])",
            f"np.abs(y[{part}]).max(initial=0.0)",
            f"a[{i}] @ w",
            f"a[{i}].mean()",
            f"a[:, {j}].max()",
        )

    def real(self, scope, depth=2):
        if depth == 0 or self.chance(0.2):
            if self.chance(0.15, "slices"):
                return f"({self.reduction(scope)})"
            return self.pick(*scope.floats) if scope.floats and self.chance(0.35) else self.element(scope)
        a = self.real(scope, depth - 1)

        def b():
            return self.constant() if self.chance(0.3) else self.real(scope, depth - 1)

        if self.chance(0.2, "helpers"):
            return self.pick(f"clamp({a}, -1.0, 1.0)", f"halved({a})[0]", f"series({a}, {self.integer(scope, 0)} % 5)")
        return self.pick(
            lambda: f"({a} + {b()})",
            lambda: f"({a} - {b()})",
            lambda: f"{a} * {b()}",
            lambda: f"{self.constant()} * {a}",
            lambda: f"{a} / (1 + abs({b()}))",
            lambda: f"({a} + {self.integer(scope, 0)} % 3)",
            lambda: f"{self.pick('min', 'max')}({a}, {b()})",
            lambda: f"({a} if {self.condition(scope, depth - 1)} else {b()})",
            lambda: self.pick(
                f"abs({a})", f"(0.95 * np.tanh({a}))", f"math.sin({a})", f"np.sqrt(1 + abs({a}))", f"(-{a})"
            ),
        )

    def integer(self, scope, depth=2):
        if depth == 0 or self.chance(0.3):
            names = [*scope.integers, *[name for name, _ in scope.indices]]
            if names and self.chance(0.7):
                return self.pick(*names)
            return self.pick("1", "3", "count", "n", lambda: f"int(k[{self.index(scope, 'n')}])", "k[0]")
        a = self.integer(scope, depth - 1)
        return self.pick(
            lambda: f"({a} {self.pick('+', '-', '^', '&')} {self.integer(scope, depth - 1)})",
            lambda: f"({a} {self.pick('// 2', '// 3', '% 7', '% -3', '* 2', '>> 1', '+ 1')})",
            lambda: f"{self.pick('min', 'max')}({a}, {self.integer(scope, depth - 1)})",
            lambda: f"({a} if {self.condition(scope, depth - 1)} else {self.integer(scope, 0)})",
            lambda: f"int(3.5 * np.tanh({self.real(scope, 0)}))",
            lambda: f"k[{self.index(scope, 'n')}]",
            lambda: f"({a} // {self.integer(scope, 0)})" if "bad indices" in self.features else f"abs({a})",
        )

    def condition(self, scope, depth=2):
        if depth > 0 and self.chance(0.3):
            a, b = self.condition(scope, depth - 1), self.condition(scope, depth - 1)
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})", f"({a} and not {b})")
        order = self.pick("<", ">", "<=", ">=")
        return self.pick(
            lambda: f"{self.real(scope, min(depth, 1))} {order} {self.constant()}",
            lambda: f"{self.real(scope, 0)} {order} {self.constant()}",
            lambda: f"{self.real(scope, 0)} {order} {self.real(scope, 0)}",
            lambda: f"-0.5 < {self.real(scope, 0)} <= 1",
            lambda: f"{self.integer(scope, 0)} % {self.pick(2, 3)} {self.pick('== 0', '!= 1', 'in (0, 2)', '')}",
            lambda: f"{self.integer(scope, 0)} {self.pick(order, '==', '!=')} {self.integer(scope, min(depth, 1))}",
        )

    def rarely(self, scope):
        """A condition that lets a loop run for a while."""
        return self.pick(
            lambda: f"{self.element(scope)} {self.pick('> 1.4', '< -1.6')}",
            lambda: f"{self.condition(scope, 1)} and {self.element(scope)} > 0.9",
            lambda: f"abs({self.real(scope, 1)}) > 2.5",
        )
