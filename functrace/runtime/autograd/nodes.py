"""A call of a program as one node of autograd's graph for each stage.

A node that is reached only notes its cotangents, and gives None to the stages before it. The stages noted so
far run as one program as soon as someone needs a gradient: autograd for an operand, or whoever observes a
result by a hook, by `retain_grad`, or as an input of `autograd.grad`. So each equation runs once, and when
no result is observed, all of them run together.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.backends import ResultStrides
from functrace.compiler.budget import has_budget
from functrace.ir import Program
from functrace.ir.random_state import RandomState
from functrace.runtime.arrays import has_no_version
from functrace.runtime.autograd.plan import AutogradPlan
from functrace.runtime.autograd.spare import Watch, overwritten
from functrace.runtime.executables import derived, executable_for
from functrace.runtime.operands import needs_grad_fn, resolved
from functrace.tracing.trace import is_scalar_operand

_LARGE_BYTES = 1 << 16


class History(NamedTuple):
    """The outputs whose place in autograd's graph does not follow from the program."""

    untracked: tuple[int, ...] = ()
    private: tuple[int, ...] = ()  # the user never gets them
    # For an output that other outputs depend on, outputs -> the tensor to stand for it.
    stand_ins: Mapping[int, Callable[[Sequence[torch.Tensor]], torch.Tensor]] = {}


_PLAIN = History()


class _Call:
    """What the nodes of one call share. It must hold nothing that leads back to them."""

    def __init__(self, plan: AutogradPlan, operand_count: int) -> None:
        self.plan, self.operand_count = plan, operand_count
        self.random_state = RandomState(plan.generators)
        self.held: dict[int, tuple[torch.Tensor, int]] = {}  # spare operands, with their versions
        self.watches: dict[int, Watch] = {}  # for the spare operands that the nodes save instead
        self.results: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # with their versions
        self.nodes: list[weakref.ref[Any]] = []
        self.observed: set[int] = set()
        self.passes: dict[int, weakref.ref[_Pass]] = {}

    def keep_spare(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns what the nodes must save, in a form that autograd does not check for writes."""
        to_save = []
        for position in self.plan.spare:
            x = operands[position]
            if x.is_leaf if x.requires_grad else type(x) is torch.nn.Parameter or is_scalar_operand(x):
                self.held[position] = x, torch_internals.version_of(x)  # it lives on anyway
            else:
                self.watches[position] = Watch(x)
                to_save.append(torch_internals.unchecked_alias(x))
        return to_save

    def current_pass(self) -> _Pass:
        if len(self.plan.stages) == 1:
            return _Pass(self)
        task = torch_internals.backward_pass_id()
        known = self.passes.get(task)
        current = known() if known else None
        if current is None:
            current, passes = _Pass(self), self.passes
            passes[task] = weakref.ref(current, lambda _: passes.pop(task))
            torch_internals.keep_for_backward_pass(current)
        return current

    def result(self, index: int) -> torch.Tensor | None:
        """An output as the call gave it, unless it has been dropped or written."""
        reference, version = self.results[index]
        tensor = reference()
        if tensor is None or tensor.grad_fn is not self.node_of(index):
            return None
        return tensor if torch_internals.version_of(tensor) == version else None

    def node_of(self, index: int) -> Any:
        return self.nodes[self.plan.partition.owners[index]]()

    def is_observed(self, index: int) -> bool:
        if index in self.observed:
            return True
        tensor = self.results[index][0]()
        return tensor is not None and tensor.retains_grad

    def observe(self, number: int) -> None:
        """A hook has been put on a stage's node, or on one of its results."""
        results = self.plan.stages[number].results
        self.observed.update(results)
        # A second derivative must pass the hook too, even once the caller has dropped the tensor.
        for stage, reference in zip(self.plan.stages, self.nodes, strict=True):
            node: Any = reference()
            for index in stage.reads.keys() & results if node is not None else ():
                if (tensor := self.result(index)) is not None:
                    with torch.enable_grad():
                        node.hooked[index] = torch_internals.unchecked_alias(tensor), Watch(tensor)


class _Pass:
    """One backward pass through one call."""

    def __init__(self, call: _Call) -> None:
        self.call = call
        self.lock = threading.Lock()  # autograd has a thread for each device
        self.waiting: list[int] = []  # the stages that have been reached, and have yet to run
        self.cotangents: dict[int, torch.Tensor] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.spare: dict[int, torch.Tensor] = {}
        self.hooked: dict[int, tuple[torch.Tensor, Watch]] = {}
        self.is_requested: Callable[[Any], bool] | None = None

    def add(self, slot: int, cotangent: torch.Tensor) -> None:
        earlier = self.cotangents.get(slot)
        self.cotangents[slot] = cotangent if earlier is None else earlier + cotangent

    def arrive(self, node: Any, cotangents: Sequence[torch.Tensor | None]) -> None:
        call, number = self.call, node.number
        positions = call.plan.saved[number]
        # As in eager, a node that has saved nothing can be passed again after the graph is freed.
        saved = node.saved_tensors if positions else ()
        self.waiting.append(number)
        self.tensors.update(zip(positions, saved, strict=False))
        if torch.is_grad_enabled():
            self.spare.update(zip(call.watches, saved[len(positions) :], strict=False))
            self.hooked.update(node.hooked)
        for slot, cotangent in zip(call.plan.stages[number].results, cotangents, strict=False):
            if cotangent is not None:
                self.add(slot, cotangent)

    def is_wanted(self, index: int) -> bool:
        """Whether anyone would see the gradient of a result."""
        call = self.call
        if call.is_observed(index):
            return True
        self.is_requested = self.is_requested or torch_internals.requested_nodes()
        return self.is_requested(call.node_of(index))

    def run_waiting(self) -> None:
        call, plan, cotangents = self.call, self.call.plan, self.cotangents
        stages, self.waiting = tuple(sorted(self.waiting)), []
        given = {
            slot: cotangents.pop(slot)
            for number in stages
            for slot in plan.stages[number].slots
            if slot in cotangents
        }
        tensors, self.tensors = self.tensors, {}
        if not given:
            return
        slots = tuple(sorted(given))
        if plan.has_residuals and not torch.is_grad_enabled():
            pullback = plan.pullback(stages, slots, None)
            values = [tensors[i] for i in pullback.values]
            operands = resolved(values + [given[i] for i in pullback.given], start=len(values))
            results = executable_for(pullback.program, operands, plan.backend)(*operands)
        else:
            known = self._known_results() if torch.is_grad_enabled() else {}
            tensors.update({call.operand_count + index: result for index, result in known.items()})
            pullback = plan.pullback(stages, slots, tuple(known))
            values = [tensors[i] if i in tensors else self._spare(i) for i in pullback.values]
            operands = resolved(values + [given[i] for i in pullback.given])
            with call.random_state.replayed():
                if needs_grad_fn(operands):
                    history = History(private=tuple(range(len(pullback.found))))
                    results = apply_with_grad_fn(
                        pullback.program, operands, plan.backend, True, None, history
                    )
                else:
                    results = executable_for(pullback.program, operands, plan.backend)(*operands)
        for slot, result in zip(pullback.found, results, strict=True):
            self.add(slot, result)

    def _known_results(self) -> dict[int, torch.Tensor]:
        known = {index: x for index, (x, watch) in self.hooked.items() if watch.is_unchanged()}
        known.update({i: x for i in self.call.results if (x := self.call.result(i)) is not None})
        return dict(sorted(known.items()))

    def _spare(self, position: int) -> torch.Tensor:
        if position in self.spare:
            tensor, is_intact = self.spare[position], self.call.watches[position].is_unchanged()
        else:
            tensor, version = self.call.held[position]
            is_intact = torch_internals.version_of(tensor) == version
        if not is_intact:
            raise overwritten(tensor)
        return tensor


class _Forward:
    """The tensors of a call, while its nodes are being made."""

    __slots__ = ("spare", "tensors")

    def __init__(self, operands: list[torch.Tensor], spare: list[torch.Tensor]) -> None:
        self.tensors, self.spare = operands, spare


@torch_internals.told_of_hooks
class FunctraceFunction(torch.autograd.Function):
    """The node of one stage. The first runs the forward program for all."""

    @staticmethod
    def forward(ctx: Any, call: _Call, number: int, forward: _Forward, *_: torch.Tensor) -> Any:
        plan, tensors = call.plan, forward.tensors
        if number == 0:
            results = executable_for(plan.forward, tensors, plan.backend, plan.strides)(*tensors)
            # Autograd allows no write to a view that a Function has made.
            results[: plan.output_count] = map(torch_internals.as_base, results[: plan.output_count])
            tensors += results
        stage = plan.stages[number]
        ctx.call, ctx.number, ctx.hooked = call, number, {}
        call.nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        if plan.saved[number]:
            ctx.save_for_backward(*map(tensors.__getitem__, plan.saved[number]), *forward.spare)
        outputs = [tensors[call.operand_count + index] for index in stage.results]
        if stage.token_device is not None:
            outputs.append(torch.empty(0, device=stage.token_device))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        stage, current = ctx.call.plan.stages[ctx.number], ctx.call.current_pass()
        with current.lock:
            if stage.slots:
                current.arrive(ctx, cotangents)
            wanted = [index for index in stage.reads if current.is_wanted(index)]
            if current.waiting and (stage.operands or wanted):
                current.run_waiting()
            take = current.cotangents.pop
            gradients = [take(~position, None) for position in stage.operands]
            gradients += [take(index, None) if index in wanted else None for index in stage.reads]
        return None, None, None, *gradients, *[None] * len(stage.after)

    @staticmethod
    def before_hook(ctx: Any) -> None:
        ctx.call.observe(ctx.number)


def follow(tensor: torch.Tensor) -> None:
    """`tensor` has been given the contents of a result, and is the one that the user will observe."""
    node: Any = tensor.grad_fn
    if isinstance(call := getattr(node, "call", None), _Call):
        index = call.plan.stages[node.number].results[tensor.output_nr]
        call.results[index] = weakref.ref(tensor), torch_internals.version_of(tensor)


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
    count = len(operands)
    call = _Call(plan, count)
    forward = _Forward(savable, call.keep_spare(savable))
    outputs: list[torch.Tensor] = []
    tokens: list[torch.Tensor] = []
    for number, stage in enumerate(plan.stages):
        inputs = [operands[position] for position in stage.operands]
        if number:
            inputs += [*map(outputs.__getitem__, stage.reads), *map(tokens.__getitem__, stage.after)]
        made = torch_internals.apply_directly(FunctraceFunction, call, number, forward, *inputs)
        outputs = outputs or forward.tensors[count : count + plan.output_count]
        tokens.append(made[-1])
        for index, result in zip(stage.results, made, strict=False):
            outputs[index] = result
            call.results[index] = weakref.ref(result), torch_internals.version_of(result)
        for index in sorted(stand_ins.keys() & stage.results) if stand_ins else ():
            outputs[index] = stand_ins[index](outputs)
            call.observed.add(index)  # its node is torch's, which does not tell of hooks
    return outputs
