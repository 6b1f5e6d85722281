"""Random draws, as library steps on the user's own generators. A token orders them, as `streams` explains."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.extents import as_shape
from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.numbers import Number, size_of, with_numbers
from tracejit.frontend.core.overlap import strides_of
from tracejit.frontend.core.regions import rebind
from tracejit.frontend.core.trace import Trace, active_trace, current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.dispatch import call_now
from tracejit.frontend.effects.batches import SIZE_POSITIONS, batch_draws
from tracejit.frontend.effects.streams import DrawStep, MakeStep, Streams, TracedStreams
from tracejit.frontend.library import locks
from tracejit.frontend.library.generators import checkpoint, entropy, global_generator, take_back_too
from tracejit.frontend.library.patterns import is_plain
from tracejit.frontend.library.steps import TOKEN, call_step
from tracejit.frontend.operands import as_array, python_type, supported, traced_within
from tracejit.ir.graph import ArrayType, Graph, Shape, Value
from tracejit.ir.index import dense_strides
from tracejit.ir.sizes import Size

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_FOLDED_DRAWS, _MOST_FOLDED_BYTES = 32, 32 << 20
_MOST_EARLY_DRAWS, _MOST_EARLY_BYTES = 8, 1 << 20
_TAKE_BOUNDS = frozenset("seed integers randint randrange random_integers".split())  # integers that are no sizes
_REARRANGE = frozenset("shuffle permutation permuted choice".split())
_PICK = frozenset(("choice", "choices", "sample"))
_ON_STATE = frozenset(("seed", "get_state", "set_state"))
_ADVICE = "Do that outside the function, and pass in the generator or its numbers."


class Draws(Effect):
    """The effect of drawing random numbers. A call that fails a test rewinds its generators."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.streams = TracedStreams()
        self.generators: list[str] = []  # the guard function's expression for each of the user's
        self.storage: Storage | None = None  # of the token, which rolled loops carry as they do an array
        self._first: Value | None = None

    @property
    def count(self) -> int:
        return len(self.generators)

    @property
    def token(self) -> Value | None:
        """The token from the latest draw."""
        return None if self.storage is None or self.storage.value is self._first else self.storage.value

    def next_token(self) -> Value:
        """Return the token for the next draw."""
        if self.storage is None:
            self._first = self.trace.late_input(f"{self.streams.name}.token", TOKEN, (), self.streams.token)
            self.storage = Storage(self._first, (), self.trace, None)
        return self.storage.value

    def advance(self, token: Value) -> None:
        assert self.storage is not None
        rebind(self.storage, token)

    def save(self, number: int) -> None:
        """Save a generator's state as it is before the next draw, or before the open regions."""
        assert self.storage is not None
        token, outermost = self.storage.value, None
        for outermost in self.trace.open_regions():
            token = outermost.contents_before(self.storage) or token
        self.streams.save(number, int(self.trace.actual(token)))
        self.streams.sampler = outermost

    def outputs(self) -> dict[str, Value]:
        """Return the last token, so that draws happen whether or not their numbers are used."""
        return {} if self.token is None else {"last_draw": self.token}

    def rewrite(self, graph: Graph) -> Graph:
        return graph if self.token is None else batch_draws(graph)

    def _may_rewind(self) -> bool:
        return bool(self.trace.tests.sites and self.generators)

    def _takes_locks(self) -> bool:
        real = map(self.trace.guard_function.evaluate, self.generators)
        return self.trace.options.is_called and (self._may_rewind() or not all(map(locks.locks_itself, real)))

    def prologue(self) -> list[str]:
        constant, listed = self.trace.guard_function.constant, ", ".join(dict.fromkeys(self.generators))
        lines = [f"{constant(locks.hold)}({listed})"] if self._takes_locks() else []
        if self._may_rewind():
            lines.append(f"rewind = {constant(checkpoint)}({listed})")
        return lines

    def undo(self) -> list[str]:
        return ["rewind()"] if self._may_rewind() else []

    def epilogue(self) -> list[str]:
        return [f"{self.trace.guard_function.constant(locks.release)}()"] if self._takes_locks() else []


def _draws() -> Draws:
    return current_trace().effect(Draws)


def _streams() -> TracedStreams:
    return _draws().streams


def _token() -> Any:
    trace, streams = current_trace(), _streams()
    streams.name = streams.name or trace.guard_function.fresh()
    listed = ", ".join(f"{number}: {expression}" for number, expression in streams.expressions.items())
    trace.late_inputs[streams.name] = f"{trace.guard_function.constant(Streams)}({{{listed}}})"
    return Tracer.holding(_draws().next_token())


class CapturedGenerator(Facade):
    """The user's generator, which the guard function reaches by `name`; or one made in the function, which has none.

    One made from a fixed seed gives the same numbers on every call, so its first draws become constants.
    """

    __slots__ = ("_kind", "_name", "_number", "_real")
    _what = "a generator"

    def __init__(self, real: Any, name: str | None) -> None:
        self._real, self._name, self._kind = real, name, type(real)
        self._number: int | None = None

    def _attribute(self, name: str) -> Any:
        if not callable(getattr(self._kind, name, None)) or name.startswith("_") or name == "spawn":
            refuse_opaque(f"`.{name}` of a generator cannot be compiled. {_ADVICE}")
        return partial(call_method, name, self)


def captured(generator: Any) -> CapturedGenerator:
    """Return a generator as a captured one.

    `generator` is captured already, or is one that belongs to a library.
    """
    if type(generator) is CapturedGenerator:
        return generator
    return CapturedGenerator(generator, current_trace().guard_function.constant(generator))


def _number_of(generator: CapturedGenerator) -> int:
    """Return a generator's number among the call's streams, giving it one if need be."""
    if generator._number is not None:
        return generator._number
    streams, real = _streams(), generator._real
    if generator._kind not in GENERATORS:
        refuse_opaque(f"draws from a {generator._kind.__qualname__} cannot be compiled. {_ADVICE}")
    if generator._name is None:
        return _make_on_each_call(generator, partial(copy.deepcopy, real))
    if generator._name not in streams.numbers:
        number = streams.numbers[generator._name] = len(streams.generators)
        trace, expression = current_trace(), generator._name
        if not trace.options.is_called:  # a profile runs the guard function, and must leave the user's generator alone
            expression = trace.guard_function.constant(copy.deepcopy(real, streams.spares))
        elif trace.options.single_use:  # which has no guards, so its call must draw the very same numbers
            locks.hold(real)
        streams.generators[number], streams.expressions[number] = copy.deepcopy(real, streams.copies), expression
        _draws().generators.append(expression)
    generator._number = streams.numbers[generator._name]
    return generator._number


def _make_on_each_call(generator: CapturedGenerator, make: Callable[..., Any], *args: Any) -> int:
    current_trace().require_no_region("making a random generator")
    number = generator._number = len(_streams().generators)
    name, step = generator._kind.__name__, MakeStep(number, make, generator._kind)
    call_step(name, step, (_token(), *args), {}, on_draw=_draws().advance, harmless=1, keeps_integers=True)
    return number


def name_of(generator: CapturedGenerator) -> str:
    """Return the guard function's expression for it, once the program has run."""
    if generator._name is not None:
        return generator._name
    number = _number_of(generator)
    return f"{_streams().name}.generators[{number}]"


def _draw_in_guard_function(
    generator: CapturedGenerator, method: Callable[..., Any], args: tuple, kwargs: dict, shape: Shape | None = None
) -> Any:
    """Draw in the guard function, as an input of the program, which saves a step and a copy, and spares a GPU the trip
    to the host. `shape` is that of the result, if it is symbolic.
    """
    trace, streams = current_trace(), _streams()
    constant, number = trace.guard_function.constant, _number_of(generator)

    def present(x: Any) -> Any:
        return tuple(map(present, x)) if type(x) is tuple else x.current if type(x) is Number else x

    def spelled(x: Any) -> str:
        if type(x) is tuple and traced_within(x):
            return f"({', '.join(map(spelled, x))},)"
        return x.name if type(x) is Number else constant(x)

    result = method(streams.generators[number], *present(args), **{key: present(x) for key, x in kwargs.items()})
    array = np.asarray(result)
    supported(array.dtype)
    arguments = [
        streams.expressions[number],
        *map(spelled, args),
        *[f"{key}={spelled(x)}" for key, x in kwargs.items()],
    ]
    expression = f"{constant(method)}({', '.join(arguments)})"
    shape, strides = (array.shape, strides_of(array)) if shape is None else (shape, dense_strides(shape))
    expression = expression if type(result) is np.ndarray else f"{constant(np.array)}({expression})"
    value = trace.late_input(expression, ArrayType(shape, array.dtype), strides, array)
    streams.early_draws.append((trace.builder.source, ArrayType(array.shape, array.dtype)))
    streams.early_bytes += array.nbytes
    return Tracer.holding(value, strides, type(result))


def symbolic_shape(name: str, args: tuple, kwargs: dict) -> Shape | None:
    """Return the shape of a draw that fills an array, if nothing else varies and the guard function knows it."""
    size: Any
    if name in ("rand", "randn"):
        size, others = args, [*kwargs.values()]
    elif (place := SIZE_POSITIONS.get(name)) is None:
        return None
    elif place < len(args):
        size, others = args[place], [*args[:place], *args[place + 1 :], *kwargs.values()]
    else:
        size, others = kwargs.get("size"), [*args, *[x for key, x in kwargs.items() if key != "size"]]
    extents = size if type(size) is tuple else (size,)
    is_known = all(type(n) is int or (type(n) is Number and _is_argument_size(n)) for n in extents)
    return as_shape(extents) if is_known and are_plain(others) else None


def _is_argument_size(number: Number) -> bool:
    return type(number.formula) is Size and not number.comes_from_data


def _settled(x: Any) -> Any:
    """Return x with pinned numbers as themselves."""
    return tuple(map(_settled, x)) if type(x) is tuple else x.current if type(x) is Number and x.is_pinned else x


def are_plain(args: Any) -> bool:
    return all(is_plain(x) or (type(x) is tuple and all(map(is_plain, x))) or type(x) is type for x in args)


def _are_values(items: Any) -> bool:
    """Return whether a step can pick among them. Lists and objects have to stay themselves."""
    return all(_are_values(x) if type(x) is tuple else type(x) in (Tracer, Number) or is_plain(x) for x in items)


def _seed_integer(source: np.random.Generator) -> int:
    return int(source.integers(2**62))


def _seed_words(source: np.random.Generator) -> np.ndarray:
    return source.integers(2**32, size=4, dtype=np.uint32)


def _fresh_seed(kind: type) -> Any:
    source = CapturedGenerator(entropy(), f"{current_trace().guard_function.constant(entropy)}()")
    return draw("entropy", _seed_integer if kind is random.Random else _seed_words, source)


def _is_fixed(args: Any) -> bool:
    return all(x.is_pinned if type(x) is Number else x.known for x in traced_within(args))


class DrawCall(NamedTuple):
    """The call `method(generator, *args, **kwargs)`. If it has a `shape`, it gives that and cannot fail."""

    name: str
    method: Callable[..., Any]
    generator: CapturedGenerator
    args: tuple
    kwargs: dict
    shape: Shape | None = None

    def shares_generator(self, other: DrawCall) -> bool:
        return _number_of(self.generator) == _number_of(other.generator)

    def is_like(self, other: DrawCall) -> bool:
        """Return whether the two are equal on every call."""

        def key(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(key, x))
            return x.name if type(x) is Number else id(x) if type(x) is Tracer else (type(x), repr(x))

        first, second = (key((x.args, tuple(x.kwargs.items()))) for x in (self, other))
        return self.method == other.method and first == second and self.shares_generator(other)

    def traced(self) -> Any:
        """Trace the call. A rolled loop may make it ahead."""
        trace = current_trace()
        ahead = trace.region and trace.loops.scopes[-1].draws
        return ahead.draw(self) if ahead else make_draw(self)


def _require_rolled(generator: CapturedGenerator) -> None:
    """Give up the open regions unless all belong to rolled loops. A generator's first draws must not be constants."""
    trace = current_trace()
    if len([*trace.open_regions()]) > len(trace.loops.scopes):
        trace.require_no_region("a random draw")
    if trace.region is not None and generator._name is None and generator._number is None:
        trace.loops.choices.folds_draws = False
        trace.loops.start_again()


def draw(name: str, method: Callable[..., Any], generator: CapturedGenerator, /, *args: Any, **kwargs: Any) -> Any:
    """Trace method(generator, *args, **kwargs)"""
    _require_rolled(generator)
    is_python = generator._kind is random.Random
    if name == "seed" and all(x is None for x in (*args, *kwargs.values())):
        args, kwargs = (_fresh_seed(generator._kind),), {}
    if name == "shuffle" and args and python_type(args[0]) is not np.ndarray:
        return _shuffle_list(method, generator, *args, **kwargs)
    if is_python and name in _PICK and args and type(args[0]) in (list, tuple) and not _are_values(args[0]):
        picked = draw(name, method, generator, range(len(args[0])), *args[1:], **kwargs)
        return args[0][picked] if name == "choice" else [args[0][position] for position in picked]
    args, kwargs = with_numbers(args), {key: with_numbers(item) for key, item in kwargs.items()}
    sizes = [args[2 * (name in _TAKE_BOUNDS) :], kwargs.get("size")]
    for size in traced_within(sizes):
        if type(size) is Number and isinstance(size, int | np.integer):
            size_of(size)  # which pins it, until it first changes
    args, kwargs = _settled(args), {key: _settled(item) for key, item in kwargs.items()}
    return DrawCall(name, method, generator, args, kwargs).traced()


def make_draw(call: DrawCall) -> Any:
    """Trace a draw as a constant, as an input or as a step."""
    (name, method, generator, args, kwargs, shape), streams = call, _streams()
    affordable = streams.folded_draws < _MOST_FOLDED_DRAWS and streams.folded_bytes < _MOST_FOLDED_BYTES
    is_constant = generator._name is None and generator._number is None and name != "seed"
    if is_constant and affordable and _is_fixed([args, kwargs]):
        result = call_now(name, partial(method, generator._real), args, kwargs)
        streams.folded_draws += 1
        streams.folded_bytes += getattr(result, "nbytes", 0)
        return result
    harmless = _harmless_arguments(name, generator._kind, args, kwargs)
    # Early draws are all in memory at once, which a long loop's numbers had better not be.
    has_room = len(streams.early_draws) < _MOST_EARLY_DRAWS and streams.early_bytes < _MOST_EARLY_BYTES
    is_early = generator._name and _draws().token is None and has_room and current_trace().region is None
    if is_early and harmless and name not in _ON_STATE:
        if are_plain([*args, *kwargs.values()]):
            return _draw_in_guard_function(generator, method, args, kwargs)
        is_sized = shape is not None and all(map(_is_argument_size, traced_within(args)))
        if (shape := shape if is_sized else symbolic_shape(name, args, kwargs)) is not None:
            return _draw_in_guard_function(generator, method, args, kwargs, shape)
    step, token = DrawStep(_number_of(generator), method), _token()
    _draws().save(step.number)
    return call_step(
        name, step, (token, *args), kwargs, on_draw=_draws().advance, harmless=harmless, keeps_integers=True
    )


def _harmless_arguments(name: str, kind: type, args: tuple, kwargs: dict) -> int:
    """Return how many leading arguments of a draw may hold anything, as in `purity`, counting the token.

    What is picked from a list may be of any type.
    """
    if kind is random.Random:
        return int(name == "random")
    if name in _REARRANGE and args and python_type(args[0]) is not int:
        return 2 if type(args[0]) is Tracer and args[0].shape else 0
    return int(name != "bytes" and "a" not in kwargs)


@dataclass(frozen=True)
class _ShuffledRange:
    method: Callable[..., Any]

    def __call__(self, generator: Any, count: int) -> np.ndarray:
        self.method(generator, order := list(range(count)))
        return np.array(order, np.int64)


def _shuffle_list(
    method: Callable[..., Any], generator: CapturedGenerator, items: Any, *rest: Any, **more: Any
) -> None:
    message = "this shuffle cannot be compiled. Shuffle an array, or a list of numbers of one type."
    if rest or more or type(items) is not list:
        refuse(message)
    order, kinds = draw("permutation", _ShuffledRange(method), generator, len(items)), {*map(python_type, items)}
    if order.known:
        items[:] = [items[position] for position in order.tolist()]
    elif kinds <= {int} or kinds == {float}:
        items[:] = [Tracer.holding(as_array(item).read(), (), python_type(items[0])) for item in as_array(items)[order]]
    else:
        refuse(message)


def call_method(name: str, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    generator = captured(generator)
    return run_operation(name, draw, name, getattr(generator._kind, name), generator, *args, **kwargs)


@dataclass(frozen=True)
class _Wrapping:
    kind: type
    bits: type

    def __call__(self, *seed: Any) -> Any:
        return self.kind(self.bits(*seed))


class _Bits(Facade):
    """A bit generator made in the function, such as PCG64(seed). All it can do is be wrapped, once."""

    __slots__ = ("_kind", "_recipes")
    _what = "a bit generator"

    def __init__(self, kind: type, seed: Any = None) -> None:
        self._kind, self._recipes = kind, [(kind, seed)]


def _make(make: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if active_trace.get() is None:
        return make(*args, **kwargs)
    seeds = [*args, *kwargs.values()]
    if len(seeds) > 1 or kwargs.keys() - {"seed", "x", "bit_generator"}:
        make(*args, **kwargs)  # which says what is wrong
    seed: Any = seeds[0] if seeds else None
    if type(seed) is CapturedGenerator and make is np.random.default_rng and seed._kind is kind:
        return seed
    if type(seed) is _Bits:
        if not seed._recipes:
            refuse(f"two generators on one bit generator cannot be compiled. {_ADVICE}")
        bits, seed = seed._recipes.pop()
        make = _Wrapping(kind, bits)
    if (
        issubclass(python_type(seed), int | np.integer)
        and _is_fixed(seed)
        and current_trace().loops.choices.folds_draws
    ):
        return CapturedGenerator(make(int(seed)), None)
    generator = CapturedGenerator(None, None)
    generator._kind = kind
    seed = run_operation(kind.__name__, _fresh_seed, kind) if seed is None else seed
    run_operation(kind.__name__, _make_on_each_call, generator, make, seed)
    return generator


class _Constructor(Facade):
    """Stands for a class of generators. The real one would make generators that the trace cannot see."""

    __slots__ = ("_make", "_real")
    _what, _kind = "a class of generators", type

    def __init__(self, real: type, make: Callable[..., Any]) -> None:
        self._real, self._make = real, make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._make(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    def __or__(self, other: Any) -> Any:
        return self._real | (other._real if type(other) is _Constructor else other)

    __ror__ = __or__


def random_stand_in(member: Any, name: str) -> Any:
    """Return the stand-in for a member of `numpy.random` or `random`. None if there is none."""
    if member is np.random.default_rng:
        return partial(_make, member, np.random.Generator)
    if member in GENERATORS:
        return _Constructor(member, partial(_make, member, member))
    if isinstance(member, type):
        return _Constructor(member, partial(_Bits, member)) if issubclass(member, np.random.BitGenerator) else None
    if type(owner := getattr(member, "__self__", None)) in GENERATORS:
        take_back_too(owner)  # a dry run is given the member itself
        return partial(call_method, member.__name__, owner)
    if getattr(member, "__qualname__", "").partition(".")[0] in ("Generator", "RandomState", "Random"):
        return partial(call_method, name)
    name = {"ranf": "random_sample", "sample": "random_sample"}.get(name, name)
    return partial(call_method, name, global_generator()) if hasattr(global_generator(), name) else None
