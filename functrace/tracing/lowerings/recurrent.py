"""Recurrent networks, unrolled. torch's composite would hand an LSTM to a fused kernel with no rules.

A sequence is held as torch packs it: the rows of every time step in one matrix, with the number of rows in
each step beside it. Sequences of one length are the case where those numbers are equal.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, zeros
from functrace.ir.strides import dense_strides
from functrace.ir.types import INEXACT, require
from functrace.tracing.lowerings.matmul import linear
from functrace.tracing.lowerings.operands import cast_like, widened
from functrace.tracing.lowerings.random import dropout_of
from functrace.tracing.lowerings.registry import Strided, lowers
from functrace.tracing.trace import current_trace

State = Sequence[Atom]
# (the input's share of the gates, the hidden state's share, the state) -> the next state
Update = Callable[[Atom, Atom, State], State]


def _gates(x: Atom, count: int) -> Sequence[Atom]:
    return p.split(x, 1, [x.shape[1] // count] * count)


def _lstm(from_input: Atom, from_hidden: Atom, state: State) -> State:
    admit, forget, candidate, reveal = _gates(from_input + from_hidden, 4)
    cell = p.sigmoid(forget) * state[1] + p.sigmoid(admit) * p.tanh(candidate)
    return [p.sigmoid(reveal) * p.tanh(cell), cell]


def _gru(from_input: Atom, from_hidden: Atom, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
    new = p.tanh(x_new + h_new * p.sigmoid(x_reset + h_reset))
    return [(state[0] - new) * p.sigmoid(x_keep + h_keep) + new]


def _tanh(from_input: Atom, from_hidden: Atom, _: State) -> State:
    return [p.tanh(from_input + from_hidden)]


def _relu(from_input: Atom, from_hidden: Atom, _: State) -> State:
    x = from_input + from_hidden
    return [p.where(x <= 0, 0, x)]


def _affine(x: Atom, weight: Atom, bias: Atom | None = None) -> Atom:
    result = linear(x, weight, bias)
    require(result is not NotImplemented and x.dtype in INEXACT, "{} does not fit {}", weight.type, x.type)
    return result


class _Cell(NamedTuple):
    update: Update
    input_weight: Atom
    hidden_weight: Atom
    input_bias: Atom | None = None
    hidden_bias: Atom | None = None
    projection: Atom | None = None

    def drive(self, x: Atom) -> Atom:
        """The input's share of the gates, which needs no state and so is one product for all steps."""
        return _affine(x, self.input_weight, self.input_bias)

    def step(self, drive: Atom, state: State) -> list[Atom]:
        from_hidden = _affine(state[0], self.hidden_weight, self.hidden_bias)
        require(all(x.dtype == drive.dtype for x in state), "the state has another dtype than the input")
        wide = self.update(widened(drive), widened(from_hidden), [widened(x) for x in state])
        hidden, *rest = (p.convert(x, drive.dtype) for x in wide)
        return [hidden if self.projection is None else _affine(hidden, self.projection), *rest]

    def sweep(self, x: Atom, counts: Sequence[int], state: State, backwards: bool) -> tuple[Atom, State]:
        """Every step's output, and the last state. A step leaves the rows of shorter sequences alone."""
        drives = p.split(self.drive(x), 0, counts)
        outputs = []
        for drive in reversed(drives) if backwards else drives:
            active = self.step(drive, [p.slice(part, 0, 0, drive.shape[0]) for part in state])
            state = [p.update_slice(old, new, 0, 0) for old, new in zip(state, active, strict=True)]
            outputs.append(active[0])
        return p.concat(outputs[::-1] if backwards else outputs, 0), state


def _stack(parts: Sequence[Atom]) -> Atom:
    return p.concat([p.reshape(part, (1, *part.shape)) for part in parts], 0)


def _unstack(x: Atom) -> list[Atom]:
    return [p.reshape(part, x.shape[1:]) for part in p.split(x, 0, [1] * x.shape[0])]


def _layers(
    update: Update,
    x: Atom,
    counts: Sequence[int],
    initial: State,
    weights: Sequence[Atom],
    has_biases: bool,
    layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
) -> list[Atom]:
    """The last layer's outputs, then the final states."""
    sweeps = layers * (1 + bidirectional)
    each, spare = divmod(len(weights), sweeps)
    projects = update is _lstm and each % 2 == 1
    require(not spare and each == 2 + 2 * has_biases + projects, "{} weights do not fit", len(weights))
    require(all(s.shape[:-1] == (sweeps, counts[0]) for s in initial), "the initial state does not fit")
    states = list(zip(*map(_unstack, initial), strict=True))
    finals: list[State] = []
    for layer in range(layers):
        if layer and train and rate:
            x = dropout_of(x, rate)
        outputs = []
        for backwards in (False, True)[: 1 + bidirectional]:
            own = weights[len(finals) * each :][:each]
            cell = _Cell(update, *own[: each - projects])._replace(projection=own[-1] if projects else None)
            output, final = cell.sweep(x, counts, states[len(finals)], backwards)
            outputs.append(output)
            finals.append(final)
        x = p.concat(outputs, 1)
    return [x, *map(_stack, zip(*finals, strict=True))]


def _as_state(hidden: Atom | list[Atom]) -> State:
    return [hidden] if isinstance(hidden, Atom) else hidden


def _padded(update: Update, x: Atom, hidden: Atom | list[Atom], weights: list[Atom], *options: Any) -> Any:
    *layer_options, batch_first = options
    state = _as_state(hidden)
    if dtype := torch_internals.caller_autocast_dtype(x.device):
        # Only the fused LSTM is cast whole. In the other networks, the composite casts product by product.
        if update is not _lstm or state[0].shape != state[1].shape:
            return NotImplemented
        if x.dtype != torch.float64:
            x = p.convert(x, dtype)
            state, weights = ([p.convert(a, dtype) for a in group] for group in (state, weights))
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    x = p.permute(x, order)
    steps, rows, width = x.shape
    packed = p.reshape(x, (steps * rows, width))
    output, *finals = _layers(update, packed, [rows] * steps, state, weights, *layer_options)
    output = p.permute(p.reshape(output, (steps, rows, output.shape[1])), order)
    return Strided(output, dense_strides(output.shape, order)), *finals


def _integers(x: Atom) -> list[int]:
    """The contents of a vector that decides the structure of the program, guarded."""
    require(x.ndim == 1 and x.dtype == torch.int64, "expected a vector of int64, got {}", x.type)
    values = current_trace().concrete(x)
    with torch_internals.untraced():
        return values.tolist()


def _packed(update: Update, x: Atom, counts: Atom, hidden: Atom | list[Atom], *options: Any) -> Any:
    return tuple(_layers(update, x, _integers(counts), _as_state(hidden), *options))


def _one_step(update: Update, x: Atom, hidden: Atom | list[Atom], *weights: Atom) -> Any:
    if torch_internals.caller_autocast_dtype(x.device):
        return NotImplemented
    cell, state = _Cell(update, *weights), _as_state(hidden)
    require(x.ndim == 2 and len({part.shape for part in state}) == 1, "the state does not fit {}", x.type)
    result = cell.step(cell.drive(x), state)
    return result[0] if isinstance(hidden, Atom) else tuple(result)


for _name, _update in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items():
    lowers(f"{_name}.input")(functools.partial(_padded, _update))
    lowers(f"{_name}.data")(functools.partial(_packed, _update))
    lowers(f"{_name}_cell")(functools.partial(_one_step, _update))


def _constant(values: list[int], device: torch.device) -> Atom:
    with torch_internals.untraced():
        tensor = torch.tensor(values, dtype=torch.int64, device=device)
    return current_trace().constant(tensor)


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
