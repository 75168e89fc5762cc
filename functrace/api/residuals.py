"""A forward pass that hands residuals to a later call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends import ResultStrides
from functrace.compiler.recompute import save_less
from functrace.ir import Atom, Program
from functrace.ir.origin import located
from functrace.ir.strides import contiguous_strides
from functrace.tracing.trace import state
from functrace.transforms.linearize import Linearized, linearize


class Split(NamedTuple):
    """`forward` returns the outputs, then those residuals that are not operands.

    `sources` gives each residual's position among the operands followed by those new residuals.
    """

    linearized: Linearized
    forward: Program
    sources: tuple[int, ...]

    def strides(self, of_outputs: ResultStrides) -> ResultStrides:
        """For `forward`'s results. A residual may lie in memory as it comes."""
        count = len(self.linearized.nonzero)
        own = of_outputs or tuple(contiguous_strides(output.shape) for output in self.forward.outputs[:count])
        return own + (None,) * (len(self.forward.outputs) - count)

    def residuals(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        candidates = [*operands, *results[len(self.linearized.nonzero) :]]
        return [candidates[source] for source in self.sources]


def split_program(program: Program, active: tuple[bool, ...], reverse: bool = True) -> Split:
    linearized = save_less(linearize(program, active, reverse))
    primal, count = linearized.primal, len(program.outputs)
    positions: dict[Atom, int] = {var: position for position, var in enumerate(primal.inputs)}
    new = [residual for residual in primal.outputs[count:] if residual not in positions]
    positions.update({residual: position for position, residual in enumerate(new, len(primal.inputs))})
    forward = Program(primal.inputs, primal.equations, [*primal.outputs[:count], *new], primal.name)
    return Split(linearized, forward, tuple(positions[residual] for residual in primal.outputs[count:]))


class Kept:
    """Tensors kept for a later call, which must find them as they were."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # A tracer has no version counter, but its clone is free. Nor has an inference tensor.
        traced = state.trace is not None
        self._tensors = [x.clone() if traced or x.is_inference() else x for x in tensors]
        self._versions = [None if traced or x.is_inference() else x._version for x in self._tensors]

    def get(self) -> list[torch.Tensor]:
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if version is not None and tensor._version != version:
                message = (
                    f"An input of shape {tuple(tensor.shape)} was modified in place since the forward pass."
                )
                raise RuntimeError(
                    located(message, advice="Pass a clone, or use the derivative before the write.")
                )
        return self._tensors
