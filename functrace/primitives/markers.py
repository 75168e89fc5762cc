"""Identities that mean something to a transform or to the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.ir import Atom, Primitive, TensorType, zeros
from functrace.ir.types import INEXACT, require
from functrace.primitives.rules import Tangent, dense, leading_batch


def _identity(name: str) -> Primitive:
    return Primitive(
        name,
        lambda x, **_: x,
        lambda x, **_: x,
        lambda tangents, *_, **__: tangents[0],
        transpose=lambda ct, *_, **__: [ct],
        batch=leading_batch(name),
        aliases=True,
    )


# Gives a clone a variable of its own, which can be differentiated against apart from its source.
copy = _identity("copy")
# Hides a value's identity from simplification, so that what remat computes from it is computed again.
optimization_barrier = _identity("fence")
# Carries a name for remat policies. With no `run`, the compiler replaces it by its operand.
name_p = _identity("name")
name_p.run, name_p.expand = None, lambda x, name: x


def _infer_reroute(value: TensorType, source: TensorType, **_: Any) -> TensorType:
    require(value == source, "cannot give {} the derivative of {}", value, source)
    return value


def _jvp_reroute(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, reverse_only: bool
) -> tuple[list[Atom], list[Tangent]]:
    result = reroute_p(*operands, reverse_only=reverse_only)
    own, borrowed = tangents
    if reverse or not reverse_only:
        return [result], [borrowed]
    return [result], [reroute_p(dense(own, result), dense(borrowed, result), reverse_only=True)]


reroute_p = Primitive(
    "reroute",
    _infer_reroute,
    lambda value, source, **_: value,
    joint_jvp=_jvp_reroute,
    transpose=lambda ct, *_, **__: [ct, None],
    batch=leading_batch("reroute"),
    aliases=True,
)


def reroute(value: Atom, source: Atom, reverse_only: bool = False) -> Atom:
    """`value` with the derivative of `source`: what a write that autograd does not see leaves behind."""
    return reroute_p(value, source, reverse_only=reverse_only) if value.dtype in INEXACT else value


def stop_gradient(x: Atom, reverse_only: bool = False) -> Atom:
    """`x` with no derivative. `reverse_only` is `torch.no_grad()`, which forward mode passes through."""
    return reroute(x, zeros(x.type), reverse_only)
