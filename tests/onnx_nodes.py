"""Runs the node tests that the `onnx` package generates: `python -m tests.onnx_nodes [PART OF A NAME...]`.

Each passes, is refused, or is wrong. The exit status is 1 if any is wrong, or if fewer than 90% of those on NumPy's own
numeric dtypes pass.
"""

import collections
import functools
import sys
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import tracejit

NUMERIC = {getattr(onnx.TensorProto, name) for name in "BOOL FLOAT16 FLOAT DOUBLE COMPLEX64 COMPLEX128".split()} | {
    getattr(onnx.TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
}


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def is_numeric(case):
    return all(x.type.tensor_type.elem_type in NUMERIC for x in [*case.model.graph.input, *case.model.graph.output])


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def _assert_close(found, expected, case):
    if expected is None or isinstance(expected, list):
        assert type(found) is type(expected)
        for pair in zip(found or (), expected or (), strict=True):
            _assert_close(*pair, case)
        return
    expected = np.asarray(_array(expected))
    assert type(found) is np.ndarray and (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
    elif expected.dtype.name == "bfloat16":  # with the tolerance that the package's own runner has for it
        np.testing.assert_allclose(found.astype(float), expected.astype(float), max(case.rtol, 2**-6), case.atol)
    else:
        np.testing.assert_allclose(found, expected, case.rtol, case.atol)


def run(case):
    """Raise a TraceError if the case is refused, and anything else if it is wrong."""
    model = tracejit.from_onnx(case.model, strict=True)
    for inputs, outputs in case.data_sets:
        _assert_close([*model(*map(_array, inputs))], [*outputs], case)


def main(parts):
    counts = collections.defaultdict(collections.Counter)
    for name, case in cases().items():
        if parts and not any(part in name for part in parts):
            continue
        try:
            run(case)
            outcome = "pass"
        except Exception as error:
            outcome = "refused" if isinstance(error, tracejit.TraceError) else "wrong"
            print(f"{name}: {outcome}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
        counts[is_numeric(case)][outcome] += 1
    print(f"On NumPy's numeric dtypes: {dict(counts[True])}. On others: {dict(counts[False])}.")
    return counts[True]["wrong"] + counts[False]["wrong"] > 0 or counts[True]["pass"] < 0.9 * counts[True].total()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
