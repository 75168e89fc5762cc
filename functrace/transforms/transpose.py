"""Transposition of programs that are linear in some of their inputs."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from functrace.errors import DifferentiationError
from functrace.ir import Atom, Equation, Origin, Program, current_builder, replay
from functrace.ir.builder import expansion
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.primitives.rules import Linear, NotLinear, Tangent, total
from functrace.transforms.gates import emit_gated, gates_apart


def _backward(origin: Origin) -> Origin:
    return Origin(origin.location, origin.regions, True, origin.recomputed)


class _Constants:
    """The non-linear values of a program, each emitted when it is first needed so that it lives briefly."""

    def __init__(self, program: Program, known: dict[Atom, Atom]) -> None:
        self._values = known
        self._producers = program.producers()
        self._positions = {equation: position for position, equation in enumerate(program.equations)}

    def emit(self, wanted: Iterable[Atom], *equations: Equation) -> None:
        """Emit `equations`, and whatever they and `wanted` still lack."""
        missing = set(equations)
        pending = [*wanted, *(operand for equation in equations for operand in equation.operands)]
        while pending:
            atom = pending.pop()
            producer = None if atom in self._values else self._producers.get(atom)
            if producer is not None and producer not in missing:
                missing.add(producer)
                pending += producer.operands
        builder = current_builder()
        for equation in sorted(missing, key=self._positions.__getitem__):
            builder.origin = _backward(equation.origin)
            results = replay(equation, map(self.get, equation.operands))
            self._values.update(zip(equation.outputs, results, strict=True))

    def get(self, atom: Atom) -> Atom:
        return self._values.get(atom, atom)


def pull_back(
    program: Program, inputs: Sequence[Atom], cotangents: Sequence[Tangent], is_body: bool = False
) -> list[Tangent]:
    """Emit the transpose of `program` in the `inputs` given as `Linear`. Returns a cotangent per input.

    A body's cotangents get their gates along with those of its loop or branch.
    """
    builder = current_builder()
    outer = builder.origin
    given = list(zip(program.inputs, inputs, strict=True))
    linear = dependents(program.equations, [var for var, x in given if isinstance(x, Linear)])
    if not is_body and any(equation.layout for equation in program.equations):
        apart = ([x] if linear.isdisjoint(x.operands) else gates_apart(x) for x in program.equations)
        program = program.replace(equations=itertools.chain(*apart))
        return emit_gated(functools.partial(pull_back, program, inputs, is_body=True), cotangents)
    constants = _Constants(program, {var: x for var, x in given if not isinstance(x, Linear)})
    constants.emit((), *(e for e in program.equations if e.effects and linear.isdisjoint(e.operands)))
    sums: dict[Atom, Tangent] = {}

    def accumulate(atoms: Sequence[Atom], shares: Sequence[Tangent]) -> None:
        for atom, share in zip(atoms, shares, strict=False):
            if share is not None and atom in linear:
                sums[atom] = total([sums.get(atom), share])

    accumulate(program.outputs, cotangents)
    for equation in reversed(program.equations):
        incoming = [sums.pop(output, None) for output in equation.outputs]
        if any(incoming):
            constants.emit(x for x in equation.operands if x not in linear)
            builder.origin = _backward(equation.origin)
            operands = [Linear(x.type) if x in linear else constants.get(x) for x in equation.operands]
            accumulate(equation.operands, _transpose(equation, operands, incoming))
    builder.origin = outer
    return [sums.get(var) for var in program.inputs]


def _transpose(equation: Equation, operands: list[Atom], cotangents: list[Tangent]) -> Sequence[Tangent]:
    """A rule may leave out trailing operands, such as indices, that can never be linear."""
    primitive = equation.primitive
    try:
        if primitive.transpose:
            cotangent = primitive.unlisted(cotangents)
            shares = primitive.transpose(cotangent, operands, **equation.params)
            if any(isinstance(x, Linear) for x in operands[len(shares) :]):
                raise NotLinear
            return shares
        if primitive.expand:
            return pull_back(expansion(equation), operands, cotangents)
        raise NotLinear
    except NotLinear:
        message = f"Cannot transpose the function: it is not linear, because of {primitive.name}."
        raise DifferentiationError(located(message, equation.origin.location)) from None
