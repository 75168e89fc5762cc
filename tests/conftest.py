import os
import tempfile

# Both are read when functrace is imported. Workers inherit the folder, so a run compiles each kernel once.
os.environ["FUNCTRACE_CHECK_IR"] = "1"
if "FUNCTRACE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="functrace-tests-")
    os.environ["FUNCTRACE_CACHE_DIR"] = _cache.name
os.environ.pop("FUNCTRACE_BACKEND", None)

import pytest
import torch

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(params=["torch", "cpu"])
def backend(request, monkeypatch):
    """Runs the test once per backend. Naming one also compiles programs that "auto" finds too small."""
    monkeypatch.setenv("FUNCTRACE_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
