"""Running a function repeatably, and saying where two of its results differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from functrace.ir import TensorType
from functrace.ir.strides import span
from functrace.staging import pytrees
from functrace.staging.wrappers import Function

# (rtol, atol) for results that differ by rounding alone, by the dtype's precision in bits.
_ROUNDING = {16: (2e-2, 1e-3), 32: (1e-4, 1e-5), 64: (1e-7, 1e-9)}


def copied(leaf: Any) -> Any:
    """A copy with the same strides and offset, which `clone` keeps only for a dense tensor."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.layout != torch.strided or leaf.is_nested or not leaf.numel():
        return leaf.clone()
    shape, strides, offset = leaf.shape, leaf.stride(), int(leaf.storage_offset())
    extent = offset + span(shape, strides)
    return leaf.as_strided((extent,), (1,), 0).clone().as_strided(shape, strides, offset)


def repeatable(f: Function, args: Sequence[Any]) -> Any:
    """`f` on copies of `args`, leaving the generators as they were so that each call draws the same."""
    leaves, tree = pytrees.flatten_arguments(tuple(args))
    with torch.random.fork_rng(
        devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    ):
        return f(*tree.unflatten(map(copied, leaves)))


def element(position: int, shape: Sequence[int]) -> str:
    return str([int(index) for index in np.unravel_index(position, shape)]) if shape else ""


def assert_close(
    actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float, what: str, path: str
) -> None:
    """`what` opens the message, and says which two things differ."""
    if TensorType.of(actual) != TensorType.of(expected):
        raise AssertionError(
            f"{what}: {path} is {TensorType.of(actual)}, expected {TensorType.of(expected)}."
        )
    got, wanted = actual.detach().cpu().flatten(), expected.detach().cpu().flatten()
    wrong = ~torch.isclose(got, wanted, rtol, atol, equal_nan=True)
    if wrong.any():
        errors = (got.to(torch.complex128) - wanted.to(torch.complex128)).abs().nan_to_num(torch.inf)
        worst = int(errors.where(wrong, -1).argmax())
        raise AssertionError(
            f"{what} in {int(wrong.sum())} of the {len(wrong)} elements of {path}. The worst is "
            f"{path}{element(worst, actual.shape)}: got {got[worst].item()}, expected {wanted[worst].item()} "
            f"(rtol={rtol:.2g}, atol={atol:.2g})."
        )


def assert_trees_close(actual: Any, expected: Any, rtol: float | None, atol: float | None, what: str) -> None:
    (got, tree), (wanted, expected_tree) = pytrees.flatten(actual), pytrees.flatten(expected)
    if tree != expected_tree:
        raise AssertionError(f"{what}: the output is {tree}, expected {expected_tree}.")
    for path, x, y in zip(pytrees.leaf_paths(tree, "output"), got, wanted, strict=True):
        x, y = pytrees.as_tensor(x), pytrees.as_tensor(y)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            relative, absolute = (
                _ROUNDING[torch.finfo(y.dtype).bits] if pytrees.is_differentiable(y) else (0, 0)
            )
            assert_close(
                x, y, relative if rtol is None else rtol, absolute if atol is None else atol, what, path
            )
        elif type(x) is not type(y) or x != y:
            raise AssertionError(f"{what}: {path} is {x!r}, expected {y!r}.")
