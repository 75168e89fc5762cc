"""Recurrent networks, unrolled into other primitives.

A sequence is held as torch packs it: the rows of every time step in one matrix, with the number of rows in
each step beside it. Sequences of one length are the case where those numbers are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.promotion import compute_dtype
from functrace.ir.types import HALF, INEXACT, require
from functrace.torch_internals import Network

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
        return _affine(x, self.input_weight, self.input_bias)

    def step(self, drive: Atom, state: State) -> list[Atom]:
        from_hidden = _affine(state[0], self.hidden_weight, self.hidden_bias)
        require(all(x.dtype == drive.dtype for x in state), "the state has another dtype than the input")
        wide = self.update(_widened(drive), _widened(from_hidden), [_widened(x) for x in state])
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


def recurrent_step(kind: str, x: Atom, state: State, weights: Sequence[Atom]) -> list[Atom]:
    cell = _Cell(_UPDATES[kind], *weights)
    return cell.step(cell.drive(x), state)


def unrolled(
    network: Network,
    x: Atom,
    initial: State,
    weights: Sequence[Atom],
    drop: Callable[[Atom], Atom] | None = None,
) -> list[Atom]:
    """The last layer's outputs, then the final states. `drop` is applied between layers."""
    kind, has_biases, layers, bidirectional, _, counts, _ = network
    update, sweeps = _UPDATES[kind], network.sweeps
    each, spare = divmod(len(weights), sweeps)
    projects = kind == "lstm" and each % 2 == 1
    require(not spare and each == 2 + 2 * has_biases + projects, "{} weights do not fit", len(weights))
    require(all(s.shape[:-1] == (sweeps, counts[0]) for s in initial), "the initial state does not fit")
    states = list(zip(*map(_unstack, initial), strict=True))
    finals: list[State] = []
    for layer in range(layers):
        if layer and drop:
            x = drop(x)
        outputs = []
        for backwards in (False, True)[: 1 + bidirectional]:
            own = weights[len(finals) * each :][:each]
            cell = _Cell(update, *own[: each - projects])._replace(projection=own[-1] if projects else None)
            output, final = cell.sweep(x, counts, states[len(finals)], backwards)
            outputs.append(output)
            finals.append(final)
        x = p.concat(outputs, 1)
    return [x, *map(_stack, zip(*finals, strict=True))]
