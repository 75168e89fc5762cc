"""A wrapper, such as a DTensor, as a node of a pytree. Its leaves are the plain tensors that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir import Program
from functrace.ir.origin import located
from functrace.ir.substitution import evaluated
from functrace.torch_internals import PARAMETER_FLAG
from functrace.tracing.symbolic import fix_sizes
from functrace.tracing.trace import state
from functrace.tracing.tracer import Tracer
from functrace.tracing.wrappers.kinds import PENDING, kind_of
from functrace.tracing.wrappers.links import linked_parts, put_together, taken_apart
from functrace.tracing.wrappers.protocol import Kind


@dataclass(frozen=True, repr=False)
class Outline:
    """All of a wrapper but its parts."""

    name: str
    kind: Kind
    rest: Any
    shapes: tuple[tuple[int, ...], ...]
    is_parameter: bool = field(compare=False)

    def __repr__(self) -> str:
        return f"{self.name}({self.rest})"


class Wrapped:
    """Flattening this, and unflattening, gives the wrapper."""

    def __init__(self, wrapper: torch.Tensor, kind: Kind) -> None:
        self.parts, rest = taken_apart(kind, wrapper)
        shapes = tuple([tuple(x.shape) for x in self.parts])
        self.outline = Outline(type(wrapper).__name__, kind, rest, shapes, PARAMETER_FLAG in vars(wrapper))


def as_node(leaf: Any, is_result: bool = False) -> Any:
    """Any other leaf as it is."""
    if (kind := kind_of(leaf)) is None:
        return leaf
    if kind is PENDING:
        return taken_apart(kind, leaf)[0][0]
    return Wrapped(kind.as_result(leaf, False) if is_result else leaf, kind)


def read_results(program: Program, structure: Any, outputs: Sequence[int]) -> dict[int, Outline]:
    """The outputs that are a wrapper's part, and that other outputs are computed from.

    `outputs` has the position of each among the leaves of `structure`.
    """
    found: dict[int, Outline] = {}

    def note(cls: type, outline: Any, leaves: Any) -> None:
        if cls is Wrapped and len(leaves) == 1:
            found[leaves[0]] = outline

    structure.walk(range(structure.num_leaves), note)
    read = {x for equation in (program.equations if found else ()) for x in equation.differentiable_operands}
    return {i: found[leaf] for i, leaf in enumerate(outputs) if leaf in found and program.outputs[i] in read}


def through_wrapper(outline: Outline, index: int, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """What is computed from a part must descend, for autograd, from the wrapper, which the user may hook."""
    return linked_parts(outline.kind, put_together(outline.kind, outline.rest, [outputs[index]]))[0]


def rebuild(outline: Outline, parts: Sequence[Any]) -> Any:
    if not all(isinstance(x, torch.Tensor) for x in parts):  # as for a gradient that does not exist
        return parts[0] if len(parts) == 1 else tuple(parts)
    if tuple([evaluated(tuple(x.shape)) for x in parts]) != outline.shapes:
        message = (
            f"functrace cannot add a dimension to a {outline.name}, or take one away, as vmap and scan do."
        )
        raise UnsupportedError(located(message, advice="Map over plain tensors, and return such."))
    if state.trace is not None:
        fix_sizes(state.trace, list(parts))
    wrapper = put_together(outline.kind, outline.rest, parts)
    if outline.is_parameter and all(isinstance(x, Tracer) and x.is_argument() for x in parts):
        setattr(wrapper, PARAMETER_FLAG, True)
    return wrapper
