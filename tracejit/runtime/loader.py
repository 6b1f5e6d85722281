"""Finds a kernel in memory or on disk, or has it compiled, and maps it into the process."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import llvmlite.binding as llvm

from tracejit import config
from tracejit.ir.executable import Code, Compilable, Executable
from tracejit.ir.plan import Launch
from tracejit.ir.sizes import holds
from tracejit.runtime import disk_cache
from tracejit.runtime.cache_keys import key_of
from tracejit.runtime.compilers import Compilers, compilers
from tracejit.runtime.shells import fetch_shell

_MOST_VARIANTS = 24  # that are searched in turn. Any further one is filed under its exact sizes


class HasCode(Protocol):
    code: Code  # perhaps without the object code


Loaded = TypeVar("Loaded", bound=HasCode)
# A kernel's code, and under (kernel, sizes) that of each launch which it does not suit.
Kernels = Mapping[Any, Loaded]


@dataclass
class Counts:
    compiled: int = 0
    loaded: int = 0


class _Linker:
    """A linker that a few kernels share and are freed with, since it takes several times a kernel's memory."""

    def __init__(self) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self.engine = llvm.create_mcjit_compiler(module := llvm.parse_assembly(""), machine)
        self.engine.remove_module(module)  # compiling even this would page in megabytes of LLVM
        self.objects: dict[str, bytes] = {}  # by symbol; the engine reads them in place


_KERNELS_PER_LINKER = 16
_newest_linker: deque[_Linker] = deque(maxlen=1)


def _linked(code: Code) -> _Linker:
    """Link object code into the process. A thread takes the linker out of the queue while it uses it."""
    try:
        linker = _newest_linker.pop()
    except IndexError:
        linker = _Linker()
    if code.symbol in linker.objects or len(linker.objects) == _KERNELS_PER_LINKER:
        linker = _Linker()
    linker.objects[code.symbol] = code.object_code
    linker.engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_code))
    linker.engine.finalize_object()
    _newest_linker.append(linker)
    return linker


class LoadedCode:
    """A kernel's machine code, which can run for as long as this object lives."""

    def __init__(self, code: Code) -> None:
        self._linker = _linked(code)
        self.address, self.code = self.find(code.symbol), code._replace(object_code=b"")

    def find(self, symbol: str) -> int:
        address = self._linker.engine.get_function_address(symbol)
        assert address, symbol
        return address


_loaded: weakref.WeakValueDictionary[tuple[Path, str], Any] = weakref.WeakValueDictionary()
_recent: deque[Any] = deque(maxlen=256)  # so that `grad(f)(x)` in a loop finds its kernels again
_other_root: ContextVar[Path | None] = ContextVar("root", default=None)


def _root() -> Path:
    return _other_root.get() or config.cache_directory()


@contextlib.contextmanager
def elsewhere(root: Path) -> Iterator[None]:
    """Enclose code that has its disk cache at `root`, and no kernel in memory yet."""
    token = _other_root.set(root)
    try:
        yield
    finally:
        _other_root.reset(token)
        for place in [place for place in _loaded if place[0] == root]:
            _loaded.pop(place, None)


def _values(kernel: Compilable) -> Mapping[str, int]:
    return getattr(kernel, "values", {})


def _key(kernel: Compilable) -> str:
    """Return the key of the first variant of a kernel's code that suits its sizes, or else of the first vacant one."""
    if not (values := _values(kernel)):
        return key_of(kernel)
    for variant in range(_MOST_VARIANTS):
        loaded = _loaded.get(place := (_root(), key_of(kernel, variant)))
        code = disk_cache.read(*place) if loaded is None else loaded.code
        if code is None or holds(code.guards, values):
            return place[1]
    return key_of(kernel, values)


def fetch(kernel: Compilable, counts: Counts, shared: Compilers | None = None) -> Code:
    return _fetch(kernel, _key(kernel), counts, shared)


def _fetch(kernel: Compilable, key: str, counts: Counts, shared: Compilers | None) -> Code:
    # Another process may just have filled the vacancy.
    if (code := disk_cache.read(_root(), key)) and (not code.guards or holds(code.guards, _values(kernel))):
        counts.loaded += 1
        return code
    code = shared.compile(kernel) if shared is not None else kernel.compile(fetch_shell)
    disk_cache.write(_root(), key, code)
    counts.compiled += 1
    return code


def load(kernel: Compilable, counts: Counts, kind: Callable[[Code], Loaded], shared: Compilers | None = None) -> Loaded:
    place = _root(), _key(kernel)
    if (loaded := _loaded.get(place)) is None:
        loaded = _loaded[place] = kind(_fetch(kernel, place[1], counts, shared))
        if _other_root.get() is None:
            _recent.append(loaded)
    return loaded


def load_all(
    kernels: Sequence[Compilable],
    counts: Counts,
    kind: Callable[[Code], Loaded],
    report: Callable[[int, int], None] = lambda done, total: None,
) -> list[Loaded]:
    """Load these kernels in order, compiling those that are not cached.

    Each is preceded by a `report` of how many are done.
    """
    names = [(kernel.description, *_values(kernel).values()) for kernel in kernels]
    root, distinct = _root(), dict(zip(names, kernels))
    keys = {_key(kernel): kernel for kernel in distinct.values()}
    missing = [kernel for key, kernel in keys.items() if (root, key) not in _loaded and not disk_cache.has(root, key)]
    loaded: dict[tuple, Loaded] = {}
    with compilers(missing) as shared:
        for name, kernel in distinct.items():
            report(len(loaded), len(distinct))
            loaded[name] = load(kernel, counts, kind, shared)
    return [loaded[name] for name in names]


def load_kernels(
    executable: Executable, counts: Counts, kind: Callable[[Code], Loaded], report: Callable[[int, int], None]
) -> Kernels[Loaded]:
    """Load the code for every step of a plan. The guards of that code become guards of the plan."""
    kernels: dict[Any, Any] = dict(config.staggered(list(executable.kernels.items())))
    found: dict[Any, Loaded] = dict(zip(kernels, load_all(list(kernels.values()), counts, kind, report)))
    variants = {key: [loaded] for key, loaded in found.items() if loaded.code.guards}
    for key in variants:
        is_suited = holds(found[key].code.guards, dict(kernels[key].sizes))
        assert is_suited
    for launch in executable.plan.steps() if variants else ():
        if type(launch) is Launch and (tried := variants.get(launch.kernel)):
            sizes = dict(launch.sizes)
            if (suited := next((each for each in tried if holds(each.code.hard_guards, sizes)), None)) is None:
                tried.append(suited := load(kernels[launch.kernel].for_launch(launch), counts, kind))
                is_suited = holds(suited.code.hard_guards, sizes)
                assert is_suited
            if suited is not tried[0]:
                found[launch.kernel, launch.sizes] = suited
    return found


def code_for(launch: Launch, kernels: Kernels[Loaded]) -> Loaded:
    """Return the loaded code that a launch runs."""
    return (kernels.get((launch.kernel, launch.sizes)) if launch.sizes else None) or kernels[launch.kernel]
