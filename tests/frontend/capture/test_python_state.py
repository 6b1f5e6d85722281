"""Ordinary Python round a compiled function: it compiles, and leaves the results and the state that plain Python does.

A scenario takes a decorator, and returns all that it has observed.
"""

import contextlib
import dataclasses
import decimal
import enum
import functools
import io
import sys
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.transform import Rotation

import tracejit
from tests.support import assert_same, interpreting, strict
from tracejit.jit import zero_copy

COMPILED, REFUSED = [], []


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting():
        yield


def compiles(scenario):
    COMPILED.append(scenario)
    return scenario


def falls_back(scenario):
    REFUSED.append(scenario)
    return scenario


def module(name, source):
    exec(source, vars(made := types.ModuleType(name)))
    return made


@compiles
def identity_of_numbers(compile):
    default = 2.5

    @compile
    def norm(x, p):
        if p in (None, np.nan):
            return x * 0
        return np.abs(x).max() if p is np.inf else -x if p is default else (np.abs(x) ** p).sum()

    orders = 2.0, np.inf, float("inf"), default, float("2.5"), np.nan, float("nan"), 3.0, np.inf
    return [norm(np.array([0.5, 3.0]), p) for p in orders]


@compiles
def single_dispatch(compile):
    @dataclasses.dataclass
    class Circle:
        radius: np.ndarray

    weights, area = np.ones(2), functools.singledispatch(lambda shape: 0.0)
    area.register(Circle, lambda shape: weights * shape.radius**2)
    function = compile(lambda shape: (area(shape), area(shape.radius)))
    first = function(Circle(np.arange(2.0)))
    weights[:] = 5
    area.register(np.ndarray, np.negative)
    return first, function(Circle(np.arange(2.0)))


@compiles
def an_object_that_is_its_own_dict(compile):
    class AttrDict(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    @compile
    def step(state, x):
        state.t += state.dt
        return x * state["t"], AttrDict(t=1.0)

    state = AttrDict(t=0.0, dt=0.5)
    results = [step(state, np.ones(2)) for _ in range(3)]
    return [(x, vars(made) is made) for x, made in results], dict(state)


@compiles
def objects_that_come_to_share_a_dict(compile):
    class Record:
        count = 0.0

    @compile
    def bump(first, second):
        first.count += 1
        return second.count

    first, second = Record(), Record()
    seen = [bump(first, second) for _ in range(2)]
    second.__dict__ = first.__dict__
    return seen, bump(first, second)


@compiles
def assigning_the_dict_and_the_class(compile):
    class Training:
        @compile
        def finish(self, saved):
            self.__dict__, self.__class__ = dict(saved), Trained

    class Trained(Training):
        pass

    (model := Training()).finish({"w": np.ones(2)})
    return model.w, type(model).__name__


@compiles
def the_namespace_of_a_module(compile):
    settings = module("settings", "RATE = 0.5")
    function = compile(lambda x: (x * vars(settings).get("RATE", 1.0), "SHIFT" in dir(settings)))
    first = function(np.ones(2))
    settings.RATE = settings.SHIFT = 2.0
    return first, function(np.ones(2))


@compiles
def subclasses_as_a_registry(compile):
    class Force:
        names = ()

        def __init_subclass__(cls):
            Force.names += (cls.__name__,)

    total = compile(lambda x: sum((kind.pull * x for kind in Force.__subclasses__()), x))
    kinds, seen = [], []
    for pull in 2.0, 3.0:
        kinds.append(type("Pull", (Force,), {"pull": pull}))
        seen.append(total(np.ones(2)))
    return seen, Force.names


@compiles
def the_names_of_functions(compile):
    def power(p):
        metric = lambda x: (x**p).mean()  # noqa: E731
        metric.__name__ = f"power {p}"
        return metric

    report = compile(lambda metric, x: {metric.__name__: metric(x)})
    return [list(report(metric, np.arange(3.0)).items()) for metric in (power(1.0), power(2.0), np.sum)]


@compiles
def data_on_members_exceptions_and_fields(compile):
    class Material(enum.Enum):
        STEEL = 7.8

        def __init__(self, density):
            self.density, self.axis, self.uses = density, np.ones(2), 0

    class Diverged(Exception):
        limit = 10.0

    scale = {"by": 2.0}

    @dataclasses.dataclass
    class Sample:
        size: float = dataclasses.field(default=1.0, metadata=scale)

    @compile
    def mass(material):
        material.uses += 1
        factor = dataclasses.fields(Sample)[0].metadata["by"]
        return np.minimum(material.axis * material.density, Diverged.limit) * factor

    seen = [mass(Material.STEEL)]
    Material.STEEL.density = 8.1
    seen.append(mass(Material.STEEL))
    Diverged.limit, scale["by"] = 2.0, 3.0
    return seen, mass(Material.STEEL), Material.STEEL.uses


@compiles
def patches(compile):
    function = compile(lambda x: np.tanh(x) * abs(-2))
    before = function(np.ones(2))
    with mock.patch.object(np, "tanh", lambda x: x):
        during = function(np.ones(2))
    return before, during, function(np.ones(2))


@compiles
def an_import_inside(compile):
    @compile
    def function(x):
        try:
            import changing_settings
        except ImportError:
            return x
        return x * changing_settings.K

    seen = [function(np.ones(2))]
    for k in 2.0, 5.0:
        with mock.patch.dict(sys.modules, changing_settings=module("changing_settings", f"K = {k}")):
            seen.append(function(np.ones(2)))
    return seen


@compiles
def a_cache_that_misses_after_a_change(compile):
    class Mesh:
        level = 2

        @functools.lru_cache  # noqa: B019
        def weights(self, level):
            return np.ones(2) * self.level

        @compile
        def refine(self, x, step):
            self.level += step
            return x * self.weights(self.level)

    mesh = Mesh()
    return [mesh.refine(np.ones(2), step) for step in (1, 1, 0, 0, -1)]


@compiles
def a_cache_that_reads_a_global(compile):
    source = """
import functools, numpy as np
SCALE = 1.0
table = functools.cache(lambda n: np.ones(n) * SCALE)
apply = functools.cache(lambda function: function())
def rescaled(n):
    global SCALE
    SCALE += 1
    return table(n), apply(read)
def read(): return SCALE
"""
    rescaled = compile(module("tables", source).rescaled)
    return [rescaled(n) for n in (1, 2, 2, 3)]


@compiles
def a_sparse_method_that_sorts_its_matrix(compile):
    function = compile(lambda matrix: (matrix.sum(), matrix.data[0]))
    matrix = csr_array((np.array([1.0, 2.0, 4.0]), [1, 0, 1], [0, 3, 3]))
    return function(matrix), function(matrix), matrix.data


@compiles
def equal_sets_and_ranges(compile):
    function = compile(lambda items, span: (list(items), span.stop))
    return [function(items, span) for items, span in [({0, 8}, range(0, 3, 2)), ({8, 0}, range(0, 4, 2))]]


@compiles
def types_as_values(compile):
    return compile(lambda x, rate: [kind.__name__ for kind in map(type, (x, x[0], rate))])(np.ones(2), 0.5)


@compiles
def the_decimal_context(compile):
    function, seen = compile(lambda x: x * float(decimal.Decimal(1) / 3)), []
    for digits in 2, 9:
        with decimal.localcontext(prec=digits):
            seen += [function(np.ones(1)) for _ in range(2)]
    return seen


@compiles
def a_pure_method_of_a_class_that_can_draw(compile):
    return compile(lambda x: x @ Rotation.from_euler("z", 0.5).as_matrix())(np.eye(3))


@compiles
def effects_before_an_exception(compile):
    class Converged(Exception):
        pass

    @compile
    def step(w, log):
        try:
            w *= 0.5
            print("halved", w[0])
            if w.max() < 0.2:
                raise Converged(w.max())
        finally:
            log.append(w.sum())

    w, log = np.ones(2), []
    with contextlib.redirect_stdout(text := io.StringIO()), pytest.raises(Converged) as caught:
        while True:
            step(w, log)
    return w, log, text.getvalue(), caught.value.args


@compiles
def a_warning_that_is_an_error(compile):
    @compile
    def function(x):
        x += 1
        warnings.warn("slow", DeprecationWarning, stacklevel=1)
        x += 1

    x = np.zeros(1)
    with warnings.catch_warnings(action="ignore"):
        function(x)
    with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning):
        function(x)
    return x


@compiles
def threads_on_their_own_slots_and_keys(compile):
    slots, table, gate = [None] * 4, {}, threading.Barrier(4)

    @compile
    def job(i, x):
        slots[i] = table[i] = np.exp(np.sin(x)).mean() + i

    def work(i):
        gate.wait()
        job(i, np.zeros(200_000))

    seen = []
    for _ in range(4):
        slots[:] = [None] * 4
        table.clear()
        threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        seen.append((list(slots), sorted(table.items())))
    return seen


@compiles
def a_copy_that_depends_on_identity(compile):
    def doubled(x, convert):
        y = convert(x)
        y = y.copy() if y is x else y
        y *= 2
        return x.sum()

    converters = np.atleast_1d, np.squeeze, np.real_if_close, np.asarray_chkfinite, np.ravel
    return [compile(doubled)(np.ones(3), convert) for convert in converters]


@compiles
def deleting_what_was_absent_at_first(compile):
    class Layer:
        pass

    @compile
    def invalidate(layer, x):
        layer.saved = x
        del layer.saved
        with contextlib.suppress(AttributeError):
            del layer.norm

    invalidate(layer := Layer(), np.ones(1))
    layer.saved = layer.norm = 1.0
    invalidate(layer, np.ones(1))
    settings = module("settings", "T = 1\ndef drop():\n global T\n try: del T\n except NameError: return 'absent'")
    drop = compile(settings.drop)
    return vars(layer), drop(), drop(), hasattr(settings, "T")


@compiles
def a_cell_that_is_filled_later(compile):
    @compile
    def scaled(x):
        try:
            return x * factor
        except NameError:
            return -x

    first = scaled(np.ones(1))
    factor = 3.0
    return first, scaled(np.ones(1))


@compiles
def a_piece_with_an_effect(compile):
    calls = []
    function = compile(lambda x: np.piecewise(x, [x < 0], [lambda v: calls.append(1) or -v, 2.0]))
    return function(np.ones(2)), calls


@falls_back
def a_trap_outside(compile):
    softmax, x, errors = compile(lambda x: np.exp(x) / np.exp(x).sum()), np.array([400.0, 800.0]), []
    softmax(x - 800)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        softmax(x)
    with np.errstate(all="call", call=lambda error, flag: errors.append(error)):
        softmax(x)
    return errors


@falls_back
def a_trap_as_a_decorator(compile):
    with pytest.raises(FloatingPointError):
        compile(np.errstate(divide="raise")(lambda x: 1 / x))(np.zeros(1))


@compiles
def a_class_that_draws(compile):
    np.random.seed(0)
    function = compile(lambda points: points @ Rotation.random().as_matrix())
    return [function(np.eye(3)) for _ in range(3)]


@compiles
def a_ufunc_that_calls_python(compile):
    state = {"k": 2.0}
    curve = np.frompyfunc(lambda v: v * state["k"], 1, 1)
    function = compile(lambda x: x * curve(np.arange(3.0)).astype(float))
    first = function(np.ones(3))
    state["k"] = 5.0
    return first, function(np.ones(3))


@falls_back
def a_finalizer(compile):
    closed = []

    class Handle:
        def __del__(self):
            closed.append(True)

    @compile
    def release(owner):
        owner.handle = None
        return len(closed)

    return release(types.SimpleNamespace(handle=Handle()))


@pytest.mark.parametrize("scenario", COMPILED, ids=lambda scenario: scenario.__name__)
def test_ordinary_code_compiles_and_agrees(scenario):
    assert_same(scenario(strict), scenario(lambda function: function))


@pytest.mark.parametrize("scenario", REFUSED, ids=lambda scenario: scenario.__name__)
def test_what_is_not_modelled_runs_for_real(scenario):
    with pytest.warns(tracejit.FallbackWarning):
        observed = scenario(tracejit.compile)
    assert_same(observed, scenario(lambda function: function))
    with pytest.raises(tracejit.TraceError):
        scenario(strict)


def test_a_fallback_that_looks_for_tensors_keeps_nothing_alive():
    with mock.patch.object(zero_copy.census, "has_dlpack_arrays", lambda: True), pytest.warns(tracejit.FallbackWarning):
        assert a_finalizer(tracejit.compile) == 1


def test_a_memmap_is_known_for_one(tmp_path):
    @strict
    def centre(a):
        if isinstance(a, np.memmap):
            a = np.array(a)
        a -= a.mean()
        return a.max()

    data = np.memmap(tmp_path / "data", "f8", "w+", shape=3)
    data[:] = plain = np.array([1.0, 2.0, 3.0])
    assert (centre(data), centre(plain), data.tolist(), plain.tolist()) == (1, 1, [1, 2, 3], [-1, 0, 1])


@pytest.mark.parametrize("change", ["items[1] = x", "items.append(x)", "table['b'] = x", "del table['b']"])
def test_only_what_was_written_is_stored(change):
    """The program changes other items, as another thread might between the guards and the stores."""
    items, table = [0, 0], {"a": 0, "b": 0}
    exec(f"def function(x, items, table):\n {change}\n return x + 1", names := {})

    def meddling(boundary, *_):
        def run(*inputs):
            items[0] = table["a"] = 7
            return tracejit.pipeline.interpreted(boundary)(*inputs)

        return run

    with mock.patch.object(tracejit.pipeline, "build", meddling):
        strict(names["function"])(np.ones(1), items, table)
    assert items[0] == table["a"] == 7


def test_a_derivative_that_raises_has_its_effects():
    class Diverged(Exception):
        pass

    seen, log = np.zeros(1), []

    def loss(w):
        seen[0] += 1
        w *= 2
        log.append(w.sum())
        if w.sum() > 3:
            raise Diverged(w.sum())
        return w.sum()

    with pytest.raises(Diverged) as caught:
        tracejit.grad(loss)(w := np.ones(2))
    assert_same((seen, w, log, caught.value.args), (np.ones(1), np.full(2, 2.0), [np.float64(4)], (np.float64(4),)))


def test_a_gradient_with_effects_fills_a_cache_that_reads_only_constants():
    tables = module(
        "tables", "import functools, numpy as np\nD = 2.0\ntable = functools.cache(lambda n: np.ones(n) * D)"
    )
    log = []
    gradient = tracejit.grad(lambda w: log.append(1) or (w * tables.table(2)).sum())
    assert_same((gradient(np.ones(2)), log), (np.full(2, 2.0), [1]))


def test_a_gradient_honours_a_trap():
    gradient = tracejit.grad(lambda x: np.log(x).sum())
    with np.errstate(divide="raise"), pytest.warns(tracejit.FallbackWarning):
        assert_same(gradient(np.full(2, 2.0)), np.full(2, 0.5))
        with pytest.raises(FloatingPointError, match="divide by zero"):
            gradient(np.zeros(2))
    with np.errstate(all="call", call=print), pytest.raises(tracejit.TraceError):
        gradient(np.zeros(2))


def test_a_tuple_that_holds_itself_is_refused_where_identity_matters():
    cycle = ([],)
    cycle[0].append(cycle)
    with pytest.raises(tracejit.TraceError, match="holds itself"):
        strict(lambda pair: pair[0][0] is pair)(cycle)


def test_a_mixin_hides_nothing_of_a_later_base():
    class Mixin:
        pass

    class Base:
        def __repr__(self):
            return "base"

        def __getattribute__(self, name):
            return 3.0 if name == "gain" else object.__getattribute__(self, name)

    class Model(Mixin, Base):
        gain = 2.0

    assert_same(strict(lambda x, model: (x * model.gain, repr(model)))(np.ones(2), Model()), (np.full(2, 3.0), "base"))
