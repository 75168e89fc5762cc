"""DTensor, whose own code computes with the traced shards and issues the collectives.

The derivative is that of those local equations. A cotangent is placed as its value is, but that of a `Partial`
is the same on all ranks. In a dimension of the mesh where an operator's result is `Replicate`, each rank thus has
the whole cotangent, and its collectives transpose to no message. In any other, each rank has a part of the
cotangent of a `Replicate` operand, and those are summed.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
import torch.distributed as dist

from functrace import primitives as p
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Atom, Equation
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import INEXACT
from functrace.primitives.collectives import Ranks
from functrace.primitives.messages import Exchange
from functrace.torch_internals import distributed as private
from functrace.torch_internals.distributed import local_of, make_dtensor, spec_of
from functrace.torch_internals.wrappers import is_wrapper_class
from functrace.tracing.lowerings.registry import FOR_EACH
from functrace.tracing.monitoring import note_setting, unrecorded
from functrace.tracing.trace import Trace
from functrace.tracing.wrappers.protocol import Kind, Run, marked, without_derivative


class _State(threading.local):
    in_operator = False
    count = 0  # of the operators that have been traced


state = _State()
_CLASS_LOSSES = (torch.ops.aten.nll_loss_forward, torch.ops.aten.nll_loss2d_forward)
_MEAN, _SUM = 1, 2  # their reductions


def _is_dtensor(value: Any) -> bool:
    return private.is_dtensor_class(type(value))


def _is_linear(placement: Any) -> bool:
    """False for the pending maximum, product, norm or masked sum."""
    return not placement.is_partial() or (
        type(placement).__name__ == "Partial" and placement.reduce_op in ("sum", "avg")
    )


def _count(spec: Any, reduction: str) -> int:
    """Of the ranks over which that is pending."""
    return math.prod(spec.mesh.size(i) for i, x in enumerate(spec.placements) if x.is_partial(reduction))


def _replicated(spec: Any, where: Callable[[Any], bool]) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate  # it is loaded by now

    return tuple(Replicate() if where(x) else x for x in spec.placements)


def _reduced(spec: Any) -> tuple[Any, ...]:
    return _replicated(spec, lambda x: x.is_partial())


def _as_sums(spec: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial

    return tuple(Partial() if x.is_partial() else x for x in spec.placements)


def _ranks(mesh: Any, dims: Sequence[int]) -> tuple[Ranks, ...]:
    return tuple(Ranks.of(mesh.get_group(dim)) for dim in dims if mesh.size(dim) > 1)


def _varying(trace: Trace, local: torch.Tensor, over: tuple[Ranks, ...], weight: float = 1.0) -> torch.Tensor:
    return marked(trace, local, functools.partial(p.varying_p, over=over, weight=weight))


def _with_local(dtensor: Any, local: torch.Tensor) -> Any:
    return make_dtensor(local, spec_of(dtensor), local.requires_grad)


def _dims_of(mesh: Any, ranks: Ranks) -> set[int]:
    """Those that a collective spans. There are several if DTensor has used a flattened mesh."""
    members = set(dist.get_process_group_ranks(ranks.group or dist.group.WORLD))
    dims = (dim for dim in range(mesh.ndim) if mesh.size(dim) > 1)
    return {dim for dim in dims if members.issuperset(dist.get_process_group_ranks(mesh.get_group(dim)))}


class _Operator:
    """One call. What its equations transpose to depends on where its results are, so that is filled in after it."""

    def __init__(self, trace: Trace, mesh: Any) -> None:
        self._trace, self._mesh, self._start = trace, mesh, len(trace.builder.equations)
        self._shared: dict[Atom, set[int]] = {}  # the marked operands, each with the dimensions that share it

    def operand(self, tensor: Any) -> torch.Tensor:
        dims = set(range(self._mesh.ndim))  # as for a plain tensor
        if _is_dtensor(tensor):
            dims = {dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate()}
        if not dims or tensor.dtype not in INEXACT:
            return tensor
        local = _varying(self._trace, local_of(tensor) if _is_dtensor(tensor) else tensor, ())
        self._shared[self._trace.read(local)] = dims
        return _with_local(tensor, local) if _is_dtensor(tensor) else local

    def finish(self, result: Any, is_in_place: bool) -> Any:
        mesh, equations = self._mesh, self._trace.builder.equations[self._start :]
        results = [x for x in optree.tree_leaves(result) if _is_dtensor(x) and x.dtype in INEXACT]
        if not results:
            return result
        whole = {dim for dim in range(mesh.ndim) if all(x.placements[dim].is_replicate() for x in results)}
        spans = {e: _dims_of(mesh, e.params["ranks"]) for e in equations if e.primitive is p.collected_p}
        is_mixed = any(
            x.placements[i].is_replicate() for x in results for i in range(mesh.ndim) if i not in whole
        )
        if is_mixed or not all(
            self._is_last_step(e, spans, whole, equations) for e in spans if spans[e] & whole
        ):
            if is_in_place:
                raise UnsupportedError(
                    located(_IN_PLACE, advice="Use the form without the trailing underscore.")
                )
            whole, result = set(), optree.tree_map(self._shared_out, result)
        for equation in equations:
            if equation in spans and spans[equation] & whole:
                equation.params = {**equation.params, "replicated": True}
            elif equation.primitive is p.varying_p and (dims := self._shared.get(equation.outputs[0])):
                equation.params = {**equation.params, "over": _ranks(mesh, sorted(dims - whole))}
        return result

    def _is_last_step(
        self,
        equation: Equation,
        spans: dict[Equation, set[int]],
        whole: set[int],
        equations: Sequence[Equation],
    ) -> bool:
        """Whether a collective makes ranks agree, on a value to which nothing that they agreed on has contributed."""
        dims = spans[equation]
        agreed = [x for x, shared in self._shared.items() if shared & dims]
        agreed += (
            x for other in spans if other is not equation and spans[other] & dims for x in other.outputs
        )
        return (
            dims <= whole
            and equation.params["exchange"] is not Exchange.SCATTER
            and dependents(equations, agreed).isdisjoint(equation.operands)
        )

    def _shared_out(self, tensor: Any) -> Any:
        """The same value, whose cotangent is divided among the ranks that share it. That is always right."""
        if not _is_dtensor(tensor) or tensor.dtype not in INEXACT:
            return tensor

        def mean(x: Atom) -> Atom:
            for ranks in _ranks(
                self._mesh, [i for i, at in enumerate(tensor.placements) if at.is_replicate()]
            ):
                x = p.reroute(x, p.communicate([x], Exchange.SUM, ranks, replicated=True)[0] / ranks.size)
            return x

        return _with_local(tensor, marked(self._trace, local_of(tensor), mean))


_IN_PLACE = "functrace cannot differentiate this in-place operator on a DTensor."


def _has_ties(result: Any) -> bool:
    """A pending extremum shares its gradient among each rank's ties, where eager does among all."""
    found = (x for x in optree.tree_leaves(result) if _is_dtensor(x) and x.requires_grad)
    return any(at.is_partial("max") or at.is_partial("min") for x in found for at in x.placements)


def _share_of_elements(mean: Any, source: Any) -> float:
    """How many of those that were averaged this rank has, relative to an even shard."""
    weight, cut = 1.0, set()
    for dim, (at, before) in enumerate(zip(mean.placements, source.placements, strict=True)):
        if at.is_partial("avg") and before.is_shard():
            weight *= mean.device_mesh.size(dim)
            cut.add(before.dim)
    sizes = [(local_of(source).shape[dim], source.shape[dim]) for dim in cut]
    return weight * math.prod(own for own, _ in sizes) / max(1, math.prod(whole for _, whole in sizes))


class DTensors(Kind):
    """The outline is the DTensor's spec."""

    def parts(self, wrapper: Any) -> tuple[list[torch.Tensor], Any]:
        local = private.awaited(local_of(wrapper))
        if is_wrapper_class(type(local)):
            raise UnsupportedError(located(f"functrace cannot trace a DTensor of {type(local).__name__}."))
        return [local], spec_of(wrapper)

    def build(self, outline: Any, parts: Sequence[torch.Tensor], requires_grad: bool) -> torch.Tensor:
        return make_dtensor(parts[0], outline, requires_grad)

    def build_gradient(self, outline: Any, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        if (local := gradients[0]) is None:
            return None
        local, strides = local.contiguous(), contiguous_strides(tuple(outline.shape))
        is_partial = any(x.is_partial() for x in outline.placements)
        if not is_partial and not torch.is_grad_enabled() and outline.stride == strides:
            return make_dtensor(local, outline, False)
        if not all(map(_is_linear, outline.placements)):
            raise UnsupportedError(
                f"functrace cannot differentiate an argument that is {outline.placements}."
            )
        local = local / _count(outline, "sum") if is_partial else local
        from_local = private.dtensor_class().from_local
        return from_local(local, outline.mesh, _as_sums(outline), shape=outline.shape, stride=strides)

    def gradient_parts(self, outline: Any, gradient: Any) -> Sequence[torch.Tensor | None]:
        if gradient.placements != (placements := _reduced(outline)):
            gradient = gradient.redistribute(placements=placements)
        local = gradient.to_local(grad_placements=_as_sums(outline))
        local = local.wait() if private.is_pending_class(type(local)) else local
        return [local / count if (count := _count(outline, "avg")) > 1 else local]

    def as_result(self, wrapper: Any, is_differentiated: bool) -> torch.Tensor:
        def is_due(x: Any) -> bool:
            if is_differentiated:
                return x.is_partial()
            # A mask is kept beside the tensor, where only this call could find it.
            return not _is_linear(x) and (wrapper.requires_grad or hasattr(x, "mask_buffer"))

        placements = _replicated(spec_of(wrapper), is_due)
        return wrapper if placements == wrapper.placements else wrapper.redistribute(placements=placements)

    def is_like(self, wrapper: Any, other: Any) -> bool:
        return all(getattr(wrapper, x) == getattr(other, x) for x in ("device_mesh", "placements", "shape"))

    def check_differentiable(self, wrapper: Any) -> None:
        if any(x.is_partial() for x in wrapper.placements):
            message = "functrace cannot differentiate with respect to a DTensor that is Partial."
            raise DifferentiationError(located(message, advice="Redistribute it first."))

    def passes_floats_on(self, op: Any, wrapper: Any) -> bool:
        is_elementwise = torch.Tag.pointwise in op.tags or FOR_EACH in op.name()
        return is_elementwise and all(map(_is_linear, wrapper.placements))

    def with_eager_derivative(self, trace: Trace, op: Any, args: Sequence[Any], result: Any) -> Any:
        """A mean loss is the mean of the ranks' means, but its gradient weighs each rank by its share."""
        has_labels = op.overloadpacket in _CLASS_LOSSES
        mean = result[0] if has_labels else result
        if not (_is_dtensor(mean) and mean.requires_grad) or (ranks := _count(spec_of(mean), "avg")) == 1:
            return result
        if has_labels:
            total = op(*args[:3], _SUM, *args[4:])[0].redistribute(placements=_as_sums(spec_of(mean)))
            share = local_of(total) * (ranks / result[1].detach().full_tensor())
        elif (weight := _share_of_elements(mean, next(filter(_is_dtensor, args), mean))) != 1:
            share = local_of(mean) * weight
        else:
            return result
        mean = _with_local(mean, marked(trace, local_of(mean), lambda x: p.reroute(x, trace.read(share))))
        return (mean, result[1]) if has_labels else mean

    def call(self, trace: Trace, run: Run, operands: Sequence[Any], written: Sequence[Any]) -> Any:
        note_setting("loss_parallel or implicit_replication", private.dtensor_settings)
        state.count += 1
        with unrecorded():  # DTensor's caches and counters are no state of the function's
            return self._call(trace, run, operands, written)

    def _call(self, trace: Trace, run: Run, operands: Sequence[Any], written: Sequence[Any]) -> Any:
        if state.in_operator or not (torch.is_grad_enabled() or trace.has_tangents):
            return run(operands)
        mesh = next(x.device_mesh for x in (*written, *operands) if _is_dtensor(x))
        if mesh.get_coordinate() is None:  # this rank has no part in it
            return run(operands)
        operator, before = _Operator(trace, mesh), [x.placements for x in written if _is_dtensor(x)]
        state.in_operator = True
        try:
            result = run(list(map(operator.operand, operands)))
        finally:
            state.in_operator = False
        if before != [x.placements for x in written if _is_dtensor(x)] and any(
            x.requires_grad for x in written
        ):
            raise UnsupportedError(located(_IN_PLACE, advice="Use the form without the trailing underscore."))
        if written:
            operator.finish(list(written), is_in_place=True)
            return result
        result = operator.finish(result, is_in_place=False)
        if _has_ties(result) and len(operands) == 1 and any(x.is_shard() for x in operands[0].placements):
            gathered = operands[0].redistribute(placements=_replicated(spec_of(operands[0]), lambda _: True))
            return self.call(trace, run, [gathered], ())
        return result


DTENSORS = DTensors()


class _Context(torch.autograd.function.FunctionCtx):
    """For a `forward` whose `backward` is not needed."""


def _has_derivatives(local: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and local.dtype in INEXACT and not state.in_operator


def to_local(trace: Trace, function: Any, dtensor: Any, grad_placements: Any) -> torch.Tensor:
    local, spec = function.forward(_Context(), dtensor, grad_placements), spec_of(dtensor)
    if not _has_derivatives(local):
        return local
    usual = _reduced(spec)
    given = grad_placements or usual
    summed = [dim for dim, x in enumerate(given) if x != usual[dim]]
    if not all(map(_is_linear, (*spec.placements, *given))) or not all(
        given[dim].is_partial() and usual[dim].is_replicate() for dim in summed
    ):
        what = f"to_local of {spec.placements} with the gradient {tuple(given)}"
        return without_derivative(trace, local, what, "Redistribute it first.")
    ranks = _count(spec, "avg") * math.prod(spec.mesh.size(i) for i in summed if given[i].is_partial("avg"))
    return _varying(trace, local, _ranks(spec.mesh, summed), 1 / ranks) if summed or ranks > 1 else local


def from_local(trace: Trace, function: Any, local: torch.Tensor, *args: Any) -> torch.Tensor:
    context: Any = _Context()
    dtensor = function.forward(context, local, *args)
    local, spec = local_of(dtensor), spec_of(dtensor)
    if not _has_derivatives(local):
        return dtensor
    given = getattr(context, "grad_placements", None) or _reduced(spec)
    if given != _reduced(spec) or not all(map(_is_linear, spec.placements)):
        what = f"from_local to {spec.placements} with the gradient {given}"
        return _with_local(dtensor, without_derivative(trace, local, what, "Call it outside the function."))
    ranks = _count(spec, "avg")
    return _with_local(dtensor, _varying(trace, local, (), float(ranks))) if ranks > 1 else dtensor


def redistribute(trace: Trace, function: Any, dtensor: Any, *args: Any) -> torch.Tensor:
    def run(operands: Sequence[Any]) -> Any:
        result = function.forward(_Context(), operands[0], *args)
        local = local_of(result)
        return _with_local(result, local.view_as(local))  # a tensor of its own, even where nothing has moved

    return DTENSORS.call(trace, run, [dtensor], ())


# What stands for the autograd.Function behind each of these methods.
METHODS: dict[str, Callable[..., torch.Tensor]] = {
    "to_local": to_local,
    "from_local": from_local,
    "redistribute": redistribute,
}
