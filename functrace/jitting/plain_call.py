"""Calling a jitted function's own code in eager, on the arguments that a trace would have shown it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from functrace import torch_internals
from functrace.jitting.parameters import Parameters
from functrace.runtime.arrays import is_array, is_copy_of_array
from functrace.runtime.kernel_choice import in_place_of_jit
from functrace.staging import pytrees
from functrace.staging.mutation import apply_edits, call_noting_edits
from functrace.staging.wrappers import Function
from functrace.staging.write_back import Write, write_back
from functrace.tracing.aliasing.overlap import clusters, footprint


def call_plainly(f: Function, args: Any, kwargs: Any, static: Parameters, saves_operands: bool) -> Any:
    """`saves_operands` says that autograd is likely to save the arguments for a backward pass."""
    leaves, tree = pytrees.flatten((args, kwargs))
    with in_place_of_jit():
        if any(issubclass(kind, np.ndarray | np.generic) for kind in set(map(type, leaves))):
            outcome = _call_without_numpy(f, (args, kwargs), static.leaves_in(tree), saves_operands)
            return apply_edits(outcome, args, kwargs)
        return f(*args, **kwargs)


def _call_without_numpy(f: Function, arguments: Any, static: Collection[int], saves_operands: bool) -> Any:
    with torch.inference_mode(False):  # so that writes are counted
        given, tree = pytrees.flatten_arguments(arguments)
    leaves = [x.item() if isinstance(x, np.generic) and i not in static else x for i, x in enumerate(given)]
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    # Autograd cannot see the caller write to an array, so it must save a copy.
    copied = _separate_arrays(tensors) if saves_operands and torch.is_grad_enabled() else []
    for position in copied:
        leaves[position] = tensors[position].clone()
    watched = {i for i, x in tensors.items() if is_copy_of_array(x)}.union(copied)
    versions = {i: torch_internals.version_of(leaves[i]) for i in watched}
    outcome = call_noting_edits(f, *tree.unflatten(leaves))
    written = [i for i, version in versions.items() if torch_internals.version_of(leaves[i]) != version]
    write_back([Write(i, tracked=False) for i in written], given, [leaves[i] for i in written])
    return outcome


def _separate_arrays(tensors: dict[int, torch.Tensor]) -> list[int]:
    """The positions of the arrays whose memory is the caller's, and no other argument's."""
    sharing = {x for cluster in clusters(list(map(footprint, tensors.values()))) for x in cluster}
    numbered = enumerate(tensors.items())
    return [
        i for number, (i, x) in numbered if number not in sharing and is_array(x) and not is_copy_of_array(x)
    ]
