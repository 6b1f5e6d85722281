"""Pickles one object of each kind that the manual says can be pickled.

Run `python -m tests.stored.record RELEASE.zip` with that release first on the module path, and keep the archive in
this folder. `tests/test_migrations.py` opens every archive here.
"""

import pickle
import sys
import zipfile

import numpy as np

import tracejit
from tests.stored import functions

X = np.linspace(0.1, 1.2, 12).reshape(3, 4)
TRACED = "layer", "solved", "scanned", "stepped"
PULLED_BACK = "layer", "scanned", "stepped", "with_library_steps", "with_batched_steps", "branched"


def refusal():
    try:
        tracejit.compile(functions.unsupported, strict=True)(X)
    except tracejit.TraceError as error:
        return error


def objects():
    compiled = tracejit.compile(functions.energy, strict=True, precision="highest")
    compiled(X)
    traced = {name: tracejit.compile(getattr(functions, name), strict=True) for name in TRACED}
    return {
        "compiled": compiled,
        "transformed": {
            name: getattr(tracejit, name)(functions.energy)
            for name in ("grad", "value_and_grad", "jacobian", "hessian", "vmap")
        },
        "method": functions.Model().forward,
        "frozen": tracejit.freeze({"w": X, "more": [X[0]]}),
        "operator": tracejit.nn.relu,
        "optimiser": tracejit.optim.adam,
        "pullbacks": {name: tracejit.vjp(getattr(functions, name), X)[1] for name in PULLED_BACK},
        "reports": {name: function.explain(X) for name, function in traced.items()},
        "cuda_report": tracejit.compile(functions.layer, device="cuda").explain(X),
        "profile": traced["solved"].profile(X),
        "benchmark": tracejit.benchmark(compiled, X),
        "cache_info": compiled.cache_info(),
        "error": refusal(),
        "torch": tracejit.to_torch(functions.energy),
    }


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in objects().items():
            archive.writestr(f"{name}.pickle", pickle.dumps(value))
