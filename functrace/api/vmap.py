"""`vmap`: a function of one example, applied to a batch."""

from __future__ import annotations

from typing import Any

from functrace.errors import StructureError
from functrace.functions.batching import call_batched, require_chunk_size
from functrace.ir.origin import located
from functrace.staging.wrappers import Function, stands_for

_RANDOMNESS = ("error", "different", "same")


def vmap(
    f: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """`f`, which takes one example, applied to each example of a batch.

    `in_dims` and `out_dims` give the batch dimension of the positional arguments and of the result: an int,
    None where there is none, or a tree of those that matches down to any depth. Keyword arguments are not
    batched. `randomness` is "error", "different" for a draw per example, or "same" for a shared one. With
    `chunk_size`, at most that many examples are computed at once.
    """
    if randomness not in _RANDOMNESS:
        raise StructureError(located(f"randomness must be one of {_RANDOMNESS}, not {randomness!r}."))
    require_chunk_size(chunk_size)
    in_dims = tuple(in_dims) if isinstance(in_dims, list) else in_dims

    @stands_for(vmap, f, in_dims=in_dims, out_dims=out_dims, randomness=randomness, chunk_size=chunk_size)
    def batched(*args: Any, **kwargs: Any) -> Any:
        return call_batched(f, args, kwargs, in_dims, out_dims, randomness, chunk_size)

    return batched
