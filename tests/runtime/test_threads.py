import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import assert_same, normal, run_python, strict


def centred(x):
    return (x - x.mean()) @ x.T


def test_callers_on_many_threads_do_not_share_memory():
    compiled, gate = strict(centred), threading.Barrier(4)

    def work(seed):
        x = normal(150, 700, seed=seed)
        gate.wait(60)
        results = [compiled(x) for _ in range(30)]
        assert_same(results[0], centred(x))
        assert all(np.array_equal(result, results[0]) for result in results)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert compiled.cache_info().misses == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_launch_runs_and_compiles():
    compiled, x, stop = strict(centred), normal(150, 700), threading.Event()
    expected = compiled(x)

    def keep_busy():
        while not stop.is_set():
            compiled(x)

    def child():
        assert np.array_equal(compiled(x), expected)
        assert np.array_equal(strict(lambda x: x * 3 - 7)(x), x * 3 - 7)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(3)]
    try:
        for process in children:
            process.start()
        for process in children:
            process.join(120)
        assert [process.exitcode for process in children] == [0, 0, 0]
    finally:
        stop.set()
        busy.join()
        for process in children:
            process.kill()


TRAINING_STEP = """
import hashlib
import numpy as np
import tracejit
from tracejit import nn

def loss(w, x):
    y, _, _ = nn.batch_norm_train(nn.conv(x, w, padding=1), np.ones(40), np.zeros(40))
    return np.tanh(nn.max_pool(y, 2)).sum()

rng = np.random.default_rng(0)
w, x = rng.standard_normal((40, 35, 3, 3), "f"), rng.standard_normal((6, 35, 30, 30), "f")
step = tracejit.value_and_grad(loss)
print({hashlib.sha256(b"".join(part.tobytes() for part in step(w, x))).hexdigest() for _ in range(20)})
"""


def test_results_have_the_same_bits_on_any_number_of_threads():
    (printed,) = {run_python(TRAINING_STEP, TRACEJIT_NUM_THREADS=threads).stdout for threads in (1, 3, 16)}
    assert "," not in printed


def test_a_call_releases_the_gil():
    program = """
import sys, threading
import numpy as np
import tracejit

f = tracejit.compile(lambda x: np.sin(x[:, None] * x).sum(), strict=True)
x = np.linspace(0, 1, 12_000)
f(x)
sys.setswitchinterval(1000)  # so the other thread runs only if the GIL is given up
go, seen = threading.Event(), []
thread = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
thread.start()
go.set()
assert not seen
f(x)
assert seen
"""
    assert run_python(program).stderr == ""
