"""All that the bridge to autograd knows of a program before a call."""

from __future__ import annotations

import functools
import itertools
import operator
import re

from functrace import backends
from functrace import primitives as p
from functrace.backends import ResultStrides
from functrace.ir import Atom, Program
from functrace.ir.builder import collector_paused
from functrace.ir.random_state import generators_of
from functrace.ir.sizes import cached
from functrace.ir.strides import Strides, channel_strides
from functrace.runtime.autograd.callbacks import require_no_callbacks, with_presence
from functrace.runtime.autograd.pullbacks import Pullback, Restarted, Tangents, without_unread
from functrace.runtime.autograd.stages import Partition, partition
from functrace.runtime.executables import LastExecutable
from functrace.runtime.residuals import for_two_passes, split_program
from functrace.transforms.restart import require_no_collectives, restartable

# Of backward programs for one plan. They differ in which results are differentiated or observed.
_MAX_PULLBACKS = 1024


class AutogradPlan:
    """The forward program, and what each stage saves.

    A call's *tensors* are its operands followed by the results of `forward`: the outputs, what its collectives
    received, and the residuals that are not operands. A derivative has no residuals, and always restarts.
    """

    def __init__(
        self,
        program: Program,
        active: tuple[bool, ...],
        steady: tuple[int, ...],  # the operands that may be saved even where eager would not
        untracked: tuple[int, ...],
        private: tuple[int, ...],
        is_derivative: bool,
        backend: str,
        strides: ResultStrides,
        operand_strides: tuple[Strides, ...] | None,  # if it has a budget
        channels_last: tuple[int, ...],  # the operands whose gradients get that layout, as in eager
    ) -> None:
        self._channels_last = {~position for position in channels_last}
        self._active, self.operand_count, self.has_residuals = active, len(active), not is_derivative
        self.generators = generators_of(program.equations)
        # One backend for both passes, so that a value computed in each has the same bits in each.
        self.backend = backends.choose(program, backend)
        self.partition = partition(program, active, untracked, private, coarse=is_derivative)
        self.stages, self.output_count = self.partition.stages, len(program.outputs)
        self.forward, self._again = restartable(program) if self.stages else (program, program)
        first_record = len(active) + self.output_count
        records = range(first_record, len(active) + len(self.forward.outputs))
        self.strides = strides and strides + (None,) * len(records)
        # The position among the tensors of each input and output of `_again`.
        self._restart_sources = [*range(len(active)), *records, *range(len(active), first_record)]
        self._tangents: Tangents | None = None
        needed = self._again.pruned()
        self.saved: list[list[int]] = [[] for _ in self.stages]
        if self.stages and not is_derivative:
            needed = self._split(operand_strides, set(range(len(active))).difference(steady))
        # For each stage, the operands that only a backward pass with create_graph=True needs.
        self.spare_of: list[list[int]] = [[] for _ in self.stages]
        for number, restart in _restart_operands(self._again, needed, self.partition, len(active)).items():
            self.saved[number] += [*(restart if is_derivative else ()), *records]
            if saved := set(self.saved[number]):
                self.spare_of[number] = [position for position in restart if position not in saved]
        self.spare = sorted(set().union(*self.spare_of))
        self.returned = [[len(active) + index for index in stage.results] for stage in self.stages]
        self.readers: dict[int, list[int]] = {}  # the stages that read each result
        for number, stage in enumerate(self.stages):
            for index in stage.reads:
                self.readers.setdefault(index, []).append(number)
        self._restarted = cached(8)(functools.partial(Restarted, self._again, self.partition, active))
        self.pullback = cached(_MAX_PULLBACKS)(self._pullback)
        self._recomputed = cached(8)(functools.partial(_for_outputs, self._again))

    def _split(self, operand_strides: tuple[Strides, ...] | None, writable: set[int]) -> Program:
        """Have `forward` give the residuals. Returns what computes them."""
        program, active, found = self.forward, self._active, self.partition
        if operand_strides is not None:
            program = for_two_passes(
                program, active, True, operand_strides, self.backend, self.strides, writable
            )
        split = split_program(program, active, True, writable, found.hidden, found.crossing)
        self._tangents = tangents = Tangents(split.linearized, found, active)
        self.forward, self.strides = split.forward, split.strides(self.strides)
        self._sources = [x if x < len(active) else x + split.output_count for x in split.sources]
        self.saved = [
            [self._sources[residual] for residual in tangents.residuals_of(number, stage.slots)]
            for number, stage in enumerate(self.stages)
        ]
        primal = split.linearized.primal
        return primal.pruned(primal.outputs[len(split.linearized.nonzero) :])

    def _pullback(
        self, stages: tuple[int, ...], slots: tuple[int, ...], known: tuple[int, ...] | None
    ) -> Pullback:
        """Its values are positions among the tensors. Given the outputs that are `known`, it restarts."""
        with collector_paused():
            if known is None and self._tangents:
                pullback, sources = self._tangents.pullback(set(stages), slots), self._sources
            else:
                require_no_collectives(self._again)
                require_no_callbacks(self._again)
                pullback = self._restarted(known or ()).pullback(set(stages), slots)
                sources = self._restart_sources
        values = tuple(sources[value] for value in pullback.values)
        program, optional = with_presence(pullback.program, pullback.program.inputs[len(values) :])
        run = LastExecutable(program, self.backend, self._gradient_strides(program, pullback.found))
        return pullback._replace(program=program, values=values, optional=optional, run=run)

    def _gradient_strides(self, pullback: Program, slots: tuple[int, ...]) -> ResultStrides:
        if self._channels_last.isdisjoint(slots):
            return None
        pairs = itertools.zip_longest(pullback.outputs, slots)
        return tuple(channel_strides(x.shape, slot in self._channels_last) for x, slot in pairs)

    @functools.cached_property
    def only_pullback(self) -> tuple[Pullback, list[int], list[int | None]] | None:
        """For a call that is one node with one result: that result's pullback from the residuals.

        With it come the position of each of its values among those that the node saves, and of each gradient that
        the node returns among the pullback's.
        """
        if not self.has_residuals or len(self.stages) != 1 or len(self.stages[0].results) != 1:
            return None
        if self.forward.symbols:  # its pullback may differ from call to call
            return None
        pullback = self.pullback((0,), tuple(self.stages[0].results), None)
        saved = {position: index for index, position in enumerate(self.saved[0])}
        found = {slot: index for index, slot in enumerate(pullback.found)}
        gradients = [None, *(found.get(~position) for position in self.stages[0].operands)]
        return (pullback, [saved[x] for x in pullback.values], gradients) if pullback.given else None

    def recomputation(self, outputs: tuple[int, ...]) -> tuple[Program, list[int]]:
        """The program for just `outputs`, and the positions of its operands among the tensors."""
        program, used = self._recomputed(outputs)
        return program, [self._restart_sources[position] for position in used]


def _for_outputs(program: Program, outputs: tuple[int, ...]) -> tuple[Program, list[int]]:
    program = p.without_prints(program).pruned([program.outputs[index] for index in outputs])
    return without_unread(program, len(program.inputs))


def _restart_operands(again: Program, needed: Program, found: Partition, count: int) -> dict[int, list[int]]:
    """For each stage that does work, the operands that its restart may read, among those that `needed` reads."""
    read = set(without_unread(needed, count)[1])
    bits: dict[Atom, int] = {again.inputs[position]: 1 << position for position in read}
    common = 0  # every restart repeats the draws and the checks, and a rule may add some
    for equation in again.equations:
        mask = functools.reduce(operator.or_, [bits.get(x, 0) for x in equation.operands], 0)
        bits.update(dict.fromkeys(equation.outputs, mask))
        if equation.effects or equation.primitive.multiple:
            common |= mask
    slots, operands = [*again.outputs[: found.output_count], *found.hidden], {}
    for number, stage in enumerate(found.stages):
        if stage.slots:
            mask = functools.reduce(operator.or_, [bits.get(slots[slot], 0) for slot in stage.slots], common)
            operands[number] = [digit.start() for digit in re.finditer("1", f"{mask:b}"[::-1])]
    return operands
