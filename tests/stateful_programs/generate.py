"""Writes the program of a seed, by nesting kinds of state and combining what may be done to each."""

import itertools
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from textwrap import dedent, indent
from typing import NamedTuple

from tests.stateful_programs import containers, libraries, objects, values
from tests.stateful_programs.kind import COMMON, OCCASIONAL, RARE, Kind, choose, weights_of

KINDS = {kind.name: kind for table in (values, containers, objects, libraries) for kind in table.KINDS}

_MODULES = """abc argparse array bisect collections contextlib contextvars copy dataclasses datetime decimal enum
    fractions functools heapq io itertools math numbers operator os queue random re statistics sys threading types
    typing weakref""".split()
# What a program starts with, if it mentions the name. `log` and `results` are always there.
_PRELUDE = {
    **{name: f"import {name}" for name in _MODULES},
    "mock": "from unittest import mock",
    "np": "import numpy as np",
    **{name: f"from scipy import {name}" for name in ("integrate", "interpolate", "sparse", "stats")},
    **{name: f"from tests.stateful_programs.kernels import {name}" for name in ("halve", "rotate")},
    "pd": "import pandas as pd",
    "Ridge": "from sklearn.linear_model import Ridge",
    "Rotation": "from scipy.spatial.transform import Rotation",
}
_HELPERS = {
    "module": """
        def module(name, value):
            made = types.ModuleType(name)
            made.__file__, made.value = f"{name}.py", value
            exec("def get(): return value\\ndef put(new): global value; value = new", vars(made))
            return made
    """,
    "Stop": """
        class Stop(Exception):
            pass
    """,
    "logged": """
        @contextlib.contextmanager
        def logged(name):
            log.append(name)
            try:
                yield
            finally:
                log.append("end")
    """,
    "Forgiving": """
        class Forgiving:
            def __enter__(self):
                return self

            def __exit__(self, kind, error, traceback):
                log.append(kind is None)
                return True
    """,
}

# Statements that contain others. $block is a few statements, $raise may raise, $scope repeats declarations,
# and $call has a library call the function back.
_COMPOUNDS = {
    "if $test:\n    $block": 2 * COMMON,
    "if $test:\n    $block\nelse:\n    $block": COMMON,
    "if $test:\n    return [seen]": OCCASIONAL,
    "for _ in range(<<2|2|i>>):\n    $block": COMMON,
    "$raise": COMMON,
    "try:\n    $block\n    $raise\nexcept <<Stop|Exception|(ValueError, LookupError)>>:\n    $block": COMMON,
    "try:\n    $raise\n    $block\nfinally:\n    $block": 2 * OCCASIONAL,
    'with <<logged("in")|Forgiving()|contextlib.suppress(Stop)>>:\n    $block\n    $raise': 2 * OCCASIONAL,
    'with np.errstate(all="ignore"):\n    $block': RARE,
    "def helper$id():\n    $scope\n    $block\nhelper$id()": COMMON,
    "def stages$id():\n    $scope\n    $block\n    yield\n    $block\nfor _ in stages$id():\n    $block": OCCASIONAL,
    "def back$id(t):\n    $scope\n    $block\n    return t * k\nseen.append(x * $call)": COMMON,
    "def side$id():\n    $scope\n    $block\n    return x\ncond($test, side$id, lambda: -x)": RARE,
    "def turn$id(total, e):\n    $scope\n    $block\n    return total + e, None\nscan(turn$id, x[0], x)": RARE,
}
_CALLBACKS = """
    np.vectorize(back$id, otypes=[float])($y[:2]).sum()
    integrate.fixed_quad(back$id, 0, $v, n=2)[0]
"""
_TESTS = """
    x.sum() > 2.37
    x[$i] > 0.87
    $v > 1.13
    i <<== 1|!= 0>>
"""
_RAISES = """
    if $test: raise <<Stop($v)|Stop|ValueError("too large")|KeyError(i)>>
    ? assert $test, "diverged"
    ? seen.append(<<x[i + 1]|x[np.array([i + 1])]|[1, 2][i]|1 / i|np.linalg.inv(np.diag(x))>>)
"""
_PRINTS = """
    print("value", $v)
    print(<<f"{k:.2f} of {x.max()}"|"%.2f" % $v>>, i, <<end=" "|sep=","|file=sys.stderr>>)
    ? print($y)
    log.append(<<$v|"step">>)
"""


class Root(NamedTuple):
    """A way for the function to reach state. Each pair of forms is for the function, then for its caller."""

    weight: float
    gets: tuple[str, str]
    sets: tuple[str, str]
    declare: str = ""  # at the top of the function, and of those within it
    parameter: str = ""
    argument: str = ""
    setup: str = "state$id = $item"
    entry: str | None = None  # the only form of entry function that it suits


_ASSIGN = "state$id = $item"
_ROOTS = [
    Root(3 * COMMON, ("state$id", "state$id"), (_ASSIGN, _ASSIGN), declare="global state$id"),
    Root(3 * COMMON, ("given$id", "state$id"), ("", _ASSIGN), parameter="given$id", argument="given$id=state$id"),
    Root(OCCASIONAL, ("kept$id", "state$id"), ("", ""), parameter="kept$id=state$id"),
    Root(RARE, ('globals()["state$id"]', "state$id"), ('globals()["state$id"] = $item', _ASSIGN)),
    Root(
        2 * OCCASIONAL,
        ("settings$id.value", 'sys.modules["settings$id"].value'),
        ("settings$id.value = $item", 'sys.modules["settings$id"] = module("settings$id", $item)'),
        declare="import settings$id",
        setup='sys.modules["settings$id"] = module("settings$id", $item)',
    ),
    Root(
        9 * COMMON,
        ("self.part$id", "model.part$id"),
        ("self.part$id = $item", "model.part$id = $item"),
        setup="model.part$id = $item",
        entry="method",
    ),
    Root(
        9 * COMMON,
        ("free$id", 'cells["free$id"].cell_contents'),
        ("free$id = $item", 'cells["free$id"].cell_contents = $item'),
        declare="nonlocal free$id",
        setup='cells["free$id"].cell_contents = $item',
        entry="closure",
    ),
]


@dataclass(frozen=True)
class Type:
    """A kind with its item's type. State of one type can be exchanged, or made to alias."""

    kind: Kind
    id: str = ""
    item: "Type | None" = None

    @property
    def is_data(self):
        return self.kind.is_data and (self.item is None or self.item.is_data)


@dataclass(frozen=True)
class Place:
    """Somewhere that state is kept. Its code is drawn afresh for each use, since most have several spellings."""

    type: Type
    get: Callable[[], str]
    set: Callable[[str], str] | None = None


NUMBER, ARRAY = Type(values.NUMBER), Type(values.ARRAY)


class Writer:
    """Writes code for one scope: the function's body, or the script around it."""

    def __init__(self, rng, ids, is_inside):
        self.rng, self.ids, self.is_inside = rng, ids, is_inside
        self.places, self.declarations, self._depth = [], [], 0

    def chance(self, probability):
        return self.rng.random() < probability

    def fill(self, template, **given):
        """Each value in `given` is a function that returns the text for its placeholder."""
        makers = {"n": self.constant, "v": self.number, "y": self.array, "i": self.index, "test": self.test} | given
        chosen = re.sub(r"<<(.*?)>>", lambda found: self.rng.choice(found[1].split("|")), template)
        return re.sub(r"\$(item|it|id|test|block|call|raise|scope|[nvyi])", lambda found: makers[found[1]](), chosen)

    def form(self, forms, **given):
        return self.fill(choose(self.rng, weights_of(forms)), **given)

    def use(self, place, forms, **given):
        type_ = place.type
        return self.form(
            forms, **{"it": place.get, "id": lambda: type_.id, "item": lambda: self.value(type_.item)} | given
        )

    def add_place(self, place):
        """Make it available, with all that it holds."""
        self.places.append(place)
        kind = place.type.kind
        if place.type.item:
            put = (lambda item: self.use(place, kind.sets, item=lambda: item)) if kind.sets else None
            self.add_place(Place(place.type.item, lambda: self.use(place, kind.gets), put))

    def pick(self, suits):
        places = [place for place in self.places if suits(place)]
        return self.rng.choice(places) if places else None

    def constant(self):
        return str(self.rng.choice([0.25, 0.5, 1.0, 1.5, 2.0, 3.0, -0.5, -1.0]))

    def index(self):
        return self.form("<<0|1|2>>\ni\n? x.argmax()" if self.is_inside else "<<0|1|2>>")

    def test(self):
        return self.form(_TESTS)

    def _from_state(self, suits, code):
        """Code that uses some other state, now and then. It is not nested without end."""
        if not self.is_inside or self._depth > 1 or self.chance(0.7) or not (place := self.pick(suits)):
            return None
        self._depth += 1
        text = code(place)
        self._depth -= 1
        return text

    def number(self):
        read = self._from_state(lambda place: place.type.kind.reads, lambda p: self.use(p, p.type.kind.reads))
        return read or self.form("<<$n|k|k|x[0]|x.mean()>>" if self.is_inside else "$n")

    def array(self):
        held = self._from_state(lambda place: place.type == ARRAY, lambda place: place.get())
        return held or self.form("<<x|x|(x * k)>>" if self.is_inside else "np.array([$n, $n, $n])")

    def make(self, type_):
        return self.use(Place(type_, str), type_.kind.makes)

    def value(self, type_):
        """A new object, or one that is already somewhere else."""
        shares = 0.9 if self.is_inside and not type_.is_data else 0.25
        other = self.pick(lambda place: place.type == type_) if self.chance(shares) else None
        return other.get() if other else self.make(type_)

    def action(self, field):
        """One of the forms in this field, for some place. A place that has only unusual ones is often passed over."""
        place = self.pick(lambda place: getattr(place.type.kind, field))
        forms = getattr(place.type.kind, field) if place else ""
        return self.use(place, forms) if self.chance(sum(weights_of(forms).values())) else None

    def assignment(self):
        if not (place := self.pick(lambda place: place.set)):
            return None
        if place.type in (NUMBER, ARRAY) and self.chance(0.6):
            target, operator = place.get(), self.rng.choice("+-*")
            is_plain = place.set("") == f"{target} = "
            return (
                f"{target} {operator}= {self.number()}"
                if is_plain
                else place.set(f"{target} {operator} {self.number()}")
            )
        return place.set(self.value(place.type))

    def one_of(self, weights):
        """The code from one of these functions. A function returns None if no state suits it."""
        while not (code := choose(self.rng, weights)()):
            pass
        return code


class BodyWriter(Writer):
    """Writes the function. Whatever it reads goes into the list `seen`, which it returns."""

    def block(self, length, depth):
        outer = len(self.places)
        statements = [self.statement(depth) for _ in range(length)]
        if depth:
            del self.places[outer:]
        return "\n".join(statements)

    def statement(self, depth):
        return self.one_of(
            {
                lambda: self.observed(self.action("reads"), "<<$it|x * $it|x * $it>>"): 5,
                lambda: self.observed(self.action("facts")): 1.5,
                lambda: self.action("writes"): 3,
                self.assignment: 3,
                self.local: 1,
                self.identity_test: 0.3,
                lambda: self.form(_PRINTS): 0.7,
                lambda: self.compound(depth + 1): [2.5, 0.7, 0][depth],
            }
        )

    def observed(self, expression, form="$it"):
        return expression and f"seen.append({self.fill(form, it=lambda: expression)})"

    def local(self):
        """A second name for some state, or a new object, which later statements use like any other."""
        place, name = self.rng.choice(self.places), f"local_{next(self.ids)}"
        code = f"{name} = {place.get() if self.chance(0.7) else self.value(place.type)}"
        self.add_place(Place(place.type, lambda: name))
        return code

    def identity_test(self):
        first = self.pick(lambda place: place.type != NUMBER and place.type.kind.writes)
        second = first and self.pick(lambda place: place.type == first.type)
        return first and self.observed(f"{first.get()} is {second.get()}")

    def compound(self, depth):
        template, suffix = choose(self.rng, _COMPOUNDS), f"_{next(self.ids)}"
        parts = {
            "id": lambda: suffix,
            "block": lambda: self.block(self.rng.randint(1, 2), depth),
            "call": lambda: self.form(_CALLBACKS, id=lambda: suffix),
            "raise": lambda: self.form(_RAISES),
            "scope": lambda: "\n".join(self.declarations),
        }
        lines = [(line[: -len(line.lstrip())], self.fill(line.lstrip(), **parts)) for line in template.splitlines()]
        return "\n".join(indent(code, margin) for margin, code in lines if code)


class Program:
    def __init__(self, seed):
        self.rng, self.ids = random.Random(seed), itertools.count(1)
        self.body, self.script = BodyWriter(self.rng, self.ids, True), Writer(self.rng, self.ids, False)
        self.entry = self.rng.choice(["function", "function", "method", "closure"])
        self.definitions, self.setup, self.parameters, self.arguments = [], [], [], []

    def new_type(self, depth):
        """Holders nested `depth` deep, around a value or around a type that the program already has."""
        if not depth and self.script.places and self.script.chance(0.3):
            return self.rng.choice(self.script.places).type
        kind = choose(self.rng, {kind: kind.weight for kind in KINDS.values() if bool(kind.gets) == bool(depth)})
        item = Type(KINDS[kind.holds]) if kind.holds else self.new_type(depth - 1) if depth else None
        type_ = Type(kind, f"_{next(self.ids)}" if kind.define else "", item)
        if kind.define:
            self.definitions.append(self.script.fill(dedent(kind.define).strip(), id=lambda: type_.id))
        return type_

    def add_state(self):
        type_, suffix = self.new_type(self.rng.choice([0, 1, 1, 1, 2, 2])), f"_{next(self.ids)}"
        root = choose(self.rng, {root: root.weight for root in _ROOTS if root.entry in (None, self.entry)})

        def named(form, item=""):
            return form.replace("$id", suffix).replace("$item", item)

        self.setup.append(named(root.setup, self.script.value(type_)))
        self.body.declarations += [named(root.declare)] * bool(root.declare)
        self.parameters += [named(root.parameter)] * bool(root.parameter)
        self.arguments += [named(root.argument)] * bool(root.argument)
        for writer, get, put in zip((self.body, self.script), root.gets, root.sets):
            writer.add_place(Place(type_, partial(named, get), partial(named, put) if put else None))

    def function(self):
        """The definition of `step`, and the types of what it returns after `seen`."""
        statements = self.body.block(self.rng.randint(2, 7), 0)
        returned = [self.body.pick(lambda place: place.type.is_data) for _ in range(self.rng.randint(0, 2))]
        returned = [place for place in returned if place]
        result = ", ".join(["seen", *[place.get() for place in returned]])
        body = "\n".join([*self.body.declarations, "seen = []", statements, f"return [{result}]"])
        parameters = ["self"] * (self.entry == "method") + ["x", "k", "i"] + ["*"] * bool(self.parameters)
        text = f"def step({', '.join(parameters + self.parameters)}):\n{indent(body, '    ')}"
        return text, [place.type for place in returned]

    def entry_and_state(self, function):
        """The function's defaults need the state, so that comes first, or else is made in the function's scope."""
        if self.entry == "function":
            return [*self.setup, f"@entry\n{function}"]
        if self.entry == "method":
            start = ["class Model:\n    pass", "model = Model()"]
            return [*start, *self.setup, function, "Model.step = entry(step)", "step = model.step"]
        names = [line.split()[1] for line in self.body.declarations if line.startswith("nonlocal")]
        scope = [f"{name} = None\ncells[{name!r}] = (lambda: {name}).__closure__[0]" for name in names]
        states = [f"global {line.split()[0]}\n" * line.startswith("state") + line for line in self.setup]
        body = "\n".join([*scope, *states, f"@entry\n{function}", "return step"])
        return ["cells = {}", f"def build():\n{indent(body, '    ')}", "step = build()"]

    def calls(self, returned):
        """The rest of the script: calls, some repeated as they were, with changes in between."""
        script, lines = self.script, []
        changes = {
            script.assignment: 4,
            lambda: script.action("writes"): 3,
            lambda: script.action("changes"): 3,
            lambda: script.form("<<x[:] = $y|x = $y>>\nk = $n\ni = $i\n? x = x.astype(<<np.float32|int>>)\n? k = 2"): 3,
            lambda: (place := script.pick(lambda place: place.type == ARRAY)) and f"x = {place.get()}": 0.5,
        }
        call = f"results.append(step({', '.join(['x', 'k', 'i', *self.arguments])}))"
        for number in range(self.rng.randint(4, 7)):
            lines += [script.one_of(changes) for _ in range(self.rng.choice([0, 1, 1, 2, 3]) if number else 0)]
            context = script.action("around") if script.chance(0.3) else None
            lines.append(f"with {context}:\n    {call}" if context else call)
            if not number:
                for position, type_ in enumerate(returned, 1):
                    script.add_place(Place(type_, lambda position=position: f"results[-1][{position}]"))
        return lines

    def text(self):
        for _ in range(self.rng.randint(1, 4)):
            self.add_state()
        function, returned = self.function()
        start = self.script.fill("log, results = [], []\nx, k, i = $y, $n, $i")
        parts = [start, *self.definitions, *self.entry_and_state(function), "\n".join(self.calls(returned))]
        text = "\n\n".join(parts)
        for table, separator in (_HELPERS, "\n\n"), (_PRELUDE, "\n"):
            needed = [dedent(code).strip() for name, code in table.items() if re.search(rf"(?<![\w.]){name}\b", text)]
            text = "\n\n".join(filter(None, [separator.join(needed), text]))
        return text + "\n"


def generate(seed):
    return Program(seed).text()
