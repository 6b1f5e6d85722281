"""The instruction set, a family to a module. Importing a family registers it."""

from . import bits, conversion, floating, integer, selection, shared_atomics, tensor, transfer, warp, warpgroup
from .registry import decode

__all__ = [
    "bits",
    "conversion",
    "decode",
    "floating",
    "integer",
    "selection",
    "shared_atomics",
    "tensor",
    "transfer",
    "warp",
    "warpgroup",
]
