"""`jit(module)` is a module."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call

import functrace as ft
from tests.support.eager import assert_same, seeded
from tests.support.modules import assert_trains_alike


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 2))


def jit(module, **options):
    return ft.jit(module, backend="torch", **options)


def test_it_trains_and_follows_modes_and_conversions(backend):
    theirs, x = network(), torch.randn(8, 3)
    ours = ft.jit(copy.deepcopy(theirs))
    assert_trains_alike(ours, theirs, (x,))
    assert ours.eval() is ours
    assert_trains_alike(ours, theirs.eval(), (x,))
    assert_trains_alike(ours.train().double(), theirs.train().double(), (x.double(),))


@pytest.mark.counts_traces
def test_training_traces_once_and_runs_as_one_node():
    module, traces = network(), []
    module[0].register_forward_hook(lambda *_: traces.append(None))
    jitted, x = jit(module), torch.randn(8, 3)
    assert_trains_alike(jitted, copy.deepcopy(module), (x,), steps=3)
    assert len(traces) == 1 + 3
    assert "Functrace" in jitted(x).grad_fn.name()


class Versioned(nn.Linear):
    def get_extra_state(self):
        return self.version

    def set_extra_state(self, state):
        self.version = state


def test_state_dicts_keep_their_keys_in_both_directions():
    def parent(wrap, version):
        layer = Versioned(3, 3)
        layer.version = version
        return nn.ModuleDict({"a": wrap(layer), "b": wrap(network())})

    plain, jitted = parent(lambda x: x, 1), parent(jit, 2)
    assert list(dict(jitted.named_parameters())) == list(dict(plain.named_parameters()))
    jitted.load_state_dict(plain.state_dict())
    assert_same(jitted.state_dict(), plain.state_dict())
    x = torch.randn(4, 3)
    seeded(jitted["b"], x)
    other = parent(lambda x: x, 3)
    jitted.load_state_dict(other.state_dict(), assign=True)
    assert_same(seeded(jitted["b"], x), seeded(other["b"], x))
    plain.load_state_dict(jitted.state_dict())
    assert plain["a"].version == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_jitted_and_has_weights_of_its_own(duplicate):
    jitted, x = jit(network()).eval(), torch.randn(4, 3)
    before = jitted(x)
    twin = duplicate(jitted)
    nn.init.zeros_(jitted[0].weight)
    assert_same(twin(x), before)
    assert not torch.equal(jitted(x), before)
    assert "Functrace" in twin(x).grad_fn.name()


def test_it_has_the_module_s_class_attributes_and_signature():
    module = network()
    jitted = jit(jit(module))
    assert isinstance(jitted, nn.Sequential) and repr(jitted) == repr(module)
    assert list(jitted[1:]) == list(module)[1:]
    assert inspect.signature(jitted.forward) == inspect.signature(module.forward)
    jitted.note = "shared"
    assert module.note == "shared" and type(module) is nn.Sequential


def test_its_own_hooks_run_on_every_call_with_real_tensors():
    jitted, seen = jit(nn.Linear(3, 2)), []
    jitted.register_forward_hook(lambda module, args, output: seen.append(output))
    jitted.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    for _ in range(2):
        output = jitted(torch.randn(3, requires_grad=True))
        output.sum().backward()
        assert_same(seen[-2:], [output, torch.ones(2)])
    assert len(seen) == 4


def test_it_works_inside_other_transforms():
    module, x = nn.Linear(3, 2), torch.randn(5, 3)

    def per_example(model, transforms):
        gradient = transforms.grad(lambda params, x: functional_call(model, params, x).square().sum())
        return transforms.vmap(gradient, (None, 0))(dict(model.named_parameters()), x)

    assert_same(per_example(jit(module), ft), per_example(module, torch.func))


def test_explain_reports_the_backend_that_it_was_given():
    assert ft.explain(jit(nn.Linear(3, 2)), torch.randn(3)).backend == "torch"


class Rounder(nn.Module):
    def forward(self, x, step):
        assert type(step) is float
        return x // step


def test_static_arguments_count_from_the_first_after_self():
    x = torch.randn(3)
    assert_same(jit(Rounder(), static_argnames="step")(x, 0.25), x // 0.25)
    assert_same(jit(Rounder(), static_argnums=1)(x, step=0.25), x // 0.25)


class Assigning(nn.Linear):
    """It keeps tensors in a buffer, in an attribute that it creates, and in a list."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.outputs = []

    def forward(self, x, fail=False):
        self.total = self.total + x.mean(0)
        y = super().forward(x + self.total)
        self.penalty = y.abs().mean()
        self.outputs.append(y.detach())
        assert not fail
        return y


def test_assignments_to_attributes_happen_on_every_call():
    theirs, x = Assigning(), torch.randn(4, 3)
    ours = jit(copy.deepcopy(theirs))
    with pytest.raises(AssertionError):
        ours(x, fail=True)
    assert not hasattr(ours, "penalty") and not ours.outputs and not ours.total.any()
    for module in (ours, theirs):
        for _ in range(3):
            (module(x).sum() + module.penalty).backward()
    assert_same(*([m.total, m.penalty, m.outputs, m.weight.grad] for m in (ours, theirs)))


def test_an_assignment_by_a_jitted_function_is_never_skipped_in_silence():
    module, x = Assigning(), torch.randn(4, 3)
    f = ft.jit(lambda x: module(x), backend="torch")
    twin = copy.deepcopy(module)
    for _ in range(2):
        f(x), twin(x)
    assert_same(*([m.total, m.penalty, m.outputs] for m in (module, twin)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_weights_that_a_hook_computes(wrap):
    ours, theirs = (seeded(lambda: nn.Sequential(wrap(nn.Linear(3, 2)))) for _ in range(2))
    assert_trains_alike(jit(ours), theirs, (torch.randn(4, 3),), steps=3)


def test_a_lazy_module_must_have_run():
    module, x = nn.Sequential(nn.LazyLinear(2)), torch.randn(4, 3)
    with pytest.raises(ft.errors.UnsupportedError, match="Call it once first"):
        jit(module)
    assert_same(module(x), jit(module)(x))
