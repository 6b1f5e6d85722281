"""Finds a kernel in memory or on disk, or has it compiled, and maps it into the process."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm

from tracejit import config
from tracejit.ir.executable import Code, Compilable
from tracejit.runtime import disk_cache
from tracejit.runtime.cache_keys import key_of
from tracejit.runtime.compilers import Compilers, compilers
from tracejit.runtime.shells import fetch_shell

Loaded = TypeVar("Loaded")


@dataclass
class Counts:
    compiled: int = 0
    loaded: int = 0


class _Linker:
    """A linker that a few kernels share.

    LLVM's linker weighs several times as much as a kernel, so a few kernels share one, and are freed together.
    """

    def __init__(self) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self.engine = llvm.create_mcjit_compiler(module := llvm.parse_assembly(""), machine)
        self.engine.remove_module(module)  # compiling even this would page in megabytes of LLVM
        self.objects: dict[str, bytes] = {}  # by symbol; the engine reads them in place


_KERNELS_PER_LINKER = 16
_newest_linker: deque[_Linker] = deque(maxlen=1)


def _linked(code: Code) -> _Linker:
    """Link object code into the process.

    Threads take the linker out while they use it.
    """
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
        self.address, self.tasks, self.scratch_bytes = self.find(code.symbol), code.tasks, code.scratch_bytes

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


def fetch(kernel: Compilable, counts: Counts, shared: Compilers | None = None) -> Code:
    root, key = _root(), key_of(kernel)
    if code := disk_cache.read(root, key):
        counts.loaded += 1
    else:
        disk_cache.write(
            root, key, code := shared.compile(kernel) if shared is not None else kernel.compile(fetch_shell)
        )
        counts.compiled += 1
    return code


def load(kernel: Compilable, counts: Counts, kind: Callable[[Code], Loaded], shared: Compilers | None = None) -> Loaded:
    place = _root(), key_of(kernel)
    if (loaded := _loaded.get(place)) is None:
        loaded = _loaded[place] = kind(fetch(kernel, counts, shared))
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
    root, distinct = _root(), {kernel.description: kernel for kernel in kernels}
    keys = {key_of(kernel): kernel for kernel in distinct.values()}
    missing = [kernel for key, kernel in keys.items() if (root, key) not in _loaded and not disk_cache.has(root, key)]
    loaded: dict[str, Loaded] = {}
    with compilers(missing) as shared:
        for description, kernel in distinct.items():
            report(len(loaded), len(distinct))
            loaded[description] = load(kernel, counts, kind, shared)
    return [loaded[kernel.description] for kernel in kernels]
