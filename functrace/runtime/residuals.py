"""A forward pass that hands residuals to a later call."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from functrace import backends, torch_internals
from functrace import primitives as p
from functrace.backends import ResultStrides
from functrace.compiler.budget.scope import Scope
from functrace.compiler.recompute import save_less
from functrace.errors import BudgetError
from functrace.ir import Atom, Equation, Literal, Program, Region
from functrace.ir.origin import located
from functrace.ir.strides import Strides, contiguous_strides
from functrace.runtime.arrays import has_no_version
from functrace.tracing.trace import state
from functrace.transforms.linearize import Linearized, linearize
from functrace.transforms.remat import saving_nothing_under_budgets, with_budgets_changed
from functrace.transforms.reverse import pullback_program


class Split(NamedTuple):
    """`forward` returns the outputs, then those residuals that are not operands.

    `sources` gives each residual's position among the operands followed by those new residuals.
    """

    linearized: Linearized
    forward: Program
    sources: tuple[int, ...]
    output_count: int

    def strides(self, of_outputs: ResultStrides) -> ResultStrides:
        """For `forward`'s results. A residual may lie in memory as it comes."""
        count = self.output_count
        own = of_outputs or tuple(contiguous_strides(output.shape) for output in self.forward.outputs[:count])
        return own + (None,) * (len(self.forward.outputs) - count)

    def residuals(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        candidates = [*operands, *results[self.output_count :]]
        return [candidates[source] for source in self.sources]


def split_program(
    program: Program,
    active: tuple[bool, ...],
    reverse: bool = True,
    writable: Collection[int] = (),
    hidden: Sequence[Atom] = (),
    distinct: Collection[Atom] = (),
) -> Split:
    """Where eager would not save one of the `writable` operands, the most that is saved is a copy of it.

    The tangents of the `hidden` values follow those of the outputs. See `push_forward` for `distinct`.
    """
    full = linearize(program.replace(outputs=[*program.outputs, *hidden]), active, reverse, distinct)
    volatile = {full.primal.inputs[position] for position in writable} - _saved_through_views(full)
    linearized = save_less(full, volatile)
    primal, count = linearized.primal, len(program.outputs)
    same = _repeated_values(primal, {*primal.outputs[: len(linearized.nonzero)], *distinct})
    residuals = [same.get(x, x) for x in primal.outputs[len(linearized.nonzero) :]]
    positions: dict[Atom, int] = {
        x: position for position, x in enumerate(primal.inputs) if x not in volatile
    }
    new = [residual for residual in dict.fromkeys(residuals) if residual not in positions]
    positions.update({residual: position for position, residual in enumerate(new, len(primal.inputs))})
    forward = primal.replace(outputs=[*primal.outputs[:count], *new])
    return Split(linearized, forward, tuple(positions[residual] for residual in residuals), count)


def _repeated_values(program: Program, distinct: set[Atom]) -> dict[Atom, Atom]:
    """The first of each value that is computed again, as a mask is by each layer. It need be saved only once."""
    same: dict[Atom, Atom] = {}
    first: dict[Hashable, Equation] = {}
    for equation in program.equations:
        if not equation.effects and distinct.isdisjoint(equation.outputs):
            operands = [x.key if isinstance(x, Literal) else same.get(x, x) for x in equation.operands]
            key = equation.primitive, *operands, *equation.primitive.key(equation.params)
            earlier = first.setdefault(key, equation)
            same.update(zip(equation.outputs, earlier.outputs, strict=True))
    return same


def _saved_through_views(linearized: Linearized) -> set[Atom]:
    saved = set(linearized.primal.outputs[len(linearized.nonzero) :])
    for equation in reversed(linearized.primal.equations):
        primitive = equation.primitive
        if primitive.aliases and primitive is not p.copy and not saved.isdisjoint(equation.outputs):
            saved.add(equation.operands[0])
    return saved


def _with_held_bytes(program: Program, split: Split) -> Program:
    residuals = split.forward.outputs[len(program.outputs) :]

    def holding(region: Region) -> Region:
        counted = Scope(region, counts_all=False).counted(split.forward)
        return region._replace(held=sum(x.type.nbytes for x in residuals if counted(x)))

    return with_budgets_changed(program, holding)


def _refusals(
    split: Split, reverse: bool, strides: Sequence[Strides], backend: str, results: ResultStrides
) -> list[BudgetError]:
    """Plan both passes. The second gets its residuals as the first leaves them, and contiguous tangents."""
    linearized = split.linearized
    second = pullback_program(linearized, linearized.nonzero).program if reverse else linearized.tangent
    errors, given = [], [contiguous_strides(var.shape) for var in second.inputs]
    try:
        plan = backends.plan_for(split.forward, strides, backend, split.strides(results))
        laid_out = [*strides, *map(plan.strides_of, plan.program.outputs[len(linearized.nonzero) :])]
        given[: len(split.sources)] = [laid_out[source] for source in split.sources]
    except BudgetError as error:
        errors.append(error)
    try:
        backends.plan_for(second, given, backend)
    except BudgetError as error:
        errors.append(error)
    return errors


def for_two_passes(
    program: Program,
    active: tuple[bool, ...],
    reverse: bool,
    strides: tuple[Strides, ...],
    backend: str,
    results: ResultStrides,
    writable: Collection[int] = (),
) -> Program:
    """`program`, marked so that each pass and what is held between them stay within its budgets.

    The usual residuals are kept if they leave room. Otherwise the second pass starts again from the operands.
    """
    errors: list[BudgetError] = []
    for candidate in (program, saving_nothing_under_budgets(program)):
        marked = _with_held_bytes(candidate, split_program(candidate, active, reverse, writable))
        if candidate is program and any(2 * region.held > (region.budget or 0) for region in marked.budgets):
            continue
        errors = _refusals(
            split_program(marked, active, reverse, writable), reverse, strides, backend, results
        )
        if not errors:
            return marked
    raise max(errors, key=lambda error: error.minimum)


class SavedTensors:
    """Tensors kept for a later call, which must find them as they were."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # A tracer has no version counter, but its clone is free.
        traced = state.trace is not None
        self._tensors = [x.clone() if traced or has_no_version(x) else x for x in tensors]
        self._versions = [
            None if traced or x.is_inference() else torch_internals.version_of(x) for x in self._tensors
        ]

    def _written(self) -> torch.Tensor | None:
        pairs = zip(self._tensors, self._versions, strict=True)
        return next(
            (x for x, version in pairs if version is not None and torch_internals.version_of(x) != version),
            None,
        )

    def get(self) -> list[torch.Tensor]:
        if (tensor := self._written()) is not None:
            message = f"An input of shape {tuple(tensor.shape)} was modified in place since the forward pass."
            raise RuntimeError(
                located(message, advice="Pass a clone, or use the derivative before the write.")
            )
        if state.trace is not None and any(version is not None for version in self._versions):
            state.trace.reader.require("an input of the forward pass", lambda: self._written() is None)
        return self._tensors
