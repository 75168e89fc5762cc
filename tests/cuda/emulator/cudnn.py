"""Stand-ins for cuDNN's recurrent networks and CUDA's fused cells, as strict as torch's own.

The weights lie in one buffer, matrices first. The reserve space holds dropout's seed, and is spoilt by a backward
call. Dropout's state is hidden, and is seeded again from the generator whenever that has been set. bfloat16 is
left to torch's own loop, as it is before cuDNN 9.13. Convolutions and norms do not know of this cuDNN.
"""

import contextlib
import ctypes
import types
import warnings
from unittest import mock

import torch

from tests.cuda.emulator.operators import aten, implements

KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
DTYPES = (torch.float16, torch.float32, torch.float64)
_STATE_BYTES = 64


def _placement(weights, each):
    """The buffer's size, and each weight's offset. There is room for biases even in a network with none."""
    order = sorted(range(len(weights)), key=lambda i: weights[i].ndim == 1)
    offsets, size = {}, 0
    for i in order:
        offsets[i], size = size, size + weights[i].numel()
    return size + (0 if each > 3 else 2 * len(weights[0]) * len(weights) // each), offsets


def _views(buffer, weights, each):
    size, offsets = _placement(weights, each)
    assert buffer.shape == (size,)
    return [buffer[offsets[i] : offsets[i] + w.numel()].view(w.shape) for i, w in enumerate(weights)]


def _copied(weights, each, dtype=None):
    buffer = weights[0].new_zeros(_placement(weights, each)[0], dtype=dtype)
    for view, weight in zip(_views(buffer, weights, each), weights, strict=True):
        view.view(-1).copy_(weight.detach().view(-1))
    return buffer


@implements("_cudnn_rnn_flatten_weight")
def _flatten(weights, each, input_size, mode, hidden, projected, layers, batch_first, bidirectional):
    _check_sizes(weights, each, input_size, mode, hidden, projected, layers, bidirectional)
    buffer = _copied(weights, each)
    for weight, view in zip(weights, _views(buffer, weights, each), strict=True):
        weight.set_(view)
    return buffer


def _check_sizes(weights, each, input_size, mode, hidden, projected, layers, bidirectional):
    rows = (1, 1, 4, 3)[mode] * hidden
    fits = weights[0].shape == (rows, input_size) and weights[1].shape == (rows, projected or hidden)
    if not fits or len(weights) != each * layers * (1 + bidirectional) or each % 2 != bool(projected):
        raise RuntimeError("the weights do not fit the network")


def _own_buffer(weights, each):
    """The buffer that the weights lie in, if they are where cuDNN wants them."""
    size, offsets = _placement(weights, each)
    buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())[:size]
    addresses = [buffer.data_ptr() + offsets[i] * buffer.itemsize for i in range(len(weights))]
    return buffer if len(buffer) == size and addresses == [w.data_ptr() for w in weights] else None


def _on_host(x, weights, hx, cx, options, seed):
    """The network by the CPU's kernels, from and to tensors there."""
    mode, _, _, layers, batch_first, rate, train, bidirectional, counts = options
    has_biases, hidden = any(w.ndim == 1 for w in weights), hx if cx is None else (hx, cx)
    rest = hidden, weights, has_biases, layers, rate, train, bidirectional
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        arguments = (torch.tensor(counts, device="cpu"), *rest) if counts else (*rest, batch_first)
        return getattr(torch, KINDS[mode])(x, *arguments)


def _checked_operands(x, weights, each, buffer, hx, cx, options):
    """Their copies on the host, as doubles. The weights' values are the buffer's."""
    mode, hidden, projected, layers, _, _, _, bidirectional, _ = options
    _check_sizes(weights, each, x.shape[-1], mode, hidden, projected, layers, bidirectional)
    state = [hx] if cx is None else [hx, cx]
    if {(a.dtype, a.device) for a in (x, *state, *weights, buffer)} != {(x.dtype, x.device)}:
        raise RuntimeError("Input and parameter tensors are not the same dtype, or at the same device")
    if not all(part.is_contiguous() for part in state):
        raise RuntimeError("rnn: hx is not contiguous")
    assert len(state) == 1 + (mode == 2) and x.dtype in DTYPES
    x, hx, cx, *weights = (
        a if a is None else a.detach().to("cpu", torch.float64, copy=True)
        for a in (x, hx, cx, *_views(buffer, weights, each))
    )
    return x, weights, hx, cx


@implements("_cudnn_init_dropout_state")
def _new_dropout_state(rate, train, seed, device=None, **_):
    return torch.full((_STATE_BYTES // 8,), seed % 2**31, device=device).view(torch.uint8)


@implements("_cudnn_rnn")
def _rnn(x, weights, each, buffer, hx, cx, *options):
    *options, dropout_state = options
    rate, train = options[5:7]
    if buffer is None:
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=1)
        buffer = _copied(weights, each)
    seed = dropout_state.view(torch.int64).add_(1)[0].item() if rate and train else 0
    results = _on_host(*_checked_operands(x, weights, each, buffer, hx, cx, options), options, seed)
    y, hy, cy = [*(result.to(x) for result in results), x.new_empty(0)][:3]
    reserve = torch.full((train * (y.numel() + bool(rate)),), seed + 1, device=x.device)
    return y, hy, cy, reserve.view(torch.uint8), buffer


@implements("_cudnn_rnn_backward")
def _rnn_backward(x, weights, each, buffer, hx, cx, y, dy, dhy, dcy, *options):
    *options, dropout_state, reserve, wanted = options
    batch_first, rate, train = options[4:7]
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    assert (y.transpose(0, 1) if batch_first else y).is_contiguous() and (cx is not None or not wanted[2])
    assert not rate or dropout_state.shape == (_STATE_BYTES,)
    seed = reserve.view(torch.int64)[0].item()
    assert len(reserve) == 8 * (y.numel() + bool(rate)) and seed
    reserve.data.zero_()
    with torch.inference_mode(False), torch.enable_grad():
        own, own_weights, *state = _checked_operands(x, weights, each, buffer, hx, cx, options)
        leaves = [a.requires_grad_() for a in (own, *state, *own_weights) if a is not None]
        results = _on_host(own, own_weights, *state, options, seed - 1)
        torch.testing.assert_close(results[0].to(y), y)
        pairs = [(a, ct.to(a)) for a, ct in zip(results, (dy, dhy, dcy), strict=False) if ct is not None]
        outputs, cotangents = zip(*pairs, strict=True)
        gradients = [
            g.to(x) for g in torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
        ]
    dweights = _views(_copied([g.contiguous() for g in gradients[-len(weights) :]], each), weights, each)
    return *[*gradients[: -len(weights)], None][:3], dweights if wanted[3] else []


@implements("_cudnn_rnn", key="AutocastCUDA")
def _rnn_under_autocast(x, weights, each, buffer, hx, cx, *options):
    """It casts to float16, whatever autocast's dtype is."""
    half = lambda a: a if a is None or a.dtype == torch.float64 else a.half()
    with torch.autocast("cuda", enabled=False):
        if weights[0].dtype not in (torch.float16, torch.float64):
            buffer, weights = _copied(weights, each, torch.float16), [*map(half, weights)]
        return aten._cudnn_rnn(half(x), weights, each, buffer, half(hx), half(cx), *options)


def _lstm_cell(x_gates, h_gates, cell):
    admit, forget, candidate, reveal = (x_gates + h_gates).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return reveal.sigmoid() * cell.tanh(), cell


def _gru_cell(x_gates, h_gates, state):
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x_gates.chunk(3, 1), h_gates.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_keep + h_keep).sigmoid() * (state - new),)


def _fused(cell, x_gates, h_gates, state, x_bias=None, h_bias=None):
    """Above autograd, which so gives it its derivative. It rounds once."""
    if x_bias is not None:
        x_gates, h_gates = x_gates.double() + x_bias, h_gates.double() + h_bias
    results = cell(x_gates.double(), h_gates.double(), state.double())
    return *(y.to(state.dtype) for y in results), state.new_empty(0)


for _name, _cell in (("lstm", _lstm_cell), ("gru", _gru_cell)):
    for _key in ("AutogradCUDA", "CUDA"):
        implements(f"_thnn_fused_{_name}_cell", key=_key)(lambda *args, cell=_cell: _fused(cell, *args))


@implements("_pack_padded_sequence")
def _pack(x, lengths, batch_first):
    """The counts stay on the host."""
    rows, counts = aten._pack_padded_sequence(x.cpu(), lengths, batch_first)
    return rows.to(x.device), counts


for _library in ("cudnn", "miopen"):
    if hasattr(aten, _name := f"_use_{_library}_ctc_loss"):
        implements(_name, f"{_name}.Tensor")(lambda *args: False)


def _is_acceptable(x):
    return torch.backends.cudnn.enabled and x.is_cuda and x.dtype in DTYPES and x.numel() > 0


for _key in ("AutogradCUDA", "CUDA"):
    implements("cudnn_is_acceptable", key=_key)(_is_acceptable)


@contextlib.contextmanager
def installed(library):
    dropout_states = {}

    def recur(mode, x, counts, state, weights, has_biases, layers, rate, train, bidirectional, batch_first):
        (hx, cx), index = [*state, None][:2], x.device.index
        hidden = state[-1].shape[2]
        projected = hx.shape[2] if hx.shape[2] != hidden else 0
        each = 2 + 2 * has_biases + bool(projected)
        if train and rate and (library.take_rnn_reset(index) or index not in dropout_states):
            seed = torch.empty((), dtype=torch.int64, device=x.device).random_().item()
            dropout_states[index] = _new_dropout_state(rate, train, seed, x.device)
        counts = [] if counts is None else counts.tolist()
        options = mode, hidden, projected, layers, batch_first, rate, train, bidirectional, counts
        buffer = _own_buffer(weights, each)
        return aten._cudnn_rnn(x, weights, each, buffer, hx, cx, *options, dropout_states.get(index))[:3]

    library.connect_cudnn()
    library.take_rnn_reset.restype = ctypes.c_bool
    own = torch.library.Library("emulated", "FRAGMENT")
    own.define(
        "recur(int mode, Tensor x, Tensor? counts, Tensor[] state, Tensor[] weights, bool has_biases, int layers, "
        "float rate, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
    )
    own.impl("recur", recur, "CompositeImplicitAutograd")
    modes = types.SimpleNamespace(RNNMode=types.SimpleNamespace(**{kind: i for i, kind in enumerate(KINDS)}))
    try:
        with (
            mock.patch.dict(torch.backends.cudnn.rnn.get_cudnn_mode.__globals__, _cudnn=modes),
            mock.patch.dict(vars(torch.backends.cudnn), is_acceptable=_is_acceptable),
            mock.patch.object(torch, "_use_cudnn_rnn_flatten_weight", lambda: True),
        ):
            yield
    finally:
        own._destroy()
