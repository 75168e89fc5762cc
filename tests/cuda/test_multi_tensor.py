"""Like kernels over many tensors share a launch."""

import copy
import re

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from functrace import cuda
from functrace.backends.cuda import nvrtc
from tests.cuda.compiling import needs_nvrtc
from tests.support import optimizers
from tests.support.eager import assert_same

# Those of a wide GPT-2.
LAYER = [(1600,), (1600,), (4800, 1600), (4800,), (1600, 1600), (1600,)] * 2
MODEL = [(50257, 1600), (1024, 1600), *LAYER * 12]


def typed(shape):
    return ft.TensorType(shape, torch.float32, torch.device("cuda", 0))


def launches(gpu, f, *args):
    """The result of a call, and the kernels that it launched."""
    gpu.launched.clear()
    return f(*args), list(gpu.launched)


def test_hundreds_of_tensors_are_updated_in_as_few_launches_as_hold_their_addresses(emulated_gpu):
    shapes = [(3,), (5, 7), (1030,)] * 10 + [(size,) for size in range(30, 150)]
    ours, theirs = (torch.manual_seed(0) and optimizers.state_for(shapes) for _ in range(2))
    _, kernels = launches(emulated_gpu, ft.jit(optimizers.foreach_adamw), *ours)
    optimizers.foreach_adamw(*theirs)
    assert_same(ours, theirs)
    assert sum(kernel.function.count("sqrt_f32(") for kernel in kernels) < 30  # sizes share their code
    assert len(kernels) == 2 and all(8 * len(kernel.parameters) <= 4096 for kernel in kernels)


def test_symbolic_sizes_fit_among_the_parameters(emulated_gpu):
    f = ft.jit(lambda tensors: [x.sin() for x in tensors], dynamic=True)
    for size in (40, 44):
        tensors = [torch.rand(size + i % 3, 8) for i in range(260)]
        results, kernels = launches(emulated_gpu, f, tensors)
        assert_same(results, [x.sin() for x in tensors])
        assert len(kernels) < 10 and any(kernel.arguments for kernel in kernels)
        assert all(8 * len(kernel.parameters + kernel.arguments) <= 4096 for kernel in kernels)


@needs_nvrtc
def test_the_kernels_of_a_large_model_do_not_spill_and_move_whole_vectors():
    report = ft.explain(optimizers.clipped_adamw, *optimizers.state_for(MODEL, typed), backend="cuda")
    assert len(report.kernels) + len(report.torch_calls) < 30 and report.peak_bytes < 8 << 20
    joined = [kernel for kernel in report.kernels if kernel.name.startswith("multi_tensor")]
    for kernel in joined[0], joined[-1]:
        compiled = nvrtc.compile_source(kernel.source, 90)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.log)) == {"0"}
        assert re.search(r"ld\.global\S*\.v4\.", compiled.ptx)
        # A thread branches to its own addresses. It does not select among all of them.
        assert len(re.findall(r"selp\.b64", compiled.ptx)) < 20


def test_a_modules_parameters_and_running_statistics_are_written_in_one_launch(emulated_gpu):
    def step(model, x, y):
        loss, params = F.cross_entropy(model(x), y), list(model.parameters())
        grads = torch.autograd.grad(loss, params)
        with torch.no_grad():
            torch._foreach_add_(params, grads, alpha=-0.1)
        return loss.detach()

    ours = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 4))
    theirs, jitted, batch = copy.deepcopy(ours), ft.jit(step), (torch.randn(5, 6), torch.randint(4, (5,)))
    for _ in range(3):
        loss, kernels = launches(emulated_gpu, jitted, ours, *batch)
        assert_same((loss, ours.state_dict()), (step(theirs, *batch), theirs.state_dict()))
    assert sum(x.kind == "written" for x in kernels[-1].parameters) == len(ours.state_dict())


def test_sums_of_squares_share_launches_and_have_the_bits_of_separate_ones(emulated_gpu):
    def squares(tensors):
        return [x.square().sum() for x in tensors]

    tensors = [torch.randn(size) for size in (70_000, 50_001, 70_000, 20, 100, 3000, 2900)]
    together, kernels = launches(emulated_gpu, ft.jit(squares), tensors)
    assert_same(together, squares(tensors))
    assert_same(together, [ft.jit(squares)([x])[0] for x in tensors], rtol=0, atol=0)
    assert len(kernels) <= 3


def test_one_misaligned_tensor_needs_no_other_kernel(emulated_gpu):
    step = ft.jit(lambda tensors: [x.mul_(2) for x in tensors])
    _, aligned = launches(emulated_gpu, step, [torch.ones(40), torch.ones(64)])
    tensors = [torch.ones(41)[1:], torch.ones(64)]
    assert launches(emulated_gpu, step, tensors)[1] == aligned
    assert torch.cat(tensors).tolist() == [2.0] * 104


def layers(weights, x):
    with torch.autocast("cuda", torch.bfloat16):
        for weight in weights:
            x = F.linear(x, weight).relu()
    return x.float().sum()


def test_the_weight_casts_of_a_training_step_share_a_launch(emulated_gpu):
    weights, x = [torch.randn(8 + i + 1, 8 + i) for i in range(6)], torch.randn(4, 8)
    step = ft.jit(ft.grad(layers))
    expected = torch.autograd.grad(layers(leaves := [w.clone().requires_grad_() for w in weights], x), leaves)
    assert_same(step(weights, x), list(expected))
    casts = [
        kernel for kernel in ft.explain(step, weights, x).kernels if set(kernel.primitives) == {"convert"}
    ]
    assert [len(kernel.writes) for kernel in casts] == [7, 6]


def test_casts_stay_apart_where_joining_them_would_raise_the_peak():
    report = ft.explain(layers, [typed((4096, 4096))] * 6, typed((8, 4096)), backend="cuda")
    assert report.peak_bytes < 1.1 * 4096 * 4096 * 2


def test_launches_do_not_wait_while_that_would_keep_large_temporaries():
    def sums(x, weights):
        return [(x @ weight).sum() for weight in weights]

    report = ft.explain(sums, typed((4096, 64)), [typed((64, 4096))] * 6, backend="cuda")
    assert report.peak_bytes < 1.1 * 4096 * 4096 * 4


def test_donated_state_is_updated_where_it_lies_in_one_launch(emulated_gpu):
    *state, grads = optimizers.state_for([(37, 21), (21,), (5, 3), (2000,)])[:4]
    expected, addresses = (
        optimizers.functional_adam(*state, grads),
        {x.data_ptr() for x in optree.tree_leaves(state)},
    )
    step = ft.jit(optimizers.functional_adam, donate_argnums=(0, 1, 2))
    explained = [kernel.name for kernel in ft.explain(step, *state, grads).kernels]
    new, kernels = launches(emulated_gpu, step, *state, grads)
    assert [kernel.name for kernel in kernels] == explained
    assert_same(new, expected)
    assert len(kernels) == 1 and {x.data_ptr() for x in optree.tree_leaves(new)} == addresses


def test_a_donated_tensor_is_not_overwritten_in_the_launch_that_reads_it_for_another(emulated_gpu):
    def f(x, y, z):
        return x[:30].sin(), y.sin(), z.sin()

    x, y, z = torch.randn(3, 50).unbind()
    assert_same(ft.jit(f, donate_argnums=0)(x.clone(), y, z), f(x, y, z))


def test_a_kernel_with_a_check_takes_the_memory_of_a_donated_tensor(emulated_gpu):
    step = ft.jit(lambda x, y, index: (x @ y)[index] + 1, donate_argnums=0)
    x, y, index = torch.rand(5, 5), torch.rand(5, 5), torch.randperm(5)
    expected, result = (x @ y)[index] + 1, step(x, y, index)
    assert_same(result, expected)
    assert result.data_ptr() == x.data_ptr()
    with pytest.raises(IndexError):
        step(result, y, index + 9)


def test_a_failed_check_skips_the_writes_of_every_launch(emulated_gpu, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")

    @ft.jit
    def step(tensors, table, index):
        picked = table[index].sum()
        torch._foreach_add_(tensors, 1.0)
        tensors[0].add_(picked)
        return picked

    tensors = [torch.zeros(3) for _ in range(520)]
    assert step(tensors, torch.ones(4), torch.tensor([9])).isnan()
    with pytest.raises(IndexError):
        cuda.synchronize()
    assert not torch.stack(tensors).any()
    step(tensors, torch.ones(4), torch.tensor([1]))
    assert torch.stack(tensors)[:, 0].tolist() == [2.0] + [1.0] * 519
