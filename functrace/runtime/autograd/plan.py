"""All that the bridge to autograd knows of a program before a call."""

from __future__ import annotations

import functools

from functrace import backends
from functrace.backends import ResultStrides
from functrace.ir import Program
from functrace.ir.builder import collector_paused
from functrace.ir.random_state import generators_of
from functrace.ir.strides import Strides
from functrace.runtime.autograd.pullbacks import Pullback, Restarted, Tangents
from functrace.runtime.autograd.stages import partition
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
    ) -> None:
        self._active, self.has_residuals = active, not is_derivative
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
        read = {*needed.outputs, *(x for equation in needed.equations for x in equation.operands)}
        restart = [position for position, var in enumerate(needed.inputs[: len(active)]) if var in read]
        working = [saved for saved, stage in zip(self.saved, self.stages, strict=True) if stage.slots]
        for saved in working:
            saved += [*(restart if is_derivative else ()), *records]
        common = set.intersection(*map(set, working)) if working else set(restart)
        # The operands that only a backward pass with create_graph=True needs.
        self.spare = [position for position in restart if position not in common]
        self._restarted = functools.lru_cache(maxsize=8)(
            functools.partial(Restarted, self._again, self.partition, active)
        )
        self._pullbacks: dict[object, Pullback] = {}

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

    def pullback(
        self, stages: tuple[int, ...], slots: tuple[int, ...], known: tuple[int, ...] | None
    ) -> Pullback:
        """Its values are positions among the tensors. Given the outputs that are `known`, it restarts."""
        key = stages, slots, known
        if (pullback := self._pullbacks.get(key)) is None:
            with collector_paused():
                if known is None and self._tangents:
                    pullback, sources = self._tangents.pullback(set(stages), slots), self._sources
                else:
                    require_no_collectives(self._again)
                    pullback = self._restarted(known or ()).pullback(set(stages), slots)
                    sources = self._restart_sources
            if len(self._pullbacks) >= _MAX_PULLBACKS:
                self._pullbacks.clear()
            pullback = pullback._replace(values=tuple(sources[value] for value in pullback.values))
            self._pullbacks[key] = pullback
        return pullback
