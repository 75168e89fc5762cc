from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import functrace as ft
from tests.support.derivatives import assert_eager_strides, assert_higher_derivatives
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same
from tests.support.programs import normal

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

sequence = normal(3, 2, 4)
# The module, and its arguments.
NETWORKS = {
    "lstm": (partial(nn.LSTM, 4, 5), sequence, (normal(1, 2, 5, seed=1), normal(1, 2, 5, seed=2))),
    "deep lstm": (partial(nn.LSTM, 4, 5, 2, batch_first=True, dropout=0.3, bidirectional=True), sequence),
    "projected lstm": (partial(nn.LSTM, 4, 5, 2, bias=False, proj_size=3), sequence),
    "gru": (partial(nn.GRU, 4, 5, 2, dropout=0.5, bidirectional=True), sequence),
    "unbatched gru": (partial(nn.GRU, 4, 5, bias=False), sequence[:, 0], normal(1, 5)),
    "one step": (partial(nn.LSTM, 4, 5, bidirectional=True), sequence[:1]),
    "tanh": (partial(nn.RNN, 4, 5, batch_first=True), sequence),
    "relu": (partial(nn.RNN, 4, 5, nonlinearity="relu"), sequence),
    "lstm cell": (partial(nn.LSTMCell, 4, 5), sequence[0], (normal(2, 5, seed=1), normal(2, 5, seed=2))),
    "gru cell": (partial(nn.GRUCell, 4, 5, bias=False), sequence[0], normal(2, 5)),
    "tanh cell": (partial(nn.RNNCell, 4, 5), sequence[0, 0]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_values_and_gradients(name, backend):
    make, *args = NETWORKS[name]
    module = make().double()
    weights = {key: x.detach() for key, x in module.named_parameters()}
    assert_matches_eager(partial(functional_call, module), weights, tuple(args))


def test_single_precision_agrees_with_the_fused_kernel(backend):
    module = NETWORKS["deep lstm"][0]()
    assert_matches_eager(module, sequence.float())
    assert_eager_strides(lambda x: module(x)[0], sequence.float())


@pytest.mark.parametrize("name", ["projected lstm", "gru", "tanh", "lstm cell"])
def test_autocast(name):
    make, x, *_ = NETWORKS[name]
    module = make().eval()
    with torch.autocast("cpu"):
        assert_same(ft.jit(module, backend="torch")(x.float()), module(x.float()), rtol=2e-2, atol=2e-2)


def test_autocast_casts_a_plain_lstm_whole():
    module = nn.LSTM(4, 5)
    expected = module(sequence.float())[0].bfloat16()
    with torch.autocast("cpu"):
        assert_same(ft.jit(module, backend="torch")(sequence.float())[0], expected, rtol=2e-2, atol=2e-2)


def test_higher_derivatives_and_batching(backend):
    module = nn.LSTM(4, 3).double().requires_grad_(False)
    assert_higher_derivatives(lambda x: module(x)[0], sequence)
    assert_same(ft.vmap(module, 1, 1)(sequence), module(sequence))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.not_emulated("torch cannot pack with CUDA as the default device")
def test_packed_sequences(batch_first, backend):
    module = nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.2).double()

    def f(x):
        packed = pack_padded_sequence(x, torch.tensor([1, 3, 2]), batch_first, enforce_sorted=False)
        output, state = module(packed)
        return pad_packed_sequence(output, batch_first, -1.0, total_length=4), state

    assert_matches_eager(f, normal(3, 3, 4))


@pytest.mark.not_emulated("torch cannot pack with CUDA as the default device")
@pytest.mark.parametrize("kind", [nn.GRU, partial(nn.LSTM, proj_size=2)])
def test_packed_sequences_of_very_different_lengths(kind):
    module = kind(2, 3, bidirectional=True).double()
    lengths = torch.tensor([12, 9, 3, *[2] * 40, 1])
    f = lambda x: module(pack_padded_sequence(x, lengths))[0].data
    assert_matches_eager(f, normal(12, 44, 2))
    assert str(ft.make_ir(f)(normal(12, 44, 2))).count("scan[") == 4


def test_the_program_does_not_grow_with_the_sequence():
    module = NETWORKS["deep lstm"][0]().double()
    gradient = ft.make_ir(ft.grad(lambda x: module(x)[0].sum()))
    assert len(gradient(normal(2, 5, 4)).equations) == len(gradient(normal(2, 500, 4)).equations)


gru, cell = nn.GRU(4, 5).double(), nn.LSTMCell(4, 5).double()
state = normal(2, 5)
REFUSED = {
    "no steps": lambda: gru(sequence[:0]),
    "state dtype": lambda: gru(sequence, torch.zeros(1, 2, 5)),
    "cell features": lambda: cell(state),
    "cell state rows": lambda: cell(sequence[0], (state[:1], state[:1])),
    "cell state width": lambda: cell(sequence[0], (state, state[:, :1])),
    "gate count": lambda: torch.gru_cell(state, state, gru.weight_hh_l0[:5], gru.weight_hh_l0[:5]),
    "unsorted lengths": lambda: pack_padded_sequence(sequence, [1, 2]),
    "empty sequence": lambda: pack_padded_sequence(sequence, [2, 0]),
    "too few lengths": lambda: pack_padded_sequence(sequence, [2]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    assert_raises_like_eager(REFUSED[name])
