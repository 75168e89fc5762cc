"""The `op` parameters of opaque equations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrace.errors import UnsupportedError
from functrace.ir import Effect, Var
from functrace.ir.evaluate import CheckFailure
from functrace.ir.sizes import HoldsSizes
from functrace.ir.substitution import evaluated, is_symbolic
from functrace.tracing.opaque.batches import Batched, over_batch
from functrace.tracing.opaque.calls import Call, Outcome, as_in_eager, have_types, unshared
from functrace.tracing.opaque.protocol import Formulas
from functrace.tracing.opaque.pullbacks import symbolic_formula
from functrace.transforms.opaque import Formula, StridedType


class Revision(NamedTuple):
    """What a derivative written in Python did while the call was traced, for the `active` operands."""

    active: tuple[bool, ...]
    formula: Hashable


@dataclass(frozen=True)
class TorchOperator(HoldsSizes):
    """An ATen or custom operator, as a pure function from its tensors to those of its outcome."""

    call: Call
    outcome: Outcome
    formulas: Formulas
    revision: Revision | None = None  # programs are cached by their equality

    @property
    def operands(self) -> Sequence[StridedType]:
        return self.call.operands

    @property
    def results(self) -> Sequence[StridedType]:
        return self.outcome.tensors

    @property
    def generators(self) -> list[torch.Generator]:
        return self.call.generators

    @cached_property
    def effects(self) -> frozenset[Effect]:
        if torch.Tag.nondeterministic_seeded in self.call.op.tags:
            return frozenset({Effect.RANDOM})
        # An operator with no results can only be checking. One of the user's may count, log or draw.
        ordered = self.call.is_custom or not (self.call.signature.returns or self.results)
        return frozenset({Effect.CHECK} if ordered else ())

    @property
    def needs_host(self) -> str | None:
        if self.call.is_custom:
            return f"the operator {self} may do more than launch kernels"
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(
            self.call.op.tags
        )
        return f"{self} waits for the GPU" if waits or Effect.CHECK in self.effects else None

    def run(self, *operands: Tensor) -> list[Tensor]:
        given = [
            as_in_eager(x, wanted, False) for x, wanted in zip(operands, self.call.operands, strict=True)
        ]
        return unshared(self.without_rule(given), operands)

    @cached_property
    def _bound(self) -> Callable[[Sequence[Tensor]], Any]:
        return self.call.bound()

    @cached_property
    def _is_flat(self) -> bool:
        return self.outcome.is_flat and not self.call.written

    def without_rule(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The results for one example, whose operands lie as in eager. They may share its memory."""
        if written := self.call.written:
            operands = [x.clone() if position in written else x for position, x in enumerate(operands)]
        returned = self._bound(operands)
        if self._is_flat:
            results = [*returned] if isinstance(returned, tuple | list) else [returned]
            if have_types(results, self.outcome.tensors):
                return results
        outcome, results = self.call.outcome_of(returned, operands)
        if not outcome.agrees_with(self.outcome):
            message = f"{self} returned {outcome}, but it was traced to return {self.outcome}."
            raise CheckFailure(UnsupportedError, message)
        return results

    def apply(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The results, unchecked, for operands that torch's vmap has wrapped."""
        returned = self._bound(operands)
        if not self._is_flat:
            return self.call.outcome_of(returned, operands)[1]
        return [*returned] if isinstance(returned, tuple | list) else [returned]

    def batched(self, size: int, mapped: tuple[bool, ...]) -> Batched:
        return over_batch(self, size, mapped)

    def differentiable(self, active: tuple[bool, ...]) -> tuple[bool, ...]:
        return self.formulas.differentiable(evaluated(self), active)

    def formula(self, active: tuple[bool, ...], present: tuple[bool, ...]) -> Formula:
        if is_symbolic(self):
            return symbolic_formula(self, active, present)
        if self.revision:
            # A formula that is traced later is cached under this revision, so it must be of the same one.
            traced, formula = self.revision
            if isinstance(formula, Formula) and active == traced and present == self.differentiable(active):
                return formula
            if self.formulas.revision(self, traced) != formula:
                raise UnsupportedError("its backward function has changed since the forward pass.")
        return self.formulas.formula(self, active, present)

    def __str__(self) -> str:
        return str(self.call.op).removesuffix(".default")


@dataclass(frozen=True)
class Drawn(HoldsSizes):
    """Takes a random operator's operands and results, and gives the results their derivative.

    The draw itself has none, so that a read can turn its results into inputs of the program.
    """

    source: TorchOperator | Batched
    effects: frozenset[Effect] = frozenset()

    def batched(self, size: int, mapped: tuple[bool, ...]) -> Drawn:
        return Drawn(self.source.batched(size, mapped[: len(self.source.operands)]))

    @property
    def operands(self) -> Sequence[StridedType]:
        return (*self.source.operands, *self.results)

    @property
    def results(self) -> Sequence[StridedType]:
        return self.source.results

    def run(self, *operands: Tensor) -> list[Tensor]:
        return [result.clone() for result in operands[len(self.source.operands) :]]

    def differentiable(self, active: tuple[bool, ...]) -> tuple[bool, ...]:
        return self.source.differentiable(active[: len(self.source.operands)])

    def formula(self, active: tuple[bool, ...], present: tuple[bool, ...]) -> Formula:
        count = len(self.source.operands)
        program, nonzero = self.source.formula(active[:count], present)
        inputs = [*program.inputs[:count], *(Var(y.type) for y in self.results), *program.inputs[count:]]
        return Formula(program.replace(inputs=inputs), nonzero)

    def __str__(self) -> str:
        return f"results_of_{self.source}"


class Helper:
    """An operator of the tracer's own, with no effect and no derivative."""

    operands: Sequence[StridedType] = ()
    results: Sequence[StridedType] = ()
    effects: frozenset[Effect] = frozenset()

    def differentiable(self, active: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False,) * len(self.results)
