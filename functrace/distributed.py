"""Differentiable collectives over `torch.distributed` process groups.

Every rank of the group must make the same calls in the same order, on trees of one structure, shapes and
dtypes, or all raise a `StructureError`. A gradient through a collective is that of the sum of all ranks'
losses, with respect to this rank's own values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from functrace.errors import BackendError, StructureError
from functrace.ir.origin import located, user_location
from functrace.primitives.collectives import Ranks, communicate
from functrace.primitives.messages import Exchange
from functrace.runtime.apply import apply
from functrace.staging import pytrees
from functrace.tracing.tracer import type_of
from functrace.tracing.wrappers.kinds import kind_of
from functrace.transforms.bodies import build_body

__all__ = ["all_gather", "pmean", "psum", "reduce_scatter"]


def _ranks(name: str, group: dist.ProcessGroup | None) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        advice = (
            "Start the processes with `torchrun --nproc-per-node 2 script.py`, and in each of them first call "
            'torch.distributed.init_process_group("gloo"), or "nccl" for CUDA tensors.'
        )
        raise BackendError(
            located(f"{name} needs a process group, and none has been started.", advice=advice)
        )
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(located(f"Rank {dist.get_rank()} called {name} on a group that it is not in."))
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(located(f"The group of {name} must be a ProcessGroup or None, not {group!r}."))
    return Ranks.of(group)


def _tensors(name: str, tree: Any) -> tuple[list[torch.Tensor], pytrees.Tree]:
    if any(map(kind_of, pytrees.flatten(tree)[0])):
        message = f"{name} takes plain tensors, not those that hold others, as a DTensor does."
        raise StructureError(located(message, advice="Use its redistribute(), or pass its to_local()."))
    leaves, structure = pytrees.flatten_arguments(tree)
    tensors = [pytrees.as_tensor(leaf) for leaf in leaves]
    for position, leaf in enumerate(tensors):
        if not isinstance(leaf, torch.Tensor):
            path = pytrees.leaf_paths(structure, "tree")[position]
            message = f"{name} takes tensors and numbers, but {path} is a {type(leaf).__name__}."
            raise StructureError(located(message))
    return tensors, structure


def _exchange(tensors: list[torch.Tensor], exchange: Exchange, ranks: Ranks) -> list[torch.Tensor]:
    types = [type_of(x) for x in tensors]
    program = build_body([types], lambda xs: communicate(xs, exchange, ranks), exchange, user_location())
    return apply(program, tensors, "torch")


def _summable(x: torch.Tensor) -> torch.Tensor:
    return x.long() if x.dtype is torch.bool else x


def _axes(
    name: str,
    tensors: list[torch.Tensor],
    tree: pytrees.Tree,
    dim: int,
    fits: Callable[[int], bool],
    need: str,
) -> list[int]:
    """`dim` from 0 for each tensor, whose size there must be one that `fits`."""
    dim = operator.index(dim)
    for position, x in enumerate(tensors):
        if not (-x.ndim <= dim < x.ndim and fits(x.shape[dim])):
            path = pytrees.leaf_paths(tree, "tree")[position]
            message = f"{name} needs a dimension {dim}{need}, but {path} is {type_of(x)}."
            raise StructureError(located(message))
    return [dim % x.ndim for x in tensors]


def psum(tree: Any, *, group: dist.ProcessGroup | None = None) -> Any:
    """`tree` with each leaf summed over the ranks of `group`, by default all. Bools are counted in int64."""
    ranks = _ranks("psum", group)
    tensors, structure = _tensors("psum", tree)
    return structure.unflatten(_exchange([_summable(x) for x in tensors], Exchange.SUM, ranks))


def pmean(tree: Any, *, group: dist.ProcessGroup | None = None) -> Any:
    """`tree` with each leaf averaged over the ranks of `group`. Integers and bools become default floats."""
    ranks = _ranks("pmean", group)
    tensors, structure = _tensors("pmean", tree)
    # Dividing first, as DistributedDataParallel does, keeps a float16 sum from overflowing.
    return structure.unflatten(_exchange([x / ranks.size for x in tensors], Exchange.SUM, ranks))


def all_gather(tree: Any, dim: int = 0, *, group: dist.ProcessGroup | None = None) -> Any:
    """`tree` with each leaf concatenated along `dim` over the ranks of `group`, in their order.

    A 0-dim leaf counts as a vector of one element.
    """
    ranks = _ranks("all_gather", group)
    tensors, structure = _tensors("all_gather", tree)
    tensors = [x if x.ndim else x[None] for x in tensors]
    axes = _axes("all_gather", tensors, structure, dim, lambda size: True, "")
    pairs = zip(_exchange(tensors, Exchange.GATHER, ranks), axes, strict=True)
    return structure.unflatten([rows.movedim(0, axis).flatten(axis, axis + 1) for rows, axis in pairs])


def reduce_scatter(tree: Any, dim: int = 0, *, group: dist.ProcessGroup | None = None) -> Any:
    """This rank's part of `psum(tree)`, with each leaf cut along `dim` into an equal part for each rank."""
    ranks = _ranks("reduce_scatter", group)
    tensors, structure = _tensors("reduce_scatter", tree)
    need = f" that {ranks.size} ranks can share equally"
    axes = _axes("reduce_scatter", tensors, structure, dim, lambda size: size % ranks.size == 0, need)
    rows = [
        _summable(x).unflatten(axis, (ranks.size, x.shape[axis] // ranks.size)).movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    return structure.unflatten(_exchange(rows, Exchange.SCATTER, ranks))
