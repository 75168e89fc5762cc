"""What the compiler can do with each equation."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive
from functrace.ir.types import ALL, ORDERED
from functrace.primitives.rules import elementwise

# In a kernel these are index arithmetic. A fence is one that no fusion crosses.
VIEWS = frozenset({p.broadcast_p, p.reshape_p, p.permute_p, p.slice_p, p.flip_p, p.optimization_barrier})

# Gives a result memory of its own.
materialize = elementwise("materialize", torch.clone, ALL, "{0}", lambda dx, x, y: dx)
materialize.infer = lambda x: x  # of any dtype


def is_library_call(primitive: Primitive) -> bool:
    """Whether torch's implementation is to be kept, even if the primitive has an expansion."""
    return primitive.run is not None and (primitive.strides is not None or primitive.run_into is not None)


def expression_of(equation: Equation) -> str | None:
    """The scalar expression of an elementwise equation."""
    c = equation.primitive.c
    return c(equation.operands[-1].dtype, **equation.params) if callable(c) else c


def is_fusible(equation: Equation, device_type: str) -> bool:
    """Whether a kernel for devices of `device_type` can compute the equation."""
    primitive = equation.primitive
    known = (
        primitive in (p.convert_p, p.check_p, p.gather, p.iota_p)
        or primitive in p.COMBINERS
        or (primitive.elementwise and expression_of(equation) is not None)
    )
    atoms = (*equation.operands, *equation.outputs)
    return known and all(
        x.dtype in ORDERED and x.device.type == device_type and 0 not in x.shape for x in atoms
    )


def through_views(atom: Atom, producers: Mapping[Atom, Equation]) -> tuple[Atom, list[Equation]]:
    """The value that `atom` is a view of, and the views between them, starting from `atom`'s."""
    chain = []
    while (equation := producers.get(atom)) is not None and equation.primitive in VIEWS:
        chain.append(equation)
        atom = equation.operands[0]
    return atom, chain
