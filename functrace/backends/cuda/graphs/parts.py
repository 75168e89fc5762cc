"""Dividing a program into what the host does first, and what the device does then."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends.cuda.graphs.obstacles import devices_of, is_upload
from functrace.compiler.budget import has_budget
from functrace.compiler.simplify import simplify
from functrace.ir import CPU, Atom, Equation, Fusion, Literal, Program, TensorType, Var


class Parts(NamedTuple):
    """A call's *values* are its operands, then the results of `host`, then those of `device`.

    `device` takes tensors that are on the GPU, then numbers that it reads from the GPU's memory, so that they can
    change between replays, and then host values that a capture fixes.
    """

    host: Program
    device: Program
    # Positions among the values.
    host_operands: list[int]
    tensors: list[int]
    numbers: list[int]
    fixed: list[int]
    results: list[int]


def _on_gpu(number: Atom, device: torch.device) -> Var:
    return Var(TensorType((), number.dtype, device))


def _read_by(equations: list[Equation], outputs: list[Atom]) -> list[Var]:
    """The variables that come from elsewhere."""
    own = {x for equation in equations for x in equation.outputs}
    read = dict.fromkeys([*(x for equation in equations for x in equation.operands), *outputs])
    return [x for x in read if isinstance(x, Var) and x not in own]


def divided(program: Program, written: Sequence[int]) -> Parts:
    """The device's part takes those of the `written` operands that are on the GPU, even if it does not read them."""
    # This moves arithmetic on numbers to the host. The search for a plan within a budget needs composites whole.
    program = simplify(program, fuses=not has_budget(program))
    host: list[Equation] = []
    device: list[Equation] = []
    late: set[Atom] = set()  # the device part's values
    numbers: dict[Atom, Var] = {}
    for equation in program.equations:
        is_early = late.isdisjoint(equation.operands)
        if is_early and is_upload(equation) and equation.primitive.fusion is Fusion.VIEW:
            (number,), (result,) = equation.operands, equation.outputs
            if not isinstance(number, Literal):
                equation = equation.replace([numbers.setdefault(number, _on_gpu(number, result.device))])
        elif is_early and (is_upload(equation) or not devices_of(equation)):
            host.append(equation)
            continue
        device.append(equation)
        late.update(equation.outputs)

    is_late = [x in late or x.device != CPU for x in program.outputs]
    device_results = [x for x, flag in zip(program.outputs, is_late, strict=True) if flag]
    host_results = [x for x, flag in zip(program.outputs, is_late, strict=True) if not flag]
    uploaded = set(numbers.values())
    targets = [x for x in map(program.inputs.__getitem__, written) if x.device != CPU]
    read = [x for x in _read_by(device, [*device_results, *targets]) if x not in uploaded]
    tensors, fixed = [x for x in read if x.device != CPU], [x for x in read if x.device == CPU]
    positions: dict[Atom, int] = {x: position for position, x in enumerate(program.inputs)}
    passed = [x for x in dict.fromkeys([*tensors, *numbers, *fixed]) if x not in positions]
    positions.update({x: position for position, x in enumerate(passed, len(program.inputs))})
    host_inputs = _read_by(host, host_results)
    first = len(program.inputs) + len(passed)
    next_position = itertools.count(first), itertools.count(first + len(host_results))
    return Parts(
        program.replace(host_inputs, host, [*passed, *host_results]),
        program.replace([*tensors, *numbers.values(), *fixed], device, device_results),
        [positions[x] for x in host_inputs],
        [positions[x] for x in tensors],
        [positions[x] for x in numbers],
        [positions[x] for x in fixed],
        [next(next_position[flag]) for flag in is_late],
    )
