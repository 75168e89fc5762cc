"""A sparse matrix among the arguments of a jitted function, as a node whose leaves are its dense parts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from functrace.staging import pytrees
from functrace.tracing.sparse.matrices import Matrix, SparseTracer, is_sparse, taken_apart

# The layout, the number of parts, whether one is a link, `is_coalesced` and `has_own_entries`.
Kind = tuple[torch.layout, int, bool, bool, bool]


def kind_of(matrix: Matrix) -> Kind:
    has_link = matrix.link is not None
    return matrix.layout, 1 + len(matrix.indices) + has_link, has_link, *matrix[5:7]


class _Argument:
    """Its leaves are a matrix's parts and its two sizes. Unflattening gives the stand-in."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind


def _stand_in(kind: Kind, leaves: Sequence[Any]) -> SparseTracer:
    (layout, _, has_link, *flags), (values, *indices, height, width) = kind, leaves
    link = indices.pop() if has_link else None
    return SparseTracer.over(Matrix(layout, (height, width), values, tuple(indices), link, *flags))


pytrees.register(_Argument, lambda node: ([0] * (node.kind[1] + 2), node.kind), _stand_in)


@functools.lru_cache(maxsize=256)
def _with_nodes(tree: pytrees.Tree, kinds: tuple[Kind | None, ...]) -> pytrees.Tree:
    subtrees = (pytrees.flatten(_Argument(kind) if kind else 0)[1] for kind in kinds)
    return tree.transform(None, lambda _: next(subtrees))


def with_sparse_parts(leaves: list[Any], tree: pytrees.Tree) -> tuple[list[Any], pytrees.Tree] | None:
    """Flattened arguments with the parts of sparse matrices in their place, or None if there are none."""
    if not any(flags := list(map(is_sparse, leaves))):
        return None
    expanded: list[Any] = []
    kinds: list[Kind | None] = []
    for leaf, flag in zip(leaves, flags, strict=True):
        matrix = (
            taken_apart(leaf.matrix.assembled() if type(leaf) is SparseTracer else leaf) if flag else None
        )
        expanded += (*matrix.parts, *matrix.shape) if matrix else (leaf,)
        kinds.append(matrix and kind_of(matrix))
    return expanded, _with_nodes(tree, tuple(kinds))
