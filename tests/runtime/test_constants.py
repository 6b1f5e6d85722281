"""Constants are prepared once, and shared by the programs that read them."""

import gc

import numpy as np

import tracejit
from tests.support import assert_same, normal, strict
from tracejit.runtime import constants


def layer(w, scale, x):
    return x @ (w * scale[:, None]).T


def prepared():
    gc.collect()
    return {id(array) for array in constants._prepared.values()}


def test_frozen_weights_are_packed_once_for_all_shapes_and_functions(device, monkeypatch):
    set_ups, make = [], constants.Device.__new__

    def counting(cls, key, allocate, upload, run):
        return make(cls, key, allocate, upload, lambda *args: (set_ups.append(args[1]), run(*args)))

    monkeypatch.setattr(constants.Device, "__new__", counting)
    before, weights = prepared(), tracejit.freeze((normal(96, 128), normal(96)))
    first, second = strict(layer, device), strict(layer, device)
    assert_same(first(*weights, x := normal(8, 128)), layer(*weights, x))
    packed = prepared()
    assert packed - before and len(set_ups) == 1
    for compiled, rows in ((first, 20), (second, 20)):
        assert_same(compiled(*weights, x := normal(rows, 128)), layer(*weights, x))
    assert prepared() == packed and len(set_ups) == 1
    del first, second, compiled
    assert prepared() <= before


def test_other_weights_at_the_same_address_are_packed_anew():
    compiled, x = [], normal(8, 128)
    for seed in range(4):  # the programs outlive the weights, whose memory is used again
        weights = tracejit.freeze((normal(96, 128, seed=seed), np.ones(96)))
        compiled.append(strict(layer))
        assert_same(compiled[-1](*weights, x), layer(*weights, x))
        del weights
