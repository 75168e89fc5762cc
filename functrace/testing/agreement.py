"""Checking that `vmap` and the backends agree with eager torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from functrace.api.jit import jit
from functrace.api.vmap import vmap
from functrace.staging import pytrees
from functrace.staging.wrappers import Function
from functrace.testing.comparison import assert_trees_close, repeatable


def check_vmap(
    f: Function,
    args: Sequence[Any],
    in_dims: Any = 0,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """`vmap(f, in_dims)(*args)` must equal a Python loop over `f`. All examples share each random draw."""
    actual = repeatable(vmap(f, in_dims, randomness="same"), args)
    leaves, tree = pytrees.flatten_arguments(tuple(args))
    prefix = tuple(in_dims) if isinstance(in_dims, list) else in_dims
    dims = pytrees.broadcast_prefix(prefix, tree.unflatten(leaves), "in_dims", "the args")
    pairs = [(x, dim if isinstance(x, torch.Tensor) else None) for x, dim in zip(leaves, dims, strict=True)]
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    if not size:
        raise ValueError("check_vmap needs at least one example.")
    examples = [
        tree.unflatten(x if dim is None else x.select(dim, i) for x, dim in pairs) for i in range(size)
    ]
    results = [pytrees.flatten(repeatable(f, example)) for example in examples]
    columns = zip(*([pytrees.as_tensor(leaf) for leaf in row] for row, _ in results), strict=True)
    stacked = [
        torch.stack(column) if isinstance(column[0], torch.Tensor) else column[0] for column in columns
    ]
    assert_trees_close(actual, results[0][1].unflatten(stacked), rtol, atol, "vmap differs from a loop")


def check_backends(
    f: Function,
    args: Sequence[Any],
    backends: Iterable[str] = ("torch", "cpu"),
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """`jit(f)(*args)` must equal `f(*args)` on each of `backends`. Pass `grad(f)` to check a gradient."""
    expected = repeatable(f, args)
    for backend in backends:
        actual = repeatable(jit(f, backend=backend), args)
        assert_trees_close(actual, expected, rtol, atol, f"The {backend} backend differs from a plain call")
