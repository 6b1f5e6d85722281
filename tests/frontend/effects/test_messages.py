"""A number in the message of an error costs nothing until the error is raised, and is then the real one."""

import contextlib
import warnings

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, interpreting, strict

TEMPLATE = "step %d: largest is %.2f, %6s"


class Diverged(Exception):
    pass


class Explained(Exception):
    def __init__(self, text):
        super().__init__(text.upper())


def require(holds, message="failed", *, error=ValueError):
    if not holds:
        raise error(message)


def report(holds, *parts):
    if not holds:
        raise Explained(" ".join(parts))


def require_or_warn(holds, message, is_strict=True):
    if holds:
        return
    if is_strict:
        raise Diverged(message)
    warnings.warn(message, stacklevel=1)


def describe(x):
    return "largest is " + repr(x.max())


class Checker:
    form = "largest is %.2f"

    def check(self, holds, message=None):
        if message is not None and not holds:
            raise ValueError("%s: %s" % (type(self).__name__, message))  # noqa: UP031


CHECKER = Checker()
# As pytest would rewrite an `assert` in this file, it is tested both ways.
exec("def plain_assert(holds, message):\n    assert holds, message")


def held_in_a_variable(x, rate):
    message = f"largest is {x.max():.2f} at {x.argmax()}"
    message += " with rate " + str(rate)
    if x.max() > 9:
        raise ValueError(message)


def rewritten_assert(x, rate):
    message = "largest of %s is %.2f" % (x, x.max())  # noqa: UP031
    assert float(x.max()) < 9, message


def within_a_context(x, rate):
    with np.errstate(over="ignore"):
        require(x.max() < 9, error=Diverged, message=f"largest is {max(x[0], x[1], rate)}")


CHECKS = [
    held_in_a_variable,
    within_a_context,
    lambda x, rate: np.testing.assert_array_less(x.max(), 9, err_msg="largest is {}".format(x.max())),  # noqa: UP032
    lambda x, rate: np.testing.assert_array_less(x, 9, f"all of {x!r} at {rate}"),
    lambda x, rate: np.testing.assert_(x.max() < 9, msg=describe(x)),
    lambda x, rate: require(x.max() < 9, f"largest is {x.max()!s:>12}, of {x.tolist()} in {x.shape}"),
    lambda x, rate: require(x.max() < 9, TEMPLATE % (x.argmax(), x.max(), rate)),
    lambda x, rate: require(x.max() < 9, "{!r:>9} {:>20}".format(x.max(), f"{rate:.1e}")),
    lambda x, rate: require(rate < 9, f"largest is {round(x.max(), 3)}"),
    lambda x, rate: report(x.max() < 9, "largest is", str(x.max())),
    lambda x, rate: require_or_warn(x.max() < 9, f"largest is {x.max()}"),
    lambda x, rate: CHECKER.check(x.max() < 9, CHECKER.form % x.max()),
    lambda x, rate: plain_assert(x.max() < 9, f"largest is {x.max()}"),  # noqa: F821
]


@pytest.mark.parametrize("transform", [strict, tracejit.grad])
@pytest.mark.parametrize("check", CHECKS)
def test_a_message_costs_nothing_until_it_is_raised(check, transform):
    def function(x, rate):
        check(x, rate)
        return (x * x).sum()

    compiled, expected = transform(function), function if transform is strict else lambda x, _: 2 * x
    with interpreting():
        for x, rate in (([1.0, 2.5], 0.5), ([4.0, 3.0], 0.25), ([0.5, 7.0], 0.125)):
            assert_same(compiled(np.array(x), rate), expected(np.array(x), rate))
        assert compiled.cache_info().misses == 1
        assert all("assert_" in step.operation for step in compiled.explain(np.array(x), rate).library_steps)
        for largest in (12.25, 31.5):
            with pytest.raises(Exception, match=str(largest)) as real:
                function(np.array([1.0, largest]), 10.0)
            with pytest.raises(real.type) as ours:
                compiled(np.array([1.0, largest]), 10.0)
            assert str(ours.value) == str(real.value)
        assert_same(compiled(np.array(x), rate), expected(np.array(x), rate))


def test_an_assert_that_pytest_has_rewritten_costs_nothing():
    gradient = tracejit.grad(lambda x: rewritten_assert(x, 0) or x.sum())
    with interpreting():
        assert [gradient(np.array([first]))[0] for first in (1.0, 2.0)] == [1, 1]
    assert gradient.cache_info().misses == 1


def test_a_message_may_also_be_a_warning():
    compiled = strict(lambda x: require_or_warn(x[0] < 0, f"first is {x[0]}", is_strict=False))
    for first in (1.5, 2.5):
        with interpreting(), pytest.warns(UserWarning, match=f"^first is {first}$"):
            compiled(np.array([first]))


def test_a_loop_with_a_check_is_rolled():
    def function(x, steps):
        for step in range(steps):
            x = x * 1.001
            message = f"step {step}: {x[0]:.1f}"
            require(x[0] < 100, message)
            if x[0] < 0:
                raise ValueError(message)
        return x.sum()

    compiled = strict(function)
    with interpreting():
        for steps in (400, 500, 600):
            assert_same(compiled(np.ones(1), steps), function(np.ones(1), steps))
        assert compiled.cache_info().misses == 2
        with pytest.raises(ValueError, match=r"^step 10: 100\.1$"):
            tracejit.grad(function)(np.array([99.0]), 400)


def test_an_assertion_after_a_long_loop_compiles():
    def checked(x):
        for _ in range(3000):
            x = np.sin(x) + 0.1
        np.testing.assert_array_less(x.max(), 9, err_msg="largest is {}".format(x.max()))  # noqa: UP032
        return x

    compiled = strict(checked)
    for x in np.eye(3):
        assert_same(compiled(x), checked(x))
    assert compiled.cache_info().misses == 1
    assert [step.operation for step in compiled.explain(x).library_steps] == ["assert_array_less"]


def test_a_message_may_outlive_its_loop():
    def function(x):
        for _ in range(400):
            x = x * 1.01
            last = f"ended at {x[0]:.1f}"
        require(x[0] > 1, last)

    with interpreting(), pytest.raises(ValueError, match=r"^ended at 0\.5$"):
        tracejit.grad(function)(np.array([0.01]))


class Recorder:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.text = str(error)
        return True


@contextlib.contextmanager
def recording(texts):
    try:
        yield
    except ValueError as error:
        texts.append(len(str(error)))


def whole_by_a_constant(x):
    require(x[1] > 0, "first is %.1f and %d" % (x[1], x[0]))  # noqa: UP031
    return x * 2


def whole_by_a_global(x):
    require(x[1] > 0, TEMPLATE % (x[0], x[1], x[1]))
    return x * 2


@pytest.mark.parametrize("function", [whole_by_a_constant, whole_by_a_global])
def test_a_number_that_has_no_integer_raises_even_if_its_message_is_not(function):
    compiled = strict(function)
    with interpreting():
        assert_same(compiled(np.array([1.5, np.inf])), np.array([3, np.inf]))
        for first, error in (np.nan, ValueError), (-np.inf, OverflowError):
            with pytest.raises(error, match="cannot convert float"):
                compiled(np.array([first, 1]))


def caught_by_name(x):
    try:
        require(x[0] < 0, f"first is {x[0]}")
    except ValueError as error:
        return str(error)


def caught_by_a_caller(x):
    try:
        held_in_a_variable(x * 10, 1)
    except ValueError as error:
        return error.args


def caught_by_an_object(x):
    with Recorder() as recorder:
        np.testing.assert_array_less(x, 0, err_msg=f"first is {x[0]}")
    return recorder.text


def caught_by_a_generator(x):
    with recording(lengths := []):
        require(x[0] < 0, f"first is {x[0]}")
    return lengths


def read_before_raising(x):
    message = f"first is {x[0]}"
    try:
        length = len(message)
        raise ValueError
    except ValueError:
        return length


@pytest.mark.filterwarnings("ignore::tracejit.FallbackWarning")
@pytest.mark.parametrize(
    "function", [caught_by_name, caught_by_a_caller, caught_by_an_object, caught_by_a_generator, read_before_raising]
)
def test_a_handler_sees_the_real_message(function):
    compiled = tracejit.compile(function)
    with interpreting():
        for first in (1.5, 22.125):
            assert compiled(np.array([first])) == function(np.array([first]))


def test_a_handler_that_does_not_look_needs_no_message():
    def function(x):
        try:
            require(x[0] > 0, f"first is {x[0]}")
        except ValueError:
            return x[0] * 3
        return x[0] * 2

    gradient = tracejit.grad(function)
    with interpreting():
        assert [gradient(np.array([first]))[0] for first in (1.0, -1.0, -2.0)] == [2, 3, 3]
    assert gradient.cache_info().misses == 2
