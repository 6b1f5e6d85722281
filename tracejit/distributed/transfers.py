"""Combines one array from each rank."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tracejit.distributed import job
from tracejit.errors import Source

_MOST_SENT = 1 << 22  # bytes in one message, for which MPI needs as much again to work in
_MOST_GATHERED = 1 << 24
# Those with a derivative, and the one that carries each one's cotangents.
_TRANSPOSED = {"sum": "sum", "broadcast": "sum at root", "sum at root": "broadcast"}


@dataclass(frozen=True)
class Transfer:
    """One bucket of a collective. `description` is what the ranks must agree on: the call, then each leaf."""

    kind: str
    root: int
    description: tuple[str, ...] = field(repr=False)
    source: Source = field(repr=False, compare=False)

    @property
    def name(self) -> str:
        return "broadcast" if self.kind == "broadcast" else "all_reduce"

    @cached_property
    def _digest(self) -> Any:
        return hashlib.blake2b("\n".join(self.description).encode(errors="replace"), digest_size=16)

    def derived(self, transposed: bool) -> Transfer | None:
        if self.kind not in _TRANSPOSED:
            return None
        call, *leaves = self.description
        description = f"the {'gradient' if transposed else 'derivative'} of {call.removeprefix('the derivative of ')}"
        return replace(
            self, kind=_TRANSPOSED[self.kind] if transposed else self.kind, description=(description, *leaves)
        )

    def imagine(self, x: np.ndarray) -> np.ndarray:
        place = job.place()
        if self.kind in ("max", "broadcast"):
            return x
        return x * np.array(place.size * (self.kind == "sum" or place.rank == self.root)).astype(x.dtype)

    def perform(self, x: np.ndarray, origin: int, out: np.ndarray) -> None:
        ours = job.current()
        assert ours is not None and out.flags.c_contiguous
        bucket, digest = (
            f"a bucket of {x.dtype.name}{list(x.shape)}",
            self._digest.copy(),
        )  # under vmap it has more axes
        digest.update(bucket.encode())
        tag = digest.digest() + origin.to_bytes(job.TAG_BYTES - digest.digest_size, "little", signed=True)
        sent, received = np.ascontiguousarray(x).reshape(-1), out.reshape(-1)
        most_bytes = _MOST_GATHERED // ours.place.size if self.kind == "max" else _MOST_SENT
        count = max(most_bytes // x.itemsize, 1)
        with ours.meeting(tag, (*self.description, bucket), self.source) as communicator:
            for start in range(0, x.size, count):
                piece = slice(start, start + count)
                _SENDERS[self.kind](ours, communicator, self.root, sent[piece], received[piece])


def _sum(ours: job.Job, communicator: Any, root: int, x: np.ndarray, out: np.ndarray) -> None:
    if x.dtype.kind == "c":
        x, out = x.view(x.real.dtype), out.view(x.real.dtype)
    elif x.dtype.kind == "i":  # in C only unsigned sums wrap
        x, out = x.view(f"u{x.itemsize}"), out.view(f"u{x.itemsize}")
    ours.wait(communicator.Iallreduce(x, out, ours.mpi.SUM), is_transfer=True)


def _sum_at_root(ours: job.Job, communicator: Any, root: int, x: np.ndarray, out: np.ndarray) -> None:
    _sum(ours, communicator, root, x, out)
    if ours.place.rank != root:
        out[...] = 0


def _broadcast(ours: job.Job, communicator: Any, root: int, x: np.ndarray, out: np.ndarray) -> None:
    if ours.place.rank == root:
        out[...] = x
    ours.wait(communicator.Ibcast(out.view(np.uint8), root), is_transfer=True)


def _max(ours: job.Job, communicator: Any, root: int, x: np.ndarray, out: np.ndarray) -> None:
    """Take the maximum over all ranks.

    MPI's own may lose a NaN, on some ranks only, and knows neither complex numbers nor 16-bit floats.
    """
    gathered = np.empty((ours.place.size, x.size), x.dtype)
    ours.wait(communicator.Iallgather(x.view(np.uint8), gathered.view(np.uint8)), is_transfer=True)
    with np.errstate(all="ignore"):
        np.maximum.reduce(gathered, out=out)


_SENDERS: dict[str, Callable[..., None]] = {
    "sum": _sum,
    "sum at root": _sum_at_root,
    "broadcast": _broadcast,
    "max": _max,
}
