"""Whatever a function reads, a change to it between calls is seen.

Most tests here build a scene: a function of one array, and changes to make to its surroundings.
"""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import sys
import types
import typing

import numpy as np
import pytest
from numpy import float32, tanh, zeros

import tracejit
from tests.support import assert_same, check, interpreting, normal, strict

SCENES = []
Pair = collections.namedtuple("Pair", "first second")
T = typing.TypeVar("T")


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting():
        yield


def scene(generator):
    """It yields the function, and then again after each change."""
    SCENES.append(generator)
    return generator


def module(source, name="helpers"):
    made = types.ModuleType(name)
    exec("import numpy as np\n" + source, vars(made))
    return made


@scene
def globals_of_another_module():
    helpers = module("scale, weights = 2.0, np.ones(3)\ndef apply(x): return sum([x * scale, weights])")
    yield lambda x: helpers.apply(x) + helpers.scale
    helpers.scale = 3
    yield
    helpers.weights[1] = 7
    yield
    helpers.weights = np.arange(3, dtype=np.float32)
    yield
    helpers.sum = lambda items: items[0]
    yield
    helpers.apply = np.negative
    yield


@scene
def imported_names():
    def function(x):
        from math import sqrt

        import numpy.linalg
        from numpy import ones

        filled = zeros(3)
        filled[1:] = tanh(x[:2]) * sqrt(2) + ones(2) * numpy.pi
        return filled

    yield function


@scene
def closures_and_defaults():
    weights, activation, options = np.ones(3), np.tanh, {"shift": 1.0}

    def function(x, extra=[1.0], *, more=options):  # noqa: B006
        return activation(x * weights) + extra[0] + more["shift"]

    yield function
    weights *= 2
    yield
    activation = lambda x: x * weights  # noqa: E731
    yield
    options["shift"] = np.full(3, 2.0)
    yield
    function.__defaults__ = ([4.0],)
    yield


@scene
def inheritance():
    class Base(abc.ABC, typing.Generic[T]):
        gain = 2.0

        def __init__(self):
            self.weights, self.__private = np.ones(3), 1.0

        def forward(self, x):
            return x * self.weights * self.gain + self.__private

        @abc.abstractmethod
        def other(self): ...

    class Child(Base[int]):
        @property
        def twice(self):
            return self.weights * 2

        @classmethod
        def other(cls):
            return cls.gain

        @staticmethod
        def square(x):
            return x * x

        def __call__(self, x):
            assert isinstance(self, Base) and type(self) is Child
            return self.square(super().forward(x)) + self.twice + self.other() + getattr(self, "bias", 0)

    model = Child()
    yield model
    for owner, key, value in [
        (Base, "gain", 3.0),
        (Child, "gain", 4.0),
        (model, "gain", 5.0),
        (model, "bias", np.ones(3)),
        (model, "square", np.abs),
        (Base, "forward", lambda self, x: -x),
        (Child, "twice", property(lambda self: 9)),
    ]:
        setattr(owner, key, value)
        yield
    del model.bias
    yield


@scene
def protocols_and_delegation():
    class Layer(typing.Protocol):
        def apply(self, x): ...

    class Scale(Layer):
        __slots__ = ("factor",)

        def apply(self, x):
            return x * self.factor

    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Proxy:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "inner"), name)

    layer, settings, record = Scale(), Settings(shift=1.0), types.SimpleNamespace(power=2)
    layer.factor, proxy = 2.0, Proxy(layer)
    yield lambda x: proxy.apply(x) ** record.power + settings.shift
    layer.factor, settings["shift"], record.power = 3.0, 2.0, 3
    yield


@scene
def decorators_and_partials():
    factor = np.ones(3)

    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 2 * function(*args, **kwargs)

        return wrapper

    @contextlib.contextmanager
    def scaled():
        yield factor * 3

    @doubled
    @np.errstate(all="ignore")
    @tracejit.compile
    def helper(x, shift):
        with scaled() as scale:
            return functools.reduce(np.add, [x * scale, shift])

    bound = functools.partial(helper, shift=np.ones(3))
    yield bound
    factor += 1
    bound.keywords["shift"][0] = 5
    yield


@scene
def cached_functions():
    scale = 2.0

    @functools.cache
    def table(size, dtype=np.float64):
        return np.arange(size, dtype=dtype) * scale

    class Model:
        @functools.lru_cache  # noqa: B019
        def mask(self, shape):
            return np.ones(shape)

        @functools.cached_property
        def offset(self):
            return np.full(3, scale)

    model = Model()
    yield lambda x: x * table(len(x), dtype=x.dtype) * model.mask(x.shape) + model.offset
    scale = 3.0
    yield
    model.mask((3,))[0] = 5
    yield
    table.cache_clear()
    del model.offset
    yield


@scene
def enumerations():
    class Mode(enum.Enum):
        ADD, SCALE = 1, 2

        def apply(self, x):
            return np.add(x, self.value)

    class Level(enum.IntEnum):
        LOW, HIGH = 1, 2

    mode, level = Mode.ADD, Level.LOW
    yield lambda x: mode.apply(x) if mode is Mode.ADD else x * {Mode.SCALE: 3}[mode] * (level > 1)
    mode = Mode.SCALE
    yield
    level = Level.HIGH
    yield


@scene
def state_filed_by_identity():
    first, second = np.ones(3), np.zeros(3)
    state, chosen = {id(first): 2.0, id(second): 3.0}, first
    yield lambda x: x * state.get(id(chosen), 0.0)
    chosen = second
    yield


@scene
def lists_that_change_length():
    layers = [np.ones(3)]

    def function(x):
        match layers:
            case [first, *_]:
                return x + first + sum(layers)
        return x

    yield function
    for _ in range(3):
        layers.insert(0, layers[0] * 2)
        yield
    layers.clear()
    yield


@scene
def long_lists():
    table = [float(number) for number in range(100)]
    yield lambda x: x * table[70]
    table[70] = -1.0
    yield


@scene
def classes_defined_inside():
    helpers = module("""
scale = 2.0
def function(x):
    class Local:
        factor = np.float64(scale)
    return x * Local.factor
""")
    yield helpers.function
    helpers.scale = 3.0
    yield


@pytest.mark.parametrize("build", SCENES, ids=lambda build: build.__name__)
def test_changes_are_seen(build):
    changes = build()
    function = next(changes)
    compiled = strict(function)
    for _ in itertools.chain([None], changes):
        for seed in range(2):
            x = normal(3, seed=seed)
            assert_same(compiled(x), function(x))
        misses = compiled.cache_info().misses
        compiled(x)
        assert compiled.cache_info().misses == misses


@dataclasses.dataclass
class Plain:
    weights: np.ndarray
    rate: float = 0.5
    extras: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    weights: np.ndarray
    rate: float = 0.5


class Typed(typing.NamedTuple):
    weights: np.ndarray
    rate: float = 0.5


@pytest.mark.parametrize("kind", [Plain, Sealed, Typed])
def test_records_go_in_and_come_out(kind):
    def function(record):
        scaled = record.weights * record.rate
        replaced = record._replace(rate=2.0) if kind is Typed else dataclasses.replace(record, weights=scaled)
        return kind(scaled), replaced, copy.deepcopy(record), copy.copy(record)

    compiled = strict(function)
    for rate in (0.75, 0.25):
        check(function, kind(normal(3), rate), compiled=compiled)
    assert compiled.cache_info().misses == 1
    check(function, kind(normal(3)))  # the rate is now the very object that the class holds as its default


def test_nested_containers_and_keywords():
    def function(tree, *rest, scale=1, **named):
        pair, (inner,) = tree["pair"], tree[3]
        ordered = collections.OrderedDict(b=pair.second * scale, a=[inner, None, "text"])
        return {"sum": Pair(pair.first + rest[0], ordered), (1, 2): named}

    compiled, tree = strict(function), {"pair": Pair(normal(2), normal(3)), 3: [normal(1)]}
    for keywords in ({}, {"scale": 2.5}, {"a": normal(2), "b": 1}, {"b": 1, "a": normal(2)}):
        got, want = compiled(tree, 1.0, **keywords), function(tree, 1.0, **keywords)
        assert_same(got, want)
        assert list(got[1, 2]) == list(want[1, 2])


def test_functions_and_sets_come_out_as_themselves():
    class Model:
        def method(self):
            return self

    model = Model()
    result = strict(lambda x, model: (np.sum, max, model.method, {x.ndim}, np.float32))(normal(2), model)
    assert result == (np.sum, max, model.method, {1}, np.float32)


def test_a_module_first_imported_inside_is_run_for_real(tmp_path, monkeypatch):
    source = "import numpy as np, tracejit\nweights = tracejit.grad(lambda x: (x * x).sum())(np.ones(3))"
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        from imported_late import weights

        return x * weights

    compiled = strict(function)
    assert_same(compiled(np.ones(3)), np.full(3, 2.0))
    sys.modules["imported_late"].weights += 1
    assert_same(compiled(np.ones(3)), np.full(3, 3.0))
    del sys.modules["imported_late"]


def test_attributes_that_are_not_read_cost_no_trace():
    class Model:
        @strict
        def forward(self, x):
            return x * self.weights

    for name in ("first", "second"):
        model = Model()
        model.weights, model.name, model.file = normal(3), name, sys.stdout
        assert_same(model.forward(2.0), 2.0 * model.weights)
    assert model.forward.cache_info().misses == 1


def test_questions_about_types():
    class Kind(abc.ABC):  # noqa: B024
        pass

    @Kind.register
    class Member:
        pass

    def function(x, rate):
        sized = [(hasattr(item, "__len__"), isinstance(item, typing.Iterable)) for item in (x, x.sum(), rate)]
        return sized, isinstance(Member(), Kind), isinstance(x, Kind), hasattr(x, "flags"), sys.float_info.epsilon

    check(function, normal(3), 0.5)


def test_types_stay_themselves_unless_called():
    def function(x, rest):
        kinds = float, *rest
        named = type(x).__name__, np.float32(x).sum().dtype, float32(x), float32(x).dtype.type is float32
        return kinds[0] is float, x.dtype == np.float64, type(x) is np.ndarray, np.float32(x), float(x[0]), named

    check(function, normal(3), ())
