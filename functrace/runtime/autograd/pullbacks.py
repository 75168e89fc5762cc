"""The backward program of any set of stages.

Cotangents between stages are numbered by slot (see `stages.Partition`). An operand's has the number `~position`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Program, Var, build_program, inline
from functrace.ir.checker import checked
from functrace.ir.origin import everything_saveable
from functrace.runtime.autograd.stages import Partition
from functrace.transforms.flags import parts, place, select
from functrace.transforms.linearize import Linearized, linearize
from functrace.transforms.reverse import emit_primal, emit_pullback


class Pullback(NamedTuple):
    """`program` takes the `values` that it needs, then the cotangents of `given`, and gives those of `found`."""

    program: Program
    values: tuple[int, ...]
    given: tuple[int, ...]
    found: tuple[int, ...]
    optional: tuple[int, ...] = ()  # the gradients that may be None. A flag for each follows them all.
    run: Any = None  # the plan gives it a `LastExecutable`

    def gradients(self, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        if not self.optional:
            return results
        gradients, flags = parts(results, len(self.found))
        absent = {position for position, flag in zip(self.optional, flags, strict=True) if not flag}
        return [None if position in absent else x for position, x in enumerate(gradients)]


class Tangents:
    """The linear half of a program whose last outputs are the hidden slots."""

    def __init__(self, linearized: Linearized, partition: Partition, active: Sequence[bool]) -> None:
        self.linearized, self._owners = linearized, partition.owners
        tangent, count = linearized.tangent, linearized.residual_count
        tangents = place(tangent.outputs, linearized.nonzero)
        hidden = len(partition.hidden)
        self._of_slot = tangents[: partition.output_count] + tangents[len(tangents) - hidden :]
        self._residuals: dict[Atom, int] = {var: number for number, var in enumerate(tangent.inputs[:count])}
        positions = select(range(len(active)), active)
        self._slots: dict[Atom, int] = {x: ~i for x, i in zip(tangent.inputs[count:], positions, strict=True)}
        self._slots.update({x: slot for slot in partition.crossing.values() if (x := self._of_slot[slot])})
        self._producers = tangent.producers()
        self._positions = {equation: position for position, equation in enumerate(tangent.equations)}

    def _part(self, stages: Collection[int], slots: Iterable[int]) -> tuple[Program, list[int], list[int]]:
        """What `stages` do to give the tangents of `slots`, with the residuals and the slots that it takes."""
        outputs = [x for slot in slots if (x := self._of_slot[slot])]
        pending, seen = list(outputs), set()
        equations: set[Equation] = set()
        residuals: dict[int, Var] = {}
        ends: dict[int, Var] = {}
        while pending:
            var = pending.pop()
            if var in seen or not isinstance(var, Var):
                continue
            seen.add(var)
            slot = self._slots.get(var)
            if var in self._residuals:
                residuals[self._residuals[var]] = var
            elif slot is not None and (slot < 0 or self._owners[slot] not in stages):
                ends[slot] = var
            elif (equation := self._producers[var]) not in equations:
                equations.add(equation)
                pending += equation.operands
        numbers, taken = sorted(residuals), sorted(ends, reverse=True)
        inputs = [*map(residuals.__getitem__, numbers), *map(ends.__getitem__, taken)]
        return Program(inputs, sorted(equations, key=self._positions.__getitem__), outputs), numbers, taken

    def residuals_of(self, stage: int, slots: Iterable[int]) -> list[int]:
        return self._part([stage], slots)[1]

    def pullback(self, stages: Collection[int], slots: Sequence[int]) -> Pullback:
        """From the cotangents of `slots`, back through `stages`. Its values are residuals."""
        given = tuple(slot for slot in slots if self._of_slot[slot])
        part, residuals, ends = self._part(stages, given)
        found: list[int] = []

        def body(*inputs: Atom) -> list[Atom]:
            linearized = self.linearized._replace(tangent=part, nonzero=(True,) * len(given))
            gradients = emit_pullback(linearized, *parts(inputs, len(residuals)))
            found.extend(slot for slot, gradient in zip(ends, gradients, strict=True) if gradient is not None)
            return [gradient for gradient in gradients if gradient is not None]

        types = part.input_types[: len(residuals)] + part.output_types
        program = build_program(types, body, f"pullback_{self.linearized.primal.name}")
        return Pullback(checked(program), tuple(residuals), given, tuple(found))


class Restarted:
    """Pullbacks that compute their residuals again, so that they can be differentiated.

    Their values are the inputs of `program`, followed by its outputs. The outputs that are `known` are taken
    and not computed, so that a second derivative passes through the caller's tensors as eager's does.
    """

    def __init__(
        self, program: Program, partition: Partition, active: tuple[bool, ...], known: tuple[int, ...]
    ) -> None:
        active += (False,) * (len(program.inputs) - len(active))
        kept = {program.outputs[index] for index in known}
        equations = [e if kept.isdisjoint(e.outputs) else _not_recomputed(e) for e in program.equations]
        extended = program.replace(equations=equations, outputs=[*program.outputs, *partition.hidden])
        linearized = linearize(extended, active, distinct=partition.crossing)
        self._tangents = Tangents(linearized, partition, active)
        self._primal, self._known = p.without_prints(linearized.primal), known

    def pullback(self, stages: Collection[int], slots: Sequence[int]) -> Pullback:
        inner, primal = self._tangents.pullback(stages, slots), self._primal
        if not inner.values:  # so it need not repeat the draws and checks either
            return inner
        residuals = primal.outputs[len(self._tangents.linearized.nonzero) :]
        forward = Linearized(primal.pruned([residuals[number] for number in inner.values]), inner.program, ())
        known = [primal.outputs[index] for index in self._known]

        def body(*inputs: Atom) -> list[Atom]:
            operands, results, cotangents = parts(inputs, len(primal.inputs), len(known))
            _, needed = emit_primal(forward, operands, dict(zip(known, results, strict=True)))
            return inline(inner.program, [*needed, *cotangents])

        values = [*range(len(primal.inputs)), *(len(primal.inputs) + index for index in self._known)]
        types = [
            *primal.input_types,
            *(x.type for x in known),
            *inner.program.input_types[len(inner.values) :],
        ]
        program, used = without_unread(build_program(types, body, inner.program.name), len(values))
        return inner._replace(program=program, values=tuple(values[position] for position in used))


def without_unread(program: Program, count: int) -> tuple[Program, list[int]]:
    """`program` with only those of its first `count` inputs that it reads, and their positions."""
    read = {*program.outputs, *(x for equation in program.equations for x in equation.operands)}
    used = [position for position, var in enumerate(program.inputs[:count]) if var in read]
    inputs = [*(program.inputs[position] for position in used), *program.inputs[count:]]
    return checked(program.replace(inputs=inputs)), used


def _not_recomputed(equation: Equation) -> Equation:
    regions = tuple(region for region in equation.origin.regions if region.policy is everything_saveable)
    return equation.replace(origin=equation.origin._replace(regions=regions))
