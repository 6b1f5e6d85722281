"""Random programs of nested loops, branches, maps and derivatives, which alias and overwrite whatever they can."""

import random

import numpy as np

from tracejit import grad, jvp, tree


def copied(items):
    return tree.map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, items)


class Plain:
    """The reference, which shares no code with the real thing."""

    @staticmethod
    def scan(f, init, xs=None, length=None, reverse=False):
        carry, ys = copied(init), {}
        count = len(tree.leaves(xs)[0]) if length is None else length
        for turn in reversed(range(count)) if reverse else range(count):
            carry, y = copied(f(carry, tree.map_leaves(lambda x, turn=turn: x if x is None else x[turn].copy(), xs)))
            ys[turn] = y
        columns = zip(*[tree.leaves(ys[turn]) for turn in range(count)])
        return carry, tree.map_leaves(lambda y: (np.array(next(columns)), None)[y is None], y)

    @staticmethod
    def while_loop(test, body, value):
        value = copied(value)
        while test(value):
            value = copied(body(value))
        return value

    @staticmethod
    def cond(choice, first, second, *operands):
        return copied(first(*operands) if choice else second(*operands))

    @staticmethod
    def vmap(f):
        return lambda xs: np.stack([np.array(f(x)) for x in xs])


class Writer:
    """Every array has `size` elements along each of up to two axes. A scope lists names by rank, and indices last."""

    def __init__(self, seed, size):
        self.random, self.size = random.Random(seed), size
        self.lines, self.names, self.own = [], 0, None

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def index(self, scope):
        return self.random.choice([*scope[3], *scope[3], "0", "-1", str(self.size // 2)])

    def view(self, scope, rank):
        """Of the given rank, and writable unless that is 0."""
        pick, i = self.random.choice, self.index(scope)
        name = pick(scope[source := pick([rank, rank, rank, min(rank + 1, 2)])][-4:])
        if source > rank:
            return name + pick([f"[{i}]", f"[..., {i}]"] if rank == 0 else ["[0]", "[:, -1]", "[-1, ::-1]"])
        return name + pick([[""], ["", "", "[::-1]"], ["", "", "", ".T", "[::-1]", "[:, ::-1]"]][rank])

    def value(self, scope, rank, depth=2):
        if depth == 0 or self.random.random() < 0.3:
            return self.view(scope, rank)
        forms = ["np.sin({a})", "({a} * 0.5 - {b} * 0.25)", "np.tanh({a} * {b})", "np.where({a} > 0.1, {b}, 0.3)"]
        forms += ["({a} * np.cos({s}))", "np.exp(1j * {a}).imag", "np.maximum({a}, 0.7 * {b} - 0.01)"]
        forms += [
            ["{v}.mean()", "np.sin({v} @ {w})", "{m}[{i}, {j}]", "{v}.max()", "np.float64(0.5)"],
            ["np.tanh({m} @ {v})", "np.tanh({v} @ {m})", "{m}.mean(axis=0)", "{m}[{i}].copy()", "np.roll({v}, 1)"]
            + ["np.sort({v})", "np.sin(np.cumsum({v}))", "np.broadcast_to({s}, n)", "np.zeros(n)", "np.arange(n) / n"]
            + ["np.concatenate([{v}[1:], {w}[:1]])", "np.fft.ifft({v}).real", "np.pad({v}[:-1], (1, 0))"],
            ["np.tanh({m} @ {a})", "np.outer(np.sin({v}), {w})", "np.broadcast_to({v}, (n, n))", "np.eye(n)"]
            + ["np.ones((n, n))", "np.linalg.inv(np.sin({m}) + 2 * n * np.eye(n))", "{m}.T.reshape(-1).reshape(n, n)"],
        ][rank]
        form, ranks = self.random.choice(forms), {"a": rank, "b": rank, "s": 0, "v": 1, "w": 1, "m": 2}
        parts = {key: self.value(scope, own, depth - 1) for key, own in ranks.items() if f"{{{key}}}" in form}
        return "(" + form.format(**parts, i=self.index(scope), j=self.index(scope)) + ")"

    def values(self, scope, ranks):
        return "(" + "".join(self.value(scope, rank, self.random.choice([0, 1, 2])) + ", " for rank in ranks) + ")"

    def ranks(self, least=1, most=2):
        return [self.random.randint(0, most) for _ in range(self.random.randint(least, 3))]

    def bound(self, scope, ranks):
        names = [self.name() for _ in ranks]
        for name, rank in zip(names, ranks):
            scope[rank].append(name)
        return "(" + "".join(name + ", " for name in names) + ")"

    def emit(self, level, line):
        self.lines.append("    " * level + line)

    def function(self, scope, level, parameters, result, is_pure=False):
        """parameters(inner) and result(inner) give text. A pure function writes only to what it has made."""
        name, inner, outer = self.name(), [[*names] for names in scope], self.own
        self.emit(level, f"def {name}(*given):")
        self.emit(level + 1, f"{parameters(inner)} = given")
        self.own = self.names if is_pure else outer
        self.block(inner, level + 1)
        self.emit(level + 1, f"return {result(inner)}")
        self.own = outer
        return name

    def block(self, scope, level):
        nested = [self.scan, self.scan, self.cond, self.vmap, self.derivative, self.loop]
        if level == 1:
            self.random.choice(nested[:3])(scope, level)
        for _ in range(self.random.randint(0, 3)):
            is_nested = self.random.random() < [0, 0.4, 0.3, 0.1, 0][level]
            self.random.choice(nested if is_nested else [self.assign, self.write, self.write])(scope, level)

    def assign(self, scope, level):
        rank = self.random.randint(0, 2)
        value = self.value(scope, rank)
        self.emit(level, f"{self.bound(scope, [rank])} = {value}{'.copy()' * value.startswith('(')},")

    def write(self, scope, level):
        rank, i, pick = self.random.randint(1, 2), self.index(scope), self.random.choice
        if self.own is not None:
            value = self.value(scope, rank)
            self.emit(level, f"{self.bound(scope, [rank])} = {value}.copy(),")
        target = scope[rank][-1] if self.own is not None else self.view(scope, rank)
        whole, part = self.value(scope, rank), self.value(scope, rank - 1)
        forms = [f"[...] = {whole}", f"[...] -= 0.5 * {whole}", f"[{i}] = {part}", f"[..., {i}] += 0.5 * {part}"]
        self.emit(level, target + pick([*forms, f"[1:] = {whole}[:-1]", f"[::2] = {whole}[::2]"]))

    def scan(self, scope, level):
        carried, rows, stacked = self.ranks(), self.ranks(0, 1), self.ranks(0, 1)

        def parameters(inner):
            inner[3].append(index := self.name())
            return f"{self.bound(inner, carried)}, ({index}, {self.bound(inner, rows)})"

        def result(inner):
            return f"{self.values(inner, carried)}, {self.values(inner, stacked)}"

        body, reverse = self.function(scope, level, parameters, result), self.random.random() < 0.3
        call = f"{body}, {self.values(scope, carried)}, (np.arange(n), {self.values(scope, [r + 1 for r in rows])})"
        results = f"{self.bound(scope, carried)}, {self.bound(scope, [rank + 1 for rank in stacked])}"
        self.emit(level, f"{results} = c.scan({call}, reverse={reverse})")

    def loop(self, scope, level):
        carried, index = self.ranks(), self.name()

        def parameters(inner):
            inner[3].append(index)
            return f"({index}, {self.bound(inner, carried)}),"

        body = self.function(scope, level, parameters, lambda inner: f"{index} + 1, {self.values(inner, carried)}")
        self.emit(level, f"{(limit := self.name())} = {min(self.size, 3)} * np.sin(9 * {self.value(scope, 0)}) ** 2")
        call = f"lambda state: state[0] + 0.3 < {limit}, {body}, (0, {self.values(scope, carried)})"
        self.emit(level, f"_, {self.bound(scope, carried)} = c.while_loop({call})")

    def cond(self, scope, level):
        given, returned = self.ranks(0), self.ranks(0)
        sides = [
            self.function(scope, level, lambda s: self.bound(s, given), lambda s: self.values(s, returned))
            for _ in range(2)
        ]
        operands = "".join(self.view(scope, rank) + ", " for rank in given)
        call = f"np.sin(9 * {self.value(scope, 0)}) > 0.05, {', '.join(sides)}, {operands}"
        self.emit(level, f"{self.bound(scope, returned)} = c.cond({call})")

    def vmap(self, scope, level):
        given, returned = self.random.randint(0, 1), self.random.randint(0, 1)
        is_pure = self.random.random() < 0.9
        name = self.function(scope, level, lambda s: self.bound(s, [given]), lambda s: self.value(s, returned), is_pure)
        mapped = self.view(scope, given + 1)
        self.emit(level, f"{self.bound(scope, [returned + 1])} = c.vmap({name})({mapped}),")

    def derivative(self, scope, level):
        rank, is_forward = self.random.randint(0, 2), self.random.random() < 0.4
        name = self.function(scope, level, lambda s: self.bound(s, [rank]), self.total, is_pure=True)
        point = self.value(scope, rank)
        call = f"jvp({name}, ({point},), ({self.value(scope, rank)},))[1]" if is_forward else f"grad({name})({point})"
        self.emit(level, f"{self.bound(scope, [0 if is_forward else rank])} = np.tanh({call}),")

    def total(self, scope):
        return " + ".join(f"np.sin({name}).mean()" for names in scope[:3] for name in names[-2:])


def program(seed, size):
    """The text of f(c, s, v, w, m, k), which returns a scalar and some arrays. `c` has the loops, branches and maps."""
    writer, scope = Writer(seed, size), [["s"], ["v", "w"], ["m", "k"], []]
    writer.emit(0, "def f(c, s, v, w, m, k):")
    writer.block(scope, 1)
    writer.emit(1, f"return {writer.total(scope)}, {writer.values(scope, writer.ranks())}")
    return "\n".join(writer.lines)


def function_of(text, size):
    space = {"np": np, "n": size, "grad": grad, "jvp": jvp, "__name__": "nested"}
    exec(compile(text, "nested.py", "exec"), space)
    return space["f"]


def arguments(seed, size, *examples):
    """Some are strided, backwards or in Fortran's order."""
    shapes = (), (size,), (2 * size,), (size, size), (size, size)
    s, v, w, m, k = (np.random.default_rng([seed, n]).normal(size=examples + shape) for n, shape in enumerate(shapes))
    return s[()], v, w[..., :: 2 if seed % 2 else -2], m, k.swapaxes(-1, -2)
