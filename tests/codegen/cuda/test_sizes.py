"""Size-generic kernels, run far from the sizes at which they were compiled."""

import numpy as np
import pytest

from tests.codegen.cuda.test_chains import softmax
from tests.support import assert_same, check, normal, strict
from tracejit import nn, pipeline
from tracejit.codegen.cuda import tuning
from tracejit.passes.kernels.chain_limits import CudaLimits
from tracejit.runtime.cuda import tuning as timing

F4 = np.float32


def floats(*shapes):
    return [normal(*shape, dtype=F4, seed=seed) for seed, shape in enumerate(shapes)]


def labels(count, bins):
    return np.random.default_rng(count).integers(0, bins, count)


def histogram(table, labels):
    np.add.at(table, labels, 1)


def generic(function, device, first, second):
    """Return a function that has been traced at two sizes, and has compiled kernels for the second alone."""
    compiled = strict(function, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "build", lambda boundary, *_, **__: pipeline.interpreted(boundary))
        compiled(*first)
    check(function, *second, compiled=compiled, looseness=4)
    return compiled


def check_without_compiling(function, args, compiled):
    before = compiled.cache_info()
    result = check(function, *args, compiled=compiled, looseness=4)
    assert compiled.cache_info()[1:] == before[1:]
    return result


# The function, its arguments at some sizes, and sizes of one class. With the last, the specialised kernel is compared.
PROGRAMS = {
    "map": (lambda x, b: x + b, lambda n, m: floats((n, m), (m,)), [(5, 7), (301, 3), (3, 1001)]),
    "peeled rows": (softmax, lambda n, m: floats((n, m)), [(3, 531), (11, 1023), (2, 701)]),
    "long rows": (lambda x: x.sum(1), lambda n, m: floats((n, m)), [(2, 2052), (3, 4096), (5, 3000)]),
    "parts": (lambda x: x.var(), lambda n: floats((n,)), [(20001,), (26003,), (16387,)]),
    "columns": (lambda x: x.sum(0), lambda n: floats((n, 24)), [(600,), (2048,), (1111,)]),
    "transpose": (lambda x: x.T.copy(), lambda n, m: floats((n, m)), [(17, 19), (64, 96), (101, 33)]),
    "scan": (np.cumsum, lambda n: floats((n,)), [(9000,), (20001,), (4500,)]),
    "atomics": (histogram, lambda n, m: [labels(m, 9), labels(n, m)], [(300, 41), (2000, 121), (1025, 3)]),
    "sort": (np.sort, lambda n, m: floats((n, m)), [(3, 70), (2, 256), (5, 131)]),
    "product": (np.matmul, lambda n, k, m: floats((n, k), (k, m)), [(5, 7, 9), (33, 101, 3), (70, 17, 251)]),
    "conv": (nn.conv, lambda n, m: floats((2, 4, n, m), (8, 4, 3, 3)), [(6, 11), (4, 23), (13, 13)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_kernel_serves_a_class_with_the_specialised_bits(cuda, name):
    function, arguments, (first, *others) = PROGRAMS[name]
    compiled = generic(function, cuda, arguments(*[size + 8 for size in first]), arguments(*first))
    for sizes in others:
        result = check_without_compiling(function, arguments(*sizes), compiled)
    if name not in ("map", "transpose", "atomics", "sort"):  # which round nothing
        assert_same(strict(lambda *args: function(*args), cuda)(*arguments(*sizes)), result, exact=True)


def test_attention_of_any_length_skips_its_masked_tiles(cuda, emulator, monkeypatch):
    def windowed(q, k, v):
        distance = np.arange(len(q))[:, None] - np.arange(len(k))
        return softmax(np.where((distance >= 0) & (distance < 20), q @ k.T / 4, -1e10)) @ v

    def arguments(length):
        return [x.astype(np.float64) for x in floats(*[(length, 8)] * 3)]

    monkeypatch.setattr(CudaLimits, "worth_skipping", 1)
    compiled, sectors = generic(windowed, cuda, arguments(135), arguments(131)), []
    for last in (0, np.nan):
        q, k, v = arguments(201)
        v[-1] = last
        before = emulator.memory.sectors["load"] if emulator else 0
        check_without_compiling(windowed, (q, k, v), compiled)
        sectors.append(emulator.memory.sectors["load"] - before if emulator else len(sectors))
    assert sectors[0] < 0.85 * sectors[1]


def test_a_product_is_timed_once_for_a_class(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "WORTH_TIMING", 0)
    monkeypatch.setattr(tuning, "_CANDIDATES", 2)
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    verdicts, trials = [], timing.trials
    monkeypatch.setattr(timing, "trials", lambda *args: verdicts.append(trials(*args)) or verdicts[-1])
    compiled = generic(np.matmul, cuda, floats((9, 8), (8, 8)), floats((20, 8), (8, 8)))
    check_without_compiling(np.matmul, floats((150, 8), (8, 8)), compiled)
    assert len(verdicts) == 1 and None not in verdicts[0]
