"""`linear_solve`: the x with `matvec(x) = b`, by a solver that is never differentiated.

The operands are the constants, then the leaves of b. Every program here takes those. Both derivatives are further
solves, so they hold to any order.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace import primitives as p
from functrace.errors import FunctraceError
from functrace.ir import Atom, Primitive, Program, TensorType
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body
from functrace.ir.sizes import HoldsSizes
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense, total
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here
from functrace.transforms.custom_rules import FailedDerivative, Pushed, tangents_of
from functrace.transforms.flags import parts


class Transposed(NamedTuple):
    matvec: Program
    solve: Program


@dataclass(frozen=True)
class LinearSystem(HoldsSizes):
    """Its programs run only in derivatives, so they are not nested programs of the equation."""

    name: str
    matvec: Program
    transposed: Transposed | FailedDerivative

    @property
    def size(self) -> int:
        """The number of leaves of a vector."""
        return len(self.matvec.outputs)

    def __str__(self) -> str:
        return self.name


def linear_solve(solve: Program, system: LinearSystem, operands: Sequence[Atom]) -> list[Atom]:
    """The leaves of x, then any further results of `solve`, which have no derivative."""
    return list(linear_solve_p.many(*operands, solve=solve, system=system))


def _without_aux(solve: Program, system: LinearSystem) -> Program:
    return solve if len(solve.outputs) == system.size else solve.pruned(solve.outputs[: system.size])


def _infer(*operands: TensorType, solve: Program, system: LinearSystem) -> list[TensorType]:
    nested.require_inputs(solve, operands)
    nested.require_inputs(system.matvec, operands)
    b = list(operands[len(operands) - system.size :])
    require(solve.output_types[: system.size] == b == system.matvec.output_types, "{} is not square", system)
    return solve.output_types


def _jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, solve: Program, system: LinearSystem
) -> Pushed:
    """A x = b, so A dx = db - dA x."""
    results, count = linear_solve(solve, system, operands), len(operands) - system.size
    (consts, b), (d_consts, db) = parts(operands, count), parts(tangents, count)
    x = results[: system.size]
    changes = tangents_of(system.matvec, consts + x, d_consts + [None] * len(x), reverse)
    rhs = [total([own, change and p.neg(change)]) for own, change in zip(db, changes, strict=True)]
    if not any(rhs):
        return results, [None] * len(results)
    dx = linear_solve(_without_aux(solve, system), system, [*consts, *map(dense, rhs, b)])
    return results, [*dx, *[None] * (len(results) - len(dx))]


def _transpose(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], solve: Program, system: LinearSystem
) -> list[Tangent]:
    consts, b = parts(operands, len(operands) - system.size)
    if any(isinstance(x, Linear) for x in consts) or any(cotangents[system.size :]):
        raise NotLinear
    if isinstance(system.transposed, FailedDerivative):
        raise copy.copy(system.transposed.error)
    back = Transposed(system.matvec, _without_aux(solve, system))
    transposed = LinearSystem(system.name, system.transposed.matvec, back)
    shares = linear_solve(system.transposed.solve, transposed, [*consts, *map(dense, cotangents, b)])
    return [*[None] * len(consts), *shares]


def _batch(
    batching: Batching,
    operands: Sequence[Atom],
    batched: Sequence[bool],
    solve: Program,
    system: LinearSystem,
) -> list[Atom]:
    """Each example has vectors of its own, since the system must stay square."""
    flags = (*batched[: len(operands) - system.size], *[True] * system.size)

    def lifted(program: Program) -> Program:
        body, everything = nested.batched_body(program, flags, batching), [True] * len(program.outputs)
        types = body.program.input_types
        return build_body(
            [types], lambda x: nested.apply_batched(body, x, batching, everything), program.name
        )

    transposed = system.transposed
    if isinstance(transposed, Transposed):
        try:
            transposed = Transposed(*map(lifted, transposed))
        except FunctraceError as error:  # which matters only to reverse mode
            transposed = FailedDerivative.of(error)
    system = LinearSystem(system.name, lifted(system.matvec), transposed)
    return linear_solve(lifted(solve), system, batching.lift_wanted(operands, batched, flags))


linear_solve_p: Primitive = Primitive(
    "linear_solve",
    _infer,
    joint_jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    expand=lambda *operands, solve, system: inline_here(solve, operands),
    nesting=Nesting(bodies=lambda solve, system: [Body("solve", solve)]),
    multiple=True,
)
