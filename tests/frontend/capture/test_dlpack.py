"""Other libraries' arrays in main memory, played by classes that speak nothing but DLPack."""

import dataclasses
import functools
import gc
import importlib.util
import os
import sys
import threading
import types
import warnings
import weakref
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, normal, run_python, strict
from tracejit import foreign, nn, optim

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(eq=False)
class Exporter:
    array: np.ndarray
    device: int = 1

    def __dlpack__(self, **options):
        if self.array.dtype != ml_dtypes.bfloat16:
            return self.array.__dlpack__(**options)
        foreign.tensor_in(capsule := self.array.view(np.uint16).__dlpack__(**options)).code = foreign.DLPACK_BFLOAT
        return capsule

    def __dlpack_device__(self):
        return self.device, 0


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


@pytest.fixture
def interpreted():
    with interpreting():
        yield


@pytest.fixture(params=["compiled", "fallback", "disabled"])
def wrap(request, monkeypatch, interpreted):
    """A decorator for each way in which a call can run."""

    def falling_back(function):
        def refused(*args, **kwargs):
            os.getpid()
            return function(*args, **kwargs)

        return tracejit.compile(refused)

    monkeypatch.setenv("TRACEJIT_DISABLE", str(int(request.param == "disabled")))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tracejit.FallbackWarning)
        yield falling_back if request.param == "fallback" else strict


def increment(x):
    x += 1
    return x


def test_a_kernel_reads_and_writes_the_exporters_own_memory(device):
    compiled, base = strict(lambda x, y: increment(x) * y, device), np.zeros((4, 6), np.float32)
    for count in (1, 2):
        y = normal(3, 4, dtype=np.float32, seed=count)
        assert_same(compiled(Exporter(base[:, ::2].T), OldExporter(y)), y * count)
    assert base.tolist() == [[2, 0] * 3] * 4
    assert compiled.cache_info()[:2] == (1, 1)


@pytest.mark.parametrize("kind", [Exporter, OldExporter])
def test_layouts_and_dtypes(wrap, kind):
    base, compiled = normal(4, 6), wrap(lambda x: (x + x, x.dtype.name, isinstance(x, np.ndarray)))
    arrays = [base.T, base[::-1, 1::2], base[:0], np.array(2.5), base > 0, base * 1j]
    for array in arrays + [base.T.astype(dtype) for dtype in (np.int8, np.float16, ml_dtypes.bfloat16)]:
        assert_same(compiled(kind(array)), (array + array, array.dtype.name, True))


def test_one_that_is_returned_comes_back_as_a_view_and_one_that_is_stored_stays_itself(wrap):
    def shuffle(pair, state, log):
        state["a"], state["b"] = state["b"], increment(state["a"])
        log.append(pair.first)
        return pair, [pair.first[1:]], np.asarray(state["b"])

    a, b, c = (Exporter(normal(3, seed=seed)) for seed in range(3))
    state, log = {"a": a, "b": b}, [b]
    result = wrap(shuffle)(Pair(c, (c, 1)), state, log=log)
    assert_same(result, (Pair(c.array, (c.array, 1)), [c.array[1:]], normal(3) + 1))
    assert np.shares_memory(result[1][0], c.array) and np.shares_memory(result[2], a.array)
    assert (state, log) == ({"a": b, "b": a}, [b, c])


GLOBAL = Exporter(np.ones(2))


def helper(x, default=Exporter(np.full(2, 2.0))):  # noqa: B008
    return x + GLOBAL.sum() + default


class Model:
    __slots__ = ("__dict__", "slot")
    shared = Exporter(np.full(2, 3.0))

    def __init__(self):
        self.slot, self.layers = Exporter(np.full(2, 4.0)), deque([(Exporter(np.full(2, 5.0)),)])

    @property
    def total(self):
        return self.shared + self.slot + self.layers[0][0]


def test_captured_ones_are_never_stale_and_are_left_in_place(wrap, monkeypatch):
    model, cell, space = Model(), Exporter(np.zeros(2)), types.SimpleNamespace(x=Exporter(np.full(2, 7.0)))
    bound, layer = functools.partial(np.add, Exporter(np.full(2, 6.0))), model.layers[0]
    compiled = wrap(lambda x: bound(helper(x)) + model.total + increment(cell) + space.x)
    assert_same(compiled(np.zeros(2)), np.full(2, 30.0))
    monkeypatch.setitem(globals(), "GLOBAL", Exporter(np.zeros(2)))
    assert_same(compiled(np.zeros(2)), np.full(2, 29.0))
    held = GLOBAL, *helper.__defaults__, Model.shared, model.slot, cell, space.x, *bound.args, *layer
    assert {*map(type, held)} == {Exporter} and model.layers[0] is layer


def test_they_are_put_back_after_an_error(wrap):
    def fail(outer):
        raise KeyError(len(outer.pop()))

    inner = [x := Exporter(np.ones(2))]
    with pytest.raises(KeyError):
        wrap(fail)([inner])
    assert inner == [x]


def test_threads_that_share_one_in_numpy_all_see_its_view(monkeypatch):
    monkeypatch.setenv("TRACEJIT_DISABLE", "1")
    state, started, ended = {"w": (w := Exporter(np.ones(2)))}, threading.Event(), threading.Event()

    @strict
    def read(before):
        before()
        return state["w"].sum()

    def start_the_other():
        futures.append(pool.submit(read, lambda: (started.set(), ended.wait(60))))
        started.wait(60)

    with ThreadPoolExecutor(1) as pool:
        futures = []
        first = read(start_the_other)
        ended.set()
        assert (first, futures[0].result()) == (2, 2)
    assert state == {"w": w}


def test_one_that_may_be_read_only_is_never_written(wrap):
    compiled, locked = wrap(increment), np.zeros(2)
    locked.flags.writeable = False
    compiled(Exporter(np.zeros(2)))
    for exporter in (Exporter(locked), OldExporter(np.zeros(2))):
        with pytest.raises(ValueError, match="read-only"):
            compiled(exporter)
        assert not exporter.array.any()


def test_overlap_with_an_array_is_seen(wrap):
    def write_then_read(a, b):
        return increment(a).sum() + b

    compiled = wrap(write_then_read)
    for first, second in [(np.s_[:], np.s_[:]), (np.s_[:], np.s_[2:5]), (np.s_[:3], np.s_[3:]), (np.s_[1:], np.s_[1:])]:
        ours, theirs = np.arange(6.0), np.arange(6.0)
        assert_same(compiled(ours[first], Exporter(ours[second])), write_then_read(theirs[first], theirs[second]))
        assert_same(ours, theirs)


def test_overlap_that_cannot_be_traced_runs_in_numpy(interpreted):
    base, compiled = np.arange(4.0), tracejit.compile(lambda a, b: increment(a) + b)
    with pytest.warns(tracejit.FallbackWarning, match="overlaps"):
        assert compiled(Exporter(base[1:]), Exporter(base[:-1])).tolist() == [2, 5, 7]


def test_the_rest_of_the_interface_takes_them(interpreted):
    x = normal(3)
    exporter = Exporter(x.copy())
    assert_same(tracejit.grad(lambda p: (p["x"] ** 2).sum())({"x": exporter}), {"x": 2 * x})
    assert_same(tracejit.vjp(np.square, exporter)[1](exporter), (2 * x * x,))
    assert_same(tracejit.jvp(np.square, [exporter], [exporter]), (x * x, 2 * x * x))
    assert_same(tracejit.vmap(np.square)(exporter), x * x)
    assert_same(nn.relu(exporter), np.maximum(x, 0))
    frozen, (view,) = tracejit.freeze([exporter]), tracejit.to_device([exporter], "cpu")
    optim.sgd([exporter], [Exporter(x)], optim.sgd_state([exporter]), rate=0.5, momentum=0.9)
    assert_same((exporter.array, view, frozen), (x / 2, x / 2, (x,)))


def test_they_move_to_the_gpu(cuda):
    assert_same(np.asarray(tracejit.to_device(Exporter(normal(3, 2).T), cuda)), normal(3, 2).T)


def test_one_that_cannot_be_seen_says_why(monkeypatch):
    elsewhere, text, halves = Exporter(np.ones(2), 8), Exporter(np.array(["a"])), np.ones(2, ml_dtypes.bfloat16)
    for exporter, words in [(elsewhere, "neither in main memory"), (text, "cannot be seen")]:
        with pytest.raises(tracejit.TraceError, match=words):
            strict(increment)(exporter)
        with pytest.raises(BufferError, match=words):
            tracejit.freeze(exporter)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(BufferError, match="ml_dtypes"):
        tracejit.to_device(Exporter(halves), "cpu")


def test_they_are_not_kept_alive(wrap):
    compiled, exporter = wrap(lambda xs: xs[0] * 2), Exporter(np.ones(2))
    references = weakref.ref(exporter), weakref.ref(exporter.array)
    compiled([exporter])
    del exporter
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_jax_arrays_are_read_and_never_written():
    if importlib.util.find_spec("jax") is None:
        pytest.skip("needs JAX")
    program = """
import jax.numpy as jnp, numpy as np, pytest, tracejit
x = jnp.arange(4.0)
view = tracejit.to_device(x, "cpu")
assert view.ctypes.data == x.unsafe_buffer_pointer() and not view.flags.writeable
print(tracejit.compile(np.square, strict=True)(x.astype(jnp.bfloat16)).astype(float))
with pytest.raises(ValueError, match="read-only"):
    tracejit.compile(lambda x: np.negative(x, out=x))(x)
"""
    assert run_python(program, JAX_PLATFORMS="cpu").stdout == "[0. 1. 4. 9.]\n"


def test_importing_tracejit_imports_no_such_library():
    program = "import sys, tracejit; print({'torch', 'jax', 'ml_dtypes'} & set(sys.modules))"
    assert run_python(program).stdout == "set()\n"


def test_code_that_was_written_for_the_other_library_is_told_what_it_got(wrap):
    compiled = wrap(lambda x: x.array)
    with pytest.raises(AttributeError, match="sees tensors and other libraries' arrays as NumPy arrays"):
        compiled(Exporter(np.ones(2)))
    with pytest.raises(AttributeError) as caught:
        compiled(np.ones(2))
    assert "tensors" not in "".join(getattr(caught.value, "__notes__", ()))


def test_a_fallback_sees_one_that_is_stored_later():
    model = types.SimpleNamespace(w=np.ones(3))
    compiled = tracejit.compile(lambda x: (x.base, type(model.w))[1])
    with pytest.warns(tracejit.FallbackWarning):
        compiled(np.ones(3))
    model.w = stored = Exporter(np.arange(3.0))
    assert compiled(np.ones(3)) is np.ndarray and model.w is stored


def test_a_fallback_looks_for_them_only_once_such_a_library_is_loaded():
    code = """
import sys, types, warnings, numpy as np, scipy.special, tracejit
from unittest import mock
warnings.simplefilter("ignore")
held = [np.ones(1)]
compiled = tracejit.compile(lambda x: (x.base, type(held[0]).__name__)[1])
with mock.patch.object(tracejit.jit.zero_copy, "run_on_views", None):
    print(compiled(np.ones(1)))
class Tensor:
    __dlpack__ = np.ones(1).__dlpack__
sys.modules["tensors"], held[0] = types.ModuleType("tensors"), Tensor()
print(compiled(np.ones(1)))
"""
    assert run_python(code).stdout.split() == ["ndarray"] * 2
