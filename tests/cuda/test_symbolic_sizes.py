"""Sizes that vary, on the emulated GPU."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.cuda.backend import CudaBackend
from tests.cuda.programs import assert_close
from tests.support.other_sizes import further_traces, traces_of_steps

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_serves_other_lengths(gpu, dtype):
    def attend(q, k):
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(-1)
        return [F.scaled_dot_product_attention(q, k, k, x, dropout_p=0.2) for x in (None, mask)]

    make = lambda *sizes: [torch.randn(2, 2, size, 8).to("cuda", dtype).requires_grad_() for size in sizes]
    assert further_traces(attend, make, "torch", [(5, 7), (33, 6), (3, 2)]) == 0


def test_a_llama_takes_two_traces_for_all_lengths(gpu):
    from tests.models.architectures import ARCHITECTURES, text  # importing transformers takes seconds

    model = ARCHITECTURES["llama"][0]().to(gpu.device).train()
    batches = [{key: x.to(gpu.device) for key, x in text((n, n - 1, 3)).items()} for n in (6, 9, 35, 12)]
    assert traces_of_steps(model, batches, "torch", rtol=1e-4, atol=1e-5) == 2
