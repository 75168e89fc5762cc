"""A call of a program as one node of autograd's graph for each stage."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.backends import ResultStrides
from functrace.compiler.budget import has_budget
from functrace.ir import Program
from functrace.runtime.arrays import has_no_version
from functrace.runtime.autograd.backward_pass import BackwardPass
from functrace.runtime.autograd.call import Call
from functrace.runtime.autograd.plan import AutogradPlan
from functrace.runtime.executables import derived, executable_for
from functrace.runtime.operands import needs_grad_fn
from functrace.torch_internals import version_of

_LARGE_BYTES = 1 << 16


class History(NamedTuple):
    """The outputs whose place in autograd's graph does not follow from the program."""

    untracked: tuple[int, ...] = ()
    private: tuple[int, ...] = ()  # the user never gets them
    # For an output that other outputs depend on, outputs -> the tensor to stand for it.
    stand_ins: Mapping[int, Callable[[Sequence[torch.Tensor]], torch.Tensor]] = {}


_PLAIN = History()


class _Forward:
    """A call and its tensors, while its nodes are being made."""

    __slots__ = ("call", "spare", "tensors")

    def __init__(self, call: Call, operands: list[torch.Tensor]) -> None:
        self.call, self.tensors, self.spare = call, operands, call.keep_spare(operands)


@torch_internals.told_of_hooks
@torch_internals.with_direct_backward
class FunctraceFunction(torch.autograd.Function):
    """The node of one stage. The first runs the forward program for all."""

    @staticmethod
    def forward(ctx: Any, forward: _Forward, *_: torch.Tensor) -> Any:
        call, tensors = forward.call, forward.tensors
        plan, number = call.plan, len(call.nodes)
        if number == 0:
            results = executable_for(plan.forward, tensors, plan.backend, plan.strides)(*tensors)
            # Autograd allows no write to a view that a Function has made.
            results[: plan.output_count] = map(torch_internals.as_base, results[: plan.output_count])
            tensors += results
        ctx.call, ctx.number = call, number
        call.nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        stage = plan.stages[number]
        if not stage.slots:  # it only hands gradients to operands
            return (torch.empty(0, device=stage.token_device),)
        if positions := plan.saved[number]:
            saved = [tensors[i] for i in positions]
            if spare := forward.spare:
                saved += [spare[i] for i in plan.spare_of[number] if i in spare]
            ctx.save_for_backward(*saved)
        outputs = [tensors[i] for i in plan.returned[number]]
        if stage.token_device is not None:
            outputs.append(torch.empty(0, device=stage.token_device))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        return BackwardPass.through(ctx.call, _run_differentiably).visit(ctx, cotangents)

    @staticmethod
    def before_hook(ctx: Any, hooked: torch.Tensor | None) -> None:
        """A hook is about to be put on one of the node's results, or else on the node."""
        call = ctx.call
        results = call.plan.stages[ctx.number].results
        for index in results if hooked is None else results[hooked.output_nr :][:1]:
            if (tensor := call.result(index) if hooked is None else hooked) is not None:
                call.note_hook(index, tensor)
            else:
                call.hooked.add(index)


def follow(tensor: torch.Tensor) -> None:
    """`tensor` has been given the contents of a result, and is the one that the user will observe."""
    node: Any = tensor.grad_fn
    if isinstance(call := getattr(node, "call", None), Call):
        index = call.plan.stages[node.number].results[tensor.output_nr]
        call.results[index] = weakref.ref(tensor), version_of(tensor)


def _run_differentiably(program: Program, operands: list[torch.Tensor], backend: str) -> list[torch.Tensor]:
    if not needs_grad_fn(operands):
        return executable_for(program, operands, backend)(*operands)
    history = History(private=tuple(range(len(program.outputs))))
    return apply_with_grad_fn(program, operands, backend, True, None, history)


def _survey(program: Program) -> tuple[bool, list[int]]:
    """Whether it has a budget, and which of its operands are large."""
    return has_budget(program), [i for i, x in enumerate(program.inputs) if x.type.nbytes >= _LARGE_BYTES]


def apply_with_grad_fn(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str,
    is_derivative: bool,
    strides: ResultStrides,
    history: History | None = None,
) -> list[torch.Tensor]:
    untracked, private, stand_ins = history or _PLAIN
    active = tuple([x.requires_grad for x in operands])
    savable = [x.clone() if has_no_version(x) else x for x in operands]
    is_budgeted, large = derived(_survey, program)
    layout = tuple([x.stride() for x in savable]) if is_budgeted else None
    # Autograd forbids writes to these, and a copy of one would be dear.
    steady = tuple([i for i in large if active[i] and operands[i].is_leaf])
    plan = derived(
        AutogradPlan, program, active, steady, untracked, private, is_derivative, backend, strides, layout
    )
    if not plan.stages:
        with torch.no_grad():
            return executable_for(program, operands, plan.backend, strides)(*operands)
    call = Call(plan)
    forward, make_node = _Forward(call, savable), torch_internals.direct_apply(FunctraceFunction)
    outputs: list[torch.Tensor] = []
    tokens: list[torch.Tensor] = []
    stood_for = []
    for stage in plan.stages:
        inputs = []
        for position in stage.operands:
            inputs.append(operands[position])
        for index in stage.reads:
            inputs.append(outputs[index])
        for number in stage.after:
            inputs.append(tokens[number])
        made = make_node(forward, *inputs)
        outputs = outputs or forward.tensors[plan.operand_count :][: plan.output_count]
        tokens.append(made[-1])
        for number, index in enumerate(stage.results):
            outputs[index] = result = made[number]
            call.results[index] = weakref.ref(result), version_of(result)
        if stand_ins:
            for index in sorted(stand_ins.keys() & stage.results):
                outputs[index] = stand_ins[index](outputs)
                stood_for.append(index)
    for index in stood_for:
        call.note_hook(index, outputs[index])  # its node is torch's, which does not tell of hooks
    return outputs
