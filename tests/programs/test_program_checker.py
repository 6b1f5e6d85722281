"""The comparison of random programs sees small faults, allows other rounding, and shrinks what it finds."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import tracejit
from tests.random_programs import compare
from tests.random_programs.compare import expectations, find_fault, runnable
from tests.random_programs.generate import generate
from tests.random_programs.rounding import Undetermined
from tests.random_programs.shrink import shrink
from tests.support import ROOT, run_python, strict


def source(*lines, differentiated=False):
    """A program of any numbers `a`, and of whole numbers `b`."""
    body = "\n    ".join(lines)
    return f"""import numpy as np
DIFFERENTIATED = {differentiated}
SIZES = [50, 48, 0]

def arguments(call):
    values = np.random.default_rng(call)
    return (values.standard_normal(SIZES[call]), values.integers(-3, 4, SIZES[call]) * 1.0)

def program(a, b):
    {body}
    return (v,)
"""


def fault_of_doing(monkeypatch, wanted, done):
    """The fault that is found in an engine which runs `done` in place of `wanted`."""
    program = compare.load(source(done))["program"]
    monkeypatch.setattr(compare, "strict", lambda *_: lambda *arguments: ((), program(*arguments)))
    return find_fault(expectations(source(wanted)), "cpu")


@pytest.mark.parametrize(
    ("wanted", "done"),
    [
        ("v = a / 3", "v = a * (1 / 3)"),
        ("v = -b", "v = 0 - b"),
        ("v = b.sum()", "v = np.nextafter(b.sum(), 99)"),
        ("v = np.exp(a)", "v = np.exp(a) * (1 + 2e-15)"),
        ("v = a @ a", "v = a @ a * (1 + 1e-14)"),
        ("v = a / b * 0", "v = np.nan_to_num(a / b) * 0"),
        ("v = b + 1", "v = (b + 1).astype('f4')"),
        ("v = b.sum()", "v = np.array(b.sum())"),
        ("v = b + 1", "b += 1; v = b"),
    ],
    ids=["last bit", "sign of zero", "exact sum", "math", "product", "nan", "dtype", "scalar", "argument"],
)
def test_a_small_fault_is_found(wanted, done, monkeypatch):
    assert fault_of_doing(monkeypatch, wanted, done).kind == "mismatch"


@pytest.mark.parametrize(
    ("wanted", "done"),
    [
        ("v = a - a.sum()", "v = a - np.cumsum(a[::-1])[-1:]"),
        ("v = np.exp(a) - 1", "v = np.nextafter(np.exp(a), 99) - 1"),
    ],
)
def test_other_rounding_is_allowed(wanted, done, monkeypatch):
    assert fault_of_doing(monkeypatch, wanted, done) is None


@pytest.mark.parametrize(
    "line",
    ["v = np.exp(a) > np.exp(a)", "v = (a / 0).astype(int)", "v = (a / 0).sum(dtype='u4')", "v = abs(b)", "v = a[50]"],
)
def test_a_program_without_a_defined_result_is_set_aside(line):
    with pytest.raises(Undetermined):
        expectations(source(line, differentiated=True).replace(", 0]", "]"))


def test_an_error_at_one_size_must_be_raised(monkeypatch):
    assert fault_of_doing(monkeypatch, "v = a.max()", "v = a.max()") is None
    assert fault_of_doing(monkeypatch, "v = a.max()", "v = a.max(initial=-9)").kind == "no error"
    assert fault_of_doing(monkeypatch, "v = a.max()", "v = a[0] * 0 + a.max()").kind == "IndexError"


def test_rounding_that_depends_on_earlier_calls_is_found(monkeypatch):
    def forgetful(*_):
        directions = itertools.chain([-99], itertools.repeat(99))
        return lambda a, b: ((), (np.nextafter(np.exp(a), next(directions)),))

    monkeypatch.setattr(compare, "strict", forgetful)
    assert find_fault(expectations(source("v = np.exp(a)")), "cpu").kind == "other bits"


def test_a_gradient_that_is_slightly_wrong_is_found(monkeypatch):
    expected, grad = expectations(source("v = np.tanh(a) * b", differentiated=True)), tracejit.grad
    assert find_fault(expected, "interpreter") is None

    def enlarged(function, *options, **named):
        return grad(lambda *arguments: (1.0001 * (pair := function(*arguments))[0], pair[1]), *options, **named)

    monkeypatch.setattr(tracejit, "grad", enlarged)
    assert find_fault(expected, "interpreter").kind == "wrong gradient"


def test_a_failing_program_is_shrunk_to_its_cause_and_runs_as_a_script(monkeypatch):
    def confusing(function, device):
        def run(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(np, "floor", np.ceil)
                return function(*arguments)

        return run

    text = source("c = a * 2", "for i in range(30):", "    c[i] += b[i]", "v = b + np.floor(c - 1).sum()")
    monkeypatch.setattr(compare, "strict", confusing)
    short, fault = shrink(text, "cpu", find_fault(expectations(text), "cpu"))
    assert fault.kind == "mismatch"
    assert short.endswith("def program(a):\n    v = np.floor(a)\n    return (v,)\n")
    monkeypatch.setattr(compare, "strict", strict)
    printed = run_python(runnable(short, "cpu")).stdout
    assert printed[: len(printed) // 2] * 2 == printed != ""


def test_a_seed_always_gives_the_same_program():
    script = "from tests.random_programs.generate import generate; print(generate(5)[0], end='')"
    assert run_python(script, PYTHONHASHSEED=1).stdout == generate(5)[0] != generate(6)[0]


def test_a_run_goes_on_from_its_log(tmp_path):
    log = tmp_path / "log"
    earlier = [(0, "passed", ["interpreter", "cpu"]), (1, "passed", ["cpu"]), (2, "mismatch", ["interpreter"])]
    log.write_text("".join(json.dumps(dict(zip(("seed", "outcome", "engines"), each))) + "\n" for each in earlier))
    options = "--count", "3", "--engines", "interpreter", "--log", log
    run = subprocess.run([sys.executable, "-m", "tests.random_programs", *options], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert [json.loads(line)["seed"] for line in log.read_text().splitlines()[3:]] == [1, 2]
    assert b"3 programs: 3 passed" in run.stdout
