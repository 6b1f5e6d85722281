"""The key under which compiled code is cached."""

import hashlib
import importlib.util
import sys
from functools import cache
from pathlib import Path

import llvmlite

from tracejit import config
from tracejit.ir.executable import Compilable


@cache
def _versions() -> str:
    """Return the versions that a cache key depends on.

    numba's is read from its file, because importing it would take longer than a whole warm start.
    """
    spec = importlib.util.find_spec("numba")
    try:
        numba_version = Path((spec and spec.origin) or "").with_name("_version.py").read_text()
    except (OSError, ValueError):
        numba_version = importlib.import_module("numba").__version__
    return f"{config.VERSION} {llvmlite.__version__} {sys.version} {numba_version}"


def key_of(kernel: Compilable, variant: object = 0) -> str:
    """Return a hash of the kernel's description and of every compiler's version, for one variant of its code."""
    return hashlib.sha256(f"{_versions()}{kernel.description}{variant}".encode()).hexdigest()
