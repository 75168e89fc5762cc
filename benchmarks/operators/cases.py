"""The calls to time: the largest samples of each entry in torch's suite, and layouts that the suite lacks."""

import random
import re
from collections.abc import Callable
from typing import NamedTuple

import optree
import torch

import functrace as ft
from benchmarks.operators.scaling import UNSCALABLE, Skip, scaled
from conformance.samples import UNINITIALISED, Sample, entries, sample_of, tensors_in


class Case(NamedTuple):
    """`jit(ours)` and `eager` take the same `tensors`."""

    aspect: str
    ours: Callable
    eager: Callable
    tensors: list


def _rows(dtype, *shape):
    return torch.randn(shape).to(dtype)


def _into_rows(method, *more):
    """As in message passing: one index for each row, expanded over the features."""
    return (
        lambda x, index, source: method(x, 0, index[:, None].expand_as(source), source, *more),
        lambda dtype: [_rows(dtype, 2048, 64), torch.randint(2048, (16384,)), _rows(dtype, 16384, 64)],
    )


# Each is a function, and what makes its operands.
LAYOUTS = {
    "scatter_add.expanded": _into_rows(torch.scatter_add),
    "scatter_reduce.amax.expanded": _into_rows(torch.scatter_reduce, "amax"),
    "gather.expanded": (
        lambda x, index: x.gather(0, index[:, None].expand(-1, 64)),
        lambda dtype: [_rows(dtype, 2048, 64), torch.randint(2048, (16384,))],
    ),
    "contiguous.transposed": (lambda x: x.T.contiguous(), lambda dtype: [_rows(dtype, 2048, 2048)]),
    "contiguous.channels_last": (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda dtype: [_rows(dtype, 16, 64, 32, 32)],
    ),
    "add.transposed": (lambda x, y: x + y.T, lambda dtype: [_rows(dtype, 1024, 1024) for _ in range(2)]),
}


def names():
    return sorted([*entries(), *LAYOUTS])


def described(sample):
    texts = (str(list(x.shape) if torch.is_tensor(x) else x) for x in sample.leaves)
    first, args, kwargs = sample.tree.unflatten(texts)
    words = [first, *args, *(f"{key}={value}" for key, value in kwargs.items())]
    return ", ".join(map(str, words)).replace("'", "")


def operator_and_samples(name, dtype, count):
    """Up to `count` samples, each about a million elements. Raises `Skip` if there is none."""
    torch.manual_seed(0)
    if name in LAYOUTS:
        operator, make = LAYOUTS[name]
        first, *rest = make(dtype)
        leaves, tree = optree.tree_flatten((first, rest, {}))
        floats = [i for i, x in enumerate(leaves) if x.is_floating_point()]
        return operator, [Sample(name, leaves, floats, tree, lambda result: result)]
    if re.match("_[^_]", name):  # these trust their arguments, and crash on scaled ones
        raise Skip("is private to torch")
    if name in UNINITIALISED:
        raise Skip("only allocates")
    entry = entries()[name]
    supported = entry.supported_dtypes("cpu")
    dtype = next((x for x in (dtype, torch.int64, torch.complex64) if x in supported), None)
    if dtype is None:
        raise Skip("has no sample of the dtype")
    requires_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    small = [sample_of(raw, name) for raw in entry.sample_inputs_func(entry, "cpu", dtype, requires_grad)]
    small = list({described(sample): sample for sample in small}.values())
    random.Random(0).shuffle(small)
    small.sort(key=lambda sample: -sum(x.numel() for x in tensors_in(sample.leaves)))
    samples, reason = [], Skip(UNSCALABLE)
    for sample in small[: count + 2]:
        try:
            samples += [scaled(entry.op, sample)] if len(samples) < count else []
        except Skip as skip:
            reason = skip
    if not samples:
        raise reason
    return entry.op, samples


def shares_memory(x, others):
    return any(x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr() for other in others)


def cases_of(operator, sample):
    """The value, and then the value with its gradient, which eager leaves in `.grad`."""
    positions = [i for i, x in enumerate(sample.leaves) if torch.is_tensor(x)]
    tensors = [sample.leaves[i] for i in positions]
    others = sample.replaced(positions, [None] * len(positions), sample.leaves)
    wanted = [positions.index(i) for i in sample.differentiable]

    def value(*tensors):
        return sample.call(operator, sample.replaced(positions, tensors, others))

    def inexact(xs, tensors):
        result = sample.for_gradients(value(*sample.replaced(wanted, xs, tensors)))
        return [y for y in tensors_in(result) if y.is_floating_point() or y.is_complex()]

    def ours(*operands):
        given, cotangents = operands[: len(positions)], list(operands[len(positions) :])
        ys, pullback = ft.vjp(lambda xs: inexact(xs, given), [given[i] for i in wanted])
        return ys, pullback(cotangents)[0]

    def eager(*operands):
        given, cotangents = operands[: len(positions)], operands[len(positions) :]
        xs = [given[i].detach().requires_grad_() for i in wanted]
        ys = inexact(xs, given)
        pairs = [pair for pair in zip(ys, cotangents, strict=True) if pair[0].requires_grad]
        torch.autograd.backward(*zip(*pairs, strict=True))
        results = [y.detach() for y in ys], [torch.zeros_like(x) if x.grad is None else x.grad for x in xs]
        # The results of `vjp` have memory of their own, where eager may return a view of an operand.
        return optree.tree_map(lambda x: x.clone() if shares_memory(x, operands) else x, results)

    yield Case("value", value, value, tensors)
    if wanted and sample.label != "as_strided_scatter":  # eager's gradient of that is wrong
        cotangents = [torch.rand_like(y).sub_(0.5) for y in inexact([tensors[i] for i in wanted], tensors)]
        yield Case("gradient", ours, eager, tensors + cotangents)
