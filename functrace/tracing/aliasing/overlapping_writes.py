"""Refusing, as eager does, an operator that writes to memory which it also reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Shape
from functrace.ir.origin import located
from functrace.ir.strides import is_dense
from functrace.ir.substitution import evaluated
from functrace.torch_internals import Op
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.trace import Trace


def _may_share(trace: Trace, target: torch.Tensor, other: torch.Tensor) -> bool:
    storages = trace.alias(target).storage, trace.alias(other).storage
    return storages[0] is storages[1] or all(
        storage.source is not None and evaluated(storage.source.shape) == evaluated(storage.value.shape)
        for storage in storages
    )


def _may_collide(trace: Trace, target: torch.Tensor, other: torch.Tensor, same_is_fine: bool) -> bool:
    if not _may_share(trace, target, other):
        return False
    if not all(is_dense(*trace.alias(x).layout[:2]) for x in (target, other)):
        return False  # torch looks no further
    with torch_internals.without_torch_function():
        one, two = footprint(target), footprint(other)
    return (
        not (one.has_dynamic_offset or two.has_dynamic_offset)
        and one.meets(two)
        and not (same_is_fine and one == two)
    )


def _reads_what_it_wrote(trace: Trace, target: torch.Tensor, other: torch.Tensor, copies: bool) -> bool:
    """Whether an elementwise loop over `target`, in memory order, reads an element of `other` after writing it."""
    if not _may_share(trace, target, other):
        return False
    with torch_internals.without_torch_function():
        written, read = footprint(target), footprint(other)
    if written == read or written.has_dynamic_offset or read.has_dynamic_offset or not written.meets(read):
        return False
    if written.dtype.itemsize != read.dtype.itemsize or not _expands(read.shape, written.shape):
        return False
    stores = written.addresses()
    loads = np.broadcast_to(read.addresses().reshape(read.shape), written.shape).ravel()
    changed = stores[stores != loads] if copies else stores  # to copy an element onto itself changes nothing
    return bool(np.isin(loads[loads < stores], changed).any())


def _expands(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, wanted) for size, wanted in pairs)


def refuse_overlap(
    trace: Trace,
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    target: torch.Tensor,
    same_is_fine: bool,
) -> None:
    """Raise if eager refuses to write to `target` because it shares memory with another operand.

    Which operators do is torch's to say, so the call is tried on zeros that share memory in the same way.
    `same_is_fine` says that the operator is elementwise, so an operand may be exactly the target.
    Eager does not check strided operands. Where its result then depends on the order of its loop, this raises too.
    """
    flat = [x for arg in (*args, *kwargs.values()) for x in (arg if type(arg) is list else [arg])]
    others = [x for x in flat if isinstance(x, torch.Tensor)]
    del others[next(position for position, x in enumerate(others) if x is target)]
    if not any(_may_collide(trace, target, other, same_is_fine) for other in others):
        copies = op is torch.ops.aten.copy_.default
        if same_is_fine and any(_reads_what_it_wrote(trace, target, other, copies) for other in others):
            message = f"In eager, {op} would here read elements that it has just written."
            raise UnsupportedError(located(message, advice="Clone the operand that overlaps the target."))
        return
    with torch_internals.without_torch_function():
        places = {id(x): footprint(x) for x in (target, *others)}
    shared = [place for place in places.values() if place.space == places[id(target)].space]
    base = min(place.start for place in shared) // 16 * 16

    def blank(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return 1.0 if isinstance(value, float) and type(value) is not float else value
        place = places[id(value)]
        if place not in shared:
            return torch.zeros(place.shape, dtype=place.dtype)
        return memory.view(place.dtype).as_strided(*place[2:4], (place.start - base) // place.dtype.itemsize)

    with torch_internals.untraced(), torch.random.fork_rng(devices=[]):
        memory = torch.zeros((max(place.end for place in shared) - base) // 16 * 16 + 16, dtype=torch.uint8)
        real_args, real_kwargs = optree.tree_map(blank, (tuple(args), kwargs))  # type: ignore[arg-type]
        try:
            op(*real_args, **real_kwargs)
        except (RuntimeError, IndexError) as error:  # any other complaint is about the zeros
            if "single memory location" in str(error):
                raise
