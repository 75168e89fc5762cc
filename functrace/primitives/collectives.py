"""Communication among the ranks of a process group.

A collective is two equations. `collective` communicates: it is an effect, and has no derivative. `collected`
hands its results on and gives them their derivative, which is another collective. So whatever needs the
results a second time, with their derivative, can repeat `collected` alone.

Ranks are differentiated as one linear map: a sum is its own transpose, and gathering and scattering are
each other's. So where all ranks hold one value, each has a part of its cotangent. DTensor instead gives each the
whole. The results of a `replicated` collective have such a cotangent, and `varying` marks where it must be summed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from functrace import primitives as p
from functrace.ir import Atom, Effect, Fusion, Primitive, TensorType
from functrace.ir.types import INEXACT, NUMERIC, require
from functrace.primitives.messages import Exchange, send
from functrace.primitives.rules import Batching, Linear, Tangent, leading_batch

__all__ = ["collected_p", "collective_p", "communicate", "varying_p"]


_TRANSPOSE = {
    Exchange.SUM: Exchange.SUM,
    Exchange.GATHER: Exchange.SCATTER,
    Exchange.SCATTER: Exchange.GATHER,
}


class Ranks(NamedTuple):
    """A process group. The default one is None, so that no cached program keeps it alive."""

    group: dist.ProcessGroup | None
    size: int
    own: int  # this process's place in it

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> Ranks:
        return Ranks(
            None if group is dist.group.WORLD else group, dist.get_world_size(group), dist.get_rank(group)
        )

    def __str__(self) -> str:
        return str(self.size)


def _result_shape(shape: Sequence[int], exchange: Exchange, ranks: Ranks) -> Sequence[int]:
    if exchange is Exchange.GATHER:
        return (ranks.size, *shape)
    return shape[1:] if exchange is Exchange.SCATTER else shape


def _infer(*operands: TensorType, exchange: Exchange, ranks: Ranks) -> list[TensorType]:
    for x in operands:
        require(exchange is Exchange.GATHER or x.dtype in NUMERIC, "cannot sum {} over ranks", x)
        has_rows = exchange is not Exchange.SCATTER or x.shape[:1] == (ranks.size,)
        require(has_rows, "cannot scatter {} among {} ranks", x, ranks.size)
    return [x.with_shape(_result_shape(x.shape, exchange, ranks)) for x in operands]


def _run(*operands: torch.Tensor, exchange: Exchange, ranks: Ranks) -> list[torch.Tensor]:
    """One message for all the operands of a dtype and device, since most of a small one's cost is latency."""
    if (size := dist.get_world_size(ranks.group)) != ranks.size:
        raise RuntimeError(
            f"This was traced for {ranks.size} ranks, but the group now has {size}. Call functrace.clear_caches()."
        )
    rows = ranks.size if exchange is Exchange.SCATTER else 1
    results = [x.new_empty(_result_shape(x.shape, exchange, ranks)) for x in operands]
    messages = defaultdict(list)
    for operand, result in zip(operands, results, strict=True):
        part = operand.reshape(rows, operand.numel() // rows)
        messages[operand.dtype, operand.device].append((part, result))
    group: Any = ranks.group or dist.group.WORLD
    types = tuple(map(TensorType.of, operands))
    for pairs in messages.values():
        parts = [part for part, _ in pairs]
        received = send(parts, exchange, group, types)
        for (_, result), piece in zip(pairs, received.split([x.shape[1] for x in parts], 1), strict=True):
            result.view(piece.shape).copy_(piece)
    return results


def _batch(
    _: Batching, operands: Sequence[Atom], batched: Sequence[bool], exchange: Exchange, ranks: Ranks
) -> list[Atom]:
    """The rows of the ranks go before the batch for the exchange."""
    given = _rows_first(operands, batched, exchange is Exchange.SCATTER)
    results = collective_p.many(*given, exchange=exchange, ranks=ranks)
    return _rows_first(results, batched, exchange is Exchange.GATHER)


def _rows_first(values: Sequence[Atom], batched: Sequence[bool], has_rows: bool) -> list[Atom]:
    """Swaps the batch dimension with that of the ranks. It is its own inverse."""
    return [p.move_axis(x, 0, 1) if flag and has_rows else x for x, flag in zip(values, batched, strict=True)]


collective_p: Primitive = Primitive(
    "collective",
    _infer,
    _run,
    lambda tangents, *_, **__: [None] * len(tangents),
    batch=_batch,
    effects=frozenset({Effect.IO, Effect.COLLECTIVE}),
    multiple=True,
    differentiable=False,
)


def _received(*operands: Any, **_: Any) -> Sequence[Any]:
    return operands[: len(operands) // 2]


def _communicate_present(values: Sequence[Tangent], **params: Any) -> list[Tangent]:
    results = iter(communicate([x for x in values if x is not None], **params))
    return [None if x is None else next(results) for x in values]


def _jvp_collected(tangents: Sequence[Tangent], _: Any, results: Sequence[Atom], **params: Any) -> Any:
    return _communicate_present(tangents[len(results) :], **params)


def _transpose_collected(
    cotangents: Sequence[Tangent],
    operands: Sequence[Atom],
    exchange: Exchange,
    ranks: Ranks,
    replicated: bool,
) -> list[Tangent]:
    sources = operands[len(cotangents) :]
    wanted = [ct if isinstance(x, Linear) else None for ct, x in zip(cotangents, sources, strict=True)]
    if replicated:
        shares = [None if ct is None else _own_share(ct, exchange, ranks) for ct in wanted]
    else:
        shares = _communicate_present(wanted, exchange=_TRANSPOSE[exchange], ranks=ranks)
    return [*[None] * len(sources), *shares]


def _own_share(cotangent: Atom, exchange: Exchange, ranks: Ranks) -> Atom:
    """Every rank has the whole cotangent, so this sends nothing."""
    whole = varying_p(cotangent, over=(ranks,), weight=1.0)
    return (
        p.reshape(p.slice(whole, 0, ranks.own, 1), whole.shape[1:]) if exchange is Exchange.GATHER else whole
    )


def _batch_collected(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
) -> Sequence[Atom]:
    count = len(operands) // 2
    pairs = [a or b for a, b in zip(batched[:count], batched[count:], strict=True)] * 2
    lifted = batching.lift_wanted(operands, batched, pairs)
    exchange = params["exchange"]
    results = collected_p.many(
        *_rows_first(lifted[:count], pairs[:count], exchange is Exchange.GATHER),
        *_rows_first(lifted[count:], pairs[:count], exchange is Exchange.SCATTER),
        **params,
    )
    return _rows_first(results, pairs[:count], exchange is Exchange.GATHER)


def _infer_collected(*operands: TensorType, replicated: bool, **params: Any) -> Sequence[TensorType]:
    results = _infer(*operands[len(operands) // 2 :], **params)
    require(list(_received(*operands)) == results, "{} are not the results of a collective", operands)
    return results


# (a collective's results, its operands) -> those results. With no `run`, the compiler drops it.
collected_p: Primitive = Primitive(
    "collected",
    _infer_collected,
    jvp=_jvp_collected,
    transpose=_transpose_collected,
    batch=_batch_collected,
    expand=_received,
    multiple=True,
    rematerializable=False,  # the derivative of a copy would communicate once more
)


def _transpose_varying(cotangent: Atom, _: Any, over: tuple[Ranks, ...], weight: float) -> list[Atom]:
    for ranks in over:
        (cotangent,) = communicate([cotangent], Exchange.SUM, ranks, replicated=True)
    return [cotangent if weight == 1 else cotangent * weight]


# The identity, from a value that the ranks of each group share to one that they use each in their own way.
varying_p: Primitive = Primitive(
    "varying",
    lambda x, **_: x,
    jvp=lambda tangents, *_, **params: varying_p(tangents[0], **params),
    transpose=_transpose_varying,
    batch=leading_batch("varying"),
    expand=lambda x, **_: x,
    fusion=Fusion.BECOMES_VIEWS,
    aliases=True,
)


def communicate(
    operands: Sequence[Atom], exchange: Exchange, ranks: Ranks, replicated: bool = False
) -> list[Atom]:
    if not operands:
        return []
    results: list[Atom] = list(collective_p.many(*operands, exchange=exchange, ranks=ranks))
    if floats := [i for i, x in enumerate(operands) if x.dtype in INEXACT]:
        given = [values[i] for values in (results, operands) for i in floats]
        collected = collected_p.many(*given, exchange=exchange, ranks=ranks, replicated=replicated)
        for i, result in zip(floats, collected, strict=True):
            results[i] = result
    return results
