"""What passes from one inner loop of a kernel to the next, when a row is too long for registers."""

from __future__ import annotations

from dataclasses import replace

from tracejit.codegen.cuda.lanes import in_memory
from tracejit.ir.expressions import Access, Expression, Rewriter, Role, accesses
from tracejit.ir.loops import Kernel, Statement, Step, evaluated


def is_private_row(step: Step, statement: Statement) -> bool:
    return step.inner_loops and not statement.combine and statement.target.buffer.role is Role.LOCAL


def recomputing(kernel: Kernel) -> Kernel:
    """Return the kernel with each private row computed again where it is used, unless its operands have changed."""
    formulas: dict[Expression, Expression] = {}
    steps = []
    for step in kernel.steps:
        rewrite = Rewriter(on_access=lambda read, known=formulas: known.get(read, read))  # type: ignore[misc]
        statements = tuple(statement._replace(value=rewrite(statement.value)) for statement in step.statements)
        steps.append(step._replace(statements=statements))
        written = {statement.target.buffer for statement in statements}
        formulas = formulas | {s.target: s.value for s in statements if is_private_row(step, s)}
        formulas = {row: v for row, v in formulas.items() if written.isdisjoint(a.buffer for a in accesses([v]))}
    read = set(replace(kernel, steps=tuple(steps)).reads)
    steps = [
        step._replace(statements=tuple(s for s in step.statements if s.target in read or not is_private_row(step, s)))
        for step in steps
    ]
    return replace(kernel, steps=tuple(step for step in steps if step.statements))


def reread(kernel: Kernel) -> dict[Expression, Step]:
    """Return the reads of a point's own row that several inner loops make, each with the first such loop.

    Nothing writes to their buffers until the last of those loops.
    """
    uses: dict[Access, list[int]] = {}
    for number, step in enumerate(kernel.steps):
        for read in in_memory(accesses(evaluated(step.statements))):
            if step.inner_loops and read.variables.issuperset(kernel.inner + kernel.axes):
                uses.setdefault(read, []).append(number)
    return {
        read: kernel.steps[first]
        for read, (first, *later) in uses.items()
        if later
        and all(s.target.buffer is not read.buffer for step in kernel.steps[first : later[-1]] for s in step.statements)
    }
