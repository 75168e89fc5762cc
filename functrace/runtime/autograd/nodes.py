"""A call of a program as one node of autograd's graph for each stage."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.backends import Executable, ResultStrides, strides_of
from functrace.compiler.budget import has_budget
from functrace.ir import Program
from functrace.ir.sizes import bound, value_of
from functrace.ir.strides import looks_channels_last
from functrace.runtime.arrays import has_no_version
from functrace.runtime.autograd.backward_pass import BackwardPass, through_only_node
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


class _Forward:
    """A call and its tensors, while its nodes are being made."""

    __slots__ = ("call", "executable", "spare", "tensors")

    def __init__(self, call: Call, executable: Executable, operands: list[torch.Tensor]) -> None:
        self.call, self.executable, self.tensors = call, executable, operands
        self.spare = call.keep_spare(operands) if call.plan.spare else None


@torch_internals.told_of_hooks
@torch_internals.with_direct_backward
class FunctraceFunction(torch.autograd.Function):
    """The node of one stage. The first runs the forward program for all."""

    @staticmethod
    def forward(ctx: Any, forward: _Forward, *_: torch.Tensor) -> Any:
        call, tensors = forward.call, forward.tensors
        plan, number = call.plan, len(call.nodes)
        if number == 0:
            results = forward.executable(*tensors)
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
            saved = [*map(tensors.__getitem__, positions)]
            if spare := forward.spare:
                saved += [spare[i] for i in plan.spare_of[number] if i in spare]
            ctx.save_for_backward(*saved)
        outputs = [*map(tensors.__getitem__, plan.returned[number])]
        if stage.token_device is not None:
            outputs.append(torch.empty(0, device=stage.token_device))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        if cotangents[0] is not None and not torch.is_grad_enabled() and ctx.call.plan.only_pullback:
            return through_only_node(ctx, cotangents[0])
        with bound(ctx.call.binding):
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
    return has_budget(program), [
        i for i, x in enumerate(program.inputs) if value_of(x.type.nbytes) >= _LARGE_BYTES
    ]


def _has_channels_last_gradient(x: torch.Tensor) -> bool:
    return x.requires_grad and not x.is_contiguous() and looks_channels_last(x.shape, x.stride())


class PreparedCall:
    """A call with a `grad_fn`, for all operands that have the strides and the `requires_grad` of these."""

    def __init__(
        self,
        program: Program,
        operands: Sequence[torch.Tensor],
        savable: Sequence[torch.Tensor],
        backend: str,
        is_derivative: bool,
        strides: ResultStrides,
        history: History,
    ) -> None:
        untracked, private, self._stand_ins = history
        active = tuple([x.requires_grad for x in operands])
        is_budgeted, large = derived(_survey, program)
        layout = strides_of(savable, program) if is_budgeted else None
        self._large = [i for i in large if active[i]]
        self._steady = steady = self._large_leaves(operands)
        images = (
            ()
            if is_budgeted
            else tuple([i for i, x in enumerate(operands) if _has_channels_last_gradient(x)])
        )
        settings = active, steady, untracked, private, is_derivative, backend, strides, layout, images
        self.plan = plan = derived(AutogradPlan, program, *settings)
        if plan.stages:
            self._executable = executable_for(plan.forward, savable, plan.backend, plan.strides)
        else:
            self._executable = executable_for(program, operands, plan.backend, strides)

    def _large_leaves(self, operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
        """Autograd forbids writes to these, and a copy of one would be dear."""
        return tuple([i for i in self._large if operands[i].is_leaf])

    def suits(self, operands: Sequence[torch.Tensor]) -> bool:
        return not self._large or self._large_leaves(operands) == self._steady

    def run(self, operands: Sequence[torch.Tensor], savable: list[torch.Tensor]) -> list[torch.Tensor]:
        """`savable` has a copy of each operand that has no version. The list is taken over."""
        if not self.plan.stages:
            with torch.no_grad():
                return self._executable(*operands)
        return _make_nodes(_Forward(Call(self.plan), self._executable, savable), operands, self._stand_ins)


def apply_with_grad_fn(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str,
    is_derivative: bool,
    strides: ResultStrides,
    history: History | None = None,
) -> list[torch.Tensor]:
    savable = [x.clone() if has_no_version(x) else x for x in operands]
    prepared = PreparedCall(program, operands, savable, backend, is_derivative, strides, history or History())
    return prepared.run(operands, savable)


def _make_nodes(
    forward: _Forward, operands: Sequence[torch.Tensor], stand_ins: Mapping[int, Callable[..., torch.Tensor]]
) -> list[torch.Tensor]:
    call, make_node = forward.call, torch_internals.direct_apply(FunctraceFunction)
    plan = call.plan
    if len(plan.stages) == plan.output_count == 1 and not stand_ins:  # the loop below, for the commonest call
        (result,) = make_node(forward, *map(operands.__getitem__, plan.stages[0].operands))
        call.results[0] = weakref.ref(result), version_of(result)
        return [result]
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
