"""Under `vmap`, a branch or a step also runs for the examples that skip it. Those must not print."""

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Effect, Equation, Program, TensorType, inline, replay
from functrace.primitives.rules import Batching
from functrace.transforms.bodies import build_body, memoized
from functrace.transforms.flags import Flags
from functrace.transforms.nested import apply_batched, batched_body


@memoized
def _with_switch(program: Program, device: torch.device) -> Program:
    """`program` with an extra first input: a 0-dim bool on `device`, without which it prints nothing."""

    def body(switches: list[Atom], inputs: list[Atom]) -> list[Atom]:
        (switch,) = switches

        def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
            primitive, params = equation.primitive, equation.params
            if primitive is p.print_p:
                mask = operands[0] & p.broadcast_to(switch, operands[0].shape, operands[0].device)
                return replay(equation, [mask, *operands[1:]])
            nesting, layout = primitive.nesting, equation.layout
            if not (Effect.PRINT in equation.effects and nesting and nesting.with_constant and layout):
                return replay(equation, operands)
            bodies = {body.name: _with_switch(body.program, device) for body in equation.bodies}
            operands = [*operands[: layout.own], switch, *operands[layout.own :]]
            return primitive.bind(operands, params | bodies | nesting.with_constant(**params))

        return inline(program, inputs, emit)

    return build_body([[TensorType((), torch.bool, device)], program.input_types], body, program.name)


def apply_masked(
    body: Program,
    mask: Atom,
    operands: Sequence[Atom],
    batched: Flags,
    batching: Batching,
    wanted: Sequence[bool],
) -> list[Atom]:
    """`apply_batched` of `body`, which prints only for the examples in `mask`."""
    if Effect.PRINT in body.effects:
        body, operands, batched = _with_switch(body, mask.device), [mask, *operands], (True, *batched)
    return apply_batched(batched_body(body, batched, batching), operands, batching, wanted)
