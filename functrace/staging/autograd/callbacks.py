"""Backward code that is not traced, but called with real tensors on each backward pass.

As for a collective, one equation makes the call and another gives its results their derivative. So a program
that is run again to be differentiated can take those results as inputs, and call nothing twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError
from functrace.ir import Atom, Effect, TensorType, build_program
from functrace.ir.sizes import HoldsSizes
from functrace.ir.strides import contiguous_strides
from functrace.ir.substitution import settled, simplified
from functrace.runtime.autograd.callbacks import Callback
from functrace.tracing.opaque.operators import Helper
from functrace.transforms.bodies import types_of
from functrace.transforms.flags import Flags
from functrace.transforms.opaque import Formula, StridedType, opaque

Types = tuple[StridedType, ...]
FLAG = TensorType((), torch.bool)


def zeros_of(type: TensorType) -> torch.Tensor:
    return torch.zeros(settled(type.shape), dtype=type.dtype, device=type.device)


@dataclass(frozen=True, eq=False)
class _Call(Helper, Callback, HoldsSizes):
    """Its effect keeps it from being dropped, merged or repeated."""

    name: str
    function: Callable[..., Sequence[torch.Tensor]]
    operands: Types = ()
    results: Types = ()
    effects: frozenset[Effect] = frozenset({Effect.IO})
    gives_none: bool = False

    def run(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        # The function may keep or overwrite what it gets, and keep what it returns.
        with torch.inference_mode(False), torch.no_grad():
            copies = list(map(_copy, operands))
            results = self.function(*copies)
        # A gradient that is only handed on is shared with whoever keeps it, as in eager.
        unused = {id(x) for x in copies if x.is_contiguous() and not x.requires_grad}
        owned = []
        for result in results:
            owned.append(result if id(result) in unused else _copy(result))
            unused.discard(id(result))
        return owned

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _NoDerivative(HoldsSizes):
    """Only its derivative is ever used, which raises."""

    name: str
    operands: Types
    results: Types
    effects = frozenset[Effect]()

    def run(self, *_: torch.Tensor) -> list[torch.Tensor]:
        return [zeros_of(type) for type, _ in self.results]

    def differentiable(self, active: Flags) -> Flags:
        raise DifferentiationError("it runs in Python during the backward pass, and is not differentiated.")

    def __str__(self) -> str:
        return self.name


class _IfUnchanged(_NoDerivative):
    """The derivative of the first operand, if the last one holds: the hook has left that gradient as it was."""

    def differentiable(self, active: Flags) -> Flags:
        return (True,)

    def formula(self, active: Flags, present: Flags) -> Formula:
        def pullback(*inputs: Atom) -> list[Atom]:
            *_, unchanged, _, cotangent = inputs
            message = (
                "functrace cannot differentiate a gradient that a hook changed. Use functrace.custom_vjp."
            )
            p.check(unchanged, unchanged, DifferentiationError, message)
            return [cotangent] * active[0]

        program = build_program([x.type for x in (*self.operands, *self.results, *self.results)], pullback)
        return Formula(program, tuple(position == 0 for position, flag in enumerate(active) if flag))


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _contiguous(types: Iterable[TensorType]) -> Types:
    return tuple(StridedType(type, contiguous_strides(type.shape)) for type in simplified([*types]))


def _call(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Atom],
    results: Sequence[TensorType],
    gives_none: bool = False,
) -> Sequence[Atom]:
    op = _Call(name, function, _contiguous(types_of(operands)), _contiguous(results), gives_none=gives_none)
    return opaque.many(*map(p.stop_gradient, operands), op=op)


def _with_derivative(
    kind: type[_NoDerivative], name: str, operands: Sequence[Atom], results: Sequence[Atom]
) -> list[Atom]:
    op = kind(name, _contiguous(types_of(operands)), _contiguous(types_of(results)))
    return list(map(p.reroute, results, opaque.many(*operands, op=op)))


def call_back(
    name: str,
    function: Callable[..., Sequence[torch.Tensor | None]],
    operands: Sequence[Atom],
    results: Sequence[TensorType],
) -> Sequence[Atom]:
    """Emit a call of `function`, which cannot be differentiated. Where it gives None, the result is zeros."""

    def run(*values: torch.Tensor) -> list[torch.Tensor]:
        found = function(*values)
        dense = [zeros_of(type) if x is None else x for x, type in zip(found, results, strict=True)]
        return dense + [torch.tensor(x is not None, device="cpu") for x in found]

    given = _call(name, run, operands, [*results, *[FLAG] * len(results)], gives_none=True)
    return _with_derivative(_NoDerivative, name, operands, given[: len(results)])


def call_hook(function: Callable[..., torch.Tensor], gradient: Atom, residuals: Sequence[Atom]) -> Atom:
    """Emit `function(gradient, *residuals)`. It has a derivative where it returns the gradient untouched."""

    def run(old: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
        version = torch_internals.version_of(old)
        new = function(old, *others)
        unchanged = new is old and torch_internals.version_of(old) == version
        return [new, torch.tensor(unchanged, device=old.device)]

    operands, flag = [gradient, *residuals], TensorType((), torch.bool, gradient.device)
    new, unchanged = _call("gradient_hook", run, operands, [gradient.type, flag])
    return _with_derivative(_IfUnchanged, "gradient_hook", [*operands, unchanged], [new])[0]
