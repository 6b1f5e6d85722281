"""Containers that are more than their items keep their attributes, and those follow the items."""

import dataclasses

import numpy as np
import pytest

import tracejit
from tests.support import strict
from tracejit import tree


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Aliased:
    w: np.ndarray
    unset: object = dataclasses.field(init=False)

    def __post_init__(self):
        self.alias, self.listed, self.log = self.w, {"all": [self.w]}, []


class Layers(list):
    def first(self):
        return self[0]


class Pair(tuple):
    pass


def named_pair(w):
    pair = Pair([w])
    pair.first = w
    return pair


CONTAINERS = {
    "entries as attributes": (lambda w: Attributes(w=w), lambda p: p.w),
    "alias": (Aliased, lambda p: p.alias),
    "list of aliases": (Aliased, lambda p: p.listed["all"][0]),
    "list subclass": (lambda w: Layers([w]), lambda p: p.first()),
    "tuple subclass": (named_pair, lambda p: p.first),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_gradient_flows_through_an_attribute(name, compiled):
    make, read = CONTAINERS[name]
    gradient = tracejit.grad(lambda p: (read(p) ** 2).sum())
    gradient = strict(gradient) if compiled else gradient
    for w in np.array([1.0, 2.0]), np.array([3.0, -1.0]):
        found = gradient(given := make(w))
        assert type(found) is type(given) and read(given) is w
        np.testing.assert_array_equal(tree.leaves(found), [2 * w])
        np.testing.assert_array_equal(read(found), 2 * w)


def test_other_attributes_are_kept():
    given = Aliased(3)
    given.count, given.owner = 3, given
    given.log.append(given.log)
    mapped = tree.map_leaves(float, given)
    assert type(mapped.w) is float and type(mapped.count) is int
    assert mapped.log is given.log and mapped.owner is mapped


@dataclasses.dataclass
class Tied:
    w: np.ndarray

    def __post_init__(self):
        self.view, self.rows, self.own = self.w.T, [self.w[:1]], self.w * 2


DERIVATIVES = {
    "grad": lambda f, p: tracejit.grad(f)(p),
    "vjp": lambda f, p: tracejit.vjp(f, p)[0],
    "jvp": lambda f, p: tracejit.jvp(f, (p,), (p,)),
    "hessian": lambda f, p: tracejit.hessian(f)(p),
    "made in the trace": lambda f, p: strict(lambda w: tracejit.grad(f)(Tied(w + 1)).w)(p.w),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_view_of_a_field_is_refused_only_if_it_is_read(name):
    given = Tied(np.arange(6.0).reshape(2, 3))
    for attribute, loss in ("view", lambda p: (p.view**2).sum()), ("rows", lambda p: p.rows[0].sum()):
        with pytest.raises(tracejit.TraceError, match=f"'{attribute}'.* shares memory"):
            DERIVATIVES[name](loss, given)
    DERIVATIVES[name](lambda p: (p.w * p.own).sum(), given)


def test_each_call_is_checked_for_views(device):
    gradient = strict(tracejit.grad(lambda p: (p.w * p.own).sum()), device=device)
    given = Tied(np.arange(6.0).reshape(2, 3))
    given.w, own = tracejit.to_device((given.w, given.own), device)
    for _ in range(2):
        given.own = own
        np.testing.assert_array_equal(np.asarray(gradient(given).w), [[0, 2, 4], [6, 8, 10]])
        given.own = strict(lambda w: w[:], device=device)(given.w)
        with pytest.raises(tracejit.TraceError, match="'own' shares memory"):
            gradient(given)
