"""A call that needs a plan for new sizes while another thread compiles."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tests.support import strict
from tracejit import pipeline
from tracejit.frontend.library import locks


def drawing(x, rng):
    first, total = rng.random(), x.sum()
    return [first] if total > 0 else [first, rng.random()]


@pytest.mark.parametrize("kind", [np.random.default_rng, random.Random])
def test_no_number_is_drawn_twice(kind):
    compiled, rng = strict(drawing), kind(0)
    numbers = [number for n in (3, 4) for number in compiled(np.ones(n), rng)]
    has_let_go, release = threading.Event(), locks.release
    with ThreadPoolExecutor(1) as pool, mock.patch.object(locks, "release", lambda: (release(), has_let_go.set())):
        with pipeline.compiling:
            other = pool.submit(compiled, -np.ones(1_000_000), rng)  # a new size class, and then another path
            assert has_let_go.wait(60)
            with locks.lock_of(rng):
                numbers.append(rng.random())
        numbers += other.result()
    fresh = kind(0)
    assert sorted(numbers) == sorted(fresh.random() for _ in range(5))
