"""Building and running programs directly, without the tracer."""

from typing import NamedTuple

import torch

from functrace.ir import Atom, TensorType, build_program
from functrace.runtime.apply import apply


class Case(NamedTuple):
    """A function of atoms, and tensors to call it on: float64 or complex128, away from any kink."""

    name: str
    body: object
    inputs: tuple
    devices: tuple = ("cpu", "cuda")  # where its program may be moved to


def case(name, body, *inputs, **options):
    return Case(name, body, inputs, **options)


def normal(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype, generator=generator, device="cpu").to(torch.get_default_device())


def program_of(body, inputs):
    def outputs(*atoms):
        result = body(*atoms)
        return [result] if isinstance(result, Atom) else result

    return build_program([TensorType.of(x) for x in inputs], outputs)


def run(program, inputs, backend="torch"):
    return apply(program, list(inputs), backend)
