"""Before `vmap`: values that only some examples need, because only a branch or a loop's body reads them.

In the other examples such a value gets a cotangent of zeros, which Python's own `if` would never have sent. A gradient
outside the `vmap` would multiply those by slopes that may be infinite. So each such value takes its derivative from
a copy of its equations in a `cond` of its own. Unless it is differentiated, that copy is dead code.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from functrace import primitives as p
from functrace.ir import (
    Atom,
    Builder,
    Equation,
    Program,
    Var,
    building,
    current_builder,
    inline,
    replay,
    zeros,
)
from functrace.ir.builder import build_program
from functrace.ir.program import live_equations
from functrace.ir.types import INEXACT
from functrace.primitives.rules import Batching
from functrace.transforms import nested
from functrace.transforms.bodies import memoized
from functrace.transforms.cond import emit_cond
from functrace.transforms.flags import Flags, either, parts

# A 0-dim bool that says whether a value is needed, or None for always. A value that is never needed has no entry.
Need = Atom | None
# What a value of a nested program is in the outermost one. None if that cannot be known there.
Outside = Callable[[Atom], Atom | None]


def _floats(atoms: Sequence[Atom]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var) and x.dtype in INEXACT]


def _sources(equation: Equation) -> list[Var]:
    """The operands whose derivatives reach the results, in either mode."""
    is_detached = not equation.params.get("reverse_only")
    return _floats(equation.differentiable_operands if is_detached else equation.operands)


def _hoisted(body: Program, inputs: Sequence[Atom], outside: Outside, value: Atom) -> Atom | None:
    """`value` of `body`, computed in the outermost program, if doing so for any example can neither fail nor hang."""
    equations = live_equations([e for e in body.equations if not (e.effects or e.primitive.nests)], [value])
    made = {x for equation in equations for x in equation.outputs}
    read = (value, *(x for equation in equations for x in equation.operands))
    free = list({x: None for x in read if isinstance(x, Var) and x not in made})
    given: dict[Atom, Atom] = dict(zip(body.inputs, inputs, strict=True))
    operands = [x for var in free if var in given and (x := outside(given[var]))]
    return inline(Program(free, equations, [value]), operands)[0] if len(operands) == len(free) else None


class _Needs:
    """Emits the bools."""

    def __init__(self) -> None:
        self._joined = functools.cache(lambda join, a, b: join(a, p.to_device(b, a.device)))

    def _both(self, a: Need, b: Need) -> Need:
        return self._joined(p.bitwise_and, a, b) if a and b and a is not b else a or b

    def _add(self, needs: dict[Atom, Need], x: Atom, need: Need) -> None:
        other = needs.setdefault(x, need)
        needs[x] = need if other is need else other and need and self._joined(p.bitwise_or, other, need)

    def of(self, program: Program, outputs: Sequence[Atom], outside: Outside) -> dict[Atom | Equation, Need]:
        """When `outputs` need each value and each equation."""
        needs: dict[Atom, Need] = dict.fromkeys(_floats(outputs))
        found: dict[Atom | Equation, Need] = {}
        for equation in reversed(program.equations):
            if used := [x for x in equation.outputs if x in needs]:
                for other in used[1:]:
                    self._add(needs, used[0], needs[other])
                found[equation] = need = needs[used[0]]
                for x, own in self._of_operands(equation, [x in needs for x in equation.outputs], outside):
                    self._add(needs, x, self._both(need, own))
        return found | needs

    def _of_operands(self, equation: Equation, used: list[bool], outside: Outside) -> list[tuple[Atom, Need]]:
        always: list[tuple[Atom, Need]] = [(x, None) for x in _sources(equation)]
        if nested.is_branch(equation) and (predicate := outside(equation.operands[0])):
            return self._of_branches(equation, predicate, used, outside)
        test, layout = next((x.program for x in equation.bodies if x.is_test), None), equation.layout
        if not (test and layout and (starts := _hoisted(test, equation.operands, outside, test.outputs[0]))):
            return always
        # With no steps, the first carries are the results.
        carries = equation.operands[layout.consts :]
        passed = {x for x, is_used in zip(carries, used, strict=True) if is_used}
        return [(x, None if x in passed else starts) for x, _ in always]

    def _of_branches(
        self, equation: Equation, predicate: Atom, used: list[bool], outside: Outside
    ) -> list[tuple[Atom, Need]]:
        operands, sides = equation.operands[1:], []
        for body in equation.subprograms:
            inside = functools.cache(functools.partial(_hoisted, body, operands, outside))
            needs = self.of(
                body, [x for x, is_used in zip(body.outputs, used, strict=True) if is_used], inside
            )
            side: dict[Atom, Need] = {}
            for var, x in zip(body.inputs, operands, strict=True):
                if var in needs:
                    self._add(side, x, needs[var])
            sides.append(side)
        everywhere = {x for x, need in sides[0].items() if need is None and sides[1].get(x, x) is None}
        pairs = zip((predicate, ~predicate), sides, strict=True)
        return [
            (x, None if x in everywhere else self._both(taken, need))
            for taken, side in pairs
            for x, need in side.items()
        ]


@memoized
def _has_choices(program: Program) -> bool:
    """A branch, or a loop that may take no steps."""
    return any(
        nested.is_branch(e) or any(x.is_test or _has_choices(x.program) for x in e.bodies)
        for e in program.equations
        if e.layout and e.primitive.run  # which a sweep lacks. Its two directions must stay apart.
    )


def _trees(program: Program, needs: dict[Equation, Atom]) -> dict[Equation, list[Equation]]:
    """Each of those equations joins its readers, if they are in one tree and are needed when it is."""
    roots: dict[Equation, Equation] = {}
    readers: collections.defaultdict[Atom, set[Equation]] = collections.defaultdict(set)
    for equation in reversed(program.equations):
        found = set().union(*(readers[x] for x in equation.outputs))
        root = found.pop() if len(found) == 1 else equation
        if equation in needs:
            is_alike = needs.get(root) is needs[equation] and root.origin.regions == equation.origin.regions
            roots[equation] = root if is_alike else equation
        for x in _sources(equation):
            readers[x].add(roots.get(equation, equation))
    trees = collections.defaultdict(list)
    for equation in reversed(roots):
        trees[roots[equation]].append(equation)
    return trees


def _guarded(tree: list[Equation], need: Atom, value_of: Callable[[Atom], Atom]) -> list[Atom]:
    """The float results of the tree's root where they are needed, and zeros elsewhere."""
    made = {x for equation in tree for x in _floats(equation.outputs)}
    inputs = list({x: None for equation in tree for x in equation.variables if x not in made})
    equations = [
        e.replace(
            outputs=[x if x in made else Var(x.type) for x in e.outputs], origin=e.origin._replace(regions=())
        )
        for e in tree
    ]
    copy = Program(inputs, equations, _floats(tree[-1].outputs))

    def branch(is_skipped: int, operands: list[Atom]) -> list[Atom]:
        return list(map(zeros, copy.output_types)) if is_skipped else inline(copy, operands)

    return emit_cond(need, branch, list(map(value_of, inputs)))


def _with_bodies_guarded(equation: Equation, batched: set[Atom], batching: Batching) -> Equation:
    layout = equation.layout
    if not (layout and equation.primitive.run and any(map(_has_choices, equation.subprograms))):
        return equation
    _, fixed, state, rows = parts([x in batched for x in equation.operands], *layout[:3])
    flags = (*fixed, *either(state, [x in batched for x in equation.outputs[: len(state)]]), *rows)
    bodies = {x.name: with_guarded_derivatives(x.program, flags, batching) for x in equation.bodies}
    return equation.replace(params=equation.params | bodies)


def _batched_values(program: Program, flags: Flags, batching: Batching) -> set[Atom]:
    values = [*program.inputs, *(x for equation in program.equations for x in equation.outputs)]
    found = nested.batched_body(program.replace(outputs=values), flags, batching).flags
    return {x for x, flag in zip(values, found, strict=True) if flag}


@memoized
def with_guarded_derivatives(program: Program, flags: Flags, batching: Batching) -> Program:
    """The same values and derivatives for each example. `flags` says which inputs differ between them."""
    if not _has_choices(program):
        return program
    with building(Builder()) as builder:
        found = _Needs().of(program, program.outputs, lambda x: x)
    batched = _batched_values(
        program.replace(equations=[*program.equations, *builder.equations]), flags, batching
    )
    needs = {
        e: need
        for e in program.equations
        if (need := found.get(e)) and not e.effects and batched.issuperset([need, *_floats(e.outputs)])
    }
    trees = {
        root: tree
        for root, tree in _trees(program, needs).items()
        if not all(equation.primitive.aliases for equation in tree)
    }
    masks = live_equations(builder.equations, [needs[root] for root in trees])
    read = {*(x for equation in masks for x in equation.operands), *(needs[root] for root in trees)}
    equations = {e: _with_bodies_guarded(e, batched, batching) for e in program.equations}
    # The bools may depend on the very values that they are about. So all that comes before them is first
    # computed plainly, and then again where it reads a guarded value. Simplification merges the two.
    cut = max((i + 1 for i, e in enumerate(program.equations) if not read.isdisjoint(e.outputs)), default=0)

    def emit(*inputs: Atom) -> list[Atom]:
        plain: dict[Atom, Atom] = dict(zip(program.inputs, inputs, strict=True))
        guarded: dict[Atom, Atom] = {}

        def value_of(x: Atom) -> Atom:
            return guarded.get(x) or plain.get(x, x)

        def emitted(equation: Equation) -> dict[Atom, Atom]:
            current_builder().origin = equation.origin
            results = replay(equations.get(equation, equation), map(value_of, equation.operands))
            return dict(zip(equation.outputs, results, strict=True))

        for equation in [*program.equations[:cut], *masks]:
            plain.update(emitted(equation))
        for position, equation in enumerate(program.equations):
            if position >= cut:
                plain.update(emitted(equation))
            elif not equation.effects and not guarded.keys().isdisjoint(_sources(equation)):
                guarded.update({x: y for x, y in emitted(equation).items() if x.dtype in INEXACT})
            if equation in trees:
                current_builder().origin = equation.origin
                copies = _guarded(
                    [equations[e] for e in trees[equation]], value_of(needs[equation]), value_of
                )
                for x, copy in zip(_floats(equation.outputs), copies, strict=True):
                    guarded[x] = p.reroute(value_of(x), copy)
        return list(map(value_of, program.outputs))

    return build_program(program.input_types, emit, program.name)
