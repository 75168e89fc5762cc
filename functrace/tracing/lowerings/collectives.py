"""torch's functional collectives, which are what DTensor issues."""

from __future__ import annotations

from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.types import require
from functrace.primitives.collectives import Ranks
from functrace.primitives.messages import Exchange
from functrace.torch_internals.distributed import process_group
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace


def _gathered(x: Atom, ranks: Ranks) -> Atom:
    return p.communicate([x], Exchange.GATHER, ranks)[0]


def _row(rows: Atom, index: int) -> Atom:
    return p.reshape(p.slice(rows, 0, index, 1), rows.shape[1:])


def _reduced(x: Atom, how: str, exchange: Exchange, ranks: Ranks) -> Atom:
    if how in ("sum", "avg") and x.dtype is not torch.bool:
        (total,) = p.communicate([x], exchange, ranks)
        return total / ranks.size if how == "avg" else total
    # The other reductions are not linear. Done here, they have their usual derivatives.
    combine = {"sum": p.maximum, "max": p.maximum, "min": p.minimum, "product": p.mul}.get(how)
    require(combine is not None, "functrace cannot trace a collective that reduces by {}", how)
    rows = _gathered(x, ranks)
    result = _row(rows, 0)
    for index in range(1, ranks.size):
        result = combine(result, _row(rows, index))  # type: ignore[misc]
    return _row(result, ranks.own) if exchange is Exchange.SCATTER else result


@lowers("_c10d_functional::all_reduce")
def _all_reduce(x: Atom, how: str, group: Any) -> Atom:
    return _reduced(x, how, Exchange.SUM, Ranks.of(process_group(group)))


@lowers("_c10d_functional::all_gather_into_tensor")
def _all_gather(x: Atom, size: int, group: Any) -> Atom:
    rows = _gathered(x, Ranks.of(process_group(group)))
    return p.reshape(rows, (size * x.shape[0], *x.shape[1:])) if x.ndim else rows


@lowers("_c10d_functional::reduce_scatter_tensor")
def _reduce_scatter(x: Atom, how: str, size: int, group: Any) -> Atom:
    rows = p.reshape(x, (size, x.shape[0] // size, *x.shape[1:]))
    return _reduced(rows, how, Exchange.SCATTER, Ranks.of(process_group(group)))


@lowers("_c10d_functional::broadcast")
def _broadcast(x: Atom, source: int, group: Any) -> Atom:
    return _row(_gathered(x, Ranks.of(process_group(group))), source)


@lowers("_dtensor::shard_dim_alltoall")
def _move_shards(x: Atom, gather_dim: int, shard_dim: int, group: Any) -> Atom:
    """By gathering, as DTensor itself does on a CPU."""
    ranks = Ranks.of(process_group(group))
    rows = _gathered(x, ranks)
    whole = p.concat([_row(rows, index) for index in range(ranks.size)], gather_dim)
    size = whole.shape[shard_dim] // ranks.size
    return p.slice(whole, shard_dim, ranks.own * size, size)


@lowers("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd", takes_tensors=True)
def _wait(_: Trace, x: torch.Tensor) -> torch.Tensor:
    """A traced collective is never in flight."""
    return x
