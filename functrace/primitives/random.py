"""Random draws from torch's generators."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Primitive, TensorType, current_builder
from functrace.ir.evaluate import CheckFailure
from functrace.ir.origin import located
from functrace.ir.strides import Strides, contiguous_strides, is_dense
from functrace.primitives.rules import Batching

# (out, *operands, *arguments): fills `out` with the very call that eager makes, so the numbers are eager's.
Sampler = Callable[..., object]


def _run(
    *operands: torch.Tensor, sampler: Sampler, arguments: tuple, type: TensorType, strides: Strides
) -> Any:
    out = torch.empty_strided(type.shape, strides, dtype=type.dtype, device=type.device)
    try:
        sampler(out, *operands, *arguments)
    except RuntimeError as error:  # torch refuses the distribution's parameters
        raise CheckFailure(error.__class__, str(error)) from None
    return out if is_dense(type.shape, strides) else out.contiguous()


def _result_strides(*_: TensorType, type: TensorType, strides: Strides, **__: Any) -> Strides:
    return strides if is_dense(type.shape, strides) else contiguous_strides(type.shape)


def _batch(
    batching: Batching,
    operands: Sequence[Atom],
    batched: Sequence[bool],
    sampler: Sampler,
    arguments: tuple,
    type: TensorType,
    strides: Strides,
) -> Atom:
    if batching.randomness == "different":
        whole = type.with_shape((batching.size, *type.shape))
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(type.shape, strides, strict=True))
        return draw(sampler, whole, (extent, *strides), batching.lift_all(operands, batched), arguments)
    if batching.randomness == "same" and not any(batched):
        return draw(sampler, type, strides, operands, arguments)
    problem = (
        'randomness="same" cannot draw from a distribution whose parameters are batched.'
        if batching.randomness == "same"
        else 'vmap met a random operation while randomness="error".'
    )
    advice = 'Pass randomness="different" for a draw per example, or "same" for one shared draw.'
    raise UnsupportedError(located(problem, current_builder().origin.location, advice))


draw_p = Primitive(
    "draw",
    lambda *operands, type, **_: type,
    _run,
    lambda *_, **__: None,
    batch=_batch,
    strides=_result_strides,
    effects=frozenset({Effect.RANDOM}),
)


def draw(
    sampler: Sampler,
    type: TensorType,
    strides: Strides | None = None,
    operands: Sequence[Atom] = (),
    arguments: tuple[Hashable, ...] = (),
) -> Atom:
    """A fresh draw. The numbers depend on the whole shape and on the strides, so both are parameters."""
    strides = contiguous_strides(type.shape) if strides is None else strides
    return draw_p(*operands, sampler=sampler, arguments=arguments, type=type, strides=strides)
