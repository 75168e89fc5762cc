"""Whether two traces of a function compute the same, wherever they were called from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import Atom, Literal, Program
from functrace.staging.staged import Computed, Passed, Staged
from functrace.state.places import ATOMS, is_same
from functrace.tracing.tracer import Tracer


def _outline(value: Any) -> Any:
    """A program, or a parameter that may hold programs, without the lines that its equations came from."""
    if isinstance(value, Program):
        defined = [*value.inputs, *(var for equation in value.equations for var in equation.outputs)]
        numbers: dict[Atom, int] = {var: number for number, var in enumerate(defined)}

        def named(atoms: Sequence[Atom]) -> list[Any]:
            return [atom.key if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

        steps = [(e.primitive, named(e.operands), _outline(tuple(e.params.items()))) for e in value.equations]
        return value.input_types, steps, named(value.outputs)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [_outline(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, tuple):
        return list(map(_outline, value))
    # Each trace makes its own closures.
    return getattr(value, "__code__", value)


def _same_tensors(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A constant that the function makes is another object in each trace."""
    if isinstance(a, Tracer) and isinstance(b, Tracer):
        return a._alias is b._alias
    if a is b or isinstance(a, Tracer) or isinstance(b, Tracer):
        return a is b
    with torch_internals.untraced(), torch.no_grad():
        if (a.shape, a.dtype, a.device, a.requires_grad) != (b.shape, b.dtype, b.device, b.requires_grad):
            return False
        return a.is_meta or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _same_leaves(a: Any, b: Any) -> bool:
    if type(a) in (Computed, Passed):
        return a == b
    return is_same(a, b) if type(a) in ATOMS else type(a) is type(b)


def same_traces(first: Staged, second: Staged) -> bool:
    return (
        _outline(first.program) == _outline(second.program)
        and len(first.result_leaves) == len(second.result_leaves)
        and all(map(_same_leaves, first.result_leaves, second.result_leaves))
        and all(map(_same_tensors, first.captured, second.captured))
    )
