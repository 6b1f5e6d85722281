import os

import pytest

from tracejit import pipeline
from tracejit.ir.verify import verify


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's own cache alone."""
    os.environ["TRACEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def verified_graphs(monkeypatch):
    """Every graph that any test traces is verified, before and after it is simplified."""
    optimize = pipeline.optimize

    def checked(boundary):
        verify(boundary.graph)
        optimized = optimize(boundary)
        verify(optimized.graph)
        return optimized

    monkeypatch.setattr(pipeline, "optimize", checked)
