"""Operators that the IR knows only from the outside. Their other rules are in transforms/opaque.py."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch

from functrace.ir import Effect, Primitive, Program, TensorType
from functrace.ir.strides import Strides, contiguous_strides, is_dense
from functrace.ir.types import require


class Laid(NamedTuple):
    """A tensor's type, and the strides that it has in eager."""

    type: TensorType
    strides: Strides


class Formula(NamedTuple):
    """`program` maps operands, results and cotangents to those of the gradients that are `nonzero`."""

    program: Program
    nonzero: tuple[bool, ...]


class Operator(Hashable, Protocol):
    """A function of tensors of fixed types. Equal operators compute the same; `str` gives the name."""

    @property
    def operands(self) -> Sequence[Laid]: ...

    @property
    def results(self) -> Sequence[Laid]: ...

    @property
    def effects(self) -> frozenset[Effect]: ...

    def run(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        """The results, in memory of their own. The operands are left as they were."""

    def differentiable(self, active: tuple[bool, ...]) -> tuple[bool, ...]:
        """Which results have a derivative in the `active` operands."""

    def formula(self, active: tuple[bool, ...], present: tuple[bool, ...]) -> Formula:
        """The gradients of the `active` operands, from cotangents of the `present` results."""


def _infer(*operands: TensorType, op: Operator) -> list[TensorType]:
    wanted = [operand.type for operand in op.operands]
    require(list(operands) == wanted, "{} takes {}, not {}", op, wanted, operands)
    return [result.type for result in op.results]


def _strides(*_: TensorType, op: Operator) -> list[Strides]:
    return [
        strides if is_dense(type.shape, strides) else contiguous_strides(type.shape)
        for type, strides in op.results
    ]


opaque = Primitive(
    "opaque",
    _infer,
    lambda *operands, op: op.run(*operands),
    strides=_strides,
    effects_of=lambda op: op.effects,
    multiple=True,
)
