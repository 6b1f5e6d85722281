"""Several processes that run one program, over mpi4py. In a single process every function here is an identity.

Each rank must make the same collectives in the same order, inside compiled functions or outside them.
"""

from __future__ import annotations

import operator
from typing import Any

from tracejit.distributed import buckets, job
from tracejit.frontend.core.trace import active_trace, run_operation

__all__ = ["all_reduce", "broadcast", "rank", "size"]


def _place() -> job.Membership:
    place, trace = job.place(), active_trace.get()
    if trace is not None and place.size > 1:  # a forked child has the rank's traces, and is no rank
        trace.guard_function.require(
            f"{trace.guard_function.constant(job.place)}() == {tuple(place)}", "the process is another"
        )
    return place


def rank() -> int:
    """Return this process's number, from 0 to size() - 1."""
    return _place().rank


def size() -> int:
    """Return how many processes the launcher started."""
    return _place().size


def _combine(name: str, tree: Any, kind: str, root: int) -> Any:
    if active_trace.get() is None:
        return buckets.combine(tree, kind, root, size(), buckets.Real())
    return run_operation(name, buckets.combine, tree, kind, root, size(), buckets.Traced())


def all_reduce(tree: Any, op: str = "sum") -> Any:
    """Return the "sum", "mean" or "max" over all ranks of nested arrays and numbers, element by element, in new arrays.

    Every rank gets the same bits. Give it all that is to be reduced at once, since it sends one bucket for each dtype.
    """
    if not isinstance(op, str) or op not in ("sum", "mean", "max"):
        raise ValueError(f"op must be 'sum', 'mean' or 'max', not {op!r}.")
    return _combine("all_reduce", tree, op, 0)


def broadcast(tree: Any, root: int = 0) -> Any:
    """Return rank `root`'s nested arrays and numbers, in new arrays.

    The others pass theirs, of the same shapes and dtypes.
    """
    if not 0 <= (root := operator.index(root)) < size():
        raise ValueError(f"root must be a rank, from 0 to {size() - 1}, but is {root}.")
    return _combine("broadcast", tree, "broadcast", root)
