"""Keeps the shell that numba lowers for every CPU kernel, so that only a machine's first compile imports numba."""

from tracejit import config
from tracejit.ir.executable import Code, Compilable
from tracejit.runtime import disk_cache
from tracejit.runtime.cache_keys import key_of

_in_memory: dict[str, Code] = {}


def fetch_shell(shell: Compilable) -> Code:
    """Return a shell from memory or from disk, or else have numba lower it."""
    if (key := key_of(shell)) not in _in_memory:
        root = config.cache_directory()
        if (code := disk_cache.read(root, key, "shell")) is None:
            disk_cache.write(root, key, code := shell.compile(), "shell")
        _in_memory[key] = code
    return _in_memory[key]
