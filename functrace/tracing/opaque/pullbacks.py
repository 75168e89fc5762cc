"""The derivatives of opaque operators whose sizes are symbolic.

torch's formulas read sizes as plain ints, and are asked for when it is too late to fix one. So such a formula is
one more opaque equation, and what that runs is decided once the sizes are known.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.ir import Atom, Effect, Program, build_program
from functrace.ir.evaluate import evaluate
from functrace.ir.sizes import HoldsSizes
from functrace.ir.strides import contiguous_strides
from functrace.ir.substitution import evaluated, is_symbolic
from functrace.primitives.rules import dense
from functrace.tracing.opaque.batches import Batched
from functrace.tracing.opaque.calls import Call, as_in_eager
from functrace.transforms.flags import Flags, parts, place, select
from functrace.transforms.linearize import linearize
from functrace.transforms.opaque import Formula, StridedType, opaque, without_checks_on
from functrace.transforms.reverse import emit_primal, emit_pullback


def symbolic_formula(source: Any, active: Flags, present: Flags) -> Formula:
    """For a `TorchOperator` or a `Pullback`."""
    nonzero = evaluated(source).formula(active, present).nonzero  # or the reason why there is no derivative
    op = Pullback(source, active, present, nonzero)
    count, results = len(source.operands), len(source.results)

    def emit(*inputs: Atom) -> Sequence[Atom]:
        operands, known, cotangents = parts(inputs, count, results)
        return opaque.many(*operands, *(known if op.takes_results else ()), *cotangents, op=op)

    inputs = (*source.operands, *source.results, *select(source.results, present))
    return Formula(build_program([x.type for x in inputs], emit), nonzero)


class _Answering:
    """A dispatch mode in which a call is not made again, but gives the results that are known."""

    def __init__(self, call: Call, result: Any) -> None:
        self._op, self._result = call.op, result

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._result if op is self._op else op(*args, **kwargs or {})


@dataclass(frozen=True)
class Pullback(HoldsSizes):
    """`source.formula(active, present)` as an operator."""

    source: Any
    active: Flags
    present: Flags
    nonzero: Flags
    effects: frozenset[Effect] = frozenset()

    @property
    def takes_results(self) -> bool:
        return not isinstance(self.source, Pullback)

    @property
    def operands(self) -> Sequence[StridedType]:
        results = self.source.results
        return (
            *self.source.operands,
            *(results if self.takes_results else ()),
            *select(results, self.present),
        )

    @property
    def results(self) -> Sequence[StridedType]:
        wanted = select(select(self.source.operands, self.active), self.nonzero)
        return [StridedType(type, contiguous_strides(type.shape)) for type, _ in wanted]

    @property
    def needs_host(self) -> str:
        return f"{self} has symbolic sizes"

    def batched(self, size: int, _: Flags) -> Pullback:
        """Each example has gradients of its own, also for an operand that all share."""
        return replace(self, source=self.source.batched(size, (True,) * len(self.source.operands)))

    def run(self, *operands: Tensor) -> list[Tensor]:
        if not isinstance(self.source, Pullback | Batched) and not self.source.effects:
            gradients = self._by_autograd(operands)
        else:
            gradients = evaluate(_traced(self), operands)
        return [x.clone(memory_format=torch.contiguous_format) for x in gradients]

    def _by_autograd(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """As eager does it, which is quicker than to trace the formula for each size."""
        call, outcome = self.source.call, self.source.outcome
        with (
            torch.inference_mode(False),
            torch_internals.with_autograd(),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # and not the user's
        ):
            pairs = zip(operands, self.operands, strict=True)
            own = [as_in_eager(x.detach(), wanted, x.is_inference()) for x, wanted in pairs]
            xs, known, cotangents = parts(own, len(call.operands), len(outcome.tensors))
            leaves = [x.requires_grad_() for x in select(xs, self.active)]
            with torch_internals.dispatching_to(_Answering(call, outcome.filled(known))):
                _, results = call.make(xs)
            roots, leaves = select(results, self.present), select(leaves, self.nonzero)
            return torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)

    def differentiable(self, active: Flags) -> Flags:
        return linearize(_traced(evaluated(self)), active).nonzero

    def formula(self, active: Flags, present: Flags) -> Formula:
        if is_symbolic(self):
            return symbolic_formula(self, active, present)
        program = _traced(self)
        linearized = linearize(without_checks_on(program, program.inputs[-sum(self.present) :]), active)
        nonzero: list[bool] = []

        def emit(*inputs: Atom) -> list[Atom]:
            operands, _, given = parts(inputs, len(program.inputs), len(present))
            _, residuals = emit_primal(linearized, operands)
            gradients = emit_pullback(linearized, residuals, place(given, present))
            nonzero.extend(x is not None for x in gradients)
            return list(filter(None, gradients))

        types = [*program.input_types, *program.output_types, *select(program.output_types, present)]
        return Formula(build_program(types, emit), tuple(nonzero))

    def __str__(self) -> str:
        return f"pullback_of_{self.source}"


@functools.lru_cache(maxsize=256)
def _traced(op: Pullback) -> Program:
    """For one whose sizes are known."""
    program, nonzero = op.source.formula(op.active, op.present)
    operands, results, cotangents = parts(program.inputs, len(op.source.operands), len(op.source.results))
    models = select(select(operands, op.active), op.nonzero)
    outputs = map(dense, select(place(program.outputs, nonzero), op.nonzero), models)
    return Program(
        [*operands, *(results if op.takes_results else ()), *cotangents], program.equations, outputs
    )
