import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.cuda import on_gpu_autocast


@pytest.mark.parametrize("name", on_gpu_autocast.CALLS)
def test_calls(gpu, name):
    on_gpu_autocast.call(name, torch.bfloat16, "cuda")


@pytest.mark.parametrize("name", on_gpu_autocast.MODULES)
def test_modules(gpu, name):
    on_gpu_autocast.module(name, torch.float16, "cuda")


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_no_torch_call_of_a_plan_runs_under_the_callers_autocast(gpu, keeps_graph):
    """Neither at the first call nor at a cached one, in the forward pass or in a backward pass inside autocast."""
    f = torch.autocast("cuda", enabled=False)(lambda x: (x @ x).cumsum(0) @ x)
    x = torch.randn(8, 8, device="cuda", requires_grad=True)
    expected, jitted = (f(x), *torch.autograd.grad(f(x).sum(), x)), ft.jit(f)
    with torch.autocast("cuda"):
        for _ in range(3):
            y = jitted(x)
            torch.testing.assert_close(
                (y, *torch.autograd.grad(y.sum(), x, create_graph=keeps_graph)), expected
            )
            torch.testing.assert_close(ft.vjp(f, x.detach())[1](torch.ones_like(y))[0], expected[1])


def test_cross_entropy_rounds_its_log_probabilities(gpu):
    x, y = torch.randn(6, 8, device="cuda").bfloat16(), torch.arange(6, device="cuda")
    f = torch.autocast("cuda", torch.bfloat16)(lambda x, y: F.cross_entropy(x, y, reduction="none"))
    expected = -x.float().log_softmax(1).bfloat16().float().diagonal()
    torch.testing.assert_close(ft.jit(f)(x, y), expected, rtol=0, atol=0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_and_its_gradient_read_the_scores_once(smoothing):
    def loss(x, y):
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(x, y, label_smoothing=smoothing)

    scores, labels = (
        ft.TensorType((512, 4096), torch.bfloat16, "cuda"),
        ft.TensorType((512,), torch.int64, "cuda"),
    )
    report = ft.explain(ft.value_and_grad(loss), scores, labels, backend="cuda")
    assert sum("[512,4096]" in line for line in str(report).splitlines()) == 1
