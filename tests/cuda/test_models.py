"""Whole training steps on the emulated GPU. NVRTC compiles all their kernels when the tests end."""

import pytest
import torch

import functrace as ft
from benchmarks import gpu_models, gpu_plan
from tests.cuda import on_gpu_models


@pytest.mark.parametrize("name", on_gpu_models.CHECKS)
def test_a_step_matches_eager(name, gpu):
    on_gpu_models.CHECKS[name](gpu.device)
    assert gpu.launched


def test_a_large_llama_plans_few_kernels_no_score_matrix_and_less_memory_than_eager(gpu):
    """Two layers of the sixteen. `python -m benchmarks.gpu_plan` has them all."""
    one, two = (gpu_plan.planned_step(layers=layers) for layers in (1, 2))
    assert len(two.kernels) - len(one.kernels) <= 15
    scores = 4 * 32 * 2048 * 2048
    types = [x.type for equation in two.program.equations for x in equation.outputs]
    assert not [type for type in types if type.numel >= scores and 128_256 not in type.shape]
    products = [e for e in two.program.equations if "matmul" in e.primitive.name]
    assert {x.dtype for e in products for x in e.operands} == {torch.bfloat16}
    assert gpu_plan.planned_peak(two) <= gpu_plan.eager_step(layers=2).peak


def test_eager_is_counted_on_fake_tensors_as_on_real_ones(gpu):
    sizes = {
        "layers": 1,
        "rows": 2,
        "length": 8,
        "vocab_size": 32,
        "hidden_size": 512,
        "intermediate_size": 16,
    }
    with gpu.device:
        model, batch = gpu_models.llama(**sizes)
    with gpu_plan.Ledger() as real:
        real.leave_out([*model.parameters(), *model.buffers(), *batch.values()])
        gpu_models.training_step(model, batch)
    fake = gpu_plan.eager_step(**sizes)
    assert fake.peak == pytest.approx(real.peak, abs=512) and not +(fake.operators - real.operators)


def test_a_jitted_module_takes_less_memory_than_eager_through_backward(gpu):
    with gpu.device:
        model, batch = gpu_models.llama(2, 2, 64, vocab_size=256, hidden_size=64, intermediate_size=128)

    def peak(module):
        gpu_models.training_step(module, batch)
        model.zero_grad()
        with gpu_plan.Ledger() as ledger:
            ledger.leave_out([*model.parameters(), *model.buffers(), *batch.values()])
            gpu_models.training_step(module, batch)
        return ledger.peak

    gradients = sum(x.nbytes for x in model.parameters())
    assert gradients < peak(ft.jit(model)) <= peak(model)
