"""What identifies a piece of generated code."""

import hashlib
from functools import cache
from pathlib import Path

from tracejit.ir.target import Target


@cache
def _generator_digest() -> str:
    """Return a hash of the code generator's source.

    Any edit to the code generator changes every key, released or not.
    """
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*(package / "codegen").rglob("*.py"), *(package / "ir").rglob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def describe(text: str, target: Target | None) -> str:
    """Return all that this package contributes to the object code for `text`."""
    return f"{text}\n{target}\n{_generator_digest()}"


def kernel_name(description: str) -> str:
    """Return the symbol of a kernel.

    Two different kernels must never share a symbol.
    """
    return "kernel_" + hashlib.sha256(description.encode()).hexdigest()[:16]
