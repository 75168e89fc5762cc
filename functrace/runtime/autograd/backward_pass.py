"""One backward pass through the nodes of one call.

A node that is reached only notes its cotangents, and gives None to the stages before it. The stages noted so
far run as one program as soon as someone needs a gradient: autograd for an operand, or whoever observes a
result by a hook, by `retain_grad`, or as an input of `autograd.grad`. So each equation runs once, and when
no result is observed, all of them run together.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.errors import DifferentiationError
from functrace.ir import Program
from functrace.runtime.autograd.call import Call
from functrace.runtime.autograd.pullbacks import Pullback
from functrace.runtime.autograd.spare import overwritten
from functrace.runtime.operands import resolved

# (program, operands, backend) -> its results, with a grad_fn if they need one
Differentiably = Callable[[Program, list[torch.Tensor], str], list[torch.Tensor]]


def _saved_by(node: Any) -> Sequence[torch.Tensor] | None:
    """None if they are freed and no gradient of the node's is wanted."""
    try:
        return node.saved_tensors
    except RuntimeError:
        # `backward(inputs=[result])` runs that result's node, where eager's is one operator.
        if torch_internals.is_dead_end(node):
            return None
        raise


def through_only_node(node: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """What `BackwardPass.visit` gives where the plan has an `only_pullback`, with no other node to wait for."""
    pullback, values, gradients = node.call.plan.only_pullback
    if (saved := _saved_by(node) if node.call.plan.saved[0] else ()) is None:
        return (None,) * len(gradients)
    found = pullback.gradients(pullback.run([*map(saved.__getitem__, values), cotangent], len(values)))
    return tuple([None if index is None else found[index] for index in gradients])


class BackwardPass:
    def __init__(self, call: Call, run_differentiably: Differentiably) -> None:
        self._call, self._run_differentiably = call, run_differentiably
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._waiting: list[int] = []  # the stages that have been reached, and have yet to run
        self._cotangents: dict[int, torch.Tensor] = {}
        self._saved: dict[int, torch.Tensor] = {}  # by the waiting stages
        self._spare: dict[int, torch.Tensor] = {}
        self._is_requested: Callable[[Any], bool] | None = None

    @staticmethod
    def through(call: Call, run_differentiably: Differentiably) -> BackwardPass:
        """The one that is running."""
        if len(call.nodes) == 1:
            return BackwardPass(call, run_differentiably)
        task, passes = torch_internals.backward_pass_id(), call.passes
        current = passes[task]() if task in passes else None
        if current is None:
            new = BackwardPass(call, run_differentiably)
            torch_internals.keep_for_backward_pass(new)
            # The thread of another device may be here too.
            current = passes.setdefault(task, weakref.ref(new, lambda _: passes.pop(task, None)))() or new
        return current

    def visit(self, node: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
        """What the node's `backward` returns: nothing for its first argument, then the gradients of its inputs."""
        stage, totals = self._call.plan.stages[node.number], self._cotangents
        gradients: list[torch.Tensor | None] = [None]
        with self._lock:
            if stage.slots:
                self._arrive(node, stage.results, cotangents)
            wanted = set(filter(self._is_wanted, stage.reads)) if stage.reads else ()
            if self._waiting and (stage.operands or wanted):
                self._run_waiting()
            for position in stage.operands:
                gradients.append(totals.pop(~position, None))
            for index in stage.reads:
                gradients.append(totals.pop(index, None) if index in wanted else None)
        return tuple(gradients) + (None,) * len(stage.after)

    def _add(self, slots: Sequence[int], cotangents: Sequence[torch.Tensor | None]) -> None:
        totals = self._cotangents
        for slot, cotangent in zip(slots, cotangents, strict=False):
            if cotangent is not None:
                totals[slot] = totals[slot] + cotangent if slot in totals else cotangent

    def _arrive(self, node: Any, results: Sequence[int], cotangents: Sequence[torch.Tensor | None]) -> None:
        call, number = self._call, node.number
        # As in eager, a node that has saved nothing can be passed again after the graph is freed.
        if positions := call.plan.saved[number]:
            if (saved := _saved_by(node)) is None:
                return
            self._saved.update(zip(positions, saved, strict=False))
            if len(saved) > len(positions) and torch.is_grad_enabled():
                watched = (position for position in call.plan.spare_of[number] if position in call.watches)
                self._spare.update(zip(watched, saved[len(positions) :], strict=True))
        self._waiting.append(number)
        self._add(results, cotangents)

    def _is_wanted(self, index: int) -> bool:
        """Whether anyone would see the gradient of a result."""
        if self._call.is_observed(index):
            return True
        self._is_requested = self._is_requested or torch_internals.requested_nodes()
        return self._is_requested(self._call.node_of(index))

    def _run_waiting(self) -> None:
        plan, cotangents = self._call.plan, self._cotangents
        stages, self._waiting = tuple(sorted(self._waiting)), []
        given = {
            slot: cotangents.pop(slot)
            for number in stages
            for slot in plan.stages[number].slots
            if slot in cotangents
        }
        saved, self._saved = self._saved, {}
        if not given:
            return
        if plan.has_residuals and not torch.is_grad_enabled():
            pullback = plan.pullback(stages, tuple(sorted(given)), None)
            operands = [*map(saved.__getitem__, pullback.values), *map(given.__getitem__, pullback.given)]
            results = pullback.run(operands, len(pullback.values))
        else:
            pullback, results = self._restart(stages, given, saved)
        self._add(pullback.found, pullback.gradients(results))

    def _restart(
        self, stages: tuple[int, ...], given: dict[int, torch.Tensor], saved: dict[int, torch.Tensor]
    ) -> tuple[Pullback, list[torch.Tensor]]:
        """Run a pullback that starts from the operands, and from the results whose history matters."""
        call, plan, count = self._call, self._call.plan, self._call.plan.operand_count
        known: set[int] = set()
        if torch.is_grad_enabled():
            intact = {i: x for i in call.results if (x := call.result(i)) is not None}
            known = intact.keys() | call.hooked
            saved.update({count + index: result for index, result in intact.items()})
        pullback = plan.pullback(stages, tuple(sorted(given)), tuple(sorted(known)))
        if lost := tuple(i - count for i in pullback.values if i - count in known and i not in saved):
            saved.update(zip((count + index for index in lost), self._recover(lost, saved), strict=True))
        cotangents = [given[slot] for slot in pullback.given]
        return pullback, self._rerun(pullback.program, pullback.values, saved, cotangents)

    def _recover(self, results: tuple[int, ...], saved: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        """Hooked results that the caller has dropped or written, with the history that they had."""
        values = self._rerun(*self._call.plan.recomputation(results), saved, [])
        for position, index in enumerate(results):
            if (anchor := self._call.anchor(index)) is not None:
                values[position] = torch_internals.with_history_of(anchor, values[position])
            elif values[position].requires_grad:
                values[position].register_hook(_refuse_to_pass)
        return values

    def _rerun(
        self,
        program: Program,
        positions: Sequence[int],
        saved: dict[int, torch.Tensor],
        cotangents: list[torch.Tensor],
    ) -> list[torch.Tensor]:
        values = [saved[i] if i in saved else self._spare_operand(i) for i in positions]
        with self._call.random_state.replayed():
            return self._run_differentiably(program, resolved(values + cotangents), self._call.plan.backend)

    def _spare_operand(self, position: int) -> torch.Tensor:
        if position in self._spare:
            tensor, is_intact = self._spare[position], self._call.watches[position].is_unchanged()
        else:
            tensor, version = self._call.held[position]
            is_intact = torch_internals.version_of(tensor) == version
        if not is_intact:
            raise overwritten(tensor)
        return tensor


def _refuse_to_pass(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise DifferentiationError(
            "This second derivative must pass the hook on a result that was dropped or modified in place.\n"
            "Keep that result, unchanged, until the pass with create_graph=True."
        )
