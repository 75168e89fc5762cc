"""Jitted and rematerialized modules under the libraries that wrap a module's `forward`."""

import copy
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import functrace as ft
from functrace.errors import BudgetError, UnsupportedError
from tests.support.eager import assert_same
from tests.support.modules import assert_trains_alike


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.25), nn.Linear(16, 2))


def test_accelerates_mixed_precision():
    model, x = network().eval(), torch.randn(5, 8)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        ours, theirs = accelerator.prepare(ft.jit(copy.deepcopy(model)), copy.deepcopy(model))
        assert "Functrace" in ours(x).grad_fn.next_functions[0][0].name()
        assert_same(ours(x), theirs(x), rtol=1e-2, atol=1e-2)
        assert not torch.equal(ours(x), model(x))
        assert_same(accelerator.unwrap_model(ours, keep_fp32_wrapper=False)(x), model(x))
    finally:
        AcceleratorState._reset_state(True)


def test_an_assigned_forward_leaves_the_original_alone_and_is_noticed():
    model, x = network().eval(), torch.randn(5, 8)
    jitted = ft.jit(model)
    outer, forward = ft.jit(lambda x: jitted(x)), jitted.forward
    assert_same(outer(x), model(x))
    jitted.forward = lambda x: forward(x) * 2
    assert_same([jitted(x), outer(x), ft.jit(jitted)(x)], [model(x) * 2] * 3)
    del jitted.forward
    assert_same([jitted(x), outer(x)], [model(x)] * 2)


@pytest.mark.parametrize(
    "wrap", [ft.remat, lambda x: ft.jit(ft.remat(x, budget="1MiB")), lambda x: ft.remat(ft.jit(x))]
)
def test_a_rematerialized_module_trains(wrap):
    model = network()
    ours = wrap(copy.deepcopy(model))
    assert isinstance(ours, nn.Sequential) and ours.state_dict().keys() == model.state_dict().keys()
    assert_trains_alike(ours, model, (torch.randn(5, 8),))


def test_a_copy_keeps_the_budget():
    limited = ft.jit(ft.remat(network(), budget=1))
    for each in limited, copy.deepcopy(limited), pickle.loads(pickle.dumps(limited)):
        with pytest.raises(BudgetError):
            each(torch.randn(500, 8)).sum().backward()


def test_a_subclass_that_holds_other_tensors_is_not_told_to_drop_its_class():
    class Sharded(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    with pytest.raises(UnsupportedError, match="the plain tensors that it holds"):
        ft.jit(torch.sin)(torch.Tensor._make_wrapper_subclass(Sharded, (3,)))
