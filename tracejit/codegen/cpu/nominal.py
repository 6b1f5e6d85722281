"""Constant stand-ins for the symbolic sizes within a tile, for choices that change only the speed of a copy.

A tile's extents are bounded whatever the call's are, so one choice serves them all, and needs no guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from tracejit.ir.expressions import TRUE, Access, Apply, Read
from tracejit.ir.index import Atom, Index, Lookup, Quotient, Variable, variables_of
from tracejit.ir.loops import Kernel, Statement, Step
from tracejit.ir.sizes import Size

_MIDDLING = 64


def nominal(size: int) -> int:
    """Return a size's leading term, with each of its factors taken to be of a middling extent."""
    if type(size) is not Size:
        return size
    return max((factor * _MIDDLING ** len(monomial) for monomial, factor in size.terms.items()), key=abs)


def nominal_volume(variables: Iterable[Variable]) -> int:
    return math.prod(abs(nominal(variable.extent)) for variable in variables)


def with_nominal_sizes(kernel: Kernel) -> tuple[Kernel, dict[Variable, Variable]]:
    """Return a kernel of constant sizes that walks memory like this map, and the loop that each of its own stands for.

    It is for judging the order of loops, and computes nothing of use.
    """
    if not kernel.symbols:
        return kernel, {variable: variable for variable in kernel.axes}
    twins = {variable: Variable(nominal_volume([variable])) for variable in kernel.axes}

    def atom_like(atom: Atom) -> Atom:
        if isinstance(atom, Variable):
            return twins[atom]
        if isinstance(atom, Lookup):
            return Quotient(Index(0, {twins[variable]: 1 for variable in variables_of(atom) & twins.keys()}), 2)
        return type(atom)(index_like(atom.numerator), abs(nominal(atom.divisor)))

    def index_like(index: Index) -> Index:
        moving = [atom for atom in index.terms if not variables_of(atom).isdisjoint(twins)]
        return Index(0, {atom_like(atom): nominal(index.terms[atom]) for atom in moving})

    def access_like(access: Access) -> Read:
        return Read(access.buffer, index_like(access.offset), TRUE)

    reads = tuple(map(access_like, kernel.reads))
    statements = tuple(Statement(access_like(each), Apply("add", each.dtype, reads)) for each in kernel.writes)
    limits = {twins[v]: index_like(limit) for v, limit in kernel.dynamic_bounds.items() if v in twins}
    model = replace(kernel, axes=(*twins.values(),), steps=(Step(False, statements),), dynamic_bounds=limits)
    return model, {twin: variable for variable, twin in twins.items()}
