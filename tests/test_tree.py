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
