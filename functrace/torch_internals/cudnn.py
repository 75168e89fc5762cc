"""cuDNN's recurrent networks. The forward call is torch's own `lstm` or the like, so its dropout is eager's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrace.torch_internals.dispatch import untraced

_C: Any = torch._C
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers
is_cudnn_enabled = _C._get_cudnn_enabled


class Network(NamedTuple):
    """A recurrent network, and the sequences that it runs on. Those are held as the rows of one matrix."""

    kind: str  # torch's function
    has_biases: bool
    layers: int
    bidirectional: bool
    dropout: float
    counts: tuple[int, ...]  # the rows in each time step
    packed: bool

    @property
    def sweeps(self) -> int:
        return self.layers * (1 + self.bidirectional)

    @property
    def states(self) -> int:
        return 1 + (self.kind == "lstm")

    def __repr__(self) -> str:
        dropout = f", dropout={self.dropout}" * bool(self.dropout)
        return f"{self.kind}(layers={self.layers}, steps={len(self.counts)}{dropout})"


class _Weights(NamedTuple):
    """All that decides where cuDNN wants each weight."""

    shapes: tuple[torch.Size, ...]
    dtype: torch.dtype
    device: torch.device
    each: int  # for each layer and direction
    sizes: tuple[int, int, int, int]  # the mode, the hidden and the projected size, and the layers
    bidirectional: bool

    @staticmethod
    def of(network: Network, state: Sequence[Tensor], weights: Sequence[Tensor]) -> _Weights:
        each, hidden = len(weights) // network.sweeps, state[-1].shape[2]
        sizes = _MODES.index(network.kind), hidden, state[0].shape[2] * (each % 2), network.layers
        shapes, first = tuple([x.shape for x in weights]), weights[0]
        return _Weights(shapes, first.dtype, first.device, each, sizes, network.bidirectional)

    def flattened(self, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One buffer with copies of `weights`, and its views."""
        views = [_alias(x.contiguous()) for x in weights]  # torch points its arguments at the buffer
        options = self.each, self.shapes[0][1], *self.sizes, False, self.bidirectional
        return torch._cudnn_rnn_flatten_weight(views, *options), views

    def in_one_buffer(self, weights: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """A module's own weights are there already. With no biases, nothing shows that theirs are zeros."""
        size, offsets = _placement(self)
        first, memory = weights[0], weights[0].untyped_storage()
        addresses = [memory.data_ptr() + offset * first.itemsize for offset in offsets]
        in_place = self.each > 3 and memory.nbytes() == size * first.itemsize
        if in_place and [x.is_contiguous() and x.data_ptr() for x in weights] == addresses:
            return first.detach().as_strided((size,), (1,), 0), weights
        return self.flattened(weights)


@functools.lru_cache(maxsize=256)
def _placement(weights: _Weights) -> tuple[int, list[Any]]:
    blanks = [torch.empty(shape, dtype=weights.dtype, device=weights.device) for shape in weights.shapes]
    buffer, views = weights.flattened(blanks)
    return buffer.numel(), [view.storage_offset() for view in views]


def _alias(x: Tensor) -> Tensor:
    """The same memory, with a version of its own, and no inference tensor unless that mode is on."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _in_steps(rows: Tensor, network: Network) -> Tensor:
    rows = rows.contiguous()
    return rows if network.packed else rows.view(len(network.counts), network.counts[0], -1)


def _in_rows(steps: Tensor) -> Tensor:
    return steps.detach().flatten(0, -2)


@contextmanager
def _enabled() -> Iterator[None]:
    """A function may have turned cuDNN on for itself, which only its trace saw."""
    if is_cudnn_enabled():
        yield
        return
    _C._set_cudnn_enabled(True)
    try:
        yield
    finally:
        _C._set_cudnn_enabled(False)


@contextmanager
def _recording() -> Iterator[None]:
    """Autograd records, whatever the caller's modes, and no hook of the caller's gets what it saves."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    may_hook = _C._autograd._saved_tensors_hooks_is_enabled()
    with torch.inference_mode(False), torch.enable_grad(), hooks if may_hook else nullcontext():
        yield


def _call(network: Network, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], train: bool) -> Any:
    hidden = state if network.kind == "lstm" else state[0]
    options = (
        hidden,
        weights,
        network.has_biases,
        network.layers,
        network.dropout,
        train,
        network.bidirectional,
    )
    with _enabled():
        if network.packed:
            return getattr(torch, network.kind)(x, torch.tensor(network.counts, device="cpu"), *options)
        return getattr(torch, network.kind)(x, *options, False)


def cudnn_rnn(
    network: Network, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], saves: bool
) -> list[Tensor]:
    """The outputs and the final state. With `saves`, also the reserve space, and any dropout's state."""
    weights = _Weights.of(network, state, weights).in_one_buffer(weights)[1]
    x, state = _in_steps(x, network), [part.contiguous() for part in state]
    if not saves:
        y, *final = _call(network, x, state, weights, False)
        return [_in_rows(y), *final]
    with _recording():  # only autograd's node gets the reserve space
        x, state, weights = _alias(x).requires_grad_(), [*map(_alias, state)], [*map(_alias, weights)]
        y, *final = _call(network, x, state, weights, True)
    saved = [y.grad_fn._saved_result3.detach()]
    if network.dropout:
        saved.append(y.grad_fn._saved_dropout_state.clone())
    return [_in_rows(y), *map(Tensor.detach, final), *saved]


def _options(network: Network, layout: _Weights) -> tuple[Any, ...]:
    batch_sizes = network.counts if network.packed else ()
    return *layout.sizes, False, network.dropout, True, network.bidirectional, batch_sizes


def _pair(state: Sequence[Tensor]) -> list[Any]:
    return [*[part.contiguous() for part in state], None][:2]


def cudnn_rnn_backward(
    network: Network,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    for_weights: bool,
) -> list[Tensor]:
    """The gradients of `x`, the state and perhaps the weights. `kept` are the outputs, and what was saved."""
    layout = _Weights.of(network, state, weights)
    buffer, weights = layout.in_one_buffer(weights)
    y, reserve, dropout_state = [*kept, None][:3]
    assert y is not None and reserve is not None
    dx, *dstate, dweights = torch.ops.aten._cudnn_rnn_backward.default(
        *(_in_steps(x, network), weights, layout.each, buffer, *_pair(state)),
        *(_in_steps(y, network), _in_steps(cotangents[0], network), *_pair(cotangents[1:])),
        *_options(network, layout),
        dropout_state,
        reserve.clone(),  # it is written to
        [True, True, network.kind == "lstm", for_weights],
    )
    # The weights' gradients are views of one buffer.
    return [_in_rows(dx), *dstate[: network.states], *map(Tensor.clone, dweights)]


def cudnn_saved_bytes(
    network: Network, shapes: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> tuple[int, ...]:
    """The sizes of what `cudnn_rnn` saves, for operands of these shapes. Only a run tells them."""
    return _saved_bytes(network, tuple(shapes), dtype, device, _C._get_fp32_precision_getter("cuda", "rnn"))


@functools.lru_cache(maxsize=256)
def _saved_bytes(
    network: Network, shapes: Any, dtype: torch.dtype, device: torch.device, _: str
) -> tuple[int, ...]:
    with untraced():
        x, *rest = (torch.zeros(shape, dtype=dtype, device=device) for shape in shapes)
        state, weights = rest[: network.states], rest[network.states :]
        layout, dropout_state = _Weights.of(network, state, weights), None
        buffer, weights = layout.flattened(weights)
        if network.dropout:  # a state of its own, so that eager's stays where it is
            dropout_state = torch._cudnn_init_dropout_state(
                network.dropout, True, 0, dtype=torch.uint8, device=device
            )
        operands = _in_steps(x, network), weights, layout.each, buffer, *_pair(state)
        reserve = torch.ops.aten._cudnn_rnn.default(*operands, *_options(network, layout), dropout_state)[3]
        return tuple([x.numel() for x in (reserve, dropout_state) if x is not None])


@functools.cache
def cudnn_rnn_dtype(
    dtype: torch.dtype, device: torch.device, autocast: torch.dtype | None
) -> torch.dtype | None:
    """The dtype in which torch has cuDNN run a network on an input of `dtype`, or None if it does not.

    That depends on the GPU and on the versions, so the smallest network is tried.
    """
    casting = torch.autocast("cuda", autocast, enabled=autocast is not None, cache_enabled=False)
    with untraced(), _recording(), casting, warnings.catch_warnings(action="ignore"):
        x, state = torch.zeros(2, 1, 1, 8, dtype=dtype, device=device)
        weights = list(torch.zeros(2, 8, 8, dtype=dtype, device=device))
        network = Network("rnn_tanh", False, 1, False, 0.0, (1,), False)
        y, _ = _call(network, x.requires_grad_(), [state], weights, True)
        return y.dtype if y.grad_fn.name().startswith("CudnnRnn") else None
