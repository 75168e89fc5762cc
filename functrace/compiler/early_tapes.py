"""A `while` with costly steps writes the tape for its own gradient, so that no pass has to take them again.

That tape has no known size, and so no place in a plan. It is a Python list, which hangs on a 0-dim tensor that
only these two primitives see. Both run their steps from Python, which is why cheap steps are left as they are.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch

from functrace.compiler.simplify import simplify
from functrace.ir import CPU, Atom, Effect, Equation, Literal, Primitive, Program, TensorType, Var
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body
from functrace.ir.sizes import value_of
from functrace.transforms import nested
from functrace.transforms.flags import parts, select
from functrace.transforms.passes import passes_p
from functrace.transforms.prune import pruned_body
from functrace.transforms.while_loop import STEPS, while_p

# A step of fewer operations takes no longer than the calls from Python would.
MIN_FLOPS = 1 << 22
_TAPE = TensorType((), torch.bool, CPU)


def _write(*operands: torch.Tensor, test: Program, body: Program, consts: int) -> list[torch.Tensor]:
    fixed, state = parts(operands, consts)
    tape = torch.empty((), dtype=_TAPE.dtype, device=_TAPE.device)
    rows = vars(tape).setdefault("rows", [])
    run, state = nested.stepper(body, consts, state)
    while not (more := evaluate(test, fixed + state)[0]).is_meta and more:
        state, row = parts(run(fixed + state), len(state))
        rows.append(row)
    return [*nested.contiguous_copies(state), tape]


def _read(
    tape: torch.Tensor, *operands: torch.Tensor, body: Program, consts: int, columns: tuple[int, ...]
) -> list[torch.Tensor]:
    fixed, state = parts(operands, consts)
    run, state = nested.stepper(body, consts, state)
    for row in reversed(vars(tape)["rows"]):
        state = run([*fixed, *state, *[row[column] for column in columns]])
    return nested.contiguous_copies(state)


write_tape = Primitive(
    "write_tape",
    lambda *operands, consts, **_: [*operands[consts:], _TAPE],
    _write,
    scratch=nested.body_results_scratch,
    nesting=Nesting(
        lambda test, body, **_: [Body("test", test, is_test=True), Body("body", body, is_step=True)]
    ),
    multiple=True,
)
read_tape = Primitive(
    "read_tape",
    lambda *_, body, **__: body.output_types,
    _read,
    scratch=nested.body_results_scratch,
    nesting=Nesting(lambda body, **_: [Body("body", body, is_step=True)]),
    multiple=True,
)


def _flops(equations: Sequence[Equation]) -> int:
    own = sum(value_of(e.primitive.flops(e)) for e in equations if e.primitive.flops)
    return own + sum(value_of(x.runs) * _flops(x.program.equations) for e in equations for x in e.bodies)


def _name(x: Atom) -> Hashable:
    return x.key if isinstance(x, Literal) else x


class _Step(NamedTuple):
    """A body, and the operand behind each of its inputs."""

    body: Program
    operands: Sequence[Atom]
    consts: int


def _numbered(steps: Sequence[_Step]) -> dict[Atom, Hashable]:
    """Equal numbers for the values of these bodies that are equal in every step.

    Carries that start alike are taken to be equal, until their next values show that they are not.
    """
    numbers: dict[Atom, Hashable] = {
        var: (position < step.consts, _name(x))
        for step in steps
        for position, (var, x) in enumerate(zip(step.body.inputs, step.operands, strict=True))
    }
    following = [pair for x in steps for pair in zip(x.body.inputs[x.consts :], x.body.outputs, strict=True)]
    while True:
        known: dict[Hashable, tuple[Var, ...]] = {}
        for e in (e for step in steps for e in step.body.equations):
            work = (e.primitive, *(numbers.get(x, _name(x)) for x in e.operands), *e.params.items())
            first = known.setdefault(work if e.effects <= {Effect.CHECK} else e, e.outputs)
            numbers.update(zip(e.outputs, first, strict=True))
        kinds: dict[Hashable, Atom] = {}
        split = {x: kinds.setdefault((numbers[x], numbers.get(y, _name(y))), x) for x, y in following}
        if len(kinds) == len({numbers[x] for x in split}):
            return numbers
        numbers.update(split.items())


def _shared(loop: _Step, first: _Step) -> tuple[dict[Atom, Atom], list[Equation]]:
    """The values of a first pass that stand for those of its loop, and the loop's other equations."""
    carries = len(first.operands) - first.consts
    # Without the tape's values, a loop or a branch inside it is as it is in the loop.
    advance, reads = pruned_body(first.body, tuple(i < carries for i in range(len(first.body.outputs))))
    numbers = _numbered([first._replace(body=advance), loop])
    inputs = {numbers[x]: x for x in select(advance.inputs, reads)}
    made = {numbers[x]: x for e in reversed(advance.equations) for x in e.outputs}
    same: dict[Atom, Atom] = {x: inputs.pop(numbers[x]) for x in loop.body.inputs if numbers[x] in inputs}
    rest = []
    for equation in loop.body.equations:
        if equation.outputs and numbers[equation.outputs[0]] in made:
            same.update({x: made[numbers[x]] for x in equation.outputs})
        else:
            rest.append(equation.replace([same.get(x, x) for x in equation.operands]))
    return same, rest


def _with_tape(loop: Equation, passes: Equation, later: set[Atom]) -> tuple[Equation, Equation] | None:
    """The equations that take their places. `later` has the values that the loop cannot read."""
    consts, (forward, backward) = passes.params["consts"], passes.params["passes"]
    _, fixed, state, cotangents = parts(passes.operands, 1, consts, forward.carries)
    own = _Step(simplify(loop.params["body"]), loop.operands, len(loop.operands) - len(loop.outputs))
    first = _Step(simplify(passes.params["pass0"]), fixed + state, consts)
    same, rest = _shared(own, first)
    uses = first.body.uses()
    read = [i for i in range(consts) if uses[first.body.inputs[i]]]
    taken = {same.get(x) for x in own.body.inputs}
    extra = [i for i in range(forward.carries) if first.body.inputs[consts + i] not in taken]
    operands = [*(fixed[i] for i in read), *loop.operands, *(state[i] for i in extra)]
    if _flops(own.body.equations) - _flops(rest) < MIN_FLOPS or not later.isdisjoint(operands):
        return None
    before, after = [first.body.inputs[i] for i in read], [first.body.inputs[consts + i] for i in extra]
    own_fixed, own_state = parts(own.body.inputs, own.consts)
    results, rows = parts(first.body.outputs, forward.carries)
    body = own.body.replace(
        [*before, *own_fixed, *(cast(Var, same.get(x, x)) for x in own_state), *after],
        [*first.body.equations, *rest],
        [*(same.get(x, x) for x in own.body.outputs), *(results[i] for i in extra), *rows],
    )
    test = loop.params["test"]
    test = test.replace(inputs=[*(Var(x.type) for x in before), *test.inputs, *(Var(x.type) for x in after)])
    params: dict[str, Any] = {"test": test, "body": body, "consts": len(read) + own.consts}
    outputs = (*loop.outputs, *(Var(x.type) for x in after), tape := Var(_TAPE))
    writer = Equation(write_tape, tuple(operands), outputs, params, loop.origin)
    params = {"body": passes.params["pass1"], "consts": consts, "columns": backward.columns}
    last = passes.outputs[forward.carries :]
    return writer, Equation(read_tape, (tape, *fixed, *cotangents), last, params, passes.origin)


def with_early_tapes(program: Program, _: object) -> Program:
    """For a first derivative, whose number of steps comes straight from the loop."""
    found = [e for e in program.equations if e.primitive is passes_p and len(e.params["passes"]) == 2]
    if not found:
        return program
    producers, uses, changed = program.producers(), program.uses(), dict[Equation, Equation]()
    positions = {equation: position for position, equation in enumerate(program.equations)}
    for passes in found:
        trips, loop = passes.operands[0], producers.get(passes.operands[0])
        if not (loop and loop.primitive is while_p and loop not in changed):
            continue
        counts = loop.params["names"][loop.outputs.index(cast(Var, trips))] == STEPS
        is_read = any(uses[x] for x in passes.outputs[: passes.params["passes"][0].carries])
        if counts and not is_read and _flops(loop.params["body"].equations) >= MIN_FLOPS:
            later = {
                x for x in passes.operands if x in producers and positions[producers[x]] >= positions[loop]
            }
            changed.update(zip((loop, passes), _with_tape(loop, passes, later) or (), strict=False))
    return program.replace(equations=[changed.get(e, e) for e in program.equations]) if changed else program
