"""Writes a program a statement at a time, keeping those that NumPy accepts and whose results are determined."""

import functools
import itertools
import re
import textwrap

import numpy as np

from tests.random_programs import loops, sizes
from tests.random_programs.compare import expectations
from tests.random_programs.plain import in_plain_numpy
from tests.random_programs.rounding import Measuring, Rounding, Undetermined, leeway, marked, strict_numpy
from tests.random_programs.scope import Scope
from tests.random_programs.statements import DTYPES, EXPRESSIONS, WRITES, choose, fill, pick

EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33]  # that do not change
MOST_ELEMENTS, USUAL_ELEMENTS = 200_000, 20_000
LEAST_CALLS = 3  # that NumPy answers
IMPORTS = """\
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from tracejit import nn, vmap

TABLE = [2, -1, 0, 3, 1, 1, -2]
"""
# Arguments other than the arrays. A program takes those that it uses.
EXTRAS = {
    "s": "s = [0.5, -1.25][call % 2]",
    "k": "k = int(k)",
    "p": "p = np.int64(k)",
    "q": "q = np.array(k)",
    "order": f"order = values.permutation({2 * sizes.MOST_TRIPS})",
    "rng": "rng = np.random.default_rng(call)",
}


def _shapes(rng, has_loops):
    """Each extent is a number, "n" or "m"."""
    shape = [pick(rng, [*EXTENTS, *"nnmmmmmm"]) for _ in range(pick(rng, [1, 1, 2, 2, 2, 3]))]
    shape[axis := rng.integers(len(shape))] = "n"
    if len(shape) == 3:
        shape[axis - 1] = pick(rng, EXTENTS[:7])
    if not has_loops and len(shape) > 1 and rng.random() < 0.03:
        shape[axis - 1] = 0
    others = [shape, shape, shape, shape[-1:], shape[::-1], [], [1 if rng.random() < 0.5 else n for n in shape]]
    others.append(["m" if extent == "n" else extent for extent in shape])
    return [shape] + [pick(rng, others) for _ in range(pick(rng, [1, 1, 2]))]


def _array(rng, name, shape, dtype, smooth):
    """The lines that make an argument, in memory of any layout."""
    plain = rng.random() < 0.5
    order = list(range(len(shape))) if plain else rng.permutation(len(shape)).tolist()
    steps = [1 if plain else pick(rng, [1, 1, 1, 2, -1, 5]) for _ in shape]
    spans = [f"{abs(steps[axis])} * {shape[axis]}".removeprefix("1 * ") for axis in order]
    extents, kind = f"[{', '.join(spans)}]", np.dtype(dtype).kind
    if kind in "fc":
        whole = not smooth and rng.random() < 0.65
        numbers = f"values.integers(-6, 7, {extents}) / 2" if whole else f"values.standard_normal({extents})"
        numbers += f" + 1j * {numbers}" * (kind == "c")
    else:
        ranges = [(0, 2)] if kind == "b" else [(-3 * (kind == "i"), 5)] * 4 + [(-128 * (kind == "i"), 128)]
        numbers = "values.integers({}, {}, {})".format(*pick(rng, ranges), extents)
    text = f'np.array({numbers}, "{dtype}")'
    if order != sorted(order):
        text += f".transpose({np.argsort(order).tolist()})"
    if set(steps) - {1}:
        text += f"[{', '.join(f'::{step}' for step in steps)}]"
    lines = [f"{name} = {text}"]
    if kind in "fc" and not smooth and rng.random() < 0.25:
        specials = rng.permutation(["np.nan", "np.inf", "-np.inf", "-0.0"])[: rng.integers(1, 5)]
        lines += [f"{name}[values.random({name}.shape) < 0.04] = {special}" for special in specials]
    return lines


def _is_array(value):
    return isinstance(value, np.ndarray | np.generic)


@functools.lru_cache(1)
def _compiled(text):
    return compile(text, "<arguments>", "exec")


class Writer:
    """Runs each statement as it is written: once in plain NumPy, twice with other rounding, and at other sizes."""

    def __init__(self, rng, smooth, has_loops):
        self.rng, self.smooth, self.statements = rng, smooth, []
        self.names = (f"v{number}" for number in itertools.count(1))
        dtypes = ["float64"] if smooth else DTYPES + ["float64", "float32"] * 5 + ["int64", "int32", "complex128"]
        usual, shapes = pick(rng, dtypes), _shapes(rng, has_loops)
        self.uses_m = any("m" in shape for shape in shapes)
        self.arrays = list("abc"[: len(shapes)])
        self.probes, self.measured = sizes.probes(rng, has_loops), []
        self.making = ["n, m, k = SIZES[call]", f"values = np.random.default_rng([{rng.integers(1000)}, n, m, k])"]
        for name, shape in zip(self.arrays, shapes):
            self.making += _array(rng, name, shape, pick(rng, [usual, usual, pick(rng, dtypes)]), smooth)
        self.restart()
        self._measure()

    def _namespace(self, call, rounding):
        namespace = {"SIZES": self.probes, "call": call, "rounding": rounding}
        exec(_compiled("\n".join([IMPORTS, *self.making, *EXTRAS.values()])), namespace)
        return in_plain_numpy(namespace)

    def restart(self):
        self.runs = [self._namespace(0, Measuring(0)), *(self._namespace(0, Rounding(number)) for number in (1, 2))]
        self.sized = [self.runs[0], *(self._namespace(call, Measuring(0)) for call in range(1, len(self.probes)))]
        for statement in self.statements:
            self._execute(statement)

    def _execute(self, text):
        with strict_numpy():
            for namespace in self.sized:
                namespace["rounding"].largest = 0
            for namespace in self.sized + self.runs[1:]:
                exec(marked(text), namespace)

    def _measure(self):
        """Note how large the latest statement's arrays are at each of the first three probes."""
        groups = [[each["rounding"].largest for each in self.sized[:3]]]
        groups += [[np.size(each.get(name)) for each in self.sized[:3]] for name in self.variables]
        self.measured += groups

    @property
    def variables(self):
        return {name: value for name, value in self.runs[0].items() if re.fullmatch(r"[abc]|v\d+", name)}

    def scope(self):
        arrays, changing = {name: x for name, x in self.variables.items() if _is_array(x)}, {}
        for name, x in arrays.items():
            for axis, extents in enumerate(zip(*(np.shape(namespace.get(name, x)) for namespace in self.sized))):
                if len(set(extents)) > 1 and extents[0] > 9:
                    changing.setdefault(extents[0], f"{name}.shape[{axis}]")
        return Scope(self.rng, self.smooth, arrays, changing)

    def _dullness(self):
        """The largest share of a variable that is NaN or infinite, which would hide most faults."""
        arrays = [value for value in self.scope().variables.values() if value.size > 3]
        return max((1 - np.isfinite(value).mean() for value in arrays), default=0)

    def _check(self):
        for name, value in self.variables.items():
            if np.size(value) > MOST_ELEMENTS or np.ndim(value) > 5:
                raise Undetermined("too large")
            is_differenced = self.smooth and _is_array(value) and value.dtype.kind in "fc"
            if is_differenced and (value.real.dtype != np.float64 or not np.all(np.abs(value) < 1e4)):
                raise Undetermined("finite differences need more digits")
            leeway(value, [namespace[name] for namespace in self.runs[1:]])

    def add(self, text):
        """Whether the statement was kept."""
        if text is None:
            return False
        dullness = self._dullness()
        try:
            self._execute(text)
            with strict_numpy():
                self._check()
            if self._dullness() > max(dullness, 0.6):
                raise Undetermined("too dull")
        except Exception:
            self._undo(text)
            return False
        self.statements.append(text)
        self._measure()
        return True

    def _undo(self, text):
        is_pure = "\n" not in text and "rng" not in text and (new := re.match(r"(v\d+) = ", text))
        if not is_pure:
            return self.restart()
        for namespace in self.runs + self.sized:
            namespace.pop(new[1], None)

    def add_simple(self):
        """A form gets several tries, or the ones that suit few dtypes would be rare."""
        groups = [forms for forms, weight in [*EXPRESSIONS, (WRITES, 7)] for _ in range(weight)]
        form = choose(self.scope(), forms := pick(self.rng, groups))
        form = form if forms is WRITES else f"{next(self.names)} = {form.lstrip('!')}"
        return any(self.add(fill(self.scope(), form)) for _ in range(3))

    def add_compound(self, write):
        for _ in range(6):
            try:
                text = write(self.scope(), self.names)
            except (IndexError, ValueError):  # nothing in scope fits
                continue
            if self.add(text):
                return

    def source(self):
        """It returns whatever nothing else reads, so that no statement is dead, and one more variable."""
        body = "\n".join(self.statements)
        made = [name for name in self.variables if name not in self.arrays]
        results = [name for name in made if not re.search(rf"= .*\b{name}\b", body.rsplit(f"{name} =", 1)[-1])]
        results += [name for name in self.arrays if self.smooth or re.search(rf"\b{name}(, \w+)? = ", body)]
        results = dict.fromkeys([*results, *made[-1:], pick(self.rng, made or self.arrays)])
        extras = [name for name in EXTRAS if re.search(rf"\b{name}\b", body)]
        parameters = ", ".join(self.arrays + extras)
        making = "\n".join([*self.making, *(EXTRAS[name] for name in extras), f"return ({parameters},)"])
        most_elements = MOST_ELEMENTS if self.rng.random() < 0.08 else USUAL_ELEMENTS
        calls = sizes.sequence(self.rng, body, self.probes[0], self.measured, most_elements, self.uses_m)
        body += f"\nreturn ({', '.join(results)},)"
        return (
            f"{IMPORTS}DIFFERENTIATED = {self.smooth}\nSIZES = {calls}\n\n\n"
            f"def arguments(call):\n{textwrap.indent(making, '    ')}\n\n\n"
            f"def program({parameters}):\n{textwrap.indent(body, '    ')}\n"
        )


def generate(seed):
    """A program and its `expectations`. Of every twelve seeds, three are differentiated and four have loops."""
    rng, smooth, has_loops = np.random.default_rng(seed), seed % 4 == 1, seed % 3 == 2
    while True:
        writer = Writer(rng, smooth, has_loops)
        count = int(rng.integers(1, 4) if has_loops else rng.integers(2, 8))
        loop_at = {int(rng.integers(count)) for _ in range(pick(rng, [1, 1, 1, 2]))} if has_loops else set()
        for position in range(count):
            if position in loop_at:
                writer.add_compound(loops.loop)
            elif rng.random() < 0.07:
                writer.add_compound(loops.branch)
            else:
                any(writer.add_simple() for _ in range(5))
        if writer.statements and has_loops <= any("for i in" in each for each in writer.statements):
            try:
                return (source := writer.source()), expectations(source, LEAST_CALLS)
            except Undetermined:
                pass
