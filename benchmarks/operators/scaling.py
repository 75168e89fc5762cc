"""Growing a sample of torch's operator suite until its largest operand or result has about a million elements."""

import math
import time
from typing import NamedTuple

import torch

from conformance.samples import tensors_in

ELEMENTS = 1 << 20
MAX_SECONDS = 0.1  # for a call in eager
# The most that one step of the search multiplies the elements by, so that no call takes far too long.
_STEP = 16

UNSCALABLE, TOO_SLOW = "cannot be scaled", "takes eager too long"


class Skip(Exception):
    pass


class Rule(NamedTuple):
    """What is multiplied by the factor. Sizes and numbers below 2 never are."""

    all_sizes: bool  # or else only each leading size that equals the first tensor's
    ints_from_depth: float = math.inf  # 2 is an argument, and 3 is an item of one, as in a shape
    indices: bool = True  # the range of an int64 tensor
    redraws: bool = True  # or else the values are repeated, which keeps a matrix positive definite


# The first that eager accepts is used.
RULES = (
    Rule(all_sizes=True),
    Rule(all_sizes=True, ints_from_depth=3),
    Rule(all_sizes=True, ints_from_depth=2),
    Rule(all_sizes=False, indices=False),
    Rule(all_sizes=False, indices=False, redraws=False),
)


def _drawn(x, shape, factor):
    """Uniform over the range of `x`'s values, which keeps them in the operator's domain."""
    if x.dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if x.is_complex():
        return torch.complex(_drawn(x.real, shape, factor), _drawn(x.imag, shape, factor))
    finite = x[x.isfinite()]
    low, high = finite.min().item(), finite.max().item()
    if x.is_floating_point():
        return torch.empty(shape, dtype=x.dtype).uniform_(low, high)
    return torch.randint(low, (high + 1) * factor if high > 0 else 1, shape, dtype=x.dtype)


def _scaled(sample, rule, factor):
    leading = next((x.shape[0] for x in tensors_in(sample.leaves) if x.ndim), None)

    def scale(x, depth):
        if isinstance(x, torch.Size):
            return torch.Size(scale(size, depth + 1) for size in x)
        if type(x) is int and x > 1 and depth >= rule.ints_from_depth:
            return x * factor
        if not torch.is_tensor(x) or x.numel() < 2:
            return x
        grows = [
            size > 1 if rule.all_sizes else (dim, size) == (0, leading) for dim, size in enumerate(x.shape)
        ]
        if not any(grows):
            return x
        repeats = [factor if flag else 1 for flag in grows]
        if not rule.redraws:
            return x.repeat(repeats)
        shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
        return _drawn(x, shape, factor if rule.indices and x.dtype == torch.int64 else 1)

    # The input is no deeper in the tree than the other arguments' container.
    depths = (len(path) + (path[0] == 0) for path in sample.tree.paths())
    return sample._replace(leaves=list(map(scale, sample.leaves, depths)))


def _measured(operator, sample):
    """The elements of the largest operand or result, and the seconds for a call."""
    start = time.thread_time()
    result = sample.call(operator, sample.leaves)
    seconds = time.thread_time() - start
    return max((x.numel() for x in tensors_in((sample.leaves, result))), default=0), seconds


def _grown(operator, sample, rule):
    factor, larger, (elements, _) = 1, 2, _measured(operator, sample)
    while True:
        scaled = _scaled(sample, rule, larger)
        reached, seconds = _measured(operator, scaled)
        if not reached > elements > 0:
            raise Skip(UNSCALABLE)
        growth = min(_STEP, max(1, ELEMENTS / reached))
        if seconds * growth > MAX_SECONDS:
            raise Skip(TOO_SLOW)
        if reached > 0.9 * ELEMENTS:
            return scaled
        power = max(1, math.log(reached / elements, larger / factor))
        factor, larger, elements = larger, math.ceil(larger * growth ** (1 / power)), reached


def scaled(operator, sample):
    """`sample`, grown by the first rule that works. Raises `Skip` with the reason if none does."""
    reasons = set()
    for rule in RULES:
        try:
            return _grown(operator, sample, rule)
        except Skip as skip:
            reasons.add(str(skip))
        except Exception:
            continue
    raise Skip(TOO_SLOW if TOO_SLOW in reasons else UNSCALABLE)
