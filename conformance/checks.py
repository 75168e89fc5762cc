"""What is checked of a sample: a function that uses functrace, and its eager counterpart."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import optree
import torch
from torch.autograd import forward_ad

import functrace as ft
from conformance.samples import UNINITIALISED, Sample, fresh, tensors_in

Function = Callable[..., Any]
_OF_HERMITIAN_MATRICES = ("linalg.cholesky", "linalg.cholesky_ex", "linalg.eigh")


class Check(NamedTuple):
    """`ours(*arguments)`, jitted, must equal `eager(*arguments)`. Where that raises there is no check."""

    aspect: str
    label: str
    ours: Function
    eager: Function
    arguments: tuple[Any, ...]
    by_type: bool = False


def _strided_write(x: torch.Tensor, source: torch.Tensor, *window: Any, **offset: Any) -> torch.Tensor:
    result = x.clone()
    result.as_strided(*window, **offset).copy_(source)
    return result


# torch's own tests expect these gradients to fail against finite differences, so the definition is the oracle.
DEFINITIONS = {"as_strided_scatter": _strided_write}


def is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def directions(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(len(tensors))
    return [torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x.device) for x in tensors]


def _cloned(leaves: list[Any]) -> list[Any]:
    """For a function that runs more than once, and may write to running statistics."""
    return [x.clone() if torch.is_tensor(x) else x for x in leaves]


def _strides(result: Any) -> list[list[int]]:
    """Those that address anything."""
    tensors = [x for x in tensors_in(result) if x.numel()]
    return [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]


def value_checks(entry: Any, sample: Sample) -> Iterator[Check]:
    call = lambda leaves: sample.call(entry.op, leaves)
    yield Check("values", sample.label, call, call, (sample.leaves,), entry.name in UNINITIALISED)


def form_checks(entry: Any, sample: Sample) -> Iterator[Check]:
    """The strides of results, which decide what is a view of them, and the in-place and `out=` forms."""
    by_type = entry.name in UNINITIALISED
    strides = lambda leaves: _strides(sample.call(entry.op, leaves))
    yield Check("strides", sample.label, strides, strides, (sample.leaves,))
    if entry.inplace_variant and torch.is_tensor(sample.leaves[0]):
        write = lambda leaves: sample.call(entry.inplace_variant, [leaves[0].clone(), *leaves[1:]])
        yield Check("writes", f"{sample.label} in place", write, write, (sample.leaves,), by_type)
    if entry.supports_out:
        result = sample.call(entry.op, fresh(sample.leaves))
        outs = [torch.zeros(x.shape, dtype=x.dtype) for x in tensors_in(result)]
        into = lambda leaves, out: sample.call(entry.op, leaves, out=out)
        out = outs[0] if torch.is_tensor(result) else outs
        yield Check("writes", f"{sample.label} with out=", into, into, (sample.leaves, out), by_type)


def _grad(outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> list[torch.Tensor]:
    pairs = [(y, ct) for y, ct in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    ys, cts = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(ys, inputs, cts, create_graph=True, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


def _tracked(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.requires_grad_() for x in tensors]


def derivative_checks(entry: Any, sample: Sample, higher: bool) -> Iterator[Check]:
    positions = sample.differentiable
    if not positions or entry.name in UNINITIALISED:
        return

    def f(xs: list[Any], leaves: list[Any], op: Function = entry.op) -> list[torch.Tensor]:
        result = sample.call(op, sample.replaced(positions, xs, _cloned(leaves)))
        return list(filter(is_inexact, tensors_in(sample.for_gradients(result))))

    def vjp(xs: list[Any], leaves: list[Any], cts: list[Any]) -> Any:
        return ft.vjp(lambda xs: f(xs, leaves), xs)[1](cts)[0]

    def eager_vjp(xs: list[Any], leaves: list[Any], cts: list[Any]) -> Any:
        return _grad(f(_tracked(xs), leaves, DEFINITIONS.get(entry.name, entry.op)), xs, cts)

    def jvp(xs: list[Any], leaves: list[Any], _: Any, tangents: list[Any]) -> Any:
        return ft.jvp(lambda xs: f(xs, leaves), (xs,), (tangents,))[1]

    def eager_jvp(xs: list[Any], leaves: list[Any], cts: list[Any], tangents: list[Any]) -> Any:
        """Reverse mode is the oracle, so its transpose is. Forward mode serves where torch has no other."""
        state = torch.get_rng_state()
        try:
            if entry.name in _OF_HERMITIAN_MATRICES:
                raise RuntimeError("eager makes their gradients Hermitian, and takes tangents as they are")
            gradients = eager_vjp(fresh(xs), leaves, _tracked(cts))
            if any(gradient.any() and not gradient.requires_grad for gradient in gradients):
                raise RuntimeError("the backward pass hides from autograd")
            return _grad(gradients, cts, tangents)
        except RuntimeError:
            torch.set_rng_state(state)
            with forward_ad.dual_level():
                duals = f(list(map(forward_ad.make_dual, xs, tangents)), leaves)
                pairs = list(map(forward_ad.unpack_dual, duals))
                if all(dy is None for _, dy in pairs):
                    raise  # as for a custom operator, which torch's forward mode silently skips
                return [torch.zeros_like(y) if dy is None else dy for y, dy in pairs]

    def second(xs: list[Any], leaves: list[Any], cts: list[Any], tangents: list[Any]) -> Any:
        return ft.vjp(lambda xs: vjp(xs, leaves, cts), xs)[1](tangents)[0]

    def eager_second(xs: list[Any], leaves: list[Any], cts: list[Any], tangents: list[Any]) -> Any:
        return _grad(eager_vjp(xs, leaves, cts), xs, tangents)

    xs = [sample.leaves[position] for position in positions]
    others = sample.replaced(positions, [None] * len(xs), sample.leaves)
    outputs = f(_tracked(fresh(xs)), fresh(others))
    if any(y.requires_grad for y in outputs):
        arguments = (xs, others, directions(outputs))
        yield Check("vjp", sample.label, vjp, eager_vjp, arguments)
        if higher:
            yield Check("jvp", sample.label, jvp, eager_jvp, (*arguments, directions(xs)))
            yield Check("second order", sample.label, second, eager_second, (*arguments, directions(xs)))


def vmap_checks(entry: Any, sample: Sample, redrawn: Sample) -> Iterator[Check]:
    """A batch of two: the differentiable operands, or else the first tensor, with other values as well."""
    positions = sample.differentiable or [i for i, x in enumerate(sample.leaves) if torch.is_tensor(x)][:1]
    if not positions:
        return

    def f(xs: list[Any], leaves: list[Any]) -> list[torch.Tensor]:
        return tensors_in(sample.call(entry.op, sample.replaced(positions, xs, _cloned(leaves))))

    def ours(stacks: list[Any], leaves: list[Any]) -> Any:
        return ft.vmap(lambda xs: f(xs, leaves), randomness="different")(stacks)

    def loop(stacks: list[Any], leaves: list[Any]) -> Any:
        rows = [f([stack[example].clone() for stack in stacks], leaves) for example in range(2)]
        return optree.tree_map(lambda *ys: torch.stack(ys), *rows)

    others = sample.replaced(positions, [None] * len(positions), sample.leaves)
    state = torch.get_rng_state()
    try:
        stacks = [torch.stack([sample.leaves[i], redrawn.leaves[i]]) for i in positions]
        results = loop(stacks, others)
    except Exception:  # the other values do not go with this sample's
        stacks = [torch.stack([sample.leaves[i]] * 2) for i in positions]
        results = loop(stacks, others)
    by_type = entry.name in UNINITIALISED or not torch.equal(state, torch.get_rng_state())
    if results:
        yield Check("vmap", sample.label, ours, loop, (stacks, others), by_type)
