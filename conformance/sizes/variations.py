"""A sample's leaves at other sizes. Dimensions that are equal change together."""

from collections.abc import Iterator
from typing import Any

import torch

from conformance.samples import tensors_in

_MAX_VARIED = 4  # distinct sizes, and ints, of one sample


def _resized(x: torch.Tensor, sizes: dict[int, int]) -> torch.Tensor:
    """Elements repeat, so they stay in the operator's domain, and shrink a little, so that they do not tie."""
    if x.layout != torch.strided or not sizes.keys() & set(x.shape):
        return x
    order = sorted(range(x.ndim), key=lambda dim: -x.stride(dim))
    y = x.permute(order)
    for dim, size in enumerate(y.shape):
        if size in sizes:
            y = y.index_select(dim, torch.arange(sizes[size]) % size)
    if y.is_floating_point():
        y = y * (1 - torch.rand(y.shape, generator=torch.Generator().manual_seed(0)) / 16).to(y.dtype)
    return y.contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def with_sizes(leaves: list[Any], sizes: dict[int, int], ints_follow: bool) -> list[Any]:
    def change(x: Any) -> Any:
        if torch.is_tensor(x):
            return _resized(x, sizes)
        return sizes.get(x, x) if ints_follow and type(x) is int else x

    return list(map(change, leaves))


def dimensions(leaves: list[Any]) -> list[int]:
    """The distinct sizes that become symbols."""
    return list(dict.fromkeys(size for x in tensors_in(leaves) for size in x.shape if size > 1))


def other_sizes(leaves: list[Any]) -> Iterator[dict[int, int]]:
    """Each size alone is made larger, as small as a symbol can be, and equal to another. Then all are doubled."""
    known = dimensions(leaves)
    for position, size in enumerate(known[:_MAX_VARIED]):
        yield from ({size: new} for new in {size + 3, 2, known[position - 1]} - {size})
    if known:
        yield {size: 2 * size for size in known}


def other_ints(leaves: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    positions = [position for position, x in enumerate(leaves) if type(x) is int]
    for position in positions[:_MAX_VARIED]:
        old = leaves[position]
        for new in {old + 1, old + 7, -old, 0} - {old}:
            yield f"leaf {position} = {new}", [*leaves[:position], new, *leaves[position + 1 :]]
