"""Dividing a program into the nodes that autograd sees.

The equations that the same results depend on make up a stage. So autograd finds a path from a result to an
operand or to another result just where eager has one, and a backward pass frees only what eager's would.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Origin, Program, Var
from functrace.ir.program import live_equations
from functrace.ir.types import INEXACT
from functrace.transforms.flags import select


@dataclass
class Stage:
    """One node. Its inputs are `operands`, then the results that it `reads`, then a token from each of `after`."""

    results: list[int] = field(default_factory=list)
    operands: list[int] = field(default_factory=list)  # those whose gradients it hands to autograd
    reads: dict[int, None] = field(default_factory=dict)
    after: dict[int, None] = field(default_factory=dict)
    slots: list[int] = field(default_factory=list)
    # If it has a token: an empty last output, which stands for the values that the caller does not get.
    token_device: torch.device | None = None


class Partition(NamedTuple):
    """A slot is a value that has a cotangent between stages: each output, and then each of `hidden`."""

    output_count: int
    stages: list[Stage]  # each after those that it takes inputs from
    hidden: list[Var]
    crossing: dict[Atom, int]  # the slot of each value that another stage reads
    owners: dict[int, int]  # the stage of each slot that has a derivative


def _differentiable_part(program: Program, sources: Iterable[Atom]) -> tuple[list[Equation], set[Atom]]:
    """The equations that eager would record, and the values that would require grad."""
    equations, reached = [], set(sources)
    for equation in live_equations(program.equations, program.outputs):
        if equation.primitive.differentiable and not reached.isdisjoint(equation.differentiable_operands):
            equations.append(equation)
            reached.update(output for output in equation.outputs if output.dtype in INEXACT)
    return equations, reached


def _dependent_results(
    equations: Sequence[Equation], results: dict[int, Atom], reached: set[Atom]
) -> dict[Equation | Atom, int]:
    """A bit for each result that depends on an equation or a value. Those that none depends on are left out."""
    masks: defaultdict[Equation | Atom, int] = defaultdict(int)
    for index, result in results.items():
        masks[result] |= 1 << index
    for equation in reversed(equations):
        if mask := functools.reduce(operator.or_, [masks.get(x, 0) for x in equation.outputs], 0):
            masks[equation] = mask
            for operand in reached.intersection(equation.differentiable_operands):
                masks[operand] |= mask
    return masks


def _coarse_keys(
    equations: Sequence[Equation], results: Collection[Atom], masks: dict[Equation | Atom, int]
) -> dict[Equation, tuple[int, Hashable]]:
    """Results that share work also share a stage, unless one depends on another."""
    groups: list[int] = []
    distinct = {masks[equation] for equation in equations}
    for mask in sorted(distinct):
        joined = functools.reduce(operator.or_, [group for group in groups if group & mask], mask)
        groups = [*(group for group in groups if not group & mask), joined]
    group_of = {mask: next(group for group in groups if group & mask) for mask in distinct}
    heights: dict[Atom, int] = {}  # the longest chain of results that starts with a reader of the value
    keys: dict[Equation, tuple[int, Hashable]] = {}
    for equation in reversed(equations):
        height = max(heights.get(x, 0) + (x in results) for x in equation.outputs)
        keys[equation] = height, group_of[masks[equation]]
        heights.update({x: max(height, heights.get(x, 0)) for x in equation.differentiable_operands})
    return keys


def partition(
    program: Program,
    active: Sequence[bool],
    untracked: Collection[int],
    private: Collection[int],
    coarse: bool,
) -> Partition:
    """The `untracked` outputs get no history, and nobody can ask for the gradient of a `private` one.

    `coarse` is for derivatives, where a node for each parameter's gradient would cost more than the kernels.
    """
    operands = set(select(program.inputs, active))
    equations, reached = _differentiable_part(program, operands)
    untracked, private = set(untracked), set(private)
    results = {i: x for i, x in enumerate(program.outputs) if x in reached and i not in untracked}
    for index, result in results.items():
        if result in operands:  # it needs an equation to have a stage
            results[index] = copy = Var(result.type)
            equations.append(Equation(p.copy, (result,), (copy,), {}, Origin()))
    masks = _dependent_results(equations, results, reached)
    equations = [equation for equation in equations if equation in masks]
    everything = sum(1 << index for index in results)
    # The first part of a key is greater for a stage that comes earlier.
    keys: dict[Equation, tuple[int, Hashable]]
    if coarse:
        keys = _coarse_keys(equations, {x for i, x in results.items() if i not in private}, masks)
        if all(group == everything for _, group in keys.values()):
            masks.update({operand: everything for operand in operands if operand in masks})
    else:
        keys = {equation: (masks[equation].bit_count(), masks[equation]) for equation in equations}
    ordered = sorted(dict.fromkeys(keys[e] for e in equations), key=lambda key: -key[0])

    # Operands get nodes of their own, which come first and so run last: one pullback can then serve all
    # stages. A stage that every result depends on runs last as well, and can stand in for such a node.
    trunk = ordered[0] if ordered and ordered[0][1] == everything else None
    homes = {
        position: trunk if trunk and masks[x] == everything else (-1, masks[x])  # no height of a stage
        for position, x in enumerate(program.inputs)
        if x in masks
    }
    roots = [key for key in homes.values() if key != trunk]
    numbers = {key: number for number, key in enumerate(dict.fromkeys([*roots, *ordered]))}
    stages = [Stage() for _ in numbers]
    owner: dict[Atom, int] = {x: numbers[keys[e]] for e in equations for x in e.outputs}
    for position, key in homes.items():
        owner[program.inputs[position]] = numbers[key]
        stages[numbers[key]].operands.append(position)

    owners = {index: owner[result] for index, result in results.items()}
    for index, result in results.items():
        stages[owner[result]].results.append(index)
    returned = {result: index for index, result in reversed(results.items())}
    hidden: list[Var] = []
    crossing: dict[Atom, int] = {}
    for equation in equations:
        reader = numbers[keys[equation]]
        for x in equation.differentiable_operands:
            if not isinstance(x, Var) or x not in reached or owner[x] == reader:
                continue
            if x in returned:
                crossing[x] = returned[x]
                stages[reader].reads[returned[x]] = None
                continue
            stages[reader].after[owner[x]] = None
            stages[owner[x]].token_device = x.device
            if x not in operands and x not in crossing:
                crossing[x] = len(program.outputs) + len(hidden)
                owners[crossing[x]] = owner[x]
                hidden.append(x)
    for slot, number in owners.items():
        stages[number].slots.append(slot)
    return Partition(len(program.outputs), stages, hidden, crossing, owners)
