"""Calls that order streams must not be lost when a trace is reused."""

import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError


@pytest.mark.parametrize("name", ["record", "wait"])
def test_events_are_refused(name, gpu):
    """A stream's `wait_stream`, `wait_event` and `record_event` call these."""
    method = getattr(torch.cuda.Event, name)
    with pytest.raises(UnsupportedError, match=r"CUDA events(.|\n)*test_streams.py"):
        ft.jit(lambda x: getattr(torch.cuda.Event, name)(None) or x + 1)(torch.ones(3).cuda())
    assert getattr(torch.cuda.Event, name) is method


def test_synchronize_waits_on_every_call(gpu, monkeypatch):
    waits = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: waits.append(None))
    f, x = ft.jit(lambda x: torch.cuda.synchronize() or x + 1), torch.ones(3).cuda()
    for _ in range(3):
        before = len(waits)
        assert f(x).sum() == 6 and len(waits) > before
