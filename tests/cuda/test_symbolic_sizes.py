"""Sizes that vary, on the emulated GPU."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.cuda.backend import CudaBackend
from tests.cuda.programs import assert_close

pytestmark = pytest.mark.counts_traces


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], CudaBackend.plan
    monkeypatch.setattr(CudaBackend, "plan", lambda *args: made.append(None) or plan(*args))
    return made


def test_later_sizes_need_no_trace_and_no_plan(emulated_gpu, plans):
    def loss(params, labels):
        x, weight = params
        return F.cross_entropy(F.layer_norm(x, (36,), weight).tanh(), labels)

    step = ft.jit(ft.value_and_grad(loss))
    for rows in (100, 101, 107, 120, 111):
        params, labels = [torch.randn(rows, 36), torch.randn(36)], torch.randint(36, (rows,))
        assert_close(step(params, labels), torch.func.grad_and_value(loss)(params, labels)[::-1])
    assert len(plans) == 2


def test_an_unaligned_view_and_a_failed_check_have_this_calls_sizes(emulated_gpu):
    f = ft.jit(lambda x, index: (x * 2)[index], dynamic=True)
    for size in (40, 44, 48):
        x, index = torch.randn(size + 1)[1:], torch.tensor([0, size - 1])
        assert_close(f(x, index), (x * 2)[index])
    with pytest.raises(IndexError, match=r"index 48 .* size 48"):
        f(x, index + 1)
