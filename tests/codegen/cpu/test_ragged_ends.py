"""The last, partly filled vector of a row, where LLVM's own faults have been. TRACEJIT_TEST_SEEDS=20000 runs more."""

import os
import random

import numpy as np
import pytest

from tests.support import assert_same, run_python, strict

SEEDS = range(int(os.environ.get("TRACEJIT_TEST_SEEDS", 200)))
DTYPES = "i8 i8 u8 i4 u4 i2 u2 i1 u1 f4 f4 f8 f8 ?".split()
TERMS = [
    *"np.maximum({},{}) np.minimum({},{}) np.fmax({},{}) np.clip({},3,{}) np.where(a>3,{},{})".split(),
    *"np.where(b<a,{},{}) ({}+{}) ({}-{}) ({}*{}) ({}&{}) ({}^{}) ({}>{}) ({}=={}) ({}//{}) ({}>>({}&3))".split(),
    *"abs({}) np.sign({}) {}.astype('f8') {}.astype('f4') ({}%7) {}[...,::-1] np.roll({},1,-1)".split(),
]
ENDS = ["{}"] * 8 + "{}.max(-1) {}.min(0) {}.sum(-1) {}.argmax(-1) {}.any(-1) {}.T.copy() np.pad({},1)".split()


def expression(choices, depth):
    if not depth:
        return choices.choice("abc")
    return choices.choice(TERMS).format(expression(choices, depth - 1), expression(choices, choices.randrange(depth)))


def operand(rng, shape, dtype, step=1):
    """Small whole numbers, so that the order of a sum does not matter."""
    values = rng.integers(-9 * (dtype[0] in "if"), 2 if dtype == "?" else 9, (*shape[:-1], shape[-1] * abs(step)))
    return values.astype(dtype)[..., ::step]


def check(text, shape, dtype, steps=(1, 1, 1)):
    function, rng = eval(f"lambda a, b, c: {text}"), np.random.default_rng(0)
    compiled = strict(function)
    for _ in range(8):
        args = [operand(rng, shape, dtype, step) for step in steps]
        with np.errstate(all="ignore"):
            assert_same(compiled(*args), function(*args), exact=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_expression(seed):
    choices = random.Random(seed)
    while True:
        text, dtype = (
            choices.choice(ENDS).format(expression(choices, choices.choice([1, 1, 2]))),
            choices.choice(DTYPES),
        )
        try:
            with np.errstate(all="ignore"):
                eval(text, {"np": np, **dict.fromkeys("abc", np.ones(2, dtype))})
            break
        except TypeError:  # NumPy has no such operation for this dtype
            continue
    shape = (*choices.choice([(), (), (3,), (19,)]), choices.randint(2, choices.choice([36, 140])))
    check(text, shape, dtype, choices.choices([1] * 8 + [-1, 2, 3, -2, 5], k=3))


@pytest.mark.parametrize("dtype", ["i8", "f8"])
@pytest.mark.parametrize("text", ["np.maximum(a, b)", "np.where(b < a, c, a)", "np.where(b < a, c, a).T.copy()"])
def test_two_or_three_lanes_in_the_last_register(text, dtype):
    for length in 2, 10, 11, 18, 19, 27:
        check(text, (length,), dtype)
        check(text, (9, length), dtype)


def test_llvm_finishes_a_long_row_of_bytes_for_avx512():
    """In a process of its own, which has a time limit."""
    code = """
import numpy as np, pytest
from tests.codegen.cpu.test_targets import X86, CpuTarget, assembled
target = CpuTarget(X86, "znver5", "+avx,+avx2,+fma,+avx512f", 1)
running = lambda x: np.maximum.accumulate(np.roll(x, 1, -1), 0)
print("vpmaxsb" in "".join(assembled(pytest.MonkeyPatch(), target, running, np.ones((19, 42), "i1"))))
"""
    assert run_python(code).stdout == "True\n"
