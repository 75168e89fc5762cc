"""OpInfo's entries and their samples, as functions of a flat list of leaves."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optree
import torch

# Their results hold whatever was in memory, so only types are compared.
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
}


@functools.cache
def entries() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as database

    # This wrapper seeds the generator and puts it back, which functrace refuses. We seed from outside.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return dict(sorted((".".join(filter(None, (x.name, x.variant_test_name))), x) for x in database.op_db))


class Sample(NamedTuple):
    label: str
    leaves: list[Any]
    differentiable: list[int]  # positions among the leaves
    tree: optree.PyTreeSpec  # of (input, args, kwargs)
    for_gradients: Callable[[Any], Any]  # drops what is arbitrary in a result, such as an eigenvector's sign

    def call(self, operator: Callable[..., Any], leaves: list[Any], **more: Any) -> Any:
        first, args, kwargs = self.tree.unflatten(leaves)
        return operator(first, *args, **kwargs, **more)

    def replaced(self, positions: list[int], values: list[Any], leaves: list[Any]) -> list[Any]:
        given = dict(zip(positions, values, strict=True))
        return [given.get(position, leaf) for position, leaf in enumerate(leaves)]


def fresh(leaves: Any) -> Any:
    """A copy with the same strides and offsets."""
    memo: dict[int, Any] = {}
    return optree.tree_map(lambda x: copy.deepcopy(x, memo) if torch.is_tensor(x) else x, leaves)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if torch.is_tensor(leaf)]


def sample_of(raw: Any, label: str) -> Sample:
    leaves, tree = optree.tree_flatten((raw.input, raw.args, raw.kwargs))
    differentiable = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
    leaves = [x.detach() if torch.is_tensor(x) else x for x in leaves]
    return Sample(label, leaves, differentiable, tree, raw.output_process_fn_grad)


def _rearranged(sample: Sample) -> Sample:
    """With each tensor's dimensions in the reverse order in memory, and gaps in a vector."""

    def rearrange(x: Any) -> Any:
        if not torch.is_tensor(x) or x.layout != torch.strided:
            return x
        order = tuple(reversed(range(x.ndim)))
        return x.repeat_interleave(2)[::2] if x.ndim == 1 else x.permute(order).contiguous().permute(order)

    return sample._replace(label=f"{sample.label} rearranged", leaves=list(map(rearrange, sample.leaves)))


def samples_of(
    entry: Any, dtype: torch.dtype, count: int, seed: int, redraw: int = 0, device: str = "cpu"
) -> list[Sample]:
    """`count` samples chosen by `seed`, then the first in another layout. `redraw` changes their values."""
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(2 * seed + redraw)
    requires_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
    raws = list(enumerate(entry.sample_inputs_func(entry, device, dtype, requires_grad)))
    random.Random(f"{seed} {dtype}").shuffle(raws)
    # Half of some entries' samples are empty or 0-dim. One with some substance goes first.
    sizes = [max((x.numel() for x in tensors_in((raw.input, raw.args))), default=0) for _, raw in raws]
    if raws:
        raws.insert(0, raws.pop(next((i for i, size in enumerate(sizes) if size > 1), 0)))
    name = str(dtype).removeprefix("torch.")
    samples = [sample_of(raw, f"{name} sample {number}") for number, raw in raws[:count]]
    return samples + [_rearranged(sample) for sample in samples[:1]]
