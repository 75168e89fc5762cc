"""A program on CPU tensors as it would be on a GPU, for the tests whose programs are built or traced for the CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Literal, Program, TensorType, Var
from functrace.transforms.opaque import opaque

GPU = torch.device("cuda", 0)


def as_if_on_gpu(program: Program, host_scalars: bool = True) -> Program:
    """With `host_scalars`, 0-dim inputs stay on the CPU, as Python numbers do, with all that they alone decide.

    A program that already uses another device is left as it is.
    """
    atoms = [*program.inputs, *(output for equation in program.equations for output in equation.outputs)]
    if any(atom.device != CPU for atom in atoms):
        return program
    equations: list[Equation] = []
    on_host: set[Atom] = {var for var in program.inputs if host_scalars and not var.shape}
    moved: dict[Atom, Var] = {var: Var(_moved(var.type)) for var in program.inputs if var not in on_host}
    inputs = [moved.get(var, var) for var in program.inputs]

    def on_gpu(atom: Atom, user: Equation) -> Atom:
        if isinstance(atom, Literal):
            return Literal(atom.value, _moved(atom.type))
        if atom not in moved:
            moved[atom] = Var(_moved(atom.type))
            params = {"shape": (), "dims": (), "device": GPU}
            equations.append(Equation(p.broadcast_p, (atom,), (moved[atom],), params, user.origin))
        return moved[atom]

    for equation in program.equations:
        if equation.primitive.elementwise and equation.variables and on_host.issuperset(equation.variables):
            on_host.update(equation.outputs)
            equations.append(equation)
            continue
        if equation.primitive is p.generator_state:  # every generator gives its state on the CPU
            (state,) = equation.outputs
            moved[state] = Var(_moved(state.type))
            move = Equation(p.to_device_p, (state,), (moved[state],), {"device": GPU}, equation.origin)
            equations += equation, move
            continue
        operands = tuple(on_gpu(operand, equation) for operand in equation.operands)
        results = tuple(Var(_moved(output.type)) for output in equation.outputs)
        moved.update(zip(equation.outputs, results, strict=True))
        params = {name: _moved(value) for name, value in equation.params.items()}
        if equation.primitive is opaque:
            params["op"] = _MovedOperator(params["op"])
        equations.append(equation.replace(operands=operands, outputs=results, params=params))
    outputs = [
        Literal(x.value, _moved(x.type)) if isinstance(x, Literal) else x if x in on_host else moved[x]
        for x in program.outputs
    ]
    return Program(inputs, equations, outputs, program.name)


@dataclass(frozen=True)
class _MovedOperator:
    """An opaque operator, with the types that it would have on the GPU."""

    original: Any

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.original, name)
        if name in ("operands", "results"):
            return [strided._replace(type=_moved(strided.type)) for strided in value]
        return value

    def __str__(self) -> str:
        return str(self.original)


def _moved(value: Any) -> Any:
    if isinstance(value, Program):
        return as_if_on_gpu(value, host_scalars=False)
    if isinstance(value, TensorType):
        return TensorType(value.shape, value.dtype, GPU)
    if type(value) is tuple:
        return tuple(map(_moved, value))
    return GPU if isinstance(value, torch.device) else value
