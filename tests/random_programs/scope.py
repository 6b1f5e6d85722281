"""The variables and loop counters that a statement may use, and views of them that have a wanted shape."""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.random_programs.statements import pick


@dataclass(frozen=True)
class Affine:
    """An integer that may change from one iteration to the next."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()  # counters and their factors

    def __add__(self, other):
        other, terms = affine(other), dict(self.terms)
        for name, factor in other.terms:
            terms[name] = terms.get(name, 0) + factor
        return Affine(self.constant + other.constant, tuple(item for item in terms.items() if item[1]))

    def __mul__(self, factor):
        return Affine(self.constant * factor, tuple((name, each * factor) for name, each in self.terms))

    def __sub__(self, other):
        return self + affine(other) * -1

    def __str__(self):
        terms = [{1: "", -1: "-"}.get(factor, f"{factor} * ") + name for name, factor in self.terms]
        return " + ".join(terms + [str(self.constant)] * (self.constant != 0 or not terms)).replace("+ -", "- ")


def affine(value):
    return Affine(0, ((value, 1),)) if isinstance(value, str) else value if isinstance(value, Affine) else Affine(value)


@dataclass
class Scope:
    rng: np.random.Generator
    smooth: bool  # the program will be differentiated
    variables: dict  # oldest first; only shapes and dtypes matter
    changing: dict  # each extent that changes from call to call, by its present value: an expression that gives it
    points: list = field(default_factory=lambda: [{}])  # the counters' values in each iteration

    @property
    def counters(self):
        return list(self.points[0])

    def values(self, number):
        number = affine(number)
        return [number.constant + sum(point[name] * factor for name, factor in number.terms) for point in self.points]

    def within(self, number, lowest, highest):
        values = self.values(number)
        return lowest <= min(values) and max(values) <= highest

    def only(self, accepts):
        return replace(self, variables={name: value for name, value in self.variables.items() if accepts(value)})

    def recent(self, accepts=lambda value: True):
        """The name of a variable, most often a new one, so that statements form chains."""
        names = list(self.only(accepts).variables)
        return pick(self.rng, names + 3 * names[-2:])

    def constant(self, whole=False):
        options = ["2", "3", "1", "(-1)", "0"]
        if not whole:
            options += ["0.5", "1.5", "(-0.25)", "s", "s", "(s * 2)", "0.1", "np.float64(2)"]
        for i in self.counters:
            options += [i, i, f"({i} % 3)", f"({i} - 7)", f"TABLE[{i} % 7]", f"(-1) ** {i}", f"({i} > 9)"]
            options += [] if whole else [f"(0.25 * {i})", f"(1 / ({i} + 1))", f"np.cos({i})", f"(s * {i})"]
        return pick(self.rng, options)

    def operand(self, shape):
        """Something that broadcasts to the shape."""
        if self.rng.random() < 0.3:
            shape = [1 if self.rng.random() < 0.3 else extent for extent in shape[self.rng.integers(len(shape) + 1) :]]
        return self.view(shape) or self.view(shape[-1:]) or self.view(()) or self.constant(whole=True)

    def view(self, shape, name=None):
        """A variable or a part of one, of exactly this shape in every iteration. None if none is found."""
        rng, shape = self.rng, [affine(extent) for extent in shape]
        names = [name] if name else [name for name, value in self.variables.items() if value.ndim >= len(shape)]
        for _ in range(8 if names else 0):
            name = pick(rng, names)
            extents, transposed = self.variables[name].shape, len(shape) > 1 and rng.random() < 0.2
            if list(map(affine, extents)) == shape and rng.random() < 0.7:
                return name
            axes = sorted(rng.permutation(len(extents))[: len(shape)].tolist())
            wanted = dict(zip(axes, shape[::-1] if transposed else shape))
            entries = [self._slice(wanted[a], n) if a in wanted else self._index(n) for a, n in enumerate(extents)]
            if None not in entries and len(wanted) == len(shape):
                return f"{name}[{', '.join(entries) or '...'}]" + ".T" * transposed
        return None

    def _slice(self, length, extent):
        if not length.terms and length.constant in self.changing:
            return self._changing_slice(length.constant, extent)
        if extent in self.changing and not length.terms and 0 < extent - length.constant <= 2:
            return self._changing_slice(length.constant, extent)
        step = pick(self.rng, [1, 1, 1, 1, 1, 1, -1, 2])
        span = length * 2 if step == 2 and self.within(length * 2, 0, extent) else length
        starts = [Affine(0), Affine(1), Affine(2), Affine(extent) - span, Affine(extent - 1) - span]
        for i in map(affine, self.counters):
            starts += [i, i, i + 1, i - 1, i * 2, Affine(extent) - span - i]
        starts = [start for start in starts if self.within(start, 0, extent) and self.within(start + span, 0, extent)]
        if not starts:
            return None
        start = pick(self.rng, starts)
        stop = start + span
        if step == -1:
            return f"{start * -1 - 1}:{stop * -1 - 1}:-1"
        if not stop.terms and extent - 2 <= stop.constant and extent not in self.changing:
            stop = stop.constant - extent or ""
        return f"{'' if start == Affine(0) else start}:{stop}" + ":2" * (span != length)

    def _changing_slice(self, length, extent):
        options = {0: [":", ":", ":", "::-1"], 1: ["1:", ":-1"], 2: ["1:-1", "2:", ":-2"]}.get(extent - length)
        return pick(self.rng, options) if options else f":{self.changing[length]}" if length < extent else None

    def _index(self, extent):
        if not extent:
            return None
        least = min(extent, 2) if extent in self.changing else extent
        options = [str(self.rng.integers(-least, least))]
        for name, i in [(name, affine(name)) for name in self.counters]:
            moving = [i, i, i, i - 1, i + 1, i - 2, Affine(extent - 1) - i]
            options += [str(each) for each in moving if self.within(each, -extent, extent - 1)]
            options.append(
                pick(self.rng, [f"{name} % {extent}", f"{name} // 2 % {extent}", f"{name} * {name} % {extent}"])
            )
            if self.rng.random() < 0.3:
                options.append(f"order[{name}] % {extent}")
        return pick(self.rng, options)
