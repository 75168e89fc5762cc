"""Recurrent networks as scans: one for each layer and direction.

The input is [steps, rows, features], or a matrix as torch packs it: the rows of every step, one step after another.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, TensorType, current_builder, zeros
from functrace.ir.promotion import compute_dtype
from functrace.ir.types import HALF, INEXACT, require
from functrace.torch_internals import Network
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.flags import parts, place, present
from functrace.transforms.safe_rows import where_rows
from functrace.transforms.scan import rows_of, scan

# A step with up to this many rows takes about as long as reading its weights does.
_FREE_ROWS = 8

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


_UPDATES = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}


def _widened(x: Atom) -> Atom:
    return p.convert(x, compute_dtype(x.dtype))


def _affine(x: Atom, weight: Atom, bias: Atom | None = None) -> Atom:
    fits = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    require(fits and x.dtype in INEXACT, "{} does not fit {}", weight.type, x.type)
    if bias is None:
        return x @ p.transposed(weight)
    addend = p.broadcast_to(bias, (x.shape[0], *bias.shape))
    # In a wider type, the sum rounds as well in the kernel for the gates.
    return p.add_matmul(addend, x, p.transposed(weight)) if x.dtype in HALF else _affine(x, weight) + addend


class _Cell(NamedTuple):
    update: Update
    input_weight: Atom
    hidden_weight: Atom
    input_bias: Atom | None = None
    hidden_bias: Atom | None = None
    projection: Atom | None = None

    def drive(self, x: Atom) -> Atom:
        """The input's share of the gates, which needs no state and so is one product for all steps."""
        return _affine(x, self.input_weight, self.input_bias if x.dtype in HALF else None)

    def step(self, drive: Atom, state: State) -> list[Atom]:
        if self.input_bias and drive.dtype not in HALF:  # the kernel for the gates adds it in passing
            require(self.input_bias.shape == drive.shape[1:], "{} does not fit", self.input_bias.type)
            drive = drive + p.broadcast_to(self.input_bias, drive.shape)
        from_hidden = _affine(state[0], self.hidden_weight, self.hidden_bias)
        require(all(x.dtype == drive.dtype for x in state), "the state has another dtype than the input")
        wide = self.update(_widened(drive), _widened(from_hidden), [_widened(x) for x in state])
        hidden, *rest = (p.convert(x, drive.dtype) for x in wide)
        return [hidden if self.projection is None else _affine(hidden, self.projection), *rest]

    def loop(
        self, drives: Atom, masks: Sequence[Atom], state: State, backwards: bool
    ) -> tuple[Atom, list[Atom]]:
        """Every step's output, and the last state. If there is a mask, a step changes only the rows in it."""
        if drives.shape[0] == 1:
            state = self.step(p.reshape(drives, drives.shape[1:]), state)
            return _stack(state[:1]), state
        weights = [x for x in self[1:] if isinstance(x, Atom)]

        def emit(weights: list[Atom], state: list[Atom], drive: list[Atom], mask: list[Atom]) -> list[Atom]:
            cell = _Cell(self.update, *place(weights, present(self[1:])))  # type: ignore[arg-type]
            if not mask:
                state = cell.step(drive[0], state)
                return [*state, state[0]]
            # The other rows compute with zeros, so that their zero cotangents meet no NaN.
            own, *active = (where_rows(mask[0], x, zeros(x.type)) for x in (*drive, *state))
            active = cell.step(own, active)
            return [*(where_rows(mask[0], *pair) for pair in zip(active, state, strict=True)), active[0]]

        types = [types_of(weights), types_of(state), rows_of([drives]), rows_of(masks)]
        body = build_body(types, emit, location=current_builder().origin.location)
        *state, outputs = scan(body, weights, state, [drives, *masks], drives.shape[0], backwards)
        return outputs, state


def _stack(parts: Sequence[Atom]) -> Atom:
    return p.concat([p.reshape(part, (1, *part.shape)) for part in parts], 0)


def _unstack(x: Atom) -> list[Atom]:
    return [p.reshape(part, x.shape[1:]) for part in p.split(x, 0, [1] * x.shape[0])]


def _as_matrix(x: Atom) -> Atom:
    return p.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


class _Span:
    """Consecutive steps of packed sequences, as one loop in which each step is padded to the first one's rows."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.shape, self.total = (len(counts), counts[0]), sum(counts)
        self._masks: list[Atom] = []
        if counts[0] == counts[-1]:
            return
        runs = [(count, len(list(steps))) for count, steps in itertools.groupby(counts)]
        rows = p.concat([Literal(count, TensorType((n,), torch.int64, device)) for count, n in runs], 0)
        starts = p.cumsum(rows, axis=0) - rows
        rows, starts = (p.broadcast_along(x, self.shape, [1]) for x in (rows, starts))
        row = p.iota(self.shape, 1, device)
        self._masks = [row < rows]
        self._packed_rows = p.where(self._masks[0], starts + row, 0)
        targets = _as_matrix(p.where(self._masks[0], starts + row, self.total))
        blank = zeros(targets.type.with_shape((self.total + 1,)))
        self._padded_rows = p.slice(
            p.scatter(blank, p.iota(targets.shape, 0, device), targets), 0, 0, self.total
        )

    def run(self, cell: _Cell, drives: Atom, state: State, backwards: bool) -> tuple[Atom, list[Atom]]:
        if self._masks:
            drives = p.gather(drives, self._packed_rows)
        drives = p.reshape(drives, (*self.shape, drives.shape[-1]))
        active = [p.slice(part, 0, 0, self.shape[1]) for part in state]
        outputs, active = cell.loop(drives, self._masks, active, backwards)
        outputs = p.gather(_as_matrix(outputs), self._padded_rows) if self._masks else _as_matrix(outputs)
        return outputs, [p.update_slice(old, new, 0, 0) for old, new in zip(state, active, strict=True)]


def _spans(counts: Sequence[int], device: torch.device) -> list[_Span]:
    """A new one starts where padding would be most of the work. The rows have then fallen by over a half."""
    spans, start, useful = [], 0, 0
    for step, count in enumerate(counts):
        useful += count + _FREE_ROWS
        if (step + 1 - start) * counts[start] > 2 * useful:
            spans.append(_Span(counts[start:step], device))
            start, useful = step, count + _FREE_ROWS
    return [*spans, _Span(counts[start:], device)]


def _sweep(cell: _Cell, x: Atom, spans: Sequence[_Span], state: State, backwards: bool) -> tuple[Atom, State]:
    if not spans:
        drives = cell.drive(_as_matrix(x))
        return cell.loop(p.reshape(drives, (*x.shape[:2], drives.shape[1])), [], state, backwards)
    order = -1 if backwards else 1
    pieces = p.split(cell.drive(x), 0, [span.total for span in spans])
    outputs = []
    for span, drives in zip(spans[::order], pieces[::order], strict=True):
        output, state = span.run(cell, drives, state, backwards)
        outputs.append(output)
    return p.concat(outputs[::order], 0), state


def recurrent_step(kind: str, x: Atom, state: State, weights: Sequence[Atom]) -> list[Atom]:
    cell = _Cell(_UPDATES[kind], *weights)
    return cell.step(cell.drive(x), state)


def run_in_loops(
    network: Network, operands: Sequence[Atom], drop: Callable[[Atom], Atom] | None = None
) -> list[Atom]:
    """The last layer's outputs, then the final states. `drop` is applied between layers."""
    kind, has_biases, layers, bidirectional, _, counts, _ = network
    (x,), initial, weights = parts(operands, 1, network.states)
    update, sweeps = _UPDATES[kind], network.sweeps
    each, spare = divmod(len(weights), sweeps)
    projects = kind == "lstm" and each % 2 == 1
    require(not spare and each == 2 + 2 * has_biases + projects, "{} weights do not fit", len(weights))
    rows = counts[0] if x.ndim == 2 else x.shape[1]
    require(all(s.shape[:-1] == (sweeps, rows) for s in initial), "the initial state does not fit")
    spans = _spans(counts, x.device) if x.ndim == 2 else []
    states = list(zip(*map(_unstack, initial), strict=True))
    finals: list[State] = []
    for layer in range(layers):
        if layer and drop:
            x = drop(x)
        outputs = []
        for backwards in (False, True)[: 1 + bidirectional]:
            own = weights[len(finals) * each :][:each]
            cell = _Cell(update, *own[: each - projects])._replace(projection=own[-1] if projects else None)
            output, final = _sweep(cell, x, spans, states[len(finals)], backwards)
            outputs.append(output)
            finals.append(final)
        x = p.concat(outputs, x.ndim - 1)
    return [x, *map(_stack, zip(*finals, strict=True))]
