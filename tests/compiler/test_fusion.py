"""What ends up in which kernel. Nothing here compiles or times anything."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import workloads


def explain(f, *args):
    return ft.explain(f, *args, backend="cpu")


def large_kernels(report, elements):
    return [k for k in report.kernels if any(type.numel >= elements for type in k.reads + k.writes)]


def test_an_elementwise_chain_is_one_kernel_through_views():
    def f(x, bias):
        return (torch.tanh(x.t() * 2 + bias).reshape(4, 2, -1) - 1).transpose(0, 1).exp()

    report = explain(f, torch.randn(6, 8), torch.randn(6))
    assert [kernel.schedule for kernel in report.kernels] == ["pointwise"]
    assert report.torch_calls == [] and report.peak_bytes == 0


@pytest.mark.parametrize(
    "f", [lambda x: x.softmax(-1), lambda x: x.log_softmax(-1), lambda x: F.layer_norm(x, (50,))]
)
def test_successive_row_reductions_share_a_kernel(f):
    assert [kernel.schedule for kernel in explain(f, torch.randn(3, 20, 50)).kernels] == ["rows"]


@pytest.mark.parametrize(
    ("workload", "schedule"),
    [
        (lambda: workloads.cross_entropy(300, 1000), "rows"),
        (lambda: workloads.narrow_nll(10_000, 30), "rows"),
        (lambda: workloads.norm_gelu(300, 1000), "rows_and_columns"),
        (lambda: workloads.norm_swiglu(300, 1000), "rows_and_columns"),
    ],
)
def test_a_row_loss_and_its_gradient_pass_over_the_data_once(workload, schedule):
    loss, params, data = workload()
    report = explain(ft.value_and_grad(loss), params, *data)
    assert [kernel.schedule for kernel in large_kernels(report, 300_000)] == [schedule]
    column_sums = 24_000 * torch.get_num_threads() * ("columns" in schedule)  # each thread has its own
    assert report.torch_calls == [] and max(report.memory) < 20_000 + column_sums


def test_reductions_of_one_input_share_a_pass():
    report = explain(lambda x: (x.sum(0), x.square().sum(0), x.max()), torch.randn(500, 64))
    assert len(large_kernels(report, 500 * 64)) == 1


def test_a_large_total_is_not_fused_with_its_use():
    """That would leave one row, and so one thread."""
    report = explain(lambda x: x / x.sum(), torch.randn(1 << 20))
    assert [kernel.schedule for kernel in report.kernels] == ["total", "pointwise"]


def test_repeated_layers_give_the_same_kernels():
    def distinct(layers):
        loss, params, data = workloads.gpt(layers, width=64, batch=8, length=64, vocab=128)
        return {kernel.source for kernel in explain(ft.grad(loss), params, *data).kernels}

    assert distinct(3) == distinct(6)


def test_an_activation_saves_only_its_input():
    def loss(w, x):
        h = x @ w
        return ((0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3)))) @ w).square().sum()

    report = explain(ft.grad(loss), torch.randn(128, 128), torch.randn(512, 128))
    assert sorted(value.primitive for value in report.saved) == ["matmul", "matmul", "mul"]
    assert "tanh" in {value.primitive for value in report.recomputed}


def test_an_activation_that_waits_for_a_product_is_not_saved():
    def loss(w, v, x):
        return ((F.silu(x @ w) * (x @ v)) @ w).square().sum()

    report = explain(ft.grad(loss, argnums=(0, 1)), *torch.randn(2, 128, 128), torch.randn(512, 128))
    assert "silu" in {value.primitive for value in report.recomputed} - {v.primitive for v in report.saved}


def test_temporaries_are_freed_after_their_last_use():
    def chain(x, w):
        for _ in range(20):
            x = torch.tanh(x @ w)
        return x.sum()

    x = torch.randn(256, 256)
    for backend in ("torch", "cpu"):
        assert ft.explain(chain, x, x, backend=backend).peak_bytes // x.nbytes == 2
