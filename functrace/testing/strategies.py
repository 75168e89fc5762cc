"""Hypothesis strategies for tensors and trees of them. They need the `testing` extra."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

try:
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import array_shapes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "functrace.testing.strategies needs Hypothesis: pip install hypothesis", name=error.name
    ) from error

__all__ = ["dtypes", "layouts", "pytrees", "tensors"]

T = TypeVar("T")

# Here and below, the first choice is the one that a failure shrinks to.
_KINDS = {
    "floating": (torch.float32, torch.float64, torch.float16, torch.bfloat16),
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "bool": (torch.bool,),
    "complex": (torch.complex64, torch.complex128),
}
_LAYOUTS = ("contiguous", "permuted", "channels_last", "offset", "strided", "expanded")
_SEEDS = st.integers(0, 2**16 - 1)
_Pair = collections.namedtuple("_Pair", ["first", "second"])


def dtypes(*kinds: str) -> st.SearchStrategy[torch.dtype]:
    """The dtypes of `kinds`, among "floating", "integer", "bool" and "complex". By default, all but complex."""
    if unknown := set(kinds) - _KINDS.keys():
        raise ValueError(f"Unknown kind of dtype {unknown.pop()!r}: choose among {', '.join(_KINDS)}.")
    return st.sampled_from(
        [dtype for kind in kinds or ("floating", "integer", "bool") for dtype in _KINDS[kind]]
    )


def layouts(*, writable: bool = False) -> st.SearchStrategy[str]:
    """Names of ways to lay a tensor out in memory, for `tensors`.

    They are "contiguous", "permuted", "channels_last", "offset" (which is not aligned), "strided" (with gaps)
    and, unless `writable`, "expanded".
    """
    return st.sampled_from([name for name in _LAYOUTS if not (writable and name == "expanded")])


def _extremes(dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        subnormal = limits.tiny * limits.eps
        return torch.tensor(
            [math.nan, math.inf, -math.inf, 0.0, -0.0, limits.max, limits.min, subnormal], dtype=dtype
        )
    info = torch.iinfo(dtype)
    return torch.tensor([info.min, info.min + 1, info.max, info.max - 1, info.bits, 0], dtype=dtype)


def _values(
    count: int, dtype: torch.dtype, ties: bool, extremes: bool, generator: torch.Generator
) -> torch.Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(
            _values(2 * count, dtype.to_real(), ties, extremes, generator).view(-1, 2)
        )
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    if dtype.is_floating_point:
        values = torch.randn(count, dtype=torch.float64, generator=generator)
        values = ((2 * values).round() / 2 if ties else values).to(dtype)
    else:
        limit = 3 if ties else 100
        values = torch.randint(
            -limit * dtype.is_signed, limit + 1, (count,), dtype=dtype, generator=generator
        )
    if extremes and count:
        # Few enough that most rows of a large tensor have none, and a reduction still has numbers to show.
        choices, many = _extremes(dtype), math.isqrt(count)
        positions = torch.randperm(count, generator=generator)[:many]
        values[positions] = choices[torch.randint(len(choices), (many,), generator=generator)]
    return values


def _laid_out(x: torch.Tensor, layout: str, generator: torch.Generator) -> torch.Tensor:
    def draw(count: int) -> int:
        return int(torch.randint(count, (), generator=generator))

    if layout == "expanded":
        axis = draw(max(x.ndim, 1))
        return x.narrow(axis, 0, 1).clone().expand(x.shape) if x.ndim and x.numel() else x
    order, offset, steps = list(range(x.ndim)), 0, [1] * x.ndim
    if layout == "permuted":
        order = torch.randperm(x.ndim, generator=generator).tolist()
        order = order[::-1] if order == sorted(order) else order
    elif layout == "channels_last":
        order = order[:1] + order[2:] + order[1:2]
    elif layout == "offset":
        offset = 1 + 2 * draw(2)
    elif layout == "strided" and x.ndim:
        steps[draw(x.ndim)] = 2
    strides, extent = [0] * x.ndim, 1
    for axis in reversed(order):
        strides[axis] = extent * steps[axis]
        extent = strides[axis] * max(x.shape[axis], 1) + (layout == "strided")
    return x.new_zeros(offset + extent).as_strided(x.shape, strides, offset).copy_(x)


def _strategy(
    given: T | st.SearchStrategy[T] | None, default: st.SearchStrategy[Any]
) -> st.SearchStrategy[T]:
    return default if given is None else given if isinstance(given, st.SearchStrategy) else st.just(given)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[Sequence[int]] | None = None,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] | None = None,
    *,
    layout: str | st.SearchStrategy[str] | None = None,
    elements: st.SearchStrategy[Any] | None = None,
    extremes: bool = False,
    device: torch.device | str = "cpu",
) -> st.SearchStrategy[torch.Tensor]:
    """Tensors. Each of `shape`, `dtype` and `layout` is a value or a strategy.

    By default there are up to four dimensions of 0 to 5 elements, with any of `dtypes()` and `layouts()`. The
    values are near zero, and often tied. With `extremes`, some may be NaN, infinite, -0.0, subnormal or at the
    limits of the dtype. `elements` instead draws each value from a strategy, which suits only small tensors.
    """
    if extremes and elements is not None:
        raise ValueError("tensors takes `elements` or `extremes`, not both.")
    shapes = _strategy(shape, array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    return _tensors(
        shapes, _strategy(dtype, dtypes()), _strategy(layout, layouts()), elements, extremes, device
    )


@st.composite
def _tensors(
    draw: st.DrawFn,
    shapes: st.SearchStrategy[Sequence[int]],
    types: st.SearchStrategy[torch.dtype],
    names: st.SearchStrategy[str],
    elements: st.SearchStrategy[Any] | None,
    extremes: bool,
    device: torch.device | str,
) -> torch.Tensor:
    shape, dtype, layout = tuple(draw(shapes)), draw(types), draw(names)
    if layout not in _LAYOUTS:
        raise ValueError(f"Unknown layout {layout!r}: choose among {', '.join(_LAYOUTS)}.")
    count, generator = math.prod(shape), torch.Generator().manual_seed(draw(_SEEDS))
    with torch.device("cpu"):
        if elements is None:
            values = _values(count, dtype, draw(st.booleans()), extremes and draw(st.booleans()), generator)
        else:
            values = torch.tensor(draw(st.lists(elements, min_size=count, max_size=count)), dtype=dtype)
        return _laid_out(values.view(shape).to(device), layout, generator)


def pytrees(leaves: st.SearchStrategy[Any] | None = None, *, max_leaves: int = 8) -> st.SearchStrategy[Any]:
    """Lists, tuples, named tuples, dicts, ordered dicts and None, nested, around `leaves` (by default, tensors)."""

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        items = st.lists(children | st.none(), max_size=3)
        dicts = st.dictionaries(st.sampled_from("abcd"), children, max_size=3)
        pairs = st.builds(_Pair, children, children)
        return items | items.map(tuple) | dicts | dicts.map(collections.OrderedDict) | pairs

    return st.recursive(tensors() if leaves is None else leaves, containers, max_leaves=max_leaves)
