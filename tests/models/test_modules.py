"""Modules that a transformed function calls, through functional_call or as captured objects."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import functrace as ft
from tests.support.eager import assert_same
from tests.support.modules import assert_functional_step, assert_trains_alike


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.unused = nn.Embedding(5, 4), nn.Linear(4, 5), nn.Linear(1, 1)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(x + self.table(x.argmax(-1)))


class Averaged(nn.Linear):
    """A teacher under no_grad, and a buffer that follows the weights."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("average", torch.ones(4, 4))

    def forward(self, x):
        with torch.no_grad():
            self.average.lerp_(self.weight, 0.25)
            target = (x @ (self.average + self.weight)).tanh()
        return super().forward(x) - target


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, key_padding_mask=torch.tensor([[0, 0, 1], [0, 1, 1]]).bool())


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


def hooked():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model[1].register_forward_hook(lambda module, args, output: output + args[0])
    return model


MODULES = {
    "tied weights": Tied,
    "buffer under no_grad": Averaged,
    "batch norm and dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(0.3)),
    "cumulative batch norm": lambda: nn.BatchNorm1d(3, momentum=None),
    "lstm": lambda: nn.LSTM(4, 2, num_layers=2, dropout=0.2),
    "gru": lambda: nn.GRU(4, 2, bidirectional=True),
    "attention": lambda: Attention(4, 2, dropout=0.2, batch_first=True),
    "autocast": lambda: Mixed(nn.Linear(4, 4), nn.ReLU()),
    "hooks": hooked,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 2)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", MODULES)
def test_gradients_through_functional_call(name, backend):
    assert_functional_step(ft.jit, MODULES[name](), (torch.randn(2, 3, 4),))


@pytest.mark.parametrize("name", MODULES)
def test_training_without_jit_and_as_a_jitted_module(name, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    module, x = MODULES[name](), torch.randn(2, 3, 4)
    assert_functional_step(lambda f: f, module, (x,))
    module = MODULES[name]()
    assert_trains_alike(ft.jit(copy.deepcopy(module)), module, (x,))


class Noisy(nn.Dropout):
    pass


def double_output(module, args, output):
    return output * 2


CHANGES = {
    "eval": lambda model: model.eval(),
    "dtype": lambda model: model.double(),
    "a setting that only torch reads": lambda model: setattr(model[1], "p", 0.9),
    "a new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(3))),
    "no parameter": lambda model: setattr(model[0], "bias", None),
    "new data": lambda model: setattr(model[0].weight, "data", torch.ones(3, 3)),
    "frozen": lambda model: model.requires_grad_(False),
    "another layer": lambda model: model.append(nn.Tanh()),
    "a hook": lambda model: model[0].register_forward_hook(double_output),
    "a global hook": lambda model: nn.modules.module.register_module_forward_hook(double_output),
    "another forward": lambda model: setattr(model[0], "forward", torch.sin),
}


@pytest.mark.counts_traces
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_captured_module_is_seen(name):
    model, traces = nn.Sequential(nn.Linear(3, 3), Noisy(0.2)), []

    def f(x):
        return model(x.to(model[0].weight.dtype))

    jitted, x = ft.jit(lambda x: traces.append(None) or f(x), backend="torch"), torch.randn(4, 3)
    jitted(x), jitted(x)
    assert len(traces) == 1
    handle = CHANGES[name](model)
    try:
        torch.manual_seed(1)
        ours = jitted(x)
        torch.manual_seed(1)
        theirs = f(x)
    finally:
        getattr(handle, "remove", lambda: None)()
    assert_same(ours, theirs)
    assert ours.requires_grad == theirs.requires_grad


def test_a_module_may_be_moved_to_where_it_is_but_not_converted():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(2, 3)
    model(x).sum().backward()
    assert_same(ft.jit(lambda x: model.to("cpu").float()(x), backend="torch")(x), model(x))
    with pytest.raises(ft.errors.UnsupportedError, match="Convert the module before the call"):
        ft.jit(lambda x: model.double()(x.double()))(x)
    assert {x.dtype for x in model.parameters()} == {torch.float32}


def test_a_module_made_inside_the_function_may_be_converted():
    def f(x):
        return nn.LayerNorm(3).double()(x)

    x = torch.randn(2, 3, dtype=torch.float64)
    assert_same(ft.jit(f, backend="torch")(x), f(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_deprecated_backward_hook_is_refused_even_if_it_comes_late():
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(3)
    jitted = ft.jit(model, backend="torch")
    jitted(x)
    model[0].register_backward_hook(lambda *_: None)
    with pytest.raises(ft.errors.UnsupportedError, match="register_full_backward_hook"):
        jitted(x)
