"""Checks of recurrent networks for a real GPU, as plain functions of a device.

The tests run them on the virtual one.
"""

import contextlib
import functools
import operator
import warnings
from functools import partial

import optree
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import functrace as ft
from functrace.errors import UnsupportedError
from tests.cuda.on_gpu_libraries import assert_close, normal


class Packed(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        y, state = self.network(pack_padded_sequence(x, [2, 3], enforce_sorted=False))
        return pad_packed_sequence(y)[0], state


class Stepped(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return functools.reduce(lambda state, row: self.cell(row, state), x, None)


# Each takes an input [3, 2, 4].
NETWORKS = {
    "lstm": partial(nn.LSTM, 4, 5),
    "deep lstm": partial(nn.LSTM, 4, 5, 2, batch_first=True, bidirectional=True),
    "projected lstm": partial(nn.LSTM, 4, 5, 2, proj_size=3),
    "projected lstm with no bias": partial(nn.LSTM, 4, 5, bias=False, proj_size=3),
    "gru": partial(nn.GRU, 4, 5, 2),
    "tanh with no bias": partial(nn.RNN, 4, 5, bias=False, bidirectional=True),
    "relu": partial(nn.RNN, 4, 5, nonlinearity="relu"),
    "packed lstm": lambda: Packed(nn.LSTM(4, 5, bidirectional=True)),
    "packed gru": lambda: Packed(nn.GRU(4, 5)),
    "lstm cell": lambda: Stepped(nn.LSTMCell(4, 5)),
    "gru cell": lambda: Stepped(nn.GRUCell(4, 5)),
    "tanh cell": lambda: Stepped(nn.RNNCell(4, 5)),
}


@contextlib.contextmanager
def cudnn(enabled):
    """Without TF32, so that cuDNN and the scans agree. It must not warn of scattered weights."""
    with torch.backends.cudnn.flags(enabled=enabled, allow_tf32=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LSTM with projections")
        warnings.filterwarnings("error", "RNN module weights")
        yield


def made(make, device, dtype=torch.float32):
    torch.manual_seed(0)
    return make().to(device, dtype), normal(device, 3, 2, 4, dtype=dtype)


def weights_of(module):
    return {name: x.detach().clone() for name, x in module.named_parameters()}


def loss_of(results):
    return sum(y.double().sin().sum() for y in optree.tree_leaves(results))


def step(f, module, x):
    """The results, and the gradients of `x` and the parameters."""
    leaves = [x.detach().requires_grad_(), *module.parameters()]
    results = optree.tree_leaves(f(leaves[0]))
    return [*results, *torch.autograd.grad(loss_of(results), leaves)]


def network(name, enabled, device, backend="cuda"):
    """As a jitted module, and as a function of other weights."""
    with cudnn(enabled):
        module, x = made(NETWORKS[name], device)
        eager = step(module, module, x)
        assert_close(step(ft.jit(module, backend=backend), module, x), eager, roundings=64)
        weights, other = weights_of(module), NETWORKS[name]().to(device)
        gradient = ft.grad(lambda x, weights: loss_of(functional_call(other, weights, x)), (0, 1))
        dx, dweights = ft.jit(gradient, backend=backend)(x, weights)
        assert_close([dx, *map(dweights.get, weights)], eager[-1 - len(weights) :], roundings=64)


def under_autocast(name, dtype, enabled, device, backend="cuda"):
    with cudnn(enabled):
        module, x = made(NETWORKS[name], device)
        calls = map(torch.autocast("cuda", dtype), (ft.jit(module, backend=backend), module))
        assert_close(*(step(f, module, x) for f in calls), roundings=8, dtype=dtype)


def in_dtype(dtype, device, backend="cuda"):
    with cudnn(True):
        if dtype == torch.bfloat16:  # eager does not flatten those
            warnings.filterwarnings("ignore", "RNN module weights")
        module, x = made(NETWORKS["gru"], device, dtype)
        assert_close(step(ft.jit(module, backend=backend), module, x), step(module, module, x), roundings=8)


def in_eval_mode(device, backend="cuda"):
    """Eager's cuDNN has no gradient there. Without its dropout, it is the same network."""
    with cudnn(True):
        module, x = made(partial(nn.LSTM, 4, 5, 2, dropout=0.5), device)
        jitted = ft.jit(module.eval(), backend=backend)
        with torch.inference_mode():
            assert_close(optree.tree_leaves(jitted(x)), optree.tree_leaves(module(x)), roundings=64)
        ours = step(jitted, module, x)
        module.train().dropout = 0.0
        assert_close(ours, step(module, module, x), roundings=64)


def _transforms(api, module, weights, x):
    f = lambda weights, x: functional_call(module, weights, x)[0]
    gradient = api.grad(lambda weights, x: loss_of(f(weights, x)), (0, 1))
    xs, ensemble = torch.stack([x, -x]), {name: torch.stack([w, w / 2]) for name, w in weights.items()}
    each = api.vmap if api is ft else _in_a_loop
    return {
        "jvp": lambda: api.jvp(f, (weights, x), (weights, x)),
        "vmap": lambda: each(partial(f, weights))(xs),
        "vmap over weights": lambda: each(lambda weights: f(weights, x))(ensemble),
        "vmap of grad": lambda: each(partial(gradient, weights))(xs),
        "grad of vmap": lambda: api.grad(lambda weights: loss_of(each(partial(f, weights))(xs)))(weights),
        "grad of grad": lambda: api.grad(lambda x: loss_of(gradient(weights, x)))(x),
        "jvp of grad": lambda: api.jvp(partial(gradient, weights), (x,), (x,)),
        "jacrev": lambda: api.jacrev(lambda x: f(weights, x)[-1, 0])(x),
        "remat": lambda: api.grad(lambda x: loss_of((ft.remat(f) if api is ft else f)(weights, x)))(x),
    }


def _in_a_loop(f):
    def looped(batch):
        results = [f(optree.tree_map(operator.itemgetter(i), batch)) for i in range(2)]
        return optree.tree_map(lambda *xs: torch.stack(xs), *results)

    return looped


TRANSFORMS = list(_transforms(ft, None, {}, torch.zeros(())))


def transformed(transform, name, device):
    """Against torch.func on the CPU, since eager's cuDNN has none of these."""
    with cudnn(True):
        results = []
        for api, place in ((ft, device), (torch.func, "cpu")):
            module, x = made(NETWORKS[name], place, torch.float64)
            results.append(_transforms(api, module, weights_of(module), x)[transform]())
        torch.testing.assert_close(*results, check_device=False)


def dropout(enabled, device, backend="cuda"):
    """Three steps from one seed give eager's masks, with other draws between, even if each step is traced."""
    with cudnn(enabled):
        module, x = made(partial(nn.GRU, 4, 8, 3, dropout=0.5), device)
        f = lambda x: F.dropout(module(F.dropout(x, 0.25))[0], 0.25)
        eager = lambda: step(f, module, x)[1]
        jitted, fixed = ft.jit(f, backend=backend), weights_of(module)
        loss = lambda x: loss_of(F.dropout(functional_call(module, fixed, F.dropout(x, 0.25))[0], 0.25))
        runs = []
        for gradient in (
            eager,
            lambda: step(jitted, module, x)[1],
            lambda: ft.grad(loss)(x),
            lambda: ft.grad(ft.remat(loss))(x),
        ):
            torch.manual_seed(1)
            runs.append([gradient(), gradient(), eager(), torch.rand(4, device=device)])
        assert not torch.equal(*runs[0][:2])
        for run in runs[1:]:
            assert_close(run, runs[0], roundings=64)


def hidden_masks_are_not_guessed(device):
    with cudnn(True):
        module, x = made(partial(nn.LSTM, 4, 5, 2, dropout=0.5), device)
        calls = _transforms(ft, module, weights_of(module), x)
        del calls["remat"]

        def double_backward():
            leaf = x.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(loss_of(ft.jit(module)(leaf)), leaf, create_graph=True)
            gradient.square().sum().backward()

        for name, call in {**calls, "double backward": double_backward}.items():
            with contextlib.suppress(UnsupportedError):
                call()
                raise AssertionError(f"{name} did not raise")


CHECKS = {
    **{f"rnn: {name}": partial(network, name, True) for name in NETWORKS},
    **{f"rnn without cuDNN: {name}": partial(network, name, False) for name in ("deep lstm", "packed gru")},
    **{
        f"rnn under autocast{' without cuDNN' * (not enabled)}: {name}": partial(
            under_autocast, name, torch.bfloat16, enabled
        )
        for name in ("projected lstm", "packed gru", "tanh with no bias", "lstm cell", "gru cell")
        for enabled in (True, False)[: 2 - ("cell" in name)]
    },
    **{
        f"rnn in {dtype}": partial(in_dtype, dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float64)
    },
    "rnn in eval mode": in_eval_mode,
    **{f"rnn: {transform}": partial(transformed, transform, "projected lstm") for transform in TRANSFORMS},
    "rnn: vmap of packed sequences": partial(transformed, "vmap", "packed lstm"),
    "rnn dropout": partial(dropout, True),
    "rnn dropout without cuDNN": partial(dropout, False),
    "rnn dropout is never repeated wrongly": hidden_masks_are_not_guessed,
}
