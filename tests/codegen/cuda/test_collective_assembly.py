"""The scans and sorts that need the most registers and shared memory, assembled for real cards."""

import numpy as np
import pytest

from tests.codegen.cuda.test_assembly import TARGETS
from tests.oracle import launches_of


def add_at(x, index, part):
    np.add.at(x, index, part)


PROGRAMS = {
    "a ragged product": (lambda x: x.cumprod(1), [np.empty((7, 4001, 77))]),
    "the last radix pass": (np.argsort, [np.empty((1 << 20) + 5)]),
    "rows of a scatter": (add_at, [np.empty((999, 701)), np.zeros(4001, int), np.empty((4001, 701))]),
}


@pytest.mark.parametrize(
    ("name", "card"), [*zip(PROGRAMS, ["sm_90", "sm_120", "sm_120"]), ("the last radix pass", "sm_75")]
)
def test_the_last_kernel_fits_without_spills(emulator, card, name):
    from tracejit.codegen.cuda.compiler import assemble
    from tracejit.codegen.cuda.kernel import CudaKernel, ptx_of

    launch, target = launches_of(*PROGRAMS[name], "cuda")[-1], TARGETS[card]
    assert launch.kernel.collectives
    code = CudaKernel(launch, target).compile()
    assembled = assemble(ptx_of(code), target.capability)
    assert (assembled.spilled_bytes, assembled.stack_bytes) == (0, 0) and code.shared_bytes <= target.shared_bytes
