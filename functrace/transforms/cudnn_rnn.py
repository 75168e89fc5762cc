"""Recurrent networks on cuDNN, which serves values and first gradients.

Operands are the input's rows, the initial state and the weights. Every other derivative, and a batch of weights,
comes from the network's scans. Those cannot have dropout's masks, which cuDNN keeps to itself.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import CPU, Atom, Effect, Equation, Primitive, Program, TensorType, build_program, zeros
from functrace.ir.builder import current_builder
from functrace.ir.evaluate import CheckFailure, evaluate
from functrace.ir.origin import located
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import is_absent, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense
from functrace.torch_internals import Network
from functrace.transforms.flags import Flags, parts, place, present, select
from functrace.transforms.jvp import push_forward
from functrace.transforms.linearize import linearize
from functrace.transforms.recurrent import run_in_loops
from functrace.transforms.reverse import emit_primal, emit_pullback
from functrace.transforms.vmap import emit_batched, is_batched

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_ADVICE = "Run the network under torch.backends.cudnn.flags(enabled=False), or without its dropout."


def _refuse(action: str) -> NoReturn:
    message = f"cuDNN keeps an RNN's dropout masks to itself, so functrace cannot {action}."
    raise UnsupportedError(located(message, current_builder().origin.location, _ADVICE))


class _HiddenState:
    """Stands for cuDNN's dropout state among the generators, so that no replay passes unnoticed."""

    device = CPU

    def get_state(self) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.uint8, device=CPU)

    def set_state(self, _: torch.Tensor) -> NoReturn:
        message = (
            "cuDNN cannot repeat an RNN's dropout masks, as it would have to for a higher derivative, "
            "for a loop under a memory budget, or after a value that was read from its results has changed."
        )
        raise UnsupportedError(located(message, advice=_ADVICE))


_HIDDEN_STATE = _HiddenState()


def _in_loops(network: Network, types: Sequence[TensorType]) -> Program:
    if network.dropout:
        _refuse("take more than a first gradient of it, or batch that")

    return build_program(types, lambda *operands: run_in_loops(network, operands), network.kind)


def _outputs(network: Network, types: Sequence[TensorType]) -> list[TensorType]:
    """cuDNN would not notice all the operands that do not fit."""
    (x,), state, weights = parts(types, 1, network.states)
    require(x.ndim == 2 and all(s.ndim == 3 for s in state), "the state does not fit {}", x)
    width, hidden, directions = state[0].shape[2], state[-1].shape[2], 1 + network.bidirectional
    gates, projects = _GATES[network.kind] * hidden, width != hidden
    shapes = [
        (sum(network.counts), x.shape[1]),
        *[(network.sweeps, network.counts[0], s.shape[2]) for s in state],
    ]
    for sweep in range(network.sweeps):
        shapes += [(gates, x.shape[1] if sweep < directions else directions * width), (gates, width)]
        shapes += [(gates,)] * 2 * network.has_biases + [(width, hidden)] * projects
    fits = list(types) == [x.with_shape(shape) for shape in shapes]
    require(fits, "{} cannot take {} with the state {} and the weights {}", network, x, state, weights)
    return [x.with_shape((x.shape[0], directions * width)), *state]


def _infer(*types: TensorType, network: Network, saved: tuple[int, ...]) -> list[TensorType]:
    return [*_outputs(network, types), *(TensorType((size,), torch.uint8, types[0].device) for size in saved)]


def _saved_bytes(network: Network, operands: Sequence[Atom]) -> tuple[int, ...]:
    _outputs(network, [x.type for x in operands])
    x, hidden = operands[0], operands[network.states].shape[2]
    if not is_absent(x.device):
        return torch_internals.cudnn_saved_bytes(network, [a.shape for a in operands], x.dtype, x.device)
    # An estimate, for a plan that is only looked at: each step's gates and state.
    reserve = (
        x.shape[0] * network.sweeps * (_GATES[network.kind] + network.states) * hidden * x.dtype.itemsize
    )
    return (reserve, 0) if network.dropout else (reserve,)


def _run(*operands: torch.Tensor, network: Network, saved: tuple[int, ...]) -> list[torch.Tensor]:
    (x,), state, weights = parts(operands, 1, network.states)
    if x.is_cpu:  # a trace for an absent GPU reads its values here
        results = evaluate(
            _in_loops(network._replace(dropout=0.0), [*map(TensorType.of, operands)]), operands
        )
        return [*results, *(x.new_zeros(size, dtype=torch.uint8) for size in saved)]
    results = torch_internals.cudnn_rnn(network, x, state, weights, bool(saved))
    if tuple([x.numel() for x in results[1 + network.states :]]) != saved:
        message = "cuDNN's settings have changed since this RNN was traced. Call functrace.clear_caches()."
        raise CheckFailure(UnsupportedError, message)
    return results


def _tangents(network: Network, operands: Sequence[Atom], tangents: Sequence[Tangent]) -> list[Atom]:
    results, outgoing = push_forward(_in_loops(network, [x.type for x in operands]), operands, tangents)
    return list(map(dense, outgoing, results))


def _tangents_to_transpose(
    network: Network, operands: Sequence[Atom], results: Sequence[Atom], tangents: Sequence[Tangent]
) -> Sequence[Atom]:
    kept = results[0], *results[1 + network.states :]
    given = filter(None, tangents)
    return rnn_tangent.many(*operands, *kept, *given, network=network, active=present(tangents))


def _jvp(
    tangents: Sequence[Tangent],
    operands: Sequence[Atom],
    reverse: bool,
    network: Network,
    saved: tuple[int, ...],
) -> tuple[Sequence[Atom], list[Tangent]]:
    needed = saved or (_saved_bytes(network, operands) if reverse else ())
    results = rnn.many(*operands, network=network, saved=needed)
    if reverse:
        outgoing = _tangents_to_transpose(network, operands, results, tangents)
    else:
        outgoing = _tangents(network, operands, tangents)
    return results[: len(outgoing) + len(saved)], [*outgoing, *[None] * len(saved)]


def _fold(x: Atom) -> Atom:
    """The batch goes inside the sequences, which so stay sorted by their lengths."""
    inner = p.move_axis(x, 0, -2)
    return p.reshape(inner, (*inner.shape[:-3], inner.shape[-3] * inner.shape[-2], x.shape[-1]))


def _unfold(x: Atom, size: int) -> Atom:
    return p.move_axis(p.reshape(x, (*x.shape[:-2], x.shape[-2] // size, size, x.shape[-1])), -2, 0)


def _batch(
    batching: Batching,
    operands: Sequence[Atom],
    batched: Sequence[bool],
    network: Network,
    saved: tuple[int, ...],
) -> Sequence[Atom]:
    if network.dropout:
        if batching.randomness != "same" or any(batched):
            _refuse("batch it")
        return rnn.many(*operands, network=network, saved=saved)
    count, size = 1 + network.states, batching.size
    if any(batched[count:]) or not size:
        program = _in_loops(
            network, [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched, strict=True)]
        )
        results = emit_batched(program, operands, batching)
        results = batching.lift_all(results, list(map(is_batched, results, program.outputs)))
    else:
        folded = map(_fold, batching.lift_all(operands[:count], batched[:count]))
        wider = network._replace(counts=tuple([size * rows for rows in network.counts]))
        results = [_unfold(y, size) for y in rnn.many(*folded, *operands[count:], network=wider, saved=())]
    # A batch of gradients runs in scans, so it reads nothing that was saved.
    return [
        *results,
        *(zeros(TensorType((size, length), torch.uint8, operands[0].device)) for length in saved),
    ]


def _flops(equation: Equation) -> int:
    """Of one product with each weight for each row."""
    x, *rest = equation.operands[: len(equation.params.get("active", equation.operands))]
    return 2 * x.shape[0] * sum(w.type.numel for w in rest if w.ndim == 2)


# operands -> the outputs, the final state, and for the gradient, bytes of each of the sizes `saved`
rnn: Primitive = Primitive(
    "rnn",
    _infer,
    _run,
    joint_jvp=_jvp,
    batch=_batch,
    effects_of=lambda network, saved: frozenset({Effect.RANDOM} if network.dropout else ()),
    generators=lambda **_: [_HIDDEN_STATE],
    needs_host=lambda network, saved: "seeding would not reach cuDNN's dropout" if network.dropout else None,
    flops=_flops,
    multiple=True,
    is_dot=True,
)


def _drawn_outputs(*values: Any, network: Network) -> Sequence[Any]:
    return values[-3 - network.states : -2]


def _jvp_drawn(
    tangents: Sequence[Tangent], values: Sequence[Atom], _: Any, network: Network
) -> Sequence[Atom]:
    count = len(values) - 3 - network.states
    return _tangents_to_transpose(network, values[:count], values[count:], tangents[:count])


# (operands, the results of a network with dropout) -> its outputs and final state, with their derivative.
# The draw itself has none, so that a read can turn its results into inputs of the program.
rnn_drawn = Primitive(
    "rnn_drawn",
    _drawn_outputs,
    jvp=_jvp_drawn,
    batch=lambda *_, **__: _refuse("batch it"),
    expand=_drawn_outputs,
    multiple=True,
)


def _with_kept(values: Sequence[Any], network: Network, active: Flags) -> list[list[Any]]:
    """The operands, what the forward call left for the gradient, and the tangents or cotangents."""
    return parts(values, len(active), 2 + bool(network.dropout))


def _transpose_tangent(
    cotangents: Sequence[Tangent], values: Sequence[Atom], network: Network, active: Flags
) -> list[Tangent]:
    operands, kept, _ = _with_kept(values, network, active)
    if any(isinstance(x, Linear) for x in operands + kept):
        raise NotLinear
    given = map(dense, cotangents, [kept[0], *operands[1 : 1 + network.states]])
    gradients = rnn_backward.many(*operands, *kept, *given, network=network, active=active)
    return [*[None] * len(operands + kept), *gradients]


def _expand_tangent(*values: Atom, network: Network, active: Flags) -> list[Atom]:
    operands, _, tangents = _with_kept(values, network, active)
    return _tangents(network, operands, place(tangents, active))


# (operands, kept, tangents of the active operands) -> tangents of the results. It exists to be transposed.
rnn_tangent: Primitive = Primitive(
    "rnn_tangent",
    lambda *types, network, active: _outputs(network, types[: len(active)]),
    transpose=_transpose_tangent,
    expand=_expand_tangent,
    multiple=True,
)


def _expand_backward(*values: Atom, network: Network, active: Flags) -> list[Atom]:
    operands, _, cotangents = _with_kept(values, network, active)
    linearized = linearize(_in_loops(network, [x.type for x in operands]), active)
    gradients = emit_pullback(linearized, emit_primal(linearized, operands)[1], cotangents)
    return list(map(dense, gradients, select(operands, active)))


def _run_backward(*values: torch.Tensor, network: Network, active: Flags) -> list[torch.Tensor]:
    operands, kept, cotangents = _with_kept(values, network, active)
    (x,), state, weights = parts(operands, 1, network.states)
    if x.is_cpu:
        values, plain = (*operands, *kept[:2], *cotangents), network._replace(dropout=0.0)
        body = functools.partial(_expand_backward, network=plain, active=active)
        return evaluate(build_program(map(TensorType.of, values), body), values)
    for_weights = any(active[1 + network.states :])
    gradients = torch_internals.cudnn_rnn_backward(network, x, state, weights, kept, cotangents, for_weights)
    return select(gradients, active)


# (operands, kept, cotangents of the results) -> cotangents of the active operands
rnn_backward: Primitive = Primitive(
    "rnn_backward",
    lambda *types, network, active: select(types, active),
    _run_backward,
    expand=_expand_backward,
    strides=lambda *types, network, active: [contiguous_strides(x.shape) for x in select(types, active)],
    flops=lambda equation: 2 * _flops(equation),  # one product for the inputs, and one for the weights
    # A copy of the reserve space, and the buffers of the weights and of their gradients.
    scratch=lambda equation, _: sum(x.type.nbytes for x in (*equation.operands, *equation.outputs)),
    multiple=True,
)


def run_by_cudnn(network: Network, operands: Sequence[Atom]) -> Sequence[Atom]:
    """The outputs and the final state."""
    if not network.dropout:
        return rnn.many(*operands, network=network, saved=())
    drawn = rnn.many(*map(p.stop_gradient, operands), network=network, saved=_saved_bytes(network, operands))
    return rnn_drawn.many(*operands, *drawn, network=network)
