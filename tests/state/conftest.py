import pytest


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
