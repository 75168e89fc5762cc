"""An opaque operator over a batch: by torch's batching rule if it has one, and otherwise an example at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, TensorType, build_program
from functrace.ir.evaluate import CheckFailure
from functrace.ir.sizes import HoldsSizes
from functrace.ir.strides import contiguous_strides, is_dense
from functrace.primitives.rules import Batching
from functrace.tracing.opaque.calls import Call, as_in_eager, have_types, unshared
from functrace.transforms.flags import Flags, select
from functrace.transforms.opaque import Formula, StridedType
from functrace.transforms.vmap import emit_batched, is_batched


def _stacked(tensor: StridedType, size: int) -> StridedType:
    """The examples lie one after another, each as in eager."""
    type, strides = tensor
    strides = strides if is_dense(type.shape, strides) else contiguous_strides(type.shape)
    return StridedType(type.with_shape((size, *type.shape)), (type.numel, *strides))


@dataclass(frozen=True)
class Batched(HoldsSizes):
    """`source` is a `TorchOperator` or another of these. All results have the batch, and the `mapped` operands."""

    source: Any
    size: int
    mapped: Flags

    @cached_property
    def operands(self) -> Sequence[StridedType]:
        pairs = zip(self.source.operands, self.mapped, strict=True)
        return [_stacked(x, self.size) if flag else x for x, flag in pairs]

    @cached_property
    def results(self) -> Sequence[StridedType]:
        return [_stacked(y, self.size) for y in self.source.results]

    @property
    def call(self) -> Call:
        return self.source.call

    @property
    def effects(self) -> frozenset[Effect]:
        return self.source.effects

    @property
    def generators(self) -> Sequence[torch.Generator]:
        return self.source.generators

    @property
    def needs_host(self) -> str | None:
        return self.source.needs_host

    def batched(self, size: int, mapped: Flags) -> Batched:
        return over_batch(self, size, mapped)

    def run(self, *operands: Tensor) -> list[Tensor]:
        given = [as_in_eager(x, wanted, False) for x, wanted in zip(operands, self.operands, strict=True)]
        results = self._by_rule(given)
        return self.without_rule(given) if results is None else unshared(results, operands)

    def _by_rule(self, operands: Sequence[Tensor]) -> list[Tensor] | None:
        call, draws = self.call, Effect.RANDOM in self.effects
        if call.written or not self.results or not operands:
            return None
        if not torch_internals.has_batching_rule(call.op, draws):
            return None
        try:
            results = self.apply(operands)
        except RuntimeError:
            if call.is_custom:
                raise
            return None  # torch's rules refuse some arguments, and a bad example should raise its own error
        if call.is_custom:
            self._require_types(results)
        return results if have_types(results, self.results) else None

    def apply(self, operands: Sequence[Tensor]) -> list[Tensor]:
        randomness = "different" if Effect.RANDOM in self.effects else "error"
        return torch_internals.run_batched(self.source.apply, self.size, self.mapped, operands, randomness)

    def without_rule(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands already lie as in eager."""
        pairs = zip(operands, self.mapped, strict=True)
        columns = [x.unbind() if flag else itertools.repeat(x, self.size) for x, flag in pairs]
        examples = zip(*columns, strict=True) if columns else itertools.repeat((), self.size)
        # One check will do for torch's own operators.
        checks_each = self.call.is_custom or self.call.written or isinstance(self.source, Batched)
        run = self.source.without_rule if checks_each else self.source.apply
        results = [torch.stack(ys) for ys in zip(*map(run, examples), strict=True)]
        self._require_types(results)
        return results

    def _require_types(self, results: Sequence[Tensor]) -> None:
        if not have_types(results, self.results):
            found = ", ".join(str(TensorType.of(y)) for y in results)
            wanted = ", ".join(str(y.type) for y in self.results)
            raise CheckFailure(UnsupportedError, f"Under vmap {self} returned {found}, and not {wanted}.")

    def differentiable(self, active: Flags) -> Flags:
        return self.source.differentiable(active)

    def formula(self, active: Flags, present: Flags) -> Formula:
        program, nonzero = self.source.formula(active, present)
        batching, mapped = Batching(self.size), select(select(self.mapped, active), nonzero)

        def emit(*inputs: Atom) -> list[Atom]:
            gradients = emit_batched(program, inputs, batching)
            gradients = batching.lift_all(gradients, list(map(is_batched, gradients, program.outputs)))
            return [x if flag else p.sum(x, [0]) for x, flag in zip(gradients, mapped, strict=True)]

        inputs = (*self.operands, *self.results, *select(self.results, present))
        return Formula(build_program([x.type for x in inputs], emit), nonzero)

    def __str__(self) -> str:
        return str(self.source)


def over_batch(source: Any, size: int, mapped: Flags) -> Batched:
    """torch's rules for draws want the batch in every operand."""
    return Batched(source, size, (True,) * len(mapped) if Effect.RANDOM in source.effects else mapped)
