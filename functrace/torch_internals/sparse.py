"""What a sparse tensor holds."""

from __future__ import annotations

import torch

_KEEP_GRADIENT = ("CoalesceBackward", "TBackward", "TransposeBackward", "ToCopyBackward")
_CONSTRUCTORS = ("SparseCooTensorWithDimsAndTensorsBackward", "SparseCompressedTensorBackward")


def stored_entries(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, with no history, and the indices of a COO tensor, coalesced or not."""
    return matrix._values(), matrix._indices()


def was_built_from_values(matrix: torch.Tensor) -> bool:
    """Whether autograd will read its gradient at its entries alone."""
    node = matrix.grad_fn
    while node is not None and node.name().startswith(_KEEP_GRADIENT):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)
