"""What a CUDA graph cannot replay. A graph has the device's work, and nothing of what the host did meanwhile."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.backends.cuda.graphs.draws import passing_states
from functrace.ir import CPU, Atom, Effect, Equation, Fusion, Program
from functrace.ir.origin import Location
from functrace.ir.random_state import generators_of

_EFFECTS = {
    Effect.PRINT: "it prints",
    Effect.COLLECTIVE: "it communicates with other processes",
    Effect.IO: "it calls a hook or a backward function in Python",
}
_BETWEEN_PASSES = "to repeat a draw in a separate backward pass. Take the gradient inside the jitted function"


class Obstacle(NamedTuple):
    cause: str  # a clause that follows "because"
    location: Location | None = None


def devices_of(equation: Equation) -> set[torch.device]:
    """Those other than the host whose memory or generator it uses."""
    devices = {x.device for x in (*equation.operands, *equation.outputs)}
    devices.update(x if isinstance(x, torch.device) else x.device for x in generators_of([equation]))
    for program in equation.subprograms:
        devices.update(*map(devices_of, program.equations))
    return {device for device in devices if device != CPU and device.index is not None}


def is_upload(equation: Equation) -> bool:
    """Whether it only brings a value from the host to the device."""
    is_move = equation.primitive in (p.broadcast_p, p.to_device_p)
    return is_move and equation.operands[0].device == CPU != equation.outputs[0].device


def _steering(equation: Equation) -> Sequence[Atom]:
    """The values by which the host chooses what a branch or a loop runs next."""
    tests = [x for body in equation.bodies if body.is_test for x in body.program.outputs]
    return [*equation.operands[: equation.layout.own if equation.layout else 0], *tests]


def _cause(equation: Equation, given: Collection[Atom]) -> str | None:
    primitive, effects = equation.primitive, equation.effects
    if primitive.nests:
        waits = any(x.device != CPU for x in _steering(equation))
        return f"{primitive.name} waits for a condition from the GPU" if waits else None
    if cause := primitive.needs_host and primitive.needs_host(**equation.params):
        return cause
    if effect := next((effect for effect in _EFFECTS if effect in effects), None):
        return _EFFECTS[effect]
    if not devices_of(equation):
        return "a loop or a branch draws on the CPU" if Effect.RANDOM in effects else None
    if is_upload(equation):
        is_by_value = primitive.fusion is Fusion.VIEW
        return None if is_by_value else "it copies a CPU tensor to the GPU in the middle of its work"
    # What a draw leaves on the host is a generator's state. During a capture, that is relative to the graph's start.
    is_draw = Effect.RANDOM in effects or primitive.repeats_draw
    if not is_draw and any(x.device == CPU for x in equation.outputs):
        return "it reads a value from the GPU"
    for x in equation.operands:
        if x in given and (x.shape or not x.dtype.is_floating_point):
            if primitive.repeats_draw:
                return f"it takes a generator's state, {_BETWEEN_PASSES}"
            return f"{equation.params.get('op', primitive.name)} takes a CPU tensor"
    return None


def _in(equations: Sequence[Equation], given: set[Atom]) -> Iterator[Obstacle]:
    """`given` are the values on the host that come from outside the capture."""
    for equation in equations:
        if cause := _cause(equation, given):
            yield Obstacle(cause, equation.origin.location)
        types = {x.type for x in equation.operands if x in given}
        for program in equation.subprograms:
            # Only numbers get this far, so a body's input that is one of them has its type.
            yield from _in(program.equations, {x for x in program.inputs if x.type in types})
        if equation.primitive.nests and any(type.shape for type in types):
            yield Obstacle(f"{equation.primitive.name} takes a CPU tensor", equation.origin.location)
        if types:
            given.update(x for x in equation.outputs if x.device == CPU)


def obstacle_in_host_part(program: Program) -> Obstacle | None:
    """It runs before the graph, so it must have no effect whose order with the device's work can be seen."""
    for equation in program.equations:
        if effect := next((effect for effect in _EFFECTS if effect in equation.effects), None):
            return Obstacle(_EFFECTS[effect], equation.origin.location)
    return None


def obstacle_in_device_part(program: Program) -> Obstacle | None:
    devices = set[torch.device]().union(*map(devices_of, program.equations))
    if len(devices) > 1:
        return Obstacle("it uses more than one device")
    states = passing_states(program, *devices) if devices else set()
    given: set[Atom] = {x for x in program.inputs if x.device == CPU and x not in states}
    if obstacle := next(_in(program.equations, given.copy()), None):
        return obstacle
    if any(x.shape for x in given):
        return Obstacle("it takes a CPU tensor in the middle of its work")
    producers = program.producers()
    for equation in (producers[x] for x in program.outputs if x.device == CPU and x not in states):
        if Effect.RANDOM in equation.effects or equation.primitive.repeats_draw:
            return Obstacle(f"it saves a generator's state, {_BETWEEN_PASSES}", equation.origin.location)
        return Obstacle("a loop or a branch gives it a result on the CPU", equation.origin.location)
    return None
