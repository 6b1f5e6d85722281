"""Finds a kernel in memory or on disk, or has it compiled, and maps it into the process."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm

from tracejit import config
from tracejit.ir.plan import Code
from tracejit.runtime import disk_cache
from tracejit.runtime.compilers import Compilable, Compilers, compilers

Loaded = TypeVar("Loaded")


@dataclass
class Counts:
    compiled: int = 0
    loaded: int = 0


class LoadedCode:
    """Executable for as long as this object lives."""

    def __init__(self, code: Code) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._object_code = code.object_code  # the engine reads it in place
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_code))
        self._engine.finalize_object()
        self.address, self.tasks, self.scratch_bytes = self.find(code.symbol), code.tasks, code.scratch_bytes

    def find(self, symbol: str) -> int:
        address = self._engine.get_function_address(symbol)
        assert address, symbol
        return address


_loaded: weakref.WeakValueDictionary[tuple[Path, str], Any] = weakref.WeakValueDictionary()
_recent: deque[Any] = deque(maxlen=256)  # so that `grad(f)(x)` in a loop finds its kernels again


@cache
def _versions() -> str:
    """numba's is read from its file, because importing it would take longer than a whole warm start."""
    spec = importlib.util.find_spec("numba")
    try:
        numba_version = Path((spec and spec.origin) or "").with_name("_version.py").read_text()
    except (OSError, ValueError):
        numba_version = importlib.import_module("numba").__version__
    return f"{config.VERSION} {llvmlite.__version__} {sys.version} {numba_version}"


def _key(kernel: Compilable) -> str:
    return hashlib.sha256((_versions() + kernel.description).encode()).hexdigest()


def fetch(kernel: Compilable, counts: Counts, shared: Compilers | None = None) -> Code:
    root, key = config.cache_directory(), _key(kernel)
    if code := disk_cache.read(root, key):
        counts.loaded += 1
    else:
        disk_cache.write(root, key, code := shared.compile(kernel) if shared else kernel.compile())
        counts.compiled += 1
    return code


def load(kernel: Compilable, counts: Counts, kind: Callable[[Code], Loaded], shared: Compilers | None = None) -> Loaded:
    place = config.cache_directory(), _key(kernel)
    if (loaded := _loaded.get(place)) is None:
        loaded = _loaded[place] = kind(fetch(kernel, counts, shared))
        _recent.append(loaded)
    return loaded


def load_all(kernels: Sequence[Compilable], counts: Counts, kind: Callable[[Code], Loaded]) -> list[Loaded]:
    root, distinct = config.cache_directory(), {kernel.description: kernel for kernel in kernels}
    keys = {_key(kernel): kernel for kernel in distinct.values()}
    missing = [kernel for key, kernel in keys.items() if (root, key) not in _loaded and not disk_cache.has(root, key)]
    with compilers(missing) as shared:
        loaded = {description: load(kernel, counts, kind, shared) for description, kernel in distinct.items()}
    return [loaded[kernel.description] for kernel in kernels]
