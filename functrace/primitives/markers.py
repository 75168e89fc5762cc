"""Identities that mean something to a transform or to the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from functrace.errors import DifferentiationError
from functrace.ir import Atom, Fusion, Primitive, TensorType, current_builder, zeros
from functrace.ir.index_maps import identity_map
from functrace.ir.origin import located
from functrace.ir.types import INEXACT, require
from functrace.primitives.rules import Tangent, dense, elementwise, leading_batch


def _identity(name: str, **rules: Any) -> Primitive:
    return Primitive(
        name,
        lambda x, **_: x,
        jvp=lambda tangents, *_, **__: tangents[0],
        transpose=lambda ct, *_, **__: [ct],
        batch=leading_batch(name),
        aliases=True,
        **rules,
    )


def _same(x: Any, **_: Any) -> Any:
    return x


# Gives a clone a variable of its own, which can be differentiated against apart from its source.
copy = _identity("copy", run=_same, fusion=Fusion.BECOMES_VIEWS)
# Hides a value's identity from simplification and fusion, so that what remat recomputes is not merged again.
optimization_barrier = _identity(
    "fence", run=_same, view=lambda x, **_: identity_map(x.ndim), fusion=Fusion.BARRIER
)
# Carries a name for remat policies. With no `run`, the compiler replaces it by its operand.
name_p = _identity("name", expand=_same, fusion=Fusion.BECOMES_VIEWS)
# Gives a result memory of its own.
materialize = elementwise("materialize", torch.clone, None, "{0}", lambda dx, x, y: dx, parts=_same)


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
    fusion=Fusion.BECOMES_VIEWS,
    aliases=True,
    detached_operands=1,
)


def reroute(value: Atom, source: Atom, reverse_only: bool = False) -> Atom:
    """`value` with the derivative of `source`: what a write that autograd does not see leaves behind."""
    return reroute_p(value, source, reverse_only=reverse_only) if value.dtype in INEXACT else value


def stop_gradient(x: Atom, reverse_only: bool = False) -> Atom:
    """`x` with no derivative. `reverse_only` is `torch.no_grad()`, which forward mode passes through."""
    return reroute(x, zeros(x.type), reverse_only)


def _refuse(*_: Atom, type: TensorType, reason: str, advice: str) -> NoReturn:
    raise DifferentiationError(located(reason, current_builder().origin.location, advice))


# (*tangents) -> a tangent that raises only if something needs it
unknown_tangent = Primitive("unknown_tangent", lambda *_, type, **__: type, expand=_refuse)
