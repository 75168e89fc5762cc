"""Refusing, as eager does, an operator that writes to memory which it also reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optree
import torch

from functrace import torch_internals
from functrace.ir.strides import is_dense
from functrace.torch_internals import Op
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.trace import Trace


def _may_collide(trace: Trace, target: torch.Tensor, other: torch.Tensor, same_is_fine: bool) -> bool:
    written, read = trace.alias(target), trace.alias(other)
    storages = written.storage, read.storage
    if storages[0] is not storages[1] and not all(
        storage.source is not None and storage.source.shape == storage.value.shape for storage in storages
    ):
        return False
    if not all(is_dense(*alias.layout[:2]) for alias in (written, read)):
        return False  # torch looks no further
    with torch_internals.without_torch_function():
        one, two = footprint(target), footprint(other)
    return (
        not (one.has_dynamic_offset or two.has_dynamic_offset)
        and one.meets(two)
        and not (same_is_fine and one == two)
    )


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
    `same_is_fine` skips that for an operand that is exactly the target.
    """
    flat = [x for arg in (*args, *kwargs.values()) for x in (arg if type(arg) is list else [arg])]
    others = [x for x in flat if isinstance(x, torch.Tensor)]
    del others[next(position for position, x in enumerate(others) if x is target)]
    if not any(_may_collide(trace, target, other, same_is_fine) for other in others):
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
