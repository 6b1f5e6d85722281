"""Writes the module for a seed."""

import random
import re

from tests.random_programs.python_loops.expressions import Scope
from tests.random_programs.python_loops.independent import independent_loop
from tests.random_programs.python_loops.statements import RESULTS, Statements, indented, private

# The share of programs that has each.
FEATURES = {
    **{"stores": 0.7, "jumps": 0.5, "helpers": 0.2, "slices": 0.2, "whole arrays": 0.15, "lists": 0.12, "ties": 0.5},
    **{"objects": 0.15, "draws": 0.06, "bad indices": 0.12, "large integers": 0.1, "float32": 0.15, "aliases": 0.12},
    **{"independent": 0.35, "special values": 0.08, "mixed types": 0.25},
}
TRANSFORMS = [None] * 14 + ["grad"] * 4 + ["jvp", "vmap"]
UNSUITED = {"float32", "aliases", "special values", "draws", "objects"}  # to finite differences, or to vmap

DEFINITIONS = {
    "clamp": """
def clamp(v, low, high):
    if v < low:
        return low
    return high if v > high else v
""",
    "halved": """
def halved(v):
    steps = 0
    while abs(v) > 0.5 and steps < 6:
        v, steps = v / 2, steps + 1
    return v, steps
""",
    "series": """
def series(v, terms):
    total = v
    for term in range(terms):
        total += np.cos(v) / (term + 1)
        if total > 2:
            return total - 1
    return total
""",
    "state": """
class State:
    def __init__(self, cells):
        self.cells, self.level, self.pushes = cells, 0.0, 0

    def push(self, v):
        if v > self.level:
            self.pushes += 1
        self.level = 0.5 * (self.level + v)
""",
}
ARGUMENTS = {
    "x": "data.normal(size=n)",
    "y": "data.normal(size=n)",
    "z": "data.normal(size=n).astype(np.float32)",
    "w": "data.normal(size=m)",
    "a": "data.normal(size=(n, m))",
    "b": "data.normal(size=(n, m))",
    "k": "data.integers(-n * (call == 2), max(n, 1), n)",
    "starts": "np.sort(data.integers(0, n + 1, n + 1))",
    "count": "[14, 5, 17, 0, 1, 3][call % 6]",
    "t": "0.2 + 0.1 * call",
    "state": "State(np.zeros(n))",
    "rng": "np.random.default_rng(call)",
}
ALIASES = "y = x", "y = x[::-1]", "b = a", "y = a[:, 0]", "x, y = (both := data.normal(size=n + 1))[1:], both[:-1]"
# Each variable, with its first value and what is returned for it.
VARIABLES = {
    "u": ("x.copy()", "u"),
    "old": ("np.zeros(n)", "old"),
    "out": ("np.zeros(n)", "out"),
    "grid": ("np.ones((n, m))", "grid"),
    "bins": ("np.zeros(n, np.int64)", "bins"),
    "items": ("[]", "np.array(items)"),
    "rows": ("[w * 2]", "np.stack(rows)"),
}


def _mentions(lines, name):
    return re.search(rf"(?<![\w.]){name}\b", "\n".join(lines)) is not None


def _body(writer):
    features, scope = writer.features, Scope()
    scope = scope.plus(vectors=(("z", "n"),) * 2 * ("float32" in features))
    if "independent" in features:
        return independent_loop(writer, scope.vectors)
    scope = scope.plus(vectors=(("out", "n"), *[("u", "n")] * ("whole arrays" in features)), matrices=("grid",))
    floats, integers = ("s0", "s1"), ("c0", "c1")
    if "objects" in features:
        floats, integers = (*floats, "state.level"), (*integers, "state.pushes")
    scope = private(scope, floats, integers)
    lines = writer.loop(scope)
    if writer.chance(0.15):
        lines += indented(f"if {writer.condition(scope, 0)}:", writer.assignment(scope))
    return lines + (writer.loop(scope) if writer.chance(0.2) else [])


def _program(writer):
    """The lines of the function's body."""
    starts = ["0.0", "0.0", "1.0", "np.float64(0)"]
    starts += ["0", "0", "t"] * ("mixed types" in writer.features) + ["np.float32(0)"] * ("float32" in writer.features)
    numbers = {name: (writer.pick(*starts), name) for name in ("s0", "s1")}
    numbers |= {name: (writer.pick("0", "0", "1", "count"), name) for name in ("c0", "c1")}
    body = _body(writer)
    used = {name: pair for name, pair in (numbers | VARIABLES).items() if _mentions(body, name)}
    results = "return (" + "".join(f"{result}, " for _, result in used.values()) + ")"
    body = [f"{name} = {first}" for name, (first, _) in used.items()] + [*body, RESULTS]
    return ["n, m = len(x), len(w)", *[line.replace(RESULTS, results) for line in body]]


def _sizes(rng, features):
    """A first call that is long enough to be rolled, others like it, some tiny ones, and for threads a large one."""
    n, m = rng.randint(13, 20), rng.choice([3, 4, 13, 14])
    sizes = [(n, m), (n, m), (rng.randint(21, 40), rng.randint(2, 18)), (rng.randint(2, 12), rng.choice([2, m]))]
    sizes.append(rng.choice([(0, m), (1, m), (n, 1), (2, 2), (m, m)]))
    return [*sizes, (rng.randint(1000, 5000) if "independent" in features else rng.randint(70, 200), m)]


def write(seed, attempt=0):
    """Return the text of a module."""
    rng = random.Random(f"{seed} {attempt}")
    transform = rng.choice(TRANSFORMS)
    features = {name for name, share in FEATURES.items() if rng.random() < share} - (UNSUITED if transform else set())
    body = _program(Statements(rng, features))
    changes = [rng.choice(ALIASES)] * ("aliases" in features)
    if "special values" in features:
        changes.append("x[data.integers(0, n, n // 6)] = data.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], n // 6)")
    if "bad indices" in features and _mentions(body, "k"):
        changes.append("k[n - 2 :] += n * (call == 1)")
    names = [name for name in ARGUMENTS if _mentions(body, name)]
    making = [f"{name} = {ARGUMENTS[name]}" for name in ARGUMENTS if _mentions(body + changes, name)]
    making = ["(n, m), data = SIZES[call], np.random.default_rng([call, example])", *making, *changes]
    parts = [
        f"import math\n\nimport numpy as np\n\nTRANSFORM = {transform!r}\nSIZES = {_sizes(rng, features)}",
        *[text.strip() for name, text in DEFINITIONS.items() if _mentions(body, name)],
        "\n".join(indented("def arguments(call, example=0):", [*making, f"return ({', '.join(names)})"])),
        "\n".join(indented(f"def program({', '.join(names)}):", body)),
    ]
    return "\n\n\n".join(parts) + "\n"
