"""Backward code that is not traced, but called with real tensors on each backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError
from functrace.ir import Atom, Effect, TensorType, build_program
from functrace.ir.strides import contiguous_strides
from functrace.transforms.flags import Flags
from functrace.transforms.opaque import Formula, StridedType, opaque


@dataclass(frozen=True, eq=False)
class _Callback:
    """The `op` of an opaque equation. Its effect keeps it from being dropped, merged or repeated."""

    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    operands: Sequence[StridedType]
    results: Sequence[StridedType]
    effects = frozenset({Effect.IO})
    generators = ()

    def run(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        # The function may keep or overwrite what it gets, and keep what it returns.
        with torch.inference_mode(False), torch.no_grad():
            results = self.function(*map(_copy, operands))
        return list(map(_copy, results))

    def differentiable(self, active: Flags) -> Flags:
        raise DifferentiationError("it runs in Python during the backward pass, and is not differentiated.")

    def formula(self, active: Flags, present: Flags) -> Formula:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.name


class _HookCallback(_Callback):
    """Maps a gradient and residuals to the new gradient, and a flag for whether that is the old one."""

    def differentiable(self, active: Flags) -> Flags:
        return True, False

    def formula(self, active: Flags, present: Flags) -> Formula:
        def pullback(*inputs: Atom) -> list[Atom]:
            *_, unchanged, cotangent = inputs
            message = (
                "functrace cannot differentiate a gradient that a hook changed. Use functrace.custom_vjp."
            )
            p.check(unchanged, unchanged, DifferentiationError, message)
            return [cotangent] * active[0]

        types = [x.type for x in (*self.operands, *self.results, self.results[0])]
        return Formula(
            build_program(types, pullback), (active[0], *[False] * (sum(active) - 1))[: sum(active)]
        )


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _contiguous(types: Iterable[TensorType]) -> list[StridedType]:
    return [StridedType(type, contiguous_strides(type.shape)) for type in types]


def call_back(
    name: str,
    function: Callable[..., Sequence[torch.Tensor]],
    operands: Sequence[Atom],
    results: Sequence[TensorType],
) -> Sequence[Atom]:
    """Emit a call of `function`, which has no derivative."""
    op = _Callback(name, function, _contiguous(x.type for x in operands), _contiguous(results))
    return opaque.many(*operands, op=op)


def call_hook(function: Callable[..., torch.Tensor], gradient: Atom, residuals: Sequence[Atom]) -> Atom:
    """Emit `function(gradient, *residuals)`. It has a derivative where it returns the gradient untouched."""

    def run(old: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
        version = torch_internals.version_of(old)
        new = function(old, *others)
        return [
            new,
            torch.tensor(new is old and torch_internals.version_of(old) == version, device=old.device),
        ]

    operands = [gradient, *residuals]
    results = [gradient.type, TensorType((), torch.bool, gradient.device)]
    op = _HookCallback("gradient_hook", run, _contiguous(x.type for x in operands), _contiguous(results))
    return opaque.many(*operands, op=op)[0]
