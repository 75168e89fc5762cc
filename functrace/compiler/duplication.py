"""Computing a value again in each kernel that reads it, where that moves fewer bytes than storing it.

Fusion gives each equation to one kernel. Where a reduction ends a kernel, the next would so read the float32 form
of a half tensor, which the first had to write for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from functrace.compiler.kinds import is_pointwise, through_views
from functrace.ir import Atom, Equation, Fusion, Program, Var

# Smaller values stay in a cache, and are not worth planning again for.
_MIN_BYTES = 1 << 17
_MAX_EQUATIONS = 32


class _Duplicator:
    def __init__(self, program: Program, kernels: Sequence[Sequence[Equation]]) -> None:
        self._producers = program.producers()
        self._kernel_of: dict[Atom, int] = {
            x: k for k, kernel in enumerate(kernels) for e in kernel for x in e.outputs
        }
        called = [
            e
            for e in program.equations
            if not e.primitive.view and self._kernel_of.keys().isdisjoint(e.outputs)
        ]
        needed = [*program.outputs, *(x for equation in called for x in equation.operands)]
        self._stored = {through_views(x, self._producers)[0] for x in needed}
        self.replacements: dict[Equation, list[Equation]] = {}

    def _source(self, atom: Atom) -> Atom:
        """It does not look through an optimization barrier."""
        source, chain = through_views(atom, self._producers)
        return atom if any(view.primitive.fusion is Fusion.BARRIER for view in chain) else source

    def _is_repeatable(self, value: Atom) -> bool:
        return value in self._kernel_of and value not in self._stored and is_pointwise(self._producers[value])

    def _to_repeat(self, values: Iterable[Atom], kernel: int, read: set[Atom]) -> set[Atom]:
        """`values` and their elementwise sources in `kernel`, if a reader of `read` would so load fewer bytes."""
        inner, leaves, pending = set[Atom](), set[Atom](), list(values)
        spared = sum(x.type.nbytes for x in pending)
        while pending and len(inner) <= _MAX_EQUATIONS:
            value = pending.pop()
            if self._kernel_of.get(value) != kernel or not self._is_repeatable(value) or _is_small(value):
                leaves.add(value)
            elif value not in inner:
                inner.add(value)
                pending += map(self._source, self._producers[value].variables)
        # What the kernel does not load would have to be written too.
        cost = sum(x.type.nbytes * (1 + (self._kernel_of.get(x) == kernel)) for x in leaves - read)
        return inner if len(inner) <= _MAX_EQUATIONS and cost < spared else set()

    def visit(self, kernel: int, equations: Sequence[Equation]) -> None:
        read = {self._source(x) for equation in equations for x in equation.variables}
        by_writer: defaultdict[int, list[Atom]] = defaultdict(list)
        # A value that is broadcast, or gathered from, would be computed more than once for each element.
        not_in_step = {
            self._source(x)
            for equation in equations
            for x in equation.variables
            if x.type.numel != self._source(x).type.numel
            or not (is_pointwise(equation) or equation.primitive.combiner)
        }
        for value in read - not_in_step:
            if self._is_repeatable(value) and self._kernel_of[value] != kernel and not _is_small(value):
                by_writer[self._kernel_of[value]].append(value)
        repeated = set[Atom]().union(*(self._to_repeat(values, k, read) for k, values in by_writer.items()))
        repeated -= not_in_step
        copies: dict[Atom, Atom] = {}

        def copy_of(atom: Atom, emitted: list[Equation], reader: Equation) -> Atom:
            if atom not in copies and self._source(atom) in repeated:
                original, copy = self._producers[atom], Var(atom.type)
                operands = tuple([copy_of(x, emitted, reader) for x in original.operands])
                origin = original.origin._replace(backward=reader.origin.backward)
                emitted.append(original.replace(operands=operands, outputs=(copy,), origin=origin))
                self._producers[copy], copies[atom] = emitted[-1], copy
                if not original.primitive.view:
                    self._kernel_of[copy] = kernel
            return copies.get(atom, atom)

        for equation in equations if repeated else ():
            emitted: list[Equation] = []
            operands = tuple([copy_of(x, emitted, equation) for x in equation.operands])
            if operands != equation.operands:
                changed = equation.replace(operands=operands)
                self._producers.update(dict.fromkeys(equation.outputs, changed))
                self.replacements[equation] = [*emitted, changed]


def _is_small(value: Atom) -> bool:
    return value.type.nbytes < _MIN_BYTES


def with_duplicates(program: Program, kernels: Sequence[Sequence[Equation]]) -> Program:
    """`program` itself if nothing is gained. `kernels` has the equations of each launch of its plan, in order."""
    duplicator, positions = _Duplicator(program, kernels), {e: i for i, e in enumerate(program.equations)}
    for kernel, equations in enumerate(kernels):
        duplicator.visit(kernel, sorted(equations, key=positions.__getitem__))
    if not duplicator.replacements:
        return program
    equations = [new for old in program.equations for new in duplicator.replacements.get(old, [old])]
    return program.replace(equations=equations).pruned()
