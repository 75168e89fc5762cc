import pytest
import torch

import functrace as ft


def loss(w, x):
    h = torch.tanh(x @ w)
    return h.square().sum()


ARGS = torch.randn(16, 16), torch.randn(8, 16)


def profiled(f, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = f(*args)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return result, [event.name for event in events if event.name.startswith("functrace::")]


@pytest.mark.emulated
def test_each_step_is_an_event_named_as_in_explain(backend):
    f = ft.jit(ft.grad(loss), backend=backend)
    expected, _ = f(*ARGS), f(*ARGS)
    found, names = profiled(f, *ARGS)
    assert torch.equal(found, expected)
    assert names[0] == "functrace::loss" and names[1] == "functrace::matmul test_profiler.py:8"
    assert names[-1] == "functrace::matmul test_profiler.py:8 backward"
    assert any("tanh" in name and "test_profiler.py:8" in name for name in names)
    if backend != "cuda":  # for which `explain` moves the examples to a GPU
        report = ft.explain(f, *ARGS)
        assert len(names) == 1 + len(report.steps)
        assert all(any(f"::{kernel.name} " in name for name in names) for kernel in report.kernels)


def test_the_steps_of_a_body_are_events_each_time(backend):
    f = ft.jit(lambda x: ft.while_loop(lambda x: x.sum() < 20, lambda x: x.exp(), x))
    result, names = profiled(f, torch.zeros(2))
    assert torch.allclose(result, torch.zeros(2).exp().exp().exp())
    assert sum("exp " in name for name in names) == 3


def test_an_error_keeps_its_line_while_profiling(backend):
    with pytest.raises(IndexError, match=r"test_profiler.py:\d+ in <lambda>"):
        profiled(ft.jit(lambda x, i: x[i]), torch.ones(3), torch.tensor([5]))


def test_nothing_is_labelled_until_the_profiler_is_on(backend, monkeypatch):
    monkeypatch.delattr("functrace.backends.compilation.label_of")
    monkeypatch.delattr(torch.profiler, "record_function")
    assert torch.allclose(ft.jit(loss)(*ARGS), loss(*ARGS))
