"""Recurrent networks: cuDNN where eager would use it, and otherwise scans.

torch's composite would hand an LSTM on the CPU to a fused kernel with no rules.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, zeros
from functrace.ir.strides import dense_strides
from functrace.ir.types import FLOAT, is_absent, require
from functrace.torch_internals import Network
from functrace.tracing.devices import usable
from functrace.tracing.lowerings.operands import cast_like
from functrace.tracing.lowerings.random import dropout_of
from functrace.tracing.lowerings.registry import Strided, lowers
from functrace.tracing.monitoring import note_setting
from functrace.tracing.trace import current_trace
from functrace.transforms.cudnn_rnn import run_by_cudnn
from functrace.transforms.recurrent import recurrent_step, run_in_loops


def _cudnn_dtype(x: Atom, autocast: torch.dtype | None) -> torch.dtype | None:
    """The dtype that cuDNN would work in, or None if eager would not use it."""
    if x.device.type != "cuda" or x.dtype not in FLOAT or not x.type.numel:
        return None
    note_setting("torch.backends.cudnn.enabled", torch_internals.is_cudnn_enabled)
    if not torch_internals.is_cudnn_enabled():
        return None
    if is_absent(x.device):  # autocast gives cuDNN float16, whatever its own dtype
        return torch.float16 if autocast and x.dtype != torch.float64 else x.dtype
    return torch_internals.cudnn_rnn_dtype(x.dtype, x.device, autocast)


def _run(network: Network, x: Atom, state: list[Atom], weights: list[Atom], casts: bool) -> Sequence[Atom]:
    """`casts` says that autocast, if it is on, applies to all the operands."""
    autocast = torch_internals.caller_autocast_dtype(x.device) if casts else None
    by_cudnn = _cudnn_dtype(x, autocast)
    if autocast:
        (x,), state, weights = (
            [a if a.dtype == torch.float64 else p.convert(a, by_cudnn or autocast) for a in group]
            for group in ([x], state, weights)
        )
    if not by_cudnn:
        drop = functools.partial(dropout_of, rate=network.dropout) if network.dropout else None
        return run_in_loops(network, [x, *state, *weights], drop)
    if network.dropout:
        current_trace().before_draw(None, x.device)
    if network.packed:
        return run_by_cudnn(network, [x, *state, *weights])
    steps, rows, width = x.shape
    network = network._replace(counts=(rows,) * int(steps))
    output, *finals = run_by_cudnn(network, [p.reshape(x, (steps * rows, width)), *state, *weights])
    return [p.reshape(output, (steps, rows, output.shape[1])), *finals]


def _network(kind: str, counts: Sequence[int], packed: bool, *options: Any) -> Network:
    has_biases, layers, rate, train, bidirectional = options
    return Network(kind, has_biases, layers, bidirectional, rate if train else 0.0, tuple(counts), packed)


def _as_state(hidden: Atom | list[Atom]) -> list[Atom]:
    return [hidden] if isinstance(hidden, Atom) else hidden


def _padded(kind: str, x: Atom, hidden: Atom | list[Atom], weights: list[Atom], *options: Any) -> Any:
    *layer_options, batch_first = options
    state = _as_state(hidden)
    # Off a GPU, only the fused LSTM is cast whole. In the others, the composite casts product by product.
    casts = x.device.type == "cuda" or (kind == "lstm" and state[0].shape == state[1].shape)
    if not casts and torch_internals.caller_autocast_dtype(x.device):
        return NotImplemented
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    x = p.permute(x, order)
    require(x.shape[0] > 0, "the sequence is empty")
    output, *finals = _run(_network(kind, (), False, *layer_options), x, state, weights, casts)
    output = p.permute(output, order)
    return Strided(output, dense_strides(output.shape, order)), *finals


def _integers(x: Atom) -> list[int]:
    """The contents of a vector that decides the structure of the program, guarded."""
    require(x.ndim == 1 and x.dtype == torch.int64, "expected a vector of int64, got {}", x.type)
    values = current_trace().concrete(x)
    with torch_internals.untraced():
        return values.tolist()


def _packed(
    kind: str, x: Atom, counts: Atom, hidden: Atom | list[Atom], weights: list[Atom], *options: Any
) -> Any:
    network = _network(kind, _integers(counts), True, *options)
    return tuple(_run(network, x, _as_state(hidden), weights, x.device.type == "cuda"))


def _one_step(kind: str, x: Atom, hidden: Atom | list[Atom], *weights: Atom) -> Any:
    # CUDA's autocast has cast the operands. Elsewhere, the composite casts product by product.
    if x.device.type != "cuda" and torch_internals.caller_autocast_dtype(x.device):
        return NotImplemented
    state = _as_state(hidden)
    require(x.ndim == 2 and len({part.shape for part in state}) == 1, "the state does not fit {}", x.type)
    result = recurrent_step(kind, x, state, weights)
    return result[0] if isinstance(hidden, Atom) else tuple(result)


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    lowers(f"{_kind}.input")(functools.partial(_padded, _kind))
    lowers(f"{_kind}.data")(functools.partial(_packed, _kind))
    lowers(f"{_kind}_cell")(functools.partial(_one_step, _kind))


def _constant(values: list[int], device: torch.device) -> Atom:
    with torch_internals.untraced():
        tensor = torch.tensor(values, dtype=torch.int64, device=usable(device))
    return p.to_device(current_trace().constant(tensor), device)


def _conjugate(sizes: Sequence[int]) -> list[int]:
    """The rows in each step from the lengths of the sequences, or the other way round."""
    require(sizes[-1] > 0 and list(sizes) == sorted(sizes, reverse=True), "sizes must be positive and sorted")
    return [sum(size > position for size in sizes) for position in range(sizes[0])]


def _packed_positions(counts: Sequence[int], device: torch.device) -> list[Atom]:
    """The step and the sequence of each packed row."""
    steps = [step for step, count in enumerate(counts) for _ in range(count)]
    return [_constant(steps, device), _constant([row for count in counts for row in range(count)], device)]


@lowers("_pack_padded_sequence")
def _pack(x: Atom, lengths: Atom, batch_first: bool) -> tuple[Atom, Atom]:
    require(lengths.device.type == "cpu", "the lengths must be on the CPU, not {}", lengths.device)
    x = p.move_axis(x, int(batch_first), 0)
    counts = _conjugate(_integers(lengths))
    require(counts[0] == x.shape[1] and len(counts) <= x.shape[0], "the lengths do not fit {}", x.type)
    return p.gather(x, *_packed_positions(counts, x.device)), _constant(counts, lengths.device)


@lowers("_pad_packed_sequence")
def _unpack(
    x: Atom, sizes: Atom, batch_first: bool, padding: float, total_length: int
) -> tuple[Strided, Atom]:
    counts = _integers(sizes)
    require(not 0 < total_length < len(counts), "total_length is less than the longest sequence")
    padded = zeros(x.type.with_shape((max(total_length, len(counts)), counts[0], *x.shape[1:])))
    result = p.scatter(cast_like(padding, padded), x, *_packed_positions(counts, x.device))
    order = (1, 0, *range(2, result.ndim)) if batch_first else tuple(range(result.ndim))
    result = p.permute(result, order)
    return Strided(result, dense_strides(result.shape, order)), _constant(_conjugate(counts), sizes.device)
